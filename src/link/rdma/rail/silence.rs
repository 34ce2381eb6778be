//! Finding out by Weir's own clock that a path has fallen silent. A NIC takes seconds to say so.
//!
//! A path that has completed nothing for a moment is sent a probe, on a queue pair that carries nothing else. A NIC
//! serves its queue pairs in turn, so a path that is merely busy answers that within a round trip.

use std::time::Instant;

use super::posting::reap;
use super::shared::Shared;
use super::table::PathTable;
use super::waits::Step;

/// Asks for probes, and marks the endpoints as broken that have been silent too long.
pub fn watch(paths: &mut PathTable, rail: &mut Shared, now: Instant) {
    // It may be this process that was held up, with the answers waiting unread. No more than these can be.
    let _ = (0..=rail.cq.depth).take_while(|_| reap(paths, rail, now)).count();
    rail.books.watch_due = None;
    let mut ids = rail.flow.busy_paths();
    ids.extend(&rail.books.probing);
    paths.each(ids, |path| {
        if let Some((endpoint, route)) =
            path.endpoint.as_ref().filter(|endpoint| endpoint.is_ready()).zip(path.route.as_mut())
            && let Some((due, step)) = rail.waits.next(endpoint, &route.health, route.may_go_down())
        {
            match step {
                _ if now < due => rail.watch_by(due),
                Step::Probe => {
                    route.health.wants_probe = true;
                    rail.books.probing.insert(path.id);
                    // The next look is soon, and finds the probe out if there was room for it.
                    rail.watch_by(now + rail.waits.quiet);
                }
                Step::Fail(failure) => path.mark_broken(rail, failure),
            }
        }
    });
}
