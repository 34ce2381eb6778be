//! Transfers whose peer is this engine: a copy, under the same rules as on any other link.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admit::admit;
use super::transfer::{LinkKind, Selection, Transfer, locally_unregistered, refusal};
use super::worker::{Carrier, Machine, Pace};
use crate::base::counters::Counters;
use crate::base::error::{Error, Result};
use crate::flow::{Cut, Flow, Gauges, LaneId, Limits, Outcome, Slice, Tracked};
use crate::memory::{Bindings, Chunk, RegionTable};
use crate::wire::Op;
use crate::wire::stream::Verdict;

/// One burst is out at a time, and its size is how long the lock is held.
const LIMITS: Limits = Limits {
    pool_slices: 512,
    lane_slices: 256,
    lane_bytes: 1 << 20,
    burst_slices: 256,
    burst_bytes: 1 << 20,
};

pub struct Local {
    flow: Flow<Transfer>,
    regions: Arc<RegionTable>,
    counters: Counters,
}

impl Local {
    pub fn new(regions: Arc<RegionTable>, counters: Counters) -> Self {
        Self {
            flow: Flow::new(LIMITS, Duration::MAX, counters.clone(), Gauges::default()),
            regions,
            counters,
        }
    }
}

fn copy(regions: &RegionTable, job: &Transfer, mut slice: Slice, chunks: &mut [Chunk; 2]) -> Result<()> {
    let descriptor = job.descriptor(slice.descriptor);
    let overlaps = descriptor.local.abs_diff(descriptor.remote) < descriptor.length;
    // As `memmove` does, copy from the end when the target lies above the source.
    if overlaps && (descriptor.local < descriptor.remote) == (job.op == Op::Write) {
        slice.offset = descriptor.length - slice.offset - u64::from(slice.bytes);
    }
    let [local, remote] = chunks;
    let verdict =
        admit(&regions.binder(), &mut Bindings::default(), remote, 0, job.entry(slice), job.horizon);
    if verdict != Verdict::Done {
        return Err(refusal(verdict));
    } else if !job.add_local(local, 0, slice) {
        return Err(locally_unregistered());
    }
    let (source, target) = if job.op == Op::Write { (local, remote) } else { (remote, local) };
    source.load()?;
    if overlaps {
        source.set_aside();
    }
    target.fill_from(source);
    target.store()
}

impl Machine for Local {
    fn turn(&mut self, now: Instant) -> Pace {
        let Some(turn) = self.flow.next_turn() else { return Pace::Asleep(None) };
        let mut chunks = Default::default();
        let burst = self.flow.cut(now, turn, |job, slice| {
            let result = copy(&self.regions, job, slice, &mut chunks);
            chunks.iter_mut().for_each(Chunk::clear);
            result.map_or_else(Cut::Refuse, |()| Cut::Take(slice.bytes))
        });
        if let Some(burst) = burst {
            self.counters.add(LinkKind::Local.counter(self.flow.job(&burst).job.op), burst.bytes());
            self.flow.retire(now, burst, |_| Outcome::Done);
        }
        Pace::Moved
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        Vec::new()
    }

    fn withdraw(&mut self, _: Instant, selection: Selection, why: &Error) {
        for lane in self.flow.busy_lanes() {
            selection.fail(&mut self.flow, lane, why);
        }
    }
}

impl Carrier for Local {
    fn flow(&mut self) -> &mut Flow<Transfer> {
        &mut self.flow
    }

    fn enqueue(&mut self, _: LaneId, mut job: Tracked<Transfer>) {
        job.job.horizon = self.regions.last_generation();
        self.flow.enqueue(0, job);
        self.flow.set_open(0, true);
    }
}
