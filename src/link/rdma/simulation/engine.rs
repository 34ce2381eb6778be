//! One start of an engine: real rails and a real region table, used as `engine` and `worker` use them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::control::{self, Session};
use super::ledger::{Order, REGIONS, State, ZONE_BYTES};
use super::nic::SimulatedNic;
use super::routing;
use super::world::World;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, error};
use crate::base::runtime::Runtime;
use crate::directory::{Directory, Found};
use crate::flow::PathId;
use crate::link::job::Selection;
use crate::link::own::Own;
use crate::link::rdma::Context;
use crate::link::rdma::fan::Fan;
use crate::link::rdma::nic::{MemoryRegion, Nic};
use crate::link::rdma::pins::keys_of;
use crate::link::rdma::rail::Rail;
use crate::link::worker::{Pace, StateMachine};
use crate::memory::{Lent, RegionSpec, RegionTable, Staging};
use crate::wire::Identity;
use crate::wire::metadata::{Buffer, Device, Extension, SegmentMetadata, encode_gid};
use crate::wire::topology::Topology;

pub struct Engine {
    pub host: usize,
    pub own: Arc<Own>,
    pub counters: Counters,
    pub regions: RegionTable,
    /// By zone, from registering until unregistering has returned.
    pub pins: RefCell<BTreeMap<usize, Vec<Box<dyn MemoryRegion>>>>,
    /// By host.
    pub sessions: RefCell<BTreeMap<usize, Session>>,
    pub fans: RefCell<BTreeMap<usize, Fan>>,
    /// The hosts whose fan has called for its steward.
    pub steward_calls: (Sender<usize>, Receiver<usize>),
    topology: Arc<Topology>,
    pub threads: Vec<RailThread>,
}

pub struct RailThread {
    /// `None` once the engine has stopped.
    rail: RefCell<Option<Rail>>,
    nic: Arc<dyn Nic>,
    /// While it sleeps: until when, if it has a timer.
    asleep: Cell<Option<Option<Instant>>>,
    /// It no longer listens to its NIC.
    is_off: Cell<bool>,
    pub stalled_until: Cell<Instant>,
    mender_calls: Receiver<PathId>,
}

pub fn name_of(host: usize) -> String {
    format!("host{host}")
}

impl Engine {
    pub fn start(world: &Rc<World>, host: usize) -> Rc<Self> {
        // `Context` wants one. No rail gives it a task.
        static RUNTIME: OnceLock<Runtime> = OnceLock::new();
        let (settings, counters) = (world.settings.clone(), Counters::default());
        let context = Context {
            own: Arc::new(Own::new(name_of(host), Identity(world.serial().into()))),
            staging: Staging::new(settings.staging_bytes, &counters),
            directory: Arc::new(Directory::new("", &settings).unwrap()),
            runtime: RUNTIME.get_or_init(|| Runtime::start().unwrap()).clone(),
            settings,
            counters,
        };
        world.fabric().counters[host] = context.counters.clone();
        let odds = std::mem::take(&mut world.fabric().odds);
        let start_rail = |index| {
            let nic =
                SimulatedNic::open(&world.fabric, host * world.rails_per_host + index, format!("nic{index}"));
            let (mut rail, (call, mender_calls)) =
                (Rail::new(index, nic.clone(), &context).unwrap(), channel());
            rail.call_mender = Box::new(move |lane| call.send(lane).unwrap());
            let (rail, stalled_until) = (Some(rail).into(), world.now().into());
            RailThread { rail, nic, asleep: None.into(), is_off: false.into(), stalled_until, mender_calls }
        };
        let threads = (0..world.rails_per_host).map(start_rail).collect();
        world.fabric().odds = odds;
        let (Context { own, counters, .. }, (regions, pins, sessions)) = (context, Default::default());
        let engine = Rc::new(Self {
            host,
            own,
            counters,
            regions,
            pins,
            sessions,
            fans: RefCell::default(),
            steward_calls: channel(),
            topology: world.topology.clone(),
            threads,
        });
        (0..REGIONS).for_each(|zone| engine.register(world, zone));
        for peer in (0..world.hosts).filter(|&peer| peer != host) {
            world.spawn(control::connect(world.clone(), engine.clone(), peer));
        }
        engine
    }

    pub fn stop(self: &Rc<Self>, world: &Rc<World>) {
        let why = error!(Cancelled, "the engine was destroyed");
        // As if it were killed, so nobody waits for a seal.
        world
            .fabric()
            .ledger
            .mark(|order| order.from == self.host, |fate| fate.is_orphan |= fate.state == State::Waiting);
        self.withdraw(world, Selection::All, &why, |_| true);
        self.threads.iter().for_each(|thread| drop(thread.rail.take()));
        self.fans.take();
        self.pins.take();
        assert_eq!(self.counters.get(Counter::RdmaEndpoints), 0, "an endpoint outlived its rail");
        for device in world.fabric().devices.iter().filter(|device| device.host == self.host) {
            assert!(device.numbers.is_empty() && device.pins.is_empty(), "a pair or a pin outlived its rail");
        }
    }

    pub fn is_running(&self) -> bool {
        self.threads[0].rail.borrow().is_some()
    }

    /// As `Worker::with`, and then starts the tasks that the rail has asked for.
    pub fn with<T>(
        self: &Rc<Self>,
        world: &Rc<World>,
        index: usize,
        change: impl FnOnce(&mut Rail) -> T,
    ) -> Option<T> {
        let (thread, now) = (&self.threads[index], world.now());
        world.fabric().call_began = now;
        let result = change(thread.rail.borrow_mut().as_mut()?);
        thread.asleep.set(None);
        world.fabric().assert_within_credits(self.host);
        for lane in thread.mender_calls.try_iter() {
            world.spawn(control::mend(world.clone(), self.clone(), index, lane));
        }
        control::heed_alarms(world, self);
        routing::start_stewards(world, self);
        Some(result)
    }

    pub fn with_each(self: &Rc<Self>, world: &Rc<World>, change: impl Fn(&mut Rail)) {
        (0..self.threads.len()).for_each(|index| _ = self.with(world, index, &change));
    }

    /// Takes a turn if the rail's thread would now.
    pub fn turn_if_due(self: &Rc<Self>, world: &Rc<World>, index: usize, now: Instant) -> bool {
        let (thread, device) = (&self.threads[index], self.host * world.rails_per_host + index);
        let sleeps_on = |timer: Option<Instant>| {
            timer.is_none_or(|timer| now < timer)
                && (thread.is_off.get() || !world.fabric().devices[device].is_calling())
        };
        if now < thread.stalled_until.get() || thread.asleep.get().is_some_and(sleeps_on) {
            return false;
        }
        match self.with(world, index, |rail| rail.turn(now)).expect("a host's present engine runs") {
            Pace::Moved | Pace::Watching => {}
            Pace::Off(limit) => {
                assert!(world.fabric().devices[device].has_failed, "a rail gave up on a NIC that works");
                thread.is_off.set(true);
                thread.asleep.set(Some(limit.map(|limit| world.now() + limit)));
            }
            Pace::Asleep(limit) => {
                let fabric = world.fabric();
                thread.asleep.set(Some(limit.map(|limit| fabric.now + limit)));
                let queue = fabric.devices[device].queue.as_ref().filter(|queue| !queue.broken);
                let will_wake =
                    queue.is_none_or(|queue| queue.woken || queue.armed && queue.entries.is_empty());
                assert!(will_wake, "a rail sleeps through a completion");
            }
        }
        true
    }

    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let timers = |thread: &RailThread| [Some(thread.stalled_until.get()), thread.asleep.get().flatten()];
        self.threads.iter().flat_map(timers).flatten().filter(|&timer| timer > now).min()
    }

    /// `chosen` says in the ledger's terms what `selection` takes.
    pub fn withdraw(
        self: &Rc<Self>,
        world: &Rc<World>,
        selection: Selection,
        why: &Error,
        chosen: impl Fn(&Order) -> bool,
    ) {
        let chosen = |order: &Order| order.from == self.host && chosen(order);
        world.fabric().trace(format_args!("host {} withdraws {selection:?}: {why}", self.host));
        world.fabric().ledger.mark(chosen, |fate| fate.excused = true);
        self.with_each(world, |rail| rail.withdraw(world.now(), selection, why));
        world.fabric().ledger.assert_ended("a withdrawal", chosen);
    }

    pub fn register(&self, world: &World, zone: usize) {
        let range = world.fabric().ledger.zone(self.host, zone);
        world.fabric().ledger.assert_blank(range.clone());
        // SAFETY: the ledger owns the range for the whole run.
        let lent =
            unsafe { Lent::new(RegionSpec::host(range.start, ZONE_BYTES, &format!("cpu:{zone}"), true)) };
        let new = self.regions.prepare(vec![lent]).unwrap();
        // SAFETY: each pin holds the fabric, whose ledger owns the range.
        let pin = |thread: &RailThread| unsafe { thread.nic.pin(range.start, ZONE_BYTES, true) }.unwrap();
        let pins: Vec<_> = self.threads.iter().map(pin).collect();
        new[0].keys.set(keys_of(&pins, pins.len(), ZONE_BYTES)).unwrap();
        self.pins.borrow_mut().insert(zone, pins);
        self.regions.insert(&new).unwrap();
    }

    /// The port is the host's number.
    pub fn describe(&self, asked_at: Instant) -> Found {
        let device = |thread: &RailThread| {
            let info = thread.nic.info();
            Device { name: info.name.clone(), lid: info.lid.into(), gid: encode_gid(&info.gid) }
        };
        let buffers = self.regions.snapshot().into_iter().map(|region| Buffer {
            name: region.spec.location.clone(),
            addr: region.start(),
            length: region.spec.length,
            rkey: region
                .keys
                .get()
                .into_iter()
                .flat_map(|table| &table.keys)
                .map(|keys| keys.remote)
                .collect(),
            weir_generation: Some(region.generation),
            ..Buffer::default()
        });
        let metadata = SegmentMetadata {
            name: self.own.name.clone(),
            protocol: "rdma".into(),
            buffers: buffers.collect(),
            priority_matrix: (*self.topology).clone(),
            devices: self.threads.iter().map(device).collect(),
            weir: Some(Extension { identity: self.own.identity, host: None }),
            ..SegmentMetadata::default()
        };
        let address = SocketAddr::from(([127, 0, 0, 1], self.host as u16));
        Found { name: metadata.name.clone(), address, metadata, asked_at, remembered: false }
    }
}
