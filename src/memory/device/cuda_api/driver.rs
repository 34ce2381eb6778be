//! The calls of NVIDIA's driver API that all device memory needs.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use crate::base::error::{Result, error};
use crate::base::library::{HostLibrary, functions};

/// A context or a stream.
pub type Handle = usize;

pub const ERROR_NOT_INITIALIZED: c_int = 3;
pub const ERROR_INVALID_CONTEXT: c_int = 201;
pub const ERROR_NOT_READY: c_int = 600;
pub const ERROR_NOT_SUPPORTED: c_int = 801;
pub const POINTER_MEMORY_TYPE: c_int = 2;
pub const POINTER_SYNC_MEMOPS: c_int = 6;
pub const POINTER_DEVICE_ORDINAL: c_int = 9;
pub const MEMORY_TYPE_DEVICE: c_uint = 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const HOST_REGISTER_PORTABLE: c_uint = 1;
/// Lets kernels reach the memory too. A GPU that cannot do so still pins it.
pub const HOST_REGISTER_DEVICE_MAP: c_uint = 2;
pub const CAPTURE_MODE_RELAXED: c_int = 2;
pub const HANDLE_DMA_BUF_FD: c_int = 1;
/// `CUmemcpyAttributes`: sources are read in stream order, with no hints and no flags.
pub const COPY_ATTRIBUTES: [c_uint; 6] = [1, 0, 0, 0, 0, 0];

functions! {
    Driver
    required {
        fn cuGetErrorName(c_int, *mut *const c_char) -> c_int;
        fn cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, u64) -> c_int;
        fn cuPointerSetAttribute(*const c_void, c_int, u64) -> c_int;
        fn cuDeviceGet(*mut c_int, c_int) -> c_int;
        fn cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
        fn cuDevicePrimaryCtxRelease_v2(c_int) -> c_int;
        fn cuCtxPushCurrent_v2(Handle) -> c_int;
        fn cuCtxPopCurrent_v2(*mut Handle) -> c_int;
        fn cuThreadExchangeStreamCaptureMode(*mut c_int) -> c_int;
        fn cuStreamCreate(*mut Handle, c_uint) -> c_int;
        fn cuStreamSynchronize(Handle) -> c_int;
        fn cuStreamQuery(Handle) -> c_int;
        fn cuStreamDestroy_v2(Handle) -> c_int;
        fn cuMemcpyAsync(u64, u64, usize, Handle) -> c_int;
        fn cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> c_int;
        fn cuMemHostUnregister(*mut c_void) -> c_int;
    }
    optional {
        fn cuDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> c_int;
        fn cuMemGetHandleForAddressRange(*mut c_void, u64, usize, c_int, u64) -> c_int;
        // From CUDA 12.8. The second form, from 13.0, has no index of the failed copy.
        fn cuMemcpyBatchAsync(
            *const u64, *const u64, *const usize, usize, *const c_uint, *const usize, usize, *mut usize, Handle
        ) -> c_int;
        fn cuMemcpyBatchAsync_v2(
            *const u64, *const u64, *const usize, usize, *const c_uint, *const usize, usize, Handle
        ) -> c_int;
    }
}

// SAFETY: the table describes this library.
pub static DRIVER: HostLibrary<Driver> = unsafe { HostLibrary::new("libcuda.so.1", Driver::find) };

impl Driver {
    pub fn check(&self, call: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: on success the driver gives a static C string.
        let name = unsafe {
            if (self.cuGetErrorName)(code, &mut name) == 0 {
                CStr::from_ptr(name)
            } else {
                c"an unknown code"
            }
        };
        Err(error!(Device, "{call} failed with {} ({code})", name.to_string_lossy()))
    }

    /// `None` for all but live device memory.
    pub fn ordinal_of(&self, address: u64) -> Result<Option<c_int>> {
        let (mut kind, mut ordinal): (c_uint, c_int) = (0, 0);
        let names = [POINTER_MEMORY_TYPE, POINTER_DEVICE_ORDINAL];
        let places = [(&raw mut kind).cast(), (&raw mut ordinal).cast()];
        // SAFETY: each place has its attribute's type, and the address is only looked up.
        match unsafe { (self.cuPointerGetAttributes)(2, names.as_ptr(), places.as_ptr(), address) } {
            ERROR_NOT_INITIALIZED => Ok(None),
            code => self
                .check("cuPointerGetAttributes", code)
                .map(|()| (kind == MEMORY_TYPE_DEVICE).then_some(ordinal)),
        }
    }
}
