//! What a flow tells the meters, and what it says of a job that ran out of time.

use std::fmt;
use std::time::Instant;

use crate::base::metrics::Meter;

/// What stands between a job and its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    Connection,
    Answers { slices: u64 },
    Credit,
    EarlierWork,
    Held,
    Turn,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connection => out.write_str("a connection to the peer"),
            Self::Answers { slices: 1 } => out.write_str("the answer to 1 slice in flight"),
            Self::Answers { slices } => write!(out, "answers to {slices} slices in flight"),
            Self::Credit => out.write_str("credit, which earlier work holds"),
            Self::EarlierWork => out.write_str("room on the connection, behind earlier work"),
            Self::Held => out.write_str("the peer's list of regions, or a bounce buffer"),
            Self::Turn => out.write_str("its turn"),
        }
    }
}

/// A queue's rate while it has work in flight, weighted towards its last bursts.
#[derive(Default)]
pub(super) struct Rate {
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

    pub fn count(&mut self, now: Instant, bytes: u64, meter: &Meter) {
        let since = self.counted_until.replace(now).unwrap_or(now);
        self.bytes = self.bytes * Self::KEPT + bytes as f64;
        self.seconds = self.seconds * Self::KEPT + now.saturating_duration_since(since).as_secs_f64();
        if self.seconds > 0.0 {
            meter.set_bytes_per_second((self.bytes / self.seconds) as u64);
        }
    }
}
