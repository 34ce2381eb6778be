//! How a job's tasks end, and how their failures wait for a seal.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use crate::base::error::Error;
use crate::flow::Count;

/// Takes the final states of a batch's tasks. Called under a link's lock, so it calls no link.
pub trait Outcomes: Send + Sync {
    fn end(&self, tasks: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>);

    /// No failure that comes after this is final before the `release`.
    fn hold(&self) -> HoldId;

    fn release(&self, hold: HoldId);

    /// Whether the peer is to be told, on the stream, once the tasks have completed.
    fn has_notice(&self) -> bool {
        false
    }

    /// As `end`, but first tells `count` of the tasks that become final by it.
    fn count_and_end(
        &self,
        tasks: &mut dyn ExactSizeIterator<Item = u32>,
        failure: Option<Error>,
        count: Count,
    ) {
        count(tasks.len(), failure.as_ref());
        self.end(tasks, failure);
    }

    /// `count_and_end` for the usual case.
    fn count_and_complete(&self, mut tasks: Range<u32>, count: Count) {
        self.count_and_end(&mut tasks, None, count);
    }

    /// A piece of the task has failed, and others have yet to end. Tells `count`, unless a piece failed earlier.
    fn count_doomed(&self, _task: u32, why: &Error, count: Count) {
        count(1, Some(why));
    }
}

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
