//! One open port: the [`Nic`] that `open` returns.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::abi::DeviceAttr;
use super::context::Context;
use super::cq::VerbsCompletionQueue;
use super::library::created;
use super::mr::Region;
use super::{port, qp};
use crate::base::error::Result;
use crate::link::rdma::nic::{CompletionQueue, Gid, MemoryRegion, Nic, NicInfo, NicOptions};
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

    unsafe fn pin(&self, address: u64, length: u64, remote: bool) -> Result<Box<dyn MemoryRegion>> {
        // SAFETY: the two contracts are the same.
        Ok(Box::new(unsafe { Region::register(self, None, address, length, remote) }?))
    }

    unsafe fn pin_dmabuf(
        &self,
        dmabuf: &DmaBuf,
        address: u64,
        length: u64,
        remote: bool,
    ) -> Result<Box<dyn MemoryRegion>> {
        // SAFETY: the two contracts are the same.
        Ok(Box::new(unsafe { Region::register(self, Some(dmabuf), address, length, remote) }?))
    }

    fn is_active(&self) -> bool {
        port::is_active(&self.context, self.info.port)
    }

    /// Making an address handle takes the same steps in the kernel, and needs no queue pair.
    fn find_route(&self, gid: Gid, lid: u16) -> Result<()> {
        let (context, mut address) = (&self.context, qp::address(&self.info, &self.options, gid, lid));
        // SAFETY: the domain is alive, and `address` outlives the call.
        match created(unsafe { (context.verbs.ibv_create_ah)(context.domain(), &mut address) }) {
            Ok(handle) => {
                // SAFETY: the handle was just made, and nothing uses it.
                let code = unsafe { (context.verbs.ibv_destroy_ah)(handle) };
                context.log_if_leaked("an address handle", code);
            }
            Err(cause) if cause.raw_os_error() == Some(libc::ETIMEDOUT) => {
                let failure = format_args!("{} gets no answer from its next hop", self.info.name);
                return Err(qp::no_route(failure, &self.info, gid));
            }
            // Any other failure is quick, and connecting will judge it.
            Err(_) => {}
        }
        Ok(())
    }

    fn open_cq(&self, depth: u32) -> Result<Box<dyn CompletionQueue>> {
        Ok(Box::new(VerbsCompletionQueue::open(self, depth)?))
    }
}
