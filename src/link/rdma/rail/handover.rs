//! Work that comes to a lane from a peer's fan, and leaves it for another lane or for the stream.

use std::sync::Arc;
use std::time::Instant;

use super::Rail;
use super::revoked::fail_in_revoked_regions;
use crate::base::error::Error;
use crate::base::sync::lock;
use crate::flow::{PathId, Tracked};
use crate::link::job::{Job, fenced};
use crate::link::rdma::watch::Watch;
use crate::link::spread::Gauge;
use crate::wire::Op;

impl Rail {
    /// From now on the path may go down, and `watch` hears of it. The lane has just been attached.
    pub fn watch(&mut self, lane: PathId, watch: &Arc<Watch>) -> Arc<Gauge> {
        let route = self.route(lane).expect("the lane is attached");
        route.watchers.retain(|known| known.as_ptr() != Arc::as_ptr(watch));
        route.watchers.push(Arc::downgrade(watch));
        route.gauge.clone()
    }

    /// Takes jobs that were submitted in `epoch`. Another name for the peer may know a later one.
    pub fn take_over(&mut self, lane: PathId, epoch: u64, jobs: impl IntoIterator<Item = Tracked<Job>>) {
        let is_fenced = self.route(lane).is_some_and(|route| route.epoch > epoch);
        for mut job in jobs {
            if is_fenced && job.job.op == Op::Write {
                job.fail(&fenced(), |_, _| true);
            }
            self.flow.enqueue(lane, job);
        }
        self.tend(lane);
    }

    /// Gives up those of the chosen jobs of which nothing can still land.
    pub fn give_away(&mut self, lane: PathId, chosen: impl Fn(&Tracked<Job>) -> bool) -> Vec<Tracked<Job>> {
        let is_confirmed = self.route(lane).is_some_and(|route| route.health.unconfirmed.is_none());
        self.flow.take_jobs(lane, |job| (is_confirmed || !may_still_land(job)) && chosen(job))
    }

    /// As `give_away`. On the stream it is the target that keeps a job out of later registrations, and
    /// only a descriptor from after the submit tells which those are.
    pub fn give_to_stream(
        &mut self,
        now: Instant,
        lane: PathId,
        chosen: impl Fn(&Tracked<Job>) -> bool,
    ) -> Vec<Tracked<Job>> {
        let Some(asked_at) = self.route(lane).map(|route| route.remote.asked_at) else { return Vec::new() };
        let is_known = |job: &Tracked<Job>| job.job.submitted <= asked_at;
        let mut jobs = self.give_away(lane, |job| chosen(job) && is_known(job));
        let mut must_ask = false;
        self.flow.visit(lane, |job| must_ask |= chosen(job) && !is_known(job));
        let route = self.route(lane).expect("it was just seen");
        for job in &mut jobs {
            fail_in_revoked_regions(job, &route.remote);
            let horizon = lock(job.job.remote_binding()).seal(&route.remote);
            (job.job.horizon, job.job.ticket) = (horizon, None);
        }
        if must_ask {
            route.refresh_after.get_or_insert(now);
            self.tend(lane);
        }
        jobs
    }

    /// Fails the writes that may still land, for when the peer will not say that they cannot.
    pub(super) fn fail_unconfirmed(&mut self, lane: PathId, why: &Error) {
        if self.route(lane).and_then(|route| route.health.unconfirmed.take()).is_some() {
            let why = why.context("the path failed, and the peer did not confirm that it has closed it");
            self.flow.visit(lane, |job| {
                if may_still_land(job) {
                    job.fail(&why, |_, _| true);
                }
            });
        }
    }
}

/// A read cannot, once this side's queue pair has gone.
fn may_still_land(job: &Tracked<Job>) -> bool {
    job.job.op == Op::Write && !job.is_settled()
}
