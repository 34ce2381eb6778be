//! `weir bench`: moves a model-shaped KV cache to and from a peer, on each link in turn.

pub mod budget;
mod cache;
mod limit;
mod measure;
pub mod messages;
mod model;
mod shape;
mod table;
pub mod target;

use std::ffi::OsString;

use clap::{Args, value_parser};

use crate::tool::allocation::Location;
use crate::tool::control::Control;
use crate::tool::control::process::{self, Process, Words};
use crate::tool::control::remote::{self, Remote};
use crate::tool::cuda::Gpu;
use crate::tool::engine::{Engine, c_text};
use crate::tool::environment;
use crate::tool::failure::{Failure, Kind, Result, failure};
use crate::tool::link::{Link, Op};
use crate::tool::output::Format;
use budget::{Caches, check_memory};
use limit::Limit;
use measure::Pair;
use messages::Setup;
use model::Model;
use shape::Shape;
use table::{Run, Table};

pub const ABOUT: &str = "\
Move a model's KV cache on this host or to another, check it and time it

The cache has two regions for each layer, and its blocks are scattered. Each
round moves all of it with one TransferSync and then checks every byte.
GB/s is 10^9 bytes a second, in the median round. The 4 KiB figures come from
1000 single transfers. The engine's counters say which link carried the bytes.
With a cache on a GPU, one large cuMemcpy there is timed too, as the limit.

MC_FORCE_TCP and WEIR_SAME_HOST are ignored, and without --peer so are WEIR_BIND
and WEIR_ALLOW. Other MC_* and WEIR_* variables apply, and the report names them.";

pub const AFTER_HELP: &str = "\
Examples:
  weir bench
  weir bench --link shm,tcp --op read --tokens 32768
  weir bench --memory cuda:0 --peer-memory cuda:1
  weir bench --peer 10.0.0.1 --model llama3-70b --tp 8    # there: weir serve 10.0.0.1

Exit codes:
  0  every byte arrived
  1  a transfer or the peer failed
  2  bad usage
  3  too little memory, no such GPU, a busy peer, or no link that --link names
  4  wrong bytes arrived
  5  the peer cannot be reached";

#[derive(Args)]
pub struct Options {
    /// A `weir serve` on another host [default: a second process on this one]
    #[arg(long, value_name = "HOST[:PORT]")]
    peer: Option<String>,

    /// This host's address, for the peer to call back [default: the one on the route to it]
    #[arg(long, value_name = "HOST[:PORT]", requires = "peer")]
    host: Option<String>,

    /// Links to run, with commas between [default: all that both ends have]
    #[arg(long, value_delimiter = ',')]
    link: Vec<Link>,

    /// Pull from the peer, or push to it [default: both]
    #[arg(long, value_delimiter = ',')]
    op: Vec<Op>,

    /// Where the cache lies: host, cuda or cuda:N
    #[arg(long, value_name = "WHERE", default_value = "host")]
    memory: Location,

    /// Where the peer's cache lies [default: as --memory]
    #[arg(long, value_name = "WHERE")]
    peer_memory: Option<Location>,

    /// Whose cache to move
    #[arg(long, default_value = "deepseek-v3")]
    model: Model,

    /// Tensor-parallel ranks; the cache is that of one
    #[arg(long, value_name = "N", default_value_t = 1)]
    tp: u32,

    /// Tokens in a block: 16, 32, 64, 128 or 256 [default: 128 for deepseek-v3, else 16]
    #[arg(long, value_name = "N")]
    block_tokens: Option<u32>,

    /// Prompt length, rounded up to whole blocks
    #[arg(long, value_name = "N", default_value_t = 4096)]
    tokens: u32,

    /// Times to move the cache for each row
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=100_000))]
    rounds: u32,
}

/// # Safety
/// The process has one thread.
pub unsafe fn run(options: &Options, program: &[OsString], format: Format) -> Result<()> {
    let is_remote = options.peer.is_some();
    // SAFETY: the same contract.
    let variables = unsafe {
        match is_remote {
            true => environment::prepare(&["MC_FORCE_TCP"], &[("WEIR_SAME_HOST", "off")]),
            // The last two would make an engine listen beyond loopback, or refuse it.
            false => {
                environment::prepare(&["MC_FORCE_TCP", "WEIR_SAME_HOST", "WEIR_ALLOW", "WEIR_BIND"], &[])
            }
        }
    };
    if is_remote && options.link.contains(&Link::Shm) {
        return Err(failure!(Usage, "shm stays on one host; leave out --peer to measure it"));
    }
    let block_tokens = options.block_tokens.unwrap_or(options.model.usual_block_tokens());
    let shape = Shape::new(options.model, options.tp, block_tokens, options.tokens)?;
    check_memory(shape, if is_remote { Caches::One } else { Caches::Two })?;
    let memories = [options.memory, options.peer_memory.unwrap_or(options.memory)];
    let gpu = find_gpu(&memories[..if is_remote { 1 } else { 2 }])?;
    let run =
        Run { shape, rounds: options.rounds, peer: options.peer.as_deref(), memories, gpu: gpu.as_ref() };
    let mut table = Table::introduce(&run, &variables, format)?;
    for link in chosen(Link::ALL, &options.link).filter(|&link| !is_remote || link != Link::Shm) {
        match run_link(&Setup { link, shape, memory: memories[1] }, options, program, &mut table) {
            Err(why) if why.message.contains(remote::BUSY) => return Err(why),
            // Any machine has TCP, so a run that succeeds has measured something.
            Err(why) if why.kind == Kind::Unavailable && options.link.is_empty() && link != Link::Tcp => {
                table.leave_out(link, &why);
            }
            result => result.map_err(|why| why.context(link))?,
        }
    }
    table.conclude(gpu.map(|gpu| Limit::measure(&gpu, shape.bytes())).transpose()?)
}

/// Makes sure of each GPU before anything is measured, and gives the first.
fn find_gpu(memories: &[Location]) -> Result<Option<Gpu>> {
    let advise = |why: Failure| {
        Failure::new(why.kind, format!("{}; check `weir doctor`, or use --memory host", why.message))
    };
    memories.iter().try_fold(None, |first: Option<Gpu>, memory| Ok(first.or(memory.open().map_err(advise)?)))
}

fn run_link(setup: &Setup, options: &Options, program: &[OsString], table: &mut Table) -> Result<()> {
    let host = environment::own_address(options.host.as_deref(), options.peer.as_deref())?;
    let engine = Engine::start(&host, setup.link)?;
    let mut peer: Box<dyn Control> = match &options.peer {
        Some(peer) => Box::new(call(&engine, peer, setup)?),
        None => Box::new(start_peer(program, setup)?),
    };
    peer.send(setup)?;
    let mut pair = Pair::prepare(&engine, peer, setup, options.memory)?;
    for op in chosen(Op::ALL, &options.op) {
        table.add(&pair.measure(op, options.rounds)?)?;
    }
    pair.release()
}

/// Makes sure of the link before either side spends memory.
fn call<'engine>(engine: &'engine Engine, peer: &str, setup: &Setup) -> Result<Remote<'engine>> {
    let chosen = remote::find_server(engine, peer)?;
    if chosen.link != setup.link.to_string() {
        return Err(failure!(Unavailable, "the engine chose {}, because {}", chosen.link, chosen.why));
    }
    let mut remote = Remote::call(engine, &c_text(peer))?;
    remote.timeout = setup.shape.timeout();
    Ok(remote)
}

fn start_peer(program: &[OsString], setup: &Setup) -> Result<Process> {
    let words = Words {
        name: "the peer process",
        if_killed: "if memory ran out, lower --tokens",
        if_silent: "check that the machine is not swapping",
    };
    let mut command = process::command(program, "bench-peer");
    // Shared memory takes both sides, so the peer alone can rule it out.
    command.env("WEIR_SAME_HOST", if setup.link == Link::Tcp { "off" } else { "on" });
    Process::start(command, words, setup.shape.timeout())
}

/// Naming none means all.
fn chosen<T: PartialEq, const N: usize>(all: [T; N], named: &[T]) -> impl Iterator<Item = T> {
    all.into_iter().filter(move |one| named.is_empty() || named.contains(one))
}
