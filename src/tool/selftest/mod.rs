//! `weir selftest`: checks the five promises and the rate on every pair of NICs and every GPU.
//!
//! The command touches no device. It gives orders to processes that do, here and under `weir serve`, and
//! kills those that hang.

mod end;
mod host;
mod inventory;
mod messages;
mod pair;
mod plan;
mod relay;
mod report;
mod rounds;
mod row;
mod station;
#[cfg(test)]
mod tests;
mod verdict;

use std::ffi::OsString;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
pub use end::run as be_an_end;
pub use messages::Hello;
pub use relay::attend;
pub use station::Station;

use crate::base::name::Name;
use crate::tool::environment;
use crate::tool::failure::{Failure, Result, failure};
use crate::tool::finding::{Finding, Level};
use crate::tool::link::Link;
use crate::tool::output::{self, Format, count};
use host::Host;
use messages::{OVERTIME, Place, SECONDS_MAX};
use plan::Hosts;
use report::Report;
use rounds::{Rounds, take_stock};
use row::Row;

pub const ABOUT: &str = "\
Check the five promises and the rate on every NIC pair and GPU, in about a minute

Run it first on new hardware, in the server's container and environment, while
the NICs are idle. For each pair it floods a small completion queue, unregisters,
cancels and times out under running transfers, sends bad ranges, and looks for
leaks. Bytes that fall back to TCP count as a miss. Each miss comes with a cure.

MC_TE_FILTERS and CUDA_VISIBLE_DEVICES choose the devices. The report of --json
is meant for a bug ticket: it has no key, password or memory address.";

pub const AFTER_HELP: &str = "\
Examples:
  weir selftest
  weir selftest 10.0.0.1              # there: WEIR_ALLOW=subnet weir serve 10.0.0.1
  weir selftest --json > report.json

Exit codes:
  0  nothing missed
  1  something missed, or a setting is bad
  2  bad usage
  3  the peer is busy, or a link named in --link is not available
  5  the peer cannot be reached, went away, or is another release";

#[derive(Args)]
pub struct Options {
    /// A `weir serve` on another host [default: both ends on this one]
    #[arg(value_name = "HOST[:PORT]")]
    peer: Option<String>,

    /// This host's address, for the peer to call back [default: the one on the route to it]
    #[arg(long, value_name = "ADDRESS", requires = "peer")]
    host: Option<String>,

    /// Links to check, with commas between [default: all that both ends have]
    #[arg(long, value_delimiter = ',')]
    link: Vec<Link>,

    /// The time to share among the checks. With less, all still run, on less memory and with shorter watches
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = value_parser!(u64).range(1..=SECONDS_MAX))]
    seconds: u64,
}

impl Options {
    fn wants(&self, link: Link) -> bool {
        (self.link.is_empty() || self.link.contains(&link)) && (link != Link::Shm || self.peer.is_none())
    }
}

/// # Safety
/// The process has one thread.
pub unsafe fn run(options: &Options, program: &[OsString], format: Format) -> Result<()> {
    let began = Instant::now();
    // The text is not quoted, because a metadata store's URL may hold a password.
    let no_name = |_| failure!(Usage, "give the peer as HOST or HOST:PORT, where `weir serve` listens");
    let peer = options.peer.as_deref().map(Name::parse).transpose().map_err(no_name)?;
    if peer.is_some() && options.link.contains(&Link::Shm) {
        return Err(failure!(Usage, "shm stays on one host; leave out the peer to check it"));
    }
    let own = environment::own_address(options.host.as_deref(), options.peer.as_deref())?;
    // On one host, the last two would make an engine listen beyond loopback.
    let dropped = ["WEIR_METRICS_PORT", "WEIR_BIND", "WEIR_ALLOW"];
    // SAFETY: the same contract.
    unsafe { environment::prepare(&dropped[..if peer.is_some() { 1 } else { 3 }], &[]) };

    let here = Host::here(&own, Station::new(program, &own));
    let there = peer.map(|peer| Host::there(&peer.host, peer.to_string(), own));
    let outcome = check(options, &here, there.as_ref(), began, format);
    there.into_iter().for_each(Host::leave);
    outcome.map_err(|why| Failure { message: report::without_addresses(&why.message), ..why })
}

fn check(options: &Options, here: &Host, there: Option<&Host>, began: Instant, format: Format) -> Result<()> {
    let deadline = began + OVERTIME;
    let (ours, theirs) = std::thread::scope(|scope| {
        let theirs = there.map(|there| scope.spawn(move || take_stock(there, deadline)));
        (take_stock(here, deadline), theirs.map(|thread| thread.join().expect("it does not panic")))
    });
    let (ours, theirs) = (ours?, theirs.transpose()?);
    let hosts = Hosts { here: &ours, there: theirs.as_ref().unwrap_or(&ours) };
    let at_peer =
        |finding: &Finding| Finding { found: format!("at the peer, {}", finding.found), ..finding.clone() };
    let mut findings = ours.findings.clone();
    findings.extend(theirs.iter().flat_map(|theirs| &theirs.findings).map(at_peer));
    if options.link.contains(&Link::Rdma) && hosts.nic_pairs().is_empty() {
        let why = Vec::from_iter(findings.iter().map(|finding| finding.found.as_str()));
        return Err(failure!(Unavailable, "{}; see `weir doctor`", why.join("; ")));
    }

    let mut rows = run_rows(options, [here, there.unwrap_or(here)], hosts, began);
    let error = there.and_then(Host::loss).or(here.loss()).cloned();
    findings.extend(verdict::judge_rails(hosts, &mut rows));
    findings.extend(report::misses(&rows));
    let unchecked = rows.iter().filter(|row| row.checks.is_empty()).count();
    if unchecked > 0 && error.is_none() {
        let found = format!("it ran out before {}", count(unchecked, "row"));
        findings.push(Finding::new(
            Level::Fail,
            "time",
            found,
            "give more --seconds, or fewer NICs in MC_TE_FILTERS",
        ));
    }
    if rows.iter().any(|row| hosts.has_software_nic(row)) {
        findings.push(Finding {
            level: Level::Note,
            ..Finding::ok("rate", "a software NIC has no port's rate to reach")
        });
    }
    let misses = findings.iter().filter(|finding| finding.level == Level::Fail).count();
    let (ok, seconds) = (misses == 0 && error.is_none(), began.elapsed().as_secs_f64());
    let report = Report { ok, seconds, here: &ours, there: theirs.as_ref(), rows: &rows, findings, error };
    match format {
        Format::Json => output::json(&report.json())?,
        Format::Text => report.lines().iter().try_for_each(|line| output::line(line))?,
    }
    let missed = (misses > 0).then(|| failure!(Failed, "the selftest has {}", count(misses, "failure")));
    match report.error.or(missed) {
        Some(why) => Err(Failure { is_reported: true, ..why }),
        None if format == Format::Text => output::line(&format!("Nothing missed, in {seconds:.0} s.")),
        None => Ok(()),
    }
}

/// The pairs of NICs come before the GPUs, which use those that connect.
fn run_rows(options: &Options, ends_on: [&Host; 2], hosts: Hosts<'_>, began: Instant) -> Vec<Row> {
    let streams = Vec::from_iter([Link::Shm, Link::Tcp].into_iter().filter(|&link| options.wants(link)));
    let mut pairs = if options.wants(Link::Rdma) { hosts.nic_pairs() } else { Vec::new() };
    let sizes = [pairs.len(), hosts.gpu_count(), streams.len() + usize::from(pairs.len() > 1)];
    let mut rounds = Rounds::new(ends_on, hosts, began, options.seconds, &sizes);
    rounds.run(&mut pairs, OVERTIME / 2);
    let connected = Vec::from_iter(pairs.iter().filter(|row| row.is_connected()).filter_map(Row::nics));
    let mut gpus = hosts.gpus(&connected, streams.first().copied());
    rounds.run(&mut gpus, OVERTIME / 6);
    let on_stream = |&link| Row::new(link, Place::default(), Place::default());
    let mut rest =
        Vec::from_iter(plan::all_nics(&connected).into_iter().chain(streams.iter().map(on_stream)));
    rounds.run(&mut rest, Duration::ZERO);
    [pairs, gpus, rest].concat()
}
