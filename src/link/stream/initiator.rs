//! The dialling end of streams: turns bursts into requests, and replies into outcomes.

use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::expiry::{Expiries, Stamp};
use super::greeting::Welcomed;
use super::part::{Clearance, Parts};
use super::{goodbye, next_frame};
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, Result, error};
use crate::base::promise::Promise;
use crate::flow::{Burst, Cut, Flow, Gauges, Limits, Outcome, PathId, Slice, Turn};
use crate::link::job::{Job, LinkKind, Selection, locally_unregistered, no_progress, refusal, unmapped};
use crate::link::pipe::loading::Loading;
use crate::link::pipe::poller::{Connection, Poller};
use crate::link::pipe::{self, LIMITS, STAGED_AHEAD, TURN_BURSTS};
use crate::link::seal::Unsealed;
use crate::link::worker::{Carrier, Pace, StateMachine};
use crate::memory::{Chunk, Staging};
use crate::wire::stream::{self as wire, ENTRIES_MAX, Kind, Verdict};
use crate::wire::{Identity, Notice, Op};

const _: () = assert!(
    LIMITS.burst_bytes as u64 <= wire::PAYLOAD_MAX_BYTES && LIMITS.burst_slices as usize <= ENTRIES_MAX
);

const _: () = assert!(LIMITS.path_slices as u64 <= wire::UNANSWERED_MAX);

/// What a small transfer may have to wait behind. It keeps a device busy, and the wire as well.
const QUEUED_BYTES: u64 = (STAGED_AHEAD as u64 + 1) * LIMITS.burst_bytes as u64;
/// About what one core sends. So much more may be out for each microsecond of a round trip, up to the limit.
const WIRE_BYTES_PER_MICROSECOND: u64 = 4096;
const WIRE_MAX_BYTES: u64 = 60 << 20;

/// Of the first request of a part that others wait for.
const LEADING_BYTES: u32 = 4096;

const LONG_REQUEST_BYTES: usize = 1024;

/// Waiting to be sent to one peer.
const NOTICES_MAX: usize = 65_536;

pub type Delivery = Promise<Result<()>>;

pub struct Initiator {
    // Before `flow`, so that connections let go of memory before their jobs end.
    poller: Poller<Stream>,
    flow: Flow<Job>,
    /// Only the engine that a write went to can seal it, and not whoever has the name next.
    unsealed: Unsealed<(PathId, Identity)>,
    counters: Counters,
}

struct Stream {
    target: Identity,
    expiries: Expiries,
    /// A write is held until the window has room.
    is_window_full: bool,
    loading: Loading,
    /// Replies come in this order.
    awaited: VecDeque<Awaited>,
    /// The outcomes of the first awaited burst, while its payload comes in.
    receiving: Option<Vec<Outcome>>,
    /// Reads that have arrived, and are on their way to a device.
    storing: VecDeque<(Burst, Vec<Outcome>, Chunk)>,
    notices: VecDeque<(Notice, Delivery)>,
    /// Submits of which a part is held here until another path has their horizon.
    held: Vec<Parts>,
    alarm: Promise<Error>,
    wire_bytes: u64,
    /// Reads and writes sent so far, and answered.
    requests: u64,
    answers: u64,
    /// The newest generation that the target is known to have had.
    horizon: u64,
}

enum Awaited {
    Burst(Burst, Sent),
    Notice(Delivery),
}

struct Sent {
    at: Instant,
    /// For a write.
    stamp: Option<Stamp>,
}

fn wire_bytes(round_trip: Duration) -> u64 {
    (round_trip.as_micros() as u64).saturating_mul(WIRE_BYTES_PER_MICROSECOND).min(WIRE_MAX_BYTES)
}

impl Initiator {
    pub fn new(timeout: Duration, staging: Arc<Staging>, counters: Counters) -> io::Result<Self> {
        let gauges = Gauges { in_use: Some(Counter::StreamCreditsInUse), high_water: None };
        let flow =
            Flow::new(Limits { path_bytes: QUEUED_BYTES, ..LIMITS }, timeout, counters.clone(), gauges);
        Ok(Self {
            poller: Poller::new(staging, counters.clone())?,
            flow,
            unsealed: Unsealed::default(),
            counters,
        })
    }

    /// Gives a path its connection. `alarm` is set when that ends.
    ///
    /// Work that was out on the last one is sent again, so the target must have confirmed that it closed that.
    pub fn connect(&mut self, path: PathId, welcomed: Welcomed, alarm: Promise<Error>) {
        let Welcomed { pipe, identity, horizon, .. } = welcomed;
        self.unsealed.seal((path, identity));
        let stream = Stream {
            target: identity,
            expiries: Expiries::new(Instant::now()),
            is_window_full: false,
            loading: Loading::default(),
            storing: VecDeque::new(),
            awaited: VecDeque::new(),
            receiving: None,
            notices: VecDeque::new(),
            held: Vec::new(),
            alarm: alarm.clone(),
            wire_bytes: wire_bytes(pipe.round_trip()),
            requests: 0,
            answers: 0,
            horizon,
        };
        let (link, nic) = (pipe.kind(), pipe.nic().map(str::to_owned));
        match self.poller.add(Instant::now(), path, pipe, stream) {
            Ok(()) => {
                self.flow.set_link(path, Some(link), nic.as_deref());
                self.flow.set_open(path, true);
            }
            Err(why) => alarm.set(error!(Internal, "cannot watch the connection: {why}")),
        }
    }

    /// Closes the path's connection. Its work waits for the next one.
    pub fn disconnect(&mut self, now: Instant, path: PathId, why: &Error) {
        let Some(Connection { mut channel, state: mut stream, .. }) = self.poller.remove(path) else {
            return;
        };
        stream.leave_unsealed(now, path, &self.flow, Selection::All, &mut self.unsealed);
        let culprit = channel.faulty_burst(stream.awaited.len());
        goodbye::say(&mut channel);
        drop(channel);
        self.flow.set_open(path, false);
        self.flow.release(path);
        self.flow.set_link(path, None, None);
        stream.loading.take_back(now, &mut self.flow, Selection::All);
        // Every copy stops before any descriptor ends.
        let unstored: Vec<Burst> = stream.storing.into_iter().rev().map(|(burst, ..)| burst).collect();
        unstored.into_iter().for_each(|burst| self.flow.retire(now, burst, |_| Outcome::Again));
        for (place, awaited) in stream.awaited.into_iter().enumerate() {
            match awaited {
                Awaited::Burst(burst, _) => {
                    // A write that was never answered may have landed in a region that has been replaced since.
                    let job = self.flow.job_mut(&burst);
                    if job.horizon & wire::HORIZON_OF_REQUEST != 0 {
                        job.horizon = if job.op == Op::Write { stream.horizon } else { wire::NO_HORIZON };
                    }
                    self.flow.retire(now, burst, |_| {
                        if culprit == Some(place) { Outcome::Failed(unmapped()) } else { Outcome::Again }
                    });
                }
                // It may have arrived, and a notice is delivered at most once.
                Awaited::Notice(delivery) => delivery.set(Err(why.clone())),
            }
        }
        stream.notices.iter().for_each(|(_, delivery)| delivery.set(Err(why.clone())));
        stream.alarm.set(why.clone());
    }

    /// Gives a connection that runs over RDMA a new alarm. `false` if the path has no such connection.
    pub fn renew_alarm(&mut self, path: PathId, alarm: &Promise<Error>) -> bool {
        let connection = self
            .poller
            .connections
            .get_mut(&path)
            .filter(|connection| connection.channel.pipe.kind() == LinkKind::Rdma);
        connection.map(|connection| connection.state.alarm = alarm.clone()).is_some()
    }

    /// As `disconnect`, unless that would fail a notice. Gives whether it did.
    pub fn disconnect_between_notices(&mut self, now: Instant, path: PathId, why: &Error) -> bool {
        let has_notices = self.poller.connections.get(&path).is_some_and(|Connection { state, .. }| {
            !state.notices.is_empty()
                || state.awaited.iter().any(|awaited| matches!(awaited, Awaited::Notice(_)))
        });
        if !has_notices {
            self.disconnect(now, path, why);
        }
        !has_notices
    }

    /// `None` if the path has no connection. A notice whose delivery is dropped before its turn is not sent.
    pub fn notify(&mut self, now: Instant, path: PathId, notice: &Notice) -> Option<Delivery> {
        let notices = &mut self.poller.wake(now, path)?.state.notices;
        let delivery = Delivery::default();
        while notices.pop_front_if(|(_, delivery)| delivery.is_abandoned()).is_some() {}
        if notices.len() < NOTICES_MAX {
            notices.push_back((notice.clone(), delivery.clone()));
        } else {
            delivery.set(Err(error!(Limit, "{NOTICES_MAX} notices are already waiting for this peer")));
        }
        self.turn(now);
        Some(delivery)
    }

    /// Runs `step` on a path's connection, and closes the connection if that fails.
    fn on_connection(
        &mut self,
        now: Instant,
        path: PathId,
        step: impl FnOnce(&mut Connection<Stream>, &mut Flow<Job>, &Counters) -> Result<()>,
    ) {
        let Some(connection) = self.poller.connections.get_mut(&path) else { return };
        let result = step(connection, &mut self.flow, &self.counters);
        if !self.unsealed.is_empty() {
            self.unsealed.seal_below((path, connection.state.target), connection.state.answers);
        }
        match result {
            Ok(()) => self.flow.set_open(path, connection.state.loading.takes_bursts(&connection.channel)),
            Err(why) => self.disconnect(now, path, &why),
        }
    }
}

impl Drop for Initiator {
    fn drop(&mut self) {
        self.poller.connections.values_mut().for_each(|connection| goodbye::say(&mut connection.channel));
    }
}

impl Stream {
    fn wants_data(&self) -> bool {
        self.storing.len() < STAGED_AHEAD
    }

    fn window_room(&self) -> u64 {
        self.expiries.room().saturating_sub(self.loading.bytes())
    }

    /// Notes the selected writes that are unanswered, and have not expired.
    fn leave_unsealed(
        &self,
        now: Instant,
        path: PathId,
        flow: &Flow<Job>,
        selection: Selection,
        unsealed: &mut Unsealed<(PathId, Identity)>,
    ) {
        // A region can close between this look and the next, and a hold harms no batch that does not fail.
        let selection =
            if matches!(selection, Selection::ClosedRegions) { Selection::All } else { selection };
        let requests = self.awaited.iter().filter_map(|awaited| match awaited {
            Awaited::Burst(burst, sent) => Some((burst, &sent.stamp)),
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

    fn post(&mut self, now: Instant, flow: &mut Flow<Job>, turn: Turn) -> Result<()> {
        flow.allow_for_wire(&turn, self.state.wire_bytes);
        let job = &flow.job_of(&turn).job;
        let window = if job.op == Op::Write { self.state.window_room() } else { u64::MAX };
        self.state.is_window_full |= window == 0;
        let (is_too_late, part) = (job.is_past_cutoff(now), job.part.as_ref());
        let clearance = part.map_or(Clearance::Go, |part| part.clearance(&self.channel.staging_handle.waker));
        self.state.held.extend(part.filter(|_| clearance == Clearance::Wait).map(|part| part.parts.clone()));
        let chunk = &mut self.state.loading.next;
        let mut room = if clearance == Clearance::Lead { LEADING_BYTES } else { u32::MAX };
        room = window.min(room.into()) as u32;
        let burst = flow.cut(now, turn, |job, slice| {
            let slice = Slice { bytes: slice.bytes.min(room), ..slice };
            if is_too_late {
                Cut::TooLate
            } else if window == 0 || clearance == Clearance::Wait {
                Cut::Hold
            } else if room == 0 {
                Cut::Full
            } else if job.op == Op::Write && !job.add_local(chunk, 0, slice) {
                Cut::Refuse(locally_unregistered())
            } else {
                room -= slice.bytes;
                Cut::Take(slice.bytes)
            }
        });
        burst.into_iter().for_each(|burst| self.state.loading.push(burst));
        self.send_loaded(now, flow)
    }

    fn send_loaded(&mut self, now: Instant, flow: &mut Flow<Job>) -> Result<()> {
        while let Some(burst) = self.state.loading.pop(now, flow, &mut self.channel) {
            self.send(now, flow, burst)?;
        }
        Ok(())
    }

    fn send(&mut self, now: Instant, flow: &mut Flow<Job>, burst: Burst) -> Result<()> {
        let job = flow.job_mut(&burst);
        let shared = job.part.as_ref().and_then(|part| part.parts.horizon());
        job.horizon = job.horizon.min(shared.unwrap_or(wire::HORIZON_OF_REQUEST | self.state.requests));
        self.state.requests += 1;
        let kind = if job.op == Op::Write { Kind::Write } else { Kind::Read };
        let stamp = (job.op == Op::Write).then(|| self.state.expiries.stamp(now, job, burst.bytes()));
        wire::encode_request(
            &mut self.channel.heads,
            kind,
            job.horizon,
            stamp.as_ref().map_or(0, |stamp| stamp.expiry_us),
            burst.slices().iter().map(|&slice| job.entry(slice)),
        );
        self.state.awaited.push_back(Awaited::Burst(burst, Sent { at: now, stamp }));
        // An idle target can begin on a long request while the next ones are made.
        let keeps_target_waiting =
            self.state.awaited.len() == 1 && self.channel.heads.len() >= LONG_REQUEST_BYTES;
        if self.channel.takes_frames() && !keeps_target_waiting { Ok(()) } else { self.channel.flush() }
    }

    fn receive(&mut self, now: Instant, flow: &mut Flow<Job>, counters: &Counters) -> Result<()> {
        loop {
            self.retire_stored(now, flow, counters);
            if !self.state.wants_data() || self.state.receiving.is_none() && !self.begin_reply(flow)? {
                return Ok(());
            } else if self.state.receiving.is_some() {
                if !self.channel.receive_payload()? {
                    return Ok(());
                }
                self.end_reply(now, flow, counters);
            }
        }
    }

    /// Gives whether there was a reply.
    fn begin_reply(&mut self, flow: &mut Flow<Job>) -> Result<bool> {
        let Some((header, body)) = next_frame(&mut self.channel)? else { return Ok(false) };
        let verdicts: Vec<Verdict> = body.iter().map(|&code| Verdict::decode(code)).collect();
        // The last request cannot have been served while a part of it is still here.
        let premature = self.state.awaited.len() == 1 && self.channel.outgoing.remaining() > 0;
        match self.state.awaited.front().filter(|_| header.kind == Kind::Reply && !premature) {
            Some(Awaited::Notice(delivery)) if verdicts.len() == 1 => {
                delivery.set(if verdicts[0] == Verdict::Done { Ok(()) } else { Err(refusal(verdicts[0])) });
                self.state.awaited.pop_front();
            }
            Some(Awaited::Burst(burst, sent)) if verdicts.len() == burst.slices().len() => {
                // The turn began before this reply was here, and its time would overstate the target's.
                let (now, expiries) = (Instant::now(), &mut self.state.expiries);
                expiries.read_clock(now, sent.at, header.time_us);
                if let Some(stamp) = &sent.stamp
                    && expiries.note_answer(now, stamp, verdicts.contains(&Verdict::Expired))
                {
                    flow.note_progress(now, burst);
                }
                let job = flow.job_mut(burst);
                job.horizon = header.horizon.min(job.horizon);
                job.part.take().into_iter().for_each(|part| part.learn(job.horizon));
                self.state.horizon = header.horizon.max(self.state.horizon);
                let (job, chunk) = (flow.job(burst), &mut self.channel.incoming);
                let outcomes =
                    burst.slices().iter().zip(verdicts).enumerate().map(|(place, (&slice, verdict))| {
                        if verdict == Verdict::Expired && job.job.op == Op::Write {
                            Outcome::Expired
                        } else if verdict != Verdict::Done {
                            Outcome::Failed(refusal(verdict))
                        } else if job.job.op == Op::Write
                            || !job.descriptor_has_ended(slice.descriptor)
                                && job.job.add_local(chunk, place, slice)
                        {
                            Outcome::Done
                        } else {
                            chunk.add_discarded(slice.bytes);
                            Outcome::Failed(locally_unregistered())
                        }
                    });
                self.state.receiving = Some(outcomes.collect());
            }
            _ => return Err(error!(Protocol, "it sent a frame that answers no request")),
        }
        Ok(true)
    }

    fn end_reply(&mut self, now: Instant, flow: &mut Flow<Job>, counters: &Counters) {
        let (Some(outcomes), Some(Awaited::Burst(burst, _))) =
            (self.state.receiving.take(), self.state.awaited.pop_front())
        else {
            unreachable!("a payload belongs to the first awaited burst");
        };
        self.state.answers += 1;
        if self.channel.incoming.is_staged() {
            return self.state.storing.push_back((
                burst,
                outcomes,
                std::mem::take(&mut self.channel.incoming),
            ));
        }
        self.channel.incoming.clear();
        self.channel.pipe.kind().retire(now, flow, counters, burst, &outcomes);
    }

    fn retire_stored(&mut self, now: Instant, flow: &mut Flow<Job>, counters: &Counters) {
        for _ in 0..self.state.storing.len() {
            let (burst, mut outcomes, mut chunk) = self.state.storing.pop_front().expect("it was counted");
            let Poll::Ready(stored) = chunk.store(&self.channel.staging_handle) else {
                self.state.storing.push_back((burst, outcomes, chunk));
                continue;
            };
            drop(chunk);
            stored.unwrap_or_else(|why| outcomes.fill(Outcome::Failed(why)));
            self.channel.pipe.kind().retire(now, flow, counters, burst, &outcomes);
        }
    }

    /// Stops the device copies that `selection` may concern, before any descriptor ends.
    fn recall(&mut self, now: Instant, flow: &mut Flow<Job>, selection: Selection) {
        if !self.state.loading.is_empty() {
            self.state.loading.take_back(now, flow, selection);
            self.channel.staging_handle.waker.wake_by_ref();
        }
        let storing = self.state.storing.iter_mut().rev();
        storing
            .filter(|(burst, ..)| selection.touches(&flow.job(burst).job))
            .for_each(|(.., chunk)| chunk.recall());
    }

    fn discard_unwanted(&mut self, flow: &Flow<Job>) {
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

impl StateMachine for Initiator {
    fn turn(&mut self, now: Instant) -> Pace {
        let mut paths = self.poller.begin_turn(now);
        for &path in &paths {
            self.on_connection(now, path, |connection, flow, counters| {
                if connection
                    .state
                    .held
                    .extract_if(.., |parts| !parts.is_awaited(&connection.channel.staging_handle.waker))
                    .count()
                    > 0
                {
                    flow.release(path);
                }
                connection.send_notices()?;
                connection.send_loaded(now, flow)?;
                connection.receive(now, flow, counters)?;
                if connection.state.is_window_full && connection.state.window_room() > 0 {
                    connection.state.is_window_full = false;
                    flow.release(path);
                }
                Ok(())
            });
        }
        let mut posted = 0;
        while let Some(turn) = (posted < TURN_BURSTS).then(|| self.flow.next_turn()).flatten() {
            self.poller.wake(now, turn.path);
            paths.extend((!paths.contains(&turn.path)).then_some(turn.path));
            self.on_connection(now, turn.path, |connection, flow, _| connection.post(now, flow, turn));
            posted += 1;
        }
        for path in paths {
            self.on_connection(now, path, |connection, flow, _| {
                connection.channel.flush().and_then(|()| connection.send_loaded(now, flow))
            });
        }
        for path in self.flow.overdue(now) {
            let link = self.poller.connections.get(&path).map(|connection| connection.channel.pipe.kind());
            let why = no_progress(link, self.flow.timeout());
            self.disconnect(now, path, &why);
            self.flow.expire(now, path, &why);
        }
        self.unsealed.seal_void(now);
        let pace = self.poller.end_turn(now, Stream::wants_data);
        if posted > 0 {
            return Pace::Moved;
        }
        self.unsealed.bound(now, pace.unwrap_or_else(|| Pace::asleep_with(&self.flow)))
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        self.poller.wake_fds()
    }

    fn withdraw(&mut self, now: Instant, selection: Selection, why: &Error) {
        self.unsealed.seal_void(now);
        for path in self.flow.busy_paths() {
            let mut connection = self.poller.connections.get_mut(&path);
            if let Some(connection) = &mut connection {
                connection.state.leave_unsealed(now, path, &self.flow, selection, &mut self.unsealed);
                connection.recall(now, &mut self.flow, selection);
            }
            pipe::abandon(
                &mut self.flow,
                path,
                selection,
                why,
                connection.as_mut().map(|connection| &mut connection.channel),
            );
            if let Some(connection) = connection {
                connection.discard_unwanted(&self.flow);
            }
        }
    }

    fn is_sealed(&self) -> bool {
        self.unsealed.is_empty()
    }
}

impl Carrier for Initiator {
    fn flow(&mut self) -> &mut Flow<Job> {
        &mut self.flow
    }
}
