//! Drives a link's state machine: from a caller that is waiting anyway, or else from a thread.
//!
//! A hand-off between threads costs more than a small transfer, so a caller that polls without
//! pause takes the turns itself while the thread naps. The thread takes over when the caller leaves.
//!
//! Only a caller that withdraws or fences waits for a turn to end. Everyone else leaves an order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{JoinHandle, sleep, yield_now};
use std::time::{Duration, Instant};

use super::attendance::Attendance;
use super::job::Selection;
use super::machine::{Carrier, Command, Pace, StateMachine};
use super::orders::{Order, Orders};
use crate::base::error::{Error, Result, error};
use crate::base::promise::Promise;
use crate::base::spin::Spin;
use crate::base::sync::lock;
use crate::base::sys::{self, EventFd};
use crate::flow::PathId;

/// The longest that work waits for the thread after its caller has left.
const NAP: Duration = Duration::from_millis(1);
/// About what a NIC takes to flush a queue pair.
const FLUSH_PAUSE: Duration = Duration::from_micros(50);
/// Before one turn, so that a flood of them does not stop the bytes.
const TURN_ORDERS: usize = 64;

/// Any worker, as the engine sees it.
pub trait Driven: Send + Sync {
    /// Gives what to pass to `await_flushes`, if the work's memory is still in a NIC.
    #[must_use]
    fn withdraw(&self, selection: Selection, why: &Error) -> Option<Instant>;
    /// Fails if a device has hung, which may then still reach that memory.
    fn await_flushes(&self, deadline: Instant) -> Result<()>;
    /// Begins to end all work with `why`, and any that is submitted later.
    fn close(&self, why: &Error);
    /// Closes it, waits until its writes are sealed, drops the machine and joins the thread.
    fn stop(&self, why: &Error);
}

/// A worker that takes jobs, as the engine sees it.
pub trait Link: Driven {
    /// Never waits.
    fn give(&self, path: PathId, command: Command);
    fn progress_at(&self, path: PathId) -> Option<Instant>;
    /// Takes a turn unless someone else is taking one. Gives whether anything moved.
    fn assist(&self) -> bool;
    /// After a submit: `assist`, unless the job can leave with later ones.
    fn set_off(&self);
    /// Keeps the thread at work while a caller sleeps. Each `true` is followed by one `false`.
    fn rely_on_thread(&self, relying: bool);
}

pub struct Worker<M> {
    slot: Mutex<Slot<M>>,
    /// Threads blocked on `slot`. The mutex is not fair, so whoever takes turns makes way for them.
    queued: AtomicUsize,
    orders: Orders<M>,
    /// Orders for handshakes. Each can take a NIC milliseconds, and no withdrawal needs them to have run.
    conversations: Orders<M>,
    event_fd: EventFd,
    attendance: Attendance,
    thread: Mutex<Option<JoinHandle<()>>>,
    has_thread: AtomicBool,
    /// As of the last order that ran at once. It is a hint, because some turn is sure to come.
    needs_turn: AtomicBool,
    name: &'static str,
    /// Those near its device.
    cpus: OnceLock<Vec<usize>>,
}

struct Slot<M> {
    /// Why it stopped, once it has.
    machine: Result<M>,
    /// The thread sleeps on what the machine armed, so anyone who changes the machine must ring.
    thread_asleep: bool,
    /// Why it takes no more work, while it waits for its seals.
    closed: Option<Error>,
}

fn fault() -> Error {
    error!(Internal, "a link stopped after a fault in Weir; please report it, and recreate the engine")
}

/// What a machine owes a task. If it is dropped instead, the task gets an error.
pub struct Answer<T: Clone>(Promise<Result<T>>);

impl<T: Clone> Default for Answer<T> {
    fn default() -> Self {
        Self(Promise::default())
    }
}

impl<T: Clone> Answer<T> {
    pub fn promise(&self) -> Promise<Result<T>> {
        self.0.clone()
    }

    pub fn give(self, answer: Result<T>) {
        self.0.set(answer);
    }
}

impl<T: Clone> Drop for Answer<T> {
    fn drop(&mut self) {
        if !self.0.is_set() {
            self.0.set(Err(fault()));
        }
    }
}

impl<M: StateMachine> Worker<M> {
    /// It has no thread yet, so `start` comes before it is given work.
    pub fn new(name: &'static str, machine: M) -> std::io::Result<Arc<Self>> {
        let (queued, orders, conversations, attendance, thread, has_thread, cpus) = Default::default();
        let slot = Mutex::new(Slot { machine: Ok(machine), thread_asleep: false, closed: None });
        let event_fd = EventFd::new()?;
        Ok(Arc::new(Self {
            slot,
            queued,
            orders,
            conversations,
            event_fd,
            attendance,
            thread,
            has_thread,
            needs_turn: true.into(),
            name,
            cpus,
        }))
    }

    /// Starts the thread, unless it runs. A thread inherits its starter's CPUs, so this is for the control thread,
    /// and not for a caller that may be tied to one core.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            let worker = self.clone();
            let started = sys::spawn_thread(self.name, move || worker.run())
                .map_err(|why| error!(Internal, "cannot start a thread: {why}; check `ulimit -u`"))?;
            if let Some((cpus, Err(why))) = self.cpus.get().map(|cpus| (cpus, sys::keep_on(&started, cpus))) {
                log::info!("cannot keep a thread on CPUs {cpus:?}: {why}");
            }
            *thread = Some(started);
            self.has_thread.store(true, Relaxed);
        }
        Ok(())
    }

    fn run(&self) {
        let mut spin = Spin::default();
        loop {
            let began = Instant::now();
            let has_orders = self.has_orders();
            if !has_orders && self.attendance.is_attended(began) {
                self.event_fd.wait(&[], Some(NAP));
                continue;
            }
            while self.queued.load(Relaxed) > 0 && began.elapsed() < NAP {
                yield_now();
            }
            // Callers that poll would otherwise take the lock again and again.
            let mut slot = if has_orders { self.lock_between_turns() } else { lock(&self.slot) };
            let turn = |machine: &mut M| {
                self.orders.run(machine, TURN_ORDERS, false);
                // After the others, which may be older.
                self.conversations.run(machine, usize::from(self.orders.is_empty()), false);
                let pace = machine.turn(Instant::now());
                // They change when a rail gets another device.
                (pace, if matches!(pace, Pace::Asleep(_)) { machine.wake_fds() } else { Vec::new() })
            };
            let Ok((pace, wake_fds)) = self.apply(&mut slot, turn) else { return };
            slot.thread_asleep = matches!(pace, Pace::Asleep(_) | Pace::Off(_));
            drop(slot);
            match pace {
                _ if self.has_orders() => {}
                Pace::Moved => {}
                Pace::Watching => spin.pause(),
                Pace::Asleep(limit) | Pace::Off(limit) => self.event_fd.wait(&wake_fds, limit),
            }
        }
    }

    fn has_orders(&self) -> bool {
        !self.orders.is_empty() || !self.conversations.is_empty()
    }

    fn close_orders(&self, why: &Error) {
        self.orders.close(why);
        self.conversations.close(why);
    }

    /// A panic leaves the machine's books in doubt, so it stops the machine and fails its work.
    fn apply<T>(&self, slot: &mut Slot<M>, change: impl FnOnce(&mut M) -> T) -> Result<T> {
        let machine = slot.machine.as_mut().map_err(|why| why.clone())?;
        catch_unwind(AssertUnwindSafe(|| change(machine))).map_err(|_| {
            log::error!("{}", fault());
            slot.machine = Err(fault());
            self.close_orders(&fault());
            fault()
        })
    }

    fn change<T>(&self, slot: &mut Slot<M>, change: impl FnOnce(&mut M) -> T) -> Result<T> {
        let result = self.apply(slot, change);
        if std::mem::take(&mut slot.thread_asleep) {
            self.event_fd.ring();
        }
        result
    }

    fn lock_between_turns(&self) -> MutexGuard<'_, Slot<M>> {
        self.queued.fetch_add(1, Relaxed);
        let slot = lock(&self.slot);
        self.queued.fetch_sub(1, Relaxed);
        slot
    }

    /// Waits for the turn to end, and runs the orders that have been given by then.
    fn catch_up(&self) -> MutexGuard<'_, Slot<M>> {
        let mut slot = self.lock_between_turns();
        if let count @ 1.. = self.orders.len() {
            let _ = self.change(&mut slot, |machine| self.orders.run(machine, count, false));
        }
        slot
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, Slot<M>>> {
        (self.queued.load(Relaxed) == 0).then(|| self.slot.try_lock().ok()).flatten()
    }

    /// Changes the machine between two turns, so never on the control thread. Fails only if it has been closed,
    /// or has stopped.
    pub fn with<T>(&self, change: impl FnOnce(&mut M) -> T) -> Result<T> {
        let mut slot = self.catch_up();
        slot.closed.clone().map_or_else(|| self.change(&mut slot, change), Err)
    }

    /// Runs after every earlier order. A quick one runs at once if the machine is free.
    fn order(&self, is_quick: bool, run: impl FnOnce(Result<&mut M>) + Send + 'static) {
        let is_open = |slot: &MutexGuard<Slot<M>>| slot.closed.is_none() && slot.machine.is_ok();
        let free = (is_quick && self.orders.is_empty()).then(|| self.try_lock()).flatten();
        if let Some(mut slot) = free.filter(is_open) {
            let _ = self.change(&mut slot, |machine| {
                run(Ok(machine));
                self.needs_turn.store(machine.needs_turn(), Relaxed);
            });
        } else {
            self.queue(&self.orders, Order { is_quick, run: Box::new(run) });
        }
    }

    fn queue(&self, orders: &Orders<M>, order: Order<M>) {
        if orders.push(order) {
            self.event_fd.ring();
        }
        if !self.has_thread.load(Relaxed) {
            // It has no path yet, so no turn is slow.
            let _ = self.change(&mut self.catch_up(), |machine| orders.run(machine, usize::MAX, false));
        }
    }

    /// Has the thread change the machine soon, unless that stops first.
    pub fn post(&self, change: impl FnOnce(&mut M) + Send + 'static) {
        self.order(false, move |machine| _ = machine.map(change));
    }

    /// For a step of a handshake. Later orders, and withdrawals, may overtake it.
    pub fn ask<T: Clone + Send + 'static>(
        &self,
        question: impl FnOnce(&mut M) -> T + Send + 'static,
    ) -> Promise<Result<T>> {
        let answer = Answer::default();
        let promise = answer.promise();
        let run = Box::new(move |machine: Result<&mut M>| answer.give(machine.map(question)));
        self.queue(&self.conversations, Order { is_quick: false, run });
        promise
    }

    /// Waits until `is_done` or the machine has stopped. Fails if its device hangs.
    pub fn await_device(&self, is_done: impl Fn(&mut M, Instant) -> bool) -> Result<()> {
        let look = |machine: &mut M| {
            (!is_done(machine, Instant::now())).then(|| machine.check_device(Instant::now()))
        };
        loop {
            let Ok(Some(device)) = self.change(&mut self.catch_up(), look) else { return Ok(()) };
            device?;
            sleep(FLUSH_PAUSE);
        }
    }

    /// For a change that takes no longer than a turn. It is given the machine, or why that has stopped.
    pub fn soon(&self, change: impl FnOnce(Result<&mut M>) + Send + 'static) {
        self.order(true, change);
    }
}

impl<M: StateMachine> Driven for Worker<M> {
    fn withdraw(&self, selection: Selection, why: &Error) -> Option<Instant> {
        let withdraw = |machine: &mut M| {
            machine.withdraw(Instant::now(), selection, why);
            machine.take_flush_deadline()
        };
        // A machine that has stopped has nothing left to withdraw.
        self.change(&mut self.catch_up(), withdraw).ok()?
    }

    fn await_flushes(&self, deadline: Instant) -> Result<()> {
        self.await_device(|machine, now| machine.has_flushed(now, deadline))
    }

    fn close(&self, why: &Error) {
        let mut slot = self.catch_up();
        self.close_orders(why);
        let _ = self.change(&mut slot, |machine| machine.withdraw(Instant::now(), Selection::All, why));
        slot.closed = Some(why.clone());
    }

    fn stop(&self, why: &Error) {
        self.close(why);
        self.rely_on_thread_now();
        while self.apply(&mut self.catch_up(), |machine| machine.is_sealed()) == Ok(false) {
            sleep(NAP);
        }
        self.catch_up().machine = Err(why.clone());
        self.event_fd.ring();
        if let Some(thread) = lock(&self.thread).take() {
            let _ = thread.join();
        }
    }
}

impl<M> Worker<M> {
    /// Keeps the thread near its device, as far as the host program allows. It comes before `start`.
    pub fn keep_on(&self, cpus: &[usize]) {
        self.cpus.get_or_init(|| cpus.to_vec());
    }

    fn rely_on_thread_now(&self) {
        self.attendance.sleepers.fetch_add(1, Relaxed);
        self.event_fd.ring();
    }
}

impl<M: Carrier> Link for Worker<M> {
    fn give(&self, path: PathId, command: Command) {
        self.order(matches!(command, Command::Submit(_)), move |machine| match machine {
            Ok(machine) => command.perform(machine, path, Instant::now),
            Err(why) => command.fail(&why),
        });
    }

    fn progress_at(&self, path: PathId) -> Option<Instant> {
        self.with(|machine| machine.progress_at(path)).ok()?
    }

    fn assist(&self) -> bool {
        self.attendance.visit(|now| {
            let turn = |machine: &mut M| {
                self.orders.run(machine, TURN_ORDERS, true);
                machine.turn(now)
            };
            self.try_lock().is_some_and(|mut slot| self.change(&mut slot, turn) == Ok(Pace::Moved))
        })
    }

    fn set_off(&self) {
        if self.needs_turn.load(Relaxed) || !self.orders.is_empty() {
            self.assist();
        }
    }

    fn rely_on_thread(&self, relying: bool) {
        if relying {
            self.rely_on_thread_now();
        } else {
            self.attendance.sleepers.fetch_sub(1, Relaxed);
        }
    }
}
