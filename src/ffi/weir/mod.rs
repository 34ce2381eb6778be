//! Weir's own C API, and a `weir_*` twin for each function that has another project's name.

mod adxl;
mod adxl_codes;
mod adxl_memory;
mod adxl_vendor;
mod batches;
mod engines;
mod insight;
mod layouts;
mod metadata;
mod metrics;
mod notices;
mod regions;
mod segments;
mod streams;
mod topology;
mod transfers;

pub use adxl_vendor::*;
pub use batches::*;
pub use engines::*;
pub use insight::*;
pub use metadata::*;
pub use metrics::*;
pub use notices::*;
pub use regions::*;
pub use segments::*;
pub use topology::*;
pub use transfers::*;

pub use super::types::weir::*;
