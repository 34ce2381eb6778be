//! Registered memory that belongs to a Python object, which must outlive the registration.
//!
//! This is not left to Python, where Ctrl-C can come between any two steps, and finalizers may never run.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use pyo3::prelude::*;
use weir::internal::base::error::{ErrorKind, Result};
use weir::internal::base::sync::lock;
use weir::internal::memory::RegionSpec;

use crate::calls::released;
use crate::engine::Engine;

/// One for each open loan of an engine. It is locked only under the GIL, so no fork finds it locked. Those that
/// leave it are given back to Python, whose code may run as they go.
#[derive(Default)]
pub struct Keepers(Mutex<HashMap<u64, Py<PyAny>>>);

impl Keepers {
    pub fn take_all(&self, _: Python<'_>) -> Vec<Py<PyAny>> {
        lock(&self.0).drain().map(|(_, keeper)| keeper).collect()
    }
}

/// Dropping it leaves the memory registered, until the engine closes.
#[pyclass(frozen, module = "weir._native")]
pub struct Loan {
    #[pyo3(get)]
    engine: Py<Engine>,
    #[pyo3(get)]
    address: u64,
    #[pyo3(get)]
    nbytes: u64,
    number: u64,
    /// How unregistering went. A second `close` waits for it, and keeps the keeper too if it failed.
    closed: OnceLock<Result<()>>,
}

impl Loan {
    /// # Safety
    /// `keeper` holds the memory in place.
    pub unsafe fn new(engine: Bound<'_, Engine>, spec: RegionSpec, keeper: Py<PyAny>) -> PyResult<Self> {
        static LAST: AtomicU64 = AtomicU64::new(0);
        let (py, handle) = (engine.py(), &engine.get().handle);
        let (address, nbytes, remote_accessible) = (spec.start, spec.length, spec.remote_accessible);
        // SAFETY: the keeper holds the memory, and goes only after `close` or the engine's end.
        handle.call(py, |engine| unsafe { engine.registrar.register(vec![spec]) })?;
        let number = LAST.fetch_add(1, Relaxed);
        lock(&engine.get().keepers.0).insert(number, keeper);
        let published = match remote_accessible {
            true => handle.call(py, |engine| {
                engine.publication.await_publication();
                Ok(())
            }),
            false => Ok(()),
        };
        let loan = Self { engine: engine.unbind(), address, nbytes, number, closed: OnceLock::new() };
        // A caller that gets an exception has no loan to close.
        published.and_then(|()| py.check_signals()).inspect_err(|_| _ = loan.close(py))?;
        Ok(loan)
    }
}

#[pymethods]
impl Loan {
    /// `None` once it is closed.
    fn keeper(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        lock(&self.engine.get().keepers.0).get(&self.number).map(|keeper| keeper.clone_ref(py))
    }

    /// Gives the keeper back.
    fn close(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        released(py, || {
            // Closing the engine has fenced every region.
            let Ok(engine) = self.engine.get().handle.get() else { return Ok(()) };
            match self.closed.get_or_init(|| engine.registrar.unregister(&[self.address])) {
                // The engine may have closed meanwhile.
                Err(why) if why.kind() != ErrorKind::NotRegistered => Err(why.clone()),
                _ => Ok(()),
            }
        })?;
        Ok(lock(&self.engine.get().keepers.0).remove(&self.number))
    }
}
