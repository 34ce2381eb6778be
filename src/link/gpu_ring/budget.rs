//! How much of each GPU an engine's rings may take, and how its peers share that.

use std::sync::{Arc, Weak};

use super::holder::Holder;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Result, error};
use crate::memory::ring_trial::SCRATCH_BYTES;
use crate::wire::gpu_ring::{RING_MAX_BYTES, RING_MIN_BYTES};

const GPU_BYTES_MAX: usize = 64 << 20;
const RINGS_BYTES_MAX: usize = GPU_BYTES_MAX - SCRATCH_BYTES;

#[derive(Default)]
pub struct Budget(Vec<Weak<Grant>>);

/// The right to one ring. The memory lives as long as either side maps it, and so must this.
pub struct Grant {
    pub bytes: usize,
    gpu: String,
    holder: Weak<Holder>,
    counters: Counters,
}

impl Budget {
    /// Gives about half of what is free. If nothing is, the largest ring has to go, and comes back smaller.
    pub fn grant(&mut self, gpu: &str, holder: &Arc<Holder>, counters: &Counters) -> Result<Arc<Grant>> {
        self.0.retain(|grant| grant.strong_count() > 0);
        let mut others =
            Vec::from_iter(self.0.iter().filter_map(Weak::upgrade).filter(|other| other.gpu == gpu));
        let free = RINGS_BYTES_MAX - others.iter().map(|other| other.bytes).sum::<usize>();
        if free < RING_MIN_BYTES {
            others.sort_by_key(|other| std::cmp::Reverse(other.bytes));
            let large = others.iter().filter(|other| other.bytes > RING_MIN_BYTES);
            large.filter_map(|other| other.holder.upgrade()).any(|holder| holder.retire());
            return Err(error!(
                Limit,
                "the rings to other peers have all {} MiB of {gpu}",
                RINGS_BYTES_MAX >> 20
            ));
        }
        let bytes = (1 << free.midpoint(RING_MIN_BYTES).ilog2()).min(RING_MAX_BYTES);
        counters.add(Counter::GpuRingBytes, bytes as u64);
        let grant = Arc::new(Grant {
            bytes,
            gpu: gpu.into(),
            holder: Arc::downgrade(holder),
            counters: counters.clone(),
        });
        self.0.push(Arc::downgrade(&grant));
        Ok(grant)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.counters.subtract(Counter::GpuRingBytes, self.bytes as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_gives_60_mib_and_fifteen_peers_can_share_them() {
        let (mut budget, holder, counters) = (Budget::default(), Arc::default(), Counters::default());
        let mut take_all =
            |gpu| Vec::from_iter(std::iter::from_fn(|| budget.grant(gpu, &holder, &counters).ok()));
        let (mut grants, others) = (take_all("cuda:0"), take_all("cuda:1"));
        assert_eq!(Vec::from_iter(others.iter().map(|grant| grant.bytes >> 20)), [32, 16, 8, 4]);
        while let Some(large) = grants.iter().position(|grant| grant.bytes > RING_MIN_BYTES) {
            grants.remove(large);
            grants.extend(take_all("cuda:0"));
            assert_eq!(counters.get(Counter::GpuRingBytes), 120 << 20);
        }
        assert_eq!(grants.len(), 15);
    }
}
