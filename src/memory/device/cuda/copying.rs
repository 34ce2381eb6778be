//! Copies to, from and within a GPU: by Weir's kernel where its trial has found that better, and else by the driver.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::choices::{Choice, Outcome};
use super::copy_stream::CopyStream;
use super::kernel::{Kernel, Route};
use super::ranges::{self, Ends};
use super::trial::{self, Limits};
use crate::base::counters::{Counter, Counters};
use crate::base::error::Result;
use crate::base::settings::KernelUse;
use crate::base::sync::lock;
use crate::memory::device::cuda_api::Context;
use crate::memory::device::cuda_api::stalls::Turn;
use crate::memory::device::{DeviceCopy, Direction, Move, are_independent, moves_of};

const SUBJECT: &str = "copy kernel";

/// A shorter list whose moves depend on each other is left to the driver, which makes them one by one.
const HALVED_MIN: usize = 32;

/// For a multiprocessor. The program's kernels may hold them all for longer than a fence can wait, or until a transfer
/// has ended, so the driver's copy engines then take over.
const PATIENCE: Duration = Duration::from_millis(100);

/// A GPU's means to copy.
pub struct Copying {
    pub context: Arc<Context>,
    /// Those not in use: at most one for each thread that copies.
    streams: Mutex<Vec<CopyStream>>,
    /// Set by the trial.
    tried: OnceLock<(Choice, Option<Proven>)>,
    /// Set if the kernel fails after it.
    failure: OnceLock<Choice>,
}

struct Proven {
    kernel: Kernel,
    limits: Limits,
    counters: Counters,
}

impl Copying {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, streams: Mutex::default(), tried: OnceLock::new(), failure: OnceLock::new() }
    }

    /// Loads the kernel and tries it, once.
    pub fn try_kernel(&self, wish: KernelUse, counters: &Counters) {
        self.tried.get_or_init(|| {
            let tried = match wish {
                KernelUse::Off => Ok(trial::Verdict::Unused("WEIR_GPU_KERNEL is off".into())),
                _ => {
                    let _turn = Turn::to_synchronise();
                    self.on_stream(|stream| {
                        trial::run(self.context.driver, self.context.handle, stream, wish)
                    })
                }
            };
            let (outcome, why, proven) = match tried {
                Ok(trial::Verdict::Used(kernel, limits, why)) => {
                    (Outcome::Used, why, Some(Proven { kernel, limits, counters: counters.clone() }))
                }
                Ok(trial::Verdict::Unused(why)) => (Outcome::Unused, why, None),
                Ok(trial::Verdict::Wrong(why)) => (Outcome::Faulty, why, None),
                Err(why) => (Outcome::Unused, why.to_string(), None),
            };
            (self.report(outcome, why), proven)
        });
    }

    /// `None` before the trial.
    pub fn choice(&self) -> Option<&Choice> {
        self.failure.get().or(self.tried.get().map(|(choice, _)| choice))
    }

    fn report(&self, outcome: Outcome, why: String) -> Choice {
        Choice { subject: SUBJECT, outcome, why }.logged(&self.context.name)
    }

    fn proven(&self) -> Option<&Proven> {
        self.tried.get()?.1.as_ref().filter(|_| self.failure.get().is_none())
    }

    /// Whether the kernel takes tiny pieces across the bus, both ways.
    pub fn kernel_crosses_bus(&self) -> bool {
        self.proven().is_some_and(|proven| proven.limits.crosses_bus())
    }

    /// # Safety
    /// As for `Device::copy`.
    pub unsafe fn copy_and_wait(&self, direction: Direction, copies: &[DeviceCopy]) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.make(&moves_of(direction, copies), &Ends::AcrossBus(direction)) }
    }

    /// # Safety
    /// As for `Device::copy_within`.
    pub unsafe fn move_and_wait(&self, moves: &[Move], mapped: Range<u64>) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.make(moves, &Ends::OnGpus(mapped)) }
    }

    /// # Safety
    /// The ends are lent to Weir, and what `ends` says of them is true.
    unsafe fn make(&self, moves: &[Move], ends: &Ends) -> Result<()> {
        let route = Route::of(ends, |ring| {
            self.context.driver.ordinal_of(ring).is_ok_and(|at| at == Some(self.context.device))
        });
        let are_independent = are_independent(moves);
        let proven = self.proven().filter(|proven| proven.limits.take(route, moves));
        if proven.is_some() && !are_independent && moves.len() >= HALVED_MIN {
            // Transfers that share a launch may write the same pages.
            let (first, second) = moves.split_at(moves.len() / 2);
            // SAFETY: the caller's contract.
            return unsafe { self.make(first, ends).and_then(|()| self.make(second, ends)) };
        }
        let proven = proven.filter(|_| are_independent);
        self.on_stream(|stream| {
            let mapped =
                ranges::check(self.context.driver, self.context.handle, moves, ends, proven.is_some())?;
            if let Some((proven, mapped)) = proven.zip(mapped) {
                // SAFETY: the moves are checked, lent and independent.
                match unsafe { proven.kernel.run(&mapped, route, PATIENCE) } {
                    Ok(Some(launches)) => {
                        proven.counters.add(Counter::DeviceKernelLaunches, launches);
                        return Ok(());
                    }
                    // Independent moves can be made again.
                    Err(why) => {
                        _ = self.failure.get_or_init(|| self.report(Outcome::Faulty, why.to_string()))
                    }
                    Ok(None) => {}
                }
            }
            // SAFETY: the moves are checked and lent.
            unsafe { stream.run_copies(moves, are_independent) }
        })
    }

    pub fn on_stream<T>(&self, work: impl FnOnce(&mut CopyStream) -> Result<T>) -> Result<T> {
        self.context.enter(|_| {
            let idle = lock(&self.streams).pop();
            let mut stream = idle.map_or_else(|| CopyStream::new(self.context.driver), Ok)?;
            let result = work(&mut stream);
            lock(&self.streams).push(stream);
            result
        })
    }
}

impl Drop for Copying {
    fn drop(&mut self) {
        let means = (std::mem::take(&mut self.streams), self.tried.take());
        let _ = self.context.enter(|_| {
            drop(means);
            Ok(())
        });
    }
}
