//! Weir's own engine as the mover.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::handles::{next_handle, unknown_region};
use super::mover::{Descriptor, Memory, Mover, Unfinished};
use super::requests::Request;
use super::status::{Failure, Outcome};
use crate::base::counters::NAMES;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::settings::Settings;
use crate::base::sync::lock;
use crate::engine::{Engine, Span, Spans};
use crate::memory::RegionSpec;
use crate::wire::Op;

pub(super) struct Native {
    engine: Arc<Engine>,
    /// As the caller wrote it, which the engine may spell otherwise.
    name: String,
    /// Where each region starts, by its handle.
    regions: Mutex<HashMap<u64, u64>>,
}

struct Batch(Arc<Engine>, u64);

fn spans(descriptors: &[Descriptor]) -> impl Spans + '_ {
    descriptors.iter().map(|descriptor| Span {
        local: descriptor.local as u64,
        remote: descriptor.remote as u64,
        length: descriptor.length as u64,
    })
}

impl Native {
    pub fn start(name: &str, settings: Settings) -> Result<Self> {
        let engine = Engine::create("P2PHANDSHAKE", name, settings)?;
        engine.transports.install_best().inspect_err(|_| engine.destroy())?;
        Ok(Self { engine, name: name.to_owned(), regions: Mutex::default() })
    }

    fn resolve<'a>(&'a self, peer: &'a str) -> &'a str {
        if peer == self.name { self.engine.name() } else { peer }
    }

    fn counters(&self) -> impl Iterator<Item = (&str, u64)> {
        let names = NAMES.iter().filter_map(|name| name.to_str().ok());
        names.filter_map(|name| Some((name, self.engine.counters().by_name(name)?)))
    }
}

impl Mover for Native {
    unsafe fn register(&self, memory: Memory) -> Outcome<u64> {
        // TENT calls pageable memory a device's, so the runtime is asked instead.
        let spec = RegionSpec::host(memory.start as u64, memory.length as u64, "*", true);
        // SAFETY: the same contract.
        unsafe { self.engine.registrar.register(vec![spec]) }?;
        let handle = next_handle();
        lock(&self.regions).insert(handle, memory.start as u64);
        Ok(handle)
    }

    fn deregister(&self, handle: u64) -> Outcome {
        let start = lock(&self.regions).remove(&handle).ok_or_else(|| unknown_region(handle))?;
        Ok(self.engine.registrar.unregister(&[start])?)
    }

    fn connect(&self, peer: &str, timeout: Duration) -> Outcome {
        Ok(self.engine.peers.connect(self.resolve(peer), timeout)?)
    }

    fn disconnect(&self, peer: &str, unfinished: Unfinished, _: Instant) -> Outcome {
        if unfinished == Unfinished::Calls {
            self.engine.batches.cancel_peer(self.resolve(peer))?;
        }
        // An idle connection holds no user memory, so it stays for the next transfer.
        if unfinished != Unfinished::Nothing {
            self.engine.peers.reconnect(self.resolve(peer), &error!(Cancelled, "Disconnect found it busy"));
        }
        Ok(())
    }

    unsafe fn transfer(&self, peer: &str, op: Op, descriptors: &[Descriptor], timeout: Duration) -> Outcome {
        // SAFETY: the same contract.
        let result =
            unsafe { self.engine.batches.transfer_sync(self.resolve(peer), op, spans(descriptors), timeout) };
        result.map_err(Failure::from).inspect_err(|failure| self.recover(peer, failure))
    }

    unsafe fn start(&self, peer: &str, op: Op, descriptors: &[Descriptor]) -> Outcome<Arc<dyn Request>> {
        // SAFETY: the same contract.
        let batch =
            unsafe { self.engine.batches.transfer_async(self.resolve(peer), op, spans(descriptors)) }?;
        Ok(Arc::new(Batch(self.engine.clone(), batch)))
    }

    fn recover(&self, peer: &str, failure: &Failure) {
        // Silence may be the connection's fault. The engine mends every other kind of break itself.
        if failure.why.kind() == ErrorKind::Timeout {
            self.engine.peers.reconnect(self.resolve(peer), &failure.why);
        }
    }

    fn progress_at(&self, peer: &str) -> Option<Instant> {
        self.engine.peers.progress_at(self.resolve(peer))
    }

    fn stop(&self) {
        // These faces have no call that reads a counter.
        let counts = self.counters().filter(|&(_, count)| count > 0);
        let counts: Vec<_> = counts.map(|(name, count)| format!("{name}={count}")).collect();
        log::info!("finalizing {}: {}", self.name, counts.join(" "));
        self.engine.destroy();
    }
}

impl Request for Batch {
    fn outcome(&self) -> Option<Outcome> {
        match self.0.batches.wait(self.1, Some(Duration::ZERO)) {
            Err(why) if why.kind() == ErrorKind::StillRunning => None,
            result => Some(result.map_err(Failure::from)),
        }
    }

    fn stop(&self, why: &Error) {
        let _ = self.0.batches.batch(self.1).map(|batch| self.0.batches.stop_batch(&batch, why));
    }

    fn cancel(&self, why: &Error) {
        // It fails only if the engine is gone, which has stopped everything.
        let _ = self.0.batches.cancel_because(self.1, why);
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let _ = self.0.batches.free_batch(self.1);
    }
}
