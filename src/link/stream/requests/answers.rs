//! Turns the target's replies into outcomes.

use std::task::Poll;
use std::time::Instant;

use super::{Awaited, Stream};
use crate::base::counters::Counters;
use crate::base::error::{Error, Result, error};
use crate::flow::{Flow, Outcome, PathId, Slice};
use crate::link::failures::{locally_unregistered, refusal};
use crate::link::job::Job;
use crate::link::path::PathEvent;
use crate::link::pipe::poller::Connection;
use crate::link::stream::frames::next_frame;
use crate::wire::Op;
use crate::wire::stream::{self as wire, Kind, Verdict};

fn unasked() -> Error {
    error!(Protocol, "it sent a frame that answers no request")
}

impl Stream {
    fn end_check(
        &mut self,
        now: Instant,
        flow: &mut Flow<Job>,
        remote: &[std::result::Result<u64, Verdict>],
    ) -> Result<()> {
        let fits =
            |awaited: &mut _| matches!(awaited, Awaited::Check(_, local) if local.len() == remote.len());
        let Some(Awaited::Check(burst, local)) = self.awaited.pop_front_if(fits) else {
            return Err(unasked());
        };
        self.answers += 1;
        let outcome = |(place, &slice): (usize, _)| match remote[place] {
            Ok(hash) => flow.job(&burst).job.compare(slice, local[place], hash),
            Err(verdict) => Outcome::Failed(refusal(verdict)),
        };
        let outcomes: Vec<_> = burst.slices().iter().enumerate().map(outcome).collect();
        flow.retire(now, burst, |place| outcomes[place].clone());
        Ok(())
    }
}

impl Connection<Stream> {
    pub(super) fn receive(
        &mut self,
        now: Instant,
        path: PathId,
        flow: &mut Flow<Job>,
        counters: &Counters,
    ) -> Result<()> {
        loop {
            self.retire_stored(now, flow, counters);
            if !self.state.wants_data()
                || self.state.receiving.is_none() && !self.begin_reply(now, path, flow)?
            {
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
    fn begin_reply(&mut self, now: Instant, path: PathId, flow: &mut Flow<Job>) -> Result<bool> {
        let Some((header, body)) = next_frame(&mut self.channel)? else { return Ok(false) };
        if header.kind == Kind::Hashes {
            let remote = wire::decode_hashes(body)?;
            return self.state.end_check(now, flow, &remote).map(|()| true);
        } else if header.kind == Kind::QpsClosed {
            self.state.listener.tell(PathEvent::QpsClosed(wire::decode_announcement(body)?));
            return Ok(true);
        } else if header.kind == Kind::Ready {
            self.state.deferrals.note_ready(wire::decode_announcement(body)?);
            flow.release(path);
            return Ok(true);
        } else if header.kind == Kind::Nics {
            self.state.listener.tell(PathEvent::Nics(wire::decode_announcement(body)?));
            return Ok(true);
        }
        let (count, is_all_done) =
            (body.len(), body.iter().fold(0, |all, code| all | code) == Verdict::Done as u8);
        let verdicts: Vec<Verdict> =
            (if is_all_done { &[] } else { body }).iter().map(|&code| Verdict::decode(code)).collect();
        let verdict = |place: usize| verdicts.get(place).copied().unwrap_or(Verdict::Done);
        // The last request cannot have been served while a part of it is still here.
        let premature = self.state.awaited.len() == 1 && self.channel.outgoing.remaining() > 0;
        match self.state.awaited.front().filter(|_| header.kind == Kind::Reply && !premature) {
            Some(Awaited::Notice(delivery)) if count == 1 => {
                delivery.set(if is_all_done { Ok(()) } else { Err(refusal(verdict(0))) });
                self.state.awaited.pop_front();
            }
            Some(Awaited::Burst(burst, sent)) if count == burst.slices().len() => {
                let expiries = &mut self.state.expiries;
                // The turn began before this reply was here, and its time would overstate the target's.
                if expiries.is_news(now, sent.at, header.time_us) {
                    expiries.read_clock(self.channel.pipe.now(), sent.at, header.time_us);
                }
                if let Some(stamp) = &sent.stamp
                    && expiries.note_answer(now, sent.at, stamp, verdicts.contains(&Verdict::Expired))
                {
                    flow.note_progress(now, burst);
                }
                let job = flow.job_mut(burst);
                if verdicts.contains(&Verdict::Deferred) {
                    self.state.deferrals.defer(job);
                }
                job.routing.avoids_gpu_ring |= verdicts.contains(&Verdict::OutOfReach);
                job.horizon = header.horizon.min(job.horizon);
                job.routing.horizon_share.take().into_iter().for_each(|share| share.learn(job.horizon));
                self.state.horizon = header.horizon.max(self.state.horizon);
                let (job, chunk) = (flow.job(burst), &mut self.channel.incoming);
                sent.slot
                    .iter()
                    .filter(|_| job.job.op == Op::Read)
                    .for_each(|slot| chunk.go_through(slot.clone()));
                let done = match job.job.op {
                    Op::Write if is_all_done => count,
                    Op::Read if is_all_done && !job.has_failures() => {
                        job.job.add_locals(chunk, burst.slices())
                    }
                    _ => 0,
                };
                let outcome = |(place, &slice): (usize, &Slice)| match verdict(place) {
                    Verdict::Done if place < done || job.job.op == Op::Write => Outcome::Done,
                    Verdict::Done
                        if !job.descriptor_has_ended(slice.descriptor)
                            && job.job.add_local(chunk, place, slice) =>
                    {
                        Outcome::Done
                    }
                    Verdict::Done => {
                        chunk.add_discarded(slice.bytes);
                        Outcome::Failed(locally_unregistered())
                    }
                    Verdict::Expired if job.job.op == Op::Write => Outcome::Expired,
                    Verdict::Deferred => Outcome::Again,
                    Verdict::OutOfReach if sent.slot.is_some() => Outcome::Again,
                    verdict => Outcome::Failed(refusal(verdict)),
                };
                let undecided = if done == count { &[] } else { burst.slices() };
                self.state.receiving = Some(undecided.iter().enumerate().map(outcome).collect());
            }
            _ => return Err(unasked()),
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
            stored.unwrap_or_else(|why| outcomes = vec![Outcome::Failed(why); burst.slices().len()]);
            self.channel.pipe.kind().retire(now, flow, counters, burst, &outcomes);
        }
    }
}
