//! Tells an event loop which batches have finished, through one file however many there are.

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use weir::internal::base::sync::lock;
use weir::internal::base::sys::EventFd;

struct Shared {
    bell: EventFd,
    /// At most one id for each wait that was asked for.
    finished: Mutex<Vec<u64>>,
}

struct Ring(Arc<Shared>, u64);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        lock(&self.0.finished).push(self.1);
        self.0.bell.ring();
    }
}

#[pyclass(frozen, module = "weir._native")]
pub struct Doorbell(Arc<Shared>);

impl Doorbell {
    pub fn waker(&self, batch: u64) -> Waker {
        Arc::new(Ring(self.0.clone(), batch)).into()
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Arc::new(Shared { bell: EventFd::new()?, finished: Mutex::default() })))
    }

    /// Readable while `take` may have something.
    fn fileno(&self) -> RawFd {
        self.0.bell.fd()
    }

    fn take(&self) -> Vec<u64> {
        self.0.bell.clear();
        std::mem::take(&mut lock(&self.0.finished))
    }
}
