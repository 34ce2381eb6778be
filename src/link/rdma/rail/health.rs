//! Whether a path is in use, and what has gone wrong on it.
//!
//! A path that is down posts no data. It comes back when a probe, a write of no bytes, is answered.

use std::time::{Duration, Instant};

use crate::base::counters::{Counter, Counters, Held};
use crate::base::error::Error;
use crate::link::path::Outage;
use crate::link::rdma::nic::WorkRequest;

/// One queue pair may fall silent by chance, or because a stock peer has closed it. A second this soon has not.
const STRIKE_LIFE: Duration = Duration::from_secs(10);
/// Until one has been measured.
const ROUND_TRIP: Duration = Duration::from_millis(25);
const PROBE_PAUSE_MIN: Duration = Duration::from_millis(25);
const PROBE_PAUSE_MAX: Duration = Duration::from_millis(800);

#[derive(Default)]
pub struct Health {
    /// Counts the path while it is down.
    down: Option<(Outage, Held)>,
    struck_at: Option<Instant>,
    pub wants_probe: bool,
    failed_probes: u32,
    /// What the last probe took, or any quicker chain since.
    round_trip: Option<Duration>,
    /// Breaks and failed RPCs since the last success, for the back-off.
    pub failures: u32,
    pub last_failure: Option<Error>,
    /// The last rejected request, until it succeeds, and how often its keys were rejected in a row.
    rejected: Option<(WorkRequest, u32)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symptom {
    Silence,
    /// By the peer, or by this side's NIC.
    Refusal,
}

fn keys_of(request: &WorkRequest) -> (u32, u32) {
    (request.local_key, request.remote_key)
}

impl Health {
    pub fn is_down(&self) -> bool {
        self.down.is_some()
    }

    pub fn outage(&self) -> Option<&Outage> {
        self.down.as_ref().map(|(outage, _)| outage)
    }

    /// Forgets that it is down, because nobody who knew of that is left to have it probed.
    pub fn start_afresh(&mut self) {
        let (failures, last_failure, rejected) = (self.failures, self.last_failure.take(), self.rejected);
        *self = Self { failures, last_failure, rejected, ..Self::default() };
    }

    pub fn round_trip(&self) -> Duration {
        self.round_trip.unwrap_or(ROUND_TRIP)
    }

    pub fn note_probe_time(&mut self, time: Duration) {
        self.round_trip = Some(time);
    }

    pub fn note_failure(&mut self, why: &Error) {
        self.failures += 1;
        self.last_failure = Some(why.clone());
    }

    /// Takes note of a silence, and gives whether the path is to go down for it.
    pub fn strike(&mut self, now: Instant) -> bool {
        self.struck_at.replace(now).is_some_and(|at| now < at + STRIKE_LIFE) || self.is_down()
    }

    /// The last silence has turned out to have another cause.
    pub fn pardon(&mut self) {
        self.struck_at = None;
    }

    /// Gives whether it was in use until now.
    pub fn go_down(&mut self, now: Instant, why: &Error, symptom: Symptom, counters: &Counters) -> bool {
        let held = self.down.take().map(|(_, held)| held);
        let is_news = held.is_none();
        counters.add(Counter::RdmaPathFailures, is_news.into());
        self.failed_probes = if is_news { 0 } else { self.failed_probes + 1 };
        let pause = (PROBE_PAUSE_MIN * (1 << self.failed_probes.min(8))).min(PROBE_PAUSE_MAX);
        let refused_at = (symptom == Symptom::Refusal).then_some(now);
        let outage = Outage { why: why.clone(), refused_at, retry_at: Some(now + pause) };
        self.down = Some((outage, held.unwrap_or_else(|| counters.hold(Counter::RdmaPathsDown))));
        (self.wants_probe, self.failures, self.last_failure) = (false, 0, Some(why.clone()));
        is_news
    }

    /// The far NIC has answered a probe. Gives whether the path was down.
    pub fn revive(&mut self) -> bool {
        self.wants_probe = false;
        self.down
            .take()
            .map(|_| (self.failures, self.last_failure, self.struck_at) = (0, None, None))
            .is_some()
    }

    /// For when the probe cannot be sent, which says nothing about the path.
    pub fn put_probe_off(&mut self, now: Instant) {
        self.down.iter_mut().for_each(|(outage, _)| outage.retry_at = Some(now + PROBE_PAUSE_MAX));
        self.wants_probe = false;
    }

    /// Gives how often the request's keys have now been rejected in a row.
    pub fn note_rejection(&mut self, request: WorkRequest) -> u32 {
        let earlier = self.rejected.filter(|(last, _)| keys_of(last) == keys_of(&request));
        let count = earlier.map_or(1, |(_, count)| count + 1);
        self.rejected = Some((request, count));
        count
    }

    /// Work has been answered, which is as good as a probe. On a path that is down it is old work.
    pub fn note_success(&mut self, requests: &[WorkRequest], time: Duration) {
        self.round_trip = Some(self.round_trip().min(time));
        (self.failures, self.last_failure, self.struck_at) = (0, None, None);
        self.wants_probe &= self.is_down();
        // A NIC can reject a good request, as Soft-RoCE does after resending. Only that request's own
        // success clears its keys, or a busy neighbour would keep a bad one going round for ever.
        self.rejected.take_if(|(last, _)| {
            let covers = |request: &WorkRequest| {
                last.remote_address.wrapping_sub(request.remote_address) < u64::from(request.length)
            };
            requests.iter().any(|request| keys_of(request) == keys_of(last) && covers(request))
        });
    }
}
