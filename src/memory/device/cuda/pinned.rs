//! Host memory that a GPU reaches directly.

use std::ptr;
use std::sync::Arc;

use crate::base::error::{Result, error};
use crate::memory::device::PinnedMemory;
use crate::memory::device::cuda_api::Context;
use crate::memory::device::cuda_api::driver::{Driver, HOST_REGISTER_DEVICE_MAP, HOST_REGISTER_PORTABLE};

/// Our own pages, so that they stay mapped whatever becomes of the context. They are made and dropped in one.
pub struct Pages {
    address: u64,
    bytes: usize,
    pinned_by: Option<&'static Driver>,
}

impl Pages {
    pub fn pin(driver: &'static Driver, bytes: usize) -> Result<Self> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping at an address that the kernel picks.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, access, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(error!(Limit, "out of memory"));
        }
        let mut pages = Self { address: start as u64, bytes, pinned_by: None };
        // Where a fork shares pinned pages, as before Linux 5.9, our next write would leave the GPU with the old ones.
        // SAFETY: the range was just mapped, and a forked child uses no engine of its parent.
        unsafe { libc::madvise(start, bytes, libc::MADV_DONTFORK) };
        let flags = HOST_REGISTER_PORTABLE | HOST_REGISTER_DEVICE_MAP;
        // SAFETY: the range is ours, and `drop` unregisters it first.
        driver.check("cuMemHostRegister", unsafe { (driver.cuMemHostRegister_v2)(start, bytes, flags) })?;
        pages.pinned_by = Some(driver);
        Ok(pages)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours, and whoever gives the GPU its address waits before using this.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `pin` made this mapping, and no copy uses it any more.
        unsafe {
            self.pinned_by.inspect(|driver| _ = (driver.cuMemHostUnregister)(self.address as _));
            libc::munmap(self.address as _, self.bytes);
        }
    }
}

pub fn allocate(context: Arc<Context>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
    let pages = context.enter(|_| Pages::pin(context.driver, bytes))?;
    Ok(Box::new(Block { context, pages: Some(pages) }))
}

/// Pages that any thread may drop.
struct Block {
    context: Arc<Context>,
    pages: Option<Pages>,
}

// SAFETY: it owns the allocation, and frees it only in `drop`.
unsafe impl PinnedMemory for Block {
    fn address(&self) -> u64 {
        self.pages.as_ref().expect("only `drop` takes them").address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = self.context.enter(|_| Ok(self.pages.take().map(drop)));
    }
}
