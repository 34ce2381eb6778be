//! One connection at its dialling end, which turns bursts into requests.

mod answers;
mod ring;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::deferral::Deferrals;
use super::expiry::{Expiries, Stamp};
use super::goodbye;
use super::greeting::Welcomed;
use super::queueing::Queueing;
use crate::base::counters::Counters;
use crate::base::error::{Error, Result, error};
use crate::base::promise::Promise;
use crate::flow::{Burst, Cut, Flow, Outcome, PathId, Slice, Turn, Verifying};
use crate::link::failures::{locally_unregistered, unmapped};
use crate::link::job::{Clearance, Job, Selection, SharedHorizon};
use crate::link::path::{Listener, PathEvent};
use crate::link::pipe::loading::Loading;
use crate::link::pipe::poller::Connection;
use crate::link::pipe::{self, STAGED_AHEAD};
use crate::link::seal::Unsealed;
use crate::memory::{Chunk, Slot};
use crate::wire::stream::{self as wire, Kind};
use crate::wire::{Identity, Notice, Op};
use ring::{RingUse, Route};

/// Of the first request of a piece that others wait for.
const LEADING_BYTES: u32 = 4096;

const LONG_REQUEST_BYTES: u64 = 64 << 10;

/// Waiting to be sent to one peer.
const NOTICES_MAX: usize = 65_536;

pub type Delivery = Promise<Result<()>>;

pub struct Stream {
    target: Identity,
    expiries: Expiries,
    /// A write is held until the window has room.
    is_window_full: bool,
    loading: Loading,
    ring_use: RingUse,
    /// Replies come in this order.
    awaited: VecDeque<Awaited>,
    /// The outcomes of the first awaited burst, while its payload comes in. Empty while all are `Done`.
    receiving: Option<Vec<Outcome>>,
    /// Reads that have arrived, and are on their way to a device.
    storing: VecDeque<(Burst, Vec<Outcome>, Chunk)>,
    notices: VecDeque<(Notice, Delivery)>,
    /// Submits of which a piece is held here until another lane has their horizon.
    held: Vec<SharedHorizon>,
    listener: Listener,
    /// Why it is to close, once all that was sent has been answered.
    pub hang_up: Option<Error>,
    queueing: Queueing,
    /// Reads, writes and checks sent so far, and answered.
    pub requests: u64,
    answers: u64,
    deferrals: Deferrals,
    /// The newest generation that the target is known to have had.
    horizon: u64,
}

enum Awaited {
    Burst(Burst, Sent),
    /// With the hash of each slice's local end.
    Check(Burst, Vec<u64>),
    Notice(Delivery),
}

struct Sent {
    at: Instant,
    /// For a write.
    stamp: Option<Stamp>,
    /// Of the GPU ring. The target may use it until it has answered.
    slot: Option<Arc<Slot>>,
}

impl Stream {
    pub fn new(now: Instant, welcomed: &Welcomed, listener: Listener) -> Self {
        let (loading, awaited, receiving, storing, notices, held) = Default::default();
        Self {
            target: welcomed.identity,
            expiries: Expiries::new(now),
            is_window_full: false,
            loading,
            ring_use: RingUse::default(),
            awaited,
            receiving,
            storing,
            notices,
            held,
            listener,
            hang_up: None,
            queueing: Queueing::new(welcomed.pipe.round_trip()),
            requests: 0,
            answers: 0,
            deferrals: Deferrals::new(welcomed.defers),
            horizon: welcomed.horizon,
        }
    }

    /// A notice whose delivery is dropped before its turn is not sent.
    pub fn queue_notice(&mut self, notice: Notice) -> Delivery {
        let delivery = Delivery::default();
        while self.notices.pop_front_if(|(_, delivery)| delivery.is_abandoned()).is_some() {}
        if self.notices.len() < NOTICES_MAX {
            self.notices.push_back((notice, delivery.clone()));
        } else {
            delivery.set(Err(error!(Limit, "{NOTICES_MAX} notices are already waiting for this peer")));
        }
        delivery
    }

    /// The target is done with the writes that it has answered.
    pub fn seal_answered(&self, path: PathId, unsealed: &mut Unsealed<(PathId, Identity)>) {
        unsealed.seal_below((path, self.target), self.answers);
    }

    pub fn wants_data(&self) -> bool {
        self.storing.len() < STAGED_AHEAD
    }

    /// A lone read's block can come from memory while the target works.
    pub fn fetch_ahead(&self, flow: &Flow<Job>) {
        if let (1, Some(Awaited::Burst(burst, Sent { stamp: None, .. }))) =
            (self.awaited.len(), self.awaited.front())
        {
            flow.job(burst).job.fetch_lone_block();
        }
    }

    fn window_room(&self) -> u64 {
        self.expiries.room().saturating_sub(self.loading.bytes())
    }

    /// Notes the selected writes that are unanswered, and have not expired.
    pub fn leave_unsealed(
        &self,
        now: Instant,
        path: PathId,
        flow: &Flow<Job>,
        selection: Selection,
        unsealed: &mut Unsealed<(PathId, Identity)>,
    ) {
        // A region can close between this look and the next, and a hold harms no batch that does not fail.
        let selection =
            if matches!(selection, Selection::ClosedRegions { .. }) { Selection::All } else { selection };
        let requests = self.awaited.iter().filter_map(|awaited| match awaited {
            Awaited::Burst(burst, sent) => Some((burst, &sent.stamp)),
            Awaited::Check(burst, _) => Some((burst, &None)),
            Awaited::Notice(_) => None,
        });
        for (number, (burst, stamp)) in (self.answers..).zip(requests) {
            if let Some(stamp) = stamp.as_ref().filter(|stamp| now < stamp.void_at)
                && selection.touches(&flow.job(burst).job)
            {
                unsealed.add((path, self.target), number, &flow.job(burst).job, stamp.void_at);
            }
        }
    }
}

impl Connection<Stream> {
    /// All of a turn but cutting new bursts.
    pub fn serve(
        &mut self,
        now: Instant,
        path: PathId,
        flow: &mut Flow<Job>,
        counters: &Counters,
    ) -> Result<()> {
        let waker = &self.channel.staging_handle.waker;
        if self.state.held.extract_if(.., |shared| !shared.is_awaited(waker)).count() > 0 {
            flow.release(path);
        }
        if let Some(has_ring) = self.state.ring_use.result(&self.channel) {
            self.state.listener.tell(PathEvent::GpuRing(has_ring));
            flow.release(path);
        }
        self.send_notices()?;
        self.send_loaded(now, flow)?;
        self.receive(now, path, flow, counters)?;
        if self.state.is_window_full && self.state.window_room() > 0 {
            self.state.is_window_full = false;
            flow.release(path);
        }
        let is_quiet = || self.state.notices.is_empty() && self.state.awaited.is_empty();
        match &self.state.hang_up {
            Some(why) if is_quiet() => Err(why.clone()),
            _ => Ok(()),
        }
    }

    pub fn takes_bursts(&self) -> bool {
        self.state.hang_up.is_none()
            && !self.state.ring_use.is_full()
            && self.state.loading.takes_bursts(&self.channel)
    }

    /// Closes the connection, and gives its bursts back to the flow to be sent again.
    pub fn close(self, now: Instant, flow: &mut Flow<Job>, why: &Error) -> Listener {
        let Connection { mut channel, state: mut stream, .. } = self;
        let culprit = channel.faulty_burst(stream.awaited.len());
        goodbye::say(&mut channel);
        drop(channel);
        stream.loading.take_back(now, flow, Selection::All);
        // Every copy stops before any descriptor ends.
        let unstored: Vec<Burst> = stream.storing.into_iter().rev().map(|(burst, ..)| burst).collect();
        unstored.into_iter().for_each(|burst| flow.retire(now, burst, |_| Outcome::Again));
        for (place, awaited) in stream.awaited.into_iter().enumerate() {
            match awaited {
                Awaited::Burst(burst, _) => {
                    // A write that was never answered may have landed in a region that has been replaced since.
                    let job = flow.job_mut(&burst);
                    if job.horizon & wire::HORIZON_OF_REQUEST != 0 {
                        let is_bound = job.op == Op::Write && !job.routing.is_packed;
                        job.horizon = if is_bound { stream.horizon } else { wire::NO_HORIZON };
                        // So may a piece that leads, and it may end before it is ever answered.
                        let share = job.routing.horizon_share.take_if(|_| job.op == Op::Write);
                        share.into_iter().for_each(|share| share.learn(job.horizon));
                    }
                    flow.retire(now, burst, |_| {
                        if culprit == Some(place) { Outcome::Failed(unmapped()) } else { Outcome::Again }
                    });
                }
                Awaited::Check(burst, _) => flow.retire(now, burst, |_| Outcome::Again),
                // It may have arrived, and a notice is delivered at most once.
                Awaited::Notice(delivery) => delivery.set(Err(why.clone())),
            }
        }
        stream.notices.iter().for_each(|(_, delivery)| delivery.set(Err(why.clone())));
        stream.listener
    }

    fn send_notices(&mut self) -> Result<()> {
        self.channel.flush()?;
        while let Some((notice, delivery)) = self.state.notices.pop_front_if(|_| self.channel.takes_frames())
        {
            if !delivery.is_abandoned() {
                wire::encode_notice(&mut self.channel.heads, &notice);
                self.state.awaited.push_back(Awaited::Notice(delivery));
            }
        }
        Ok(())
    }

    pub fn post(&mut self, now: Instant, flow: &mut Flow<Job>, turn: Turn) -> Result<()> {
        // Its checks hold credit for a round trip too.
        let tracked = flow.job_of(&turn);
        let (job, trips) = (&tracked.job, if tracked.verifying() == Verifying::On { 2 } else { 1 });
        let (mut path_bytes, mut burst_bytes) =
            self.state.queueing.limits(now, job, flow.bytes_out(&turn), trips);
        if tracked.has_checks_due() {
            flow.allow(&turn, path_bytes);
            return self.post_checks(now, flow, turn);
        }
        if self.state.deferrals.holds(job) {
            flow.allow(&turn, path_bytes);
            assert!(flow.cut(now, turn, |_, _| Cut::Deferred).is_none(), "a job that is held sends nothing");
            return Ok(());
        }
        let window = if job.op == Op::Write { self.state.window_room() } else { u64::MAX };
        self.state.is_window_full |= window == 0;
        let (is_too_late, share) = (job.is_past_cutoff(now), job.routing.horizon_share.as_ref());
        let clearance =
            share.map_or(Clearance::Go, |share| share.clearance(&self.channel.staging_handle.waker));
        self.state
            .held
            .extend(share.filter(|_| clearance == Clearance::Wait).map(|share| share.shared.clone()));
        let (route, chunk) =
            (self.state.ring_use.route(now, job, &self.channel), &mut self.state.loading.next);
        let is_held = clearance == Clearance::Wait || matches!(route, Route::Wait);
        if let Route::Slot(slot) = route {
            // The slots are the limit.
            (path_bytes, burst_bytes) = (u64::MAX, slot.ring.slot_bytes() as u32);
            chunk.go_through(slot);
        }
        let mut room = if clearance == Clearance::Lead { LEADING_BYTES } else { burst_bytes };
        room = window.min(room.into()) as u32;
        let op = job.op;
        let is_whole = !is_too_late && !is_held && clearance == Clearance::Go && tracked.has_whole_next(room);
        flow.allow(&turn, path_bytes);
        let turn = turn.with_bytes(burst_bytes);
        let burst = if is_whole {
            flow.cut_whole(now, turn, room, |job, slices| match op {
                Op::Read => Ok(slices.len()),
                Op::Write => Some(job.add_locals(chunk, slices))
                    .filter(|&count| count > 0)
                    .ok_or_else(locally_unregistered),
            })
        } else {
            flow.cut(now, turn, |job, slice| {
                let slice = Slice { bytes: slice.bytes.min(room), ..slice };
                if is_too_late {
                    Cut::TooLate
                } else if window == 0 || is_held {
                    Cut::Hold
                } else if room == 0 {
                    Cut::Full
                } else if op == Op::Write && !job.add_local(chunk, 0, slice) {
                    Cut::Refuse(locally_unregistered())
                } else {
                    room -= slice.bytes;
                    Cut::Take(slice.bytes)
                }
            })
        };
        match burst {
            Some(burst) => self.state.loading.push(burst),
            None => _ = chunk.take_slot(),
        }
        self.send_loaded(now, flow)
    }

    /// Their local ends are loaded as a write's payload is.
    fn post_checks(&mut self, now: Instant, flow: &mut Flow<Job>, turn: Turn) -> Result<()> {
        let chunk = &mut self.state.loading.next;
        let burst = flow.cut(now, turn, |job, slice| match job.add_local(chunk, 0, slice) {
            true => Cut::Take(slice.bytes),
            false => Cut::Refuse(locally_unregistered()),
        });
        burst.into_iter().for_each(|burst| self.state.loading.push(burst));
        self.send_loaded(now, flow)
    }

    pub fn send_loaded(&mut self, now: Instant, flow: &mut Flow<Job>) -> Result<()> {
        while let Some(burst) = self.state.loading.pop(now, flow, &mut self.channel) {
            if burst.is_check() { self.send_check(flow, burst) } else { self.send(now, flow, burst) }?;
        }
        Ok(())
    }

    fn send(&mut self, now: Instant, flow: &mut Flow<Job>, burst: Burst) -> Result<()> {
        let job = flow.job_mut(&burst);
        let shared = job.routing.horizon_share.as_ref().and_then(|share| share.shared.horizon());
        job.horizon = job.horizon.min(shared.unwrap_or(wire::HORIZON_OF_REQUEST | self.state.requests));
        self.state.requests += 1;
        let kind = if job.op == Op::Write { Kind::Write } else { Kind::Read };
        let stamp = (job.op == Op::Write).then(|| self.state.expiries.stamp(now, job, burst.bytes()));
        let start = self.channel.heads.len();
        wire::encode_request(
            &mut self.channel.heads,
            kind,
            job.horizon,
            stamp.as_ref().map_or(0, |stamp| stamp.expiry_us),
            burst.slices().iter().map(|&slice| job.entry(slice)),
        );
        wire::set_job_age(
            &mut self.channel.heads[start..],
            self.state.deferrals.age_of(job, self.state.requests),
        );
        let (bytes, slot) = (burst.bytes(), self.channel.outgoing.take_slot());
        slot.iter().for_each(|slot| wire::set_slot(&mut self.channel.heads[start..], slot.number));
        self.state.awaited.push_back(Awaited::Burst(burst, Sent { at: now, stamp, slot }));
        if flow.has_turns() {
            self.channel.make_way();
        } else if kind == Kind::Write && self.state.awaited.len() == 1 {
            // The target can then fetch a lone block's place while this side fetches the block.
            if self.channel.pipe.is_in_memory() {
                self.channel.flush_heads()?;
            }
            self.channel.outgoing.fetch_lone_block();
        }
        // An idle target can begin on a long request while the next ones are made.
        let keeps_target_waiting = self.state.awaited.len() == 1 && bytes >= LONG_REQUEST_BYTES;
        if self.channel.takes_frames() && !keeps_target_waiting { Ok(()) } else { self.channel.flush() }
    }

    fn send_check(&mut self, flow: &Flow<Job>, burst: Burst) -> Result<()> {
        let (job, slices) = (&flow.job(&burst).job, burst.slices().iter());
        self.state.requests += 1;
        let entries = slices.clone().map(|&slice| job.entry(slice));
        wire::encode_request(&mut self.channel.heads, Kind::Check, job.horizon, 0, entries);
        // The request leaves first, so that both sides hash at once.
        let flushed = self.channel.flush_heads();
        let hashes = self.channel.hash_outgoing(slices.map(|slice| slice.bytes));
        self.state.awaited.push_back(Awaited::Check(burst, hashes));
        flushed
    }

    /// Stops the device copies that `selection` may concern, before any descriptor ends.
    pub fn recall(&mut self, now: Instant, flow: &mut Flow<Job>, selection: Selection) {
        if !self.state.loading.is_empty() {
            self.state.loading.take_back(now, flow, selection);
            self.channel.staging_handle.waker.wake_by_ref();
        }
        let storing = self.state.storing.iter_mut().rev();
        storing
            .filter(|(burst, ..)| selection.touches(&flow.job(burst).job))
            .for_each(|(.., chunk)| chunk.recall());
    }

    pub fn discard_unwanted(&mut self, flow: &Flow<Job>) {
        if let (Some(Awaited::Burst(burst, _)), Some(outcomes)) =
            (self.state.awaited.front(), &mut self.state.receiving)
        {
            pipe::discard_unwanted(&mut self.channel.incoming, flow, burst, outcomes);
        }
        for (burst, outcomes, chunk) in &mut self.state.storing {
            pipe::discard_unwanted(chunk, flow, burst, outcomes);
        }
    }
}
