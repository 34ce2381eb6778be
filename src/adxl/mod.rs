//! What `adxl::AdxlEngine` and `hixl::Hixl` do, whoever moves the bytes: an engine, or the vendor's library.

pub mod fabric;
pub mod guard;
mod handles;
mod mover;
mod native;
mod options;
mod requests;
mod status;

use std::cell::Cell;
use std::time::{Duration, Instant};

pub use mover::{Descriptor, Memory};
pub use options::Options;
pub use status::{Failure, Outcome};

use crate::base::error::error;
use crate::base::logging;
use crate::base::settings::Settings;
use crate::wire::Op;
use guard::{Guard, Vendor};
use handles::next_handle;
use mover::{Mover, STALL, Unfinished};
use native::Native;
use requests::Requests;

thread_local! {
    /// The request that this thread polled last, if it was still running.
    static AWAITED: Cell<Option<u64>> = const { Cell::new(None) };
}

pub struct Adxl {
    mover: Box<dyn Mover>,
    fail_together: bool,
    requests: Requests,
}

impl Adxl {
    /// With a `vendor`, this is guard mode.
    pub fn initialize(
        name: &str,
        options: &Options,
        settings: Settings,
        vendor: Option<Box<dyn Vendor>>,
    ) -> Outcome<Self> {
        logging::start();
        let mover: Box<dyn Mover> = match vendor {
            Some(vendor) => Box::new(Guard::start(name, vendor, options.auto_connects(), &settings)?),
            None => Box::new(Native::start(name, options.apply_to(settings)?)?),
        };
        Ok(Self { mover, fail_together: options.fail_together(), requests: Requests::default() })
    }

    /// Ends all work and lets go of the regions that are left.
    pub fn finalize(&self) {
        self.mover.stop();
    }

    /// # Safety
    /// As for `Engine::register`.
    pub unsafe fn register(&self, memory: Memory) -> Outcome<u64> {
        // SAFETY: the same contract.
        unsafe { self.mover.register(memory) }
    }

    pub fn deregister(&self, handle: u64) -> Outcome {
        self.mover.deregister(handle)
    }

    pub fn connect(&self, peer: &str, timeout: Duration) -> Outcome {
        self.mover.connect(peer, timeout)
    }

    /// Ends the transfers to `peer` that began before it, and reclaims its requests.
    ///
    /// Mooncake disconnects to abandon requests, but also while its other threads use the link. So
    /// work that is getting somewhere has most of `timeout` to finish, unless the caller has just been
    /// told to wait for it. Then it is giving up, and has already handed the buffers back.
    pub fn disconnect(&self, peer: &str, timeout: Duration) -> Outcome {
        let (began, newest) = (Instant::now(), next_handle());
        let gives_up = AWAITED.get().is_some_and(|request| self.requests.is_open_to(peer, request));
        let (grace, mut moved_at) = (if gives_up { Duration::ZERO } else { timeout * 3 / 4 }, began);
        while self.requests.is_busy(peer, newest) && began.elapsed() < grace {
            moved_at = self.mover.progress_at(peer).map_or(moved_at, |at| at.max(moved_at));
            if moved_at.elapsed() >= STALL {
                break;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        let why = error!(Cancelled, "Disconnect stopped the transfer to {peer}");
        let unfinished =
            match (self.requests.reclaim(peer, newest, &why), self.requests.has_call(peer, newest)) {
                (_, true) => Unfinished::Calls,
                (true, false) => Unfinished::Requests,
                (false, false) => Unfinished::Nothing,
            };
        self.mover.disconnect(peer, unfinished, began + timeout)
    }

    /// # Safety
    /// As for `Engine::transfer_sync`.
    pub unsafe fn transfer(
        &self,
        peer: &str,
        op: Op,
        descriptors: &[Descriptor],
        timeout: Duration,
    ) -> Outcome {
        let _call = self.requests.enter(peer);
        // SAFETY: the same contract.
        unsafe { self.mover.transfer(peer, op, descriptors, timeout) }
    }

    /// # Safety
    /// As for `Engine::transfer_async`.
    pub unsafe fn start(&self, peer: &str, op: Op, descriptors: &[Descriptor]) -> Outcome<u64> {
        self.requests.check_room()?;
        // SAFETY: the same contract.
        Ok(self.requests.add(peer, unsafe { self.mover.start(peer, op, descriptors) }?))
    }

    /// `None` while the request runs. Its outcome is given once, and that frees it.
    pub fn poll(&self, request: u64) -> Outcome<Option<Outcome>> {
        let ended = self.requests.take_outcome(request);
        AWAITED.set(matches!(ended, Ok(None)).then_some(request));
        let Some((peer, outcome)) = ended? else { return Ok(None) };
        if let Err(failure) = &outcome {
            if self.fail_together {
                let why = error!(Cancelled, "it was stopped because another request to {peer} failed");
                self.requests.reclaim(&peer, u64::MAX, &why);
            }
            self.mover.recover(&peer, failure);
        }
        Ok(Some(outcome))
    }
}
