//! The simulated devices and the wire between them, which move one request one stage at a time.
//!
//! As on a real fabric, a request that has left can land after its queue pair has gone, a responder
//! knows its requester only by GID and sequence number, and it acknowledges a duplicate write unwritten.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::dice::Dice;
use super::ledger::{INJECTED, Ledger, Order, bytes_at};
use super::network::Network;
use super::placement::{PLACEMENT_TIME, Placement};
use super::ports::{LATENCY, Ports, READS_MAX, REQUEST_TIME};
use super::provider::Provider;
use crate::base::counters::{Counter, Counters};
use crate::link::rdma::nic::{Completion, Event, FirstPackets, Status, WorkRequest};
use crate::link::rdma::rail::DRAIN_TIME;

/// Each fault strikes one time in so many, or never at 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct Odds {
    pub partial_post: usize,
    /// Of a verbs call that makes or changes something.
    pub refusal: usize,
    pub rejection: usize,
    pub lost_answer: usize,
    /// Of the bytes of a work request.
    pub flipped_bit: usize,
    /// Of an RPC.
    pub mishap: usize,
}

pub struct Device {
    pub host: usize,
    pub provider: Provider,
    pub retry_limit: Duration,
    /// Without them, requests take no time.
    pub ports: Option<Ports>,
    pub queue_depth_max: u32,
    pub qp_depth_max: u32,
    pub queue: Option<Queue>,
    pub events: Vec<Event>,
    /// Each live QP's place in `Fabric::qps`, by number.
    pub numbers: BTreeMap<u32, usize>,
    /// The lowest number for the present engine's QPs.
    pub first_number: u32,
    /// By key: the range, and whether peers may reach it.
    pub pins: BTreeMap<u32, (Range<u64>, bool)>,
    /// To be given out again, from the back.
    pub free_keys: Vec<u32>,
    pub down_until: Instant,
    /// Its port knows that it is down.
    pub inactive_until: Instant,
    /// It does not even flush.
    pub hung_until: Instant,
    /// It makes no queue pair until it has been opened again.
    pub has_failed: bool,
    /// Every call fails too, but for those that free something. So it is once the kernel has let go.
    pub is_removed: bool,
    /// Requests whose remote key it did not know.
    pub unknown_keys: u64,
    /// Requests with bytes that it has sent or taken, and that have landed.
    pub carried: u64,
}

#[derive(Default)]
pub struct Queue {
    pub depth: u32,
    /// Each with its QP, and its request's sequence number.
    pub entries: VecDeque<(Completion, usize, u64)>,
    pub armed: bool,
    pub woken: bool,
    /// By an injected fault.
    pub broken: bool,
    pub refuses_polls: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Unconnected,
    Ready,
    Failed,
    Destroyed,
}

#[derive(Clone)]
pub struct Work {
    pub request: WorkRequest,
    pub signalled: bool,
    pub sequence: u64,
    pub descriptors: Vec<u32>,
    /// When it was posted and, once it has left, when it arrives.
    pub at: Instant,
}

#[derive(Default)]
pub struct Qp {
    pub device: usize,
    pub number: u32,
    pub depth: u32,
    pub stage: Stage,
    /// A device and a number on it.
    pub far: (usize, u32),
    /// Sequence numbers count from these.
    pub first_packets: FirstPackets,
    /// Posted and not finished.
    pub work: VecDeque<Work>,
    pub posted: u64,
    /// How many send-queue slots have come free.
    pub freed: u64,
    pub error_was_polled: bool,
    /// How much of `work` has left.
    sent: usize,
    /// With the bytes of each write.
    wire: VecDeque<(Work, Vec<u8>)>,
    /// With the bytes of each read, and when it arrives.
    answers: VecDeque<(Status, Vec<u8>, Instant)>,
    pub port: usize,
    /// When its last request has left.
    free_at: Option<Instant>,
    /// An answer was lost, and so are those behind it.
    deaf: bool,
    gives_up_at: Option<Instant>,

    /// Once it has stopped: when what is left of `wire` is lost.
    drained_at: Option<Instant>,
    /// As a responder: the next sequence number.
    expected: u64,
}

pub struct Fabric {
    pub now: Instant,
    pub network: Network,
    pub dice: Dice,
    pub odds: Odds,
    /// That an mlx5 NIC refuses a region, in a calm too.
    pub region_refusal_odds: usize,
    /// No byte is moved or checked, so that batches can be as large as real ones.
    pub is_hollow: bool,
    pub loses_probes: bool,
    /// A NIC reaches only its namesakes, which are this many devices apart.
    pub rail_stride: usize,
    /// By the calls that a thread is making.
    pub spent: Duration,
    pub unplaced: Vec<Placement>,
    pub ledger: Ledger,
    pub devices: Vec<Device>,
    /// Every QP that there has been.
    pub qps: Vec<Qp>,
    /// Those with work, or with packets on the wire.
    pub busy: Vec<usize>,
    /// Of each host's present engine.
    pub counters: Vec<Counters>,
    pub last_key: u32,
    /// How often each thing of note has happened.
    pub tally: BTreeMap<&'static str, u64>,
    /// When the run began, if it is to be printed.
    pub traced_from: Option<Instant>,
}

impl Qp {
    pub fn new(device: usize, number: u32, depth: u32, port: usize) -> Self {
        Self { device, number, depth, port, ..Self::default() }
    }
}

impl Device {
    fn covers(&self, key: u32, range: &Range<u64>, remote: bool) -> bool {
        self.pins.get(&key).is_some_and(|(pinned, is_open)| {
            pinned.start <= range.start && range.end <= pinned.end && (*is_open || !remote)
        })
    }

    /// Whether a wake fd would be readable.
    pub fn is_calling(&self) -> bool {
        !self.events.is_empty() || self.queue.as_ref().is_some_and(|queue| queue.woken)
    }
}

impl Fabric {
    pub fn trace(&self, text: std::fmt::Arguments) {
        if let Some(began) = self.traced_from {
            println!("{:>10} µs  {text}", (self.now - began).as_micros());
        }
    }

    pub fn note(&mut self, what: &'static str) {
        self.trace(format_args!("{what}"));
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn strikes(&mut self, odds: usize, what: &'static str) -> bool {
        self.dice.one_in(odds).then(|| self.note(what)).is_some()
    }

    /// Any request may yet complete, so each must have room in the queue and a credit in the rail's books.
    pub fn assert_within_credits(&self, host: usize) {
        let mut total = 0;
        for device in self.devices.iter().filter(|device| device.host == host) {
            let Some(queue) = device.queue.as_ref().filter(|queue| !queue.broken) else { continue };
            let unfinished: usize = device.numbers.values().map(|&qp| self.qps[qp].work.len()).sum();
            let (owed, depth) = (unfinished + queue.entries.len(), queue.depth as usize);
            assert!(owed <= depth, "a completion queue of {depth} can overrun: it is owed {owed} entries");
            total += owed as u64;
        }
        let credits = self.counters[host].get(Counter::RdmaCreditsInUse);
        assert!(total <= credits, "{total} requests can still take queue room, under {credits} credits");
    }

    /// Makes one move, if any can be made now.
    pub fn step(&mut self) -> bool {
        let qps = &self.qps;
        self.busy.retain(|&id| !qps[id].work.is_empty() || !qps[id].wire.is_empty());
        let (count, first) = (self.busy.len(), self.dice.below(1 << 16));
        if self.is_hollow {
            let ids = (0..count).map(|turn| self.busy[(first + turn) % count]).collect::<Vec<_>>();
            return ids.into_iter().map(|id| (0..).take_while(|_| self.advance(id)).count()).sum::<usize>()
                > 0;
        }
        let now = self.now;
        self.place(|write| write.due <= now)
            || (0..count).any(|turn| self.advance(self.busy[(first + turn) % count]))
    }

    pub fn step_network(&mut self) -> bool {
        let is_out = |device: usize| {
            let Device { has_failed, down_until, hung_until, .. } = self.devices[device];
            has_failed || down_until.max(hung_until) > self.now
        };
        self.network.step(self.now, &self.dice, is_out)
    }

    /// When a move that cannot be made now may become possible.
    pub fn next_timer(&self) -> Option<Instant> {
        let pauses = self.devices.iter().flat_map(|device| [device.down_until, device.hung_until]);
        let of_qp = |qp: &Qp| {
            let free_at = qp.free_at.filter(|_| qp.sent < qp.work.len());
            [
                qp.gives_up_at,
                free_at,
                qp.wire.front().map(|(work, _)| work.at),
                qp.answers.front().map(|answer| answer.2),
            ]
        };
        let moves = self.busy.iter().flat_map(|&id| of_qp(&self.qps[id])).flatten();
        let placements = self.unplaced.iter().map(|write| write.due);
        pauses
            .chain(moves)
            .chain(placements)
            .chain(self.network.next_timer())
            .filter(|&at| at > self.now)
            .min()
    }

    fn advance(&mut self, id: usize) -> bool {
        let qp = &self.qps[id];
        if self.devices[qp.device].hung_until > self.now {
            return self.deliver(id);
        }
        let moves: &[fn(&mut Self, usize) -> bool] = match qp.stage {
            Stage::Ready => &[Self::send, Self::deliver, Self::take_answer],
            _ => &[Self::flush, Self::deliver],
        };
        let first = self.dice.below(moves.len());
        (0..moves.len()).any(|turn| moves[(first + turn) % moves.len()](self, id)) || self.give_up(id)
    }

    fn local_bytes(&mut self, id: usize, request: &WorkRequest) -> &mut [u8] {
        let range = request.local_address..request.local_address + u64::from(request.length);
        let device = &self.devices[self.qps[id].device];
        assert!(device.covers(request.local_key, &range, false), "a NIC was sent to memory that has no pin");
        // SAFETY: the range is pinned, and the run has one thread.
        unsafe { bytes_at(range) }
    }

    fn send(&mut self, id: usize) -> bool {
        let qp = &self.qps[id];
        let is_next = |work: &&Work| {
            let is_read = |work: &&Work| !work.request.write;
            qp.free_at.is_none_or(|at| at <= self.now)
                && (work.request.write || qp.work.range(..qp.sent).filter(is_read).count() < READS_MAX)
        };
        let Some(mut work) = qp.work.get(qp.sent).filter(is_next).cloned() else { return false };
        // The clock moves in ticks, and the NIC has not waited for this one.
        let ready =
            if work.request.write { qp.free_at.map_or(work.at, |at| at.max(work.at)) } else { self.now };
        let (left, arrival) = self.carry(id, ready, if work.request.write { work.request.length } else { 0 });
        let is_paced = self.devices[self.qps[id].device].ports.is_some();
        self.qps[id].free_at = (is_paced && work.request.write).then(|| left.max(ready + REQUEST_TIME));
        work.at = arrival;
        let bytes = if work.request.write && work.request.length > 0 && !self.is_hollow {
            self.local_bytes(id, &work.request).to_vec()
        } else {
            Vec::new()
        };
        let qp = &mut self.qps[id];
        qp.sent += 1;
        qp.gives_up_at.get_or_insert(self.now + self.devices[qp.device].retry_limit);
        qp.wire.push_back((work, bytes));
        true
    }

    /// Gives when bytes that a QP has `ready` have left it, and when they arrive.
    fn carry(&mut self, id: usize, ready: Instant, bytes: u32) -> (Instant, Instant) {
        let Qp { device, port, far, .. } = self.qps[id];
        let left = self.devices[device].ports.as_mut().map_or(ready, |ports| ports.send(port, ready, bytes));
        (left, self.devices[far.0].ports.as_mut().map_or(left, |ports| ports.receive(left, bytes)))
    }

    fn responder(&self, id: usize) -> Option<usize> {
        let qp = &self.qps[id];
        self.devices[qp.far.0].numbers.get(&qp.far.1).copied().filter(|&far| {
            let far = &self.qps[far];
            far.stage == Stage::Ready
                && far.device % self.rail_stride == qp.device % self.rail_stride
                && far.far.0 == qp.device
                && far.first_packets.received == qp.first_packets.sent
        })
    }

    fn deliver(&mut self, id: usize) -> bool {
        let qp = &self.qps[id];
        let Some(&(Work { sequence, at, .. }, _)) = qp.wire.front() else { return false };
        if qp.drained_at.is_some_and(|at| self.now >= at) {
            self.note("a request drains away");
            return self.qps[id].wire.pop_front().is_some();
        }
        let (near, far) = (&self.devices[qp.device], &self.devices[qp.far.0]);
        if near.down_until.max(far.down_until).max(far.hung_until).max(at) > self.now {
            return false;
        }
        let Some(responder) = self.responder(id).filter(|&far| sequence <= self.qps[far].expected) else {
            // A live QP keeps sending it again.
            return qp.stage != Stage::Ready && self.qps[id].wire.pop_front().is_some();
        };
        let (work, bytes) = self.qps[id].wire.pop_front().expect("it was just seen");
        let (status, bytes) = self.respond(responder, &work, bytes);
        let arrival = match work.request {
            WorkRequest { write: false, length, .. } => self.carry(responder, self.now, length).1,
            _ => self.devices[self.qps[responder].device]
                .ports
                .as_ref()
                .map_or(self.now, |_| self.now + LATENCY),
        };
        let answer = (status, bytes, arrival);
        let is_lost = self.loses_probes && work.request.length == 0
            || self.strikes(self.odds.lost_answer, "an answer is lost");
        let answered_number = self.qps[responder].far.1;
        let qp = &mut self.qps[id];
        qp.deaf |= is_lost || answered_number != qp.number || qp.stage != Stage::Ready;
        qp.answers.extend(Some(answer).filter(|_| !qp.deaf));
        if qp.stage != Stage::Ready {
            self.note("a request arrives after its pair has stopped");
        }
        true
    }

    fn respond(&mut self, id: usize, work: &Work, mut bytes: Vec<u8>) -> (Status, Vec<u8>) {
        let WorkRequest { write, remote_address, remote_key, length, .. } = work.request;
        let (range, device) = (remote_address..remote_address + u64::from(length), self.qps[id].device);
        let is_duplicate = work.sequence < self.qps[id].expected;
        self.trace(format_args!("pair {id} takes a request of descriptors {:?}", work.descriptors));
        if length == 0 {
            self.note("a probe is answered");
            self.qps[id].expected += u64::from(!is_duplicate);
            return (Status::Success, Vec::new());
        } else if is_duplicate && write {
            self.note("a write is taken for a duplicate");
            return (Status::Success, Vec::new());
        }
        let has_key = self.devices[device].covers(remote_key, &range, true);
        self.devices[device].unknown_keys += u64::from(!has_key);
        if !has_key || self.strikes(self.odds.rejection, "a good request is rejected") {
            if work.descriptors.len() > 1 {
                self.note("a shared request is rejected");
            }
            self.fail(id, self.devices[device].provider == Provider::Mlx5);
            return (Status::Rejected(if has_key { INJECTED } else { "remote access error" }), Vec::new());
        }
        self.qps[id].expected += u64::from(!is_duplicate);
        [device, self.qps[id].far.0].into_iter().for_each(|end| self.devices[end].carried += 1);
        if self.is_hollow {
            return (Status::Success, bytes);
        } else if !write {
            if self.place(|write| write.qp == id) {
                self.note("a read pushes writes into memory");
            }
            work.descriptors.iter().for_each(|&descriptor| self.ledger.landing(descriptor, remote_address));
            // SAFETY: the range is pinned, and the run has one thread.
            bytes = unsafe { bytes_at(range) }.to_vec();
        }
        if self.strikes(self.odds.flipped_bit, "a NIC flips a bit") {
            let (bit, at) = (self.dice.below(8), self.dice.below(bytes.len()));
            bytes[at] ^= 1 << bit;
            let is_hit = |order: &Order| {
                work.descriptors.contains(&order.id) && order.remote.contains(&(remote_address + at as u64))
            };
            self.ledger.mark(is_hit, |fate| fate.is_damaged = true);
        }
        if write {
            let is_late = self.devices[device].provider == Provider::Mlx5 && self.dice.one_in(4);
            let due = self.now + if is_late { self.dice.delay(PLACEMENT_TIME) } else { Duration::ZERO };
            let (bytes, descriptors) = (std::mem::take(&mut bytes), work.descriptors.clone());
            self.unplaced.push(Placement {
                qp: id,
                device,
                address: remote_address,
                bytes,
                descriptors,
                due,
            });
            let now = self.now;
            self.place(|write| write.due <= now);
        }
        (Status::Success, bytes)
    }

    fn take_answer(&mut self, id: usize) -> bool {
        let Some((status, bytes, _)) = self.qps[id].answers.pop_front_if(|answer| answer.2 <= self.now)
        else {
            return false;
        };
        let request = self.qps[id].work[0].request;
        if status == Status::Success && !request.write && !self.is_hollow {
            self.local_bytes(id, &request).copy_from_slice(&bytes);
        }
        let qp = &mut self.qps[id];
        qp.sent -= 1;
        qp.gives_up_at = (qp.sent > 0).then_some(self.now + self.devices[qp.device].retry_limit);
        self.finish(id, status)
    }

    fn give_up(&mut self, id: usize) -> bool {
        self.qps[id].gives_up_at.is_some_and(|at| at <= self.now) && self.finish(id, Status::RetryExceeded)
    }

    fn flush(&mut self, id: usize) -> bool {
        self.finish(id, Status::Flushed)
    }

    /// Ends the QP's oldest request, if it has one.
    fn finish(&mut self, id: usize, status: Status) -> bool {
        let qp = &mut self.qps[id];
        let Some(work) = qp.work.pop_front() else { return false };
        let device = &mut self.devices[qp.device];
        if device.provider == Provider::Rxe {
            qp.freed = work.sequence + 1;
        }
        self.ledger.left_nic(&work.descriptors);
        let queue = device.queue.as_mut().expect("a pair with work has a queue");
        let is_dropped = queue.broken && (device.provider == Provider::Mlx5 || self.dice.one_in(2));
        if (work.signalled || status != Status::Success) && !is_dropped {
            assert!(queue.broken || queue.entries.len() < queue.depth as usize, "a completion queue overran");
            queue.entries.push_back((Completion { id: work.request.id, status }, id, work.sequence));
            queue.woken |= std::mem::take(&mut queue.armed);
        }
        self.trace(format_args!(
            "pair {id} ends a request of descriptors {:?}: {status:?}",
            work.descriptors
        ));
        if status != Status::Success {
            self.fail(id, false);
        }
        true
    }

    /// Has the caller wait for so many firmware commands.
    pub fn command(&mut self, device: usize, count: u32) {
        self.spent += self.devices[device].provider.command_time() * count;
        self.place(|write| write.device == device);
    }

    /// Moves a QP to the error state.
    pub fn fail(&mut self, id: usize, with_event: bool) {
        if matches!(self.qps[id].stage, Stage::Failed | Stage::Destroyed) {
            return;
        }

        let qp = &mut self.qps[id];
        (qp.stage, qp.gives_up_at) = (Stage::Failed, None);
        qp.drained_at = Some(self.now + DRAIN_TIME);
        self.devices[qp.device].events.extend(with_event.then_some(Event::QpFailed(qp.number)));
    }

    /// Its unfinished requests vanish, and so do its unread events.
    pub fn destroy(&mut self, id: usize) {
        self.trace(format_args!("pair {id} is destroyed"));
        self.fail(id, false);
        let qp = &mut self.qps[id];
        qp.stage = Stage::Destroyed;
        qp.work.drain(..).for_each(|work| self.ledger.left_nic(&work.descriptors));
        let device = &mut self.devices[qp.device];
        device.numbers.remove(&qp.number);
        device.events.retain(|&event| event != Event::QpFailed(qp.number));
        if let (Provider::Mlx5, Some(queue)) = (device.provider, &mut device.queue) {
            queue.entries.retain(|entry| entry.1 != id);
        }
    }

    /// Does to a completion queue what an overrun would, or else makes it refuse to be polled.
    pub fn break_queue(&mut self, index: usize, overrun: bool) {
        let device = &mut self.devices[index];
        let Some(queue) = device.queue.as_mut() else { return };
        (queue.broken, queue.refuses_polls) = (true, queue.refuses_polls || !overrun);
        device.events.extend(overrun.then_some(Event::QueueOverrun));
        if overrun && device.provider == Provider::Mlx5 {
            queue.entries.truncate(self.dice.below(queue.entries.len() + 1));
            device.numbers.clone().into_values().for_each(|id| self.fail(id, true));
        }
    }
}
