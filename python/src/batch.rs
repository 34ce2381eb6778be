//! A transfer that is under way.

use std::sync::Arc;
use std::time::Instant;

use pyo3::prelude::*;
use weir::internal::base::error::{Error, ErrorKind, Result};
use weir::internal::base::sys::write_to_standard_error;
use weir::internal::engine;
use weir::internal::memory::StreamName;

use crate::arguments::{Unsigned, limit};
use crate::calls::{released, released_in_drop};
use crate::doorbell::Doorbell;
use crate::engine::Engine;

/// Dropping it cancels the transfer only if that may use memory which is not registered, and so has no fence.
#[pyclass(frozen, module = "weir._native")]
pub struct Batch {
    pub engine: Py<Engine>,
    pub batch: Arc<engine::Batch>,
    pub peer: String,
    pub began: Instant,
}

/// A handle, and the GPU whose default stream it means if the caller knows that.
pub struct Stream(pub StreamName);

impl<'py> FromPyObject<'_, 'py> for Stream {
    type Error = PyErr;

    fn extract(parts: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (handle, gpu): (Unsigned, _) = parts.extract()?;
        Ok(Self(StreamName { handle: handle.0 as usize, gpu }))
    }
}

/// Mooncake's `*_on_cuda` methods have no way to report a failure, and the stream must not go on with wrong bytes.
fn end_process(why: &Error) {
    // Only the engine's end cancels such a transfer.
    if why.kind() != ErrorKind::Cancelled {
        let line = format!(
            "weir: a transfer on a CUDA stream failed, so the process ends, as with Mooncake: {why}\n"
        );
        let _ = write_to_standard_error(line.as_bytes());
        // SAFETY: it runs none of the process's code.
        unsafe { libc::_exit(1) }
    }
}

impl Batch {
    /// For a new batch. A signal's exception a moment later would leave the caller with no way to stop it.
    pub fn unless_interrupted(self, py: Python<'_>) -> PyResult<Self> {
        py.check_signals().inspect_err(|_| self.cancel(py))?;
        Ok(self)
    }

    /// Gives whether the batch has completed. Its result outlasts the engine.
    fn outcome(
        &self,
        py: Python<'_>,
        wait: impl FnOnce(&engine::Engine) -> Option<Result<()>> + Send,
    ) -> PyResult<bool> {
        let handle = &self.engine.get().handle;
        released(py, || {
            let result = match handle.get() {
                Ok(engine) => wait(&engine),
                Err(why) if handle.is_forked() => return Err(why),
                Err(why) => self.batch.wait(Some(Instant::now())).or(Some(Err(why))),
            };
            Ok(result.transpose()?.is_some())
        })
    }

    fn stop(&self) {
        // A closed engine has ended its batches.
        let _ = self.engine.get().handle.get().map(|engine| engine.batches.cancel(self.batch.id));
    }
}

#[pymethods]
impl Batch {
    #[getter]
    fn id(&self) -> u64 {
        self.batch.id
    }

    /// Gives whether all of it has completed within `timeout`, and raises if any part failed. Running out of
    /// time stops nothing, and Ctrl-C cancels it.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let deadline = limit(timeout)?.and_then(|timeout| Instant::now().checked_add(timeout));
        self.outcome(py, |engine| engine.batches.wait_until(&self.batch, deadline))
    }

    /// As `wait`, but it cancels the transfer once that has lasted for `timeout`.
    fn finish(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = limit(timeout)?;
        self.outcome(py, |engine| Some(engine.batches.finish(&self.batch, &self.peer, self.began, timeout)))
            .map(drop)
    }

    /// The part of `cancel` that does not wait for the peer.
    fn begin_cancel(&self, py: Python<'_>) {
        let why = Error::new(ErrorKind::Cancelled, "the batch was cancelled");
        py.detach(|| {
            _ = self.engine.get().handle.get().map(|engine| engine.batches.stop_batch(&self.batch, &why))
        });
    }

    pub fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.stop());
    }

    unsafe fn stream_wait(&self, py: Python<'_>, stream: Stream) -> PyResult<()> {
        // SAFETY: the crate's contract.
        self.engine
            .get()
            .handle
            .call(py, |engine| unsafe { engine.ordering.make_wait(&self.batch, stream.0, |_| ()) })
    }

    /// As `stream_wait`, but a failure ends the process, and the transfer goes on when this object is dropped.
    unsafe fn leave_to_stream(&self, py: Python<'_>, stream: Stream) -> PyResult<()> {
        // The caller's next launch may load a kernel, which would hold such a transfer up and so end the process.
        if self.batch.needs_cuda() {
            return self.wait(py, None).map(drop);
        }
        self.engine.get().handle.call(py, |engine| {
            // SAFETY: the crate's contract.
            unsafe { engine.ordering.make_wait(&self.batch, stream.0, end_process) }?;
            // With no id, nothing can cancel it.
            engine.batches.forget_batch(self.batch.id);
            Ok(())
        })
    }

    /// Only after a `wait`, which refuses a forked child.
    fn ring_when_finished(&self, py: Python<'_>, doorbell: &Doorbell) {
        py.detach(|| self.batch.wake_when_finished(doorbell.waker(self.batch.id)));
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let Ok(engine) = self.engine.get().handle.get() else { return };
        if !self.engine.get().is_registered_only && self.batch.progress().0 > 0 {
            released_in_drop(|| self.stop());
        }
        engine.batches.forget_batch(self.batch.id);
    }
}
