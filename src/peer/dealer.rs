//! Dealing jobs to paths, whatever carries them, and calling work back from those that are down or slow.

use std::sync::Arc;
use std::time::Instant;

use super::messages::{Action, Place};
use super::outbox::Outbox;
use crate::base::error::Error;
use crate::flow::Tracked;
use crate::link::job::Job;
use crate::link::load::PathLoad;
use crate::link::path::{Outage, Pick};

/// Places among the paths: those to use, then those to use if none of them works, and so on.
pub type Ranks = Vec<Vec<usize>>;

pub struct Dealer {
    /// It only grows.
    pub paths: Vec<Path>,
    /// By class. The jobs of one class suit the same paths.
    pub ranks: Vec<Ranks>,
    pub piece_min_bytes: u64,
}

pub struct Path {
    pub place: Place,
    load: Arc<PathLoad>,
    pub outage: Option<Outage>,
    /// Whether its link has it, so that work can wait there even while it is down.
    pub is_attached: bool,
    /// Of the work that it has been dealt since it was last empty.
    classes: Vec<usize>,
    /// Its link has yet to answer a call for its unsent jobs.
    pub is_recalling: bool,
}

/// What is to become of a class's jobs on a path that is down.
#[derive(Clone, Copy)]
pub enum Evacuation {
    Stay,
    Take,
    /// Those that were submitted by then.
    TakeUntil(Instant),
    TakeForStream,
}

impl Path {
    pub fn new(now: Instant, place: Place) -> Self {
        let (outage, is_attached, classes, is_recalling) = Default::default();
        Self { place, load: PathLoad::new(now), outage, is_attached, classes, is_recalling }
    }

    pub fn has_work(&self) -> bool {
        self.load.queued_bytes() > 0
    }

    pub fn set_outage(&mut self, outage: Option<Outage>) {
        self.load.forget_rate();
        self.outage = outage;
    }

    /// Asks for those of this peer's jobs that `pick` wants. Two names for one engine share an RDMA path.
    pub fn recall(&mut self, out: &mut Outbox, pick: impl Fn(&Tracked<Job>) -> Pick + Send + 'static) {
        let peer = out.config.peer;
        let pick = move |job: &Tracked<Job>| if job.job.peer == peer { pick(job) } else { Pick::Leave };
        self.is_recalling = true;
        out.push(Action::TakeUnsent(self.place, Box::new(pick)));
    }
}

impl Dealer {
    /// Of one path, and one class.
    pub fn new(path: Path, piece_min_bytes: u64) -> Self {
        Self { paths: vec![path], ranks: vec![vec![vec![0]]], piece_min_bytes }
    }

    pub fn find(&mut self, place: Place) -> Option<&mut Path> {
        self.paths.iter_mut().find(|path| path.place == place)
    }

    pub fn has_work(&self) -> bool {
        self.paths.iter().any(Path::has_work)
    }

    /// The paths of the class's best rank that has any which are not down.
    pub fn usable(&self, class: usize) -> impl Iterator<Item = usize> + Clone {
        let is_up = |&path: &usize| self.paths[path].outage.is_none();
        self.ranks[class]
            .iter()
            .find(|rank| rank.iter().any(is_up))
            .into_iter()
            .flatten()
            .copied()
            .filter(is_up)
    }

    pub fn is_cut_off(&self, class: usize) -> bool {
        self.usable(class).next().is_none()
    }

    /// The paths that are down, that the class would use if they were not, and whose pause is over. They count as
    /// being tried from now on.
    pub fn take_due(&mut self, now: Instant, class: usize) -> Vec<usize> {
        let (ranks, paths) = (&self.ranks[class], &mut self.paths);
        let in_use = ranks.iter().position(|rank| rank.iter().any(|&path| paths[path].outage.is_none()));
        let take = |&path: &usize| {
            paths[path].outage.as_mut().and_then(|outage| outage.retry_at.take_if(|at| *at <= now)).is_some()
        };
        ranks[..in_use.map_or(ranks.len(), |rank| rank + 1)].iter().flatten().copied().filter(take).collect()
    }

    /// How long each usable path would take over its queue and `bytes` more, in a unit common to them. A path
    /// that has not been measured counts as the fastest, so that it gets work and is.
    fn drain_times(&self, now: Instant, class: usize, bytes: u64) -> impl Iterator<Item = (usize, f64)> {
        let rate = move |path: usize| self.paths[path].load.bytes_per_second(now);
        let fastest = self.usable(class).filter_map(rate).fold(1.0, f64::max);
        self.usable(class).map(move |path| {
            (
                path,
                (self.paths[path].load.queued_bytes() as f64 + bytes as f64) / rate(path).unwrap_or(fastest),
            )
        })
    }

    /// Charges the job to the path that would finish it first, or else to one where it can wait. `None` if there is
    /// not even that.
    pub fn charge(&mut self, now: Instant, job: &mut Job) -> Option<usize> {
        let class = job.routing.class;
        let (bytes, soonest) = match self.paths.len() {
            1 => (1, self.usable(class).next()),
            _ => {
                let bytes = job.total_bytes();
                let times = self.drain_times(now, class, bytes);
                (bytes, times.min_by(|one, other| one.1.total_cmp(&other.1)).map(|(path, _)| path))
            }
        };
        let mut waiting_places = self.ranks[class].iter().flatten().copied().chain(0..self.paths.len());
        let index = soonest.or_else(|| waiting_places.find(|&path| self.paths[path].is_attached))?;
        let path = &mut self.paths[index];
        if !path.has_work() {
            path.classes.clear();
        }
        path.classes.extend((!path.classes.contains(&class)).then_some(class));
        job.routing.ticket = Some(path.load.admit(bytes, bytes >= self.piece_min_bytes));
        Some(index)
    }

    /// The earliest of the last refusals that the class's paths have met, if each has met one.
    pub fn refusal(&self, class: usize) -> Option<(Instant, &Error)> {
        let refusals = self.ranks[class].iter().flatten().map(|&path| {
            let outage = self.paths[path].outage.as_ref()?;
            Some((outage.refused_at?, &outage.why))
        });
        refusals.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(|refusal| refusal.0)
    }

    /// Whether some of the path's work belongs on a better rank, or on a path with half as much to do.
    fn is_overloaded(&self, now: Instant, path: usize) -> bool {
        self.paths[path].classes.iter().any(|&class| {
            let times = || self.drain_times(now, class, self.piece_min_bytes);
            let own = times().find(|time| time.0 == path);
            own.is_none_or(|(_, own)| times().any(|(_, other)| 2.0 * other < own))
        })
    }

    /// Calls back the work that would be better off elsewhere. `stranded` decides for a class with no usable path.
    /// Gives whether there is a backlog, which is worth another look soon.
    pub fn rebalance(
        &mut self,
        now: Instant,
        out: &mut Outbox,
        stranded: impl Fn(&Self, usize) -> Evacuation,
    ) -> bool {
        let mut has_backlog = false;
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            let is_stuck = path.outage.is_some() && path.has_work();
            let has_queue = path.load.queued_bytes() / 2 >= self.piece_min_bytes && self.paths.len() > 1;
            has_backlog |= is_stuck || has_queue;
            if path.is_recalling {
                continue;
            } else if is_stuck {
                let plan =
                    |class| if self.is_cut_off(class) { stranded(self, class) } else { Evacuation::Take };
                let plans: Vec<_> = (0..self.ranks.len()).map(plan).collect();
                self.paths[index].recall(out, move |job| match plans.get(job.job.routing.class) {
                    Some(Evacuation::Take) => Pick::Take,
                    Some(&Evacuation::TakeUntil(until)) if job.job.submitted <= until => Pick::Take,
                    Some(Evacuation::TakeForStream) => Pick::TakeForStream,
                    _ => Pick::Leave,
                });
            } else if has_queue && self.is_overloaded(now, index) {
                self.paths[index]
                    .recall(out, |job| if job.is_untouched() { Pick::Take } else { Pick::Leave });
            }
        }
        has_backlog
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::link::load::RATE_LIFE;
    use crate::peer::LinkId;

    /// How many of 120 pieces each path gets.
    fn deal(dealer: &Dealer, now: Instant) -> [usize; 3] {
        let (mut counts, mut tickets) = ([0; 3], Vec::new());
        for _ in 0..120 {
            let (path, _) =
                dealer.drain_times(now, 0, 1000).min_by(|one, other| one.1.total_cmp(&other.1)).unwrap();
            tickets.push(dealer.paths[path].load.admit(1000, true));
            counts[path] += 1;
        }
        counts
    }

    #[test]
    fn paths_get_work_as_they_drain_it_until_their_rates_are_old() {
        let began = Instant::now();
        let paths = (0..3).map(|path| Path::new(began, Place { link: LinkId::Local, path })).collect();
        let dealer = Dealer { paths, ranks: vec![vec![vec![0, 1, 2]]], piece_min_bytes: 1 };
        assert_eq!(deal(&dealer, began), [40, 40, 40]);
        let (now, load) = (began + Duration::from_millis(1), |path: usize| &dealer.paths[path].load);
        load(0).admit(1, true).note_drained(1000, began, now);
        load(1).admit(1, true).note_drained(7000, began, now);
        load(2).admit(1, false).note_drained(1, began, now);
        assert_eq!(deal(&dealer, now), [8, 56, 56]);
        assert_eq!(deal(&dealer, now + RATE_LIFE), [40, 40, 40]);
        let _load = load(0).admit(30_000, true);
        assert_eq!(deal(&dealer, now + RATE_LIFE), [20, 50, 50]);
    }
}
