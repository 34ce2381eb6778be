//! One-sided READ and WRITE over reliable-connected queue pairs.
//!
//! Each NIC has a `rail`: a completion queue, its credits and its paths to peers' NICs. A rail does
//! no I/O beyond the [`nic`] traits; `mend` makes the RPCs that it asks for. Each peer has a `fan`,
//! which deals its work to the rails and moves it when a path fails.

mod affinity;
mod bounce;
mod chain;
pub mod discover;
pub mod fan;
mod lookup;
mod mend;
pub mod nic;
mod path;
mod pins;
pub mod pipe;
mod rail;
#[cfg(test)]
mod simulation;
pub mod survey;
pub mod sysfs;
pub mod verbs;
mod watch;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::job::locally_unregistered;
use super::own::Own;
use super::worker::{Driven, Link, Worker};
use crate::base::counters::Counters;
use crate::base::error::{Error, Result, error};
use crate::base::runtime::Runtime;
use crate::base::settings::Settings;
use crate::base::sync::lock;
use crate::directory::shares::Origin;
use crate::directory::{Directory, Found};
use crate::memory::{Region, Staging};
use crate::wire::Identity;
use crate::wire::handshake::{Handshake, split_nic_path};
use crate::wire::metadata::{Device, Extension, SegmentMetadata, encode_gid};
use crate::wire::stream::RingOffer;
use crate::wire::topology::Topology;
use affinity::{Side, rank};
use discover::Discovered;
use fan::Rails;
use lookup::Lookup;
use nic::{MemoryRegion, Nic, NicInfo};
use path::PathKey;
use pins::Pins;
use pipe::Rings;
use rail::Rail;
use sysfs::Sysfs;

/// Each pins 2 MiB. Further ones run over TCP.
const STREAMS_MAX: usize = 512;

/// What the RDMA link borrows from its engine.
#[derive(Clone)]
pub struct Context {
    pub own: Arc<Own>,
    pub settings: Settings,
    pub counters: Counters,
    pub staging: Arc<Staging>,
    pub runtime: Runtime,
    pub directory: Arc<Directory>,
}

pub struct Rdma {
    nics: Vec<Arc<dyn Nic>>,
    /// In the order of `nics`.
    rails: Vec<Arc<Worker<Rail>>>,
    /// The same.
    lookups: Vec<Lookup>,
    topology: Mutex<Arc<Topology>>,
    /// The topology is the machine's own, so it may gain an entry for each GPU.
    is_surveyed: bool,
    part_bytes: u64,
    /// By generation.
    pins: Mutex<HashMap<u64, Pins>>,
    /// A NIC has refused device memory.
    has_refused: AtomicBool,
    /// Peers have been able to see a staged region.
    serves_staged: AtomicBool,
    /// Each stream over RDMA holds a copy.
    streams: Arc<()>,
}

/// A region's pins, before the link keeps them.
pub struct Pinned(Arc<Region>, Pins);

impl Pinned {
    /// With no pins, so that its bytes are copied.
    pub fn staged(region: &Arc<Region>) -> Self {
        Self(region.clone(), Pins::new())
    }
}

impl Rdma {
    pub fn start(Discovered { nics, topology }: Discovered, context: &Context) -> Result<Self> {
        let sysfs = Sysfs::default();
        let mut rdma = Self {
            is_surveyed: survey::is_by_node(&sysfs, &topology),
            part_bytes: pins::part_bytes(&nics, context.settings.rdma.pin_max_bytes),
            lookups: nics.iter().cloned().map(Lookup::new).collect(),
            nics,
            rails: Vec::new(),
            topology: Mutex::new(Arc::new(topology)),
            pins: Mutex::default(),
            has_refused: false.into(),
            serves_staged: false.into(),
            streams: Arc::default(),
        };
        let caller = Arc::new(SegmentMetadata {
            name: context.own.name.clone(),
            protocol: "rdma".into(),
            weir: Some(Extension { identity: context.own.identity, host: None }),
            devices: rdma.devices(),
            priority_matrix: (*rdma.topology()).clone(),
            ..SegmentMetadata::default()
        });
        for (index, nic) in rdma.nics.iter().enumerate() {
            let rail = Rail::new(index, nic.clone(), context)?;
            let rail = Worker::new("weir-rdma", rail)
                .map_err(|why| error!(Internal, "cannot make an eventfd: {why}"))?;
            if let Some(node) = nic.info().numa_node {
                rail.keep_on(&sysfs.cpus_of(node));
            }
            mend::serve(&rail, rdma.lookups[index].clone(), context, &caller);
            rdma.rails.push(rail);
        }
        Ok(rdma)
    }

    /// Comes before any rail gets a path.
    pub fn start_threads(&self) -> Result<()> {
        self.rails.iter().try_for_each(Worker::start)
    }

    pub fn workers(&self) -> impl Iterator<Item = &dyn Driven> {
        self.rails.iter().map(|rail| &**rail as &dyn Driven)
    }

    pub fn nics(&self) -> impl Iterator<Item = &NicInfo> {
        self.nics.iter().map(|nic| nic.info())
    }

    pub fn topology(&self) -> Arc<Topology> {
        lock(&self.topology).clone()
    }

    pub fn devices(&self) -> Vec<Device> {
        self.nics()
            .map(|nic| Device { name: nic.name.clone(), lid: nic.lid.into(), gid: encode_gid(&nic.gid) })
            .collect()
    }

    /// Pins a region on every NIC, or on none. Device memory that they cannot take is staged instead.
    pub fn pin(&self, region: &Arc<Region>) -> Result<Pinned> {
        let (spec, lease) = (&region.spec, region.lease().ok_or_else(locally_unregistered)?);
        let pin_all = |exposure| pins::pin_all(&self.nics, self.part_bytes, &lease, exposure);
        let Some(device) = &spec.device else { return Ok(Pinned(region.clone(), pin_all(None)?)) };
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
        let pins = exposure.as_ref().and_then(|exposure| pin_all(Some(exposure)).inspect_err(refused).ok());
        Ok(Pinned(region.clone(), pins.unwrap_or_default()))
    }

    /// Publishes the region's keys, and keeps its pins until `unpin`.
    pub fn keep(&self, Pinned(region, pins): Pinned) {
        self.serves_staged.fetch_or(pins.is_empty() && region.spec.remote_accessible, Relaxed);
        if !pins.is_empty() {
            self.place_device(&region);
            let _ = region.keys.set(pins::keys_of(&pins, self.nics.len(), self.part_bytes));
            lock(&self.pins).insert(region.generation, pins);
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
    pub fn unpin(&self, region: &Region) -> Result<()> {
        let pins = lock(&self.pins).remove(&region.generation);
        pins.into_iter().flatten().try_for_each(MemoryRegion::release)
    }

    pub fn link(&self, rail: usize) -> Arc<dyn Link> {
        self.rails[rail].clone()
    }

    fn open_rings(&self, nic: &dyn Nic, far_nic: &str) -> Result<(Rings, RingOffer)> {
        if Arc::strong_count(&self.streams) > STREAMS_MAX {
            return Err(error!(Limit, "this engine already has {STREAMS_MAX} streams over RDMA"));
        } else if !nic.is_active() {
            return Err(error!(Device, "the port of {} is down", nic.info().name));
        }
        // A rail takes its device's events, which concern rings too.
        self.start_threads()?;
        Rings::open(nic, far_nic, self.streams.clone())
    }

    /// This side of a stream over RDMA, between a rail and a NIC of the peer.
    pub fn offer_ring(&self, (rail, far_nic): (usize, String)) -> Result<(Rings, RingOffer)> {
        self.open_rings(&*self.nics[rail], &far_nic)
    }

    /// For a peer that has no fan yet: a NIC whose port is up, and the peer's of that name, or its first.
    pub fn first_path(&self, peer: &SegmentMetadata, turn: usize) -> Option<(usize, String)> {
        let ours: Vec<_> = self.nics().map(|nic| nic.name.as_str()).collect();
        let theirs: Vec<_> = peer.devices.iter().map(|device| device.name.as_str()).collect();
        let any = |names| Side::new(names, &Topology::default(), 0);
        let mut qps = rank(&any(&ours), &any(&theirs), turn).into_iter().flatten();
        qps.find(|&(near, _)| self.nics[near].is_active()).map(|(near, far)| (near, theirs[far].into()))
    }

    pub fn take_up_ring(&self, far: &RingOffer) -> Result<(Rings, RingOffer)> {
        if !self.serves_staged.load(Relaxed) {
            return Err(error!(Invalid, "this engine has no staged memory to serve"));
        }
        let nic = self.nics.iter().find(|nic| nic.info().name == far.far_nic);
        let nic = nic.ok_or_else(|| error!(Invalid, "{:?} is no NIC of this engine", far.far_nic))?;
        let (mut rings, ours) = self.open_rings(&**nic, &far.nic)?;
        rings.connect(far).map(|()| (rings, ours))
    }

    /// Brings the paths to a peer up to date with a descriptor that was fetched anyway.
    pub fn refresh(&self, found: &Found) {
        let peer = &found.metadata;
        let keys: Vec<_> = peer.devices.iter().map(|device| PathKey::new(peer, &device.name)).collect();
        for rail in &self.rails {
            let _ = rail.with(|rail| keys.iter().try_for_each(|key| rail.refresh(key, found)));
        }
    }

    fn rail_asked_for(&self, request: &Handshake) -> Option<usize> {
        let (_, device) = split_nic_path(&request.peer_nic_path)?;
        self.nics().position(|nic| nic.name == device)
    }

    /// Whether this side sends over the requested path too, and so knows the caller's address.
    pub fn has_route_to(&self, request: &Handshake) -> bool {
        self.rail_asked_for(request)
            .is_some_and(|rail| self.rails[rail].with(|rail| rail.has_route_to(request)).unwrap_or(false))
    }

    pub async fn handshake(&self, origin: Origin, request: &Handshake) -> Result<Handshake> {
        let Some(rail) = self.rail_asked_for(request) else {
            return Err(error!(Invalid, "{:?} names no NIC of this engine", request.peer_nic_path));
        };
        self.rails[rail].start()?;
        self.lookups[rail].find_sender_of(request).await?;
        self.rails[rail].with(|rail| rail.handle_request(origin, request))?
    }

    /// Lets go of all that is kept for an engine that has gone.
    pub fn forget(&self, identity: Identity) {
        for rail in &self.rails {
            let _ = rail.with(|rail| rail.forget(identity));
        }
    }

    /// Closes every queue pair to the Weir engine of this name. A NIC that fails spares no other.
    pub fn cut_off(&self, peer: &str) -> Result<()> {
        // A rail that has stopped has no queue pairs.
        let cut = |rail: &Arc<Worker<Rail>>| rail.with(|rail| rail.cut_off(peer)).unwrap_or(Ok(()));
        self.rails.iter().map(cut).collect::<Vec<_>>().into_iter().collect()
    }
}

impl Rails for Rdma {
    fn names(&self) -> Vec<String> {
        self.nics().map(|nic| nic.name.clone()).collect()
    }

    fn topology(&self) -> Arc<Topology> {
        self.topology()
    }

    fn with<T>(&self, rail: usize, change: impl FnOnce(&mut Rail) -> T) -> Result<T> {
        self.rails[rail].with(change)
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        self.workers().for_each(|rail| rail.stop(&error!(Cancelled, "the RDMA link has stopped")));
    }
}
