//! What `adxl::AdxlEngine` and `hixl::Hixl` do, whoever moves the bytes: an engine, or the vendor's library.

pub mod fabric;
pub mod guard;
mod native;
mod options;
mod requests;
mod status;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use options::Options;
pub use status::{Failure, Outcome};

use crate::base::error::{Error, error};
use crate::base::logging;
use crate::base::settings::Settings;
use crate::wire::Op;
use guard::{Guard, Vendor};
use native::Native;
use requests::{Request, Requests};

/// `disconnect` lets earlier transfers finish, unless nothing has moved for this long.
const STALL: Duration = Duration::from_millis(500);

/// Laid out as ADXL's `TransferOpDesc`, so that a caller's vector need not be copied.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub local: usize,
    pub remote: usize,
    pub length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub start: usize,
    pub length: usize,
    /// The caller's word, which only the vendor is given.
    pub is_host: bool,
}

/// The part that moves bytes. The `unsafe` methods have the contracts of their namesakes in `Engine`.
trait Mover: Send + Sync {
    unsafe fn register(&self, memory: Memory) -> Outcome<u64>;
    fn deregister(&self, handle: u64) -> Outcome;
    fn connect(&self, peer: &str, timeout: Duration) -> Outcome;
    /// With `is_busy`, transfers from before are still running, and must be stopped.
    fn disconnect(&self, peer: &str, is_busy: bool, deadline: Instant) -> Outcome;
    unsafe fn transfer(&self, peer: &str, op: Op, descriptors: &[Descriptor], timeout: Duration) -> Outcome;
    unsafe fn start(&self, peer: &str, op: Op, descriptors: &[Descriptor]) -> Outcome<Arc<dyn Request>>;
    /// Follows each request that is reported as failed.
    fn recover(&self, peer: &str, failure: &Failure);
    /// Changes while bytes move.
    fn progress(&self) -> u64;
    fn stop(&self);
}

/// Handles of regions and requests. None is 0 or ever reused, so a stale one names nothing.
fn next_handle() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

fn unknown_region(handle: u64) -> Error {
    error!(Invalid, "{handle:#x} is not a registered region; pass the handle from RegisterMem, once")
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
    /// work that is getting somewhere has most of `timeout` to finish.
    pub fn disconnect(&self, peer: &str, timeout: Duration) -> Outcome {
        let (began, newest) = (Instant::now(), next_handle());
        let (mut progress, mut moved_at) = (self.mover.progress(), began);
        let mut is_busy = self.requests.is_busy(peer, newest);
        while is_busy && began.elapsed() < timeout * 3 / 4 && moved_at.elapsed() < STALL {
            std::thread::sleep(Duration::from_micros(200));
            let earlier = std::mem::replace(&mut progress, self.mover.progress());
            if progress != earlier {
                moved_at = Instant::now();
            }
            is_busy = self.requests.is_busy(peer, newest);
        }
        self.requests.reclaim(peer, newest, &error!(Cancelled, "Disconnect stopped the transfer to {peer}"));
        self.mover.disconnect(peer, is_busy, began + timeout)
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
        let Some((peer, outcome)) = self.requests.take_outcome(request)? else { return Ok(None) };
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
