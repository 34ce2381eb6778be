//! Keeps a write from being reported as failed while any byte of it can still land.
//!
//! A link that lets go of a write which it has sent, and had no answer to, notes it as [`Unsealed`]. From then
//! on its batch withholds failures. The write is sealed when the target answers, or confirms that the path is
//! closed, or else when its time has run out: on a stream by the target's expiry, and on RDMA by draining.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::job::{Job, Outcomes};
use super::worker::Pace;
use crate::base::error::Error;

/// A link's unsealed writes, by path and then in the order in which they were sent.
pub struct Unsealed<P> {
    writes: BTreeMap<(P, u64), (Instant, Hold)>,
    /// No write's time runs out before this.
    due: Option<Instant>,
}

struct Hold(Arc<dyn Outcomes>, HoldId);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HoldId(u64);

/// A batch's failures that wait for a seal.
#[derive(Default)]
pub struct Withheld {
    holds: BTreeSet<HoldId>,
    last: HoldId,
    /// Each waits only for the holds up to its own, so that later ones cannot put it off for ever.
    failures: VecDeque<(HoldId, Vec<u32>, Error)>,
}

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
        let hold = || (void_at, Hold(job.outcomes.clone(), job.outcomes.hold()));
        self.writes.entry((path, number)).or_insert_with(hold);
        self.due = Some(self.due.map_or(void_at, |due| due.min(void_at)));
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub fn has(&self, path: P) -> bool {
        self.writes.range((path, 0)..=(path, u64::MAX)).next().is_some()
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
            self.writes.retain(|_, (void_at, _)| now < *void_at);
            self.due = self.writes.values().map(|&(void_at, _)| void_at).min();
        }
    }

    /// Cuts a sleep short where `seal_void` will have something to do.
    pub fn bound(&self, now: Instant, pace: Pace) -> Pace {
        let Some(due) = self.due.filter(|_| !self.is_empty()) else { return pace };
        let left = due.saturating_duration_since(now);
        match pace {
            Pace::Asleep(limit) => Pace::Asleep(Some(limit.map_or(left, |limit| limit.min(left)))),
            Pace::Off(_) => Pace::Off(Some(left)),
            Pace::Moved | Pace::Watching => pace,
        }
    }
}

impl Withheld {
    pub fn hold(&mut self) -> HoldId {
        self.last.0 += 1;
        self.holds.insert(self.last);
        self.last
    }

    /// Takes the failed tasks if they have to wait, and gives whether it did.
    pub fn keep(&mut self, tasks: impl Iterator<Item = u32>, why: &Error) -> bool {
        match self.failures.back_mut() {
            _ if self.holds.is_empty() => return false,
            Some((hold, kept, cause)) if *hold == self.last && cause == why => kept.extend(tasks),
            _ => self.failures.push_back((self.last, tasks.collect(), why.clone())),
        }
        true
    }

    /// Gives the failures that are now final.
    pub fn release(&mut self, hold: HoldId) -> Vec<(Vec<u32>, Error)> {
        self.holds.remove(&hold);
        let oldest = self.holds.first();
        let ready = self.failures.partition_point(|(last, ..)| oldest.is_none_or(|oldest| last < oldest));
        self.failures.drain(..ready).map(|(_, tasks, why)| (tasks, why)).collect()
    }

    /// Stands for the failures that are kept now, if there are any.
    pub fn newest(&self) -> Option<HoldId> {
        self.failures.back().map(|&(last, ..)| last)
    }

    /// Whether any of the failures that `newest` stood for is still kept.
    pub fn still_keeps(&self, newest: HoldId) -> bool {
        self.failures.front().is_some_and(|&(last, ..)| last <= newest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::error;

    #[test]
    fn a_failure_waits_for_every_earlier_hold_and_no_later_one() {
        let (mut withheld, why) = (Withheld::default(), error!(Cancelled, "it was cancelled"));
        assert!(!withheld.keep([0].into_iter(), &why));
        let [first, second] = [(); 2].map(|()| withheld.hold());
        assert!(withheld.keep([1].into_iter(), &why) && withheld.keep([2].into_iter(), &why));
        let (kept, third) = (withheld.newest().unwrap(), withheld.hold());
        assert!(withheld.keep([3].into_iter(), &why));
        assert!(withheld.release(second).is_empty() && withheld.still_keeps(kept));
        assert_eq!(withheld.release(first), [(vec![1, 2], why.clone())]);
        assert!(!withheld.still_keeps(kept));
        assert_eq!(withheld.release(third), [(vec![3], why)]);
    }
}
