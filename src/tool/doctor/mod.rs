//! `weir doctor`: what on this host would stop Weir or slow it, and the fix for each.

mod access;
mod gpus;
mod limits;
pub mod nics;
mod pods;
mod python;
pub mod runtimes;
mod settings;
mod trial;

use std::ffi::{OsStr, OsString};

use clap::Args;
use serde_json::json;

use crate::tool::environment;
use crate::tool::failure::{Failure, Result, failure};
use crate::tool::finding::{Finding, Level};
use crate::tool::output::{self, Format, count};

pub const ABOUT: &str = "\
Check this host's NICs, limits, device runtimes, settings and Python

Run it where the server runs: the same container, user and environment. It opens
each RDMA device as an engine would, and moves 1 MiB through it between two
engines on this host. It starts CUDA to try each GPU's copies. It sends nothing
to other hosts; `weir ping` does that.";

pub const AFTER_HELP: &str = "\
Examples:
  weir doctor
  weir doctor --python /opt/vllm/bin/python
  weir doctor --strict --json      # as a check before a server starts

Exit codes:
  0  nothing failed
  1  something failed or, with --strict, drew a warning
  2  bad usage";

#[derive(Args)]
pub struct Options {
    /// Count warnings as failures
    #[arg(long)]
    strict: bool,

    /// The server's interpreter [default: the one that has this command, else python3]
    #[arg(long, value_name = "PATH")]
    python: Option<OsString>,
}

/// # Safety
/// The process has one thread.
pub unsafe fn run(options: &Options, own_python: Option<&OsStr>, format: Format) -> Result<()> {
    let (mut findings, bad_variables) = settings::check();
    let interpreter = options.python.as_deref().or(own_python).unwrap_or("python3".as_ref());
    findings.extend(python::check(interpreter, options.python.is_some()));
    let wishes = nics::Wishes::from_environment(&bad_variables);
    // The trials stay on loopback, and choose their own links.
    let mut dropped = vec!["WEIR_BIND", "WEIR_ALLOW", "WEIR_ENCRYPT", "WEIR_METRICS_PORT", "MC_FORCE_TCP"];
    dropped.extend(bad_variables.iter().map(String::as_str));
    // SAFETY: the same contract, and checking the settings starts no thread.
    unsafe { environment::prepare(&dropped, &[]) };
    findings.push(trial::on_this_host());
    let (about_nics, has_nics) = nics::check(&wishes);
    findings.extend(about_nics.into_iter().chain(limits::check(has_nics)).chain(runtimes::check(has_nics)));

    let number = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (failures, warnings) = (number(Level::Fail), number(Level::Warn));
    let is_well = failures == 0 && (warnings == 0 || !options.strict);
    let summary = format!("{}, {}", count(failures, "failure"), count(warnings, "warning"));
    if format == Format::Json {
        output::json(
            &json!({"ok": is_well, "failures": failures, "warnings": warnings, "findings": findings}),
        )?;
    } else {
        findings.iter().flat_map(Finding::lines).try_for_each(|line| output::line(&line))?;
        output::line("")?;
    }
    match format {
        _ if !is_well => Err(Failure { is_reported: true, ..failure!(Failed, "{summary}") }),
        Format::Text => output::line(&summary),
        Format::Json => Ok(()),
    }
}
