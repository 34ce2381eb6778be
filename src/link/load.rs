//! What a path shows to the router that deals work to it: how much it has to do, and how fast it does it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A rate stands mostly on the last this much of busy time.
const WINDOW: Duration = Duration::from_millis(50);
/// Then it is forgotten, so that a path that was slow once is tried again.
pub const RATE_LIFE: Duration = Duration::from_secs(2);

/// Only the path's link measures the rate. It is a hint, so a reader may mix two measurements.
pub struct PathLoad {
    queued_bytes: AtomicU64,
    origin: Instant,
    /// From `origin`.
    known_until_nanos: AtomicU64,
    drained_bytes: AtomicU64,
    busy_nanos: AtomicU64,
}

/// A job's weight on its path.
pub struct Ticket {
    load: Arc<PathLoad>,
    bytes: u64,
    /// A small job shows a path's latency, not its rate.
    is_large: bool,
}

impl PathLoad {
    pub fn new(origin: Instant) -> Arc<Self> {
        let (queued_bytes, known_until_nanos, drained_bytes, busy_nanos) = Default::default();
        Arc::new(Self { queued_bytes, origin, known_until_nanos, drained_bytes, busy_nanos })
    }

    /// 0 only if every job that it was dealt has ended or moved on.
    pub fn queued_bytes(&self) -> u64 {
        self.queued_bytes.load(Relaxed)
    }

    fn nanos(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.origin).as_nanos() as u64
    }

    fn is_known(&self, now: Instant) -> bool {
        let until = self.known_until_nanos.load(Relaxed);
        until > 0 && self.nanos(now) < until
    }

    pub fn bytes_per_second(&self, now: Instant) -> Option<f64> {
        let (bytes, nanos) = (self.drained_bytes.load(Relaxed), self.busy_nanos.load(Relaxed));
        (bytes > 0 && nanos > 0 && self.is_known(now)).then(|| bytes as f64 * 1e9 / nanos as f64)
    }

    pub fn forget_rate(&self) {
        self.known_until_nanos.store(0, Relaxed);
    }

    pub fn admit(self: &Arc<Self>, bytes: u64, is_large: bool) -> Ticket {
        // Lengths are not checked yet, and their sum must not wrap.
        let bytes = bytes.clamp(1, 1 << 36);
        self.queued_bytes.fetch_add(bytes, Relaxed);
        Ticket { load: self.clone(), bytes, is_large }
    }
}

impl Ticket {
    /// The path has been busy with these bytes of the job from `since` until `now`.
    pub fn note_drained(&self, bytes: u64, since: Instant, now: Instant) {
        if !self.is_large {
            return;
        }
        let (load, busy) = (&*self.load, now.saturating_duration_since(since));
        let kept = if load.is_known(now) { 1.0 / (1.0 + busy.div_duration_f64(WINDOW)) } else { 0.0 };
        let add = |sum: &AtomicU64, more| sum.store((sum.load(Relaxed) as f64 * kept) as u64 + more, Relaxed);
        add(&load.drained_bytes, bytes);
        add(&load.busy_nanos, busy.as_nanos() as u64);
        load.known_until_nanos.store(load.nanos(now + RATE_LIFE), Relaxed);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.load.queued_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
