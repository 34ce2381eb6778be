//! The figures of one link, one NIC, or one peer on one link.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::figures::{Figures, Latency};
use crate::base::error::ErrorKind;

/// Each bound is twice the one before: 2 µs to 34 s. One more bucket takes the rest.
pub const LATENCY_BOUNDS: usize = 25;

pub const CAUSES: [&str; 15] = [
    "invalid",
    "limit",
    "unregistered",
    "store",
    "refused",
    "unreachable",
    "denied",
    "peer_lost",
    "protocol",
    "timeout",
    "cancelled",
    "unsupported",
    "device",
    "mismatch",
    "internal",
];

fn cause_of(kind: ErrorKind) -> &'static str {
    use ErrorKind::*;
    match kind {
        Invalid | Overlap | Busy | UnknownSegment => "invalid",
        Limit => "limit",
        NotRegistered => "unregistered",
        Store => "store",
        Refused => "refused",
        Unreachable => "unreachable",
        Denied => "denied",
        PeerLost | Stale => "peer_lost",
        Protocol => "protocol",
        Timeout | StillRunning => "timeout",
        Cancelled => "cancelled",
        Unsupported => "unsupported",
        Device => "device",
        Mismatch => "mismatch",
        Internal => "internal",
    }
}

/// Links write it once for each burst or transfer. Readers take no lock, so two figures may be a burst apart.
#[derive(Default)]
// What every burst touches comes first, and fits one cache line.
#[repr(C, align(64))]
pub struct Meter {
    credits_in_use: AtomicU64,
    credits_high_water: AtomicU64,
    bytes_in_flight: AtomicU64,
    read_bytes: AtomicU64,
    write_bytes: AtomicU64,
    descriptors: AtomicU64,
    latency_nanos: AtomicU64,
    bytes_per_second: AtomicU64,
    latencies: [AtomicU64; LATENCY_BOUNDS + 1],
    credit_wait_nanos: AtomicU64,
    failures: [AtomicU64; CAUSES.len()],
    served_bytes: AtomicU64,
}

pub fn latency_bound(bucket: usize) -> Duration {
    Duration::from_micros(2 << bucket)
}

fn bucket_of(nanos: u64) -> usize {
    let units = nanos.div_ceil(latency_bound(0).as_nanos() as u64);
    (units.next_power_of_two().ilog2() as usize).min(LATENCY_BOUNDS)
}

impl Meter {
    pub fn take_credits(&self, credits: u64, bytes: u64) {
        let in_use = self.credits_in_use.fetch_add(credits, Relaxed) + credits;
        if in_use > self.credits_high_water.load(Relaxed) {
            self.credits_high_water.fetch_max(in_use, Relaxed);
        }
        self.bytes_in_flight.fetch_add(bytes, Relaxed);
    }

    pub fn give_back_credits(&self, credits: u64, bytes: u64) {
        self.credits_in_use.fetch_sub(credits, Relaxed);
        self.bytes_in_flight.fetch_sub(bytes, Relaxed);
    }

    pub fn count_moved(&self, is_write: bool, bytes: u64) {
        (if is_write { &self.write_bytes } else { &self.read_bytes }).fetch_add(bytes, Relaxed);
    }

    pub fn count_completed(&self, descriptors: u64) {
        self.descriptors.fetch_add(descriptors, Relaxed);
    }

    pub fn count_served(&self, bytes: u64) {
        self.served_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn count_transfer(&self, latency: Duration) {
        let nanos = latency.as_nanos() as u64;
        self.latencies[bucket_of(nanos)].fetch_add(1, Relaxed);
        self.latency_nanos.fetch_add(nanos, Relaxed);
    }

    pub fn count_credit_wait(&self, time: Duration) {
        self.credit_wait_nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    pub fn count_failures(&self, kind: ErrorKind, descriptors: u64) {
        let place = CAUSES.iter().position(|&cause| cause == cause_of(kind));
        self.failures[place.expect("every cause is listed")].fetch_add(descriptors, Relaxed);
    }

    pub fn set_bytes_per_second(&self, rate: u64) {
        self.bytes_per_second.store(rate, Relaxed);
    }

    /// The recent rate while there was work in flight. Only a NIC has one, and only once some has ended.
    pub fn bytes_per_second(&self) -> Option<u64> {
        Some(self.bytes_per_second.load(Relaxed)).filter(|&rate| rate > 0)
    }

    pub fn bytes_in_flight(&self) -> u64 {
        self.bytes_in_flight.load(Relaxed)
    }

    pub fn ended_descriptors(&self) -> u64 {
        self.failures.iter().chain([&self.descriptors]).map(|count| count.load(Relaxed)).sum()
    }

    pub fn read(&self) -> Figures {
        let seconds = |nanos: &AtomicU64| nanos.load(Relaxed) as f64 / 1e9;
        let failures = CAUSES.iter().zip(&self.failures).map(|(&cause, count)| (cause, count.load(Relaxed)));
        Figures {
            read_bytes: self.read_bytes.load(Relaxed),
            write_bytes: self.write_bytes.load(Relaxed),
            served_bytes: self.served_bytes.load(Relaxed),
            descriptors: self.descriptors.load(Relaxed),
            bytes_in_flight: self.bytes_in_flight.load(Relaxed),
            credits_in_use: self.credits_in_use.load(Relaxed),
            credits_high_water: self.credits_high_water.load(Relaxed),
            credit_wait_seconds: seconds(&self.credit_wait_nanos),
            latency: Latency {
                counts: self.latencies.iter().map(|count| count.load(Relaxed)).collect(),
                sum_seconds: seconds(&self.latency_nanos),
            },
            failures: BTreeMap::from_iter(
                failures.filter(|&(_, count)| count > 0).map(|(cause, count)| (cause.to_owned(), count)),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_falls_in_the_first_bucket_whose_bound_it_does_not_pass() {
        for bucket in 0..LATENCY_BOUNDS {
            let bound = latency_bound(bucket).as_nanos() as u64;
            assert_eq!((bucket_of(bound), bucket_of(bound + 1)), (bucket, bucket + 1));
        }
        assert_eq!((bucket_of(0), bucket_of(u64::MAX)), (0, LATENCY_BOUNDS));
    }
}
