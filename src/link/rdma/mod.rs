//! One-sided READ and WRITE over reliable-connected queue pairs.
//!
//! Each NIC has a `rail`: a completion queue, its credits and its paths to peers' NICs. A rail does
//! no I/O beyond the [`nic`] traits; `mend` makes the RPCs that it asks for.

mod bounce;
mod chain;
pub mod discover;
mod mend;
pub mod nic;
mod path;
pub mod pipe;
mod rail;
#[cfg(test)]
mod simulation;
pub mod survey;
pub mod verbs;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::own::Own;
use super::worker::{Driven, Link, Worker};
use crate::base::counters::Counters;
use crate::base::error::{Error, Result, error};
use crate::base::promise::Promise;
use crate::base::runtime::Runtime;
use crate::base::settings::Settings;
use crate::base::sync::lock;
use crate::directory::shares::Origin;
use crate::directory::{Directory, Found};
use crate::flow::LaneId;
use crate::memory::{Exposure, Keys, Region, RegionSpec, Staging};
use crate::wire::Identity;
use crate::wire::descriptor::{Descriptor, Device, Extension, encode_gid};
use crate::wire::handshake::{Handshake, split_nic_path};
use crate::wire::stream::RingOffer;
use crate::wire::topology::Topology;
use discover::Discovered;
use nic::{Nic, NicInfo, Pin};
use path::PathKey;
use pipe::Rings;
use rail::Rail;

/// Each pins 2 MiB. Further ones run over TCP.
const STREAMS_MAX: usize = 512;

/// What the RDMA link borrows from its engine.
#[derive(Clone)]
pub struct Surroundings {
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
    topology: Topology,
    /// By generation: one pin for each NIC.
    pins: Mutex<HashMap<u64, Vec<Box<dyn Pin>>>>,
    /// A NIC has refused device memory.
    has_refused: AtomicBool,
    /// Peers have been able to see a staged region.
    serves_staged: AtomicBool,
    /// Each stream over RDMA holds a copy.
    streams: Arc<()>,
}

/// A region's pins, before the link keeps them.
pub struct Pinned(Arc<Region>, Vec<Box<dyn Pin>>);

fn pin_on(nic: &dyn Nic, spec: &RegionSpec, exposure: Option<&Exposure>) -> Result<Box<dyn Pin>> {
    let NicInfo { name, region_max_bytes, .. } = nic.info();
    let RegionSpec { start, length, remote_accessible, .. } = *spec;
    if length > *region_max_bytes {
        return Err(error!(
            Device,
            "{name} takes regions of up to {region_max_bytes} bytes; register it in parts"
        ));
    }
    // SAFETY: the user lends the range until it is unregistered, which drops the pin first.
    unsafe {
        let by_address = || nic.pin(start, length, remote_accessible);
        match exposure.and_then(|exposure| exposure.dmabuf.as_ref()) {
            Some(dmabuf) => nic.pin_dmabuf(dmabuf, start, length, remote_accessible).or_else(|first| {
                by_address().map_err(|why| why.context(format_args!("as a dmabuf: {first}; by address")))
            }),
            None => by_address(),
        }
    }
}

impl Rdma {
    pub fn start(Discovered { nics, topology }: Discovered, around: &Surroundings) -> Result<Self> {
        let mut rdma = Self {
            nics,
            rails: Vec::new(),
            topology,
            pins: Mutex::default(),
            has_refused: false.into(),
            serves_staged: false.into(),
            streams: Arc::default(),
        };
        let caller = Arc::new(Descriptor {
            name: around.own.name.clone(),
            protocol: "rdma".into(),
            weir: Some(Extension { identity: around.own.identity, host: None }),
            devices: rdma.devices(),
            priority_matrix: rdma.topology.clone(),
            ..Descriptor::default()
        });
        for (index, nic) in rdma.nics.iter().enumerate() {
            let rail = Rail::new(index, nic.clone(), around)?;
            let rail = Worker::start("weir-rdma", rail)
                .map_err(|why| error!(Internal, "cannot start a thread: {why}"))?;
            mend::serve(&rail, around, &caller);
            rdma.rails.push(rail);
        }
        Ok(rdma)
    }

    pub fn workers(&self) -> impl Iterator<Item = &dyn Driven> {
        self.rails.iter().map(|rail| &**rail as &dyn Driven)
    }

    pub fn nics(&self) -> impl Iterator<Item = &NicInfo> {
        self.nics.iter().map(|nic| nic.info())
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn devices(&self) -> Vec<Device> {
        self.nics()
            .map(|nic| Device { name: nic.name.clone(), lid: nic.lid, gid: encode_gid(&nic.gid) })
            .collect()
    }

    /// Pins a region on every NIC, or on none. Device memory that they cannot take is staged instead.
    pub fn pin(&self, region: &Arc<Region>) -> Result<Pinned> {
        let spec = &region.spec;
        let pin_all =
            |exposure| self.nics.iter().map(|nic| pin_on(&**nic, spec, exposure)).collect::<Result<_>>();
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
            let _ = region.keys.set(
                pins.iter().map(|pin| Keys { local: pin.local_key(), remote: pin.remote_key() }).collect(),
            );
            lock(&self.pins).insert(region.generation, pins);
        }
    }

    /// On success, no peer reaches the region through a NIC.
    pub fn unpin(&self, region: &Region) -> Result<()> {
        let pins = lock(&self.pins).remove(&region.generation);
        pins.into_iter().flatten().try_for_each(Pin::release)
    }

    /// Gives the rail and the lane that lead to a peer. `alarm` is set if the peer is found to have gone.
    pub fn attach(
        &self,
        found: &Found,
        epoch: u64,
        alarm: &Promise<Error>,
    ) -> Result<(Arc<dyn Link>, LaneId)> {
        let (rail, device) = self.choose_nics(&found.descriptor);
        let key = PathKey::new(&found.descriptor, device);
        let lane = self.rails[rail].with(|rail| rail.attach(key, found, epoch, alarm))??;
        Ok((self.rails[rail].clone(), lane))
    }

    /// Among the NICs that each side prefers, those of the same name are on the same rail of the fabric.
    /// Peers are spread over them by identity, so that one peer always gets the same pair.
    fn choose_nics<'a>(&self, peer: &'a Descriptor) -> (usize, &'a str) {
        fn best<'a>(names: Vec<&'a str>, topology: &Topology) -> Vec<(usize, &'a str)> {
            let any_preferred = names.iter().any(|name| topology.prefers(name));
            names
                .into_iter()
                .enumerate()
                .filter(|(_, name)| !any_preferred || topology.prefers(name))
                .collect()
        }
        let ours = best(self.nics().map(|nic| nic.name.as_str()).collect(), &self.topology);
        let theirs =
            best(peer.devices.iter().map(|device| device.name.as_str()).collect(), &peer.priority_matrix);
        let twin = |&(rail, name): &(usize, &str)| {
            theirs.iter().find(|other| other.1 == name).map(|other| (rail, other.1))
        };
        let twins: Vec<_> = ours.iter().filter_map(twin).collect();
        let spread = peer.identity().map_or(0, |identity| identity.0 as usize);
        twins.get(spread % twins.len().max(1)).copied().unwrap_or((ours[0].0, theirs[0].1))
    }

    fn open_rings(&self, nic: &dyn Nic, far_nic: &str) -> Result<(Rings, RingOffer)> {
        if Arc::strong_count(&self.streams) > STREAMS_MAX {
            return Err(error!(Limit, "this engine already has {STREAMS_MAX} streams over RDMA"));
        }
        Rings::open(nic, far_nic, self.streams.clone())
    }

    /// This side of a stream over RDMA, between the NICs that the peer's other work uses.
    pub fn offer_ring(&self, peer: &Descriptor) -> Result<(Rings, RingOffer)> {
        let (ours, theirs) = self.choose_nics(peer);
        self.open_rings(&*self.nics[ours], theirs)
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
        let (rail, device) = self.choose_nics(&found.descriptor);
        let _ = self.rails[rail].with(|rail| rail.refresh(&PathKey::new(&found.descriptor, device), found));
    }

    fn rail_asked_for(&self, request: &Handshake) -> Option<&Worker<Rail>> {
        let (_, device) = split_nic_path(&request.peer_nic_path)?;
        Some(&self.rails[self.nics().position(|nic| nic.name == device)?])
    }

    /// Whether this side sends over the requested path too, and so knows the caller's address.
    pub fn has_route_to(&self, request: &Handshake) -> bool {
        self.rail_asked_for(request)
            .is_some_and(|rail| rail.with(|rail| rail.has_route_to(request)).unwrap_or(false))
    }

    pub fn handshake(&self, origin: Origin, request: &Handshake) -> Result<Handshake> {
        let Some(rail) = self.rail_asked_for(request) else {
            return Err(error!(Invalid, "{:?} names no NIC of this engine", request.peer_nic_path));
        };
        rail.with(|rail| rail.handle_request(origin, request))?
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

impl Drop for Rdma {
    fn drop(&mut self) {
        self.workers().for_each(|rail| rail.stop(&error!(Cancelled, "the RDMA link has stopped")));
    }
}
