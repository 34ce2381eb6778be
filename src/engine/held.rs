//! Jobs that wait for a CUDA stream before their router sees them. They hold no credit, block or lease meanwhile.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::base::error::{Error, Result, error};
use crate::base::promise::Promise;
use crate::base::runtime::{unless, within};
use crate::base::sync::lock;
use crate::flow::Tracked;
use crate::link::failures::locally_unregistered;
use crate::link::job::{Job, Selection};
use crate::memory::Mark;

/// An engine's. Its lock comes before a peer's, and is held while a job goes to its link, so that a withdrawal which
/// comes here first misses none.
#[derive(Default)]
pub struct Held(Mutex<State>);

/// Its tasks are bounded as those of all batches are.
#[derive(Default)]
struct State {
    last_number: u64,
    /// Each with what ends its wait.
    jobs: BTreeMap<u64, (Tracked<Job>, Promise<()>)>,
    /// When the oldest job last started. The later ones may be queued behind it, so that is progress for them.
    moved_at: Option<Instant>,
    closed: Option<Error>,
}

impl Held {
    /// Gives a task for the control thread. It hands the job to `launch` once the marks have passed, or fails it if
    /// for `limit` neither it nor the oldest job starts.
    pub fn hold<F: FnOnce(Tracked<Job>)>(
        self: &Arc<Self>,
        mut job: Tracked<Job>,
        marks: Vec<Mark>,
        limit: Duration,
        launch: F,
    ) -> impl Future<Output = ()> + use<F> {
        let (state, ended) = (&mut *lock(&self.0), Promise::default());
        job.await_stream();
        // An unregister or a destroy may have been here since the job was bound.
        match &state.closed {
            Some(why) => Selection::All.fail_job(&mut job, why),
            None => Selection::CLOSED_REGIONS.fail_job(&mut job, &locally_unregistered()),
        }
        state.last_number += 1;
        let (held, number) = (self.clone(), state.last_number);
        if job.has_ended() {
            ended.set(());
        } else {
            state.jobs.insert(number, (job, ended.clone()));
        }
        unless(ended, async move {
            let (mut passed, mut left) = (pin!(all_of(marks)), limit);
            let result = loop {
                if let Some(result) = within(left, &mut passed).await {
                    break result;
                }
                left = lock(&held.0).moved_at.map_or(Duration::ZERO, |at| limit.saturating_sub(at.elapsed()));
                if left.is_zero() {
                    break Err(error!(Timeout, "it could not start within {limit:?}; is the GPU stuck?"));
                }
            };
            let state = &mut *lock(&held.0);
            let Some((mut job, _)) = state.jobs.remove(&number) else { return };
            match result {
                Ok(()) => {
                    let now = Instant::now();
                    if state.jobs.keys().next().is_none_or(|&oldest| oldest > number) {
                        state.moved_at = Some(now);
                    }
                    job.pass_stream(now);
                    launch(job);
                }
                Err(why) => job.fail(&why, |_, _| true),
            }
        })
    }

    pub fn withdraw(&self, selection: Selection, why: &Error) {
        let state = &mut *lock(&self.0);
        if selection == Selection::All {
            state.closed = Some(why.clone());
        }
        state.jobs.retain(|_, (job, ended)| {
            selection.fail_job(job, why);
            if job.has_ended() {
                ended.set(());
            }
            !job.has_ended()
        });
    }
}

async fn all_of(marks: Vec<Mark>) -> Result<()> {
    for mark in marks {
        mark.get().await?;
    }
    Ok(())
}
