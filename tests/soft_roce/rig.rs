//! Two connected queue pairs, each with its own context, completion queue and pinned memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weir::internal::link::rdma::nic::{
    Completion, CompletionQueue, Event, FarEnd, MemoryRegion, Nic, NicOptions, QueuePair, WorkRequest,
};
use weir::internal::link::rdma::verbs;

/// Only turns a hang into a failure; emulation on a busy machine is slow.
const TIMEOUT: Duration = Duration::from_secs(60);

pub const OPTIONS: NicOptions = NicOptions {
    port: 1,
    gid_index: None,
    mtu_bytes: 4096,
    pkey_index: 0,
    traffic_class: 0,
    service_level: 0,
    relaxed_ordering: true,
    balances_bond: false,
    is_single_threaded: false,
    udp_source_ports: Vec::new(),
};

pub fn open(name: &str, options: &NicOptions) -> Arc<dyn Nic> {
    verbs::open(name, options).unwrap_or_else(|error| panic!("{error} (run this under tools/rdma-guest)"))
}

/// Runs a script that changes the machine's network, after making sure that the machine is the guest.
pub fn in_guest(script: &str) {
    assert!(std::path::Path::new("/run/job/command").exists(), "run this under tools/rdma-guest");
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(std::process::Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}

pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn pattern(seed: u8, length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8 ^ seed).collect()
}

/// The fields drop in this order, so the memory outlives the NIC's use of it.
pub struct Side {
    pub queues: Box<dyn CompletionQueue>,
    pub pin: Option<Box<dyn MemoryRegion>>,
    pub memory: Vec<u8>,
    pub pair: QueuePair,
    pub local_key: u32,
    pub remote_key: u32,
    pub far_end: FarEnd,
}

impl Side {
    /// Keeps no handle on `nic`: the pin and the queues have to keep the device open by themselves.
    pub fn new(nic: Arc<dyn Nic>, queue_depth: u32, mut memory: Vec<u8>, remote: bool) -> Self {
        let queues = nic.open_cq(queue_depth).unwrap();
        let pair = queues.qps().create_qp(256).unwrap();
        // SAFETY: `memory` is dropped after the pin.
        let pin = unsafe { nic.pin(memory.as_mut_ptr() as u64, memory.len() as u64, remote) }.unwrap();
        let info = nic.info();
        let far_end = FarEnd {
            gid: info.gid,
            lid: info.lid,
            number: pair.number,
            mtu_bytes: info.mtu_bytes,
            place: 0,
            first_packets: Default::default(),
        };
        let (local_key, remote_key) = (pin.local_key(), pin.remote_key());
        Self { queues, pin: Some(pin), memory, pair, local_key, remote_key, far_end }
    }
}

/// `near` posts, and `far` answers.
pub struct Rig {
    pub near: Side,
    pub far: Side,
}

impl Rig {
    /// Both sides on rxe0, with `pattern(1, ..)` near and `pattern(2, ..)` far.
    pub fn new(queue_depth: u32, bytes: usize) -> Self {
        let side = |seed| Side::new(open("rxe0", &OPTIONS), queue_depth, pattern(seed, bytes), true);
        Self::connect(side(1), side(2))
    }

    pub fn connect(near: Side, far: Side) -> Self {
        near.queues.qps().connect(near.pair.number, &far.far_end).unwrap();
        far.queues.qps().connect(far.pair.number, &near.far_end).unwrap();
        Self { near, far }
    }

    /// Moves `length` bytes at the same offset on both sides.
    pub fn request(&self, id: u64, write: bool, offset: usize, length: usize) -> WorkRequest {
        WorkRequest {
            id,
            write,
            local_address: self.near.memory[offset..][..length].as_ptr() as u64,
            local_key: self.near.local_key,
            remote_address: self.far.memory[offset..][..length].as_ptr() as u64,
            remote_key: self.far.remote_key,
            length: length as u32,
        }
    }

    /// One 64-byte write for each id.
    pub fn small_writes(&self, ids: std::ops::Range<u64>) -> Vec<WorkRequest> {
        ids.map(|id| self.request(id, true, 0, 64)).collect()
    }

    pub fn post(&mut self, chain: &[WorkRequest]) {
        // SAFETY: `request` keeps each range inside `near.memory`, which outlives the queues.
        unsafe { self.near.queues.post(self.near.pair.number, chain) }.unwrap();
    }

    /// Waits for at least `count` completions.
    pub fn reap(&mut self, count: usize) -> Vec<Completion> {
        let mut completions = Vec::new();
        wait_until("completions", || {
            completions.extend(self.drain());
            completions.len() >= count
        });
        completions
    }

    pub fn drain(&mut self) -> Vec<Completion> {
        let mut completions = Vec::new();
        loop {
            let before = completions.len();
            self.near.queues.poll(&mut completions).unwrap();
            if completions.len() == before {
                return completions;
            }
        }
    }

    pub fn events(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        self.near.queues.take_events(&mut events);
        events
    }

    /// Whether one of `near`'s descriptors is readable.
    pub fn woken(&self) -> bool {
        self.near.queues.wake_fds().into_iter().any(|fd| {
            let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
            // SAFETY: `entry` outlives the call.
            unsafe { libc::poll(&mut entry, 1, 0) == 1 }
        })
    }
}

/// Root ignores the locked-memory limit, so this runs the one test that matches again without that right,
/// and checks that it passes. Gives `false` inside that run.
pub fn has_passed_with_memlock(test: &str, limit_bytes: u64) -> bool {
    const LIMITED: &str = "WEIR_TEST_MEMLOCK_IS_LIMITED";
    if std::env::var_os(LIMITED).is_some() {
        return false;
    }
    let output = std::process::Command::new("setpriv")
        .args(["--bounding-set=-ipc_lock", "prlimit", &format!("--memlock={limit_bytes}")])
        .arg(std::env::current_exe().unwrap())
        .arg(test)
        .env(LIMITED, "1")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    true
}
