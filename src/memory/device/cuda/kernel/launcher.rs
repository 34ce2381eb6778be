//! A stream and a pinned list for the kernel, and the way to take back a launch that gets no multiprocessor.
//!
//! A block sets `BEGUN` and then reads `REVOKED`, and the host does the reverse, each with a fence between. So if the
//! host revokes a launch and then finds that it has not begun, it will never touch an end of a move.

use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use crate::base::error::Result;
use crate::memory::device::Move;
use crate::memory::device::cuda::calls::Calls;
use crate::memory::device::cuda::copy_stream::CopyStream;
use crate::memory::device::cuda::pinned::Pages;
use crate::memory::device::cuda::ranges::mapped_address;
use crate::memory::device::cuda_api::driver::{Driver, Handle};

/// As `kThreads` in moves.cu.
pub const THREADS: usize = 1024;

/// It takes about 16,000 moves, and a longer list takes several launches.
const LIST_BYTES: usize = 384 << 10;
/// The words come first, in a cache line of their own.
const WORDS_BYTES: usize = 128;
const BEGUN: usize = 0;
const REVOKED: usize = 1;
const ENTRY_BYTES: usize = 24;

/// For so long the wait for a launch to begin makes no driver call, which could hold up the program's own.
const SPIN_MAX: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(50);

/// It is made, used and dropped in one context.
pub struct Launcher {
    driver: &'static Driver,
    stream: CopyStream,
    pages: Pages,
    /// The kernel's address for the pages.
    mapped: u64,
    /// A revoked launch may still be on the stream, and will use the pages.
    is_stuck: bool,
}

pub struct Launch<'a> {
    pub calls: &'a Calls,
    pub function: Handle,
    pub blocks_max: usize,
    /// The threads that share a move: a power of two, up to `THREADS`.
    pub lanes: usize,
    /// For the first block to begin.
    pub patience: Duration,
}

impl Launcher {
    pub fn new(driver: &'static Driver) -> Result<Self> {
        let (stream, pages) = (CopyStream::new(driver)?, Pages::pin(driver, LIST_BYTES)?);
        Ok(Self { driver, stream, mapped: mapped_address(driver, pages.address())?, pages, is_stuck: false })
    }

    /// False for as long as a revoked launch has not had its turn.
    pub fn is_ready(&mut self) -> bool {
        self.is_stuck = self.is_stuck && !self.stream.is_idle().unwrap_or(false);
        !self.is_stuck
    }

    fn word(&self, index: usize) -> &AtomicU32 {
        // SAFETY: it lies before the entries, and the kernel only loads and stores it whole.
        unsafe { AtomicU32::from_ptr((self.pages.address() as *mut u32).add(index)) }
    }

    /// Takes as many as it has room for, and gives how many.
    fn fill(&mut self, moves: impl Iterator<Item = Move>) -> usize {
        assert!(!self.is_stuck, "a launch has its list to itself");
        let entries = self.pages.bytes()[WORDS_BYTES..].as_chunks_mut::<ENTRY_BYTES>().0.iter_mut();
        entries.zip(moves).fold(0, |count, (entry, Move { to, from, bytes })| {
            entry.copy_from_slice([to, from, bytes as u64].map(u64::to_le_bytes).as_flattened());
            count + 1
        })
    }

    /// Makes the moves, and gives the number of launches, or `None` if one was revoked. Whatever it gives, the kernel
    /// touches no end of a move afterwards.
    ///
    /// # Safety
    /// As for `Kernel::run`, and `launch` names `weir_moves`. No move has 4 GiB.
    pub unsafe fn run(
        &mut self,
        launch: &Launch<'_>,
        mut moves: impl Iterator<Item = Move>,
    ) -> Result<Option<u64>> {
        let mut launches = 0;
        while let count @ 1.. = self.fill(moves.by_ref()) {
            [BEGUN, REVOKED].into_iter().for_each(|index| self.word(index).store(0, SeqCst));
            // SAFETY: the caller's contract. What follows waits for the launch, unless it will copy nothing.
            let launched = unsafe { self.launch(launch, count) };
            let is_revoked = launched.is_ok() && !self.begins_within(launch.patience);
            if is_revoked {
                self.word(REVOKED).store(1, SeqCst);
                fence(SeqCst);
                self.is_stuck = self.word(BEGUN).load(SeqCst) == 0;
            }
            if !self.is_stuck {
                launched.and(self.stream.wait())?;
            }
            if is_revoked {
                return Ok(None);
            }
            launches += 1;
        }
        Ok(Some(launches))
    }

    /// # Safety
    /// The list has `count` moves, which are lent until the launch has ended or has been revoked in time.
    unsafe fn launch(&self, launch: &Launch<'_>, count: usize) -> Result<()> {
        let blocks = (count * launch.lanes).div_ceil(THREADS).min(launch.blocks_max) as c_uint;
        let (mut words, mut list) = (self.mapped, self.mapped + WORDS_BYTES as u64);
        let (mut count, mut lanes_log2) = (count as c_uint, launch.lanes.ilog2());
        let mut arguments: [*mut c_void; 4] = [
            (&raw mut list).cast(),
            (&raw mut count).cast(),
            (&raw mut lanes_log2).cast(),
            (&raw mut words).cast(),
        ];
        let (call, threads, stream) = (launch.calls.cuLaunchKernel, THREADS as c_uint, self.stream.handle());
        // SAFETY: the arguments are those of `weir_moves`, and the caller lends what they name.
        self.driver.check("cuLaunchKernel", unsafe {
            call(
                launch.function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                arguments.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
    }

    /// A launch that has failed counts as begun.
    fn begins_within(&self, patience: Duration) -> bool {
        let launched_at = Instant::now();
        while self.word(BEGUN).load(SeqCst) == 0 {
            match launched_at.elapsed() {
                waited if waited < SPIN_MAX => std::hint::spin_loop(),
                _ if self.stream.is_idle().unwrap_or(true) => break,
                waited if waited < patience => std::thread::sleep(NAP),
                _ => return false,
            }
        }
        true
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if self.is_stuck {
            let _ = self.stream.wait();
        }
    }
}
