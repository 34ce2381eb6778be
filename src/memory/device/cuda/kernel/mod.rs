//! The gather and scatter kernel, which makes a whole list of moves in one launch.

mod launcher;

use std::sync::Mutex;
use std::time::Duration;

use launcher::{Launch, Launcher};

use super::calls::{self, Calls};
use super::ranges::Ends;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::memory::device::cuda_api::driver::{Driver, Handle};
use crate::memory::device::{Direction, Move};

const PTX: &str = concat!(include_str!("moves.ptx"), "\0");

/// What a thread moves with one round of loads, if both ends are aligned alike.
const THREAD_BYTES: usize = 64;
/// The threads that share a move. Fewer would not fill a cache line, and more would leave a block one move.
const LANES: [usize; 2] = [8, 256];
/// A move is split if it would take its threads more rounds, so that a long one does not hold the launch up.
const ROUNDS_MAX: usize = 4;

/// One for each copier, and one for a trial or a fence. All are made at once, as pinning can wait for the program.
const LAUNCHERS: usize = 3;

/// The kinds of list, each with its own speed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    ToHost,
    ToGpu,
    Within,
    /// To or from a ring on another GPU.
    Peer,
}

impl Route {
    /// Those that need no second GPU.
    pub const TRIED: [Self; 3] = [Self::ToHost, Self::ToGpu, Self::Within];

    pub fn of(ends: &Ends, is_on_this_gpu: impl FnOnce(u64) -> bool) -> Self {
        match ends {
            Ends::AcrossBus(Direction::FromDevice) => Self::ToHost,
            Ends::AcrossBus(Direction::ToDevice) => Self::ToGpu,
            Ends::OnGpus(ring) if ring.is_empty() || is_on_this_gpu(ring.start) => Self::Within,
            Ends::OnGpus(_) => Self::Peer,
        }
    }

    /// Each takes one multiprocessor, of which an H100 has 132. More than a link can feed would only wait. The GPU's
    /// own memory feeds many, which then end as much sooner.
    fn blocks(self) -> usize {
        match self {
            Self::ToHost | Self::ToGpu => 4,
            Self::Peer => 8,
            Self::Within => 32,
        }
    }
}

/// The mean size of the moves, where one that takes narrow accesses counts as that much longer.
pub fn mean_cost(moves: &[Move]) -> usize {
    let cost = |&Move { to, from, bytes }: &Move| {
        bytes.saturating_mul([16, 8, 4, 4, 1][((to ^ from).trailing_zeros() as usize).min(4)])
    };
    moves.iter().map(cost).fold(0, usize::saturating_add) / moves.len().max(1)
}

/// It is loaded, used and dropped in one context.
pub struct Kernel {
    calls: &'static Calls,
    module: Handle,
    function: Handle,
    /// Those not in use.
    launchers: Mutex<Vec<Launcher>>,
}

impl Kernel {
    /// The driver compiles it, and may first wait for the program's running kernels.
    pub fn load(driver: &'static Driver) -> Result<Self> {
        let (calls, mut module) = (calls::required()?, 0);
        // SAFETY: the text ends in NUL, and the result outlives the call.
        driver.check("cuModuleLoadData", unsafe {
            (calls.cuModuleLoadData)(&mut module, PTX.as_ptr().cast())
        })?;
        let mut kernel = Self { calls, module, function: 0, launchers: Mutex::default() };
        // SAFETY: the same.
        let code =
            unsafe { (calls.cuModuleGetFunction)(&mut kernel.function, module, c"weir_moves".as_ptr()) };
        driver.check("cuModuleGetFunction", code)?;
        kernel.launchers = Mutex::new((0..LAUNCHERS).map(|_| Launcher::new(driver)).collect::<Result<_>>()?);
        Ok(kernel)
    }

    /// Makes the moves, and gives the number of launches. It gives `None`, and may have made some, if a launch got no
    /// multiprocessor within `patience`, or an earlier one still has none. Even after a failure it touches no end again.
    ///
    /// # Safety
    /// `ranges::check` has given them, they are lent to Weir, and none depends on another.
    pub unsafe fn run(&self, moves: &[Move], route: Route, patience: Duration) -> Result<Option<u64>> {
        let Some(mut launcher) = self.take_launcher() else { return Ok(None) };
        let lanes = mean_cost(moves).div_ceil(THREAD_BYTES).clamp(LANES[0], LANES[1]).next_power_of_two();
        let part_bytes = lanes * THREAD_BYTES * ROUNDS_MAX;
        let parts = moves.iter().flat_map(|&Move { to, from, bytes }| {
            (0..bytes).step_by(part_bytes).map(move |done| Move {
                to: to + done as u64,
                from: from + done as u64,
                bytes: part_bytes.min(bytes - done),
            })
        });
        let launch = Launch {
            calls: self.calls,
            function: self.function,
            blocks_max: route.blocks(),
            lanes,
            patience,
        };
        // SAFETY: the caller's contract, and the parts are short.
        let result = unsafe { launcher.run(&launch, parts) };
        lock(&self.launchers).push(launcher);
        result
    }

    fn take_launcher(&self) -> Option<Launcher> {
        let mut idle = lock(&self.launchers);
        idle.iter_mut().all(Launcher::is_ready).then(|| idle.pop()).flatten()
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        lock(&self.launchers).clear();
        // SAFETY: the module is ours, and the launchers have waited for every launch.
        unsafe { (self.calls.cuModuleUnload)(self.module) };
    }
}
