//! What a rail does about silence: from a peer, and from its own NIC.

use std::time::{Duration, Instant};

use super::health::Symptom;
use super::path::{DRAIN_TIME, Path};
use super::posting::reap;
use super::shared::Shared;
use super::table::PathTable;
use crate::base::error::error;
use crate::base::metrics::LinkKind;
use crate::flow::DEADLINE_TICK;
use crate::link::failures::no_progress;

/// A NIC reports silence within a second. One that reports nothing for this long, and for a quarter
/// of the deadline, has hung.
const STALL_MIN: Duration = Duration::from_secs(2);
/// A NIC that has completed nothing for this long has lost packets at least once.
const SILENCE: Duration = Duration::from_millis(100);

pub fn expire(paths: &mut PathTable, rail: &mut Shared, now: Instant) {
    let overdue = rail.flow.overdue(now);
    // It may be this process that was held up, with the answers waiting unread.
    while !overdue.is_empty() && reap(paths, rail, now) {}
    for id in overdue {
        let mut why = no_progress(Some(LinkKind::Rdma), rail.flow.timeout());
        if let Some(last) = paths.get(id).and_then(|path| path.route.as_ref()?.health.last_failure.as_ref()) {
            why = error!(Timeout, "{why} Last failure: {last}");
        }
        rail.flow.expire(now, id, &why);
        paths.each([id], |path| {
            path.close(rail);
            path.tend(rail);
        });
    }
}

pub fn take_down_stalled(paths: &mut PathTable, rail: &mut Shared, now: Instant) {
    // At the deadline the queue pairs are replaced, which would start this wait afresh, for ever.
    let limit = STALL_MIN.max(rail.flow.timeout() / 4).min(rail.flow.timeout() / 2);
    let mut ids = rail.flow.busy_paths();
    ids.extend(rail.books.probing.iter().filter(|&&id| !rail.flow.has_work(id)));
    let is_stalled = |path: &mut Path| {
        let left = limit
            .saturating_sub(path.route.as_ref().map_or(Duration::ZERO, |route| route.health.unheard_for));
        path.open_endpoint().is_some_and(|endpoint| endpoint.is_busy() && now >= endpoint.heard_at + left)
    };
    loop {
        ids.retain(|&id| paths.get(id).is_some_and(is_stalled));
        if ids.is_empty() {
            return;
        } else if !reap(paths, rail, now) {
            // It may have been this process that was stopped, with the answers waiting unread.
            break;
        }
    }
    // If the whole NIC is silent, the others would each wait for a credit, and only then begin a silence of their own.
    if rail.flow.is_exhausted() && rail.books.answered_at.is_none_or(|at| now >= at + limit) {
        ids.extend(
            rail.flow
                .busy_paths()
                .into_iter()
                .filter(|&id| paths.get(id).is_some_and(|path| !path.is_down())),
        );
    }
    ids.sort_unstable();
    ids.dedup();
    let why = error!(Timeout, "{} has completed nothing for {limit:?}", rail.cq.name());
    paths.each(ids, |path| {
        path.take_down(rail, &why, Symptom::Silence);
        path.tend(rail);
    });
}

/// Lets paths dial again that have waited in vain for the peer to repeat a request.
pub fn end_waits_for_requests(paths: &mut PathTable, rail: &mut Shared, now: Instant) {
    paths.each(rail.flow.busy_paths(), |path| {
        if path.asked_until.take_if(|until| now >= *until).is_some() {
            path.tend(rail);
        }
    });
}

/// Closes the silent queue pairs whose writes would otherwise not have drained by their deadline.
pub fn drain_before_deadlines(paths: &mut PathTable, rail: &mut Shared, now: Instant) {
    paths.each(rail.flow.busy_paths(), |path| {
        let is_weir = !path.key.is_stock();
        let silent = path.open_endpoint().filter(|endpoint| is_weir && now >= endpoint.heard_at + SILENCE);
        let chains = silent.into_iter().flat_map(|endpoint| &endpoint.chains);
        let mut cutoffs = chains.filter_map(|(burst, _)| rail.flow.job(burst).job.cutoff());
        // Only around that moment, or a path that is merely slow would be closed again and again.
        if cutoffs
            .any(|cutoff| (cutoff - DEADLINE_TICK..cutoff + DEADLINE_TICK).contains(&(now + DRAIN_TIME)))
        {
            path.reopen(rail);
        }
    });
}
