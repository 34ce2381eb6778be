//! Checking the requests of one submit, and sorting them into jobs.

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::batch::{Announcement, Batch};
use super::context::Context;
use super::default_stream;
use super::driver::Peer;
use super::flushing;
use super::lengths::Lengths;
use super::notices::{self, check_notice_size};
use crate::base::allocation::{self, out_of_memory};
use crate::base::error::{Error, ErrorKind, Result, error};

use crate::flow::Tracked;
use crate::link::failures::{locally_protected, refusal};
use crate::link::job::{Descriptor, Job, Outcomes, Routing, SPARE_DESCRIPTORS};
use crate::memory::{Binding, Bindings, Lent, Mark, Miss, Protection, RUN_REGIONS_MAX, RegionSpec};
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
    /// A layout's regions, which hold every local range. No later registration may take their place.
    pub bound_to: Option<&'a Bindings>,
}

impl<'a> Call<'a> {
    pub fn plain(peer: &'a str, op: Op) -> Self {
        Self { peer, op, notice: None, is_registered_only: false, bound_to: None }
    }

    /// Comes after binding and before launching: if the regions are still open then, they are the ones that
    /// were bound.
    pub(super) fn check_still_bound(&self) -> Result<()> {
        if self.bound_to.is_some_and(Bindings::any_closed) {
            return Err(error!(
                NotRegistered,
                "a local region of the layout was unregistered; create a new layout"
            ));
        }
        Ok(())
    }
}

/// The requests of one submit, checked and sorted into jobs. Tasks are numbered from 0 until it is launched.
#[derive(Default)]
pub struct Plan {
    jobs: SmallVec<[(Arc<Peer>, Box<Job>); 1]>,
    lengths: Lengths,
    /// Tasks that end at once: with nothing to move, with a remote range that cannot exist, or with a local
    /// one whose mapping forbids the copy.
    empty: Vec<u32>,
    impossible: Vec<u32>,
    protected: Vec<u32>,
    is_registered_only: bool,
    /// Where its one job starts, if that is ordered on a stream.
    after: Option<Mark>,
    timeout: Option<Timeout>,
}

/// About what a descriptor costs from its binding until it is on a link, and to be stopped and freed there.
/// Neither step can be cut short.
const LAUNCH_PER_SPAN: Duration = Duration::from_nanos(20);
pub const STOP_PER_SPAN: Duration = Duration::from_nanos(20);

/// Of a call that has one.
#[derive(Clone, Copy)]
pub struct Timeout {
    pub began: Instant,
    pub length: Duration,
    /// Of the call's descriptors.
    pub count: u32,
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
    pub fn new(is_registered_only: bool, after: Option<Mark>, timeout: Option<Timeout>) -> Self {
        Self { is_registered_only, after, timeout, ..Self::default() }
    }

    pub fn add_job(&mut self, batch: &Arc<Batch>, peer: Arc<Peer>, op: Op, room: usize) -> Result<usize> {
        let job = Job {
            op,
            peer: peer.key,
            peer_name: peer.name.clone(),
            peer_meters: peer.meters(),
            batch: batch.id,
            submitted: Instant::now(),
            deadline: self.timeout.and_then(|timeout| timeout.began.checked_add(timeout.length)),
            descriptors: SPARE_DESCRIPTORS.take(room)?,
            bindings: Bindings::default(),
            horizon: NO_HORIZON,
            outcomes: batch.clone(),
            routing: Routing { is_stream_ordered: self.after.is_some(), ..Routing::default() },
        };
        self.jobs.push((peer, Box::new(job)));
        Ok(self.jobs.len() - 1)
    }

    /// Binds each span to the regions that it lies in now. `job_of` is asked for a place whenever the key changes.
    ///
    /// # Safety
    /// As for `Batches::submit`.
    pub unsafe fn bind<K: Copy + PartialEq>(
        &mut self,
        context: &Context,
        mut spans: impl Iterator<Item = Result<(K, Span)>>,
        mut job_of: impl FnMut(&mut Self, K) -> Result<usize>,
    ) -> Result<()> {
        /// So that a huge submit does not keep unregistering waiting, nor overrun its timeout.
        const SPANS_PER_VIEW: u32 = 4096;
        let (mut view, survey) = (None, LazyCell::new(|| context.locator.survey()));
        let (mut last_key, mut job) = (None, 0);
        let (mut tasks, mut next) = (0.., None);
        while let Some((span, task)) = next.take().or_else(|| spans.next()).zip(tasks.next()) {
            let (key, Span { local, remote, length }) = span?;
            if last_key.replace(key) != Some(key) {
                view = None;
                job = job_of(self, key)?;
            }
            self.lengths.note(task, length)?;
            if task % SPANS_PER_VIEW == 0 && task > 0 {
                view = None;
                self.timeout.iter().try_for_each(Timeout::check_time_to_launch)?;
            }
            if length == 0 {
                allocation::push(&mut self.empty, task)?;
                continue;
            }
            let (binder, job) =
                (view.get_or_insert_with(|| context.regions.binder()), &mut *self.jobs[job].1);
            let bad = move |why: &str| {
                error!(Invalid, "request {task}: the {length} local bytes at {local:#x} {why}")
            };
            let binding = match binder.bind(&mut job.bindings, local, length) {
                Ok(binding) => binding,
                Err(Miss::Outside) if self.is_registered_only => {
                    return Err(
                        bad("are not registered; register them again").with_kind(ErrorKind::NotRegistered)
                    );
                }
                Err(Miss::Outside) => {
                    // A runtime can be slow to answer.
                    view = None;
                    let device =
                        survey(local).map_err(|why| bad(&format!("are not host memory, and {why}")))?;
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
                let most = SPANS_PER_VIEW - 1 - task % SPANS_PER_VIEW;
                (tasks.start, next) = add_usual(job, &mut self.lengths, key, &mut spans, most);
            }
        }
        Ok(())
    }

    /// Addresses a notice to the first request's peer.
    fn announce(&self, notice: Notice, requests: usize) -> Result<Announcement> {
        let first = self.jobs.first().filter(|_| requests > 0);
        let (peer, _) =
            first.ok_or_else(|| error!(Invalid, "a notice needs at least one request to follow"))?;
        check_notice_size(notice.bytes())?;
        let incarnation = peer.look(|router| router.incarnation().clone());
        Ok(Announcement {
            peer: peer.key,
            send: Box::pin(notices::send(peer.clone(), notice, Some(incarnation))),
        })
    }

    /// Adds its `count` tasks to the batch and starts them, or does neither.
    pub fn launch(mut self, batch: &Arc<Batch>, count: usize, notice: Option<Notice>) -> Result<()> {
        let notice = notice.map(|notice| self.announce(notice, count)).transpose()?;
        let first = batch.add(count, std::mem::take(&mut self.lengths), notice)?;
        let end = |tasks: Vec<u32>, failure: fn() -> Option<Error>| {
            if tasks.is_empty() {
                return;
            }
            let failure = failure().inspect(|why| {
                let unrouted = batch.context.counters.metrics().link_metrics(None, None);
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
            job.descriptors.shrink_to(2 * job.descriptors.len());
            let has_met_gpu = peer.context.locator.has_met_gpu();
            let flushes = has_met_gpu && flushing::add_to(&mut job.outcomes, job.op, job.bindings.regions());
            if self.after.is_some() && (flushes || has_met_gpu && default_stream::may_copy(&peer, &job)) {
                batch.mark_as_needing_cuda();
            }
            let marks = match self.after.take() {
                Some(mark) => Ok(vec![mark]),
                None if has_met_gpu => default_stream::marks_for(&peer, &job),
                None => Ok(Vec::new()),
            };
            match marks {
                Err(why) => Tracked::from(job).fail(&why, |_, _| true),
                Ok(marks) if !marks.is_empty() => peer.submit_after(marks, job, batch.clone()),
                Ok(_) => {
                    if let Some(link) = peer.submit(job) {
                        link.set_off();
                        batch.note_link(link);
                    }
                }
            }
        }
        Ok(())
    }
}

/// Adds up to `most` spans that lie in the region of the job's last descriptor, or in one that it knows to come next.
/// Gives the next task, and its span if that has been taken already.
#[inline(never)]
fn add_usual<K: PartialEq>(
    Job { descriptors, bindings, .. }: &mut Job,
    lengths: &mut Lengths,
    key: K,
    spans: &mut impl Iterator<Item = Result<(K, Span)>>,
    most: u32,
) -> (u32, Option<Result<(K, Span)>>) {
    let Descriptor { local, mut length, mut binding, mut task, .. } =
        *descriptors.last().expect("there is one");
    let Some(region) = bindings.plain(binding, local, length) else { return (task + 1, None) };
    let (mut start, mut last_offset) = (region.start(), region.spec.length - length);
    let (mut list, mut next) = (std::mem::take(descriptors), None);
    for span in spans.take((list.capacity() - list.len()).min(most as usize)) {
        let (local, remote, own_length) = match span {
            Ok((own_key, Span { local, remote, length })) if own_key == key => (local, remote, length),
            other => {
                next = Some(other);
                break;
            }
        };
        let is_possible = (1..=u64::MAX - own_length).contains(&remote);
        if own_length != length || local.wrapping_sub(start) > last_offset || !is_possible {
            let Some(changed) =
                is_possible.then(|| change_over(bindings, lengths, task + 1, local, own_length)).flatten()
            else {
                next = Some(Ok((key, Span { local, remote, length: own_length })));
                break;
            };
            (length, (binding, start, last_offset)) = (own_length, changed);
        }
        task += 1;
        list.push(Descriptor { local, remote, length, binding, task });
    }
    *descriptors = list;
    (task + 1, next)
}

/// For a span with another length or region than the last: its binding, the start of its region, and the last offset
/// there at which such a span fits. Apart, so that the loop keeps its values in registers.
#[inline(never)]
fn change_over(
    bindings: &mut Bindings,
    lengths: &mut Lengths,
    task: u32,
    local: u64,
    length: u64,
) -> Option<(Binding, u64, u64)> {
    let (binding, region) = bindings.bind_known(local, length).filter(|_| length > 0)?;
    lengths.note(task, length).ok().map(|()| (binding, region.start(), region.spec.length - length))
}

/// A view of spans, so that a caller's array need not be copied.
pub trait Spans: ExactSizeIterator<Item = Span> + Clone {}

impl<T: ExactSizeIterator<Item = Span> + Clone> Spans for T {}
