//! A batch's tasks and their final states.

use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Acquire, Ordering::Relaxed, Ordering::Release};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::sync::{self, Condvar, Mutex, lock, wait_while};
use crate::base::allocation::out_of_memory;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::promise::Promise;
use crate::base::runtime::{destroyed, unless};
use crate::base::spin::{self, Spin};
use crate::base::sys;
use crate::engine::lengths::Lengths;
use crate::flow::Count;
use crate::link::job::{HoldId, Outcomes, Withheld};
use crate::link::worker::Link;

/// About fifty times the largest real call.
pub const BATCH_TASKS_MAX: usize = 1 << 24;
/// Unfinished tasks over all of an engine's batches.
const WAITING_MAX: u64 = 1 << 26;
/// Different reasons that one batch remembers. Tasks that fail after that keep only their kind.
const CAUSES_MAX: usize = 1024;
const UNKEPT: &str =
    "its batch has too many different failures to keep this one's details; see an earlier task's";
/// How long a wait goes on taking turns after the last one that moved something.
const SPIN: Duration = Duration::from_micros(200);

const WAITING: u16 = 0;
const COMPLETED: u16 = 1;
/// From here on, a state is the place of its cause.
const FIRST_CAUSE: u16 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TaskState {
    Waiting,
    Completed { bytes: u64 },
    Failed(Error),
}

pub type Task<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// What an engine's batches share.
pub struct BatchContext {
    pub counters: Counters,
    /// Runs a task on the control thread.
    spawn: Box<dyn Fn(Task<()>) + Send + Sync>,
    /// By id, the batches with a failure that waits for its seal. Those of blocking calls are in no other table.
    withholding: std::sync::Mutex<BTreeMap<u64, Weak<Batch>>>,
}

/// A notice that follows a batch.
pub struct Announcement {
    /// The key of the peer that it goes to.
    pub peer: u64,
    pub send: Task<Result<()>>,
}

pub struct Batch {
    pub id: u64,
    capacity: usize,
    me: Weak<Self>,
    pub context: Arc<BatchContext>,
    tasks: Mutex<Tasks>,
    finished: Condvar,
    logged: AtomicBool,
    has_notice: AtomicBool,
    freed: AtomicBool,
    is_stream_ordered: AtomicBool,
    needs_cuda: AtomicBool,
}

#[derive(Default)]
struct Tasks {
    states: SmallVec<[u16; 8]>,
    lengths: Lengths,
    causes: Vec<Error>,
    first_failed: usize,
    waiting: usize,
    /// Failed, and shown as waiting while a write may still land.
    withheld: Withheld,
    /// Sent once every task has completed.
    notices: Vec<Announcement>,
    /// Tasks whose bytes are in place, kept waiting until the notices that they set off are delivered.
    announcing: Vec<Announcing>,
    /// The links that carry the tasks, for a caller to drive.
    links: Links,
    next_link: usize,
    sleepers: usize,
    /// Each with the links whose threads it relies on.
    followers: Vec<(Follower, Links)>,
    /// Why no further task completes.
    doom: Option<Error>,
}

/// Takes the first failure, if there was one.
type Follower = Box<dyn FnOnce(Option<&Error>) + Send>;

type Links = SmallVec<[Arc<dyn Link>; 1]>;

pub struct Announcing {
    task: u32,
    /// The keys of the peers that the notices go to.
    pub peers: Vec<u64>,
    /// Stops the notices that have not left yet.
    ended: Promise<()>,
}

static FREED: AtomicU64 = AtomicU64::new(0);

/// How many batches this process has freed. One that was not freed after this call is valid while it stays the same.
#[inline]
pub fn batches_freed() -> u64 {
    FREED.load(Acquire)
}

/// Ids are never reused. They start at random, so that an invented one, or one from another copy of
/// the library, names no batch.
fn next_id() -> u64 {
    static LAST: sys::PerProcess<AtomicU64> =
        sys::PerProcess::new(|| AtomicU64::new(sys::random() >> 2 | 1 << 61));
    LAST.fetch_add(1, Relaxed)
}

impl Tasks {
    fn state_for(&mut self, failure: Option<Error>, task: usize) -> u16 {
        let Some(why) = failure else { return COMPLETED };
        if self.causes.is_empty() {
            self.first_failed = task;
        }
        let (first, why) = match self.causes.len() {
            ..CAUSES_MAX => (0, why),
            _ => (CAUSES_MAX, Error::new(why.kind(), UNKEPT)),
        };
        let known = self.causes[first..].iter().rposition(|known| *known == why).map(|place| first + place);
        FIRST_CAUSE
            + known.unwrap_or_else(|| {
                self.causes.push(why);
                self.causes.len() - 1
            }) as u16
    }

    fn result(&self) -> Result<()> {
        let Some(why) = self.causes.first() else { return Ok(()) };
        let failed = self.states.iter().filter(|&&state| state >= FIRST_CAUSE).count();
        let (all, first) = (self.states.len(), self.first_failed);
        Err(why.context(format_args!("{failed} of {all} descriptors failed, first number {first}")))
    }

    /// Each in turn.
    fn link_to_drive(&mut self) -> Option<Arc<dyn Link>> {
        self.next_link = if self.next_link + 1 < self.links.len() { self.next_link + 1 } else { 0 };
        self.links.get(self.next_link).cloned()
    }
}

impl BatchContext {
    pub fn new(counters: Counters, spawn: impl Fn(Task<()>) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { counters, spawn: Box::new(spawn), withholding: Default::default() })
    }

    /// Returns once every task of any batch that has failed by now shows it.
    pub fn await_seals(&self) {
        let batches: Vec<_> =
            crate::base::sync::lock(&self.withholding).values().filter_map(Weak::upgrade).collect();
        Vec::from_iter(batches.iter().map(|batch| batch.seals())).into_iter().for_each(|wait| wait());
    }
}

impl Batch {
    pub fn new(context: &Arc<BatchContext>, capacity: usize) -> Arc<Self> {
        let (context, (tasks, finished, logged, has_notice, freed)) = (context.clone(), Default::default());
        Arc::new_cyclic(|me| Self {
            id: next_id(),
            capacity,
            me: me.clone(),
            context,
            tasks,
            finished,
            logged,
            has_notice,
            freed,
            is_stream_ordered: false.into(),
            needs_cuda: false.into(),
        })
    }

    /// Its id is no longer valid. Whoever has heard of that from this thread sees the mark too.
    pub fn mark_freed(&self) {
        self.freed.store(true, Relaxed);
        FREED.fetch_add(1, Release);
    }

    pub fn is_freed(&self) -> bool {
        self.freed.load(Relaxed)
    }

    pub fn mark_stream_ordered(&self) {
        self.is_stream_ordered.store(true, Relaxed);
    }

    pub fn is_stream_ordered(&self) -> bool {
        self.is_stream_ordered.load(Relaxed)
    }

    pub fn mark_as_needing_cuda(&self) {
        self.needs_cuda.store(true, Relaxed);
    }

    /// For one that is ordered on a stream: whether it is likely to need driver calls before it ends. CUDA may put
    /// those behind a stream that waits for it.
    pub fn needs_cuda(&self) -> bool {
        self.needs_cuda.load(Relaxed)
    }

    /// Has the unfinished tasks fail, however they end. Gives whether there are any.
    pub fn doom(&self, why: &Error) -> bool {
        let mut tasks = lock(&self.tasks);
        tasks.doom = Some(why.clone());
        tasks.notices.clear();
        tasks.waiting > 0
    }

    /// Adds all the tasks or none, and gives the number of the first. Each must then be ended once.
    pub fn add(&self, count: usize, lengths: Lengths, notice: Option<Announcement>) -> Result<u32> {
        let mut tasks = lock(&self.tasks);
        let first = tasks.states.len();
        self.check_room(first, count)?;
        tasks.states.try_reserve(count).map_err(|_| out_of_memory())?;
        tasks.lengths.append(first as u32, lengths)?;
        self.context.counters.add(Counter::DescriptorsWaiting, count as u64);

        tasks.states.resize(first + count, WAITING);
        tasks.waiting += count;
        if let Some(notice) = notice {
            self.has_notice.store(true, Relaxed);
            tasks.notices.push(notice);
        }
        Ok(first as u32)
    }

    pub fn check_room(&self, used: usize, count: usize) -> Result<()> {
        if count > self.capacity - used {
            Err(error!(
                Limit,
                "{count} requests do not fit a batch of {} that has had {used}; allocate a larger one",
                self.capacity
            ))
        } else if count > BATCH_TASKS_MAX - used {
            Err(error!(Limit, "a batch takes at most {BATCH_TASKS_MAX} requests; split the transfer"))
        } else if self.context.counters.get(Counter::DescriptorsWaiting) + count as u64 > WAITING_MAX {
            Err(error!(Limit, "an engine queues at most {WAITING_MAX} requests; wait for some to end"))
        } else {
            Ok(())
        }
    }

    pub fn note_link(&self, link: Arc<dyn Link>) {
        let links = &mut lock(&self.tasks).links;
        if !links.iter().any(|known| Arc::ptr_eq(known, &link)) {
            links.push(link);
        }
    }

    /// Takes a turn for a caller that polls. Gives whether anything moved.
    fn drive(&self, link: Option<Arc<dyn Link>>, task: usize) -> bool {
        let has_moved = link.is_some_and(|link| link.assist());
        if !has_moved {
            spin::note_idle_poll((self.id, task));
        }
        has_moved
    }

    /// Never blocks, but takes a turn on the caller's thread if the task is waiting.
    pub fn poll(&self, task: usize) -> Result<TaskState> {
        self.poll_window(task, 1, |_, _| ())
    }

    /// As `poll`. If the task has completed, `completed(tasks, bytes)` hears of it and of neighbours that have too, in
    /// order, within the same aligned `window` of tasks.
    pub fn poll_window(
        &self,
        task: usize,
        window: usize,
        mut completed: impl FnMut(Range<usize>, u64),
    ) -> Result<TaskState> {
        let mut tasks = lock(&self.tasks);
        if tasks.states.get(task) == Some(&WAITING) {
            let link = tasks.link_to_drive();
            drop(tasks);
            if !self.drive(link, task) {
                return Ok(TaskState::Waiting);
            }
            tasks = lock(&self.tasks);
        }
        let count = tasks.states.len();
        match tasks.states.get(task) {
            None => Err(error!(Invalid, "the batch has {count} tasks, so there is no task {task}")),
            Some(&WAITING) => Ok(TaskState::Waiting),
            Some(&COMPLETED) => {
                let (start, mut bytes) = (task - task % window, 0);
                let mut known = start..count.min(start + window);
                if tasks.waiting > 0 || !tasks.causes.is_empty() {
                    let ahead = tasks.states[task..known.end].iter().take_while(|&&state| state == COMPLETED);
                    known = task..task + ahead.count();
                }
                tasks.lengths.visit(known, count, |run, length| {
                    bytes = if run.contains(&task) { length } else { bytes };
                    completed(run, length);
                });
                Ok(TaskState::Completed { bytes })
            }
            Some(&state) => {
                let state = TaskState::Failed(tasks.causes[usize::from(state - FIRST_CAUSE)].clone());
                drop(tasks);
                self.log_failure(&state, format_args!("task {task}"));
                Ok(state)
            }
        }
    }

    /// As `poll`, for all the tasks together. Even a failure shows only once each of them has ended.
    pub fn poll_all(&self) -> TaskState {
        let mut tasks = lock(&self.tasks);
        if tasks.waiting > 0 {
            let link = tasks.link_to_drive();
            drop(tasks);
            self.drive(link, usize::MAX);
            tasks = lock(&self.tasks);
        }
        if tasks.waiting > 0 {
            return TaskState::Waiting;
        }
        let total = || tasks.lengths.total(tasks.states.len());
        let state =
            tasks.result().map_or_else(TaskState::Failed, |()| TaskState::Completed { bytes: total() });
        drop(tasks);
        self.log_failure(&state, format_args!("a batch"));
        state
    }

    /// A program written for Mooncake asks for no reason, so the log must have one.
    fn log_failure(&self, state: &TaskState, what: std::fmt::Arguments<'_>) {
        if let TaskState::Failed(why) = state
            && why.kind() != ErrorKind::Cancelled
            && !self.logged.swap(true, Relaxed)
        {
            log::warn!("{what} failed: {why}");
        }
    }

    /// How many tasks are unfinished, and how many there are.
    pub fn progress(&self) -> (usize, usize) {
        let tasks = lock(&self.tasks);
        (tasks.waiting, tasks.states.len())
    }

    /// The first failure, if any, once every task has ended. `None` if `deadline` comes first.
    pub fn wait(&self, deadline: Option<Instant>) -> Option<Result<()>> {
        let (mut moved_at, mut spin) = (sync::now(), Spin::default());
        let mut tasks = lock(&self.tasks);
        while tasks.waiting > 0 {
            let link = tasks.link_to_drive();
            drop(tasks);
            let moved = link.is_some_and(|link| link.assist());
            let now = sync::now();
            if moved {
                moved_at = now;
            } else {
                spin.pause();
            }
            tasks = lock(&self.tasks);
            if deadline.is_some_and(|deadline| now >= deadline) {
                break;
            } else if tasks.waiting > 0 && now > moved_at + SPIN {
                let links = tasks.links.clone();
                links.iter().for_each(|link| link.rely_on_thread(true));
                tasks.sleepers += 1;
                tasks = wait_while(&self.finished, tasks, deadline, |tasks| tasks.waiting > 0);
                tasks.sleepers -= 1;
                links.iter().for_each(|link| link.rely_on_thread(false));
                break;
            }
        }
        (tasks.waiting == 0).then(|| tasks.result())
    }

    /// Gives a wait that lasts until every task that has failed by now shows it.
    pub fn seals(&self) -> impl FnOnce() {
        let newest = lock(&self.tasks).withheld.newest();
        move || {
            let is_withheld =
                |tasks: &mut Tasks| newest.is_some_and(|newest| tasks.withheld.still_keeps(newest));
            drop(wait_while(&self.finished, lock(&self.tasks), None, is_withheld));
        }
    }

    fn note_withheld(&self, tasks: &Tasks) {
        let mut batches = crate::base::sync::lock(&self.context.withholding);
        match tasks.withheld.newest() {
            Some(_) => batches.insert(self.id, self.me.clone()),
            None => batches.remove(&self.id),
        };
    }

    /// Wakes `waker` once every task has ended, perhaps at once. It must not call the batch from there.
    pub fn wake_when_finished(&self, waker: Waker) {
        self.when_finished(move |_| waker.wake());
    }

    /// As `wake_when_finished`, for a function that takes the first failure.
    pub fn when_finished(&self, follower: impl FnOnce(Option<&Error>) + Send + 'static) {
        let mut tasks = lock(&self.tasks);
        if tasks.waiting == 0 {
            return follower(tasks.causes.first());
        }
        let links = tasks.links.clone();
        links.iter().for_each(|link| link.rely_on_thread(true));
        tasks.followers.push((Box::new(follower), links));
    }

    fn settle(&self, tasks: &mut Tasks, ended: impl Iterator<Item = u32>, failure: Option<Error>) {
        let mut ended = ended.peekable();
        let Some(&first) = ended.peek() else { return };
        let failure = tasks.doom.clone().or(failure);
        let counter =
            if failure.is_some() { Counter::DescriptorsFailed } else { Counter::DescriptorsCompleted };
        let state = tasks.state_for(failure, first as usize);
        let states = &mut tasks.states[..];
        let count = ended.map(|task| states[task as usize] = state).count();
        tasks.waiting -= count;
        self.context.counters.add(counter, count as u64);
        self.context.counters.subtract(Counter::DescriptorsWaiting, count as u64);
        if tasks.waiting == 0 {
            if tasks.sleepers > 0 {
                self.finished.notify_all();
            }
            for (follower, links) in tasks.followers.drain(..) {
                links.iter().for_each(|link| link.rely_on_thread(false));
                follower(tasks.causes.first());
            }
        }
    }

    /// Sends the notices, and ends `task` with the result. So a caller that sees the whole batch
    /// completed knows that its notices arrived.
    fn announce(&self, task: u32, notices: Vec<Announcement>, ended: Promise<()>) {
        /// Ends the task even if the sending is dropped half way.
        struct Ending(Arc<Batch>, u32, Option<Error>);
        impl Drop for Ending {
            fn drop(&mut self) {
                self.0.end_announcing(|announcing| announcing.task == self.1, self.2.as_ref());
            }
        }
        let Some(batch) = self.me.upgrade() else { return };
        let mut ending = Ending(batch, task, Some(destroyed()));
        (self.context.spawn)(Box::pin(unless(ended, async move {
            let mut result = Ok(());
            for announcement in notices {
                result = result.and(announcement.send.await);
            }
            ending.2 = result.err();
            drop(ending);
        })));
    }

    /// Stops waiting for notices that are on their way.
    pub fn end_announcing(&self, chosen: impl Fn(&Announcing) -> bool, failure: Option<&Error>) {
        let mut tasks = lock(&self.tasks);
        let ended: Vec<_> = tasks.announcing.extract_if(.., |announcing| chosen(announcing)).collect();
        ended.iter().for_each(|announcing| announcing.ended.set(()));
        self.settle(&mut tasks, ended.iter().map(|announcing| announcing.task), failure.cloned());
    }

    fn end_tasks(&self, mut ended: impl ExactSizeIterator<Item = u32>, failure: Option<Error>) {
        let mut tasks = lock(&self.tasks);
        if failure.is_some() || !tasks.causes.is_empty() || tasks.withheld.newest().is_some() {
            // A notice never follows a failure.
            tasks.notices.clear();
        }
        if failure.as_ref().is_some_and(|why| tasks.withheld.keep(&mut ended, why)) {
            return self.note_withheld(&tasks);
        }
        let is_last = ended.len() + tasks.announcing.len() == tasks.waiting;
        let announcer = if is_last && !tasks.notices.is_empty() { ended.next() } else { None };
        self.settle(&mut tasks, ended, failure);
        if let Some(task) = announcer {
            let (notices, ended) = (std::mem::take(&mut tasks.notices), Promise::default());
            let peers = notices.iter().map(|announcement| announcement.peer).collect();
            tasks.announcing.push(Announcing { task, peers, ended: ended.clone() });
            drop(tasks);
            self.announce(task, notices, ended);
        }
    }
}

impl Outcomes for Batch {
    fn end(&self, ended: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>) {
        self.end_tasks(ended, failure);
    }

    fn count_and_complete(&self, tasks: Range<u32>, count: Count) {
        count(tasks.len(), None);
        self.end_tasks(tasks, None);
    }

    fn has_notice(&self) -> bool {
        self.has_notice.load(Relaxed)
    }

    fn hold(&self) -> HoldId {
        lock(&self.tasks).withheld.hold()
    }

    fn release(&self, hold: HoldId) {
        let mut tasks = lock(&self.tasks);
        for (failed, why) in tasks.withheld.release(hold) {
            self.settle(&mut tasks, failed.into_iter(), Some(why));
            self.note_withheld(&tasks);
            self.finished.notify_all();
        }
    }
}
