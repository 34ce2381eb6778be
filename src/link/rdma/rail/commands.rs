//! What follows when the NIC has carried out a command, and going on with the handshakes that waited for one.

use std::time::Instant;

use super::endpoint::Endpoint;
use super::errand::Answer;
use super::firmware::{Done, Subject};
use super::health::Symptom;
use super::path::Path;
use super::shared::Shared;
use super::table::PathTable;
use super::{answer, dial};
use crate::base::error::Error;

/// Gives whether any had been carried out.
pub fn take_done(paths: &mut PathTable, rail: &mut Shared, now: Instant) -> bool {
    let done = rail.cq.firmware.take_done();
    let any = !done.is_empty();
    for done in done {
        match done {
            Done::Created(subject, Ok(number)) => match endpoint_of(paths, subject) {
                Some(endpoint) => {
                    endpoint.add_qp(now, number);
                    rail.books.resumable.insert(subject.0);
                }
                // It was closed meanwhile. This one was never connected, so nobody waits for it.
                None => rail.cq.destroy_qp((0, 0), number),
            },
            Done::Connected(subject, Ok(())) => {
                endpoint_of(paths, subject).into_iter().for_each(|endpoint| endpoint.commands_out -= 1);
                rail.books.resumable.insert(subject.0);
            }
            Done::Created(subject, Err(why)) | Done::Connected(subject, Err(why)) => {
                if endpoint_of(paths, subject).is_some() {
                    paths.each([subject.0], |path| refuse(path, rail, &why));
                }
            }
            Done::Failed(_, Ok(())) => {}
            // No flush will come.
            Done::Failed(subject, Err(_)) => {
                if endpoint_of(paths, subject).is_some() {
                    paths.each([subject.0], |path| path.destroy_unflushed(rail));
                }
            }
            Done::StillStuck(qps) => {
                if qps.is_empty() {
                    rail.cq.stuck.clear();
                }
                rail.cq.stuck_qps = qps;
            }
            Done::Destroyed(id, qp, result) => {
                if let Err(why) = &result {
                    log::error!("{why}");
                    rail.cq.dead.get_or_insert(why.clone());
                    rail.cq.stuck_qps.push(qp);
                    (rail.raise_doubt)();
                }
                paths.each([id], |path| path.note_destroyed(rail, &result));
                paths.drop_if_done(id);
            }
            Done::PortRead { is_active } => {
                if rail.cq.note_port(is_active) || is_active {
                    heed_port(paths, rail, is_active);
                }
            }
        }
    }
    any
}

fn endpoint_of(paths: &mut PathTable, subject: Subject) -> Option<&mut Endpoint> {
    paths.get(subject.0)?.endpoint.as_mut().filter(|endpoint| endpoint.subject == subject)
}

/// The path's queue pairs cannot be made or connected.
fn refuse(path: &mut Path, rail: &mut Shared, why: &Error) {
    let why = path.cannot_connect(rail, why);
    path.close(rail);
    path.asked
        .extract_if(.., |(request, _)| !request.closes())
        .for_each(|(_, reply)| reply(Err(why.clone())));
    path.parked.iter_mut().for_each(|parked| *parked = Answer::Failed(why.clone()));
}

pub fn heed_port(paths: &mut PathTable, rail: &mut Shared, is_active: bool) {
    let why = rail.cq.port_is_down();
    for path in paths.all().filter(|path| path.route.is_some() && path.is_down() == is_active) {
        if is_active {
            path.probe(rail);
        } else {
            path.take_down(rail, &why, Symptom::Silence);
        }
        path.tend(rail);
    }
}

/// Gives whether there was any path to go on with.
pub fn resume(paths: &mut PathTable, rail: &mut Shared) -> bool {
    let ids = std::mem::take(&mut rail.books.resumable);
    for &id in &ids {
        // The peer's request goes first, because one from this side would cross it.
        answer::answer_waiting(paths, rail, id);
        paths.each([id], |path| {
            path.parked.take().into_iter().for_each(|answer| dial::handle_answer(path, rail, answer))
        });
    }
    !ids.is_empty()
}
