//! What a GPU's trials have chosen, for the log and for `weir doctor`.

use std::fmt;

use super::Gpu;
use super::driver::DRIVER;
use crate::base::counters::Counters;
use crate::base::error::{Result, error};
use crate::base::settings::Settings;
use crate::base::sync::lock;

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

    fn run_trials(&self, settings: &Settings) {
        self.try_kernel(settings.gpu_kernel, &Counters::default());
    }
}

/// Runs every trial on a GPU, as an engine with these settings would. The caller has started CUDA.
pub fn try_gpu(ordinal: u16, settings: &Settings) -> Result<Vec<Choice>> {
    let driver = DRIVER.get().ok_or_else(|| error!(Device, "this process has no CUDA driver loaded"))?;
    let gpu = Gpu::open(driver, ordinal.into())?;
    gpu.run_trials(settings);
    Ok(lock(&gpu.choices).values().cloned().collect())
}
