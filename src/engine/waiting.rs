//! Waiting for, cancelling and freeing batches.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Engine;
use super::batch::{Batch, TaskState};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::interrupt;
use crate::base::sync::lock;
use crate::link::job::Selection;

impl Engine {
    /// Waits for a batch that goes to `peer`, and cancels it once `timeout` has passed since `began`.
    pub fn finish(&self, batch: &Batch, peer: &str, began: Instant, timeout: Option<Duration>) -> Result<()> {
        let deadline = timeout.and_then(|timeout| began.checked_add(timeout));
        self.wait_until(batch, deadline).unwrap_or_else(|| {
            let timeout = timeout.unwrap_or_default();
            let why =
                error!(Timeout, "not done after {timeout:?}; is {peer} frozen, or the timeout too short?");
            self.end_batch(batch, &why);
            // To a timeout, the link has added how far it got and what it was waiting for.
            batch.wait(deadline).unwrap_or(Err(why.clone())).map_err(|first| match first.kind() {
                ErrorKind::Timeout => first,
                _ => error!(Timeout, "{why} Before that, {first}"),
            })
        })
    }

    /// As `Batch::wait`, but the host may interrupt it, which cancels the batch.
    pub fn wait_until(&self, batch: &Batch, deadline: Option<Instant>) -> Option<Result<()>> {
        interrupt::wait(deadline, |until| batch.wait(until)).unwrap_or_else(|why| {
            self.end_batch(batch, &why);
            Some(Err(why))
        })
    }

    pub fn batch(&self, batch: u64) -> Result<Arc<Batch>> {
        self.batches.get(batch)
    }

    pub fn task_state(&self, batch: u64, task: usize) -> Result<TaskState> {
        self.batches.get(batch)?.poll(task)
    }

    pub fn batch_state(&self, batch: u64) -> Result<TaskState> {
        Ok(self.batches.get(batch)?.poll_all())
    }

    /// Gives the batch's first failure, if it had one. Running out of time stops nothing.
    pub fn wait(&self, batch: u64, limit: Option<Duration>) -> Result<()> {
        let batch = self.batches.get(batch)?;
        batch.wait(limit.map(|limit| Instant::now() + limit)).unwrap_or_else(|| {
            let (waiting, all) = batch.progress();
            Err(error!(
                StillRunning,
                "{waiting} of {all} tasks are still running; wait again, or cancel the batch"
            ))
        })
    }

    /// On return every task is final: none touches local memory, and no write lands.
    pub fn cancel(&self, batch: u64) -> Result<()> {
        self.cancel_because(batch, &error!(Cancelled, "the batch was cancelled"))
    }

    pub fn cancel_because(&self, batch: u64, why: &Error) -> Result<()> {
        self.end_batch(&*self.batches.get(batch)?, why);
        Ok(())
    }

    fn end_batch(&self, batch: &Batch, why: &Error) {
        self.stop_batch(batch, why);
        batch.seals()();
    }

    /// Returns once every task of any batch that has failed by now shows it.
    pub(super) fn await_seals(&self) {
        let batches: Vec<_> = lock(&self.withholding).values().filter_map(Weak::upgrade).collect();
        Vec::from_iter(batches.iter().map(|batch| batch.seals())).into_iter().for_each(|wait| wait());
    }

    /// The part of a cancel that does not wait. Before several cancels, it lets their waits overlap.
    pub fn stop_batch(&self, batch: &Batch, why: &Error) {
        if batch.progress().0 > 0 {
            self.links.withdraw(Selection::Batch(batch.id), why);
            batch.end_announcing(|_| true, Some(why));
        }
    }

    /// Its id turns invalid, and its unfinished tasks go on.
    pub fn forget_batch(&self, batch: u64) {
        let _ = self.batches.remove(batch);
    }

    pub fn free_batch(&self, batch: u64) -> Result<()> {
        match self.batches.get(batch)?.progress() {
            (0, _) => self.batches.remove(batch),
            (waiting, all) => Err(error!(
                Busy,
                "{waiting} of {all} tasks are unfinished; wait for them, or call weir_cancel"
            )),
        }
    }
}
