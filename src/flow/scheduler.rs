//! The paths of one link, their turns, and the calls by which the link drives them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::credits::{Credits, Gauges, Limits, Spare};
use super::path::Path;
use super::progress::{Standing, Tracked};
use super::ticker::Ticker;
use super::{Burst, Cut, Job, Outcome, PathId, Scope, Slice, Turn};
use crate::base::counters::Counters;
use crate::base::error::Error;
use crate::base::metrics::{LinkKind, LinkMetrics};

pub struct Flow<J: Job> {
    credits: Credits,
    timeout: Duration,
    paths: BTreeMap<PathId, Path<J>>,
    /// Paths that may be able to post, in the order of their turns.
    ready: VecDeque<PathId>,
    jobs: usize,
    last_job: u64,
    pub(super) ticker: Ticker,
    /// What carries the paths that are not in `link_metrics_by_path`.
    link_metrics: Arc<LinkMetrics>,
    link_metrics_by_path: BTreeMap<PathId, Arc<LinkMetrics>>,
    /// The latest time that the link has told.
    clock: Option<Instant>,
    checks_elsewhere: bool,
    /// Paths with something for `take_moved`.
    with_moved: BTreeSet<PathId>,
}

impl<J: Job> Flow<J> {
    pub fn new(limits: Limits, timeout: Duration, counters: Counters, gauges: Gauges) -> Self {
        let link_metrics = counters.metrics().link_metrics(None, None);
        let credits = Credits::new(limits, counters, gauges);
        let (paths, ready, link_metrics_by_path, clock) = Default::default();
        Self {
            credits,
            timeout,
            paths,
            ready,
            jobs: 0,
            last_job: 0,
            ticker: Ticker::default(),
            link_metrics,
            link_metrics_by_path,
            clock,
            checks_elsewhere: false,
            with_moved: BTreeSet::new(),
        }
    }

    /// Names the link, and the NIC, under which the metrics count this flow's work.
    #[must_use]
    pub fn over(mut self, link: LinkKind, nic: Option<&str>) -> Self {
        self.link_metrics = self.credits.counters.metrics().link_metrics(Some(link), nic);
        self
    }

    /// For a link that makes no checks. It hands on the jobs that `take_moved` gives.
    #[must_use]
    pub fn checking_elsewhere(mut self) -> Self {
        self.checks_elsewhere = true;
        self
    }

    /// As `over`, for one path. `None` forgets it, but the jobs that are there still count under it.
    pub fn set_link(&mut self, path: PathId, link: Option<LinkKind>, nic: Option<&str>) {
        if link.is_none() {
            return drop(self.link_metrics_by_path.remove(&path));
        }
        let link_metrics = self.credits.counters.metrics().link_metrics(link, nic);
        let jobs = self.paths.get_mut(&path).into_iter().flat_map(|path| path.jobs.values_mut());
        // Credits go back to the meter that they came from.
        jobs.filter(|job| !job.has_bursts_out()).for_each(|job| job.count_under(&link_metrics));
        self.link_metrics_by_path.insert(path, link_metrics);
    }

    /// Changes a path, and then sees to it that the path gets a turn if it can use one.
    fn change<T>(&mut self, id: PathId, change: impl FnOnce(&mut Path<J>, &mut Credits) -> T) -> T {
        let path = self.paths.entry(id).or_default();
        self.jobs -= path.jobs.len();
        let result = change(path, &mut self.credits);
        self.jobs += path.jobs.len();
        path.drop_idle_index();
        path.watch_credit(&self.credits, self.clock);
        if !path.moved.is_empty() {
            self.with_moved.insert(id);
        }
        if !path.in_ready && path.wants_turn() {
            path.in_ready = true;
            self.ready.push_back(id);
        } else if !path.in_ready && !path.open && path.jobs.is_empty() {
            self.paths.remove(&id);
        }
        result
    }

    /// The job waits until its path is open. It may be new, or come from another flow's `take_jobs`.
    pub fn enqueue(&mut self, path: PathId, job: impl Into<Tracked<J>>) {
        self.last_job += 1;
        let mut job = job.into();
        job.count_under(self.link_metrics_by_path.get(&path).unwrap_or(&self.link_metrics));
        job.join_link(self.checks_elsewhere);
        self.clock = self.clock.max(Some(job.job.submitted()));
        let id = (job.job.group(), self.last_job);
        self.change(path, |path, _| path.add(id, job));
    }

    /// Paths start closed, and a closed path gets no turn.
    pub fn set_open(&mut self, path: PathId, open: bool) {
        self.change(path, |path, _| path.open = open);
    }

    /// Lets the path whose turn it is have `bytes` out after this turn, in place of `path_bytes`. That is at least a burst.
    pub fn allow(&mut self, turn: &Turn, bytes: u64) {
        let bytes = bytes.max(self.credits.burst_bytes().into());
        self.paths.entry(turn.path).and_modify(|path| path.share.bytes_max = Some(bytes));
    }

    /// Lets the jobs that were held have turns again.
    pub fn release(&mut self, path: PathId) {
        self.change(path, |path, _| path.release());
    }

    /// Takes the chosen jobs off a path, but for those that have a burst out.
    pub fn take_jobs(&mut self, path: PathId, chosen: impl Fn(&Tracked<J>) -> bool) -> Vec<Tracked<J>> {
        self.change(path, |path, _| path.take_jobs(chosen))
    }

    /// Takes off one path the jobs that have only checks left.
    #[inline]
    pub fn take_moved(&mut self) -> Option<(PathId, Vec<Tracked<J>>)> {
        let id = self.with_moved.pop_first()?;
        Some((id, self.change(id, |path, _| path.take_moved())))
    }

    pub fn next_turn(&mut self) -> Option<Turn> {
        // With the pool empty the order must stand, or the paths that hold nothing would lose their place.
        while !self.credits.is_exhausted() {
            let id = self.ready.pop_front()?;
            let path = self.paths.get_mut(&id).expect("a path stays while it is in the ready list");
            path.in_ready = false;
            // A path that is over its share holds credits, so its own `retire` brings it back.
            if let (true, slices @ 1..) = (path.wants_turn(), self.credits.room(&path.share)) {
                return Some(Turn {
                    path: id,
                    job: path.next_job(),
                    slices,
                    bytes: self.credits.burst_bytes(),
                });
            } else if !path.open && path.jobs.is_empty() {
                self.paths.remove(&id);
            } else {
                path.watch_credit(&self.credits, self.clock);
            }
        }
        // Those behind a path that is known to wait came into line after the pool ran dry.
        for id in &self.ready {
            let Some(path) = self.paths.get_mut(id).filter(|path| path.starved_since.is_none()) else {
                break;
            };
            path.watch_credit(&self.credits, self.clock);
        }
        None
    }

    /// Whether every credit is out.
    pub fn is_exhausted(&self) -> bool {
        self.credits.is_exhausted()
    }

    /// Whether `next_turn` may have something to give.
    pub fn has_turns(&self) -> bool {
        !self.ready.is_empty() && !self.credits.is_exhausted()
    }

    /// Offers `link` the job's next slices, as far as the credits reach. `None` if it took none.
    pub fn cut(&mut self, now: Instant, turn: Turn, link: impl FnMut(&J, Slice) -> Cut) -> Option<Burst> {
        self.take_turn(now, turn, |job, burst, slices_max, bytes_max| match burst.is_check {
            true => job.cut::<true>(burst, slices_max, bytes_max, link),
            false => job.cut::<false>(burst, slices_max, bytes_max, link),
        })
    }

    /// As `cut`, for a job that `has_whole_next` for these `bytes`, and no checks due. It offers whole descriptors, all in one call. `link`
    /// says how many of them it takes, or why it refuses the first.
    pub fn cut_whole(
        &mut self,
        now: Instant,
        turn: Turn,
        bytes: u32,
        link: impl FnOnce(&J, &[Slice]) -> Result<usize, Error>,
    ) -> Option<Burst> {
        self.take_turn(now, turn, |job, burst, slices_max, bytes_max| {
            job.cut_whole(burst, slices_max, bytes.min(bytes_max), link);
            false
        })
    }

    /// `fill` is given the most slices and bytes, and says whether to hold the job.
    fn take_turn(
        &mut self,
        now: Instant,
        turn: Turn,
        fill: impl FnOnce(&mut Tracked<J>, &mut Burst, u32, u32) -> bool,
    ) -> Option<Burst> {
        self.clock = Some(now);
        self.change(turn.path, |path, credits| {
            path.end_credit_wait(now);
            let job = path.jobs.get_mut(&turn.job).expect("the turn names a job");
            let (is_check, room) = (job.has_checks_due(), turn.slices);
            let mut burst = Burst { path: turn.path, job: turn.job, slices: Vec::new(), bytes: 0, is_check };
            job.link_metrics
                .iter()
                .filter(|_| !is_check)
                .for_each(|link_metrics| link_metrics.note_start(now));
            let held = fill(job, &mut burst, room, turn.bytes);
            if path.share.is_empty() {
                path.holding_since = Some(now);
            }
            credits.take(&mut path.share, &burst);
            path.end_turn(turn.job, held);
            Some(burst).filter(|burst| !burst.slices.is_empty())
        })
    }

    /// Returns the burst's credits, and reports the descriptors that end with it.
    /// `outcome` is asked about each slice by its place in the burst.
    pub fn retire(&mut self, now: Instant, burst: Burst, outcome: impl Fn(usize) -> Outcome) {
        self.clock = Some(now);
        self.change(burst.path, |path, credits| {
            credits.give_back(&mut path.share, &burst);
            let job = path.jobs.get_mut(&burst.job).expect("a job stays while it has a burst out");
            let (again, moved_bytes) = job.retire(&burst, outcome, &credits.counters);
            let mover = job.link_metrics.as_ref().filter(|_| !burst.is_check);
            mover.inspect(|link_metrics| link_metrics.note_end(now, moved_bytes));
            let left_in_line = job.has_ended() && job.standing != Standing::Aside;
            if again < burst.slices.len() {
                path.progress_at = Some(now);
            }
            path.settle(burst.job);
            // Its turn may never come: a path with no work is not opened again.
            if left_in_line {
                path.visit_between(burst.job, burst.job, |_| ());
            }
        });
    }

    /// For an answer that moved nothing, but after which something will.
    pub fn note_progress(&mut self, now: Instant, burst: &Burst) {
        self.paths.entry(burst.path).and_modify(|path| path.progress_at = Some(now));
    }

    /// A credit for a request that belongs to no job. Its path must have nothing else out.
    pub fn take_spare(&mut self) -> Option<Spare> {
        self.credits.take_spare()
    }

    pub fn give_back_spare(&mut self, spare: Spare) {
        self.credits.give_back_spare(spare);
    }

    pub fn job_of(&self, turn: &Turn) -> &Tracked<J> {
        &self.paths[&turn.path].jobs[&turn.job]
    }

    pub fn job(&self, burst: &Burst) -> &Tracked<J> {
        &self.paths[&burst.path].jobs[&burst.job]
    }

    pub fn job_mut(&mut self, burst: &Burst) -> &mut J {
        let job = self.paths.get_mut(&burst.path).and_then(|path| path.jobs.get_mut(&burst.job));
        &mut job.expect("a job stays while it has a burst out").job
    }

    /// Lets `visit` fail or abandon descriptors of each job on the path.
    pub fn visit(&mut self, path: PathId, visit: impl FnMut(&mut Tracked<J>)) {
        self.visit_among(path, Scope::All, visit);
    }

    /// As `visit`, for some of them.
    pub fn visit_among(&mut self, path: PathId, scope: Scope, mut visit: impl FnMut(&mut Tracked<J>)) {
        self.change(path, |path, credits| {
            let obstacle = path.obstacle(credits);
            path.visit(scope, |job| {
                job.note_obstacle(obstacle);
                visit(job);
            });
        });
    }

    pub fn busy_paths(&self) -> Vec<PathId> {
        self.paths.iter().filter(|(_, path)| !path.jobs.is_empty()).map(|(&id, _)| id).collect()
    }

    /// What the path whose turn it is has out.
    pub fn bytes_out(&self, turn: &Turn) -> u64 {
        self.paths[&turn.path].share.bytes
    }

    pub fn jobs_on(&self, path: PathId) -> usize {
        self.paths.get(&path).map_or(0, |path| path.jobs.len())
    }

    pub fn has_bursts_of(&self, path: PathId, group: u64) -> bool {
        let jobs = self
            .paths
            .get(&path)
            .into_iter()
            .flat_map(|path| path.jobs.range((group, 0)..=(group, u64::MAX)));
        jobs.map(|(_, job)| job).any(Tracked::has_bursts_out)
    }

    /// Whether any descriptor on the path has yet to end.
    pub fn has_work(&self, path: PathId) -> bool {
        self.paths.get(&path).is_some_and(|path| path.jobs.values().any(|job| !job.has_ended()))
    }

    /// When a burst on the path last got somewhere.
    pub fn progress_at(&self, path: PathId) -> Option<Instant> {
        self.paths.get(&path)?.progress_at
    }

    /// Whether there is nothing to post, retire or time.
    pub fn is_idle(&self) -> bool {
        self.jobs == 0
    }

    /// The paths whose peer has kept a job or a credit waiting too long. For each, the link closes
    /// the path, retires its bursts and calls `expire`. Looks only once in each `DEADLINE_TICK`.
    pub fn overdue(&mut self, now: Instant) -> Vec<PathId> {
        if self.is_idle() {
            self.ticker = Ticker::default();
        }
        if self.is_idle() || !self.ticker.is_due(now) {
            return Vec::new();
        }
        self.clock = Some(now);
        let mut overdue = Vec::new();
        for (&id, path) in &mut self.paths {
            // So that a stall shows while it lasts.
            path.starved_since = path.end_credit_wait(now).then_some(now);
            if path.is_overdue(now, self.timeout) {
                // Closing the path is about to hide it.
                let obstacle = path.obstacle(&self.credits);
                path.jobs.values_mut().for_each(|job| job.note_obstacle(obstacle));
                overdue.push(id);
            }
        }
        overdue
    }

    /// Fails the path's jobs that have seen no progress for too long.
    pub fn expire(&mut self, now: Instant, path: PathId, why: &Error) {
        let timeout = self.timeout;
        self.change(path, |path, _| path.expire(now, timeout, why));
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }
}
