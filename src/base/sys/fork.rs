//! Closes Weir's sockets in a forked child.
//!
//! A child that outlived its parent would otherwise keep the parent's connections and ports open: peers
//! would not learn of the death, and a restart could not take the same name.

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Linux's default for `fs.nr_open`. A socket with a higher number stays open in the child.
const DESCRIPTORS_MAX: usize = 1 << 20;

/// A bit for each descriptor. No lock, because any other thread may hold one at the fork.
static MARKS: [AtomicU64; DESCRIPTORS_MAX / 64] = [const { AtomicU64::new(0) }; _];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn close_marked() {
    for (word, marks) in MARKS[..WORDS_USED.load(Acquire)].iter().enumerate() {
        let marks = marks.swap(0, AcqRel);
        for bit in (0..64).filter(|bit| marks >> bit & 1 == 1) {
            // SAFETY: the descriptor's owner belongs to an engine of the parent, which the child never
            // uses or drops.
            unsafe { libc::close((64 * word + bit) as RawFd) };
        }
    }
}

pub fn close_in_children(fd: RawFd) {
    static AT_FORK: Once = Once::new();
    // SAFETY: the handler makes only calls that are safe in the child of a process with threads.
    AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_marked)) });
    let word = fd as usize / 64;
    if let Some(marks) = MARKS.get(word) {
        WORDS_USED.fetch_max(word + 1, AcqRel);
        marks.fetch_or(1 << (fd % 64), AcqRel);
    }
}

/// Comes before the descriptor is closed, as its number may be someone else's from then on.
pub fn forget(fd: RawFd) {
    if let Some(marks) = MARKS.get(fd as usize / 64) {
        marks.fetch_and(!(1 << (fd % 64)), AcqRel);
    }
}
