//! How far each descriptor of one job has come: replay, failure, and ending exactly once.

mod cutting;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::checks::{Checks, Verifying};
use super::obstacle::Obstacle;
use super::whole::Whole;
use super::{Burst, Job, Outcome, Slice};

use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, ErrorKind, error};
use crate::base::metrics::{LinkMetrics, Meter};
use crate::base::spares::Spares;

/// Descriptors in one report, so that failing a huge job takes next to no memory.
const REPORT_MAX: usize = 4096;

static SPARES: Spares<Progress> = Spares::new();

pub fn drop_spares() {
    SPARES.clear();
}

/// Dropping it fails whatever has not ended, so that no submitter waits for ever.
pub struct Tracked<J: Job> {
    /// Boxed, because it is handed on several times before it reaches a link.
    pub job: Box<J>,
    descriptors: Vec<Progress>,
    /// The first descriptor that is not wholly sliced, and how much of it is.
    cursor: (u32, u64),
    /// Slices to send again, in the order of their bytes. They come first.
    replay: VecDeque<Slice>,
    /// Why each `Failing` descriptor will fail.
    reasons: BTreeMap<u32, Error>,
    unended: usize,
    bursts: usize,
    pub(super) standing: Standing,
    /// The last progress on a path that it has left, or when its stream let it start.
    pub(super) progress_at: Option<Instant>,
    pub(super) link_metrics: Option<Arc<LinkMetrics>>,
    slices_out: u64,
    /// As of the last `note_obstacle`.
    obstacle: Obstacle,
    /// Why the link last held it.
    held_for: Obstacle,
    has_failures: bool,
    /// If it is a piece of a job.
    whole: Option<Arc<Whole>>,
    /// If it is to be verified.
    checks: Option<Box<Checks>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    InLine,
    Held,
    Aside,
}

struct Progress {
    /// To move, or to check once it `has_moved`.
    bytes_left: u64,
    slices_out: u32,
    state: State,
    has_moved: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Live,
    /// It has failed, but slices that may still touch its memory are out.
    Failing,
    Ended,
}

impl<J: Job> From<Box<J>> for Tracked<J> {
    fn from(job: Box<J>) -> Self {
        job.peer_meters().inspect(|meters| _ = meters.waiting.fetch_add(job.descriptors() as u64, Relaxed));
        Self::new(job, None)
    }
}

impl<J: Job> Drop for Tracked<J> {
    fn drop(&mut self) {
        if !self.has_ended() {
            self.abandon(&error!(Cancelled, "the engine has stopped"), |_, _| true);
        }
        SPARES.keep(&mut self.descriptors);
    }
}

impl<J: Job> Tracked<J> {
    /// A job that there is no memory to track has failed on return.
    fn new(job: Box<J>, whole: Option<Arc<Whole>>) -> Self {
        let unended = job.descriptors();
        let (replay, reasons) = Default::default();
        let mut tracked = Self {
            job,
            descriptors: Vec::new(),
            cursor: (0, 0),
            replay,
            reasons,
            unended,
            bursts: 0,
            standing: Standing::Aside,
            progress_at: None,
            link_metrics: None,
            slices_out: 0,
            obstacle: Obstacle::Connection,
            held_for: Obstacle::Held,
            has_failures: false,
            whole,
            checks: None,
        };
        let all = 0..unended as u32;
        match SPARES.take(unended) {
            Ok(room) => {
                let job = &tracked.job;
                let start = |index| Progress {
                    bytes_left: job.bytes(index),
                    slices_out: 0,
                    state: State::Live,
                    has_moved: false,
                };
                tracked.descriptors = room;
                tracked.descriptors.extend(all.map(start));
            }
            Err(why) => all.clone().step_by(REPORT_MAX).for_each(|first| {
                tracked.report(&Vec::from_iter((first..all.end).take(REPORT_MAX)), Some(&why));
            }),
        }
        tracked
    }

    pub fn has_ended(&self) -> bool {
        self.unended == 0
    }

    pub fn has_failures(&self) -> bool {
        self.has_failures
    }

    /// Whether the descriptor's memory is its submitter's again.
    pub fn descriptor_has_ended(&self, descriptor: u32) -> bool {
        self.descriptors[descriptor as usize].state == State::Ended
    }

    /// Whether no slice has been cut from it, and no descriptor has ended.
    pub fn is_untouched(&self) -> bool {
        self.cursor == (0, 0) && self.unended == self.job.descriptors()
    }

    /// Leaves the descriptors of an untouched job to `pieces`, which between them report each once.
    pub fn give_way_to(mut self, pieces: Vec<J>) -> Vec<Self> {
        assert!(self.is_untouched(), "only an untouched job is split");
        self.unended = 0;
        let whole = self.whole.take().unwrap_or_else(|| Arc::new(Whole::new(self.bytes())));
        whole.replace_piece(pieces.len());
        let mut pieces: Vec<Self> =
            pieces.into_iter().map(|job| Self::new(Box::new(job), Some(whole.clone()))).collect();
        for piece in &mut pieces {
            piece.progress_at = self.progress_at;
            piece.set_verifying(self.verifying());
        }
        pieces
    }

    pub fn verifying(&self) -> Verifying {
        let of = |checks: &Checks| if checks.is_possible { Verifying::On } else { Verifying::Impossible };
        self.checks.as_deref().map_or(Verifying::Off, of)
    }

    /// Changes nothing once a byte has moved under a check.
    #[inline]
    pub fn set_verifying(&mut self, verifying: Verifying) {
        match &self.checks {
            Some(checks) if checks.has_begun() => {}
            _ if verifying == Verifying::Off => self.checks = None,
            _ => self.checks.get_or_insert_with(Box::default).is_possible = verifying == Verifying::On,
        }
    }

    /// For the error of a check that fails. It holds until the job leaves its path.
    pub fn name_far_nic(&mut self, name: &str) {
        self.checks.iter_mut().for_each(|checks| checks.far_nic = Some(name.into()));
    }

    /// Whether its next burst is one of checks. They go first, while their bytes are still in a cache.
    pub fn has_checks_due(&self) -> bool {
        self.checks.as_ref().is_some_and(|checks| !checks.is_elsewhere && checks.has_slices())
    }

    /// Whether it waits for checks, and for nothing else.
    pub fn has_only_checks_left(&self) -> bool {
        self.checks.as_ref().is_some_and(|checks| checks.has_slices())
            && !(self.has_ended() || self.has_bursts_out() || self.has_bytes_to_move())
    }

    /// A job counts under the link that moved it, even if another makes its checks.
    pub(super) fn count_under(&mut self, link_metrics: &Arc<LinkMetrics>) {
        if !self.has_only_checks_left() {
            self.link_metrics = Some(link_metrics.clone());
        }
    }

    pub(super) fn join_link(&mut self, checks_elsewhere: bool) {
        self.checks.iter_mut().for_each(|checks| checks.is_elsewhere = checks_elsewhere);
    }

    pub(super) fn leave_path(&mut self, progress_at: Option<Instant>) {
        (self.standing, self.progress_at) = (Standing::Aside, self.progress_at.max(progress_at));
        self.checks.iter_mut().for_each(|checks| checks.far_nic = None);
    }

    /// From when its peer's silence counts.
    pub(super) fn waiting_since(&self) -> Instant {
        self.job.submitted().max(self.progress_at.unwrap_or(self.job.submitted()))
    }

    pub fn has_bursts_out(&self) -> bool {
        self.bursts > 0
    }

    /// Whether every slice that was cut from a live descriptor has been answered, so that none can still land.
    pub fn is_settled(&self) -> bool {
        self.bursts == 0
            && self
                .replay
                .iter()
                .all(|slice| self.descriptors[slice.descriptor as usize].state != State::Live)
    }

    /// The link's or the NIC's, and the peer's.
    pub(super) fn meters(&self) -> impl Iterator<Item = &Meter> {
        let link_metrics = self.link_metrics.as_deref();
        let peer = self
            .job
            .peer_meters()
            .map(|meters| meters.on(link_metrics.and_then(|link_metrics| link_metrics.link)));
        link_metrics.map(|link_metrics| &link_metrics.meter).into_iter().chain(peer)
    }

    /// Keeps what the job is waiting for, in case it times out. `in_line` is what holds its path up.
    pub(super) fn note_obstacle(&mut self, in_line: Obstacle) {
        self.obstacle = match self.standing {
            _ if self.slices_out > 0 => Obstacle::Answers { slices: self.slices_out },
            Standing::Held if in_line != Obstacle::Connection => self.held_for,
            _ => in_line,
        };
    }

    /// For a timeout to say, until the job is on a path.
    pub fn await_stream(&mut self) {
        self.obstacle = Obstacle::Stream;
    }

    /// The wait for a stream does not count as its peer's silence.
    pub fn pass_stream(&mut self, now: Instant) {
        self.progress_at = Some(now);
    }

    fn bytes(&self) -> u128 {
        (0..self.descriptors.len() as u32).map(|index| u128::from(self.job.bytes(index))).sum()
    }

    /// Adds to a timeout how far the job got, by which way, and what it was waiting for.
    fn explain(&self, why: &Error) -> Error {
        if why.kind() != ErrorKind::Timeout {
            return why.clone();
        }
        let unmoved = self.descriptors.iter().filter(|progress| !progress.has_moved);
        let left: u128 = unmoved.map(|progress| u128::from(progress.bytes_left)).sum();
        let (moved, all) = match &self.whole {
            Some(whole) => (whole.moved_bytes.load(Relaxed).into(), whole.bytes),
            None => (self.bytes() - left, self.bytes()),
        };
        let way = match self.link_metrics.as_deref() {
            Some(way @ LinkMetrics { link: Some(_), .. }) => format!(" over {way}"),
            _ => ", had no link yet".into(),
        };
        let is_checking = |progress: &Progress| progress.has_moved && progress.state != State::Ended;
        let checks =
            if self.descriptors.iter().any(is_checking) { ", had checks left (WEIR_VERIFY)" } else { "" };
        let stop = if why.message().ends_with(['?', '.']) { "" } else { "." };
        error!(
            Timeout,
            "{why}{stop} It had moved {moved} of {all} bytes{way}{checks}, and was waiting for {}",
            self.obstacle
        )
    }

    /// Fails the chosen descriptors, each as soon as none of its slices is out.
    pub fn fail(&mut self, why: &Error, chosen: impl Fn(&J, u32) -> bool) {
        self.end_among(0..self.descriptors.len() as u32, false, why, chosen);
    }

    /// Fails the chosen descriptors at once. Before it next touches memory, the link must turn the
    /// slices that are out away from theirs. Those slices keep their credits.
    pub fn abandon(&mut self, why: &Error, chosen: impl Fn(&J, u32) -> bool) {
        self.end_among(0..self.descriptors.len() as u32, true, why, chosen);
    }

    /// As `abandon` if `at_once`, and else as `fail`, but it looks only at `candidates`.
    pub fn end_among(
        &mut self,
        candidates: impl Iterator<Item = u32>,
        at_once: bool,
        why: &Error,
        chosen: impl Fn(&J, u32) -> bool,
    ) {
        let (mut ended, why) = (Vec::new(), &self.explain(why));
        for index in candidates {
            if ended.len() == REPORT_MAX {
                self.report(&ended, Some(why));
                ended.clear();
            }
            let progress = &mut self.descriptors[index as usize];
            if progress.state == State::Ended || !chosen(&self.job, index) {
                continue;
            }
            if at_once || progress.slices_out == 0 {
                progress.state = State::Ended;
                ended.push(index);
            } else {
                progress.state = State::Failing;
                self.reasons.entry(index).or_insert_with(|| why.clone());
            }
        }
        self.report(&ended, Some(why));
    }

    fn report(&mut self, ended: &[u32], failure: Option<&Error>) {
        if ended.is_empty() {
            return;
        }
        self.unended -= ended.len();
        self.has_failures |= failure.is_some();
        if self.has_ended() {
            self.job.end();
        }
        // The meters come before the report, so that a caller who sees the end sees it counted.
        if self.has_ended()
            && self.whole.as_ref().map_or(!self.has_failures, |whole| whole.end_piece(self.has_failures))
        {
            let latency = self.job.age();
            self.meters().for_each(|meter| meter.count_transfer(latency));
        }
        self.job.report(ended, failure, &|count, failure| {
            self.job.peer_meters().inspect(|meters| _ = meters.waiting.fetch_sub(count as u64, Relaxed));
            self.checks.iter().for_each(|checks| {
                checks.count(
                    count,
                    failure,
                    failure.is_none() && self.descriptors[ended[0] as usize].has_moved,
                );
            });
            self.meters().for_each(|meter| match failure {
                Some(why) => meter.count_failures(why.kind(), count as u64),
                None => meter.count_completed(count as u64),
            });
        });
    }

    /// Marks a descriptor as failed if `why` is given, and ends a failed one that has no slice out.
    fn settle_failure(&mut self, index: u32, why: Option<Error>) {
        let progress = &mut self.descriptors[index as usize];
        if let (State::Live, Some(why)) = (progress.state, why) {
            progress.state = State::Failing;
            self.reasons.insert(index, why);
        }
        if progress.state == State::Failing && progress.slices_out == 0 {
            progress.state = State::Ended;
            let why = self.reasons.remove(&index).expect("a failing descriptor has a reason");
            self.report(&[index], Some(&why));
        }
    }

    fn has_bytes_to_move(&self) -> bool {
        !self.replay.is_empty() || (self.cursor.0 as usize) < self.descriptors.len()
    }

    pub(super) fn has_slices(&self) -> bool {
        !self.has_ended() && (self.has_bytes_to_move() || self.has_checks_due())
    }

    pub(super) fn is_spent(&self) -> bool {
        self.has_ended() && self.bursts == 0
    }

    /// Gives how many slices came back without an answer, and how many bytes moved.
    pub(super) fn retire(
        &mut self,
        burst: &Burst,
        outcome: impl Fn(usize) -> Outcome,
        counters: &Counters,
    ) -> (usize, u64) {
        let mut completed = Vec::with_capacity(burst.slices.len());
        let (mut unanswered, mut moved_bytes) = (0, 0);
        self.bursts -= 1;
        self.slices_out -= burst.slices.len() as u64;
        if !burst.is_check {
            self.meters().for_each(|meter| meter.give_back_credits(burst.slices.len() as u64, burst.bytes));
        }
        // Most bursts complete each of their descriptors, which takes a much shorter loop.
        let mut slices = burst.slices.iter().enumerate();
        let (descriptors, mut rest) = (&mut self.descriptors[..], slices.clone());
        while let Some((place, slice)) = slices.next()
            && let progress = &mut descriptors[slice.descriptor as usize]
            && (progress.state, progress.bytes_left) == (State::Live, slice.bytes.into())
            && matches!(outcome(place), Outcome::Done)
        {
            (progress.state, progress.bytes_left) = (State::Ended, 0);
            progress.slices_out -= 1;
            moved_bytes += u64::from(slice.bytes);
            rest = slices.clone();
        }
        completed
            .extend(burst.slices[..burst.slices.len() - rest.len()].iter().map(|slice| slice.descriptor));
        for (place, &slice) in rest {
            let progress = &mut self.descriptors[slice.descriptor as usize];
            progress.slices_out -= 1;
            let mut failure = None;
            match outcome(place) {
                Outcome::Done => {
                    progress.bytes_left -= u64::from(slice.bytes);
                    moved_bytes += u64::from(slice.bytes);
                }
                Outcome::Failed(why) => {
                    let checks = self.checks.as_ref().filter(|_| burst.is_check);
                    failure = Some(checks.map(|checks| checks.explain(&why)).unwrap_or(why));
                }
                again @ (Outcome::Again | Outcome::Expired) => {
                    unanswered += 1;
                    if progress.state == State::Live {
                        let is_replay = matches!(again, Outcome::Again);
                        counters
                            .add(if is_replay { Counter::SlicesReplayed } else { Counter::SlicesExpired }, 1);
                        let order = |slice: &Slice| (slice.descriptor, slice.offset);
                        let checks = self.checks.as_mut().filter(|_| burst.is_check);
                        let replay = checks.map_or(&mut self.replay, |checks| &mut checks.replay);
                        replay.insert(replay.partition_point(|other| order(other) < order(&slice)), slice);
                    }
                }
            }
            if progress.state == State::Live && progress.bytes_left == 0 {
                progress.state = State::Ended;
                completed.push(slice.descriptor);
            } else if failure.is_some() || progress.state == State::Failing {
                self.settle_failure(slice.descriptor, failure);
            }
        }
        if burst.is_check {
            self.report(&completed, None);
            return (unanswered, 0);
        }
        self.meters().for_each(|meter| meter.count_moved(self.job.is_write(), moved_bytes));
        self.whole.iter().for_each(|whole| _ = whole.moved_bytes.fetch_add(moved_bytes, Relaxed));
        if self.checks.is_some() && moved_bytes > 0 {
            self.queue_checks(&mut completed, counters);
        }
        self.report(&completed, None);
        (unanswered, moved_bytes)
    }

    /// Takes out of `moved` the descriptors that can be checked, and starts their second phase.
    fn queue_checks(&mut self, moved: &mut Vec<u32>, counters: &Counters) {
        let Some(checks) = &mut self.checks else { return };
        checks.note_way(self.link_metrics.as_ref(), counters);
        let is_possible = checks.is_possible;
        for index in moved.extract_if(.., |index| is_possible && self.job.can_be_checked(*index)) {
            self.descriptors[index as usize] = Progress {
                bytes_left: self.job.bytes(index),
                slices_out: 0,
                state: State::Live,
                has_moved: true,
            };
            checks.push(index);
        }
    }
}
