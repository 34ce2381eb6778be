//! NVIDIA's driver API as the host program shares it with Weir: its calls, contexts and streams.

mod context;
pub mod driver;
pub mod stalls;
mod waiting;

pub use context::Context;
pub use waiting::{Event, Stream, StreamName};
