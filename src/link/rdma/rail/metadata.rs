//! Taking a peer's newer metadata, and what becomes of work in regions that it no longer lists.

use super::endpoint::Endpoint;
use super::path::Path;
use super::shared::Shared;
use crate::base::error::{ErrorKind, Result};
use crate::base::sync::lock;
use crate::directory::Found;
use crate::flow::Tracked;
use crate::link::failures::{refusal, restarted};
use crate::link::job::Job;
use crate::link::remote::RemoteMap;
use crate::wire::stream::Verdict;

pub fn take(path: &mut Path, rail: &mut Shared, found: &Found) -> Result<()> {
    let Some(route) = &mut path.route else { return Ok(()) };
    if found.metadata.identity() != path.key.identity || path.key.is_stock() && found.address != route.address
    {
        return Err(restarted().with_kind(ErrorKind::Unreachable));
    }
    let mut missing = None;
    if found.asked_at > route.remote.asked_at {
        let newer = RemoteMap::new(found, Some(&route.device.name));
        route.key_epoch = found.metadata.weir_key_epoch.unwrap_or(0);
        missing = Some(std::mem::replace(&mut route.remote, newer).missing_from(&route.remote));
    }
    if route.refresh_after.take_if(|after| *after <= route.remote.asked_at || found.remembered).is_some() {
        route.is_stale = false;
    }
    missing.filter(|missing| !missing.is_empty()).inspect(|missing| revoke(path, rail, missing));
    rail.flow.release(path.id);
    path.tend(rail);
    Ok(())
}

fn revoke(path: &mut Path, rail: &mut Shared, missing: &RemoteMap) {
    let id = path.id;
    rail.take_back_copies(rail.now(), |path, _, chain| path == id && chain.is_write());
    let posted = path.endpoint.iter().flat_map(Endpoint::chains).flat_map(|posted| &posted.chain.requests);
    // Posted work may have moved bytes there already, and only closing settles which.
    let must_close =
        posted.flat_map(|request| missing.overlapping(request.remote_address, 1)).next().is_some();
    let route = path.route.as_mut().expect("the caller has seen it");
    rail.flow.visit(id, |job| {
        // A revoked key can look like silence.
        if job.job.routing.remote_binding.get().is_some_and(|binding| lock(binding).touches(missing)) {
            route.health.pardon();
        }
        fail_in_revoked_regions(job, &route.remote);
    });
    if must_close {
        path.reopen(rail);
    }
}

/// Fails the descriptors that touch a region which the job meant, and which has gone.
pub fn fail_in_revoked_regions(job: &mut Tracked<Job>, map: &RemoteMap) {
    // Another path may have used a newer map than one from before the submit.
    let Some(binding) = job.job.routing.remote_binding.get().filter(|_| map.asked_at >= job.job.submitted)
    else {
        return;
    };
    let lost = lock(binding).lost_in(map);
    let touches = |job: &Job, index| {
        let descriptor = job.descriptor(index);
        let first = lost.partition_point(|range| range.1 <= descriptor.remote);
        lost.get(first).is_some_and(|range| range.0 < descriptor.remote + descriptor.length)
    };
    if !lost.is_empty() {
        job.fail(&refusal(Verdict::Unregistered), touches);
    }
}
