//! One connection to a stock target: the requests of each burst, and the bytes due in answer.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Instant;

use super::Dialect;
use crate::base::counters::Counters;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::metrics::LinkKind;
use crate::base::sys;
use crate::flow::{Burst, Cut, Flow, Outcome, PathId, Slice};
use crate::link::failures::{locally_unregistered, refusal, unmapped};
use crate::link::job::{Job, Selection};
use crate::link::pipe::loading::Loading;
use crate::link::pipe::{self, poller::Connection};
use crate::link::remote::RemoteMap;
use crate::wire::Op;
use crate::wire::mooncake_tcp::{ACCEPTED, REFUSED, Request};
use crate::wire::stream::Verdict;

pub struct Exchange {
    pub path: PathId,
    pub dialect: Dialect,
    pub opened: Instant,
    pub half_closed: bool,
    pub loading: Loading,
    /// Answers come in this order.
    awaited: VecDeque<Burst>,
    /// For each slice of the first awaited burst, once `incoming` is laid out for its answer.
    outcomes: Vec<Outcome>,
}

impl Exchange {
    pub fn new(now: Instant, path: PathId, dialect: Dialect) -> Self {
        Self {
            path,
            dialect,
            opened: now,
            half_closed: false,
            loading: Loading::default(),
            awaited: VecDeque::new(),
            outcomes: Vec::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.awaited.is_empty() && self.loading.is_empty()
    }
}

fn request(job: &Job, slice: Slice, dialect: Dialect) -> Request {
    let address = job.descriptor(slice.descriptor).remote + slice.offset;
    Request { length: slice.bytes.into(), address, op: job.op, with_status: dialect == Dialect::V2 }
}

impl Connection<Exchange> {
    /// Adds the request for a slice that has passed the range check.
    pub(super) fn offer(&mut self, job: &Job, slice: Slice) -> Cut {
        let chunk = &mut self.state.loading.next;
        if self.state.dialect == Dialect::V1Once && chunk.remaining() > 0 {
            return Cut::Full;
        }
        let header = request(job, slice, self.state.dialect).encode();
        if job.op == Op::Read {
            chunk.add_framing(&header);
        } else if !job.add_local_framed(chunk, &header, slice) {
            return Cut::Refuse(locally_unregistered());
        }
        Cut::Take(slice.bytes)
    }

    /// Takes the burst whose slices were offered.
    pub(super) fn post(&mut self, flow: &Flow<Job>, burst: Burst) {
        let (chunk, job) = (&mut self.state.loading.next, &flow.job(&burst).job);
        if (self.state.dialect, job.op) == (Dialect::V1, Op::Write) {
            // Requests run strictly in turn, so this one's answer proves the writes before it.
            let last = request(job, burst.slices()[burst.slices().len() - 1], Dialect::V1);
            chunk.add_framing(&Request { length: 1, op: Op::Read, ..last }.encode());
        }
        self.state.loading.push(burst);
    }

    /// Sends what is loaded, as far as the socket takes it.
    pub(super) fn send(&mut self, now: Instant, flow: &mut Flow<Job>) -> Result<()> {
        self.channel.flush()?;
        while let Some(burst) = self.state.loading.pop(now, flow, &mut self.channel) {
            self.state.awaited.push_back(burst);
            self.channel.flush()?;
        }
        Ok(())
    }

    /// Lays `incoming` out for the answer to the first awaited burst.
    fn expect(&mut self, flow: &Flow<Job>) {
        let (burst, chunk) = (&self.state.awaited[0], &mut self.channel.incoming);
        let job = flow.job(burst);
        for (place, &slice) in burst.slices().iter().enumerate() {
            if self.state.dialect == Dialect::V2 {
                chunk.add_framing(&[0; ACCEPTED.len()]);
            }
            let wanted = job.job.op == Op::Write
                || !job.descriptor_has_ended(slice.descriptor) && job.job.add_local(chunk, place, slice);
            if !wanted {
                chunk.add_discarded(slice.bytes);
            }
            self.state.outcomes.push(if wanted {
                Outcome::Done
            } else {
                Outcome::Failed(locally_unregistered())
            });
        }
        if (self.state.dialect, job.job.op) == (Dialect::V1, Op::Write) {
            chunk.add_framing(&[0]);
        }
    }

    /// The place and the value of the first status that is not, or not yet, an acceptance.
    fn first_odd_status(&self) -> Option<(usize, [u8; 8])> {
        let statuses = self.channel.incoming.framing().as_chunks().0.iter().copied();
        statuses.enumerate().find(|(_, status)| *status != ACCEPTED)
    }

    pub(super) fn awaits_end(&self, flow: &Flow<Job>) -> bool {
        self.state.dialect == Dialect::V1Once
            && self.state.awaited.front().is_some_and(|burst| flow.job(burst).job.op == Op::Write)
    }

    /// Whether the answer to the first awaited burst is whole.
    fn is_answered(&mut self, flow: &Flow<Job>) -> Result<bool> {
        let answered =
            if self.awaits_end(flow) { self.channel.has_ended()? } else { self.channel.receive_payload()? };
        if !answered {
            return Ok(false);
        }
        // A target that dies also ends the connection, but without having taken every byte.
        let is_untaken = || {
            sys::unacknowledged_bytes(self.channel.pipe.fd())
                .map_or(true, |bytes| bytes > self.state.half_closed.into())
        };
        if self.state.awaited.len() == 1 && !self.channel.is_flushed()
            || self.awaits_end(flow) && is_untaken()
        {
            Err(error!(PeerLost, "it ended a request before it had all of it"))
        } else if self.first_odd_status().is_some() {
            Err(error!(Protocol, "it answered with something other than a Mooncake status"))
        } else {
            Ok(true)
        }
    }

    /// Retires the bursts that have been answered, and gives how many.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        flow: &mut Flow<Job>,
        counters: &Counters,
    ) -> Result<usize> {
        let mut retired = 0;
        while !self.state.awaited.is_empty() {
            if self.state.outcomes.is_empty() {
                self.expect(flow);
            }
            if !self.is_answered(flow)? {
                return Ok(retired);
            }
            let Poll::Ready(stored) = self.channel.incoming.store(&self.channel.staging_handle) else {
                return Ok(retired);
            };
            self.channel.incoming.clear();
            let burst = self.state.awaited.pop_front().expect("the exchange is not idle");
            let mut outcomes = std::mem::take(&mut self.state.outcomes);
            stored.unwrap_or_else(|why| outcomes.fill(Outcome::Failed(why)));
            LinkKind::MooncakeTcp.retire(now, flow, counters, burst, &outcomes);
            retired += 1;
        }
        if self.state.dialect != Dialect::V1Once && self.channel.has_ended()? {
            return Err(error!(PeerLost, "the peer closed the connection"));
        }
        Ok(retired)
    }

    pub(super) fn discard_unwanted(&mut self, flow: &Flow<Job>) {
        if let Some(burst) = self.state.awaited.front() {
            pipe::discard_unwanted(&mut self.channel.incoming, flow, burst, &mut self.state.outcomes);
        }
    }

    /// Closes the connection and retires what was out on it. Gives whether one request was to blame.
    pub(super) fn wind_up(self, now: Instant, flow: &mut Flow<Job>, remote: &RemoteMap, why: &Error) -> bool {
        let refused =
            self.first_odd_status().filter(|(_, status)| *status == REFUSED).map(|(place, _)| place);
        let Self { channel, mut state, .. } = self;
        let unmapped_burst = channel.faulty_burst(state.awaited.len());
        drop(channel);
        state.loading.take_back(now, flow, Selection::All);
        if let Some(place) = refused {
            // The metadata is out of date, and each further request there would cost a connection.
            let (job, slice) = (&flow.job(&state.awaited[0]).job, state.awaited[0].slices()[place]);
            let (batch, address) = (job.batch, request(job, slice, state.dialect).address);
            flow.fail_region_at(remote, address, state.path, batch, &refusal(Verdict::NotRegistered));
        }
        // Only a close by the target shows that nothing more of these writes will land.
        let target_closed = why.kind() == ErrorKind::PeerLost && unmapped_burst.is_none();
        for (index, burst) in state.awaited.into_iter().enumerate() {
            let may_replay = target_closed || flow.job(&burst).job.op == Op::Read;
            let outcome = |place| match refused {
                Some(refused) if (index, place) == (0, refused) => {
                    Outcome::Failed(refusal(Verdict::NotRegistered))
                }
                _ if unmapped_burst == Some(index) => Outcome::Failed(unmapped()),
                _ if may_replay => Outcome::Again,
                _ => Outcome::Failed(why.clone()),
            };
            flow.retire(now, burst, outcome);
        }
        refused.is_some() || unmapped_burst.is_some()
    }
}
