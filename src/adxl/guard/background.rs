//! `TransferAsync`: one piece after another through the vendor's own asynchronous calls.
//!
//! The vendor can only be polled, so one thread does that while any request is unfinished.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::credits::Claim;
use super::vendor::{State, TIMEOUT};
use super::{Core, DISCONNECT_TIMEOUT, finalized};
use crate::adxl::requests::Request;
use crate::adxl::{Descriptor, Failure, Outcome};
use crate::base::allocation;
use crate::base::error::{Error, error};
use crate::base::sync::{lock, wait_while};
use crate::memory::Lease;
use crate::wire::Op;

/// The pause after a round in which nothing changed doubles between these.
const PAUSE_MIN: Duration = Duration::from_micros(20);
const PAUSE_MAX: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Background {
    queue: Mutex<Queue>,
    filled: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: Vec<Arc<Job>>,
    thread: Option<JoinHandle<()>>,
    is_closed: bool,
}

struct Job {
    core: Arc<Core>,
    peer: Arc<str>,
    op: Op,
    /// `None` once there is an outcome.
    work: Mutex<Option<Work>>,
    outcome: OnceLock<Outcome>,
}

struct Work {
    descriptors: Vec<Descriptor>,
    completed: usize,
    leases: Arc<[Lease]>,
    claim: Claim,
    /// The vendor's handle for the piece that is out, and its size.
    posted: Option<(usize, usize)>,
    moved_at: Instant,
    /// The guard's progress when this last looked, while it waits for credits.
    progress: u64,
}

impl Core {
    /// # Safety
    /// As for `Adxl::start`.
    pub(super) unsafe fn start(
        self: &Arc<Self>,
        peer: Arc<str>,
        op: Op,
        all: &[Descriptor],
    ) -> Outcome<Arc<dyn Request>> {
        self.mend(&peer, Instant::now() + DISCONNECT_TIMEOUT);
        let work = Work {
            leases: self.lease(&peer, all, None)?,
            descriptors: allocation::copy(all)?,
            completed: 0,
            claim: self.credits.ask(&peer, all.len()),
            posted: None,
            moved_at: Instant::now(),
            progress: self.pieces_completed.load(Relaxed),
        };
        let job = Arc::new(Job {
            core: self.clone(),
            peer,
            op,
            work: Mutex::new(Some(work)),
            outcome: OnceLock::new(),
        });
        // On the caller's thread, so that a slow connection holds up nobody else, and a refusal comes at once.
        job.advance();
        self.background.add(self, &job).unwrap_or_else(|why| job.cancel(&why));
        if let Some(Err(failure)) = job.outcome() {
            self.mend(&job.peer, Instant::now() + DISCONNECT_TIMEOUT);
            return Err(failure);
        }
        Ok(job)
    }
}

impl Background {
    fn add(&self, core: &Arc<Core>, job: &Arc<Job>) -> Result<(), Error> {
        let mut queue = lock(&self.queue);
        if queue.is_closed {
            return Err(finalized());
        } else if queue.thread.is_none() {
            let core = core.clone();
            let thread = crate::base::sys::spawn_thread("weir-guard", move || {
                if let Err(why) = core.context.run(|| core.background.run()) {
                    // The vendor's own refusals then end the requests.
                    log::warn!("the guard's thread has no context: {why}");
                    core.background.run();
                }
            });
            queue.thread = Some(thread.map_err(|why| error!(Internal, "cannot start a thread: {why}"))?);
        }
        queue.jobs.push(job.clone());
        self.filled.notify_one();
        Ok(())
    }

    fn run(&self) {
        let mut pause = Duration::ZERO;
        loop {
            let mut queue = lock(&self.queue);
            queue.jobs.retain(|job| job.outcome.get().is_none());
            if !pause.is_zero() {
                let known = queue.jobs.len();
                let is_same = |queue: &mut Queue| queue.jobs.len() == known && !queue.is_closed;
                queue = wait_while(&self.filled, queue, (known > 0).then(|| Instant::now() + pause), is_same);
                if queue.jobs.len() != known {
                    pause = Duration::ZERO;
                }
            }
            if queue.is_closed {
                return;
            }
            let jobs = queue.jobs.clone();
            drop(queue);
            let changed = jobs.iter().filter(|job| job.advance()).count();
            pause = if changed > 0 { Duration::ZERO } else { (pause * 2).clamp(PAUSE_MIN, PAUSE_MAX) };
        }
    }

    /// Fails the requests to `peer` that have a piece inside the vendor.
    pub fn cancel_posted(&self, peer: &str) {
        let jobs = lock(&self.queue).jobs.clone();
        for job in jobs.iter().filter(|job| *job.peer == *peer) {
            let mut slot = lock(&job.work);
            if slot.as_ref().is_some_and(|work| work.posted.is_some()) {
                job.end(&mut slot, Err(error!(Cancelled, "a Disconnect closed its link").into()));
            }
        }
    }

    pub fn stop(&self) {
        let closed = Queue { is_closed: true, ..Queue::default() };
        let Queue { jobs, thread, .. } = std::mem::replace(&mut *lock(&self.queue), closed);
        self.filled.notify_one();
        let _ = thread.map(JoinHandle::join);
        jobs.iter().for_each(|job| job.cancel(&finalized()));
    }
}

impl Job {
    /// Takes one step if it can, and says whether it did.
    fn advance(&self) -> bool {
        let mut slot = lock(&self.work);
        let Some(work) = slot.as_mut() else { return false };
        let stepped = match work.posted {
            _ if work.descriptors.is_empty() => Ok(true),
            None => self.post(work),
            Some((request, count)) => self.collect(work, request, count),
        };
        match stepped {
            Ok(changed) if work.completed < work.descriptors.len() => return changed,
            ended => self.end(&mut slot, ended.map(drop)),
        }
        true
    }

    fn post(&self, work: &mut Work) -> Outcome<bool> {
        let core = &self.core;
        let Some(count) = work.claim.granted() else {
            // Queueing behind work that moves is no lack of progress.
            let earlier = std::mem::replace(&mut work.progress, core.pieces_completed.load(Relaxed));
            if earlier != work.progress {
                work.moved_at = Instant::now();
            }
            return if work.moved_at.elapsed() < core.timeout { Ok(false) } else { Err(core.out_of_time()) };
        };
        let piece = &work.descriptors[work.completed..][..count];
        // SAFETY: only `start` makes work, and its caller lends the memory until the job has an outcome.
        let request =
            core.call("TransferAsync", |vendor| unsafe { vendor.start(&self.peer, self.op, piece) })?;
        (work.posted, work.moved_at) = (Some((request, count)), Instant::now());
        Ok(true)
    }

    fn collect(&self, work: &mut Work, request: usize, count: usize) -> Outcome<bool> {
        let core = &self.core;
        // SAFETY: `post` got the handle, and it is forgotten with its last state.
        match core.call("GetTransferStatus", |vendor| unsafe { vendor.poll(request) })? {
            State::Waiting if work.moved_at.elapsed() < core.timeout => Ok(false),
            State::Waiting => Err(error!(
                Timeout,
                "the vendor made no progress for {:?} (MC_TRANSFER_TIMEOUT)", core.timeout
            )
            .into()),
            State::TimedOut => {
                Err(error!(Timeout, "the vendor timed the request out; see CANN's log").into())
            }
            State::Failed => {
                work.posted = None;
                Err(error!(Device, "the vendor failed the request; see CANN's log").into())
            }
            State::Completed => {
                core.note_progress(&self.peer);
                (work.posted, work.moved_at) = (None, Instant::now());
                work.completed += count;
                if work.completed < work.descriptors.len() {
                    work.claim.renew(&self.peer, work.descriptors.len() - work.completed);
                }
                Ok(true)
            }
        }
    }

    fn end(&self, slot: &mut Option<Work>, outcome: Outcome) {
        let Some(Work { descriptors, completed, leases, claim, posted, .. }) = slot.take() else { return };
        if posted.is_some() || outcome.as_ref().is_err_and(|failure| failure.vendor_status == Some(TIMEOUT)) {
            self.core.strand(&self.peer, claim, &leases);
        }
        let (left, all) = (descriptors.len() - completed, descriptors.len());
        let explain = |failure: Failure| {
            failure.context(format_args!("{left} of {all} descriptors to {} are left", self.peer))
        };
        let _ = self.outcome.set(outcome.map_err(explain));
    }
}

impl Request for Job {
    fn outcome(&self) -> Option<Outcome> {
        self.outcome.get().cloned()
    }

    fn cancel(&self, why: &Error) {
        self.end(&mut lock(&self.work), Err(why.clone().into()));
    }
}
