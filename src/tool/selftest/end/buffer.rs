//! An end's memory, on the host or a GPU. It is never freed, so a broken fence shows as a miss and not as a crash.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

use super::cuda::Driver;
use crate::tool::engine::Engine;
use crate::tool::failure::{Result, failure};
use crate::tool::headroom;
use crate::tool::memory::{self, Access};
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
    address: usize,
    /// The buffer itself, or the copy through which a GPU's is filled and checked.
    words: &'static [AtomicU64],
    gpu: Option<Driver>,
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
        let total = bytes + 4 * GUARD_QUARTER_BYTES;
        let start = memory::map(total)?;
        // SAFETY: the mapping is initialised and page-aligned, and is never unmapped.
        let words = unsafe { std::slice::from_raw_parts(start.cast(), total / size_of::<u64>()) };
        let Some(ordinal) = gpu else {
            return Ok(Self { bytes, address: start.expose_provenance(), words, gpu: None });
        };
        let driver = Driver::start()?.ok_or_else(|| failure!(Unavailable, "CUDA sees no GPU"))?;
        Ok(Self { bytes, address: driver.allocate(ordinal, total)?, words, gpu: Some(driver) })
    }

    /// Of a range that lies in the buffer.
    pub fn address(&self, range: &Range<usize>) -> usize {
        assert!(range.start <= range.end && range.end <= size_of_val(self.words));
        self.address + range.start
    }

    pub fn pointer(&self, range: &Range<usize>) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address(range))
    }

    pub fn range(&self, part: Part) -> Range<usize> {
        match part {
            Part::All => 0..self.bytes,
            Part::Window => 0..WINDOW_MAX_BYTES.min(self.bytes / 2),
            Part::Guard => self.bytes..size_of_val(self.words),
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
        let location = if self.gpu.is_some() { c"*" } else { c"cpu:0" };
        // SAFETY: the memory is never freed, and this process reaches it only through atomics and the driver.
        unsafe { engine.register(self.pointer(range), range.len(), location, access) }
    }

    /// The last comes first, because it is the likeliest to be late.
    fn blocks(&self, range: Range<usize>) -> impl Iterator<Item = (Piece, &[AtomicU64])> {
        (range.start / BLOCK_BYTES..range.end / BLOCK_BYTES).rev().map(|block| {
            let words = &self.words[block * BLOCK_BYTES / 8..][..BLOCK_BYTES / 8];
            (Piece { region: 0, block, bytes: BLOCK_BYTES }, words)
        })
    }

    fn mirror(&self, range: &Range<usize>, to_gpu: bool) -> Result<()> {
        let Some(driver) = &self.gpu else { return Ok(()) };
        let (device, host) = (self.address(range), self.words.as_ptr().expose_provenance() + range.start);
        let (to, from) = if to_gpu { (device, host) } else { (host, device) };
        // SAFETY: the range lies in both allocations, and atomics may be written through a shared reference.
        unsafe { driver.copy(to, from, range.len()) }
    }

    pub fn fill(&self, range: Range<usize>, pattern: Pattern) -> Result<()> {
        self.blocks(range.clone()).for_each(|(piece, words)| pattern.fill(piece, words));
        self.mirror(&range, true)
    }

    pub fn check(&self, range: Range<usize>, pattern: Pattern) -> Result<()> {
        self.mirror(&range, false)?;
        self.blocks(range).try_for_each(|(piece, words)| pattern.check(piece, words))
    }

    pub fn has_any(&self, range: Range<usize>, pattern: Pattern) -> Result<bool> {
        self.mirror(&range, false)?;
        Ok(self.blocks(range).any(|(piece, words)| pattern.shows_in(piece, words)))
    }
}
