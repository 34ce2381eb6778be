//! The Rust API that the faces convert to: registration, peers, batches, notices and the fence.
//!
//! Lock order: a peer, then one worker, then a peer's events, a batch or the region table.

mod announcing;
mod asking;
mod batch;
mod batch_table;
mod batches;
mod choice;
mod context;
mod default_stream;
mod describing;
mod description;
mod dial;
mod driver;
mod fence;
mod flushing;
mod held;
mod inbox;
mod layout;
mod lengths;
mod links;
mod metrics;
mod metrics_port;
#[cfg(test)]
mod models;
mod nic_watch;
mod notices;
mod ordering;
mod peers;
mod pieces;
mod plan;
mod ports;
mod presence;
mod publication;
mod registrar;
mod report;
mod server;
mod subnets;
mod transports;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

pub use batch::{BATCH_TASKS_MAX, Batch, TaskState, batches_freed};
pub use context::cannot_start;
pub use layout::Layout;
pub use notices::check_notice_size;
pub use pieces::{Layer, Pieces, Pool, Strided};
pub use plan::{Call, Request, Span, Spans};
pub use transports::find_nics;

use crate::base::counters::Counters;
use crate::base::error::Result;
use crate::base::metrics::Report;
use crate::base::runtime::{Runtime, destroyed};
use crate::base::settings::Settings;
use crate::base::sync::{self, lock};
use crate::base::{logging, sys};
use crate::directory::Directory;
use crate::directory::owner::{Claim, Owner};
use crate::link::gpu_ring::GpuRings;
use crate::link::own::Own;
use crate::link::stream::target::Served;
use crate::memory::{Locator, RegionTable, Staging};
use crate::wire::Notice;
use batch::BatchContext;
use batches::Batches;
use context::{Context, Notes};
use inbox::Inbox;
use layout::Layouts;
use links::Links;
use metrics::NicLoad;
use metrics_port::MetricsPort;
use ordering::Ordering;
use peers::{Peers, trimmed};
use ports::Ports;
use presence::Presences;
use publication::Publication;
use registrar::Registrar;
use transports::Transports;

/// Its threads run until [`Engine::destroy`].
pub struct Engine {
    pub registrar: Arc<Registrar>,
    pub transports: Transports,
    pub peers: Arc<Peers>,
    pub batches: Arc<Batches>,
    pub ordering: Arc<Ordering>,
    pub layouts: Layouts,
    pub publication: Arc<Publication>,
    context: Arc<Context>,
    metrics_port: OnceLock<MetricsPort>,
    card: Mutex<Option<sys::MemoryFile>>,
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
        subnets::admit_advertised(&directory, &runtime, &address);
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
            staging: Staging::new(settings.staging_bytes, &counters),
            inbox: inbox.clone(),
            counters: counters.clone(),
        };
        served.staging.marks.heed_default_streams(settings.waits_for_default_stream);
        // Before the links take their files, so that an engine that is short of them does not start without it.
        let host = same_host.is_some().then(sys::host_id);
        let links = Arc::new(Links::new(&served, &settings).map_err(cannot_start)?);
        // Its work comes straight from callers, and never past the control thread.
        links.local.of(0).start()?;
        links.keep_near(&address.host);
        let (notes, control) = (Notes::default(), runtime.clone());
        notes.has_tcp.store(settings.force_tcp, std::sync::atomic::Ordering::Relaxed);
        let engine = Self::around(Arc::new(Context {
            presences: Presences::new(links.clone(), runtime.clone()),
            batches: BatchContext::new(counters.clone(), move |task| control.spawn(task)),
            locator: Locator::new(settings.timeout),
            started: Instant::now(),
            staging: served.staging,
            gpu_rings: GpuRings::new(settings.gpu_ring, regions.clone(), counters.clone()),
            own,
            address,
            data_port,
            network: host.as_ref().and_then(|_| sys::network_namespace()),
            host,
            settings,
            counters,
            runtime,
            directory,
            regions,
            links,
            inbox,
            notes,
        }));
        server::serve(&engine.context, rpc, data, same_host);
        engine.show(claim).inspect_err(|_| engine.destroy())?;
        Ok(engine)
    }

    fn around(context: Arc<Context>) -> Arc<Self> {
        let (publication, peers) = (Arc::<Publication>::default(), Arc::new(Peers::new(context.clone())));
        let registrar = Arc::new(Registrar::new(context.clone(), publication.clone()));
        let batches = Arc::new(Batches::new(context.clone(), peers.clone()));
        Arc::new(Self {
            transports: Transports {
                context: context.clone(),
                registrar: registrar.clone(),
                peers: peers.clone(),
                publication: publication.clone(),
            },
            ordering: Ordering::new(context.clone(), batches.clone()),
            batches,
            layouts: Layouts::new(context.clone()),
            registrar,
            peers,
            publication,
            context,
            metrics_port: OnceLock::new(),
            card: Mutex::default(),
        })
    }

    /// To operators, and in the metadata store.
    fn show(&self, claim: Option<Claim>) -> Result<()> {
        metrics::start_log(&self.context);
        MetricsPort::open(&self.context)?.map(|port| self.metrics_port.set(port));
        claim.map(|claim| self.publication.start(self.context.clone(), claim)).transpose()?;
        *lock(&self.card) = announcing::announce(&self.context);
        Ok(())
    }

    /// Fails all work and fences every region. Only a look-up that is under way outlives it.
    pub fn destroy(&self) {
        self.registrar.destroy(|| {
            lock(&self.card).take();
            self.context.runtime.stop();
            self.metrics_port.get().into_iter().for_each(MetricsPort::stop);
            self.context.links.stop(&destroyed());
            self.context.gpu_rings.iter().for_each(|rings| rings.stop());
            self.batches.clear();
            self.layouts.clear();
        });
        self.publication.stop();
    }

    /// The name that peers open.
    pub fn name(&self) -> &str {
        &self.context.own.name
    }

    /// The advertised host and the RPC port. With `P2PHANDSHAKE` this is the name.
    pub fn address(&self) -> String {
        self.context.address.to_string()
    }

    pub fn counters(&self) -> &Counters {
        &self.context.counters
    }

    /// How long a peer may make no progress.
    pub fn timeout(&self) -> Duration {
        self.context.settings.timeout
    }

    pub fn take_notices(&self) -> Vec<Notice> {
        let (context, notices) = (&self.context, self.context.inbox.take_all());
        // A notice is how this engine hears that a NIC has written to it.
        if !notices.is_empty() && context.locator.has_met_gpu() && context.rdma().is_some() {
            context.locator.flush_nic_writes().unwrap_or_else(|why| logging::warn_once(&why.to_string()));
        }
        notices
    }

    pub fn fence(&self, name: &str) -> Result<()> {
        fence::fence(&self.context, &self.peers, name)
    }

    /// Takes this engine's metadata out of the store, or forgets a peer.
    pub fn remove_metadata(&self, name: &str) -> Result<()> {
        let hidden = (trimmed(name) == self.name()).then(|| self.publication.hide()).flatten();
        hidden.unwrap_or_else(|| self.peers.remove_segment(name))
    }

    pub fn metrics(&self) -> Report {
        metrics::report(&self.context)
    }

    pub fn nic_loads(&self) -> Vec<NicLoad> {
        metrics::nic_loads(&self.context)
    }

    pub fn links_as_json(&self) -> String {
        report::links_as_json(&self.context)
    }

    pub fn links_as_text(&self) -> String {
        report::links_as_text(&self.context)
    }
}
