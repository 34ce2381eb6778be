//! Host memory that a GPU reaches directly.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ffi::c_uint;
use std::sync::Arc;

use super::Gpu;
use super::driver::{Driver, HOST_REGISTER_PORTABLE};
use crate::base::error::{Result, error};
use crate::base::sys;
use crate::memory::device::PinnedMemory;

/// Lets kernels reach it too. A GPU that cannot do so still pins it.
const HOST_REGISTER_DEVICE_MAP: c_uint = 2;

/// Our own pages, so that they stay mapped whatever becomes of the context. They are made and dropped in one.
pub struct Pages {
    address: u64,
    layout: Layout,
    pinned_by: Option<&'static Driver>,
}

impl Pages {
    pub fn pin(driver: &'static Driver, bytes: usize) -> Result<Self> {
        assert!(bytes > 0, "pinned memory is never empty");
        let layout = Layout::from_size_align(bytes, sys::page_bytes()).expect("a block is small");
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() {
            return Err(error!(Limit, "out of memory"));
        }
        let mut pages = Self { address: start as u64, layout, pinned_by: None };
        let flags = HOST_REGISTER_PORTABLE | HOST_REGISTER_DEVICE_MAP;
        // SAFETY: the range is ours, and `drop` unregisters it first.
        driver.check("cuMemHostRegister", unsafe {
            (driver.cuMemHostRegister_v2)(start.cast(), bytes, flags)
        })?;
        pages.pinned_by = Some(driver);
        Ok(pages)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is ours and initialised, and no copy on it outlasts the call that makes it.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.layout.size()) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the memory came from `alloc_zeroed` with this layout, and no copy uses it any more.
        unsafe {
            self.pinned_by.inspect(|driver| _ = (driver.cuMemHostUnregister)(self.address as _));
            dealloc(self.address as *mut u8, self.layout);
        }
    }
}

pub fn allocate(gpu: Arc<Gpu>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
    let pages = gpu.in_context(|_| Pages::pin(gpu.driver, bytes))?;
    Ok(Box::new(Block { gpu, pages: Some(pages) }))
}

/// Pages that any thread may drop.
struct Block {
    gpu: Arc<Gpu>,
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
        let _ = self.gpu.in_context(|_| Ok(self.pages.take().map(drop)));
    }
}
