//! Weir's own CPU time for each RDMA descriptor, from submit to the end of one wait for the batch.
//!
//! `cargo bench --bench host_cost [-- WORD]` prints a table of the shapes whose names hold WORD. The NIC
//! completes at once and moves nothing, so the figures leave out libibverbs and say nothing of line rate.

#[allow(dead_code)]
#[path = "../tests/engine/instant_nic.rs"]
mod instant_nic;

use std::sync::Arc;
use std::time::Duration;

use instant_nic::InstantNic;
use weir::internal::base::settings::Settings;
use weir::internal::engine::{Engine, Request, Span};
use weir::internal::link::rdma::discover::Discovered;
use weir::internal::memory::RegionSpec;
use weir::internal::wire::Op;
use weir::internal::wire::topology::Topology;

/// DeepSeek-V3's KV cache: 61 layers of two tensors, with blocks of these sizes.
const REGIONS: u64 = 122;
const MODEL_BLOCKS: [u64; 2] = [128 << 10, 16 << 10];
const SMALL_BLOCKS: [u64; 2] = [4 << 10; 2];
const BLOCKS_PER_REGION: u64 = 2048;
/// With a gap, so that no two regions are adjacent.
const REGION_STRIDE: u64 = (BLOCKS_PER_REGION + 16) * MODEL_BLOCKS[0];
const ROUNDS: usize = 21;
const DESCRIPTORS_PER_ROUND: usize = 500_000;

struct Shape {
    name: &'static str,
    block_bytes: [u64; 2],
    /// In each region.
    blocks: u64,
    /// Each descriptor is in another region than the one before it.
    by_block: bool,
}

const SHAPES: [Shape; 6] = [
    Shape { name: "128 and 16 KiB, by region", block_bytes: MODEL_BLOCKS, blocks: 1024, by_block: false },
    Shape { name: "128 and 16 KiB, by region", block_bytes: MODEL_BLOCKS, blocks: 32, by_block: false },
    Shape { name: "4 KiB, by region", block_bytes: SMALL_BLOCKS, blocks: 1024, by_block: false },
    Shape { name: "4 KiB, by block", block_bytes: SMALL_BLOCKS, blocks: 1024, by_block: true },
    Shape { name: "128 and 16 KiB, by block", block_bytes: MODEL_BLOCKS, blocks: 1024, by_block: true },
    Shape { name: "128 and 16 KiB, by block", block_bytes: MODEL_BLOCKS, blocks: 1, by_block: true },
];

struct Node {
    engine: Arc<Engine>,
    nic: Arc<InstantNic>,
    start: u64,
}

impl Node {
    fn start() -> Self {
        let settings = Settings::from_source(&|_| None).unwrap();
        let engine = Engine::create("P2PHANDSHAKE", "127.0.0.1", settings).unwrap();
        let nic = Arc::new(InstantNic::new("instant"));
        let topology = Topology::parse(r#"{"cpu:0": [["instant"], []]}"#).unwrap();
        engine.transports.install_nics(Discovered { nics: vec![nic.clone()], topology }).unwrap();
        let (bytes, flags) = ((REGIONS * REGION_STRIDE) as usize, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping. It takes no memory, and a link that touched it would crash the benchmark.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED, "cannot reserve {bytes} bytes of addresses; check `ulimit -v`");
        let start = start as u64;
        let region = |index| {
            let bytes = BLOCKS_PER_REGION * MODEL_BLOCKS[index as usize % 2];
            RegionSpec::host(start + index * REGION_STRIDE, bytes, "cpu:0", true)
        };
        // SAFETY: the mapping is never removed.
        unsafe { engine.registrar.register(Vec::from_iter((0..REGIONS).map(region))) }.unwrap();
        Self { engine, nic, start }
    }
}

impl Shape {
    /// No two are adjacent on either side.
    fn spans(&self, local: &Node, remote: &Node) -> Vec<Span> {
        let span = |index: u64| {
            let (region, block) = match self.by_block {
                true => (index % REGIONS, index / REGIONS),
                false => (index / self.blocks, index % self.blocks),
            };
            let length = self.block_bytes[region as usize % 2];
            let offset = |step| region * REGION_STRIDE + block * step % (BLOCKS_PER_REGION / 2) * 2 * length;
            Span { local: local.start + offset(389), remote: remote.start + offset(701), length }
        };
        (0..REGIONS * self.blocks).map(span).collect()
    }
}

/// The sum over all threads, so that work handed to a rail's thread is counted too.
fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The median over the rounds, in nanoseconds for each descriptor.
fn measure(node: &Node, spans: &[Span], transfer: impl Fn()) -> f64 {
    let (batches, posted_before) = (DESCRIPTORS_PER_ROUND / spans.len(), node.nic.posted_bytes());
    let round = |_| {
        let began = cpu_time();
        (0..batches).for_each(|_| transfer());
        (cpu_time() - began).as_nanos() as f64 / (batches * spans.len()) as f64
    };
    let mut costs: Vec<f64> = (0..ROUNDS).map(round).collect();
    let bytes = (ROUNDS * batches) as u64 * spans.iter().map(|span| span.length).sum::<u64>();
    assert_eq!(node.nic.posted_bytes() - posted_before, bytes, "the NIC was not given each byte once");
    costs.sort_by(f64::total_cmp);
    costs[ROUNDS / 2]
}

fn main() {
    let word = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).unwrap_or_default();
    let (node, peer) = (Node::start(), Node::start());
    let (engine, name) = (&node.engine, peer.engine.name());
    let segment = engine.peers.open_segment(name).unwrap();
    println!(
        "| Blocks, and their order | Descriptors in a batch | `TransferSync`, ns | submit and wait, ns |"
    );
    println!("|---|---|---|---|");
    for shape in SHAPES.iter().filter(|shape| shape.name.contains(&word)) {
        let spans = shape.spans(&node, &peer);
        let in_one_call = measure(&node, &spans, || {
            // SAFETY: every local range is registered.
            unsafe {
                engine.batches.transfer_sync(name, Op::Read, spans.iter().copied(), Duration::from_secs(60))
            }
            .unwrap();
        });
        let in_a_batch = measure(&node, &spans, || {
            let batch = engine.batches.allocate_batch(spans.len()).unwrap();
            let requests = spans.iter().map(|&span| Ok(Request { op: Op::Write, segment, span }));
            // SAFETY: every local range is registered.
            unsafe { engine.batches.submit(batch, requests, None) }.unwrap();
            engine.batches.wait(batch, None).and_then(|()| engine.batches.free_batch(batch)).unwrap();
        });
        println!("| {} | {} | {in_one_call:.0} | {in_a_batch:.0} |", shape.name, spans.len());
    }
    [node, peer].iter().for_each(|node| node.engine.destroy());
}
