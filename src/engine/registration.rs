//! Registering and unregistering memory, and installing the transports that must know of it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Engine;
use crate::base::counters::Counter;
use crate::base::error::{ErrorKind, Result, error};
use crate::base::runtime::destroyed;
use crate::base::sync::{read, write};
use crate::base::sys;
use crate::link::job::{Selection, locally_unregistered};
use crate::link::rdma::discover::{Discovered, discover};
use crate::link::rdma::{Context, Pinned, Rdma};
use crate::memory::{Device, Lent, Protection, Region, RegionSpec, RegionTable};
use crate::wire::topology::Topology;

/// Pins all the regions or none. One with read-only pages is staged, where the target can refuse a write
/// alone; a NIC would break the queue pair.
fn pin_all(rdma: &Rdma, table: &RegionTable, regions: &[Arc<Region>]) -> Result<()> {
    let pin = |region: &Arc<Region>| match rdma.pin(region) {
        Err(_) if table.protection_of(region) == Protection::Read => Ok(Pinned::staged(region)),
        result => result,
    };
    let pinned: Vec<_> = regions.iter().map(pin).collect::<Result<_>>()?;
    pinned.into_iter().for_each(|pins| rdma.keep(pins));
    Ok(())
}

/// Finds out where a range lies. The runtimes are believed over the location, which callers get wrong.
fn resolve(spec: &mut RegionSpec, survey: impl Fn(u64) -> Result<Option<Arc<dyn Device>>>) -> Result<()> {
    let RegionSpec { start, length, .. } = *spec;
    let cannot = format!("cannot register {length} bytes at {start:#x} ({:?})", spec.location);
    let says_host = spec.location.starts_with("cpu");
    let [first, last] = [start, start + length - 1]
        .map(|at| survey(at).or_else(|why| if says_host { Ok(None) } else { Err(why.context(&cannot)) }));
    let (first, last) = (first?, last?);
    if first.as_ref().map(|device| device.name()) != last.as_ref().map(|device| device.name()) {
        return Err(error!(Invalid, "{cannot}: its ends are not on one device; check the length"));
    }
    match &first {
        Some(device) if matches!(spec.location.as_str(), "*" | "") => spec.location = device.name().into(),
        // Taking an unknown device's address for the host's would crash the process at the first copy.
        None if !says_host && !sys::is_readable(start) => {
            return Err(error!(
                Unsupported,
                "{cannot}: it is not host, CUDA or Ascend memory; check the address"
            ));
        }
        _ => {}
    }
    spec.device = first;
    Ok(())
}

impl Engine {
    /// Registers all of `specs`, or none.
    ///
    /// # Safety
    /// Each range stays mapped as it is, and Weir may use it at any time as that mapping allows, until it
    /// has been unregistered or the engine destroyed.
    pub unsafe fn register(
        &self,
        specs: impl IntoIterator<Item = RegionSpec, IntoIter: ExactSizeIterator>,
    ) -> Result<()> {
        let is_destroyed = read(&self.registration);
        if *is_destroyed {
            return Err(destroyed());
        }
        let specs = specs.into_iter();
        self.regions.check_count(specs.len())?;
        let mut specs: Vec<_> = specs.map(|spec| spec.check().map(|()| spec)).collect::<Result<_>>()?;
        let survey = self.locator.survey();
        specs.iter_mut().filter(|spec| spec.device.is_none()).try_for_each(|spec| resolve(spec, &survey))?;
        // SAFETY: the caller's contract, and each range's device has been found.
        let new = self.regions.prepare(specs.into_iter().map(|spec| unsafe { Lent::new(spec) }).collect())?;
        let rdma = self.links.rdma.get();
        rdma.map_or(Ok(()), |rdma| pin_all(rdma, &self.regions, &new))?;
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
            self.rdma_obstacle.get_or_init(|| "MC_FORCE_TCP is set".into());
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
            if has_device {
                self.rdma_obstacle.get_or_init(|| why.to_string());
            }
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
            let context = Context {
                own: self.own.clone(),
                settings: self.settings.clone(),
                staging: self.staging.clone(),
                counters: self.counters.clone(),
                runtime: self.runtime.clone(),
                directory: self.directory.clone(),
            };
            let rdma = Rdma::start(nics, &context)?;
            pin_all(&rdma, &self.regions, &self.regions.snapshot())?;
            let _ = self.links.rdma.set(rdma);
            // Peers that were opened earlier choose their link again at their next use.
            read(&self.peers).all().iter().for_each(|peer| peer.hang_up_if_idle(self));
        }
        Ok(())
    }
}
