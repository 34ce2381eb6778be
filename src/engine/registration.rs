//! Registering and unregistering memory, and installing the transports that must know of it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Engine;
use crate::base::counters::Counter;
use crate::base::error::{ErrorKind, Result, error};
use crate::base::runtime::destroyed;
use crate::base::sync::{read, write};
use crate::base::sys;
use crate::link::rdma::discover::{Discovered, discover};
use crate::link::rdma::{Rdma, Surroundings};
use crate::link::transfer::{Selection, locally_unregistered};
use crate::memory::{Region, RegionSpec};
use crate::wire::topology::Topology;

/// Pins all the regions or none.
fn pin_all(rdma: &Rdma, regions: &[Arc<Region>]) -> Result<()> {
    let pinned: Vec<_> = regions.iter().map(|region| rdma.pin(region)).collect::<Result<_>>()?;
    pinned.into_iter().for_each(|pins| rdma.keep(pins));
    Ok(())
}

impl Engine {
    /// Registers all of `specs`, or none.
    ///
    /// # Safety
    /// Each range stays mapped, and may be read and written by Weir at any time, until it has been
    /// unregistered or the engine destroyed.
    pub unsafe fn register(&self, specs: Vec<RegionSpec>) -> Result<()> {
        let is_destroyed = read(&self.registration);
        if *is_destroyed {
            return Err(destroyed());
        }
        let new = self.regions.prepare(specs)?;
        for RegionSpec { start, location, device, .. } in new.iter().map(|region| &region.spec) {
            // Taking a GPU's address for the host's would crash the process at the first copy.
            if device.is_none() && !location.starts_with("cpu") && !sys::is_readable(*start) {
                return Err(error!(
                    Unsupported,
                    "{start:#x} ({location:?}) is not host memory, and Weir cannot move device memory"
                ));
            }
        }
        let rdma = self.links.rdma.get();
        rdma.map_or(Ok(()), |rdma| pin_all(rdma, &new))?;
        self.counters.add(Counter::Regions, new.len() as u64);
        self.regions.insert(&new).inspect_err(|_| _ = self.release(&new))?;
        self.note_regions(&new);
        Ok(())
    }

    /// The fence: on return nothing touches these regions again. Unknown addresses are reported last.
    pub fn unregister(&self, starts: &[u64]) -> Result<()> {
        let _registration = read(&self.registration);
        let (mut closed, mut unknown) = (Vec::new(), None);
        for &start in starts {
            match self.regions.remove(start) {
                Some(region) => closed.push(region),
                None => unknown = unknown.or(Some(start)),
            }
        }
        self.note_regions(&closed);
        // Work and leases hold their regions, so the links need not be asked about one that only we hold.
        if closed.iter().any(|region| Arc::strong_count(region) > 1) {
            self.links.withdraw(Selection::ClosedRegions, &locally_unregistered());
        }
        closed.iter().for_each(|region| region.wait_for_leases());
        self.release(&closed)?;
        unknown.map_or(Ok(()), |start| {
            Err(error!(NotRegistered, "no region starts at {start:#x}; pass the address that was registered"))
        })
    }

    /// Lets go of regions that are in no table and have no lease.
    pub(super) fn release(&self, regions: &[Arc<Region>]) -> Result<()> {
        self.counters.subtract(Counter::Regions, regions.len() as u64);
        let unpinned: Vec<_> = self
            .links
            .rdma
            .get()
            .into_iter()
            .flat_map(|rdma| regions.iter().map(|region| rdma.unpin(region)))
            .collect();
        unpinned.into_iter().collect()
    }

    pub fn install_tcp(&self) {
        self.tcp_installed.store(true, Ordering::Relaxed);
        self.republish();
    }

    /// `topology` chooses the NICs; one that names none takes them all. A second call changes nothing.
    pub fn install_rdma(&self, topology: Topology) -> Result<()> {
        if self.links.rdma.get().is_some() {
            return Ok(());
        }
        self.install_nics(discover(topology, &self.settings.rdma)?).map(|()| self.republish())
    }

    /// RDMA if there is a device, else TCP. `MC_FORCE_TCP` and `MC_FORCE_HCA` leave no choice.
    pub fn install_best(&self) -> Result<()> {
        self.install_best_of(|| Ok(Topology::default()))
    }

    pub(super) fn install_best_of(&self, nics: impl FnOnce() -> Result<Topology>) -> Result<()> {
        if self.settings.force_tcp {
            return Ok(());
        }
        if let Err(why) = nics().and_then(|nics| self.install_rdma(nics)) {
            if self.settings.force_rdma {
                return Err(why.context("MC_FORCE_HCA is set"));
            } else if why.kind() == ErrorKind::Invalid {
                return Err(why);
            }
            let has_device = crate::link::rdma::verbs::device_names().is_ok_and(|names| !names.is_empty());
            log::log!(
                if has_device { log::Level::Warn } else { log::Level::Info },
                "using TCP, not RDMA: {why}"
            );
            self.install_tcp();
        }
        Ok(())
    }

    /// Starts the RDMA link on NICs that are already open. Regions from before are pinned too.
    pub fn install_nics(&self, nics: Discovered) -> Result<()> {
        let is_destroyed = write(&self.registration);
        if *is_destroyed {
            return Err(destroyed());
        } else if self.links.rdma.get().is_none() {
            let around = Surroundings {
                own: self.own.clone(),
                settings: self.settings.clone(),
                counters: self.counters.clone(),
                runtime: self.runtime.clone(),
                directory: self.directory.clone(),
            };
            let rdma = Rdma::start(nics, &around)?;
            pin_all(&rdma, &self.regions.snapshot())?;
            let _ = self.links.rdma.set(rdma);
            // Peers that were opened earlier choose their link again at their next use.
            read(&self.peers).all().iter().for_each(|peer| peer.hang_up_if_idle(self));
        }
        Ok(())
    }
}
