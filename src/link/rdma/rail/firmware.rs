//! The thread that makes a NIC's slow calls, so that its rail never waits for one.
//!
//! Making, changing or destroying a queue pair takes a firmware command or two, of about a millisecond each. A device
//! that has hung may not answer for minutes.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::thread::JoinHandle;

use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::base::sys;
use crate::flow::PathId;

/// Commands run one at a time, by rank and then in order. So a path's new queue pairs are made only once its old ones
/// are destroyed, and peers that arrive together are connected one by one.
#[derive(Clone, Copy)]
pub enum Rank {
    /// Work or a fence waits for it.
    Urgent,
    Destroy,
    Connect,
    Create,
}

/// The path and the attempt that a command is for.
pub type Subject = (PathId, u64);

pub enum Done {
    Created(Subject, Result<u32>),
    Connected(Subject, Result<()>),
    Failed(Subject, Result<()>),
    Destroyed(PathId, Result<()>),
    PortRead { is_active: bool },
}

type Call = Box<dyn FnOnce() -> Done + Send>;

pub struct Firmware {
    queues: Mutex<Queues>,
    has_work: Condvar,
    rail: Waker,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Queues {
    /// By rank. A path has at most one command for each of its queue pairs in each.
    waiting: [VecDeque<(Subject, Call)>; 4],
    is_running: bool,
    done: Vec<std::thread::Result<Done>>,
    has_stopped: bool,
}

impl Queues {
    fn begin(&mut self) -> Option<Call> {
        let (_, call) = self.waiting.iter_mut().find_map(VecDeque::pop_front)?;
        self.is_running = true;
        Some(call)
    }
}

impl Firmware {
    pub(super) fn new(rail: Waker) -> Arc<Self> {
        let (queues, has_work, thread) = Default::default();
        Arc::new(Self { queues, has_work, rail, thread })
    }

    /// Starts the thread, unless it runs.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        let (mut thread, this) = (lock(&self.thread), self.clone());
        if thread.is_none() && !lock(&self.queues).has_stopped {
            let started = sys::spawn_thread("weir-firmware", move || this.run());
            *thread = Some(
                started.map_err(|why| error!(Internal, "cannot start a thread: {why}; check `ulimit -u`"))?,
            );
        }
        Ok(())
    }

    fn run(&self) {
        let mut queues = lock(&self.queues);
        while !queues.has_stopped {
            queues = match queues.begin() {
                Some(call) => {
                    drop(queues);
                    self.finish(catch_unwind(AssertUnwindSafe(call)));
                    lock(&self.queues)
                }
                None => self.has_work.wait(queues).unwrap_or_else(|poisoned| poisoned.into_inner()),
            };
        }
    }

    /// For a simulation, in place of the thread. `finish` follows.
    #[cfg(test)]
    pub fn begin(&self) -> Option<Call> {
        lock(&self.queues).begin()
    }

    pub fn finish(&self, done: std::thread::Result<Done>) {
        let mut queues = lock(&self.queues);
        queues.is_running = false;
        queues.done.push(done);
        drop(queues);
        self.rail.wake_by_ref();
    }

    pub(super) fn order(&self, rank: Rank, subject: Subject, call: impl FnOnce() -> Done + Send + 'static) {
        lock(&self.queues).waiting[rank as usize].push_back((subject, Box::new(call)));
        self.has_work.notify_one();
    }

    /// Drops the commands that would make or connect its queue pairs, but for one that has begun.
    pub(super) fn cancel(&self, subject: Subject) {
        let waiting = &mut lock(&self.queues).waiting[Rank::Connect as usize..];
        waiting.iter_mut().for_each(|queue| queue.retain(|order| order.0 != subject));
    }

    /// Has the path's old queue pairs destroyed ahead of those that nobody waits for.
    pub(super) fn hurry(&self, path: PathId) {
        let [urgent, destroy, ..] = &mut lock(&self.queues).waiting;
        let its: VecDeque<_>;
        (its, *destroy) = std::mem::take(destroy).into_iter().partition(|order| order.0.0 == path);
        urgent.extend(its);
    }

    /// A panic in a command goes on here, and so stops the rail.
    pub(super) fn take_done(&self) -> Vec<Done> {
        let done = std::mem::take(&mut lock(&self.queues).done);
        done.into_iter().map(|done| done.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    }

    pub(super) fn is_idle(&self) -> bool {
        let queues = lock(&self.queues);
        !queues.is_running && queues.done.is_empty() && queues.waiting.iter().all(VecDeque::is_empty)
    }

    /// Waits for the command that has begun, and drops the others.
    pub(super) fn stop(&self) {
        let stopped = Queues { has_stopped: true, ..Queues::default() };
        *lock(&self.queues) = stopped;
        self.has_work.notify_one();
        if let Some(thread) = lock(&self.thread).take() {
            let _ = thread.join();
        }
    }
}
