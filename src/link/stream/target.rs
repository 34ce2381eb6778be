//! The accepting end of streams: checks each request against the region table, and serves it.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use super::greeting::Caller;
use super::horizon::Horizons;
use super::next_frame;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::link::admit::admit;
use crate::link::own::Own;
use crate::link::pipe::CONNECTIONS_MAX;
use crate::link::pipe::switchboard::{Line, Switchboard};
use crate::link::transfer::{LinkKind, Selection};
use crate::link::worker::{Machine, Pace};
use crate::memory::{Bindings, Chunk, RegionTable};
use crate::wire::Notice;
use crate::wire::stream::{self as wire, Answer, Entry, Hello, Kind, VERSION, Verdict};

/// Entries of one connection that await their reply. Past it the target stops reading.
const BACKLOG_MAX: usize = 8192;

pub trait Inbox: Send + Sync {
    /// Calls `acknowledge` with whether the notice was taken, before anyone can collect it: a program
    /// that exits on a notice must not leave its sender thinking that it was lost.
    fn deliver(&self, notice: Notice, acknowledge: &mut dyn FnMut(bool));
}

/// What every connection serves.
#[derive(Clone)]
pub struct Served {
    pub own: Arc<Own>,
    pub regions: Arc<RegionTable>,
    pub inbox: Arc<dyn Inbox>,
    pub counters: Counters,
}

pub struct Target {
    board: Switchboard<Connection>,
    served: Served,
    last_id: u64,
}

struct Connection {
    hello: Hello,
    /// The reply to the write whose payload is coming in.
    receiving: Option<Reply>,
    replies: VecDeque<Reply>,
    backlog: usize,
    horizons: Horizons,
    _attached: Box<dyn Any + Send>,
}

struct Reply {
    horizon: u64,
    /// For a write, its entries. For a read, those to serve when the reply's turn comes.
    entries: Vec<Entry>,
    /// Empty for a read.
    verdicts: Vec<Verdict>,
}

impl Reply {
    fn weight(&self) -> usize {
        self.entries.len().max(1)
    }

    /// Decides each entry. Those that pass go into `chunk`, and `refused` hears of the rest.
    fn admit(&mut self, regions: &RegionTable, chunk: &mut Chunk, refused: impl Fn(&mut Chunk, u32)) {
        let (binder, mut bindings) = (regions.binder(), Bindings::default());
        let decide = |(place, &entry): (usize, &Entry)| {
            let verdict = admit(&binder, &mut bindings, chunk, place, entry, self.horizon);
            if verdict != Verdict::Done {
                refused(chunk, entry.bytes);
            }
            verdict
        };
        self.verdicts = self.entries.iter().enumerate().map(decide).collect();
    }

    fn fail(&mut self, why: &Error) {
        log::warn!("cannot serve a peer: {why}");
        self.verdicts.fill(Verdict::Failed);
    }

    fn served_bytes(&self) -> u64 {
        let done = self.entries.iter().zip(&self.verdicts).filter(|(_, verdict)| **verdict == Verdict::Done);
        done.map(|(entry, _)| u64::from(entry.bytes)).sum()
    }
}

impl Target {
    pub fn new(served: Served) -> io::Result<Self> {
        Ok(Self { board: Switchboard::new(served.counters.clone())?, served, last_id: 0 })
    }

    /// Answers the hello and serves the connection. `attached` lives as long as the connection does.
    pub fn accept(&mut self, caller: Caller, attached: Box<dyn Any + Send>) -> Result<()> {
        let hello = &caller.hello;
        let same_channel = |other: &Hello| (other.identity, other.channel) == (hello.identity, hello.channel);
        if self
            .board
            .lines
            .values()
            .any(|line| same_channel(&line.state.hello) && line.state.hello.attempt > hello.attempt)
        {
            return caller.refuse("a later attempt has already connected");
        }
        // The welcome tells the caller that nothing from its old connection can land any more.
        self.close_where(same_channel);
        if self.board.lines.len() >= CONNECTIONS_MAX {
            return caller.refuse(&format!("the engine already serves {CONNECTIONS_MAX} connections"));
        }
        let own = &self.served.own;
        caller.answer(&Answer::Welcome {
            version: VERSION,
            identity: own.identity,
            epoch: own.epoch_of(&hello.name),
            horizon: self.served.regions.last_generation(),
        })?;
        let Caller { pipe, hello } = caller;
        let connection = Connection {
            hello,
            receiving: None,
            replies: VecDeque::new(),
            backlog: 0,
            horizons: Horizons::default(),
            _attached: attached,
        };
        self.last_id += 1;
        let added = self.board.add(Instant::now(), self.last_id, pipe, connection);
        added.map_err(|why| error!(Internal, "cannot watch the connection: {why}"))
    }

    pub fn close_where(&mut self, chosen: impl Fn(&Hello) -> bool) {
        let ids: Vec<u64> = self
            .board
            .lines
            .iter()
            .filter(|(_, line)| chosen(&line.state.hello))
            .map(|(&id, _)| id)
            .collect();
        for id in ids {
            self.board.remove(id);
        }
    }
}

impl Connection {
    fn wants_data(&self) -> bool {
        self.backlog < BACKLOG_MAX
    }

    fn queue(&mut self, reply: Reply) {
        self.backlog += reply.weight();
        self.replies.push_back(reply);
    }
}

impl Line<Connection> {
    fn receive(&mut self, served: &Served) -> Result<()> {
        while self.state.wants_data() {
            if self.state.receiving.is_some() && !self.channel.receive_payload()? {
                break;
            }
            if let Some(mut reply) = self.state.receiving.take() {
                self.channel.incoming.store().unwrap_or_else(|why| reply.fail(&why));
                self.channel.incoming.clear();
                self.state.queue(reply);
            }
            let Some((header, body)) = next_frame(&mut self.channel)? else { break };
            let is_transfer = header.kind != Kind::Notice;
            let horizon = if is_transfer {
                self.state.horizons.next(header.horizon, served.regions.last_generation())
            } else {
                0
            };
            let request = |body| {
                wire::decode_entries(body).map(|entries| Reply { horizon, entries, verdicts: Vec::new() })
            };
            match header.kind {
                Kind::Read => self.state.queue(request(body)?),
                Kind::Write => {
                    let reply = self.state.receiving.insert(request(body)?);
                    reply.admit(&served.regions, &mut self.channel.incoming, Chunk::add_discarded);
                }
                Kind::Notice => {
                    let (notice, mut result) = (wire::decode_notice(body)?, Ok(()));
                    served.inbox.deliver(notice, &mut |taken| {
                        let verdicts = vec![if taken { Verdict::Done } else { Verdict::InboxFull }];
                        self.state.queue(Reply { horizon, entries: Vec::new(), verdicts });
                        result = self.send(served);
                    });
                    result?;
                }
                Kind::Reply => return Err(error!(Protocol, "it sent a reply where a request belongs")),
            }
        }
        Ok(())
    }

    fn send(&mut self, served: &Served) -> Result<()> {
        let counter = if self.channel.pipe.kind() == LinkKind::Tcp {
            Counter::TcpServedBytes
        } else {
            Counter::ShmServedBytes
        };
        loop {
            while let Some(mut reply) = self.state.replies.pop_front_if(|_| self.channel.takes_frames()) {
                self.state.backlog -= reply.weight();
                if reply.verdicts.is_empty() {
                    let chunk = &mut self.channel.outgoing;
                    reply.admit(&served.regions, chunk, |_, _| ());
                    if let Err(why) = chunk.load() {
                        chunk.clear();
                        reply.fail(&why);
                    }
                }
                served.counters.add(counter, reply.served_bytes());
                wire::encode_reply(&mut self.channel.heads, reply.horizon, &reply.verdicts);
            }
            self.channel.flush()?;
            if self.state.replies.is_empty() || !self.channel.takes_frames() {
                return Ok(());
            }
        }
    }
}

impl Machine for Target {
    fn turn(&mut self, now: Instant) -> Pace {
        for id in self.board.begin_turn(now) {
            let line = self.board.lines.get_mut(&id).expect("the line is awake");
            if let Err(why) = line.receive(&self.served).and_then(|()| line.send(&self.served)) {
                let level =
                    if why.kind() == ErrorKind::Protocol { log::Level::Warn } else { log::Level::Debug };
                log::log!(level, "closed the stream from {}: {why}", line.state.hello.name);
                self.board.remove(id);
            }
        }
        self.board.end_turn(now, Connection::wants_data).unwrap_or(Pace::Asleep(None))
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        self.board.wake_fds()
    }

    /// A target has no jobs, so only closed regions concern it.
    fn withdraw(&mut self, _: Instant, _: Selection, _: &Error) {
        for Line { channel, state, .. } in self.board.lines.values_mut() {
            if channel.outgoing.uses_closed_region() {
                channel.outgoing.set_aside();
            }
            if let Some(reply) = &mut state.receiving {
                channel
                    .incoming
                    .discard(|_| false)
                    .into_iter()
                    .for_each(|place| reply.verdicts[place] = Verdict::Unregistered);
            }
        }
    }
}
