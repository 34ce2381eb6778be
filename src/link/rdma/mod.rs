//! One-sided READ and WRITE over reliable-connected queue pairs.
//!
//! Each NIC has a `rail`: a completion queue, its credits and its paths to peers' NICs. A rail does
//! no I/O beyond the [`nic`] traits; `reconnect` makes the RPCs that it asks for.

pub mod absent;
mod bounce;
mod chain;
pub mod discover;
mod leases;
mod lookup;
mod mrs;
pub mod nic;
pub mod pipe;
pub mod places;
pub mod rail;
mod reconnect;
pub mod regions;
mod releaser;
pub mod survey;
pub mod sysfs;
pub mod verbs;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use discover::Discovered;
use lookup::Lookup;
use nic::{Nic, NicInfo};
use pipe::Rings;
use places::{Place, Places};
use rail::{Context, Rail};
use regions::NicRegions;

use super::key_epochs::KeyEpochs;
use super::machine::StateMachine;
use super::worker::{Answer, Driven, Worker};
use crate::base::error::{Result, error};
use crate::base::runtime::Runtime;
use crate::base::sync::lock;
use crate::directory::Directory;
use crate::directory::shares::Origin;
use crate::memory::Region;
use crate::wire::Identity;
use crate::wire::handshake::{Handshake, split_nic_path};
use crate::wire::metadata::decode_gid;
use crate::wire::stream::RingOffer;
use crate::wire::topology::Topology;

/// Each locks 2 MiB of memory. Further ones run over TCP. Those for packing leave half to staged memory.
const STREAMS_MAX: usize = 512;

pub struct Rdma {
    pub places: Places,
    /// With the NICs that have yet to open.
    wanted: Topology,
    /// Of those, the ones that do not have their keys yet. Peers do not hear of them.
    awaited: Mutex<BTreeSet<String>>,
    /// How many places were filled at the start.
    first_places: usize,
    has_nic: AtomicBool,
    pub regions: NicRegions,
    /// Each stream over RDMA holds a copy.
    streams: Arc<()>,
    packs: bool,
}

/// Rings that wait for the peer's.
pub struct Offered(Rings, Lookup);

impl Offered {
    pub async fn connect(self, far: RingOffer) -> Result<Rings> {
        let Self(mut rings, lookup) = self;
        // So that silent NICs hold up only each other.
        if let Some(gid) = decode_gid(&far.gid) {
            lookup.find(gid, far.lid).await?;
        }
        lookup.call(move |_| rings.connect(&far).map(|()| rings)).await
    }
}

fn without(topology: &Topology, names: &BTreeSet<String>) -> Topology {
    let mut rest = topology.clone();
    rest.retain(|name| !names.contains(name));
    rest
}

impl Rdma {
    pub fn start(
        Discovered { nics, topology }: Discovered,
        context: &Context,
        runtime: &Runtime,
        directory: &Arc<Directory>,
    ) -> Result<Self> {
        let is_open = |name: &str| nics.iter().any(|nic| nic.info().name == name);
        let awaited: BTreeSet<_> =
            topology.devices().into_iter().filter(|name| !is_open(name)).map(String::from).collect();
        let names = nics.iter().map(|nic| &nic.info().name).chain(&awaited).map(String::as_str);
        let places = Places::new(names, context.clone(), runtime.clone(), directory.clone());
        nics.iter().try_for_each(|nic| places.fill(nic.clone(), false).map(drop))?;
        let by_place = (0..places.len()).map(|index| nics.get(index).cloned());
        let regions = NicRegions::new(by_place, topology.clone(), &context.settings.rdma);
        regions.set_topology(without(&topology, &awaited));
        Ok(Self {
            places,
            wanted: topology,
            awaited: awaited.into(),
            first_places: nics.len(),
            has_nic: (!nics.is_empty()).into(),
            regions,
            streams: Arc::default(),
            packs: context.settings.rdma.pack_bytes > 0,
        })
    }

    /// Puts a NIC that has come late in the topology, and so in the metadata.
    pub fn offer(&self, name: &str) {
        let mut awaited = lock(&self.awaited);
        awaited.remove(name);
        self.regions.set_topology(without(&self.wanted, &awaited));
        self.has_nic.store(true, Ordering::Release);
    }

    /// Until it has, the link only keeps regions.
    pub fn has_nic(&self) -> bool {
        self.has_nic.load(Ordering::Acquire)
    }

    /// Comes before any rail gets a path.
    pub fn start_threads(&self) -> Result<()> {
        self.places.filled().try_for_each(Place::start_threads)
    }

    fn rails(&self) -> impl Iterator<Item = &Arc<Worker<Rail>>> {
        self.places.filled().map(|place| &place.rail)
    }

    pub fn workers(&self) -> impl Iterator<Item = &dyn Driven> {
        self.rails().map(|rail| &**rail as &dyn Driven)
    }

    /// By place.
    pub fn names(&self) -> Vec<String> {
        self.places.filled().map(|place| place.name.clone()).collect()
    }

    /// The topology, and the NICs that peers are told of, each with its place.
    pub fn listing(&self) -> (Arc<Topology>, Vec<(usize, NicInfo)>) {
        let topology = self.regions.topology();
        let is_listed = |place: &&Place| {
            place.index < self.first_places || topology.devices().contains(&place.name.as_str())
        };
        let nics = self
            .places
            .filled()
            .filter(is_listed)
            .map(|place| (place.index, lock(&place.info).clone()))
            .collect();
        (topology, nics)
    }

    async fn open_rings(
        &self,
        rail: usize,
        far_nic: String,
        is_for_packing: bool,
    ) -> Result<(Rings, RingOffer)> {
        let limit = if is_for_packing { STREAMS_MAX / 2 } else { STREAMS_MAX };
        if Arc::strong_count(&self.streams) > limit {
            return Err(error!(Limit, "this engine already has {limit} streams over RDMA"));
        }
        // A rail takes its device's events, which concern rings too.
        self.start_threads()?;
        let counted = self.streams.clone();
        let open = move |nic: &dyn Nic| match nic.is_active() {
            true => Rings::open(&*nic.apart()?, &far_nic, counted),
            false => Err(error!(Device, "the port of {} is down", nic.info().name)),
        };
        self.places.at(rail).lookup.call(open).await
    }

    /// This side of a stream over RDMA, on the first of `paths` that gives one. Each is a rail and a NIC of the peer.
    pub async fn offer_ring(
        &self,
        paths: Vec<(usize, String)>,
        is_for_packing: bool,
    ) -> Result<Option<(Offered, RingOffer)>> {
        let (mut tried, mut failure) = (BTreeSet::new(), None);
        for (rail, far_nic) in paths.into_iter().filter(|path| tried.insert(path.0)) {
            match self.open_rings(rail, far_nic, is_for_packing).await {
                Ok((rings, offer)) => {
                    return Ok(Some((Offered(rings, self.places.at(rail).lookup.clone()), offer)));
                }
                Err(why) => failure = failure.or(Some(why)),
            }
        }
        failure.map_or(Ok(None), Err)
    }

    pub async fn take_up_ring(&self, far: &RingOffer, is_for_packing: bool) -> Result<(Rings, RingOffer)> {
        if is_for_packing && !self.packs {
            return Err(error!(Unsupported, "this engine packs nothing (WEIR_PACK_BYTES)"));
        } else if !is_for_packing && !self.regions.serves_staged() {
            return Err(error!(Invalid, "this engine has no staged memory to serve"));
        }
        let rail = self.places.named(&far.far_nic).map(|place| place.index);
        let rail = rail.ok_or_else(|| error!(Invalid, "{:?} is no NIC of this engine", far.far_nic))?;
        let (rings, ours) = self.open_rings(rail, far.nic.clone(), is_for_packing).await?;
        Ok((Offered(rings, self.places.at(rail).lookup.clone()).connect(far.clone()).await?, ours))
    }

    fn rail_asked_for(&self, request: &Handshake) -> Option<usize> {
        let (_, device) = split_nic_path(&request.peer_nic_path)?;
        self.places.named(device).map(|place| place.index)
    }

    /// Whether this side sends over the requested path too, and so knows the caller's address.
    pub async fn has_route_to(&self, request: &Handshake) -> bool {
        let (Some(rail), request) = (self.rail_asked_for(request), request.clone()) else { return false };
        self.places.at(rail).rail.ask(move |rail| rail.has_route_to(&request)).get().await == Ok(true)
    }

    pub async fn handshake(&self, origin: Origin, request: &Handshake) -> Result<Handshake> {
        let Some(rail) = self.rail_asked_for(request) else {
            return Err(error!(Invalid, "{:?} names no NIC of this engine", request.peer_nic_path));
        };
        let place = self.places.at(rail);
        place.start_threads()?;
        // Stock then turns to another NIC at once. If there is none, its retries may outlast the outage.
        if request.weir.is_none() && self.rails().count() > 1 {
            place.rail.ask(|rail| rail.check_port()).get().await??;
        }
        place.lookup.find_sender_of(request).await?;
        let (request, reply) = (request.clone(), Answer::default());
        let promise = reply.promise();
        place
            .rail
            .ask(move |rail| rail.handle_request(origin, request, Box::new(|result| reply.give(result))))
            .get()
            .await?;
        promise.get().await
    }

    /// Lets go of all that is kept for an engine that has gone.
    pub fn forget(&self, identity: Identity) {
        self.rails().for_each(|rail| rail.post(move |rail| rail.forget(identity)));
    }

    /// Closes every queue pair to the Weir engine of this name.
    pub fn cut_off(&self, peer: &str) -> Result<()> {
        self.close_on_every_rail(Some(peer), |rail| rail.cut_off(peer))
    }

    /// Comes before the NICs are given these regions, so that no key from an earlier registration reaches them.
    pub fn make_way_for(&self, keys: &KeyEpochs, regions: &[Arc<Region>]) -> Result<()> {
        let Some(sweep) = keys.begin_sweep(regions) else { return Ok(()) };
        // A NIC that has hung shows below, if it matters.
        self.rails().for_each(|rail| _ = rail.await_device(|rail, now| rail.may_sweep(now, sweep)));
        self.close_on_every_rail(None, |rail| rail.sweep(sweep)).map(|()| keys.end_sweep(sweep))
    }

    /// A NIC that fails or hangs delays no other, and is waited for only if it has one of the queue pairs.
    fn close_on_every_rail(&self, peer: Option<&str>, close: impl Fn(&mut Rail)) -> Result<()> {
        let begin = |rail: &mut Rail| {
            close(rail);
            rail.take_flush_deadline().is_some()
        };
        // A rail that has stopped has no queue pairs.
        let closing = Vec::from_iter(self.rails().filter(|rail| rail.with(begin) == Ok(true)));
        closing.into_iter().try_for_each(|rail| rail.await_device(Rail::has_cut_off))?;
        self.rails().try_for_each(|rail| rail.with(|rail| rail.check_closed(peer)).unwrap_or(Ok(())))
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        self.workers().for_each(|rail| rail.stop(&error!(Cancelled, "the RDMA link has stopped")));
    }
}
