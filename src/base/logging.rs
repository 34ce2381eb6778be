//! Where log lines go: the host's callback if it gave one, else standard error as `WEIR_LOG` says.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::{Duration, Instant};

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::error::printable;
use super::log_level::log_level;
use super::sync::{lock, read, write};
use super::sys::{self, PerProcess};

pub type Sink = Box<dyn Fn(Level, &str) + Send + Sync>;

/// A fault that repeats must not flood the host's log.
const WARNINGS_PER_SECOND: u32 = 50;

/// Of the start-up line, which is information and yet shows unless a level has been asked for.
const START: &str = "weir::start";
/// Past so many different ones, a warning that should come once comes each time.
const REMEMBERED_MAX: usize = 256;

struct Logger;

struct State {
    standard_error: env_logger::Logger,
    /// Read for as long as the sink runs.
    sink: RwLock<Option<Arc<Sink>>>,
    /// When the current second began, and the warnings in it.
    warnings: Mutex<(Instant, u32)>,
}

/// The sink that a forked child starts with. It is locked only between forks.
static INHERITED_SINK: Mutex<Option<Arc<Sink>>> = Mutex::new(None);
static DROPPED_LINES: PerProcess<AtomicU64> = PerProcess::new(AtomicU64::default);

static STATE: PerProcess<State> = PerProcess::new(|| {
    let mut builder = env_logger::Builder::new();
    match install() {
        Some(level) => builder.filter_level(level),
        None => builder.filter_level(LevelFilter::Warn).filter_module(START, LevelFilter::Info),
    };
    State {
        standard_error: builder.target(env_logger::Target::Pipe(Box::<StandardError>::default())).build(),
        sink: RwLock::new(sys::between_forks(|| lock(&INHERITED_SINK).clone())),
        warnings: Mutex::new((Instant::now(), 0)),
    }
});

/// Gives the level that was asked for.
fn install() -> Option<LevelFilter> {
    static LEVEL: OnceLock<Option<LevelFilter>> = OnceLock::new();
    *sys::get_or_init(&LEVEL, || {
        // A bad level fails the creation of an engine, which says so.
        let level = log_level().ok().flatten();
        if log::set_logger(&Logger).is_ok() {
            log::set_max_level(level.unwrap_or(LevelFilter::Info));
        }
        level
    })
}

/// Does nothing if a Rust host has already installed a logger.
pub fn start() {
    install();
}

/// The lines of this process that standard error did not take.
pub fn dropped_lines() -> u64 {
    DROPPED_LINES.load(Relaxed)
}

/// The one line that tells an operator that Weir is in use. `what` follows "started".
pub fn announce(what: impl Display) {
    log::info!(target: START, "Weir {} in process {} started {what}", env!("CARGO_PKG_VERSION"), std::process::id());
}

/// For a fault in the environment, which every engine of the process would find again.
pub fn warn_once(sentence: &str) {
    static SAID: PerProcess<Mutex<BTreeSet<String>>> = PerProcess::new(Mutex::default);
    start();
    let mut said = lock(&SAID);
    if !said.contains(sentence) {
        let room = said.len() < REMEMBERED_MAX;
        said.extend(room.then(|| sentence.to_owned()));
        drop(said);
        log::warn!(target: "weir::settings", "{sentence}");
    }
}

/// Once this returns, the previous sink is not running and is never called again.
pub fn set_sink(sink: Option<(Sink, LevelFilter)>) {
    let mut current = write(&STATE.sink);
    let level = sink.as_ref().map_or(STATE.standard_error.filter(), |sink| sink.1);
    *current = sink.map(|sink| Arc::new(sink.0));
    sys::between_forks(|| {
        log::set_max_level(level);
        lock(&INHERITED_SINK).clone_from(&current);
    });
}

/// Takes one line with each `write`, and drops it rather than wait: a link may log under its lock.
#[derive(Default)]
struct StandardError {
    /// Dropped since the last line that was written.
    unreported: u64,
    /// Only a part of the last line was taken, so it has no end.
    is_torn: bool,
}

impl Write for StandardError {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let ending = match self.unreported {
            0 => "\n".into(),
            count => format!(" ({count} earlier lines were lost, as standard error was full or closed)\n"),
        };
        let beginning = if self.is_torn { "\n" } else { "" };
        let bytes = [beginning.as_bytes(), line.trim_ascii_end(), ending.as_bytes()].concat();
        let written = sys::write_to_standard_error(&bytes).unwrap_or(0);
        self.is_torn = bytes[..written].last().map_or(self.is_torn, |&last| last != b'\n');
        if written == bytes.len() {
            self.unreported = 0;
        } else {
            self.unreported += 1;
            DROPPED_LINES.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn count_warning() -> u32 {
    let mut warnings = lock(&STATE.warnings);
    if warnings.0.elapsed() >= Duration::from_secs(1) {
        *warnings = (Instant::now(), 0);
    }
    warnings.1 = warnings.1.saturating_add(1);
    warnings.1
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // A library's lines may quote a request with its credentials.
        metadata.level() <= log::max_level() && metadata.target().starts_with("weir")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata())
            || read(&STATE.sink).is_none() && !STATE.standard_error.matches(record)
        {
            return;
        }
        let suffix = match if record.level() == Level::Warn { count_warning() } else { 0 } {
            ..WARNINGS_PER_SECOND => "",
            WARNINGS_PER_SECOND => " (further warnings in this second are left out)",
            _ => return,
        };
        let line = printable(&record.args().to_string()) + suffix;
        match &*read(&STATE.sink) {
            Some(sink) => sink(record.level(), &line),
            None => STATE.standard_error.log(
                &Record::builder().metadata(record.metadata().clone()).args(format_args!("{line}")).build(),
            ),
        }
    }

    fn flush(&self) {}
}
