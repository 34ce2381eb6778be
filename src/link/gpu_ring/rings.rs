//! What all the GPU rings of an engine share.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex, Weak};

use super::budget::Budget;
use crate::base::counters::Counters;
use crate::base::error::{Result, error};
use crate::base::runtime::Runtime;
use crate::base::settings::KernelUse;
use crate::base::sync::lock;
use crate::memory::ring_trial::{RingTrial, TrialBlock};
use crate::memory::{Device, RegionTable};

/// It holds no memory and no thread until a ring is first asked for.
pub struct GpuRings {
    /// A ring is used however its trial was timed, and work waits while it is set up.
    pub(super) is_forced: bool,
    pub(super) regions: Arc<RegionTable>,
    pub(super) counters: Counters,
    pub(super) budget: Mutex<Budget>,
    /// By GPU.
    trials: Mutex<BTreeMap<String, Trials>>,
    /// The conversations wait for the driver, so they have a thread of their own.
    runtime: Mutex<Option<Runtime>>,
}

struct Trials {
    block: TrialBlock,
    /// While a conversation uses it.
    current: Weak<Mutex<RingTrial>>,
}

impl GpuRings {
    /// `None` if they are turned off.
    pub fn new(wish: KernelUse, regions: Arc<RegionTable>, counters: Counters) -> Option<Arc<Self>> {
        let (budget, trials, runtime) = Default::default();
        let is_forced = wish == KernelUse::On;
        (wish != KernelUse::Off)
            .then(|| Arc::new(Self { is_forced, regions, counters, budget, trials, runtime }))
    }

    pub(super) fn runtime(&self) -> Result<Runtime> {
        let mut runtime = lock(&self.runtime);
        let start = || {
            Runtime::start_as("weir-gpu-ring").map_err(|why| error!(Internal, "cannot start a thread: {why}"))
        };
        runtime.clone().map_or_else(start, Ok).inspect(|started| *runtime = Some(started.clone()))
    }

    pub(super) fn trial(&self, device: &Arc<dyn Device>) -> Result<Arc<Mutex<RingTrial>>> {
        let mut trials = lock(&self.trials);
        let Trials { block, current } = match trials.entry(device.name().into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Trials { block: TrialBlock::pin(device)?, current: Weak::new() })
            }
        };
        let make = || RingTrial::new(device, block.clone()).map(|trial| Arc::new(Mutex::new(trial)));
        current.upgrade().map_or_else(make, Ok).inspect(|trial| *current = Arc::downgrade(trial))
    }

    /// Ends the conversations and unmaps the rings. The links have stopped, so no new one begins.
    pub fn stop(&self) {
        let runtime = lock(&self.runtime).clone();
        runtime.inspect(Runtime::stop);
        lock(&self.trials).clear();
    }
}
