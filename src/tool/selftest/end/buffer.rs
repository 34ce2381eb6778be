//! An end's memory, on the host or a GPU. It is never freed, so a broken fence shows as a miss and not as a crash.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

use crate::tool::allocation::{Allocation, Toward};
use crate::tool::cuda::Gpu;
use crate::tool::engine::Engine;
use crate::tool::failure::{Result, failure};
use crate::tool::headroom;
use crate::tool::memory::Access;
use crate::tool::output::size;
use crate::tool::pattern::{Pattern, Piece};
use crate::tool::selftest::messages::{BUFFER_MAX_BYTES, BUFFER_MIN_BYTES, Part};

/// Patterns are made and checked in these.
pub const BLOCK_BYTES: usize = 4096;
const WINDOW_MAX_BYTES: usize = 1 << 20;
const GUARD_QUARTER_BYTES: usize = 4 * BLOCK_BYTES;
const SLICES: usize = 16;

/// The quarters of the guard, in their order.
#[derive(Clone, Copy)]
pub enum Quarter {
    Gap,
    Private,
    Retiring,
    Unknown,
}

pub struct Buffer {
    bytes: usize,
    memory: &'static Allocation,
}

impl Buffer {
    pub fn allocate(bytes: usize, gpu: Option<u16>) -> Result<Self> {
        /// For the engine, and for the other ends that start at the same time.
        const SPARE_FACTOR: u64 = 8;
        if !bytes.is_power_of_two() || !(BUFFER_MIN_BYTES..=BUFFER_MAX_BYTES).contains(&bytes) {
            return Err(failure!(Usage, "no buffer has {bytes} bytes"));
        } else if let Some(room) = headroom::measure().filter(|room| room.bytes < SPARE_FACTOR * bytes as u64)
        {
            let (left, bound) = (size(room.bytes), room.bound);
            return Err(failure!(
                Unavailable,
                "only {left} of memory is available {bound}; give fewer --seconds"
            ));
        }
        let memory =
            Allocation::new(bytes + 4 * GUARD_QUARTER_BYTES, gpu.map(Gpu::open).transpose()?.as_ref())?;
        Ok(Self { bytes, memory: Box::leak(Box::new(memory)) })
    }

    /// Of a range that lies in the buffer.
    pub fn address(&self, range: &Range<usize>) -> usize {
        assert!(range.start <= range.end && range.end <= self.memory.bytes());
        self.memory.address() + range.start
    }

    pub fn pointer(&self, range: &Range<usize>) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address(range))
    }

    pub fn range(&self, part: Part) -> Range<usize> {
        match part {
            Part::All => 0..self.bytes,
            Part::Window => 0..WINDOW_MAX_BYTES.min(self.bytes / 2),
            Part::Guard => self.bytes..self.memory.bytes(),
        }
    }

    pub fn quarter(&self, quarter: Quarter) -> Range<usize> {
        let start = self.bytes + quarter as usize * GUARD_QUARTER_BYTES;
        start..start + GUARD_QUARTER_BYTES
    }

    /// Of the region, one for each notice.
    pub fn slices(&self) -> Vec<Range<usize>> {
        let step = self.bytes / SLICES;
        Vec::from_iter((0..SLICES).map(|index| index * step..(index + 1) * step))
    }

    pub fn register(&self, engine: &Engine, range: &Range<usize>, access: Access) -> Result<()> {
        // SAFETY: the memory is never freed, and this process reaches it only through atomics and the driver.
        unsafe { engine.register(self.pointer(range), range.len(), self.memory.location(), access) }
    }

    /// The last comes first, because it is the likeliest to be late.
    fn blocks(&self, range: Range<usize>) -> impl Iterator<Item = (Piece, &[AtomicU64])> {
        (range.start / BLOCK_BYTES..range.end / BLOCK_BYTES).rev().map(|block| {
            let words = &self.memory.words()[block * BLOCK_BYTES / 8..][..BLOCK_BYTES / 8];
            (Piece { region: 0, block, bytes: BLOCK_BYTES }, words)
        })
    }

    pub fn fill(&self, range: Range<usize>, pattern: Pattern) -> Result<()> {
        self.blocks(range.clone()).for_each(|(piece, words)| pattern.fill(piece, words));
        self.memory.mirror(&range, Toward::Gpu)
    }

    pub fn check(&self, range: Range<usize>, pattern: Pattern) -> Result<()> {
        self.memory.mirror(&range, Toward::Host)?;
        self.blocks(range).try_for_each(|(piece, words)| pattern.check(piece, words))
    }

    pub fn has_any(&self, range: Range<usize>, pattern: Pattern) -> Result<bool> {
        self.memory.mirror(&range, Toward::Host)?;
        Ok(self.blocks(range).any(|(piece, words)| pattern.shows_in(piece, words)))
    }
}
