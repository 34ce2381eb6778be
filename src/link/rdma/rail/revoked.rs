//! What becomes of work in regions that a peer's new descriptor no longer lists.

use std::collections::BTreeSet;

use super::Rail;
use crate::flow::{Job, LaneId, Tracked};
use crate::link::rdma::path::Endpoint;
use crate::link::remote::{RemoteMap, RemoteRegion};
use crate::link::transfer::{Transfer, refusal};
use crate::wire::stream::Verdict;

impl Rail {
    pub(super) fn revoke(&mut self, lane: LaneId, missing: &RemoteMap) {
        let aims_there = |endpoint: &mut Endpoint| {
            let mut posted = endpoint.chains.iter().flat_map(|(_, chain)| &chain.requests);
            posted.any(|request| missing.overlapping(request.remote_address, 1).next().is_some())
        };
        // Posted work may have moved bytes there already, and only closing settles which.
        let must_close = self.endpoint(lane).is_some_and(aims_there);
        let closed = if must_close { &[lane][..] } else { &[] };
        self.close(self.nic.now(), closed);
        self.flow.visit(lane, |job| fail_in_revoked_regions(job, missing));
        self.reopen(closed);
    }
}

/// A job that has moved bytes in a region meant that region. If the peer has since registered the
/// address again, the rest of the job must not follow it there.
fn fail_in_revoked_regions(job: &mut Tracked<Transfer>, missing: &RemoteMap) {
    let regions_of = |job: &Transfer, index, bytes| missing.overlapping(job.descriptor(index).remote, bytes);
    let moved = (0..job.job.descriptors() as u32).map(|index| (index, job.bytes_moved(index)));
    let meant: BTreeSet<u64> = moved
        .filter(|&(_, bytes)| bytes > 0)
        .flat_map(|(index, bytes)| regions_of(&job.job, index, bytes))
        .map(|region| region.start)
        .collect();
    let was_meant = |region: &RemoteRegion| meant.contains(&region.start);
    let follows = |job: &Transfer, index| regions_of(job, index, job.bytes(index)).any(was_meant);
    job.fail(&refusal(Verdict::Unregistered), follows);
}
