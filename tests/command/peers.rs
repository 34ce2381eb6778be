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
pub struct Server {
    pub process: Child,
    lines: BufReader<ChildStdout>,
    greeting: Value,
}

impl Server {
    fn start(command: &mut Command) -> Self {
        Self::logging(command.stderr(Stdio::inherit()))
    }

    /// Leaves its standard error as the command has it.
    fn logging(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut server =
            Self { lines: BufReader::new(process.stdout.take().unwrap()), process, greeting: Value::Null };
        server.greeting = server.next();
        server
    }

    pub fn weir(variables: &[(&str, &str)]) -> Self {
        Self::start(weir("serve 127.0.0.2:0 --json --idle-limit 120").envs(variables.iter().copied()))
    }

    pub fn next(&mut self) -> Value {
        let mut line = String::new();
        self.lines.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    pub fn name(&self) -> &str {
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
    assert!(out.lines().any(|line| line.starts_with("all") && line.contains("4.4 MiB")), "{out}");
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
    // Any text of 16 bytes or more is a key.
    let closed = Server::weir(&[("WEIR_KEY_FILE", concat!(env!("CARGO_MANIFEST_DIR"), "/rustfmt.toml"))]);
    for command in ["ping", "bench --tokens 1 --peer"] {
        assert!(run(5, &mut weir(&format!("{command} {}", closed.name()))).1.contains("WEIR_KEY_FILE"));
    }
    signal(closed.process.id() as i32, libc::SIGSTOP);
    let status = format!("/proc/{}/status", closed.process.id());
    eventually("the stop", || std::fs::read_to_string(&status).unwrap().contains("stopped").then_some(()));
    let (_, why) = run(5, &mut weir(&format!("ping {} --timeout 1", closed.name())));
    assert!(why.contains("(--timeout); is it frozen?"), "{why}");
    assert!(listed(&closed).is_some(), "a frozen engine is listed");
    let absent = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    assert!(run(5, &mut weir(&format!("stats {absent}"))).1.contains("WEIR_METRICS_PORT"));
    run(2, &mut weir("stats 127.0.0.1"));
    run(2, &mut weir("stats 127.0.0.1:9407-9400"));
    let (_, why) = run(5, weir("ping 127.0.0.1").env("MC_HANDSHAKE_PORT", absent.port().to_string()));
    assert!(why.contains(&format!("port {} was tried", absent.port())), "{why}");
}

fn listed(server: &Server) -> Option<Value> {
    let list = json(0, &mut weir("list"));
    list["engines"].as_array().unwrap().iter().find(|engine| engine["pid"] == server.process.id()).cloned()
}

#[test]
fn engines_are_listed_with_no_setting_and_a_range_of_metrics_ports_shows_each() {
    // An address of its own, so that the range has no other test's engine.
    let start = || {
        Server::start(
            weir("serve 127.0.0.5:0 --json --idle-limit 120").env("WEIR_METRICS_PORT", "25900-25999"),
        )
    };
    let (mut plain, watched) = (Server::weir(&[]), [start(), start()]);
    let entry = listed(&plain).unwrap();
    assert!(entry["name"] == plain.name() && entry["metrics_port"].is_null(), "{entry}");
    assert!(run(0, &mut weir("list")).0.lines().any(|line| line.starts_with(plain.name())));
    plain.process.kill().and_then(|()| plain.process.wait()).unwrap();
    assert_eq!(listed(&plain), None);

    let (out, _) = run(0, &mut weir("stats 127.0.0.5:25900-25999 --interval 0.1"));
    for server in &watched {
        assert!(out.lines().any(|line| line.starts_with(&format!("{}: up", server.name()))), "{out}");
        let port = &listed(server).unwrap()["metrics_port"];
        assert!(run(5, &mut weir(&format!("ping 127.0.0.5:{port}"))).1.contains("it speaks HTTP"));
    }
}

#[test]
fn a_killed_caller_is_logged_and_counted_and_a_ping_is_not() {
    let mut server = Server::logging(
        weir("serve 127.0.0.2:0 --json --idle-limit 120").env("WEIR_METRICS_PORT", "28000-28999"),
    );
    let stats = format!("stats 127.0.0.2:{}", server.greeting["metrics_port"]);
    let report_once = |states: &[&str]| {
        eventually("the peers' states", || {
            let report = json(0, &mut weir(&stats));
            let peers = report["peers"].as_object().unwrap().values();
            let mut found = Vec::from_iter(peers.map(|peer| peer["state"].as_str().unwrap()));
            found.sort();
            (found == states).then(|| report.clone())
        })
    };
    for way in ["--link shm --host 127.0.0.3", "--link tcp --host 127.0.0.4"] {
        run(0, &mut weir(&format!("ping {} {way}", server.name())));
    }
    assert_eq!(report_once(&["closed", "closed"])["counters"]["callers.lost"], 0);

    let mut bench =
        weir(&format!("bench --peer {} --link tcp {SMALL} --rounds 5000", server.name())).spawn().unwrap();
    assert_eq!(server.next()["event"], "lending");
    bench.kill().and_then(|()| bench.wait()).unwrap();
    assert_eq!(report_once(&["closed", "closed", "lost"])["counters"]["callers.lost"], 1);
    let (out, _) = run(0, weir(&stats).args(["--interval", "0.1"]));
    assert!(out.lines().any(|line| line.split_whitespace().nth(2) == Some("lost")), "{out}");
    server.process.kill().unwrap();
    let log = std::io::read_to_string(server.process.stderr.take().unwrap()).unwrap();
    assert!(log.matches("lost the caller 127.0.0.1:").count() == 1 && !log.contains("INFO"), "{log}");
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
    let mut server = Server::logging(&mut command);
    let log = BufReader::new(server.process.stderr.take().unwrap());
    let mut bench =
        weir(&format!("bench --peer {} --link tcp {SMALL} --rounds 5000", server.name())).spawn().unwrap();
    let line = log.lines().map(Result::unwrap).find(|line| line.contains("[Metrics] Transfer Engine Stats"));
    bench.kill().unwrap();
    bench.wait().unwrap();
    assert!(line.unwrap().contains("| tcp: "));
}
