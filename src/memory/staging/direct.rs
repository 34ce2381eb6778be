//! A copy that needs no block, because the device reaches both of its ends.

use std::task::Poll;

use super::StagingHandle;
use super::work::Work;
use crate::base::error::Result;
use crate::memory::Direction;

/// Dropping it stops its copy, or waits for it.
pub struct DirectCopy {
    staging_handle: StagingHandle,
    direction: Direction,
    /// Until its result has been given.
    order: Option<u64>,
}

impl DirectCopy {
    /// # Safety
    /// As for `Work::run`, until this is ready, or until `recall` or the drop returns.
    pub unsafe fn order(staging_handle: &StagingHandle, direction: Direction, work: Work) -> Result<Self> {
        let StagingHandle { staging, waker, .. } = staging_handle;
        // SAFETY: the caller's contract, and `drop` recalls the order.
        let order = unsafe { staging.copier(direction).order_work(vec![work], None, waker) }?;
        Ok(Self { staging_handle: staging_handle.clone(), direction, order: Some(order) })
    }

    /// It is ready once.
    pub fn poll(&mut self) -> Poll<Result<()>> {
        let copier = self.staging_handle.staging.copier(self.direction);
        let Some(result) = self.order.and_then(|order| copier.result(order)) else { return Poll::Pending };
        self.order = None;
        Poll::Ready(result)
    }

    /// Gives `None` if the copy had not begun, and else waits for its result.
    pub fn recall(&mut self) -> Option<Result<()>> {
        self.staging_handle.staging.copier(self.direction).recall(self.order.take()?)
    }
}

impl Drop for DirectCopy {
    fn drop(&mut self) {
        self.recall();
    }
}
