//! Regions, the leases that make unregistering a fence, and the one way to reach user memory.
//!
//! Registered memory is touched only under a [`Lease`]. Unregistering closes the region, has every
//! link give its leases up, and waits for the last one. An unregistered buffer has no lease: its
//! submitter keeps it mapped, and the links let go of it before its descriptor ends.

mod chunk;
mod region;
mod table;

pub use chunk::Chunk;
pub use region::{Device, DeviceCopy, Keys, Lease, Region, RegionSpec};
pub use table::{Binder, Binding, Bindings, Miss, RUN_REGIONS_MAX, RegionTable};
