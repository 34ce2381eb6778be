//! A router's use of a path: attaching it, giving it work, and taking work off it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::handshake::QPS_MAX;
use super::metadata::{self, fail_in_revoked_regions};
use super::path::{Path, PathKey};
use super::route::{Route, User};
use super::shared::Shared;
use super::table::PathTable;
use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::directory::Found;
use crate::flow::{PathId, Tracked, Verifying};
use crate::link::failures::fenced;
use crate::link::job::Job;
use crate::link::machine::may_still_land;
use crate::link::path::{Listener, PathEvent, Pick, Picker};
use crate::wire::Op;
use crate::wire::stream::HORIZON_OF_REQUEST;

/// The far end of a path, as a router knows it.
pub struct FarNic {
    pub found: Arc<Found>,
    pub device: String,
    pub epoch: u64,
    /// Whether the router can send the path's work elsewhere, so that the path may go down.
    pub has_other_way: bool,
}

/// Gives the rail's own id for the path that the router calls `alias`.
pub fn attach(
    paths: &mut PathTable,
    rail: &mut Shared,
    alias: PathId,
    FarNic { found, device, epoch, has_other_way }: FarNic,
    listener: &Listener,
    data_qps: usize,
) -> Result<PathId> {
    let key = PathKey::new(&found.metadata, &device);
    let device = found.metadata.devices.iter().find(|device| device.name == key.split().1);
    let device = device.ok_or_else(|| error!(Protocol, "it gave a NIC a name with an @ in it"))?;
    let path = paths.find_or_add(rail, &key)?;
    let qps = (data_qps + usize::from(!key.is_stock())).min(QPS_MAX);
    let route = path.route.get_or_insert_with(|| Route::new(&found, device, qps, epoch));
    if !route.may_go_down() {
        route.health.start_afresh();
    }
    route.users.insert(alias, User { listener: listener.clone(), epoch, has_other_way });
    route.health.outage().inspect(|&outage| listener.tell(PathEvent::Down(outage.clone())));
    // Two names for one engine share the path, and this one has yet to hear of a fence.
    if epoch < route.epoch {
        listener
            .tell(PathEvent::Closed(error!(PeerLost, "it fenced this engine off while it was being opened")));
        return Ok(path.id);
    }
    // A stock peer that has restarted has the same path, but none of its queue pairs.
    let has_moved = (route.address, &route.device) != (found.address, device);
    (route.address, route.device) = (found.address, device.clone());
    if epoch > route.epoch {
        route.epoch = epoch;
        route.health.pardon();
        rail.flow.visit(path.id, |job| job.fail(&fenced(), |job, _| job.op == Op::Write));
        path.close(rail);
    } else if has_moved && key.is_stock() || path.is_outdated() {
        path.close(rail);
    }
    metadata::take(path, rail, &found).map(|()| path.id)
}

pub fn enqueue(path: &mut Path, rail: &mut Shared, alias: PathId, mut job: Tracked<Job>) {
    let is_behind = |route: &Route| route.users.get(&alias).is_some_and(|user| user.epoch < route.epoch);
    if job.job.op == Op::Write && path.route.as_ref().is_some_and(is_behind) {
        job.fail(&fenced(), |_, _| true);
    }
    job.job.routing.alias = alias;
    if job.verifying() == Verifying::On {
        job.name_far_nic(path.key.split().1);
    }
    rail.flow.enqueue(path.id, job);
    path.tend(rail);
}

/// Gives the jobs that have moved back to their routers, because only the stream can ask the target for a hash.
pub fn hand_on_for_checks(path: Option<&mut Path>, jobs: Vec<Tracked<Job>>) {
    let mut by_alias = BTreeMap::<_, Vec<_>>::new();
    for mut job in jobs {
        // A NIC may give a later registration the same key, so it is not known which one the job has reached.
        // This horizon ties it to the stream, and leaves the answer to the hashes.
        job.job.horizon = HORIZON_OF_REQUEST - 1;
        by_alias.entry(job.job.routing.alias).or_default().push(job);
    }
    let users = path.and_then(|path| path.route.as_ref()).map(|route| &route.users);
    for (alias, mut jobs) in by_alias {
        match users.and_then(|users| users.get(&alias)) {
            Some(user) => user.listener.tell(PathEvent::Unsent(jobs)),
            None => {
                let why = error!(PeerLost, "its path was given up before it could be checked (WEIR_VERIFY)");
                jobs.iter_mut().for_each(|job| job.fail(&why, |_, _| true));
            }
        }
    }
}

/// On the stream it is the target that keeps a job out of later registrations, and only metadata from after the
/// submit tells which those are. So a job for the stream waits for that, and leaves with its horizon.
pub fn take_unsent(path: &mut Path, rail: &mut Shared, now: Instant, pick: &Picker) -> Vec<Tracked<Job>> {
    let Some(route) = &mut path.route else { return Vec::new() };
    let is_for_stream = |job: &Tracked<Job>| pick(job) == Pick::TakeForStream;
    let must_wait = |job: &Tracked<Job>| job.job.submitted > route.remote.asked_at && is_for_stream(job);
    let is_sealed = |job: &Tracked<Job>| route.unconfirmed.is_none() || !may_still_land(job);
    let mut jobs =
        rail.flow.take_jobs(path.id, |job| is_sealed(job) && pick(job) != Pick::Leave && !must_wait(job));
    for job in jobs.iter_mut().filter(|job| is_for_stream(job)) {
        fail_in_revoked_regions(job, &route.remote);
        let horizon = lock(job.job.remote_binding()).seal(&route.remote);
        job.job.horizon = horizon;
    }
    let mut must_ask = false;
    rail.flow.visit(path.id, |job| must_ask |= must_wait(job));
    if must_ask {
        route.refresh_after.get_or_insert(now);
        path.tend(rail);
    }
    jobs
}
