//! The only code that moves bytes.
//!
//! Each link is a [`machine::StateMachine`] that a [`worker::Worker`] drives, and each sends through a
//! `flow::Flow`. A peer's router gives it [`machine::Command`]s, and hears its [`path::PathEvent`]s.
//! `tcp`, `tls` and `shm` are pipes. Weir's `stream` runs over all three, and `mooncake_tcp` over the first.

mod admit;
mod attendance;
pub mod epochs;
pub mod failures;
pub mod gpu_ring;
mod guest;
pub mod job;
pub mod key_epochs;
pub mod load;
pub mod local;
pub mod machine;
pub mod mooncake_tcp;
mod orders;
pub mod own;
pub mod path;
pub mod pipe;
pub mod rdma;
pub mod remote;
mod seal;
pub mod shm;
pub mod stream;
pub mod tcp;
pub mod tls;
mod wake_ups;
pub mod worker;
