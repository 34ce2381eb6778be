//! Which lanes a peer's work goes to, and moving it between the stream and the other links.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Peer, Reach, Session, Start, State};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::panics::surviving_panic;
use crate::base::promise::Promise;
use crate::base::runtime::sleep;
use crate::base::sync::{lock, write};
use crate::directory::Found;
use crate::engine::Engine;
use crate::flow::{PathId, Tracked};
use crate::link::job::Job;
use crate::link::rdma::Rdma;
use crate::link::rdma::fan::{Connection, Fan, Submitted, Terms};
use crate::link::remote::Staged;
use crate::link::worker::Link;
use crate::wire::stream::NO_HORIZON;

/// A piece for one NIC has at least this many work requests of full size.
const PIECE_MIN_SLICES: u64 = 4;
const PIECE_MIN_BYTES_MAX: u64 = 1 << 20;

pub enum Route {
    Lane(Arc<dyn Link>, PathId),
    Rdma(Box<Fan>),
}

fn rdma(engine: &Engine) -> &Rdma {
    engine.links.rdma.get().expect("a transport is never uninstalled")
}

/// Differs between pairs of engines, so that neither side's first NIC gets every small transfer.
fn turn(engine: &Engine, peer: u64) -> usize {
    usize::from((engine.own.identity.0 as u16).wrapping_add(peer as u16))
}

impl State {
    fn fan(&mut self) -> Option<&mut Fan> {
        if let Some(Route::Rdma(fan)) = &mut self.route { Some(fan) } else { None }
    }

    fn routed_lanes(&self, engine: &Engine) -> Vec<(Arc<dyn Link>, PathId)> {
        match &self.route {
            None => Vec::new(),
            Some(Route::Lane(link, lane)) => vec![(link.clone(), *lane)],
            Some(Route::Rdma(fan)) => {
                fan.lanes().map(|(rail, lane)| (rdma(engine).link(rail), lane)).collect()
            }
        }
    }

    /// A stream over RDMA that has broken may have lost its path, which no rail would notice.
    pub(super) fn doubt_ring(&mut self, engine: &Engine, why: &Error) {
        let is_suspect = !self.staged.is_empty() && why.kind() != ErrorKind::Stale;
        if let Some(fan) = self.fan().filter(|_| is_suspect) {
            fan.doubt(rdma(engine), Instant::now());
        }
    }
}

impl Peer {
    fn stream(&self, engine: &Engine) -> (Arc<dyn Link>, PathId) {
        (self.initiator(engine).clone(), self.key)
    }

    /// Every lane that can hold work for this peer.
    pub(super) fn lanes(
        &self,
        engine: &Engine,
        state: &State,
    ) -> impl Iterator<Item = (Arc<dyn Link>, PathId)> {
        state.routed_lanes(engine).into_iter().chain([self.stream(engine)])
    }

    /// Gives the link that took the job, or its first piece.
    pub(super) fn dispatch(
        &self,
        engine: &Engine,
        state: &mut State,
        mut job: Tracked<Job>,
    ) -> Arc<dyn Link> {
        let (link, lane) = match (state.staged.is_touched_by(&job.job), &mut state.route) {
            (false, Some(Route::Lane(link, lane))) => (link.clone(), *lane),
            (false, Some(Route::Rdma(fan))) => match fan.submit(rdma(engine), Instant::now(), job) {
                Submitted::Rail(rail) => return rdma(engine).link(rail),
                Submitted::Stream(returned) => {
                    job = *returned;
                    self.stream(engine)
                }
            },
            _ => {
                state.fan().into_iter().for_each(|fan| fan.nudge(Instant::now()));
                self.stream(engine)
            }
        };
        link.submit(lane, job);
        link
    }

    pub(super) fn route_over_rdma(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        state: &mut State,
        connection: Connection,
    ) -> Result<()> {
        let peer = &connection.found.metadata;
        rdma(engine).start_threads()?;
        match state.fan() {
            Some(fan) => fan.renew(rdma(engine), connection)?,
            None => {
                let slice_bytes = u64::from(engine.settings.rdma.slice_bytes);
                let terms = Terms {
                    peer: self.key,
                    has_stream: peer.weir.is_some(),
                    piece_min_bytes: (PIECE_MIN_SLICES * slice_bytes).min(PIECE_MIN_BYTES_MAX),
                    turn: turn(engine, self.key),
                    counters: engine.counters.clone(),
                };
                let fan = Fan::new(rdma(engine), terms, connection, self.steward(engine))?;
                state.route = Some(Route::Rdma(Box::new(fan)));
            }
        }
        state.staged = Staged::of(peer);
        self.sort_work(engine, state);
        Ok(())
    }

    /// Gives what starts a task that steers the peer's fan for as long as it asks.
    fn steward(self: &Arc<Self>, engine: &Arc<Engine>) -> Box<dyn Fn() + Send + Sync> {
        let (peer, runtime, engine) = (Arc::downgrade(self), engine.runtime.clone(), Arc::downgrade(engine));
        Box::new(move || {
            let (peer, engine) = (peer.clone(), engine.clone());
            runtime.spawn(async move {
                let steered = surviving_panic(async {
                    while let Some(pause) = peer.upgrade().and_then(|peer| peer.steer(&*engine.upgrade()?)) {
                        sleep(pause).await;
                    }
                });
                if let (Err(why), Some(peer), Some(engine)) =
                    (steered.await, peer.upgrade(), engine.upgrade())
                {
                    peer.abandon(&engine, &why);
                }
            });
        })
    }

    fn steer(&self, engine: &Engine) -> Option<Duration> {
        let (state, (stream, lane)) = (&mut *lock(&self.state), self.stream(engine));
        let moving = write(&engine.links.moving);
        let steered = state.fan()?.steer(rdma(engine), Instant::now());
        steered.for_stream.into_iter().for_each(|job| stream.submit(lane, job));
        drop(moving);
        if steered.has_changed {
            self.sort_work(engine, state);
            if let Some((_, alarm)) = state.session.as_ref().and_then(|session| session.up.as_ref())
                && !state.staged.is_empty()
            {
                alarm.set(error!(Stale, "the paths to its device memory have changed"));
            }
        }
        steered.pause.or_else(|| state.fan().filter(|_| stream.has_work(lane))?.linger())
    }

    /// The rail and the peer's NIC for a stream over RDMA, if any path may work.
    pub(in crate::engine) fn ring_path(&self, engine: &Engine, found: &Found) -> Option<(usize, String)> {
        let state = &mut *lock(&self.state);
        let is_same = state.bound.as_ref().is_some_and(|bound| bound.start == Start::of(found));
        match state.fan().filter(|_| is_same) {
            Some(fan) => fan.ring_path(Instant::now()),
            None => rdma(engine).first_path(&found.metadata, turn(engine, self.key)),
        }
    }

    /// Whether it is on TCP because no RDMA path works.
    pub(in crate::engine) fn has_fallen_back(&self) -> bool {
        lock(&self.state).fan().is_some_and(|fan| fan.has_fallen_back())
    }

    /// Whether some work goes over the stream although the peer is on RDMA.
    pub(in crate::engine) fn has_staged_memory(&self) -> bool {
        !lock(&self.state).staged.is_empty()
    }

    /// Takes note of new staged memory, and gives the next alarm. `None` if that takes a new connection.
    pub(in crate::engine) fn restage(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        session: u64,
        found: &Found,
    ) -> Option<Promise<Error>> {
        let (state, alarm) = (&mut *lock(&self.state), Promise::default());
        state.session.as_ref().filter(|current| current.id == session)?;
        let epoch = state.bound.as_ref().filter(|bound| bound.start == Start::of(found))?.epoch;
        let renewed = self.initiator(engine).with(|initiator| initiator.renew_alarm(self.key, &alarm));
        if renewed != Ok(true) || !found.metadata.offers_rdma() {
            return None;
        }
        self.route_over_rdma(engine, state, Connection { found, epoch, alarm: &alarm }).ok()?;
        state.session = Some(Session { id: session, up: Some((Reach::Stream, alarm.clone())) });
        Some(alarm)
    }

    /// Sends the work that waits in the stream's lane, and all later work, another way.
    pub(super) fn reroute(&self, engine: &Engine, state: &mut State, route: Route) {
        state.route = Some(route);
        self.sort_work(engine, state);
    }

    /// Gives the route the work that waits in the stream's lane. Work for staged memory stays on the
    /// stream, or goes back there.
    fn sort_work(&self, engine: &Engine, state: &mut State) {
        let (_moving, (stream, stream_lane)) = (write(&engine.links.moving), self.stream(engine));
        let staged = &state.staged;
        let is_staged = |job: &Tracked<Job>| staged.is_touched_by(&job.job);
        // Only the stream knows which regions a job that has begun there meant.
        let waiting = stream.take_jobs(stream_lane, &|job| job.job.horizon == NO_HORIZON && !is_staged(job));
        if let Some(Route::Rdma(fan)) = state.route.as_ref().filter(|_| !staged.is_empty()) {
            let misplaced = fan.give_to_stream(rdma(engine), Instant::now(), is_staged);
            misplaced.into_iter().for_each(|job| stream.submit(stream_lane, job));
        }
        waiting.into_iter().for_each(|job| drop(self.dispatch(engine, state, job)));
    }
}
