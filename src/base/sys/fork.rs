//! What Weir does when its process forks: it lets no fork split a step, and closes its sockets in the child.
//!
//! A child that outlived its parent would otherwise keep the parent's connections and ports open: peers
//! would not learn of the death, and a restart could not take the same name.
//!
//! There is no lock here, because any other thread may hold one at the fork.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// Linux's default for `fs.nr_open`. A socket with a higher number stays open in the child.
const FDS_MAX: usize = 1 << 20;

/// How long a fork and a step wait for each other. The host's own fork handlers take the host's locks, so
/// waiting without end could deadlock.
const WAIT_MAX: Duration = Duration::from_millis(500);

/// A bit for each fd.
static MARKS: [AtomicU64; FDS_MAX / 64] = [const { AtomicU64::new(0) }; _];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

static STEPS_RUNNING: AtomicUsize = AtomicUsize::new(0);
static FORKS_RUNNING: AtomicUsize = AtomicUsize::new(0);
static GENERATION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The steps and forks that this thread is within. It must not wait for those.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    let mut began = None;
    while !holds() && began.get_or_insert_with(Instant::now).elapsed() < WAIT_MAX {
        std::thread::sleep(Duration::from_micros(50));
    }
}

extern "C" fn before_fork() {
    DEPTH.set(DEPTH.get() + 1);
    FORKS_RUNNING.fetch_add(1, SeqCst);
    wait_until(|| STEPS_RUNNING.load(SeqCst) == 0);
}

extern "C" fn in_parent() {
    DEPTH.set(DEPTH.get() - 1);
    FORKS_RUNNING.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    DEPTH.set(DEPTH.get() - 1);
    FORKS_RUNNING.store(0, Relaxed);
    STEPS_RUNNING.store(0, Relaxed);
    GENERATION.fetch_add(1, Relaxed);
    for (word, marks) in MARKS[..WORDS_USED.load(Acquire)].iter().enumerate() {
        let marks = marks.swap(0, AcqRel);
        for bit in (0..64).filter(|bit| marks >> bit & 1 == 1) {
            // SAFETY: the fd's owner belongs to an engine of the parent, which the child never
            // uses or drops.
            unsafe { libc::close((64 * word + bit) as RawFd) };
        }
    }
}

/// Two threads may both install the handlers, which does no harm. A `Once` could be inherited half done.
pub(super) fn install_handlers() {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !IS_INSTALLED.load(Acquire) {
        // SAFETY: `in_child` makes only calls that are safe in the child of a process with threads.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        IS_INSTALLED.store(true, Release);
    }
}

/// Higher in a child than in its parent, once the handlers are installed.
pub(super) fn generation() -> u64 {
    GENERATION.load(Relaxed)
}

/// Runs a short step that a child must not inherit half done, such as one under a lock of the C library's.
pub fn between_forks<T>(step: impl FnOnce() -> T) -> T {
    struct Running;
    impl Running {
        fn new() -> Self {
            DEPTH.set(DEPTH.get() + 1);
            STEPS_RUNNING.fetch_add(1, SeqCst);
            Self
        }
    }
    impl Drop for Running {
        fn drop(&mut self) {
            DEPTH.set(DEPTH.get() - 1);
            STEPS_RUNNING.fetch_sub(1, SeqCst);
        }
    }
    install_handlers();
    let mut running = None;
    wait_until(|| {
        running = Some(Running::new()).filter(|_| DEPTH.get() > 1 || FORKS_RUNNING.load(SeqCst) == 0);
        running.is_some()
    });
    let _running = running.unwrap_or_else(Running::new);
    step()
}

/// `OnceLock::get_or_init` for a static that a child inherits.
pub fn get_or_init<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| between_forks(|| cell.get_or_init(make)))
}

pub(super) fn close_in_children(fd: RawFd) {
    install_handlers();
    let word = fd as usize / 64;
    if let Some(marks) = MARKS.get(word) {
        WORDS_USED.fetch_max(word + 1, AcqRel);
        marks.fetch_or(1 << (fd % 64), AcqRel);
    }
}

/// Comes before the fd is closed, as its number may be someone else's from then on.
pub(super) fn forget(fd: RawFd) {
    if let Some(marks) = MARKS.get(fd as usize / 64) {
        marks.fetch_and(!(1 << (fd % 64)), AcqRel);
    }
}
