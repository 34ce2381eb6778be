//! A peer's memory that some of its NICs do not reach, or none.

use crate::link::job::Job;
use crate::memory::NicSet;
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

/// The ranges of a peer that some of its NICs have refused, in order, each with those NICs.
#[derive(Default)]
pub struct Refusals(Vec<(u64, u64, NicSet)>);

impl Refusals {
    pub fn of(metadata: &SegmentMetadata) -> Self {
        let refused = metadata.buffers.iter().filter_map(|buffer| {
            Some((buffer.addr, buffer.addr.saturating_add(buffer.length), buffer.weir_refusers?))
        });
        let mut ranges: Vec<_> = refused.collect();
        ranges.sort_unstable();
        Self(ranges)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The NICs that refuse any of the range.
    #[inline]
    pub fn within(&self, address: u64, length: u64) -> NicSet {
        let below = &self.0[..self.0.partition_point(|range| range.0 < address.saturating_add(length))];
        below.iter().rev().take_while(|range| range.1 > address).fold(0, |all, range| all | range.2)
    }

    pub fn of_job(&self, job: &Job) -> NicSet {
        job.descriptors
            .iter()
            .fold(0, |all, descriptor| all | self.within(descriptor.remote, descriptor.length))
    }
}
