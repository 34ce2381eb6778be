//! Shows that pages cross a GPU ring unchanged, and times that against staging, on Weir's own memory.
//!
//! The two sides take turns. One puts pages all over the ring, and the other takes them out and compares them.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Device, DeviceCopy, Direction, Move, PinnedMemory, SharedMemory, Turn};
use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::wire::gpu_ring::{RING_MAX_BYTES, SLOTS};

/// The first is slow, and any may be held up, so the best counts.
pub const ROUNDS: usize = 3;
/// Of the GPU's memory.
pub const SCRATCH_BYTES: usize = 4 << 20;
const PAGE_BYTES: usize = 16 << 10;
/// As large as a staging block.
const PATTERN_BYTES: usize = 1 << 20;
const PATTERN_PAGES: usize = PATTERN_BYTES / PAGE_BYTES;

pub struct RingTrial {
    device: Arc<dyn Device>,
    scratch: Box<dyn SharedMemory>,
    block: TrialBlock,
    pattern: Vec<u8>,
}

/// Stands for a staging block. It is to outlive the trials, because unpinning may wait for the program's streams,
/// and one of those for the transfer that has asked for the ring.
#[derive(Clone)]
pub struct TrialBlock(Arc<Mutex<Box<dyn PinnedMemory>>>);

impl TrialBlock {
    pub fn pin(device: &Arc<dyn Device>) -> Result<Self> {
        let _turn = Turn::to_synchronise();
        device.clone().allocate_pinned(PATTERN_BYTES).map(|block| Self(Arc::new(Mutex::new(block))))
    }
}

/// For the same bytes. Those of staging are one copy by the GPU and one by the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    pub ring: Duration,
    pub staging: Duration,
}

impl Times {
    /// Both sides copy at once, so the slower sets the pace.
    #[must_use]
    pub fn slower(self, other: Self) -> Self {
        Self { ring: self.ring.max(other.ring), staging: self.staging.max(other.staging) }
    }

    /// Says how the best of some rounds compare, and fails unless the ring is faster or forced.
    pub fn judge(rounds: &[Self], is_forced: bool) -> Result<String> {
        let best = |time: fn(&Self) -> Duration| rounds.iter().map(time).min().unwrap_or_default();
        let (ring, staging) = (best(|times| times.ring), best(|times| times.staging));
        let figures = format!("it copied in {ring:.1?} what staging copied in {staging:.1?}");
        match is_forced {
            true => Ok(format!("WEIR_GPU_RING is on; {figures}")),
            false if ring < staging => Ok(figures),
            false => Err(error!(Unsupported, "{figures}")),
        }
    }
}

fn timed(total: &mut Duration, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let began = Instant::now();
    work().map(|()| *total += began.elapsed())
}

/// Where the pages lie, as many as a slot holds but no more than the scratch memory. The last ends with the ring.
fn places(ring: &dyn SharedMemory) -> impl ExactSizeIterator<Item = u64> {
    let pages = (ring.bytes() / usize::from(SLOTS)).min(SCRATCH_BYTES) / PATTERN_BYTES * PATTERN_PAGES;
    (0..pages).map(move |page| ring.range().start + ((page + 1) * (ring.bytes() / pages) - PAGE_BYTES) as u64)
}

impl RingTrial {
    pub fn new(device: &Arc<dyn Device>, block: TrialBlock) -> Result<Self> {
        let words = (1..=PATTERN_BYTES as u64 / 8).map(u64::to_le_bytes);
        Ok(Self {
            device: device.clone(),
            scratch: device.map_shared(SCRATCH_BYTES, None)?,
            block,
            pattern: Vec::from_iter(words).into_flattened(),
        })
    }

    /// All rounds in one process, through a second mapping of a ring.
    pub fn run_alone(device: &Arc<dyn Device>) -> Result<Vec<Times>> {
        let mut trial = Self::new(device, TrialBlock::pin(device)?)?;
        let ring = device.map_shared(RING_MAX_BYTES, None)?;
        let imported = device.map_shared(RING_MAX_BYTES, Some(ring.export()?.as_fd()))?;
        let mut cross =
            |from, to, turn| -> Result<Times> { Ok(trial.put(from, turn)?.slower(trial.take(to, turn)?)) };
        let round = |round| {
            Ok(cross(&*ring, &*imported, 2 * round)?.slower(cross(&*imported, &*ring, 2 * round + 1)?))
        };
        (0..ROUNDS).map(round).collect()
    }

    fn scratch_page(&self, page: usize) -> u64 {
        self.scratch.range().start + (page * PAGE_BYTES) as u64
    }

    /// Between this trial's block, which is locked, and as many pages of the scratch memory, from `first` on.
    fn stage(&self, block: &dyn PinnedMemory, direction: Direction, first: usize) -> Result<()> {
        let copy = |page| DeviceCopy {
            device: self.scratch_page(first + page),
            host: block.address() + (page * PAGE_BYTES) as u64,
            bytes: PAGE_BYTES,
        };
        // SAFETY: both ends are this trial's own.
        unsafe { self.device.copy(direction, &Vec::from_iter((0..PATTERN_PAGES).map(copy))) }
    }

    /// The ring's page N becomes the pattern's page N + `turn`, so that no turn can pass on the bytes of another.
    pub fn put(&mut self, ring: &dyn SharedMemory, turn: usize) -> Result<Times> {
        let (mut times, block) = (Times::default(), lock(&self.block.0));
        timed(&mut times.staging, || {
            // SAFETY: the block is locked, and is as long as the pattern.
            unsafe { (block.address() as *mut u8).copy_from(self.pattern.as_ptr(), PATTERN_BYTES) };
            self.stage(&**block, Direction::ToDevice, 0)
        })?;
        let moves = Vec::from_iter(places(ring).zip(turn..).map(|(to, page)| Move {
            to,
            from: self.scratch_page(page % PATTERN_PAGES),
            bytes: PAGE_BYTES,
        }));
        times.staging *= (moves.len() / PATTERN_PAGES) as u32;
        // SAFETY: each page lies within the ring and the scratch memory.
        timed(&mut times.ring, || unsafe { self.device.copy_within(&moves, ring.range()) }).map(|()| times)
    }

    /// Fails as `Mismatch` unless the ring holds what `put` leaves at this turn.
    pub fn take(&mut self, ring: &dyn SharedMemory, turn: usize) -> Result<Times> {
        let (mut times, mut found, block) = (Times::default(), self.pattern.clone(), lock(&self.block.0));
        let moves = places(ring).enumerate();
        let moves = Vec::from_iter(moves.map(|(page, from)| Move {
            to: self.scratch_page(page),
            from,
            bytes: PAGE_BYTES,
        }));
        // SAFETY: as in `put`.
        timed(&mut times.ring, || unsafe { self.device.copy_within(&moves, ring.range()) })?;
        for first in (0..moves.len()).step_by(PATTERN_PAGES) {
            timed(&mut times.staging, || {
                self.stage(&**block, Direction::FromDevice, first)?;
                // SAFETY: as in `put`.
                unsafe { found.as_mut_ptr().copy_from(block.address() as *const u8, PATTERN_BYTES) };
                Ok(())
            })?;
            found.rotate_right(turn % PATTERN_PAGES * PAGE_BYTES);
            if found != self.pattern {
                return Err(error!(Mismatch, "wrong bytes came out of it on {}", self.device.name()));
            }
        }
        Ok(times)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_wins_only_if_its_best_round_beats_the_best_of_staging() {
        let times = |ring, staging| Times {
            ring: Duration::from_micros(ring),
            staging: Duration::from_micros(staging),
        };
        assert!(Times::judge(&[times(900, 500), times(20, 400), times(700, 600)], false).is_ok());
        assert!(Times::judge(&[times(500, 900), times(400, 400)], false).is_err());
        assert!(Times::judge(&[times(20, 400).slower(times(500, 300))], false).is_err());
    }
}
