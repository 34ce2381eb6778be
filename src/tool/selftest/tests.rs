//! The plan, the verdicts and the table for hosts with eight 400 Gb/s NICs and eight GPUs.

use super::inventory::{Cuda, Gpu, Inventory, Nic, Pcie};
use super::plan::Hosts;
use super::report::{self, Report};
use super::row::{Check, Outcome, Row};
use super::verdict::{judge_rails, judge_rate};
use crate::tool::finding::Level;
use crate::tool::link::Link;

/// GPU n shares a switch with NIC 7 - n.
fn host() -> Inventory {
    let (name, pcie) = (|nic| format!("mlx5_{nic}"), Some(Pcie { lanes: 16, gigatransfers: 32.0 }));
    let nics =
        (0..8).map(|nic| Nic { name: name(nic), speed_gbps: 400.0, mtu: 4096, pcie, ..Nic::default() });
    let closeness = |gpu| (0..8).map(|nic| (name(nic), (if nic + gpu == 7 { 3 } else { 0 }, true))).collect();
    let gpus = (0..8).map(|gpu| Gpu { closeness: closeness(gpu), ..Gpu::default() }).collect();
    Inventory { nics: nics.collect(), cuda: Cuda { gpus, ..Cuda::default() }, ..Inventory::default() }
}

fn pass(row: &mut Row, gbps: f64) {
    (row.read_gbps, row.write_gbps) = (Some(gbps), Some(390.0));
    row.checks.extend(
        [Check::Connect, Check::Rate].into_iter().chain(Check::PROMISES).map(|check| (check, Outcome::Pass)),
    );
}

fn pairs(hosts: Hosts<'_>, connects: impl Fn(&str, &str) -> bool) -> Vec<Row> {
    let mut rows = hosts.nic_pairs();
    for row in &mut rows {
        match row.nics().is_some_and(|(here, there)| connects(here, there)) {
            true => pass(row, 380.0),
            false => _ = row.checks.insert(Check::Connect, Outcome::Apart { found: String::new() }),
        }
    }
    rows
}

#[test]
fn every_pair_has_a_row_and_every_gpu_its_nearest_nic() {
    let (here, there) = (&host(), &host());
    let paths = |rows: Vec<Row>| std::collections::BTreeSet::from_iter(rows.iter().map(Row::path)).len();
    assert_eq!([there, here].map(|there| paths(Hosts { here, there }.nic_pairs())), [64, 36]);
    let (hosts, rows) = (Hosts { here, there }, Hosts { here, there }.nic_pairs());
    let gpus = hosts.gpus(&Vec::from_iter(rows.iter().filter_map(Row::nics)), None);
    assert_eq!((gpus.len(), gpus[2].name().as_str()), (8, "mlx5_5 > mlx5_5 (cuda:2)"));
    let bare = Hosts { here: &Inventory::default(), there };
    assert_eq!(bare.gpus(&[], Some(Link::Tcp))[7].name(), "tcp (host > cuda:7)");
}

#[test]
fn isolated_rails_are_normal_but_a_nic_that_reaches_nothing_is_a_miss() {
    let hosts = Hosts { here: &host(), there: &host() };
    let judged = |connects: fn(&str, &str) -> bool| {
        let mut rows = pairs(hosts, connects);
        (judge_rails(hosts, &mut rows), report::misses(&rows))
    };
    let (Some(rails), misses) = judged(|here, there| here == there) else { panic!("no note") };
    assert!(misses.is_empty() && rails.level == Level::Note && rails.found.contains("56 pairs"), "{rails:?}");
    assert!(rails.fix.unwrap().contains("MC_ENABLE_DEST_DEVICE_AFFINITY"));
    assert_eq!(judged(|here, there| here != there).0.unwrap().level, Level::Warn);
    let (None, misses) = judged(|_, there| there != "mlx5_3") else { panic!("a note") };
    assert!(misses.len() == 1 && misses[0].found.contains("the peer's mlx5_3 reaches no NIC"), "{misses:?}");
}

#[test]
fn a_slow_row_gets_the_cure_that_fits() {
    let fix = |gbps, is_staged: Option<bool>, change: fn(&mut Nic)| {
        let (here, mut there) = (host(), host());
        there.nics.iter_mut().for_each(change);
        let hosts = Hosts { here: &here, there: &there };
        let mut row = hosts.gpus(&[("mlx5_7", "mlx5_7")], None).remove(0);
        row.there.is_staged = is_staged;
        pass(&mut row, gbps);
        judge_rate(hosts, &mut row);
        report::misses(&[row]).pop().and_then(|finding| finding.fix).unwrap_or_default()
    };
    assert_eq!(fix(290.0, None, |_| ()), "");
    assert_eq!(fix(90.0, None, |nic| nic.speed_gbps = 100.0), "");
    assert_eq!(fix(1.0, None, |nic| nic.is_software = true), "");
    for (fix, words) in [
        (fix(270.0, None, |_| ()), "ib_write_bw"),
        (
            fix(99.0, None, |nic| nic.pcie = Some(Pcie { lanes: 8, gigatransfers: 16.0 })),
            "at the peer, move mlx5_7",
        ),
        (fix(99.0, None, |nic| nic.mtu = 1024), "MTU from 1024"),
        (fix(99.0, None, |nic| nic.is_far_from_cpus = true), "NUMA"),
        (fix(99.0, Some(true), |_| ()), "nvidia-peermem"),
        (fix(99.0, Some(false), |_| ()), "ACS"),
    ] {
        assert!(fix.contains(words), "{fix}");
    }
}

#[test]
fn the_table_stays_short_and_no_address_is_printed() {
    let hosts = Hosts { here: &host(), there: &host() };
    let mut rows = pairs(hosts, |_, _| true);
    for row in &mut rows[20..40] {
        row.checks.insert(Check::Fence, Outcome::miss("64 bytes at 0x7f12beef000 have 0x3f", "mend it"));
    }
    let findings = report::misses(&rows);
    let report =
        Report { ok: false, seconds: 1.0, here: hosts.here, there: None, rows: &rows, findings, error: None };
    let (text, json) = (report.lines().join("\n"), report.json().to_string());
    assert!(
        text.lines().count() < 20 && text.contains("36 other pairs") && text.contains("19 other rows"),
        "{text}"
    );
    assert!(text.lines().any(|line| line.starts_with("20 other pairs") && line.contains("MISS")), "{text}");
    assert!([text, json].iter().all(|text| text.contains("at (hidden) have 0x3f") && !text.contains("beef")));
}
