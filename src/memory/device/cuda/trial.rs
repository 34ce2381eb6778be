//! Tries the kernel on Weir's own memory: first its bytes, and then its speed beside the driver's copies.

use std::time::{Duration, Instant};

use super::calls::{self, Calls};
use super::copy_stream::CopyStream;
use super::kernel::{Kernel, Route, mean_cost};
use super::pinned::Pages;
use super::ranges::{self, Ends};
use crate::base::error::{Result, error};
use crate::base::settings::KernelUse;
use crate::memory::device::cuda_api::driver::{Driver, Handle};
use crate::memory::device::{Direction, Move};

/// A trial has two areas of this size on the GPU, and one in the host.
const AREA_BYTES: usize = 4 << 20;
/// The part of an area on which the bytes are checked.
const CHECKED_BYTES: usize = 96 << 10;
const UNTOUCHED: u8 = 0xFF;

const PIECE_KIBS: [usize; 5] = [1, 4, 16, 64, 256];
/// As many as a request has.
const PIECES_MAX: usize = 1024;
/// The shortest list that is timed. A shorter one stays with the copy engines, which never wait for a multiprocessor.
const PIECES_MIN: usize = 8;
/// The best counts, because the first is cold and any can be disturbed.
const ROUNDS: usize = 3;
/// The kernel takes multiprocessors from the model, so it has to win clearly.
const GAIN_MIN: f64 = 1.1;

/// Each with its reason, in words.
pub enum Verdict {
    Used(Kernel, Limits, String),
    Unused(String),
    Wrong(String),
}

/// The lists that the kernel takes.
pub struct Limits {
    /// By route.
    mean_bytes_max: [usize; 3],
    pieces_min: usize,
}

impl Limits {
    pub fn take(&self, route: Route, moves: &[Move]) -> bool {
        let tried = if route == Route::Peer { Route::Within } else { route };
        moves.len() >= self.pieces_min
            && (1..=self.mean_bytes_max[tried as usize]).contains(&mean_cost(moves))
    }

    pub fn crosses_bus(&self) -> bool {
        [Route::ToHost, Route::ToGpu].iter().all(|&route| self.mean_bytes_max[route as usize] > 0)
    }
}

/// `context` is current, and is the stream's.
pub fn run(
    driver: &'static Driver,
    context: Handle,
    stream: &mut CopyStream,
    wish: KernelUse,
) -> Result<Verdict> {
    let kernel = Kernel::load(driver)?;
    let (host, gpu) = (Pages::pin(driver, AREA_BYTES)?, Scratch::new(driver)?);
    let mut trial = Trial { driver, context, stream, kernel: &kernel, host, gpu };
    for route in Route::TRIED {
        if !trial.is_right(route)? {
            return Ok(Verdict::Wrong(format!("it copied wrong bytes {}", words(route))));
        }
    }
    if wish == KernelUse::On {
        let limits = Limits { mean_bytes_max: [usize::MAX; 3], pieces_min: 1 };
        return Ok(Verdict::Used(kernel, limits, "its bytes are right, and WEIR_GPU_KERNEL is on".into()));
    }
    let (mut limits, mut wins) = (Limits { mean_bytes_max: [0; 3], pieces_min: PIECES_MIN }, Vec::new());
    for route in Route::TRIED {
        if let Some((kib, gain)) = trial.largest_win(route)? {
            limits.mean_bytes_max[route as usize] = kib << 10;
            wins.push(format!("up to {kib} KiB {} ({gain:.1} times)", words(route)));
        }
    }
    Ok(if wins.is_empty() {
        Verdict::Unused("the driver's copies are as fast".into())
    } else {
        Verdict::Used(kernel, limits, format!("it is faster for pieces of {}", wins.join(", ")))
    })
}

fn words(route: Route) -> &'static str {
    ["to the host", "to the GPU", "within the GPU"][route as usize]
}

/// Two areas of GPU memory.
struct Scratch {
    calls: &'static Calls,
    address: u64,
}

impl Scratch {
    fn new(driver: &Driver) -> Result<Self> {
        let (calls, mut address) = (calls::required()?, 0);
        // SAFETY: the result outlives the call.
        driver.check("cuMemAlloc", unsafe { (calls.cuMemAlloc_v2)(&mut address, 2 * AREA_BYTES) })?;
        Ok(Self { calls, address })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and every copy has been waited for.
        unsafe { (self.calls.cuMemFree_v2)(self.address) };
    }
}

struct Trial<'a> {
    driver: &'static Driver,
    context: Handle,
    stream: &'a mut CopyStream,
    kernel: &'a Kernel,
    host: Pages,
    gpu: Scratch,
}

/// A destination's and a source's offset in their areas, and a length.
type Piece = (usize, usize, usize);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Kernel,
    Driver,
}

impl Trial<'_> {
    /// The destination and the source.
    fn areas(&self, route: Route) -> (u64, u64) {
        let (host, gpu) = (self.host.address(), self.gpu.address);
        [(host, gpu), (gpu, host), (gpu + AREA_BYTES as u64, gpu)][route as usize]
    }

    /// As a transfer does, with its checks. No two pieces write the same byte.
    fn copy(&mut self, way: Way, route: Route, (to, from): (u64, u64), pieces: &[Piece]) -> Result<()> {
        let place = |&(to_offset, from_offset, bytes): &Piece| {
            assert!(to_offset.max(from_offset) + bytes <= AREA_BYTES, "a piece lies in its areas");
            Move { to: to + to_offset as u64, from: from + from_offset as u64, bytes }
        };
        let ends = match route {
            Route::ToHost => Ends::AcrossBus(Direction::FromDevice),
            Route::ToGpu => Ends::AcrossBus(Direction::ToDevice),
            Route::Within | Route::Peer => Ends::OnGpus(0..0),
        };
        let moves = Vec::from_iter(pieces.iter().map(place));
        // SAFETY: the moves are checked and independent, and lie in two different areas of ours.
        unsafe {
            match ranges::check(self.driver, self.context, &moves, &ends, way == Way::Kernel)? {
                Some(mapped) => self.kernel.run(&mapped, route, Duration::MAX).map(drop),
                None if way == Way::Driver => self.stream.run_copies(&moves, true),
                None => Err(error!(Unsupported, "the driver does not let it copy {}", words(route))),
            }
        }
    }

    fn write(&mut self, area: u64, bytes: &[u8]) -> Result<()> {
        // The host's area keeps its own bytes in front.
        let offset = if area == self.host.address() { 0 } else { CHECKED_BYTES };
        self.host.bytes()[offset..][..CHECKED_BYTES].copy_from_slice(bytes);
        if offset == 0 {
            return Ok(());
        }
        self.copy(Way::Driver, Route::ToGpu, (area, self.host.address()), &[(0, offset, CHECKED_BYTES)])
    }

    fn read(&mut self, area: u64) -> Result<&[u8]> {
        if area != self.host.address() {
            self.copy(Way::Driver, Route::ToHost, (self.host.address(), area), &[(0, 0, CHECKED_BYTES)])?;
        }
        Ok(&self.host.bytes()[..CHECKED_BYTES])
    }

    /// Short pieces with every alignment of both ends, and then long ones. The gaps must stay as they were.
    fn is_right(&mut self, route: Route) -> Result<bool> {
        let short = (0..256).map(|at| (at * 128 + at % 16, (255 - at) * 128 + at / 16, 1 + at * 37 % 111));
        let long =
            [(33_000, 8, 40_001), (74_001, 50_005, 9000), (84_000, 60_002, 5000), (90_000, 70_001, 5000)];
        let source = Vec::from_iter((0..CHECKED_BYTES).map(|at| (at % 251) as u8));
        let (areas @ (to, from), mut expected) = (self.areas(route), vec![UNTOUCHED; CHECKED_BYTES]);
        self.write(from, &source)?;
        self.write(to, &expected)?;
        for pieces in [&Vec::from_iter(short)[..], &long] {
            self.copy(Way::Kernel, route, areas, pieces)?;
            for &(to, from, bytes) in pieces {
                expected[to..][..bytes].copy_from_slice(&source[from..][..bytes]);
            }
        }
        Ok(self.read(to)? == expected)
    }

    /// The size up to which the kernel is faster, in KiB, and by what factor it is at that size.
    fn largest_win(&mut self, route: Route) -> Result<Option<(usize, f64)>> {
        let mut win = None;
        for kib in PIECE_KIBS {
            let (bytes, count) = (kib << 10, PIECES_MAX.min(AREA_BYTES / 2 / (kib << 10)));
            // Pages are scattered on the GPU, and follow each other in a block.
            let pieces = Vec::from_iter((0..count).map(|at| {
                let (packed, scattered) = (at * bytes, at * 37 % count * 2 * bytes);
                if route == Route::ToHost { (packed, scattered, bytes) } else { (scattered, packed, bytes) }
            }));
            let mut best = [Duration::MAX; 2];
            for way in [Way::Kernel, Way::Driver].repeat(ROUNDS) {
                let began = Instant::now();
                self.copy(way, route, self.areas(route), &pieces)?;
                best[way as usize] = best[way as usize].min(began.elapsed());
            }
            match best[Way::Driver as usize].div_duration_f64(best[Way::Kernel as usize]) {
                gain @ GAIN_MIN.. => win = Some((kib, gain)),
                _ => break,
            }
        }
        Ok(win)
    }
}
