//! Judges what the rows measured: each rate against its ports, and which NICs reach each other.

use super::inventory::{Inventory, Nic};
use super::plan::Hosts;
use super::row::{Check, Outcome, Row, Side};
use crate::tool::finding::{Finding, Level};
use crate::tool::output::count;

/// Of the port's rate. Headers take up to a tenth, and the rest is a margin that no hardware has tested.
const SHARE_MIN: f64 = 0.7;
/// A NIC that talks to itself sends each byte over its PCIe link twice.
const LOOPBACK_SHARE_MIN: f64 = 0.5;
/// The host bridge, a root port, and a switch's upstream port.
const SWITCH_HOPS: usize = 3;

/// What could keep one side of a row from `port_gbps`, likeliest first, each with its cure.
fn causes(host: &Inventory, side: &Side, nic: &Nic, port_gbps: f64) -> Vec<String> {
    let (name, mut causes) = (&nic.name, Vec::new());
    if let Some(pcie) = nic.pcie.filter(|pcie| pcie.gbps() < 0.9 * port_gbps) {
        let (lanes, speed, gbps) = (pcie.lanes, pcie.gigatransfers, pcie.gbps());
        causes.push(format!(
            "move {name} to a faster slot, because PCIe x{lanes} at {speed} GT/s carries about {gbps:.0} Gb/s"
        ));
    }
    match side.is_staged {
        Some(true) => causes.push("load nvidia-peermem or NVIDIA's open kernel modules, because GPU memory is staged through the host".into()),
        Some(false) if host.closeness(side.place.gpu, name).0 < SWITCH_HOPS => {
            causes.push("give the GPU a NIC on its own PCIe switch, because its bytes cross the CPU".into());
        }
        Some(false) => causes.push("turn ACS off on the GPU's PCIe switch (ACSCtl in `lspci -vvv`), or else its bytes cross the CPU".into()),
        None if nic.is_far_from_cpus => causes.push(format!("allow CPUs of {name}'s NUMA node, because memory on another is slower")),
        None => {}
    }
    if nic.mtu < 4096 {
        causes.push(format!("raise the MTU from {} to 4096 on every host and switch", nic.mtu));
    }
    causes
}

pub fn judge_rate(hosts: Hosts<'_>, row: &mut Row) {
    let nics = row.nics().and_then(|(here, there)| hosts.here.nic(here).zip(hosts.there.nic(there)));
    let Some((here, there)) = nics.filter(|_| !hosts.has_software_nic(row)) else { return };
    let port = *row.port_gbps.insert(here.speed_gbps.min(there.speed_gbps));
    let least = if hosts.are_one() && here.name == there.name { LOOPBACK_SHARE_MIN } else { SHARE_MIN };
    let Some(gbps) = row.lower_gbps().filter(|&gbps| gbps < least * port) else { return };
    let (mut fixes, theirs) =
        (causes(hosts.here, &row.here, here, port), causes(hosts.there, &row.there, there, port));
    let whose = if hosts.are_one() { "" } else { "at the peer, " };
    let theirs = Vec::from_iter(
        theirs.into_iter().filter(|fix| !fixes.contains(fix)).map(|fix| format!("{whose}{fix}")),
    );
    fixes.extend(theirs);
    if fixes.is_empty() {
        fixes.push("stop other traffic, check RoCE's flow control (MC_IB_TC), and compare with `ib_write_bw`; if that is faster, report it with `weir selftest --json`".into());
    }
    let op = if row.read_gbps < row.write_gbps { "reads" } else { "writes" };
    let found = format!("{op} reach {gbps:.1} Gb/s, under {:.0}% of the port's {port} Gb/s", 100.0 * least);
    row.checks.insert(Check::Rate, Outcome::Miss { found, fix: fixes.join("; ") });
}

/// A pair that is apart is normal, as long as each of its NICs reaches some other.
pub fn judge_rails(hosts: Hosts<'_>, rows: &mut [Row]) -> Option<Finding> {
    let connected = rows.iter().filter(|row| row.is_connected()).filter_map(Row::nics);
    let (mut ours, mut theirs): (Vec<_>, Vec<_>) =
        connected.map(|(here, there)| (here.to_owned(), there.to_owned())).unzip();
    if hosts.are_one() {
        ours.append(&mut theirs);
        theirs.clone_from(&ours);
    }
    for row in rows.iter_mut() {
        let (Some((here, there)), Some(Outcome::Apart { found })) =
            (row.nics(), row.checks.get(&Check::Connect))
        else {
            continue;
        };
        let lonely = match (ours.iter().any(|nic| nic == here), theirs.iter().any(|nic| nic == there)) {
            (true, true) => continue,
            (false, _) => here.into(),
            (true, false) if hosts.are_one() => there.into(),
            (true, false) => format!("the peer's {there}"),
        };
        let fix = "check its cable, address and route, try another MC_GID_INDEX, or leave it out with MC_TE_FILTERS";
        let found = format!("{lonely} reaches no NIC over RDMA ({found})");
        row.checks.insert(Check::Connect, Outcome::Miss { found, fix: fix.into() });
    }
    let apart = Vec::from_iter(rows.iter().filter(|row| row.is_apart()).filter_map(Row::nics));
    let (here, there) = apart.first()?;
    let found = format!(
        "RDMA does not connect {}, such as {here} > {there}. That is normal if rails are isolated",
        count(apart.len(), "pair")
    );
    let is_by_name = apart.iter().all(|(here, there)| here != there && hosts.there.nic(here).is_some());
    Some(match is_by_name {
        true => Finding::new(
            Level::Note,
            "rails",
            found,
            "set MC_ENABLE_DEST_DEVICE_AFFINITY=1 on every host, so that Weir pairs NICs by name",
        ),
        false => Finding::new(
            Level::Warn,
            "rails",
            found + ", but Weir tells rails by their NICs' names, which do not match",
            "give the NICs of a rail one name on all hosts (`rdma dev set`), and set MC_ENABLE_DEST_DEVICE_AFFINITY=1",
        ),
    })
}
