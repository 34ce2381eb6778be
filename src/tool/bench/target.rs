//! The peer's own work: it lends a cache, and fills or checks it when told.

use super::cache::Cache;
use super::messages::{Order, Ready, Setup};
use super::shape::Side;
use crate::tool::control::{Control, process};
use crate::tool::engine::{Engine, LOOPBACK};
use crate::tool::failure::Result;

/// The result is the last answer, for the caller to send: to `Order::Release`, or to whatever failed.
pub fn lend(engine: &Engine, &Setup { shape, memory, .. }: &Setup, control: &mut dyn Control) -> Result<()> {
    let mut cache = Cache::allocate(engine, shape, Side::Target, memory)?;
    control.send(&Result::Ok(Ready { name: engine.name()?, addresses: cache.addresses(), memory }))?;
    while let Order::Perform(chore) = control.receive()? {
        control.send(&cache.perform(chore))?;
    }
    cache.release()
}

/// What the child of `weir bench` does.
pub fn lend_to_parent() -> Result<()> {
    let control: &mut dyn Control = &mut process::parent()?;
    let setup: Setup = control.receive()?;
    let outcome = Engine::start(LOOPBACK, setup.link).and_then(|engine| lend(&engine, &setup, control));
    control.send(&outcome)
}
