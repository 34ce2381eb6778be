//! Drives a link's state machine: from a caller that is waiting anyway, or else from a thread.
//!
//! A hand-off between threads costs more than a small transfer, so a caller that polls without
//! pause takes the turns itself while the thread naps. The thread takes over when the caller leaves.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{JoinHandle, yield_now};
use std::time::{Duration, Instant};

use super::job::{Job, Selection};
use crate::base::error::{Error, Result, error};
use crate::base::spin::Spin;
use crate::base::sync::lock;
use crate::base::sys::{self, EventFd};
use crate::flow::{DEADLINE_TICK, Flow, PathId, Tracked};

/// How long a machine keeps looking after its last work before it sleeps: a few wake-ups' worth.
pub const LINGER: Duration = Duration::from_micros(100);
/// The longest that work waits for the thread after its caller has left.
const NAP: Duration = Duration::from_millis(1);
/// A caller is attending once it has come back within `VISIT_GAP_NANOS` for `STREAK_NANOS`.
const VISIT_GAP_NANOS: u64 = 60_000;
const STREAK_NANOS: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Moved,
    /// Nothing moved, but wake-ups are not armed.
    Watching,
    /// Nothing will happen until a wake fd turns readable, or this much time passes.
    Asleep(Option<Duration>),
    /// As `Asleep`, but its device has failed, and the wake fds may stay readable for good.
    Off(Option<Duration>),
}

impl Pace {
    pub fn asleep_with(flow: &Flow<Job>) -> Self {
        Self::Asleep((!flow.is_idle()).then_some(DEADLINE_TICK))
    }
}

/// Dropping a machine must stop all its access to user memory before it drops its jobs.
pub trait StateMachine: Send + 'static {
    /// Does a bounded amount of work, and never waits for a peer.
    fn turn(&mut self, now: Instant) -> Pace;

    fn wake_fds(&self) -> Vec<RawFd>;

    /// Ends the selected work with `why`, a write once it is sealed. On return, the machine no longer touches
    /// the work's memory and holds no lease on a closed region.
    fn withdraw(&mut self, now: Instant, selection: Selection, why: &Error);

    /// Whether no write that it has let go of can still land at a Weir peer.
    fn is_sealed(&self) -> bool {
        true
    }
}

/// A machine that takes transfers.
pub trait Carrier: StateMachine {
    fn flow(&mut self) -> &mut Flow<Job>;

    fn enqueue(&mut self, path: PathId, job: Tracked<Job>) {
        self.flow().enqueue(path, job);
    }
}

/// Any worker, as the engine sees it.
pub trait Driven: Send + Sync {
    fn withdraw(&self, selection: Selection, why: &Error);
    /// Ends all work with `why`, and any that is submitted later.
    fn close(&self, why: &Error);
    /// Closes it, waits until its writes are sealed, drops the machine and joins the thread.
    fn stop(&self, why: &Error);
}

/// A worker that takes transfers, as the engine sees it.
pub trait Link: Driven {
    fn submit(&self, path: PathId, job: Tracked<Job>);
    /// Gives up the chosen jobs that have no burst out.
    fn take_jobs(&self, path: PathId, chosen: &dyn Fn(&Tracked<Job>) -> bool) -> Vec<Tracked<Job>>;
    fn has_work(&self, path: PathId) -> bool;
    fn progress_at(&self, path: PathId) -> Option<Instant>;
    /// Takes a turn unless someone else is taking one. Gives whether anything moved.
    fn assist(&self) -> bool;
    /// Keeps the thread at work while a caller sleeps. Each `true` is followed by one `false`.
    fn rely_on_thread(&self, relying: bool);
}

pub struct Worker<M> {
    slot: Mutex<Slot<M>>,
    /// Threads blocked on `slot`. The mutex is not fair, so whoever takes turns makes way for them.
    queued: AtomicUsize,
    event_fd: EventFd,
    attendance: Attendance,
    thread: Mutex<Option<JoinHandle<()>>>,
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

/// Hints only: a wrong answer costs a nap or a wasted turn, so no ordering is needed.
struct Attendance {
    origin: Instant,
    present: AtomicUsize,
    sleepers: AtomicUsize,
    first_seen: AtomicU64,
    last_seen: AtomicU64,
}

impl Attendance {
    fn nanos(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.origin).as_nanos() as u64
    }

    fn visit<T>(&self, stay: impl FnOnce(Instant) -> T) -> T {
        let now = Instant::now();
        if self.present.fetch_add(1, Relaxed) == 0
            && self.nanos(now) > self.last_seen.load(Relaxed) + VISIT_GAP_NANOS
        {
            self.first_seen.store(self.nanos(now), Relaxed);
        }
        let result = stay(now);
        self.last_seen.store(self.nanos(Instant::now()), Relaxed);
        self.present.fetch_sub(1, Relaxed);
        result
    }

    fn is_attended(&self, now: Instant) -> bool {
        let (now, last_seen) = (self.nanos(now), self.last_seen.load(Relaxed));
        self.sleepers.load(Relaxed) == 0
            && (self.present.load(Relaxed) > 0 || now < last_seen + VISIT_GAP_NANOS)
            && last_seen > self.first_seen.load(Relaxed) + STREAK_NANOS
    }
}

impl<M: StateMachine> Slot<M> {
    /// A panic leaves the machine's books in doubt, so it stops the machine and fails its work.
    fn apply<T>(&mut self, change: impl FnOnce(&mut M) -> T) -> Result<T> {
        let machine = self.machine.as_mut().map_err(|why| why.clone())?;
        catch_unwind(AssertUnwindSafe(|| change(machine))).map_err(|_| {
            let why = error!(
                Internal,
                "a link stopped after a fault in Weir; please report it, and recreate the engine"
            );
            log::error!("{why}");
            self.machine = Err(why.clone());
            why
        })
    }
}

impl<M: StateMachine> Worker<M> {
    /// It has no thread yet, so `start` comes before it is given work.
    pub fn new(name: &'static str, machine: M) -> std::io::Result<Arc<Self>> {
        let (present, sleepers, first_seen, last_seen) = Default::default();
        Ok(Arc::new(Self {
            slot: Mutex::new(Slot { machine: Ok(machine), thread_asleep: false, closed: None }),
            queued: AtomicUsize::new(0),
            event_fd: EventFd::new()?,
            attendance: Attendance { origin: Instant::now(), present, sleepers, first_seen, last_seen },
            thread: Mutex::default(),
            name,
            cpus: OnceLock::new(),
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
        }
        Ok(())
    }

    fn run(&self) {
        let Ok(wake_fds) = &lock(&self.slot).apply(|machine| machine.wake_fds()) else { return };
        let mut spin = Spin::default();
        loop {
            let began = Instant::now();
            if self.attendance.is_attended(began) {
                self.event_fd.wait(&[], Some(NAP));
                continue;
            }
            while self.queued.load(Relaxed) > 0 && began.elapsed() < NAP {
                yield_now();
            }
            let mut slot = lock(&self.slot);
            let Ok(pace) = slot.apply(|machine| machine.turn(Instant::now())) else { return };
            slot.thread_asleep = matches!(pace, Pace::Asleep(_) | Pace::Off(_));
            drop(slot);
            match pace {
                Pace::Moved => {}
                Pace::Watching => spin.pause(),
                Pace::Asleep(limit) => self.event_fd.wait(wake_fds, limit),
                Pace::Off(limit) => self.event_fd.wait(&[], limit),
            }
        }
    }

    fn change<T>(&self, slot: &mut Slot<M>, change: impl FnOnce(&mut M) -> T) -> Result<T> {
        let result = slot.apply(change);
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

    /// Changes the machine between two turns. Fails only if it has been closed, or has stopped.
    pub fn with<T>(&self, change: impl FnOnce(&mut M) -> T) -> Result<T> {
        let mut slot = self.lock_between_turns();
        slot.closed.clone().map_or_else(|| self.change(&mut slot, change), Err)
    }
}

impl<M: StateMachine> Driven for Worker<M> {
    fn withdraw(&self, selection: Selection, why: &Error) {
        // A machine that has been closed has nothing left to withdraw.
        let _ = self.with(|machine| machine.withdraw(Instant::now(), selection, why));
    }

    fn close(&self, why: &Error) {
        let mut slot = self.lock_between_turns();
        let _ = self.change(&mut slot, |machine| machine.withdraw(Instant::now(), Selection::All, why));
        slot.closed = Some(why.clone());
    }

    fn stop(&self, why: &Error) {
        self.close(why);
        self.rely_on_thread_now();
        while self.lock_between_turns().apply(|machine| machine.is_sealed()) == Ok(false) {
            std::thread::sleep(NAP);
        }
        self.lock_between_turns().machine = Err(why.clone());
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
    fn submit(&self, path: PathId, job: Tracked<Job>) {
        let mut job = Some(job);
        let result = self.with(|machine| machine.enqueue(path, job.take().expect("this runs once")));
        if let (Err(why), Some(mut job)) = (result, job) {
            job.abandon(&why, |_, _| true);
        }
    }

    fn take_jobs(&self, path: PathId, chosen: &dyn Fn(&Tracked<Job>) -> bool) -> Vec<Tracked<Job>> {
        self.with(|machine| machine.flow().take_jobs(path, chosen)).unwrap_or_default()
    }

    fn has_work(&self, path: PathId) -> bool {
        self.with(|machine| machine.flow().has_work(path)).unwrap_or(false)
    }

    fn progress_at(&self, path: PathId) -> Option<Instant> {
        self.with(|machine| machine.flow().progress_at(path)).ok()?
    }

    fn assist(&self) -> bool {
        self.attendance.visit(|now| {
            let slot = (self.queued.load(Relaxed) == 0).then(|| self.slot.try_lock().ok()).flatten();
            slot.is_some_and(|mut slot| {
                self.change(&mut slot, |machine| machine.turn(now)) == Ok(Pace::Moved)
            })
        })
    }

    fn rely_on_thread(&self, relying: bool) {
        if relying {
            self.rely_on_thread_now();
        } else {
            self.attendance.sleepers.fetch_sub(1, Relaxed);
        }
    }
}
