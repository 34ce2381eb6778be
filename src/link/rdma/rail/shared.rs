//! What the paths of one rail share: its completion queue, its credits and its blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::cq::Cq;
use super::errand::{Announcer, Runner};
use super::waits::Waits;
use crate::base::counters::Counters;
use crate::base::sync::lock;
use crate::flow::{Burst, Flow, Outcome, PathId, Verifying};
use crate::link::job::Job;
use crate::link::own::Own;
use crate::link::rdma::bounce::BouncePool;
use crate::link::rdma::chain::Chain;
use crate::link::rdma::leases::Leases;
use crate::link::rdma::nic::Completion;
use crate::link::seal::Unsealed;

/// As many as one path has out.
const SPARE_CHAINS_MAX: usize = 16;

pub struct Shared {
    pub cq: Cq,
    /// Writes that wait for a device to fill their block, and reads that wait for it to empty theirs.
    // Before `flow`, so that a copy ends before its job does.
    pub copying: Vec<(PathId, Burst, Chain)>,
    pub leases: Leases,
    pub flow: Flow<Job>,
    pub unsealed: Unsealed<PathId>,
    pub pool: BouncePool,
    pub own: Arc<Own>,
    pub counters: Counters,
    pub run_errand: Runner,
    /// Has the engine look at the NIC.
    pub raise_doubt: Box<dyn Fn() + Send>,
    pub announce_close: Announcer,
    pub waits: Waits,
    /// The NIC's place among the engine's.
    pub index: usize,
    pub slice_max_bytes: u32,
    pub books: Books,
}

/// Which paths need what, so that a turn costs nothing for the others.
#[derive(Default)]
pub struct Books {
    /// The last path id or attempt given out.
    serial: u64,
    /// The path of each live endpoint, by attempt.
    pub attempts: BTreeMap<u64, PathId>,
    /// With a job that is held until a block comes free, or until a chain of its own is retired, which may be
    /// on another rail.
    pub awaiting_room: BTreeSet<PathId>,
    /// Whose endpoint has failed and is yet to be closed.
    pub broken: BTreeSet<PathId>,
    /// Whose endpoint is being closed, and by when it will be.
    pub flushing: BTreeMap<PathId, Instant>,
    /// That want a probe, or have one out.
    pub probing: BTreeSet<PathId>,
    /// Probes of paths that are down take turns with data, or they could hold every credit for good.
    pub is_datas_turn: bool,
    /// Whose queue pairs a fence or a registration waits to see destroyed.
    pub cut_off: BTreeSet<PathId>,
    /// Whose handshakes may no longer have to wait for the NIC.
    pub resumable: BTreeSet<PathId>,
    /// No path can count as silent before this.
    pub watch_due: Option<Instant>,
    /// Retired and empty, so that the next ones need no allocation.
    pub spare_chains: Vec<Chain>,
    /// Room for one poll.
    pub completions: Vec<Completion>,
}

impl Books {
    /// Each NIC counts from a number of its own, so that an attempt names one endpoint of the engine.
    pub fn of_nic(index: usize) -> Self {
        Self { serial: u64::from(index as u8) << 32, ..Self::default() }
    }
}

impl Shared {
    pub fn now(&self) -> Instant {
        self.cq.nic.now()
    }

    pub fn next_serial(&mut self) -> u64 {
        self.books.serial += 1;
        self.books.serial
    }

    pub fn watch_by(&mut self, due: Instant) {
        self.books.watch_due = Some(self.books.watch_due.map_or(due, |other| other.min(due)));
    }

    /// A NIC acknowledges a write before it is in memory. A notice or a check, which take the stream, could overtake it.
    pub fn must_be_in_memory(&self, burst: &Burst) -> bool {
        let job = self.flow.job(burst);
        job.job.outcomes.has_notice() || job.verifying() == Verifying::On
    }

    /// Lets go of a chain's memory.
    pub fn release(&mut self, mut chain: Chain) {
        if !chain.requests.is_empty() || chain.block.is_some() {
            self.release_awaiting();
        }
        chain.clear(&mut self.leases).into_iter().for_each(|block| self.pool.give_back(block));
        if self.books.spare_chains.len() < SPARE_CHAINS_MAX {
            self.books.spare_chains.push(chain);
        }
    }

    pub fn release_awaiting(&mut self) {
        while let Some(path) = self.books.awaiting_room.pop_first() {
            self.flow.release(path);
        }
    }

    pub fn retire(&mut self, now: Instant, burst: Burst, chain: Chain, outcome: impl Fn(usize) -> Outcome) {
        let mut remote_binding = lock(self.flow.job(&burst).job.remote_binding());
        for &(place, claim) in &chain.claims {
            remote_binding
                .release(claim, place < chain.acknowledged || matches!(outcome(place), Outcome::Done));
        }
        drop(remote_binding);
        self.release(chain);
        self.flow.retire(now, burst, outcome);
    }

    /// Stops the chosen chains' device copies, and has their bursts cut again.
    pub fn take_back_copies(&mut self, now: Instant, chosen: impl Fn(PathId, &Job, &Chain) -> bool) {
        let is_chosen =
            |(path, burst, chain): &mut (_, _, _)| chosen(*path, &self.flow.job(burst).job, chain);
        let taken: Vec<_> = self.copying.extract_if(.., is_chosen).collect();
        // From the back, so that the copier does not begin the next while one is waited for.
        taken
            .into_iter()
            .rev()
            .for_each(|(_, burst, chain)| self.retire(now, burst, chain, |_| Outcome::Again));
    }
}
