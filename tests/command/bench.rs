//! `weir bench` on one host.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command};

use super::{ended_with, eventually, json, run, signal, weir};

fn bench(arguments: &str) -> Command {
    weir(&format!("bench {arguments}"))
}

/// The link and direction of each row.
pub fn rows(report: &str) -> Vec<String> {
    let table = report.lines().skip_while(|line| !line.starts_with("link ")).skip(1);
    let row = |line: &str| {
        let cells: Vec<_> = line.split_whitespace().collect();
        assert!([2, 3, 5, 7].iter().all(|&cell| cells[cell].parse::<f64>().is_ok()), "{line}");
        cells[..2].join(" ")
    };
    table.take_while(|line| !line.is_empty()).map(row).collect()
}

/// The parent of a process that has not ended.
fn parent(id: i32) -> Option<u32> {
    let text = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    let mut fields = text.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|&state| state != "Z")?;
    fields.next()?.parse().ok()
}

/// A run that lasts long enough to be interrupted, and the id of its peer once that has an engine.
fn under_way() -> (Child, i32) {
    let command = bench("--link shm --tokens 128 --rounds 500").spawn().unwrap();
    let peer = eventually("the peer", || {
        let entries = std::fs::read_dir("/proc").unwrap();
        let mut ids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let peer = ids.find(|&id| parent(id) == Some(command.id()))?;
        (std::fs::read_dir(format!("/proc/{peer}/task")).ok()?.count() > 1).then_some(peer)
    });
    (command, peer)
}

#[test]
fn every_link_here_is_run_and_checked() {
    let (out, err) = run(0, &mut bench("--tokens 200 --rounds 2"));
    assert!(out.contains("256 tokens: 17.2 MiB in 122 regions\n244 scattered blocks"), "{out}");
    assert_eq!(rows(&out), ["shm read", "shm write", "tcp read", "tcp write"]);
    assert!(out.contains("Every byte was checked") && out.contains("\nNo rdma: "), "{out}");
    assert_eq!(err, "", "there is no progress bar without a terminal");
}

#[test]
fn options_choose_the_rows() {
    let (out, _) = run(0, &mut bench("--tokens 1 --rounds 1 --link tcp --op write"));
    assert_eq!(rows(&out), ["tcp write"]);
    assert!(!out.contains("rdma"), "{out}");
}

#[test]
fn a_preset_sets_the_shape() {
    let report = json(0, &mut bench("--model qwen3-235b --tp 4 --tokens 20 --rounds 1 --link shm --op read"));
    let shape = ["tokens", "regions", "descriptors", "bytes"].map(|key| report[key].as_u64().unwrap());
    assert_eq!(shape, [32, 188, 376, 376 * 4096]);
    assert!(report["rows"][0]["link"] == "shm" && report["rows"][0]["bytes_per_second"].is_u64(), "{report}");
}

#[test]
fn the_environment_does_not_choose_the_link() {
    let variables = [("WEIR_SAME_HOST", "off"), ("MC_FORCE_TCP", "1"), ("WEIR_BIND", "not an address")];
    let (out, _) = run(0, bench("--tokens 1 --rounds 1 --op read").envs(variables));
    assert_eq!(rows(&out), ["shm read", "tcp read"]);
    assert!(out.contains("Set in the environment: MC_TE_FILTERS\n"), "{out}");
    assert!(out.contains("Ignored in the environment: MC_FORCE_TCP, WEIR_BIND, WEIR_SAME_HOST\n"), "{out}");
}

#[test]
fn refusals_name_their_cause() {
    for (arguments, code, cause) in [
        ("--tokens 4000000000", 3, "use --tokens "),
        ("--tokens 1 --link rdma", 3, "error: rdma: "),
        ("--tokens 0", 2, "--tokens"),
        ("--tp 3", 2, "--tp"),
        ("--block-tokens 0", 2, "--block-tokens"),
        ("--peer 127.0.0.1:1 --link shm", 2, "leave out --peer"),
        ("--peer 127.0.0.1:1 --tokens 1", 5, "127.0.0.1:1"),
        ("--rounds 0", 2, "--rounds"),
        ("--link nvlink", 2, "shm, tcp, rdma"),
    ] {
        let (out, err) = run(code, &mut bench(arguments));
        assert!(err.contains(cause) && rows(&out).is_empty(), "{arguments}: {out}{err}");
    }
    let (_, err) = run(1, bench("--tokens 1").env("WEIR_CQ_DEPTH", "deep"));
    assert!(err.contains("WEIR_CQ_DEPTH"), "{err}");
}

#[test]
fn a_reader_that_leaves_ends_the_command_quietly() {
    let mut command = bench("--tokens 1 --rounds 20").spawn().unwrap();
    BufReader::new(command.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert_eq!(ended_with(141, command.wait_with_output().unwrap()).1, "");
}

#[test]
fn a_peer_that_dies_is_an_error() {
    let (mut command, peer) = under_way();
    signal(peer, libc::SIGKILL);
    eventually("the command to end", || command.try_wait().unwrap());
    let (out, err) = ended_with(1, command.wait_with_output().unwrap());
    assert!(err.contains("the peer process died") && !out.contains("Every byte"), "{out}{err}");
}

#[test]
fn even_a_stopped_peer_ends_with_the_command() {
    for ending in [libc::SIGTERM, libc::SIGKILL] {
        let (mut command, peer) = under_way();
        signal(peer, libc::SIGSTOP);
        signal(command.id() as i32, ending);
        command.wait().unwrap();
        eventually("the peer to end", || parent(peer).is_none().then_some(()));
    }
}
