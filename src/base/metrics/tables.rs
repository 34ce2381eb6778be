//! An engine's meters by link and by peer.
//!
//! The tables are locked only to find a meter for the first time, and to list them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::links::{LinkKind, LinkMetrics};
use super::peers::{PeerMeters, PeerTable};
use crate::base::sync::lock;

type LinkKey = (Option<LinkKind>, Option<String>);

#[derive(Default)]
pub struct Metrics {
    links: Mutex<BTreeMap<LinkKey, Arc<LinkMetrics>>>,
    peers: Mutex<PeerTable>,
}

impl Metrics {
    pub fn link_metrics(&self, link: Option<LinkKind>, nic: Option<&str>) -> Arc<LinkMetrics> {
        let nic = nic.map(str::to_owned);
        let fresh = || Arc::new(LinkMetrics::new(link, nic.clone()));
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
