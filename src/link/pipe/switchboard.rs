//! A worker's connections, and which of them are awake. A turn costs nothing for the sleeping ones.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::Pipe;
use super::channel::Channel;
use crate::base::counters::{Counter, Counters, Held};
use crate::link::worker::{LINGER, Pace};

/// That one turn serves, which bounds how long the lock is held however many peers are busy.
const TURN_LINES: usize = 16;

pub struct Switchboard<S> {
    poll: Poll,
    events: Events,
    pub lines: BTreeMap<u64, Line<S>>,
    /// In the order of their turns.
    awake: VecDeque<u64>,
    counters: Counters,
}

pub struct Line<S> {
    pub channel: Channel,
    pub state: S,
    /// `None` while it sleeps.
    moved_at: Option<Instant>,
    /// Only a line that has had its turn is known to have nothing left to do.
    served: bool,
    _counted: Held,
}

impl<S> Switchboard<S> {
    pub fn new(counters: Counters) -> io::Result<Self> {
        Ok(Self {
            poll: Poll::new()?,
            events: Events::with_capacity(256),
            lines: BTreeMap::new(),
            awake: VecDeque::new(),
            counters,
        })
    }

    pub fn wake_fds(&self) -> Vec<RawFd> {
        vec![self.poll.as_raw_fd()]
    }

    pub fn add(&mut self, now: Instant, id: u64, pipe: Box<dyn Pipe>, state: S) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut SourceFd(&pipe.fd()), Token(id as usize), interest)?;
        let counted = self.counters.hold(Counter::StreamConnections);
        self.lines.insert(
            id,
            Line { channel: Channel::new(pipe), state, moved_at: None, served: false, _counted: counted },
        );
        self.wake(now, id);
        Ok(())
    }

    /// Dropping the line closes its connection and lets go of the user memory in it.
    pub fn remove(&mut self, id: u64) -> Option<Line<S>> {
        let line = self.lines.remove(&id)?;
        // Closing is not enough while a forked child holds a copy.
        let _ = self.poll.registry().deregister(&mut SourceFd(&line.channel.pipe.fd()));
        self.awake.retain(|&awake| awake != id);
        Some(line)
    }

    pub fn wake(&mut self, now: Instant, id: u64) -> Option<&mut Line<S>> {
        let line = self.lines.get_mut(&id)?;
        if line.moved_at.replace(now).is_none() {
            self.awake.push_back(id);
        }
        Some(line)
    }

    /// Takes the waiting events, and gives the lines to serve in this turn.
    pub fn begin_turn(&mut self, now: Instant) -> Vec<u64> {
        // The only failure is EINTR, which leaves no events.
        let _ = self.poll.poll(&mut self.events, Some(Duration::ZERO));
        for event in &self.events {
            let id = event.token().0 as u64;
            if let Some(line) = self.lines.get_mut(&id) {
                line.channel.pipe.handle_event(event);
                self.awake.extend(line.moved_at.replace(now).is_none().then_some(id));
            }
        }
        let chosen: Vec<u64> = self.awake.iter().copied().take(TURN_LINES).collect();
        self.awake.rotate_left(chosen.len());
        for &id in &chosen {
            self.lines.entry(id).and_modify(|line| line.served = true);
        }
        chosen
    }

    /// Puts the lines that have been still for a while to sleep. `None` if all now sleep.
    pub fn end_turn(&mut self, now: Instant, wants_data: impl Fn(&S) -> bool) -> Option<Pace> {
        let mut pace = Pace::Watching;
        self.awake.retain(|id| {
            let line = self.lines.get_mut(id).expect("a line that is removed leaves the list");
            let served = std::mem::take(&mut line.served);
            if line.channel.end_turn() {
                // The turn may have been long, and lingering counts from its end.
                line.moved_at = Some(Instant::now());
                pace = Pace::Moved;
            } else if served
                && line.moved_at.is_some_and(|at| now >= at + LINGER)
                && line.channel.rest(wants_data(&line.state))
            {
                line.moved_at = None;
            }
            line.moved_at.is_some()
        });
        (!self.awake.is_empty()).then_some(pace)
    }
}
