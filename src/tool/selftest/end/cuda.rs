//! What a server does with CUDA and the library never does: start it, list the GPUs, and allocate.

use std::ffi::{CStr, c_char, c_int, c_uint};

use crate::base::library::{HostLibrary, functions};
use crate::memory::CUDA;
use crate::tool::failure::{Result, failure};

const ERROR_NO_DEVICE: c_int = 100;

functions! {
    Calls
    required {
        fn cuInit(c_uint) -> c_int;
        fn cuDeviceGetCount(*mut c_int) -> c_int;
        fn cuDeviceGet(*mut c_int, c_int) -> c_int;
        fn cuDevicePrimaryCtxRetain(*mut usize, c_int) -> c_int;
        fn cuCtxPushCurrent_v2(usize) -> c_int;
        fn cuCtxSynchronize() -> c_int;
        fn cuMemAlloc_v2(*mut usize, usize) -> c_int;
        fn cuMemcpy(usize, usize, usize) -> c_int;
    }
    optional {
        fn cuDriverGetVersion(*mut c_int) -> c_int;
        fn cuDeviceGetName(*mut c_char, c_int, c_int) -> c_int;
        fn cuDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> c_int;
    }
}

// SAFETY: the table describes this library.
static LIBRARY: HostLibrary<Calls> = unsafe { HostLibrary::new("libcuda.so.1", Calls::find) };

pub struct Driver(Calls);

fn check(call: &str, code: c_int) -> Result<()> {
    let driver =
        CUDA.get().ok_or_else(|| failure!(Failed, "Weir cannot use this CUDA driver; see `weir doctor`"))?;
    driver.check(call, code).map_err(|why| failure!(Failed, "{why}"))
}

impl Driver {
    /// `None` if it sees no GPU.
    pub fn start() -> Result<Option<Self>> {
        let calls = LIBRARY.load().map_err(|why| failure!(Unavailable, "{why}"))?;
        // SAFETY: the call has no precondition.
        match unsafe { (calls.cuInit)(0) } {
            ERROR_NO_DEVICE => Ok(None),
            code => check("cuInit", code).map(|()| Some(Self(calls))),
        }
    }

    pub fn version(&self) -> Option<i32> {
        let mut version = 0;
        // SAFETY: the result outlives the call.
        (unsafe { self.0.cuDriverGetVersion?(&mut version) } == 0).then_some(version)
    }

    pub fn count(&self) -> Result<u16> {
        let mut count = 0;
        // SAFETY: the result outlives the call.
        check("cuDeviceGetCount", unsafe { (self.0.cuDeviceGetCount)(&mut count) }).map(|()| count as u16)
    }

    fn device(&self, ordinal: u16) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the result outlives the call.
        check("cuDeviceGet", unsafe { (self.0.cuDeviceGet)(&mut device, ordinal.into()) }).map(|()| device)
    }

    /// Its model and its PCI address.
    pub fn describe(&self, ordinal: u16) -> [Option<String>; 2] {
        [self.0.cuDeviceGetName, self.0.cuDeviceGetPCIBusId].map(|call| {
            let mut text = [0u8; 256];
            // SAFETY: the driver writes at most the length that it is given.
            let code =
                unsafe { call?(text.as_mut_ptr().cast(), text.len() as c_int, self.device(ordinal).ok()?) };
            Some(CStr::from_bytes_until_nul(&text).ok().filter(|_| code == 0)?.to_string_lossy().into_owned())
        })
    }

    /// Makes the GPU this thread's, and gives memory on it that is never freed.
    pub fn allocate(&self, ordinal: u16, bytes: usize) -> Result<usize> {
        let (device, mut context, mut address) = (self.device(ordinal)?, 0, 0);
        // SAFETY: the results outlive the calls, and the context stays retained.
        unsafe {
            check("cuDevicePrimaryCtxRetain", (self.0.cuDevicePrimaryCtxRetain)(&mut context, device))?;
            check("cuCtxPushCurrent", (self.0.cuCtxPushCurrent_v2)(context))?;
            check("cuMemAlloc", (self.0.cuMemAlloc_v2)(&mut address, bytes))?;
        }
        Ok(address)
    }

    /// Returns once the bytes are in place, which `cuMemcpy` alone does not promise for pageable memory.
    ///
    /// # Safety
    /// Both ranges are allocated, and the first may be written.
    pub unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            check("cuMemcpy", (self.0.cuMemcpy)(to, from, bytes))?;
            check("cuCtxSynchronize", (self.0.cuCtxSynchronize)())
        }
    }
}
