//! The real stores, each on ports of its own and with nothing kept across a restart.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use weir::internal::directory::store::Store;

use crate::process::{Process, folder, mooncake, reserve_ports, scratch};
use crate::{ESCAPED_PASSWORD, PASSWORD, USER, basic_login, eventually, open};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Mooncake's `http_metadata_server.py`.
    Python,
    /// The HTTP server inside `mooncake_master`.
    Master,
    Etcd,
    Redis,
    /// The Python server behind TLS and a login.
    #[cfg_attr(not(feature = "https"), allow(dead_code))]
    Https,
}

pub const STORES: &[Kind] = &[
    Kind::Python,
    Kind::Master,
    Kind::Etcd,
    Kind::Redis,
    #[cfg(feature = "https")]
    Kind::Https,
];

/// One kind for each client, in clear text.
pub const PROTOCOLS: &[Kind] = &[Kind::Python, Kind::Etcd, Kind::Redis];

impl Kind {
    /// With a password wherever one can stand, so that every test shows that it stays hidden.
    pub fn connection(self, port: u16) -> String {
        match self {
            Self::Python | Self::Master => {
                format!("http://{USER}:{ESCAPED_PASSWORD}@127.0.0.1:{port}/metadata")
            }
            Self::Https => format!("https://{USER}:{ESCAPED_PASSWORD}@127.0.0.1:{port}/metadata"),
            Self::Etcd => format!("etcd://127.0.0.1:{port}"),
            Self::Redis => format!("redis://{USER}:{ESCAPED_PASSWORD}@127.0.0.1:{port}/3"),
        }
    }
}

pub struct Server {
    pub kind: Kind,
    pub port: u16,
    ports: Range<u16>,
    log: PathBuf,
    process: Option<Process>,
}

/// Debian's, which is the one that sees python3-aiohttp.
const PYTHON: &str = "/usr/bin/python3";

impl Server {
    /// Not yet running.
    pub fn new(kind: Kind) -> Self {
        let ports = reserve_ports();
        Self { kind, port: ports.start, ports, log: scratch("server.log"), process: None }
    }

    pub fn start(kind: Kind) -> Self {
        let mut server = Self::new(kind);
        server.restart();
        server
    }

    pub fn connection(&self) -> String {
        self.kind.connection(self.port)
    }

    pub fn client(&self) -> Box<dyn Store> {
        open(&self.connection())
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Comes back empty, on the same port.
    pub fn restart(&mut self) {
        self.kill();
        let (command, client) = (self.command(), self.client());
        self.run(command, || client.get("ready").is_ok());
    }

    pub fn run(&mut self, mut command: Command, is_ready: impl Fn() -> bool) {
        for name in ["http_proxy", "https_proxy", "ALL_PROXY"] {
            command.env_remove(name);
        }
        let mut process = Process::start(command.current_dir(folder()), &self.log);
        eventually("the store to start", || {
            assert!(process.0.try_wait().unwrap().is_none(), "{:?} ended:\n{}", self.kind, self.log());
            is_ready()
        });
        assert_only_on_loopback(process.0.id());
        self.process = Some(process);
    }

    fn command(&self) -> Command {
        let (port, mooncake) = (self.port, mooncake());
        match self.kind {
            Kind::Python => {
                let mut python = Command::new(PYTHON);
                python.arg("-I").arg(mooncake.join("http_metadata_server.py"));
                with_words(python, &format!("--host 127.0.0.1 --port {port}"))
            }
            Kind::Master => with_words(
                kept_on_loopback(Command::new(mooncake.join("mooncake_master"))),
                &format!(
                    "--enable_http_metadata_server --http_metadata_server_host=127.0.0.1 \
                     --http_metadata_server_port={port} --rpc_address=127.0.0.1 --rpc_port={} \
                     --metrics_host=127.0.0.1 --metrics_port={} --rpc_thread_num=1",
                    port + 1,
                    port + 2
                ),
            ),
            Kind::Etcd => self.etcd(&[self], &[]),
            Kind::Redis => {
                let options = format!("--bind 127.0.0.1 --port {port} --requirepass default-{PASSWORD}");
                let mut redis = with_words(Command::new("redis-server"), &options);
                // No more rights than the documentation asks for.
                redis.args(["--save", ""]);
                with_words(
                    redis,
                    &format!("--user {USER} on >{PASSWORD} ~mooncake/* ~ready +get +set +del +select"),
                )
            }
            Kind::Https => self.https("trusted"),
        }
    }

    /// This member of `cluster`. It has a configuration file, because only that can turn the gateway off.
    pub fn etcd(&self, cluster: &[&Server], settings: &[(&str, Value)]) -> Command {
        let peer_url = |member: &Server| format!("http://127.0.0.1:{}", member.ports.end - 1);
        let members: Vec<_> =
            cluster.iter().map(|member| format!("m{}={}", member.port, peer_url(member))).collect();
        let client_url = format!("http://127.0.0.1:{}", self.port);
        let mut config = serde_json::json!({
            "name": format!("m{}", self.port),
            "data-dir": scratch("etcd"),
            "listen-client-urls": client_url,
            "advertise-client-urls": client_url,
            "listen-peer-urls": peer_url(self),
            "initial-advertise-peer-urls": peer_url(self),
            "initial-cluster": members.join(","),
            "heartbeat-interval": 50,
            "election-timeout": 500,
            "enable-grpc-gateway": true,
        });
        settings.iter().for_each(|(name, value)| config[name] = value.clone());
        let path = scratch("etcd.yaml");
        fs::write(&path, config.to_string()).unwrap();
        let mut etcd = Command::new("etcd");
        etcd.env("ETCD_UNSUPPORTED_ARCH", "arm64").arg("--config-file").arg(path);
        etcd
    }

    /// With a certificate for 127.0.0.1 from the named authority. `SSL_CERT_FILE` holds "trusted".
    pub fn https(&self, authority: &str) -> Command {
        let openssl = |words: String| {
            let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
            let mut command = with_words(Command::new("openssl"), &format!("{new} {words}"));
            let output = command.current_dir(folder()).output().expect("openssl is installed");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        };
        if !folder().join(format!("{authority}.pem")).exists() {
            openssl(format!("-subj /CN={authority} -keyout {authority}.key -out {authority}.pem"));
            openssl(format!(
                "-subj /CN=store -CA {authority}.pem -CAkey {authority}.key -keyout {authority}-store.key \
                 -out {authority}-store.pem -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
            ));
        }
        let mut python = Command::new(PYTHON);
        python
            .args(["-I", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores/https_server.py")])
            .arg(mooncake())
            .args([self.port.to_string(), format!("{authority}-store.pem"), format!("{authority}-store.key")])
            .arg(format!("Basic {}", basic_login()));
        python
    }
}

pub fn with_words(mut command: Command, words: &str) -> Command {
    command.args(words.split_whitespace());
    command
}

fn kept_on_loopback(mut command: Command) -> Command {
    let library = folder().join("loopback.so");
    if !library.exists() {
        let mut cc = with_words(Command::new("cc"), "-shared -fPIC -o");
        cc.arg(&library).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores/loopback.c"));
        assert!(cc.status().expect("cc is installed").success());
    }
    command.env("LD_PRELOAD", library);
    command
}

/// These programs listen everywhere by default, and a new release may add a port.
fn assert_only_on_loopback(pid: u32) {
    let files: Vec<_> = fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .flat_map(|entry| fs::read_link(entry?.path()))
        .collect();
    let tables =
        ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
    for row in tables.concat().lines() {
        let fields: Vec<_> = row.split_whitespace().collect();
        let (address, is_listening, inode) = (fields[1], fields[3] == "0A", fields[9]);
        if is_listening && files.contains(&format!("socket:[{inode}]").into()) {
            assert!(address.contains("0100007F:"), "the store listens beyond loopback, at {address}");
        }
    }
}
