//! The queue pairs of one attempt to connect a path. They carry both sides' transfers; this side posts on the first.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::cq::Cq;
use super::handshake::{Far, HandshakeState, first_packet, psn_share};
use crate::base::counters::{Counter, Counters, Held};
use crate::base::error::{Error, Result, error};
use crate::flow::{Burst, Spare};
use crate::link::rdma::chain::{Chain, request_id};
use crate::link::rdma::nic::{FarEnd, FirstPackets, Gid, Status, WorkRequest, narrow_lid};
use crate::wire::Identity;
use crate::wire::handshake::Handshake;

/// A flush takes microseconds. Past this the queue pair is destroyed without it, to keep unregistering under 1 s.
const FLUSH_LIMIT: Duration = Duration::from_millis(100);

pub struct Endpoint {
    pub attempt: u64,
    pub qps: Vec<u32>,
    pub handshake: HandshakeState,
    /// Posted and not retired, oldest first.
    pub chains: VecDeque<(Burst, Chain)>,
    sequence: u64,
    /// From the first failure on, nothing is posted.
    pub failure: Option<Failure>,
    /// The last request posted has come back, so nothing is left in the NIC.
    is_drained: bool,
    /// The credit of the probe that is out. Nothing else is, meanwhile.
    pub probe: Option<Spare>,
    /// Since when the NIC has owed a completion.
    pub heard_at: Instant,
    /// Once it is being closed: until when the NIC may take to give its work back.
    pub flush_deadline: Option<Instant>,
    _counted: Held,
}

#[derive(Clone)]
pub enum Failure {
    /// The first error completion. The flushes behind it say nothing.
    Completion {
        id: u64,
        status: Status,
    },
    Other(Error),
}

impl Endpoint {
    pub fn create(cq: &mut Cq, attempt: u64, qps: usize, counters: &Counters) -> Result<Self> {
        let mut endpoint = Self {
            attempt,
            qps: Vec::new(),
            handshake: HandshakeState::default(),
            chains: VecDeque::new(),
            sequence: 0,
            failure: None,
            is_drained: false,
            probe: None,
            heard_at: cq.nic.now(),
            flush_deadline: None,
            _counted: counters.hold(Counter::RdmaEndpoints),
        };
        let depth = cq.send_queue_depth;
        let made =
            (0..qps).try_for_each(|_| cq.queue().create_qp(depth).map(|qp| endpoint.qps.push(qp.number)));
        made.inspect_err(|_| endpoint.destroy_qps(cq)).map(|()| endpoint)
    }

    /// Connects its queue pairs to those in the peer's message, which are on the NIC with this GID and LID.
    pub fn connect(
        &mut self,
        cq: &mut Cq,
        own: Identity,
        message: &Handshake,
        (gid, lid): (Gid, u32),
    ) -> Result<&Far> {
        let lid = narrow_lid(lid)?;
        let mtu_bytes = message.weir.map_or(cq.nic.info().mtu_bytes, |weir| weir.mtu);
        let first = message.weir.map_or(0, |weir| first_packet(psn_share(own, self.attempt), weir.psn));
        let first_packets = FirstPackets { sent: first, received: first };
        for (&qp, &number) in self.qps.iter().zip(&message.qp_num) {
            cq.queue().connect(qp, &FarEnd { gid, lid, number, mtu_bytes, first_packets })?;
        }
        Ok(self.handshake.far.insert(Far::of(message)))
    }

    /// Whether the NIC has been given work that is not retired.
    pub fn is_busy(&self) -> bool {
        !self.chains.is_empty() || self.probe.is_some()
    }

    /// Whether the NIC still holds some of that work.
    pub fn owes_completions(&self) -> bool {
        self.is_busy() && !self.is_drained
    }

    pub fn is_ready(&self) -> bool {
        self.handshake.is_ready && self.failure.is_none()
    }

    /// Gives each request its id.
    fn number(&mut self, now: Instant, requests: &mut [WorkRequest]) {
        if !self.is_busy() {
            self.heard_at = now;
        }
        self.is_drained = false;
        for request in requests {
            self.sequence += 1;
            request.id = request_id(self.attempt, self.sequence);
        }
    }

    /// Keeps the chain even if it fails: what was accepted may have no signalled request behind it, so only
    /// closing can retire it.
    pub fn post(&mut self, cq: &mut Cq, now: Instant, burst: Burst, mut chain: Chain) -> Result<()> {
        self.number(now, &mut chain.requests);
        // SAFETY: each local range is leased by the chain or is its block, and the chain is kept until
        // its last request succeeds or the queue pair is destroyed.
        let result = unsafe { cq.queue().post(self.qps[0], &chain.requests) };
        self.chains.push_back((burst, chain));
        result.map_err(|partial| partial.error)
    }

    pub fn post_probe(&mut self, cq: &mut Cq, now: Instant, credit: Spare) -> Result<()> {
        let mut requests = [WorkRequest::probe(0)];
        self.number(now, &mut requests);
        self.probe = Some(credit);
        // SAFETY: the request names no memory.
        unsafe { cq.queue().post(self.qps[0], &requests) }.map_err(|partial| partial.error)
    }

    pub fn note_completion(&mut self, id: u64) {
        self.is_drained = id == request_id(self.attempt, self.sequence);
    }

    /// Has the NIC give back what it holds. The flushes that follow are no fault of the path.
    pub fn begin_flush(&mut self, cq: &mut Cq) {
        self.failure.get_or_insert_with(|| Failure::Other(error!(Cancelled, "it was closed")));
        self.is_drained |= self.owes_completions() && cq.queue().fail_qp(self.qps[0]).is_err();
        self.flush_deadline = Some(cq.nic.now() + FLUSH_LIMIT);
    }

    pub fn destroy_qps(&mut self, cq: &mut Cq) {
        self.qps.drain(..).for_each(|qp| cq.destroy_qp(qp));
    }
}
