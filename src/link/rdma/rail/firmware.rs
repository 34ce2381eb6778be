//! The thread that makes a NIC's slow calls, so that its rail never waits for one.
//!
//! Making, changing or destroying a queue pair takes a firmware command or two, of about a millisecond each. A device
//! that has hung may not answer for minutes.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::base::sys;
use crate::flow::PathId;

/// A command that lasts longer has hung. The rest of unregistering's second is for releasing the region.
const COMMAND_TIME: Duration = Duration::from_millis(400);
/// Connecting may wait a second for the kernel to find a route.
const CONNECT_TIME: Duration = Duration::from_secs(2);
/// A longer gap between two looks counts as this, because the whole process may have been stopped.
const LOOK_TIME_MAX: Duration = Duration::from_millis(20);

/// Commands run one at a time, by rank and then in order. So a path's new queue pairs are made only once its old ones
/// are destroyed, and peers that arrive together are connected one by one.
#[derive(Clone, Copy)]
pub enum Rank {
    /// Work waits for it.
    Urgent,
    /// A fence or a registration waits for it, and perhaps for hundreds more.
    CutOff,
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
    Destroyed(PathId, u32, Result<()>),
    /// Those that still cannot be destroyed.
    StillStuck(Vec<u32>),
    PortRead {
        is_active: bool,
    },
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
    waiting: [VecDeque<(Subject, Call)>; 5],
    running: Option<Running>,
    done: Vec<std::thread::Result<Done>>,
    has_stopped: bool,
}

struct Running {
    time_left: Duration,
    seen_at: Option<Instant>,
}

impl Queues {
    fn begin(&mut self) -> Option<Call> {
        let rank = self.waiting.iter().position(|queue| !queue.is_empty())?;
        let (_, call) = self.waiting[rank].pop_front()?;
        let time_left = if rank == Rank::Connect as usize { CONNECT_TIME } else { COMMAND_TIME };
        self.running = Some(Running { time_left, seen_at: None });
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
        queues.running = None;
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
    pub(super) fn hurry(&self, path: PathId, rank: Rank) {
        let waiting = &mut lock(&self.queues).waiting;
        for lower in rank as usize + 1..=Rank::Destroy as usize {
            let its: VecDeque<_>;
            (its, waiting[lower]) =
                std::mem::take(&mut waiting[lower]).into_iter().partition(|order| order.0.0 == path);
            waiting[rank as usize].extend(its);
        }
    }

    /// For a caller that waits, and keeps asking.
    pub(super) fn has_hung(&self, now: Instant) -> bool {
        lock(&self.queues).running.as_mut().is_some_and(|Running { time_left, seen_at }| {
            let gap = now.saturating_duration_since(seen_at.replace(now).unwrap_or(now));
            *time_left = time_left.saturating_sub(gap.min(LOOK_TIME_MAX));
            time_left.is_zero()
        })
    }

    /// A panic in a command goes on here, and so stops the rail.
    pub(super) fn take_done(&self) -> Vec<Done> {
        let done = std::mem::take(&mut lock(&self.queues).done);
        done.into_iter().map(|done| done.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    }

    pub(super) fn is_idle(&self) -> bool {
        let queues = lock(&self.queues);
        queues.running.is_none() && queues.done.is_empty() && queues.waiting.iter().all(VecDeque::is_empty)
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
