//! The data path of one NIC: posting under credits, reaping, and closing queue pairs.
//!
//! Every work request holds a completion-queue credit, signalled or not, because each one completes
//! when its queue pair fails. Credits come back in two ways only: the success of their chain's last
//! request, or `close`, after which the queue provably holds nothing of that endpoint.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::bounce::{BLOCKS_PER_PATH, BouncePool};
use super::chain::{Chain, ChainBuilder, Wait, attempt_of, request_id};
use super::nic::{Completion, Event, Nic, Queues, Status};
use super::path::{Endpoint, Failure, Path, PathKey};
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, Result, error};
use crate::base::settings::Settings;
use crate::flow::{Burst, Flow, Gauges, LaneId, Limits, Outcome, Tracked, Turn};
use crate::link::own::Own;
use crate::link::transfer::{LinkKind, Selection, Transfer, no_progress};
use crate::link::worker::{Carrier, LINGER, Machine, Pace};

const CHAIN_REQUESTS: u32 = 32;
const CHAIN_BYTES: u32 = 1 << 20;
/// 400 Gb/s for over 150 µs.
const PATH_BYTES: u64 = 8 << 20;
/// Few, because a software NIC moves the bytes inside the call that posts them.
const TURN_CHAINS: usize = 4;
/// A flush takes microseconds. Past this the pair is destroyed without it, to keep unregistering under 1 s.
const FLUSH_LIMIT: Duration = Duration::from_millis(100);
/// Looking for events is a system call, so a busy rail does it only this often.
const EVENT_INTERVAL: Duration = Duration::from_millis(1);
/// Keys that are rejected this often, with a fresh descriptor each time, will never work.
const REJECTIONS_MAX: u32 = 3;

pub struct Rail {
    // First, so that the NIC stops before leases, bounce blocks and jobs are dropped.
    pub(super) queues: Box<dyn Queues>,
    pub(super) paths: BTreeMap<LaneId, Path>,
    pub(super) lanes: BTreeMap<PathKey, LaneId>,
    /// The lane of each live endpoint, by attempt.
    pub(super) attempts: BTreeMap<u64, LaneId>,
    pub(super) flow: Flow<Transfer>,
    pub(super) nic: Arc<dyn Nic>,
    pub(super) own: Arc<Own>,
    pub(super) counters: Counters,
    pub(super) send_queue_depth: u32,
    pub(super) stock_pairs: usize,
    /// The last lane id or attempt given out.
    pub(super) serial: u64,
    /// Asks for a `mend` task. Called under the worker's lock.
    pub(super) call_mender: Box<dyn Fn(LaneId) + Send>,
    /// Why the NIC can no longer be used.
    pub(super) dead: Option<Error>,
    index: usize,
    slice_max_bytes: u32,
    pool: BouncePool,
    awaiting_block: Vec<LaneId>,
    /// Lanes whose endpoint has failed and is yet to be closed.
    broken: Vec<LaneId>,
    completions: Vec<Completion>,
    moved_at: Option<Instant>,
    events_due: Option<Instant>,
}

impl Rail {
    pub fn new(
        index: usize,
        nic: Arc<dyn Nic>,
        own: Arc<Own>,
        settings: &Settings,
        counters: Counters,
    ) -> Result<Self> {
        let mut queues = nic.open_queues(settings.rdma.cq_depth)?;
        // A device may grant less than was asked, and shows its send-queue limit only by granting a queue.
        let pool_slices = queues.depth().min(settings.rdma.cq_depth);
        let wanted_depth = settings.rdma.send_queue_depth.min(pool_slices);
        let trial = queues.create_pair(wanted_depth)?;
        queues.destroy_pair(trial.number)?;
        let send_queue_depth = trial.depth.min(wanted_depth);
        let limits = Limits {
            pool_slices,
            lane_slices: send_queue_depth,
            lane_bytes: PATH_BYTES,
            burst_slices: CHAIN_REQUESTS,
            burst_bytes: CHAIN_BYTES,
        };
        let gauges = Gauges {
            in_use: Some(Counter::RdmaCreditsInUse),
            high_water: Some(Counter::RdmaCreditsHighWater),
        };
        Ok(Self {
            queues,
            paths: BTreeMap::new(),
            lanes: BTreeMap::new(),
            attempts: BTreeMap::new(),
            flow: Flow::new(limits, settings.patience, counters.clone(), gauges),
            slice_max_bytes: settings.rdma.slice_bytes.min(nic.info().message_max_bytes),
            pool: BouncePool::new(nic.clone()),
            nic,
            own,
            counters,
            send_queue_depth,
            stock_pairs: settings.rdma.stock_pairs,
            serial: 0,
            call_mender: Box::new(drop),
            dead: None,
            index,
            awaiting_block: Vec::new(),
            broken: Vec::new(),
            completions: Vec::new(),
            moved_at: None,
            events_due: None,
        })
    }

    pub(super) fn endpoint(&mut self, lane: LaneId) -> Option<&mut Endpoint> {
        self.paths.get_mut(&lane)?.endpoint.as_mut()
    }

    /// Stops posting on the lane. `mend_broken` closes its endpoint.
    fn mark_broken(&mut self, lane: LaneId, failure: Failure) {
        if let Some(endpoint) = self.endpoint(lane).filter(|endpoint| endpoint.failure.is_none()) {
            endpoint.failure = Some(failure);
            self.broken.push(lane);
            self.flow.set_open(lane, false);
        }
    }

    fn post(&mut self, now: Instant, turn: Turn) {
        let lane = turn.lane;
        let path = self.paths.get_mut(&lane).expect("an open lane has a path");
        let (endpoint, route) =
            path.endpoint.as_mut().zip(path.route.as_mut()).expect("an open lane can post");
        let mut builder = ChainBuilder {
            chain: Chain::default(),
            nic: self.index,
            slice_max_bytes: self.slice_max_bytes,
            remote: &route.remote,
            pool: &mut self.pool,
            may_take_block: endpoint.chains.iter().filter(|(_, chain)| chain.block.is_some()).count()
                < BLOCKS_PER_PATH,
            wait: None,
        };
        let burst = self.flow.cut(now, turn, |job, slice| builder.offer(job, slice));
        let ChainBuilder { mut chain, wait, .. } = builder;
        match wait {
            Some(Wait::Descriptor(after)) => {
                route.want_refresh(after);
                self.tend(lane);
            }
            Some(Wait::Block) if !self.awaiting_block.contains(&lane) => self.awaiting_block.push(lane),
            _ => {}
        }
        match burst.map(|burst| (burst, chain.copy_out())) {
            Some((burst, Ok(()))) => self.post_chain(lane, burst, chain),
            Some((burst, Err(why))) => self.retire(now, burst, chain, |_| Outcome::Failed(why.clone())),
            None => self.release(chain),
        }
    }

    fn post_chain(&mut self, lane: LaneId, burst: Burst, mut chain: Chain) {
        let endpoint =
            self.paths.get_mut(&lane).and_then(|path| path.endpoint.as_mut()).expect("the lane can post");
        for request in &mut chain.requests {
            endpoint.sequence += 1;
            request.id = request_id(endpoint.attempt, endpoint.sequence);
        }
        // SAFETY: each local range is leased by the chain or is its block, and the chain is kept until
        // its last request succeeds or the pair is destroyed.
        let result = unsafe { self.queues.post(endpoint.pairs[0], &chain.requests) };
        endpoint.chains.push_back((burst, chain));
        // What was accepted may have no signalled request behind it, so only closing can retire it.
        if let Err(partial) = result {
            self.mark_broken(lane, Failure::Other(partial.error));
        }
    }

    /// Lets go of a chain's memory.
    fn release(&mut self, chain: Chain) {
        if let Some(block) = chain.block {
            self.pool.give_back(block);
            self.awaiting_block.drain(..).for_each(|lane| self.flow.release(lane));
        }
    }

    fn retire(&mut self, now: Instant, burst: Burst, chain: Chain, outcome: impl Fn(usize) -> Outcome) {
        self.release(chain);
        self.flow.retire(now, burst, outcome);
    }

    /// Takes some completions, and gives whether there were any.
    fn reap(&mut self, now: Instant) -> bool {
        let mut completions = std::mem::take(&mut self.completions);
        if let Err(why) = self.queues.poll(&mut completions) {
            self.dead.get_or_insert(why);
        }
        let any = !completions.is_empty();
        completions.drain(..).for_each(|completion| self.complete(now, completion));
        self.completions = completions;
        any
    }

    fn complete(&mut self, now: Instant, Completion { id, status }: Completion) {
        let Some(&lane) = self.attempts.get(&attempt_of(id)) else { return };
        if status != Status::Success {
            self.mark_broken(lane, Failure::Completion { id, status });
        }
        let path = self.paths.get_mut(&lane).expect("a live endpoint has a path");
        let Some((endpoint, route)) = path.endpoint.as_mut().zip(path.route.as_mut()) else { return };
        endpoint.drained = id == request_id(endpoint.attempt, endpoint.sequence);
        let ends_here =
            |(_, chain): &mut (Burst, Chain)| chain.requests.last().is_some_and(|last| last.id == id);
        if status == Status::Success
            && let Some((burst, mut chain)) = endpoint.chains.pop_front_if(ends_here)
        {
            (route.failures, route.last_failure) = (0, None);
            let outcome = chain.copy_in().map_or_else(Outcome::Failed, |()| Outcome::Done);
            self.counters.add(LinkKind::Rdma.counter(self.flow.job(&burst).job.op), burst.bytes());
            self.counters.add(Counter::RdmaBouncedBytes, chain.bounced_bytes.into());
            self.retire(now, burst, chain, |_| outcome.clone());
        }
    }

    /// Closes the lanes' endpoints. On return the NIC is done with their work, which waits to be sent again.
    pub(super) fn close(&mut self, now: Instant, lanes: &[LaneId]) {
        let is_flushing = |endpoint: &Endpoint| !endpoint.chains.is_empty() && !endpoint.drained;
        let mut pairs = Vec::new();
        for &lane in lanes {
            self.flow.set_open(lane, false);
            let Some(endpoint) = self.paths.get_mut(&lane).and_then(|path| path.endpoint.as_mut()) else {
                continue;
            };
            // The flushes that follow are no fault of the path.
            endpoint.failure.get_or_insert_with(|| Failure::Other(error!(Cancelled, "it was closed")));
            endpoint.drained |= is_flushing(endpoint) && self.queues.fail_pair(endpoint.pairs[0]).is_err();
            pairs.extend_from_slice(&endpoint.pairs);
        }
        let began = Instant::now();
        while lanes.iter().any(|&lane| self.endpoint(lane).is_some_and(|endpoint| is_flushing(endpoint)))
            && self.dead.is_none()
            && began.elapsed() < FLUSH_LIMIT
        {
            if !self.reap(now) {
                std::thread::yield_now();
            }
        }
        for pair in pairs {
            if let Err(why) = self.queues.destroy_pair(pair) {
                log::error!("{why}");
                self.dead.get_or_insert(why);
            }
        }
        // Some providers leave a destroyed pair's completions in the queue, where they still take room.
        while self.reap(now) {}
        for lane in lanes {
            let Some(endpoint) = self.paths.get_mut(lane).and_then(|path| path.endpoint.take()) else {
                continue;
            };
            self.attempts.remove(&endpoint.attempt);
            for (burst, chain) in endpoint.chains {
                self.retire(now, burst, chain, |_| Outcome::Again);
            }
        }
    }

    /// Closes the endpoints that have failed, so that their work is replayed on new ones.
    fn mend_broken(&mut self, now: Instant) {
        let mut lanes = std::mem::take(&mut self.broken);
        lanes.retain(|&lane| self.diagnose(now, lane));
        self.close(now, &lanes);
        lanes.into_iter().for_each(|lane| self.tend(lane));
    }

    /// Records why the lane's endpoint failed. False if it has been replaced meanwhile.
    fn diagnose(&mut self, now: Instant, lane: LaneId) -> bool {
        let Some(Path { key, endpoint: Some(endpoint), route, .. }) = self.paths.get_mut(&lane) else {
            return false;
        };
        let Some(failure) = &endpoint.failure else { return false };
        self.counters.add(Counter::RdmaQueuePairErrors, 1);
        let Some(route) = route else { return true };
        let cause = match failure {
            Failure::Completion { status: Status::Rejected(reason), .. } => reason,
            Failure::Completion { status: Status::RetryExceeded, .. } => {
                "no answer; check the GID index, the MTU and the link"
            }
            Failure::Completion { .. } => "its work was flushed",
            Failure::Other(why) => why.message(),
        };
        let ours = self.nic.info();
        let why = error!(
            Device,
            "the queue pair from {} (GID index {}) to {} failed: {cause}",
            ours.name,
            ours.gid_index,
            key.nic_path
        );
        // One break is routine: it is how a peer's unregistering shows.
        log::log!(if route.failures == 0 { log::Level::Info } else { log::Level::Warn }, "{why}");
        route.stale = true;
        route.want_refresh(now);
        route.failures += 1;
        route.last_failure = Some(why.clone());
        let Failure::Completion { id, status: Status::Rejected(_) } = *failure else { return true };
        let suspect = endpoint
            .chains
            .iter()
            .find_map(|(burst, chain)| Some((burst, chain.requests[chain.place_of(id)?])));
        if let Some((burst, request)) = suspect {
            let keys = (request.local_key, request.remote_key);
            route.rejected = (keys, if route.rejected.0 == keys { route.rejected.1 + 1 } else { 1 });
            if let (REJECTIONS_MAX.., Some(region)) =
                (route.rejected.1, route.remote.locate(request.remote_address, 1, 0))
            {
                let batch = self.flow.job(burst).job.batch;
                let uses_region = |job: &Transfer, index| {
                    job.batch == batch
                        && region.overlaps(job.descriptor(index).remote, job.descriptor(index).length)
                };
                self.flow.visit(lane, |job| job.fail(&why, uses_region));
            }
        }
        true
    }

    /// Fails all the lane's work.
    pub(super) fn give_up(&mut self, now: Instant, lane: LaneId, why: &Error) {
        self.flow.visit(lane, |job| job.fail(why, |_, _| true));
        self.close(now, &[lane]);
    }

    fn take_events(&mut self) {
        let mut events = Vec::new();
        self.queues.take_events(&mut events);
        let name = self.nic.info().name.clone();
        for event in events {
            match event {
                Event::QueueOverrun => {
                    self.counters.add(Counter::RdmaCqErrors, 1);
                    self.dead.get_or_insert(error!(
                        Device,
                        "the completion queue of {name} overran; please report it"
                    ));
                }
                Event::DeviceFailed => {
                    _ = self.dead.get_or_insert(error!(Device, "{name} has failed; see the kernel log"))
                }
                Event::PairFailed(pair) => {
                    let owns = |path: &Path| {
                        path.endpoint.as_ref().is_some_and(|endpoint| endpoint.pairs.contains(&pair))
                    };
                    if let Some((&lane, _)) = self.paths.iter().find(|(_, path)| owns(path)) {
                        self.mark_broken(
                            lane,
                            Failure::Other(error!(Device, "the NIC moved it to the error state")),
                        );
                    }
                }
                Event::PortDown => log::warn!("the port of {name} is down"),
                Event::PortUp => log::info!("the port of {name} is up"),
                Event::Other(event) => log::info!("{name} reports: {event}"),
            }
        }
    }

    fn expire(&mut self, now: Instant) {
        for lane in self.flow.overdue(now) {
            let mut why = no_progress(Some(LinkKind::Rdma), self.flow.patience());
            if let Some(last) =
                self.paths.get(&lane).and_then(|path| path.route.as_ref()?.last_failure.as_ref())
            {
                why = error!(Timeout, "{why} Last failure: {last}");
            }
            self.close(now, &[lane]);
            self.flow.expire(now, lane, &why);
            self.tend(lane);
        }
    }

    /// A NIC that has failed may have lost completions, so its work ends from our own records.
    fn bury(&mut self, now: Instant, why: &Error) {
        if !self.attempts.is_empty() {
            log::error!("{why}");
        }
        let lanes: Vec<LaneId> = self.attempts.values().copied().chain(self.flow.busy_lanes()).collect();
        lanes.into_iter().for_each(|lane| self.give_up(now, lane, why));
    }
}

impl Machine for Rail {
    fn turn(&mut self, now: Instant) -> Pace {
        let mut moved = self.reap(now);
        if self.events_due.is_none_or(|due| now >= due) {
            self.events_due = Some(now + EVENT_INTERVAL);
            self.take_events();
        }
        if let Some(why) = self.dead.clone() {
            self.bury(now, &why);
            self.events_due = None;
            return Pace::Asleep(None);
        }
        for _ in 0..TURN_CHAINS {
            let Some(turn) = self.flow.next_turn() else { break };
            self.post(now, turn);
            moved = true;
        }
        self.expire(now);
        while !self.broken.is_empty() {
            self.mend_broken(now);
            moved = true;
        }
        if !moved && self.moved_at.is_some_and(|at| now < at + LINGER) {
            return Pace::Watching;
        } else if !moved {
            self.events_due = None;
            self.dead = self.dead.take().or(self.queues.arm().err());
            // A completion may have come just before the arming, and `expire` may have freed credits.
            if !self.reap(now) && self.dead.is_none() && !self.flow.has_turns() {
                return Pace::asleep_with(&self.flow);
            }
        }
        self.moved_at = Some(Instant::now());
        Pace::Moved
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        self.queues.wake_fds()
    }

    fn withdraw(&mut self, now: Instant, selection: Selection, why: &Error) {
        while self.reap(now) {}
        let mut lanes = self.flow.busy_lanes();
        lanes.retain(|&lane| {
            self.flow.visit(lane, |job| _ = selection.fail(job, why));
            // Posted work cannot be called back, so its whole queue pair goes and the rest is replayed.
            let must_stop = |(burst, chain): &(Burst, Chain)| {
                let job = &self.flow.job(burst).job;
                chain.uses_closed_region()
                    || burst.slices().iter().any(|slice| selection.takes(job, slice.descriptor))
            };
            self.paths
                .get(&lane)
                .and_then(|path| path.endpoint.as_ref())
                .is_some_and(|endpoint| endpoint.chains.iter().any(must_stop))
        });
        self.close(now, &lanes);
        lanes.into_iter().for_each(|lane| self.tend(lane));
    }
}

impl Carrier for Rail {
    fn flow(&mut self) -> &mut Flow<Transfer> {
        &mut self.flow
    }

    fn enqueue(&mut self, lane: LaneId, job: Tracked<Transfer>) {
        self.flow.enqueue(lane, job);
        self.tend(lane);
    }
}
