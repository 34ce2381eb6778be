//! Tells whether a caller is taking a worker's turns without pause, so that its thread can nap.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

/// A caller is attending once it has come back within `VISIT_GAP_NANOS` for `STREAK_NANOS`.
const VISIT_GAP_NANOS: u64 = 60_000;
const STREAK_NANOS: u64 = 100_000;

/// Hints only: a wrong answer costs a nap or a wasted turn, so no ordering is needed.
pub struct Attendance {
    origin: Instant,
    present: AtomicUsize,
    /// Callers that rely on the thread.
    pub sleepers: AtomicUsize,
    first_seen: AtomicU64,
    last_seen: AtomicU64,
}

impl Default for Attendance {
    fn default() -> Self {
        let (present, sleepers, first_seen, last_seen) = Default::default();
        Self { origin: Instant::now(), present, sleepers, first_seen, last_seen }
    }
}

impl Attendance {
    fn nanos(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.origin).as_nanos() as u64
    }

    pub fn visit<T>(&self, stay: impl FnOnce(Instant) -> T) -> T {
        let now = Instant::now();
        if self.present.fetch_add(1, Relaxed) == 0
            && self.nanos(now) > self.last_seen.load(Relaxed) + VISIT_GAP_NANOS
        {
            self.first_seen.store(self.nanos(now), Relaxed);
        }
        let result = stay(now);
        self.last_seen.store(self.nanos(Instant::now()), Relaxed);
        self.present.fetch_sub(1, Relaxed);
        result
    }

    pub fn is_attended(&self, now: Instant) -> bool {
        let (now, last_seen) = (self.nanos(now), self.last_seen.load(Relaxed));
        self.sleepers.load(Relaxed) == 0
            && (self.present.load(Relaxed) > 0 || now < last_seen + VISIT_GAP_NANOS)
            && last_seen > self.first_seen.load(Relaxed) + STREAK_NANOS
    }
}
