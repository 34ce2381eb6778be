//! Readying GPU memory for a NIC.

use std::ffi::{c_int, c_uint};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use super::Gpu;
use super::driver::{ERROR_NOT_SUPPORTED, HANDLE_DMA_BUF_FD, POINTER_SYNC_MEMOPS};
use crate::base::sys;
use crate::memory::device::{DmaBuf, Exposure};

impl Gpu {
    pub(super) fn expose_range(&self, start: u64, length: u64) -> Option<Exposure> {
        let page = sys::page_bytes() as u64;
        let (first, end) = (start / page * page, (start + length).next_multiple_of(page));
        // SAFETY: the values outlive the calls, and an fd that the driver gives is ours to close.
        let dmabuf = self.in_context(|driver| unsafe {
            // GPUDirect asks for this. Memory from cuMemCreate refuses it, and works without.
            (driver.cuPointerSetAttribute)(ptr::from_ref::<c_uint>(&1).cast(), POINTER_SYNC_MEMOPS, start);
            let mut fd: c_int = -1;
            let code = driver.cuMemGetHandleForAddressRange.map_or(ERROR_NOT_SUPPORTED, |export| {
                sys::opening(|| {
                    export((&raw mut fd).cast(), first, (end - first) as usize, HANDLE_DMA_BUF_FD, 0)
                })
            });
            driver.check("cuMemGetHandleForAddressRange", code)?;
            Ok(DmaBuf { fd: OwnedFd::from_raw_fd(fd), offset: start - first })
        });
        Some(Exposure {
            dmabuf: dmabuf.inspect_err(|why| log::debug!("no dmabuf for {start:#x}: {why}")).ok(),
        })
    }
}
