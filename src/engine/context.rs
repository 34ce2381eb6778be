//! What the parts of an engine share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::batch::BatchContext;
use super::inbox::Inbox;
use super::links::Links;
use super::presence::Presences;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, Result, error};
use crate::base::name::Name;
use crate::base::runtime::Runtime;
use crate::base::settings::Settings;
use crate::base::sys;
use crate::directory::Directory;
use crate::link::gpu_ring::GpuRings;
use crate::link::own::Own;
use crate::link::rdma::{Rdma, rail};
use crate::memory::{Locator, RegionTable, Staging};
use crate::peer::Isolation;
use crate::wire::metadata::SegmentMetadata;
use crate::wire::stream::VERSION;

/// With this many streams an engine's workers are busy enough, and its fds are for new peers.
const STREAMS_MAX: usize = 1024;

pub struct Context {
    pub own: Arc<Own>,
    /// Where the RPC port is, as advertised.
    pub address: Name,
    pub data_port: u16,
    /// The host's id, if shared-memory connections are taken.
    pub host: Option<String>,
    /// The network namespace of their listener.
    pub network: Option<String>,
    pub started: Instant,
    pub settings: Settings,
    pub counters: Counters,
    pub runtime: Runtime,
    pub directory: Arc<Directory>,
    pub regions: Arc<RegionTable>,
    pub locator: Locator,
    pub staging: Arc<Staging>,
    /// Unless they are turned off.
    pub gpu_rings: Option<Arc<GpuRings>>,
    pub links: Arc<Links>,
    pub presences: Arc<Presences>,
    pub inbox: Arc<Inbox>,
    pub batches: Arc<BatchContext>,
    pub notes: Notes,
}

/// What an engine notes as it runs.
#[derive(Default)]
pub struct Notes {
    pub has_tcp: AtomicBool,
    /// One of Mooncake's NVLink transports is installed.
    pub has_nvlink: AtomicBool,
    pub metrics_port: OnceLock<u16>,
    /// Why auto-discovery did not install RDMA, unless the host simply has no device.
    pub rdma_obstacle: OnceLock<String>,
    /// Auto-discovery chose TCP, because no port was up.
    pub began_on_tcp: AtomicBool,
    /// Of any dial.
    pub last_attempt: AtomicU64,
    /// Has a clone for each extra lane that is being dialled.
    pub lane_dials: Arc<()>,
    pub isolation: Arc<Isolation>,
    has_met_other_version: AtomicBool,
}

pub fn cannot_start(why: std::io::Error) -> Error {
    error!(Internal, "cannot start the engine: {why}; check `ulimit -n` and `ulimit -u`")
}

impl Context {
    pub fn rdma(&self) -> Option<&Rdma> {
        self.links.rdma.get().filter(|rdma| rdma.has_nic())
    }

    /// Of those in the metadata. It never falls.
    pub fn nic_count(&self) -> u64 {
        self.rdma().map_or(0, |rdma| rdma.listing().1.len() as u64)
    }

    pub fn for_rails(&self) -> rail::Context {
        let Self { own, settings, staging, counters, links, runtime, .. } = self;
        rail::Context {
            announce_close: links.announcer(runtime.clone()),
            own: own.clone(),
            settings: settings.clone(),
            staging: staging.clone(),
            counters: counters.clone(),
        }
    }

    pub fn has_transport(&self) -> bool {
        self.notes.has_tcp.load(Relaxed) || self.rdma().is_some()
    }

    /// Whether both take shared memory, and are on one host.
    pub fn shares_host_with(&self, peer: &SegmentMetadata) -> bool {
        self.host.is_some() && peer.weir.as_ref().is_some_and(|weir| weir.host == self.host)
    }

    pub fn wants_nvlink(&self) -> bool {
        self.settings.intranode_nvlink || self.notes.has_nvlink.load(Relaxed)
    }

    /// Whether the peer gets shared memory even beside RDMA, so that GPUs can take a ring.
    pub fn prefers_shm_to(&self, peer: &SegmentMetadata) -> bool {
        self.wants_nvlink() && self.shares_host_with(peer)
    }

    /// Whether a peer on this host is known to be in another network namespace.
    pub fn is_apart_from(&self, peer: &SegmentMetadata) -> bool {
        self.network.as_ref().zip(peer.weir_network.as_ref()).is_some_and(|(own, theirs)| own != theirs)
    }

    pub fn rpc_port(&self) -> u16 {
        self.address.port.expect("the port is bound")
    }

    pub fn has_room_for_lanes(&self) -> bool {
        let dials = Arc::strong_count(&self.notes.lane_dials) - 1;
        self.counters.get(Counter::StreamConnections) as usize + dials
            < STREAMS_MAX.min(sys::open_files_max() / 4)
    }

    /// An engine that speaks another version of the stream is taken for stock Mooncake.
    /// Fails if even that cannot work. `peer` describes a caller, or an engine that this one has looked up.
    pub fn check_version(&self, peer: &SegmentMetadata) -> Result<()> {
        let Some(theirs) = peer.other_version() else { return Ok(()) };
        let (own, name) = (&self.own.name, &peer.name);
        let differ =
            format!("{own} has version {VERSION} of the Weir stream, and {name:.512} has version {theirs}");
        // The key does not cover Mooncake's data port.
        if self.settings.key.is_some() {
            return Err(error!(Denied, "{differ}; engines with WEIR_KEY_FILE must be upgraded together"));
        }
        if !self.notes.has_met_other_version.swap(true, Relaxed) {
            log::warn!(
                "{differ}, so each treats the other as stock Mooncake: transfers are slower, and a failed write may \
                 still land. Upgrade them all to one release (logged once)"
            );
        }
        Ok(())
    }
}
