//! The Rust API that the C faces convert to: registration, peers, batches, notices and the fence.
//!
//! Lock order: a peer, then `Links::moving`, then one worker, then a batch or the region table.

mod batch;
mod inbox;
mod links;
mod notices;
mod peer;
mod registration;
mod report;
mod segments;
mod serving;
mod session;
mod transfers;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock};

pub use batch::{BATCH_TASKS_MAX, TaskState};
pub use segments::LOCAL_SEGMENT;
pub use transfers::{Request, Span, Spans};

use crate::base::counters::Counters;
use crate::base::error::{Result, error};
use crate::base::name::Name;
use crate::base::runtime::{Runtime, destroyed};
use crate::base::settings::Settings;
use crate::base::sync::write;
use crate::base::{logging, sys};
use crate::directory::{Directory, server};
use crate::link::own::Own;
use crate::link::stream::target::Served;
use crate::memory::RegionTable;
use batch::BatchTable;
use inbox::Inbox;
use links::Links;
use segments::PeerTable;
use serving::Presences;

/// Its threads hold it too, so it lives until [`Engine::destroy`].
pub struct Engine {
    own: Arc<Own>,
    /// The host's id, if shared-memory connections are taken.
    host: Option<String>,
    settings: Settings,
    counters: Counters,
    runtime: Runtime,
    directory: Arc<Directory>,
    regions: Arc<RegionTable>,
    /// Read to change the regions; written to pin or fence them all. True once destroyed.
    registration: RwLock<bool>,
    links: Links,
    tcp_installed: AtomicBool,
    peers: RwLock<PeerTable>,
    presences: Mutex<Presences>,
    batches: BatchTable,
    inbox: Arc<Inbox>,
    last_attempt: AtomicU64,
}

impl Engine {
    /// Starts an engine with no transport installed, unless `MC_FORCE_TCP` is set. It serves Weir peers at once.
    pub fn create(metadata: &str, name: &str, settings: Settings) -> Result<Arc<Self>> {
        logging::start();
        let directory = Arc::new(Directory::new(metadata, &settings)?);
        let mut name = Name::parse(name.trim())?;
        let (listener, port) = server::listen(&name, &settings)?;
        name.port = Some(port);
        let own = Arc::new(Own::new(name.to_string()));
        let same_host =
            settings.same_host.then(|| crate::link::shm::listen(own.identity)).and_then(|listener| {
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
            inbox: inbox.clone(),
            counters: counters.clone(),
        };
        let cannot_start =
            |why| error!(Internal, "cannot start the engine: {why}; check `ulimit -n` and `ulimit -u`");
        let links = Links::start(&served, &settings).map_err(cannot_start)?;
        let engine = Arc::new(Self {
            peers: RwLock::new(PeerTable::new(&own.name, &links)),
            own,
            host: same_host.is_some().then(sys::host_id),
            runtime: Runtime::start().map_err(cannot_start)?,
            directory,
            regions,
            registration: RwLock::new(false),
            links,
            tcp_installed: AtomicBool::new(settings.force_tcp),
            presences: Mutex::default(),
            batches: BatchTable::default(),
            inbox,
            last_attempt: AtomicU64::new(0),
            settings,
            counters,
        });
        engine.serve(listener, same_host);
        Ok(engine)
    }

    /// Fails all work and fences every region. On return no thread of the engine runs.
    pub fn destroy(&self) {
        let mut is_destroyed = write(&self.registration);
        *is_destroyed = true;
        self.runtime.stop();
        self.links.stop(&destroyed());
        for region in self.regions.snapshot() {
            self.regions.remove(region.start());
            self.release(&region);
        }
        self.batches.clear();
    }

    /// The name that peers open.
    pub fn name(&self) -> &str {
        &self.own.name
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    fn has_transport(&self) -> bool {
        self.tcp_installed.load(Ordering::Relaxed) || self.links.rdma.get().is_some()
    }
}
