//! Sealing the writes that a closed queue pair has left on the wire.
//!
//! The target seals them by closing its end, which any finished handshake proves. If it does not answer, they drain.

use std::time::{Duration, Instant};

use super::Rail;
use crate::flow::{DEADLINE_TICK, PathId};
use crate::link::rdma::path::{Endpoint, Path};

/// The longest that the fabric is taken to hold a packet: several times the 67 ms after which a NIC takes one for lost.
pub const DRAIN_TIME: Duration = Duration::from_millis(250);
/// A NIC that has completed nothing for this long has lost packets at least once.
const SILENCE: Duration = Duration::from_millis(100);

impl Rail {
    /// Takes note of the unanswered writes of an endpoint whose QPs have just been destroyed.
    pub(super) fn leave_unsealed(&mut self, lane: PathId, endpoint: &Endpoint) {
        let Some(Path { key, route: Some(route), .. }) = self.paths.get_mut(&lane) else { return };
        for (burst, _) in endpoint.chains.iter().filter(|(_, chain)| chain.requests[0].write) {
            route.health.unconfirmed = Some(endpoint.attempt);
            self.serial += 1;
            // Nothing is promised about a stock peer, so its failures do not wait.
            if key.identity.is_some() {
                self.unsealed.add(lane, self.serial, &self.flow.job(burst).job, self.nic.now() + DRAIN_TIME);
            }
        }
    }

    /// The target has closed its end of every queue pair that this side has closed.
    pub(super) fn confirm_closed(&mut self, lane: PathId) {
        self.route(lane).into_iter().for_each(|route| route.health.unconfirmed = None);
        self.unsealed.seal(lane);
    }

    /// Closes the silent queue pairs whose writes would otherwise not have drained by their deadline.
    pub(super) fn drain_before_deadlines(&mut self, now: Instant) {
        let mut lanes = self.flow.busy_paths();
        lanes.retain(|lane| {
            let endpoint = self
                .paths
                .get(lane)
                .filter(|path| path.key.identity.is_some())
                .and_then(|path| path.endpoint.as_ref());
            endpoint.filter(|endpoint| now >= endpoint.heard_at + SILENCE).is_some_and(|endpoint| {
                let mut cutoffs =
                    endpoint.chains.iter().filter_map(|(burst, _)| self.flow.job(burst).job.cutoff());
                // Only around that moment, or a path that is merely slow would be closed again and again.
                cutoffs.any(|cutoff| {
                    (cutoff - DEADLINE_TICK..cutoff + DEADLINE_TICK).contains(&(now + DRAIN_TIME))
                })
            })
        });
        if !lanes.is_empty() {
            self.close(now, &lanes);
            self.reopen(&lanes);
        }
    }
}
