//! What a GPU's trials have chosen, for the log and for `weir doctor`.

use std::fmt;
use std::sync::Arc;

use super::Gpu;
use super::driver::DRIVER;
use crate::base::counters::Counters;
use crate::base::error::{ErrorKind, Result, error};
use crate::base::settings::{KernelUse, Settings};
use crate::base::sync::lock;
use crate::memory::device::ring_trial::{RingTrial, Times};

#[derive(Clone)]
pub struct Choice {
    /// Such as `copy kernel`.
    pub subject: &'static str,
    pub outcome: Outcome,
    pub why: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Used,
    /// It is turned off, slower, or more than the driver can do.
    Unused,
    /// It gave wrong bytes, or failed after its trial.
    Faulty,
}

impl fmt::Display for Choice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let not = if self.outcome == Outcome::Used { "" } else { "not " };
        write!(out, "the {} is {not}used: {}", self.subject, self.why)
    }
}

impl Gpu {
    /// Logs it, and keeps the last of each subject.
    pub(super) fn report(&self, choice: Choice) {
        let level = if choice.outcome == Outcome::Faulty { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "{}: {choice}", self.name);
        lock(&self.choices).insert(choice.subject, choice);
    }

    fn run_trials(self: &Arc<Self>, settings: &Settings) {
        self.try_kernel(settings.gpu_kernel, &Counters::default());
        self.try_ring(settings.gpu_ring);
    }

    /// An engine tries each ring with its peer. This has none, so it plays both sides.
    fn try_ring(self: &Arc<Self>, wish: KernelUse) {
        let tried = match wish {
            KernelUse::Off => Err(error!(Unsupported, "WEIR_GPU_RING is off")),
            _ => RingTrial::run_alone(&(self.clone() as _))
                .and_then(|rounds| Times::judge(&rounds, wish == KernelUse::On)),
        };
        let outcome = match &tried {
            Ok(_) => Outcome::Used,
            Err(why) if why.kind() == ErrorKind::Mismatch => Outcome::Faulty,
            Err(_) => Outcome::Unused,
        };
        self.report(Choice {
            subject: "GPU ring",
            outcome,
            why: tried.unwrap_or_else(|why| why.to_string()),
        });
    }
}

/// Runs every trial on a GPU, as an engine with these settings would. The caller has started CUDA.
pub fn try_gpu(ordinal: u16, settings: &Settings) -> Result<Vec<Choice>> {
    let driver = DRIVER.get().ok_or_else(|| error!(Device, "this process has no CUDA driver loaded"))?;
    let gpu = Arc::new(Gpu::open(driver, ordinal.into())?);
    gpu.run_trials(settings);
    Ok(lock(&gpu.choices).values().cloned().collect())
}
