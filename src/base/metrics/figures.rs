//! What a meter showed at one moment. The field names are those of `weir_metrics`' JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// In each bucket, not cumulative.
    pub counts: Vec<u64>,
    pub sum_seconds: f64,
}

impl Latency {
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// In seconds, interpolated within its bucket as Prometheus does. `None` if there was no transfer.
    pub fn quantile(&self, share: f64, bounds: &[f64]) -> Option<f64> {
        let (mut rank, mut lower) = (share * self.count() as f64, 0.0);
        for (&count, &upper) in self.counts.iter().zip(bounds) {
            if count > 0 && rank <= count as f64 {
                return Some(lower + (upper - lower) * rank / count as f64);
            }
            (rank, lower) = (rank - count as f64, upper);
        }
        (self.count() > 0).then_some(lower)
    }
}

impl Figures {
    pub fn failed(&self) -> u64 {
        self.failures.values().sum()
    }

    /// What has been counted since `earlier`. Gauges stay as they are now.
    pub fn since(&self, earlier: &Self) -> Self {
        let before = earlier.latency.counts.iter().chain(std::iter::repeat(&0));
        let failures = self.failures.iter().map(|(cause, count)| {
            (cause.clone(), count.saturating_sub(earlier.failures.get(cause).copied().unwrap_or(0)))
        });
        Self {
            read_bytes: self.read_bytes.saturating_sub(earlier.read_bytes),
            write_bytes: self.write_bytes.saturating_sub(earlier.write_bytes),
            served_bytes: self.served_bytes.saturating_sub(earlier.served_bytes),
            descriptors: self.descriptors.saturating_sub(earlier.descriptors),
            credit_wait_seconds: (self.credit_wait_seconds - earlier.credit_wait_seconds).max(0.0),
            latency: Latency {
                counts: self
                    .latency
                    .counts
                    .iter()
                    .zip(before)
                    .map(|(now, then)| now.saturating_sub(*then))
                    .collect(),
                sum_seconds: (self.latency.sum_seconds - earlier.latency.sum_seconds).max(0.0),
            },
            failures: failures.filter(|(_, count)| *count > 0).collect(),
            ..*self
        }
    }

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
