//! All the paths from this engine's NICs to one peer's: which job suits which, and which are worth a probe.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::classes::Classes;
use super::dealer::{Dealer, Evacuation, Path};
use super::isolation::Witness;
use super::messages::{Action, FarEnd, LinkId, Place, Report};
use super::outbox::Outbox;
use super::packing::PackableMemory;
use super::staged::Staged;
use crate::base::error::Error;
use crate::directory::Found;
use crate::flow::Tracked;
use crate::link::job::{Job, Sorting, split};
use crate::link::machine::Command;
use crate::link::path::{Outage, Pick};
use crate::link::rdma::rail::FarNic;
use crate::memory::only_nic;
use crate::wire::topology::Topology;

/// So that a path that runs dry finds pieces on the others that have not begun.
const PIECES_PER_PATH: u64 = 8;
/// Bounds the wait for the last piece of a long job, until there would be more than `PIECES_MAX`.
const PIECE_MINIMA_MAX: u64 = 64;
const PIECES_MAX: u64 = 1024;
/// After dealing a job of many pieces, until the first look at how the paths fare.
const FIRST_LOOK: Duration = Duration::from_millis(1);
/// Between two fetches of the metadata of a stock peer that has left a NIC out of its matrix.
const WITHHELD_PAUSE: Duration = Duration::from_secs(1);

pub struct NicPaths {
    /// Its paths are those of `classes`. Each is attached at its first use.
    pub dealer: Dealer,
    classes: Classes,
    /// Work that touches these takes the stream.
    pub staged: Arc<Staged>,
    packable: PackableMemory,
    epoch: u64,
    /// Of the connection that showed the epoch.
    dial: u64,
    /// Whether the Weir stream can take work that no path can.
    has_stream: bool,
    /// With one NIC on each side there is nothing to choose.
    is_single: bool,
    pub has_fallen_back: bool,
    /// At the last look.
    paths_down: usize,
    /// While a stock peer withholds a NIC: when its metadata was last asked for.
    withheld_at: Option<Instant>,
    witness: Witness,
    /// The two paths along rails on which its testimony rests.
    rails_in_evidence: Option<[usize; 2]>,
}

/// What has become of a job.
pub enum Routed {
    Dealt,
    ForStream(Tracked<Job>),
    /// It has failed, or a piece of it has, because every path that suits it was refused.
    Refused(Error),
}

impl NicPaths {
    /// `renew` comes next.
    pub fn new(
        nics: Vec<String>,
        topology: Arc<Topology>,
        found: &Arc<Found>,
        has_stream: bool,
        out: &Outbox,
    ) -> Self {
        let is_single = nics.len() == 1 && found.metadata.devices.len() == 1;
        let kept = if is_single { Arc::new(found.without_buffers()) } else { found.clone() };
        Self {
            dealer: Dealer {
                paths: Vec::new(),
                ranks: Vec::new(),
                piece_min_bytes: out.config.nic_piece_min_bytes,
            },
            classes: Classes::new(nics, topology, kept, out.turn()),
            staged: Arc::default(),
            packable: PackableMemory::default(),
            epoch: 0,
            dial: 0,
            has_stream,
            is_single,
            has_fallen_back: false,
            paths_down: 0,
            withheld_at: None,
            witness: Witness::default(),
            rails_in_evidence: None,
        }
    }

    /// Takes a connection to the same start of the peer.
    pub fn renew(&mut self, now: Instant, found: &Arc<Found>, epoch: u64, dial: u64, out: &mut Outbox) {
        (self.epoch, self.dial, self.staged) = (epoch, dial, Arc::new(Staged::of(&found.metadata)));
        self.take_metadata(found);
        let class = self.class_of_any(now, out);
        // One is attached at once, so that the rail knows the peer if that dials first.
        let first = self.dealer.ranks[class][0][0];
        for index in 0..self.dealer.paths.len() {
            let path = &mut self.dealer.paths[index];
            if !path.is_attached {
                path.outage = None;
            }
            if path.is_attached || index == first {
                self.attach(index, found.clone(), out);
            }
        }
    }

    /// Takes in the NICs that either side has gained. `renew` comes next.
    pub fn widen(&mut self, nics: Vec<String>, topology: Arc<Topology>, found: &Found) {
        self.is_single &= nics.len() == 1 && found.metadata.devices.len() == 1;
        self.classes.set_nics(nics, topology);
    }

    pub fn take_metadata(&mut self, found: &Arc<Found>) {
        if self.has_stream && found.metadata.offers_rdma() {
            self.packable = PackableMemory::of(&found.metadata);
        }
        if !self.is_single {
            self.classes.set_peer(found);
        }
        if !self.is_single && found.metadata.identity().is_none() {
            let Found { metadata, asked_at, .. } = &*self.classes.found;
            let listed = metadata.priority_matrix.devices();
            let is_withheld = metadata.devices.iter().any(|device| !listed.contains(&device.name.as_str()));
            self.withheld_at =
                is_withheld.then(|| self.withheld_at.map_or(*asked_at, |at| at.max(*asked_at)));
        }
    }

    /// Stock leaves a NIC out of its matrix while the port is down, and tells nobody when it is back.
    fn ask_after_withheld(&mut self, now: Instant, out: &mut Outbox) {
        if let Some(at) = self.withheld_at.as_mut().filter(|at| now >= **at + WITHHELD_PAUSE) {
            *at = now;
            out.push(Action::Fetch { dial: self.dial });
        }
    }

    pub fn heed_topology(&mut self, topology: impl FnOnce() -> Arc<Topology>) {
        if !self.is_single {
            self.classes.set_topology(topology());
        }
    }

    fn attach(&mut self, index: usize, found: Arc<Found>, out: &mut Outbox) {
        let (path, device) = (&mut self.dealer.paths[index], self.classes.paths[index].1.clone());
        path.is_attached = true;
        let far =
            FarNic { found, device, epoch: self.epoch, has_other_way: self.has_stream || !self.is_single };
        out.push(Action::Attach { place: path.place, dial: self.dial, far: FarEnd::Nic(far) });
    }

    fn ensure_attached(&mut self, index: usize, out: &mut Outbox) {
        if !self.dealer.paths[index].is_attached {
            self.attach(index, self.classes.found.clone(), out);
        }
    }

    /// The path is down until the next connection.
    pub fn take_refusal(&mut self, now: Instant, place: Place, dial: u64, why: Error, out: &mut Outbox) {
        if let Some(path) = self.dealer.find(place).filter(|path| path.is_attached && dial == self.dial) {
            out.command(place, Command::Detach(why.clone()));
            path.is_attached = false;
            path.set_outage(Some(Outage { why, refused_at: Some(now), retry_at: None }));
        }
    }

    /// Tells the dealer of the paths and classes that sorting has found.
    fn grow(&mut self, now: Instant, out: &mut Outbox) {
        for &(rail, _) in &self.classes.paths[self.dealer.paths.len()..] {
            let number = out.next_serial();
            self.dealer
                .paths
                .push(Path::new(now, Place { link: LinkId::Rail(rail), path: out.path_id(number) }));
        }
        self.dealer.ranks.extend_from_slice(&self.classes.ranks[self.dealer.ranks.len()..]);
    }

    fn class_of_any(&mut self, now: Instant, out: &mut Outbox) -> usize {
        let class = self.classes.class_of_any();
        self.grow(now, out);
        class
    }

    /// Comes before a job is sorted.
    fn begin_sorting(&mut self, now: Instant, out: &Outbox) {
        self.classes.forget_neighbours();
        self.classes
            .keep_to_rails(out.config.keeps_to_rails || self.witness.is_warned(now, &out.config.isolation));
    }

    pub fn has_refusals(&self) -> bool {
        !self.classes.refusals.is_empty()
    }

    /// The class of the job's first descriptor, and whether all have it.
    fn classify(&mut self, now: Instant, job: &Job, out: &Outbox) -> (usize, bool) {
        if self.is_single {
            return (0, true);
        }
        self.begin_sorting(now, out);
        let mut classes = job.descriptors.iter().map(|descriptor| self.classes.class_of(job, descriptor, 0));
        let first = classes.next().expect("a job has a descriptor");
        (first, classes.all(|class| class == first))
    }

    /// If the job is better packed: a path that suits it, with its rail and the peer's NIC.
    pub fn path_for_packing(
        &mut self,
        now: Instant,
        job: &Job,
        out: &mut Outbox,
    ) -> Option<(usize, &(usize, String))> {
        let beaten = out.config.packing.nics_beaten(job.op, &job.descriptors);
        // As in `submit`, one that has been on a rail needs a horizon from there.
        if beaten == 0 || !self.has_stream || job.routing.remote_binding.get().is_some() {
            return None;
        }
        // Staged memory waits for the target's default stream, which packed work does not.
        if self.staged.is_touched_by(job) {
            return None;
        }
        self.begin_sorting(now, out);
        let class = if self.is_single { 0 } else { self.classes.class_of(job, &job.descriptors[0], 0) };
        self.grow(now, out);
        self.probe_due(now, class, out);
        let path = self.dealer.usable(class).next()?;
        let is_better = self.dealer.usable(class).count() as u64 <= beaten && self.packable.holds(job);
        is_better.then(|| (path, &self.classes.paths[path]))
    }

    pub fn submit(&mut self, now: Instant, mut job: Tracked<Job>, out: &mut Outbox) -> Routed {
        // One that has been cut, or had a turn, gets to the stream only from a rail, which gives it its horizon.
        if job.job.routing.remote_binding.get().is_some() {
            if self.has_refusals() {
                job.job.routing.avoids |= self.classes.refusals.of_job(&job.job);
                job.job.routing.class = self.classes.class_of_whole(&job.job);
                self.grow(now, out);
            }
            return self.give(now, job, out);
        } else if self.staged.is_touched_by(&job.job) {
            (0..self.dealer.ranks.len()).for_each(|class| self.probe_due(now, class, out));
            return Routed::ForStream(job);
        }
        self.ask_after_withheld(now, out);
        let (class, is_uniform) = self.classify(now, &job.job, out);
        job.job.routing.class = class;
        self.grow(now, out);
        self.probe_due(now, class, out);
        if self.has_stream && is_uniform && self.dealer.is_cut_off(class) {
            self.note_fallback(class, out);
            out.rebalance_by(now + FIRST_LOOK);
            return Routed::ForStream(job);
        }
        let (bytes, min_bytes) =
            (if self.is_single { 0 } else { job.job.total_bytes() }, self.dealer.piece_min_bytes);
        if is_uniform && (bytes / 2 < min_bytes || self.dealer.paths.len() == 1) {
            return self.give(now, job, out);
        }
        let paths = self.dealer.usable(class).count().max(1);
        let share = (bytes / (paths as u64 * PIECES_PER_PATH)).clamp(min_bytes, min_bytes * PIECE_MINIMA_MAX);
        let pieces = split(job, share.max(bytes / PIECES_MAX), &mut self.classes);
        self.grow(now, out);
        if pieces.len() > paths {
            out.rebalance_by(now + FIRST_LOOK);
        }
        let routed = pieces.into_iter().map(|piece| self.give(now, piece, out));
        routed.fold(Routed::Dealt, |all, one| if matches!(one, Routed::Dealt) { all } else { one })
    }

    fn give(&mut self, now: Instant, mut job: Tracked<Job>, out: &mut Outbox) -> Routed {
        let class = job.job.routing.class;
        // Work from before the refusals has had its chance.
        let refusal =
            (!self.has_stream && self.dealer.is_cut_off(class)).then(|| self.dealer.refusal(class)).flatten();
        let is_refused = refusal.is_some_and(|(since, _)| job.job.submitted <= since);
        let Some(index) = (!is_refused).then(|| self.dealer.charge(now, &mut job.job)).flatten() else {
            let why = self.dealer.refusal(class).expect("each of its paths has met a refusal").1.clone();
            job.fail(&why, |_, _| true);
            return Routed::Refused(why);
        };
        self.ensure_attached(index, out);
        let path = &self.dealer.paths[index];
        out.command(path.place, Command::Submit(job));
        if path.outage.is_some() {
            out.rebalance_by(now + FIRST_LOOK);
        }
        Routed::Dealt
    }

    /// Says so once, if the class has no path.
    pub fn note_fallback(&mut self, class: usize, out: &mut Outbox) {
        if self.dealer.is_cut_off(class) && !std::mem::replace(&mut self.has_fallen_back, true) {
            let outage = self.dealer.paths[self.dealer.ranks[class][0][0]].outage.as_ref();
            out.report(Report::FellBack(outage.expect("the class is cut off").why.clone()));
        }
    }

    fn probe_due(&mut self, now: Instant, class: usize, out: &mut Outbox) {
        for path in self.dealer.take_due(now, class) {
            out.command(self.dealer.paths[path].place, Command::Probe);
        }
    }

    /// Probes every idle path that is not known to be down.
    pub fn doubt(&mut self, out: &mut Outbox) {
        for index in 0..self.dealer.paths.len() {
            if self.dealer.paths[index].outage.is_none() {
                self.probe(index, out);
            }
        }
    }

    pub fn probe(&mut self, index: usize, out: &mut Outbox) {
        self.ensure_attached(index, out);
        out.command(self.dealer.paths[index].place, Command::Probe);
    }

    /// Gives whether there is a backlog, and whether a path has gone down or come back since the last call.
    pub fn rebalance(&mut self, now: Instant, out: &mut Outbox) -> (bool, bool) {
        let has_stream = self.has_stream;
        let has_backlog = self.dealer.rebalance(now, out, |dealer, class| match dealer.refusal(class) {
            _ if has_stream => Evacuation::TakeForStream,
            Some((since, _)) => Evacuation::TakeUntil(since),
            None => Evacuation::Stay,
        });
        let paths_down = self.dealer.paths.iter().filter(|path| path.outage.is_some()).count();
        let before = std::mem::replace(&mut self.paths_down, paths_down);
        // Finding out one path after another, half a second each, could outlast the deadline.
        if paths_down > before.max(1) {
            self.doubt(out);
        }
        if paths_down + before > 0 {
            self.look_for_isolation(now, out);
        }
        let mut classes = 0..self.dealer.ranks.len();
        classes.clone().for_each(|class| self.probe_due(now, class, out));
        let is_back = self.has_fallen_back
            && classes.all(|class| !self.dealer.is_cut_off(class) || self.classes.is_outgrown(class));
        if is_back {
            self.has_fallen_back = false;
            out.report(Report::BackOnRdma);
        }
        (has_backlog, is_back || paths_down != before)
    }

    /// Tells the other peers if a path across two rails is silent, while the paths along both work.
    fn look_for_isolation(&mut self, now: Instant, out: &mut Outbox) {
        let (classes, paths) = (&self.classes, &self.dealer.paths);
        let is_silent =
            |path: usize| paths[path].outage.as_ref().is_some_and(|outage| outage.refused_at.is_none());
        let working = |wanted: &dyn Fn(&(usize, String)) -> bool| {
            (0..paths.len()).find(|&path| {
                paths[path].outage.is_none() && classes.is_along_rail(path) && wanted(&classes.paths[path])
            })
        };
        let rails = (0..paths.len())
            .filter(|&path| is_silent(path) && !classes.is_along_rail(path))
            .find_map(|path| {
                let (near, far) = &classes.paths[path];
                Some([working(&|other| other.0 == *near)?, working(&|other| other.1 == *far)?])
            });
        let was_known = out.config.isolation.holds(now);
        if let Some(proved_at) = self.witness.testify(now, rails.is_some(), &out.config.isolation) {
            out.rebalance_by(proved_at);
        } else if !was_known && out.config.isolation.holds(now) && !out.config.keeps_to_rails {
            out.report(Report::RailsAreIsolated);
        }
        // A path that has never been tried, or not of late, only seems to work.
        if std::mem::replace(&mut self.rails_in_evidence, rails) != rails {
            rails.into_iter().flatten().for_each(|path| self.probe(path, out));
        }
    }

    /// Calls back the jobs that were dealt before their memory was known to be staged, or refused by their far NIC.
    /// One that is on a NIC that it was to avoid has no other, and takes the stream.
    pub fn recall_staged(&mut self, out: &mut Outbox) {
        if self.staged.is_empty() && !self.has_refusals() {
            return;
        }
        let devices = &self.classes.found.metadata.devices;
        for (path, (_, far)) in
            self.dealer.paths.iter_mut().zip(&self.classes.paths).filter(|(path, _)| path.has_work())
        {
            let (staged, refusals) = (self.staged.clone(), self.classes.refusals.clone());
            let far = devices.iter().position(|device| device.name == *far).map_or(0, only_nic);
            path.recall(out, move |Tracked { job, .. }| match refusals.of_job(job) & far != 0 {
                _ if staged.is_touched_by(job) => Pick::TakeForStream,
                true if job.routing.avoids & far != 0 => Pick::TakeForStream,
                true => Pick::Take,
                false => Pick::Leave,
            });
        }
    }

    /// The rails and the peer's NICs that a stream over RDMA may use.
    pub fn ring_paths(&mut self, now: Instant, out: &mut Outbox) -> Vec<(usize, String)> {
        let class = self.class_of_any(now, out);
        self.note_fallback(class, out);
        self.dealer.usable(class).map(|path| self.classes.paths[path].clone()).collect()
    }
}
