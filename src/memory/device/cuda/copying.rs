//! Copies to and from a GPU, on Weir's own streams.

use super::Gpu;
use super::driver::{COPY_ATTRIBUTES, ERROR_NOT_SUPPORTED, Handle, STREAM_NON_BLOCKING};
use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::memory::device::{DeviceCopy, Direction, columns, write_twice};

impl Gpu {
    /// # Safety
    /// As for `Device::copy`.
    pub(super) unsafe fn copy_and_wait(&self, direction: Direction, copies: &[DeviceCopy]) -> Result<()> {
        // SAFETY: the stream is ours alone, and is waited for even if only some copies were taken.
        self.in_context(|driver| unsafe {
            let mut stream = lock(&self.streams).pop().unwrap_or(0);
            if stream == 0 {
                // Non-blocking, so that it does not wait for the kernels on the default stream.
                driver.check("cuStreamCreate", (driver.cuStreamCreate)(&mut stream, STREAM_NON_BLOCKING))?;
            }
            let enqueued = self.enqueue(direction, copies, stream);
            let finished = driver.check("cuStreamSynchronize", (driver.cuStreamSynchronize)(stream));
            lock(&self.streams).push(stream);
            enqueued.and(finished)
        })
    }

    /// # Safety
    /// As for `Device::copy`, until `stream` has been waited for.
    unsafe fn enqueue(&self, direction: Direction, copies: &[DeviceCopy], stream: Handle) -> Result<()> {
        let driver = self.driver;
        for &DeviceCopy { device, .. } in copies {
            // The driver takes an address that it does not know for the host's, and has the CPU touch it.
            driver.ordinal_of(device)?.ok_or_else(|| {
                error!(Device, "{device:#x} is not device memory; was it freed while it was registered?")
            })?;
        }
        let (to, from, sizes) = columns(direction, copies);
        let (count, attributes, first) = (copies.len(), COPY_ATTRIBUTES.as_ptr(), &0);
        // SAFETY: the columns have `count` entries, and the caller lends what they name.
        let batched = unsafe {
            let (to, from, sizes) = (to.as_ptr(), from.as_ptr(), sizes.as_ptr());
            match (driver.cuMemcpyBatchAsync_v2, driver.cuMemcpyBatchAsync) {
                _ if count == 1 || write_twice(direction, copies) => ERROR_NOT_SUPPORTED,
                (Some(batch), _) => batch(to, from, sizes, count, attributes, first, 1, stream),
                (_, Some(batch)) => batch(to, from, sizes, count, attributes, first, 1, &mut 0, stream),
                _ => ERROR_NOT_SUPPORTED,
            }
        };
        if batched != ERROR_NOT_SUPPORTED {
            return driver.check("cuMemcpyBatchAsync", batched);
        }
        (0..count).try_for_each(|at| {
            // SAFETY: the caller lends both ranges.
            driver.check("cuMemcpyAsync", unsafe {
                (driver.cuMemcpyAsync)(to[at], from[at], sizes[at], stream)
            })
        })
    }
}
