//! What a rail has in place of a device that has been closed.

use super::nic::{CompletionQueue, MemoryRegion, Nic, NicInfo};
use crate::base::error::{Result, error};
use crate::memory::DmaBuf;

pub struct Absent(pub NicInfo);

impl Absent {
    fn refuse<T>(&self) -> Result<T> {
        Err(error!(Device, "{} has failed or been removed; see the kernel log", self.0.name))
    }
}

impl Nic for Absent {
    fn info(&self) -> &NicInfo {
        &self.0
    }

    unsafe fn pin(&self, _: u64, _: u64, _: bool) -> Result<Box<dyn MemoryRegion>> {
        self.refuse()
    }

    unsafe fn pin_dmabuf(&self, _: &DmaBuf, _: u64, _: u64, _: bool) -> Result<Box<dyn MemoryRegion>> {
        self.refuse()
    }

    fn open_cq(&self, _: u32) -> Result<Box<dyn CompletionQueue>> {
        self.refuse()
    }

    fn is_active(&self) -> bool {
        false
    }
}
