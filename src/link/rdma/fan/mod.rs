//! All the paths from this engine's NICs to one peer's, and the dealing of that peer's work to them.
//!
//! No I/O and no clock. Work always lies in some rail's flow, so deadlines, turns and withdrawals
//! need nothing from here. The owner calls `submit` with new jobs, and `steer` whenever the fan has
//! called for its steward, and again after each pause that `steer` asks for. No withdrawal may
//! overlap `steer`, which holds jobs in its hands.

mod classes;
mod steering;

use std::sync::Arc;
use std::time::{Duration, Instant};

use classes::Classes;

use super::path::PathKey;
use super::rail::Rail;
use super::watch::Watch;
use crate::base::counters::{Counter, Counters, Held};
use crate::base::error::{Error, Result};
use crate::base::metrics::{Choice, LinkKind};
use crate::base::promise::Promise;
use crate::directory::Found;
use crate::flow::{PathId, Tracked};
use crate::link::job::Job;
use crate::link::spread::{Gauge, Outage, Reading, Sorting, piece_bytes, soonest, split};
use crate::wire::topology::Topology;

/// An engine's rails.
pub trait Rails {
    fn names(&self) -> Vec<String>;
    fn topology(&self) -> Arc<Topology>;
    /// Fails only if the rail has stopped.
    fn with<T>(&self, rail: usize, change: impl FnOnce(&mut Rail) -> T) -> Result<T>;
}

/// What stays the same for a fan's life.
pub struct Terms {
    /// As in its jobs.
    pub peer: u64,
    /// Whether the Weir stream can take work that no path can.
    pub has_stream: bool,
    pub piece_min_bytes: u64,
    /// Any number that differs between QPs of engines.
    pub turn: usize,
    pub counters: Counters,
}

/// What a connection to the peer has shown.
#[derive(Clone, Copy)]
pub struct Connection<'a> {
    pub found: &'a Found,
    pub epoch: u64,
    /// Set if the peer is found to have gone.
    pub alarm: &'a Promise<Error>,
}

pub struct Fan {
    terms: Terms,
    classes: Classes,
    /// As `classes.paths`. A path is attached at its first use.
    lanes: Vec<Option<Lane>>,
    /// As `lanes`, at the start of the present call, with what it has dealt since.
    readings: Vec<Reading>,
    /// The path that was attached first. Work that no path suits can always wait there.
    home: usize,
    epoch: u64,
    alarm: Promise<Error>,
    watch: Arc<Watch>,
    /// With one NIC on each side there is nothing to choose.
    is_single: bool,
    /// Counts the peer while some of its work has no path.
    on_stream: Option<Held>,
    /// At the steward's last look.
    paths_down: usize,
    pause: Duration,
}

struct Lane {
    /// `None` if the rail would not take the path.
    id: Option<PathId>,
    gauge: Arc<Gauge>,
    /// Of the work that it has been dealt since it was last empty.
    classes: Vec<usize>,
}

pub enum Submitted {
    /// This rail has the job, or its first piece.
    Rail(usize),
    /// No path works, so the job is for the stream.
    Stream(Box<Tracked<Job>>),
}

impl Fan {
    pub fn new(
        rails: &impl Rails,
        terms: Terms,
        connection: Connection,
        call_steward: Box<dyn Fn() + Send + Sync>,
    ) -> Result<Self> {
        let (Connection { found, epoch, alarm }, nics) = (connection, rails.names());
        let is_single = nics.len() == 1 && found.metadata.devices.len() == 1;
        let kept = if is_single { found.without_buffers() } else { found.clone() };
        let mut classes = Classes::new(nics, rails.topology(), kept, terms.turn);
        let class = classes.class_of_any();
        let mut fan = Self {
            terms,
            lanes: classes.paths.iter().map(|_| None).collect(),
            readings: Vec::new(),
            home: classes.ranks[class][0][0],
            classes,
            epoch,
            alarm: alarm.clone(),
            watch: Arc::new(Watch::new(call_steward, !is_single)),
            is_single,
            on_stream: None,
            paths_down: 0,
            pause: Duration::ZERO,
        };
        fan.attach(rails, fan.home, Some(found)).map(|()| fan)
    }

    /// Takes a new connection to the same start of the peer.
    pub fn renew(
        &mut self,
        rails: &impl Rails,
        Connection { found, epoch, alarm }: Connection,
    ) -> Result<()> {
        (self.epoch, self.alarm) = (epoch, alarm.clone());
        self.watch.tell(found);
        for path in 0..self.lanes.len() {
            if self.lanes[path].take_if(|lane| lane.id.is_none()).is_none() && self.lanes[path].is_some() {
                self.attach(rails, path, Some(found))?;
            }
        }
        Ok(())
    }

    /// `fresh` is from the connection that has just shown the epoch.
    fn attach(&mut self, rails: &impl Rails, path: usize, fresh: Option<&Found>) -> Result<()> {
        let ((rail, device), found) = (&self.classes.paths[path], fresh.unwrap_or(&self.classes.found));
        let key = PathKey::new(&found.metadata, device);
        let (id, gauge) = rails.with(*rail, |rail| {
            // `take_over` keeps the writes of an earlier epoch out.
            let epoch = if fresh.is_some() { self.epoch } else { rail.epoch_of(&key).max(self.epoch) };
            let lane = rail.attach(key, found, epoch, &self.alarm)?;
            let has_no_other_way = self.is_single && !self.terms.has_stream;
            Ok((lane, if has_no_other_way { Arc::default() } else { rail.watch(lane, &self.watch) }))
        })??;
        let classes = self.lanes[path].take().map_or(Vec::new(), |lane| lane.classes);
        self.lanes[path] = Some(Lane { id: Some(id), gauge, classes });
        Ok(())
    }

    /// A path that cannot be attached is down until the next connection.
    fn ensure_attached(&mut self, rails: &impl Rails, now: Instant, path: usize) {
        if self.lanes[path].is_some() {
            return;
        } else if let Err(why) = self.attach(rails, path, None) {
            let gauge = Arc::<Gauge>::default();
            gauge.set_outage(Some(Outage { why, refused_at: Some(now), retry_at: None }));
            self.lanes[path] = Some(Lane { id: None, gauge, classes: Vec::new() });
        }
        self.readings[path] = self.lanes[path].as_ref().expect("it was just set").gauge.read(now);
    }

    fn lane_id(&self, path: usize) -> Option<PathId> {
        self.lanes[path].as_ref()?.id
    }

    /// Each rail and lane that can hold the peer's work.
    pub fn lanes(&self) -> impl Iterator<Item = (usize, PathId)> {
        (0..self.lanes.len()).filter_map(|path| Some((self.classes.paths[path].0, self.lane_id(path)?)))
    }

    fn read_gauges(&mut self, now: Instant) {
        self.lanes.resize_with(self.classes.paths.len(), || None);
        self.readings.clear();
        let read = |lane: &Option<Lane>| lane.as_ref().map(|lane| lane.gauge.read(now)).unwrap_or_default();
        self.readings.extend(self.lanes.iter().map(read));
    }

    /// The paths of the class's best rank that has any which are not down.
    fn usable(&self, class: usize) -> impl Iterator<Item = (usize, &Reading)> + Clone {
        let is_up = |path: &&usize| self.readings[**path].outage.is_none();
        let rank = self.classes.ranks[class].iter().find(|rank| rank.iter().any(|path| is_up(&path)));
        rank.into_iter().flatten().filter(is_up).map(|&path| (path, &self.readings[path]))
    }

    fn is_cut_off(&self, class: usize) -> bool {
        self.usable(class).next().is_none()
    }

    /// Those that are down, that the class would use if they were not, and whose pause is over.
    fn due_for_probe(&self, now: Instant, class: usize) -> impl Iterator<Item = usize> {
        let ranks = &self.classes.ranks[class];
        let in_use =
            ranks.iter().position(|rank| rank.iter().any(|&path| self.readings[path].outage.is_none()));
        ranks[..in_use.map_or(ranks.len(), |rank| rank + 1)].iter().flatten().copied().filter(move |&path| {
            self.readings[path].outage.as_ref().and_then(|outage| outage.retry_at).is_some_and(|at| at <= now)
        })
    }

    /// Never waits for the peer.
    pub fn submit(&mut self, rails: &impl Rails, now: Instant, job: Tracked<Job>) -> Submitted {
        let (class, is_uniform) = self.classify(rails, &job.job);
        self.read_gauges(now);
        if self.due_for_probe(now, class).next().is_some() {
            self.watch.call();
        }
        // A job that has been on a lane before must get its horizon there.
        if self.terms.has_stream
            && is_uniform
            && self.is_cut_off(class)
            && job.job.remote_binding.get().is_none()
        {
            self.note_fallback(class);
            self.watch.call();
            return Submitted::Stream(Box::new(job));
        }
        let (bytes, min_bytes) = (job.job.total_bytes(), self.terms.piece_min_bytes);
        let is_large = bytes / 2 >= min_bytes && self.classes.paths.len() > 1;
        if job.is_untouched() && (is_large || !is_uniform) {
            let piece_bytes = piece_bytes(bytes, self.usable(class).count().max(1), min_bytes);
            let pieces = split(job, piece_bytes, &mut self.classes);
            self.read_gauges(now);
            let dealt = self.deal(rails, now, pieces);
            if dealt.len() > 1 {
                self.watch.call();
            }
            return Submitted::Rail(self.classes.paths[dealt[0]].0);
        }
        let (path, job) = self.assign(rails, now, class, job);
        self.hand_over(rails, path, [job]);
        Submitted::Rail(self.classes.paths[path].0)
    }

    /// The class of the job's first descriptor, and whether all have it.
    fn classify(&mut self, rails: &impl Rails, job: &Job) -> (usize, bool) {
        if self.is_single {
            return (0, true);
        }
        self.watch.take_news().into_iter().for_each(|found| self.classes.set_peer(found));
        self.classes.set_topology(rails.topology());
        let mut classes = job.descriptors.iter().map(|descriptor| self.classes.class_of(job, descriptor, 0));
        let first = classes.next().expect("a job has a descriptor");
        (first, classes.all(|class| class == first))
    }

    /// Gives the path that each job went to.
    fn deal(&mut self, rails: &impl Rails, now: Instant, jobs: Vec<(usize, Tracked<Job>)>) -> Vec<usize> {
        let (mut hands, mut dealt): (Vec<_>, _) =
            (self.lanes.iter().map(|_| Vec::new()).collect(), Vec::new());
        for (class, job) in jobs {
            let (path, job) = self.assign(rails, now, class, job);
            hands[path].push(job);
            dealt.push(path);
        }
        for (path, hand) in hands.into_iter().enumerate().filter(|(_, hand)| !hand.is_empty()) {
            self.hand_over(rails, path, hand);
        }
        dealt
    }

    /// Chooses an attached path, and charges the job to it.
    fn assign(
        &mut self,
        rails: &impl Rails,
        now: Instant,
        class: usize,
        mut job: Tracked<Job>,
    ) -> (usize, Tracked<Job>) {
        let bytes = if self.is_single { 1 } else { job.job.total_bytes() };
        let path = loop {
            match soonest(self.usable(class), bytes) {
                Some(path) if self.lanes[path].is_none() => self.ensure_attached(rails, now, path),
                Some(path) => break path,
                None => {
                    let mut own = self.classes.ranks[class].iter().flatten().copied();
                    break own.find(|&path| self.lane_id(path).is_some()).unwrap_or(self.home);
                }
            }
        };
        let (lane, reading) = (self.lanes[path].as_mut().expect("it is attached"), &mut self.readings[path]);
        if reading.queued_bytes == 0 {
            lane.classes.clear();
        }
        lane.classes.extend((!lane.classes.contains(&class)).then_some(class));
        reading.queued_bytes = reading.queued_bytes.saturating_add(bytes);
        job.job.ticket = Some(lane.gauge.admit(bytes, class, bytes >= self.terms.piece_min_bytes));
        (path, job)
    }

    fn hand_over(&self, rails: &impl Rails, path: usize, jobs: impl IntoIterator<Item = Tracked<Job>>) {
        let (lane, mut jobs) = (self.lane_id(path).expect("the path is attached"), jobs.into_iter());
        if let Err(why) =
            rails.with(self.classes.paths[path].0, |rail| rail.take_over(lane, self.epoch, &mut jobs))
        {
            jobs.for_each(|mut job| job.abandon(&why, |_, _| true));
        }
        // If the path has gone down since it was read, it has called the steward itself.
        if self.readings[path].outage.is_some() {
            self.watch.call();
        }
    }

    fn note_fallback(&mut self, class: usize) {
        if self.on_stream.is_none() {
            let outage = self.readings[self.classes.ranks[class][0][0]].outage.as_ref();
            let why = &outage.expect("the class is cut off").why;
            log::warn!("using TCP to {}, because no RDMA path works: {why}", self.classes.found.name);
            self.note_choice(LinkKind::Tcp, format!("no RDMA path works: {why}"));
            self.terms.counters.add(Counter::RdmaTcpFallbacks, 1);
            self.on_stream = Some(self.terms.counters.hold(Counter::RdmaPeersOnTcp));
        }
    }

    pub fn has_fallen_back(&self) -> bool {
        self.on_stream.is_some()
    }

    fn note_choice(&self, link: LinkKind, why: String) {
        let meters = self.terms.counters.metrics().peer(&self.classes.found.name);
        meters.note_choice(Choice { link, is_stock: false, why });
    }

    /// The rail and the peer's NIC for a stream over RDMA, unless every path is down.
    pub fn ring_path(&mut self, now: Instant) -> Option<(usize, String)> {
        let class = self.classes.class_of_any();
        self.read_gauges(now);
        let path = self.usable(class).next().map(|(path, _)| self.classes.paths[path].clone());
        path.or_else(|| {
            self.note_fallback(class);
            None
        })
    }
}
