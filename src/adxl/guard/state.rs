//! What a guard's calls share: the vendor, the leases, and the pieces that the vendor may still be working on.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::{Duration, Instant};

use super::background::Background;
use super::credits::{Claim, Credits};
use super::regions::Regions;
use super::vendor::{Answer, NOT_CONNECTED, Vendor, checked, finalized};
use crate::adxl::handles::next_handle;
use crate::adxl::mover::STALL;
use crate::adxl::{Descriptor, Failure, Outcome};
use crate::base::error::error;
use crate::base::settings::Settings;
use crate::base::sync::{lock, read};
use crate::base::sys::PerProcess;
use crate::memory::{AscendContext, Lease, Region};

/// For a `Disconnect` of the guard's own that no caller's timeout bounds. Mooncake allows as much.
pub const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Every guard of the process, because one's transfer may reach another's region.
pub static GUARDS: PerProcess<Mutex<Vec<Weak<Core>>>> = PerProcess::new(Mutex::default);

pub struct Core {
    name: String,
    /// Read for each call into it, and `None` once it is finalized.
    pub vendor: RwLock<Option<Box<dyn Vendor>>>,
    pub context: AscendContext,
    /// The vendor connects on demand, so no `Disconnect` follows a failure unless the guard sends it.
    auto_connects: bool,
    /// Otherwise the caller sends it, but only to these: Mooncake sends one for each `Connect`.
    pub connected: Mutex<HashSet<Arc<str>>>,
    pub timeout: Duration,
    pub pool: u32,
    pub credits: Arc<Credits>,
    pub regions: Regions,
    /// Each region and the vendor's handle for it, by the guard's.
    pub handles: Mutex<HashMap<u64, (Arc<Region>, usize)>>,
    pub stranded: Mutex<Vec<Stranded>>,
    /// For each peer with blocking calls, the flag that stops them.
    pub calls: Mutex<HashMap<Arc<str>, Arc<AtomicBool>>>,
    pub background: Arc<Background>,
    pub pieces_completed: AtomicU64,
    /// When a piece last completed, for the peers that have lately had one.
    pub progress: Mutex<HashMap<Arc<str>, Instant>>,
    pub is_stopping: AtomicBool,
}

pub struct Stranded {
    /// Rises with time.
    number: u64,
    peer: Arc<str>,
    leases: Arc<[Lease]>,
    _claim: Claim,
}

pub fn guards() -> Vec<Arc<Core>> {
    lock(&GUARDS).iter().filter_map(Weak::upgrade).collect()
}

impl Core {
    pub fn new(name: &str, vendor: Box<dyn Vendor>, auto_connects: bool, settings: &Settings) -> Arc<Self> {
        let core = Arc::new(Self {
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
            background: Arc::default(),
            pieces_completed: AtomicU64::new(0),
            progress: Mutex::default(),
            is_stopping: AtomicBool::new(false),
        });
        lock(&GUARDS).push(Arc::downgrade(&core));
        core
    }

    pub fn call<T>(&self, name: &str, call: impl FnOnce(&dyn Vendor) -> Answer<T>) -> Outcome<T> {
        checked(name, call(read(&self.vendor).as_deref().ok_or_else(finalized)?))
    }

    pub fn note_progress(&self, peer: &Arc<str>) {
        self.pieces_completed.fetch_add(1, Relaxed);
        let (now, mut progress) = (Instant::now(), lock(&self.progress));
        if progress.insert(peer.clone(), now).is_none() {
            progress.retain(|_, at| now.saturating_duration_since(*at) < STALL);
        }
    }

    /// On the regions at either end that any guard of this process has registered.
    pub fn lease(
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

    pub fn out_of_time(&self) -> Failure {
        let stranded = Vec::from_iter(self.stranded_peers(|_| true));
        if stranded.is_empty() {
            error!(Timeout, "time ran out; raise the timeout, or WEIR_ADXL_CREDITS from {}", self.pool)
        } else {
            error!(
                Timeout,
                "time ran out while timed-out calls hold credits; Disconnect {}",
                stranded.join(", ")
            )
        }
        .into()
    }

    pub fn strand(&self, peer: &Arc<str>, claim: Claim, leases: &Arc<[Lease]>) {
        let piece =
            Stranded { number: next_handle(), peer: peer.clone(), leases: leases.clone(), _claim: claim };
        // Finalizing the vendor has ended its work, and nothing would free this afterwards.
        if let Some(_vendor) = &*read(&self.vendor) {
            lock(&self.stranded).push(piece);
        }
    }

    fn stranded_peers(&self, chosen: impl Fn(&Stranded) -> bool) -> BTreeSet<Arc<str>> {
        lock(&self.stranded).iter().filter(|piece| chosen(piece)).map(|piece| piece.peer.clone()).collect()
    }

    /// Frees what was stranded before it began, if the vendor confirms that the link is gone.
    pub fn disconnect(&self, peer: &str, deadline: Instant) -> Outcome {
        // The vendor may forget their handles with the link.
        self.background.cancel_posted(peer);
        let newest = next_handle();
        let timeout = deadline.saturating_duration_since(Instant::now());
        self.call("Disconnect", |vendor| match vendor.disconnect(peer, timeout) {
            Err(NOT_CONNECTED) => Ok(()),
            answer => answer,
        })?;
        lock(&self.stranded).retain(|piece| *piece.peer != *peer || piece.number > newest);
        Ok(())
    }

    /// Sends the `Disconnect` that the caller will not. Other peers' are tried again once credits run short.
    pub fn disconnect_stranded(&self, peer: &str, deadline: Instant) {
        let mut peers = Vec::from_iter(self.stranded_peers(|_| true));
        peers.retain(|other| self.auto_connects || !lock(&self.connected).contains(other));
        // This peer's goes first and whatever the time, because its caller is about to reuse the memory.
        peers.sort_by_key(|other| **other != *peer);
        let is_short = || self.credits.free() <= self.pool / 8;
        for other in peers {
            if (*other == *peer || is_short() && Instant::now() < deadline)
                && let Err(failure) = self.disconnect(&other, deadline)
            {
                log::info!("credits for {other} stay held: {}", failure.why);
            }
        }
    }

    /// The caller may be another engine's thread.
    pub fn free_stranded_on(&self, region: &Arc<Region>) -> Outcome {
        let uses = |lease: &Lease| Arc::ptr_eq(lease.region(), region);
        for peer in self.stranded_peers(|piece| piece.leases.iter().any(uses)) {
            self.context.run(|| self.disconnect(&peer, Instant::now() + DISCONNECT_TIMEOUT))?.map_err(
                |failure| {
                    failure.context(format_args!(
                        "a transfer to {peer} may still use the region, so keep it mapped"
                    ))
                },
            )?;
        }
        Ok(())
    }
}
