//! An engine's counters. They have names and no layout, so adding one breaks no caller.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::tables::Metrics;
use crate::base::logging;

macro_rules! counters {
    ($($counter:ident = $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter { $($counter,)+ }
        pub const NAMES: &[&CStr] = &[$($name,)+];
    };
}

counters! {
    RdmaReadBytes = c"rdma.read_bytes",
    RdmaWriteBytes = c"rdma.write_bytes",
    TcpReadBytes = c"tcp.read_bytes",
    TcpWriteBytes = c"tcp.write_bytes",
    ShmReadBytes = c"shm.read_bytes",
    ShmWriteBytes = c"shm.write_bytes",
    LocalReadBytes = c"local.read_bytes",
    LocalWriteBytes = c"local.write_bytes",
    MooncakeTcpReadBytes = c"mooncake_tcp.read_bytes",
    MooncakeTcpWriteBytes = c"mooncake_tcp.write_bytes",
    MooncakeTcpServedBytes = c"mooncake_tcp.served_bytes",
    TcpServedBytes = c"tcp.served_bytes",
    ShmServedBytes = c"shm.served_bytes",
    RdmaServedBytes = c"rdma.served_bytes",
    DeviceReadBytes = c"device.read_bytes",
    DeviceWrittenBytes = c"device.written_bytes",
    DeviceCopyBatches = c"device.copy_batches",
    DeviceCopyFailures = c"device.copy_failures",
    DeviceStreamWaits = c"device.stream_waits",
    StagingEvictions = c"staging.evictions",
    DescriptorsCompleted = c"descriptors.completed",
    DescriptorsFailed = c"descriptors.failed",
    SlicesReplayed = c"slices.replayed",
    NoticesSent = c"notices.sent",
    NoticesReceived = c"notices.received",
    RdmaBouncedBytes = c"rdma.bounced_bytes",
    RdmaHandshakes = c"rdma.handshakes",
    RdmaQueuePairErrors = c"rdma.queue_pair_errors",
    RdmaCqErrors = c"rdma.cq_errors",
    RdmaCreditsHighWater = c"rdma.credits_high_water",
    DescriptorsWaiting = c"descriptors.waiting",
    RdmaCreditsInUse = c"rdma.credits_in_use",
    RdmaEndpoints = c"rdma.endpoints",
    StreamCreditsInUse = c"stream.credits_in_use",
    StreamConnections = c"stream.connections",
    StagingBytes = c"staging.bytes",
    StagingCreditsInUse = c"staging.credits_in_use",
    Regions = c"regions",
    Batches = c"batches",
    AccessRefusals = c"access.refusals",
    RdmaPathFailures = c"rdma.path_failures",
    RdmaPathsDown = c"rdma.paths_down",
    RdmaTcpFallbacks = c"rdma.tcp_fallbacks",
    RdmaPeersOnTcp = c"rdma.peers_on_tcp",
    CallersLost = c"callers.lost",
    SlicesExpired = c"slices.expired",
    LogDroppedLines = c"log.dropped_lines",
    DescriptorsVerified = c"descriptors.verified",
    DescriptorsUnverified = c"descriptors.unverified",
    DescriptorsMismatched = c"descriptors.mismatched",
    DeviceKernelLaunches = c"device.kernel_launches",
    GpuRingReadBytes = c"gpu_ring.read_bytes",
    GpuRingWrittenBytes = c"gpu_ring.written_bytes",
    GpuRingBytes = c"gpu_ring.bytes",
}

/// Whether the counter of this name gives the number now, or a mark, and not a sum since the start.
pub fn is_gauge(name: &str) -> bool {
    const LEVELS: [&str; 9] = [
        "descriptors.waiting",
        "rdma.endpoints",
        "rdma.paths_down",
        "rdma.peers_on_tcp",
        "stream.connections",
        "staging.bytes",
        "gpu_ring.bytes",
        "regions",
        "batches",
    ];
    LEVELS.contains(&name) || name.ends_with("_in_use") || name.ends_with("_high_water")
}

/// A cache line each, because different threads raise them.
#[derive(Default)]
#[repr(align(64))]
struct Cell(AtomicU64);

struct Shared {
    cells: [Cell; NAMES.len()],
    metrics: Metrics,
}

#[derive(Clone)]
pub struct Counters(Arc<Shared>);

impl Default for Counters {
    fn default() -> Self {
        Self(Arc::new(Shared {
            cells: std::array::from_fn(|_| Cell::default()),
            metrics: Metrics::default(),
        }))
    }
}

impl Counters {
    /// The figures for each link, NIC and peer.
    pub fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    pub fn add(&self, counter: Counter, amount: u64) {
        self.0.cells[counter as usize].0.fetch_add(amount, Relaxed);
    }

    pub fn subtract(&self, counter: Counter, amount: u64) {
        self.0.cells[counter as usize].0.fetch_sub(amount, Relaxed);
    }

    pub fn raise_to(&self, counter: Counter, value: u64) {
        self.0.cells[counter as usize].0.fetch_max(value, Relaxed);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.at(counter as usize)
    }

    fn at(&self, index: usize) -> u64 {
        // All engines of a process share one log.
        if index == Counter::LogDroppedLines as usize {
            logging::dropped_lines()
        } else {
            self.0.cells[index].0.load(Relaxed)
        }
    }

    pub fn by_name(&self, name: &str) -> Option<u64> {
        let index = NAMES.iter().position(|known| known.to_bytes() == name.as_bytes())?;
        Some(self.at(index))
    }

    /// Raises a gauge by one for as long as the result lives.
    pub fn hold(&self, counter: Counter) -> Held {
        self.add(counter, 1);
        Held(self.clone(), counter)
    }
}

pub struct Held(Counters, Counter);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.subtract(self.1, 1);
    }
}
