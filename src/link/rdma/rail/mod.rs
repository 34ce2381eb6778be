//! One NIC as a state machine: its completion queue, its credits and its paths.
//!
//! Every work request holds a completion-queue credit, signalled or not, because each one completes
//! when its queue pair fails. Credits come back in two ways only: the success of their chain's last
//! request, or `close`, after which the queue provably holds nothing of that endpoint.

mod answer;
mod dial;
mod handover;
mod health;
mod posting;
mod qps;
mod rebuild;
mod recovery;
mod revoked;
mod routes;
mod sealing;
mod shares;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use dial::Step;
pub use health::Health;
#[cfg(test)]
pub use sealing::DRAIN_TIME;

use super::Context;
use super::bounce::BouncePool;
use super::chain::Chain;
use super::nic::{Completion, CompletionQueue, Nic};
use super::path::{Endpoint, Path, PathKey};
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, Result, error};
use crate::flow::{Burst, DEADLINE_TICK, Flow, Gauges, Limits, PathId, Tracked};
use crate::link::job::{Job, LinkKind, Selection};
use crate::link::own::Own;
use crate::link::seal::Unsealed;
use crate::link::wake_ups::WakeUps;
use crate::link::worker::{Carrier, LINGER, Pace, StateMachine};

/// As many as one staging block holds of 16 KiB each.
const CHAIN_REQUESTS: u32 = 64;
const CHAIN_BYTES: u32 = 1 << 20;
/// 400 Gb/s for over 150 µs.
const PATH_BYTES: u64 = 8 << 20;
/// Few, because a software NIC moves the bytes inside the call that posts them.
const TURN_CHAINS: usize = 4;
/// Looking for events is a system call, so a busy rail does it only this often.
const EVENT_INTERVAL: Duration = Duration::from_millis(1);

pub struct Rail {
    // First, so that the NIC stops before leases, bounce blocks and jobs are dropped.
    cq: Box<dyn CompletionQueue>,
    paths: BTreeMap<PathId, Path>,
    lanes: BTreeMap<PathKey, PathId>,
    /// The lane of each live endpoint, by attempt.
    attempts: BTreeMap<u64, PathId>,
    flow: Flow<Job>,
    unsealed: Unsealed<PathId>,
    nic: Arc<dyn Nic>,
    own: Arc<Own>,
    counters: Counters,
    send_queue_depth: u32,
    stock_qps: usize,
    /// The last lane id or attempt given out.
    serial: u64,
    /// Asks for a `mend` task. Called under the worker's lock.
    pub(super) call_mender: Box<dyn Fn(PathId) + Send>,
    /// Why the NIC can no longer be used.
    dead: Option<Error>,
    /// A queue pair could not be destroyed, so some peer may still write through it.
    stuck_qp: Option<Error>,
    /// Why the completion queue cannot be used until it is rebuilt.
    queue_failure: Option<Error>,
    /// The credits that the completion queue has to have room for.
    queue_depth: u32,
    index: usize,
    slice_max_bytes: u32,
    pool: BouncePool,
    wake_ups: WakeUps,
    /// Lanes with a job that is held until a block comes free, or until a chain of its own is retired,
    /// which may be on another rail.
    awaiting_room: Vec<PathId>,
    /// Lanes whose endpoint has failed and is yet to be closed.
    broken: Vec<PathId>,
    /// Lanes that want a probe, or have one out.
    probing: BTreeSet<PathId>,
    completions: Vec<Completion>,
    /// Retired and empty, so that the next ones need no allocation.
    spare_chains: Vec<Chain>,
    /// The last success on any path.
    answered_at: Option<Instant>,
    moved_at: Option<Instant>,
    events_due: Option<Instant>,
    tick_due: Option<Instant>,
}

impl Rail {
    pub fn new(index: usize, nic: Arc<dyn Nic>, context: &Context) -> Result<Self> {
        let Context { own, settings, counters, staging, .. } = context.clone();
        let wake_ups =
            WakeUps::new(staging).map_err(|why| error!(Internal, "cannot make an eventfd: {why}"))?;
        let mut cq = nic.open_cq(settings.rdma.cq_depth)?;
        // A device may grant less than was asked, and shows its send-queue limit only by granting a queue.
        let pool_slices = cq.depth().min(settings.rdma.cq_depth);
        let wanted_depth = settings.rdma.send_queue_depth.min(pool_slices);
        let trial = cq.create_qp(wanted_depth)?;
        cq.destroy_qp(trial.number)?;
        let send_queue_depth = trial.depth.min(wanted_depth);
        let limits = Limits {
            pool_slices,
            path_slices: send_queue_depth,
            path_bytes: PATH_BYTES,
            burst_slices: CHAIN_REQUESTS,
            burst_bytes: CHAIN_BYTES,
        };
        let gauges = Gauges {
            in_use: Some(Counter::RdmaCreditsInUse),
            high_water: Some(Counter::RdmaCreditsHighWater),
        };
        Ok(Self {
            cq,
            paths: BTreeMap::new(),
            lanes: BTreeMap::new(),
            attempts: BTreeMap::new(),
            flow: Flow::new(limits, settings.timeout, counters.clone(), gauges)
                .over(LinkKind::Rdma, Some(&nic.info().name)),
            unsealed: Unsealed::default(),
            slice_max_bytes: settings.rdma.slice_bytes.min(nic.info().message_max_bytes),
            pool: BouncePool::new(nic.clone(), index, wake_ups.staging_handle(0)),
            wake_ups,
            nic,
            own,
            counters,
            send_queue_depth,
            stock_qps: settings.rdma.stock_qps,
            serial: 0,
            call_mender: Box::new(drop),
            dead: None,
            stuck_qp: None,
            queue_failure: None,
            queue_depth: pool_slices,
            index,
            awaiting_room: Vec::new(),
            broken: Vec::new(),
            probing: BTreeSet::new(),
            completions: Vec::new(),
            spare_chains: Vec::new(),
            answered_at: None,
            moved_at: None,
            events_due: None,
            tick_due: None,
        })
    }

    fn endpoint(&mut self, lane: PathId) -> Option<&mut Endpoint> {
        self.paths.get_mut(&lane)?.endpoint.as_mut()
    }

    /// Whether completions can be counted on to come.
    fn is_sound(&self) -> bool {
        self.dead.is_none() && self.queue_failure.is_none()
    }

    fn work(&mut self, now: Instant) -> Pace {
        let mut moved = self.reap(now);
        if !self.wake_ups.take().is_empty() {
            self.release_awaiting();
        }
        if self.events_due.is_none_or(|due| now >= due) {
            self.events_due = Some(now + EVENT_INTERVAL);
            self.take_events(now);
        }
        if let Some(why) = self.dead.clone() {
            self.bury(now, &why);
            self.pool.drop_claims();
            return Pace::Off(None);
        } else if self.queue_failure.is_some() {
            return self.rebuild(now);
        }
        if self.tick_due.is_none_or(|due| now >= due) {
            self.tick_due = Some(now + DEADLINE_TICK);
            self.release_awaiting();
            self.take_down_stalled(now);
            self.drain_before_deadlines(now);
        }
        self.post_probes(now);
        for _ in 0..TURN_CHAINS {
            let Some(turn) = self.flow.next_turn() else { break };
            self.post(now, turn);
            moved = true;
        }
        if self.awaiting_room.is_empty() && !self.flow.has_turns() {
            self.pool.drop_claims();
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
            self.cq.arm().unwrap_or_else(|why| self.lose_queue(why));
            // A completion may have come just before the arming, and `expire` may have freed credits.
            if !self.reap(now) && self.is_sound() && !self.flow.has_turns() {
                let is_idle = self.flow.is_idle() && self.probing.is_empty();
                return Pace::Asleep((!is_idle).then_some(DEADLINE_TICK));
            }
        }
        self.moved_at = Some(self.nic.now());
        Pace::Moved
    }
}

impl StateMachine for Rail {
    fn turn(&mut self, now: Instant) -> Pace {
        self.unsealed.seal_void(now);
        let pace = self.work(now);
        self.unsealed.bound(now, pace)
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        [self.cq.wake_fds(), vec![self.wake_ups.fd()]].concat()
    }

    fn withdraw(&mut self, now: Instant, selection: Selection, why: &Error) {
        self.unsealed.seal_void(now);
        while self.reap(now) {}
        let mut lanes = self.flow.busy_paths();
        lanes.retain(|&lane| {
            selection.fail(&mut self.flow, lane, why);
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
        self.reopen(&lanes);
    }

    fn is_sealed(&self) -> bool {
        self.unsealed.is_empty()
    }
}

impl Carrier for Rail {
    fn flow(&mut self) -> &mut Flow<Job> {
        &mut self.flow
    }

    fn enqueue(&mut self, lane: PathId, job: Tracked<Job>) {
        self.flow.enqueue(lane, job);
        self.tend(lane);
    }
}
