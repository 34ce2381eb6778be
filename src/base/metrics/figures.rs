//! What a meter showed at one moment. The field names are those of `weir_metrics`' JSON.

use std::collections::BTreeMap;

use serde::Serialize;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    pub read_bytes: u64,
    pub write_bytes: u64,
    /// Read or written by peers, where this engine's CPU took part.
    pub served_bytes: u64,
    /// Completed ones.
    pub descriptors: u64,
    pub bytes_in_flight: u64,
    pub credits_in_use: u64,
    pub credits_high_water: u64,
    pub credit_wait_seconds: f64,
    pub latency: Latency,
    /// Descriptors, by the causes that have occurred.
    pub failures: BTreeMap<String, u64>,
}

/// Of transfers that completed, from their submit to their last descriptor.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Latency {
    /// In each bucket, not cumulative.
    pub counts: Vec<u64>,
    pub sum_seconds: f64,
}

impl Figures {
    /// Adds another queue's. The high-water mark stays that of one queue.
    pub fn add(&mut self, other: &Self) {
        self.read_bytes += other.read_bytes;
        self.write_bytes += other.write_bytes;
        self.served_bytes += other.served_bytes;
        self.descriptors += other.descriptors;
        self.bytes_in_flight += other.bytes_in_flight;
        self.credits_in_use += other.credits_in_use;
        self.credits_high_water = self.credits_high_water.max(other.credits_high_water);
        self.credit_wait_seconds += other.credit_wait_seconds;
        self.latency.counts.resize(self.latency.counts.len().max(other.latency.counts.len()), 0);
        self.latency.counts.iter_mut().zip(&other.latency.counts).for_each(|(sum, count)| *sum += count);
        self.latency.sum_seconds += other.latency.sum_seconds;
        for (cause, count) in &other.failures {
            *self.failures.entry(cause.clone()).or_default() += count;
        }
    }
}
