//! The time that requests take on a NIC's ports. A bond has two, and each queue pair sends on only one.

use std::time::{Duration, Instant};

/// One way, through the switches.
pub const LATENCY: Duration = Duration::from_nanos(2500);
/// A queue pair starts 7.5 million requests a second at most.
pub const REQUEST_TIME: Duration = Duration::from_nanos(133);
/// Unanswered on one queue pair.
pub const READS_MAX: usize = 16;

pub struct Ports {
    /// Of all together, in each direction.
    pub bytes_per_second: f64,
    /// Until when each is sending.
    sending: Vec<Instant>,
    /// The switch spreads what arrives over all of them.
    receiving: Instant,
    last_given: usize,
}

impl Ports {
    pub fn new(now: Instant, count: usize, bytes_per_second: f64) -> Self {
        Self { bytes_per_second, sending: vec![now; count], receiving: now, last_given: 0 }
    }

    /// For a new queue pair. They get the ports in turn.
    pub fn give(&mut self) -> usize {
        self.last_given = (self.last_given + 1) % self.sending.len();
        self.last_given
    }

    fn time_for(&self, bytes: u32) -> Duration {
        Duration::from_secs_f64(f64::from(bytes) / self.bytes_per_second)
    }

    /// Gives when the bytes, which are `ready` by then, have left.
    pub fn send(&mut self, port: usize, ready: Instant, bytes: u32) -> Instant {
        self.sending[port] = self.sending[port].max(ready) + self.time_for(bytes) * self.sending.len() as u32;
        self.sending[port]
    }

    /// Gives when the bytes are in, whose last `left` the other end by then.
    pub fn receive(&mut self, left: Instant, bytes: u32) -> Instant {
        let time = self.time_for(bytes);
        // Two ports that end together have sent side by side.
        self.receiving = self.receiving.max(left - 2 * time) + time;
        self.receiving.max(left) + LATENCY
    }
}
