//! Readying GPU memory for a NIC, and making what a NIC has written visible.

use std::ffi::{c_int, c_uint};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use crate::base::error::Result;
use crate::base::library::{HostLibrary, functions};
use crate::base::{logging, sys};
use crate::memory::device::cuda_api::driver::{ERROR_NOT_SUPPORTED, HANDLE_DMA_BUF_FD, POINTER_SYNC_MEMOPS};
use crate::memory::device::cuda_api::{Context, stalls};
use crate::memory::device::{DmaBuf, Exposure};

/// Every primary context reports it, but it is not among the flags that can be set.
const CONTEXT_MAP_HOST: c_uint = 0x08;
const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
const ATTRIBUTE_FLUSH_OPTIONS: c_int = 117;
const ATTRIBUTE_WRITES_ORDERING: c_int = 118;
const FLUSH_OPTION_HOST: c_int = 1;
const FLUSH_CURRENT_CONTEXT: c_int = 0;
/// As an ordering and as a scope: the GPU that has the memory.
const OWNER: c_int = 100;

const UNSYNCHRONISED: &str = "the CUDA driver cannot make blocking copies into cuMemCreate memory finish before they \
    return; synchronise after them before a transfer over RDMA, or update to CUDA 12.1";

functions! {
    Calls
    required {
        fn cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
        fn cuCtxGetFlags(*mut c_uint) -> c_int;
    }
    optional {
        // From CUDA 12.1 and 11.3.
        fn cuCtxSetFlags(c_uint) -> c_int;
        fn cuFlushGPUDirectRDMAWrites(c_int, c_int) -> c_int;
    }
}

// SAFETY: the table describes this library.
static CALLS: HostLibrary<Calls> = unsafe { HostLibrary::new("libcuda.so.1", Calls::find) };

/// In the current context. Gives whether it could.
fn synchronise_all_copies() -> bool {
    let Some(Calls { cuCtxGetFlags: get, cuCtxSetFlags: Some(set), .. }) = CALLS.get() else { return false };
    let mut flags = 0;
    // SAFETY: `flags` outlives the call.
    unsafe {
        get(&mut flags) == 0
            && (flags & CONTEXT_SYNC_MEMOPS != 0 || set(flags & !CONTEXT_MAP_HOST | CONTEXT_SYNC_MEMOPS) == 0)
    }
}

/// `None` if the GPU orders a NIC's writes by itself, or cannot be told to.
pub fn flush_call(context: &Context) -> Option<unsafe extern "C" fn(c_int, c_int) -> c_int> {
    let calls = CALLS.get()?;
    let attribute = |name| {
        let mut value = 0;
        // SAFETY: `value` outlives the call.
        (unsafe { (calls.cuDeviceGetAttribute)(&mut value, name, context.device) } == 0).then_some(value)
    };
    let flush = calls.cuFlushGPUDirectRDMAWrites?;
    (attribute(ATTRIBUTE_WRITES_ORDERING)? < OWNER
        && attribute(ATTRIBUTE_FLUSH_OPTIONS)? & FLUSH_OPTION_HOST != 0)
        .then_some(flush)
}

pub fn flush_writes(context: &Context) -> Result<()> {
    let Some(flush) = flush_call(context) else { return Ok(()) };
    let _call = stalls::Call::begin();
    context.enter(|driver| {
        // SAFETY: it takes only numbers.
        driver.check("cuFlushGPUDirectRDMAWrites", unsafe { flush(FLUSH_CURRENT_CONTEXT, OWNER) })
    })
}

pub fn expose_range(context: &Context, start: u64, length: u64) -> Option<Exposure> {
    let page = sys::page_bytes() as u64;
    let (first, end) = (start / page * page, (start + length).next_multiple_of(page));
    // SAFETY: the values outlive the calls, and an fd that the driver gives is ours to close.
    let dmabuf = context.enter(|driver| unsafe {
        // Or a blocking copy may return, and the NIC begin, before its bytes are in place. Memory from cuMemCreate
        // refuses the attribute.
        if (driver.cuPointerSetAttribute)(ptr::from_ref::<c_uint>(&1).cast(), POINTER_SYNC_MEMOPS, start) != 0
            && !synchronise_all_copies()
        {
            logging::warn_once(UNSYNCHRONISED);
        }
        let mut fd: c_int = -1;
        let code = driver.cuMemGetHandleForAddressRange.map_or(ERROR_NOT_SUPPORTED, |export| {
            sys::opening(|| export((&raw mut fd).cast(), first, (end - first) as usize, HANDLE_DMA_BUF_FD, 0))
        });
        driver.check("cuMemGetHandleForAddressRange", code)?;
        Ok(DmaBuf { fd: OwnedFd::from_raw_fd(fd), offset: start - first })
    });
    Some(Exposure { dmabuf: dmabuf.inspect_err(|why| log::debug!("no dmabuf for {start:#x}: {why}")).ok() })
}
