//! Answering a peer's handshakes. An answer is pending while the path's old endpoint flushes.

use std::task::Poll;

use super::handshake::{Far, QPS_MAX, QPS_SPENT};
use super::joining::{ensure_endpoint, introduce, join};
use super::path::{Path, PathKey};
use super::shared::Shared;
use super::table::PathTable;
use crate::base::error::{Result, error};
use crate::base::name::NAME_MAX_BYTES;
use crate::directory::shares::Origin;
use crate::flow::DEADLINE_TICK;
use crate::wire::handshake::{Extension, Handshake};

pub type Reply = Poll<Result<Handshake>>;

/// Answers the first step, the third, or a request that `closes`.
pub fn handle_request(
    paths: &mut PathTable,
    rail: &mut Shared,
    origin: Origin,
    request: &Handshake,
) -> Reply {
    let key = PathKey::of_caller(request);
    if let Some(weir) = request.weir.filter(|weir| weir.closes) {
        return close_for_peer(paths.find(&key), rail, weir);
    } else if !(1..=QPS_MAX).contains(&request.qp_num.len())
        || request.local_nic_path.len() > 2 * NAME_MAX_BYTES
    {
        Err(error!(Invalid, "a handshake offers 1 to {QPS_MAX} queue pairs and names a NIC path"))?;
    }
    // A Weir caller has other ways, and would learn this only by half a second of silence.
    request.weir.map_or(Ok(()), |_| rail.cq.check_port())?;
    paths.make_room(rail, &key, origin, request.qp_num.len())?;
    let path = paths.find_or_add(rail, &key)?;
    path.caller = Some(origin);
    let reply = answer(path, rail, request);
    path.asked_until =
        path.flush_deadline().filter(|_| reply.is_pending()).map(|deadline| deadline + DEADLINE_TICK);
    path.tend(rail);
    if let (None, None, true, id) = (&path.endpoint, &path.route, key.is_stock(), path.id) {
        paths.forget(rail, id);
    }
    reply
}

/// On success nothing that the peer posted in an earlier attempt can land, so it may go another way.
fn close_for_peer(path: Option<&mut Path>, rail: &mut Shared, request: Extension) -> Reply {
    if let Some(path) = path {
        path.peer_attempt = path.peer_attempt.max(request.attempt);
        let far = path.endpoint.as_ref().and_then(|endpoint| endpoint.handshake.far.as_ref());
        if far.is_some_and(|far| far.attempt <= request.attempt) {
            path.close(rail);
            path.tend(rail);
        }
        if path.flush_deadline().is_some() {
            return Poll::Pending;
        }
    }
    rail.cq.stuck_qp.clone().map_or(Ok(()), Err)?;
    let weir = Some(Extension { identity: rail.own.identity, ..request });
    Poll::Ready(Ok(Handshake { weir, ..Handshake::default() }))
}

fn answer(path: &mut Path, rail: &mut Shared, request: &Handshake) -> Reply {
    let far = Far::of(request);
    let usable = path
        .endpoint
        .as_mut()
        .filter(|endpoint| endpoint.failure.is_none() && !endpoint.handshake.is_spent_by(request));
    let is_repeat = usable.as_ref().is_some_and(|endpoint| endpoint.handshake.far.as_ref() == Some(&far));
    if request.ready_ack == Some(true) {
        let replaced = || error!(Invalid, "those queue pairs have been replaced");
        usable.filter(|_| is_repeat).ok_or_else(replaced)?.handshake.is_ready = true;
        return Poll::Ready(Ok(Handshake::default()));
    } else if request.weir.is_some() && far.attempt <= path.peer_attempt && !is_repeat {
        // They may still be sending to queue pairs that were closed here, whose numbers new ones can get.
        return Poll::Ready(Err(error!(Invalid, "{QPS_SPENT}")));
    } else if !is_repeat {
        // If this side is dialling too, both roles use the same queue pairs.
        let offered =
            usable.filter(|endpoint| endpoint.handshake.far.is_none() && endpoint.qps.len() == far.qps.len());
        match (offered, &mut path.route) {
            // Stock 0.3.9 resets or replaces its queue pairs when this side's request reaches it. Any that
            // had carried something by then would take its later writes for duplicates, and
            // acknowledge them unwritten. So these stay unconnected until its reply.
            (Some(endpoint), Some(route)) if route.reconnecting.is_some() && request.ready_ack.is_none() => {
                endpoint.handshake.promised_to = Some(far.qps);
                route.owes_handshake = true;
                return reply_to(path, rail, request);
            }
            (Some(_), _) => {}
            (None, _) => path.close(rail),
        }
        if path.flush_deadline().is_some() {
            return Poll::Pending;
        }
        ensure_endpoint(path, rail, far.qps.len())?;
        join(path, rail, request)?;
    }
    // A peer that knows no third step will never say that it is ready.
    path.endpoint.iter_mut().for_each(|endpoint| endpoint.handshake.is_ready |= request.ready_ack.is_none());
    reply_to(path, rail, request)
}

fn reply_to(path: &mut Path, rail: &Shared, request: &Handshake) -> Reply {
    path.endpoint.iter_mut().for_each(|endpoint| endpoint.handshake.is_answered = true);
    let reply = introduce(path, rail, request.ready_ack);
    Poll::Ready(Ok(Handshake { local_nic_path: request.peer_nic_path.clone(), ..reply }))
}
