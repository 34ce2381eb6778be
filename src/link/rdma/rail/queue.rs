//! What a rail makes on its NIC before any path. That takes firmware commands, so it is made and dropped off the rail.

use std::sync::Arc;

use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::link::rdma::nic::{CompletionQueue, MemoryRegion, Nic, QueuePairs};

pub struct NicQueue {
    pub(super) queue: Box<dyn CompletionQueue>,
    pub(super) qps: Arc<dyn QueuePairs>,
    pub(super) sink: Sink,
    pub(super) nic: Arc<dyn Nic>,
    pub(super) depth: u32,
    pub(super) send_queue_depth: u32,
}

/// Takes the byte of each READ that only pushes writes into the peer's memory.
pub struct Sink {
    // First, so that the NIC lets go before the memory is freed.
    pub mr: Box<dyn MemoryRegion>,
    pub address: u64,
    _memory: Vec<u8>,
}

impl NicQueue {
    pub fn open(nic: Arc<dyn Nic>, settings: &Settings) -> Result<Self> {
        let queue = nic.open_cq(settings.rdma.cq_depth)?;
        // A device may grant less than was asked, and shows its send-queue limit only by granting a queue.
        let (qps, depth) = (queue.qps(), queue.depth().min(settings.rdma.cq_depth));
        let wanted_depth = settings.rdma.send_queue_depth.min(depth);
        let trial = qps.create_qp(wanted_depth)?;
        qps.destroy_qp(trial.number)?;
        let mut memory = vec![0];
        let address = memory.as_mut_ptr() as u64;
        // SAFETY: the sink owns the memory for longer than the MR.
        let sink = Sink { mr: unsafe { nic.pin(address, 1, false) }?, address, _memory: memory };
        Ok(Self { queue, qps, sink, nic, depth, send_queue_depth: trial.depth.min(wanted_depth) })
    }
}
