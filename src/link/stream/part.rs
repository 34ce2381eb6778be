//! Gives one horizon to a submit that is spread over several connections.
//!
//! The part that first gets a turn leads, and the others wait for its first reply. With a horizon of its
//! own, a late part could land in memory that was registered again after the target had seen an early one.

use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::base::sync::lock;

#[derive(Clone, Default)]
pub struct Parts(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    horizon: Option<u64>,
    leader: Option<usize>,
    waiting: Vec<Waker>,
}

/// Dropping one that leads, and has had no reply, lets another lead.
pub struct Part {
    pub parts: Parts,
    pub number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clearance {
    /// It leads from now on, so its first request should be one that is quickly answered.
    Lead,
    Go,
    /// The waker is called when `is_awaited` turns false.
    Wait,
}

impl Parts {
    pub fn is_awaited(&self) -> bool {
        let shared = lock(&self.0);
        shared.horizon.is_none() && shared.leader.is_some()
    }

    pub fn horizon(&self) -> Option<u64> {
        lock(&self.0).horizon
    }
}

impl Part {
    pub fn clearance(&self, waker: &Waker) -> Clearance {
        let shared = &mut *lock(&self.parts.0);
        if shared.horizon.is_some() || shared.leader == Some(self.number) {
            Clearance::Go
        } else if shared.leader.is_none() {
            shared.leader = Some(self.number);
            Clearance::Lead
        } else {
            shared.waiting.retain(|known| !known.will_wake(waker));
            shared.waiting.push(waker.clone());
            Clearance::Wait
        }
    }

    pub fn learn(self, horizon: u64) {
        lock(&self.parts.0).horizon.get_or_insert(horizon);
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let shared = &mut *lock(&self.parts.0);
        if shared.leader.take_if(|leader| *leader == self.number).is_some() {
            shared.waiting.drain(..).for_each(Waker::wake);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_wait_for_one_that_leads_until_it_learns_or_leaves() {
        let parts = Parts::default();
        let [first, second, third] = [0, 1, 2].map(|number| Part { parts: parts.clone(), number });
        let ask = |part: &Part| part.clearance(Waker::noop());
        assert_eq!([&second, &first, &second].map(ask), [Clearance::Lead, Clearance::Wait, Clearance::Go]);
        drop(second);
        assert!(!parts.is_awaited());
        assert_eq!([&third, &first].map(ask), [Clearance::Lead, Clearance::Wait]);
        third.learn(7);
        assert_eq!((ask(&first), parts.horizon(), parts.is_awaited()), (Clearance::Go, Some(7), false));
    }
}
