//! One of Weir's own streams, and the driver's way to make a list of moves on it.

use std::ffi::c_int;

use super::calls::CALLS;
use crate::base::error::Result;
use crate::memory::device::cuda_api::driver::{
    COPY_ATTRIBUTES, Driver, ERROR_NOT_READY, ERROR_NOT_SUPPORTED, Handle, STREAM_NON_BLOCKING,
};
use crate::memory::device::{Move, columns};

/// The driver takes this as its highest. The kernel then gets the next multiprocessors that fall free.
const PRIORITY: c_int = -100;

/// It is made, used and dropped in one context.
pub struct CopyStream {
    driver: &'static Driver,
    stream: Handle,
}

impl CopyStream {
    pub fn new(driver: &'static Driver) -> Result<Self> {
        let mut stream = 0;
        // SAFETY: the result outlives the call.
        let code = unsafe {
            // Non-blocking, so that it does not wait for the kernels on the default stream.
            match CALLS.get().and_then(|calls| calls.cuStreamCreateWithPriority) {
                Some(create) => create(&mut stream, STREAM_NON_BLOCKING, PRIORITY),
                None => (driver.cuStreamCreate)(&mut stream, STREAM_NON_BLOCKING),
            }
        };
        driver.check("cuStreamCreate", code).map(|()| Self { driver, stream })
    }

    pub fn handle(&self) -> Handle {
        self.stream
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        self.driver.check("cuStreamSynchronize", unsafe { (self.driver.cuStreamSynchronize)(self.stream) })
    }

    /// Fails if its work has.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is ours.
        match unsafe { (self.driver.cuStreamQuery)(self.stream) } {
            ERROR_NOT_READY => Ok(false),
            code => self.driver.check("cuStreamQuery", code).map(|()| true),
        }
    }

    /// Has the driver make the moves, and waits even if it took only some.
    ///
    /// # Safety
    /// They have passed `ranges::check`, and are lent to Weir.
    pub unsafe fn run_copies(&mut self, moves: &[Move], are_independent: bool) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.enqueue(moves, are_independent) }.and(self.wait())
    }

    /// # Safety
    /// As for `run_copies`, until the stream has been waited for.
    unsafe fn enqueue(&self, moves: &[Move], are_independent: bool) -> Result<()> {
        let (driver, stream, (to, from, sizes)) = (self.driver, self.stream, columns(moves));
        let (count, attributes, first) = (moves.len(), COPY_ATTRIBUTES.as_ptr(), &0);
        // SAFETY: the columns have `count` entries, and the caller lends what they name.
        let batched = unsafe {
            let (to, from, sizes) = (to.as_ptr(), from.as_ptr(), sizes.as_ptr());
            match (driver.cuMemcpyBatchAsync_v2, driver.cuMemcpyBatchAsync) {
                _ if count <= 1 || !are_independent => ERROR_NOT_SUPPORTED,
                (Some(batch), _) => batch(to, from, sizes, count, attributes, first, 1, stream),
                (_, Some(batch)) => batch(to, from, sizes, count, attributes, first, 1, &mut 0, stream),
                _ => ERROR_NOT_SUPPORTED,
            }
        };
        if batched != ERROR_NOT_SUPPORTED {
            return driver.check("cuMemcpyBatchAsync", batched);
        }
        moves.iter().try_for_each(|&Move { to, from, bytes }| {
            // SAFETY: the caller lends both ranges.
            driver.check("cuMemcpyAsync", unsafe { (driver.cuMemcpyAsync)(to, from, bytes, stream) })
        })
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours and idle.
        unsafe { (self.driver.cuStreamDestroy_v2)(self.stream) };
    }
}
