//! An open port as a [`Nic`].

use std::sync::Arc;

use super::cq::VerbsCompletionQueue;
use super::device::Device;
use super::library::created;
use super::mr::VerbsMemoryRegion;
use super::{port, qp};
use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::link::rdma::nic::{CompletionQueue, Gid, MemoryRegion, Nic, NicInfo, Review};
use crate::memory::DmaBuf;

impl Nic for Device {
    fn info(&self) -> &NicInfo {
        &self.info
    }

    unsafe fn pin(&self, address: u64, length: u64, remote: bool) -> Result<Box<dyn MemoryRegion>> {
        // SAFETY: the two contracts are the same.
        Ok(Box::new(unsafe { VerbsMemoryRegion::register(self, None, address, length, remote) }?))
    }

    unsafe fn pin_dmabuf(
        &self,
        dmabuf: &DmaBuf,
        address: u64,
        length: u64,
        remote: bool,
    ) -> Result<Box<dyn MemoryRegion>> {
        // SAFETY: the two contracts are the same.
        Ok(Box::new(unsafe { VerbsMemoryRegion::register(self, Some(dmabuf), address, length, remote) }?))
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

    fn apart(&self) -> Result<Arc<dyn Nic>> {
        let (context, queues_open) = (Arc::new(self.context.apart()?), Arc::new(true.into()));
        Ok(Arc::new(Self { context, queues_open, ..self.clone() }))
    }

    fn review(&self) -> Review {
        let Self { context, info, limits, options, .. } = self;
        if port::has_gone(context, info.port) {
            return Review::Gone(error!(Device, "{} has been removed", info.name));
        }
        let address = |info: &NicInfo| (info.gid, info.gid_index, info.lid, info.mtu_bytes);
        match port::describe(context, limits, options, Some(info.gid)) {
            Err(why) => Review::Down(why),
            Ok(now) if address(&now) == address(info) => Review::Same,
            Ok(info) => {
                *lock(&self.latest) = info.clone();
                Review::Moved(Arc::new(Self { info, ..self.clone() }))
            }
        }
    }

    fn open_cq(&self, depth: u32) -> Result<Box<dyn CompletionQueue>> {
        Ok(Box::new(VerbsCompletionQueue::open(self, depth)?))
    }
}
