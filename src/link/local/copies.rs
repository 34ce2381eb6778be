//! The copies of one burst that need no device and do not overlap themselves, which is nearly all.
//!
//! They are checked together under the region table's lock, and made after it is released.

use std::sync::Arc;

use crate::base::prefetch;
use crate::flow::Slice;
use crate::link::admit::bind_remote;
use crate::link::job::{Descriptor, Job};
use crate::memory::{Binder, Bindings, Leases, Region};
use crate::wire::Op;

/// How much of a piece is fetched before its copy begins. The processor sees the rest coming.
const HEAD_BYTES: usize = 1024;
/// Of heads, ahead of the copy.
const AHEAD_BYTES: usize = 4096;

#[derive(Default)]
pub struct Copies {
    pieces: Vec<Piece>,
    remote: Bindings,
    leases: Leases,
}

pub struct Piece {
    pub from: u64,
    pub to: u64,
    pub bytes: usize,
}

impl Piece {
    /// A slice that does not overlap itself and cannot be refused, with the region of its source and of its target.
    /// Unregistered host memory has none.
    #[inline(always)]
    pub fn plain<'a>(
        binder: &Binder<'_>,
        bindings: &'a mut Bindings,
        job: &'a Job,
        slice: Slice,
    ) -> Option<(Self, [Option<&'a Arc<Region>>; 2])> {
        let descriptor @ &Descriptor { local, remote, length, binding, .. } =
            job.descriptor(slice.descriptor);
        if descriptor.overlaps_itself() {
            return None;
        }
        let near = match job.bindings.holds_loose(binding, local, length) {
            true => None,
            false => Some(job.bindings.plain(binding, local, length)?),
        };
        let binding = bind_remote(binder, bindings, job.op, remote, length, job.horizon).ok()?;
        let far = Some(bindings.plain(binding, remote, length)?);
        let room = length.checked_sub(slice.offset);
        assert!(room >= Some(slice.bytes.into()), "a slice lies in the range that was bound");
        let (from, to, regions) =
            if job.op == Op::Write { (local, remote, [near, far]) } else { (remote, local, [far, near]) };
        Some((
            Self { from: from + slice.offset, to: to + slice.offset, bytes: slice.bytes as usize },
            regions,
        ))
    }
}

impl Copies {
    /// Adds the slice, unless it needs more than a plain copy or may have to be refused.
    #[must_use]
    #[inline]
    pub fn add(&mut self, binder: &Binder<'_>, job: &Job, slice: Slice) -> bool {
        let Some((piece, [source, target])) = Piece::plain(binder, &mut self.remote, job, slice) else {
            return false;
        };
        let mut hold =
            |region: &Arc<Region>| region.spec.device.is_none() && self.leases.hold(region).is_some();
        let is_plain = source.is_none_or(&mut hold) && target.is_none_or(hold);
        if is_plain {
            self.pieces.push(piece);
        }
        is_plain
    }

    /// Makes the copies in order, and lets go of all user memory.
    pub fn make(&mut self) {
        let head = |piece: &Piece| piece.bytes.min(HEAD_BYTES);
        let (mut unfetched, mut fetched) = (self.pieces.iter(), 0);
        for piece in &self.pieces {
            // Scattered pieces would each wait for memory in turn.
            while fetched < AHEAD_BYTES
                && let Some(next) = unfetched.next()
            {
                prefetch::lines(next.from as *const u8, head(next));
                prefetch::lines(next.to as *const u8, head(next));
                fetched += head(next);
            }
            fetched -= head(piece);
            // SAFETY: both ends are host memory that allows the copy, and is leased or kept mapped by its submitter.
            unsafe { (piece.to as *mut u8).copy_from(piece.from as *const u8, piece.bytes) };
        }
        self.pieces.clear();
        self.leases.clear();
        self.remote = Bindings::default();
    }
}
