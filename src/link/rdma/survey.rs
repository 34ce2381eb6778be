//! Which NICs are near which memory, in the form that Mooncake's discovery gives.

use super::verbs;
use crate::base::error::{Error, Result, error};
use crate::base::settings::RdmaSettings;
use crate::wire::topology::{Choice, Topology};

pub struct Survey {
    pub topology: Topology,
    /// The first reason why a NIC is missing from it.
    failure: Option<Error>,
}

impl Survey {
    /// Fails if there is no NIC in it, because a topology that names none would take them all.
    pub fn usable(self) -> Result<Topology> {
        if self.topology.devices().is_empty() {
            let none =
                "there is no such RDMA device; check `ibv_devices`, the device names and MC_TE_FILTERS";
            return Err(self.failure.unwrap_or_else(|| error!(Device, "{none}")));
        }
        Ok(self.topology)
    }
}

/// Takes the devices that can be opened and that both `names` and `MC_TE_FILTERS` allow.
pub fn survey(names: &[&str], settings: &RdmaSettings) -> Survey {
    fn allows(filter: &[impl AsRef<str>], name: &str) -> bool {
        filter.is_empty() || filter.iter().any(|allowed| allowed.as_ref().eq_ignore_ascii_case(name))
    }
    let (present, mut failure) =
        verbs::device_names().map_or_else(|why| (Vec::new(), Some(why)), |present| (present, None));
    let mut nics = Vec::new();
    for name in
        present.into_iter().filter(|name| allows(names, name) && allows(&settings.device_filter, name))
    {
        match verbs::open(&name, &settings.nic) {
            Ok(nic) => nics.push((name, nic.info().numa_node)),
            Err(why) => {
                log::info!("{why}");
                failure.get_or_insert(why);
            }
        }
    }
    Survey { topology: by_node(&numa_nodes(), &nics), failure }
}

/// At least one.
fn numa_nodes() -> Vec<u32> {
    let entries = std::fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
    let nodes: Vec<_> =
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()).collect();
    if nodes.is_empty() { vec![0] } else { nodes }
}

fn by_node(nodes: &[u32], nics: &[(String, Option<u32>)]) -> Topology {
    let choice = |node| {
        let names =
            |near| nics.iter().filter(move |nic| (nic.1 == Some(node)) == near).map(|nic| nic.0.clone());
        (format!("cpu:{node}"), Choice(names(true).collect(), names(false).collect()))
    };
    Topology(nodes.iter().copied().map(choice).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_prefers_its_own_nics_and_may_use_the_rest() {
        let nics = [("a", Some(1)), ("b", Some(0)), ("c", None)].map(|(name, node)| (name.to_owned(), node));
        let wanted =
            r#"{"cpu:0": [["b"], ["a", "c"]], "cpu:1": [["a"], ["b", "c"]], "cpu:2": [[], ["a", "b", "c"]]}"#;
        assert_eq!(by_node(&[0, 1, 2], &nics), Topology::parse(wanted).unwrap());
    }
}
