//! How fast work goes on simulated 400 Gb/s NICs, at the default settings. No byte moves, and the time is simulated.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::cluster::Cluster;
use super::dice::Dice;
use super::driver::{self, drive};
use super::fabric::Fabric;
use super::host::name_of;
use super::ledger::REGIONS;
use super::ports::Ports;
use super::provider::Provider;
use super::rpc::shake;
use super::world::World;
use crate::base::counters::Counter;
use crate::base::error::Error;
use crate::base::settings::Settings;
use crate::base::sync::lock;
use crate::link::job::{Descriptor, HoldId, Job, Outcomes};
use crate::memory::{Bindings, Lent, RegionSpec};
use crate::wire::handshake::{Extension, Handshake, nic_path};
use crate::wire::metadata::encode_gid;
use crate::wire::stream::NO_HORIZON;
use crate::wire::topology::{Choice, Topology};
use crate::wire::{Identity, Op};

const RAIL_BYTES_PER_SECOND: f64 = 50e9;
/// Each host has registered this. Nothing is mapped there.
const MEMORY: Range<u64> = 1 << 60..(1 << 60) + (1 << 40);
const MILLISECOND: Duration = Duration::from_millis(1);
const OPS: [Op; 2] = [Op::Read, Op::Write];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Wiring {
    Plain,
    /// Each NIC is a bond of two ports of half its rate.
    Bonds,
    /// A NIC reaches only its namesake.
    Isolated,
}

/// Host 0 is the initiator.
struct Bench(Rc<Cluster>);

struct Batch {
    fabric: Arc<Mutex<Fabric>>,
    began: Instant,
    count: usize,
    block_bytes: u64,
    /// When each descriptor ended.
    ends: Mutex<Vec<Instant>>,
    failure: Mutex<Option<Error>>,
}

impl Outcomes for Batch {
    fn end(&self, tasks: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>) {
        if !std::thread::panicking() {
            lock(&self.ends).extend(std::iter::repeat_n(lock(&self.fabric).now, tasks.len()));
            failure.into_iter().for_each(|why| *lock(&self.failure) = Some(why));
        }
    }

    fn hold(&self) -> HoldId {
        HoldId::default()
    }

    fn release(&self, _: HoldId) {}
}

impl Batch {
    /// Between two times, as a share of what so many rails carry.
    fn share_of(&self, rails: usize, times: Range<Instant>) -> f64 {
        let count = lock(&self.ends).iter().filter(|&&end| times.start < end && end <= times.end).count();
        let seconds = (times.end - times.start).as_secs_f64();
        (count as u64 * self.block_bytes) as f64 / (seconds * RAIL_BYTES_PER_SECOND * rails as f64)
    }
}

impl Bench {
    /// With every path connected.
    fn new(rails: usize, wiring: Wiring) -> Self {
        let bench = Self::unconnected(&["*", "*"], rails, wiring, |_| ());
        drive(&bench.0, &bench.0.engine(0), 1, |router, _| _ = router.reach());
        for _ in 0..2 {
            bench.0.pass(100 * MILLISECOND);
            bench.finish(&bench.submit(Op::Read, 1 << 20, rails as u64 * (16 << 20)));
        }
        bench.0.pass(100 * MILLISECOND);
        bench
    }

    /// With a host for each of the `locations`, which is that of its memory.
    fn unconnected(locations: &[&str], rails: usize, wiring: Wiring, adjust: impl Fn(&mut World)) -> Self {
        let mut world = World::of_size(Dice::new(1), (locations.len(), rails), Some(Provider::Mlx5), false);
        world.settings = Settings::from_source(&|_| None).unwrap();
        (world.has_rdma, world.has_stream, world.staging_odds, world.topology) =
            (true, true, 0, Arc::default());
        adjust(&mut world);
        let (now, mut fabric) = (world.now(), world.fabric());
        (fabric.is_hollow, fabric.rail_stride) = (true, if wiring == Wiring::Isolated { rails } else { 1 });
        for device in &mut fabric.devices {
            device.ports =
                Some(Ports::new(now, if wiring == Wiring::Bonds { 2 } else { 1 }, RAIL_BYTES_PER_SECOND));
            (device.queue_depth_max, device.qp_depth_max) = (1 << 22, 1 << 15);
        }
        drop(fabric);
        let bench = Self(Cluster::start(world, driver::control));
        for (engine, location) in bench.0.engines.borrow().iter().zip(locations) {
            // SAFETY: the fabric is hollow.
            let lent = unsafe {
                Lent::new(RegionSpec::host(MEMORY.start, MEMORY.end - MEMORY.start, location, true))
            };
            engine.register(&bench.0, REGIONS, &engine.regions.prepare(vec![lent]).unwrap());
        }
        bench
    }

    fn submit(&self, op: Op, block_bytes: u64, bytes: u64) -> Arc<Batch> {
        self.submit_to(1, op, block_bytes, bytes)
    }

    /// No two blocks are adjacent.
    fn submit_to(&self, peer: usize, op: Op, block_bytes: u64, bytes: u64) -> Arc<Batch> {
        let (engine, began, mut bindings) = (self.0.engine(0), self.0.now(), Bindings::default());
        let descriptor = |task| {
            let address = MEMORY.start + 2 * block_bytes * u64::from(task);
            let binding = engine.regions.binder().bind(&mut bindings, address, block_bytes).unwrap();
            Descriptor { local: address, remote: address, length: block_bytes, binding, task }
        };
        let descriptors: Vec<_> = (0..(bytes / block_bytes) as u32).map(descriptor).collect();
        let (fabric, count, (ends, failure)) = (self.0.fabric.clone(), descriptors.len(), Default::default());
        let batch = Arc::new(Batch { fabric, began, count, block_bytes, ends, failure });
        let job = Job {
            peer_meters: Default::default(),
            op,
            peer: peer as u64,
            peer_name: name_of(peer).into(),
            batch: self.0.serial(),
            submitted: began,
            deadline: None,
            descriptors,
            bindings,
            horizon: NO_HORIZON,
            outcomes: batch.clone(),
            routing: Default::default(),
        };
        drive(&self.0, &engine, peer, |router, now| router.submit(now, Box::new(job).into()));
        batch
    }

    /// Gives the time since its submit.
    fn finish(&self, batch: &Batch) -> Duration {
        self.0.run_until(|| lock(&batch.ends).len() == batch.count);
        assert_eq!((lock(&batch.ends).len(), &*lock(&batch.failure)), (batch.count, &None));
        self.0.now() - batch.began
    }

    fn counter(&self, counter: Counter) -> u64 {
        self.0.engine(0).counters.get(counter)
    }

    /// The target's first NIC falls silent, and no port says so.
    fn lose_a_rail(&self) {
        let until = self.0.now() + Duration::from_secs(3600);
        self.0.fabric().devices[self.0.rails_per_host].down_until = until;
    }

    /// A whole batch's rate, from its submit to its end, as a share of the rails'.
    fn share_of_rails(&self, op: Op, block_bytes: u64, rail_bytes: u64) -> f64 {
        let rails = self.0.rails_per_host;
        let batch = self.submit(op, block_bytes, rails as u64 * rail_bytes);
        batch.share_of(rails, batch.began..batch.began + self.finish(&batch))
    }

    /// The share of the other rails' rate from 40 to 50 ms after one is lost, and then over the whole batch.
    fn shares_after_a_loss(&self, op: Op, block_bytes: u64) -> [f64; 2] {
        let rest = self.0.rails_per_host - 1;
        let batch = self.submit(op, block_bytes, (rest as f64 * RAIL_BYTES_PER_SECOND * 0.06) as u64);
        self.0.pass(2 * MILLISECOND);
        self.lose_a_rail();
        let (lost_at, end) = (self.0.now(), batch.began + self.finish(&batch));
        [lost_at + 40 * MILLISECOND..lost_at + 50 * MILLISECOND, lost_at..end]
            .map(|times| batch.share_of(rest, times))
    }

    /// Until a short batch has ended, of which a part was posted on a rail that had just been lost.
    fn time_to_fail_over(&self, op: Op) -> Duration {
        self.lose_a_rail();
        let time = self.finish(&self.submit(op, 64 << 10, self.0.rails_per_host as u64 * (16 << 20)));
        assert_eq!(self.counter(Counter::RdmaPathFailures), 1);
        time
    }

    /// The 99th percentile of a 64 KiB write's time, while so many peers connect to the writer's NIC and leave again.
    fn p99_while_peers_come(&self, peers: u64) -> Duration {
        let staying = Rc::new(());
        for peer in 0..peers {
            let (world, staying) = (self.0.clone(), staying.clone());
            let request = Handshake {
                local_nic_path: nic_path(&format!("peer{peer}"), "nic0"),
                peer_nic_path: nic_path(&name_of(0), "nic0"),
                qp_num: vec![1, 2, 3],
                local_gid: encode_gid(&[1; 16]),
                ready_ack: Some(false),
                weir: Some(Extension {
                    identity: Identity(u128::MAX - u128::from(peer)),
                    attempt: 1,
                    ..Extension::default()
                }),
                ..Handshake::default()
            };
            self.0.spawn(async move {
                let _presence = world.engine(0).presence_of(request.identity().unwrap());
                assert_eq!(shake(&world, 0, request).await.unwrap().qp_num.len(), 3);
                world.sleep(1000 * MILLISECOND).await;
                drop(staying);
            });
        }
        let mut times = Vec::new();
        while times.len() < 100 || Rc::strong_count(&staying) > 1 {
            times.push(self.finish(&self.submit(Op::Write, 64 << 10, 64 << 10)));
            self.0.pass(10 * MILLISECOND);
        }
        times.sort();
        times[times.len() * 99 / 100]
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.engines.take().iter().for_each(|engine| engine.stop(&self.0));
        }
    }
}

#[test]
fn both_ports_of_a_bond_are_filled() {
    let bench = Bench::new(2, Wiring::Bonds);
    let shares = OPS.map(|op| bench.share_of_rails(op, 16 << 10, 128 << 20));
    assert!(shares.iter().all(|share| (0.95..=1.0).contains(share)), "{shares:?}");
}

#[test]
fn work_leaves_a_silent_rail_within_20_ms_and_writes_once_they_are_sealed() {
    let times = OPS.map(|op| Bench::new(2, Wiring::Plain).time_to_fail_over(op));
    assert!(times[0] < 20 * MILLISECOND && times[1] < 30 * MILLISECOND, "{times:?}");
}

#[test]
fn a_path_that_is_merely_busy_stays_in_use() {
    let bench = Bench::new(2, Wiring::Plain);
    // Others take all but a thousandth of the port, so a chain takes 80 ms.
    bench.0.fabric().devices[2].ports.as_mut().unwrap().bytes_per_second /= 1000.0;
    let handshakes = bench.counter(Counter::RdmaHandshakes);
    let times = OPS.map(|op| bench.finish(&bench.submit(op, 64 << 10, 64 << 20)));
    assert!(times.iter().any(|&time| time > 60 * MILLISECOND), "{times:?}");
    assert_eq!(
        [Counter::RdmaPathFailures, Counter::RdmaHandshakes].map(|counter| bench.counter(counter)),
        [0, handshakes]
    );
}

#[test]
fn a_path_whose_data_is_answered_stays_in_use_though_its_probe_is_lost() {
    let bench = Bench::new(2, Wiring::Plain);
    let (until, probes) =
        (bench.0.now() + 6 * MILLISECOND, || bench.0.fabric().tally.get("a probe is answered").copied());
    let earlier = probes();
    bench.0.fabric().loses_probes = true;
    bench.0.fabric().devices[2].hung_until = until;
    bench.finish(&bench.submit(Op::Read, 64 << 10, 8 << 20));
    bench.0.pass(1000 * MILLISECOND);
    assert!(probes() > earlier && bench.counter(Counter::RdmaPathFailures) == 0);
}

#[test]
fn a_cancel_does_not_stall_the_peers_next_transfer() {
    let bench = Bench::new(1, Wiring::Plain);
    let target = bench.0.engine(1);
    target.rails[0].with(&bench.0, |rail| rail.cut_off(&name_of(0)));
    bench.0.pass(20 * MILLISECOND);
    let time = bench.finish(&bench.submit(Op::Read, 4096, 4096));
    assert!(time < 40 * MILLISECOND && bench.counter(Counter::RdmaPathFailures) == 0, "{time:?}");
}

#[test]
fn peers_that_come_and_go_hold_up_no_running_transfer() {
    let bench = Bench::new(1, Wiring::Plain);
    let [calm, crowded] = [0, 256].map(|peers| bench.p99_while_peers_come(peers));
    assert!(crowded < calm + 2 * MILLISECOND, "{calm:?} and {crowded:?}");
}

/// GPU 0 writes to GPU 3 of one host, and later to that of another. Gives each write's time, and the paths that failed.
fn from_gpu_0_to_gpu_3(wiring: Wiring, keeps_to_rails: bool) -> [(Duration, u64); 2] {
    let entry = |location: &str, near: Range<usize>| {
        let (near, far): (Vec<_>, _) = (0..8).partition(|nic| near.contains(nic));
        let names = |nics: Vec<usize>| nics.iter().map(|nic| format!("nic{nic}")).collect();
        (location.into(), Choice(names(near), names(far)))
    };
    let matrix = [entry("cpu:0", 0..4), entry("cpu:1", 4..8), entry("cuda:0", 0..1), entry("cuda:3", 3..4)];
    let bench = Bench::unconnected(&["cuda:0", "cuda:3", "cuda:3"], 8, wiring, |world| {
        (world.topology, world.settings.rdma.keeps_to_rails) =
            (Topology(matrix.clone().into()).into(), keeps_to_rails);
    });
    let outcomes = [1, 2].map(|peer| {
        let failures = bench.counter(Counter::RdmaPathFailures);
        let time = bench.finish(&bench.submit_to(peer, Op::Write, 64 << 10, 64 << 20));
        bench.0.pass(3000 * MILLISECOND);
        (time, bench.counter(Counter::RdmaPathFailures) - failures)
    });
    let is_used = |device: &usize| bench.0.fabric().devices[*device].carried > 100;
    let far_nic = if wiring == Wiring::Isolated || keeps_to_rails { 0 } else { 3 };
    assert_eq!(Vec::from_iter((0..24).filter(is_used)), [0, 8 + far_nic, 16 + far_nic]);
    outcomes
}

#[test]
fn isolated_rails_hold_up_one_peer_briefly_and_none_with_the_variable() {
    let [plain, found, declared] =
        [(Wiring::Plain, false), (Wiring::Isolated, false), (Wiring::Isolated, true)]
            .map(|(wiring, keeps_to_rails)| from_gpu_0_to_gpu_3(wiring, keeps_to_rails));
    assert!(found[0].0 < 200 * MILLISECOND && found[0].1 == 1, "{found:?}");
    for (time, failures) in [plain[0], plain[1], found[1], declared[0], declared[1]] {
        assert!(time < 40 * MILLISECOND && failures == 0, "{plain:?} {found:?} {declared:?}");
    }
}

#[test]
#[ignore = "long: run it with `make bench-simulation`"]
fn figures() {
    let mut least = 1f64;
    for wiring in [Wiring::Plain, Wiring::Bonds, Wiring::Isolated] {
        for block_bytes in [4 << 10, 16 << 10, 64 << 10, 1 << 20] {
            let shares = OPS.map(|op| Bench::new(8, wiring).share_of_rails(op, block_bytes, 256 << 20));
            println!("{wiring:?}, {block_bytes} B, read and write: {shares:.3?} of eight rails");
            least = shares.into_iter().filter(|_| block_bytes >= 16 << 10).fold(least, f64::min);
        }
        for op in OPS {
            let [soon, whole] = Bench::new(8, wiring).shares_after_a_loss(op, 64 << 10);
            let time = Bench::new(8, wiring).time_to_fail_over(op);
            println!(
                "{wiring:?}, {op:?}, a rail lost: {soon:.3} of the rest by 50 ms, {whole:.3} in all; moved in {time:.1?}"
            );
            least = least.min(soon);
        }
    }
    let bench = Bench::new(1, Wiring::Plain);
    println!(
        "p99 alone, and while 256 peers come and go: {:?}",
        [0, 256].map(|peers| bench.p99_while_peers_come(peers))
    );
    assert!(least >= 0.95, "{least}");
}
