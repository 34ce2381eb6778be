//! Closing queue pairs, and what follows from errors, events and deadlines.

use std::time::{Duration, Instant};

use super::Rail;
use super::health::Symptom;
use crate::base::counters::Counter;
use crate::base::error::{Error, error};
use crate::flow::{Outcome, PathId};
use crate::link::job::{Job, LinkKind, no_progress};
use crate::link::rdma::nic::{Event, Status};
use crate::link::rdma::path::{Endpoint, Failure, Path};

/// A flush takes microseconds. Past this the QP is destroyed without it, to keep unregistering under 1 s.
const FLUSH_LIMIT: Duration = Duration::from_millis(100);
/// Keys that are rejected this often, with a fresh descriptor each time, will never work.
const REJECTIONS_MAX: u32 = 3;

impl Rail {
    /// Stops posting on the lane. `mend_broken` closes its endpoint.
    pub(super) fn mark_broken(&mut self, lane: PathId, failure: Failure) {
        if let Some(endpoint) = self.endpoint(lane).filter(|endpoint| endpoint.failure.is_none()) {
            endpoint.failure = Some(failure);
            self.broken.push(lane);
            self.flow.set_open(lane, false);
        }
    }

    /// Closes the lanes' endpoints. On return the NIC is done with their work, which waits to be sent
    /// again, or has failed if the completion queue has.
    pub(super) fn close(&mut self, now: Instant, lanes: &[PathId]) {
        let is_flushing = |endpoint: &Endpoint| endpoint.is_busy() && !endpoint.drained;
        let mut qps = Vec::new();
        for &lane in lanes {
            self.flow.set_open(lane, false);
            let Some(endpoint) = self.paths.get_mut(&lane).and_then(|path| path.endpoint.as_mut()) else {
                continue;
            };
            // The flushes that follow are no fault of the path.
            endpoint.failure.get_or_insert_with(|| Failure::Other(error!(Cancelled, "it was closed")));
            endpoint.drained |= is_flushing(endpoint) && self.cq.fail_qp(endpoint.qps[0]).is_err();
            qps.extend_from_slice(&endpoint.qps);
        }
        let limit = self.nic.now() + FLUSH_LIMIT;
        while lanes.iter().any(|&lane| self.endpoint(lane).is_some_and(|endpoint| is_flushing(endpoint)))
            && self.is_sound()
            && self.nic.now() < limit
        {
            if !self.reap(now) {
                self.nic.pause();
            }
        }
        for qp in qps {
            if let Err(why) = self.cq.destroy_qp(qp) {
                log::error!("{why}");
                self.stuck_qp = Some(why.clone());
                self.dead.get_or_insert(why);
            }
        }
        // Some providers leave a destroyed QP's completions in the queue, where they still take room.
        while self.reap(now) {}
        let unanswered = self.queue_failure.clone().map_or(Outcome::Again, Outcome::Failed);
        for lane in lanes {
            let Some(endpoint) = self.paths.get_mut(lane).and_then(|path| path.endpoint.take()) else {
                continue;
            };
            self.attempts.remove(&endpoint.attempt);
            if let Some(route) = self.route(*lane).filter(|_| is_flushing(&endpoint)) {
                route.health.unheard_for += now.saturating_duration_since(endpoint.heard_at);
            }
            self.leave_unsealed(*lane, &endpoint);
            endpoint.probe.into_iter().for_each(|credit| self.flow.give_back_spare(credit));
            for (burst, chain) in endpoint.chains {
                // A rejection acknowledges the writes before it, which shows what region their job meant.
                let landed = match endpoint.failure {
                    Some(Failure::Completion { id, status: Status::Rejected(_) })
                        if chain.requests[0].write =>
                    {
                        chain.place_of(id).unwrap_or(0)
                    }
                    _ => 0,
                };
                let bytes = chain.requests[..landed].iter().map(|request| u64::from(request.length)).sum();
                self.counters.add(Counter::RdmaWriteBytes, bytes);
                self.retire(now, burst, chain, |place| {
                    if place < landed { Outcome::Done } else { unanswered.clone() }
                });
            }
        }
    }

    /// Has lanes that were closed through no fault of theirs connected again, where there is need.
    pub(super) fn reopen(&mut self, lanes: &[PathId]) {
        for &lane in lanes {
            if let Some(Path { key, route: Some(route), .. }) = self.paths.get_mut(&lane) {
                route.owes_handshake = key.identity.is_none();
            }
            self.tend(lane);
        }
    }

    /// Closes the endpoints that have failed, so that their work is replayed on new ones.
    pub(super) fn mend_broken(&mut self, now: Instant) {
        let mut lanes = std::mem::take(&mut self.broken);
        // A lane is listed twice if its endpoint was replaced, and broke again, between two turns.
        lanes.sort_unstable();
        lanes.dedup();
        lanes.retain(|&lane| self.diagnose(now, lane));
        self.close(now, &lanes);
        lanes.into_iter().for_each(|lane| self.tend(lane));
    }

    /// Records why the lane's endpoint failed. False if it has been replaced meanwhile.
    fn diagnose(&mut self, now: Instant, lane: PathId) -> bool {
        let Some(Path { key, endpoint: Some(endpoint), route, .. }) = self.paths.get_mut(&lane) else {
            return false;
        };
        let Some(failure) = &endpoint.failure else { return false };
        self.counters.add(Counter::RdmaQueuePairErrors, 1);
        let Some(route) = route else { return true };
        let cause = match failure {
            Failure::Completion { status: Status::Rejected(reason), .. } => reason,
            Failure::Completion { status: Status::RetryExceeded, .. } => {
                "no answer; check the GID index, the MTU and the link"
            }
            Failure::Completion { .. } => "its work was flushed",
            Failure::Other(why) => why.message(),
        };
        let ours = self.nic.info();
        let why = error!(
            Device,
            "the queue pair from {} (GID index {}) to {} failed: {cause}",
            ours.name,
            ours.gid_index,
            key.nic_path
        );
        // One break is routine: it is how a peer's unregistering shows.
        log::log!(if route.failures == 0 { log::Level::Info } else { log::Level::Warn }, "{why}");
        route.stale = true;
        route.want_refresh(now);
        route.failures += 1;
        route.last_failure = Some(why.clone());
        let Failure::Completion { id, status: Status::Rejected(_) } = *failure else {
            let is_silence = matches!(failure, Failure::Completion { status: Status::RetryExceeded, .. });
            if (is_silence || endpoint.probe.is_some()) && route.health.strike(now) {
                self.mark_down(now, lane, &why, Symptom::Silence);
            }
            return true;
        };
        let suspect = endpoint
            .chains
            .iter()
            .find_map(|(burst, chain)| Some((burst, chain.requests[chain.place_of(id)?])));
        if let Some((burst, request)) = suspect {
            let rejections = route.note_rejection(request);
            let Job { batch, submitted, .. } = self.flow.job(burst).job;
            // With keys from before its submit, this job has not had its chance yet.
            if rejections >= REJECTIONS_MAX && route.remote.asked_at >= submitted {
                route.remote.fail_region_at(request.remote_address, &mut self.flow, lane, batch, &why);
            }
        }
        // Even a rejection has crossed the path.
        self.revive(lane);
        true
    }

    /// Fails all the lane's work.
    pub(super) fn give_up(&mut self, now: Instant, lane: PathId, why: &Error) {
        self.flow.visit(lane, |job| job.fail(why, |_, _| true));
        self.close(now, &[lane]);
        self.drop_probe(lane);
    }

    pub(super) fn take_events(&mut self, now: Instant) {
        let mut events = Vec::new();
        self.cq.take_events(&mut events);
        let name = self.nic.info().name.clone();
        for event in events {
            match event {
                Event::QueueOverrun => {
                    self.lose_queue(error!(Device, "the completion queue of {name} overran"));
                }
                // Its stream fails or times out, and connects again with a new queue.
                Event::OtherQueueOverrun => {
                    self.counters.add(Counter::RdmaCqErrors, 1);
                    log::error!("the completion queue of a stream on {name} overran; please report it");
                }
                Event::DeviceFailed => {
                    _ = self.dead.get_or_insert(error!(Device, "{name} has failed; see the kernel log"))
                }
                Event::QpFailed(qp) => {
                    let owns = |path: &Path| {
                        path.endpoint.as_ref().is_some_and(|endpoint| endpoint.qps.contains(&qp))
                    };
                    if let Some((&lane, _)) = self.paths.iter().find(|(_, path)| owns(path)) {
                        self.mark_broken(
                            lane,
                            Failure::Other(error!(Device, "the NIC moved it to the error state")),
                        );
                    }
                }
                Event::PortDown => {
                    log::warn!("the port of {name} is down");
                    self.heed_port(now);
                }
                Event::PortUp => {
                    log::info!("the port of {name} is up");
                    self.heed_port(now);
                }
                Event::Other(event) => log::info!("{name} reports: {event}"),
            }
        }
    }

    pub(super) fn expire(&mut self, now: Instant) {
        let lanes = self.flow.overdue(now);
        // Together, so that a NIC that does not flush is waited for only once.
        if !lanes.is_empty() {
            self.close(now, &lanes);
        }
        for lane in lanes {
            let mut why = no_progress(Some(LinkKind::Rdma), self.flow.timeout());
            if let Some(last) =
                self.paths.get(&lane).and_then(|path| path.route.as_ref()?.last_failure.as_ref())
            {
                why = error!(Timeout, "{why} Last failure: {last}");
            }
            self.flow.expire(now, lane, &why);
            self.tend(lane);
        }
    }

    /// A NIC that has failed may have lost completions, so its work moves or ends by our own records.
    pub(super) fn bury(&mut self, now: Instant, why: &Error) {
        if !self.attempts.is_empty() {
            log::error!("{why}");
        }
        let lanes: Vec<PathId> = self.attempts.values().copied().chain(self.flow.busy_paths()).collect();
        for lane in lanes {
            let is_down = self.route(lane).is_some_and(|route| route.health.is_down());
            let may_move = is_down || self.mark_down(now, lane, why, Symptom::Refusal);
            self.close(now, &[lane]);
            // Through a QP that could not be destroyed, a first attempt may still be running.
            if may_move && self.stuck_qp.is_none() { self.tend(lane) } else { self.give_up(now, lane, why) }
        }
        self.expire(now);
    }
}
