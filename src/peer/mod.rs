//! One router for each peer, which decides where that peer's work goes. It has no I/O, no clock and no lock.
//!
//! Its driver calls [`Router::submit`] with new jobs and [`Router::handle`] with whatever has happened, and after
//! each call performs what [`Router::poll_action`] gives, in order. The router keeps no job: until a better path is
//! up, work waits in the first stream's flow, which keeps its deadline.

#![forbid(unsafe_code)]

mod affinity;
mod classes;
mod dealer;
mod isolation;
mod lane;
mod lanes;
mod messages;
mod nic_paths;
mod outbox;
mod packing;
mod router;
mod session;
mod staged;

pub use affinity::pairs_by_name;
pub use isolation::Isolation;
pub use messages::{Action, Config, Connected, FarEnd, Input, LinkId, Place, Reach, Report, Way};
#[cfg(test)]
pub use packing::Packing;
pub use router::Router;
pub use session::{Incarnation, Nature};
pub use staged::Staged;
