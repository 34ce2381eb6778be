//! Connecting a path from this side: the errands that it needs, one after another, and their answers.

use std::sync::Arc;

use super::errand::{Answer, Errand};
use super::handshake::{QPS_MAX, QPS_SPENT, Verdict};
use super::health::Symptom;
use super::joining::{ensure_endpoint, introduce, join, message};
use super::metadata;
use super::path::{Need, Path};
use super::shared::Shared;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::link::failures::restarted;
use crate::link::path::PathEvent;
use crate::wire::handshake::Handshake;

pub fn handle_answer(path: &mut Path, rail: &mut Shared, answer: Answer) {
    let confirmation = match answer {
        Answer::Done => Ok(None),
        Answer::Failed(why) => Err(why),
        Answer::Fetched(found) => {
            let found = Arc::new(found);
            let tell = |path: &Path| {
                path.route.iter().for_each(|route| route.tell(|| PathEvent::Metadata(found.clone())))
            };
            metadata::take(path, rail, &found).map(|()| tell(path)).map(|()| None)
        }
        Answer::Replied { attempt, reply, route: Ok(()) } => handle_reply(path, rail, attempt, reply),
        Answer::Replied { attempt, reply, route: Err(why) } => {
            handle_no_route(path, rail, attempt, &reply, why).map(|()| None)
        }
        Answer::Closed { attempt, reply } => handle_closed(path, rail, attempt, &reply).map(|()| None),
        Answer::Drained { attempt } => {
            handle_drained(path, rail, attempt);
            Ok(None)
        }
    };
    let confirmation = confirmation.inspect_err(|why| handle_failure(path, rail, why)).ok().flatten();
    let Some(route) = path.route.as_mut().filter(|_| path.parked.is_none()) else { return };
    let failures = route.health.failures;
    let errand = match confirmation {
        Some(request) => Some(Errand::Confirm { address: route.address, request }),
        None if route.reconnecting.replace(failures) < Some(failures) => Some(Errand::Pause { failures }),
        None => next_errand(path, rail),
    };
    match errand {
        Some(errand) => (rail.run_errand)(path.id, errand),
        None if path.parked.is_some() => {}
        None => path.route.iter_mut().for_each(|route| route.reconnecting = None),
    }
}

fn next_errand(path: &mut Path, rail: &mut Shared) -> Option<Errand> {
    if path.is_outdated() {
        path.close(rail);
    }
    let is_stock = path.key.is_stock();
    loop {
        let (need, route) = (path.need(rail)?, path.route.as_mut()?);
        let (address, qps) = (route.address, route.qps);
        match need {
            Need::Metadata => return Some(Errand::Fetch { name: route.name.clone(), address, is_stock }),
            Need::Closing => {
                let attempt = rail.next_serial();
                return Some(Errand::Shake { address, attempt, request: message(path, rail, attempt, true) });
            }
            Need::Draining(attempt) => return Some(Errand::Drain { attempt }),
            Need::Qps => {}
        }
        // Stock's answer is worth having even if the queue pairs can carry nothing.
        let needs_port = route.may_go_down() && !(is_stock && route.unconfirmed.is_some());
        if needs_port && let Err(why) = rail.cq.check_port() {
            route.owes_handshake = false;
            path.take_down(rail, &why, Symptom::Silence);
            continue;
        }
        match ensure_endpoint(path, rail, qps) {
            Ok(endpoint) if endpoint.commands_out > 0 => {
                path.parked = Some(Answer::Done);
                return None;
            }
            Ok(endpoint) => {
                endpoint.handshake.is_offered = true;
                let attempt = endpoint.attempt();
                path.route.as_mut()?.owes_handshake = false;
                return Some(Errand::Shake { address, attempt, request: introduce(path, rail, Some(false)) });
            }
            Err(why) => {
                if !path.take_down(rail, &why, Symptom::Refusal) {
                    path.give_up(rail, &why);
                }
            }
        }
        path.route.as_mut()?.owes_handshake = false;
    }
}

/// A passing failure is tried again, until the work's deadline.
fn handle_failure(path: &mut Path, rail: &mut Shared, why: &Error) {
    // If it is owed still, it would be tried without end.
    path.route.iter_mut().for_each(|route| route.owes_handshake &= why.kind() != ErrorKind::Device);
    if why.kind() == ErrorKind::Device && path.take_down(rail, why, Symptom::Refusal) {
        return;
    }
    path.put_probe_off(rail);
    let Some(route) = &mut path.route else { return };
    route.health.note_failure(why);
    if !matches!(why.kind(), ErrorKind::Timeout | ErrorKind::PeerLost) {
        // It was there before, so to its user it is lost.
        let why = if why.kind() == ErrorKind::Unreachable {
            why.with_kind(ErrorKind::PeerLost)
        } else {
            why.clone()
        };
        path.give_up(rail, &why);
        path.route.iter().for_each(|route| route.tell(|| PathEvent::Closed(why.clone())));
    }
}

/// Takes the reply to this side's request. Gives the third step's request if the peer expects one.
fn handle_reply(
    path: &mut Path,
    rail: &mut Shared,
    attempt: u64,
    reply: Handshake,
) -> Result<Option<Handshake>> {
    let identity = path.key.identity;
    let Some(endpoint) = path.open_endpoint().filter(|endpoint| endpoint.attempt() == attempt) else {
        return Ok(None);
    };
    let (ours, theirs) = (endpoint.qps.len(), reply.qp_num.len());
    if !reply.reply_msg.is_empty() && identity.is_none() && (1..=QPS_MAX).contains(&theirs) && theirs != ours
    {
        // Stock takes only its own count, which its refusal shows.
        path.close(rail);
        path.route.iter_mut().for_each(|route| route.qps = theirs);
        return Err(error!(PeerLost, "it wants {theirs} queue pairs, not {ours}"));
    } else if reply.reply_msg == QPS_SPENT {
        path.close(rail);
        return Err(error!(PeerLost, "it wants new queue pairs"));
    } else if !reply.reply_msg.is_empty() {
        return Err(error!(Device, "it refused the RDMA handshake: {}", reply.reply_msg));
    } else if reply.identity() != identity {
        return Err(restarted().with_kind(ErrorKind::Unreachable));
    } else if theirs != ours {
        return Err(error!(
            Device,
            "it answered {ours} queue pairs with {theirs}; set MC_NUM_QP_PER_EP alike on both sides"
        ));
    }
    match endpoint.handshake.judge(&reply) {
        Verdict::Join => {
            // The old queue pairs are closed, whether or not this side can join the new.
            path.confirm_closed(rail);
            join(path, rail, &reply)?;
        }
        Verdict::Joined => {}
        Verdict::Changed => {
            path.close(rail);
            return Err(error!(PeerLost, "it changed its queue pairs during the handshake"));
        }
    }
    let endpoint = path.endpoint.as_mut().expect("it is joined");
    if endpoint.commands_out > 0 {
        path.parked = Some(Answer::Replied { attempt, reply, route: Ok(()) });
        return Ok(None);
    }
    endpoint.handshake.is_ready = true;
    path.tend(rail);
    Ok(reply.ready_ack.map(|_| introduce(path, rail, Some(true))))
}

/// In place of `handle_reply`, if the peer has offered queue pairs that cannot be reached.
fn handle_no_route(
    path: &mut Path,
    rail: &mut Shared,
    attempt: u64,
    reply: &Handshake,
    why: Error,
) -> Result<()> {
    if path.open_endpoint().is_none_or(|endpoint| endpoint.attempt() != attempt) {
        return Ok(());
    }
    handle_closed(path, rail, attempt, reply)?;
    path.close(rail);
    Err(why)
}

fn handle_closed(path: &mut Path, rail: &mut Shared, attempt: u64, reply: &Handshake) -> Result<()> {
    if path.route.as_ref().and_then(|route| route.unconfirmed).is_none_or(|unconfirmed| unconfirmed > attempt)
    {
        return Ok(());
    } else if reply.reply_msg == QPS_SPENT {
        return Err(error!(PeerLost, "it is still closing its queue pairs"));
    } else if !reply.reply_msg.is_empty() {
        path.fail_unconfirmed(rail, &error!(Device, "{}", reply.reply_msg));
    } else if reply.identity() != path.key.identity {
        return Err(restarted().with_kind(ErrorKind::Unreachable));
    } else {
        path.confirm_closed(rail);
    }
    Ok(())
}

fn handle_drained(path: &mut Path, rail: &mut Shared, attempt: u64) {
    if path.route.as_ref().is_some_and(|route| route.unconfirmed == Some(attempt)) {
        // A queue pair that could not be destroyed may still be sending.
        match rail.cq.check_closed(path.key.split().0) {
            Ok(()) => path.confirm_closed(rail),
            Err(why) => path.fail_unconfirmed(rail, &why),
        }
    }
}
