//! `serve`, `bench --peer`, `ping` and `stats`, against engines in other processes.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::Value;

use super::bench::rows;
use super::{eventually, json, run, signal, weir};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const SMALL: &str = "--model llama3-8b --tp 8 --tokens 16 --op write";

/// A process whose first line of JSON has its engine's name.
struct Server {
    process: Child,
    lines: BufReader<ChildStdout>,
    greeting: Value,
}

impl Server {
    fn start(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::inherit()).spawn().unwrap();
        let mut server =
            Self { lines: BufReader::new(process.stdout.take().unwrap()), process, greeting: Value::Null };
        server.greeting = server.next();
        server
    }

    fn weir(variables: &[(&str, &str)]) -> Self {
        Self::start(weir("serve 127.0.0.2:0 --json --idle-limit 120").envs(variables.iter().copied()))
    }

    fn next(&mut self) -> Value {
        let mut line = String::new();
        self.lines.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    fn name(&self) -> &str {
        self.greeting["name"].as_str().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
fn a_bench_between_two_engines_shows_in_the_servers_stats() {
    let server = Server::weir(&[("WEIR_METRICS_PORT", "28000-28999")]);
    let (out, _) = run(0, &mut weir(&format!("bench --peer {} {SMALL} --rounds 2", server.name())));
    assert_eq!(rows(&out), ["tcp write"]);
    assert!(out.contains("Every byte was checked") && out.contains("No rdma: "), "{out}");

    let stats = || weir(&format!("stats 127.0.0.2:{} --interval 0.1", server.greeting["metrics_port"]));
    let report = json(0, &mut stats());
    let (client, figures) = report["peers"].as_object().unwrap().iter().next().unwrap();
    assert_eq!(figures["links"]["tcp"]["served_bytes"], (2 * 64 + 1000 + 1) * 4096);
    let (out, _) = run(0, &mut stats());
    assert!(out.starts_with(server.name()) && out.lines().any(|line| line.starts_with(client)), "{out}");
    assert!(run(5, &mut weir(&format!("stats {}", server.name()))).1.contains("not the port in its name"));
}

#[test]
fn a_server_turns_a_second_bench_away_and_outlives_one_that_dies() {
    let mut server = Server::weir(&[]);
    let bench = format!("bench --peer {} --link tcp {SMALL} --rounds", server.name());
    let mut first = weir(&format!("{bench} 5000")).spawn().unwrap();
    assert_eq!(server.next()["event"], "lending");
    let busy = run(3, &mut weir(&format!("{bench} 1"))).1;
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(busy.contains("busy"), "{busy}");
    assert!(server.next()["failure"].is_string());
    run(0, &mut weir(&format!("{bench} 1")));
}

#[test]
fn ping_says_which_link_and_why() {
    let (near, far) = (Server::weir(&[]), Server::weir(&[("WEIR_SAME_HOST", "off")]));
    let ping = |server: &Server, more: &str| weir(&format!("ping {} {more}", server.name()));
    let (out, _) = run(0, &mut ping(&near, ""));
    assert!(
        out.contains("shm, because both are Weir on one host") && out.contains("3 reads of 4 KiB over shm"),
        "{out}"
    );
    assert_eq!(json(0, &mut ping(&near, "--link tcp"))["carried_by"][0], "tcp");
    let report = json(0, &mut ping(&far, ""));
    assert!(
        report["link"] == "tcp" && report["why"].as_str().unwrap().contains("its WEIR_SAME_HOST"),
        "{report}"
    );
    assert_eq!(json(3, &mut ping(&far, "--link shm"))["error"]["kind"], "unavailable");
    assert!(run(2, &mut ping(&near, "--link shm --count 0")).1.contains("--count 1"));
    let (out, _) = run(0, ping(&far, "").env("MC_FORCE_TCP", "1"));
    assert!(out.contains("(MC_FORCE_TCP is set)"), "{out}");
}

#[test]
fn a_peer_that_refuses_is_absent_or_is_frozen_gives_5() {
    let closed = Server::weir(&[("WEIR_ALLOW", "127.0.0.9")]);
    for command in ["ping", "bench --tokens 1 --peer"] {
        assert!(run(5, &mut weir(&format!("{command} {}", closed.name()))).1.contains("WEIR_ALLOW"));
    }
    signal(closed.process.id() as i32, libc::SIGSTOP);
    let status = format!("/proc/{}/status", closed.process.id());
    eventually("the stop", || std::fs::read_to_string(&status).unwrap().contains("stopped").then_some(()));
    assert!(run(5, &mut weir(&format!("ping {} --timeout 1", closed.name()))).1.contains("frozen"));
    let absent = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    assert!(run(5, &mut weir(&format!("stats {absent}"))).1.contains("WEIR_METRICS_PORT"));
    run(2, &mut weir("stats 127.0.0.1"));
}

#[test]
fn ping_reads_from_stock_mooncake() {
    let home = run(0, &mut Command::new(format!("{ROOT}/tools/stock-mooncake"))).0;
    let mut lender = Command::new("python3");
    lender.args(["-B", &format!("{ROOT}/tests/stock/lend.py"), &format!("{}/python", home.trim())]);
    let stock = Server::start(lender.stdin(Stdio::piped()));
    let report = json(0, &mut weir(&format!("ping {}", stock.name())));
    assert!(report["stock"] == true && report["carried_by"][0] == "mooncake_tcp", "{report}");
    assert!(run(5, &mut weir(&format!("bench --tokens 1 --peer {}", stock.name()))).1.contains("weir serve"));
}

#[test]
fn mc_te_metric_logs_with_no_other_setting() {
    let mut command = weir("serve 127.0.0.2:0 --json --idle-limit 20");
    command.env("MC_TE_METRIC", "1").env("MC_TE_METRIC_INTERVAL_SECONDS", "1");
    let mut process = command.spawn().unwrap();
    let log = BufReader::new(process.stderr.take().unwrap());
    let mut server =
        Server { lines: BufReader::new(process.stdout.take().unwrap()), process, greeting: Value::Null };
    server.greeting = server.next();
    let mut bench =
        weir(&format!("bench --peer {} --link tcp {SMALL} --rounds 5000", server.name())).spawn().unwrap();
    let line = log.lines().map(Result::unwrap).find(|line| line.contains("[Metrics] Transfer Engine Stats"));
    bench.kill().unwrap();
    bench.wait().unwrap();
    assert!(line.unwrap().contains("| tcp: "));
}
