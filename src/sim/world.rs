//! What a seed draws before its run begins, and simulated time with the tasks that wait in it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::{Future, poll_fn};
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::dice::Dice;
use super::fabric::{Device, Fabric, Odds};
use super::ledger::Ledger;
use super::network::Network;
use super::ports::Ports;
use super::provider::Provider;
use crate::base::counters::Counters;
use crate::base::settings::Settings;
use crate::base::sync::lock;
use crate::wire::topology::Topology;

type Task = Pin<Box<dyn Future<Output = ()>>>;

pub struct World {
    pub dice: Dice,
    pub fabric: Arc<Mutex<Fabric>>,
    pub settings: Settings,
    pub hosts: usize,
    pub rails_per_host: usize,
    /// Every host's priority matrix. Zone N is at `cpu:N`.
    pub topology: Arc<Topology>,
    /// Without one, work waits for a path, as it does for a stock peer.
    pub has_stream: bool,
    /// Without it, all work takes the streams.
    pub has_rdma: bool,
    /// That a host's first zone is registered with no NIC.
    pub staging_odds: usize,
    /// The hosts with `WEIR_VERIFY`: none, or one of any two.
    pub verifiers: Range<usize>,
    /// Whether users also submit adjacent descriptors, and tiny ones.
    pub has_small_pages: bool,
    /// The longest pause between two things that users or faults do.
    pub tempo: Duration,
    /// By when each is to go on.
    tasks: RefCell<BTreeMap<(Instant, u64), Task>>,
    /// What the task that has just stopped asked for.
    sleep: Cell<Duration>,
    serial: Cell<u64>,
}

/// One in four, but none of those that show the guards of plain transfers.
pub fn is_verified(seed: u64) -> bool {
    seed >= 200 && seed % 8 >= 6
}

/// One in four, but none of those that show other guards. Past the usual soak, all.
pub fn has_small_pages(seed: u64) -> bool {
    seed >= 100_000 || seed >= 440 && [0, 6].contains(&(seed % 8))
}

/// Three in sixteen, but none of those that show other guards.
pub fn has_refusals(seed: u64) -> bool {
    seed >= 600 && [5, 9, 14].contains(&(seed % 16))
}

impl World {
    /// Draws the cluster, its queue sizes and its limits. No fault strikes yet.
    pub fn new(seed: u64, provider: Option<Provider>, traced: bool) -> Self {
        let dice = Dice::new(Dice::new(seed).roll());
        let size = (dice.pick(&[2, 2, 3, 4, 5]), dice.pick(&[1, 2, 2, 3]));
        let mut world = Self::of_size(dice, size, provider, traced);
        let (hosts, dice) = (size.0, &world.dice);
        world.verifiers = if is_verified(seed) { dice.below(2)..hosts } else { 0..0 };
        world.has_small_pages = has_small_pages(seed);
        if has_refusals(seed) && world.has_rdma && world.has_stream {
            world.fabric().region_refusal_odds = 2;
        }
        world
    }

    /// With so many hosts, and NICs in each.
    pub fn of_size(
        dice: Dice,
        (hosts, rails_per_host): (usize, usize),
        provider: Option<Provider>,
        traced: bool,
    ) -> Self {
        let (now, millis) = (Instant::now(), Duration::from_millis);
        let mut settings = Settings::from_source(&|_| None).expect("the defaults are valid");
        settings.timeout = dice.pick(&[millis(150), millis(30_000)]);
        settings.rdma.cq_depth = dice.pick(&[1, 2, 5, 7, 15, 16, 31, 100]);
        settings.rdma.send_queue_depth = dice.pick(&[1, 3, 4, 8, 20, 256]);
        settings.rdma.slice_bytes = dice.pick(&[16, 50, 65_536]);
        // So that drawing more about NICs changes no run that has only streams.
        let (fabric_dice, nic_dice) = (Dice::new(dice.roll()), Dice::new(dice.roll()));
        settings.rdma.data_qps = nic_dice.pick(&[1, 2, 2, 4]);
        let device = |(index, provider): (usize, Provider)| Device {
            host: index / rails_per_host,
            provider,
            retry_limit: provider.retry_limit(&nic_dice),
            // The slow ones are shared with other programs.
            ports: (provider == Provider::Mlx5)
                .then(|| Ports::new(now, nic_dice.pick(&[1, 2]), nic_dice.pick(&[1e7, 5e10]))),
            queue_depth_max: dice.pick(&[3, 15, 4095, 4095]),
            qp_depth_max: dice.pick(&[2, 7, 4096, 4096]),
            queue: None,
            events: Vec::new(),
            numbers: BTreeMap::new(),
            first_number: 0,
            pins: BTreeMap::new(),
            free_keys: Vec::new(),
            down_until: now,
            hung_until: now,
            inactive_until: now,
            has_failed: false,
            is_removed: false,
            unknown_keys: 0,
            carried: 0,
        };
        let choose = |index| (index, provider.unwrap_or(dice.pick(&[Provider::Mlx5, Provider::Rxe])));
        let fabric = Fabric {
            now,
            network: Network::default(),
            dice: fabric_dice,
            odds: Odds::default(),
            region_refusal_odds: 0,
            is_hollow: false,
            loses_probes: false,
            rail_stride: 1,
            spent: Duration::ZERO,
            unplaced: Vec::new(),
            ledger: Ledger::new(hosts),
            devices: (0..hosts * rails_per_host).map(choose).map(device).collect(),
            qps: Vec::new(),
            busy: Vec::new(),
            counters: vec![Counters::default(); hosts],
            last_key: 0,
            tally: BTreeMap::new(),
            traced_from: traced.then_some(now),
        };
        let (tempo, fabric) =
            (dice.pick(&[millis(1), millis(10), millis(300)]), Arc::new(Mutex::new(fabric)));
        let (tasks, sleep, serial) = Default::default();
        let matrices = ["", r#"{"cpu:0": [["nic0"], ["nic1"]], "cpu:1": [["nic1", "nic2"], ["nic0"]]}"#];
        let topology = Arc::new(Topology::parse(dice.pick(&matrices)).unwrap());
        let (has_rdma, has_stream) = dice.pick(&[(true, true), (true, true), (true, false), (false, true)]);
        let staging_odds = if has_rdma && has_stream { dice.pick(&[0, 0, 0, 2]) } else { 0 };
        settings.lanes = if has_rdma { 1 } else { dice.pick(&[1, 2, 3]) };

        Self {
            dice,
            fabric,
            settings,
            hosts,
            rails_per_host,
            topology,
            has_stream,
            has_rdma,
            staging_odds,
            verifiers: 0..0,
            has_small_pages: false,
            tempo,
            tasks,
            sleep,
            serial,
        }
    }

    /// Never held over a call into a link.
    pub fn fabric(&self) -> MutexGuard<'_, Fabric> {
        lock(&self.fabric)
    }

    pub fn now(&self) -> Instant {
        self.fabric().now
    }

    pub fn serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1) + 1
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.tasks.borrow_mut().insert((self.now(), self.serial()), Box::pin(task));
    }

    /// The only thing that a task waits for.
    pub async fn sleep(&self, time: Duration) {
        let mut time = Some(time);
        poll_fn(|_| time.take().map(|time| self.sleep.set(time)).map_or(Poll::Ready(()), |()| Poll::Pending))
            .await;
    }

    pub async fn sleep_up_to(&self, most: Duration) {
        self.sleep(self.dice.delay(most)).await;
    }

    pub fn resume_a_task(&self, now: Instant) -> bool {
        let due = self
            .tasks
            .borrow_mut()
            .first_entry()
            .filter(|first| first.key().0 <= now)
            .map(|first| first.remove());
        let Some(mut task) = due else { return false };
        if task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.tasks.borrow_mut().insert((self.now() + self.sleep.get(), self.serial()), task);
        }
        true
    }

    pub fn next_task(&self) -> Option<Instant> {
        self.tasks.borrow().first_key_value().map(|(key, _)| key.0)
    }
}
