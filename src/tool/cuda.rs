//! What a server does with CUDA and the library never does: start it, list the GPUs, and allocate.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::base::library::{HostLibrary, functions};
use crate::memory::{CUDA, CudaContext, CudaDriver};
use crate::tool::failure::{Kind, Result, failure};
use crate::tool::output::count;

const ERROR_OUT_OF_MEMORY: c_int = 2;
const ERROR_NO_DEVICE: c_int = 100;

functions! {
    Calls
    required {
        fn cuInit(c_uint) -> c_int;
        fn cuDeviceGetCount(*mut c_int) -> c_int;
        fn cuDeviceGet(*mut c_int, c_int) -> c_int;
        fn cuCtxSynchronize() -> c_int;
        fn cuMemAlloc_v2(*mut usize, usize) -> c_int;
        fn cuMemFree_v2(usize) -> c_int;
        fn cuMemHostRegister_v2(*const c_void, usize, c_uint) -> c_int;
        fn cuMemHostUnregister(*const c_void) -> c_int;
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

fn weirs_driver() -> Result<&'static CudaDriver> {
    CUDA.get().ok_or_else(|| failure!(Failed, "Weir cannot use this CUDA driver; see `weir doctor`"))
}

fn check(call: &str, code: c_int) -> Result<()> {
    weirs_driver()?.check(call, code).map_err(|why| failure!(Failed, "{why}"))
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
}

/// Its context lasts until the process ends.
#[derive(Clone)]
pub struct Gpu {
    driver: Arc<Driver>,
    ordinal: u16,
    context: Arc<ManuallyDrop<CudaContext>>,
}

impl Gpu {
    pub fn open(ordinal: u16) -> Result<Self> {
        let started = Driver::start().map_err(|why| match why.kind {
            Kind::Unavailable => why.context("there is no NVIDIA driver here"),
            _ => why,
        });
        let driver = started?.ok_or_else(|| failure!(Unavailable, "CUDA sees no GPU"))?;
        let gpus = driver.count()?;
        if ordinal >= gpus {
            return Err(failure!(Unavailable, "CUDA sees only {}", count(gpus.into(), "GPU")));
        }
        let context =
            CudaContext::retain(weirs_driver()?, ordinal.into()).map_err(|why| failure!(Failed, "{why}"))?;
        Ok(Self { driver: Arc::new(driver), ordinal, context: Arc::new(ManuallyDrop::new(context)) })
    }

    pub fn model(&self) -> Option<String> {
        let [model, _] = self.driver.describe(self.ordinal);
        model
    }

    fn in_context<T>(&self, work: impl FnOnce(&Calls) -> Result<T>) -> Result<T> {
        self.context.enter(|_| Ok(work(&self.driver.0))).map_err(|why| failure!(Failed, "{why}"))?
    }

    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let (ordinal, mut address) = (self.ordinal, 0);
        // SAFETY: the result outlives the call.
        match self.in_context(|calls| Ok(unsafe { (calls.cuMemAlloc_v2)(&mut address, bytes) }))? {
            ERROR_OUT_OF_MEMORY => {
                Err(failure!(Unavailable, "cuda:{ordinal} is out of memory; ask for less"))
            }
            code => check("cuMemAlloc", code).map(|()| address),
        }
    }

    /// # Safety
    /// `allocate` gave the address, and nothing uses the memory any more.
    pub unsafe fn free(&self, address: usize) {
        // SAFETY: the caller's contract.
        let _ = self.in_context(|calls| Ok(unsafe { (calls.cuMemFree_v2)(address) }));
    }

    pub fn with_pinned<T>(&self, words: &[AtomicU64], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = words.as_ptr().cast();
        // SAFETY: the memory outlasts its registration.
        self.in_context(|calls| unsafe {
            check("cuMemHostRegister", (calls.cuMemHostRegister_v2)(start, size_of_val(words), 0))?;
            let result = work();
            check("cuMemHostUnregister", (calls.cuMemHostUnregister)(start)).and(result)
        })
    }

    /// Returns once the bytes are in place, which `cuMemcpy` alone does not always promise.
    ///
    /// # Safety
    /// Both ranges are allocated, and the first may be written.
    pub unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        self.in_context(|calls| unsafe {
            check("cuMemcpy", (calls.cuMemcpy)(to, from, bytes))?;
            check("cuCtxSynchronize", (calls.cuCtxSynchronize)())
        })
    }
}
