//! Ending flushes, and what follows from errors and from the NIC's events.

use std::time::Instant;

use super::endpoint::Failure;
use super::health::Symptom;
use super::path::Path;
use super::posting::reap;
use super::shared::Shared;
use super::table::PathTable;
use crate::base::counters::Counter;
use crate::base::error::{Error, Result, error};
use crate::link::job::Job;
use crate::link::rdma::nic::{Event, Status};

/// Keys that are rejected this often, with fresh metadata each time, will never work.
const REJECTIONS_MAX: u32 = 3;

/// Destroys the closing endpoints whose work the NIC has given back, or will not. Gives whether there were any.
pub fn end_flushes(paths: &mut PathTable, rail: &mut Shared, now: Instant) -> bool {
    let mut ended = Vec::new();
    for (id, deadline) in rail.books.flushing.clone() {
        let endpoint = paths.get(id).and_then(|path| path.endpoint.as_mut()).expect("it is being closed");
        if !endpoint.owes_completions() || !rail.cq.is_sound() || now >= deadline {
            endpoint.destroy_qps(&mut rail.cq);
            ended.push(id);
        }
    }
    // Some providers leave a destroyed queue pair's completions in the queue, where they still take room.
    while !ended.is_empty() && reap(paths, rail, now) {}
    for &id in &ended {
        let path = paths.get(id).expect("it is being closed");
        path.end_flush(rail, now);
        path.tend(rail);
        if path.is_forgotten {
            paths.forget(rail, id);
        }
    }
    !ended.is_empty()
}

/// Closes the endpoints that have failed, so that their work is replayed on new ones. Gives whether any had.
pub fn close_broken(paths: &mut PathTable, rail: &mut Shared, now: Instant) -> bool {
    let broken = std::mem::take(&mut rail.books.broken);
    paths.each(broken.iter().copied(), |path| {
        rail.counters.add(Counter::RdmaQueuePairErrors, 1);
        diagnose(path, rail, now);
        path.close(rail);
        path.tend(rail);
    });
    !broken.is_empty()
}

/// Records why the path's endpoint failed.
fn diagnose(path: &mut Path, rail: &mut Shared, now: Instant) {
    let Some((endpoint, route)) = path.endpoint.as_ref().zip(path.route.as_mut()) else { return };
    let Some(failure) = &endpoint.failure else { return };
    let cause = match failure {
        Failure::Completion { status: Status::Rejected(reason), .. } => reason,
        Failure::Completion { status: Status::RetryExceeded, .. } => {
            "no answer; check the GID index, the MTU and the link"
        }
        Failure::Completion { .. } => "its work was flushed",
        Failure::Other(why) => why.message(),
    };
    let (near, gid_index, far) = (rail.cq.name(), rail.cq.nic.info().gid_index, &path.key.nic_path);
    let why = error!(Device, "the queue pair from {near} (GID index {gid_index}) to {far} failed: {cause}");
    // One break is routine: it is how a peer's unregistering shows.
    log::log!(if route.health.failures == 0 { log::Level::Info } else { log::Level::Warn }, "{why}");
    route.is_stale = true;
    route.want_refresh(now);
    route.health.note_failure(&why);
    let Failure::Completion { id, status: Status::Rejected(_) } = *failure else {
        let is_silence = matches!(failure, Failure::Completion { status: Status::RetryExceeded, .. });
        if (is_silence || endpoint.probe.is_some()) && route.health.strike(now) {
            path.take_down(rail, &why, Symptom::Silence);
        }
        return;
    };
    let suspect =
        endpoint.chains.iter().find_map(|(burst, chain)| Some((burst, chain.requests[chain.place_of(id)?])));
    if let Some((burst, request)) = suspect {
        let rejections = route.health.note_rejection(request);
        let Job { batch, submitted, .. } = *rail.flow.job(burst).job;
        // With keys from before its submit, this job has not had its chance yet.
        if rejections >= REJECTIONS_MAX && route.remote.asked_at >= submitted {
            rail.flow.fail_region_at(&route.remote, request.remote_address, path.id, batch, &why);
        }
    }
    // Even a rejection has crossed the path.
    path.revive(rail);
}

pub fn take_events(paths: &mut PathTable, rail: &mut Shared) {
    let mut events = Vec::new();
    rail.cq.queue().take_events(&mut events);
    for event in events {
        let name = rail.cq.name().to_owned();
        match event {
            Event::QueueOverrun => rail.cq.lose(error!(Device, "the completion queue of {name} overran")),
            // Its stream fails or times out, and connects again with a new queue.
            Event::OtherQueueOverrun => {
                rail.counters.add(Counter::RdmaCqErrors, 1);
                log::error!("the completion queue of a stream on {name} overran; please report it");
            }
            Event::DeviceFailed => {
                rail.cq.dead.get_or_insert(error!(Device, "{name} has failed; see the kernel log"));
            }
            Event::QpFailed(qp) => {
                let owns = |path: &&mut Path| path.endpoint.iter().any(|endpoint| endpoint.qps.contains(&qp));
                if let Some(path) = paths.all().find(owns) {
                    path.mark_broken(
                        rail,
                        Failure::Other(error!(Device, "the NIC moved it to the error state")),
                    );
                }
            }
            Event::PortDown => {
                log::warn!("the port of {name} is down");
                heed_port(paths, rail);
            }
            Event::PortUp => {
                log::info!("the port of {name} is up");
                heed_port(paths, rail);
            }
            Event::Other(event) => log::info!("{name} reports: {event}"),
        }
    }
}

/// An event may be old news, so the port itself is asked.
fn heed_port(paths: &mut PathTable, rail: &mut Shared) {
    let port = rail.cq.check_port();
    for path in paths.all().filter(|path| path.route.is_some() && path.is_down() == port.is_ok()) {
        match &port {
            Ok(()) => path.probe(rail),
            Err(why) => _ = path.take_down(rail, why, Symptom::Silence),
        }
        path.tend(rail);
    }
}

/// Replaces a completion queue that has failed, and with it every queue pair. Completions may have been lost, so
/// posted work fails from our own records. Queued work goes on.
pub fn rebuild(paths: &mut PathTable, rail: &mut Shared, now: Instant) -> Result<()> {
    let ids = Vec::from_iter(rail.books.attempts.values().copied());
    paths.each(ids.iter().copied(), |path| path.close(rail));
    end_flushes(paths, rail, now);
    rail.cq.rebuild().map(|()| paths.each(ids, |path| path.reopen(rail)))
}

/// A NIC that has failed may have lost completions, so its work moves or ends by our own records.
pub fn bury(paths: &mut PathTable, rail: &mut Shared, now: Instant, why: &Error) {
    if !rail.books.attempts.is_empty() {
        log::error!("{why}");
    }
    let ids: Vec<_> = rail.books.attempts.values().copied().chain(rail.flow.busy_paths()).collect();
    paths.each(ids.iter().copied(), |path| {
        if path.is_down() || !path.take_down(rail, why, Symptom::Refusal) {
            path.close(rail);
        }
    });
    end_flushes(paths, rail, now);
    paths.each(ids, |path| {
        // Through a queue pair that could not be destroyed, a first attempt may still be running.
        if path.is_down() && rail.cq.stuck_qp.is_none() { path.tend(rail) } else { path.give_up(rail, why) }
    });
}
