//! One NIC as a state machine: its completion queue, its credits and its paths.
//!
//! Every work request holds at least one completion-queue credit, signalled or not, because each one completes
//! when its queue pair fails. Credits come back in two ways only: the success of their chain's last
//! request, or the end of a flush, after which the queue provably holds nothing of that endpoint.

mod answer;
mod commands;
mod cq;
mod deadlines;
mod dial;
mod endpoint;
mod errand;
mod firmware;
mod handover;
mod handshake;
mod health;
mod joining;
mod metadata;
mod path;
mod posting;
mod qp;
mod queue;
mod recovery;
mod route;
mod shared;
mod silence;
mod table;
mod waits;

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use cq::Cq;
use endpoint::{Endpoint, FLUSH_LIMIT};
pub use errand::{Announcer, Answer, Errand, Reply, Runner};
#[cfg(test)]
pub use firmware::Done;
pub use firmware::Firmware;
pub use handover::FarNic;
pub use path::DRAIN_TIME;
use path::{Path, PathKey};
use qp::Posted;
pub use queue::NicQueue;
use shared::{Books, Shared};
use table::PathTable;
use waits::Waits;

use super::bounce::BouncePool;

use super::leases::Leases;
use super::nic::Nic;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, Result, error};
use crate::base::metrics::LinkKind;
use crate::base::runtime::destroyed;
use crate::base::settings::Settings;
use crate::directory::Found;
use crate::directory::shares::Origin;
use crate::flow::{DEADLINE_TICK, Flow, Gauges, Limits, PathId, Tracked};
use crate::link::job::{Job, Selection};
use crate::link::key_epochs::Sweep;
use crate::link::machine::{Carrier, LINGER, Pace, StateMachine};
use crate::link::own::Own;
use crate::link::path::{Listener, PathEvent, Picker};
use crate::link::seal::Unsealed;
use crate::link::wake_ups::WakeUps;
use crate::memory::Staging;
use crate::wire::Identity;
use crate::wire::handshake::Handshake;

/// As many as one staging block holds of 16 KiB each.
const CHAIN_SLICES: u32 = 64;
/// For each 100 Gb/s of the port, so that a fast NIC does not make the host handle more chains.
const CHAIN_BYTES: u32 = 1 << 20;
const CHAIN_BYTES_MAX: u32 = 4 << 20;
/// Behind the oldest chain of a path: 400 Gb/s for about 150 µs.
const QUEUED_BYTES: u64 = 7 << 20;
/// Few, because a software NIC moves the bytes inside the call that posts them.
const TURN_CHAINS: usize = 4;
/// Looking for events is a system call, so a busy rail does it only this often.
const EVENT_INTERVAL: Duration = Duration::from_millis(1);
/// Between attempts, while the device gives no new completion queue.
const REBUILD_PAUSE: Duration = Duration::from_millis(100);

/// What a rail borrows from its engine.
#[derive(Clone)]
pub struct Context {
    pub own: Arc<Own>,
    pub settings: Settings,
    pub counters: Counters,
    pub staging: Arc<Staging>,
    pub announce_close: Announcer,
}

pub struct Rail {
    // Before `shared`, so that chains let go of memory before their jobs end.
    paths: PathTable,
    shared: Shared,
    /// By the id that a router has for a path: who hears of it, and the rail's own id unless it was refused.
    aliases: BTreeMap<PathId, (Listener, Option<PathId>)>,
    data_qps: usize,
    wake_ups: WakeUps,
    awaited_flush: Option<Instant>,
    moved_at: Option<Instant>,
    events_due: Option<Instant>,
    tick_due: Option<Instant>,
}

/// Queue pairs that were begun in the sweep's key epoch get no old key.
fn is_swept(path: &Path, own: &Own, sweep: Sweep) -> bool {
    let is_new = path.endpoint.as_ref().is_some_and(|endpoint| endpoint.key_epoch >= sweep.epoch);
    (path.is_closing() || !is_new) && path.key.identity.is_some_and(|peer| own.keys.concerns(sweep, peer))
}

impl Drop for Rail {
    /// The NIC stops before leases and bounce blocks are dropped.
    fn drop(&mut self) {
        self.paths.all().flat_map(|path| path.asked.drain(..)).for_each(|(_, reply)| reply(Err(destroyed())));
        self.shared.cq.destroy();
    }
}

impl Rail {
    pub fn new(index: usize, queue: NicQueue, context: Context, run_errand: Runner) -> Result<Self> {
        let Context { own, settings, counters, staging, announce_close } = context;
        let wake_ups =
            WakeUps::new(staging).map_err(|why| error!(Internal, "cannot make an eventfd: {why}"))?;
        let (nic, cq) =
            (queue.nic.clone(), Cq::new(queue, Firmware::new(wake_ups.waker(0)), counters.clone()));
        let hundreds = (nic.info().speed_gbps / 100.0) as u32;
        let chain_bytes = CHAIN_BYTES.saturating_mul(hundreds).clamp(CHAIN_BYTES, CHAIN_BYTES_MAX);
        let limits = Limits {
            pool_slices: cq.depth,
            path_slices: cq.send_queue_depth,
            path_bytes: QUEUED_BYTES + u64::from(chain_bytes),
            burst_slices: CHAIN_SLICES,
            burst_bytes: chain_bytes,
        };
        let gauges = Gauges {
            in_use: Some(Counter::RdmaCreditsInUse),
            high_water: Some(Counter::RdmaCreditsHighWater),
        };
        let shared = Shared {
            flow: Flow::new(limits, settings.timeout, counters.clone(), gauges)
                .over(LinkKind::Rdma, Some(cq.name()))
                .checking_elsewhere(),
            cq,
            copying: Vec::new(),
            leases: Leases::default(),
            unsealed: Unsealed::default(),
            slice_max_bytes: settings.rdma.slice_bytes.min(nic.info().message_max_bytes).min(CHAIN_BYTES),
            waits: Waits::new(nic.info(), settings.timeout),
            announce_close,
            pool: BouncePool::new(nic, index, wake_ups.staging_handle(0)),
            own,
            counters,
            run_errand,
            raise_doubt: Box::new(|| ()),
            index,
            books: Books::of_nic(index),
        };
        let (paths, aliases, awaited_flush, moved_at, events_due, tick_due) = Default::default();
        let data_qps = settings.rdma.data_qps;
        Ok(Self { paths, shared, aliases, data_qps, wake_ups, awaited_flush, moved_at, events_due, tick_due })
    }

    /// Its thread must run before the rail gets a path.
    pub fn firmware(&self) -> Arc<Firmware> {
        self.shared.cq.firmware.clone()
    }

    /// `raise` is called under the rail's lock, when the NIC's port, address or device may have changed.
    pub fn report_doubts_to(&mut self, raise: Box<dyn Fn() + Send>) {
        self.shared.raise_doubt = raise;
    }

    pub fn nic_failure(&self) -> Option<Error> {
        self.shared.cq.dead.clone()
    }

    /// For `Review::Moved`. Every path is connected again from the new address, and its work is sent again.
    pub fn take_address(&mut self, nic: Arc<dyn Nic>) {
        let Self { paths, shared: rail, .. } = self;
        rail.cq.nic = nic;
        paths.all().filter(|path| path.endpoint.is_some()).for_each(|path| path.reopen(rail));
        rail.cq.ask_port();
    }

    /// Stops all use of the NIC. Once its queue pairs are gone, this gives all that the rail held of it, to be dropped
    /// outside the rail's lock.
    pub fn give_up_nic(&mut self, why: &Error, stand_in: Arc<dyn Nic>) -> Option<impl Sized + use<>> {
        let Shared { cq, pool, books, copying, index, .. } = &mut self.shared;
        cq.dead.get_or_insert_with(|| why.clone());
        if !(books.attempts.is_empty() && copying.is_empty() && cq.firmware.is_idle()) {
            return None;
        } else if !cq.stuck_qps.is_empty() {
            cq.destroy_stuck_qps();
            return None;
        }
        let empty = BouncePool::new(stand_in.clone(), *index, self.wake_ups.staging_handle(0));
        Some((cq.close(stand_in), std::mem::replace(pool, empty)))
    }

    /// The credits were sized for the first device.
    pub fn check_fit(&self, queue: &NicQueue) -> Result<()> {
        let Shared { cq, slice_max_bytes, .. } = &self.shared;
        let fits = queue.depth >= cq.depth
            && queue.send_queue_depth >= cq.send_queue_depth
            && queue.nic.info().message_max_bytes >= *slice_max_bytes;
        fits.then_some(())
            .ok_or_else(|| error!(Device, "it has lower limits than before; create the engine again"))
    }

    /// Follows `give_up_nic` and `check_fit`, once the regions have their keys on the new device. Peers then fetch
    /// those before they post on its queue pairs.
    pub fn take_nic(&mut self, queue: NicQueue) {
        let Self { paths, shared: rail, wake_ups, .. } = self;
        rail.own.keys.raise();
        rail.pool = BouncePool::new(queue.nic.clone(), rail.index, wake_ups.staging_handle(0));
        rail.cq.reopen(queue);
        commands::heed_port(paths, rail, true);
    }

    #[cfg(test)]
    pub fn is_woken(&self) -> bool {
        self.wake_ups.is_woken()
    }

    /// Lets a router send over a path, or brings the path up to date with a new connection to its peer.
    pub fn attach(&mut self, alias: PathId, far: FarNic, listener: Listener) {
        let id = handover::attach(&mut self.paths, &mut self.shared, alias, far, &listener, self.data_qps);
        let id = id.map_err(|why| listener.tell(PathEvent::Refused(why))).ok();
        // A path that is refused anew is still there to be detached.
        let earlier = self.aliases.get(&alias).and_then(|known| known.1);
        self.aliases.insert(alias, (listener, id.or(earlier)));
    }

    fn aliased(&mut self, alias: PathId) -> Option<(&mut Path, &mut Shared)> {
        let path = self.paths.get(self.aliases.get(&alias)?.1?).filter(|path| !path.is_forgotten)?;
        Some((path, &mut self.shared))
    }

    pub fn handle_answer(&mut self, id: PathId, answer: Answer) {
        if let Some(path) = self.paths.get(id) {
            dial::handle_answer(path, &mut self.shared, answer);
        }
    }

    /// Whether this side sends over the requested path too, and so knows the caller's address.
    pub fn has_route_to(&mut self, request: &Handshake) -> bool {
        self.paths.find(&PathKey::of_caller(request)).is_some_and(|path| path.route.is_some())
    }

    pub fn handle_request(&mut self, origin: Origin, request: Handshake, reply: Reply) {
        answer::handle_request(&mut self.paths, &mut self.shared, origin, request, reply);
    }

    pub fn check_port(&mut self) -> Result<()> {
        self.shared.cq.check_port()
    }

    /// Lets go of all that is kept for an engine that has gone.
    pub fn forget(&mut self, identity: Identity) {
        let gone = self.paths.all().filter(|path| path.key.identity == Some(identity)).map(|path| path.id);
        Vec::from_iter(gone).into_iter().for_each(|id| self.paths.forget(&mut self.shared, id));
    }

    /// Closes every queue pair to the Weir engine of this name, by the end of the flushes that this begins.
    pub fn cut_off(&mut self, peer: &str) {
        self.cut_off_where(|path| !path.key.is_stock() && path.key.split().0 == peer);
    }

    /// The same, to the Weir engines that the sweep concerns.
    pub fn sweep(&mut self, sweep: Sweep) {
        let own = self.shared.own.clone();
        self.cut_off_where(|path| is_swept(path, &own, sweep));
    }

    /// A program may register the same addresses over and over, and its peers must get work done in between.
    pub fn may_sweep(&mut self, now: Instant, sweep: Sweep) -> bool {
        let swept = self.paths.all().filter(|path| is_swept(path, &self.shared.own, sweep));
        swept.filter_map(|path| path.endpoint.as_ref()).all(|endpoint| endpoint.has_had_its_turn(now))
    }

    /// Moves closing on, and gives whether the queue pairs of `cut_off` and `sweep` are gone.
    pub fn has_cut_off(&mut self, now: Instant) -> bool {
        self.has_flushed(now, now);
        self.shared.books.cut_off.is_empty()
    }

    fn cut_off_where(&mut self, chosen: impl Fn(&Path) -> bool) {
        let Self { paths, shared: rail, .. } = self;
        self.awaited_flush = None;
        for path in paths.all().filter(|path| chosen(path)) {
            path.cut_off(rail);
            if path.is_closing() {
                self.awaited_flush = Some(rail.now() + FLUSH_LIMIT);
            }
        }
    }

    /// Fails if this peer, or with `None` any, may still write through a queue pair that was closed.
    pub fn check_closed(&self, peer: Option<&str>) -> Result<()> {
        let cq = &self.shared.cq;
        peer.or(cq.stuck.keys().next().map(String::as_str)).map_or(Ok(()), |peer| cq.check_closed(peer))
    }

    fn work(&mut self, now: Instant) -> Pace {
        let Self { paths, shared: rail, .. } = self;
        let mut moved = posting::reap(paths, rail, now);
        if self.wake_ups.take().is_some() {
            rail.release_awaiting();
            posting::poll_copies(paths, rail, now);
            commands::take_done(paths, rail, now);
            moved = true;
        }
        if self.events_due.is_none_or(|due| now >= due) {
            self.events_due = Some(now + EVENT_INTERVAL);
            recovery::take_events(paths, rail);
        }
        if !rail.cq.is_sound() {
            return self.recover(now);
        }
        if self.tick_due.is_none_or(|due| now >= due) {
            self.tick_due = Some(now + DEADLINE_TICK);
            rail.release_awaiting();

            deadlines::drain_before_deadlines(paths, rail, now);
            deadlines::end_waits_for_third_steps(paths, rail, now);
        }
        if rail.books.watch_due.is_some_and(|due| now >= due) {
            silence::watch(paths, rail, now);
        }
        posting::post_probes(paths, rail, now);
        for _ in 0..TURN_CHAINS {
            let Some(turn) = rail.flow.next_turn() else { break };
            posting::post(paths.get(turn.path).expect("an open path is there"), rail, now, turn);
            (moved, rail.books.is_datas_turn) = (true, false);
        }
        if rail.books.awaiting_room.is_empty() && !rail.flow.has_turns() {
            rail.pool.drop_claims();
        }
        deadlines::expire(paths, rail, now);
        moved |= !rail.books.broken.is_empty() && recovery::close_broken(paths, rail, now);
        moved |= !rail.books.flushing.is_empty() && recovery::end_flushes(paths, rail, now);
        moved |= !rail.books.resumable.is_empty() && commands::resume(paths, rail);
        if !moved && self.moved_at.is_some_and(|at| now < at + LINGER) {
            return Pace::Watching;
        } else if !moved {
            self.events_due = None;
            rail.cq.queue().arm().unwrap_or_else(|why| rail.cq.lose(why));
            // A completion may have come just before the arming, and `expire` may have freed credits.
            if !posting::reap(paths, rail, now) && rail.cq.is_sound() && !rail.flow.has_turns() {
                let is_idle = rail.flow.is_idle() && rail.books.probing.is_empty();
                // A flush that is overdue ends by a command, which wakes the rail.
                let flushes = rail.books.flushing.values().copied().filter(|&due| due > now);
                let due = flushes.chain(rail.books.watch_due.filter(|_| !is_idle)).min();
                return Pace::Asleep((!is_idle).then_some(DEADLINE_TICK)).until(now, due);
            }
        }
        self.moved_at = Some(rail.now());
        Pace::Moved
    }

    /// In place of the rest of a turn, while the NIC or its completion queue cannot be used.
    fn recover(&mut self, now: Instant) -> Pace {
        let Self { paths, shared: rail, .. } = self;
        self.events_due = None;
        let (why, pace) = match rail.cq.dead.clone() {
            Some(why) => (why, Pace::Off(None)),
            None => match recovery::rebuild(paths, rail, now) {
                Poll::Pending => return Pace::Asleep(Some(EVENT_INTERVAL)),
                Poll::Ready(Ok(())) => return Pace::Moved,
                Poll::Ready(Err(why)) => (why, Pace::Asleep(Some(REBUILD_PAUSE))),
            },
        };
        commands::resume(paths, rail);
        recovery::bury(paths, rail, now, &why);
        deadlines::expire(paths, rail, now);
        rail.pool.drop_claims();
        // Copies and commands still end, and a NIC that is off wakes nobody for them.
        let is_done =
            rail.copying.is_empty() && rail.books.resumable.is_empty() && rail.cq.firmware.is_idle();
        pace.until(now, (!is_done).then_some(now + EVENT_INTERVAL))
    }
}

impl StateMachine for Rail {
    fn turn(&mut self, now: Instant) -> Pace {
        self.shared.unsealed.seal_void(now);
        let pace = self.work(now);
        while let Some((path, jobs)) = self.shared.flow.take_moved() {
            handover::hand_on_for_checks(self.paths.get(path), jobs);
        }
        pace.until(now, self.shared.unsealed.due())
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        [self.shared.cq.wake_fds(), vec![self.wake_ups.fd()]].concat()
    }

    fn withdraw(&mut self, now: Instant, selection: Selection, why: &Error) {
        let Self { paths, shared: rail, .. } = self;
        rail.unsealed.seal_void(now);
        while posting::reap(paths, rail, now) {}
        self.awaited_flush = None;
        for id in rail.flow.busy_paths() {
            selection.fail(&mut rail.flow, id, why);
            // Posted work cannot be called back, so its whole queue pair goes and the rest is replayed.
            let must_stop = |Posted { burst, chain, .. }: &Posted| {
                let job = &rail.flow.job(burst).job;
                chain.uses_closed_region(&rail.leases)
                    || burst.slices().iter().any(|slice| selection.takes(job, slice.descriptor))
            };
            let is_touched =
                |path: &&mut Path| path.endpoint.iter().flat_map(Endpoint::chains).any(must_stop);
            if let Some(path) = paths.get(id).filter(is_touched) {
                path.reopen(rail);
                self.awaited_flush = self.awaited_flush.max(path.flush_deadline());
            }
        }
        // A chain's regions are its job's, so this takes those that hold a closed one.
        rail.take_back_copies(now, |_, job, _| selection.touches(job));
        if matches!(selection, Selection::ClosedRegions { .. }) {
            rail.leases.drop_closed();
        }
    }

    fn take_flush_deadline(&mut self) -> Option<Instant> {
        self.awaited_flush.take()
    }

    fn has_flushed(&mut self, now: Instant, deadline: Instant) -> bool {
        let Self { paths, shared: rail, .. } = self;
        while posting::reap(paths, rail, now) {}
        commands::take_done(paths, rail, now);
        recovery::end_flushes(paths, rail, now);
        rail.books.flushing.values().all(|&other| other > deadline)
    }

    fn check_device(&self, now: Instant) -> Result<()> {
        let cq = &self.shared.cq;
        match cq.firmware.has_hung(now) {
            true => Err(error!(
                Device,
                "{} does not answer, and may still reach the memory; keep it mapped, and see the kernel log",
                cq.name()
            )),
            false => Ok(()),
        }
    }

    fn is_sealed(&self) -> bool {
        self.shared.unsealed.is_empty() && self.shared.books.flushing.is_empty()
    }
}

impl Carrier for Rail {
    fn flow(&mut self) -> &mut Flow<Job> {
        &mut self.shared.flow
    }

    fn enqueue(&mut self, alias: PathId, job: Tracked<Job>) {
        match self.aliased(alias) {
            Some((path, rail)) => handover::enqueue(path, rail, alias, job),
            // The router sent it before it had heard of the refusal.
            None => self.aliases[&alias].0.tell(PathEvent::Unsent(vec![job])),
        }
    }

    fn take_unsent(&mut self, now: Instant, alias: PathId, pick: &Picker) -> Vec<Tracked<Job>> {
        self.aliased(alias).map_or(Vec::new(), |(path, rail)| handover::take_unsent(path, rail, now, pick))
    }

    fn probe(&mut self, alias: PathId) {
        self.aliased(alias).into_iter().for_each(|(path, rail)| path.probe(rail));
    }

    fn note_closed(&mut self, now: Instant, alias: PathId, attempt: u64) {
        // What has come back says more, such as which key was refused.
        while posting::reap(&mut self.paths, &mut self.shared, now) {}
        self.aliased(alias).into_iter().for_each(|(path, rail)| answer::note_closed(path, rail, attempt));
    }

    fn refresh(&mut self, _: Instant, alias: PathId, found: &Arc<Found>) {
        self.aliased(alias).into_iter().for_each(|(path, rail)| _ = metadata::take(path, rail, found));
    }

    fn detach(&mut self, _: Instant, alias: PathId, _: &Error) {
        self.aliased(alias).and_then(|(path, _)| path.route.as_mut()?.users.remove(&alias));
        self.aliases.remove(&alias);
    }

    fn progress_at(&mut self, alias: PathId) -> Option<Instant> {
        self.aliased(alias).and_then(|(path, rail)| rail.flow.progress_at(path.id))
    }
}
