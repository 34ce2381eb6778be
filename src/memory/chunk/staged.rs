//! A chunk's device extents on their way through staging.
//!
//! Outgoing: add, `load`, move. Incoming: add, `make_room`, move, `store`. Each step is asked again
//! after the staging handle's waker has been woken, and is ready at once for a chunk of host memory.

use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Instant;

use super::{Chunk, Extent, Place};
use crate::base::error::Result;
use crate::memory::{
    BLOCK_BYTES, Device, DeviceCopy, Direction, Lease, Stage, StagingHandle, Stream, default_streams,
};

fn device_of<'a>(leases: &'a [Option<Lease>], extent: &Extent) -> Option<(&'a Arc<dyn Device>, usize)> {
    let Place::Device(offset) = extent.place else { return None };
    Some((leases[extent.lease?].as_ref()?.region().spec.device.as_ref()?, offset))
}

/// `host` gives an extent's host address from its offset in a staging block.
fn lists(
    extents: &[Extent],
    leases: &[Option<Lease>],
    host: impl Fn(&Extent, usize) -> u64,
) -> Vec<(Arc<dyn Device>, Vec<DeviceCopy>)> {
    let mut lists: Vec<(Arc<dyn Device>, Vec<DeviceCopy>)> = Vec::new();
    for extent in extents {
        let Some((device, offset)) = device_of(leases, extent) else { continue };
        let copy = DeviceCopy { device: extent.address, host: host(extent, offset), bytes: extent.bytes };
        match lists.iter_mut().find(|list| Arc::ptr_eq(&list.0, device)) {
            Some(list) => list.1.push(copy),
            None => lists.push((device.clone(), vec![copy])),
        }
    }
    lists
}

impl Chunk {
    pub fn is_staged(&self) -> bool {
        self.device_bytes > 0
    }

    /// Whether it waits for a staging block or a device copy.
    pub fn awaits_staging(&self) -> bool {
        self.stage.as_ref().is_some_and(Stage::is_waiting)
    }

    /// Of the GPUs whose memory it holds.
    pub fn default_streams(&self) -> Vec<Stream> {
        default_streams(
            self.leases.held.iter().flatten().filter_map(|lease| lease.region().spec.device.as_ref()),
        )
    }

    /// Any of the devices that it still has an extent on.
    fn a_device(&self) -> Option<Arc<dyn Device>> {
        assert!(
            self.device_bytes <= BLOCK_BYTES || self.slot.is_some(),
            "a link's bursts fit a staging block"
        );
        let extents = if self.is_staged() { &self.extents[..] } else { &[] };
        extents
            .iter()
            .find_map(|extent| device_of(&self.leases.held, extent))
            .map(|(device, _)| device.clone())
    }

    fn copy(&mut self, staging_handle: &StagingHandle, direction: Direction) -> Poll<Result<()>> {
        let Some(device) = self.a_device() else { return Poll::Ready(Ok(())) };
        if self.slot.is_some() {
            return self.copy_through_slot(staging_handle, direction);
        }
        let stage = self.stage.get_or_insert_with(|| Stage::new(staging_handle, direction));
        let lists = |block| lists(&self.extents, &self.leases.held, |_, offset| block + offset as u64);
        // SAFETY: the extents fit the block. `set_aside`, `discard` and `clear` give their leases up only
        // after the copy has finished or been recalled, and `piece` gives no part of the block meanwhile.
        unsafe { stage.poll_copy(&device, lists) }
    }

    /// Fetches an outgoing chunk's device extents.
    pub fn load(&mut self, staging_handle: &StagingHandle) -> Poll<Result<()>> {
        self.copy(staging_handle, Direction::FromDevice)
    }

    /// Gives whether an incoming chunk can take its bytes.
    pub fn make_room(&mut self, staging_handle: &StagingHandle) -> bool {
        self.assert_writable();
        let Some(device) = self.a_device() else {
            // Its device extents have all been turned away.
            self.stage = None;
            return true;
        };
        if self.slot.is_some() {
            self.stage.get_or_insert_with(|| Stage::without_block(staging_handle, Direction::ToDevice));
            return true;
        }
        let stage = self.stage.get_or_insert_with(|| Stage::new(staging_handle, Direction::ToDevice));
        let block = stage.poll_block(&device);
        if let Poll::Ready(Err(_)) = block {
            // The bytes must still be read. `store` gives the failure.
            self.aside.resize(self.bytes, 0);
        }
        block.is_ready()
    }

    /// Has `store` fail as `Stale` unless its copy begins before `time`. The chunk is full.
    pub fn store_only_before(&mut self, time: Instant) {
        self.stage.iter_mut().for_each(|stage| stage.expires_at = Some(time));
    }

    /// Delivers the device extents of an incoming chunk that is full.
    pub fn store(&mut self, staging_handle: &StagingHandle) -> Poll<Result<()>> {
        self.copy(staging_handle, Direction::ToDevice)
    }

    /// As `store`, once that has been called, but does not wait for the copier's other work.
    pub fn store_now(&mut self) -> Result<()> {
        let Some(stage) = &mut self.stage else { return Ok(()) };
        stage.recall();
        stage.result().unwrap_or_else(|| {
            let block = stage.address().expect("a full chunk has its block");
            // SAFETY: the extents fit the block, and are leased.
            unsafe {
                stage.copy_now(&lists(&self.extents, &self.leases.held, |_, offset| block + offset as u64))
            }
        })
    }

    /// On return no device copy is under way, until the next `load` or `store`.
    pub fn recall(&mut self) {
        self.stage.iter_mut().for_each(Stage::recall);
    }

    /// Moves the whole chunk, end to end, to or from the block of a stage that is not its own, so that a NIC takes
    /// that block with no further copy. It keeps the stage until it is ready.
    pub fn poll_through(&mut self, lent: &mut Option<Stage>) -> Poll<Result<()>> {
        if let Some(stage) = lent.take() {
            let block = stage.idle_address().expect("the caller has polled for the block");
            let is_incoming = stage.direction() == Direction::ToDevice;
            assert!(self.bytes <= BLOCK_BYTES, "a link's bursts fit a staging block");
            assert!(self.moved == 0 && self.stage.is_none(), "a chunk moves in only one way");
            if is_incoming {
                self.assert_writable();
            }
            self.split_runs();
            for extent in self.extents.iter().filter(|extent| extent.place == Place::Host) {
                let (user, staged) = (extent.address as *mut u8, (block + extent.offset as u64) as *mut u8);
                let (to, from) = if is_incoming { (user, staged) } else { (staged, user) };
                // SAFETY: the extent lies within the block, and its memory is leased or kept mapped by its submitter.
                unsafe { to.copy_from(from, extent.bytes) };
            }
            self.stage = Some(stage);
        }
        let mut result = Ok(());
        if let (Some(device), Some(stage)) = (self.a_device(), &mut self.stage) {
            assert!(self.bytes <= BLOCK_BYTES, "a link's bursts fit a staging block");
            let lists =
                |block| lists(&self.extents, &self.leases.held, |extent, _| block + extent.offset as u64);
            // SAFETY: as in `copy`.
            result = ready!(unsafe { stage.poll_copy(&device, lists) });
        }
        *lent = self.stage.take();
        Poll::Ready(result)
    }
}
