//! A link's worker: a real state machine, the orders that wait for it, and when its thread would take a turn.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::ledger::{REGIONS, ZONE_BYTES};
use super::world::World;
use crate::base::error::Error;
use crate::link::job::Selection;
use crate::link::machine::{Pace, StateMachine};
use crate::link::rdma::rail::Rail;
use crate::link::stream::initiator::Initiator;
use crate::link::stream::target::Target;

/// What the simulation must know of a machine in place of its wake fds.
pub trait Simulated: StateMachine {
    /// Whether a wake fd would be readable. `device` is its NIC's, if it has one.
    fn is_calling(&self, world: &World, device: usize) -> bool;

    /// The memory that it writes to with the CPU for peers.
    fn served_memory(_world: &World, _host: usize) -> Option<Range<u64>> {
        None
    }

    fn check(_world: &World, _host: usize, _device: usize, _pace: Option<Pace>) {}
}

impl Simulated for Rail {
    fn is_calling(&self, world: &World, device: usize) -> bool {
        world.fabric().devices[device].is_calling() || self.is_woken()
    }

    fn check(world: &World, host: usize, device: usize, pace: Option<Pace>) {
        let fabric = world.fabric();
        fabric.assert_within_credits(host);
        let queue = fabric.devices[device].queue.as_ref().filter(|queue| !queue.broken);
        match pace {
            Some(Pace::Off(_)) => {
                assert!(fabric.devices[device].has_failed, "a rail gave up on a NIC that works")
            }
            Some(Pace::Asleep(_)) => {
                let will_wake =
                    queue.is_none_or(|queue| queue.woken || queue.armed && queue.entries.is_empty());
                assert!(will_wake, "a rail sleeps through a completion");
            }
            _ => {}
        }
    }
}

impl Simulated for Initiator {
    fn is_calling(&self, _: &World, _: usize) -> bool {
        self.is_woken()
    }
}

impl Simulated for Target {
    fn is_calling(&self, _: &World, _: usize) -> bool {
        self.is_woken()
    }

    fn served_memory(world: &World, host: usize) -> Option<Range<u64>> {
        let start = world.fabric().ledger.zone(host, 0).start;
        Some(start..start + REGIONS as u64 * ZONE_BYTES)
    }
}

/// In a run that is timed, beside what the turn's calls take.
const TURN_TIME: Duration = Duration::from_micros(2);

type Order<M> = Box<dyn FnOnce(&mut M)>;

pub struct Thread<M> {
    /// `None` once the engine has stopped.
    machine: RefCell<Option<M>>,
    host: usize,
    device: usize,
    orders: RefCell<VecDeque<Order<M>>>,
    /// While it sleeps: how, and until when if it has a timer.
    asleep: Cell<Option<(Pace, Option<Instant>)>>,
    stalled_until: Cell<Instant>,
}

/// Any thread, as the scheduler and the engine see it.
pub trait Running {
    /// Takes a turn if the thread would now.
    fn turn_if_due(&self, world: &World, now: Instant) -> bool;
    fn next_timer(&self, now: Instant) -> Option<Instant>;
    fn stall(&self, until: Instant);
    /// These two are as `Driven`'s, but never wait.
    fn withdraw(&self, world: &World, selection: Selection, why: &Error) -> Option<Instant>;
    fn has_flushed(&self, world: &World, deadline: Instant) -> bool;
    fn stop(&self);
}

impl<M: Simulated> Thread<M> {
    pub fn new(world: &World, host: usize, device: usize, machine: M) -> Rc<Self> {
        let (machine, stalled_until, (orders, asleep)) =
            (Some(machine).into(), world.now().into(), Default::default());
        Rc::new(Self { machine, host, device, orders, asleep, stalled_until })
    }

    pub fn post(&self, change: impl FnOnce(&mut M) + 'static) {
        if self.machine.borrow().is_some() {
            self.orders.borrow_mut().push_back(Box::new(change));
        }
    }

    /// As `Worker::with`.
    pub fn with<T>(&self, world: &World, change: impl FnOnce(&mut M) -> T) -> Option<T> {
        let mut machine = self.machine.borrow_mut();
        let machine = machine.as_mut()?;
        let before = M::served_memory(world, self.host).map(|range| world.fabric().ledger.snapshot(range));
        world.fabric().spent = Duration::ZERO;
        self.orders.take().into_iter().for_each(|order| order(machine));
        let result = change(machine);
        let (now, spent) = (world.now(), world.fabric().spent);
        self.stalled_until.set(self.stalled_until.get().max(now) + spent);
        before.inspect(|before| world.fabric().ledger.check_landings(before));
        self.asleep.set(None);
        M::check(world, self.host, self.device, None);
        Some(result)
    }
}

impl<M: Simulated> Running for Thread<M> {
    fn turn_if_due(&self, world: &World, now: Instant) -> bool {
        let is_calling =
            || self.machine.borrow().as_ref().is_some_and(|machine| machine.is_calling(world, self.device));
        let sleeps_on = |(pace, timer): (Pace, Option<Instant>)| {
            timer.is_none_or(|timer| now < timer)
                && self.orders.borrow().is_empty()
                && (matches!(pace, Pace::Off(_)) || !is_calling())
        };
        if now < self.stalled_until.get() || self.asleep.get().is_some_and(sleeps_on) {
            return false;
        }
        let pace = self.with(world, |machine| machine.turn(now)).expect("a host's present engine runs");
        M::check(world, self.host, self.device, Some(pace));
        if let Pace::Asleep(limit) | Pace::Off(limit) = pace {
            self.asleep.set(Some((pace, limit.map(|limit| now + limit))));
        } else if world.fabric().is_hollow {
            self.stalled_until.set(self.stalled_until.get() + TURN_TIME);
        }
        true
    }

    fn next_timer(&self, now: Instant) -> Option<Instant> {
        let timers = [Some(self.stalled_until.get()), self.asleep.get().and_then(|asleep| asleep.1)];
        timers.into_iter().flatten().filter(|&timer| timer > now).min()
    }

    fn stall(&self, until: Instant) {
        self.stalled_until.set(until);
    }

    fn withdraw(&self, world: &World, selection: Selection, why: &Error) -> Option<Instant> {
        self.with(world, |machine| {
            machine.withdraw(world.now(), selection, why);
            machine.take_flush_deadline()
        })?
    }

    fn has_flushed(&self, world: &World, deadline: Instant) -> bool {
        self.with(world, |machine| machine.has_flushed(world.now(), deadline)).unwrap_or(true)
    }

    fn stop(&self) {
        self.machine.take();
        self.orders.take();
    }
}
