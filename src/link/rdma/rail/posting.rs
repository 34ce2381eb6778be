//! Posting chains under credits, and reaping their completions.

use std::task::Poll;
use std::time::Instant;

use super::endpoint::Failure;
use super::path::Path;
use super::qp::Posted;
use super::shared::Shared;
use super::table::PathTable;
use crate::base::counters::Counter;
use crate::base::error::{Result, error};
use crate::base::metrics::LinkKind;
use crate::base::sync::lock;
use crate::flow::{Burst, Cut, Outcome, PathId, Turn};
use crate::link::path::PathEvent;
use crate::link::rdma::bounce::{BLOCKS_PER_PATH, Block};
use crate::link::rdma::chain::{Chain, ChainBuilder, Last, Wait, origin_of};
use crate::link::rdma::nic::{Completion, Status};

pub fn post(path: &mut Path, rail: &mut Shared, now: Instant, turn: Turn) {
    let job = rail.flow.job_of(&turn);
    if job.job.is_past_cutoff(now) {
        return drop(rail.flow.cut(now, turn, |_, _| Cut::TooLate));
    }
    let had_bursts = job.has_bursts_out();
    let (endpoint, route) = path.endpoint.as_mut().zip(path.route.as_mut()).expect("an open path can post");
    let blocks = endpoint.chains().filter(|posted| posted.chain.block.is_some()).count()
        + rail.copying.iter().filter(|copying| copying.0 == path.id).count();
    let remote_binding = job.job.remote_binding().clone();
    let mut claims = lock(&remote_binding);
    let mut builder = ChainBuilder {
        remote_binding: &mut claims,
        chain: rail.books.spare_chains.pop().unwrap_or_default(),
        nic: rail.index,
        slice_max_bytes: rail.slice_max_bytes,
        remote: &route.remote,
        leases: &mut rail.leases,
        pool: &mut rail.pool,
        may_take_block: blocks < BLOCKS_PER_PATH,
        wait: None,
        last: Last::default(),
    };
    let burst = rail.flow.cut(
        now,
        turn,
        #[inline(always)]
        |job, slice| builder.offer(job, slice),
    );
    let ChainBuilder { chain, wait, .. } = builder;
    drop(claims);
    match wait {
        Some(Wait::Metadata(after)) => {
            route.want_refresh(after);
            path.tend(rail);
        }
        // The peer's router comes for the job, once none of it is in the NIC.
        Some(Wait::Stream) if burst.is_none() && !had_bursts => {
            route.tell(|| PathEvent::NeedsMetadata(error!(Stale, "it has registered device memory")));
        }
        Some(Wait::Block | Wait::Sibling | Wait::Stream) => _ = rail.books.awaiting_room.insert(path.id),
        None => {}
    }
    match burst {
        Some(burst) if chain.is_write() && chain.block.is_some() => copy_out(path, rail, now, burst, chain),
        Some(burst) => post_chain(path, rail, now, burst, chain),
        None => rail.release(chain),
    }
}

fn copy_out(path: &mut Path, rail: &mut Shared, now: Instant, burst: Burst, mut chain: Chain) {
    match chain.poll_copy() {
        Poll::Pending => rail.copying.push((path.id, burst, chain)),
        Poll::Ready(Ok(())) if path.can_post() && !rail.flow.job(&burst).job.is_past_cutoff(now) => {
            post_chain(path, rail, now, burst, chain);
        }
        Poll::Ready(result) => rail.retire(now, burst, chain, |_| outcome_of(&result, Outcome::Again)),
    }
}

fn copy_in(path: PathId, rail: &mut Shared, now: Instant, burst: Burst, mut chain: Chain) {
    match chain.poll_copy() {
        Poll::Pending => rail.copying.push((path, burst, chain)),
        Poll::Ready(result) => rail.retire(now, burst, chain, |_| outcome_of(&result, Outcome::Done)),
    }
}

fn outcome_of(copied: &Result<()>, otherwise: Outcome) -> Outcome {
    copied.clone().map_or_else(Outcome::Failed, |()| otherwise)
}

/// Goes on with the chains whose device copy has finished.
pub fn poll_copies(paths: &mut PathTable, rail: &mut Shared, now: Instant) {
    for (id, burst, chain) in std::mem::take(&mut rail.copying) {
        if chain.is_write() {
            copy_out(paths.get(id).expect("closing takes a path's writes back"), rail, now, burst, chain);
        } else {
            copy_in(id, rail, now, burst, chain);
        }
    }
}

fn post_chain(path: &mut Path, rail: &mut Shared, now: Instant, burst: Burst, chain: Chain) {
    let endpoint = path.endpoint.as_mut().expect("the path can post");
    rail.watch_by(now + rail.waits.quiet);
    endpoint
        .post(&mut rail.cq, now, burst, chain)
        .unwrap_or_else(|why| path.mark_broken(rail, Failure::Other(why)));
}

/// Before any data in a turn, so that a busy rail has a credit left for them.
pub fn post_probes(paths: &mut PathTable, rail: &mut Shared, now: Instant) {
    for id in rail.books.probing.clone() {
        let wants_probe = |path: &Path| path.route.as_ref().is_some_and(|route| route.health.wants_probe);
        let has_probe = |path: &Path| path.endpoint.as_ref().is_some_and(|endpoint| endpoint.probe.is_some());
        let Some(path) = paths.get(id).filter(|path| wants_probe(path) || has_probe(path)) else {
            rail.books.probing.remove(&id);
            continue;
        };
        let is_down = path.is_down();
        match path.endpoint.as_mut().filter(|endpoint| endpoint.is_ready()) {
            Some(_) if is_down && rail.books.is_datas_turn && rail.flow.has_turns() => {}
            Some(endpoint) => {
                let Some(place) = endpoint.place_for_probe() else { continue };
                let Some(credit) = rail.flow.take_spare() else { return };
                rail.books.is_datas_turn |= is_down;
                rail.watch_by(now + rail.waits.quiet);
                let posted = endpoint.post_probe(&mut rail.cq, place, credit);
                posted.unwrap_or_else(|why| path.mark_broken(rail, Failure::Other(why)));
                rail.flow.set_open(id, path.can_post());
            }
            None => path.tend(rail),
        }
    }
}

/// Takes some completions, and gives whether there were any.
pub fn reap(paths: &mut PathTable, rail: &mut Shared, now: Instant) -> bool {
    if rail.cq.failure.is_some() || !rail.cq.is_open() {
        return false;
    }
    let mut completions = std::mem::take(&mut rail.books.completions);
    rail.cq.queue().poll(&mut completions).unwrap_or_else(|why| rail.cq.lose(why));
    let any = !completions.is_empty();
    // Failures first, so that no success before one has anything posted.
    for &Completion { id, status } in
        completions.iter().filter(|completion| completion.status != Status::Success)
    {
        path_of(paths, rail, id)
            .into_iter()
            .for_each(|path| path.mark_broken(rail, Failure::Completion { id, status }));
    }
    for completion in completions.drain(..) {
        path_of(paths, rail, completion.id)
            .into_iter()
            .for_each(|path| complete(path, rail, now, completion));
    }
    rail.books.completions = completions;
    any
}

/// `None` once the request's endpoint has gone.
fn path_of<'a>(paths: &'a mut PathTable, rail: &Shared, request_id: u64) -> Option<&'a mut Path> {
    let id = *rail.books.attempts.get(&origin_of(request_id).0)?;
    Some(paths.get(id).expect("a live endpoint has a path"))
}

fn complete(path: &mut Path, rail: &mut Shared, now: Instant, completion: Completion) {
    let (status, (_, place)) = (completion.status, origin_of(completion.id));
    let Some((endpoint, route)) = path.endpoint.as_mut().zip(path.route.as_mut()) else { return };
    endpoint.answered_at = now;
    let Some(posted) = endpoint.qps[place].complete(now, completion) else {
        if let Some(probe) = endpoint.probe.take_if(|probe| probe.place == place && status == Status::Success)
        {
            route.health.note_probe_time(now.saturating_duration_since(probe.at));
            rail.flow.give_back_spare(probe.credit);
            rail.watch_by(now + rail.waits.quiet);
            // On an endpoint that has been given up, the answer has come too late.
            if endpoint.failure.is_none() {
                path.revive(rail);
            }
            path.tend(rail);
        }
        return;
    };
    route.health.note_success(&posted.chain.requests, now.saturating_duration_since(posted.at));
    if posted.chain.is_write() && posted.chain.acknowledged == 0 && rail.must_be_in_memory(&posted.burst) {
        let pushed = endpoint.push_into_memory(&mut rail.cq, now, place, posted);
        return pushed.unwrap_or_else(|why| path.mark_broken(rail, Failure::Other(why)));
    }
    let Posted { burst, chain, .. } = posted;
    let (since, job) = (std::mem::replace(&mut endpoint.drained_at, now), &rail.flow.job(&burst).job);
    job.routing.ticket.iter().for_each(|ticket| ticket.note_drained(burst.bytes(), since, now));
    rail.counters.add(LinkKind::Rdma.counter(job.op), burst.bytes());
    rail.counters.add(Counter::RdmaBouncedBytes, chain.bounced_bytes.into());
    if chain.is_write() {
        rail.retire(now, burst, chain, |_| Outcome::Done);
    } else if endpoint.flush_deadline.is_some() && chain.block.as_ref().is_some_and(Block::is_staging) {
        // A withdrawal waits only for the flush, and the copy would outlast that.
        rail.retire(now, burst, chain, |_| Outcome::Again);
    } else {
        copy_in(path.id, rail, now, burst, chain);
    }
}
