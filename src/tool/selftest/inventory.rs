//! What a host has, for the plan and for a bug ticket. Nothing here may hold a secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::tool::finding::Finding;

#[derive(Default, Serialize, Deserialize)]
pub struct Inventory {
    pub weir: String,
    pub kernel: Option<String>,
    pub architecture: String,
    pub cores: usize,
    /// The names of those that are set. Their values could be passwords.
    pub variables: Vec<String>,
    pub settings: Value,
    /// The RDMA devices that the settings allow.
    pub devices: Vec<String>,
    /// Those of them that open.
    pub nics: Vec<Nic>,
    pub cuda: Cuda,
    /// Why a device is missing, or is poorly set up.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub is_software: bool,
    pub model: Option<String>,
    pub board: Option<String>,
    pub pci_id: Option<String>,
    pub firmware: Option<String>,
    pub driver: Option<String>,
    /// The kernel's own drivers have none.
    pub driver_version: Option<String>,
    /// Its file's name, which ends in the version of rdma-core.
    pub libibverbs: Option<String>,
    pub link_layer: Option<String>,
    pub port: u8,
    pub speed_gbps: f64,
    pub mtu: u32,
    pub gid_index: u8,
    pub gid_type: Option<String>,
    pub numa_node: Option<u32>,
    /// This process may use no CPU of that node.
    pub is_far_from_cpus: bool,
    pub pcie: Option<Pcie>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pcie {
    pub lanes: u32,
    pub gigatransfers: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Cuda {
    /// Such as 13000.
    pub version: Option<i32>,
    pub driver_version: Option<String>,
    pub has_peermem: bool,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Gpu {
    pub model: Option<String>,
    pub pci_address: Option<String>,
    pub numa_node: Option<u32>,
    /// For each NIC, how many steps of their PCI paths the two share, and whether they are on one NUMA node.
    pub closeness: BTreeMap<String, (usize, bool)>,
}

impl Inventory {
    pub fn nic(&self, name: &str) -> Option<&Nic> {
        self.nics.iter().find(|nic| nic.name == name)
    }

    /// The least, for host memory.
    pub fn closeness(&self, gpu: Option<u16>, nic: &str) -> (usize, bool) {
        let gpu = gpu.and_then(|gpu| self.cuda.gpus.get(usize::from(gpu)));
        gpu.and_then(|gpu| gpu.closeness.get(nic).copied()).unwrap_or_default()
    }
}

impl Pcie {
    /// About what is left after the encoding and the packets' headers.
    pub fn gbps(self) -> f64 {
        f64::from(self.lanes) * self.gigatransfers * 0.85
    }
}
