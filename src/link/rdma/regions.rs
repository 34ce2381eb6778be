//! An engine's regions as its NICs know them, and which NICs suit each place in memory.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::mrs::{Mrs, keys_of, part_bytes, register_all};
use super::nic::{MemoryRegion, Nic};
use super::survey;
use super::sysfs::Sysfs;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::link::failures::locally_unregistered;
use crate::memory::Region;
use crate::wire::topology::Topology;

pub struct NicRegions {
    nics: Vec<Arc<dyn Nic>>,
    topology: Mutex<Arc<Topology>>,
    /// The topology is the machine's own, so it may gain an entry for each GPU.
    is_surveyed: bool,
    part_bytes: u64,
    /// By generation.
    mrs: Mutex<HashMap<u64, Mrs>>,
    /// A NIC has refused device memory.
    has_refused: AtomicBool,
    /// Peers have been able to see a staged region.
    serves_staged: AtomicBool,
}

/// A region's MRs, before the link keeps them.
pub struct Registered(Arc<Region>, Mrs);

impl Registered {
    /// With no MRs, so that its bytes are copied.
    pub fn staged(region: &Arc<Region>) -> Self {
        Self(region.clone(), Mrs::new())
    }
}

impl NicRegions {
    pub fn new(nics: Vec<Arc<dyn Nic>>, topology: Topology, mr_max_bytes: u64) -> Self {
        Self {
            is_surveyed: survey::is_by_node(&Sysfs::default(), &topology),
            part_bytes: part_bytes(&nics, mr_max_bytes),
            nics,
            topology: Mutex::new(Arc::new(topology)),
            mrs: Mutex::default(),
            has_refused: false.into(),
            serves_staged: false.into(),
        }
    }

    pub fn topology(&self) -> Arc<Topology> {
        lock(&self.topology).clone()
    }

    pub fn serves_staged(&self) -> bool {
        self.serves_staged.load(Relaxed)
    }

    /// Registers a region on every NIC, or on none. Device memory that they cannot take is staged instead.
    pub fn register(&self, region: &Arc<Region>) -> Result<Registered> {
        let (spec, lease) = (&region.spec, region.lease().ok_or_else(locally_unregistered)?);
        let on_all = |exposure| register_all(&self.nics, self.part_bytes, &lease, exposure);
        let Some(device) = &spec.device else { return Ok(Registered(region.clone(), on_all(None)?)) };
        let refused = |why: &Error| {
            // A model has a hundred regions, and they all fare alike.
            let level =
                if self.has_refused.swap(true, Relaxed) { log::Level::Info } else { log::Level::Warn };
            log::log!(
                level,
                "staging {} memory through the host, because a NIC refuses it: {why}",
                device.name()
            );
        };
        let exposure = device.expose(spec.start, spec.length);
        let mrs = exposure.as_ref().and_then(|exposure| on_all(Some(exposure)).inspect_err(refused).ok());
        Ok(Registered(region.clone(), mrs.unwrap_or_default()))
    }

    /// Publishes the region's keys, and keeps its MRs until `deregister`.
    pub fn keep(&self, Registered(region, mrs): Registered) {
        self.serves_staged.fetch_or(mrs.is_empty() && region.spec.remote_accessible, Relaxed);
        if !mrs.is_empty() {
            self.place_device(&region);
            let _ = region.keys.set(keys_of(&mrs, self.nics.len(), self.part_bytes));
            lock(&self.mrs).insert(region.generation, mrs);
        }
    }

    /// Only a GPU's runtime knows its PCI address, and it is not asked before its memory is registered.
    fn place_device(&self, region: &Region) {
        let Some(device) = region.spec.device.as_ref().filter(|_| self.is_surveyed) else { return };
        let mut topology = lock(&self.topology);
        if !topology.0.contains_key(device.name())
            && let Some(address) = device.pci_address()
        {
            let choice = survey::near_device(&Sysfs::default(), &address, &topology.devices());
            log::info!("memory at {} prefers {:?}", device.name(), choice.0);
            Arc::make_mut(&mut topology).0.insert(device.name().into(), choice);
        }
    }

    /// On success, no peer reaches the region through a NIC.
    pub fn deregister(&self, region: &Region) -> Result<()> {
        let mrs = lock(&self.mrs).remove(&region.generation);
        mrs.into_iter().flatten().try_for_each(MemoryRegion::release)
    }
}
