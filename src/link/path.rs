//! What a link and a peer's router say to each other about a path.
//!
//! A path is what is sealed together: one stream, or the queue pairs between one NIC and one of the peer's.

use std::sync::Arc;
use std::time::Instant;

use super::job::{Job, Selection, Withdrawals};
use crate::base::error::Error;
use crate::directory::Found;
use crate::flow::Tracked;

pub enum PathEvent {
    /// It is back in use.
    Up,
    Down(Outage),
    /// The link will not take the path at all.
    Refused(Error),
    /// The connection has ended, or the peer may no longer be who it was.
    Closed(Error),
    /// Work is held until the path is attached again, with the peer's present metadata.
    NeedsMetadata(Error),
    /// The link has fetched this for itself.
    Metadata(Arc<Found>),
    /// From a stream: the peer has closed the queue pairs of this attempt of its own.
    QpsClosed(u64),
    /// From a stream: the peer has this many NICs.
    Nics(u64),
    /// From a stream: whether it has been given a GPU ring.
    GpuRing(bool),
    /// Jobs of which nothing can still land.
    Unsent(Vec<Tracked<Job>>),
}

#[derive(Clone)]
pub struct Outage {
    pub why: Error,
    /// When the last attempt met a refusal, and not silence.
    pub refused_at: Option<Instant>,
    /// When to try the path again. `None` while it is being tried.
    pub retry_at: Option<Instant>,
}

/// What a router wants done with one of a path's jobs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pick {
    Leave,
    Take,
    /// Off RDMA, so it must be told which of the peer's registrations it means.
    TakeForStream,
}

pub type Picker = Box<dyn Fn(&Tracked<Job>) -> Pick + Send>;

/// Hears a path's events. It is called under the link's lock, so it calls no link.
#[derive(Clone)]
pub struct Listener {
    withdrawals: Arc<Withdrawals>,
    hear: Arc<dyn Fn(PathEvent) + Send + Sync>,
}

impl Listener {
    pub fn new(withdrawals: Arc<Withdrawals>, hear: impl Fn(PathEvent) + Send + Sync + 'static) -> Self {
        Self { withdrawals, hear: Arc::new(hear) }
    }

    pub fn tell(&self, mut event: PathEvent) {
        if let PathEvent::Unsent(jobs) = &mut event
            && !jobs.is_empty()
        {
            let of_job =
                |job: &Tracked<Job>| [Selection::Batch(job.job.batch), Selection::Peer(job.job.peer)];
            let moving = Arc::new(self.withdrawals.begin_move(jobs.iter().flat_map(of_job).collect()));
            jobs.iter_mut().for_each(|job| job.job.routing.moving = Some(moving.clone()));
        }
        (self.hear)(event);
    }
}
