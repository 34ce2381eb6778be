//! Lets a job wait once for the default streams of the target's GPUs, and hold up nothing else on its connection.
//!
//! Each request says where its job began: how many requests the connection had carried by then. Any look at a stream
//! that follows the arrival of the next one covers that job. A request that is not covered is answered `Deferred`, and
//! its job is held until a `Ready` frame names a later point.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Poll, Waker};

use crate::base::error::Result;
use crate::link::job::{Job, Queued};
use crate::memory::{Chunk, Mark, Marks};

/// For one GPU and connection. Further jobs share the last.
const PENDING_MAX: usize = 64;

/// The target's side, for one connection.
#[derive(Default)]
pub struct Readiness {
    /// How many have arrived.
    requests: u64,
    gpus: BTreeMap<i32, Gpu>,
}

#[derive(Default)]
struct Gpu {
    /// It is ready for the jobs that began before this.
    ready_below: u64,
    /// Oldest first, each with what `ready_below` becomes by it.
    pending: VecDeque<(u64, Mark)>,
}

impl Readiness {
    /// Counts a request. Gives where its job began, if that waits.
    pub fn arrive(&mut self, job_age: u16) -> Option<u64> {
        self.requests += 1;
        (job_age > 0).then(|| self.requests.saturating_sub(job_age.into()))
    }

    pub fn has_gpus(&self) -> bool {
        !self.gpus.is_empty()
    }

    /// Whether a job may touch the chunk's memory. If not, `poll` will give a point after `began`.
    pub fn allows(&mut self, began: u64, chunk: &Chunk, marks: &Marks) -> Result<bool> {
        let mut is_ready = true;
        for stream in chunk.default_streams() {
            let Gpu { ready_below, pending } = self.gpus.entry(stream.gpu()).or_default();
            if began < *ready_below {
                continue;
            } else if pending.back().is_none_or(|&(below, _)| below <= began) {
                let Some(mark) = marks.of_default_soon(&stream)? else {
                    *ready_below = self.requests;
                    continue;
                };
                pending.truncate(PENDING_MAX - 1);
                pending.push_back((self.requests, mark));
            }
            is_ready = false;
        }
        Ok(is_ready)
    }

    /// Gives the point below which deferred jobs should try again, if a mark has passed.
    #[inline]
    pub fn poll(&mut self, waker: &Waker) -> Option<u64> {
        let mut passed = None;
        for Gpu { ready_below, pending } in self.gpus.values_mut() {
            while let Some((below, mark)) = pending.front()
                && let Poll::Ready(result) = mark.poll(waker)
            {
                // After a failure, the next try meets the error itself.
                if result.is_ok() {
                    *ready_below = (*ready_below).max(*below);
                }
                passed = passed.max(Some(*below));
                pending.pop_front();
            }
        }
        passed
    }
}

/// The initiator's side, for one connection.
pub struct Deferrals {
    /// An older target does not, and takes a request with a job's age for a broken one.
    target_defers: bool,
    /// How many `Ready` frames have come, and the latest point that one has named.
    calls: u64,
    ready_below: u64,
}

impl Deferrals {
    pub fn new(target_defers: bool) -> Self {
        Self { target_defers, calls: 0, ready_below: 0 }
    }

    /// For the request that makes `requests`. A job too old to tell counts as younger, which only makes it wait again.
    #[inline]
    pub fn age_of(&self, job: &Job, requests: u64) -> u16 {
        // What is packed would otherwise go by RDMA, which does not wait.
        let waits = self.target_defers && !job.routing.is_stream_ordered && !job.routing.is_packed;
        if waits { (requests - job.routing.queued.began).try_into().unwrap_or(u16::MAX) } else { 0 }
    }

    pub fn defer(&self, job: &mut Job) {
        job.routing.queued.deferred_at = Some(self.calls);
    }

    pub fn note_ready(&mut self, below: u64) {
        (self.calls, self.ready_below) = (self.calls + 1, self.ready_below.max(below));
    }

    #[inline]
    pub fn holds(&self, job: &Job) -> bool {
        let Queued { began, deferred_at } = job.routing.queued;
        deferred_at.is_some_and(|calls| calls == self.calls || began >= self.ready_below)
    }
}
