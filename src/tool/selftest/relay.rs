//! Carries requests to the station of a `weir serve` and its replies back, as notices of one conversation.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::messages::{Hello, OVERTIME, Reply, Request, SECONDS_MAX, VERSION};
use super::station::Station;
use crate::tool::control::remote::{self, Remote};
use crate::tool::control::{Control, parse};
use crate::tool::engine::{Engine, c_text};
use crate::tool::failure::{Result, failure};
use crate::tool::link::Link;

/// It bounds how soon after a cancel the target's memory is watched.
const POLL_EVERY: Duration = Duration::from_micros(500);

/// The server's side, until the caller says goodbye or goes.
pub fn attend(station: &Station, hello: &Hello, caller: &mut Remote<'_>) -> Result<()> {
    if hello.selftest != VERSION {
        return Err(failure!(Failed, "its selftest has version {VERSION}, not {}", hello.selftest));
    }
    (caller as &mut dyn Control).send(&Result::Ok(()))?;
    let (sender, replies) = mpsc::channel();
    let mut session = station.session(move |reply| _ = sender.send(reply));
    let (began, limit) = (Instant::now(), Duration::from_secs(SECONDS_MAX) + 2 * OVERTIME);
    while began.elapsed() < limit {
        let mut pause = Duration::ZERO;
        match caller.poll()?.as_deref().map(parse).transpose()? {
            Some(Request::Goodbye) => return Ok(()),
            Some(request) => session.handle(request),
            None => pause = POLL_EVERY,
        }
        for reply in replies.recv_timeout(pause).into_iter().chain(replies.try_iter()) {
            (caller as &mut dyn Control).send(&Result::Ok(reply))?;
        }
    }
    Err(failure!(Failed, "a selftest may last only {} s", limit.as_secs()))
}

/// The caller's side, until `requests` is closed.
pub fn call(host: &str, peer: &str, requests: &Receiver<Request>, deliver: impl Fn(Reply)) -> Result<()> {
    let engine = Engine::start(host, Link::Tcp)?;
    remote::find_server(&engine, peer)?;
    let mut server = Remote::call(&engine, &c_text(peer))?;
    (&mut server as &mut dyn Control).send(&Hello { selftest: VERSION })?;
    (&mut server as &mut dyn Control).receive::<Result<()>>()?.map_err(|why| {
        failure!(Unreachable, "{peer} is another release of Weir, which cannot serve this selftest; install the same one on both hosts (it said: {})", why.message)
    })?;
    loop {
        while let Some(text) = server.poll()? {
            deliver(parse::<Result<Reply>>(&text)??);
        }
        match requests.recv_timeout(POLL_EVERY) {
            Ok(request) => (&mut server as &mut dyn Control).send(&request)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    (&mut server as &mut dyn Control).send(&Request::Goodbye)?;
    // The server's last word would otherwise wait for an engine that has gone.
    (&mut server as &mut dyn Control).answer()
}
