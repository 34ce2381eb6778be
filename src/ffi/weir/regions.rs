//! Registration: Mooncake Store's call, and twins of Mooncake's own.

use std::ffi::{c_int, c_void};

use ffi_support::FfiStr;

use crate::base::error::Result;
use crate::engine::Engine;
use crate::ffi::arguments::{array, text};
use crate::ffi::boundary::status;
use crate::ffi::codes::negative;
use crate::ffi::types::mooncake::{buffer_entry_t, transfer_engine_t};
use crate::memory::RegionSpec;

unsafe fn register(
    engine: &Engine,
    buffers: &[buffer_entry_t],
    location: &FfiStr<'_>,
    remote_accessible: bool,
    publish: bool,
) -> Result<()> {
    let location = text(location, "the location")?;
    let spec = |buffer: &buffer_entry_t| {
        RegionSpec::host(buffer.addr as u64, buffer.length as u64, location, remote_accessible)
    };
    // SAFETY: the C caller lends the memory until it unregisters it.
    unsafe { engine.registrar.register(buffers.iter().map(spec)) }?;
    if publish && remote_accessible {
        engine.publication.await_publication();
    }
    Ok(())
}

/// Mooncake Store's call, with the engine for `this`. As registerLocalMemory; unregisterLocalMemory
/// undoes it. Without `update_metadata` it does not wait for a metadata store, but still publishes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn RegisterLocalMemory(
    engine: transfer_engine_t,
    addr: *mut c_void,
    length: usize,
    location: FfiStr<'_>,
    remote_accessible: bool,
    update_metadata: bool,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { weir_register_memory(engine, addr, length, location, remote_accessible, update_metadata) }
}

/// The twin of RegisterLocalMemory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_register_memory(
    engine: transfer_engine_t,
    addr: *mut c_void,
    length: usize,
    location: FfiStr<'_>,
    remote_accessible: bool,
    update_metadata: bool,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    status("RegisterLocalMemory", engine, negative, |engine| unsafe {
        register(engine, &[buffer_entry_t { addr, length }], &location, remote_accessible, update_metadata)
    })
}

/// The twin of registerLocalMemory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_register_local_memory(
    engine: transfer_engine_t,
    addr: *mut c_void,
    length: usize,
    location: FfiStr<'_>,
    remote_accessible: c_int,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    status("registerLocalMemory", engine, negative, |engine| unsafe {
        register(engine, &[buffer_entry_t { addr, length }], &location, remote_accessible != 0, true)
    })
}

/// The twin of unregisterLocalMemory.
#[unsafe(no_mangle)]
pub extern "C" fn weir_unregister_local_memory(engine: transfer_engine_t, addr: *mut c_void) -> c_int {
    status("unregisterLocalMemory", engine, negative, |engine| engine.registrar.unregister(&[addr as u64]))
}

/// The twin of registerLocalMemoryBatch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_register_local_memory_batch(
    engine: transfer_engine_t,
    buffer_list: *mut buffer_entry_t,
    buffer_len: usize,
    location: FfiStr<'_>,
) -> c_int {
    // SAFETY: the contract in `ffi`.
    status("registerLocalMemoryBatch", engine, negative, |engine| unsafe {
        register(engine, array(buffer_list, buffer_len, "buffer_list")?, &location, true, true)
    })
}

/// The twin of unregisterLocalMemoryBatch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_unregister_local_memory_batch(
    engine: transfer_engine_t,
    addr_list: *mut *mut c_void,
    addr_len: usize,
) -> c_int {
    status("unregisterLocalMemoryBatch", engine, negative, |engine| {
        const { assert!(size_of::<*mut c_void>() == size_of::<u64>()) };
        // SAFETY: the contract in `ffi`, and a pointer can be read as a number of its size.
        engine.registrar.unregister(unsafe { array(addr_list.cast::<u64>(), addr_len, "addr_list") }?)
    })
}
