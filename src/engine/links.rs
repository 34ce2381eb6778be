//! The engine's workers, and what must reach all of them.

use std::io;
use std::sync::{Arc, OnceLock, RwLock};

use crate::base::error::Error;
use crate::base::runtime::destroyed;
use crate::base::settings::Settings;
use crate::base::sync::read;
use crate::link::local::Local;
use crate::link::rdma::Rdma;
use crate::link::stream::initiator::Initiator;
use crate::link::stream::target::{Served, Target};
use crate::link::transfer::Selection;
use crate::link::worker::{Driven, Worker};

/// Stream workers in each direction: one for this many cores, up to the limit.
const CORES_PER_WORKER: usize = 8;
const WORKERS_MAX: usize = 4;

pub struct Links {
    pub local: Arc<Worker<Local>>,
    initiators: Vec<Arc<Worker<Initiator>>>,
    pub targets: Vec<Arc<Worker<Target>>>,
    pub rdma: OnceLock<Rdma>,
    /// Written while jobs move from one worker to another, where `withdraw` would miss them.
    pub moving: RwLock<()>,
}

impl Links {
    pub fn start(served: &Served, settings: &Settings) -> io::Result<Self> {
        let local = Worker::start("weir-local", Local::new(served.regions.clone(), served.counters.clone()))?;
        let mut links = Self {
            local,
            initiators: Vec::new(),
            targets: Vec::new(),
            rdma: OnceLock::new(),
            moving: RwLock::new(()),
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..(cores / CORES_PER_WORKER).clamp(1, WORKERS_MAX) {
            links.initiators.push(Worker::start(
                "weir-initiator",
                Initiator::new(settings.patience, served.counters.clone())?,
            )?);
            links.targets.push(Worker::start("weir-target", Target::new(served.clone())?)?);
        }
        Ok(links)
    }

    pub fn initiator(&self, peer: u64) -> &Arc<Worker<Initiator>> {
        &self.initiators[peer as usize % self.initiators.len()]
    }

    /// All connections from one engine meet in one worker, so that a new one can close the old.
    pub fn target(&self, identity: crate::wire::Identity) -> &Worker<Target> {
        &self.targets[identity.0 as usize % self.targets.len()]
    }

    fn workers(&self) -> impl Iterator<Item = &dyn Driven> {
        let initiators = self.initiators.iter().map(|worker| &**worker as &dyn Driven);
        let targets = self.targets.iter().map(|worker| &**worker as &dyn Driven);
        let rails = self.rdma.get().into_iter().flat_map(Rdma::workers);
        initiators.chain(targets).chain(rails).chain([&*self.local as &dyn Driven])
    }

    /// On return the selected work has ended, and no link touches its memory.
    pub fn withdraw(&self, selection: Selection, why: &Error) {
        let _still = read(&self.moving);
        self.workers().for_each(|worker| worker.withdraw(selection, why));
    }

    pub fn stop(&self, why: &Error) {
        self.workers().for_each(|worker| worker.stop(why));
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.stop(&destroyed());
    }
}
