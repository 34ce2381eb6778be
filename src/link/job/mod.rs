//! The work that links carry, and the ways to pick some of it out.

pub mod remote_binding;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use remote_binding::RemoteBinding;

use super::seal::HoldId;
use super::spread::Ticket;
use super::stream::part::Part;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, error};
pub use crate::base::metrics::LinkKind;
use crate::base::metrics::PeerMeters;
use crate::flow::{Burst, Count, Flow, Outcome, PathId, Slice};
use crate::memory::{Binding, Bindings, Chunk};
use crate::wire::Op;
use crate::wire::stream::{Entry, Verdict};

/// Left for a target to finish the copy that it has begun when a write expires.
pub const COPY_TIME: Duration = Duration::from_millis(50);

/// Takes the final states of a batch's tasks. Called under a link's lock, so it calls no link.
pub trait Outcomes: Send + Sync {
    fn end(&self, tasks: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>);

    /// No failure that comes after this is final before the `release`.
    fn hold(&self) -> HoldId;

    fn release(&self, hold: HoldId);

    /// As `end`, but first tells `count` of the tasks that become final by it.
    fn count_and_end(
        &self,
        tasks: &mut dyn ExactSizeIterator<Item = u32>,
        failure: Option<Error>,
        count: Count,
    ) {
        count(tasks.len(), failure.as_ref());
        self.end(tasks, failure);
    }

    /// A part of the task has failed, and others have yet to end. Tells `count`, unless a part failed earlier.
    fn count_doomed(&self, _task: u32, why: &Error, count: Count) {
        count(1, Some(why));
    }
}

pub struct Descriptor {
    pub local: u64,
    pub remote: u64,
    pub length: u64,
    pub binding: Binding,
    pub task: u32,
}

/// The descriptors of one submit that share a peer and a direction.
pub struct Job {
    pub op: Op,
    pub peer: u64,
    pub peer_name: Arc<str>,
    pub peer_meters: Arc<PeerMeters>,
    pub batch: u64,
    pub submitted: Instant,
    /// When its submitter will withdraw it. Without one, it lasts as long as its peer makes progress.
    pub deadline: Option<Instant>,
    pub descriptors: Vec<Descriptor>,
    pub bindings: Bindings,
    /// The target's newest generation when it first answered. Regions after it are not what the submitter meant.
    pub horizon: u64,
    /// Until its first reply, if the rest of its submit is on other paths.
    pub part: Option<Part>,
    pub outcomes: Arc<dyn Outcomes>,
    /// Made at first need, and shared by the pieces of a job.
    pub remote_binding: OnceLock<Arc<Mutex<RemoteBinding>>>,
    /// While it weighs on one of several paths.
    pub ticket: Option<Ticket>,
}

/// Work to withdraw from a link.
#[derive(Clone, Copy, Debug)]
pub enum Selection {
    All,
    Batch(u64),
    Peer(u64),
    WritesTo(u64),
    /// Those of `WritesTo` that were submitted by then.
    WritesUntil(u64, Instant),
    ClosedRegions,
}

impl LinkKind {
    /// Counts the bytes that moved, and then retires the burst.
    pub fn retire(
        self,
        now: Instant,
        flow: &mut Flow<Job>,
        counters: &Counters,
        burst: Burst,
        outcomes: &[Outcome],
    ) {
        let done =
            burst.slices().iter().zip(outcomes).filter(|(_, outcome)| matches!(outcome, Outcome::Done));
        counters
            .add(self.counter(flow.job(&burst).job.op), done.map(|(slice, _)| u64::from(slice.bytes)).sum());
        flow.retire(now, burst, |place| outcomes[place].clone());
    }

    pub fn counter(self, op: Op) -> Counter {
        use Counter::*;
        let reads = [RdmaReadBytes, TcpReadBytes, ShmReadBytes, LocalReadBytes, MooncakeTcpReadBytes];
        let writes = [RdmaWriteBytes, TcpWriteBytes, ShmWriteBytes, LocalWriteBytes, MooncakeTcpWriteBytes];
        (if op == Op::Read { reads } else { writes })[self as usize]
    }
}

impl Job {
    pub fn descriptor(&self, index: u32) -> &Descriptor {
        &self.descriptors[index as usize]
    }

    pub fn total_bytes(&self) -> u64 {
        self.descriptors.iter().fold(0, |total, descriptor| total.saturating_add(descriptor.length))
    }

    /// When a write with a deadline stops, so that all of it has landed, or never will, by then.
    pub fn cutoff(&self) -> Option<Instant> {
        let deadline = self.deadline.filter(|_| self.op == Op::Write)?;
        Some(deadline - (deadline.saturating_duration_since(self.submitted) / 10).min(COPY_TIME))
    }

    pub fn is_past_cutoff(&self, now: Instant) -> bool {
        self.cutoff().is_some_and(|cutoff| now >= cutoff)
    }

    pub fn remote_binding(&self) -> &Arc<Mutex<RemoteBinding>> {
        self.remote_binding.get_or_init(Arc::default)
    }

    pub fn entry(&self, slice: Slice) -> Entry {
        let Descriptor { remote, length, .. } = *self.descriptor(slice.descriptor);
        Entry { address: remote, length, offset: slice.offset, bytes: slice.bytes }
    }

    /// Adds the slice's local memory to `chunk`, unless its region has been unregistered.
    #[must_use]
    pub fn add_local(&self, chunk: &mut Chunk, place: usize, slice: Slice) -> bool {
        let descriptor = self.descriptor(slice.descriptor);
        chunk.add(place, &self.bindings, descriptor.binding, descriptor.local + slice.offset, slice.bytes)
    }

    /// As `add_local`, with `header` in front.
    #[must_use]
    pub fn add_local_framed(&self, chunk: &mut Chunk, header: &[u8], slice: Slice) -> bool {
        let Descriptor { local, binding, .. } = *self.descriptor(slice.descriptor);
        chunk.add_framed(header, &self.bindings, binding, local + slice.offset, slice.bytes)
    }
}

impl crate::flow::Job for Job {
    fn descriptors(&self) -> usize {
        self.descriptors.len()
    }

    #[inline]
    fn bytes(&self, descriptor: u32) -> u64 {
        self.descriptor(descriptor).length
    }

    fn group(&self) -> u64 {
        self.batch
    }

    fn submitted(&self) -> Instant {
        self.submitted
    }

    fn expires(&self) -> bool {
        self.deadline.is_none()
    }

    fn report(&self, descriptors: &[u32], failure: Option<&Error>, count: Count) {
        let verb = if self.op == Op::Read { "read from" } else { "write to" };
        let failure = failure.map(|why| why.context(format_args!("{verb} {}", self.peer_name)));
        let tasks = &mut descriptors.iter().map(|&index| self.descriptor(index).task);
        self.outcomes.count_and_end(tasks, failure, count);
    }

    fn peer_meters(&self) -> Option<&PeerMeters> {
        Some(&self.peer_meters)
    }

    fn is_write(&self) -> bool {
        self.op == Op::Write
    }

    fn age(&self) -> Duration {
        self.submitted.elapsed()
    }
}

impl Selection {
    /// A quick test that spares most jobs a look at each descriptor.
    pub fn touches(self, job: &Job) -> bool {
        match self {
            Self::All => true,
            Self::Batch(batch) => job.batch == batch,
            Self::Peer(peer) => job.peer == peer,
            Self::WritesTo(peer) => job.peer == peer && job.op == Op::Write,
            Self::WritesUntil(peer, until) => Self::WritesTo(peer).touches(job) && job.submitted <= until,
            Self::ClosedRegions => job.bindings.any_closed(),
        }
    }

    /// The only group of jobs that it can touch, if there is one.
    pub fn group(self) -> Option<u64> {
        if let Self::Batch(batch) = self { Some(batch) } else { None }
    }

    /// Fails the path's selected descriptors, each once none of its slices is out.
    pub fn fail(self, flow: &mut Flow<Job>, path: PathId, why: &Error) {
        flow.visit_group(path, self.group(), |job| {
            if self.touches(&job.job) {
                job.fail(why, |job, descriptor| self.takes(job, descriptor));
            }
        });
    }

    pub fn takes(self, job: &Job, descriptor: u32) -> bool {
        let Self::ClosedRegions = self else { return self.touches(job) };
        let Descriptor { local, length, binding, .. } = *job.descriptor(descriptor);
        job.bindings.under(binding, local, length).any(|region| region.is_closed())
    }
}

pub fn locally_unregistered() -> Error {
    error!(NotRegistered, "its local region was unregistered before it ended")
}

pub fn locally_protected() -> Error {
    error!(
        Invalid,
        "its local range is mapped read-only, or with no access; check its address and the transfer's direction"
    )
}

pub fn unmapped() -> Error {
    error!(
        Invalid,
        "its local buffer, or one that travelled with it, is not mapped for that access; pass host memory"
    )
}

pub fn no_progress(link: Option<LinkKind>, timeout: Duration) -> Error {
    let link = link.map_or("while connecting".into(), |link| format!("over {}", link.name()));
    error!(
        Timeout,
        "the peer made no progress {link} for {timeout:?} (MC_TRANSFER_TIMEOUT); is it frozen or cut off?"
    )
}

pub fn restarted() -> Error {
    error!(
        PeerLost,
        "the peer has restarted, so addresses from before mean nothing; get new ones and submit again"
    )
}

pub fn fenced() -> Error {
    error!(
        PeerLost,
        "the peer fenced this engine off after the write was submitted; submit it again if it is still wanted"
    )
}

/// Those releases have peers read a private buffer, and their users never chose the flag.
pub const OFFLOAD_HINT: &str =
    "Mooncake Store's disk offload before 0.3.13 needs the peer built with -DWEIR_BRIDGE_OPEN_ALL_MEMORY=ON";

/// What the target's verdict means to the initiator.
pub fn refusal(verdict: Verdict) -> Error {
    match verdict {
        Verdict::NotRegistered => {
            error!(
                Refused,
                "the remote range is not inside memory that the peer has registered; check its address and length"
            )
        }
        Verdict::NotAccessible => {
            error!(Refused, "the peer registered the remote range without remote_accessible; {OFFLOAD_HINT}")
        }
        Verdict::Unregistered => {
            error!(NotRegistered, "the peer unregistered the remote region before it ended")
        }
        Verdict::Protected => error!(
            Refused,
            "the peer has mapped the remote range read-only, or with no access; check its address and the \
             transfer's direction"
        ),
        Verdict::InboxFull => {
            error!(Limit, "its inbox is full; the peer must collect notices with getNotifsFromEngine")
        }
        Verdict::Done | Verdict::Expired | Verdict::Failed => {
            error!(Device, "the peer could not reach its own memory; see its log")
        }
    }
}
