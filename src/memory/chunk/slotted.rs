//! A chunk whose bytes travel in a slot of a GPU ring, laid out as they would be in the stream.
//!
//! It is loaded and stored as any chunk of device memory is, but has nothing for a pipe to move.

use std::sync::Arc;
use std::task::Poll;

use super::{Chunk, Extent, Leases, Place};
use crate::base::error::Result;
use crate::memory::{Direction, Move, Slot, Stage, StagingHandle, Work};

fn is_in_reach(slot: &Slot, leases: &Leases, extent: &Extent) -> bool {
    let device = extent.lease.and_then(|lease| leases.held[lease].as_ref()?.region().spec.device.as_ref());
    extent.offset + extent.bytes <= slot.ring.slot_bytes()
        && (extent.place == Place::Detached || device.is_some_and(|device| slot.ring.is_reached_by(device)))
}

impl Chunk {
    /// Comes before anything is added.
    pub fn go_through(&mut self, slot: Arc<Slot>) {
        assert!(self.remaining() == 0, "a chunk moves in only one way");
        self.clear();
        self.slot = Some(slot);
    }

    /// Whether it fits its slot, and all its memory is on the GPU that reaches the ring.
    pub fn suits_its_slot(&self) -> bool {
        let suits =
            |slot: &Arc<Slot>| self.extents.iter().all(|extent| is_in_reach(slot, &self.leases, extent));
        self.slot.as_ref().is_some_and(suits)
    }

    /// Clears a chunk that has a slot, and gives that.
    pub fn take_slot(&mut self) -> Option<Arc<Slot>> {
        self.slot.clone().inspect(|_| self.clear())
    }

    pub(super) fn copy_through_slot(
        &mut self,
        staging_handle: &StagingHandle,
        direction: Direction,
    ) -> Poll<Result<()>> {
        let slot = self.slot.as_ref().expect("the caller has seen it");
        let stage = self.stage.get_or_insert_with(|| Stage::without_block(staging_handle, direction));
        let work = || {
            let (start, wanted) =
                (slot.address(), self.extents.iter().filter(|it| it.place != Place::Detached));
            let moves = Vec::from_iter(wanted.map(|extent| {
                assert!(is_in_reach(slot, &self.leases, extent), "a chunk suits its slot");
                let (own, shared) = (extent.address, start + extent.offset as u64);
                let (to, from) = if direction == Direction::ToDevice { (own, shared) } else { (shared, own) };
                Move { to, from, bytes: extent.bytes }
            }));
            vec![Work::Ring(slot.ring.device().clone(), moves, slot.ring.memory().range())]
        };
        // SAFETY: each copy lies in the slot and in leased memory. Both are given up only after the copy has
        // finished or been recalled.
        unsafe { stage.poll_order(work) }
    }
}
