//! `weir selftest` in its quick form, on one host and against `weir serve`.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use serde_json::Value;

use super::peers::Server;
use super::{CUDA, TEMPORARY, ended_with, eventually, json, run, signal, weir};

const CHECKS: [&str; 7] = ["connect", "rate", "overflow", "fence", "final", "isolation", "guest"];

fn selftest(more: &str) -> Command {
    let mut command = weir(&format!("selftest --seconds 1 {more}"));
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// Each row's link and GPUs, and the checks that it did not pass.
fn rows(report: &Value) -> Vec<String> {
    let row = |row: &Value| {
        let others = CHECKS.iter().filter(|&check| row["checks"][check]["result"] != "pass");
        let gpus =
            ["here", "there"].map(|side| row[side]["gpu"].as_u64().map_or("-".into(), |gpu| gpu.to_string()));
        others.fold(format!("{} {}", row["link"].as_str().unwrap(), gpus.concat()), |all, check| {
            all + " " + check
        })
    };
    report["rows"].as_array().unwrap().iter().map(row).collect()
}

fn children(process: &Child) -> Vec<i32> {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().flatten();
    let lists =
        Vec::from_iter(tasks.filter_map(|task| std::fs::read_to_string(task.path().join("children")).ok()));
    lists.join(" ").split_whitespace().map(|id| id.parse().unwrap()).collect()
}

/// Returns once `server` has a target whose engine runs.
fn under_way(server: &mut Server) -> Child {
    let caller = weir(&format!("selftest {}", server.name())).spawn().unwrap();
    assert_eq!(server.next()["event"], "selftest");
    let serves = |id: &i32| {
        let tasks = std::fs::read_dir(format!("/proc/{id}/task")).into_iter().flatten().flatten();
        tasks.into_iter().any(|task| {
            std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.contains("target"))
        })
    };
    eventually("a target", || children(&server.process).into_iter().find(serves));
    caller
}

#[test]
fn a_host_without_rdma_is_checked_on_tcp_and_shared_memory() {
    let (out, err) = run(0, &mut selftest(""));
    for link in ["shm", "tcp"] {
        assert!(out.lines().any(|line| line.starts_with(link) && line.matches(" ok").count() == 5), "{out}");
    }
    assert!(out.contains("RDMA was not checked, because") && err.is_empty(), "{out}{err}");
    assert!(run(3, &mut selftest("--link rdma")).1.contains("RDMA was not checked"));
}

#[test]
fn a_gpu_that_misbehaves_misses_the_promises_that_it_breaks() {
    let mut command = selftest("--link tcp");
    let report = json(1, command.env("LD_LIBRARY_PATH", &*CUDA).env("CUDA_DOUBLE_FAULTS", "lose,echo,leak"));
    assert_eq!(
        rows(&report),
        ["tcp 00", "tcp 11 overflow fence final isolation guest", "tcp --"],
        "{report}"
    );
    let words = [
        "is wrong in",
        "bytes landed afterwards",
        "bytes landed after it had failed",
        "a good write",
        "file descriptors",
    ];
    for (check, words) in CHECKS[2..].iter().zip(words) {
        let miss = &report["rows"][1]["checks"][check];
        assert!(miss["found"].as_str().unwrap().contains(words) && miss["fix"] != "", "{miss}");
    }
    assert!(report["ok"] == false && report["rows"][0]["there"]["is_staged"] == true, "{report}");
}

#[test]
fn the_report_on_two_hosts_has_their_settings_and_no_secret() {
    const SECRET: &str = "4711081547110815";
    let key = format!("{TEMPORARY}/key-{SECRET}");
    std::fs::write(&key, SECRET).unwrap();
    let url = format!("redis://user:{SECRET}@127.0.0.1");
    let planted = [
        ("WEIR_KEY_FILE", key.as_str()),
        ("MC_REDIS_PASSWORD", SECRET),
        ("MC_REDIS_USERNAME", SECRET),
        ("MC_METADATA_SERVER", &url),
        ("WEIR_TOKEN", SECRET),
        ("MC_MAX_WR", "77"),
    ];
    let mut server = Server::weir(&planted);
    assert!(run(5, &mut selftest(server.name())).1.contains("WEIR_KEY_FILE"));
    let report = json(0, selftest(server.name()).envs(planted));
    assert_eq!(
        [server.next(), server.next()].map(|event| (event["event"].clone(), event["failure"].is_null())),
        [("selftest".into(), true), ("ended".into(), true)]
    );
    assert_eq!(rows(&report), ["tcp --"]);
    for host in [&report["here"], &report["there"]] {
        assert!(host["settings"]["send_queue_depth"] == 77 && host["kernel"].is_string(), "{host}");
        assert!(host["variables"].to_string().contains("MC_REDIS_PASSWORD"), "{host}");
    }
    let mistakes = [json(2, &mut selftest(&url)), json(1, selftest("").env("WEIR_KEY_FILE", SECRET))];
    for text in mistakes.iter().chain([&report]).map(Value::to_string) {
        assert!(!text.contains(SECRET) && !text.contains("0x") && !text.contains("address\":1"), "{text}");
    }
}

#[test]
fn a_server_outlives_an_interrupted_selftest_and_a_dead_server_gives_5() {
    let mut server = Server::weir(&[("CUDA_VISIBLE_DEVICES", "")]);
    let mut caller = under_way(&mut server);
    assert!(run(3, &mut selftest(server.name())).1.contains("busy"));
    signal(caller.id() as i32, libc::SIGTERM);
    // Its ends share the pipe, so this returns only once they have gone.
    caller.stderr.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(caller.wait().unwrap().signal(), Some(libc::SIGTERM));
    assert!(server.next()["failure"].is_string());
    eventually("the server's ends to go", || children(&server.process).is_empty().then_some(()));

    let caller = under_way(&mut server);
    server.process.kill().unwrap();
    let (out, err) = ended_with(5, caller.wait_with_output().unwrap());
    assert!(err.contains(server.name()) && !out.contains("Nothing missed"), "{out}{err}");
    run(5, &mut selftest(server.name()));
}

#[test]
#[ignore = "it waits for the limits, so `make soak-selftest` runs it"]
fn a_gpu_or_a_server_that_hangs_ends_within_the_limits() {
    let mut server = Server::weir(&[("CUDA_VISIBLE_DEVICES", "")]);
    let caller = under_way(&mut server);
    signal(server.process.id() as i32, libc::SIGSTOP);
    let mut command = selftest("--link tcp");
    let report = json(1, command.env("LD_LIBRARY_PATH", &*CUDA).env("CUDA_DOUBLE_FAULTS", "hang"));
    assert_eq!(rows(&report), ["tcp 00", &format!("tcp 11 {}", CHECKS.join(" ")), "tcp --"], "{report}");
    assert!(report["findings"].to_string().contains("gave no answer"), "{report}");
    assert!(ended_with(5, caller.wait_with_output().unwrap()).1.contains("is not frozen"));
}
