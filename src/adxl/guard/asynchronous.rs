//! `TransferAsync`: one piece after another through the vendor's own asynchronous calls.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::background::Polled;
use super::credits::Claim;
use super::state::{Core, DISCONNECT_TIMEOUT};
use super::vendor::{State, TIMEOUT};
use crate::adxl::requests::Request;
use crate::adxl::{Descriptor, Failure, Outcome};
use crate::base::allocation;
use crate::base::error::{Error, error};
use crate::base::sync::lock;
use crate::memory::Lease;
use crate::wire::Op;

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

/// # Safety
/// As for `Adxl::start`.
pub(super) unsafe fn start(
    core: &Arc<Core>,
    peer: Arc<str>,
    op: Op,
    all: &[Descriptor],
) -> Outcome<Arc<dyn Request>> {
    core.disconnect_stranded(&peer, Instant::now() + DISCONNECT_TIMEOUT);
    let work = Work {
        leases: core.lease(&peer, all, None)?,
        descriptors: allocation::copy(all)?,
        completed: 0,
        claim: core.credits.ask(&peer, all.len()),
        posted: None,
        moved_at: Instant::now(),
        progress: core.pieces_completed.load(Relaxed),
    };
    let job = Arc::new(Job {
        core: core.clone(),
        peer,
        op,
        work: Mutex::new(Some(work)),
        outcome: OnceLock::new(),
    });
    // On the caller's thread, so that a slow connection holds up nobody else, and a refusal comes at once.
    job.advance();
    core.background.add(core.context, job.clone()).unwrap_or_else(|why| job.cancel(&why));
    if let Some(Err(failure)) = job.outcome() {
        core.disconnect_stranded(&job.peer, Instant::now() + DISCONNECT_TIMEOUT);
        return Err(failure);
    }
    Ok(job)
}

impl Job {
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

impl Polled for Job {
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

    fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    fn cancel_if_posted(&self, peer: &str) {
        if *self.peer != *peer {
            return;
        }
        let mut slot = lock(&self.work);
        if slot.as_ref().is_some_and(|work| work.posted.is_some()) {
            self.end(&mut slot, Err(error!(Cancelled, "a Disconnect closed its link").into()));
        }
    }
}
