//! Moves real bytes between two engines of this process.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::base::settings::Settings;
use crate::tool::engine::{Engine, LOOPBACK};
use crate::tool::failure::{Result, failure};
use crate::tool::finding::{Finding, Level};
use crate::tool::link::{Link, Op};
use crate::tool::memory::{Access, Batch, Span};

const BYTES: usize = 1 << 20;
const LIMIT: Duration = Duration::from_secs(10);

/// Succeeds if every byte arrived, and over `link`.
pub fn run(reader: &Engine, target: &Engine, link: Link) -> Result<()> {
    let source = target.allocate(BYTES, Access::OpenToPeers)?;
    (1..).zip(source.words()).for_each(|(number, word)| word.store(number, Relaxed));
    let mut sink = [reader.allocate(BYTES, Access::Private)?];
    let span = Span { region: 0, offset: 0, remote_address: source.address(), bytes: BYTES };
    Batch::new(&mut sink, std::iter::once(span)).transfer(reader, &target.name()?, Op::Read, LIMIT)?;
    if (1..).zip(sink[0].words()).any(|(number, word)| word.load(Relaxed) != number) {
        Err(failure!(WrongBytes, "wrong bytes arrived"))
    } else if reader.counter(&format!("{link}.read_bytes"))? != BYTES as u64 {
        let why = reader.chosen_link()?.map(|chosen| format!(": {}", chosen.why)).unwrap_or_default();
        Err(failure!(Unavailable, "the bytes took another link than {link}{why}"))
    } else {
        Ok(())
    }
}

/// Tries the link that two engines on this host would take.
pub fn on_this_host() -> Finding {
    let (link, way) = match Settings::from_environment().is_ok_and(|settings| !settings.same_host) {
        true => (Link::Tcp, "over TCP, as WEIR_SAME_HOST is off"),
        false => (Link::Shm, "through shared memory"),
    };
    let start = || Engine::start(LOOPBACK, link);
    match start().and_then(|reader| run(&reader, &start()?, link)) {
        Ok(()) => Finding::ok("engine", format!("two engines started, and moved 1 MiB {way}")),
        Err(why) if why.kind == crate::tool::failure::Kind::Unavailable => Finding::from_error(
            Level::Warn,
            "engine",
            &why.message,
            "allow memfd_create and Unix sockets in this container",
        ),
        Err(why) => {
            Finding::from_error(Level::Fail, "engine", &why.message, "run this again with WEIR_LOG=debug")
        }
    }
}
