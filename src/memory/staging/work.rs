//! What a copier is asked to copy.

use std::mem::discriminant;
use std::ops::Range;
use std::sync::Arc;

use crate::base::counters::Counter;
use crate::base::error::Result;
use crate::memory::{Device, DeviceCopy, Direction, Move};

/// One list for each device, because a call costs far more than a small copy.
pub type Lists = Vec<(Arc<dyn Device>, Vec<DeviceCopy>)>;

#[derive(Clone)]
pub enum Work {
    /// Between a device and the host, in the copier's direction.
    Across(Arc<dyn Device>, Vec<DeviceCopy>),
    Within(Arc<dyn Device>, Vec<Move>),
    /// Between a device and a slot of the GPU ring in this range.
    Ring(Arc<dyn Device>, Vec<Move>, Range<u64>),
}

impl Work {
    pub(super) fn across(lists: Lists) -> Vec<Self> {
        lists.into_iter().map(|(device, copies)| Self::Across(device, copies)).collect()
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        let (Self::Across(device, _) | Self::Within(device, _) | Self::Ring(device, ..)) = self;
        device
    }

    /// Whether one launch can take both. A slot goes alone, so that the peer can begin on it during the next.
    pub(super) fn goes_with(&self, other: &Self) -> bool {
        discriminant(self) == discriminant(other)
            && !matches!(self, Self::Ring(..))
            && Arc::ptr_eq(self.device(), other.device())
            && self.device().has_kernel()
    }

    /// Appends work that it `goes_with`.
    pub(super) fn join(mut self, other: &Self) -> Self {
        match (&mut self, other) {
            (Self::Across(_, all), Self::Across(_, more)) => all.extend(more),
            (Self::Within(_, all), Self::Within(_, more)) => all.extend(more),
            _ => unreachable!("only work of one kind is joined"),
        }
        self
    }

    /// Its bytes, and where they are counted.
    pub(super) fn tally(&self, direction: Direction) -> Option<(Counter, u64)> {
        use Counter::*;
        let (counters, bytes): (_, usize) = match self {
            Self::Across(_, copies) => {
                ([DeviceReadBytes, DeviceWrittenBytes], copies.iter().map(|copy| copy.bytes).sum())
            }
            Self::Ring(_, moves, _) => {
                ([GpuRingReadBytes, GpuRingWrittenBytes], moves.iter().map(|one| one.bytes).sum())
            }
            Self::Within(..) => return None,
        };
        Some((counters[direction as usize], bytes as u64))
    }

    /// # Safety
    /// As for `Device::copy` or `Device::copy_within`.
    pub(super) unsafe fn run(&self, direction: Direction) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                Self::Across(device, copies) => device.copy(direction, copies),
                Self::Within(device, moves) => device.copy_within(moves, 0..0),
                Self::Ring(device, moves, ring) => device.copy_within(moves, ring.clone()),
            }
        }
    }
}
