//! The `weir` command. It reaches the engine only through the C ABI, as any other program would.

mod bench;
mod engine;
mod environment;
mod failure;
mod headroom;
mod link;
mod output;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Moves KV cache between LLM servers over RDMA, TCP and shared memory
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Move a KV cache between two local processes, check it and time it
    #[command(long_about = bench::ABOUT, after_help = bench::AFTER_HELP)]
    Bench(bench::Options),
    /// The other end of `bench`, which starts it
    #[command(hide = true)]
    BenchPeer,
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Bench(options) => {
            // SAFETY: no other thread has been started.
            let variables = unsafe { environment::prepare() };
            bench::run(&options, &variables)
        }
        Command::BenchPeer => bench::serve(),
    };
    result.map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}
