//! What the RDMA link needs from a NIC. libibverbs implements it, and so can a simulation.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use crate::base::error::{Error, Result, error};
pub use crate::base::settings::NicOptions;
use crate::memory::DmaBuf;

pub type Gid = [u8; 16];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NicInfo {
    pub name: String,
    pub port: u8,
    pub lid: u16,
    pub gid: Gid,
    pub gid_index: u8,
    /// The lower of the port's active MTU and the operator's bound.
    pub mtu_bytes: u32,
    pub numa_node: Option<u32>,
    pub speed_gbps: f64,
    /// Soft-RoCE, whose packets wait for a CPU.
    pub is_software: bool,
    pub region_max_bytes: u64,
    pub message_max_bytes: u32,
}

/// What has become of an open NIC.
pub enum Review {
    Same,
    /// Its port is down, or has no address.
    Down(Error),
    /// This stands for it from now on. Its MRs and completion queues stay, and connect from the new address.
    Moved(Arc<dyn Nic>),
    /// It must be closed, and opened again.
    Gone(Error),
}

/// One open port of one device, with its protection domain.
pub trait Nic: Send + Sync {
    fn info(&self) -> &NicInfo;

    /// Registers a range for local use, and for peers' reads and writes if `remote`.
    ///
    /// # Safety
    /// Until the pin is dropped, the NIC may read and write the range at any time.
    unsafe fn pin(&self, address: u64, length: u64, remote: bool) -> Result<Box<dyn MemoryRegion>>;

    /// As `pin`, for device memory that `dmabuf` holds. Work requests name it by `address`.
    ///
    /// # Safety
    /// As for `pin`.
    unsafe fn pin_dmabuf(
        &self,
        dmabuf: &DmaBuf,
        address: u64,
        length: u64,
        remote: bool,
    ) -> Result<Box<dyn MemoryRegion>>;

    /// Creates a completion queue. The first that is open takes the device's events, and others only wake-ups.
    fn open_cq(&self, depth: u32) -> Result<Box<dyn CompletionQueue>>;

    /// Whether the port is up now. It may take a firmware command.
    fn is_active(&self) -> bool {
        true
    }

    /// Readies the way to a far NIC for `QueuePairs::connect`. It may block, and fails only if that would too.
    fn find_route(&self, _gid: Gid, _lid: u16) -> Result<()> {
        Ok(())
    }

    /// The same port with a protection domain of its own, so that no key of either works on the other's queue pairs.
    /// Its completion queues take none of the device's events.
    fn apart(&self) -> Result<Arc<dyn Nic>> {
        Err(error!(Unsupported, "{} has only one protection domain", self.info().name))
    }

    /// Reads the port's state and address again. It may block.
    fn review(&self) -> Review {
        Review::Same
    }

    /// The clock of this NIC's rail. A simulated NIC keeps its own time.
    fn now(&self) -> Instant {
        Instant::now()
    }
}

/// A memory region.
///
/// # Safety
/// Its keys reach only its range. Once it has been dropped or released, the NIC no longer touches that.
pub unsafe trait MemoryRegion: Send + Sync {
    fn local_key(&self) -> u32;
    fn remote_key(&self) -> u32;
    /// As dropping it, but says if the NIC would not let go.
    fn release(self: Box<Self>) -> Result<()>;
    /// Whether `release` needs a thread of its own, because it may never return.
    fn may_hang(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePair {
    pub number: u32,
    /// The send-queue depth that the device granted.
    pub depth: u32,
}

/// A peer's LID as an address handle holds it. Cut to 16 bits, a longer one would name another port.
pub fn narrow_lid(lid: u32) -> Result<u16> {
    lid.try_into().map_err(|_| {
        error!(
            Unsupported,
            "the LID {lid} is longer than the 16 bits that libibverbs can address, as on a ScaleFabric SHCA \
             network; start both sides with MC_FORCE_TCP=1"
        )
    })
}

/// The far end of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FarEnd {
    pub gid: Gid,
    pub lid: u16,
    pub number: u32,
    pub mtu_bytes: u32,
    pub first_packets: FirstPackets,
    /// Among the queue pairs of its path.
    pub place: usize,
}

/// Sequence numbers, of which 24 bits count. Mooncake's handshake carries none, so with stock both are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FirstPackets {
    pub sent: u32,
    pub received: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkRequest {
    pub id: u64,
    pub write: bool,
    pub local_address: u64,
    pub local_key: u32,
    pub remote_address: u64,
    pub remote_key: u32,
    pub length: u32,
}

impl WorkRequest {
    /// A write of no bytes. The far NIC answers it without looking at the key or the address.
    pub fn probe(id: u64) -> Self {
        Self { id, write: true, local_address: 0, local_key: 0, remote_address: 0, remote_key: 0, length: 0 }
    }
}

/// A chain that the NIC cut short. The first `accepted` requests are live.
#[derive(Debug)]
pub struct PartialPost {
    pub accepted: usize,
    pub error: Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success,
    /// The queue pair had already failed; this request is not the cause.
    Flushed,
    /// The far end never answered. A revoked key can look like this too.
    RetryExceeded,
    /// This request was rejected, for the reason that verbs names.
    Rejected(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// `IBV_EVENT_CQ_ERR`: this completion queue overran, and is unusable until `rebuild`.
    QueueOverrun,
    /// The same, of another completion queue on the device.
    OtherQueueOverrun,
    /// This queue pair has moved to the error state.
    QpFailed(u32),
    PortDown,
    PortUp,
    /// The port's LID or its table of GIDs has changed.
    AddressChanged,
    DeviceFailed,
    /// Worth a log line and nothing more.
    Other(&'static str),
}

/// The queue pairs of one completion queue. Each call takes the NIC a millisecond or two, and holds up no post or poll.
pub trait QueuePairs: Send + Sync {
    /// Creates a queue pair that allows remote reads and writes, ready for `connect`.
    fn create_qp(&self, depth: u32) -> Result<QueuePair>;

    /// Takes the QP to ready-to-send.
    fn connect(&self, qp: u32, far: &FarEnd) -> Result<()>;

    /// Moves the QP to the error state, which flushes what it holds.
    fn fail_qp(&self, qp: u32) -> Result<()>;

    /// Afterwards the NIC does nothing more for the QP, but its completions may still be queued.
    fn destroy_qp(&self, qp: u32) -> Result<()>;
}

/// One completion queue and the queue pairs that feed it. Dropping it destroys them all.
///
/// It does no accounting: the caller keeps what it has posted within both depths.
pub trait CompletionQueue: Send {
    /// The completion-queue depth that the device granted: more or less than was asked.
    fn depth(&self) -> u32;

    /// They stay the same across `rebuild`. Once the completion queue is dropped, each of their calls fails.
    fn qps(&self) -> Arc<dyn QueuePairs>;

    /// Posts `chain` in order and signals only its last request. A request that fails always completes.
    ///
    /// # Safety
    /// The NIC may use each local range until that request, or a later one of this QP, has
    /// completed, or the QP has been destroyed.
    unsafe fn post(&mut self, qp: u32, chain: &[WorkRequest]) -> std::result::Result<(), PartialPost>;

    /// Destroys every QP, and replaces the completion queue with an empty one. The wake fds stay, and
    /// so does the taking of the device's events. After a failure it may be called again.
    fn rebuild(&mut self) -> Result<()>;

    /// Appends some of the waiting completions; none means that the queue is empty.
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()>;

    /// Asks for a wake-up at the next completion. Poll once more afterwards.
    fn arm(&mut self) -> Result<()>;

    /// Drains and acknowledges wake-ups and asynchronous events, without blocking.
    fn take_events(&mut self, events: &mut Vec<Event>);

    /// Descriptors that turn readable when `take_events` has something to do.
    fn wake_fds(&self) -> Vec<RawFd>;
}
