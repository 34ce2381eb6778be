//! One registered range and its leases.

use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::sync::{AtomicU64, sleep};
use super::{Device, KeyTable, NicSet, Restrictions};
use crate::base::error::{Result, error};

#[derive(Clone)]
pub struct RegionSpec {
    pub start: u64,
    pub length: u64,
    pub location: String,
    pub remote_accessible: bool,
    /// `None` for host memory.
    pub device: Option<Arc<dyn Device>>,
    /// It is host memory that a GPU reaches without staging. Only speed depends on this.
    pub is_pinned: bool,
}

/// A range that Weir may use. Only `unsafe` code can make one.
pub struct Lent(RegionSpec);

pub struct Region {
    pub spec: Lent,
    /// Rises with each registration in the engine.
    pub generation: u64,
    /// Once the RDMA link has it, unless no NIC can be asked to take it.
    pub keys: OnceLock<KeyTable>,
    /// Where it was found to be, if it was registered at `*`.
    pub found_at: OnceLock<String>,
    /// From its first use on, if it is host memory without an MR.
    pub(super) restrictions: OnceLock<Restrictions>,
    /// `CLOSED`, and the number of leases.
    state: AtomicU64,
}

const CLOSED: u64 = 1 << 63;
const LOCATION_MAX_BYTES: usize = 256;

/// The right to touch a region's memory.
pub struct Lease(Arc<Region>);

impl RegionSpec {
    pub fn host(start: u64, length: u64, location: &str, remote_accessible: bool) -> Self {
        Self {
            start,
            length,
            location: location.to_owned(),
            remote_accessible,
            device: None,
            is_pinned: false,
        }
    }

    pub fn check(&self) -> Result<()> {
        let Self { start, length, .. } = *self;
        if start == 0 || length == 0 || start.checked_add(length).is_none() {
            Err(error!(
                Invalid,
                "cannot register {length} bytes at {start:#x}: the range is NULL, empty or wraps"
            ))
        } else if self.location.len() > LOCATION_MAX_BYTES {
            Err(error!(
                Invalid,
                "the location is over {LOCATION_MAX_BYTES} bytes long; use one like \"cpu:0\""
            ))
        } else {
            Ok(())
        }
    }
}

impl Lent {
    /// # Safety
    /// The range lies on `spec.device`, or else in the host, and no Rust reference to it is used while Weir
    /// may touch it. If it becomes a region, it stays mapped as it is until that is closed and has no lease
    /// and no MR. If it is bound loose, it allows the transfer's copy until every chunk has let go of it.
    pub unsafe fn new(spec: RegionSpec) -> Self {
        Self(spec)
    }
}

impl Deref for Lent {
    type Target = RegionSpec;

    fn deref(&self) -> &RegionSpec {
        &self.0
    }
}

impl Region {
    pub(super) fn new(spec: Lent, generation: u64) -> Self {
        Self {
            spec,
            generation,
            keys: OnceLock::new(),
            found_at: OnceLock::new(),
            restrictions: OnceLock::new(),
            state: AtomicU64::new(0),
        }
    }

    pub fn start(&self) -> u64 {
        self.spec.start
    }

    pub fn location(&self) -> &str {
        self.found_at.get().unwrap_or(&self.spec.location)
    }

    /// Whether an engine with RDMA serves it only on the stream.
    pub fn is_staged(&self) -> bool {
        self.keys.get().is_none_or(KeyTable::is_staged)
    }

    /// For the metadata: 0 if that NIC has none.
    pub fn remote_key(&self, offset: u64, nic: usize) -> u32 {
        self.keys.get().and_then(|keys| keys.at(offset, nic)).map_or(0, |(keys, _)| keys.remote)
    }

    /// The NICs that have refused it, unless it is staged.
    #[inline]
    pub fn refusers(&self) -> NicSet {
        self.keys.get().filter(|keys| keys.refusers() != 0 && !keys.is_staged()).map_or(0, KeyTable::refusers)
    }

    pub fn end(&self) -> u64 {
        self.spec.start + self.spec.length
    }

    #[inline]
    pub fn holds(&self, address: u64, bytes: u64) -> bool {
        let offset = address.wrapping_sub(self.spec.start);
        offset < self.spec.length && bytes <= self.spec.length - offset
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.state.load(Ordering::Acquire) & CLOSED != 0
    }

    pub fn is_leased(&self) -> bool {
        self.state.load(Ordering::Acquire) & !CLOSED != 0
    }

    /// `None` once the region is closed.
    #[inline]
    pub fn lease(self: &Arc<Self>) -> Option<Lease> {
        let add_one = |state| (state & CLOSED == 0).then_some(state + 1);
        self.state
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, add_one)
            .ok()
            .map(|_| Lease(self.clone()))
    }

    pub(super) fn close(&self) {
        self.state.fetch_or(CLOSED, Ordering::AcqRel);
    }

    /// Returns once the closed region has no lease, and so will never be touched again.
    pub fn wait_for_leases(&self) {
        // Acquire pairs with the release in `Lease::drop`: every access happens before this returns.
        while self.state.load(Ordering::Acquire) != CLOSED {
            sleep(Duration::from_micros(50));
        }
    }
}

impl Lease {
    pub fn region(&self) -> &Arc<Region> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.state.fetch_sub(1, Ordering::Release);
    }
}
