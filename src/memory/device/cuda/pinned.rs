//! Host memory that a GPU reaches directly.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::sync::Arc;

use super::Gpu;
use super::driver::HOST_REGISTER_PORTABLE;
use crate::base::error::{Result, error};
use crate::base::sys;
use crate::memory::device::PinnedMemory;

pub fn allocate(gpu: Arc<Gpu>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
    let layout = Layout::from_size_align(bytes, sys::page_bytes()).expect("a block is small");
    // SAFETY: a block is never empty.
    let start = unsafe { alloc_zeroed(layout) };
    if start.is_null() {
        return Err(error!(Limit, "out of memory"));
    }
    let mut memory = Registered { gpu, address: start as u64, layout, is_registered: false };
    memory.gpu.in_context(|driver| {
        // SAFETY: the range is ours, and `drop` unregisters it first.
        let code = unsafe { (driver.cuMemHostRegister_v2)(start.cast(), bytes, HOST_REGISTER_PORTABLE) };
        driver.check("cuMemHostRegister", code)
    })?;
    memory.is_registered = true;
    Ok(Box::new(memory))
}

/// Our own pages, so that they stay mapped whatever becomes of the context.
struct Registered {
    gpu: Arc<Gpu>,
    address: u64,
    layout: Layout,
    is_registered: bool,
}

// SAFETY: it owns the allocation, and frees it only in `drop`.
unsafe impl PinnedMemory for Registered {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: the memory came from `alloc_zeroed` with this layout, and no copy uses it any more.
        unsafe {
            if self.is_registered {
                let _ = self.gpu.in_context(|driver| Ok((driver.cuMemHostUnregister)(self.address as _)));
            }
            dealloc(self.address as *mut u8, self.layout);
        }
    }
}
