//! The only code that moves bytes.

pub mod rdma;
