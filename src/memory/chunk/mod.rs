//! A bounded run of user memory on its way out or in. The CPU reaches user memory only through this.
//!
//! Host memory is used in place. Device memory lives in a staging block, and whatever is cut off in
//! mid-chunk in a buffer of its own, so a link sees the same byte stream whatever happens behind it.
//!
//! A chunk is built, staged and moved, in that order. A step that would reach memory out of turn panics.

mod hash;
#[cfg(test)]
mod misuse;
mod runs;
mod slotted;
mod staged;

use std::sync::Arc;

use super::{Binding, Bindings, Leases, Protection, Slot, Stage};
use crate::base::prefetch;

#[derive(Default)]
pub struct Chunk {
    // First, so that a device copy has ended before the leases go.
    stage: Option<Stage>,
    /// Where its bytes travel, if not through the pipe.
    slot: Option<Arc<Slot>>,
    /// Of the extents that were added as device memory.
    device_bytes: usize,
    /// Some of its memory is mapped so.
    is_read_only: bool,
    /// Some of its memory is not registered, and so may not be mapped at all.
    is_loose: bool,
    extents: Vec<Extent>,
    /// Of the slices in runs.
    addresses: Vec<u64>,
    /// Between the slices of runs.
    gaps: usize,
    leases: Leases,
    /// Empty until a detached extent needs it.
    aside: Vec<u8>,
    /// Protocol bytes that lie between the slices.
    framing: Vec<u8>,
    bytes: usize,
    moved: usize,
    /// The first extent that is not wholly moved.
    next: usize,
}

#[derive(Clone, Copy)]
struct Extent {
    address: u64,
    /// Its place in the chunk, and so in `aside`.
    offset: usize,
    bytes: usize,
    /// The caller's number for the slice that this belongs to.
    slice: usize,

    lease: Option<usize>,
    place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Host,
    /// At this offset in the staging block.
    Device(usize),
    /// Slices of host memory that have one size, and are numbered on from `slice`. `address` is not used.
    Run {
        first_address: u32,
        slice_bytes: u32,
    },
    /// No longer tied to user memory.
    Detached,
    /// At this offset in `framing`.
    Framing(usize),
}

impl Chunk {
    /// Appends a slice of a bound range. Adds nothing and gives `false` if a region under it is closed.
    #[must_use]
    pub fn add(
        &mut self,
        slice: usize,
        bindings: &Bindings,
        binding: Binding,
        address: u64,
        bytes: u32,
    ) -> bool {
        const OUTSIDE: &str = "a slice lies in the range that was bound";
        if bindings.holds_loose(binding, address, bytes.into()) {
            self.is_loose = true;
            self.push(slice, address, bytes as usize, None, Place::Host);
            return true;
        }
        let protection = bindings.protection(binding, address, bytes.into());
        assert!(protection > Protection::None, "a chunk's memory can be read");
        self.is_read_only |= protection == Protection::Read;
        let (before, mut covered, end) = (self.mark(), address, address + u64::from(bytes));
        for region in bindings.under(binding, address, bytes.into()) {
            assert!(region.start() <= covered && covered < end.min(region.end()), "{OUTSIDE}");
            let Some(lease) = self.leases.hold(region) else {
                self.undo(before);
                return false;
            };
            let start = std::mem::replace(&mut covered, end.min(region.end()));
            let place =
                if region.spec.device.is_some() { Place::Device(self.device_bytes) } else { Place::Host };
            self.push(slice, start, (covered - start) as usize, Some(lease), place);
        }
        assert!(covered == end, "{OUTSIDE}");
        true
    }

    /// Appends incoming bytes that nobody wants.
    pub fn add_discarded(&mut self, bytes: u32) {
        self.push(usize::MAX, 0, bytes as usize, None, Place::Detached);
    }

    /// Appends protocol bytes: those to send, or room for as many to come in.
    pub fn add_framing(&mut self, bytes: &[u8]) {
        self.push(usize::MAX, 0, bytes.len(), None, Place::Framing(self.framing.len()));
        self.framing.extend_from_slice(bytes);
    }

    /// As `add`, with `header` in front.
    #[must_use]
    pub fn add_framed(
        &mut self,
        header: &[u8],
        bindings: &Bindings,
        binding: Binding,
        address: u64,
        bytes: u32,
    ) -> bool {
        let before = self.mark();
        self.add_framing(header);
        let added = self.add(0, bindings, binding, address, bytes);
        if !added {
            self.undo(before);
        }
        added
    }

    /// Takes over the slices of a chunk that has nothing else, and has not begun to move.
    pub fn append(&mut self, other: &mut Self) {
        assert!(other.moved == 0 && other.stage.is_none(), "only a chunk that is being built is appended");
        other.split_runs();
        self.is_read_only |= other.is_read_only;
        self.is_loose |= other.is_loose;
        let first_lease = self.leases.held.len();
        self.leases.held.append(&mut other.leases.held);
        for Extent { address, bytes, slice, lease, place, .. } in other.extents.drain(..) {
            let place = if place == Place::Host { place } else { Place::Device(self.device_bytes) };
            self.push(slice, address, bytes, lease.map(|lease| first_lease + lease), place);
        }
        other.clear();
    }

    fn mark(&self) -> [usize; 5] {
        [self.extents.len(), self.leases.held.len(), self.framing.len(), self.bytes, self.device_bytes]
    }

    fn undo(&mut self, [extents, leases, framing, bytes, device_bytes]: [usize; 5]) {
        self.extents.truncate(extents);
        self.leases.held.truncate(leases);
        self.framing.truncate(framing);
        (self.bytes, self.device_bytes) = (bytes, device_bytes);
    }

    /// All the protocol bytes, joined.
    pub fn framing(&self) -> &[u8] {
        &self.framing
    }

    fn push(&mut self, slice: usize, address: u64, bytes: usize, lease: Option<usize>, place: Place) {
        self.extents.push(Extent { address, offset: self.bytes, bytes, slice, lease, place });
        self.bytes += bytes;
        match place {
            Place::Device(_) => {
                assert!(self.stage.is_none(), "a chunk is built before it is staged");
                self.device_bytes += bytes;
            }
            Place::Detached if self.slot.is_some() => {}
            // Fresh zeroed pages cost less than filling, and most of what is refused comes in one piece.
            Place::Detached if self.aside.is_empty() => self.aside = vec![0; self.bytes],
            Place::Detached => self.aside.resize(self.bytes, 0),
            Place::Host | Place::Run { .. } | Place::Framing(_) => {}
        }
    }

    /// Lets go of all user memory and starts afresh.
    pub fn clear(&mut self) {
        (self.stage, self.slot, self.is_read_only, self.is_loose) = (None, None, false, false);
        self.extents.clear();
        self.addresses.clear();
        self.leases.clear();
        self.framing.clear();
        self.aside = Vec::new();
        (self.bytes, self.device_bytes, self.moved, self.next, self.gaps) = (0, 0, 0, 0, 0);
    }

    /// Whether nothing has been added since it was cleared.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// A chunk of one block is about latency, so its memory is asked for before the copy needs it.
    pub fn fetch_lone_block(&self) {
        if let [Extent { address, bytes, place: Place::Host, .. }] = self.extents[..] {
            prefetch::lines(address as *const u8, bytes);
        }
    }

    pub fn is_loose(&self) -> bool {
        self.is_loose
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether it lies in many pieces of user memory, whose mean size is below `bytes`.
    pub fn has_pieces_below(&self, bytes: usize) -> bool {
        const MANY: usize = 16;
        let pieces = self.extents.len() + self.gaps;
        pieces >= MANY && self.bytes < pieces * bytes && !self.is_staged()
    }

    /// The bytes that a pipe has still to move.
    pub fn remaining(&self) -> usize {
        if self.slot.is_some() { 0 } else { self.bytes - self.moved }
    }

    /// The next run of bytes that is in one piece, starting from extent `index`.
    #[inline]
    fn piece(&mut self, index: usize) -> (*mut u8, usize) {
        let extent = &self.extents[index];
        let skip = self.moved.saturating_sub(extent.offset);
        let block = || self.stage.as_ref().and_then(Stage::idle_address).unwrap_or(0);
        let start = match extent.place {
            Place::Host => extent.address as *mut u8,
            Place::Run { first_address, slice_bytes } => {
                let (slices, skip) = (skip / slice_bytes as usize, skip % slice_bytes as usize);
                let start = self.addresses[first_address as usize + slices] as *mut u8;
                return (start.wrapping_add(skip), slice_bytes as usize - skip);
            }
            Place::Framing(offset) => self.framing.as_mut_ptr().wrapping_add(offset),
            Place::Device(offset) if block() != 0 => (block() as *mut u8).wrapping_add(offset),
            // Also a device extent for which no block could be pinned.
            Place::Device(_) | Place::Detached => {
                assert!(
                    extent.offset + extent.bytes <= self.aside.len(),
                    "a chunk is staged before it moves"
                );
                self.aside.as_mut_ptr().wrapping_add(extent.offset)
            }
        };
        (start.wrapping_add(skip), extent.bytes - skip)
    }

    pub fn advance(&mut self, bytes: usize) {
        assert!(bytes <= self.remaining(), "a chunk moves no more than it has");
        self.moved += bytes;
        while self.extents.get(self.next).is_some_and(|extent| extent.offset + extent.bytes <= self.moved) {
            self.next += 1;
        }
    }

    /// Calls `copy(piece, done, bytes)` until `limit` bytes or the whole chunk have moved.
    fn each_piece(&mut self, limit: usize, mut copy: impl FnMut(*mut u8, usize, usize)) -> usize {
        let (mut done, total) = (0, limit.min(self.remaining()));
        while done < total {
            let (piece, bytes) = self.piece(self.next);
            let bytes = bytes.min(total - done);
            copy(piece, done, bytes);
            self.advance(bytes);
            done += bytes;
        }
        total
    }

    fn assert_writable(&self) {
        assert!(!self.is_read_only, "only writable memory takes bytes");
    }

    /// Takes incoming bytes from `source`, and gives how many.
    pub fn fill(&mut self, source: &[u8]) -> usize {
        self.assert_writable();
        // SAFETY: a piece is our own, or user memory that is leased or that its submitter keeps mapped.
        self.each_piece(source.len(), |piece, done, bytes| unsafe {
            piece.copy_from(source[done..].as_ptr(), bytes)
        })
    }

    /// Puts outgoing bytes into `target`, and gives how many.
    pub fn drain(&mut self, target: &mut [u8]) -> usize {
        // SAFETY: as in `fill`.
        self.each_piece(target.len(), |piece, done, bytes| unsafe {
            piece.copy_to(target[done..].as_mut_ptr(), bytes)
        })
    }

    /// Fills this chunk from an outgoing one of the same length.
    pub fn fill_from(&mut self, source: &mut Self) {
        self.assert_writable();
        source.each_piece(self.remaining(), |from, _, bytes| {
            // SAFETY: as in `fill`, for both chunks. `copy_from` allows them to overlap.
            self.each_piece(bytes, |to, done, bytes| unsafe { to.copy_from(from.add(done), bytes) });
        });
    }

    pub fn uses_closed_region(&self) -> bool {
        self.leases.held.iter().flatten().any(|lease| lease.region().is_closed())
    }

    /// Copies the rest of a loaded chunk aside and lets go of user memory. The bytes still go out.
    pub fn set_aside(&mut self) {
        assert!(!self.awaits_staging(), "a chunk is loaded before it is set aside");
        self.aside.resize(self.bytes, 0);
        self.split_runs();
        for index in self.next..self.extents.len() {
            let (from, bytes) = self.piece(index);
            if self.extents[index].place == Place::Host {
                self.extents[index].place = Place::Detached;
                // SAFETY: `from` is as in `fill`, and the piece now names as many bytes of `aside`.
                unsafe { self.piece(index).0.copy_from(from, bytes) };
            }
        }
        self.leases.held.fill_with(|| None);
    }

    /// Turns an incoming chunk away from closed regions, and from the slices that are `unwanted`.
    /// Gives the slices that lost bytes by it.
    pub fn discard(&mut self, unwanted: impl Fn(usize) -> bool) -> Vec<usize> {
        let is_unwanted = |extent: &Extent| extent.slices().any(&unwanted);
        if !self.uses_closed_region() && !self.extents.iter().any(is_unwanted) {
            return Vec::new();
        }
        self.recall();
        self.split_runs();
        // Regions can close at any moment, so look at each only once.
        for lease in &mut self.leases.held {
            lease.take_if(|lease| lease.region().is_closed());
        }
        let mut cut = Vec::new();
        for (index, extent) in self.extents.iter_mut().enumerate() {
            let in_place = matches!(extent.place, Place::Detached | Place::Framing(_))
                || (extent.place == Place::Host && index < self.next);
            if !in_place
                && (extent.lease.is_some_and(|lease| self.leases.held[lease].is_none())
                    || unwanted(extent.slice))
            {
                extent.place = Place::Detached;
                self.aside.resize(if self.slot.is_some() { 0 } else { self.bytes }, 0);
                cut.push(extent.slice);
            }
        }
        cut
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Lent, RegionSpec, RegionTable};

    /// Two adjacent regions of four bytes over `memory`, and a chunk with the slices 0..2, 2..6 and 6..8.
    fn chunk_over(memory: &mut [u8; 8]) -> (RegionTable, Chunk, u64) {
        let (table, start) = (RegionTable::default(), memory.as_mut_ptr() as u64);
        // SAFETY: each test keeps the memory, and leaves it alone while the chunk moves.
        let specs =
            [start, start + 4].map(|start| unsafe { Lent::new(RegionSpec::host(start, 4, "*", true)) });
        table.insert(&table.prepare(specs.into()).unwrap()).unwrap();
        let (mut bindings, mut chunk) = (Bindings::default(), Chunk::default());
        let binding = table.binder().bind(&mut bindings, start, 8).unwrap();
        for (slice, (offset, bytes)) in [(0, 2), (2, 4), (6, 2)].into_iter().enumerate() {
            assert!(chunk.add(slice, &bindings, binding, start + offset, bytes));
        }
        (table, chunk, start)
    }

    #[test]
    fn what_is_set_aside_goes_out_unchanged_without_the_memory() {
        let mut memory = *b"abcdefgh";
        let (table, mut chunk, start) = chunk_over(&mut memory);
        let mut sent = [0; 8];
        chunk.drain(&mut sent[..3]);
        let region = table.remove(start + 4).unwrap();
        assert!(chunk.uses_closed_region());
        chunk.set_aside();
        region.wait_for_leases();
        std::hint::black_box(&mut memory).fill(0);
        assert_eq!(chunk.drain(&mut sent[3..]), 5);
        assert_eq!(&sent, b"abcdefgh");
    }

    /// A run of four slices of two bytes, at 0, 2, 6 and 4.
    fn run_over(memory: &mut [u8; 8]) -> (RegionTable, Chunk, u64) {
        let (table, start) = (RegionTable::default(), memory.as_mut_ptr() as u64);
        // SAFETY: as in `chunk_over`.
        let spec = unsafe { Lent::new(RegionSpec::host(start, 8, "*", true)) };
        table.insert(&table.prepare(vec![spec]).unwrap()).unwrap();
        let (mut bindings, mut chunk) = (Bindings::default(), Chunk::default());
        let binding = table.binder().bind(&mut bindings, start, 8).unwrap();
        let mut add = |offsets: &[i64]| {
            chunk.add_run(
                0,
                &bindings,
                binding,
                2,
                offsets.iter().map(|&offset| start.wrapping_add_signed(offset)),
            )
        };
        assert_eq!([add(&[-1, 0]), add(&[7, 0]), add(&[0, 2, 6, 4, 7])], [0, 0, 4]);
        (table, chunk, start)
    }

    #[test]
    fn a_run_gives_adjacent_slices_one_vector_and_can_be_set_aside() {
        let mut memory = *b"abcdefgh";
        let (table, mut chunk, start) = run_over(&mut memory);
        let (mut sent, mut vectors) = ([0; 8], Vec::new());
        chunk.drain(&mut sent[..1]);
        assert_eq!(chunk.vectors(&mut vectors, usize::MAX), 7);
        let places = vectors.iter().map(|vector| (vector.iov_base as u64 - start, vector.iov_len));
        assert_eq!(Vec::from_iter(places), [(1, 3), (6, 2), (4, 2)]);
        let region = table.remove(start).unwrap();
        chunk.set_aside();
        region.wait_for_leases();
        std::hint::black_box(&mut memory).fill(0);
        chunk.drain(&mut sent[1..]);
        assert_eq!(&sent, b"abcdghef");
    }

    #[test]
    fn one_slice_of_a_run_is_turned_away_alone() {
        let mut memory = *b"........";
        let (_table, mut chunk, _) = run_over(&mut memory);
        chunk.fill(b"abc");
        assert_eq!(chunk.discard(|slice| slice % 2 == 0), [2]);
        assert_eq!(chunk.fill(b"defgh-"), 5);
        assert_eq!(std::hint::black_box(&memory), b"abcdgh..");
    }

    #[test]
    fn incoming_bytes_pass_a_closed_region_by_and_reach_the_next() {
        let mut memory = *b"........";
        let (table, mut chunk, start) = chunk_over(&mut memory);
        chunk.fill(b"abc");
        let region = table.remove(start).unwrap();
        assert_eq!(chunk.discard(|slice| slice == 2), [1, 2]);
        region.wait_for_leases();
        assert_eq!(chunk.fill(b"defgh-"), 5);
        assert_eq!(std::hint::black_box(&memory), b"abc.ef..");
    }
}
