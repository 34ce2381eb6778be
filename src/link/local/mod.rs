//! Transfers whose peer is this engine: a copy, under the same rules as on any other link.

mod comparison;
mod copies;
mod direct;

use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use crate::base::counters::Counters;
use crate::base::error::{Error, Result};
use crate::base::metrics::LinkKind;
use crate::flow::{Burst, Cut, Flow, Gauges, Limits, Outcome, PathId, Slice, Tracked, Turn};
use crate::link::admit::admit;
use crate::link::failures::{locally_unregistered, refusal};
use crate::link::job::{Job, Selection};
use crate::link::machine::{Carrier, Pace, StateMachine};
use crate::link::wake_ups::WakeUps;
use crate::memory::{BLOCK_BYTES, Bindings, Chunk, RegionTable, Staging, StagingHandle};
use crate::wire::Op;
use crate::wire::stream::Verdict;
use comparison::Comparison;
use copies::Copies;
use direct::{Direct, Ordered};

/// Bursts that a GPU copies without staging, so that one launch takes many while the next are cut.
const DIRECT_BURSTS: u32 = 64;

/// Of the other bursts one is out at a time, and its size is how long the lock is held.
const LIMITS: Limits = Limits {
    pool_slices: u32::MAX,
    path_slices: 256 * DIRECT_BURSTS,
    path_bytes: BLOCK_BYTES as u64 * DIRECT_BURSTS as u64,
    burst_slices: 256,
    burst_bytes: BLOCK_BYTES as u32,
};

pub struct Local {
    // Before `flow`, so that a device copy ends before its job does.
    staged: Option<(Burst, Ends)>,
    direct: VecDeque<Ordered>,
    checking: Option<(Burst, Comparison)>,
    /// Empty between turns.
    copies: Copies,
    flow: Flow<Job>,
    regions: Arc<RegionTable>,
    counters: Counters,
    wake_ups: WakeUps,
    staging_handle: StagingHandle,
}

/// How the slices of one burst are copied.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Host,
    Staged,
    Direct,
}

/// Both sides of some slices.
#[derive(Default)]
struct Ends {
    source: Chunk,
    target: Chunk,
}

impl Ends {
    fn is_staged(&self) -> bool {
        self.source.is_staged() || self.target.is_staged()
    }

    /// Gives whether the two ranges overlap.
    fn add(&mut self, regions: &RegionTable, job: &Job, mut slice: Slice) -> Result<bool> {
        let descriptor = job.descriptor(slice.descriptor);
        let overlaps = descriptor.overlaps_itself();
        // As `memmove` does, copy from the end when the target lies above the source.
        if overlaps && (descriptor.local < descriptor.remote) == (job.op == Op::Write) {
            slice.offset = descriptor.length - slice.offset - u64::from(slice.bytes);
        }
        let Self { source, target } = self;
        let (local, remote) = if job.op == Op::Write { (source, target) } else { (target, source) };
        let entry = job.entry(slice);
        match admit(&regions.binder(), &mut Bindings::default(), remote, 0, job.op, entry, job.horizon) {
            Verdict::Done if job.add_local(local, 0, slice) => Ok(overlaps),
            Verdict::Done => Err(locally_unregistered()),
            verdict => Err(refusal(verdict)),
        }
    }

    /// Copies a slice of host memory at once.
    fn copy(&mut self, overlaps: bool) {
        if overlaps {
            self.source.set_aside();
        }
        self.target.fill_from(&mut self.source);
    }

    fn has_begun_to_write(&self) -> bool {
        self.target.remaining() == 0
    }

    fn poll(&mut self, staging_handle: &StagingHandle) -> Poll<Result<()>> {
        if !self.has_begun_to_write() {
            ready!(self.source.load(staging_handle))?;
            if !self.target.make_room(staging_handle) {
                return Poll::Pending;
            }
            self.target.fill_from(&mut self.source);
            self.source.clear();
        }
        self.target.store(staging_handle)
    }
}

impl Local {
    pub fn new(regions: Arc<RegionTable>, staging: Arc<Staging>, counters: Counters) -> io::Result<Self> {
        let flow =
            Flow::new(LIMITS, Duration::MAX, counters.clone(), Gauges::default()).over(LinkKind::Local, None);
        let wake_ups = WakeUps::new(staging)?;
        Ok(Self {
            staged: None,
            direct: VecDeque::new(),
            checking: None,
            copies: Copies::default(),
            flow,
            regions,
            counters,
            staging_handle: wake_ups.staging_handle(0),
            wake_ups,
        })
    }

    fn begin(&mut self, now: Instant) {
        let Some(turn) = self.flow.next_turn() else { return };
        if self.flow.job_of(&turn).has_checks_due() {
            return self.begin_checks(now, turn);
        }
        let (mut one, mut staged, mut direct) = (Ends::default(), Ends::default(), Direct::default());
        let (mut view, mut way) = (None, None);
        let burst = self.flow.cut(now, turn, |job, slice| {
            let may_be = |wanted| way.is_none_or(|way| way == wanted);
            if may_be(Way::Host)
                && self.copies.add(view.get_or_insert_with(|| self.regions.binder()), job, slice)
            {
                way = Some(Way::Host);
                return Cut::Take(slice.bytes);
            } else if may_be(Way::Direct)
                && direct.add(view.get_or_insert_with(|| self.regions.binder()), job, slice)
            {
                way = Some(Way::Direct);
                return Cut::Take(slice.bytes);
            }
            // Registering must not wait for a copy, and slices are copied in their order.
            view = None;
            self.copies.make();
            let added = one.add(&self.regions, job, slice);
            let own = if one.is_staged() { Way::Staged } else { Way::Host };
            let cut = match added {
                Err(why) => Cut::Refuse(why),
                // A staged burst may be given back, so it holds no slice that is already copied.
                Ok(_) if *way.get_or_insert(own) != own => Cut::Full,
                Ok(_) if one.is_staged() => {
                    staged.source.append(&mut one.source);
                    staged.target.append(&mut one.target);
                    Cut::Take(slice.bytes)
                }
                Ok(overlaps) => {
                    one.copy(overlaps);
                    Cut::Take(slice.bytes)
                }
            };
            one.source.clear();
            one.target.clear();
            cut
        });
        drop(view);
        self.copies.make();
        match burst {
            Some(burst) if way == Some(Way::Direct) => {
                self.direct.push_back(direct.order(burst, &self.staging_handle))
            }
            burst => self.staged = burst.map(|burst| (burst, staged)),
        }
    }

    fn begin_checks(&mut self, now: Instant, turn: Turn) {
        let mut comparison = Comparison::default();
        let burst = self.flow.cut(now, turn, |job, slice| {
            comparison.add(&self.regions, job, slice).map_or_else(Cut::Refuse, |()| Cut::Take(slice.bytes))
        });
        self.checking = burst.map(|burst| (burst, comparison));
    }

    /// As `finish`.
    fn finish_checks(&mut self, now: Instant) -> bool {
        let Some((burst, comparison)) = &mut self.checking else { return true };
        let Poll::Ready(hashes) = comparison.poll(burst, &self.staging_handle) else { return false };
        let burst = self.checking.take().expect("it was just polled").0;
        let outcome = |(place, &slice): (usize, _)| match &hashes {
            Ok([local, remote]) => self.flow.job(&burst).job.compare(slice, local[place], remote[place]),
            Err(why) => Outcome::Failed(why.clone()),
        };
        let outcomes: Vec<_> = burst.slices().iter().enumerate().map(outcome).collect();
        self.flow.retire(now, burst, |place| outcomes[place].clone());
        true
    }

    /// Gives whether no burst is out any more.
    fn finish(&mut self, now: Instant) -> bool {
        let Some((_, ends)) = &mut self.staged else { return self.finish_checks(now) };
        let Poll::Ready(result) = ends.poll(&self.staging_handle) else { return false };
        let burst = self.staged.take().expect("it was just polled").0;
        self.retire(now, burst, result);
        true
    }

    /// Gives whether any has ended.
    fn finish_direct(&mut self, now: Instant) -> bool {
        let before = self.direct.len();
        while let Some(Poll::Ready(result)) = self.direct.front_mut().map(Ordered::poll) {
            let (burst, _) = self.direct.pop_front().expect("it was just polled").end();
            self.retire(now, burst, result);
        }
        self.direct.len() < before
    }

    /// Stops the direct copies that `selection` concerns. One that has begun is finished.
    fn recall_direct(&mut self, now: Instant, selection: Selection) {
        let mut recalled = Vec::new();
        // From the back, so that the copier does not begin the next while one is waited for.
        for ordered in std::mem::take(&mut self.direct).into_iter().rev() {
            if selection.touches(&self.flow.job(&ordered.burst).job) || ordered.uses_closed_region() {
                recalled.push(ordered.end());
            } else {
                self.direct.push_front(ordered);
            }
        }
        if !recalled.is_empty() {
            // A burst that has ended may have waited behind these.
            self.staging_handle.waker.wake_by_ref();
        }
        for (burst, result) in recalled.into_iter().rev() {
            match result {
                Some(result) => self.retire(now, burst, result),
                None => self.flow.retire(now, burst, |_| Outcome::Again),
            }
        }
    }

    fn retire(&mut self, now: Instant, burst: Burst, result: Result<()>) {
        if result.is_ok() {
            self.counters.add(LinkKind::Local.counter(self.flow.job(&burst).job.op), burst.bytes());
        }
        self.flow.retire(now, burst, |_| result.clone().map_or_else(Outcome::Failed, |()| Outcome::Done));
    }
}

impl StateMachine for Local {
    fn turn(&mut self, now: Instant) -> Pace {
        self.wake_ups.take();
        let idle = if self.finish_direct(now) { Pace::Moved } else { Pace::Asleep(None) };
        if self.staged.is_none() && self.checking.is_none() {
            if !self.flow.has_turns() {
                return idle;
            }
            self.begin(now);
        }
        if self.finish(now) { Pace::Moved } else { idle }
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        vec![self.wake_ups.fd()]
    }

    fn withdraw(&mut self, now: Instant, selection: Selection, why: &Error) {
        self.recall_direct(now, selection);
        let is_touched = |(burst, ends): &mut (Burst, Ends)| {
            selection.touches(&self.flow.job(burst).job)
                || ends.source.uses_closed_region()
                || ends.target.uses_closed_region()
        };
        if let Some((burst, mut ends)) = self.staged.take_if(is_touched) {
            // A copy within one range cannot be made twice, so one that has begun to write is finished.
            let stored = ends.has_begun_to_write().then(|| ends.target.store_now());
            drop(ends);
            match stored {
                Some(result) => self.retire(now, burst, result),
                None => self.flow.retire(now, burst, |_| Outcome::Again),
            }
        }
        let is_touched = |(burst, comparison): &mut (Burst, Comparison)| {
            selection.touches(&self.flow.job(burst).job) || comparison.uses_closed_region()
        };
        if let Some((burst, comparison)) = self.checking.take_if(is_touched) {
            drop(comparison);
            self.flow.retire(now, burst, |_| Outcome::Again);
        }
        for path in self.flow.busy_paths() {
            selection.fail(&mut self.flow, path, why);
        }
    }
}

impl Carrier for Local {
    fn flow(&mut self) -> &mut Flow<Job> {
        &mut self.flow
    }

    fn enqueue(&mut self, _: PathId, mut job: Tracked<Job>) {
        job.job.routing.is_local = true;
        self.flow.enqueue(0, job);
        self.flow.set_open(0, true);
    }
}
