//! What the command tells its ends, and what they answer. An *end* is a process with one engine and one buffer.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::tool::failure::Result;
use crate::tool::link::{Link, Op};
use crate::tool::pattern::Pattern;

/// Of these messages. A server refuses any other.
pub const VERSION: u32 = 1;
pub const SECONDS_MAX: u64 = 600;
/// How far a run may go beyond `--seconds`, when paths are silent or something hangs.
pub const OVERTIME: Duration = Duration::from_secs(60);
/// What the promises give an unregister, a cancel, and the transfer after a fault.
pub const PROMPT: Duration = Duration::from_secs(1);
/// For a transfer that should succeed.
pub const TRANSFER_LIMIT: Duration = Duration::from_secs(8);
/// For an order, after which the end counts as hung.
pub const ORDER_LIMIT: Duration = Duration::from_secs(12);
/// A GPU's driver can take many seconds to start.
pub const START_LIMIT: Duration = Duration::from_secs(30);
pub const BUFFER_MIN_BYTES: usize = 256 << 10;
pub const BUFFER_MAX_BYTES: usize = 64 << 20;
pub const SMALL_QUEUE_DEPTH: u64 = 16;

/// What a caller tells `weir serve` first.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub selftest: u32,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Start { end: u32, role: Role },
    Order { end: u32, order: Order },
    Stop { end: u32 },
    Goodbye,
}

/// To a `Start` or an `Order`.
#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub end: u32,
    /// The outer failure means that the process is gone, and the inner one that it has failed the order.
    pub answer: Result<Result<Value>>,
}

/// The first three only describe something. Each has a process of its own, because a device can hang it.
#[derive(Clone, Serialize, Deserialize)]
pub enum Role {
    Host,
    Nic(String),
    Gpus,
    Target(Setup),
    Initiator(Setup),
    /// An initiator whose completion queue has `SMALL_QUEUE_DEPTH` entries.
    Cramped(Setup),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub link: Link,
    pub place: Place,
    /// A power of two.
    pub bytes: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Place {
    /// Empty unless the link is RDMA.
    pub nics: Vec<String>,
    /// `None` for host memory.
    pub gpu: Option<u16>,
}

#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub port: u16,
    pub address: usize,
}

/// Of a buffer. Orders name no address, so a caller cannot reach other memory with them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Part {
    /// The region that transfers use.
    All,
    /// Its start. Endless transfers stay in it, so that it can be overwritten within microseconds of their end.
    Window,
    /// What lies behind the region, where no write may land.
    Guard,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Fill(Part, Pattern),
    Check(Part, Pattern),
    /// Fails if the window has any of `poison`, and fills it with `canary`.
    Guard {
        poison: Pattern,
        canary: Pattern,
    },
    /// Unregisters the region, fills the window, and perhaps registers the region again at once.
    Fence {
        canary: Pattern,
        again: bool,
    },
    /// Unregisters the region in the guard that peers know of.
    Retire,
    /// Checks each slice of `Errand::Announce` the moment that its notice arrives.
    AwaitNotices(Pattern),
    /// Stops what a check has left running, registers what it has left unregistered, and gives the `Counters`.
    Settle,
    /// Fails if the process uses the CPU for this long.
    Idle(Duration),
    /// Destroys the engine, and fails if something that it took stays taken.
    Close,
    /// Only for an initiator.
    Run(Errand),
}

#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Gives why the link carries nothing, or `None` if it works.
    Connect { peer: String, address: usize },
    /// Gives a `Moved`.
    Move(Move),
    /// Starts a transfer of the window that outlasts any check, and answers once bytes have moved.
    Begin { op: Op, bytes: u64 },
    /// Fails unless that transfer does. What is left of it may run on for `watch`.
    AwaitFailure { watch: Duration },
    /// Cancels it, and fills the window.
    Cancel { poison: Pattern },
    /// Lets such a write time out, and fills the window.
    TimeOut { bytes: u64, poison: Pattern },
    /// Writes the region in slices, with a notice after each.
    Announce(Pattern),
    /// Writes the window, with bad ranges in the same batch.
    Mix(Pattern, BadRanges),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum BadRanges {
    /// What `Order::Retire` has unregistered. The initiator still has its key, so the target's NIC must refuse it.
    Retired,
    NeverOpen,
}

/// A write fills its source first, and a read checks its destination at once.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Move {
    pub op: Op,
    pub part: Part,
    pub pattern: Pattern,
    pub piece_bytes: usize,
    pub threads: usize,
    /// The batch grows until it takes this long.
    pub lasting: Duration,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Moved {
    pub bytes: u64,
    pub time: Duration,
}

pub type Counters = BTreeMap<String, u64>;

impl Moved {
    pub fn bytes_per_second(self) -> f64 {
        self.bytes as f64 / self.time.as_secs_f64()
    }
}

impl Role {
    pub fn start_limit(&self) -> Duration {
        match self {
            Self::Gpus => START_LIMIT,
            Self::Target(setup) | Self::Initiator(setup) | Self::Cramped(setup)
                if setup.place.gpu.is_some() =>
            {
                START_LIMIT
            }
            _ => ORDER_LIMIT,
        }
    }
}
