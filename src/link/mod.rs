//! The only code that moves bytes.
//!
//! Each link is a [`worker::StateMachine`] that a [`worker::Worker`] drives, and each sends through a
//! `flow::Flow`. `tcp` and `shm` are pipes. Weir's `stream` runs over both, and `mooncake_tcp` over the first.

mod admit;
pub mod epochs;
mod guest;
pub mod job;
pub mod local;
pub mod mooncake_tcp;
pub mod own;
pub mod pipe;
pub mod rdma;
pub mod remote;
pub mod seal;
pub mod shm;
pub mod spread;
pub mod stream;
pub mod tcp;
mod wake_ups;
pub mod worker;
