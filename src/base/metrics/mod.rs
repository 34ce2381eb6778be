//! Figures for each link, NIC and peer. `flow` writes them, so every link has them.

pub mod counters;
mod figures;
mod life;
mod links;
mod meter;
mod peers;
mod prometheus;
mod rate;
mod report;
mod tables;

pub use figures::Figures;
pub use life::{GONE_PEERS_STAY, PeerState, Tie};
pub use links::{LinkKind, LinkMetrics};
pub use meter::{LATENCY_BOUNDS, Meter, latency_bound};
pub use peers::{Choice, Contact, PEERS_MAX, PeerMeters};
pub use report::{Chosen, NicReport, PeerReport, Report};
