//! Which jobs are better packed into a ring than posted piece by piece.
//!
//! A queue pair takes a few million requests a second whatever their size, while packing costs copies on each side.

use crate::link::job::{Descriptor, Job};
use crate::wire::Op;
use crate::wire::metadata::{Buffer, SegmentMetadata};

/// Only 16 reads can be unanswered on a queue pair, so it takes several times as many writes.
const WRITES_PER_READ: u64 = 4;

#[derive(Clone, Copy, Default)]
pub struct Packing {
    /// The mean size of a read's requests up to which one ring beats one NIC. 0 packs nothing.
    pub read_max_bytes: u64,
    /// With fewer, the NIC is done before the ring's longer round trip is.
    pub requests_min: usize,
}

impl Packing {
    /// The most NICs that one ring beats at this job, once adjacent descriptors are merged.
    pub fn nics_beaten(self, op: Op, descriptors: &[Descriptor]) -> u64 {
        let max_bytes = self.read_max_bytes / if op == Op::Write { WRITES_PER_READ } else { 1 };
        if descriptors.len() < self.requests_min {
            return 0;
        }
        let (mut requests, mut bytes, mut ends) = (0, 0u64, (0, 0));
        for &Descriptor { local, remote, length, .. } in descriptors {
            requests += usize::from(ends != (local, remote));
            (bytes, ends) = (bytes.saturating_add(length), (local + length, remote + length));
            // Large blocks are found out early.
            if bytes > max_bytes * descriptors.len() as u64 {
                return 0;
            }
        }
        if requests < self.requests_min { 0 } else { max_bytes * requests as u64 / bytes }
    }
}

/// The memory of a peer that is quick to pack, in order. A device with no kernel would make a slow copy of each
/// piece, which its NIC spares it.
#[derive(Default)]
pub struct PackableMemory(Vec<(u64, u64)>);

impl PackableMemory {
    pub fn of(metadata: &SegmentMetadata) -> Self {
        let is_packable = |buffer: &&Buffer| {
            buffer.weir_packs || !["cuda:", "npu:"].iter().any(|kind| buffer.name.starts_with(kind))
        };
        let range = |buffer: &Buffer| (buffer.addr, buffer.addr.saturating_add(buffer.length));
        let mut ranges: Vec<_> = metadata.buffers.iter().filter(is_packable).map(range).collect();
        ranges.sort_unstable();
        Self(ranges)
    }

    /// Whether each descriptor begins in such memory on both sides. Only speed depends on the answer.
    pub fn holds(&self, job: &Job) -> bool {
        let (mut near, mut far) = (0..0, 0..0);
        job.descriptors.iter().all(|&Descriptor { local, remote, binding, .. }| {
            if !near.contains(&local) {
                match job.bindings.under(binding, local, 1).next() {
                    Some(region)
                        if region.spec.device.as_ref().is_some_and(|device| !device.has_kernel()) =>
                    {
                        return false;
                    }
                    region => near = region.map_or(0..0, |region| region.start()..region.end()),
                }
            }
            if !far.contains(&remote) {
                let below = &self.0[..self.0.partition_point(|range| range.0 <= remote)];
                far = below.last().map_or(0..0, |range| range.0..range.1);
            }
            far.contains(&remote)
        })
    }
}
