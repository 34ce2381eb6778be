//! How an operator learns that an engine runs.

use std::time::SystemTime;

use super::context::Context;
use crate::base::card::Card;
use crate::base::logging;
use crate::base::sys::MemoryFile;

/// `weir list` shows the engine for as long as the file is kept.
pub fn announce(context: &Context) -> Option<MemoryFile> {
    let (name, address) = (&context.own.name, context.address.to_string());
    let metrics_port = context.notes.metrics_port.get().copied();
    let place = if *name == address { String::new() } else { format!(" at {address}") };
    let metrics = metrics_port.map_or("no metrics port".into(), |port| format!("metrics on port {port}"));
    logging::announce(format_args!("the engine {name}{place}, with {metrics}"));
    let card = Card {
        name: name.clone(),
        address,
        metrics_port,
        version: env!("CARGO_PKG_VERSION").into(),
        started_unix_seconds: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
    };
    card.show().inspect_err(|why| log::info!("`weir list` will not show {name}: {why}")).ok()
}
