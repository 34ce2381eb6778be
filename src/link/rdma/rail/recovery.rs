//! Ending flushes, and what follows from errors and from the NIC's events.

use std::task::Poll;
use std::time::Instant;

use super::endpoint::{Endpoint, Failure};
use super::health::Symptom;
use super::path::Path;
use super::posting::reap;
use super::qp::Posted;
use super::shared::Shared;
use super::table::PathTable;
use crate::base::counters::Counter;
use crate::base::error::{Error, Result, error};
use crate::link::job::Job;
use crate::link::rdma::nic::{Event, Status};

/// Keys that are rejected this often, with fresh metadata each time, will never work.
const REJECTIONS_MAX: u32 = 3;

/// Takes back the work of the closing endpoints that the NIC has let go of. Gives whether there were any.
pub fn end_flushes(paths: &mut PathTable, rail: &mut Shared, now: Instant) -> bool {
    let mut ended = Vec::new();
    for (id, deadline) in rail.books.flushing.clone() {
        let path = paths.get(id).expect("it is being closed");
        let endpoint = path.endpoint.as_ref().expect("it is being closed");
        if !endpoint.owes_completions() || endpoint.is_being_destroyed && path.undestroyed == 0 {
            ended.push(id);
        } else if !rail.cq.is_sound() || now >= deadline {
            path.destroy_unflushed(rail);
        }
    }
    // Some providers leave a destroyed queue pair's completions in the queue, where they still take room.
    while !ended.is_empty() && reap(paths, rail, now) {}
    for &id in &ended {
        let path = paths.get(id).expect("it is being closed");
        path.end_flush(rail, now);
        path.tend(rail);
        paths.drop_if_done(id);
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
    let silence;
    let cause = match failure {
        Failure::Completion { status: Status::Rejected(reason), .. } => reason,
        Failure::Completion { status: Status::RetryExceeded, .. } => {
            "no answer; check the GID index, the MTU and the link"
        }
        Failure::Completion { .. } => "its work was flushed",
        Failure::Silent(time) | Failure::Stuck(time) => {
            silence = format!(
                "no answer within {} ms; check the GID index, the MTU and the link",
                time.as_millis()
            );
            &silence
        }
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
        let is_one_qp =
            matches!(failure, Failure::Completion { status: Status::RetryExceeded, .. } | Failure::Stuck(_));
        let is_failed_probe = endpoint.probe.is_some() && route.health.is_down();
        if matches!(failure, Failure::Silent(_)) || is_failed_probe || is_one_qp && route.health.strike(now) {
            path.take_down(rail, &why, Symptom::Silence);
        }
        return;
    };
    let suspect = endpoint
        .chains()
        .find_map(|Posted { burst, chain, .. }| Some((burst, chain.requests[chain.place_of(id)?])));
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
    if rail.cq.is_open() {
        rail.cq.queue().take_events(&mut events);
    }
    for event in events {
        if matches!(event, Event::DeviceFailed | Event::PortDown | Event::PortUp | Event::AddressChanged) {
            (rail.raise_doubt)();
        }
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
                let owns =
                    |path: &&mut Path| path.endpoint.iter().flat_map(Endpoint::numbers).any(|own| own == qp);
                if let Some(path) = paths.all().find(owns) {
                    path.mark_broken(
                        rail,
                        Failure::Other(error!(Device, "the NIC moved it to the error state")),
                    );
                }
            }
            // An event may be old news, so the port itself is asked.
            Event::PortDown => {
                log::warn!("the port of {name} is down");
                rail.cq.ask_port();
            }
            Event::PortUp => {
                log::info!("the port of {name} is up");
                rail.cq.ask_port();
            }
            Event::AddressChanged => log::debug!("the addresses of {name} have changed"),
            Event::Other(event) => log::info!("{name} reports: {event}"),
        }
    }
}

/// Replaces a completion queue that has failed, once every queue pair is gone. Completions may have been lost, so
/// posted work fails from our own records. Queued work goes on.
pub fn rebuild(paths: &mut PathTable, rail: &mut Shared, now: Instant) -> Poll<Result<()>> {
    let ids = Vec::from_iter(rail.books.attempts.values().copied());
    paths.each(ids, |path| path.reopen(rail));
    end_flushes(paths, rail, now);
    if rail.books.attempts.is_empty() && rail.cq.firmware.is_idle() {
        Poll::Ready(rail.cq.rebuild())
    } else {
        Poll::Pending
    }
}

/// A NIC that has failed may have lost completions, so its work moves or ends by our own records.
pub fn bury(paths: &mut PathTable, rail: &mut Shared, now: Instant, why: &Error) {
    if rail.books.attempts.len() > rail.books.flushing.len() {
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
        if path.is_down() && rail.cq.check_closed(path.key.split().0).is_ok() {
            path.tend(rail)
        } else {
            path.give_up(rail, why)
        }
    });
}
