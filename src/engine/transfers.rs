//! Submitting transfers.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Engine;
use super::batch::{BATCH_TASKS_MAX, Batch};
use super::notices::{Announcement, check_size};
use super::peer::Peer;
use crate::base::allocation::{self, out_of_memory};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::link::job::{Descriptor, Job, Outcomes, locally_protected, refusal};
use crate::memory::{Bindings, Lent, Miss, Protection, RUN_REGIONS_MAX, RegionSpec};
use crate::wire::stream::{NO_HORIZON, Verdict};
use crate::wire::{Notice, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub local: u64,
    pub remote: u64,
    pub length: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub op: Op,
    pub segment: i32,
    pub span: Span,
}

/// What a transfer to a peer by name is, apart from its spans.
pub struct Call<'a> {
    pub peer: &'a str,
    pub op: Op,
    /// Follows the bytes, once they have all arrived.
    pub notice: Option<Notice>,
    /// Refuses local ranges that are not registered, so that the caller has nothing to keep mapped.
    pub is_registered_only: bool,
}

impl<'a> Call<'a> {
    fn plain(peer: &'a str, op: Op) -> Self {
        Self { peer, op, notice: None, is_registered_only: false }
    }
}

/// The requests of one submit, checked and sorted into jobs. Tasks are numbered from 0 until it is launched.
#[derive(Default)]
struct Plan {
    jobs: Vec<(Arc<Peer>, Job)>,
    /// Tasks that end at once: with nothing to move, with a remote range that cannot exist, or with a local
    /// one whose mapping forbids the copy.
    empty: Vec<u32>,
    impossible: Vec<u32>,
    protected: Vec<u32>,
    is_registered_only: bool,
    timeout: Option<Timeout>,
}

/// About what a descriptor costs from its binding until it is on a link, and to be stopped and freed there.
/// Neither step can be cut short.
const LAUNCH_PER_SPAN: Duration = Duration::from_nanos(20);
const STOP_PER_SPAN: Duration = Duration::from_nanos(20);

/// A blocking call's.
#[derive(Clone, Copy)]
struct Timeout {
    began: Instant,
    length: Duration,
    /// Of the call's descriptors.
    count: u32,
}

impl Timeout {
    fn check_time_to_launch(&self) -> Result<()> {
        let Self { began, length, count } = *self;
        if began.elapsed() + LAUNCH_PER_SPAN * count < length {
            return Ok(());
        }
        Err(error!(
            Timeout,
            "{length:?} is too short to queue {count} descriptors, so none was sent; raise the timeout, or split \
             the transfer"
        ))
    }
}

impl Plan {
    fn add_job(&mut self, batch: &Arc<Batch>, peer: Arc<Peer>, op: Op, room: usize) -> Result<usize> {
        let transfer = Job {
            op,
            peer: peer.key,
            peer_name: peer.name.clone(),
            peer_meters: peer.meters(&batch.counters),
            batch: batch.id,
            submitted: Instant::now(),
            deadline: self.timeout.and_then(|timeout| timeout.began.checked_add(timeout.length)),
            descriptors: allocation::with_capacity(room)?,
            bindings: Bindings::default(),
            horizon: NO_HORIZON,
            outcomes: batch.clone(),
            remote_binding: Default::default(),
            ticket: None,
            part: None,
        };
        self.jobs.push((peer, transfer));
        Ok(self.jobs.len() - 1)
    }

    /// Binds each span, given with the place of its job, to the regions that it lies in now.
    ///
    /// # Safety
    /// As for `Engine::submit`.
    unsafe fn bind(&mut self, engine: &Engine, spans: impl Iterator<Item = (usize, Span)>) -> Result<()> {
        /// So that a huge submit does not keep unregistering waiting, nor overrun its timeout.
        const SPANS_PER_VIEW: u32 = 4096;
        let (mut binder, survey) = (engine.regions.binder(), LazyCell::new(|| engine.locator.survey()));
        for (task, (job, Span { local, remote, length })) in (0..).zip(spans) {
            if task % SPANS_PER_VIEW == SPANS_PER_VIEW - 1 {
                drop(binder);
                self.timeout.iter().try_for_each(Timeout::check_time_to_launch)?;
                binder = engine.regions.binder();
            }
            if length == 0 {
                allocation::push(&mut self.empty, task)?;
                continue;
            }
            let job = &mut self.jobs[job].1;
            let bad =
                |why: &str| error!(Invalid, "request {task}: the {length} local bytes at {local:#x} {why}");
            let binding = match binder.bind(&mut job.bindings, local, length) {
                Ok(binding) => binding,
                Err(Miss::Outside) if self.is_registered_only => {
                    return Err(
                        bad("are not registered; register them again").with_kind(ErrorKind::NotRegistered)
                    );
                }
                Err(Miss::Outside) => {
                    // A runtime can be slow to answer.
                    drop(binder);
                    let device =
                        survey(local).map_err(|why| bad(&format!("are not host memory, and {why}")))?;
                    binder = engine.regions.binder();
                    let spec = RegionSpec { device, ..RegionSpec::host(local, length, "", false) };
                    // SAFETY: the caller's contract, and a link lets go of the range before its task ends.
                    job.bindings.bind_loose(unsafe { Lent::new(spec) })?
                }
                Err(Miss::Partial) => {
                    return Err(bad("lie only partly in registered memory; register all of them or none"));
                }
                Err(Miss::Scattered) => {
                    return Err(bad(&format!(
                        "run through over {RUN_REGIONS_MAX} regions; split the request"
                    )));
                }
                Err(Miss::OutOfMemory) => return Err(out_of_memory()),
                Err(Miss::Malformed) => {
                    return Err(bad("start at NULL or wrap around; check the address and length"));
                }
            };
            let needed = if job.op == Op::Read { Protection::ReadWrite } else { Protection::Read };
            if remote == 0 || remote.checked_add(length).is_none() {
                allocation::push(&mut self.impossible, task)?;
            } else if job.bindings.protection(binding, local, length) < needed {
                allocation::push(&mut self.protected, task)?;
            } else {
                allocation::push(&mut job.descriptors, Descriptor { local, remote, length, binding, task })?;
            }
        }
        Ok(())
    }

    /// Addresses a notice to the first request's peer.
    fn announce(&self, notice: Notice, requests: usize) -> Result<Announcement> {
        let first = self.jobs.first().filter(|_| requests > 0);
        let (peer, _) =
            first.ok_or_else(|| error!(Invalid, "a notice needs at least one request to follow"))?;
        check_size(&notice).map(|()| Announcement {
            peer: peer.clone(),
            incarnation: peer.incarnation(),
            notice,
        })
    }

    fn launch(self, engine: &Arc<Engine>, batch: &Batch, first: u32) {
        let end = |tasks: Vec<u32>, failure: fn() -> Option<Error>| {
            if tasks.is_empty() {
                return;
            }
            let failure = failure().inspect(|why| {
                let unrouted = engine.counters.metrics().link_metrics(None, None);
                unrouted.meter.count_failures(why.kind(), tasks.len() as u64);
            });
            batch.end(&mut tasks.into_iter().map(|task| first + task), failure);
        };
        end(self.impossible, || Some(refusal(Verdict::NotRegistered)));
        end(self.protected, || Some(locally_protected()));
        end(self.empty, || None);
        for (peer, mut job) in self.jobs.into_iter().filter(|(_, job)| !job.descriptors.is_empty()) {
            if first > 0 {
                job.descriptors.iter_mut().for_each(|descriptor| descriptor.task += first);
            }
            job.descriptors.shrink_to_fit();
            peer.spread(engine, batch, job);
        }
    }
}

impl Engine {
    /// The capacity only bounds the requests: it reserves nothing.
    pub fn allocate_batch(self: &Arc<Self>, capacity: usize) -> Result<u64> {
        let batch = Batch::new(self, capacity);
        self.batches.insert(&batch).map(|()| batch.id)
    }

    /// Adds all the requests to the batch, or none. `notice` goes to the first request's peer once
    /// the whole batch has completed.
    ///
    /// # Safety
    /// A local range that is not registered stays mapped, and is Weir's to read or write, until its task ends.
    pub unsafe fn submit<R>(self: &Arc<Self>, batch: u64, requests: R, notice: Option<Notice>) -> Result<()>
    where
        R: ExactSizeIterator<Item = Result<Request>> + Clone,
    {
        let batch = self.batches.get(batch)?;
        batch.check_room(0, requests.len())?;
        if !self.has_transport() && requests.len() > 0 {
            return Err(error!(
                Invalid,
                "no transport is installed; call installTransport, or create the engine with auto_discover"
            ));
        }
        let (mut plan, mut places, mut last) = (Plan::default(), BTreeMap::new(), None);
        let mut jobs = allocation::with_capacity(requests.len())?;
        for request in requests.clone() {
            let Request { op, segment, .. } = request?;
            let place = match last
                .filter(|&(key, _)| key == (segment, op))
                .map(|(_, place)| place)
                .or_else(|| places.get(&(segment, op)).copied())
            {
                Some(place) => place,
                None => {
                    // Nearly every submit has one job.
                    let room = if plan.jobs.is_empty() { requests.len() } else { 0 };
                    let place = plan.add_job(&batch, self.segment(segment)?, op, room)?;
                    // The first job goes into the map only when there is a second.
                    if place > 0 {
                        places.extend(last.into_iter().chain([((segment, op), place)]));
                    }
                    place
                }
            };
            last = Some(((segment, op), place));
            jobs.push(place as u32);
        }
        let spans = requests.flatten().map(|request| request.span);
        // SAFETY: the same contract.
        unsafe { plan.bind(self, jobs.iter().map(|&job| job as usize).zip(spans.clone())) }?;
        let notice = notice.map(|notice| plan.announce(notice, jobs.len()));
        let first = batch.add(jobs.len(), spans.map(|span| span.length), notice.transpose()?)?;
        plan.launch(self, &batch, first);
        Ok(())
    }

    /// # Safety
    /// As for `submit`.
    unsafe fn start(
        self: &Arc<Self>,
        batch: &Arc<Batch>,
        call: Call<'_>,
        spans: impl Spans,
        timeout: Option<Timeout>,
    ) -> Result<()> {
        batch.check_room(0, spans.len())?;
        let mut plan = Plan { is_registered_only: call.is_registered_only, timeout, ..Plan::default() };
        let job = plan.add_job(batch, self.peer_named(call.peer)?, call.op, spans.len())?;
        // SAFETY: the same contract.
        unsafe { plan.bind(self, spans.clone().map(|span| (job, span))) }?;
        let notice = call.notice.map(|notice| plan.announce(notice, spans.len())).transpose()?;
        let first = batch.add(spans.len(), spans.map(|span| span.length), notice)?;
        plan.launch(self, batch, first);
        Ok(())
    }

    /// Starts a transfer in a new batch, and connects on demand.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn begin(self: &Arc<Self>, call: Call<'_>, spans: impl Spans) -> Result<Arc<Batch>> {
        let batch = Batch::new(self, spans.len());
        self.batches.insert(&batch)?;
        // SAFETY: the same contract.
        unsafe { self.start(&batch, call, spans, None) }.inspect_err(|_| self.forget_batch(batch.id))?;
        Ok(batch)
    }

    /// Returns by `timeout`, and is done with the local memory when it does. Without one, it lasts as long
    /// as the peer makes progress.
    ///
    /// # Safety
    /// A local range that is not registered is Weir's to read or write during the call.
    pub unsafe fn transfer(
        self: &Arc<Self>,
        call: Call<'_>,
        spans: impl Spans,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (began, batch, peer) = (Instant::now(), Batch::new(self, spans.len()), call.peer);
        // Stopping takes time for each descriptor, and that must fit within the timeout too.
        let count = spans.len().min(BATCH_TASKS_MAX) as u32;
        let began = began.checked_sub(STOP_PER_SPAN * count).unwrap_or(began);
        // SAFETY: the caller's contract, and `finish` ends every task.
        unsafe { self.start(&batch, call, spans, timeout.map(|length| Timeout { began, length, count })) }?;
        self.finish(&batch, peer, began, timeout)
    }

    /// `begin`, as the C faces call it.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn transfer_async(self: &Arc<Self>, peer: &str, op: Op, spans: impl Spans) -> Result<u64> {
        // SAFETY: the same contract.
        unsafe { self.begin(Call::plain(peer, op), spans) }.map(|batch| batch.id)
    }

    /// `transfer`, as the C faces call it.
    ///
    /// # Safety
    /// As for `transfer`.
    pub unsafe fn transfer_sync(
        self: &Arc<Self>,
        peer: &str,
        op: Op,
        spans: impl Spans,
        timeout: Duration,
    ) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.transfer(Call::plain(peer, op), spans, Some(timeout)) }
    }
}

/// Spans that can be walked more than once, so that a caller's array need not be copied.
pub trait Spans: ExactSizeIterator<Item = Span> + Clone {}

impl<T: ExactSizeIterator<Item = Span> + Clone> Spans for T {}
