//! The gather and scatter kernel, which makes a whole list of moves in one launch.

use std::ffi::{c_uint, c_void};
use std::ptr;

use super::calls::{self, Calls};
use super::driver::{Driver, Handle};
use super::pinned::Pages;
use super::ranges::{Ends, mapped_address};
use crate::base::error::Result;
use crate::memory::device::{Direction, Move};

const PTX: &str = concat!(include_str!("moves.ptx"), "\0");

/// As `kThreads` in moves.cu.
const THREADS: c_uint = 1024;
/// What a thread moves with one round of loads, if both ends are aligned alike.
const THREAD_BYTES: usize = 64;
/// The threads that share a move. Fewer would not fill a cache line, and more would leave a block one move.
const LANES: [usize; 2] = [8, 256];
/// A move is split if it would take its threads more rounds, so that a long one does not hold the launch up.
const ROUNDS_MAX: usize = 4;

/// Of one launch. A longer list takes several.
const ENTRIES_MAX: usize = 16_384;
const ENTRY_BYTES: usize = 24;

/// The kinds of list, each with its own speed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    ToHost,
    ToGpu,
    Within,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::ToHost, Self::ToGpu, Self::Within];

    pub fn of(ends: &Ends) -> Self {
        match ends {
            Ends::AcrossBus(Direction::FromDevice) => Self::ToHost,
            Ends::AcrossBus(Direction::ToDevice) => Self::ToGpu,
            Ends::OnGpus(_) => Self::Within,
        }
    }

    /// Each takes one multiprocessor, of which an H100 has 132. The GPU's own memory takes more to fill than the bus.
    fn blocks(self) -> usize {
        if self == Self::Within { 8 } else { 4 }
    }
}

/// The mean size of the moves, where one that takes narrow accesses counts as that much longer.
pub fn mean_cost(moves: &[Move]) -> usize {
    let cost = |&Move { to, from, bytes }: &Move| {
        bytes.saturating_mul([16, 8, 4, 4, 1][((to ^ from).trailing_zeros() as usize).min(4)])
    };
    moves.iter().map(cost).fold(0, usize::saturating_add) / moves.len().max(1)
}

/// Pinned memory from which a launch reads its moves.
pub struct List {
    pages: Pages,
    mapped: u64,
}

impl List {
    pub fn new(driver: &'static Driver) -> Result<Self> {
        let pages = Pages::pin(driver, ENTRIES_MAX * ENTRY_BYTES)?;
        Ok(Self { mapped: mapped_address(driver, pages.address())?, pages })
    }

    /// Takes as many as it has room for, and gives how many.
    fn fill(&mut self, moves: impl Iterator<Item = Move>) -> usize {
        let entries = self.pages.bytes().as_chunks_mut::<ENTRY_BYTES>().0.iter_mut();
        entries.zip(moves).fold(0, |count, (entry, Move { to, from, bytes })| {
            entry.copy_from_slice([to, from, bytes as u64].map(u64::to_le_bytes).as_flattened());
            count + 1
        })
    }
}

/// It is loaded, used and dropped in one context.
pub struct Kernel {
    driver: &'static Driver,
    calls: &'static Calls,
    module: Handle,
    function: Handle,
}

impl Kernel {
    /// The driver compiles it, and may first wait for the program's running kernels.
    pub fn load(driver: &'static Driver) -> Result<Self> {
        let (calls, mut module) = (calls::required()?, 0);
        // SAFETY: both texts end in NUL, and the results outlive the calls.
        unsafe {
            driver.check("cuModuleLoadData", (calls.cuModuleLoadData)(&mut module, PTX.as_ptr().cast()))?;
            let mut kernel = Self { driver, calls, module, function: 0 };
            let code = (calls.cuModuleGetFunction)(&mut kernel.function, module, c"weir_moves".as_ptr());
            driver.check("cuModuleGetFunction", code).map(|()| kernel)
        }
    }

    /// Makes the moves, and waits for them even if it fails. Gives the number of launches.
    ///
    /// # Safety
    /// `ranges::check` has given them, they are lent to Weir, and none depends on another. The stream is idle and ours.
    pub unsafe fn run(&self, stream: Handle, list: &mut List, moves: &[Move], route: Route) -> Result<u64> {
        let lanes = mean_cost(moves).div_ceil(THREAD_BYTES).clamp(LANES[0], LANES[1]).next_power_of_two();
        let part_bytes = lanes * THREAD_BYTES * ROUNDS_MAX;
        let mut parts = moves.iter().flat_map(|&Move { to, from, bytes }| {
            (0..bytes).step_by(part_bytes).map(move |done| Move {
                to: to + done as u64,
                from: from + done as u64,
                bytes: part_bytes.min(bytes - done),
            })
        });
        let mut launches = 0;
        while let count @ 1.. = list.fill(parts.by_ref()) {
            let blocks = (count * lanes).div_ceil(THREADS as usize).min(route.blocks()) as c_uint;
            let (mut address, mut count, mut lanes_log2) = (list.mapped, count as c_uint, lanes.ilog2());
            let mut arguments: [*mut c_void; 3] =
                [(&raw mut address).cast(), (&raw mut count).cast(), (&raw mut lanes_log2).cast()];
            let (launch, arguments) = (self.calls.cuLaunchKernel, arguments.as_mut_ptr());
            // SAFETY: the arguments are those of `weir_moves`, and the list is left alone until the stream is idle.
            let [launched, finished] = unsafe {
                [
                    launch(self.function, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, ptr::null_mut()),
                    (self.driver.cuStreamSynchronize)(stream),
                ]
            };
            self.driver.check("cuLaunchKernel", launched)?;
            self.driver.check("cuStreamSynchronize", finished)?;
            launches += 1;
        }
        Ok(launches)
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and every launch has been waited for.
        unsafe { (self.calls.cuModuleUnload)(self.module) };
    }
}
