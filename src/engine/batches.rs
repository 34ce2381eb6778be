//! An engine's batches: submitting to them, and waiting for, cancelling and freeing them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::batch::{BATCH_TASKS_MAX, Batch, TaskState};
use super::batch_table::BatchTable;
use super::context::Context;
use super::peers::{Peers, trimmed};
use super::plan::{Call, Plan, Request, STOP_PER_SPAN, Spans, Timeout};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::interrupt;
use crate::flow;
use crate::link::job::{SPARE_DESCRIPTORS, Selection};
use crate::memory::Mark;
use crate::wire::{Notice, Op};

pub struct Batches {
    context: Arc<Context>,
    peers: Arc<Peers>,
    table: BatchTable,
}

impl Batches {
    pub(super) fn new(context: Arc<Context>, peers: Arc<Peers>) -> Self {
        Self { context, peers, table: BatchTable::default() }
    }

    pub(super) fn clear(&self) {
        self.table.clear();
        SPARE_DESCRIPTORS.clear();
        flow::drop_spares();
    }

    /// The capacity only bounds the requests: it reserves nothing.
    pub fn allocate_batch(&self, capacity: usize) -> Result<u64> {
        let batch = Batch::new(&self.context.batches, capacity);
        self.table.insert(&batch).map(|()| batch.id)
    }

    /// Adds all the requests to the batch, or none. `notice` goes to the first request's peer once
    /// the whole batch has completed.
    ///
    /// # Safety
    /// A local range that is not registered stays mapped, and is Weir's to read or write, until its task ends.
    pub unsafe fn submit<R>(&self, batch: u64, requests: R, notice: Option<Notice>) -> Result<()>
    where
        R: ExactSizeIterator<Item = Result<Request>>,
    {
        let batch = self.table.get(batch)?;
        batch.check_room(0, requests.len())?;
        if !self.context.has_transport() && requests.len() > 0 {
            return Err(error!(
                Invalid,
                "no transport is installed; call installTransport, or create the engine with auto_discover"
            ));
        }
        let (count, mut plan) = (requests.len(), Plan::default());
        let (mut first, mut places) = (None, BTreeMap::new());
        let job_of = |plan: &mut Plan, key @ (segment, op)| {
            // Nearly every submit has one job, which needs no map.
            let is_first = first.replace(first.unwrap_or(key)).is_none();
            match places.get(&key) {
                _ if is_first => plan.add_job(&batch, self.peers.segment(segment)?, op, count),
                _ if first == Some(key) => Ok(0),
                Some(&place) => Ok(place),
                None => plan
                    .add_job(&batch, self.peers.segment(segment)?, op, 0)
                    .inspect(|&place| _ = places.insert(key, place)),
            }
        };
        let spans =
            requests.map(|request| request.map(|Request { op, segment, span }| ((segment, op), span)));
        // SAFETY: the same contract.
        unsafe { plan.bind(&self.context, spans, job_of) }?;
        plan.launch(&batch, count, notice)
    }

    /// # Safety
    /// As for `submit`.
    unsafe fn start(
        &self,
        batch: &Arc<Batch>,
        call: Call<'_>,
        spans: impl Spans,
        after: Option<Mark>,
        timeout: Option<Timeout>,
    ) -> Result<()> {
        let count = spans.len();
        batch.check_room(0, count)?;
        let mut plan = Plan::new(call.is_registered_only, after, timeout);
        let job = plan.add_job(batch, self.peers.named(call.peer)?, call.op, count)?;
        // SAFETY: the same contract.
        let bound = unsafe { plan.bind(&self.context, spans.map(|span| Ok(((), span))), |_, ()| Ok(job)) };
        call.check_still_bound().and(bound)?;
        plan.launch(batch, count, call.notice)
    }

    /// Starts a transfer in a new batch, and connects on demand.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn begin(&self, call: Call<'_>, spans: impl Spans) -> Result<Arc<Batch>> {
        // SAFETY: the same contract.
        unsafe { self.begin_after(call, spans, None, None) }
    }

    /// As `begin`. With `after`, the transfer is ordered on a stream. The caller stops it at `timeout`.
    ///
    /// # Safety
    /// As for `submit`.
    pub(super) unsafe fn begin_after(
        &self,
        call: Call<'_>,
        spans: impl Spans,
        after: Option<Mark>,
        timeout: Option<Timeout>,
    ) -> Result<Arc<Batch>> {
        let batch = Batch::new(&self.context.batches, spans.len());
        after.iter().for_each(|_| batch.mark_stream_ordered());
        self.table.insert(&batch)?;
        // SAFETY: the same contract.
        unsafe { self.start(&batch, call, spans, after, timeout) }
            .inspect_err(|_| self.forget_batch(batch.id))?;
        Ok(batch)
    }

    /// Returns by `timeout`, and is done with the local memory when it does. Without one, it lasts as long
    /// as the peer makes progress.
    ///
    /// # Safety
    /// A local range that is not registered is Weir's to read or write during the call.
    pub unsafe fn transfer(
        &self,
        call: Call<'_>,
        spans: impl Spans,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (began, batch, peer) =
            (Instant::now(), Batch::new(&self.context.batches, spans.len()), call.peer);
        // Stopping takes time for each descriptor, and that must fit within the timeout too.
        let count = spans.len().min(BATCH_TASKS_MAX) as u32;
        let began = began.checked_sub(STOP_PER_SPAN * count).unwrap_or(began);
        // SAFETY: the caller's contract, and `finish` ends every task.
        unsafe {
            self.start(&batch, call, spans, None, timeout.map(|length| Timeout { began, length, count }))
        }?;
        self.finish(&batch, peer, began, timeout)
    }

    /// `begin`, as the C faces call it.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn transfer_async(&self, peer: &str, op: Op, spans: impl Spans) -> Result<u64> {
        // SAFETY: the same contract.
        unsafe { self.begin(Call::plain(peer, op), spans) }.map(|batch| batch.id)
    }

    /// `transfer`, as the C faces call it.
    ///
    /// # Safety
    /// As for `transfer`.
    pub unsafe fn transfer_sync(
        &self,
        peer: &str,
        op: Op,
        spans: impl Spans,
        timeout: Duration,
    ) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.transfer(Call::plain(peer, op), spans, Some(timeout)) }
    }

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
        self.table.get(batch)
    }

    pub fn task_state(&self, batch: u64, task: usize) -> Result<TaskState> {
        self.table.get(batch)?.poll(task)
    }

    pub fn batch_state(&self, batch: u64) -> Result<TaskState> {
        Ok(self.table.get(batch)?.poll_all())
    }

    /// Gives the batch's first failure, if it had one. Running out of time stops nothing.
    pub fn wait(&self, batch: u64, limit: Option<Duration>) -> Result<()> {
        let batch = self.table.get(batch)?;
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
        self.end_batch(&*self.table.get(batch)?, why);
        Ok(())
    }

    fn end_batch(&self, batch: &Batch, why: &Error) {
        self.stop_batch(batch, why);
        batch.seals()();
    }

    /// The part of a cancel that does not wait. Before several cancels, it lets their waits overlap.
    pub fn stop_batch(&self, batch: &Batch, why: &Error) {
        if batch.progress().0 > 0 {
            self.context.links.withdraw(Selection::Batch(batch.id), why);
            batch.end_announcing(|_| true, Some(why));
        }
    }

    /// Ends all work that was submitted to this peer. On return it is final, as after `cancel`.
    pub fn cancel_peer(&self, name: &str) -> Result<()> {
        self.context.directory.check_name(trimmed(name))?;
        if let Some(peer) = self.peers.known(name) {
            let why = error!(Cancelled, "the peer's transfers were cancelled");
            self.context.links.withdraw(Selection::Peer(peer.key), &why);
            for batch in self.table.all() {
                batch.end_announcing(|announcing| announcing.peers.contains(&peer.key), Some(&why));
            }
            self.context.batches.await_seals();
        }
        Ok(())
    }

    /// Its id turns invalid, and its unfinished tasks go on.
    pub fn forget_batch(&self, batch: u64) {
        let _ = self.table.remove(batch, |_| Ok(()));
    }

    pub fn free_batch(&self, batch: u64) -> Result<()> {
        self.table.remove(batch, |batch| match batch.progress() {
            (0, _) => Ok(()),
            (waiting, all) => Err(error!(
                Busy,
                "{waiting} of {all} tasks are unfinished; wait for them, or call weir_cancel"
            )),
        })
    }
}
