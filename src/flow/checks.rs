//! The second phase of a job under `WEIR_VERIFY`: which descriptors have moved and await their check, and by what way.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::Slice;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, ErrorKind};
use crate::base::metrics::LinkMetrics;

/// What follows once a descriptor's bytes have moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verifying {
    Off,
    On,
    /// A check is wanted, and the peer cannot make one.
    Impossible,
}

#[derive(Default)]
pub(super) struct Checks {
    pub is_possible: bool,
    /// The job's present link makes no checks.
    pub is_elsewhere: bool,
    /// Of the job's present path.
    pub far_nic: Option<String>,
    /// Runs of descriptors that have moved. The first is sliced up to `offset`.
    due: VecDeque<Range<u32>>,
    pub offset: u64,
    /// Slices to check again. They come first.
    pub replay: VecDeque<Slice>,
    /// What has moved bytes of the job, each with the peer's NIC.
    ways: Vec<(Arc<LinkMetrics>, Option<String>)>,
    counters: Option<Counters>,
}

impl Checks {
    pub fn has_begun(&self) -> bool {
        self.counters.is_some()
    }

    pub fn has_slices(&self) -> bool {
        !self.due.is_empty() || !self.replay.is_empty()
    }

    pub fn note_way(&mut self, link: Option<&Arc<LinkMetrics>>, counters: &Counters) {
        self.counters.get_or_insert_with(|| counters.clone());
        let is_new = |link: &&Arc<LinkMetrics>| {
            !self.ways.iter().any(|(known, far_nic)| Arc::ptr_eq(known, link) && *far_nic == self.far_nic)
        };
        if let Some(link) = link.filter(is_new) {
            self.ways.push((link.clone(), self.far_nic.clone()));
        }
    }

    pub fn push(&mut self, descriptor: u32) {
        match self.due.back_mut() {
            Some(run) if run.end == descriptor => run.end += 1,
            _ => self.due.push_back(descriptor..descriptor + 1),
        }
    }

    /// The next slice, cut to `bytes_max`. `length` gives 0 for a descriptor that has failed.
    pub fn peek(&mut self, bytes_max: u32, length: impl Fn(u32) -> u64) -> Option<Slice> {
        while self.replay.pop_front_if(|slice| length(slice.descriptor) == 0).is_some() {}
        if let Some(&slice) = self.replay.front() {
            return Some(Slice { bytes: slice.bytes.min(bytes_max), ..slice });
        }
        loop {
            let run = self.due.front_mut()?;
            let (descriptor, offset) = (run.start, self.offset);
            if let left @ 1.. = length(descriptor).saturating_sub(offset) {
                return Some(Slice { descriptor, offset, bytes: left.min(bytes_max.into()) as u32 });
            }
            (run.start, self.offset) = (descriptor + 1, 0);
            self.due.pop_front_if(|run| run.start == run.end);
        }
    }

    /// Adds to the failure of a check what moved the bytes.
    pub fn explain(&self, why: &Error) -> Error {
        let name = |(link, far_nic): &(Arc<LinkMetrics>, Option<String>)| match far_nic {
            Some(far_nic) => format!("{link} and the peer's {far_nic}"),
            None => link.to_string(),
        };
        let ways = Vec::from_iter(self.ways.iter().map(name)).join(", or over ");
        why.context(format_args!("it moved over {ways}, and failed its check (WEIR_VERIFY)"))
    }

    /// Takes note of descriptors that have ended.
    pub fn count(&self, descriptors: usize, failure: Option<&Error>, were_checked: bool) {
        let counter = match failure.map(Error::kind) {
            None if were_checked => Counter::DescriptorsVerified,
            None => Counter::DescriptorsUnverified,
            Some(ErrorKind::Mismatch) => Counter::DescriptorsMismatched,
            Some(_) => return,
        };
        self.counters.iter().for_each(|counters| counters.add(counter, descriptors as u64));
    }
}
