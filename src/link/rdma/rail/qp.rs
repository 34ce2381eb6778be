//! One queue pair of an endpoint, and what is posted on it.

use std::collections::VecDeque;
use std::time::Instant;

use super::cq::Cq;
use crate::base::error::Result;
use crate::flow::Burst;
use crate::link::rdma::chain::{Chain, next_request_id};
use crate::link::rdma::nic::{Completion, Status, WorkRequest};

pub struct Qp {
    pub number: u32,
    /// Posted and not retired, oldest first.
    pub chains: VecDeque<Posted>,
    /// Of those chains.
    pub bytes: u64,
    /// Of the last request posted.
    last_id: u64,
    /// That request has not come back, so the NIC holds some of the work.
    pub owes_completions: bool,
    /// Since when it has owed the next.
    pub heard_at: Instant,
    /// The request that the peer has refused. That acknowledges those before it.
    pub rejected: Option<u64>,
}

pub struct Posted {
    pub burst: Burst,
    pub chain: Chain,
    pub at: Instant,
}

impl Qp {
    pub fn new(now: Instant, number: u32, first_id: u64) -> Self {
        let (chains, bytes, owes_completions, rejected) = Default::default();
        Self { number, chains, bytes, last_id: first_id, owes_completions, heard_at: now, rejected }
    }

    /// Gives each request its id.
    ///
    /// # Safety
    /// As for `CompletionQueue::post`.
    pub unsafe fn post(&mut self, cq: &mut Cq, now: Instant, requests: &mut [WorkRequest]) -> Result<()> {
        if !std::mem::replace(&mut self.owes_completions, true) {
            self.heard_at = now;
        }
        for request in requests.iter_mut() {
            self.last_id = next_request_id(self.last_id);
            request.id = self.last_id;
        }
        // SAFETY: the caller's contract.
        unsafe { cq.queue().post(self.number, requests) }.map_err(|partial| partial.error)
    }

    pub fn keep(&mut self, posted: Posted) {
        self.bytes += posted.burst.bytes();
        self.chains.push_back(posted);
    }

    /// Gives the chain that has succeeded by it, if one has.
    pub fn complete(&mut self, now: Instant, Completion { id, status }: Completion) -> Option<Posted> {
        (self.owes_completions, self.heard_at) = (id != self.last_id, now);
        if matches!(status, Status::Rejected(_)) {
            self.rejected.get_or_insert(id);
        }
        let ends_here = |posted: &mut Posted| {
            status == Status::Success && posted.chain.requests.last().is_some_and(|last| last.id == id)
        };
        self.chains.pop_front_if(ends_here).inspect(|posted| self.bytes -= posted.burst.bytes())
    }
}
