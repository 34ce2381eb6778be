//! Weir's own C API, and a `weir_*` twin for each function that has another project's name.

mod batches;
mod engines;
mod insight;
mod metadata;
mod notices;
mod regions;
mod segments;
mod topology;
mod transfers;
mod types;

pub use batches::*;
pub use engines::*;
pub use insight::*;
pub use metadata::*;
pub use notices::*;
pub use regions::*;
pub use segments::*;
pub use topology::*;
pub use transfers::*;
pub use types::*;
