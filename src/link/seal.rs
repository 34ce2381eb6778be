//! Keeps a write from being reported as failed while any byte of it can still land.
//!
//! A link that lets go of a write which it has sent, and had no answer to, notes it as [`Unsealed`]. From then
//! on its batch withholds failures. The write is sealed when the target answers, or confirms that the path is
//! closed, or else when its time has run out: on a stream by the target's expiry, and on RDMA by draining.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::job::{HoldId, Job, Outcomes, UnsealedLead};

/// A link's unsealed writes, by path and then in the order in which they were sent.
pub struct Unsealed<P> {
    writes: BTreeMap<(P, u64), (Instant, Hold, Option<UnsealedLead>)>,
    /// No write's time runs out before this.
    due: Option<Instant>,
}

struct Hold(Arc<dyn Outcomes>, HoldId);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.release(self.1);
    }
}

impl<P> Default for Unsealed<P> {
    fn default() -> Self {
        Self { writes: BTreeMap::new(), due: None }
    }
}

impl<P: Ord + Copy> Unsealed<P> {
    /// Comes before any descriptor of `job` can be reported. Nothing of this write lands from `void_at` on.
    pub fn add(&mut self, path: P, number: u64, job: &Job, void_at: Instant) {
        let lead = || job.routing.horizon_share.as_ref()?.shared.await_seal();
        let hold = || (void_at, Hold(job.outcomes.clone(), job.outcomes.hold()), lead());
        self.writes.entry((path, number)).or_insert_with(hold);
        self.due = Some(self.due.map_or(void_at, |due| due.min(void_at)));
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub fn has(&self, path: P) -> bool {
        self.writes.range((path, 0)..=(path, u64::MAX)).next().is_some()
    }

    pub fn paths(&self) -> impl Iterator<Item = P> {
        self.writes.keys().map(|key| key.0)
    }

    /// The target is done with the path's writes that are numbered below `end`.
    pub fn seal_below(&mut self, path: P, end: u64) {
        self.writes.extract_if((path, 0)..(path, end), |_, _| true).for_each(drop);
    }

    pub fn seal(&mut self, path: P) {
        self.seal_below(path, u64::MAX);
    }

    pub fn seal_void(&mut self, now: Instant) {
        if self.due.is_some_and(|due| now >= due) {
            self.writes.retain(|_, (void_at, ..)| now < *void_at);
            self.due = self.writes.values().map(|&(void_at, ..)| void_at).min();
        }
    }

    /// When `seal_void` will have something to do.
    pub fn due(&self) -> Option<Instant> {
        self.due.filter(|_| !self.is_empty())
    }
}
