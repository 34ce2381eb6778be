//! One peer by name: where its work goes, and whom that work is bound to.

mod extra_lanes;
mod routing;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use extra_lanes::ExtraLanes;
use routing::Route;

use super::Engine;
use super::descriptions::Described;
use super::serving::Presence;
use super::session::{self, Connected, Way};
use crate::base::counters::Counters;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::metrics::PeerMeters;
use crate::base::promise::Promise;
use crate::base::sync::lock;
use crate::directory::Found;
use crate::flow::Tracked;
use crate::link::job::{Job, Selection, fenced, restarted};
use crate::link::rdma::fan::Connection;
use crate::link::remote::Staged;
use crate::link::stream::initiator::Initiator;
use crate::link::worker::{Link, Worker};
use crate::wire::Identity;

pub struct Peer {
    /// Never reused. Also the peer's lane in its stream worker.
    pub key: u64,
    pub name: Arc<str>,
    /// 0, or which of its peer's extra lanes this is.
    pub rank: u64,
    extra_lanes: Mutex<ExtraLanes>,
    state: Mutex<State>,
    pub(super) described: Mutex<Described>,
    /// Held only by its work and while it is bound, so that a peer that has gone makes room in the table.
    meters: Mutex<Weak<PeerMeters>>,
}

/// How a peer that has answered takes notices.
#[derive(Clone, Copy)]
pub enum Reach {
    Own,
    Stream,
    Stock(SocketAddr),
}

/// What a name was found to lead to.
#[derive(Clone, PartialEq, Eq)]
pub enum Nature {
    Own,
    /// With the name that it gives itself.
    Weir(Arc<str>),
    Stock,
}

impl Nature {
    pub fn of(found: &Found, engine: &Engine) -> Self {
        match found.metadata.identity() {
            None => Self::Stock,
            Some(identity) if identity == engine.own.identity => Self::Own,
            Some(_) => Self::Weir(found.metadata.name.as_str().into()),
        }
    }
}

#[derive(Default)]
struct State {
    /// Where work goes, if not to the stream. Until the link is known, it waits in the stream's lane.
    route: Option<Route>,
    /// Work that touches these stays on the stream, whatever the route.
    staged: Staged,
    /// What all present work is bound to. Work that finds none is bound at the next connection.
    bound: Option<Bound>,
    session: Option<Session>,
    last_session: u64,
    incarnation: Incarnation,
    /// At the last connection, which it outlasts.
    nature: Option<Nature>,
    waiters: Vec<Promise<Result<Reach>>>,
}

struct Bound {
    start: Start,
    epoch: u64,
    _presence: Option<Arc<Presence>>,
    _meters: Arc<PeerMeters>,
}

/// The start and the epoch that work submitted now goes to, once a connection has shown them.
#[derive(Clone, Default)]
pub struct Incarnation(Arc<OnceLock<(Start, u64)>>);

impl Incarnation {
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn differs_from(&self, other: &Self) -> bool {
        self.0.get().zip(other.0.get()).is_some_and(|(one, other)| one != other)
    }
}

/// What tells one start of a peer from the next.
#[derive(PartialEq, Eq)]
enum Start {
    Weir(Identity),
    /// Stock has no identity, but draws its two ports at random. Weir with version 1 of the stream has one instead.
    Stock(SocketAddr, u16, Option<Identity>),
}

impl Start {
    fn of(found: &Found) -> Self {
        let Found { address, metadata, .. } = found;
        let earlier = metadata.weir_v1.as_ref().map(|weir| weir.identity);
        metadata.identity().map_or(Self::Stock(*address, metadata.tcp_data_port, earlier), Self::Weir)
    }
}

/// A task that connects, and reconnects for as long as there is work.
struct Session {
    id: u64,
    /// While connected: how, and what tells the task that it no longer is.
    up: Option<(Reach, Promise<Error>)>,
}

impl Peer {
    pub fn new(key: u64, name: &str) -> Self {
        Self {
            key,
            name: name.into(),
            rank: 0,
            extra_lanes: Mutex::default(),
            state: Mutex::default(),
            described: Mutex::default(),
            meters: Mutex::default(),
        }
    }

    /// The engine itself, which needs no connection.
    pub fn own(key: u64, name: &str, local: Arc<dyn Link>) -> Self {
        let session = Some(Session { id: 0, up: Some((Reach::Own, Promise::default())) });
        Self {
            state: Mutex::new(State { route: Some(Route::Lane(local, 0)), session, ..State::default() }),
            ..Self::new(key, name)
        }
    }

    pub fn meters(&self, counters: &Counters) -> Arc<PeerMeters> {
        let known = &mut *lock(&self.meters);
        known.upgrade().unwrap_or_else(|| {
            let meters = counters.metrics().peer(&self.name);
            *known = Arc::downgrade(&meters);
            meters
        })
    }

    pub fn incarnation(&self) -> Incarnation {
        lock(&self.state).incarnation.clone()
    }

    pub fn nature(&self) -> Option<Nature> {
        lock(&self.state).nature.clone()
    }

    /// Has the peer looked up again. A stock one may have gone with no connection to show it.
    pub fn suspect(&self, why: &Error) {
        self.extra_lanes().iter().for_each(|lane| lane.suspect(why));
        if let Some((_, alarm)) = lock(&self.state).session.as_ref().and_then(|session| session.up.as_ref()) {
            alarm.set(why.with_kind(ErrorKind::PeerLost));
        }
    }

    pub(super) fn has_session(&self, session: u64) -> bool {
        lock(&self.state).session.as_ref().is_some_and(|current| current.id == session)
    }

    pub fn is_at_rest(&self) -> bool {
        lock(&self.state).session.is_none() && self.extra_lanes().iter().all(|lane| lane.is_at_rest())
    }

    pub(super) fn initiator<'a>(&self, engine: &'a Engine) -> &'a Arc<Worker<Initiator>> {
        engine.links.initiators.of(self.key + self.rank)
    }

    fn withdraw(&self, engine: &Engine, state: &State, selection: Selection, why: &Error) {
        self.lanes(engine, state).for_each(|(link, _)| link.withdraw(selection, why));
    }

    fn ensure_session(self: &Arc<Self>, engine: &Arc<Engine>, state: &mut State) {
        if state.session.is_none() {
            state.last_session += 1;
            state.session = Some(Session { id: state.last_session, up: None });
            engine.runtime.spawn(session::run(engine.clone(), self.clone(), state.last_session));
        }
    }

    /// Never waits for the peer. Gives the link that took the job.
    pub fn submit(self: &Arc<Self>, engine: &Arc<Engine>, job: Tracked<Job>) -> Arc<dyn Link> {
        let mut state = lock(&self.state);
        let link = self.dispatch(engine, &mut state, job);
        self.ensure_session(engine, &mut state);
        drop(state);
        link.assist();
        link
    }

    /// Connects if need be. The result is that of the next attempt.
    pub fn reach(self: &Arc<Self>, engine: &Arc<Engine>) -> Promise<Result<Reach>> {
        let (mut state, answer) = (lock(&self.state), Promise::default());
        match state.session.as_ref().and_then(|session| session.up.as_ref()) {
            Some((reach, _)) => answer.set(Ok(*reach)),
            None => state.waiters.push(answer.clone()),
        }
        self.ensure_session(engine, &mut state);
        answer
    }

    pub(super) fn progress_at(&self, engine: &Engine) -> Option<Instant> {
        let own =
            self.lanes(engine, &lock(&self.state)).filter_map(|(link, lane)| link.progress_at(lane)).max();
        self.extra_lanes().iter().map(|lane| lane.progress_at(engine)).fold(own, Option::max)
    }

    fn has_work(&self, engine: &Engine, state: &State) -> bool {
        self.lanes(engine, state).any(|(link, lane)| link.has_work(lane))
    }

    fn disconnect(&self, engine: &Engine, why: &Error) {
        let _ = self.initiator(engine).with(|initiator| initiator.disconnect(Instant::now(), self.key, why));
    }

    fn unbind(&self, engine: &Engine, state: &mut State, why: &Error) {
        self.withdraw(engine, state, Selection::Peer(self.key), why);
        (state.route, state.staged) = Default::default();
        state.incarnation = Incarnation::default();
        if let Some(Bound { start: Start::Stock(..), .. }) = state.bound.take() {
            let _ = engine
                .links
                .stock_initiators
                .of(self.key)
                .with(|link| link.detach(Instant::now(), self.key, why));
        }
    }

    /// Fails all the peer's work and forgets who it was. Its next use starts afresh.
    fn reset(&self, engine: &Engine, state: &mut State, why: &Error) {
        self.disconnect(engine, why);
        self.unbind(engine, state, why);
        if let Some((_, alarm)) = state.session.take().and_then(|session| session.up) {
            alarm.set(why.clone());
        }
        state.waiters.drain(..).for_each(|waiter| waiter.set(Err(why.clone())));
    }

    pub fn abandon(&self, engine: &Engine, why: &Error) {
        self.reset(engine, &mut lock(&self.state), why);
        self.extra_lanes().iter().for_each(|lane| lane.abandon(engine, why));
    }

    /// Lets a peer that is on the stream choose its link again, if that disturbs no work.
    pub fn hang_up_if_idle(&self, engine: &Engine) {
        let mut state = lock(&self.state);
        if state.route.is_none() && state.waiters.is_empty() && !self.has_work(engine, &state) {
            self.reset(engine, &mut state, &error!(PeerLost, "the connection was closed to change its link"));
        }
    }

    /// Takes note of a fresh descriptor.
    pub fn refresh(&self, engine: &Engine, found: &Found) {
        self.extra_lanes().iter().for_each(|lane| lane.refresh(engine, found));
        let mut state = lock(&self.state);
        if state.bound.as_ref().is_some_and(|bound| bound.start != Start::of(found)) {
            self.reset(engine, &mut state, &restarted());
        } else if self.rank > 0 {
            // It takes only the stream, which caches nothing.
        } else if found.metadata.weir.is_none() && !found.metadata.offers_rdma() {
            let _ = engine.links.stock_initiators.of(self.key).with(|link| link.refresh(self.key, found));
        } else if let Some(rdma) = engine.links.rdma.get().filter(|_| found.metadata.offers_rdma()) {
            drop(state);
            rdma.refresh(found);
            self.hang_up_if_idle(engine);
        }
    }

    /// Puts a new connection to use. Gives its alarm, or `None` if the session has been ended meanwhile.
    pub(super) fn connect(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        session: u64,
        connected: Connected,
    ) -> Result<Option<Promise<Error>>> {
        let state = &mut *lock(&self.state);
        if state.session.as_ref().is_none_or(|current| current.id != session) {
            return Ok(None);
        }
        let Connected { found, stream, way } = connected;
        let (identity, epoch) = (found.metadata.identity(), stream.as_ref().map_or(0, |stream| stream.epoch));
        match &state.bound {
            Some(bound) if bound.start != Start::of(&found) => self.unbind(engine, state, &restarted()),
            Some(bound) if bound.epoch != epoch => {
                self.withdraw(engine, state, Selection::WritesTo(self.key), &fenced());
                state.incarnation = Incarnation::default();
            }
            Some(_) => {}
            // This work knows no earlier epoch, so only its age tells whether a fence came after it.
            None => {
                if let Some(fenced_by) = stream.as_ref().and_then(|stream| stream.fenced_by) {
                    self.withdraw(engine, state, Selection::WritesUntil(self.key, fenced_by), &fenced());
                }
            }
        }
        state.nature = Some(Nature::of(&found, engine));
        state.incarnation.0.get_or_init(|| (Start::of(&found), epoch));
        // From the table, which may have dropped the ones that earlier work still holds.
        let meters = engine.counters.metrics().peer(&self.name);
        *lock(&self.meters) = Arc::downgrade(&meters);
        state.bound = Some(Bound {
            start: Start::of(&found),
            epoch,
            _presence: identity.map(|identity| engine.presence_of(identity)),
            _meters: meters,
        });

        let (alarm, initiator) = (Promise::default(), self.initiator(engine));
        match &way {
            Way::Local => self.reroute(engine, state, Route::Lane(engine.links.local.of(0).clone(), 0)),
            Way::Rdma => {
                self.route_over_rdma(engine, state, Connection { found: &found, epoch, alarm: &alarm })?
            }
            &Way::MooncakeTcp(address, dialect) => {
                let link = engine.links.stock_initiators.of(self.key);
                link.start()?;
                link.with(|link| link.attach(self.key, address, dialect, &found, &alarm))?;
                self.reroute(engine, state, Route::Lane(link.clone(), self.key));
            }
            Way::Stream | Way::None(_) => {}
        }
        let reach = match stream {
            Some(stream) => initiator
                .with(|initiator| initiator.connect(self.key, stream, alarm.clone()))
                .map(|()| Reach::Stream)?,
            None if matches!(way, Way::Local) => Reach::Own,
            None => Reach::Stock(found.address),
        };
        state.waiters.drain(..).for_each(|waiter| waiter.set(Ok(reach)));
        if let Way::None(why) = way {
            return Err(why);
        }
        state.session = Some(Session { id: session, up: Some((reach, alarm.clone())) });
        Ok(Some(alarm))
    }

    /// Takes the end of a connection or of an attempt. Gives whether the session is to try again.
    pub(super) fn lose(&self, engine: &Engine, session: u64, why: &Error, may_pass: bool) -> bool {
        let state = &mut *lock(&self.state);
        let Some(current) = state.session.as_mut().filter(|current| current.id == session) else {
            return false;
        };
        current.up = None;
        self.disconnect(engine, why);
        state.waiters.drain(..).for_each(|waiter| waiter.set(Err(why.clone())));
        if may_pass && self.has_work(engine, state) {
            state.doubt_ring(engine, why);
            return true;
        }
        self.reset(engine, state, why);
        false
    }
}
