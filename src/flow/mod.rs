//! Decides which bytes go next: credits, slicing, fair turns and deadlines, for every link.
//!
//! No I/O, no clock and no `unsafe`. A link gives each peer a *path* and puts *jobs* on it. It then
//! calls [`Flow::next_turn`] and [`Flow::cut`] for a [`Burst`] of slices, posts the burst, and hands
//! it to [`Flow::retire`] once its queue has provably let go of it. Now and then it asks what is
//! [`Flow::overdue`].
//!
//! A job that is verified is sliced twice. Once all of a descriptor has moved, it comes up again in bursts of
//! checks, and it completes with the last of those.
//!
//! Invariants: a slice holds a credit from `cut` to `retire`, whatever happens to its descriptor
//! meanwhile; and every descriptor is reported exactly once.

#![forbid(unsafe_code)]

mod checks;
mod credits;
mod index;
mod obstacle;
mod path;
mod progress;
mod scheduler;
#[cfg(test)]
mod tests;
mod ticker;
mod whole;

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

pub use checks::Verifying;
pub use credits::{Gauges, Limits, Spare, fair_share};
pub use progress::{Tracked, drop_spares};
pub use scheduler::Flow;

use crate::base::error::Error;
use crate::base::metrics::PeerMeters;

/// How often a link with work asks what is overdue.
pub const DEADLINE_TICK: Duration = Duration::from_millis(50);

pub type PathId = u64;
/// The job's group and then its number, so that a group's jobs lie together.
type JobId = (u64, u64);

/// The jobs of a path that a visit is for. The others cost next to nothing.
#[derive(Clone)]
pub enum Scope {
    All,
    Group(u64),
    /// Those that have one of these `keys`.
    Keys(RangeInclusive<u64>),
}

/// Hears how many descriptors have ended, and why if they failed.
pub type Count<'a> = &'a dyn Fn(usize, Option<&Error>);

/// The descriptors of one submit, to one peer, in one direction.
pub trait Job {
    fn descriptors(&self) -> usize;
    /// Never zero.
    fn bytes(&self, descriptor: u32) -> u64;
    /// Groups take turns on a path; the jobs of one group go in order.
    fn group(&self) -> u64;
    fn submitted(&self) -> Instant;
    /// False if the submitter keeps its own time.
    fn expires(&self) -> bool;
    /// First calls `count` for the submitter's descriptors that end by this. One may have pieces in other jobs.
    fn report(&self, descriptors: &[u32], failure: Option<&Error>, count: Count);

    /// What a `Scope` finds it by. They never change.
    fn keys(&self) -> impl Iterator<Item = u64> {
        std::iter::empty()
    }

    /// Its last descriptors are about to be reported.
    fn end(&mut self) {}

    fn peer_meters(&self) -> Option<&PeerMeters> {
        None
    }

    fn is_write(&self) -> bool {
        false
    }

    /// False if moving the descriptor overwrites its own source.
    fn can_be_checked(&self, _descriptor: u32) -> bool {
        true
    }

    /// The time since `submitted`. Asked once, when the whole job has completed.
    fn age(&self) -> Duration {
        Duration::ZERO
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub descriptor: u32,
    pub offset: u64,
    pub bytes: u32,
}

/// Whose turn it is. Pass it to `cut` before anything else changes the flow.
#[must_use]
pub struct Turn {
    pub path: PathId,
    job: JobId,
    /// As many as there is credit for.
    slices: u32,
    bytes: u32,
}

/// A link's answer to a slice that it is offered.
pub enum Cut {
    /// Take this many of its bytes: at least one.
    Take(u32),
    /// Fail its descriptor.
    Refuse(Error),
    /// End the burst here, and offer the slice again at the job's next turn.
    Full,
    /// End the burst here, and skip the job until `release`.
    Hold,
    /// As `Hold`, because the target waits for its GPU.
    Deferred,
    /// As `Hold`, for a job that is about to time out.
    TooLate,
}

/// Slices of one job and their credits. Not `Clone`: `cut` makes it and `retire` consumes it.
#[must_use = "a dropped burst keeps its credits for good"]
pub struct Burst {
    path: PathId,
    job: JobId,
    slices: Vec<Slice>,
    bytes: u64,
    is_check: bool,
}

#[derive(Clone)]
pub enum Outcome {
    Done,
    Failed(Error),
    /// Its path was closed first; send it again.
    Again,
    /// It reached the peer too late to be taken; send it again.
    Expired,
}

impl Turn {
    /// Lets its burst have so many bytes, in place of `burst_bytes`.
    pub fn with_bytes(self, bytes: u32) -> Self {
        Self { bytes, ..self }
    }
}

impl Burst {
    pub fn slices(&self) -> &[Slice] {
        &self.slices
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether its slices have moved already, and their two ends are to be compared.
    pub fn is_check(&self) -> bool {
        self.is_check
    }
}
