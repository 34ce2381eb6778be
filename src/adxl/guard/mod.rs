//! Guard mode: the vendor's library moves the bytes, but only through Weir's credits and leases.
//!
//! A transfer holds a lease on each region that it uses, and enters the vendor a piece at a time, each
//! under a claim of credits. A piece that the vendor has not provably finished is *stranded*: it keeps
//! its credits and leases until the vendor has disconnected its peer.

mod asynchronous;
mod background;
mod blocking;
mod credits;
mod ledger;
mod regions;
mod state;
#[cfg(test)]
mod tests;
mod vendor;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub use vendor::{Answer, State, Vendor, open_library};

use super::handles::{next_handle, unknown_region};
use super::mover::{Descriptor, Memory, Mover, Unfinished};
use super::requests::Request;
use super::status::{Failure, Outcome};
use crate::base::settings::Settings;
use crate::base::sync::{lock, write};
use crate::memory::Region;
use crate::wire::Op;
use state::{Core, DISCONNECT_TIMEOUT, GUARDS, guards};
use vendor::{ALREADY_CONNECTED, checked};

pub(super) struct Guard(Arc<Core>);

impl Guard {
    pub fn start(
        name: &str,
        vendor: Box<dyn Vendor>,
        auto_connects: bool,
        settings: &Settings,
    ) -> Outcome<Self> {
        checked("Initialize", vendor.initialize())?;
        let core = Core::new(name, vendor, auto_connects, settings);
        crate::base::logging::announce(format_args!(
            "the engine {name}, which guards the vendor's library, with {} descriptors in flight at most",
            core.pool
        ));
        Ok(Self(core))
    }
}

/// The region takes no new lease meanwhile.
fn wait_for_transfers(region: &Arc<Region>) -> Outcome {
    while region.is_leased() {
        guards().iter().try_for_each(|guard| guard.free_stranded_on(region))?;
        std::thread::sleep(Duration::from_micros(500));
    }
    Ok(())
}

impl Mover for Guard {
    unsafe fn register(&self, memory: Memory) -> Outcome<u64> {
        let core = &self.0;
        let region = core.regions.insert(memory.start as u64, memory.length as u64)?;
        // SAFETY: the same contract.
        let registered = core.call("RegisterMem", |vendor| unsafe { vendor.register(memory) });
        let (handle, vendors) = (next_handle(), registered.inspect_err(|_| core.regions.remove(&region))?);
        lock(&core.handles).insert(handle, (region, vendors));
        Ok(handle)
    }

    /// After a failure the region is as it was, and the call can be made again.
    fn deregister(&self, handle: u64) -> Outcome {
        let core = &self.0;
        let (region, vendors) = lock(&core.handles).remove(&handle).ok_or_else(|| unknown_region(handle))?;
        let _barred = core.regions.bar(&region);
        wait_for_transfers(&region)
            // SAFETY: the handle is the vendor's, and was open while the map had it.
            .and_then(|()| core.call("DeregisterMem", |vendor| unsafe { vendor.deregister(vendors) }))
            .map(|()| core.regions.remove(&region))
            .inspect_err(|_| _ = lock(&core.handles).insert(handle, (region.clone(), vendors)))
    }

    fn connect(&self, peer: &str, timeout: Duration) -> Outcome {
        self.0.call("Connect", |vendor| match vendor.connect(peer, timeout) {
            // Mooncake takes this for a failure.
            Err(ALREADY_CONNECTED) => Ok(()),
            answer => answer,
        })?;
        lock(&self.0.connected).insert(peer.into());
        Ok(())
    }

    fn disconnect(&self, peer: &str, unfinished: Unfinished, deadline: Instant) -> Outcome {
        lock(&self.0.connected).remove(peer);
        if unfinished == Unfinished::Calls {
            blocking::stop_calls(&self.0, peer);
        }
        self.0.disconnect(peer, deadline)
    }

    unsafe fn transfer(&self, peer: &str, op: Op, descriptors: &[Descriptor], timeout: Duration) -> Outcome {
        // SAFETY: the same contract.
        unsafe { blocking::transfer(&self.0, &peer.into(), op, descriptors, timeout) }
    }

    unsafe fn start(&self, peer: &str, op: Op, descriptors: &[Descriptor]) -> Outcome<Arc<dyn Request>> {
        // SAFETY: the same contract.
        unsafe { asynchronous::start(&self.0, peer.into(), op, descriptors) }
    }

    fn recover(&self, peer: &str, _: &Failure) {
        self.0.disconnect_stranded(peer, Instant::now() + DISCONNECT_TIMEOUT);
    }

    fn progress_at(&self, peer: &str) -> Option<Instant> {
        lock(&self.0.progress).get(peer).copied()
    }

    fn stop(&self) {
        let core = &self.0;
        core.is_stopping.store(true, Relaxed);
        core.credits.wake();
        core.background.stop();
        let mut vendor = write(&core.vendor);
        vendor.take().into_iter().for_each(Vendor::finalize);
        lock(&core.stranded).clear();
        drop(vendor);
        // The other engines' transfers may still use its regions.
        let regions: Vec<_> = lock(&core.handles).values().map(|(region, _)| region.clone()).collect();
        let _barred: Vec<_> = regions.iter().map(|region| core.regions.bar(region)).collect();
        if let Err(failure) = regions.iter().try_for_each(wait_for_transfers) {
            log::error!("Finalize: {}", failure.why);
        }
        lock(&GUARDS).retain(|guard| guard.as_ptr() != Arc::as_ptr(core));
    }
}
