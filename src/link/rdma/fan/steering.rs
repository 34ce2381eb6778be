//! Moving work off paths that are down or slow, and probing those that may be back.

use std::time::{Duration, Instant};

use super::{Fan, Rails};
use crate::base::error::{Error, ErrorKind};
use crate::base::metrics::LinkKind;
use crate::flow::Tracked;
use crate::link::job::Job;
use crate::link::spread::drain_times;

/// Between the steward's looks at a fan with a backlog. It doubles while nothing needs moving.
const PAUSE_MIN: Duration = Duration::from_millis(1);
const PAUSE_MAX: Duration = Duration::from_millis(32);

#[derive(Default)]
pub struct Steered {
    /// Jobs that no path can take, and of which nothing can still land.
    pub for_stream: Vec<Tracked<Job>>,
    /// A path has gone down or come back, so work on the stream may have a better way.
    pub has_changed: bool,
    /// When to call `steer` again.
    pub pause: Option<Duration>,
}

fn class_of(job: &Tracked<Job>) -> usize {
    job.job.ticket.as_ref().expect("a job on a fan's lane has a ticket").class
}

impl Fan {
    pub fn steer(&mut self, rails: &impl Rails, now: Instant) -> Steered {
        self.watch.arrive();
        self.read_gauges(now);
        let mut steered = Steered::default();
        let (mut has_moved, mut has_backlog) = (false, false);
        for path in 0..self.lanes.len() {
            let (queued_bytes, is_down) =
                (self.readings[path].queued_bytes, self.readings[path].outage.is_some());
            let has_queue = queued_bytes / 2 >= self.terms.piece_min_bytes && !self.is_single;
            if is_down && queued_bytes > 0 {
                has_moved |= self.evacuate(rails, now, path, &mut steered.for_stream);
            } else if has_queue && self.is_overloaded(path) {
                has_moved |= self.deal_again(rails, now, path, |job| job.is_untouched());
            }
            has_backlog |= has_queue || is_down && queued_bytes > 0;
        }
        let paths_down = self.readings.iter().filter(|reading| reading.outage.is_some()).count();
        let before = std::mem::replace(&mut self.paths_down, paths_down);
        steered.has_changed = paths_down != before;
        // Finding out one path after another, half a second each, could outlast the deadline.
        if paths_down > before.max(1) {
            self.doubt(rails, now);
        }
        self.probe_due(rails, now);
        if self.on_stream.is_some() && (0..self.classes.ranks.len()).all(|class| !self.is_cut_off(class)) {
            log::warn!("using RDMA to {} again", self.classes.found.name);
            self.note_choice(LinkKind::Rdma, "an RDMA path works again".into());
            (self.on_stream, steered.has_changed) = (None, true);
        }
        self.pause = if has_moved || !has_backlog { Duration::ZERO } else { self.pause };
        self.pause = (2 * self.pause).clamp(PAUSE_MIN, PAUSE_MAX);
        steered.pause = (has_backlog && self.watch.book()).then_some(self.pause);
        steered
    }

    /// A pause for a steward that `steer` has let go, while the stream has work: paths are probed meanwhile.
    pub fn linger(&self) -> Option<Duration> {
        (self.on_stream.is_some() && self.watch.book()).then_some(PAUSE_MAX)
    }

    /// Whether some of its work belongs on a better rank, or on a path with half as much to do.
    fn is_overloaded(&self, path: usize) -> bool {
        self.lanes[path].iter().flat_map(|lane| &lane.classes).any(|&class| {
            let times = || drain_times(self.usable(class), self.terms.piece_min_bytes);
            let own = times().find(|time| time.0 == path);
            own.is_none_or(|(_, own)| times().any(|(_, other)| 2.0 * other < own))
        })
    }

    /// Gives whether any of the chosen jobs went to another path.
    fn deal_again(
        &mut self,
        rails: &impl Rails,
        now: Instant,
        path: usize,
        chosen: impl Fn(&Tracked<Job>) -> bool,
    ) -> bool {
        let Some(lane) = self.lane_id(path) else { return false };
        // Two names for one engine share its lanes.
        let is_chosen = |job: &Tracked<Job>| job.job.peer == self.terms.peer && chosen(job);
        let taken = rails.with(self.classes.paths[path].0, |rail| rail.give_away(lane, is_chosen));
        let mut jobs: Vec<_> = taken.into_iter().flatten().map(|job| (class_of(&job), job)).collect();
        jobs.iter_mut().for_each(|(_, job)| job.job.ticket = None);
        self.read_gauges(now);
        self.deal(rails, now, jobs).iter().any(|&other| other != path)
    }

    /// Gives whether any work has left.
    fn evacuate(
        &mut self,
        rails: &impl Rails,
        now: Instant,
        path: usize,
        for_stream: &mut Vec<Tracked<Job>>,
    ) -> bool {
        let Some(lane) = self.lane_id(path) else { return false };
        let is_cut_off: Vec<_> = (0..self.classes.ranks.len()).map(|class| self.is_cut_off(class)).collect();
        let has_moved = self.deal_again(rails, now, path, |job| !is_cut_off[class_of(job)]);
        let (rail, peer, before) = (self.classes.paths[path].0, self.terms.peer, for_stream.len());
        for class in (0..is_cut_off.len()).filter(|&class| is_cut_off[class]) {
            let is_stranded = |job: &Tracked<Job>| job.job.peer == peer && class_of(job) == class;
            if self.terms.has_stream {
                let jobs =
                    rails.with(rail, |rail| rail.give_to_stream(now, lane, is_stranded)).unwrap_or_default();
                if !jobs.is_empty() && self.is_cut_off(class) {
                    self.note_fallback(class);
                }
                for_stream.extend(jobs);
            } else if let Some((since, why)) = self.refused_on_every_path(class) {
                let is_refused = |job: &Tracked<Job>| is_stranded(job) && job.job.submitted <= since;
                for mut job in rails.with(rail, |rail| rail.give_away(lane, is_refused)).into_iter().flatten()
                {
                    job.fail(&why, |_, _| true);
                    // It may have restarted with other NICs.
                    self.alarm.set(why.with_kind(ErrorKind::PeerLost));
                }
            }
        }
        has_moved || for_stream.len() > before
    }

    /// Takes the chosen jobs off every path, as far as nothing of them can still land, and gives each its horizon.
    pub fn give_to_stream(
        &self,
        rails: &impl Rails,
        now: Instant,
        chosen: impl Fn(&Tracked<Job>) -> bool,
    ) -> Vec<Tracked<Job>> {
        // Two names for one engine share its lanes.
        let is_chosen =
            |job: &Tracked<Job>| job.job.peer == self.terms.peer && job.is_settled() && chosen(job);
        let take = |(rail, lane)| rails.with(rail, |rail| rail.give_to_stream(now, lane, is_chosen));
        self.lanes().flat_map(take).flatten().collect()
    }

    /// The earliest of the paths' last refusals, if each has met one. Work from before has had its chance.
    fn refused_on_every_path(&self, class: usize) -> Option<(Instant, Error)> {
        let refusal = |&path: &usize| {
            let outage = self.readings[path].outage.as_ref()?;
            Some((outage.refused_at?, outage.why.clone()))
        };
        let attached =
            self.classes.ranks[class].iter().flatten().filter(|&&path| self.lane_id(path).is_some());
        attached.map(refusal).collect::<Option<Vec<_>>>()?.into_iter().min_by_key(|refusal| refusal.0)
    }

    fn probe_due(&self, rails: &impl Rails, now: Instant) {
        let mut due: Vec<_> =
            (0..self.classes.ranks.len()).flat_map(|class| self.due_for_probe(now, class)).collect();
        due.sort_unstable();
        due.dedup();
        due.into_iter().for_each(|path| self.probe(rails, path));
    }

    /// Probes every idle path that is not known to be down.
    pub fn doubt(&mut self, rails: &impl Rails, now: Instant) {
        self.read_gauges(now);
        for path in 0..self.lanes.len() {
            self.ensure_attached(rails, now, path);
            if self.readings[path].outage.is_none() {
                self.probe(rails, path);
            }
        }
    }

    /// For work that passes the fan by: it too has paths probed that are down.
    pub fn nudge(&mut self, now: Instant) {
        self.read_gauges(now);
        if (0..self.classes.ranks.len()).any(|class| self.due_for_probe(now, class).next().is_some()) {
            self.watch.call();
        }
    }

    fn probe(&self, rails: &impl Rails, path: usize) {
        if let Some(lane) = self.lane_id(path) {
            let _ = rails.with(self.classes.paths[path].0, |rail| rail.probe(lane));
        }
    }
}
