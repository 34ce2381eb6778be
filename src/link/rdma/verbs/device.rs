//! One open port: the [`Nic`] that `open` returns.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::abi::DeviceAttr;
use super::context::Context;
use super::pin::Region;
use super::port;
use super::queues::VerbsQueues;
use crate::base::error::Result;
use crate::link::rdma::nic::{Nic, NicInfo, NicOptions, Pin, Queues};
use crate::memory::DmaBuf;

#[derive(Clone)]
pub struct Device {
    pub context: Arc<Context>,
    pub info: NicInfo,
    pub options: NicOptions,
    pub limits: DeviceAttr,
    /// Whether a completion queue is open that has the context's events to itself.
    pub queues_open: Arc<AtomicBool>,
}

impl Device {
    pub fn open(name: &str, options: &NicOptions) -> Result<Self> {
        let context = Arc::new(Context::open(name)?);
        let limits = context.limits()?;
        let info = port::describe(&context, &limits, options)?;
        Ok(Self { context, info, options: options.clone(), limits, queues_open: Arc::default() })
    }
}

impl Nic for Device {
    fn info(&self) -> &NicInfo {
        &self.info
    }

    unsafe fn pin(&self, address: u64, length: u64, remote: bool) -> Result<Box<dyn Pin>> {
        // SAFETY: the two contracts are the same.
        Ok(Box::new(unsafe { Region::register(self, None, address, length, remote) }?))
    }

    unsafe fn pin_dmabuf(
        &self,
        dmabuf: &DmaBuf,
        address: u64,
        length: u64,
        remote: bool,
    ) -> Result<Box<dyn Pin>> {
        // SAFETY: the two contracts are the same.
        Ok(Box::new(unsafe { Region::register(self, Some(dmabuf), address, length, remote) }?))
    }

    fn open_queues(&self, depth: u32) -> Result<Box<dyn Queues>> {
        Ok(Box::new(VerbsQueues::open(self, depth)?))
    }
}
