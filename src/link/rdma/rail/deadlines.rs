//! What a rail does as its work's deadlines come.

use std::time::{Duration, Instant};

use super::path::DRAIN_TIME;
use super::posting::reap;
use super::shared::Shared;
use super::table::PathTable;
use crate::base::error::error;
use crate::base::metrics::LinkKind;
use crate::flow::DEADLINE_TICK;
use crate::link::failures::no_progress;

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

/// Lets paths dial that have waited in vain for the peer to end its handshake.
pub fn end_waits_for_third_steps(paths: &mut PathTable, rail: &mut Shared, now: Instant) {
    let mut ids = rail.flow.busy_paths();
    ids.extend(&rail.books.probing);
    paths.each(ids, |path| {
        let handshake = path.endpoint.as_mut().map(|endpoint| &mut endpoint.handshake);
        if handshake.and_then(|handshake| handshake.confirmed_by.take_if(|by| now >= *by)).is_some() {
            path.tend(rail);
        }
    });
}

/// Closes the silent queue pairs whose writes would otherwise not have drained by their deadline.
pub fn drain_before_deadlines(paths: &mut PathTable, rail: &mut Shared, now: Instant) {
    paths.each(rail.flow.busy_paths(), |path| {
        let is_weir = !path.key.is_stock();
        let qps = path.open_endpoint().into_iter().flat_map(|endpoint| &endpoint.qps);
        let chains = qps.filter(|qp| is_weir && now >= qp.heard_at + SILENCE).flat_map(|qp| &qp.chains);
        let mut cutoffs = chains.filter_map(|posted| rail.flow.job(&posted.burst).job.cutoff());
        // Only around that moment, or a path that is merely slow would be closed again and again.
        let is_due = cutoffs
            .any(|cutoff| (cutoff - DEADLINE_TICK..cutoff + DEADLINE_TICK).contains(&(now + DRAIN_TIME)));
        drop(cutoffs);
        if is_due {
            path.reopen(rail);
        }
    });
}
