//! What the pieces of one job share, so that the meters and a timeout speak of the job and not of a piece.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

pub(super) struct Whole {
    pub bytes: u128,
    pub moved_bytes: AtomicU64,
    pieces_left: AtomicUsize,
    has_failures: AtomicBool,
}

impl Whole {
    /// Of one piece, until that gives way.
    pub fn new(bytes: u128) -> Self {
        Self { bytes, moved_bytes: 0.into(), pieces_left: 1.into(), has_failures: false.into() }
    }

    pub fn replace_piece(&self, pieces: usize) {
        self.pieces_left.fetch_add(pieces - 1, Relaxed);
    }

    /// Gives whether the job has completed with this piece.
    pub fn end_piece(&self, has_failures: bool) -> bool {
        self.has_failures.fetch_or(has_failures, Relaxed);
        // The last piece sees the failures of all the others.
        self.pieces_left.fetch_sub(1, AcqRel) == 1 && !self.has_failures.load(Relaxed)
    }
}
