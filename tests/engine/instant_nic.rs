//! A NIC that moves no byte, and has completed each chain by the time that posting it returns.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use weir::internal::base::error::{Error, ErrorKind, Result};
use weir::internal::link::rdma::nic::*;
use weir::internal::memory::DmaBuf;

pub struct InstantNic {
    info: NicInfo,
    /// An address gets the same key each time, as on mlx5.
    keys: Mutex<BTreeMap<u64, u32>>,
    pub panel: Arc<Panel>,
}

/// What a test sees of the NIC, and does to it.
#[derive(Default)]
pub struct Panel {
    posted_bytes: AtomicU64,
    posted_requests: AtomicU64,
    /// It completes nothing, and does not even flush.
    pub is_hung: AtomicBool,
    /// A post does not return while this is set, as if the driver were stuck.
    pub is_stuck: AtomicBool,
    /// What it has held up succeeds just as the queue pair is failed.
    pub succeeds_at_last: AtomicBool,
    /// No call that makes or changes a queue pair returns while this is set.
    pub is_firmware_hung: AtomicBool,
    pub commands: AtomicU64,
    /// Once it is set, each command takes 5 ms, and is listed here with its start.
    pub slow_commands: OnceLock<Mutex<Vec<(&'static str, Instant)>>>,
    pub fails_to_destroy: AtomicBool,
    has_failed_qp: AtomicBool,
    pub far_ends: Mutex<Vec<FarEnd>>,
    /// Its MRs by key, each with its address.
    pub mrs: Mutex<BTreeMap<u32, u64>>,
    /// How each registration was asked for, in order.
    pub pins: Mutex<Vec<&'static str>>,
    /// It takes no memory that peers may reach.
    pub refuses: AtomicBool,
    /// Holding one of these holds those calls up.
    pub pinning: Mutex<()>,
    pub releasing: Mutex<()>,
    pub fails_to_release: AtomicBool,
    /// Once it is set: the local and the remote key of each request.
    pub posted_keys: OnceLock<Mutex<BTreeSet<(u32, u32)>>>,
}

struct InstantMemoryRegion(Arc<Panel>, u32);

struct InstantCompletionQueue {
    depth: u32,

    completions: Vec<Completion>,
    held: Vec<Completion>,
    panel: Arc<Panel>,
}

impl InstantNic {
    pub fn new(name: &str) -> Self {
        let info = NicInfo {
            name: name.into(),
            gid: [1; 16],
            mtu_bytes: 4096,
            speed_gbps: 400.0,
            region_max_bytes: u64::MAX,
            message_max_bytes: 1 << 30,
            ..NicInfo::default()
        };
        Self { info, keys: Mutex::default(), panel: Arc::default() }
    }

    /// One whose silence Weir waits out for seconds.
    pub fn slow(name: &str) -> Self {
        let mut nic = Self::new(name);
        nic.info.speed_gbps = 0.01;
        nic
    }

    pub fn posted_bytes(&self) -> u64 {
        self.panel.posted_bytes.load(Relaxed)
    }

    pub fn posted_requests(&self) -> u64 {
        self.panel.posted_requests.load(Relaxed)
    }
}

impl Nic for InstantNic {
    fn info(&self) -> &NicInfo {
        &self.info
    }

    unsafe fn pin(&self, address: u64, length: u64, remote: bool) -> Result<Box<dyn MemoryRegion>> {
        static LAST_KEY: AtomicU32 = AtomicU32::new(0);
        // A rail pins one byte for itself, which is no test's concern.
        if length == 1 && !remote {
            return Ok(Box::new(InstantMemoryRegion(Arc::default(), 0)));
        }
        self.panel.pins.lock().unwrap().push("address");
        drop(self.panel.pinning.lock());
        if remote && self.panel.refuses.load(Relaxed) {
            return Err(Error::new(ErrorKind::Device, "it refuses"));
        }
        let key =
            *self.keys.lock().unwrap().entry(address).or_insert_with(|| LAST_KEY.fetch_add(1, Relaxed) + 1);
        self.panel.mrs.lock().unwrap().insert(key, address);
        Ok(Box::new(InstantMemoryRegion(self.panel.clone(), key)))
    }

    unsafe fn pin_dmabuf(&self, _: &DmaBuf, _: u64, _: u64, _: bool) -> Result<Box<dyn MemoryRegion>> {
        self.panel.pins.lock().unwrap().push("dmabuf");
        Err(Error::new(ErrorKind::Unsupported, "it takes no dmabuf"))
    }

    fn open_cq(&self, depth: u32) -> Result<Box<dyn CompletionQueue>> {
        let panel = self.panel.clone();
        Ok(Box::new(InstantCompletionQueue { depth, completions: Vec::new(), held: Vec::new(), panel }))
    }
}

// SAFETY: this NIC touches no memory.
unsafe impl MemoryRegion for InstantMemoryRegion {
    fn local_key(&self) -> u32 {
        self.1
    }

    fn remote_key(&self) -> u32 {
        self.1
    }

    fn release(self: Box<Self>) -> Result<()> {
        drop(self.0.releasing.lock());
        let fails = self.0.fails_to_release.load(Relaxed);
        if fails { Err(Error::new(ErrorKind::Device, "it does not let go")) } else { Ok(()) }
    }
}

impl Drop for InstantMemoryRegion {
    fn drop(&mut self) {
        self.0.mrs.lock().unwrap().remove(&self.1);
    }
}

impl Panel {
    fn command(&self, name: &'static str) -> u32 {
        let number = self.commands.fetch_add(1, Relaxed) as u32;
        if let Some(list) = self.slow_commands.get() {
            list.lock().unwrap().push((name, Instant::now()));
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        while self.is_firmware_hung.load(Relaxed) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        number
    }
}

impl QueuePairs for Panel {
    fn create_qp(&self, depth: u32) -> Result<QueuePair> {
        Ok(QueuePair { number: self.command("create"), depth })
    }

    fn connect(&self, _: u32, far: &FarEnd) -> Result<()> {
        self.command("connect");
        self.far_ends.lock().unwrap().push(*far);
        Ok(())
    }

    fn fail_qp(&self, _: u32) -> Result<()> {
        self.command("fail");
        self.has_failed_qp.store(true, Relaxed);
        Ok(())
    }

    fn destroy_qp(&self, _: u32) -> Result<()> {
        self.command("destroy");
        if self.fails_to_destroy.load(Relaxed) {
            Err(Error::new(ErrorKind::Device, "it keeps the pair"))
        } else {
            Ok(())
        }
    }
}

impl CompletionQueue for InstantCompletionQueue {
    fn depth(&self) -> u32 {
        self.depth
    }

    fn qps(&self) -> Arc<dyn QueuePairs> {
        self.panel.clone()
    }

    unsafe fn post(&mut self, _: u32, chain: &[WorkRequest]) -> std::result::Result<(), PartialPost> {
        // One rail posts, under its lock. A locked addition would be counted as Weir's cost.
        let bytes: u64 = chain.iter().map(|request| u64::from(request.length)).sum();
        let Panel { posted_bytes, posted_requests, is_hung, is_stuck, .. } = &*self.panel;
        posted_bytes.store(posted_bytes.load(Relaxed) + bytes, Relaxed);
        posted_requests.store(posted_requests.load(Relaxed) + chain.len() as u64, Relaxed);
        if let Some(keys) = self.panel.posted_keys.get() {
            let with_bytes = chain.iter().filter(|request| request.length > 0);
            keys.lock().unwrap().extend(with_bytes.map(|request| (request.local_key, request.remote_key)));
        }
        while is_stuck.load(Relaxed) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let list = if is_hung.load(Relaxed) { &mut self.held } else { &mut self.completions };
        list.extend(chain.last().map(|last| Completion { id: last.id, status: Status::Success }));
        Ok(())
    }

    fn rebuild(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        if !self.held.is_empty() && self.panel.has_failed_qp.swap(false, Relaxed) {
            completions.extend(self.held.drain(..).filter(|_| self.panel.succeeds_at_last.load(Relaxed)));
        }
        completions.append(&mut self.completions);
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn take_events(&mut self, _: &mut Vec<Event>) {}

    /// A rail polls once more after it has armed, and nothing completes later than its post.
    fn wake_fds(&self) -> Vec<RawFd> {
        Vec::new()
    }
}
