//! What a router is told, and what it asks for.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::isolation::Isolation;
use super::packing::Packing;
use crate::base::error::{Error, Result};
use crate::base::settings::Settings;
use crate::directory::Found;
use crate::flow::PathId;
use crate::link::machine::Command;
use crate::link::mooncake_tcp::Dialect;
use crate::link::path::{PathEvent, Picker};
use crate::link::rdma::rail::FarNic;
use crate::link::stream::greeting::Welcomed;
use crate::wire::Identity;
use crate::wire::topology::Topology;

/// A piece for one NIC has at least this many work requests of full size.
const NIC_PIECE_MIN_SLICES: u64 = 4;
const NIC_PIECE_MIN_BYTES_MAX: u64 = 1 << 20;
/// About 0.4 ms of a queue pair's reads.
const PACKED_REQUESTS_MIN: usize = 1024;

/// What stays the same for a router's life.
pub struct Config {
    /// As in its jobs. Never reused.
    pub peer: u64,
    pub own: Identity,
    /// The most streams to use.
    pub lanes: usize,
    /// The same, if the round trip is long.
    pub far_lanes: usize,
    /// Less is not worth waking another lane's thread for.
    pub lane_piece_min_bytes: u64,
    /// The same for a whole job, when it would have to queue behind others.
    pub lane_job_min_bytes: u64,
    pub nic_piece_min_bytes: u64,
    /// The operator says that the rails are isolated.
    pub keeps_to_rails: bool,
    pub isolation: Arc<Isolation>,
    pub packing: Packing,
    /// How long unanswered requests may keep a connection from being replaced.
    pub timeout: Duration,
    /// Whether this engine wants checks. The peer may want them too.
    pub verify: bool,
}

impl Config {
    pub fn new(peer: u64, own: Identity, settings: &Settings, isolation: Arc<Isolation>) -> Self {
        Self {
            peer,
            own,
            lanes: settings.lanes,
            far_lanes: settings.far_lanes,
            lane_piece_min_bytes: 2 << 20,
            lane_job_min_bytes: 64 << 10,
            nic_piece_min_bytes: (NIC_PIECE_MIN_SLICES * u64::from(settings.rdma.slice_bytes))
                .min(NIC_PIECE_MIN_BYTES_MAX),
            keeps_to_rails: settings.rdma.keeps_to_rails,
            isolation,
            packing: Packing {
                read_max_bytes: settings.rdma.pack_bytes.into(),
                requests_min: PACKED_REQUESTS_MIN,
            },
            timeout: settings.timeout,
            verify: settings.verify,
        }
    }
}

/// Which of the engine's links carries a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkId {
    Local,
    /// With the lane's number.
    Stream(usize),
    Stock,
    Rail(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub link: LinkId,
    pub path: PathId,
}

/// Each `dial` is that of the action which is answered, or which attached the path.
pub enum Input {
    Dialled { lane: usize, dial: u64, result: Result<Box<Connected>> },
    Fetched { dial: u64, result: Result<Arc<Found>> },
    Path { place: Place, dial: u64, event: PathEvent },
    Timer,
}

pub enum Action {
    Command(Place, Command),
    /// As `Command::TakeUnsent`, which needs a listener too.
    TakeUnsent(Place, Picker),
    Attach {
        place: Place,
        dial: u64,
        far: FarEnd,
    },
    /// Finds the peer, and connects a lane. An extra lane is only for the engine that the first has reached, and
    /// is spare if no work depends on it. With a `ring`, it is wanted only over RDMA, from that rail to that NIC.
    Dial {
        lane: usize,
        dial: u64,
        only: Option<Identity>,
        is_spare: bool,
        ring: Option<(usize, String)>,
    },
    Fetch {
        dial: u64,
    },
    WakeAt(Instant),
    Report(Report),
}

pub struct Connected {
    pub found: Arc<Found>,
    /// `None` for a stock peer, and for this engine under another name.
    pub stream: Option<Welcomed>,
    pub way: Way,
}

/// What carries the peer's transfers.
pub enum Way {
    Local,
    /// With this engine's NICs, in the order of its rails.
    Rdma(Vec<String>, Arc<Topology>),
    Stream,
    MooncakeTcp(SocketAddr, Dialect),
    /// Nothing can, though notices still reach it.
    None(Error),
}

pub enum FarEnd {
    Stream(Welcomed),
    Nic(FarNic),
    Stock(SocketAddr, Dialect, Arc<Found>),
}

/// How a peer that has answered takes notices.
#[derive(Clone, Copy)]
pub enum Reach {
    Own,
    /// On the first lane, which has this id.
    Stream(PathId),
    Stock(SocketAddr),
}

/// For callers that wait, the metrics and the log.
pub enum Report {
    /// Work is bound to this engine, or to a stock one, until `Unbound`.
    Bound(Option<Identity>),
    Unbound,
    /// The answer to `Router::reach`.
    Reached(Result<Reach>),
    Connected {
        has_stream: bool,
    },
    Disconnected(Error),
    Unreachable {
        was_up: bool,
    },
    Reconnecting(Error),
    /// No RDMA path works, for this reason, so work takes the stream.
    FellBack(Error),
    BackOnRdma,
    /// Only namesakes reach each other, so the engine's other peers keep to them too.
    RailsAreIsolated,
    /// The ring lane has broken under work, and what has begun there goes on without RDMA.
    RingLost(Error),
    /// Checks are wanted, and the peer cannot make them.
    CannotVerify,
}
