//! Answering a peer's handshakes. A request waits with its path while the NIC closes, makes or connects queue pairs.

use std::task::Poll;

use super::endpoint::{Endpoint, Failure};
use super::errand::Reply;
use super::firmware::Rank;
use super::handshake::{Far, QPS_MAX, QPS_SPENT, psn_share};
use super::joining::{ensure_endpoint, introduce, join};
use super::path::{Path, PathKey};
use super::shared::Shared;
use super::table::PathTable;
use crate::base::error::{Result, error};
use crate::base::name::NAME_MAX_BYTES;
use crate::directory::shares::Origin;
use crate::flow::PathId;
use crate::wire::handshake::{Extension, Handshake};

/// For one path. A peer has one out, and others only that it has given up on.
const WAITING_MAX: usize = 16;

type Outcome = Poll<Result<Handshake>>;

/// Takes the first step, the third, or a request that `closes`.
pub fn handle_request(
    paths: &mut PathTable,
    rail: &mut Shared,
    origin: Origin,
    request: Handshake,
    reply: Reply,
) {
    let key = PathKey::of_caller(&request);
    if request.weir.is_some() && paths.is_still_closing(&key) {
        // A reply would say that its old queue pairs are gone. The caller tries again.
        return reply(Err(error!(Invalid, "{QPS_SPENT}")));
    }
    let path = match request.weir.filter(|weir| weir.closes) {
        Some(weir) => paths.find(&key).ok_or_else(|| closed(rail, &key, weir)),
        None => admit(paths, rail, &key, origin, &request).map_err(Err),
    };
    match path {
        Ok(path) if path.asked.len() < WAITING_MAX => {
            path.asked.push((request, reply));
            let id = path.id;
            answer_waiting(paths, rail, id);
        }
        Ok(_) => reply(Err(error!(
            Limit,
            "{WAITING_MAX} handshakes for this path are waiting for {}",
            rail.cq.name()
        ))),
        Err(result) => reply(result),
    }
}

fn admit<'a>(
    paths: &'a mut PathTable,
    rail: &mut Shared,
    key: &PathKey,
    origin: Origin,
    request: &Handshake,
) -> Result<&'a mut Path> {
    if !(1..=QPS_MAX).contains(&request.qp_num.len()) || request.local_nic_path.len() > 2 * NAME_MAX_BYTES {
        return Err(error!(Invalid, "a handshake offers 1 to {QPS_MAX} queue pairs and names a NIC path"));
    }
    // A Weir caller has other ways, and would learn this only by silence.
    request.weir.map_or(Ok(()), |_| rail.cq.check_port())?;
    paths.make_room(rail, key, origin, request.qp_num.len())?;
    let path = paths.find_or_add(rail, key)?;
    path.caller = Some(origin);
    Ok(path)
}

/// Answers those of the path's requests that need wait no longer.
pub fn answer_waiting(paths: &mut PathTable, rail: &mut Shared, id: PathId) {
    let Some(path) = paths.get(id) else { return };
    let mut waiting: Vec<(Handshake, Reply)> = Vec::new();
    for (request, reply) in std::mem::take(&mut path.asked) {
        let outcome = match request.weir.filter(|weir| weir.closes) {
            Some(weir) => close_for_peer(path, rail, weir),
            // Two at once would close each other's queue pairs for ever.
            None if waiting.iter().any(|(earlier, _)| !earlier.closes()) => Poll::Pending,
            None => answer(path, rail, &request),
        };
        match outcome {
            Poll::Ready(result) => reply(result),
            Poll::Pending => waiting.push((request, reply)),
        }
    }
    path.asked = waiting;
    path.tend(rail);
    if path.endpoint.is_none() && path.route.is_none() && path.key.is_stock() && path.asked.is_empty() {
        paths.forget(rail, id);
    }
}

/// The peer has closed the queue pairs of its `attempt`, which may be this path's, or be on offer for it.
pub fn note_closed(path: &mut Path, rail: &mut Shared, attempt: u64) {
    let is_its = |(request, _): &mut (Handshake, _)| request.weir.is_some_and(|weir| weir.attempt == attempt);
    for (_, reply) in path.asked.extract_if(.., is_its) {
        reply(Err(error!(Invalid, "{QPS_SPENT}")));
        rail.books.resumable.insert(path.id);
    }
    let is_joined =
        |endpoint: &&mut Endpoint| endpoint.handshake.far.as_ref().is_some_and(|far| far.attempt == attempt);
    match path.open_endpoint().filter(is_joined).map(|endpoint| endpoint.is_busy()) {
        Some(true) => path.mark_broken(rail, Failure::Other(error!(Device, "the peer has closed it"))),
        Some(false) => path.reopen(rail),
        None => {}
    }
}

/// On success nothing that the peer posted in an earlier attempt can land, so it may go another way.
fn close_for_peer(path: &mut Path, rail: &mut Shared, request: Extension) -> Outcome {
    path.peer_attempt = path.peer_attempt.max(request.attempt);
    let far = path.endpoint.as_ref().and_then(|endpoint| endpoint.handshake.far.as_ref());
    if far.is_some_and(|far| far.attempt <= request.attempt) {
        path.close(rail);
    }
    if path.is_closing() {
        rail.cq.firmware.hurry(path.id, Rank::Urgent);
        return Poll::Pending;
    }
    Poll::Ready(closed(rail, &path.key, request))
}

fn closed(rail: &Shared, key: &PathKey, request: Extension) -> Result<Handshake> {
    rail.cq.check_closed(key.split().0)?;
    Ok(Handshake { weir: Some(Extension { identity: rail.own.identity, ..request }), ..Handshake::default() })
}

fn answer(path: &mut Path, rail: &mut Shared, request: &Handshake) -> Outcome {
    rail.cq.dead.clone().map_or(Ok(()), Err)?;
    let far = Far::of(request);
    let usable = path
        .endpoint
        .as_mut()
        .filter(|endpoint| endpoint.failure.is_none() && !endpoint.handshake.is_spent_by(request));
    let is_repeat = usable.as_ref().is_some_and(|endpoint| endpoint.handshake.far.as_ref() == Some(&far));
    if is_repeat && usable.as_ref().is_some_and(|endpoint| endpoint.commands_out > 0) {
        return Poll::Pending;
    } else if request.ready_ack == Some(true) {
        let replaced = || error!(Invalid, "those queue pairs have been replaced");
        usable.filter(|_| is_repeat).ok_or_else(replaced)?.handshake.is_ready = true;
        return Poll::Ready(Ok(Handshake::default()));
    } else if is_repeat {
        // A peer that knows no third step will never say that it is ready.
        usable.into_iter().for_each(|endpoint| endpoint.handshake.is_ready |= request.ready_ack.is_none());
        return reply_to(path, rail, request);
    } else if request.weir.is_some() && far.attempt <= path.peer_attempt {
        // They may still be sending to queue pairs that were closed here, whose numbers new ones can get.
        return Poll::Ready(Err(error!(Invalid, "{QPS_SPENT}")));
    }
    // If this side is dialling too, both roles use the same queue pairs.
    let unjoined =
        usable.filter(|endpoint| endpoint.handshake.far.is_none() && endpoint.count == far.qps.len());
    match (unjoined, &mut path.route) {
        // Stock 0.3.9 resets or replaces its queue pairs when this side's request reaches it. Any that
        // had carried something by then would take its later writes for duplicates, and
        // acknowledge them unwritten. So these stay unconnected until its reply.
        (Some(endpoint), Some(route))
            if endpoint.handshake.is_offered
                && route.reconnecting.is_some()
                && request.ready_ack.is_none() =>
        {
            endpoint.handshake.promised_to = Some(far.qps);
            route.owes_handshake = true;
            return reply_to(path, rail, request);
        }
        (Some(_), _) => {}
        (None, _) => path.close(rail),
    }
    if path.flush_deadline().is_none() && ensure_endpoint(path, rail, far.qps.len())?.commands_out == 0 {
        join(path, rail, request)?;
    }
    Poll::Pending
}

fn reply_to(path: &mut Path, rail: &Shared, request: &Handshake) -> Outcome {
    if let Some(endpoint) = &mut path.endpoint {
        endpoint.handshake.note_answer(rail.now(), psn_share(rail.own.identity, endpoint.attempt()));
    }
    let reply = introduce(path, rail, request.ready_ack);
    Poll::Ready(Ok(Handshake { local_nic_path: request.peer_nic_path.clone(), ..reply }))
}
