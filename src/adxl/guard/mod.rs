//! Guard mode: the vendor's library moves the bytes, but only through Weir's credits and leases.
//!
//! A transfer holds a lease on each region that it uses, and enters the vendor a piece at a time, each
//! under a claim of credits. A piece that the vendor has not provably finished is *stranded*: it keeps
//! its credits and leases until the vendor has disconnected its peer.

mod background;
mod blocking;
mod credits;
mod ledger;
mod regions;
mod stranded;
#[cfg(test)]
mod tests;
mod vendor;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::{Duration, Instant};

pub use vendor::{Answer, State, Vendor, open_library};

use super::requests::Request;
use super::{Descriptor, Failure, Memory, Mover, Outcome, STALL, Unfinished, next_handle, unknown_region};
use crate::base::error::{Error, error};
use crate::base::settings::Settings;
use crate::base::sync::{lock, read, write};
use crate::base::sys::PerProcess;
use crate::memory::{AscendContext, Lease, Region};
use crate::wire::Op;
use background::Background;
use credits::Credits;
use regions::Regions;
use stranded::Stranded;
use vendor::{ALREADY_CONNECTED, checked};

/// For a `Disconnect` of the guard's own that no caller's timeout bounds. Mooncake allows as much.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Every guard of the process, because one's transfer may reach another's region.
static GUARDS: PerProcess<Mutex<Vec<Weak<Core>>>> = PerProcess::new(Mutex::default);

pub(super) struct Guard(Arc<Core>);

struct Core {
    name: String,
    /// Read for each call into it, and `None` once it is finalized.
    vendor: RwLock<Option<Box<dyn Vendor>>>,
    context: AscendContext,
    /// The vendor connects on demand, so no `Disconnect` follows a failure unless the guard sends it.
    auto_connects: bool,
    /// Otherwise the caller sends it, but only to these: Mooncake sends one for each `Connect`.
    connected: Mutex<HashSet<Arc<str>>>,
    timeout: Duration,
    pool: u32,
    credits: Arc<Credits>,
    regions: Regions,
    /// Each region and the vendor's handle for it, by the guard's.
    handles: Mutex<HashMap<u64, (Arc<Region>, usize)>>,
    stranded: Mutex<Vec<Stranded>>,
    /// For each peer with blocking calls, the flag that stops them.
    calls: Mutex<HashMap<Arc<str>, Arc<AtomicBool>>>,
    background: Background,
    pieces_completed: AtomicU64,
    /// When a piece last completed, for the peers that have lately had one.
    progress: Mutex<HashMap<Arc<str>, Instant>>,
    is_stopping: AtomicBool,
}

fn guards() -> Vec<Arc<Core>> {
    lock(&GUARDS).iter().filter_map(Weak::upgrade).collect()
}

fn finalized() -> Error {
    error!(Cancelled, "the engine was finalized")
}

impl Guard {
    pub fn start(
        name: &str,
        vendor: Box<dyn Vendor>,
        auto_connects: bool,
        settings: &Settings,
    ) -> Outcome<Self> {
        checked("Initialize", vendor.initialize())?;
        let core = Arc::new(Core {
            name: name.to_owned(),
            vendor: RwLock::new(Some(vendor)),
            context: AscendContext::current(),
            auto_connects,
            connected: Mutex::default(),
            timeout: settings.timeout,
            pool: settings.guard_credits,
            credits: Credits::new(settings.guard_credits),
            regions: Regions::default(),
            handles: Mutex::default(),
            stranded: Mutex::default(),
            calls: Mutex::default(),
            background: Background::default(),
            pieces_completed: AtomicU64::new(0),
            progress: Mutex::default(),
            is_stopping: AtomicBool::new(false),
        });
        lock(&GUARDS).push(Arc::downgrade(&core));
        crate::base::logging::announce(format_args!(
            "the engine {name}, which guards the vendor's library, with {} descriptors in flight at most",
            core.pool
        ));
        Ok(Self(core))
    }
}

impl Core {
    fn call<T>(&self, name: &str, call: impl FnOnce(&dyn Vendor) -> Answer<T>) -> Outcome<T> {
        checked(name, call(read(&self.vendor).as_deref().ok_or_else(finalized)?))
    }

    fn note_progress(&self, peer: &Arc<str>) {
        self.pieces_completed.fetch_add(1, Relaxed);
        let (now, mut progress) = (Instant::now(), lock(&self.progress));
        if progress.insert(peer.clone(), now).is_none() {
            progress.retain(|_, at| now.saturating_duration_since(*at) < STALL);
        }
    }

    /// On the regions at either end that any guard of this process has registered.
    fn lease(
        &self,
        peer: &str,
        descriptors: &[Descriptor],
        deadline: Option<Instant>,
    ) -> Outcome<Arc<[Lease]>> {
        const PER_LOOK_AT_CLOCK: usize = 4096;
        let is_in_time = || deadline.is_none_or(|deadline| Instant::now() < deadline);
        let timely = || descriptors.chunks(PER_LOOK_AT_CLOCK).take_while(|_| is_in_time()).flatten();
        let mut leases = Vec::new();
        let locals = timely().map(|each| (each.local, each.length));
        let unregistered = self.regions.lease(locals, &mut leases)?;
        for sibling in guards() {
            // Fabric mode lets one engine use memory that another has registered.
            sibling.regions.lease_touched(&unregistered, &mut leases)?;
            if sibling.name == peer {
                sibling.regions.lease(timely().map(|each| (each.remote, each.length)), &mut leases)?;
            }
        }
        if is_in_time() { Ok(leases.into()) } else { Err(self.out_of_time()) }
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
            self.0.stop_calls(peer);
        }
        self.0.disconnect(peer, deadline)
    }

    unsafe fn transfer(&self, peer: &str, op: Op, descriptors: &[Descriptor], timeout: Duration) -> Outcome {
        // SAFETY: the same contract.
        unsafe { self.0.transfer(&peer.into(), op, descriptors, timeout) }
    }

    unsafe fn start(&self, peer: &str, op: Op, descriptors: &[Descriptor]) -> Outcome<Arc<dyn Request>> {
        // SAFETY: the same contract.
        unsafe { self.0.start(peer.into(), op, descriptors) }
    }

    fn recover(&self, peer: &str, _: &Failure) {
        self.0.mend(peer, Instant::now() + DISCONNECT_TIMEOUT);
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
