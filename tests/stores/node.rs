//! Engines that find each other through a store, and what the store holds of them.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs, thread};

use serde_json::Value;
use weir::internal::base::error::Result;
use weir::internal::base::settings::Settings;
use weir::internal::directory::store::Store;
use weir::internal::engine::{Engine, Span};
use weir::internal::memory::RegionSpec;
use weir::internal::wire::Op;

use crate::process::{Process, folder, reserve_ports, scratch};
use crate::server::Server;
use crate::{TIMEOUT, eventually};

pub const BYTES: usize = 1 << 16;

pub fn pattern(seed: u8) -> Vec<u8> {
    (0..BYTES).map(|at| (at % 251) as u8 ^ seed).collect()
}

/// Each has a port range of its own, so none lands on another's port by chance.
pub struct Node {
    pub engine: Arc<Engine>,
    pub address: u64,
    memory: Vec<u8>,
}

impl Node {
    /// Offers one region, filled with `pattern(seed)`.
    pub fn create(connection: &str, name: &str, seed: u8, variables: &[(&str, &str)]) -> Result<Self> {
        let has_ports = variables.iter().any(|pair| pair.0 == "MC_MIN_RPC_PORT");
        let ports = if has_ports { 0..1 } else { reserve_ports() };
        let (lowest, highest) = (ports.start.to_string(), (ports.end - 1).to_string());
        let defaults = [
            ("MC_TCP_BIND_ADDRESS", "127.0.0.1"),
            ("MC_MIN_RPC_PORT", &lowest),
            ("MC_MAX_RPC_PORT", &highest),
            ("WEIR_SAME_HOST", "off"),
        ];
        let lookup = |name: &str| {
            variables.iter().chain(&defaults).find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        let engine = Engine::create(connection, name, Settings::from_source(&lookup)?)?;
        let mut memory = pattern(seed);
        let node = Self { engine, address: memory.as_mut_ptr() as u64, memory };
        // SAFETY: `drop` destroys the engine before the memory goes.
        unsafe {
            node.engine.registrar.register(vec![RegionSpec::host(node.address, BYTES as u64, "cpu:0", true)])
        }?;
        node.engine.transports.install_tcp();
        Ok(node)
    }

    /// Returns once the store has it.
    pub fn start(server: &Server, name: &str, seed: u8) -> Self {
        let node = Self::create(&server.connection(), name, seed, &[]).unwrap();
        eventually("the descriptor", || {
            Records::of(&*server.client(), name).is_some_and(|records| records.address() == node.address)
        });
        node
    }

    fn transfer(&self, peer: &str, op: Op, remote: u64, bytes: &mut [u8]) -> Result<()> {
        let span = Span { local: bytes.as_mut_ptr() as u64, remote, length: bytes.len() as u64 };
        // SAFETY: `bytes` is borrowed for the whole call.
        unsafe { self.engine.batches.transfer_sync(peer, op, [span].into_iter(), TIMEOUT) }
    }

    /// The seed of the pattern that `peer` has at `address`.
    pub fn read(&self, peer: &str, address: u64) -> Result<u8> {
        let mut bytes = vec![0; BYTES];
        self.transfer(peer, Op::Read, address, &mut bytes)?;
        assert!(bytes == pattern(bytes[0]));
        Ok(bytes[0])
    }

    /// Writes a new pattern to `peer`, and reads it back.
    #[track_caller]
    pub fn exchange(&self, peer: &Node, seed: u8) {
        self.transfer(peer.engine.name(), Op::Write, peer.address, &mut pattern(seed)).unwrap();
        assert!(*std::hint::black_box(&peer.memory) == pattern(seed));
        assert_eq!(self.read(peer.engine.name(), peer.address), Ok(seed));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.engine.destroy();
    }
}

pub fn keys(name: &str) -> [String; 2] {
    [format!("mooncake/rpc_meta/{name}"), format!("mooncake/ram/{name}")]
}

pub fn json(store: &dyn Store, key: &str) -> Option<Value> {
    serde_json::from_slice(&store.get(key).unwrap()?).ok()
}

#[derive(Debug, PartialEq)]
pub struct Records {
    pub meta: Value,
    pub descriptor: Value,
}

impl Records {
    /// `None` until both are there and of one engine, with its region.
    pub fn of(store: &dyn Store, name: &str) -> Option<Self> {
        let [meta, descriptor] = keys(name).map(|key| json(store, &key));
        let (meta, descriptor) = (meta?, descriptor?);
        let is_whole = meta["weir"]["identity"] == descriptor["weir_v2"]["identity"]
            && descriptor["buffers"][0].is_object();
        is_whole.then_some(Self { meta, descriptor })
    }

    pub fn address(&self) -> u64 {
        self.descriptor["buffers"][0]["addr"].as_u64().unwrap()
    }

    pub fn ports(&self) -> [u16; 2] {
        [&self.meta["rpc_port"], &self.descriptor["tcp_data_port"]].map(|port| port.as_u64().unwrap() as u16)
    }
}

/// An engine in a process of its own. Dropping it is a crash.
pub struct Outsider {
    pub process: Process,
    pub records: Records,
    leave: PathBuf,
}

impl Outsider {
    pub const NAME: &str = "outsider";
    pub const SEED: u8 = 99;

    pub fn start(server: &Server) -> Self {
        let (mut command, leave) = (Command::new(env::current_exe().unwrap()), scratch("leave"));
        command
            .args(env::args_os().skip(1))
            .env("WEIR_TEST_JOIN", server.connection())
            .env("WEIR_TEST_LEAVE", &leave);
        // Reserved here, so that no other case takes them after the crash.
        let ports = reserve_ports();
        command.env("MC_MIN_RPC_PORT", ports.start.to_string());
        command.env("MC_MAX_RPC_PORT", (ports.end - 1).to_string());
        let (process, client) = (Process::start(&mut command, &folder().join("log")), server.client());
        eventually("the other process", || Records::of(&*client, Self::NAME).is_some());
        Self { process, records: Records::of(&*client, Self::NAME).unwrap(), leave }
    }

    pub fn exit_cleanly(mut self) {
        fs::write(&self.leave, "").unwrap();
        assert!(self.process.0.wait().unwrap().success());
    }

    /// Plays the part, if this process was started for it.
    pub fn act() -> Option<()> {
        let (connection, leave) = (env::var("WEIR_TEST_JOIN").ok()?, env::var_os("WEIR_TEST_LEAVE")?);
        let ports = ["MC_MIN_RPC_PORT", "MC_MAX_RPC_PORT"].map(|name| (name, env::var(name).unwrap()));
        let ports = ports.each_ref().map(|(name, port)| (*name, port.as_str()));
        let _node = Node::create(&connection, Self::NAME, Self::SEED, &ports).unwrap();
        while !fs::exists(&leave).unwrap() {
            thread::sleep(TIMEOUT / 1000);
        }
        Some(())
    }
}
