//! Transfers to stock TCP targets: their connections, and the check of every range before it is sent.
//!
//! Targets before 0.3.12 touch any address that they are given, so the check is their only guard.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Dialect;
use super::exchange::Exchange;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::metrics::LinkKind;
use crate::base::settings::Settings;
use crate::base::sys::{self, Socket};
use crate::directory::{Found, socket_error};
use crate::flow::{Cut, DEADLINE_TICK, Flow, Gauges, PathId, Turn};
use crate::link::failures::no_progress;
use crate::link::job::{Job, Selection};
use crate::link::machine::{Carrier, Pace, StateMachine};
use crate::link::path::{Listener, PathEvent};
use crate::link::pipe::poller::Poller;
use crate::link::pipe::{self, LIMITS, TURN_BURSTS};
use crate::link::remote::RemoteMap;
use crate::link::tcp::TcpPipe;
use crate::memory::Staging;

/// After this many broken connections with no answer between them, the peer's work fails.
const BREAKS_MAX: u32 = 4;
/// How long a first write waits for the target to close by itself.
const CLOSE_WAIT: Duration = Duration::from_millis(50);

const RELEARN_CONNECTIONS: u64 = 2048;

pub struct Initiator {
    // Before `flow`, so that connections let go of memory before their jobs end.
    poller: Poller<Exchange>,
    flow: Flow<Job>,
    targets: BTreeMap<PathId, Target>,
    counters: Counters,
    /// At once to one `V1Once` target.
    connections_max: usize,
    last_connection: u64,
    next_tick: Option<Instant>,
}

struct Target {
    address: SocketAddr,
    dialect: Dialect,
    remote: RemoteMap,
    listener: Listener,
    /// A connection broke, so nothing is sent until the path is attached again.
    stale: bool,
    breaks: u32,
    connections: Vec<u64>,
    /// Whether it closes after one request, once that is known. If it does not, this side must close
    /// first, which keeps a local port busy for a minute.
    closes_itself: Option<bool>,
}

impl Initiator {
    pub fn new(settings: &Settings, staging: Arc<Staging>, counters: Counters) -> io::Result<Self> {
        let gauges = Gauges { in_use: Some(Counter::StreamCreditsInUse), high_water: None };
        Ok(Self {
            poller: Poller::new(staging, counters.clone())?,
            flow: Flow::new(LIMITS, settings.timeout, counters.clone(), gauges)
                .over(LinkKind::MooncakeTcp, None),
            targets: BTreeMap::new(),
            counters,
            connections_max: settings.stock_connections,
            last_connection: 0,
            next_tick: None,
        })
    }

    /// Gives a path its target, or newer metadata of it.
    pub fn attach(
        &mut self,
        path: PathId,
        address: SocketAddr,
        dialect: Dialect,
        found: &Found,
        listener: Listener,
    ) {
        let (breaks, connections, closes_itself) = self
            .targets
            .remove(&path)
            .map(|old| (old.breaks, old.connections, old.closes_itself))
            .unwrap_or_default();
        let remote = RemoteMap::new(found, None);
        self.targets.insert(
            path,
            Target { address, dialect, remote, listener, stale: false, breaks, connections, closes_itself },
        );
        self.flow.release(path);
        self.tend(path);
    }

    /// Opens the path if a burst could go out on it now.
    fn tend(&mut self, path: PathId) {
        let has_room = |target: &Target| match (target.dialect, target.connections.first()) {
            (Dialect::V1Once, _) => target.connections.len() < self.connections_max,
            (_, connection) => connection
                .map(|connection| &self.poller.connections[connection])
                .is_none_or(|connection| connection.state.loading.takes_bursts(&connection.channel)),
        };
        self.flow
            .set_open(path, self.targets.get(&path).is_some_and(|target| !target.stale && has_room(target)));
    }

    /// The connection for the path's next burst. A new one takes bytes once it is established.
    fn connection_for(&mut self, now: Instant, path: PathId) -> Result<u64> {
        let target = self.targets.get_mut(&path).expect("an open path has a target");
        if let Some(&connection) = target.connections.first().filter(|_| target.dialect != Dialect::V1Once) {
            return Ok(connection);
        }
        self.last_connection += 1;
        // A slow moment may have taught the wrong thing.
        target
            .closes_itself
            .take_if(|&mut closes| !closes && self.last_connection.is_multiple_of(RELEARN_CONNECTIONS));
        let pipe = Socket::connect(target.address).and_then(|stream| {
            sys::end_when_silent(stream.as_raw_fd(), self.flow.timeout())?;
            TcpPipe::new(stream)
        });
        let exchange = Exchange::new(now, path, target.dialect);
        pipe.and_then(|pipe| self.poller.add(now, self.last_connection, Box::new(pipe), exchange))
            .map_err(socket_error)?;
        target.connections.push(self.last_connection);
        Ok(self.last_connection)
    }

    fn post(&mut self, now: Instant, turn: Turn) {
        let path = turn.path;
        let id = match self.connection_for(now, path) {
            Ok(id) => id,
            // Local ports and fds come free again, so the work waits for its deadline.
            Err(why) if why.kind() == ErrorKind::Limit => {
                return self.note_break(now, path, &why.with_kind(ErrorKind::Timeout));
            }
            Err(why) => return self.note_break(now, path, &why),
        };
        let (connection, target) =
            (self.poller.wake(now, id).expect("the connection was just found"), &self.targets[&path]);
        let burst = self.flow.cut(now, turn, |job, slice| match job.place(&target.remote, slice) {
            Ok((_, slice)) => connection.offer(job, slice),
            Err(cut) => {
                if matches!(cut, Cut::Hold) {
                    target.listener.tell(PathEvent::NeedsMetadata(error!(
                        Stale,
                        "a remote range is not in its descriptor"
                    )));
                }
                cut
            }
        });
        burst.into_iter().for_each(|burst| connection.post(&self.flow, burst));
        self.pump(now, id);
    }

    fn pump(&mut self, now: Instant, id: u64) {
        let Some(connection) = self.poller.connections.get_mut(&id) else { return };
        let path = connection.state.path;
        let target = self.targets.get_mut(&path).expect("a connection has a target");
        let (sent, awaited_end) = (connection.send(now, &mut self.flow), connection.awaits_end(&self.flow));
        // A refusal can still be read after sending has failed because of it.
        match connection
            .receive(now, &mut self.flow, &self.counters)
            .and_then(|retired| sent.map(|()| retired))
        {
            Err(why) => {
                let had_work = !connection.state.is_idle();
                let explained = self.close(now, id, &why);
                if had_work && !explained {
                    return self.note_break(now, path, &why);
                }
                self.ask_again(path, &why);
            }
            Ok(retired) => {
                target.breaks *= u32::from(retired == 0);
                if connection.state.dialect == Dialect::V1Once && connection.state.is_idle() {
                    if awaited_end && !connection.state.half_closed {
                        target.closes_itself = Some(true);
                    }
                    sys::reset_on_close(connection.channel.pipe.fd());
                    self.close(now, id, &error!(PeerLost, "its request is done"));
                } else if awaited_end && connection.channel.is_flushed() && !connection.state.half_closed {
                    let is_late = now >= connection.state.opened + CLOSE_WAIT;
                    target.closes_itself = target.closes_itself.or(is_late.then_some(false));
                    if target.closes_itself == Some(false) || is_late {
                        connection.state.half_closed = true;
                        sys::finish_sending(connection.channel.pipe.fd());
                    }
                }
            }
        }
        self.tend(path);
    }

    /// Gives whether one request was to blame, and so not the connection.
    fn close(&mut self, now: Instant, id: u64, why: &Error) -> bool {
        let Some(connection) = self.poller.remove(id) else { return false };
        let target = self.targets.get_mut(&connection.state.path).expect("a connection has a target");
        target.connections.retain(|&other| other != id);
        connection.wind_up(now, &mut self.flow, &target.remote, why)
    }

    fn close_all(&mut self, now: Instant, path: PathId, why: &Error) {
        for id in self.targets.get(&path).map(|target| target.connections.clone()).unwrap_or_default() {
            self.close(now, id, why);
        }
    }

    /// The target may have gone, or may have dropped a region.
    fn ask_again(&mut self, path: PathId, why: &Error) {
        let target = self.targets.get_mut(&path).expect("the path has a target");
        target.stale = true;
        target.listener.tell(PathEvent::Closed(why.clone()));
    }

    fn note_break(&mut self, now: Instant, path: PathId, why: &Error) {
        let target = self.targets.get_mut(&path).expect("the path has a target");
        // Connections that break together are one fault.
        target.breaks += u32::from(!target.stale);
        let why = why.context(format_args!("its data port {}", target.address));
        if target.breaks >= BREAKS_MAX && why.kind() != ErrorKind::Timeout {
            target.breaks = 0;
            self.flow.visit(path, |job| job.fail(&why, |_, _| true));
            self.close_all(now, path, &why);
        }
        self.ask_again(path, &why);
        self.tend(path);
    }

    /// Wakes the writes that wait for the target to close, so that they see the time.
    fn tick(&mut self, now: Instant) {
        if self.next_tick.is_none_or(|tick| now >= tick) && !self.flow.is_idle() {
            self.next_tick = Some(now + DEADLINE_TICK);
            let waiting =
                self.poller.connections.iter().filter(|(_, connection)| {
                    connection.awaits_end(&self.flow) && !connection.state.half_closed
                });
            for id in waiting.map(|(&id, _)| id).collect::<Vec<_>>() {
                self.poller.wake(now, id);
            }
        }
    }
}

impl StateMachine for Initiator {
    fn turn(&mut self, now: Instant) -> Pace {
        self.tick(now);
        self.poller.begin_turn(now).into_iter().for_each(|id| self.pump(now, id));
        let mut posted = 0;
        while let Some(turn) = (posted < TURN_BURSTS).then(|| self.flow.next_turn()).flatten() {
            self.post(now, turn);
            posted += 1;
        }
        for path in self.flow.overdue(now) {
            let why = no_progress(Some(LinkKind::MooncakeTcp), self.flow.timeout());
            // First, because the writes that closing fails would count as answers.
            self.flow.expire(now, path, &why);
            self.close_all(now, path, &why);
            if self.targets.contains_key(&path) {
                self.ask_again(path, &why);
            }
            self.tend(path);
        }
        let pace = self.poller.end_turn(now, |_| true);
        if posted > 0 { Pace::Moved } else { pace.unwrap_or_else(|| Pace::asleep_with(&self.flow)) }
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        self.poller.wake_fds()
    }

    fn withdraw(&mut self, now: Instant, selection: Selection, why: &Error) {
        for path in self.flow.busy_paths() {
            let mut connections: Vec<_> = self
                .poller
                .connections
                .values_mut()
                .filter(|connection| connection.state.path == path)
                .collect();
            for connection in connections.iter_mut().filter(|connection| !connection.state.loading.is_empty())
            {
                connection.state.loading.take_back(now, &mut self.flow, selection);
                connection.channel.staging_handle.waker.wake_by_ref();
            }
            pipe::abandon(
                &mut self.flow,
                path,
                selection,
                why,
                connections.iter_mut().map(|connection| &mut connection.channel),
            );
            connections.into_iter().for_each(|connection| connection.discard_unwanted(&self.flow));
        }
    }
}

impl Carrier for Initiator {
    fn flow(&mut self) -> &mut Flow<Job> {
        &mut self.flow
    }

    fn refresh(&mut self, _: Instant, path: PathId, found: &Arc<Found>) {
        if let Some(target) =
            self.targets.get_mut(&path).filter(|target| target.remote.asked_at < found.asked_at)
        {
            target.remote = RemoteMap::new(found, None);
        }
    }

    /// Fails the path's work and closes its connections.
    fn detach(&mut self, now: Instant, path: PathId, why: &Error) {
        self.flow.visit(path, |job| job.fail(why, |_, _| true));
        self.close_all(now, path, why);
        self.targets.remove(&path);
        self.tend(path);
    }
}
