//! The way from a rail's NIC to one NIC of a peer: closing it, and taking it out of use and back.
//!
//! A path has one endpoint at a time, and gets a new one only once the old is destroyed. So a finished handshake
//! is also the target's word that nothing from before can land. That seals the writes which a closed queue pair
//! has left on the wire. If the target does not answer, they drain.

use std::time::{Duration, Instant};

use super::endpoint::{Endpoint, Failure};
use super::errand::{Answer, Errand, Reply};
use super::firmware::Rank;
use super::health::Symptom;
use super::qp::Posted;
use super::route::Route;
use super::shared::Shared;
use crate::base::counters::Counter;
use crate::base::error::{Error, Result};
use crate::directory::shares::Origin;
use crate::flow::{Outcome, PathId};
use crate::link::machine::may_still_land;

use crate::wire::Identity;
use crate::wire::handshake::{Handshake, nic_path, split_nic_path};
use crate::wire::metadata::SegmentMetadata;

/// The longest that the fabric is taken to hold a packet: several times the 67 ms after which a NIC takes one for lost.
pub const DRAIN_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathKey {
    pub nic_path: String,
    /// `None` for a stock peer.
    pub identity: Option<Identity>,
}

pub struct Path {
    pub id: PathId,
    pub key: PathKey,
    pub endpoint: Option<Endpoint>,
    /// `None` while only the peer has used the path.
    pub route: Option<Route>,
    /// The peer's highest attempt so far. A message from an older one is late.
    pub peer_attempt: u64,
    /// Whom the path counts against, once the peer has asked for it.
    pub caller: Option<Origin>,
    /// The peer's requests that wait for the NIC. A request from this side would cross them.
    pub asked: Vec<(Handshake, Reply)>,
    /// What this side's dialling goes on with, once the NIC has made or connected the queue pairs.
    pub parked: Option<Answer>,
    /// Queue pairs that have been closed, and through which the peer may still write.
    pub undestroyed: usize,
    /// It stays in the table only until its queue pairs are gone.
    pub is_forgotten: bool,
}

/// The RPC that a path needs next.
pub enum Need {
    Closing,
    /// No RPC, but time for this attempt's packets to leave the network.
    Draining(u64),
    Metadata,
    Qps,
}

impl PathKey {
    pub fn new(peer: &SegmentMetadata, device: &str) -> Self {
        Self { nic_path: nic_path(peer.rdma_name(), device), identity: peer.identity() }
    }

    pub fn of_caller(request: &Handshake) -> Self {
        Self { nic_path: request.local_nic_path.clone(), identity: request.identity() }
    }

    /// The peer's name and its device's.
    pub fn split(&self) -> (&str, &str) {
        split_nic_path(&self.nic_path).unwrap_or_default()
    }

    pub fn is_stock(&self) -> bool {
        self.identity.is_none()
    }
}

impl Path {
    pub fn new(id: PathId, key: PathKey) -> Self {
        Self {
            id,
            key,
            endpoint: None,
            route: None,
            peer_attempt: 0,
            caller: None,
            asked: Vec::new(),
            parked: None,
            undestroyed: 0,
            is_forgotten: false,
        }
    }

    /// Its endpoint, unless that is being closed.
    pub fn open_endpoint(&mut self) -> Option<&mut Endpoint> {
        self.endpoint.as_mut().filter(|endpoint| endpoint.flush_deadline.is_none())
    }

    pub fn flush_deadline(&self) -> Option<Instant> {
        self.endpoint.as_ref()?.flush_deadline
    }

    pub fn is_closing(&self) -> bool {
        self.flush_deadline().is_some() || self.undestroyed > 0
    }

    pub fn is_down(&self) -> bool {
        self.route.as_ref().is_some_and(|route| route.health.is_down())
    }

    /// The endpoint dates from before a fence that this side knows of, so the peer has closed its end.
    pub fn is_outdated(&self) -> bool {
        let far = self.endpoint.as_ref().and_then(|endpoint| endpoint.handshake.far.as_ref());
        far.zip(self.route.as_ref()).is_some_and(|(far, route)| far.epoch < route.epoch)
    }

    /// The peer may have given out again a key that this side has from earlier.
    fn has_old_keys(&self) -> bool {
        let far = self.endpoint.as_ref().and_then(|endpoint| endpoint.handshake.far.as_ref());
        far.zip(self.route.as_ref()).is_some_and(|(far, route)| route.key_epoch < far.key_epoch)
    }

    pub fn can_post(&self) -> bool {
        self.endpoint.as_ref().zip(self.route.as_ref()).is_some_and(|(endpoint, route)| {
            let same_epoch = endpoint.handshake.far.as_ref().is_some_and(|far| far.epoch == route.epoch);
            let is_in_use = !route.health.is_down() && endpoint.place_for_data().is_some();
            endpoint.is_ready() && same_epoch && !route.is_stale && is_in_use && !self.has_old_keys()
        })
    }

    pub fn need(&self, rail: &Shared) -> Option<Need> {
        let route = self.route.as_ref().filter(|_| self.flush_deadline().is_none() && !self.is_forgotten)?;
        if !self.asked.is_empty()
            || self
                .endpoint
                .as_ref()
                .is_some_and(|endpoint| endpoint.handshake.awaits_third_step(|| rail.now()))
        {
            return None;
        }
        let (health, has_work) = (&route.health, || rail.flow.has_work(self.id));
        let is_connected =
            self.endpoint.as_ref().is_some_and(|endpoint| endpoint.handshake.is_ready) && !self.is_outdated();
        if let Some((outage, attempt)) = health.outage().zip(route.unconfirmed).filter(|_| has_work()) {
            // Stock is known to have closed its old queue pairs only if it accepts new ones.
            Some(match (self.key.is_stock(), outage.refused_at) {
                (false, _) => Need::Closing,
                (true, None) => Need::Qps,
                (true, Some(_)) => Need::Draining(attempt),
            })
        } else if (route.refresh_after.is_some() || self.has_old_keys()) && has_work() {
            Some(Need::Metadata)
        } else if !is_connected
            && (route.owes_handshake || health.wants_probe || !health.is_down() && has_work())
        {
            Some(Need::Qps)
        } else {
            (route.unconfirmed.is_some() && rail.unsealed.has(self.id)).then_some(Need::Closing)
        }
    }

    /// Opens or closes the path in the flow to match its state, and starts reconnecting if it needs to.
    pub fn tend(&mut self, rail: &mut Shared) {
        rail.flow.set_open(self.id, self.can_post());
        if let Some(endpoint) = self.endpoint.as_mut().filter(|endpoint| endpoint.handshake.is_ready) {
            endpoint.ready_at.get_or_insert_with(|| rail.now());
        }
        let Some(is_reconnecting) = self.route.as_ref().map(|route| route.reconnecting.is_some()) else {
            return;
        };
        if self.endpoint.as_ref().is_some_and(|endpoint| endpoint.handshake.is_ready) {
            self.confirm_closed(rail);
        }
        if !is_reconnecting && self.need(rail).is_some() {
            let route = self.route.as_mut().expect("it was just seen");
            let failures = *route.reconnecting.insert(route.health.failures);
            (rail.run_errand)(self.id, Errand::Pause { failures });
        }
    }

    /// Stops posting. The rail's turn then finds out why, and closes the endpoint.
    pub fn mark_broken(&mut self, rail: &mut Shared, failure: Failure) {
        if let Some(endpoint) = self.endpoint.as_mut().filter(|endpoint| endpoint.failure.is_none()) {
            endpoint.failure = Some(failure);
            rail.books.broken.insert(self.id);
            rail.flow.set_open(self.id, false);
        }
    }

    /// Has an idle endpoint destroyed. One with work stays, unused, until `end_flush`.
    pub fn close(&mut self, rail: &mut Shared) {
        let (id, now) = (self.id, rail.now());
        rail.flow.set_open(id, false);
        rail.books.broken.remove(&id);
        // They have the keys, and the epoch, of this endpoint.
        rail.take_back_copies(now, |path, _, chain| path == id && chain.is_write());
        let Some(endpoint) = self.endpoint.as_mut().filter(|endpoint| endpoint.flush_deadline.is_none())
        else {
            return;
        };
        // Its next transfer would otherwise begin with a silence.
        if let Some(peer) = self.key.identity.filter(|_| !self.is_forgotten) {
            (rail.announce_close)(peer, endpoint.attempt());
        }
        if endpoint.commands_out > 0 {
            rail.cq.firmware.cancel(endpoint.subject);
        }
        if endpoint.is_busy() {
            endpoint.begin_flush(&rail.cq);
            rail.books.flushing.extend(endpoint.flush_deadline.map(|deadline| (id, deadline)));
        } else {
            self.take_endpoint(rail);
        }
    }

    /// For an endpoint of which the NIC holds nothing.
    fn take_endpoint(&mut self, rail: &mut Shared) -> Option<Endpoint> {
        self.destroy_qps(rail);
        let endpoint = self.endpoint.take()?;
        rail.books.attempts.remove(&endpoint.attempt());
        rail.books.flushing.remove(&self.id);
        self.note_closing(rail);
        Some(endpoint)
    }

    fn destroy_qps(&mut self, rail: &Shared) {
        if let Some(endpoint) = self.endpoint.as_mut().filter(|endpoint| !endpoint.is_being_destroyed) {
            endpoint.is_being_destroyed = true;
            endpoint.numbers().for_each(|qp| rail.cq.destroy_qp(endpoint.subject, qp));
            self.undestroyed += endpoint.qps.len();
        }
    }

    /// For an endpoint whose work the NIC does not give back.
    pub fn destroy_unflushed(&mut self, rail: &Shared) {
        if self.endpoint.as_ref().is_some_and(|endpoint| !endpoint.is_being_destroyed) {
            self.destroy_qps(rail);
            rail.cq.firmware.hurry(self.id, Rank::Urgent);
        }
    }

    pub fn note_destroyed(&mut self, rail: &mut Shared, result: &Result<()>) {
        self.undestroyed -= 1;
        rail.cq.stuck.extend(result.clone().err().map(|why| (self.key.split().0.into(), why)));
        self.note_closing(rail);
    }

    /// Closing has come a step further.
    fn note_closing(&self, rail: &mut Shared) {
        rail.books.resumable.insert(self.id);
        if !self.is_closing() {
            rail.books.cut_off.remove(&self.id);
        } else if rail.books.cut_off.contains(&self.id) {
            rail.cq.firmware.hurry(self.id, Rank::CutOff);
        }
    }

    /// Closes it, and has `has_cut_off` wait until the peer can reach no memory through it.
    pub fn cut_off(&mut self, rail: &mut Shared) {
        rail.books.cut_off.insert(self.id);
        self.close(rail);
        self.note_closing(rail);
        self.tend(rail);
    }

    /// Closes it through no fault of its own, and has it connected again where there is need.
    pub fn reopen(&mut self, rail: &mut Shared) {
        self.close(rail);
        self.route.iter_mut().for_each(|route| route.owes_handshake = self.key.is_stock());
        self.tend(rail);
    }

    /// Takes back the work of an endpoint of which the NIC and the completion queue hold nothing. It waits to be sent
    /// again, or has failed if the completion queue has.
    pub fn end_flush(&mut self, rail: &mut Shared, now: Instant) {
        let Some(endpoint) = self.take_endpoint(rail) else { return };
        for Posted { burst, .. } in endpoint.chains().filter(|posted| posted.chain.is_write()) {
            self.route.iter_mut().for_each(|route| route.unconfirmed = Some(endpoint.attempt()));
            // Nothing is promised about a stock peer, so its failures do not wait.
            if !self.key.is_stock() {
                let (number, void_at) = (rail.next_serial(), rail.now() + DRAIN_TIME);
                rail.unsealed.add(self.id, number, &rail.flow.job(burst).job, void_at);
            }
        }
        endpoint.probe.into_iter().for_each(|probe| rail.flow.give_back_spare(probe.credit));
        let unanswered = rail.cq.failure.clone().map_or(Outcome::Again, Outcome::Failed);
        for qp in endpoint.qps {
            for Posted { burst, mut chain, .. } in qp.chains {
                // A rejection acknowledges the writes before it, which shows what region their job meant.
                let rejected = qp.rejected.filter(|_| chain.is_write());
                let ahead = rejected.map_or((0, 0), |id| chain.ahead_of(id, burst.slices()));
                chain.acknowledged = chain.acknowledged.max(ahead.0);
                let (done, bytes) = if rail.must_be_in_memory(&burst) { (0, 0) } else { ahead };
                rail.counters.add(Counter::RdmaWriteBytes, bytes);
                rail.retire(
                    now,
                    burst,
                    chain,
                    |place| if place < done { Outcome::Done } else { unanswered.clone() },
                );
            }
        }
        self.offer_work();
    }

    /// Nothing more can land through any queue pair that this side has closed.
    pub fn confirm_closed(&mut self, rail: &mut Shared) {
        rail.unsealed.seal(self.id);
        if self.route.as_mut().and_then(|route| route.unconfirmed.take()).is_some() {
            self.offer_work();
        }
    }

    /// Has the routers come at once for work that can now leave a path that is down.
    fn offer_work(&self) {
        self.route.iter().filter(|route| route.health.is_down()).for_each(Route::tell_health);
    }

    pub fn cannot_connect(&self, rail: &Shared, why: &Error) -> Error {
        why.context(format_args!("cannot connect {} to {}", rail.cq.name(), self.key.nic_path))
    }

    /// Fails the writes that may still land, for when the peer will not say that they cannot.
    pub fn fail_unconfirmed(&mut self, rail: &mut Shared, why: &Error) {
        if self.route.as_mut().and_then(|route| route.unconfirmed.take()).is_some() {
            let why = why.context("the path failed, and the peer did not confirm that it has closed it");
            rail.flow.visit(self.id, |job| {
                if may_still_land(job) {
                    job.fail(&why, |_, _| true);
                }
            });
        }
    }

    /// Fails all its work.
    pub fn give_up(&mut self, rail: &mut Shared, why: &Error) {
        rail.flow.visit(self.id, |job| job.fail(why, |_, _| true));
        rail.take_back_copies(rail.now(), |path, _, _| path == self.id);
        self.close(rail);
        self.put_probe_off(rail);
    }

    /// Takes it out of use and closes it, unless its work has no other way. Gives whether it did.
    pub fn take_down(&mut self, rail: &mut Shared, why: &Error, symptom: Symptom) -> bool {
        let Some(route) = &mut self.route else { return false };
        if !route.may_go_down() {
            route.health.wants_probe = false;
            return false;
        }
        let (near, far) = (rail.cq.name(), &self.key.nic_path);
        if route.health.go_down(rail.now(), why, symptom, &rail.counters) {
            log::warn!("taking the path from {near} to {far} out of use: {why}");
        } else {
            log::debug!("{near} still cannot reach {far}: {why}");
        }
        route.tell_health();
        self.close(rail);

        true
    }

    /// Something has crossed the path.
    pub fn revive(&mut self, rail: &Shared) {
        if let Some(route) = self.route.as_mut().and_then(|route| route.health.revive().then_some(route)) {
            log::warn!("the path from {} to {} is back in use", rail.cq.name(), self.key.nic_path);
            route.tell_health();
        }
    }

    /// Finds out whether the path works, unless its own work is about to.
    pub fn probe(&mut self, rail: &mut Shared) {
        let is_needed = self.is_down() || !rail.flow.has_work(self.id);
        if let Some(route) = self.route.as_mut().filter(|_| is_needed) {
            route.health.wants_probe = true;
            rail.books.probing.insert(self.id);
            self.tend(rail);
        }
    }

    pub fn put_probe_off(&mut self, rail: &Shared) {
        if let Some(route) = self.route.as_mut().filter(|route| route.health.wants_probe) {
            route.health.put_probe_off(rail.now());
            route.tell_health();
        }
    }
}
