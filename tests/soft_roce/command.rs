//! `weir doctor`, `weir ping` and `weir selftest` on real devices.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;

use super::rig::in_guest;

fn weir(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.args(arguments.split(' ')).env("MC_TE_FILTERS", "rxe1:1").stdout(Stdio::piped());
    command
}

#[test]
fn doctor_tries_a_nic_and_names_the_fix_for_its_mtu() {
    let output = weir("doctor").env("MC_MTU", "1024").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let wanted =
        ["GID 1: RoCE v2, 192.0.2.2 on net1", "moved 1 MiB between", "fix: unset MC_MTU", "left out by"];
    assert!(output.status.success() && wanted.iter().all(|words| text.contains(words)), "{text}");
}

/// Runs `command` against a `weir serve` on rxe1, and gives its JSON.
fn against_a_server(command: &mut Command) -> Value {
    let (mut server, mut line) =
        (weir("serve 127.0.0.1:0 --json --idle-limit 120").spawn().unwrap(), String::new());
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    let greeting: Value = serde_json::from_str(&line).unwrap();
    let output = command.arg(greeting["name"].as_str().unwrap()).output().unwrap();
    server.kill().unwrap();
    server.wait().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn ping_names_the_nic_that_carried_its_reads() {
    let report = against_a_server(&mut weir("ping --json --timeout 60"));
    assert!(report["link"] == "rdma" && report["nics"][0] == "rxe1", "{report}");
}

#[test]
fn selftest_passes_a_pair_of_nics_and_describes_them() {
    let report =
        against_a_server(weir("selftest --json --seconds 1 --link rdma").env("MC_TE_FILTERS", "rxe0"));
    let (row, nic) = (&report["rows"][0], &report["there"]["nics"][0]);
    assert!(report["ok"] == true && row["checks"].to_string().matches("pass").count() == 7, "{report}");
    assert!(
        row["here"]["nics"][0] == "rxe0" && row["here"]["counters"]["rdma.write_bytes"].is_u64(),
        "{row}"
    );
    assert!(nic["name"] == "rxe1" && nic["is_software"] == true && nic["gid_type"] == "RoCE v2", "{nic}");
    assert!(nic["libibverbs"].as_str().unwrap().starts_with("libibverbs.so.1."), "{nic}");
}

#[test]
#[ignore = "it is slow and needs the CUDA double, so `make soak-selftest` runs it"]
fn selftest_finds_isolated_rails_and_checks_each_gpu() {
    in_guest(
        "ip link add rail0 mtu 9000 type veth peer name rail1; ip addr add 203.0.113.1/24 dev rail0
         ip link set rail0 up; ip link set rail1 up; rdma link add rxe_apart type rxe netdev rail0
         ip rule add pref 9 table local; ip rule del pref 0
         ip rule add pref 5 from 203.0.113.0/24 to 192.0.2.0/24 blackhole
         ip rule add pref 5 from 192.0.2.0/24 to 203.0.113.0/24 blackhole
         until grep -q ffff /sys/class/infiniband/rxe_apart/ports/1/gids/*; do sleep 0.1; done 2>/dev/null",
    );
    let output =
        weir("selftest --seconds 1 --link rdma").env("MC_TE_FILTERS", "rxe0,rxe_apart").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let passed = Vec::from_iter(text.lines().filter(|line| line.matches(" ok").count() == 5));
    assert!(output.status.success() && passed.len() == 5, "{text}");
    assert!(passed[2].contains("cuda:0 staged") && passed[3].starts_with("rxe_apart > rxe_apart"), "{text}");
    assert!(
        text.contains("does not connect 1 pair") && text.contains("MC_ENABLE_DEST_DEVICE_AFFINITY"),
        "{text}"
    );
}
