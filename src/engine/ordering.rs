//! Transfers that start when a CUDA stream reaches them, and streams that wait for their end.
//!
//! Such a transfer waits for no default stream, here or at its target. Only such a transfer can be waited for, so no
//! default stream ever waits for a transfer that waits for one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::batch::Batch;
use super::batches::Batches;
use super::context::Context;
use super::plan::{Call, Spans, Timeout};
use crate::base::error::{Error, Result, error};
use crate::base::promise::Promise;
use crate::base::runtime::within;
use crate::directory::blocking::Blocking;
use crate::memory::{Gate, StreamName};

/// For a wait whose transfer needs the driver, while that is stuck. It keeps a cancel under 1 s.
const STALLED_MAX: Duration = Duration::from_millis(600);

pub struct Ordering {
    context: Arc<Context>,
    batches: Arc<Batches>,
    /// Stopping a batch waits for the links, which the control thread must not.
    stoppers: Blocking,
    has_pinned: AtomicBool,
}

impl Ordering {
    pub(super) fn new(context: Arc<Context>, batches: Arc<Batches>) -> Arc<Self> {
        Arc::new(Self { context, batches, stoppers: Blocking::default(), has_pinned: false.into() })
    }

    /// As `Batches::begin`, but no byte moves until the stream has finished the work that it has now. After `timeout`
    /// the transfer is stopped, whether it has started or not.
    ///
    /// # Safety
    /// As for `Batches::submit`, and the stream is live.
    pub unsafe fn begin(
        self: &Arc<Self>,
        call: Call<'_>,
        spans: impl Spans,
        stream: StreamName,
        timeout: Option<Duration>,
    ) -> Result<Arc<Batch>> {
        let began = Instant::now();
        // SAFETY: the caller's contract.
        let stream = unsafe { self.context.locator.stream(stream) }?;
        let start = self.context.staging.marks.of(&stream)?;
        let limit = timeout.map(|length| Timeout { began, length, count: 0 });
        // SAFETY: the caller's contract.
        let batch = unsafe { self.batches.begin_after(call, spans, Some(start), limit) }?;
        if let Some(timeout) = timeout {
            let (ordering, finished, late) = (self.clone(), Promise::default(), Arc::downgrade(&batch));
            let finishing = finished.clone();
            batch.when_finished(move |_| finishing.set(()));
            self.context.runtime.spawn(async move {
                if within(timeout.saturating_sub(began.elapsed()), finished.get()).await.is_none() {
                    let why = error!(
                        Timeout,
                        "not done after {timeout:?}; is the peer frozen, or the timeout too short?"
                    );
                    ordering.stop(late, why).await;
                }
            });
        }
        Ok(batch)
    }

    /// Holds up the work that the stream gets from now on, until every task of the batch has ended. If one has failed,
    /// `on_failure` is called first, perhaps under a link's lock.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn make_wait(
        self: &Arc<Self>,
        batch: &Arc<Batch>,
        stream: StreamName,
        on_failure: fn(&Error),
    ) -> Result<()> {
        if !batch.is_stream_ordered() {
            return Err(error!(
                Invalid,
                "a stream can wait only for a transfer that was started on a stream; start it on one, or wait on the host"
            ));
        }
        // SAFETY: the caller's contract.
        let stream = unsafe { self.context.locator.stream(stream) }?;
        // Pinning may wait for the stream, so none is left for later.
        if self.context.locator.has_met_gpu() && !self.has_pinned.swap(true, Relaxed) {
            self.context.locator.device_of(&stream).inspect(|gpu| self.context.staging.pin_all(gpu));
        }
        let (ordering, stuck) = (Arc::downgrade(self), Arc::downgrade(batch));
        let alarm = move |why: &Error| {
            // The stream is about to reuse the memory, so nothing that is unfinished may still complete.
            if stuck.upgrade().is_some_and(|batch| batch.doom(why)) {
                on_failure(why);
                ordering.upgrade().inspect(|ordering| {
                    ordering.context.runtime.spawn(ordering.clone().stop(stuck, why.clone()))
                });
            }
        };
        let stalled_max =
            if batch.needs_cuda() { STALLED_MAX } else { self.context.settings.timeout.max(STALLED_MAX) };
        let gate = Gate::close(&stream, stalled_max, alarm)?;
        batch.when_finished(move |failure| {
            failure.into_iter().for_each(on_failure);
            drop(gate);
        });
        Ok(())
    }

    async fn stop(self: Arc<Self>, batch: Weak<Batch>, why: Error) {
        let batches = self.batches.clone();
        let stop = move || {
            batch.upgrade().inspect(|batch| batches.stop_batch(batch, &why));
            Ok(())
        };
        // With no thread to be had, a late control thread is better than a transfer that never ends.
        let _ = match self.stoppers.run(stop.clone()) {
            Ok(stopped) => stopped.get().await,
            Err(_) => stop(),
        };
    }
}
