//! Figures for each link, NIC and peer. `flow` writes them, so every link has them.
//!
//! The tables here are locked only to find a meter for the first time, and to list them.

mod figures;
mod life;
mod meter;
mod peers;
mod prometheus;
mod rate;
mod report;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub use figures::Figures;
pub use life::{GONE_PEERS_STAY, PeerState, Tie};
pub use meter::{LATENCY_BOUNDS, Meter, latency_bound};
use peers::PeerTable;
pub use peers::{Choice, Contact, PEERS_MAX, PeerMeters};
use rate::Rate;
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
pub struct LinkMetrics {
    /// `None` for work that has found no link yet.
    pub link: Option<LinkKind>,
    pub nic: Option<String>,
    pub meter: Meter,
    rate: Mutex<Rate>,
}

impl LinkMetrics {
    /// Before a burst takes its credits.
    pub fn note_start(&self, now: Instant) {
        if self.nic.is_some() && self.meter.bytes_in_flight() == 0 {
            lock(&self.rate).resume(now);
        }
    }

    pub fn note_end(&self, now: Instant, moved_bytes: u64) {
        if self.nic.is_some()
            && let Some(rate) = lock(&self.rate).count(now, moved_bytes)
        {
            // 0 would read as not yet measured, and so as the port's full speed.
            self.meter.set_bytes_per_second(rate.max(1));
        }
    }
}

type LinkKey = (Option<LinkKind>, Option<String>);

#[derive(Default)]
pub struct Metrics {
    links: Mutex<BTreeMap<LinkKey, Arc<LinkMetrics>>>,
    peers: Mutex<PeerTable>,
}

impl Metrics {
    pub fn link_metrics(&self, link: Option<LinkKind>, nic: Option<&str>) -> Arc<LinkMetrics> {
        let nic = nic.map(str::to_owned);
        let fresh = || Arc::new(LinkMetrics { link, nic: nic.clone(), ..LinkMetrics::default() });
        lock(&self.links).entry((link, nic.clone())).or_insert_with(fresh).clone()
    }

    pub fn links(&self) -> Vec<Arc<LinkMetrics>> {
        lock(&self.links).values().cloned().collect()
    }

    pub fn peer(&self, name: &str) -> Arc<PeerMeters> {
        lock(&self.peers).get_or_add(name)
    }

    /// In the order of their names. Those that have been gone for a while at `now` leave the table.
    pub fn peers(&self, now: Instant) -> Vec<(Arc<str>, Arc<PeerMeters>)> {
        lock(&self.peers).present(now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_nic_is_rated_only_while_it_works_and_as_slow_if_all_its_work_fails() {
        let (nic, began) =
            (Metrics::default().link_metrics(Some(LinkKind::Rdma), Some("nic")), Instant::now());
        let work = |at, moved_bytes| {
            nic.note_start(began + Duration::from_secs(at));
            nic.note_end(began + Duration::from_secs(at + 1), moved_bytes);
            nic.meter.bytes_per_second()
        };
        assert_eq!([work(0, 0), work(100, 1000)], [Some(1), Some(503)]);
    }
}
