//! Releasing one NIC's memory regions (MRs) on a thread, so that a device that hangs holds up no caller for long.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::mrs::Mrs;
use crate::base::error::{Error, Result, error};
use crate::base::sync::{lock, wait_while};
use crate::base::sys;

/// A call that lasts longer has hung. The rest of unregistering's second is for taking work off the links.
const CALL_TIME: Duration = Duration::from_millis(500);
/// The kernel unpins page by page, so a large MR gets more.
const UNPIN_TIME_PER_GIB: Duration = Duration::from_millis(100);
/// The thread ends when it has had nothing to do for this long.
const IDLE_TIME: Duration = Duration::from_millis(100);

/// Its queue holds no more than the MRs that the NIC has made.
#[derive(Default)]
pub struct Releaser(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<(Mrs, Outcome)>,
    thread: Option<JoinHandle<()>>,
    /// During a call: from when it counts as hung.
    hung_at: Option<Instant>,
    is_stopping: bool,
}

type Outcome = Arc<OnceLock<Result<()>>>;

/// MRs that are on their way out.
pub struct Release {
    shared: Arc<Shared>,
    nic_name: Arc<str>,
    outcome: Outcome,
}

/// How long a NIC may take over a call about `bytes`.
pub fn call_time(bytes: u64, per_gib: Duration) -> Duration {
    CALL_TIME + per_gib.mul_f64(bytes as f64 / f64::from(1 << 30))
}

pub fn hung(nic_name: &str) -> Error {
    error!(
        Device,
        "{nic_name} does not answer, and has not let go of the region; do not reuse its pages, and see the kernel log"
    )
}

impl Releaser {
    pub fn release(&self, mrs: Mrs) -> Release {
        let outcome = Outcome::default();
        let release =
            Release { shared: self.0.clone(), nic_name: mrs.nic_name.clone(), outcome: outcome.clone() };
        let (may_hang, mut state) = (mrs.parts.iter().any(|mr| mr.may_hang()), lock(&self.0.state));
        if may_hang && state.thread.is_none() {
            let shared = self.0.clone();
            state.thread = sys::spawn_thread("weir-release", move || shared.serve()).ok();
        }
        if may_hang && state.thread.is_some() {
            state.queue.push_back((mrs, outcome));
            drop(state);
            self.0.changed.notify_all();
        } else {
            drop(state);
            outcome.get_or_init(|| release_all(mrs, || ()));
        }
        release
    }
}

/// A failure keeps no later MR from being released.
fn release_all(mrs: Mrs, after_call: impl Fn()) -> Result<()> {
    let results = Vec::from_iter(mrs.parts.into_iter().map(|mr| mr.release()).inspect(|_| after_call()));
    results.into_iter().collect()
}

impl Shared {
    fn serve(&self) {
        let mut state = lock(&self.state);
        loop {
            let is_idle = |state: &mut State| state.queue.is_empty() && !state.is_stopping;
            state = wait_while(&self.changed, state, Some(Instant::now() + IDLE_TIME), is_idle);
            let Some((mrs, outcome)) = state.queue.pop_front() else { return state.thread = None };
            let limit = call_time(mrs.part_bytes, UNPIN_TIME_PER_GIB);
            state.hung_at = Some(Instant::now() + limit);
            drop(state);
            let result = release_all(mrs, || lock(&self.state).hung_at = Some(Instant::now() + limit));
            state = lock(&self.state);
            state.hung_at = None;
            outcome.get_or_init(|| result);
            self.changed.notify_all();
        }
    }
}

impl Release {
    pub fn has_succeeded(&self) -> bool {
        self.outcome.get().is_some_and(Result::is_ok)
    }

    /// Waits for as long as the NIC's calls keep returning.
    pub fn wait(self) -> Result<()> {
        let mut state = lock(&self.shared.state);
        loop {
            let now = Instant::now();
            if let Some(outcome) = self.outcome.get() {
                return outcome.clone();
            } else if state.hung_at.is_some_and(|at| at <= now) {
                return Err(hung(&self.nic_name));
            }
            let until = state.hung_at.into_iter().fold(now + CALL_TIME / 10, Instant::min);
            state = wait_while(&self.shared.changed, state, Some(until), |_| self.outcome.get().is_none());
        }
    }
}

impl Drop for Releaser {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.is_stopping = true;
        // One that is in a call ends when that returns. Only a release that nobody waits for can be under way.
        let is_idle = state.queue.is_empty() && state.hung_at.is_none();
        let thread = state.thread.take().filter(|_| is_idle);
        drop(state);
        self.0.changed.notify_all();
        thread.into_iter().for_each(|thread| _ = thread.join());
    }
}
