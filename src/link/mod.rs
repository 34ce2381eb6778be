//! The only code that moves bytes.
//!
//! Each link is a [`worker::Machine`] that a [`worker::Worker`] drives, and each sends through a
//! `flow::Flow`. `stream` is one protocol that runs over `tcp` and `shm`.

mod admit;
pub mod local;
pub mod own;
pub mod rdma;
pub mod shm;
pub mod stream;
pub mod tcp;
pub mod transfer;
pub mod worker;
