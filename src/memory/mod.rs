//! Regions, the leases that make unregistering a fence, and the one way to reach user memory.
//!
//! Every address comes in as a [`Lent`] range, so that no safe function reaches any other.
//!
//! Registered memory is touched only under a [`Lease`]. Unregistering closes the region, has every
//! link give its leases up, and waits for the last one. An unregistered buffer has no lease: its
//! submitter keeps it mapped, and the links let go of it before its descriptor ends.
//!
//! Device memory follows the same rules. Its bytes pass through the blocks of a [`Staging`].

mod bindings;
mod chunk;
mod device;
mod gates;
mod keys;
mod leases;
mod marks;
#[cfg(test)]
mod models;
mod protection;
mod region;
mod ring;
mod signals;
mod staging;
mod table;

pub use bindings::{Binding, Bindings};
pub use chunk::Chunk;
pub use device::{
    ACL, AscendContext, CUDA, CudaContext, CudaDriver, Device, DeviceCopy, Direction, DmaBuf, Exposure,
    Locator, PinnedMemory, Stream, StreamName,
};
pub use device::{Choice, Move, Outcome, SharedMemory, ring_trial, try_gpu};
pub use gates::Gate;
pub use keys::{KeyTable, Keys, NicSet, only_nic};
pub use leases::Leases;
pub use marks::{Mark, Marks, default_streams, distinct};
pub use protection::Protection;
use protection::Restrictions;
pub use region::{Lease, Lent, Region, RegionSpec};
pub use ring::{GpuRing, Slot};
pub use staging::{BLOCK_BYTES, DirectCopy, Stage, Staging, StagingHandle, Work};
pub use table::{Binder, Miss, RUN_REGIONS_MAX, RegionTable, check_region_count};

use crate::base::sync;
