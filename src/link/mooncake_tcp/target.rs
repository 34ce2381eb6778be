//! Serves stock initiators, one request after another, in either version.
//!
//! The protocol cannot fail a request that has begun, so one whose region goes loses its connection.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::metrics::LinkKind;
use crate::base::sys::Socket;
use crate::directory::gate::Visitor;
use crate::directory::socket_error;
use crate::link::admit::bind_remote;
use crate::link::guest::Guest;
use crate::link::job::Selection;
use crate::link::machine::{Pace, StateMachine};
use crate::link::pipe::poller::{Connection, Poller};
use crate::link::pipe::{CONNECTIONS_MAX, LIMITS};
use crate::link::tcp::TcpPipe;
use crate::memory::{Binding, Bindings, Chunk, Mark, RegionTable, Staging, default_streams};
use crate::wire::Op;
use crate::wire::mooncake_tcp::{ACCEPTED, REFUSED, REQUEST_BYTES, Request};
use crate::wire::stream::NO_HORIZON;

pub struct Target {
    poller: Poller<Caller>,
    regions: Arc<RegionTable>,
    counters: Counters,
    last_id: u64,
}

struct Caller {
    serving: Option<Serving>,
    /// A read's next bytes, until a device has given them.
    loading: Chunk,
    /// Why it is closed once what is due has been sent.
    refused: Option<Error>,
    /// Nothing is read while an answer waits for room.
    blocked: bool,
    guest: Guest,
    _visitor: Visitor,
}

struct Serving {
    /// What is left of it, apart from the chunk under way.
    request: Request,
    bindings: Bindings,
    binding: Binding,
    /// What it waits for before its first byte. Stock does not say which requests belong together.
    marks: Vec<Mark>,
}

impl Caller {
    fn wants_data(&self) -> bool {
        !self.blocked
            && self.loading.is_empty()
            && self.serving.as_ref().is_none_or(|serving| serving.marks.is_empty())
    }
}

fn unregistered() -> Error {
    error!(NotRegistered, "its region was unregistered")
}

impl Target {
    pub fn new(regions: Arc<RegionTable>, staging: Arc<Staging>, counters: Counters) -> io::Result<Self> {
        Ok(Self { poller: Poller::new(staging, counters.clone())?, regions, counters, last_id: 0 })
    }

    pub fn accept(&mut self, socket: Socket, visitor: Visitor) -> Result<()> {
        if self.poller.connections.len() >= CONNECTIONS_MAX {
            return Err(error!(Limit, "the engine already serves {CONNECTIONS_MAX} connections"));
        }
        self.last_id += 1;
        // Stock gives no name.
        let guest = Guest::arrive(&self.counters, &visitor.origin.to_string(), None);
        let (serving, loading, refused, blocked) = Default::default();
        let connection = Caller { serving, loading, refused, blocked, guest, _visitor: visitor };
        let add = |pipe| self.poller.add(Instant::now(), self.last_id, Box::new(pipe), connection);
        TcpPipe::new(socket).and_then(add).map_err(socket_error)
    }
}

impl Connection<Caller> {
    /// Gives whether there was a request.
    fn begin(&mut self, regions: &RegionTable) -> Result<bool> {
        let Some(header) = self.channel.take(REQUEST_BYTES)? else { return Ok(false) };
        let request = Request::decode(header).ok_or_else(|| error!(Protocol, "it sent an unknown opcode"))?;
        let Request { op, address, length, .. } = request;
        let mut bindings = Bindings::default();
        let bound = bind_remote(&regions.binder(), &mut bindings, op, address, length, NO_HORIZON)
            .ok()
            .filter(|_| length > 0);
        if request.with_status && (bound.is_none() || request.op == Op::Read) {
            self.channel.heads.extend(if bound.is_some() { ACCEPTED } else { REFUSED });
        }
        let devices = bindings
            .regions()
            .iter()
            .filter(|_| bound.is_some())
            .filter_map(|region| region.spec.device.as_ref());
        let mark = |stream| self.channel.staging_handle.marks().of_default_soon(stream).transpose();
        let streams = default_streams(devices);
        let marks = streams.iter().filter_map(mark).collect::<Result<_>>()?;
        self.state.serving = bound.map(|binding| Serving { request, bindings, binding, marks });
        self.state.refused = bound.is_none().then(|| {
            error!(
                Refused,
                "it asked for {length} bytes at {address:#x}, which are not open to peers for a {op:?}"
            )
        });
        Ok(true)
    }

    /// Moves the request on by one chunk. Gives whether it can go on at once.
    fn serve(&mut self, counters: &Counters) -> Result<bool> {
        let Some(Serving { request, bindings, binding, marks }) = &mut self.state.serving else {
            return Ok(false);
        };
        while let Some(mark) = marks.last() {
            let Poll::Ready(()) = mark.poll(&self.channel.staging_handle.waker)? else { return Ok(false) };
            marks.pop();
        }
        let chunk = if request.op == Op::Read { &mut self.state.loading } else { &mut self.channel.incoming };
        if chunk.is_empty() {
            let bytes = request.length.min(LIMITS.burst_bytes.into());
            if !chunk.add(0, bindings, *binding, request.address, bytes as u32) {
                return Err(unregistered());
            }
            (request.address, request.length) = (request.address + bytes, request.length - bytes);
            counters.add(Counter::MooncakeTcpServedBytes, bytes);
            self.state.guest.meters().on(Some(LinkKind::MooncakeTcp)).count_served(bytes);
        }
        if request.op == Op::Read {
            let Poll::Ready(()) = self.state.loading.load(&self.channel.staging_handle)? else {
                return Ok(false);
            };
            std::mem::swap(&mut self.channel.outgoing, &mut self.state.loading);
        } else if self.channel.receive_payload()? {
            let Poll::Ready(()) = self.channel.incoming.store(&self.channel.staging_handle)? else {
                return Ok(false);
            };
            self.channel.incoming.clear();
            self.channel.heads.extend(
                (request.with_status && request.length == 0).then_some(ACCEPTED).into_iter().flatten(),
            );
        } else {
            return Ok(false);
        }
        self.state.serving.take_if(|serving| serving.request.length == 0);
        Ok(true)
    }

    fn pump(&mut self, regions: &RegionTable, counters: &Counters) -> Result<()> {
        loop {
            if !self.channel.takes_frames() {
                self.channel.flush()?;
            }
            self.state.blocked = !self.channel.takes_frames() || self.state.refused.is_some();
            if self.state.blocked
                || !(if self.state.serving.is_some() { self.serve(counters) } else { self.begin(regions) })?
            {
                break;
            }
        }
        self.channel.flush()?;
        self.state.refused.take_if(|_| self.channel.is_flushed()).map_or(Ok(()), Err)
    }
}

impl StateMachine for Target {
    fn turn(&mut self, now: Instant) -> Pace {
        for id in self.poller.begin_turn(now) {
            let connection = self.poller.connections.get_mut(&id).expect("the connection is awake");
            if let Err(why) = connection.pump(&self.regions, &self.counters) {
                // A caller that has finished sending is still owed its statuses.
                let _ = connection.channel.flush();
                // Stock has no goodbye, so a hang-up between two requests counts as one.
                let is_busy = connection.state.serving.is_some() || !connection.channel.is_flushed();
                match why.kind() {
                    ErrorKind::PeerLost if !is_busy => log::debug!("a stock peer hung up: {why}"),
                    ErrorKind::PeerLost | ErrorKind::Timeout => {
                        connection.state.guest.lose(&self.counters, is_busy, &why)
                    }
                    _ => log::warn!("closed a stock peer's connection: {why}"),
                }
                self.poller.remove(id);
            }
        }
        self.poller.end_turn(now, Caller::wants_data).unwrap_or(Pace::Asleep(None))
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        self.poller.wake_fds()
    }

    /// A target has no jobs, so only closed regions concern it.
    fn withdraw(&mut self, _: Instant, _: Selection, _: &Error) {
        let mut cut = Vec::new();
        for (&id, Connection { channel, state, .. }) in &mut self.poller.connections {
            if channel.outgoing.uses_closed_region() {
                channel.outgoing.set_aside();
            }
            let is_waiting = |serving: &Serving| !serving.marks.is_empty() && serving.bindings.any_closed();
            let is_cut = channel.incoming.uses_closed_region()
                || state.loading.uses_closed_region()
                || state.serving.as_ref().is_some_and(is_waiting);
            cut.extend(is_cut.then_some(id));
        }
        cut.into_iter().for_each(|id| drop(self.poller.remove(id)));
    }
}
