//! An engine's life: its start, and its end by closing, by a fork or by the interpreter's exit.

use std::ptr::without_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use pyo3::prelude::*;
use weir::internal::base::error::{Error, ErrorKind, Result};
use weir::internal::base::promise::Promise;
use weir::internal::base::settings::Settings;
use weir::internal::base::sys;
use weir::internal::engine::{Engine, cannot_start};
use weir::internal::ffi::boundary::catching_panics;
use weir::internal::ffi::handles;

use crate::arguments::names;
use crate::calls::released;

/// From then on every call fails, which is no news.
pub static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// An engine in the C faces' table, which knows when it has been destroyed, or left behind by a fork.
pub struct Handle {
    number: usize,
    process: u32,
}

impl Handle {
    /// A store or a NIC can take seconds, and neither can be interrupted. So another thread waits for them, and
    /// an engine that nobody wants any more goes with the promise.
    pub fn start(py: Python<'_>, name: String, metadata: String, nics: String) -> PyResult<Arc<Self>> {
        destroy_at_exit(py)?;
        let create = move || {
            let engine = Engine::create(&metadata, &name, Settings::from_environment()?)?;
            engine.transports.install_best_among(&names(&nics)).inspect_err(|_| engine.destroy())?;
            Ok(Arc::new(Self { number: handles::insert(engine).addr(), process: std::process::id() }))
        };
        released(py, || {
            let started = Promise::default();
            let starting = started.clone();
            sys::spawn_thread("weir-start", move || starting.set(catching_panics(create)))
                .map_err(cannot_start)?;
            started.block()?
        })
    }

    pub fn get(&self) -> Result<Arc<Engine>> {
        let closed = "the engine is closed, or was started before this process was forked";
        handles::get(without_provenance_mut(self.number))
            .map_err(|_| Error::new(ErrorKind::Cancelled, closed))
    }

    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    pub fn destroy(&self) {
        let _ = handles::destroy(without_provenance_mut(self.number));
    }

    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Arc<Engine>) -> Result<T> + Send,
    ) -> PyResult<T> {
        released(py, || work(&self.get()?))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// Destroys every engine before the interpreter frees memory that peers may still be writing to.
///
/// `atexit` drops its arguments once all its functions have run, so those can still use their engines.
#[pyclass(frozen)]
struct AtExit {
    /// A forked child drops its parent's.
    process: u32,
}

impl Drop for AtExit {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            IS_EXITING.store(true, Relaxed);
            handles::destroy_all();
        }
    }
}

fn destroy_at_exit(py: Python<'_>) -> PyResult<()> {
    /// `multiprocessing` empties the list of a child that it forks.
    static ARRANGED_IN: AtomicU32 = AtomicU32::new(0);
    let process = std::process::id();
    if ARRANGED_IN.swap(process, Relaxed) != process {
        py.import("atexit")?
            .call_method1("register", (py.import("builtins")?.getattr("id")?, AtExit { process }))?;
    }
    Ok(())
}
