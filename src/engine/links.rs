//! The engine's workers, and what must reach all of them.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::held::Held;
use crate::base::error::{Error, Result};
use crate::base::runtime::{Runtime, destroyed};
use crate::base::settings::Settings;
use crate::base::sys;
use crate::link::failures::locally_unregistered;
use crate::link::job::{Selection, Withdrawals};
use crate::link::local::Local;
use crate::link::machine::StateMachine;
use crate::link::mooncake_tcp;
use crate::link::rdma::Rdma;
use crate::link::rdma::rail::{Announcer, Rail};
use crate::link::rdma::sysfs::Sysfs;
use crate::link::stream::initiator::Initiator;
use crate::link::stream::target::{Served, Target};
use crate::link::worker::{Driven, Link, Worker};
use crate::memory::Region;
use crate::peer::LinkId;

/// In each direction. A stock peer is served by only one.
const STOCK_WORKERS_MAX: usize = 4;

pub struct Links {
    pub local: Pool<Local>,
    pub initiators: Pool<Initiator>,
    pub targets: Pool<Target>,
    pub stock_initiators: Pool<mooncake_tcp::initiator::Initiator>,
    pub stock_targets: Pool<mooncake_tcp::target::Target>,
    pub rdma: OnceLock<Rdma>,
    pub withdrawals: Arc<Withdrawals>,
    pub held: Arc<Held>,
}

/// Workers of one kind. They stop when it is dropped.
pub struct Pool<M: StateMachine>(Vec<Arc<Worker<M>>>);

impl<M: StateMachine> Pool<M> {
    fn new(name: &'static str, count: usize, make: impl Fn() -> io::Result<M>) -> io::Result<Self> {
        let mut pool = Self(Vec::new());
        for _ in 0..count {
            pool.0.push(Worker::new(name, make()?)?);
        }
        Ok(pool)
    }

    /// The same key always gives the same worker.
    pub fn of(&self, key: u64) -> &Arc<Worker<M>> {
        &self.0[key as usize % self.0.len()]
    }

    pub fn each(&self) -> impl Iterator<Item = &Worker<M>> {
        self.0.iter().map(|worker| &**worker)
    }

    fn keep_on(&self, cpus: &[usize]) {
        self.each().for_each(|worker| worker.keep_on(cpus));
    }

    fn driven(&self) -> impl Iterator<Item = &dyn Driven> {
        self.each().map(|worker| worker as &dyn Driven)
    }
}

impl<M: StateMachine> Drop for Pool<M> {
    fn drop(&mut self) {
        self.each().for_each(|worker| worker.stop(&destroyed()));
    }
}

impl Links {
    /// Starts no thread.
    pub fn new(served: &Served, settings: &Settings) -> io::Result<Self> {
        let (count, stock_count) = (settings.lanes, settings.lanes.min(STOCK_WORKERS_MAX));
        let (regions, counters) = (|| served.regions.clone(), || served.counters.clone());
        let staging = || served.staging.clone();
        Ok(Self {
            local: Pool::new("weir-local", 1, || Local::new(regions(), staging(), counters()))?,
            initiators: Pool::new("weir-initiator", count, || {
                Initiator::new(settings.timeout, staging(), counters())
            })?,
            targets: Pool::new("weir-target", count, || Target::new(served.clone()))?,
            stock_initiators: Pool::new("weir-to-stock", stock_count, || {
                mooncake_tcp::initiator::Initiator::new(settings, staging(), counters())
            })?,
            stock_targets: Pool::new("weir-from-stock", stock_count, || {
                mooncake_tcp::target::Target::new(regions(), staging(), counters())
            })?,
            rdma: OnceLock::new(),
            withdrawals: Arc::default(),
            held: Arc::default(),
        })
    }

    /// Keeps the threads that move TCP's bytes on the NUMA node of the NIC that has this address, if one has.
    pub fn keep_near(&self, host: &str) {
        let (sysfs, Ok(host)) = (Sysfs::default(), host.parse::<IpAddr>()) else { return };
        let interface = sys::interface_addresses().into_iter().find(|own| own.net.addr() == host);
        let Some(node) = interface.and_then(|own| sysfs.node_of_interface(&own.interface)) else { return };
        let cpus = sysfs.cpus_of(node);
        self.initiators.keep_on(&cpus);
        self.targets.keep_on(&cpus);
        self.stock_initiators.keep_on(&cpus);
        self.stock_targets.keep_on(&cpus);
    }

    /// A peer that sends over RDMA has a stream to this engine, and so hears of a close from a target.
    pub fn announcer(self: &Arc<Self>, runtime: Runtime) -> Announcer {
        let links = Arc::downgrade(self);
        Arc::new(move |peer, attempt| {
            let links = links.clone();
            runtime.spawn(async move {
                let announce =
                    move |target: &mut Target| target.announce_close(Instant::now(), peer, attempt);
                links
                    .upgrade()
                    .inspect(|links| links.targets.each().for_each(|target| target.post(announce)));
            });
        })
    }

    fn carriers(&self) -> impl Iterator<Item = &dyn Driven> {
        let rails = self.rdma.get().into_iter().flat_map(Rdma::workers);
        self.initiators.driven().chain(self.stock_initiators.driven()).chain(rails).chain(self.local.driven())
    }

    fn targets(&self) -> impl Iterator<Item = &dyn Driven> {
        self.targets.driven().chain(self.stock_targets.driven())
    }

    pub fn stream(&self, peer: u64, lane: usize) -> &Arc<Worker<Initiator>> {
        self.initiators.of(peer + lane as u64)
    }

    pub fn rail(&self, rail: usize) -> &Arc<Worker<Rail>> {
        &self.rdma.get().expect("a transport is never uninstalled").places.at(rail).rail
    }

    pub fn link(&self, peer: u64, link: LinkId) -> Arc<dyn Link> {
        match link {
            LinkId::Local => self.local.of(0).clone(),
            LinkId::Stream(lane) => self.stream(peer, lane).clone(),
            LinkId::Stock => self.stock_initiators.of(peer).clone(),
            LinkId::Rail(rail) => self.rail(rail).clone(),
        }
    }

    /// For a batch or a peer. On return its work has ended, but for writes that await their seal.
    pub fn withdraw(&self, selection: Selection, why: &Error) {
        self.held.withdraw(selection, why);
        let withdrawal = self.withdrawals.announce(selection, why);
        for (worker, deadline) in withdraw_from(self.carriers(), selection, why) {
            // The caller will reuse its buffer whatever it is told, so a NIC that has hung must be waited for.
            while worker.await_flushes(deadline).is_err() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        withdrawal.await_moves();
    }

    /// On return no link holds a lease on a closed region. A job that is between two links has none, and fails
    /// when it arrives. If a NIC has hung, this fails once all other links have let go.
    pub fn leave_closed_regions(&self, closed: &[Arc<Region>]) -> Result<()> {
        /// So few are looked for one by one, because many others may lie between them.
        const FEW: usize = 8;
        let mut outcome = Ok(());
        for group in closed.chunks(if closed.len() <= FEW { 1 } else { closed.len() }) {
            let generations = || group.iter().map(|region| region.generation);
            let (oldest, newest) = generations().min().zip(generations().max()).unwrap_or_default();
            let selection = Selection::ClosedRegions { oldest, newest };
            self.held.withdraw(selection, &locally_unregistered());
            for (worker, deadline) in
                withdraw_from(self.carriers().chain(self.targets()), selection, &locally_unregistered())
            {
                outcome = outcome.and(worker.await_flushes(deadline));
            }
        }
        outcome
    }

    pub fn stop(&self, why: &Error) {
        self.held.withdraw(Selection::All, why);
        // First on all, so that the waits for their seals overlap.
        self.carriers().for_each(|worker| worker.close(why));
        self.carriers().chain(self.targets()).for_each(|worker| worker.stop(why));
    }
}

/// Begins every flush before it waits for any, so that hung NICs cost the time of one.
/// Gives the flushes to wait for.
fn withdraw_from<'a>(
    workers: impl Iterator<Item = &'a dyn Driven>,
    selection: Selection,
    why: &Error,
) -> Vec<(&'a dyn Driven, Instant)> {
    workers.filter_map(|worker| Some((worker, worker.withdraw(selection, why)?))).collect()
}
