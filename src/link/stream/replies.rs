//! The replies that a target owes on one connection, and the device copies that they wait for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::deferral::Readiness;
use crate::base::error::{Error, ErrorKind};
use crate::link::admit::admit_all;
use crate::link::pipe::STAGED_AHEAD;
use crate::link::pipe::channel::Channel;
use crate::memory::{Chunk, Marks, RegionTable, Slot, StagingHandle};
use crate::wire::Op;
use crate::wire::stream::{Entry, Verdict};

/// Entries of one connection that await their reply. Past it the target stops reading.
const BACKLOG_MAX: usize = 16_384;

pub struct Reply {
    pub horizon: u64,
    /// For a write, its entries. For a read, those to serve when the reply's turn comes.
    entries: Vec<Entry>,
    /// Empty for a read that has not been looked at.
    pub verdicts: Vec<Verdict>,
    /// For a write that has not expired yet.
    pub expires_at: Option<Instant>,
    /// It is served as a read is, but its payload is hashed and not sent.
    pub is_check: bool,
    /// Where its job began, if that waits for default streams.
    job_began: Option<u64>,
    /// It answers no request, and is a `Ready` frame with this point. It keeps its place behind the deferrals.
    pub ready_below: Option<u64>,
    /// Where its payload travels, if not in the stream.
    slot: Option<Arc<Slot>>,
    pending: Pending,
}

enum Pending {
    Nothing,
    /// A read's payload.
    Load(Box<Chunk>),
    /// A write's.
    Store(Box<Chunk>),
}

#[derive(Default)]
pub struct Replies {
    queue: VecDeque<Reply>,
    backlog: usize,
    /// How many have a `Store`.
    storing: usize,
    /// The last read was of device memory, so the next ones probably are too.
    looks_ahead: bool,
    /// Logged once, because a broken device fails every request.
    last_failure: Option<Error>,
    pub readiness: Readiness,
    /// The payload of a deferred write is coming in, and no `Ready` may overtake its reply.
    is_deferring: bool,
}

impl Reply {
    pub fn to_request(horizon: u64, job_began: Option<u64>, entries: Vec<Entry>) -> Self {
        Self {
            horizon,
            entries,
            verdicts: Vec::new(),
            expires_at: None,
            is_check: false,
            job_began,
            ready_below: None,
            slot: None,
            pending: Pending::Nothing,
        }
    }

    /// For a request that names a slot. `None` if the connection has no such slot.
    pub fn through(self, slot: Option<Arc<Slot>>) -> Self {
        let verdicts = vec![Verdict::OutOfReach; if slot.is_some() { 0 } else { self.entries.len() }];
        Self { slot, verdicts, ..self }
    }

    pub fn for_check(self) -> Self {
        Self { is_check: true, ..self }
    }

    pub fn to_notice(taken: bool) -> Self {
        let verdicts = vec![if taken { Verdict::Done } else { Verdict::InboxFull }];
        Self { verdicts, ..Self::to_request(0, None, Vec::new()) }
    }

    fn weight(&self) -> usize {
        self.entries.len().max(1)
    }

    fn admit(
        &mut self,
        regions: &RegionTable,
        op: Op,
        chunk: &mut Chunk,
        readiness: &mut Readiness,
        marks: &Marks,
    ) {
        if !self.verdicts.is_empty() {
            return;
        }
        self.slot.iter().for_each(|slot| chunk.go_through(slot.clone()));
        self.verdicts = admit_all(&regions.binder(), chunk, op, &self.entries, self.horizon);
        if self.slot.is_some() && !chunk.suits_its_slot() {
            self.verdicts.fill(Verdict::OutOfReach);
            chunk.clear();
        } else if !chunk.is_staged() {
            // Nothing has been admitted, if it has a slot.
            chunk.take_slot();
        }
        let Some(began) = self.job_began.filter(|_| chunk.is_staged()) else { return };
        let verdict = match readiness.allows(began, chunk, marks) {
            Ok(true) => return,
            Ok(false) => Verdict::Deferred,
            Err(why) => {
                log::debug!("cannot serve a peer: {why}");
                Verdict::Failed
            }
        };
        self.verdicts.iter_mut().filter(|own| **own == Verdict::Done).for_each(|own| *own = verdict);
        let bytes = chunk.bytes() as u32;
        chunk.clear();
        if op == Op::Write && self.slot.is_none() {
            chunk.add_discarded(bytes);
        }
    }

    /// Keeps a write's payload out of the regions that have closed.
    pub fn turn_away(&mut self, chunk: &mut Chunk) {
        turn_away(chunk, &mut self.verdicts);
    }

    /// Comes just before each copy of a write's payload. `now` is a fresh reading, because the process may
    /// have been stopped since the turn began.
    pub fn heed_expiry(&mut self, now: Instant, chunk: &mut Chunk) {
        if self.expires_at.take_if(|at| now >= *at).is_some() {
            chunk.discard(|_| true).into_iter().for_each(|place| expire(&mut self.verdicts[place]));
        }
    }

    /// Of the entries that are `Done`.
    pub fn served_lengths(&self) -> impl Iterator<Item = u32> {
        let done = self.entries.iter().zip(&self.verdicts).filter(|(_, verdict)| **verdict == Verdict::Done);
        done.map(|(entry, _)| entry.bytes)
    }

    /// Moves its device copy on. Gives whether the reply can go.
    fn poll(&mut self, staging_handle: &StagingHandle, last_failure: &mut Option<Error>) -> bool {
        let copied = match &mut self.pending {
            Pending::Nothing => return true,
            Pending::Load(chunk) => chunk.load(staging_handle),
            Pending::Store(chunk) => chunk.store(staging_handle),
        };
        let Poll::Ready(result) = copied else { return false };
        if result.as_ref().is_err_and(|why| why.kind() == ErrorKind::Stale) {
            self.verdicts.iter_mut().for_each(expire);
        } else if let Err(why) = &result {
            if last_failure.as_ref() != Some(why) {
                log::warn!("cannot serve a peer: {why}");
            }
            self.verdicts.fill(Verdict::Failed);
        }
        if result.is_err() || matches!(self.pending, Pending::Store(_)) {
            self.pending = Pending::Nothing;
        }
        *last_failure = result.err();
        true
    }
}

/// A refusal stands.
fn expire(verdict: &mut Verdict) {
    if *verdict == Verdict::Done {
        *verdict = Verdict::Expired;
    }
}

fn turn_away(chunk: &mut Chunk, verdicts: &mut [Verdict]) {
    chunk.discard(|_| false).into_iter().for_each(|place| verdicts[place] = Verdict::Unregistered);
}

impl Replies {
    /// Whether to read another request.
    pub fn has_room(&self) -> bool {
        self.backlog < BACKLOG_MAX && self.storing < STAGED_AHEAD
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn push(&mut self, reply: Reply) {
        self.backlog += reply.weight();
        self.queue.push_back(reply);
    }

    /// Decides a write, whose payload the channel then takes.
    pub fn admit_write(&mut self, reply: &mut Reply, regions: &RegionTable, channel: &mut Channel) {
        reply.admit(
            regions,
            Op::Write,
            &mut channel.incoming,
            &mut self.readiness,
            channel.staging_handle.marks(),
        );
        self.is_deferring = self.readiness.has_gpus() && reply.verdicts.contains(&Verdict::Deferred);
    }

    /// Takes the reply to a write whose payload has filled `incoming`, and leaves that empty.
    pub fn push_write(&mut self, mut reply: Reply, incoming: &mut Chunk) {
        if incoming.is_staged() {
            reply.expires_at.inspect(|&at| incoming.store_only_before(at));
            reply.pending = Pending::Store(Box::new(std::mem::take(incoming)));
            self.storing += 1;
        }
        incoming.clear();
        self.is_deferring = false;
        self.push(reply);
    }

    /// Moves the device copies on, and starts those of the next reads.
    pub fn tend(&mut self, regions: &RegionTable, staging_handle: &StagingHandle) {
        let is_store = |reply: &&mut Reply| matches!(reply.pending, Pending::Store(_));
        for reply in self.queue.iter_mut().filter(is_store).take(self.storing) {
            self.storing -= usize::from(reply.poll(staging_handle, &mut self.last_failure));
        }
        // In order, so that no read holds a block while an earlier one waits for it.
        for reply in self.queue.iter_mut().take(STAGED_AHEAD) {
            if reply.verdicts.is_empty() && self.looks_ahead {
                let mut chunk = Box::<Chunk>::default();
                reply.admit(regions, Op::Read, &mut chunk, &mut self.readiness, staging_handle.marks());
                self.looks_ahead = chunk.is_staged();
                reply.pending = Pending::Load(chunk);
            }
            if matches!(reply.pending, Pending::Load(_)) {
                reply.poll(staging_handle, &mut self.last_failure);
            }
        }
        if !self.is_deferring
            && let ready_below @ Some(_) = self.readiness.poll(&staging_handle.waker)
        {
            self.push(Reply { ready_below, ..Reply::to_notice(true) });
        }
    }

    /// The next reply, if it is ready and the channel takes it. Its payload is then the channel's `outgoing`.
    pub fn pop(&mut self, regions: &RegionTable, channel: &mut Channel) -> Option<Reply> {
        self.tend(regions, &channel.staging_handle);
        let first = self.queue.front_mut().filter(|_| channel.takes_frames())?;
        if first.verdicts.is_empty() {
            let marks = channel.staging_handle.marks();
            first.admit(regions, Op::Read, &mut channel.outgoing, &mut self.readiness, marks);
            if channel.outgoing.is_staged() {
                first.pending = Pending::Load(Box::new(std::mem::take(&mut channel.outgoing)));
                self.looks_ahead = true;
                return self.pop(regions, channel);
            }
        }
        let is_ready = match &first.pending {
            Pending::Nothing => true,
            Pending::Load(chunk) => !chunk.awaits_staging(),
            Pending::Store(_) => false,
        };
        let mut reply = self.queue.pop_front_if(|_| is_ready)?;
        self.backlog -= reply.weight();
        if let Pending::Load(chunk) = std::mem::replace(&mut reply.pending, Pending::Nothing) {
            channel.outgoing = *chunk;
            // Its payload is in the slot already.
            channel.outgoing.take_slot();
        }
        Some(reply)
    }

    /// On return no reply holds a lease on a closed region.
    pub fn leave_closed_regions(&mut self, staging_handle: &StagingHandle) {
        // A read is decided afresh, and so are those behind it, to keep their order in the line for blocks.
        let is_cut =
            |reply: &Reply| matches!(&reply.pending, Pending::Load(chunk) if chunk.uses_closed_region());
        let first_cut = self.queue.iter().position(is_cut).unwrap_or(usize::MAX);
        // From the back, so that the copier does not begin the next while one is waited for.
        for (place, reply) in self.queue.iter_mut().enumerate().rev() {
            match &mut reply.pending {
                Pending::Store(chunk) => turn_away(chunk, &mut reply.verdicts),
                Pending::Load(_) if place >= first_cut => {
                    reply.pending = Pending::Nothing;
                    reply.verdicts.clear();
                    staging_handle.waker.wake_by_ref();
                }
                _ => {}
            }
        }
    }
}
