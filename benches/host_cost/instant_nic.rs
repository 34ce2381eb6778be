//! A NIC that moves no byte, and has completed each chain by the time that posting it returns.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use weir::internal::base::error::{Error, ErrorKind, Result};
use weir::internal::link::rdma::nic::*;
use weir::internal::memory::DmaBuf;

pub struct InstantNic {
    info: NicInfo,
    posted_bytes: Arc<AtomicU64>,
}

struct InstantMemoryRegion;

struct InstantCompletionQueue {
    depth: u32,
    last_qp: u32,
    completions: Vec<Completion>,
    posted_bytes: Arc<AtomicU64>,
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
        Self { info, posted_bytes: Arc::default() }
    }

    pub fn posted_bytes(&self) -> u64 {
        self.posted_bytes.load(Relaxed)
    }
}

impl Nic for InstantNic {
    fn info(&self) -> &NicInfo {
        &self.info
    }

    unsafe fn pin(&self, _: u64, _: u64, _: bool) -> Result<Box<dyn MemoryRegion>> {
        Ok(Box::new(InstantMemoryRegion))
    }

    unsafe fn pin_dmabuf(&self, _: &DmaBuf, _: u64, _: u64, _: bool) -> Result<Box<dyn MemoryRegion>> {
        Err(Error::new(ErrorKind::Unsupported, "the benchmark has no device memory"))
    }

    fn open_cq(&self, depth: u32) -> Result<Box<dyn CompletionQueue>> {
        let posted_bytes = self.posted_bytes.clone();
        Ok(Box::new(InstantCompletionQueue { depth, last_qp: 0, completions: Vec::new(), posted_bytes }))
    }
}

// SAFETY: this NIC touches no memory.
unsafe impl MemoryRegion for InstantMemoryRegion {
    fn local_key(&self) -> u32 {
        1
    }

    fn remote_key(&self) -> u32 {
        1
    }

    fn release(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl CompletionQueue for InstantCompletionQueue {
    fn depth(&self) -> u32 {
        self.depth
    }

    fn create_qp(&mut self, depth: u32) -> Result<QueuePair> {
        self.last_qp += 1;
        Ok(QueuePair { number: self.last_qp, depth })
    }

    fn connect(&mut self, _: u32, _: &FarEnd) -> Result<()> {
        Ok(())
    }

    unsafe fn post(&mut self, _: u32, chain: &[WorkRequest]) -> std::result::Result<(), PartialPost> {
        // One rail posts, under its lock. A locked addition would be counted as Weir's cost.
        let bytes: u64 = chain.iter().map(|request| u64::from(request.length)).sum();
        self.posted_bytes.store(self.posted_bytes.load(Relaxed) + bytes, Relaxed);
        self.completions.extend(chain.last().map(|last| Completion { id: last.id, status: Status::Success }));
        Ok(())
    }

    fn fail_qp(&mut self, _: u32) -> Result<()> {
        Ok(())
    }

    fn destroy_qp(&mut self, _: u32) -> Result<()> {
        Ok(())
    }

    fn rebuild(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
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
