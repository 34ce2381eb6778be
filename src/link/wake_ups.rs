//! Lets staging, or another thread, wake a machine, and tells the machine what for.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::base::sync::lock;
use crate::base::sys::EventFd;
use crate::memory::{Staging, StagingHandle};

pub struct WakeUps {
    pub staging: Arc<Staging>,
    shared: Arc<Shared>,
}

struct Shared {
    woken: Mutex<BTreeSet<u64>>,
    /// Spares an ordinary turn the lock. A turn that misses it is followed by another, as the eventfd rings.
    any: AtomicBool,
    event_fd: EventFd,
}

struct Call(Arc<Shared>, u64);

impl Wake for Call {
    fn wake(self: Arc<Self>) {
        let mut woken = lock(&self.0.woken);
        woken.insert(self.1);
        if !self.0.any.swap(true, Relaxed) {
            self.0.event_fd.ring();
        }
    }
}

impl WakeUps {
    pub fn new(staging: Arc<Staging>) -> io::Result<Self> {
        let (woken, any) = Default::default();
        Ok(Self { staging, shared: Arc::new(Shared { woken, any, event_fd: EventFd::new()? }) })
    }

    /// A staging handle whose wake-ups come out of `take` as `id`.
    pub fn staging_handle(&self, id: u64) -> StagingHandle {
        StagingHandle::new(self.staging.clone(), self.waker(id))
    }

    pub fn waker(&self, id: u64) -> Waker {
        Waker::from(Arc::new(Call(self.shared.clone(), id)))
    }

    /// Readable while `take` has something to give.
    pub fn fd(&self) -> RawFd {
        self.shared.event_fd.fd()
    }

    #[cfg(test)]
    pub fn is_woken(&self) -> bool {
        self.shared.any.load(Relaxed)
    }

    pub fn take(&self) -> Option<BTreeSet<u64>> {
        if !self.shared.any.load(Relaxed) {
            return None;
        }
        let mut woken = lock(&self.shared.woken);
        self.shared.any.store(false, Relaxed);
        self.shared.event_fd.clear();
        Some(std::mem::take(&mut woken))
    }
}
