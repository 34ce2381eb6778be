//! Binding a peer's work to a connection, choosing the link for each job, and dealing again what comes back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dealer::{Dealer, Evacuation, Path};
use super::lane::{Lane, Renewal, State};
use super::lanes::{Lanes, RING_LANE, RING_PROBE_PAUSE, is_tied_to_stream};
use super::messages::{Action, Config, Connected, FarEnd, Input, LinkId, Place, Reach, Report, Way};
use super::nic_paths::{NicPaths, Routed};
use super::outbox::Outbox;
use super::session::{Incarnation, Nature, Session, Standing};
use super::staged::Staged;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::metrics::LinkKind;
use crate::directory::Found;
use crate::flow::{Tracked, Verifying};
use crate::link::failures::{fenced, restarted};
use crate::link::job::{Job, Selection};
use crate::link::machine::Command;
use crate::link::path::{PathEvent, Pick};
use crate::wire::topology::Topology;

/// Between two looks at paths with a backlog. It doubles while nothing needs moving.
const PAUSE_MIN: Duration = Duration::from_millis(1);
const PAUSE_MAX: Duration = Duration::from_millis(32);

pub struct Router {
    session: Session,
    streams: Lanes,
    /// Where work goes, if not to the streams.
    other: Option<Other>,
    /// While the first lane is up: how notices go, and whether its stream runs over RDMA.
    reach: (Reach, bool),
    /// Someone waits for the answer to `reach`.
    is_awaited: bool,
    /// The peer is the engine itself under its own name, which needs no connection.
    is_own: bool,
    /// Why every path has refused a job in the present call.
    refusal: Option<Error>,
    pause: Duration,
    /// As of the last connection.
    verifying: Verifying,
    /// The same: how many NICs the peer listed.
    far_nics: u64,
    out: Outbox,
}

enum Other {
    /// The local link, or Mooncake's TCP protocol.
    Single(Dealer),
    Nics(Box<NicPaths>),
}

impl Other {
    fn single(now: Instant, place: Place) -> Self {
        let mut path = Path::new(now, place);
        path.is_attached = true;
        Self::Single(Dealer::new(path, u64::MAX))
    }

    fn dealer(&mut self) -> &mut Dealer {
        match self {
            Self::Single(dealer) => dealer,
            Self::Nics(nics) => &mut nics.dealer,
        }
    }
}

const LOCAL: Place = Place { link: LinkId::Local, path: 0 };

impl Router {
    pub fn new(now: Instant, config: Config) -> Self {
        let out = Outbox::new(config);
        let (session, other, is_awaited, is_own, refusal, pause) = Default::default();
        let (streams, reach) = (Lanes::new(now, &out), (Reach::Own, false));
        let verifying = if out.config.verify { Verifying::On } else { Verifying::Off };
        Self {
            session,
            streams,
            other,
            reach,
            is_awaited,
            is_own,
            refusal,
            pause,
            verifying,
            far_nics: 0,
            out,
        }
    }

    pub fn own(now: Instant, config: Config) -> Self {
        let mut router =
            Self { other: Some(Other::single(now, LOCAL)), is_own: true, ..Self::new(now, config) };
        router.streams.lanes[0].state = State::Up { since: now, renewal: None };
        router
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.out.pop()
    }

    pub fn submit(&mut self, now: Instant, mut job: Tracked<Job>) {
        self.session.stamp(&mut job.job);
        self.start(now, job);
    }

    /// Binds a job that is held back to the peer as it is now, and connects meanwhile.
    pub fn expect(&mut self, job: &mut Job) {
        self.session.stamp(job);
        self.ensure_dialled();
    }

    /// `submit`, for a job that was expected.
    pub fn submit_held(&mut self, now: Instant, mut job: Tracked<Job>) {
        match self.session.why_void_unsent(&job.job) {
            Some(why) => job.fail(&why, |_, _| true),
            None => self.start(now, job),
        }
    }

    /// Whether the job would go to this side's NICs, and not to a stream.
    pub fn has_nics_for(&self, job: &Job) -> bool {
        matches!(&self.other, Some(Other::Nics(nics)) if !nics.staged.is_touched_by(job))
    }

    pub fn may_pack(&self, job: &Job) -> bool {
        self.out.config.packing.nics_beaten(job.op, &job.descriptors) > 0
    }

    fn start(&mut self, now: Instant, job: Tracked<Job>) {
        self.route(now, job);
        self.ensure_dialled();
        if self.out.rebalance_at.is_some() || self.refusal.is_some() {
            self.heed_time(now);
        }
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            Input::Dialled { lane, dial, result } => {
                let is_awaited = |lane: &Lane| lane.dial == dial && matches!(lane.state, State::Dialling);
                if self.streams.lanes.get(lane).is_some_and(is_awaited) {
                    result
                        .and_then(|connected| self.connect(now, lane, *connected))
                        .unwrap_or_else(|why| self.lose(now, lane, why));
                }
            }
            Input::Fetched { result: Ok(found), .. }
                if found.metadata.identity().is_none()
                    && self.session.is_same_start(&found) == Some(true) =>
            {
                self.nics().into_iter().for_each(|nics| nics.take_metadata(&found))
            }
            Input::Fetched { dial, result } => self.finish_renewal(now, dial, result.ok()),
            Input::Path { place, dial, event } => self.handle_event(now, place, dial, event),
            Input::Timer => self.out.note_timer(now),
        }
        self.heed_time(now);
    }

    /// Connects if need be. `None` if the result of the next attempt is to be reported.
    pub fn reach(&mut self) -> Option<Reach> {
        self.ensure_dialled();
        let is_up = self.streams.lanes[0].is_up();
        self.is_awaited |= !is_up;
        is_up.then_some(self.reach.0)
    }

    /// Has the peer looked up again. A stock one may have gone with no connection to show it.
    pub fn suspect(&mut self, now: Instant, why: &Error) {
        for lane in (0..self.streams.lanes.len()).rev() {
            if self.streams.lanes[lane].is_up() && !self.is_own {
                self.lose(now, lane, why.with_kind(ErrorKind::PeerLost));
            }
        }
        self.heed_time(now);
    }

    /// Fails all the peer's work and forgets who it was. Its next use starts afresh.
    pub fn reset(&mut self, now: Instant, why: &Error) {
        if self.streams.lanes[0].is_up() {
            self.out.report(Report::Disconnected(why.clone()));
        }
        self.unbind(now, why);
        self.answer(Err(why.clone()));
    }

    /// Lets a peer that is on the stream choose its link again, if that disturbs no work.
    pub fn hang_up_if_idle(&mut self, now: Instant) {
        if self.other.is_none() && !self.is_awaited && !self.has_work() && !self.is_at_rest() {
            self.reset(now, &error!(PeerLost, "the connection was closed to change its link"));
        }
    }

    /// Connects again, because one side has a new NIC. No work fails for it.
    pub fn meet_again(&mut self, now: Instant) {
        let may_gain = matches!(self.reach.0, Reach::Stream(_)) || self.nics().is_some();
        if may_gain
            && matches!(
                self.streams.lanes[0].state,
                State::Up { renewal: None | Some(Renewal::Fetching(_)), .. }
            )
        {
            self.hang_up(now, error!(Stale, "one side has a new NIC"));
            self.heed_time(now);
        }
    }

    /// Takes note of fresh metadata. `has_rdma` is about this engine.
    pub fn refresh(&mut self, now: Instant, found: &Arc<Found>, has_rdma: bool) {
        if self.session.is_same_start(found) == Some(false) {
            return self.reset(now, &restarted());
        }
        self.nics().into_iter().for_each(|nics| nics.take_metadata(found));
        self.tell_other(|| Command::Refresh(found.clone()));
        if has_rdma && found.metadata.offers_rdma() {
            self.hang_up_if_idle(now);
        }
    }

    /// Comes before a submit, because a topology can gain an entry for each GPU.
    pub fn heed_topology(&mut self, topology: impl FnOnce() -> Arc<Topology>) {
        if let Some(nics) = self.nics() {
            nics.heed_topology(topology);
        }
    }

    /// The rails and the peer's NICs that a stream over RDMA may use. `None` if nothing is known of them.
    pub fn ring_paths(&mut self, now: Instant, found: &Found) -> Option<Vec<(usize, String)>> {
        match &mut self.other {
            Some(Other::Nics(nics)) if self.session.is_same_start(found) == Some(true) => {
                Some(nics.ring_paths(now, &mut self.out))
            }
            _ => None,
        }
    }

    pub fn has_nics(&self) -> bool {
        matches!(self.other, Some(Other::Nics(_)))
    }

    pub fn turn(&self) -> usize {
        self.out.turn()
    }

    pub fn incarnation(&self) -> &Incarnation {
        self.session.incarnation()
    }

    pub fn nature(&self) -> Option<&Nature> {
        self.session.nature.as_ref()
    }

    pub fn is_at_rest(&self) -> bool {
        matches!(self.streams.lanes[0].state, State::Idle)
    }

    /// Every path that can hold the peer's work.
    pub fn paths(&mut self) -> impl Iterator<Item = Place> {
        self.all_paths().filter(|path| path.is_attached).map(|path| path.place)
    }

    fn all_paths(&mut self) -> impl Iterator<Item = &mut Path> {
        self.streams
            .dealer
            .paths
            .iter_mut()
            .chain(self.other.iter_mut().flat_map(|other| &mut other.dealer().paths))
    }

    fn has_work(&mut self) -> bool {
        self.all_paths().any(|path| path.has_work())
    }

    fn nics(&mut self) -> Option<&mut NicPaths> {
        if let Some(Other::Nics(nics)) = &mut self.other { Some(nics) } else { None }
    }

    fn route(&mut self, now: Instant, mut job: Tracked<Job>) {
        job.set_verifying(self.verifying);
        let (out, session) = (&mut self.out, &self.session);
        match &mut self.other {
            None => self.streams.spread(now, job, || Some(session.incarnation().weir()?.0), out),
            Some(_) if is_tied_to_stream(&job.job) => self.streams.give_to_first(now, job, out),
            Some(Other::Single(dealer)) => {
                job.job.routing.class = 0;
                dealer.charge(now, &mut job.job);
                out.command(dealer.paths[0].place, Command::Submit(job));
            }
            Some(Other::Nics(nics)) => {
                // Until there is a ring, the NICs take such jobs too.
                if let Some(path) = nics.path_for_packing(now, &job.job, out)
                    && self.streams.seek_ring(now, path, session.incarnation().weir().map(|weir| weir.0), out)
                {
                    return self.streams.give_to_ring(now, job, out);
                }
                match nics.submit(now, job, out) {
                    Routed::Dealt => {}
                    Routed::ForStream(job) => self.streams.give_to_first(now, job, out),
                    Routed::Refused(why) => self.refusal = Some(why),
                }
            }
        }
    }

    /// Closes the ring lane if its path is down, or if it has no ring and has finished its work.
    fn tend_ring(&mut self, now: Instant) {
        let is_up = self.streams.lanes.get(RING_LANE).is_some_and(Lane::is_up);
        let (true, Some(Other::Nics(nics))) = (is_up, &mut self.other) else { return };
        let has_work = self.streams.dealer.paths[RING_LANE].has_work();
        match &mut self.streams.ring {
            None if has_work => self.out.rebalance_by(now + RING_PROBE_PAUSE),
            None => self.lose(now, RING_LANE, error!(PeerLost, "it was closed, to be opened over RDMA")),
            Some(ring) => {
                if let Some(outage) = &nics.dealer.paths[ring.path].outage {
                    let why = outage.why.with_kind(ErrorKind::PeerLost);
                    self.lose(now, RING_LANE, why);
                } else if has_work {
                    if now >= ring.probe_at {
                        ring.probe_at = now + RING_PROBE_PAUSE;
                        nics.probe(ring.path, &mut self.out);
                    }
                    self.out.rebalance_by(ring.probe_at);
                }
            }
        }
    }

    fn ensure_dialled(&mut self) {
        if self.is_at_rest() {
            self.streams.dial(0, None, &mut self.out);
        }
    }

    fn answer(&mut self, reached: Result<Reach>) {
        self.is_awaited = false;
        self.out.report(Report::Reached(reached));
    }

    fn withdraw(&mut self, selection: Selection, why: &Error) {
        let mut links = BTreeSet::new();
        let busy = self.all_paths().filter(|path| path.has_work() && links.insert(path.place.link));
        for place in Vec::from_iter(busy.map(|path| path.place)) {
            self.out.command(place, Command::Withdraw(selection, why.clone()));
        }
    }

    /// Closes every path, and fails all work.
    fn unbind(&mut self, now: Instant, why: &Error) {
        for (path, _) in
            self.streams.dealer.paths.iter().zip(&self.streams.lanes).filter(|(_, lane)| lane.is_up())
        {
            self.out.command(path.place, Command::Detach(why.clone()));
        }
        self.withdraw(Selection::Peer(self.out.config.peer), why);
        self.detach_other(why);
        self.streams = Lanes::new(now, &self.out);
        self.session.end(why);
        self.out.report(Report::Unbound);
    }

    fn tell_other(&mut self, command: impl Fn() -> Command) {
        let attached =
            self.other.iter_mut().flat_map(|other| &other.dealer().paths).filter(|path| path.is_attached);
        attached.for_each(|path| self.out.command(path.place, command()));
    }

    fn detach_other(&mut self, why: &Error) {
        self.tell_other(|| Command::Detach(why.clone()));
        self.other = None;
    }

    /// Puts a lane's new connection to use.
    fn connect(
        &mut self,
        now: Instant,
        lane: usize,
        Connected { found, stream, way }: Connected,
    ) -> Result<()> {
        let (peer, dial) = (self.out.config.peer, self.streams.lanes[lane].dial);
        let epoch = stream.as_ref().map_or(0, |stream| stream.epoch);
        let is_over_rdma = stream.as_ref().is_some_and(|stream| stream.pipe.kind() == LinkKind::Rdma);
        if lane == RING_LANE && self.streams.ring.is_some() && !is_over_rdma {
            return Err(error!(Unsupported, "it set up no ring"));
        }
        let standing = self.session.standing_of(&found, epoch);
        match standing {
            Standing::Same => {}
            Standing::Fenced => {
                self.withdraw(Selection::WritesTo(peer), &fenced());
                self.session.end_epoch();
            }
            _ if lane > 0 => return Err(restarted().with_kind(ErrorKind::Unreachable)),
            Standing::Restarted => {
                let first = std::mem::take(&mut self.streams.lanes[0]);
                self.unbind(now, &restarted());
                self.streams.lanes[0] = first;
            }
            // This work knows no earlier epoch, so only its age tells whether a fence came after it.
            Standing::Unbound => {
                if let Some(fenced_by) = stream.as_ref().and_then(|stream| stream.fenced_by) {
                    self.session.fenced_by = Some(fenced_by);
                    self.withdraw(Selection::WritesUntil(peer, fenced_by), &fenced());
                }
            }
        }
        self.session.bind(&found, epoch, self.out.config.own);
        // Any lane may be the first to hear of a fence, and the rails must hold new writes to the same epoch.
        let epoch = self.session.incarnation().weir().map_or(epoch, |bound| bound.1);
        if lane == 0 {
            let reach = match (&stream, &way) {
                (Some(_), _) => Reach::Stream(self.streams.first().place.path),
                (None, Way::Local) => Reach::Own,
                (None, _) => Reach::Stock(found.address),
            };
            (self.reach, self.far_nics) = ((reach, is_over_rdma), found.metadata.devices.len() as u64);
            stream
                .iter()
                .for_each(|stream| self.streams.heed_round_trip(stream.pipe.round_trip(), &self.out));
            self.decide_verifying(&found, reach);
            self.out.report(Report::Bound(found.metadata.identity()));
            self.take_way(now, way, found, epoch).inspect_err(|_| self.answer(Ok(reach)))?;
            self.out.report(Report::Connected { has_stream: stream.is_some() });
        } else if let Some(Other::Nics(nics)) = &mut self.other {
            if standing == Standing::Fenced {
                nics.renew(now, &found, epoch, self.streams.lanes[0].dial, &mut self.out);
                self.sort_work();
            }
            self.out.rebalance_by(now);
        }
        let path = &mut self.streams.dealer.paths[lane];
        path.set_outage(None);
        let attach = |stream| Action::Attach { place: path.place, dial, far: FarEnd::Stream(stream) };
        stream.map(attach).into_iter().for_each(|action| self.out.push(action));
        self.streams.lanes[lane].state = State::Up { since: now, renewal: None };
        if lane == 0 {
            self.answer(Ok(self.reach.0));
        }
        Ok(())
    }

    /// Comes before the first lane is attached, so that no job moves ahead of the decision.
    fn decide_verifying(&mut self, found: &Found, reach: Reach) {
        let verifying = match reach {
            Reach::Stream(_) if found.metadata.weir_verify => Verifying::On,
            _ if !self.out.config.verify => Verifying::Off,
            Reach::Stock(_) => Verifying::Impossible,
            Reach::Stream(_) | Reach::Own => Verifying::On,
        };
        if std::mem::replace(&mut self.verifying, verifying) != verifying {
            self.out.command(self.streams.first().place, Command::Verify(verifying));
            if verifying == Verifying::Impossible {
                self.out.report(Report::CannotVerify);
            }
        }
    }

    fn take_way(&mut self, now: Instant, way: Way, found: Arc<Found>, epoch: u64) -> Result<()> {
        let dial = self.streams.lanes[0].dial;
        match way {
            Way::None(why) => return Err(why),
            Way::Stream => return Ok(()),
            Way::Local => _ = self.other.get_or_insert_with(|| Other::single(now, LOCAL)),
            Way::MooncakeTcp(address, dialect) => {
                let place = Place { link: LinkId::Stock, path: self.out.path_id(0) };
                self.other.get_or_insert_with(|| Other::single(now, place));
                self.out.push(Action::Attach { place, dial, far: FarEnd::Stock(address, dialect, found) });
            }
            Way::Rdma(names, topology) => {
                if self.nics().is_none() {
                    self.detach_other(&error!(PeerLost, "its link has changed to RDMA; submit it again"));
                    let has_stream = matches!(self.reach.0, Reach::Stream(_));
                    self.other = Some(Other::Nics(Box::new(NicPaths::new(
                        names.clone(),
                        topology.clone(),
                        &found,
                        has_stream,
                        &self.out,
                    ))));
                }
                let Some(Other::Nics(nics)) = &mut self.other else { unreachable!("it was just set") };
                nics.widen(names, topology, &found);
                nics.renew(now, &found, epoch, dial, &mut self.out);
            }
        }
        self.sort_work();
        Ok(())
    }

    /// Calls back the work that waits on the first lane for a better path, and the work that only the stream can do.
    fn sort_work(&mut self) {
        let mut staged = Arc::default();
        if let Some(Other::Nics(nics)) = &mut self.other {
            nics.recall_staged(&mut self.out);
            staged = nics.staged.clone();
        }
        if self.streams.first().has_work() {
            let stays = move |job: &Job| is_tied_to_stream(job) || staged.is_touched_by(job);
            self.streams
                .first()
                .recall(&mut self.out, move |job| if stays(&job.job) { Pick::Leave } else { Pick::Take });
        }
    }

    /// Takes the end of a lane's connection, or of an attempt.
    fn lose(&mut self, now: Instant, lane: usize, why: Error) {
        let place = self.streams.dealer.paths[lane].place;
        let (is_up, was_up) = (self.streams.lanes[lane].is_up(), self.streams.lanes[lane].was_up);
        let has_work = if lane == 0 { self.has_work() } else { self.streams.dealer.paths[lane].has_work() };
        let why = self.streams.lanes[lane].lose(now, why, has_work, &mut self.out);
        let gives_up = matches!(self.streams.lanes[lane].state, State::Idle);
        if is_up {
            self.out.command(place, Command::Detach(why.clone()));
        }
        if lane > 0 {
            if self.streams.take_down(now, lane, why.clone()) && has_work {
                self.out.report(Report::RingLost(why.clone()));
            }
            if has_work {
                self.streams.dealer.paths[lane].recall(&mut self.out, |_| Pick::Take);
            }
            if has_work && gives_up {
                self.out.command(place, Command::GiveUp(why));
            }
            return;
        }
        self.out.report(if is_up {
            Report::Disconnected(why.clone())
        } else {
            Report::Unreachable { was_up }
        });
        if gives_up {
            self.unbind(now, &why);
        } else if why.kind() != ErrorKind::Stale {
            self.out.report(Report::Reconnecting(why.clone()));
            // A stream over RDMA that has broken may have lost its path, which no rail would notice.
            if let Some(Other::Nics(nics)) = &mut self.other
                && !nics.staged.is_empty()
            {
                nics.doubt(&mut self.out);
            }
        }
        self.answer(Err(why));
    }

    fn handle_event(&mut self, now: Instant, place: Place, dial: u64, event: PathEvent) {
        let lane = if let LinkId::Stream(lane) = place.link { lane } else { 0 };
        let is_current = self.streams.lanes.get(lane).is_some_and(|lane| lane.is_up() && lane.dial == dial);
        let nics = match &mut self.other {
            Some(Other::Nics(nics)) => nics.dealer.find(place).is_some().then_some(nics),
            _ => None,
        };
        match (event, nics) {
            (PathEvent::Unsent(jobs), _) => self.deal_again(now, place, jobs),
            (PathEvent::Closed(why), _) if is_current => self.lose(now, lane, why),
            (PathEvent::NeedsMetadata(why), _) if is_current => self.begin_renewal(now, why),
            (PathEvent::Nics(count), _) if is_current && count > self.far_nics => self.meet_again(now),
            (PathEvent::GpuRing(has_ring), _) if is_current => self.streams.has_gpu_ring = has_ring,
            (PathEvent::QpsClosed(attempt), _) => self.tell_other(|| Command::NoteClosed(attempt)),
            (PathEvent::Metadata(found), Some(nics)) => nics.take_metadata(&found),
            (PathEvent::Refused(why), Some(nics)) => {
                nics.take_refusal(now, place, dial, why, &mut self.out);
                self.out.rebalance_by(now);
            }
            (event @ (PathEvent::Up | PathEvent::Down(_)), Some(nics)) => {
                let outage = if let PathEvent::Down(outage) = event { Some(outage) } else { None };
                if let Some(path) = nics.dealer.find(place).filter(|path| path.is_attached) {
                    path.set_outage(outage);
                }
                self.pause = Duration::ZERO;
                self.out.rebalance_by(now);
            }
            // It concerns a connection or a path that has been replaced.
            _ => {}
        }
    }

    fn deal_again(&mut self, now: Instant, from: Place, mut jobs: Vec<Tracked<Job>>) {
        jobs.iter_mut().for_each(|job| job.job.routing.ticket = None);
        self.all_paths().filter(|path| path.place == from).for_each(|path| path.is_recalling = false);
        for mut job in jobs {
            self.session.why_void(&job.job).inspect(|why| job.fail(why, |_, _| true));
            if job.has_ended() {
                continue;
            } else if let (LinkId::Rail(_), Some(Other::Nics(nics))) = (from.link, &mut self.other)
                && is_tied_to_stream(&job.job)
                && !job.has_only_checks_left()
            {
                nics.note_fallback(job.job.routing.class, &mut self.out);
            }
            self.route(now, job);
        }
        if self.all_paths().any(|path| path.place == from && !path.has_work()) {
            self.pause = Duration::ZERO;
        }
    }

    /// A link has met memory that it knows nothing of, or that only the stream reaches.
    fn begin_renewal(&mut self, now: Instant, why: Error) {
        let may_stay = self.nics().is_some_and(|nics| !nics.staged.is_empty() || nics.has_refusals());
        let first = &mut self.streams.lanes[0];
        let State::Up { renewal: renewal @ None, .. } = &mut first.state else { return };
        if may_stay {
            *renewal = Some(Renewal::Fetching(why));
            self.out.push(Action::Fetch { dial: first.dial });
        } else {
            self.hang_up(now, why);
        }
    }

    /// A stream that already runs over RDMA, or need not, is kept. Any other is replaced, so that it can.
    fn finish_renewal(&mut self, now: Instant, dial: u64, found: Option<Arc<Found>>) {
        let first = &mut self.streams.lanes[0];
        let State::Up { renewal, .. } = &mut first.state else { return };
        let Some(Renewal::Fetching(why)) = renewal.take_if(|_| first.dial == dial) else { return };
        let is_usable = |found: &Arc<Found>| {
            found.metadata.offers_rdma() && self.session.is_same_start(found) == Some(true)
        };
        match (found.filter(is_usable), &mut self.other, self.session.incarnation().weir()) {
            (Some(found), Some(Other::Nics(nics)), Some((_, epoch)))
                if self.reach.1 || nics.staged.is_empty() && Staged::of(&found.metadata).is_empty() =>
            {
                nics.renew(now, &found, epoch, dial, &mut self.out);
                self.sort_work();
            }
            _ => self.hang_up(now, why),
        }
    }

    /// Replaces a healthy connection, which must lose no notice.
    fn hang_up(&mut self, now: Instant, why: Error) {
        match &mut self.streams.lanes[0].state {
            State::Up { renewal, .. } if matches!(self.reach.0, Reach::Stream(_)) => {
                *renewal = Some(Renewal::HangingUp(why.clone(), now + self.out.config.timeout));
                self.out.command(self.streams.first().place, Command::HangUp(why));
            }
            _ => self.lose(now, 0, why),
        }
    }

    /// Does what is due, and asks to be woken for what is not yet.
    fn heed_time(&mut self, now: Instant) {
        // The peer may have restarted with other NICs.
        if let Some(why) = self.refusal.take().filter(|_| self.streams.lanes[0].is_up()) {
            self.lose(now, 0, why.with_kind(ErrorKind::PeerLost));
        }
        if self.out.rebalance_at.take_if(|at| *at <= now).is_some() {
            self.rebalance(now);
        }
        while let Some(lane) =
            self.streams.lanes.iter().position(|lane| lane.due().is_some_and(|due| due <= now))
        {
            match &self.streams.lanes[lane].state {
                State::Up { renewal: Some(Renewal::HangingUp(why, _)), .. } => {
                    self.lose(now, lane, why.clone())
                }
                _ => self.streams.dial(
                    lane,
                    self.session.incarnation().weir().map(|weir| weir.0),
                    &mut self.out,
                ),
            }
        }
        let next = self.streams.lanes.iter().filter_map(Lane::due).chain(self.out.rebalance_at).min();
        next.into_iter().for_each(|time| self.out.wake_by(time));
    }

    fn rebalance(&mut self, now: Instant) {
        self.tend_ring(now);
        let mut looks_again = self.streams.dealer.rebalance(now, &mut self.out, |_, _| Evacuation::Stay);
        if let Some(Other::Nics(nics)) = &mut self.other {
            let (has_backlog, has_changed) = nics.rebalance(now, &mut self.out);
            // While the stream stands in for them, the paths are still probed.
            looks_again |= has_backlog || nics.has_fallen_back && self.streams.first().has_work();
            if has_changed {
                let has_staged = !nics.staged.is_empty();
                self.sort_work();
                if has_staged {
                    self.begin_renewal(now, error!(Stale, "the paths to its device memory have changed"));
                }
            }
        }
        self.pause = if looks_again { (2 * self.pause).clamp(PAUSE_MIN, PAUSE_MAX) } else { Duration::ZERO };
        if looks_again {
            self.out.rebalance_by(now + self.pause);
        }
    }
}
