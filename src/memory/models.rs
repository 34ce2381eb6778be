//! Loom models of the fence: `region.rs` itself, compiled again on loom's primitives.

#[allow(dead_code, clippy::duplicate_mod)]
#[path = "region.rs"]
mod region;

use std::sync::Arc;

use loom::thread::spawn;

use super::{Device, KeyTable, NicSet, Restrictions};
use crate::base::model::{self as sync, Byte};
use region::{Lent, Region, RegionSpec};

fn region() -> Arc<Region> {
    // SAFETY: nothing touches it.
    Arc::new(Region::new(unsafe { Lent::new(RegionSpec::host(1, 2, "*", true)) }, 1))
}

/// Unregisters the region, and then uses its memory for something else.
fn fence(region: &Arc<Region>, memory: &[Byte]) {
    region.close();
    region.wait_for_leases();
    memory.iter().for_each(|byte| byte.write(0));
    assert!(region.lease().is_none());
}

#[test]
fn no_link_touches_memory_after_the_fence() {
    loom::model(|| {
        let (region, memory) = (region(), Arc::new([Byte::default(), Byte::default()]));
        let links = [0, 1].map(|link| {
            let (region, memory) = (region.clone(), memory.clone());
            spawn(move || {
                if let Some(_lease) = region.lease() {
                    memory[link].write(1);
                }
            })
        });
        fence(&region, &*memory);
        links.into_iter().for_each(|link| link.join().unwrap());
        assert!(!region.is_leased());
    });
}

/// As a rail does, which keeps a lease for each chain.
#[test]
fn the_fence_waits_for_the_last_of_overlapping_leases() {
    loom::model(|| {
        let (region, memory) = (region(), Arc::new([Byte::default()]));
        let (first, (link_region, link_memory)) = (region.lease(), (region.clone(), memory.clone()));
        let link = spawn(move || {
            let second = link_region.lease();
            link_memory[0].write(1);
            drop(first);
            second.inspect(|_| link_memory[0].write(2));
        });
        fence(&region, &*memory);
        link.join().unwrap();
    });
}
