//! Which rows two hosts have. On one host, both are the same.

use super::inventory::Inventory;
use super::messages::{BUFFER_MAX_BYTES, Place};
use super::row::Row;
use crate::tool::link::Link;

#[derive(Clone, Copy)]
pub struct Hosts<'run> {
    pub here: &'run Inventory,
    pub there: &'run Inventory,
}

fn on(nic: &str, gpu: Option<u16>) -> Place {
    Place { nics: vec![nic.into()], gpu }
}

impl Hosts<'_> {
    pub fn are_one(self) -> bool {
        std::ptr::eq(self.here, self.there)
    }

    /// Namesakes come first. On one host each pair comes once, because a row moves bytes both ways.
    pub fn nic_pairs(self) -> Vec<Row> {
        let (here, there) = (&self.here.nics, &self.there.nics);
        let pairs = (0..there.len())
            .flat_map(|shift| (0..here.len()).map(move |near| (near, (near + shift) % there.len())));
        let pairs = pairs
            .filter(|(near, far)| !self.are_one() || near <= far)
            .map(|(near, far)| (&here[near].name, &there[far].name));
        let mut pairs = Vec::from_iter(pairs);
        pairs.sort_by_key(|(near, far)| near != far);
        pairs.into_iter().map(|(near, far)| Row::new(Link::Rdma, on(near, None), on(far, None))).collect()
    }

    pub fn gpu_count(self) -> usize {
        self.here.cuda.gpus.len().max(self.there.cuda.gpus.len())
    }

    /// Each GPU of both hosts, on the nearest of the `connected` pairs, or on `otherwise` if there is none.
    pub fn gpus(self, connected: &[(&str, &str)], otherwise: Option<Link>) -> Vec<Row> {
        let mut uses = vec![0; connected.len()];
        let row = |index: usize| {
            let [near, far] = [self.here, self.there]
                .map(|host| index.checked_rem(host.cuda.gpus.len()).map(|gpu| gpu as u16));
            let merit = |&pair: &usize| {
                let ((here, there), fresh) = (connected[pair], std::cmp::Reverse((uses[pair], pair)));
                let (ours, theirs) = (self.here.closeness(near, here), self.there.closeness(far, there));
                (ours.0 + theirs.0, u8::from(ours.1) + u8::from(theirs.1), here == there, fresh)
            };
            let Some(best) = (0..connected.len()).max_by_key(merit) else {
                let [here, there] = [near, far].map(|gpu| Place { nics: Vec::new(), gpu });
                return Some(Row::new(otherwise?, here, there));
            };
            uses[best] += 1;
            Some(Row::new(Link::Rdma, on(connected[best].0, near), on(connected[best].1, far)))
        };
        (0..self.gpu_count()).filter_map(row).collect()
    }

    pub fn has_software_nic(self, row: &Row) -> bool {
        let sides = [(self.here, &row.here), (self.there, &row.there)];
        sides.iter().any(|(host, side)| {
            side.place.nics.iter().filter_map(|nic| host.nic(nic)).any(|nic| nic.is_software)
        })
    }

    /// A hardware NIC gets more than its caches hold. A short run and a slow link get less.
    pub fn buffer_bytes(self, row: &Row, seconds: u64) -> usize {
        let bytes = ((seconds.max(2) as usize) << 20).next_power_of_two().min(BUFFER_MAX_BYTES);
        match row.link {
            Link::Rdma if self.has_software_nic(row) => bytes / 8,
            Link::Rdma => bytes,
            Link::Tcp | Link::Shm => bytes.min(16 << 20),
        }
    }
}

/// Engines that spread their work over all the NICs of the `connected` pairs, as a server's do.
pub fn all_nics(connected: &[(&str, &str)]) -> Option<Row> {
    let (here, there): (Vec<_>, Vec<_>) = connected.iter().copied().unzip();
    let [here, there] = [here, there].map(|mut nics| {
        nics.sort_unstable();
        nics.dedup();
        Place { nics: nics.into_iter().map(String::from).collect(), gpu: None }
    });
    (connected.len() > 1).then(|| Row::new(Link::Rdma, here, there))
}
