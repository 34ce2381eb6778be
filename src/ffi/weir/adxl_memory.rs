//! The calls behind `adxl::AdxlEngine`'s static memory functions.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use super::adxl_codes::{is_host, logged};
use crate::adxl::fabric;
use crate::base::error::error;
use crate::ffi::arguments::output;

/// Host memory from the Ascend runtime, for the calling thread's device. It needs no engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_adxl_malloc_mem(mem_type: c_int, size: usize, ptr: *mut *mut c_void) -> u32 {
    logged("MallocMem", || {
        // SAFETY: the contract in `ffi`.
        let place = unsafe { output(ptr, "ptr") }?.write(null_mut());
        if !is_host(mem_type)? {
            return Err(error!(Unsupported, "it allocates only host memory; use aclrtMalloc").into());
        }
        *place = with_exposed_provenance_mut(fabric::allocate(size)?);
        Ok(())
    })
}

/// Undoes weir_adxl_malloc_mem, from any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_adxl_free_mem(ptr: *mut c_void) -> u32 {
    // SAFETY: the C caller gives the memory up.
    logged("FreeMem", || Ok(unsafe { fabric::free(ptr.addr()) }?))
}

/// Fills the 128 bytes of an aclrtMemFabricHandle for memory from weir_adxl_malloc_mem.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_adxl_export_mem(ptr: *mut c_void, fabric_handle: *mut c_void) -> u32 {
    logged("ExportToShareableHandle", || {
        // SAFETY: the contract in `ffi`.
        unsafe { output(fabric_handle.cast(), "fabric_handle") }?.write(fabric::export(ptr.addr())?);
        Ok(())
    })
}
