//! Posting chains under credits, and reaping their completions.

use std::time::{Duration, Instant};

use super::Rail;
use crate::base::counters::Counter;
use crate::base::error::error;
use crate::base::sync::lock;
use crate::flow::{Burst, Cut, Outcome, PathId, Turn};
use crate::link::job::{LinkKind, refusal};
use crate::link::rdma::bounce::BLOCKS_PER_PATH;
use crate::link::rdma::chain::{Chain, ChainBuilder, Last, Wait, attempt_of, request_id};
use crate::link::rdma::nic::{Completion, Status};
use crate::link::rdma::path::Failure;
use crate::wire::stream::Verdict;

/// As many as one path has out.
const SPARE_CHAINS_MAX: usize = 16;

impl Rail {
    pub(super) fn post(&mut self, now: Instant, turn: Turn) {
        if self.flow.job_of(&turn).job.is_past_cutoff(now) {
            return drop(self.flow.cut(now, turn, |_, _| Cut::TooLate));
        }
        let lane = turn.path;
        let path = self.paths.get_mut(&lane).expect("an open lane has a path");
        let (endpoint, route) =
            path.endpoint.as_mut().zip(path.route.as_mut()).expect("an open lane can post");
        let remote_binding = self.flow.job_of(&turn).job.remote_binding().clone();
        let mut claims = lock(&remote_binding);
        let mut builder = ChainBuilder {
            remote_binding: &mut claims,
            chain: self.spare_chains.pop().unwrap_or_default(),
            nic: self.index,
            slice_max_bytes: self.slice_max_bytes,
            remote: &route.remote,
            pool: &mut self.pool,
            may_take_block: endpoint.chains.iter().filter(|(_, chain)| chain.block.is_some()).count()
                < BLOCKS_PER_PATH,
            wait: None,
            last: Last::default(),
        };
        let job = self.flow.job_of(&turn);
        let (batch, was_settled, had_bursts) = (job.job.batch, job.is_settled(), job.has_bursts_out());
        let burst = self.flow.cut(now, turn, |job, slice| builder.offer(job, slice));
        let ChainBuilder { mut chain, wait, .. } = builder;
        drop(claims);
        match wait {
            Some(Wait::Descriptor(after)) => {
                route.want_refresh(after);
                self.tend(lane);
            }
            // The peer's session comes for the job, once none of it is in the NIC.
            Some(Wait::Stream { .. }) if burst.is_none() && was_settled => {
                route.sound_alarms(&error!(Stale, "it has registered device memory"));
            }
            // A slice that was once posted meant an earlier region at that address.
            Some(Wait::Stream { address }) if burst.is_none() && !had_bursts => {
                route.remote.fail_region_at(
                    address,
                    &mut self.flow,
                    lane,
                    batch,
                    &refusal(Verdict::Unregistered),
                );
                self.flow.release(lane);
            }
            Some(Wait::Block | Wait::Sibling | Wait::Stream { .. })
                if !self.awaiting_room.contains(&lane) =>
            {
                self.awaiting_room.push(lane)
            }
            _ => {}
        }
        match burst.map(|burst| (burst, chain.copy_out())) {
            Some((burst, Ok(()))) => self.post_chain(now, lane, burst, chain),
            Some((burst, Err(why))) => self.retire(now, burst, chain, |_| Outcome::Failed(why.clone())),
            None => self.release(chain),
        }
    }

    fn post_chain(&mut self, now: Instant, lane: PathId, burst: Burst, mut chain: Chain) {
        let endpoint =
            self.paths.get_mut(&lane).and_then(|path| path.endpoint.as_mut()).expect("the lane can post");
        for request in &mut chain.requests {
            endpoint.sequence += 1;
            request.id = request_id(endpoint.attempt, endpoint.sequence);
        }
        // SAFETY: each local range is leased by the chain or is its block, and the chain is kept until
        // its last request succeeds or the QP is destroyed.
        let result = unsafe { self.cq.post(endpoint.qps[0], &chain.requests) };
        if endpoint.chains.is_empty() {
            endpoint.heard_at = now;
        }
        endpoint.chains.push_back((burst, chain));
        endpoint.drained = false;
        // What was accepted may have no signalled request behind it, so only closing can retire it.
        if let Err(partial) = result {
            self.mark_broken(lane, Failure::Other(partial.error));
        }
    }

    /// Lets go of a chain's memory.
    fn release(&mut self, mut chain: Chain) {
        if !chain.requests.is_empty() || chain.block.is_some() {
            self.release_awaiting();
        }
        chain.clear().into_iter().for_each(|block| self.pool.give_back(block));
        if self.spare_chains.len() < SPARE_CHAINS_MAX {
            self.spare_chains.push(chain);
        }
    }

    pub(super) fn release_awaiting(&mut self) {
        self.awaiting_room.drain(..).for_each(|lane| self.flow.release(lane));
    }

    pub(super) fn retire(
        &mut self,
        now: Instant,
        burst: Burst,
        chain: Chain,
        outcome: impl Fn(usize) -> Outcome,
    ) {
        let mut remote_binding = lock(self.flow.job(&burst).job.remote_binding());
        for &(place, claim) in &chain.claims {
            remote_binding.release(claim, matches!(outcome(place), Outcome::Done));
        }
        drop(remote_binding);
        self.release(chain);
        self.flow.retire(now, burst, outcome);
    }

    /// Takes some completions, and gives whether there were any.
    pub(super) fn reap(&mut self, now: Instant) -> bool {
        if self.queue_failure.is_some() {
            return false;
        }
        let mut completions = std::mem::take(&mut self.completions);
        if let Err(why) = self.cq.poll(&mut completions) {
            self.lose_queue(why);
        }
        let any = !completions.is_empty();
        completions.drain(..).for_each(|completion| self.complete(now, completion));
        self.completions = completions;
        any
    }

    fn complete(&mut self, now: Instant, Completion { id, status }: Completion) {
        let Some(&lane) = self.attempts.get(&attempt_of(id)) else { return };
        if status == Status::Success {
            self.answered_at = Some(now);
        } else {
            self.mark_broken(lane, Failure::Completion { id, status });
        }
        let path = self.paths.get_mut(&lane).expect("a live endpoint has a path");
        let Some((endpoint, route)) = path.endpoint.as_mut().zip(path.route.as_mut()) else { return };
        route.health.unheard_for = Duration::ZERO;
        endpoint.drained = id == request_id(endpoint.attempt, endpoint.sequence);
        let ends_here =
            |(_, chain): &mut (Burst, Chain)| chain.requests.last().is_some_and(|last| last.id == id);
        if let Some(credit) = endpoint.probe.take_if(|_| status == Status::Success) {
            self.flow.give_back_spare(credit);
            self.revive(lane);
            self.tend(lane);
        } else if status == Status::Success
            && let Some((burst, mut chain)) = endpoint.chains.pop_front_if(ends_here)
        {
            (route.failures, route.last_failure) = (0, None);
            route.health.note_answer();
            route.note_success(&chain.requests);
            let since = std::mem::replace(&mut endpoint.heard_at, now);
            let ticket = self.flow.job(&burst).job.ticket.as_ref();
            ticket.inspect(|ticket| ticket.note_drained(burst.bytes(), since, now));
            let outcome = chain.copy_in().map_or_else(Outcome::Failed, |()| Outcome::Done);
            self.counters.add(LinkKind::Rdma.counter(self.flow.job(&burst).job.op), burst.bytes());
            self.counters.add(Counter::RdmaBouncedBytes, chain.bounced_bytes.into());
            self.retire(now, burst, chain, |_| outcome.clone());
        }
    }
}
