//! One peer by name: its router, and the I/O that the router asks for.
//!
//! Nothing here waits for a link or a peer, so callers and the control thread share the router's lock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::batch::Batch;
use super::choice::log_choice;
use super::context::Context;
use super::description::Described;
use super::dial::{Dial, connect, find};
use super::presence::Presence;
use crate::base::counters::{Counter, Held};
use crate::base::error::{ErrorKind, Result};
use crate::base::metrics::{Choice, Contact, LinkKind, PeerMeters, PeerState, Tie};
use crate::base::panics::surviving_panic;
use crate::base::promise::Promise;
use crate::base::runtime::sleep;
use crate::base::sync::lock;
use crate::directory::Found;
use crate::link::job::Job;
use crate::link::machine::Command;
use crate::link::path::Listener;
use crate::link::rdma::Rdma;
use crate::link::worker::Link;
use crate::memory::Mark;
use crate::peer::{Action, Config, FarEnd, Input, LinkId, Place, Reach, Report, Router, pairs_by_name};

pub struct Peer {
    /// Never reused, and 0 for the engine itself.
    pub key: u64,
    pub name: Arc<str>,
    pub context: Arc<Context>,
    pub described: Mutex<Described>,
    state: Mutex<State>,
    /// What the links have said, until the control thread tells the router.
    events: Mutex<Vec<Input>>,
    /// Held only by its work and while it is bound, so that a peer that has gone makes room in the table.
    meters: Mutex<Weak<PeerMeters>>,
}

struct State {
    router: Router,
    waiters: Vec<Promise<Result<Reach>>>,
    bound: Option<(Option<Arc<Presence>>, Arc<PeerMeters>)>,
    contact: Option<Contact>,
    /// Counts the peer while no RDMA path works.
    fallback: Option<Held>,
}

/// If the control thread has stopped, the events are dropped with it, which ends the jobs in them.
struct Delivery(Option<Arc<Peer>>);

impl Drop for Delivery {
    fn drop(&mut self) {
        drop(self.0.as_ref().map(|peer| std::mem::take(&mut *lock(&peer.events))));
    }
}

impl Peer {
    pub fn new(context: &Arc<Context>, key: u64, name: &str) -> Arc<Self> {
        let config =
            Config::new(key, context.own.identity, &context.settings, context.notes.isolation.clone());
        let router = if key == 0 { Router::own } else { Router::new }(Instant::now(), config);
        let (described, events, meters, waiters, bound, contact, fallback) = Default::default();
        let state = Mutex::new(State { router, waiters, bound, contact, fallback });
        Arc::new(Self { key, name: name.into(), context: context.clone(), described, state, events, meters })
    }

    pub fn meters(&self) -> Arc<PeerMeters> {
        let known = &mut *lock(&self.meters);
        known.upgrade().unwrap_or_else(|| {
            let meters = self.context.counters.metrics().peer(&self.name);
            *known = Arc::downgrade(&meters);
            meters
        })
    }

    pub fn look<T>(&self, question: impl FnOnce(&Router) -> T) -> T {
        question(&lock(&self.state).router)
    }

    /// Changes the router, and does what it then asks for.
    pub fn drive<T>(self: &Arc<Self>, change: impl FnOnce(&mut Router, Instant) -> T) -> T {
        let state = &mut *lock(&self.state);
        let result = change(&mut state.router, Instant::now());
        self.perform_all(state);
        result
    }

    /// Gives the link for the submitter to drive, if there is one.
    pub fn submit(self: &Arc<Self>, job: Box<Job>) -> Option<Arc<dyn Link>> {
        let (now, job) = (job.submitted, job.into());
        self.route(|router| router.submit(now, job))
    }

    /// As `submit`, once the marks have passed.
    pub fn submit_after(self: &Arc<Self>, marks: Vec<Mark>, mut job: Box<Job>, batch: Arc<Batch>) {
        self.drive(|router, _| router.expect(&mut job));
        job.routing.own_horizon = Some(self.context.regions.last_generation());
        // Whoever has set a deadline withdraws the job then.
        let limit =
            job.deadline.map_or(Duration::ZERO, |deadline| deadline.saturating_duration_since(job.submitted))
                + self.context.settings.timeout;
        let peer = self.clone();
        let launch = move |job| {
            let link = peer.route(|router| router.submit_held(Instant::now(), job));
            link.into_iter().for_each(|link| batch.note_link(link));
        };
        self.spawn(self.context.links.held.hold(job.into(), marks, limit, launch));
    }

    /// Whether the job would go to this side's NICs now.
    pub fn sends_by_nic(&self, job: &Job) -> bool {
        let state = lock(&self.state);
        state.fallback.is_none() && state.router.has_nics_for(job)
    }

    #[inline]
    fn route(self: &Arc<Self>, submit: impl FnOnce(&mut Router)) -> Option<Arc<dyn Link>> {
        let state = &mut *lock(&self.state);
        state.router.heed_topology(|| self.context.rdma().expect("the peer is on RDMA").regions.topology());
        submit(&mut state.router);
        self.perform_all(state)
    }

    /// Connects if need be. The result is that of the next attempt.
    pub fn reach(self: &Arc<Self>) -> Promise<Result<Reach>> {
        let (state, answer) = (&mut *lock(&self.state), Promise::default());
        match state.router.reach() {
            Some(reach) => answer.set(Ok(reach)),
            None => state.waiters.push(answer.clone()),
        }
        self.perform_all(state);
        answer
    }

    /// It waits for the links, so it is not for the control thread.
    pub fn progress_at(&self) -> Option<Instant> {
        let places: Vec<_> = lock(&self.state).router.paths().collect();
        places.into_iter().filter_map(|Place { link, path }| self.link(link).progress_at(path)).max()
    }

    /// Runs `work` on the control thread. A panic in it fails the peer's work, so that nobody waits for ever.
    pub fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let (peer, work) = (self.clone(), surviving_panic(work));
        self.context.runtime.spawn(async move {
            work.await.unwrap_or_else(|why| peer.drive(|router, now| router.reset(now, &why)));
        });
    }

    fn link(&self, link: LinkId) -> Arc<dyn Link> {
        self.context.links.link(self.key, link)
    }

    fn handle(self: &Arc<Self>, input: Input) {
        self.drive(|router, now| router.handle(now, input));
    }

    /// Gives the first link that took a job. A caller that drove an extra lane would keep its thread from working.
    fn perform_all(self: &Arc<Self>, state: &mut State) -> Option<Arc<dyn Link>> {
        let mut taker = None;
        while let Some(action) = state.router.poll_action() {
            match action {
                Action::Command(place, mut command) => {
                    // The link may take the job only after its region has been registered again.
                    if let (LinkId::Local, Command::Submit(job)) = (place.link, &mut command) {
                        job.job.horizon = job
                            .job
                            .routing
                            .own_horizon
                            .unwrap_or_else(|| self.context.regions.last_generation());
                    }
                    let is_to_drive =
                        matches!(command, Command::Submit(_)) && !matches!(place.link, LinkId::Stream(1..));
                    let link = self.link(place.link);
                    link.give(place.path, command);
                    taker = taker.or(is_to_drive.then_some(link));
                }
                Action::TakeUnsent(place, pick) => {
                    self.link(place.link)
                        .give(place.path, Command::TakeUnsent(pick, self.listener(place, 0)));
                }
                Action::Attach { place, dial, far } => self.attach(place, far, self.listener(place, dial)),
                Action::Dial { lane, dial, only, is_spare, ring } => {
                    // Here, so that a dial which has been replaced cannot close its successor's connection.
                    let attempt = self.context.notes.last_attempt.fetch_add(1, Relaxed) + 1;
                    let (is_for_packing, has_nics) = (ring.is_some(), state.router.has_nics());
                    let request = Dial { lane, attempt, only, is_spare, is_for_packing, has_nics };
                    self.spawn(self.clone().dial(dial, request, ring));
                }
                Action::Fetch { dial } => {
                    let peer = self.clone();
                    self.spawn(async move {
                        let result = peer.context.directory.in_time(find(&peer.context, &peer.name)).await;
                        peer.handle(Input::Fetched { dial, result: result.map(Arc::new) });
                    });
                }
                Action::WakeAt(time) => {
                    let peer = self.clone();
                    self.spawn(async move {
                        sleep(time.saturating_duration_since(Instant::now())).await;
                        peer.handle(Input::Timer);
                    });
                }
                Action::Report(report) => self.note(state, report),
            }
        }
        taker
    }

    fn listener(self: &Arc<Self>, place: Place, dial: u64) -> Listener {
        let peer = self.clone();
        Listener::new(self.context.links.withdrawals.clone(), move |event| {
            let mut events = lock(&peer.events);
            events.push(Input::Path { place, dial, event });
            if events.len() == 1 {
                drop(events);
                let mut delivery = Delivery(Some(peer.clone()));
                peer.spawn(async move {
                    let peer = delivery.0.take().expect("it is delivered once");
                    let events = std::mem::take(&mut *lock(&peer.events));
                    events.into_iter().for_each(|event| peer.handle(event));
                    drop(delivery);
                });
            }
        })
    }

    fn attach(&self, Place { link, path }: Place, far: FarEnd, listener: Listener) {
        let links = &self.context.links;
        match (link, far) {
            (LinkId::Stream(lane), FarEnd::Stream(welcomed)) => {
                links.stream(self.key, lane).post(move |link| link.attach(path, welcomed, listener));
            }
            (LinkId::Rail(rail), FarEnd::Nic(far)) => {
                links.rail(rail).post(move |link| link.attach(path, far, listener))
            }
            (LinkId::Stock, FarEnd::Stock(address, dialect, found)) => {
                links
                    .stock_initiators
                    .of(self.key)
                    .post(move |link| link.attach(path, address, dialect, &found, listener));
            }
            _ => unreachable!("a far end suits its link"),
        }
    }

    async fn dial(self: Arc<Self>, dial: u64, request: Dial, ring: Option<(usize, String)>) {
        let ring_paths =
            |rdma: &Rdma, found: &Found| ring.map_or_else(|| self.ring_paths(rdma, found), |ring| vec![ring]);
        let nics_before = self.context.nic_count();
        let connecting = connect(&self.context, self.key, &self.name, request, ring_paths);
        let result = self.context.directory.in_time(connecting).await.map(|(connected, choice)| {
            if let Some(choice) = choice.filter(|_| lock(&self.state).fallback.is_none()) {
                log_choice(&self.context, &self.name, &choice);
                self.meters().note_choice(choice);
            }
            Box::new(connected)
        });
        self.handle(Input::Dialled { lane: request.lane, dial, result });
        if request.lane == 0 && self.context.nic_count() > nics_before {
            self.drive(Router::meet_again);
        }
    }

    fn ring_paths(self: &Arc<Self>, rdma: &Rdma, found: &Found) -> Vec<(usize, String)> {
        let (known, turn) = self.drive(|router, now| (router.ring_paths(now, found), router.turn()));
        let names = rdma.names();
        let names = Vec::from_iter(names.iter().map(String::as_str));
        known.unwrap_or_else(|| pairs_by_name(&names, &found.metadata, turn))
    }

    fn note(&self, state: &mut State, report: Report) {
        let (counters, name) = (&self.context.counters, &self.name);
        let note_choice = |link, why| self.meters().note_choice(Choice { link, is_stock: false, why });
        match report {
            Report::Bound(identity) => {
                // From the table, which may have dropped the ones that earlier work still holds.
                let meters = counters.metrics().peer(name);
                *lock(&self.meters) = Arc::downgrade(&meters);
                state.bound = Some((identity.map(|identity| self.context.presences.of(identity)), meters));
            }
            Report::Unbound => (state.bound, state.fallback) = (None, None),
            Report::Reached(_) if state.waiters.is_empty() => {}
            Report::Reached(reached) => {
                // Behind the stream's own orders, so that whoever hears of a connection finds it there.
                let waiters = std::mem::take(&mut state.waiters);
                let answer = move || waiters.iter().for_each(|waiter| waiter.set(reached.clone()));
                self.context.links.stream(self.key, 0).soon(move |_| answer());
            }
            Report::Connected { has_stream } => {
                state.contact =
                    Some(self.meters().contact(if has_stream { Tie::Connection } else { Tie::Metadata }));
            }
            Report::Disconnected(why) => {
                let lost = state.contact.take().filter(|_| why.kind() == ErrorKind::Timeout);
                lost.inspect(|contact| contact.meters.life().end_as(PeerState::Lost));
            }
            Report::Unreachable { was_up } => {
                self.meters().life().end_as(if was_up { PeerState::Lost } else { PeerState::Unreachable });
            }
            Report::Reconnecting(why) => log::info!("reconnecting to {name}: {why}"),
            Report::FellBack(why) => {
                log::warn!("using TCP to {name}, because no RDMA path works: {why}");
                note_choice(LinkKind::Tcp, format!("no RDMA path works: {why}"));
                counters.add(Counter::RdmaTcpFallbacks, 1);
                state.fallback = Some(counters.hold(Counter::RdmaPeersOnTcp));
            }
            Report::RingLost(why) => log::warn!(
                "the ring for tiny pieces to {name} has broken, so transfers that have begun there finish without \
                 RDMA: {why}"
            ),
            Report::CannotVerify => log::warn!(
                "transfers with {name} are not verified (WEIR_VERIFY), because it is stock Mooncake or another \
                 version of Weir; they count as descriptors.unverified"
            ),
            Report::RailsAreIsolated => log::warn!(
                "at {name} a NIC reaches only its namesake, so for now other peers keep to namesakes too; if the \
                 rails are isolated, set MC_ENABLE_DEST_DEVICE_AFFINITY=1"
            ),
            Report::BackOnRdma => {
                log::warn!("using RDMA to {name} again");
                note_choice(LinkKind::Rdma, "an RDMA path works again".into());
                state.fallback = None;
            }
        }
    }
}
