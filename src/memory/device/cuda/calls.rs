//! The driver's calls that check ranges and run Weir's kernel.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::base::error::{Result, error};
use crate::base::library::{HostLibrary, functions};
use crate::memory::device::cuda_api::driver::Handle;

functions! {
    Calls
    required {
        fn cuPointerGetAttribute(*mut c_void, c_int, u64) -> c_int;
        fn cuMemGetAddressRange_v2(*mut u64, *mut usize, u64) -> c_int;
        fn cuMemAlloc_v2(*mut u64, usize) -> c_int;
        fn cuMemFree_v2(u64) -> c_int;
        fn cuModuleLoadData(*mut Handle, *const c_void) -> c_int;
        fn cuModuleGetFunction(*mut Handle, Handle, *const c_char) -> c_int;
        fn cuModuleUnload(Handle) -> c_int;
        fn cuLaunchKernel(
            Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void
        ) -> c_int;
    }
    optional {
        fn cuStreamCreateWithPriority(*mut Handle, c_uint, c_int) -> c_int;
    }
}

// SAFETY: the table describes this library.
pub static CALLS: HostLibrary<Calls> = unsafe { HostLibrary::new("libcuda.so.1", Calls::find) };

pub fn required() -> Result<&'static Calls> {
    CALLS.get().ok_or_else(|| error!(Unsupported, "the driver lacks a call that it needs"))
}
