//! Spreading one peer's work over several streams, because one core cannot fill a fast link.
//!
//! Each extra lane is a `Peer` of its own with the first one's key and name, on another worker. So it
//! reconnects, replays and is fenced as any peer is. It gets work only while it is connected to the same
//! start and epoch as the first.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Incarnation, Peer, Reach, State};
use crate::base::counters::Counter;
use crate::base::sync::lock;
use crate::base::sys;
use crate::engine::Engine;
use crate::engine::batch::Batch;
use crate::flow::Tracked;
use crate::link::job::{Descriptor, Job};
use crate::link::spread::{self, Sorting};
use crate::link::stream::part::{Part, Parts};

/// Less is not worth waking another thread for.
const PART_MIN_BYTES: u64 = 2 << 20;
/// The same for a whole job, when it would have to queue behind others.
const QUEUED_MIN_BYTES: u64 = 64 << 10;
const REDIAL_PAUSE: Duration = Duration::from_secs(1);
/// With this many streams an engine's workers are busy enough, and its descriptors are for new peers.
const STREAMS_MAX: usize = 1024;

#[derive(Default)]
pub struct ExtraLanes {
    peers: Vec<Arc<Peer>>,
    dialled_at: Option<Instant>,
    turn: usize,
}

impl Engine {
    pub(in crate::engine) fn has_room_for_lanes(&self) -> bool {
        let dials = Arc::strong_count(&self.lane_dials) - 1;
        self.counters.get(Counter::StreamConnections) as usize + dials
            < STREAMS_MAX.min(sys::open_files_max() / 4)
    }
}

impl State {
    /// `None` unless it is connected, and all its work takes the stream.
    fn era_on_stream(&self) -> Option<Incarnation> {
        let is_up = matches!(self.session.as_ref()?.up, Some((Reach::Stream, _)));
        (is_up && self.route.is_none()).then(|| self.incarnation.clone())
    }
}

impl Peer {
    /// Whether it is an extra lane that no work depends on.
    pub(in crate::engine) fn is_spare(&self) -> bool {
        self.rank > 0 && lock(&self.state).bound.is_none()
    }

    pub(super) fn extra_lanes(&self) -> Vec<Arc<Self>> {
        lock(&self.extra_lanes).peers.clone()
    }

    /// Never waits for the peer.
    pub(in crate::engine) fn spread(self: &Arc<Self>, engine: &Arc<Engine>, batch: &Batch, job: Job) {
        let on_first_lane = |job| batch.note_link(self.submit(engine, job));
        if engine.settings.lanes == 1 {
            return on_first_lane(job.into());
        }
        let bytes = job.total_bytes();
        let is_alone = engine.counters.get(Counter::DescriptorsWaiting) <= job.descriptors.len() as u64;
        let is_worth_it = bytes >= if is_alone { 2 * PART_MIN_BYTES } else { QUEUED_MIN_BYTES };
        // Held until each part is in a lane, so that a fence or a restart that this lane learns of finds them all.
        let mut state = lock(&self.state);
        let Some(incarnation) = state.era_on_stream().filter(|_| is_worth_it) else {
            drop(state);
            return on_first_lane(job.into());
        };
        let lanes = self.lanes_in_turn(engine);
        let count = (bytes / PART_MIN_BYTES).clamp(1, lanes.len() as u64);
        let mut own_link = None;
        for (lane, part) in lanes.iter().cycle().zip(split(job.into(), bytes, count)) {
            let own_part = if lane.rank == 0 { Some(part) } else { lane.offer(engine, &incarnation, part) };
            own_link = own_part.map(|part| self.dispatch(engine, &mut state, part)).or(own_link);
        }
        drop(state);
        // The caller drives only this one, or the other lanes' threads would leave their work to it.
        if let Some(link) = own_link {
            link.assist();
            batch.note_link(link);
        }
    }

    /// Gives the job back unless this lane is connected in `incarnation`.
    fn offer(&self, engine: &Engine, incarnation: &Incarnation, job: Tracked<Job>) -> Option<Tracked<Job>> {
        let state = &mut *lock(&self.state);
        if state.era_on_stream().is_none_or(|own| own.differs_from(incarnation)) {
            return Some(job);
        }
        self.dispatch(engine, state, job);
        None
    }

    /// Those that are connected, from a different one each time. Dials the others.
    fn lanes_in_turn(self: &Arc<Self>, engine: &Arc<Engine>) -> Vec<Arc<Self>> {
        let lanes = &mut *lock(&self.extra_lanes);
        if lanes.peers.is_empty() {
            let lane = |rank| Arc::new(Self { rank, ..Self::new(self.key, &self.name) });
            lanes.peers = (1..engine.settings.lanes as u64).map(lane).collect();
        }
        let (mut up, down): (Vec<_>, Vec<_>) =
            lanes.peers.iter().cloned().partition(|lane| lock(&lane.state).era_on_stream().is_some());
        if !down.is_empty() && lanes.dialled_at.is_none_or(|at| at.elapsed() > REDIAL_PAUSE) {
            lanes.dialled_at = Some(Instant::now());
            for lane in
                down.iter().filter(|lane| lane.is_at_rest()).take_while(|_| engine.has_room_for_lanes())
            {
                let (dial, answer) = (engine.lane_dials.clone(), lane.reach(engine));
                engine.runtime.spawn(async move {
                    let _ = answer.get().await;
                    drop(dial);
                });
            }
        }
        up.push(self.clone());
        lanes.turn = (lanes.turn + 1) % up.len();
        up.rotate_left(lanes.turn);
        up
    }
}

/// The target checks a descriptor as a whole, and any lane suits any memory.
struct WholeDescriptors;

impl Sorting for WholeDescriptors {
    fn class_of(&mut self, _: &Job, _: &Descriptor, _: u64) -> usize {
        0
    }

    fn may_cut(&self, _: &Descriptor) -> bool {
        false
    }
}

/// Into at most `count` parts of about equal size.
fn split(job: Tracked<Job>, bytes: u64, count: u64) -> Vec<Tracked<Job>> {
    if count == 1 || job.job.descriptors.len() == 1 {
        return vec![job];
    }
    let (pieces, parts) =
        (spread::split(job, bytes.div_ceil(count), &mut WholeDescriptors), Parts::default());
    let join = |(number, (_, mut piece)): (usize, (usize, Tracked<Job>))| {
        piece.job.part = Some(Part { parts: parts.clone(), number });
        piece
    };
    pieces.into_iter().enumerate().map(join).collect()
}
