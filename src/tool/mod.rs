//! The `weir` command. It drives engines only through the C ABI, as any other program would.

mod allocation;
mod bench;
mod control;
mod cuda;
mod doctor;
mod engine;
mod environment;
mod failure;
mod finding;
mod headroom;
mod kernel;
mod keygen;
mod link;
mod list;
mod memory;
mod output;
mod pattern;
mod ping;
mod progress;
mod selftest;
mod serve;
mod stats;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use output::Format;

const AFTER_HELP: &str = "\
Start with `weir doctor`, and on RDMA or GPUs go on with `weir selftest`.
`weir help COMMAND` has examples and exit codes.
Each command reads the same MC_* and WEIR_* variables as the library.";

/// Moves KV cache between LLM servers over RDMA, TCP and shared memory
#[derive(Parser)]
#[command(version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Print JSON, one object on each line; a failure is {"error": ...}
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Check this host's NICs, limits, device runtimes, settings and Python
    #[command(long_about = doctor::ABOUT, after_help = doctor::AFTER_HELP)]
    Doctor(doctor::Options),
    /// Check the five promises and the rate on every NIC pair and GPU, in about a minute
    #[command(long_about = selftest::ABOUT, after_help = selftest::AFTER_HELP)]
    Selftest(selftest::Options),
    /// List the Weir engines that run on this host
    #[command(long_about = list::ABOUT, after_help = list::AFTER_HELP)]
    List,
    /// Open a Weir or Mooncake engine, and say which link was chosen and why
    #[command(long_about = ping::ABOUT, after_help = ping::AFTER_HELP)]
    Ping(ping::Options),
    /// Show a running engine's links, NICs and peers, live
    #[command(long_about = stats::ABOUT, after_help = stats::AFTER_HELP)]
    Stats(stats::Options),
    /// Move a model's KV cache on this host or to another, check it and time it
    #[command(long_about = bench::ABOUT, after_help = bench::AFTER_HELP)]
    Bench(bench::Options),
    /// Be the other end of `selftest`, `bench --peer` and `ping`
    #[command(long_about = serve::ABOUT, after_help = serve::AFTER_HELP)]
    Serve(serve::Options),
    /// Make a secret for WEIR_KEY_FILE
    #[command(long_about = keygen::ABOUT, after_help = keygen::AFTER_HELP)]
    Keygen(keygen::Options),
    /// The other end of `bench`, which starts it
    #[command(hide = true)]
    BenchPeer,
    /// One end of a `selftest`, which starts it
    #[command(hide = true)]
    SelftestEnd,
}

/// Runs the command, and gives its exit code. `program` is a command line that starts it again, and
/// `arguments` are those that follow it.
///
/// # Safety
/// The process has one thread.
pub unsafe fn main(program: &[OsString], arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { command, json } = Arguments::parse_from(["weir".into()].into_iter().chain(arguments));
    let format = if json { Format::Json } else { Format::Text };
    // Only an interpreter needs arguments to start the command.
    let own_python = (program.len() > 1).then(|| program[0].as_os_str());
    // SAFETY: the same contract.
    let result = unsafe {
        match command {
            Command::Doctor(options) => doctor::run(&options, own_python, format),
            Command::Selftest(options) => selftest::run(&options, program, format),
            Command::List => list::run(format),
            Command::Ping(options) => ping::run(&options, format),
            Command::Stats(options) => stats::run(&options, format),
            Command::Bench(options) => bench::run(&options, program, format),
            Command::Serve(options) => {
                environment::log_by_default("warning");
                serve::run(&options, program, format)
            }
            Command::Keygen(options) => keygen::run(&options, format),
            Command::BenchPeer => bench::target::lend_to_parent(),
            Command::SelftestEnd => selftest::be_an_end(),
        }
    };
    result.map_or_else(|failure| output::report(&failure, format), |()| 0)
}
