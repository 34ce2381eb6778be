//! The accepting end of streams: checks each request against the region table, and serves it.

use std::any::Any;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::frames::next_frame;
use super::goodbye;
use super::greeting::Caller;
use super::horizon::Horizons;
use super::replies::{Replies, Reply};
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::metrics::LinkKind;
use crate::base::metrics::LinkMetrics;
use crate::base::sync::lock;
use crate::directory::shares::Sender;
use crate::link::guest::Guest;
use crate::link::job::Selection;
use crate::link::machine::{Pace, StateMachine};
use crate::link::own::Own;
use crate::link::pipe::CONNECTIONS_MAX;
use crate::link::pipe::channel::Channel;
use crate::link::pipe::poller::{Connection, Poller};
use crate::memory::{RegionTable, Staging};
use crate::wire::stream::{self as wire, Answer, Header, Hello, Kind, VERSION};
use crate::wire::{Identity, Notice};

/// For one connection. A peer that misses an announcement finds out by the silence.
const UNANNOUNCED_MAX: usize = 1024;

pub trait Inbox: Send + Sync {
    /// Calls `acknowledge` with whether the notice was taken, before anyone can collect it: a program
    /// that exits on a notice must not leave its sender thinking that it was lost.
    fn deliver(&self, sender: Sender, notice: Notice, acknowledge: &mut dyn FnMut(bool));
}

/// What every connection serves.
#[derive(Clone)]
pub struct Served {
    pub own: Arc<Own>,
    pub regions: Arc<RegionTable>,
    pub staging: Arc<Staging>,
    pub inbox: Arc<dyn Inbox>,
    pub counters: Counters,
}

pub struct Target {
    poller: Poller<Stream>,
    served: Served,
    last_id: u64,
    /// Once a NIC has come late.
    nics: Option<u64>,
}

struct Stream {
    hello: Hello,
    sender: Sender,
    guest: Guest,
    nic: Option<Arc<LinkMetrics>>,
    /// The reply to the write whose payload is coming in.
    receiving: Option<Reply>,
    replies: Replies,
    horizons: Horizons,
    /// The attempts whose closing is still to be announced.
    closed: Vec<u64>,
    /// The same for a count of NICs.
    nics: Option<u64>,
    /// When the clock that replies show, and by which writes expire, was 0.
    began: Instant,
    _kept: Vec<Box<dyn Any + Send>>,
}

impl Target {
    pub fn new(served: Served) -> io::Result<Self> {
        Ok(Self {
            poller: Poller::new(served.staging.clone(), served.counters.clone())?,
            served,
            last_id: 0,
            nics: None,
        })
    }

    /// Answers the hello and serves the connection.
    pub fn accept(&mut self, mut caller: Caller) -> Result<()> {
        let hello = &caller.hello;
        let same_channel = |other: &Hello| (other.identity, other.channel) == (hello.identity, hello.channel);
        if self.poller.connections.values().any(|connection| {
            same_channel(&connection.state.hello) && connection.state.hello.attempt > hello.attempt
        }) {
            return caller.refuse("a later attempt has already connected");
        }
        // The welcome tells the caller that nothing from its old connection can land any more.
        self.close_where(same_channel);
        if self.poller.connections.len() >= CONNECTIONS_MAX {
            return caller.refuse(&format!("the engine already serves {CONNECTIONS_MAX} connections"));
        }
        let own = &self.served.own;
        let epoch = lock(&own.epochs).meet(&hello.name);
        // Before the welcome, so that no late arrival can undo the note of this caller's loss.
        let guest = Guest::arrive(&self.served.counters, &hello.name, Some(hello.identity));
        let began = caller.pipe.now();
        caller.answer(&Answer::Welcome {
            version: VERSION,
            identity: own.identity,
            epoch: epoch.number,
            epoch_age_us: epoch.began.map(|since| began.saturating_duration_since(since).as_micros() as u64),
            horizon: self.served.regions.last_generation(),
            defers: true,
            ring: caller.ring.clone(),
        })?;
        let Caller { pipe, hello, sender, kept, .. } = caller;
        let stream = Stream {
            guest,
            nic: pipe
                .nic()
                .map(|nic| self.served.counters.metrics().link_metrics(Some(pipe.kind()), Some(nic))),
            nics: self.nics.filter(|_| !hello.extra),
            hello,
            sender,
            receiving: None,
            replies: Replies::default(),
            horizons: Horizons::default(),
            closed: Vec::new(),
            began,
            _kept: kept,
        };
        self.last_id += 1;
        let added = self.poller.add(began, self.last_id, pipe, stream);
        added.map_err(|why| error!(Internal, "cannot watch the connection: {why}"))
    }

    #[cfg(test)]
    pub fn is_woken(&self) -> bool {
        self.poller.is_woken()
    }

    /// Tells an engine that this one has closed the queue pairs of an attempt.
    pub fn announce_close(&mut self, now: Instant, peer: Identity, attempt: u64) {
        let is_first = |stream: &Stream| stream.hello.identity == peer && !stream.hello.extra;
        let connections =
            self.poller.connections.iter().filter(|(_, connection)| is_first(&connection.state));
        for id in Vec::from_iter(connections.map(|(&id, _)| id)) {
            let closed = &mut self.poller.wake(now, id).expect("it was just seen").state.closed;
            closed.extend((closed.len() < UNANNOUNCED_MAX).then_some(attempt));
        }
    }

    /// Tells each caller how many NICs this engine has. Later ones hear it too, as they may have read older metadata.
    pub fn announce_nics(&mut self, now: Instant, count: u64) {
        self.nics = self.nics.max(Some(count));
        let firsts = self.poller.connections.iter().filter(|(_, connection)| !connection.state.hello.extra);
        for id in Vec::from_iter(firsts.map(|(&id, _)| id)) {
            self.poller.wake(now, id).expect("it was just seen").state.nics = self.nics;
        }
    }

    /// Gives how many it closed.
    pub fn close_where(&mut self, chosen: impl Fn(&Hello) -> bool) -> usize {
        let ids: Vec<u64> = self
            .poller
            .connections
            .iter()
            .filter(|(_, connection)| chosen(&connection.state.hello))
            .map(|(&id, _)| id)
            .collect();
        ids.into_iter().filter_map(|id| self.poller.remove(id)).count()
    }
}

fn with_slot(reply: Reply, header: Header, channel: &Channel) -> Reply {
    let Some(number) = header.slot else { return reply };
    reply.through(channel.pipe.gpu_ring().and_then(|end| end.ring()?.slot(number)))
}

impl Connection<Stream> {
    fn note_end(&mut self, counters: &Counters, why: &Error) {
        let is_receiving = self.state.receiving.is_some();
        if why.kind() != ErrorKind::Protocol && !is_receiving && goodbye::was_said(&mut self.channel) {
            log::debug!("{} closed a stream", self.state.hello.name);
            self.state.guest.leave();
        } else {
            self.state.guest.lose(counters, is_receiving || !self.channel.is_flushed(), why);
        }
    }

    fn receive(&mut self, now: Instant, served: &Served) -> Result<()> {
        loop {
            self.state.replies.tend(&served.regions, &self.channel.staging_handle);
            if let Some(reply) = &mut self.state.receiving {
                // First, because pinning a new staging block is slow.
                self.channel.incoming.make_room(&self.channel.staging_handle);
                reply.heed_expiry(self.channel.pipe.now(), &mut self.channel.incoming);
            }
            if !self.state.replies.has_room()
                || self.state.receiving.is_some() && !self.channel.receive_payload()?
            {
                return Ok(());
            }
            if let Some(reply) = self.state.receiving.take() {
                self.state.replies.push_write(reply, &mut self.channel.incoming);
                continue;
            }
            let Some((header, body)) = next_frame(&mut self.channel)? else { return Ok(()) };
            let is_transfer = header.kind != Kind::Notice;
            let (horizon, job_began) = if is_transfer {
                let horizon = self.state.horizons.next(header.horizon, served.regions.last_generation());
                (horizon, self.state.replies.readiness.arrive(header.job_age))
            } else {
                (0, None)
            };
            let request = |body| -> Result<Reply> {
                let entries = wire::decode_entries(body, header.payload_max_bytes())?;
                Ok(Reply::to_request(horizon, job_began, entries))
            };
            match header.kind {
                Kind::Read => {
                    let reply = with_slot(request(body)?, header, &self.channel);
                    self.state.replies.push(reply);
                }
                Kind::Check => self.state.replies.push(request(body)?.for_check()),
                Kind::Write => {
                    let reply = self.state.receiving.insert(with_slot(request(body)?, header, &self.channel));
                    reply.expires_at = Some(self.state.began + Duration::from_micros(header.time_us));
                    self.state.replies.admit_write(reply, &served.regions, &mut self.channel);
                    if !self.channel.pipe.has_data() {
                        self.channel.incoming.fetch_lone_block();
                    }
                }
                Kind::Notice => {
                    let (notice, mut result) = (wire::decode_notice(body)?, Ok(()));
                    served.inbox.deliver(self.state.sender, notice, &mut |taken| {
                        self.state.replies.push(Reply::to_notice(taken));
                        result = self.send(now, served);
                    });
                    result?;
                }
                Kind::Reply | Kind::Hashes | Kind::QpsClosed | Kind::Nics | Kind::Ready => {
                    return Err(error!(Protocol, "it sent a reply where a request belongs"));
                }
            }
        }
    }

    fn send(&mut self, now: Instant, served: &Served) -> Result<()> {
        let counter = match self.channel.pipe.kind() {
            LinkKind::Tcp => Counter::TcpServedBytes,
            LinkKind::Rdma => Counter::RdmaServedBytes,
            _ => Counter::ShmServedBytes,
        };
        loop {
            if self.channel.takes_frames() {
                self.state.closed.drain(..).for_each(|attempt| {
                    wire::encode_announcement(&mut self.channel.heads, Kind::QpsClosed, attempt)
                });
                if let Some(count) = self.state.nics.take() {
                    wire::encode_announcement(&mut self.channel.heads, Kind::Nics, count);
                }
            }
            while let Some(reply) = self.state.replies.pop(&served.regions, &mut self.channel) {
                let time_us = now.saturating_duration_since(self.state.began).as_micros() as u64;
                if let Some(below) = reply.ready_below {
                    wire::encode_announcement(&mut self.channel.heads, Kind::Ready, below);
                    continue;
                } else if reply.is_check {
                    let hashes = self.channel.hash_outgoing(reply.served_lengths());
                    wire::encode_hashes(
                        &mut self.channel.heads,
                        reply.horizon,
                        time_us,
                        &reply.verdicts,
                        &hashes,
                    );
                    continue;
                }
                let bytes = reply.served_lengths().map(u64::from).sum();
                served.counters.add(counter, bytes);
                self.state.guest.meters().on(Some(self.channel.pipe.kind())).count_served(bytes);
                self.state.nic.iter().for_each(|nic| nic.meter.count_served(bytes));
                wire::encode_reply(&mut self.channel.heads, reply.horizon, time_us, &reply.verdicts);
                if !self.state.replies.is_empty() {
                    self.channel.make_way();
                }
            }
            let was_full = !self.channel.takes_frames();
            self.channel.flush()?;
            if !was_full || !self.channel.takes_frames() {
                return Ok(());
            }
        }
    }
}

impl StateMachine for Target {
    fn turn(&mut self, now: Instant) -> Pace {
        for id in self.poller.begin_turn(now) {
            let connection = self.poller.connections.get_mut(&id).expect("the connection is awake");
            // Sending fails as soon as the caller has gone, and its goodbye may lie behind unread requests.
            let send = |connection: &mut Connection<Stream>| {
                connection.send(now, &self.served).inspect_err(|_| _ = connection.receive(now, &self.served))
            };
            if let Err(why) = connection.receive(now, &self.served).and_then(|()| send(connection)) {
                connection.note_end(&self.served.counters, &why);
                self.poller.remove(id);
            }
        }
        self.poller.end_turn(now, |stream| stream.replies.has_room()).unwrap_or(Pace::Asleep(None))
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        self.poller.wake_fds()
    }

    /// A target has no jobs, so only closed regions concern it.
    fn withdraw(&mut self, _: Instant, _: Selection, _: &Error) {
        for Connection { channel, state, .. } in self.poller.connections.values_mut() {
            if channel.outgoing.uses_closed_region() {
                channel.outgoing.set_aside();
            }
            state.receiving.iter_mut().for_each(|reply| reply.turn_away(&mut channel.incoming));
            state.replies.leave_closed_regions(&channel.staging_handle);
        }
    }
}
