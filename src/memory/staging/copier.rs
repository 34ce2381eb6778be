//! The thread that makes one direction's device copies, so that links go on meanwhile.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Instant;

pub use super::work::Lists;
use super::work::Work;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Result, error};
use crate::base::sync::{lock, wait_while};
use crate::base::sys;
use crate::memory::Direction;

/// The orders that one launch takes. A recall waits for all of them, which over PCIe takes about a millisecond.
const JOINED_MAX: usize = 32;

pub struct Copier(Arc<Shared>);

struct Shared {
    direction: Direction,
    counters: Counters,
    state: Mutex<State>,
    has_orders: Condvar,
    finished_one: Condvar,
}

struct Order {
    work: Vec<Work>,
    expires_at: Option<Instant>,
    waker: Waker,
}

/// Each order holds a block or a link's credits, which bounds both maps.
#[derive(Default)]
struct State {
    last_order: u64,
    queued: BTreeMap<u64, Order>,
    finished: BTreeMap<u64, Result<()>>,
    thread: Option<JoinHandle<()>>,
    stopped: bool,
}

impl Copier {
    pub fn new(direction: Direction, counters: Counters) -> Self {
        let (state, has_orders, finished_one) = Default::default();
        Self(Arc::new(Shared { direction, counters, state, has_orders, finished_one }))
    }

    /// Copies on the calling thread.
    ///
    /// # Safety
    /// As for `Device::copy`.
    pub unsafe fn copy_now(&self, lists: &Lists) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.0.copy(&Work::across(lists.clone())) }
    }

    /// Gives the order's number. `waker` hears when it has finished. It fails as `Stale` if its turn comes too late.
    ///
    /// # Safety
    /// As for `Work::run`, until `result` has given the order's or `recall` has returned.
    pub unsafe fn order_work(
        &self,
        work: Vec<Work>,
        expires_at: Option<Instant>,
        waker: &Waker,
    ) -> Result<u64> {
        let state = &mut *lock(&self.0.state);
        if state.thread.is_none() {
            let shared = self.0.clone();
            let name =
                if shared.direction == Direction::ToDevice { "weir-to-device" } else { "weir-to-host" };
            let thread = sys::spawn_thread(name, move || shared.run());
            state.thread = Some(thread.map_err(|why| error!(Internal, "cannot start a thread: {why}"))?);
        }
        state.last_order += 1;
        state.queued.insert(state.last_order, Order { work, expires_at, waker: waker.clone() });
        self.0.has_orders.notify_one();
        Ok(state.last_order)
    }

    pub fn result(&self, order: u64) -> Option<Result<()>> {
        lock(&self.0.state).finished.remove(&order)
    }

    /// Gives `None` if the order had not begun, and else waits for its result.
    pub fn recall(&self, order: u64) -> Option<Result<()>> {
        let mut state = lock(&self.0.state);
        if let Some(Order { waker, .. }) = state.queued.remove(&order) {
            // So that its owner orders again, if it still wants to.
            waker.wake();
            return None;
        }
        let is_running = |state: &mut State| !state.finished.contains_key(&order);
        wait_while(&self.0.finished_one, state, None, is_running).finished.remove(&order)
    }

    pub fn stop(&self) {
        let mut state = lock(&self.0.state);
        state.stopped = true;
        let thread = state.thread.take();
        drop(state);
        self.0.has_orders.notify_one();
        thread.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Order {
    fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|at| Instant::now() >= at)
    }

    fn goes_with(&self, other: &Self) -> bool {
        matches!((&self.work[..], &other.work[..]), ([one], [other]) if one.goes_with(other))
    }
}

impl State {
    /// The first order, and those behind it that can share its launch.
    fn take_next(&mut self) -> Vec<(u64, Order)> {
        let mut next = Vec::from_iter(self.queued.pop_first());
        while next.len() < JOINED_MAX
            && let Some(entry) = self.queued.first_entry().filter(|entry| next[0].1.goes_with(entry.get()))
        {
            next.push(entry.remove_entry());
        }
        next
    }
}

fn without_panic(copy: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(copy))
        .unwrap_or_else(|_| Err(error!(Internal, "a device copy met a fault in Weir; please report it")))
}

impl Shared {
    fn count_bytes(&self, work: &Work) {
        work.tally(self.direction).into_iter().for_each(|(counter, bytes)| self.counters.add(counter, bytes));
    }

    /// # Safety
    /// As for `Work::run`.
    unsafe fn copy(&self, work: &[Work]) -> Result<()> {
        work.iter().try_for_each(|work| {
            self.counters.add(Counter::DeviceCopyBatches, 1);
            // SAFETY: the caller's contract.
            unsafe { work.run(self.direction) }.map(|()| self.count_bytes(work)).map_err(|why| {
                self.counters.add(Counter::DeviceCopyFailures, 1);
                why.context("a device copy failed")
            })
        })
    }

    /// Makes several orders in one call, and gives whether all are done. If not, each is to be made alone, so that
    /// only the one at fault fails.
    ///
    /// # Safety
    /// As for `Work::run`.
    unsafe fn copy_together(&self, orders: &[(u64, Order)]) -> bool {
        let [(_, first), others @ ..] = orders else { return false };
        let copy = || {
            let joined =
                others.iter().fold(first.work[0].clone(), |all, (_, other)| all.join(&other.work[0]));
            // SAFETY: the caller's contract.
            unsafe { joined.run(self.direction) }?;
            self.counters.add(Counter::DeviceCopyBatches, orders.len() as u64);
            self.count_bytes(&joined);
            Ok(())
        };
        !others.is_empty()
            && !orders.iter().any(|(_, order)| order.has_expired())
            && without_panic(copy).is_ok()
    }

    fn run(&self) {
        loop {
            let is_idle = |state: &mut State| state.queued.is_empty() && !state.stopped;
            let orders = wait_while(&self.has_orders, lock(&self.state), None, is_idle).take_next();
            if orders.is_empty() {
                return;
            }
            // SAFETY: the contract of `order`. The orders are neither queued nor finished, so `recall` waits.
            let are_done = unsafe { self.copy_together(&orders) };
            for (number, order) in orders {
                let result = without_panic(|| match are_done {
                    true => Ok(()),
                    false if order.has_expired() => {
                        Err(error!(Stale, "the write expired before the device could take it"))
                    }
                    // SAFETY: as above.
                    false => unsafe { self.copy(&order.work) },
                });
                lock(&self.state).finished.insert(number, result);
                self.finished_one.notify_all();
                order.waker.wake();
            }
        }
    }
}
