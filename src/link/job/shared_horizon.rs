//! Gives one horizon to a submit that is spread over several lanes.
//!
//! The piece that first gets a turn leads, and the others wait for its first reply. With a horizon of its
//! own, a late piece could land in memory that was registered again after the target had seen an early one.

use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::base::sync::lock;

#[derive(Clone, Default)]
pub struct SharedHorizon(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    horizon: Option<u64>,
    leader: Option<usize>,
    unsealed_leads: usize,
    waiting: Vec<Waker>,
}

/// Dropping one that leads, and has had no reply, lets another lead.
pub struct HorizonShare {
    pub shared: SharedHorizon,
    pub number: usize,
}

/// A leading write that is not sealed. It takes the horizon of its arrival, however late, so the others wait for it.
pub struct UnsealedLead(SharedHorizon);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clearance {
    /// It leads from now on, so its first request should be one that is quickly answered.
    Lead,
    Go,
    Wait,
}

impl State {
    fn is_awaited(&mut self, waker: &Waker) -> bool {
        let is_awaited = self.horizon.is_none() && self.leader.is_some() || self.unsealed_leads > 0;
        if is_awaited && !self.waiting.iter().any(|known| known.will_wake(waker)) {
            self.waiting.push(waker.clone());
        }
        is_awaited
    }
}

impl SharedHorizon {
    /// Whether a piece leads and has yet to learn the horizon. If so, `waker` is called when that piece is done.
    pub fn is_awaited(&self, waker: &Waker) -> bool {
        lock(&self.0).is_awaited(waker)
    }

    pub fn horizon(&self) -> Option<u64> {
        lock(&self.0).horizon
    }

    /// For a write that was sent and not answered. `None` unless it leads.
    pub fn await_seal(&self) -> Option<UnsealedLead> {
        let shared = &mut *lock(&self.0);
        shared.unsealed_leads += usize::from(shared.horizon.is_none());
        shared.horizon.is_none().then(|| UnsealedLead(self.clone()))
    }
}

impl HorizonShare {
    pub fn clearance(&self, waker: &Waker) -> Clearance {
        let shared = &mut *lock(&self.shared.0);
        if shared.leader == Some(self.number) {
            Clearance::Go
        } else if shared.is_awaited(waker) {
            Clearance::Wait
        } else if shared.horizon.is_some() {
            Clearance::Go
        } else {
            shared.leader = Some(self.number);
            Clearance::Lead
        }
    }

    pub fn learn(self, horizon: u64) {
        lock(&self.shared.0).horizon.get_or_insert(horizon);
    }
}

impl Drop for HorizonShare {
    fn drop(&mut self) {
        let shared = &mut *lock(&self.shared.0);
        if shared.leader.take_if(|leader| *leader == self.number).is_some() {
            shared.waiting.drain(..).for_each(Waker::wake);
        }
    }
}

impl Drop for UnsealedLead {
    fn drop(&mut self) {
        let shared = &mut *lock(&self.0.0);
        shared.unsealed_leads -= 1;
        shared.waiting.drain(..).for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::task::Wake;

    use super::*;

    struct Count(AtomicUsize);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn a_piece_waits_for_each_that_leads_and_is_woken_by_each() {
        let (pieces, wakes) = (SharedHorizon::default(), Arc::new(Count(0.into())));
        let [first, second, third] = [0, 1, 2].map(|number| HorizonShare { shared: pieces.clone(), number });
        let waker = Waker::from(wakes.clone());
        let ask = |piece: &HorizonShare| piece.clearance(&waker);
        assert_eq!([&second, &first, &second].map(ask), [Clearance::Lead, Clearance::Wait, Clearance::Go]);
        drop(second);
        assert_eq!((wakes.0.load(Relaxed), ask(&third)), (1, Clearance::Lead));
        assert!(pieces.is_awaited(&waker));
        third.learn(7);
        assert_eq!((wakes.0.load(Relaxed), ask(&first), pieces.horizon()), (2, Clearance::Go, Some(7)));
    }

    #[test]
    fn a_piece_waits_until_an_unanswered_lead_is_sealed() {
        let (pieces, wakes) = (SharedHorizon::default(), Arc::new(Count(0.into())));
        let [first, second] = [0, 1].map(|number| HorizonShare { shared: pieces.clone(), number });
        let waker = Waker::from(wakes.clone());
        assert_eq!(first.clearance(&waker), Clearance::Lead);
        let unsealed = pieces.await_seal();
        first.learn(7);
        assert_eq!(second.clearance(&waker), Clearance::Wait);
        drop(unsealed);
        assert_eq!((wakes.0.load(Relaxed), second.clearance(&waker)), (1, Clearance::Go));
    }
}
