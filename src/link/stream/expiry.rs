//! Gives each write a time, on the target's clock, from which the target lets no byte of it land.
//!
//! Every reply has a reading of that clock. The reading is older than its arrival, so counting on from it
//! never overstates the target's time, and the two clocks need not agree on anything but their rate.

use std::time::{Duration, Instant};

use crate::link::job::{COPY_TIME, Job};

/// How long after it is sent a write may land. With `COPY_TIME`, it keeps a cancel under 1 s.
const LIFETIME: Duration = Duration::from_millis(600);
/// Once writes have expired, no more are kept in flight than can be answered in this time.
const ANSWER_TIME: Duration = Duration::from_millis(500);
const WINDOW_MIN_BYTES: u64 = 4096;
/// The clocks may differ by one part in so many.
const DRIFT: u64 = 1000;
/// A smaller gain is not worth a look at this side's clock.
const PRECISION_US: u64 = 50;

/// For one connection.
pub struct Expiries {
    /// The target's clock showed at least these microseconds by this time.
    reading: (u64, Instant),
    /// What may be in flight and still arrive in time.
    window_bytes: u64,
    flying_bytes: u64,
}

/// A write in flight.
pub struct Stamp {
    pub expiry_us: u64,
    /// By this side's clock, when even a copy that began at the last moment is over.
    pub void_at: Instant,
    bytes: u64,
    /// Its own, and those that it had to wait behind.
    queued_bytes: u64,
}

fn micros(duration: Duration) -> u64 {
    duration.as_secs() * 1_000_000 + u64::from(duration.subsec_micros())
}

impl Expiries {
    /// The target's clock starts before it sends its welcome.
    pub fn new(welcomed_at: Instant) -> Self {
        Self { reading: (0, welcomed_at), window_bytes: u64::MAX, flying_bytes: 0 }
    }

    /// The least that the target's clock can show at `time`.
    fn clock_at(&self, time: Instant) -> u64 {
        let (reading, read_at) = self.reading;
        match time.checked_duration_since(read_at).map(micros) {
            Some(since) => reading.saturating_add(since - since / DRIFT),
            None => {
                let until = micros(read_at - time) + 1;
                reading.saturating_sub(until + until / DRIFT)
            }
        }
    }

    /// How many more bytes of writes may be sent now.
    pub fn room(&self) -> u64 {
        self.window_bytes.saturating_sub(self.flying_bytes)
    }

    pub fn stamp(&mut self, now: Instant, job: &Job, bytes: u64) -> Stamp {
        let expires_at = job.cutoff().map_or(now + LIFETIME, |cutoff| cutoff.min(now + LIFETIME));
        self.flying_bytes += bytes;
        let (expiry_us, void_at) = (self.clock_at(expires_at), expires_at + COPY_TIME);
        Stamp { expiry_us, void_at, bytes, queued_bytes: self.flying_bytes }
    }

    /// Whether the reading in a reply is worth taking. A reply that waited behind others has a poor one, which
    /// counts only if it proves the old one wrong.
    pub fn is_news(&self, now: Instant, sent_at: Instant, clock_us: u64) -> bool {
        clock_us >= self.clock_at(now).saturating_add(PRECISION_US) || clock_us < self.clock_at(sent_at)
    }

    /// Takes the reading in a reply that was here by `now`, to a request that was not sent before `sent_at`.
    pub fn read_clock(&mut self, now: Instant, sent_at: Instant, clock_us: u64) {
        if self.is_news(now, sent_at, clock_us) {
            self.reading = (clock_us, now);
        }
    }

    /// Takes the answer to a write. Gives whether the window has shrunk, so that the next try will fare better.
    pub fn note_answer(&mut self, now: Instant, sent_at: Instant, stamp: &Stamp, has_expired: bool) -> bool {
        self.flying_bytes -= stamp.bytes;
        let took = now.saturating_duration_since(sent_at).max(ANSWER_TIME / 2);
        let fits = (stamp.queued_bytes * micros(ANSWER_TIME) / micros(took)).max(WINDOW_MIN_BYTES);
        if !has_expired {
            self.window_bytes = self.window_bytes.max(fits);
        } else if took > ANSWER_TIME {
            self.window_bytes = fits;
        }
        has_expired && fits < stamp.queued_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_targets_clock_is_never_overstated_and_a_poor_reading_does_not_spoil_it() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut expiries = Expiries::new(start);
        assert_eq!(expiries.clock_at(at(10_000)), 9_990_000);
        expiries.read_clock(at(1001), at(1000), 1_005_000);
        assert_eq!([at(2001), at(1)].map(|time| expiries.clock_at(time)), [2_004_000, 3999]);
        expiries.read_clock(at(9000), at(2000), 2_010_000);
        assert_eq!(expiries.clock_at(at(9001)), 8_997_000);
        // The target's clock has stood still for a while.
        expiries.read_clock(at(9001), at(9000), 5_000_000);
        assert_eq!(expiries.clock_at(at(9001)), 5_000_000);
    }
}
