//! The queue pairs of one attempt to connect a path. They carry both sides' transfers.
//!
//! A queue pair sends on one port of a bond, takes one way through the switches and has 16 READs out at most. So
//! chains are dealt over several. Between Weir engines the last one carries only probes, which so wait behind no data.

use std::time::{Duration, Instant};

use super::cq::Cq;
use super::firmware::Subject;
use super::handshake::{Far, HandshakeState, first_packet, psn_share};
use super::qp::{Posted, Qp};
use crate::base::counters::{Counter, Counters, Held};
use crate::base::error::{Error, Result, error};
use crate::flow::{Burst, Spare};
use crate::link::rdma::chain::{Chain, first_request_id};
use crate::link::rdma::nic::{FarEnd, FirstPackets, Gid, Status, WorkRequest, narrow_lid};
use crate::wire::Identity;
use crate::wire::handshake::Handshake;

/// A flush takes microseconds. Past this the queue pair is destroyed without it.
pub const FLUSH_LIMIT: Duration = Duration::from_millis(100);
/// The longest that a sweep waits for an endpoint to be connected and used.
const TURN_MAX: Duration = Duration::from_millis(250);

pub struct Endpoint {
    pub subject: Subject,
    /// This engine's, when the endpoint was begun.
    pub key_epoch: u64,
    begun_at: Instant,
    pub ready_at: Option<Instant>,
    /// Those that have been made, of `count`.
    pub qps: Vec<Qp>,
    pub count: usize,
    /// So many of the first carry data.
    data_qps: usize,
    /// How many are still to be made or connected.
    pub commands_out: usize,
    pub handshake: HandshakeState,
    /// From the first failure on, nothing is posted.
    pub failure: Option<Failure>,
    pub probe: Option<Probe>,
    /// Since when the NIC has owed the completion of a chain.
    pub drained_at: Instant,
    /// The same, of anything.
    pub answered_at: Instant,
    /// Once it is being closed: until when the NIC may take to give its work back.
    pub flush_deadline: Option<Instant>,
    /// Its work comes back only once its queue pairs are gone, which has been ordered.
    pub is_being_destroyed: bool,
    _counted: Held,
}

/// A probe that is out. Nothing else is on its queue pair meanwhile.
pub struct Probe {
    pub credit: Spare,
    pub place: usize,
    pub at: Instant,
}

#[derive(Clone)]
pub enum Failure {
    /// The first error completion. The flushes behind it say nothing.
    Completion {
        id: u64,
        status: Status,
    },
    /// Nothing at all has been answered for this long.
    Silent(Duration),
    /// One queue pair has completed nothing for this long.
    Stuck(Duration),
    Other(Error),
}

impl Endpoint {
    /// Has its queue pairs made.
    pub fn create(
        cq: &Cq,
        subject: Subject,
        key_epoch: u64,
        count: usize,
        is_weirs: bool,
        counters: &Counters,
    ) -> Self {
        let (now, data_qps) = (cq.nic.now(), count - usize::from(is_weirs && count > 1));
        (0..count)
            .for_each(|place| cq.create_qp(subject, if place < data_qps { cq.send_queue_depth } else { 1 }));
        Self {
            subject,
            key_epoch,
            begun_at: now,
            ready_at: None,
            qps: Vec::new(),
            count,
            data_qps,
            commands_out: count,
            handshake: HandshakeState::default(),
            failure: None,
            probe: None,
            drained_at: now,
            answered_at: now,
            flush_deadline: None,
            is_being_destroyed: false,
            _counted: counters.hold(Counter::RdmaEndpoints),
        }
    }

    pub fn attempt(&self) -> u64 {
        self.subject.1
    }

    pub fn add_qp(&mut self, now: Instant, number: u32) {
        self.qps.push(Qp::new(now, number, first_request_id(self.attempt(), self.qps.len())));
        self.commands_out -= 1;
    }

    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        self.qps.iter().map(|qp| qp.number)
    }

    /// Has its queue pairs connected to those in the peer's message, which are on the NIC with this GID and LID.
    pub fn connect(
        &mut self,
        cq: &Cq,
        own: Identity,
        message: &Handshake,
        (gid, lid): (Gid, u32),
    ) -> Result<&Far> {
        let lid = narrow_lid(lid)?;
        let mtu_bytes = message.weir.map_or(cq.nic.info().mtu_bytes, |weir| weir.mtu);
        let first = message.weir.map_or(0, |weir| first_packet(psn_share(own, self.attempt()), weir.psn));
        for (place, (qp, &number)) in self.qps.iter().zip(&message.qp_num).enumerate() {
            let first_packets = FirstPackets { sent: first, received: first };
            cq.connect_qp(
                self.subject,
                qp.number,
                FarEnd { gid, lid, number, mtu_bytes, first_packets, place },
            );
            self.commands_out += 1;
        }
        Ok(self.handshake.far.insert(Far::of(message)))
    }

    pub fn chains(&self) -> impl Iterator<Item = &Posted> {
        self.qps.iter().flat_map(|qp| &qp.chains)
    }

    /// Whether the NIC has been given work that is not retired.
    pub fn is_busy(&self) -> bool {
        self.chains().next().is_some() || self.probe.is_some()
    }

    /// Whether the NIC still holds some of that work.
    pub fn owes_completions(&self) -> bool {
        self.qps.iter().any(|qp| qp.owes_completions)
    }

    pub fn is_ready(&self) -> bool {
        self.handshake.is_ready && self.failure.is_none()
    }

    /// Whether it has been of use for as long as it took to connect.
    pub fn has_had_its_turn(&self, now: Instant) -> bool {
        self.failure.is_some()
            || now >= self.begun_at + TURN_MAX
            || self.ready_at.is_some_and(|at| now >= at + (at - self.begun_at))
    }

    /// The queue pair with the least to do, of those that may take a chain.
    pub fn place_for_data(&self) -> Option<usize> {
        let is_free = |place: &usize| self.probe.as_ref().is_none_or(|probe| probe.place != *place);
        (0..self.data_qps.min(self.qps.len())).filter(is_free).min_by_key(|&place| self.qps[place].bytes)
    }

    pub fn place_for_probe(&self) -> Option<usize> {
        self.qps.iter().rposition(|qp| qp.chains.is_empty()).filter(|_| self.probe.is_none())
    }

    /// Keeps the chain even if it fails: what was accepted may have no signalled request behind it, so only
    /// closing can retire it.
    pub fn post(&mut self, cq: &mut Cq, now: Instant, burst: Burst, mut chain: Chain) -> Result<()> {
        if self.chains().next().is_none() {
            self.drained_at = now;
            // A probe that nothing has overtaken is owed from before.
            if self.probe.as_ref().is_none_or(|probe| probe.at < self.answered_at) {
                self.answered_at = now;
            }
        }
        let place = self.place_for_data().expect("the path can post");
        // SAFETY: each local range is leased by the chain or is its block, and the chain is kept until
        // its last request succeeds, or the queue pair has flushed or is destroyed.
        let result = unsafe { self.qps[place].post(cq, now, &mut chain.requests) };
        self.qps[place].keep(Posted { burst, chain, at: now });
        result
    }

    /// Keeps a chain whose writes have been acknowledged, and its credits, until READs behind them are answered. If
    /// the endpoint has failed, the chain ends with it.
    pub fn push_into_memory(
        &mut self,
        cq: &mut Cq,
        now: Instant,
        place: usize,
        mut posted: Posted,
    ) -> Result<()> {
        let Posted { burst, chain, .. } = &mut posted;
        // Each region may lie behind another PCIe port. The writes have left their credits to these.
        let by_region = chain.requests.chunk_by(|one, next| one.remote_key == next.remote_key);
        let mut read = Vec::from_iter(by_region.flat_map(<[_]>::last).map(|write| cq.read_behind(write)));
        let result = match self.failure {
            // SAFETY: the local range is the sink, which outlives every queue pair.
            None => unsafe { self.qps[place].post(cq, now, &mut read) },
            Some(_) => Ok(()),
        };
        chain.requests.extend(read);
        chain.acknowledged = burst.slices().len();
        self.qps[place].keep(posted);
        result
    }

    pub fn post_probe(&mut self, cq: &mut Cq, place: usize, credit: Spare) -> Result<()> {
        // SAFETY: the request names no memory.
        let result = unsafe { self.qps[place].post(cq, cq.nic.now(), &mut [WorkRequest::probe(0)]) };
        // After the post, because this thread may be held up, and the wait for the answer is short.
        self.probe = Some(Probe { credit, place, at: cq.nic.now() });
        result
    }

    /// Has the NIC give back what it holds. The flushes that follow are no fault of the path.
    pub fn begin_flush(&mut self, cq: &Cq) {
        self.failure.get_or_insert_with(|| Failure::Other(error!(Cancelled, "it was closed")));
        self.qps.iter().filter(|qp| qp.owes_completions).for_each(|qp| cq.fail_qp(self.subject, qp.number));
        self.flush_deadline = Some(cq.nic.now() + FLUSH_LIMIT);
    }
}
