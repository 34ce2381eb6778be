//! The one interface of all links. A worker drives it, and so can a simulation.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::failures::locally_unregistered;
use super::job::{Job, Selection};
use super::path::{Listener, PathEvent, Pick, Picker};
use crate::base::error::{Error, Result};
use crate::directory::Found;
use crate::flow::{DEADLINE_TICK, Flow, PathId, Tracked, Verifying};
use crate::wire::Op;

/// How long a machine keeps looking after its last work before it sleeps: a few wake-ups' worth.
pub const LINGER: Duration = Duration::from_micros(100);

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

    /// Cuts a sleep short, if something is `due`.
    #[must_use]
    pub fn until(self, now: Instant, due: Option<Instant>) -> Self {
        let Some(left) = due.map(|due| due.saturating_duration_since(now)) else { return self };
        let shorter = |limit: Option<Duration>| Some(limit.map_or(left, |limit| limit.min(left)));
        match self {
            Self::Asleep(limit) => Self::Asleep(shorter(limit)),
            Self::Off(limit) => Self::Off(shorter(limit)),
            Self::Moved | Self::Watching => self,
        }
    }
}

/// Dropping a machine must stop all its access to user memory before it drops its jobs.
pub trait StateMachine: Send + 'static {
    /// Does a bounded amount of work, and never waits for a peer or a NIC.
    fn turn(&mut self, now: Instant) -> Pace;

    fn wake_fds(&self) -> Vec<RawFd>;

    /// Ends the selected work with `why`, a write once it is sealed. Once its flushes have ended, the machine no
    /// longer touches the work's memory and holds no lease on a closed region.
    fn withdraw(&mut self, now: Instant, selection: Selection, why: &Error);

    /// By when the flushes that the last call needs will have ended, if it needs any.
    fn take_flush_deadline(&mut self) -> Option<Instant> {
        None
    }

    /// Moves flushes on, and gives whether all have ended that are due by `deadline`.
    fn has_flushed(&mut self, _now: Instant, _deadline: Instant) -> bool {
        true
    }

    /// For a caller that keeps asking while it waits. Fails once the device has hung.
    fn check_device(&self, _now: Instant) -> Result<()> {
        Ok(())
    }

    /// False if the jobs that it has taken since its last turn gain by waiting for more.
    fn needs_turn(&self) -> bool {
        true
    }

    /// Whether no write that it has let go of can still land at a Weir peer.
    fn is_sealed(&self) -> bool {
        true
    }
}

/// A machine that takes jobs. Only attaching a path differs from one to the next.
pub trait Carrier: StateMachine {
    fn flow(&mut self) -> &mut Flow<Job>;

    fn enqueue(&mut self, path: PathId, job: Tracked<Job>) {
        self.flow().enqueue(path, job);
    }

    /// Gives up those of the picked jobs of which nothing can still land.
    fn take_unsent(&mut self, _now: Instant, path: PathId, pick: &Picker) -> Vec<Tracked<Job>> {
        self.flow().take_jobs(path, |job| !may_still_land(job) && pick(job) != Pick::Leave)
    }

    /// Finds out whether the path works.
    fn probe(&mut self, _path: PathId) {}

    /// The peer has closed the queue pairs of its `attempt`, which may be this path's.
    fn note_closed(&mut self, _now: Instant, _path: PathId, _attempt: u64) {}

    /// From now on ranges are checked against this metadata, if it is the newer.
    fn refresh(&mut self, _now: Instant, _path: PathId, _found: &Arc<Found>) {}

    /// Ends what attaching began.
    fn detach(&mut self, _now: Instant, _path: PathId, _why: &Error) {}

    /// Sends no more work on the path's connection, and closes that once all is answered, so that nothing is lost.
    fn hang_up(&mut self, _now: Instant, _path: PathId, _why: Error) {}

    /// When work on the path last got somewhere.
    fn progress_at(&mut self, path: PathId) -> Option<Instant> {
        self.flow().progress_at(path)
    }
}

/// A read cannot, once this side has closed the path.
pub fn may_still_land(job: &Tracked<Job>) -> bool {
    job.job.op == Op::Write && !job.is_settled()
}

/// What a router asks of a link. A link takes commands in the order in which they were given.
pub enum Command {
    Submit(Tracked<Job>),
    /// Always answered with `Unsent`.
    TakeUnsent(Picker, Listener),
    Withdraw(Selection, Error),
    /// Fails the jobs of a path that has no connection. Its link may have other paths to the same peer.
    GiveUp(Error),
    /// For the jobs that have waited on a lane for its first connection.
    Verify(Verifying),
    Probe,
    NoteClosed(u64),
    Refresh(Arc<Found>),
    Detach(Error),
    HangUp(Error),
}

impl Command {
    pub fn perform(self, link: &mut impl Carrier, path: PathId, now: impl FnOnce() -> Instant) {
        match self {
            Self::Submit(mut job) => {
                // A withdrawal that has been here already waits until `moving` is dropped.
                if let Some(moving) = job.job.routing.moving.take() {
                    let closed = (Selection::CLOSED_REGIONS, locally_unregistered());
                    for (selection, why) in moving.withdrawals().into_iter().chain([closed]) {
                        selection.fail_job(&mut job, &why);
                    }
                }
                link.enqueue(path, job);
            }
            Self::TakeUnsent(pick, listener) => {
                listener.tell(PathEvent::Unsent(link.take_unsent(now(), path, &pick)));
            }
            Self::Withdraw(selection, why) => link.withdraw(now(), selection, &why),
            Self::GiveUp(why) => link.flow().visit(path, |job| job.fail(&why, |_, _| true)),
            Self::Verify(verifying) => link.flow().visit(path, |job| job.set_verifying(verifying)),
            Self::Probe => link.probe(path),
            Self::NoteClosed(attempt) => link.note_closed(now(), path, attempt),
            Self::Refresh(found) => link.refresh(now(), path, &found),
            Self::Detach(why) => link.detach(now(), path, &why),
            Self::HangUp(why) => link.hang_up(now(), path, why),
        }
    }

    /// For a link that has stopped.
    pub fn fail(self, why: &Error) {
        if let Self::Submit(mut job) = self {
            job.abandon(why, |_, _| true);
        }
    }
}
