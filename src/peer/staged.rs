//! A peer's memory that no NIC reaches.

use crate::link::job::Job;
use crate::wire::metadata::SegmentMetadata;

/// The ranges of an RDMA peer that no NIC reaches. A job that touches one goes on the Weir stream, whole.
#[derive(Default)]
pub struct Staged(Vec<(u64, u64)>);

impl Staged {
    pub fn of(metadata: &SegmentMetadata) -> Self {
        let staged = metadata.buffers.iter().filter(|buffer| buffer.weir_staged);
        let mut ranges: Vec<_> =
            staged.map(|buffer| (buffer.addr, buffer.addr.saturating_add(buffer.length))).collect();
        ranges.sort_unstable();
        Self(ranges)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_touched_by(&self, job: &Job) -> bool {
        !self.is_empty()
            && job.descriptors.iter().any(|descriptor| {
                let starting_below =
                    self.0.partition_point(|range| range.0 < descriptor.remote + descriptor.length);
                starting_below > 0 && self.0[starting_below - 1].1 > descriptor.remote
            })
    }
}
