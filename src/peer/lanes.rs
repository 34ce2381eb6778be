//! A peer's streams as paths. One core cannot fill a fast link, so a large job takes several.
//!
//! The first lane is the control channel, and takes work even while it has no connection. The others are dialled
//! by the first job that is worth them, and are down to the dealer until they are connected.
//!
//! A peer on RDMA has one extra lane, over a ring, for the jobs that are packed. So a NIC that fails under them takes
//! no notice with it. That lane is dialled again without a ring for the writes that it has left unanswered.

use std::time::{Duration, Instant};

use super::dealer::{Dealer, Path};
use super::lane::{Lane, State};
use super::messages::{Action, Config, LinkId, Place};
use super::outbox::Outbox;
use crate::base::error::{Error, error};
use crate::flow::Tracked;
use crate::link::job::{Descriptor, HorizonShare, Job, SharedHorizon, Sorting, split};
use crate::link::machine::Command;
use crate::link::path::Outage;
use crate::wire::Identity;
use crate::wire::stream::NO_HORIZON;

/// The classes.
const FIRST_LANE: usize = 0;
const ANY_LANE: usize = 1;
const PACKED: usize = 2;

pub const RING_LANE: usize = 1;

/// From here on it is a socket's buffer that limits a lane, and not a core.
const FAR_ROUND_TRIP: Duration = Duration::from_millis(1);

/// Before an extra lane that no work depends on is dialled again.
const REDIAL_PAUSE: Duration = Duration::from_secs(1);
/// The same, after a dial for a ring has failed. Most causes last, and each attempt pins memory.
const RING_REDIAL_PAUSE: Duration = Duration::from_secs(10);
/// Between two probes of a busy ring's path. A ring cannot tell that its NIC has hung, but a rail can.
pub const RING_PROBE_PAUSE: Duration = Duration::from_millis(250);

pub struct Ring {
    /// Its place among the paths between the NICs.
    pub path: usize,
    pub probe_at: Instant,
}

pub struct Lanes {
    pub dealer: Dealer,
    /// As the dealer's paths.
    pub lanes: Vec<Lane>,
    /// While `RING_LANE` runs over RDMA, or is being dialled to.
    pub ring: Option<Ring>,
    /// The first lane had a GPU ring when it last asked for one. No other lane gets any.
    pub has_gpu_ring: bool,
    /// The most that share large jobs.
    count: usize,
}

/// The target checks a descriptor as a whole, and any lane suits any memory.
struct WholeDescriptors;

impl Sorting for WholeDescriptors {
    fn class_of(&mut self, _: &Job, _: &Descriptor, _: u64) -> usize {
        ANY_LANE
    }

    fn may_cut(&self, _: &Descriptor) -> bool {
        false
    }

    fn is_uniform(&self) -> bool {
        true
    }
}

/// Only the stream can keep a job out of memory that was registered again since it, or its sibling, began there.
pub fn is_tied_to_stream(job: &Job) -> bool {
    job.horizon != NO_HORIZON || job.routing.horizon_share.is_some()
}

fn path_of(now: Instant, lane: usize, out: &Outbox) -> Path {
    let mut path = Path::new(now, Place { link: LinkId::Stream(lane), path: out.path_id(lane as u64) });
    path.is_attached = true;
    path
}

impl Lanes {
    pub fn new(now: Instant, out: &Outbox) -> Self {
        Self {
            dealer: Dealer::new(path_of(now, 0, out), out.config.lane_piece_min_bytes),
            lanes: vec![Lane::default()],
            ring: None,
            has_gpu_ring: false,
            count: out.config.lanes,
        }
    }

    /// Of the first lane. It counts until the others have been added.
    pub fn heed_round_trip(&mut self, round_trip: Duration, out: &Outbox) {
        if round_trip >= FAR_ROUND_TRIP && self.lanes.len() == 1 {
            self.count = out.config.far_lanes;
        }
    }

    pub fn first(&mut self) -> &mut Path {
        &mut self.dealer.paths[0]
    }

    pub fn dial(&mut self, lane: usize, bound: Option<Identity>, out: &mut Outbox) {
        self.dial_over(None, lane, bound, out);
    }

    fn dial_over(
        &mut self,
        ring: Option<(usize, String)>,
        lane: usize,
        bound: Option<Identity>,
        out: &mut Outbox,
    ) {
        let (dial, is_extra) = (out.next_serial(), lane > 0);
        (self.lanes[lane].state, self.lanes[lane].dial) = (State::Dialling, dial);
        let is_spare = is_extra && !self.dealer.paths[lane].has_work();
        out.push(Action::Dial { lane, dial, only: bound.filter(|_| is_extra), is_spare, ring });
    }

    /// Gives whether the ring takes work. If not, it is dialled when that is due, over `path` between the `nics`.
    pub fn seek_ring(
        &mut self,
        now: Instant,
        (path, nics): (usize, &(usize, String)),
        bound: Option<Identity>,
        out: &mut Outbox,
    ) -> bool {
        self.add_extra_lanes(now, out);
        if !self.dealer.take_due(now, PACKED).is_empty() {
            self.ring = Some(Ring { path, probe_at: now });
            self.dial_over(Some(nics.clone()), RING_LANE, bound, out);
        }
        self.ring.is_some() && self.lanes[RING_LANE].is_up()
    }

    pub fn give_to_ring(&mut self, now: Instant, mut job: Tracked<Job>, out: &mut Outbox) {
        (job.job.routing.class, job.job.routing.is_packed) = (PACKED, true);
        self.give(now, job, out);
        out.rebalance_by(now + RING_PROBE_PAUSE);
    }

    /// For an extra lane that has lost its connection, or got none. Gives whether it had a ring.
    pub fn take_down(&mut self, now: Instant, lane: usize, why: Error) -> bool {
        let (path, was_for_ring) =
            (&mut self.dealer.paths[lane], self.ring.take_if(|_| lane == RING_LANE).is_some());
        let was_up = path.outage.is_none();
        let pause = if was_for_ring && !was_up { RING_REDIAL_PAUSE } else { REDIAL_PAUSE };
        let retry_at = matches!(self.lanes[lane].state, State::Idle).then_some(now + pause);
        path.set_outage(Some(Outage { why, refused_at: None, retry_at }));
        was_for_ring && was_up
    }

    pub fn give_to_first(&mut self, now: Instant, mut job: Tracked<Job>, out: &mut Outbox) {
        job.job.routing.class = FIRST_LANE;
        self.give(now, job, out);
    }

    fn give(&mut self, now: Instant, mut job: Tracked<Job>, out: &mut Outbox) {
        let lane = self.dealer.charge(now, &mut job.job).expect("the first lane is never down");
        out.command(self.dealer.paths[lane].place, Command::Submit(job));
    }

    /// For a peer whose work all takes the stream. `bound` is that peer, while the first lane is connected to it.
    pub fn spread(
        &mut self,
        now: Instant,
        mut job: Tracked<Job>,
        bound: impl FnOnce() -> Option<Identity>,
        out: &mut Outbox,
    ) {
        let Config { lane_job_min_bytes, lane_piece_min_bytes, .. } = out.config;
        if self.count == 1 || !self.lanes[0].is_up() || self.has_gpu_ring && job.job.gpu_for_ring().is_some()
        {
            return self.give_to_first(now, job, out);
        }
        let bytes = job.job.total_bytes();
        let worth_bytes = if self.dealer.has_work() { lane_job_min_bytes } else { 2 * lane_piece_min_bytes };
        if bytes < worth_bytes {
            return self.give_to_first(now, job, out);
        }
        self.add_extra_lanes(now, out);
        let bound = bound();
        self.dealer.take_due(now, ANY_LANE).into_iter().for_each(|lane| self.dial(lane, bound, out));
        job.job.routing.class = ANY_LANE;
        let count = (bytes / lane_piece_min_bytes).clamp(1, self.dealer.usable(ANY_LANE).count() as u64);
        if count == 1 || job.job.descriptors.len() == 1 || !job.is_untouched() || is_tied_to_stream(&job.job)
        {
            return self.give(now, job, out);
        }
        let shared = SharedHorizon::default();
        for (number, mut piece) in
            split(job, bytes.div_ceil(count), &mut WholeDescriptors).into_iter().enumerate()
        {
            piece.job.routing.horizon_share = Some(HorizonShare { shared: shared.clone(), number });
            self.give(now, piece, out);
        }
    }

    fn add_extra_lanes(&mut self, now: Instant, out: &Outbox) {
        if self.lanes.len() == 1 {
            self.lanes.resize_with(self.count.max(RING_LANE + 1), Lane::default);
            let why = error!(PeerLost, "it has not been dialled");
            self.dealer.paths.extend((1..self.lanes.len()).map(|lane| {
                let mut path = path_of(now, lane, out);
                path.set_outage(Some(Outage { why: why.clone(), refused_at: None, retry_at: Some(now) }));
                path
            }));
            let classes = [(0..self.count).collect(), vec![RING_LANE]];
            self.dealer.ranks.extend(classes.map(|lanes| vec![lanes]));
        }
    }
}
