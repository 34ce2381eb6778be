//! Figures for each link, NIC and peer. `flow` writes them, so every link has them.
//!
//! The tables here are locked only to find a meter for the first time, and to list them.

mod figures;
mod meter;
mod peers;
mod prometheus;
mod report;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

pub use figures::{Figures, Latency};
pub use meter::{LATENCY_BOUNDS, Meter, latency_bound};
use peers::PeerTable;
pub use peers::{Choice, PeerMeters};
pub use report::{Chosen, NicReport, PeerReport, Report};

use super::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkKind {
    Rdma,
    Tcp,
    Shm,
    Local,
    MooncakeTcp,
}

impl LinkKind {
    pub const ALL: [Self; 5] = [Self::Rdma, Self::Tcp, Self::Shm, Self::Local, Self::MooncakeTcp];

    pub fn name(self) -> &'static str {
        ["rdma", "tcp", "shm", "local", "mooncake_tcp"][self as usize]
    }
}

/// What carries work: a link, or one NIC of it.
#[derive(Default)]
pub struct Conduit {
    /// `None` for work that has found no link yet.
    pub link: Option<LinkKind>,
    pub nic: Option<String>,
    pub meter: Meter,
}

type ConduitKey = (Option<LinkKind>, Option<String>);

#[derive(Default)]
pub struct Metrics {
    conduits: Mutex<BTreeMap<ConduitKey, Arc<Conduit>>>,
    peers: Mutex<PeerTable>,
}

impl Metrics {
    pub fn conduit(&self, link: Option<LinkKind>, nic: Option<&str>) -> Arc<Conduit> {
        let nic = nic.map(str::to_owned);
        let fresh = || Arc::new(Conduit { link, nic: nic.clone(), meter: Meter::default() });
        lock(&self.conduits).entry((link, nic.clone())).or_insert_with(fresh).clone()
    }

    pub fn conduits(&self) -> Vec<Arc<Conduit>> {
        lock(&self.conduits).values().cloned().collect()
    }

    pub fn peer(&self, name: &str) -> Arc<PeerMeters> {
        lock(&self.peers).get_or_add(name)
    }

    /// In the order of their names.
    pub fn peers(&self) -> Vec<(Arc<str>, Arc<PeerMeters>)> {
        lock(&self.peers).all()
    }
}
