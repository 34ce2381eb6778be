//! The dialling ends of a worker's streams.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::gathering::Gathering;
use super::goodbye;
use super::greeting::Welcomed;
use super::queueing::QUEUED_BYTES;
use super::requests::{Delivery, Stream};
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, Result, error};
use crate::flow::{Flow, Gauges, Limits, PathId, Tracked};
use crate::link::failures::no_progress;
use crate::link::job::{Job, Queued, Selection};
use crate::link::machine::{Carrier, Pace, StateMachine, may_still_land};
use crate::link::path::{Listener, PathEvent, Pick, Picker};
use crate::link::pipe::poller::{Connection, Poller};
use crate::link::pipe::{self, TURN_BURSTS};
use crate::link::seal::Unsealed;
use crate::memory::Staging;
use crate::wire::stream::{self as wire, ENTRIES_MAX};
use crate::wire::{Identity, Notice, Op};

const LIMITS: Limits = Limits {
    path_slices: wire::UNANSWERED_MAX as u32,
    path_bytes: QUEUED_BYTES,
    burst_slices: ENTRIES_MAX as u32,
    ..pipe::LIMITS
};

const _: () = assert!(LIMITS.burst_bytes as u64 <= wire::PAYLOAD_MAX_BYTES);

pub struct Initiator {
    // Before `flow`, so that connections let go of memory before their jobs end.
    poller: Poller<Stream>,
    flow: Flow<Job>,
    /// Only the engine that a write went to can seal it, and not whoever has the name next.
    unsealed: Unsealed<(PathId, Identity)>,
    gathering: Gathering,
    counters: Counters,
}

impl Initiator {
    pub fn new(timeout: Duration, staging: Arc<Staging>, counters: Counters) -> io::Result<Self> {
        Self::with_bursts_of(LIMITS.burst_slices, timeout, staging, counters)
    }

    pub fn with_bursts_of(
        slices: u32,
        timeout: Duration,
        staging: Arc<Staging>,
        counters: Counters,
    ) -> io::Result<Self> {
        let gauges = Gauges { in_use: Some(Counter::StreamCreditsInUse), high_water: None };
        let limits = Limits { burst_slices: slices.min(LIMITS.burst_slices), ..LIMITS };
        let flow = Flow::new(limits, timeout, counters.clone(), gauges);
        Ok(Self {
            poller: Poller::new(staging, counters.clone())?,
            flow,
            unsealed: Unsealed::default(),
            gathering: Gathering::default(),
            counters,
        })
    }

    /// Gives a path its connection.
    ///
    /// Work that was out on the last one is sent again, so the target must have confirmed that it closed that.
    pub fn attach(&mut self, path: PathId, welcomed: Welcomed, listener: Listener) {
        self.unsealed.seal((path, welcomed.identity));
        let now = welcomed.pipe.now();
        let (stream, pipe) = (Stream::new(now, &welcomed, listener.clone()), welcomed.pipe);
        let (link, nic) = (pipe.kind(), pipe.nic().map(str::to_owned));
        match self.poller.add(now, path, pipe, stream) {
            Ok(()) => {
                self.flow.visit(path, |job| job.job.routing.queued = Queued::default());
                self.flow.set_link(path, Some(link), nic.as_deref());
                self.flow.set_open(path, true);
            }
            Err(why) => {
                listener.tell(PathEvent::Closed(error!(Internal, "cannot watch the connection: {why}")))
            }
        }
    }

    /// Closes the path's connection, if it has one. Its work waits for the next.
    fn close(&mut self, now: Instant, path: PathId, why: &Error) -> Option<Listener> {
        let connection = self.poller.remove(path)?;
        connection.state.leave_unsealed(now, path, &self.flow, Selection::All, &mut self.unsealed);
        self.flow.set_open(path, false);
        self.flow.release(path);
        self.flow.set_link(path, None, None);
        Some(connection.close(now, &mut self.flow, why))
    }

    /// Gives the notice back if the path has no connection.
    pub fn notify(
        &mut self,
        now: Instant,
        path: PathId,
        notice: Notice,
    ) -> std::result::Result<Delivery, Notice> {
        let Some(connection) = self.poller.wake(now, path) else { return Err(notice) };
        let delivery = connection.state.queue_notice(notice);
        self.turn(now);
        Ok(delivery)
    }

    #[cfg(test)]
    pub fn is_woken(&self) -> bool {
        self.poller.is_woken()
    }

    /// Runs `step` on a path's connection, and closes the connection if that fails.
    fn on_connection(
        &mut self,
        now: Instant,
        path: PathId,
        step: impl FnOnce(&mut Connection<Stream>, &mut Flow<Job>, &Counters) -> Result<()>,
    ) {
        let Some(connection) = self.poller.connections.get_mut(&path) else { return };
        let result = step(connection, &mut self.flow, &self.counters);
        if !self.unsealed.is_empty() {
            connection.state.seal_answered(path, &mut self.unsealed);
        }
        match result {
            Ok(()) => self.flow.set_open(path, connection.takes_bursts()),
            Err(why) => {
                _ = self.close(now, path, &why).inspect(|listener| listener.tell(PathEvent::Closed(why)))
            }
        }
    }
}

impl Drop for Initiator {
    fn drop(&mut self) {
        self.poller.connections.values_mut().for_each(|connection| goodbye::say(&mut connection.channel));
    }
}

impl StateMachine for Initiator {
    fn turn(&mut self, now: Instant) -> Pace {
        self.gathering.begin_turn();
        let mut paths = self.poller.begin_turn(now);
        for &path in &paths {
            self.on_connection(now, path, |connection, flow, counters| {
                connection.serve(now, path, flow, counters)
            });
        }
        let mut posted = 0;
        while let Some(turn) = (posted < TURN_BURSTS).then(|| self.flow.next_turn()).flatten() {
            self.poller.wake(now, turn.path);
            paths.extend((!paths.contains(&turn.path)).then_some(turn.path));
            self.on_connection(now, turn.path, |connection, flow, _| connection.post(now, flow, turn));
            posted += 1;
        }
        for path in paths {
            self.on_connection(now, path, |connection, flow, _| {
                connection.channel.flush().and_then(|()| connection.send_loaded(now, flow))?;
                if posted == 1 {
                    connection.state.fetch_ahead(flow);
                }
                Ok(())
            });
        }
        for path in self.flow.overdue(now) {
            let link = self.poller.connections.get(&path).map(|connection| connection.channel.pipe.kind());
            let why = no_progress(link, self.flow.timeout());
            let listener = self.close(now, path, &why);
            self.flow.expire(now, path, &why);
            // Last, so that the router sees whether any work is left to connect again for.
            listener.inspect(|listener| listener.tell(PathEvent::Closed(why)));
        }
        self.unsealed.seal_void(now);
        let pace = self.poller.end_turn(now, Stream::wants_data);
        if posted > 0 {
            return Pace::Moved;
        }
        pace.unwrap_or_else(|| Pace::asleep_with(&self.flow)).until(now, self.unsealed.due())
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        self.poller.wake_fds()
    }

    fn withdraw(&mut self, now: Instant, selection: Selection, why: &Error) {
        self.unsealed.seal_void(now);
        for path in self.flow.busy_paths() {
            let is_unsent =
                matches!(selection, Selection::Batch(batch) if !self.flow.has_bursts_of(path, batch));
            let mut connection = self.poller.connections.get_mut(&path).filter(|_| !is_unsent);
            if let Some(connection) = &mut connection {
                connection.state.leave_unsealed(now, path, &self.flow, selection, &mut self.unsealed);
                connection.recall(now, &mut self.flow, selection);
            }
            pipe::abandon(
                &mut self.flow,
                path,
                selection,
                why,
                connection.as_mut().map(|connection| &mut connection.channel),
            );
            if let Some(connection) = connection {
                connection.discard_unwanted(&self.flow);
            }
        }
    }

    fn needs_turn(&self) -> bool {
        self.gathering.needs_turn
    }

    fn is_sealed(&self) -> bool {
        self.unsealed.is_empty()
    }
}

impl Carrier for Initiator {
    fn flow(&mut self) -> &mut Flow<Job> {
        &mut self.flow
    }

    fn enqueue(&mut self, path: PathId, mut job: Tracked<Job>) {
        let began = self.poller.connections.get(&path).map_or(0, |connection| connection.state.requests);
        job.job.routing.queued = Queued { began, deferred_at: None };
        self.gathering.add(&job.job, self.flow.jobs_on(path));
        self.flow.enqueue(path, job);
    }

    /// An unsealed request takes the horizon of its arrival, so no write that has begun goes on ahead of it.
    fn take_unsent(&mut self, _: Instant, path: PathId, pick: &Picker) -> Vec<Tracked<Job>> {
        let is_sealed = self.unsealed.paths().all(|(other, _)| other != path);
        let may_leave = |job: &Tracked<Job>| {
            !may_still_land(job)
                && (is_sealed || job.job.op == Op::Read || job.job.horizon == wire::NO_HORIZON)
        };
        self.flow.take_jobs(path, |job| may_leave(job) && pick(job) != Pick::Leave)
    }

    fn detach(&mut self, now: Instant, path: PathId, why: &Error) {
        self.close(now, path, why);
    }

    fn hang_up(&mut self, now: Instant, path: PathId, why: Error) {
        self.poller
            .wake(now, path)
            .into_iter()
            .for_each(|connection| connection.state.hang_up = Some(why.clone()));
    }
}
