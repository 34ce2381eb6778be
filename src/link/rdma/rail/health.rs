//! Taking a path out of use, and back into it.
//!
//! A path that is down posts no data. It comes back when a probe, a write of no bytes, is answered.
//! Only a watched path goes down: work that has no other way is better tried again where it is.

use std::time::{Duration, Instant};

use super::Rail;
use crate::base::counters::{Counter, Held};
use crate::base::error::{Error, Result, error};
use crate::flow::PathId;
use crate::link::rdma::chain::request_id;
use crate::link::rdma::nic::WorkRequest;
use crate::link::rdma::path::{Failure, Path};
use crate::link::spread::Outage;

/// One silence is routine: it is how a QP that the peer has closed shows. A second this soon is not.
const STRIKE_LIFE: Duration = Duration::from_secs(10);
const PROBE_PAUSE_MIN: Duration = Duration::from_millis(25);
const PROBE_PAUSE_MAX: Duration = Duration::from_millis(800);
/// A NIC reports silence within a second. One that reports nothing for this long, and for a quarter
/// of the deadline, has hung.
const STALL_MIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Health {
    /// Counts the path while it is down.
    down: Option<Held>,
    pub struck_at: Option<Instant>,
    pub wants_probe: bool,
    failed_probes: u32,
    /// An attempt whose writes went unanswered. They can land until the peer has closed its end.
    pub unconfirmed: Option<u64>,
    /// How long earlier QPs, which never even flushed, were silent. The peer can replace QPs
    /// sooner than a stall shows.
    pub unheard_for: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symptom {
    Silence,
    /// By the peer, or by this side's NIC.
    Refusal,
}

impl Health {
    pub fn is_down(&self) -> bool {
        self.down.is_some()
    }

    /// Work has been answered, which is as good as a probe. On a path that is down it is old work.
    pub fn note_answer(&mut self) {
        self.struck_at = None;
        self.wants_probe &= self.is_down();
    }

    /// Takes note of a silence, and gives whether the path is to go down for it.
    pub fn strike(&mut self, now: Instant) -> bool {
        self.struck_at.replace(now).is_some_and(|at| now < at + STRIKE_LIFE) || self.is_down()
    }
}

impl Rail {
    pub(super) fn check_port(&self) -> Result<()> {
        let name = &self.nic.info().name;
        if self.nic.is_active() { Ok(()) } else { Err(error!(Device, "the port of {name} is down")) }
    }

    /// Gives whether the path is watched, and so now down. The caller closes it.
    pub(super) fn mark_down(&mut self, now: Instant, lane: PathId, why: &Error, symptom: Symptom) -> bool {
        let Some(Path { key, route: Some(route), .. }) = self.paths.get_mut(&lane) else { return false };
        if !route.is_watched() {
            route.health.wants_probe = false;
            return false;
        }
        let health = &mut route.health;
        if health.is_down() {
            log::debug!("{} still cannot reach {}: {why}", self.nic.info().name, key.nic_path);
            health.failed_probes += 1;
        } else {
            log::warn!("taking the path from {} to {} out of use: {why}", self.nic.info().name, key.nic_path);
            self.counters.add(Counter::RdmaPathFailures, 1);
            (health.down, health.failed_probes) = (Some(self.counters.hold(Counter::RdmaPathsDown)), 0);
        }
        let pause = (PROBE_PAUSE_MIN * (1 << health.failed_probes.min(8))).min(PROBE_PAUSE_MAX);
        let refused_at = (symptom == Symptom::Refusal).then_some(now);
        route.gauge.set_outage(Some(Outage { why: why.clone(), refused_at, retry_at: Some(now + pause) }));
        (health.wants_probe, route.failures, route.last_failure) = (false, 0, Some(why.clone()));
        route.call_watchers();
        self.flow.set_open(lane, false);
        true
    }

    pub(super) fn take_down(&mut self, now: Instant, lanes: &[PathId], why: &Error, symptom: Symptom) {
        let mut lanes = lanes.to_vec();
        lanes.retain(|&lane| self.mark_down(now, lane, why, symptom));
        self.close(now, &lanes);
        for lane in lanes {
            // A probe gets the whole wait.
            self.route(lane).into_iter().for_each(|route| route.health.unheard_for = Duration::ZERO);
            self.tend(lane);
        }
    }

    /// The far NIC has answered a probe.
    pub(super) fn revive(&mut self, lane: PathId) {
        let Some(Path { key, route: Some(route), .. }) = self.paths.get_mut(&lane) else { return };
        (route.health.struck_at, route.health.wants_probe) = (None, false);
        if route.health.down.take().is_some() {
            log::warn!("the path from {} to {} is back in use", self.nic.info().name, key.nic_path);
            (route.failures, route.last_failure) = (0, None);
            route.gauge.set_outage(None);
            route.call_watchers();
        }
    }

    /// Finds out whether the path works, unless its own work is about to.
    pub fn probe(&mut self, lane: PathId) {
        let has_work = self.flow.has_work(lane);
        let Some(route) = self.route(lane).filter(|route| route.health.is_down() || !has_work) else {
            return;
        };
        route.health.wants_probe = true;
        route.gauge.note_retry(None);
        self.probing.insert(lane);
        self.tend(lane);
    }

    /// For when the peer cannot be asked for QPs, which says nothing about the path.
    pub(super) fn drop_probe(&mut self, lane: PathId) {
        let retry_at = self.nic.now() + PROBE_PAUSE_MAX;
        if let Some(route) = self.route(lane).filter(|route| route.health.wants_probe) {
            route.health.wants_probe = false;
            route.gauge.note_retry(Some(retry_at));
        }
    }

    /// Before any data in a turn, so that a busy rail has a credit left for it.
    pub(super) fn post_probes(&mut self, now: Instant) {
        for lane in self.probing.clone() {
            let is_wanted = self.route(lane).is_some_and(|route| route.health.wants_probe);
            let endpoint = self.paths.get_mut(&lane).and_then(|path| path.endpoint.as_mut());
            match endpoint {
                Some(endpoint) if endpoint.probe.is_some() => {}
                _ if !is_wanted => _ = self.probing.remove(&lane),
                Some(endpoint)
                    if endpoint.ready && endpoint.failure.is_none() && endpoint.chains.is_empty() =>
                {
                    let Some(credit) = self.flow.take_spare() else { return };
                    endpoint.sequence += 1;
                    (endpoint.probe, endpoint.drained, endpoint.heard_at) = (Some(credit), false, now);
                    let request = WorkRequest::probe(request_id(endpoint.attempt, endpoint.sequence));
                    // SAFETY: the request names no memory.
                    let posted = unsafe { self.cq.post(endpoint.qps[0], &[request]) };
                    self.flow.set_open(lane, false);
                    posted.unwrap_or_else(|partial| self.mark_broken(lane, Failure::Other(partial.error)));
                }
                _ => self.tend(lane),
            }
        }
    }

    pub(super) fn take_down_stalled(&mut self, now: Instant) {
        // At the deadline the QPs are replaced, which would start this wait afresh, for ever.
        let limit = STALL_MIN.max(self.flow.timeout() / 4).min(self.flow.timeout() / 2);
        let mut lanes = self.flow.busy_paths();
        lanes.extend(self.probing.iter().filter(|&&lane| !self.flow.has_work(lane)));
        let is_stalled = |rail: &mut Self, lane| {
            let left = limit
                .saturating_sub(rail.route(lane).map_or(Duration::ZERO, |route| route.health.unheard_for));
            rail.endpoint(lane).is_some_and(|endpoint| endpoint.is_busy() && now >= endpoint.heard_at + left)
        };
        lanes.retain(|&lane| is_stalled(self, lane));
        // It may be this process that was stopped, with the answers waiting unread.
        while !lanes.is_empty() && self.reap(now) {
            lanes.retain(|&lane| is_stalled(self, lane));
        }
        if !lanes.is_empty() {
            // If the whole NIC is silent, the others would each wait for a credit, and only then begin a silence of their own.
            if self.flow.is_exhausted() && self.answered_at.is_none_or(|at| now >= at + limit) {
                for lane in self.flow.busy_paths() {
                    let is_up = self.route(lane).is_some_and(|route| !route.health.is_down());
                    lanes.extend((is_up && !lanes.contains(&lane)).then_some(lane));
                }
            }
            let why = error!(Timeout, "{} has completed nothing for {limit:?}", self.nic.info().name);
            self.take_down(now, &lanes, &why, Symptom::Silence);
        }
    }

    /// An event may be old news, so the port itself is asked.
    pub(super) fn heed_port(&mut self, now: Instant) {
        let port = self.check_port();
        let is_changed =
            |path: &Path| path.route.as_ref().is_some_and(|route| route.health.is_down() == port.is_ok());
        let lanes: Vec<_> =
            self.paths.iter().filter(|(_, path)| is_changed(path)).map(|(&lane, _)| lane).collect();
        match port {
            Ok(()) => lanes.into_iter().for_each(|lane| self.probe(lane)),
            Err(why) => self.take_down(now, &lanes, &why, Symptom::Silence),
        }
    }
}
