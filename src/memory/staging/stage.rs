//! One trip of some bytes through staging: a credit, then a block, then a copy.

use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Instant;

use super::copier::Lists;
use super::pool::{Block, HeldKey, Ticket};
use super::work::Work;
use super::{BLOCK_BYTES, Staging, StagingHandle};
use crate::base::error::Result;
use crate::memory::{Device, Direction};

/// Dropping it stops its copy, or waits for it, and then gives the block and the credit back.
pub struct Stage {
    staging_handle: StagingHandle,
    direction: Direction,
    /// `None` if its bytes take a slot of a GPU ring in place of a block.
    ticket: Option<Ticket>,
    block: Option<Block>,
    progress: Progress,
    /// The copier does not begin its copy from then on.
    pub expires_at: Option<Instant>,
}

enum Progress {
    NotOrdered,
    Ordered(u64),
    Finished(Result<()>),
}

impl Staging {
    /// Makes now the blocks that would be made at first need, as far as the device can.
    pub fn pin_all(self: &Arc<Self>, device: &Arc<dyn Device>) {
        let handle = StagingHandle::new(self.clone(), Waker::noop().clone());
        for direction in [Direction::FromDevice, Direction::ToDevice] {
            let with_block =
                |mut stage: Stage| matches!(stage.poll_block(device), Poll::Ready(Ok(_))).then_some(stage);
            drop(Vec::from_iter(std::iter::from_fn(|| with_block(Stage::new(&handle, direction)))));
        }
    }
}

impl Stage {
    pub fn new(staging_handle: &StagingHandle, direction: Direction) -> Self {
        let ticket = staging_handle.staging.pool(direction).ask(&staging_handle.waker);
        let mut stage = Self::without_block(staging_handle, direction);
        stage.ticket = Some(ticket);
        stage
    }

    pub fn without_block(staging_handle: &StagingHandle, direction: Direction) -> Self {
        Self {
            staging_handle: staging_handle.clone(),
            direction,
            ticket: None,
            block: None,
            progress: Progress::NotOrdered,
            expires_at: None,
        }
    }

    /// Gives the block's address. `device` pins a new one, if none is free.
    pub fn poll_block(&mut self, device: &Arc<dyn Device>) -> Poll<Result<u64>> {
        if let Progress::Finished(Err(why)) = &self.progress {
            return Poll::Ready(Err(why.clone()));
        } else if self.block.is_none() {
            let ticket = self.ticket.as_ref().expect("it has asked for a block");
            let Some(block) = self.staging_handle.staging.pool(self.direction).take(ticket, device) else {
                return Poll::Pending;
            };
            self.block = Some(block.inspect_err(|why| self.progress = Progress::Finished(Err(why.clone())))?);
        }
        Poll::Ready(Ok(self.address().expect("it has a block")))
    }

    pub fn direction(&self) -> Direction {
        self.direction
    }

    pub fn address(&self) -> Option<u64> {
        self.block.as_ref().map(Block::address)
    }

    /// As `address`, while the copier has no order for the block.
    pub fn idle_address(&self) -> Option<u64> {
        self.address().filter(|_| !matches!(self.progress, Progress::Ordered(_)))
    }

    /// The block's key on the NIC at a place. `register` is asked once for each `nic` that comes to be there, and what
    /// it gives lives until the next.
    pub fn key_on(
        &mut self,
        place: usize,
        nic: usize,
        register: impl FnOnce(u64, u64) -> Result<HeldKey>,
    ) -> Result<u32> {
        let block = self.block.as_mut().expect("the caller has polled for the block");
        if block.keys.get(&place).is_none_or(|(holder, _)| *holder != nic) {
            let mr = register(block.address(), BLOCK_BYTES as u64)?;
            block.keys.insert(place, (nic, mr));
        }
        Ok(block.keys[&place].1.0)
    }

    /// Whether it waits for a credit or for the copier, and so not for a peer.
    pub fn is_waiting(&self) -> bool {
        match self.progress {
            Progress::NotOrdered => self.block.is_none(),
            Progress::Ordered(_) => true,
            Progress::Finished(_) => false,
        }
    }

    /// Has the copier make the copies that `lists` gives for the block's address.
    ///
    /// # Safety
    /// They lie within the block. Their device ranges are lent until this is ready, or until `recall`
    /// or the drop returns. The block is left alone for as long.
    pub unsafe fn poll_copy(
        &mut self,
        device: &Arc<dyn Device>,
        lists: impl FnOnce(u64) -> Lists,
    ) -> Poll<Result<()>> {
        let address = ready!(self.poll_block(device))?;
        // SAFETY: the caller's contract.
        unsafe { self.poll_order(|| Work::across(lists(address))) }
    }

    /// Has the copier do the work.
    ///
    /// # Safety
    /// As for `Work::run`, until this is ready, or until `recall` or the drop returns.
    pub unsafe fn poll_order(&mut self, work: impl FnOnce() -> Vec<Work>) -> Poll<Result<()>> {
        let copier = self.staging_handle.staging.copier(self.direction);
        match self.progress {
            Progress::NotOrdered => {
                // SAFETY: the caller's contract, and `drop` recalls the order.
                let order = unsafe { copier.order_work(work(), self.expires_at, &self.staging_handle.waker) };
                self.progress = order.map_or_else(|why| Progress::Finished(Err(why)), Progress::Ordered);
            }
            Progress::Ordered(order) => {
                self.progress = copier.result(order).map_or(Progress::Ordered(order), Progress::Finished);
            }
            Progress::Finished(_) => {}
        }
        self.result().map_or(Poll::Pending, Poll::Ready)
    }

    pub fn result(&self) -> Option<Result<()>> {
        if let Progress::Finished(result) = &self.progress { Some(result.clone()) } else { None }
    }

    /// Copies on the calling thread.
    ///
    /// # Safety
    /// As for `Device::copy`.
    pub unsafe fn copy_now(&self, lists: &Lists) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.staging_handle.staging.copier(self.direction).copy_now(lists) }
    }

    /// On return no copy is under way. One that had not begun is ordered again by the next `poll_copy`.
    pub fn recall(&mut self) {
        if let Progress::Ordered(order) = self.progress {
            let result = self.staging_handle.staging.copier(self.direction).recall(order);
            self.progress = result.map_or(Progress::NotOrdered, Progress::Finished);
        }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.recall();
        if let Some(ticket) = &self.ticket {
            self.staging_handle.staging.pool(self.direction).give_back(ticket, self.block.take());
        }
    }
}
