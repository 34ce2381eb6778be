//! What a rail asks of the control thread for a path, and the answers. A path has one errand out at a time.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::directory::Found;
use crate::flow::PathId;
use crate::wire::Identity;
use crate::wire::handshake::Handshake;

pub enum Errand {
    /// To back off after so many failures in a row. The first errand is always this, so no poll makes queue pairs.
    Pause {
        failures: u32,
    },
    Fetch {
        name: String,
        address: SocketAddr,
        is_stock: bool,
    },
    /// To connect the path, or to have it closed.
    Shake {
        address: SocketAddr,
        attempt: u64,
        request: Handshake,
    },
    /// To wait until the packets of an attempt have left the network.
    Drain {
        attempt: u64,
    },
    /// The third step. Only the peer's own transfers wait for it, and it dials by itself if that never comes.
    Confirm {
        address: SocketAddr,
        request: Handshake,
    },
}

pub enum Answer {
    /// To `Pause` and `Confirm`.
    Done,
    Failed(Error),
    Fetched(Found),
    /// `route` says whether the NIC whose queue pairs it offers can be reached.
    Replied {
        attempt: u64,
        reply: Handshake,
        route: Result<()>,
    },
    /// To a request that `closes`.
    Closed {
        attempt: u64,
        reply: Handshake,
    },
    Drained {
        attempt: u64,
    },
}

/// Takes the reply to a peer's request, under the worker's lock. It is dropped if the path is.
pub type Reply = Box<dyn FnOnce(Result<Handshake>) + Send>;

/// Called under the worker's lock.
pub type Runner = Box<dyn Fn(PathId, Errand) + Send>;

/// Tells a Weir peer that this side has closed the queue pairs of an attempt. Called under the worker's lock.
pub type Announcer = Arc<dyn Fn(Identity, u64) + Send + Sync>;
