//! A NIC's rate while it has work in flight, weighted towards its last bursts.

use std::time::Instant;

#[derive(Default)]
pub struct Rate {
    counted_until: Option<Instant>,
    bytes: f64,
    seconds: f64,
}

impl Rate {
    /// Bursts end in clumps of up to a window's worth, so the average must span several windows.
    const KEPT: f64 = 1.0 - 1.0 / 64.0;

    pub fn resume(&mut self, now: Instant) {
        self.counted_until = Some(now);
    }

    /// Gives the bytes a second, once some time has been counted.
    pub fn count(&mut self, now: Instant, bytes: u64) -> Option<u64> {
        let since = self.counted_until.unwrap_or(now);
        // Each thread that uses the NIC has read the clock for itself.
        self.counted_until = Some(now.max(since));
        self.bytes = self.bytes * Self::KEPT + bytes as f64;
        self.seconds = self.seconds * Self::KEPT + now.saturating_duration_since(since).as_secs_f64();
        (self.seconds > 0.0).then(|| (self.bytes / self.seconds) as u64)
    }
}
