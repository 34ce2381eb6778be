//! What becomes of work in regions that a peer's new descriptor no longer lists.

use super::Rail;
use crate::base::sync::lock;
use crate::flow::{PathId, Tracked};
use crate::link::job::{Job, refusal};
use crate::link::rdma::path::Endpoint;
use crate::link::remote::RemoteMap;
use crate::wire::stream::Verdict;

impl Rail {
    pub(super) fn revoke(&mut self, lane: PathId, missing: &RemoteMap) {
        let aims_there = |endpoint: &mut Endpoint| {
            let mut posted = endpoint.chains.iter().flat_map(|(_, chain)| &chain.requests);
            posted.any(|request| missing.overlapping(request.remote_address, 1).next().is_some())
        };
        // Posted work may have moved bytes there already, and only closing settles which.
        let must_close = self.endpoint(lane).is_some_and(aims_there);
        let closed = if must_close { &[lane][..] } else { &[] };
        self.close(self.nic.now(), closed);
        let route = self.paths.get_mut(&lane).and_then(|path| path.route.as_mut());
        let route = route.expect("closing keeps the route");
        self.flow.visit(lane, |job| {
            // A revoked key can look like silence.
            if job
                .job
                .remote_binding
                .get()
                .is_some_and(|remote_binding| lock(remote_binding).touches(missing))
            {
                route.health.struck_at = None;
            }
            fail_in_revoked_regions(job, &route.remote);
        });
        self.reopen(closed);
    }
}

/// Fails the descriptors that touch a region which the job meant, and which has gone.
pub(super) fn fail_in_revoked_regions(job: &mut Tracked<Job>, map: &RemoteMap) {
    // Another lane may have used a newer map than one from before the submit.
    let Some(remote_binding) = job.job.remote_binding.get().filter(|_| map.asked_at >= job.job.submitted)
    else {
        return;
    };
    let lost = lock(remote_binding).lost_in(map);
    let touches = |job: &Job, index| {
        let descriptor = job.descriptor(index);
        let first = lost.partition_point(|range| range.1 <= descriptor.remote);
        lost.get(first).is_some_and(|range| range.0 < descriptor.remote + descriptor.length)
    };
    if !lost.is_empty() {
        job.fail(&refusal(Verdict::Unregistered), touches);
    }
}
