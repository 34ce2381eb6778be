//! A [`Nic`] over libibverbs, which is loaded on first use so that Weir also runs without it.

mod abi;
mod chain;
mod context;
mod cq;
mod device;
mod events;
mod gid;
#[cfg(test)]
mod header_check;
mod library;
mod memlock;
mod mlx5;
mod mr;
mod nic;
mod port;
mod qp;
mod qps;
mod removal;

use std::sync::Arc;

use super::nic::{Nic, NicOptions};
use crate::base::error::Result;

/// The RDMA devices that this process can see, whatever the state of their ports.
///
/// Fails when there is no libibverbs or the kernel has no RDMA; having no device is not a failure.
pub fn device_names() -> Result<Vec<String>> {
    Ok(context::DeviceList::new()?.names())
}

/// Opens one active port of the device `name`.
pub fn open(name: &str, options: &NicOptions) -> Result<Arc<dyn Nic>> {
    match device::Device::open(name, options) {
        Ok(device) => Ok(Arc::new(device)),
        Err(error) => Err(error.context(format_args!("cannot open RDMA device {name}"))),
    }
}
