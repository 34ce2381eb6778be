//! An engine with one registered buffer, for tests that need the Rust API.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use weir::internal::base::error::Result;
use weir::internal::base::settings::Settings;
use weir::internal::engine::{Engine, Span};
use weir::internal::memory::RegionSpec;
use weir::internal::wire::Op;

pub const TIMEOUT: Duration = Duration::from_secs(120);

pub const KEY: &str = "correct-horse-battery-staple";

/// The path of a file that holds `KEY`, and that goes with the process.
pub fn key_file() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        // SAFETY: the name is a C string.
        let path = format!("/proc/self/fd/{}", unsafe { libc::memfd_create(c"key".as_ptr(), 0) });
        std::fs::write(&path, KEY).unwrap();
        path
    });
    &PATH
}

pub struct Node {
    pub engine: Arc<Engine>,
    pub address: u64,
    memory: Vec<u8>,
}

pub fn pattern(seed: u8, length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8 ^ seed).collect()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Node {
    pub fn new(variables: &[(&str, &str)], mut memory: Vec<u8>) -> Self {
        // The same on any number of cores.
        let variables = [variables, &[("WEIR_LANES", "1")]].concat();
        let lookup = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        let engine =
            Engine::create("P2PHANDSHAKE", "127.0.0.1", Settings::from_source(&lookup).unwrap()).unwrap();
        let address = memory.as_mut_ptr() as u64;
        // SAFETY: `drop` destroys the engine before the memory goes.
        unsafe {
            engine.registrar.register(vec![RegionSpec::host(address, memory.len() as u64, "cpu:0", true)])
        }
        .unwrap();
        Self { engine, address, memory }
    }

    /// Only while no transfer uses the buffer.
    pub fn memory(&mut self) -> &mut [u8] {
        std::hint::black_box(&mut self.memory)
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.engine.counters().by_name(name).unwrap()
    }

    /// The whole buffer in blocks, each to the same place in `other`'s.
    pub fn blocks(&self, other: &Self, bytes: usize) -> Vec<Span> {
        let span = |at| Span {
            local: self.address + at as u64,
            remote: other.address + at as u64,
            length: bytes as u64,
        };
        (0..self.memory.len()).step_by(bytes).map(span).collect()
    }

    pub fn start(&self, peer: &str, op: Op, spans: &[Span]) -> u64 {
        // SAFETY: tests keep each local range alive until its batch has ended.
        unsafe { self.engine.batches.transfer_async(peer, op, spans.iter().copied()) }.unwrap()
    }

    pub fn finish(&self, batch: u64) -> Result<()> {
        self.engine.batches.wait(batch, Some(TIMEOUT))
    }

    pub fn transfer(&self, peer: &str, op: Op, spans: &[Span]) -> Result<()> {
        self.finish(self.start(peer, op, spans))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.engine.destroy();
    }
}
