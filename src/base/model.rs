//! `sync` on loom, which runs a test in every interleaving and with every value that the orderings allow.

use std::cell::Cell;
use std::time::{Duration, Instant};

use loom::sync::MutexGuard;
pub use loom::sync::atomic::AtomicU64;
pub use loom::sync::{Condvar, Mutex};

/// User memory. Loom fails the model unless each write to it is ordered with every other access.
pub struct Byte(loom::cell::Cell<u8>);

// SAFETY: loom runs all its threads on one of the system's.
unsafe impl Sync for Byte {}

impl Default for Byte {
    fn default() -> Self {
        Self(loom::cell::Cell::new(0))
    }
}

impl Byte {
    pub fn read(&self) -> u8 {
        self.0.get()
    }

    pub fn write(&self, value: u8) {
        self.0.set(value);
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

/// No deadline ever comes, so a lost wake-up shows as a deadlock.
pub fn wait_while<'a, T>(
    changed: &Condvar,
    mut guard: MutexGuard<'a, T>,
    _deadline: Option<Instant>,
    mut waiting: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    while waiting(&mut guard) {
        guard = changed.wait(guard).unwrap();
    }
    guard
}

pub fn sleep(_: Duration) {
    loom::thread::yield_now();
}

/// Each reading outlasts any spin. Loom replays a model, so the real clock must decide nothing.
pub fn now() -> Instant {
    thread_local!(static CLOCK: Cell<Instant> = Instant::now().into());
    CLOCK.replace(CLOCK.get() + Duration::from_secs(1))
}
