//! `weir bench`: moves a model-shaped KV cache to and from a peer process, on each link in turn.

mod cache;
mod control;
mod measure;
mod pattern;
mod peer;
mod progress;
mod shape;
mod table;
mod target;

use std::ffi::CStr;

use clap::{Args, value_parser};
pub use target::serve;

use crate::engine::Engine;
use crate::environment::Variables;
use crate::failure::{Kind, Result, failure};
use crate::headroom;
use crate::link::{Link, Op};
use crate::output::size;
use measure::Pair;
use shape::{BLOCK_TOKENS, Shape};
use table::Table;

const LOOPBACK: &CStr = c"127.0.0.1";

pub const ABOUT: &str = "\
Move a KV cache between two local processes, check it and time it

The cache is DeepSeek-V3's: 122 regions of scattered 16 and 128 KiB blocks.
Each round moves all of it with one TransferSync and then checks every byte.
GB/s is 10^9 bytes a second, in the median round. The 4 KiB figures come from
1000 single transfers. The engine's counters say which link carried the bytes.

MC_FORCE_TCP, WEIR_SAME_HOST and WEIR_BIND are ignored. Other MC_* and WEIR_*
variables apply, and the report names them.";

pub const AFTER_HELP: &str = "\
Examples:
  weir bench
  weir bench --link shm,tcp --op read --tokens 32768

Exit codes:
  0  every byte arrived
  1  a transfer or the peer process failed
  2  bad usage
  3  too little memory, or a link named in --link is not available
  4  wrong bytes arrived";

#[derive(Args)]
pub struct Options {
    /// Links to run, with commas between [default: all that this machine has]
    #[arg(long, value_delimiter = ',')]
    link: Vec<Link>,

    /// Pull from the peer, or push to it [default: both]
    #[arg(long, value_delimiter = ',')]
    op: Vec<Op>,

    /// Prompt length, rounded up to 128; each side needs 70 kB a token
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    tokens: u32,

    /// Times to move the cache for each row
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=100_000))]
    rounds: u32,
}

pub fn run(options: &Options, variables: &Variables) -> Result<()> {
    let shape = Shape::holding(options.tokens);
    check_memory(shape)?;
    let mut table = Table::introduce(shape, options.rounds, variables)?;
    for link in chosen(Link::ALL, &options.link) {
        match run_link(link, shape, options, &mut table) {
            // Any machine has TCP, so a run that succeeds has measured something.
            Err(why) if why.kind == Kind::Unavailable && options.link.is_empty() && link != Link::Tcp => {
                table.leave_out(link, &why);
            }
            result => result.map_err(|why| why.context(link))?,
        }
    }
    table.conclude()
}

fn run_link(link: Link, shape: Shape, options: &Options, table: &mut Table) -> Result<()> {
    let engine = Engine::start(LOOPBACK, link)?;
    let mut pair = Pair::prepare(&engine, link, shape)?;
    for op in chosen(Op::ALL, &options.op) {
        table.add(&pair.measure(op, options.rounds)?)?;
    }
    pair.release()
}

/// Naming none means all.
fn chosen<T: PartialEq, const N: usize>(all: [T; N], named: &[T]) -> impl Iterator<Item = T> {
    all.into_iter().filter(move |one| named.is_empty() || named.contains(one))
}

/// Mapping too much succeeds, and the kernel then kills some process, perhaps not this one.
fn check_memory(shape: Shape) -> Result<()> {
    const ENGINES_BYTES: u64 = 64 << 20;
    // Page tables, descriptors and a NIC's page lists stay under a hundredth of the caches.
    let caches_bytes = |shape: Shape| 2 * (shape.bytes() + shape.bytes() / 100);
    let needed = ENGINES_BYTES + caches_bytes(shape);
    let Some(room) = headroom::measure().filter(|room| room.bytes < needed) else { return Ok(()) };
    let cure = match room.bytes.saturating_sub(ENGINES_BYTES) / caches_bytes(Shape::holding(BLOCK_TOKENS)) {
        0 => "free some memory".into(),
        blocks => format!("use --tokens {} or fewer", blocks * u64::from(BLOCK_TOKENS)),
    };
    Err(failure!(
        Unavailable,
        "{} tokens need {} of memory for the two processes, but {} is available {}; {cure}",
        shape.tokens(),
        size(needed),
        size(room.bytes),
        room.bound
    ))
}
