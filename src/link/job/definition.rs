//! A job and its descriptors.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::by_region::ByRegion;
use super::outcomes::Outcomes;
use super::remote_binding::RemoteBinding;

use super::shared_horizon::HorizonShare;
use super::withdrawals::Move;
use crate::base::counters::{Counter, Counters};
use crate::base::error::Error;
use crate::base::metrics::{LinkKind, PeerMeters};
use crate::base::prefetch;
use crate::base::spares::Spares;
use crate::flow::{Burst, Count, Cut, Flow, Outcome, PathId, Scope, Slice};
use crate::link::failures::{mismatch, not_listed};
use crate::link::load::Ticket;
use crate::link::remote::{RemoteMap, RemoteRegion};
use crate::memory::{Binding, Bindings, Chunk, Device, NicSet};
use crate::wire::Op;
use crate::wire::stream::Entry;

/// Left for a target to finish the copy that it has begun when a write expires.
pub const COPY_TIME: Duration = Duration::from_millis(50);

pub struct Descriptor {
    pub local: u64,
    pub remote: u64,
    pub length: u64,
    pub binding: Binding,
    pub task: u32,
}

pub static SPARE_DESCRIPTORS: Spares<Descriptor> = Spares::new();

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
    pub outcomes: Arc<dyn Outcomes>,
    pub routing: Routing,
}

/// What a job gathers on its way.
#[derive(Default)]
pub struct Routing {
    /// How many times its peer had been reset, or had fenced this engine off, when the router first saw it.
    pub resets: u64,
    /// The router's note of which paths suit it.
    pub class: usize,
    /// The peer's NICs that it has been steered away from since it came back, because they refuse its memory.
    pub avoids: NicSet,
    /// Its weight on its path, until it has ended.
    pub ticket: Option<Ticket>,
    /// Until its first reply, if its submit has other pieces on other lanes.
    pub horizon_share: Option<HorizonShare>,
    /// Made at first need, and shared by the pieces of a job.
    pub remote_binding: OnceLock<Arc<Mutex<RemoteBinding>>>,
    /// While it is between two links.
    pub moving: Option<Arc<Move<Selection>>>,
    /// On a rail: its router's id for the path.
    pub alias: PathId,
    /// How many times its regions have been unregistered under it.
    pub unregistered: u32,
    pub by_region: Option<Arc<ByRegion>>,
    /// Both its ends are in this engine.
    pub is_local: bool,
    /// It takes a ring in place of a rail. As there, only an answer binds it to a registration, so that the loss
    /// of a NIC fails no write to a new region.
    pub is_packed: bool,
    /// The GPU that has all its local memory, if one has. Found at first need.
    pub only_gpu: OnceLock<Option<Arc<dyn Device>>>,
    pub has_asked_for_ring: AtomicBool,
    /// The target has said that some of its remote memory is out of a GPU ring's reach.
    pub avoids_gpu_ring: bool,
    /// It starts when a stream of its caller's choice reaches it, and waits for no default stream at either end.
    pub is_stream_ordered: bool,
    /// If it was held for a CUDA stream: this engine's newest generation at its submit, for a local copy.
    pub own_horizon: Option<u64>,
    pub queued: Queued,
}

/// A job's standing on its lane's present connection.
#[derive(Clone, Copy, Default)]
pub struct Queued {
    /// How many requests had been sent when it came.
    pub began: u64,
    /// How many `Ready` frames had come when the target last deferred it.
    pub deferred_at: Option<u64>,
}

/// Work to withdraw from a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection {
    All,
    Batch(u64),
    Peer(u64),
    WritesTo(u64),
    /// Those of `WritesTo` that were submitted by then.
    WritesUntil(u64, Instant),
    /// Work in any closed region may be taken. That in a closed region of these generations is sure to be.
    ClosedRegions {
        oldest: u64,
        newest: u64,
    },
}

impl Drop for Job {
    fn drop(&mut self) {
        SPARE_DESCRIPTORS.keep(&mut self.descriptors);
    }
}

impl Descriptor {
    /// For one whose two ends are in one address space.
    pub fn overlaps_itself(&self) -> bool {
        self.local.abs_diff(self.remote) < self.length
    }
}

impl LinkKind {
    /// Counts the bytes that moved, and then retires the burst. With no `outcomes`, all its slices are done.
    pub fn retire(
        self,
        now: Instant,
        flow: &mut Flow<Job>,
        counters: &Counters,
        burst: Burst,
        outcomes: &[Outcome],
    ) {
        if outcomes.is_empty() {
            counters.add(self.counter(flow.job(&burst).job.op), burst.bytes());
            return flow.retire(now, burst, |_| Outcome::Done);
        }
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
    #[inline]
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

    /// The GPU from which it could take a GPU ring.
    #[inline]
    pub fn gpu_for_ring(&self) -> Option<&Arc<dyn Device>> {
        self.bindings.regions().first()?.spec.device.as_ref().filter(|_| !self.routing.avoids_gpu_ring)?;
        self.routing.only_gpu.get_or_init(|| self.bindings.only_gpu().cloned()).as_ref()
    }

    pub fn remote_binding(&self) -> &Arc<Mutex<RemoteBinding>> {
        self.routing.remote_binding.get_or_init(Arc::default)
    }

    /// The remote region where the slice starts, and the slice cut to end within it. Holds the job if
    /// metadata fetched since its submit might know more.
    #[inline]
    pub fn place<'a>(&self, map: &'a RemoteMap, slice: Slice) -> Result<(&'a RemoteRegion, Slice), Cut> {
        let descriptor = self.descriptor(slice.descriptor);
        match map.locate(descriptor.remote, descriptor.length, slice.offset) {
            Some(region) => {
                let room = region.end - (descriptor.remote + slice.offset);
                Ok((region, Slice { bytes: room.min(slice.bytes.into()) as u32, ..slice }))
            }
            None if map.asked_at < self.submitted => Err(Cut::Hold),
            None => Err(Cut::Refuse(not_listed())),
        }
    }

    #[inline]
    pub fn entry(&self, slice: Slice) -> Entry {
        let Descriptor { remote, length, .. } = *self.descriptor(slice.descriptor);
        Entry { address: remote, length, offset: slice.offset, bytes: slice.bytes }
    }

    /// What the hashes of a slice's two ends mean for its check.
    pub fn compare(&self, slice: Slice, local_hash: u64, remote_hash: u64) -> Outcome {
        if local_hash == remote_hash {
            return Outcome::Done;
        }
        let Descriptor { local, remote, .. } = *self.descriptor(slice.descriptor);
        Outcome::Failed(mismatch(local + slice.offset, remote + slice.offset, slice.bytes))
    }

    /// A job of one block is about latency, so its memory is asked for before the copy needs it.
    pub fn fetch_lone_block(&self) {
        if let [only] = &self.descriptors[..] {
            prefetch::lines(only.local as *const u8, only.length as usize);
        }
    }

    /// Adds the slice's local memory to `chunk`, unless its region has been unregistered.
    #[must_use]
    #[inline]
    pub fn add_local(&self, chunk: &mut Chunk, place: usize, slice: Slice) -> bool {
        let descriptor = self.descriptor(slice.descriptor);
        chunk.add(place, &self.bindings, descriptor.binding, descriptor.local + slice.offset, slice.bytes)
    }

    /// As `add_local` for each slice in turn, numbered from 0, until one fails. Gives how many it added.
    pub fn add_locals(&self, chunk: &mut Chunk, slices: &[Slice]) -> usize {
        let mut place = 0;
        while let rest @ [first, others @ ..] = &slices[place..] {
            let (binding, bytes) = (self.descriptor(first.descriptor).binding, first.bytes);
            let address = |slice: &Slice| {
                let descriptor = self.descriptor(slice.descriptor);
                ((descriptor.binding, slice.bytes) == (binding, bytes))
                    .then(|| descriptor.local + slice.offset)
            };
            let run =
                |_| chunk.add_run(place, &self.bindings, binding, bytes, rest.iter().map_while(address));
            place += match others.first().and_then(address).map_or(0, run) {
                0 if self.add_local(chunk, place, *first) => 1,
                0 => break,
                count => count,
            };
        }
        place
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
        let mut tasks = descriptors.iter().map(|&index| self.descriptor(index).task);
        match tasks.clone().next().map(|first| first..first + descriptors.len() as u32) {
            Some(run)
                if failure.is_none() && tasks.clone().zip(run.clone()).all(|(task, next)| task == next) =>
            {
                self.outcomes.count_and_complete(run, count);
            }
            _ => self.outcomes.count_and_end(&mut tasks, failure, count),
        }
    }

    /// The generations of its regions.
    fn keys(&self) -> impl Iterator<Item = u64> {
        self.bindings.regions().iter().map(|region| region.generation)
    }

    fn end(&mut self) {
        self.routing.ticket = None;
    }

    fn peer_meters(&self) -> Option<&PeerMeters> {
        Some(&self.peer_meters)
    }

    fn is_write(&self) -> bool {
        self.op == Op::Write
    }

    fn can_be_checked(&self, descriptor: u32) -> bool {
        !(self.routing.is_local && self.descriptor(descriptor).overlaps_itself())
    }

    fn age(&self) -> Duration {
        self.submitted.elapsed()
    }
}

impl Flow<Job> {
    /// Fails those of a batch's descriptors that touch the remote region at `address`.
    pub fn fail_region_at(&mut self, map: &RemoteMap, address: u64, path: PathId, batch: u64, why: &Error) {
        let Some(region) = map.locate(address, 1, 0) else { return };
        let touches =
            |job: &Job, index| region.overlaps(job.descriptor(index).remote, job.descriptor(index).length);
        self.visit_among(path, Scope::Group(batch), |job| job.fail(why, touches));
    }
}
