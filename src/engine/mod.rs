//! The Rust API that the C faces convert to: registration, peers, batches, notices and the fence.
//!
//! Lock order: a peer, then its extra lanes, then `Links::moving`, then one worker, then a batch or the region table.

mod announcing;
mod batch;
mod batch_table;
mod choice;
mod describing;
mod descriptions;
mod fence;
mod inbox;
mod links;
mod metrics;
mod metrics_port;
#[cfg(test)]
mod models;
mod notices;
mod overview;
mod peer;
mod ports;
mod registration;
mod report;
mod segments;
mod serving;
mod session;
mod transfers;
mod versions;
mod waiting;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, RwLock, Weak};
use std::time::{Duration, Instant};

pub use batch::{BATCH_TASKS_MAX, Batch, TaskState};
pub use notices::check_notice_size;
pub use overview::find_nics;
pub use transfers::{Call, Request, Span, Spans};

use crate::base::counters::Counters;
use crate::base::error::{Error, Result, error};
use crate::base::name::Name;
use crate::base::runtime::{Runtime, destroyed};
use crate::base::settings::Settings;
use crate::base::sync::{self, write};
use crate::base::{logging, sys};
use crate::directory::Directory;
use crate::directory::owner::{Claim, Owner};
use crate::directory::publisher::Publisher;
use crate::link::own::Own;
use crate::link::stream::target::Served;
use crate::memory::{Locator, RegionTable, Staging};
use batch_table::BatchTable;
use inbox::Inbox;
use links::Links;
use metrics_port::MetricsPort;
use ports::Ports;
use segments::PeerTable;
use serving::Presences;

/// Its threads hold it too, so it lives until [`Engine::destroy`].
pub struct Engine {
    own: Arc<Own>,
    /// Where the RPC port is, as advertised.
    address: Name,
    data_port: u16,
    publisher: OnceLock<Publisher>,
    /// The host's id, if shared-memory connections are taken.
    host: Option<String>,
    settings: Settings,
    counters: Counters,
    runtime: Runtime,
    directory: Arc<Directory>,
    regions: Arc<RegionTable>,
    locator: Locator,
    staging: Arc<Staging>,
    /// Read to change the regions; written to pin or fence them all. True once destroyed.
    registration: RwLock<bool>,
    links: Links,
    tcp_installed: AtomicBool,
    peers: RwLock<PeerTable>,
    presences: Mutex<Presences>,
    batches: BatchTable,
    /// By id, the batches with a failure that waits for its seal.
    withholding: Mutex<BTreeMap<u64, Weak<Batch>>>,
    inbox: Arc<Inbox>,
    last_attempt: AtomicU64,
    /// Has a clone for each extra lane that is being dialled.
    lane_dials: Arc<()>,
    started: Instant,
    metrics_port: OnceLock<MetricsPort>,
    card: Mutex<Option<sys::MemoryFile>>,
    /// Why auto-discovery did not install RDMA, unless the host simply has no device.
    rdma_obstacle: OnceLock<String>,
    other_version_logged: Once,
}

pub fn cannot_start(why: std::io::Error) -> Error {
    error!(Internal, "cannot start the engine: {why}; check `ulimit -n` and `ulimit -u`")
}

impl Engine {
    /// Starts an engine with no transport installed, unless `MC_FORCE_TCP` is set. It serves Weir peers at once.
    pub fn create(metadata: &str, name: &str, settings: Settings) -> Result<Arc<Self>> {
        logging::start();
        let directory = Arc::new(Directory::new(metadata, &settings)?);
        directory.check_name(name.trim())?;
        let runtime = Runtime::start().map_err(cannot_start)?;
        Self::assemble(name.trim(), directory, runtime.clone(), settings).inspect_err(|_| runtime.stop())
    }

    fn assemble(
        name: &str,
        directory: Arc<Directory>,
        runtime: Runtime,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let identity = Own::new_identity();
        let claim = directory.registry.clone().map(|registry| Claim {
            directory: directory.clone(),
            registry,
            runtime: runtime.clone(),
            name: name.to_owned(),
            identity,
        });
        let Ports { address, rpc, data, data_port } =
            match claim.as_ref().map(|claim| claim.owner(None)).transpose()? {
                Some(Owner::Dead(earlier)) => Ports::with_store(name, earlier, &settings)?,
                Some(Owner::Nobody | Owner::This) => Ports::with_store(name, None, &settings)?,
                None => Ports::without_store(name, &settings)?,
            };
        let own =
            Arc::new(Own::new(if claim.is_some() { name.to_owned() } else { address.to_string() }, identity));
        // A process on this host may call from any of the host's addresses.
        let is_host_allowed = || sys::host_addresses(|_| true).into_iter().any(|own| directory.allows(own));
        let shares_memory = settings.same_host && (settings.allow.is_none() || is_host_allowed());
        let same_host = shares_memory.then(|| crate::link::shm::listen(own.identity)).and_then(|listener| {
            listener
                .inspect_err(|why| {
                    log::warn!("peers on this host will use TCP: cannot listen for them: {why}")
                })
                .ok()
        });

        let (counters, regions) = (Counters::default(), Arc::<RegionTable>::default());
        let inbox = Arc::new(Inbox::new(counters.clone()));
        let served = Served {
            own: own.clone(),
            regions: regions.clone(),
            staging: Staging::new(settings.staging_bytes, &counters),
            inbox: inbox.clone(),
            counters: counters.clone(),
        };
        // Before the links take their files, so that an engine that is short of them does not start without it.
        let host = same_host.is_some().then(sys::host_id);
        let links = Links::new(&served, &settings).map_err(cannot_start)?;
        // Its work comes straight from callers, and never past the control thread.
        links.local.of(0).start()?;
        links.keep_near(&address.host);
        let engine = Arc::new(Self {
            peers: RwLock::new(PeerTable::new(&own.name, &links)),
            own,
            host,
            address,
            data_port,
            publisher: OnceLock::new(),
            runtime,
            directory,
            regions,
            locator: Locator::new(settings.timeout),
            staging: served.staging,
            registration: RwLock::new(false),
            links,
            tcp_installed: AtomicBool::new(settings.force_tcp),
            presences: Mutex::default(),
            batches: BatchTable::default(),
            withholding: Mutex::default(),
            inbox,
            last_attempt: AtomicU64::new(0),
            lane_dials: Arc::default(),
            started: Instant::now(),
            metrics_port: OnceLock::new(),
            card: Mutex::default(),
            rdma_obstacle: OnceLock::new(),
            other_version_logged: Once::new(),
            settings,
            counters,
        });
        engine.serve(rpc, data, same_host);
        engine.start_metrics_log();
        engine.open_metrics_port().inspect_err(|_| engine.destroy())?;
        claim.map(|claim| engine.publish(claim)).transpose().inspect_err(|_| engine.destroy())?;
        engine.announce();
        Ok(engine)
    }

    /// Fails all work and fences every region. Only a look-up that is under way outlives it.
    pub fn destroy(&self) {
        let mut is_destroyed = write(&self.registration);
        *is_destroyed = true;
        sync::lock(&self.card).take();
        self.runtime.stop();
        self.metrics_port.get().into_iter().for_each(MetricsPort::stop);
        self.links.stop(&destroyed());
        let regions: Vec<_> =
            self.regions.snapshot().iter().filter_map(|region| self.regions.remove(region.start())).collect();
        self.release(&regions).unwrap_or_else(|why| log::error!("{why}"));
        self.batches.clear();
        self.staging.stop();
        self.locator.clear();
        drop(is_destroyed);
        self.publisher.get().into_iter().for_each(Publisher::stop);
    }

    /// The name that peers open.
    pub fn name(&self) -> &str {
        &self.own.name
    }

    /// The advertised host and the RPC port. With `P2PHANDSHAKE` this is the name.
    pub fn address(&self) -> String {
        self.address.to_string()
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// How long a peer may make no progress.
    pub fn timeout(&self) -> Duration {
        self.settings.timeout
    }

    fn has_transport(&self) -> bool {
        self.tcp_installed.load(Ordering::Relaxed) || self.links.rdma.get().is_some()
    }
}
