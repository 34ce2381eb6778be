//! One start of an engine: real routers, links and regions, with nothing between them but queues.

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::firmware::FirmwareThread;
use super::ledger::{Fate, Order, REGIONS, State, ZONE_BYTES};
use super::nic::SimulatedNic;
use super::thread::{Running, Thread};
use super::world::World;
use crate::base::counters::{Counter, Counters};
use crate::base::settings::RdmaSettings;
use crate::directory::{Found, shares};
use crate::flow::PathId;
use crate::link::job::Withdrawals;
use crate::link::own::Own;
use crate::link::rdma::nic::Nic;
use crate::link::rdma::rail::{Context, Errand, NicQueue, Rail};
use crate::link::rdma::regions::NicRegions;
use crate::link::stream::initiator::Initiator;
use crate::link::stream::target::{Inbox, Served, Target};
use crate::memory::{Lent, Region, RegionSpec, RegionTable, Staging};
use crate::peer::{Config, Input, Packing, Router};
use crate::wire::metadata::{Buffer, Device, Extension, SegmentMetadata, encode_gid};
use crate::wire::topology::Topology;
use crate::wire::{Identity, Notice};

pub struct Engine {
    pub host: usize,
    pub own: Arc<Own>,
    verify: bool,
    pub counters: Counters,
    pub regions: Arc<RegionTable>,
    /// `None` once the engine has stopped.
    nic_regions: RefCell<Option<NicRegions>>,
    /// By host.
    pub peers: RefCell<BTreeMap<usize, Peer>>,
    pub withdrawals: Arc<Withdrawals>,
    /// What the links have left for the control thread. `None` once the engine has stopped.
    pub calls: (Sender<Call>, RefCell<Option<Receiver<Call>>>),
    presences: RefCell<BTreeMap<Identity, Weak<Presence>>>,
    topology: Arc<Topology>,
    pub nics: Vec<Arc<dyn Nic>>,
    pub rails: Vec<Rc<Thread<Rail>>>,
    pub firmwares: Vec<FirmwareThread>,
    /// By lane.
    pub initiators: Vec<Rc<Thread<Initiator>>>,
    pub target: Rc<Thread<Target>>,
    /// All of those.
    pub threads: Vec<Rc<dyn Running>>,
}

pub struct Peer {
    pub router: Router,
    pub presence: Option<Arc<Presence>>,
    pub has_fallen_back: bool,
}

pub enum Call {
    Errand { rail: usize, path: PathId, errand: Errand },
    Input { peer: usize, input: Input },
    Gone(Identity),
    Announce { peer: Identity, attempt: u64 },
}

/// Held by each stream from or to an engine.
pub struct Presence(Sender<Call>, Identity);

impl Drop for Presence {
    fn drop(&mut self) {
        let _ = self.0.send(Call::Gone(self.1));
    }
}

struct NoNotices;

impl Inbox for NoNotices {
    fn deliver(&self, _: shares::Sender, _: Notice, _: &mut dyn FnMut(bool)) {
        unreachable!("nobody sends a notice");
    }
}

pub fn name_of(host: usize) -> String {
    format!("host{host}")
}

impl Engine {
    pub fn start(world: &World, host: usize) -> Rc<Self> {
        let (settings, counters, (call, calls)) = (&world.settings, Counters::default(), channel());
        let own = Arc::new(Own::new(name_of(host), Identity(world.serial().into())));
        let (staging, regions) =
            (Staging::new(settings.staging_bytes, &counters), Arc::<RegionTable>::default());
        let announcements: Sender<Call> = call.clone();
        let context = Context {
            announce_close: Arc::new(move |peer, attempt| {
                _ = announcements.send(Call::Announce { peer, attempt })
            }),
            own: own.clone(),
            settings: settings.clone(),
            counters: counters.clone(),
            staging: staging.clone(),
        };
        world.fabric().counters[host] = counters.clone();
        let (odds, first_device) = (std::mem::take(&mut world.fabric().odds), host * world.rails_per_host);
        let open = |index| SimulatedNic::open(&world.fabric, first_device + index, format!("nic{index}"));
        let nics: Vec<_> = (0..world.rails_per_host).map(open).collect();
        let start_rail = |(rail, nic): (usize, &Arc<dyn Nic>)| {
            let call: Sender<Call> = call.clone();
            let run = Box::new(move |path, errand| _ = call.send(Call::Errand { rail, path, errand }));
            let machine =
                Rail::new(rail, NicQueue::open(nic.clone(), settings).unwrap(), context.clone(), run)
                    .unwrap();
            let firmware = FirmwareThread::new(world.now(), machine.firmware());
            (Thread::new(world, host, first_device + rail, machine), firmware)
        };
        let (rails, firmwares): (Vec<_>, _) = nics.iter().enumerate().map(start_rail).unzip();
        world.fabric().odds = odds;
        let slices = world.dice.pick(&[2, 8, 256]);
        let initiator = || {
            Initiator::with_bursts_of(slices, settings.timeout, staging.clone(), counters.clone()).unwrap()
        };
        let initiators: Vec<_> =
            (0..settings.lanes).map(|_| Thread::new(world, host, 0, initiator())).collect();
        let inbox = Arc::new(NoNotices);
        let served =
            Served { own: own.clone(), regions: regions.clone(), staging, inbox, counters: counters.clone() };
        let target = Thread::new(world, host, 0, Target::new(served).unwrap());
        let (verify, is_hollow) = (world.verifiers.contains(&host), world.fabric().is_hollow);
        let isolation = Arc::default();
        let peer = |peer: usize| {
            let drawn = || Config {
                peer: peer as u64,
                own: own.identity,
                lanes: settings.lanes,
                // Lanes then share threads.
                far_lanes: settings.lanes + if slices == 8 { 2 } else { 0 },
                lane_piece_min_bytes: world.dice.pick(&[8, 100]),
                lane_job_min_bytes: world.dice.pick(&[1, 200]),
                nic_piece_min_bytes: world.dice.pick(&[8, 40, 1000]),
                keeps_to_rails: settings.rdma.keeps_to_rails,
                isolation: Arc::clone(&isolation),
                packing: match world.has_small_pages {
                    true => Packing {
                        read_max_bytes: world.dice.pick(&[0, 64, 1000, 1000]),
                        requests_min: world.dice.pick(&[2, 8]),
                    },
                    false => Packing::default(),
                },
                timeout: Duration::from_secs(1),
                verify,
            };
            let config = if is_hollow {
                Config::new(peer as u64, own.identity, settings, Arc::clone(&isolation))
            } else {
                drawn()
            };
            (peer, Peer { router: Router::new(world.now(), config), presence: None, has_fallen_back: false })
        };
        let mut threads: Vec<Rc<dyn Running>> = vec![target.clone()];
        threads.extend(
            rails.iter().map(|rail| rail.clone() as _).chain(initiators.iter().map(|lane| lane.clone() as _)),
        );
        let on_this_thread = RdmaSettings { parallel_pin_min_bytes: u64::MAX, ..settings.rdma.clone() };
        let nic_regions =
            NicRegions::new(nics.iter().cloned().map(Some), Topology::default(), &on_this_thread);
        let engine = Rc::new(Self {
            peers: RefCell::new((0..world.hosts).filter(|&peer| peer != host).map(peer).collect()),
            host,
            own,
            verify,
            counters,
            regions,
            nic_regions: Some(nic_regions).into(),
            withdrawals: Arc::default(),
            calls: (call, Some(calls).into()),
            presences: RefCell::default(),
            topology: world.topology.clone(),
            nics,
            rails,
            firmwares,
            initiators,
            target,
            threads,
        });
        (0..REGIONS).for_each(|zone| engine.register(world, zone, &engine.prepare(world, zone)));
        engine
    }

    /// As if it were killed, so nobody waits for a seal.
    pub fn stop(&self, world: &World) {
        let is_own = |order: &Order| order.from == self.host;
        let orphan = |fate: &mut Fate| {
            fate.is_orphan |= fate.state == State::Waiting;
            fate.excused = true;
        };
        world.fabric().ledger.mark(is_own, orphan);
        self.threads.iter().for_each(|thread| thread.stop());
        self.calls.1.take();
        self.peers.take();
        self.nic_regions.take();
        let fabric = world.fabric();
        fabric.ledger.assert_ended("its engine stopped", is_own);
        assert_eq!(self.counters.get(Counter::RdmaEndpoints), 0, "an endpoint outlived its rail");
        let [verified, unverified] = [Counter::DescriptorsVerified, Counter::DescriptorsUnverified]
            .map(|counter| self.counters.get(counter));
        assert_eq!(if world.has_stream { unverified } else { verified }, 0, "a descriptor was miscounted");
        for device in fabric.devices.iter().filter(|device| device.host == self.host) {
            assert!(device.numbers.is_empty() && device.pins.is_empty(), "a QP or an MR outlived its rail");
        }
    }

    pub fn is_running(&self) -> bool {
        self.calls.1.borrow().is_some()
    }

    /// The start and the epoch that work for the peer is bound to now.
    pub fn binding(&self, peer: usize) -> Option<(Identity, u64)> {
        self.peers.borrow().get(&peer)?.router.incarnation().weir()
    }

    pub fn presence_of(&self, identity: Identity) -> Arc<Presence> {
        let mut presences = self.presences.borrow_mut();
        let presence = presences.get(&identity).and_then(Weak::upgrade);
        let presence = presence.unwrap_or_else(|| Arc::new(Presence(self.calls.0.clone(), identity)));
        presences.insert(identity, Arc::downgrade(&presence));
        presence
    }

    pub fn is_present(&self, identity: Identity) -> bool {
        self.presences.borrow().get(&identity).is_some_and(|presence| presence.strong_count() > 0)
    }

    pub fn nic_regions(&self) -> Ref<'_, NicRegions> {
        Ref::map(self.nic_regions.borrow(), |regions| regions.as_ref().expect("the engine runs"))
    }

    pub fn prepare(&self, world: &World, zone: usize) -> Vec<Arc<Region>> {
        let range = world.fabric().ledger.zone(self.host, zone);
        // SAFETY: the ledger owns the range for the whole run, and each MR holds the ledger.
        let lent =
            unsafe { Lent::new(RegionSpec::host(range.start, ZONE_BYTES, &format!("cpu:{zone}"), true)) };
        self.regions.prepare(vec![lent]).unwrap()
    }

    pub fn register(&self, world: &World, zone: usize, new: &[Arc<Region>]) {
        if !(zone == 0 && world.fabric().strikes(world.staging_odds, "a region is staged")) {
            let nics = self.nic_regions();
            // Until some NIC accepts it.
            nics.keep(std::iter::repeat_with(|| nics.register(&new[0])).flatten().next().unwrap());
        }
        self.regions.insert(new).unwrap();
    }

    /// The port is the host's number.
    pub fn describe(&self, asked_at: Instant) -> Found {
        let device = |nic: &Arc<dyn Nic>| {
            let info = nic.info();
            Device { name: info.name.clone(), lid: info.lid.into(), gid: encode_gid(&info.gid) }
        };
        let buffers = self.regions.snapshot().into_iter().map(|region| Buffer {
            name: region.spec.location.clone(),
            addr: region.start(),
            length: region.spec.length,
            rkey: (0..self.nics.len()).map(|nic| region.remote_key(0, nic)).collect(),
            weir_staged: region.is_staged(),
            weir_refusers: Some(region.refusers()).filter(|&refusers| refusers != 0),
            weir_generation: Some(region.generation),
            ..Buffer::default()
        });
        let metadata = SegmentMetadata {
            name: self.own.name.clone(),
            protocol: "rdma".into(),
            buffers: buffers.collect(),
            priority_matrix: (*self.topology).clone(),
            devices: self.nics.iter().map(device).collect(),
            weir: Some(Extension { identity: self.own.identity, host: None }),
            weir_verify: self.verify,
            weir_key_epoch: Some(self.own.keys.epoch()),
            ..SegmentMetadata::default()
        };
        let address = SocketAddr::from(([127, 0, 0, 1], self.host as u16));
        Found { name: metadata.name.clone(), address, metadata, asked_at, remembered: false }
    }
}
