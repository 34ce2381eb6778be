//! `weir serve`: an engine that serves one `weir selftest` or `weir bench --peer` after another.

use std::ffi::{CString, OsString};
use std::time::{Duration, Instant};

use crate::base::error::printable;
use crate::base::name::Name;
use crate::base::settings::Settings;
use clap::Args;
use serde_json::{Value, json};

use crate::tool::allocation::Location;
use crate::tool::bench::budget::{Caches, check_memory};
use crate::tool::bench::messages::Setup;
use crate::tool::bench::target::lend;
use crate::tool::control::remote::{HELLO, PING_BYTES, POLL_EVERY, Remote};
use crate::tool::control::{Control, unreadable};
use crate::tool::engine::{Engine, NO_STORE};
use crate::tool::failure::{Kind, Result, failure};
use crate::tool::link::Link;
use crate::tool::memory::Access;
use crate::tool::output::{self, Format, size};
use crate::tool::selftest::{self, Station};

pub const ABOUT: &str = "\
Be the other end of `selftest`, `bench --peer` and `ping`

It uses RDMA if this host has it, and always takes TCP. It serves one caller at
a time, and keeps no cache between them. Another host needs WEIR_ALLOW here, or
WEIR_KEY_FILE on both. Whoever is admitted can fill the free memory of this host
and its GPUs, and learn its hardware and settings.";

pub const AFTER_HELP: &str = "\
Examples:
  WEIR_ALLOW=subnet weir serve 10.0.0.1   # elsewhere: weir selftest 10.0.0.1
  WEIR_ALLOW=10.0.0.2 weir serve 10.0.0.1:15001 --idle-limit 600

Exit codes:
  0  the idle limit was reached
  1  the engine could not start
  2  bad usage
  3  MC_FORCE_HCA is set, and no NIC works";

#[derive(Args)]
pub struct Options {
    /// This host's address, as the other host dials it. The port is 12001 unless given
    #[arg(value_name = "HOST[:PORT]")]
    address: String,

    /// Exit after this long with no caller [default: run until interrupted]
    #[arg(long, value_name = "SECONDS")]
    idle_limit: Option<u64>,
}

fn tell(format: Format, text: &str, event: &Value) -> Result<()> {
    if format == Format::Json { output::json(event) } else { output::line(&printable(text)) }
}

pub fn run(options: &Options, program: &[OsString], format: Format) -> Result<()> {
    let mut wanted = Name::parse(&options.address).map_err(|why| failure!(Usage, "{why}"))?;
    if wanted.literal().is_some_and(|address| address.ip().is_unspecified()) {
        return Err(failure!(
            Usage,
            "no peer can dial {}; name this host's address, and set WEIR_BIND to listen more widely",
            wanted.host
        ));
    }
    let settings = Settings::from_environment().map_err(|why| failure!(Failed, "{why}"))?;
    wanted.port.get_or_insert(settings.default_port);
    let engine = Engine::create(NO_STORE, &wanted.to_string())?.with(None)?;
    let _for_pings = engine.allocate(PING_BYTES, Access::OpenToPeers)?;
    announce(&engine, &wanted, format)?;

    let station = Station::for_callers(program, &wanted.host);
    let mut idle_since = Instant::now();
    while options.idle_limit.is_none_or(|seconds| idle_since.elapsed() < Duration::from_secs(seconds)) {
        for (caller, _) in engine.take_notices()?.into_iter().filter(|(_, text)| text == HELLO) {
            serve_one(&engine, &station, caller, format)?;
            idle_since = Instant::now();
        }
        std::thread::sleep(4 * POLL_EVERY);
    }
    Ok(())
}

fn announce(engine: &Engine, wanted: &Name, format: Format) -> Result<()> {
    let (name, metrics_port) =
        (engine.name()?.to_string_lossy().into_owned(), engine.metrics()?.metrics_port);
    let nics: Vec<_> = engine.nics()?.into_iter().map(|nic| nic.device).collect();
    if format == Format::Json {
        return output::json(
            &json!({"event": "listening", "name": name, "nics": nics, "metrics_port": metrics_port}),
        );
    }
    if wanted.port != Some(0) && name != wanted.to_string() {
        output::line(&format!("{wanted} is taken."))?;
    }
    let links = if nics.is_empty() { "TCP".into() } else { format!("TCP, and RDMA on {}", nics.join(", ")) };
    output::line(&format!("Serving at {name} over {links}"))?;
    metrics_port.map_or(Ok(()), |port| output::line(&format!("Metrics are on port {port}")))?;
    output::line(&format!("On the other host: weir selftest {name}, or weir bench --peer {name}"))
}

enum Wish {
    Selftest(selftest::Hello),
    Bench(Setup),
}

impl Wish {
    fn read(message: Value) -> Result<Self> {
        if message.get("selftest").is_some() {
            return serde_json::from_value(message).map(Self::Selftest).map_err(unreadable);
        }
        let setup: Setup = serde_json::from_value(message).map_err(unreadable)?;
        check_memory(setup.shape.checked()?, Caches::One).map(|()| Self::Bench(setup))
    }
}

/// Fails only if the output does: one caller's failure is no reason to stop.
fn serve_one(engine: &Engine, station: &Station, caller: CString, format: Format) -> Result<()> {
    let (peer, mut remote) = (caller.to_string_lossy().into_owned(), Remote::caller(engine, caller));
    let control: &mut dyn Control = &mut remote;
    let outcome = match control.send(&Result::Ok(())).and_then(|()| control.receive()).and_then(Wish::read) {
        Ok(Wish::Selftest(hello)) => {
            tell(
                format,
                &format!("{peer}: selftest, whose orders travel without RDMA"),
                &json!({"event": "selftest", "peer": peer}),
            )?;
            selftest::attend(station, &hello, &mut remote)
        }
        Ok(Wish::Bench(setup)) => {
            let (link, shape, memory) = (setup.link, setup.shape, setup.memory.to_string());
            let text = format!("{peer}: lending {} of {memory} memory for {link}", size(shape.bytes()));
            tell(
                format,
                &text,
                &json!({"event": "lending", "peer": peer, "link": link, "bytes": shape.bytes(), "memory": memory}),
            )?;
            // The caller fills or checks its own cache, and moves it, between two orders.
            remote.timeout = 4 * shape.timeout();
            lend(engine, &setup, &mut remote).map_err(|why| match link {
                Link::Tcp
                    if why.kind == Kind::Unavailable
                        && setup.memory == Location::Host
                        && engine.nics().is_ok_and(|nics| !nics.is_empty()) =>
                {
                    failure!(
                        Unavailable,
                        "{}; for TCP alone, start `weir serve` with MC_FORCE_TCP=1",
                        why.message
                    )
                }
                _ => why,
            })
        }
        Err(why) => Err(why),
    };
    let _ = (&mut remote as &mut dyn Control).send(&outcome);
    engine.forget(&remote.name);
    let why = outcome.err().map(|why| why.message);
    let text = format!("{peer}: {}", why.as_deref().unwrap_or("done"));
    tell(format, &text, &json!({"event": "ended", "peer": peer, "failure": why}))
}
