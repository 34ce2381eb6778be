//! What a lane shows to those who deal work to it: its load, its rate, and whether it is down.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::base::error::Error;
use crate::base::sync::lock;

/// A rate stands mostly on the last this much of busy time.
const WINDOW: Duration = Duration::from_millis(50);
/// Then it is forgotten, so that a lane that was slow once is tried again.
const RATE_LIFE: Duration = Duration::from_secs(2);

/// Locked once for a piece or a burst, never for a descriptor.
#[derive(Default)]
pub struct Gauge(Mutex<State>);

#[derive(Default)]
struct State {
    queued_bytes: u64,
    drained_bytes: f64,
    busy_seconds: f64,
    measured_at: Option<Instant>,
    outage: Option<Outage>,
}

#[derive(Clone)]
pub struct Outage {
    pub why: Error,
    /// When the last attempt met a refusal, and not silence.
    pub refused_at: Option<Instant>,
    /// When to try the lane again. `None` while it is being tried.
    pub retry_at: Option<Instant>,
}

#[derive(Clone, Default)]
pub struct Reading {
    pub queued_bytes: u64,
    pub bytes_per_second: Option<f64>,
    pub outage: Option<Outage>,
}

/// A job's weight on its lane.
pub struct Ticket {
    gauge: Arc<Gauge>,
    bytes: u64,
    /// The dealer's own note of which lanes suit the job.
    pub class: usize,
    /// A small job shows a lane's latency, not its rate.
    is_large: bool,
}

impl Gauge {
    pub fn read(&self, now: Instant) -> Reading {
        let state = lock(&self.0);
        let is_known = state.measured_at.is_some_and(|at| now < at + RATE_LIFE) && state.busy_seconds > 0.0;
        Reading {
            queued_bytes: state.queued_bytes,
            bytes_per_second: is_known.then(|| state.drained_bytes / state.busy_seconds),
            outage: state.outage.clone(),
        }
    }

    pub fn set_outage(&self, outage: Option<Outage>) {
        let state = &mut *lock(&self.0);
        (state.outage, state.measured_at) = (outage, None);
    }

    pub fn note_retry(&self, at: Option<Instant>) {
        lock(&self.0).outage.iter_mut().for_each(|outage| outage.retry_at = at);
    }

    pub fn admit(self: &Arc<Self>, bytes: u64, class: usize, is_large: bool) -> Ticket {
        // Lengths are not checked yet, and their sum must not wrap.
        let bytes = bytes.min(1 << 36);
        lock(&self.0).queued_bytes += bytes;
        Ticket { gauge: self.clone(), bytes, class, is_large }
    }
}

impl Ticket {
    /// The lane has been busy with these bytes of the job from `since` until `now`.
    pub fn note_drained(&self, bytes: u64, since: Instant, now: Instant) {
        if !self.is_large {
            return;
        }
        let (state, seconds) =
            (&mut *lock(&self.gauge.0), now.saturating_duration_since(since).as_secs_f64());
        let is_fresh = state.measured_at.is_some_and(|at| now < at + RATE_LIFE);
        let kept = if is_fresh { 1.0 / (1.0 + seconds / WINDOW.as_secs_f64()) } else { 0.0 };
        state.drained_bytes = state.drained_bytes * kept + bytes as f64;
        state.busy_seconds = state.busy_seconds * kept + seconds;
        state.measured_at = Some(now);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.gauge.0).queued_bytes -= self.bytes;
    }
}

/// How long each lane would take over its queue and `bytes` more, in a unit common to them. A lane
/// that has not been measured counts as the fastest, so that it gets work and is.
pub fn drain_times<'a>(
    lanes: impl Iterator<Item = (usize, &'a Reading)> + Clone,
    bytes: u64,
) -> impl Iterator<Item = (usize, f64)> {
    let fastest = lanes.clone().filter_map(|(_, lane)| lane.bytes_per_second).fold(1.0, f64::max);
    lanes.map(move |(index, lane)| {
        (index, (lane.queued_bytes as f64 + bytes as f64) / lane.bytes_per_second.unwrap_or(fastest))
    })
}

/// The lane that would finish `bytes` more first; of equals, the earliest.
pub fn soonest<'a>(lanes: impl Iterator<Item = (usize, &'a Reading)> + Clone, bytes: u64) -> Option<usize> {
    drain_times(lanes, bytes).min_by(|one, other| one.1.total_cmp(&other.1)).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 120 pieces each lane gets.
    fn deal(gauges: &[Arc<Gauge>], now: Instant) -> Vec<usize> {
        let mut tickets = Vec::new();
        for _ in 0..120 {
            let readings: Vec<_> = gauges.iter().map(|gauge| gauge.read(now)).collect();
            let lane = soonest(readings.iter().enumerate(), 1000).unwrap();
            tickets.push(gauges[lane].admit(1000, lane, true));
        }
        (0..gauges.len()).map(|lane| tickets.iter().filter(|ticket| ticket.class == lane).count()).collect()
    }

    #[test]
    fn lanes_get_work_as_they_drain_it_until_their_rates_are_old() {
        let (gauges, began) = ([(); 3].map(|()| Arc::<Gauge>::default()), Instant::now());
        assert_eq!(deal(&gauges, began), [40, 40, 40]);
        let now = began + Duration::from_millis(1);
        gauges[0].admit(1, 0, true).note_drained(1000, began, now);
        gauges[1].admit(1, 0, true).note_drained(7000, began, now);
        gauges[2].admit(1, 0, false).note_drained(1, began, now);
        assert_eq!(deal(&gauges, now), [8, 56, 56]);
        assert_eq!(deal(&gauges, now + RATE_LIFE), [40, 40, 40]);
        let _load = gauges[0].admit(30_000, 0, true);
        assert_eq!(deal(&gauges, now + RATE_LIFE), [20, 50, 50]);
    }
}
