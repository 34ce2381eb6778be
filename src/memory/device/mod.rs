//! Memory that the CPU cannot address, and the runtimes that can.

mod ascend;
mod cuda;
mod cuda_api;
mod locator;
mod moves;
pub mod ring_trial;

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

pub use ascend::{ACL, AscendContext};
pub use cuda::{Choice, Outcome, try_gpu};
pub use cuda_api::driver::{DRIVER as CUDA, Driver as CudaDriver};
pub use cuda_api::stalls::{Turn, does_a_stream_wait, oldest_call};
pub use cuda_api::{Context as CudaContext, Event, Stream, StreamName};
pub use locator::Locator;
pub use moves::Move;
use moves::{are_independent, columns};

use crate::base::counters::Counters;
use crate::base::error::{Result, error};
use crate::base::settings::Settings;

/// One accelerator. Any thread may call it, and gets its own context back.
///
/// # Safety
/// `copy` and `allocate_pinned` keep their word: Weir frees memory after the one, and fills the other's.
pub unsafe trait Device: Send + Sync {
    /// As a location, such as `cuda:0`.
    fn name(&self) -> &str;

    /// Returns once the bytes are in place. Even after a failure it touches neither end again.
    ///
    /// # Safety
    /// Each copy's host range is valid for that direction, and its device range is lent to Weir.
    unsafe fn copy(&self, direction: Direction, copies: &[DeviceCopy]) -> Result<()>;

    /// As `copy`, with device memory at both ends. Moves that depend on each other are made in their order.
    ///
    /// # Safety
    /// Both ends are lent to Weir. `mapped` is empty, or is mapped so that this device may read and write it.
    unsafe fn copy_within(&self, _moves: &[Move], _mapped: Range<u64>) -> Result<()> {
        Err(error!(Unsupported, "{} copies only to and from the host", self.name()))
    }

    /// Does the slow work that no transfer should wait for. It comes with each registration.
    fn prepare(&self, _settings: &Settings, _counters: &Counters) {}

    /// Whether it copies a list of any length in one launch, so that tiny pieces cost little. It can then `copy_within`.
    fn has_kernel(&self) -> bool {
        false
    }

    /// `bytes` bytes of host memory that the device's copy engine reaches directly.
    fn allocate_pinned(self: Arc<Self>, bytes: usize) -> Result<Box<dyn PinnedMemory>>;

    /// Whether its runtime has `map_shared` at all.
    fn can_share(&self) -> bool {
        false
    }

    /// Maps for this device the memory that another process has exported, or else new memory on it, which is all zeros.
    fn map_shared(&self, _bytes: usize, _exported: Option<BorrowedFd<'_>>) -> Result<Box<dyn SharedMemory>> {
        Err(error!(Unsupported, "{} shares no memory", self.name()))
    }

    /// Like `0000:1B:00.0`, if the runtime tells.
    fn pci_address(&self) -> Option<String> {
        None
    }

    /// The stream whose work staged copies wait for, if the runtime has one.
    fn default_stream(&self) -> Option<Stream> {
        None
    }

    /// Whether kernels that are already queued may miss what a NIC has written, until `flush_nic_writes`.
    fn needs_flush(&self) -> bool {
        false
    }

    fn flush_nic_writes(&self) -> Result<()> {
        Ok(())
    }

    /// Readies a range for a NIC. `None` if the runtime has no way to let one in.
    fn expose(&self, _start: u64, _length: u64) -> Option<Exposure> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    FromDevice,
    ToDevice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceCopy {
    pub device: u64,
    pub host: u64,
    pub bytes: usize,
}

/// Freed when it is dropped.
///
/// # Safety
/// Until then `address` always gives the start of the allocation, which nothing else uses.
pub unsafe trait PinnedMemory: Send {
    fn address(&self) -> u64;
}

/// Device memory that other processes can map too. It is unmapped when this is dropped.
///
/// # Safety
/// Until then `range` is always the same, and the device that has mapped it may read and write it.
pub unsafe trait SharedMemory: Send + Sync {
    fn range(&self) -> Range<u64>;

    fn export(&self) -> Result<OwnedFd>;

    fn bytes(&self) -> usize {
        (self.range().end - self.range().start) as usize
    }
}

/// A NIC may try the range: through `dmabuf`, and else by its address, which needs a peer-memory driver.
pub struct Exposure {
    pub dmabuf: Option<DmaBuf>,
}

pub struct DmaBuf {
    pub fd: OwnedFd,
    /// Where the range starts in it.
    pub offset: u64,
}

impl DeviceCopy {
    /// The destination and the source.
    fn ends(&self, direction: Direction) -> (u64, u64) {
        match direction {
            Direction::FromDevice => (self.host, self.device),
            Direction::ToDevice => (self.device, self.host),
        }
    }
}

fn moves_of(direction: Direction, copies: &[DeviceCopy]) -> Vec<Move> {
    let move_of = |copy: &DeviceCopy| {
        let (to, from) = copy.ends(direction);
        Move { to, from, bytes: copy.bytes }
    };
    copies.iter().map(move_of).collect()
}
