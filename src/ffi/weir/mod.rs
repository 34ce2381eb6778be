//! Weir's own C API, and a `weir_*` twin for each function that has another project's name.

mod batches;
mod engines;
mod insight;
mod notices;
mod regions;
mod segments;
mod transfers;
mod types;

pub use batches::*;
pub use engines::*;
pub use insight::*;
pub use notices::*;
pub use regions::*;
pub use segments::*;
pub use transfers::*;
pub use types::*;
