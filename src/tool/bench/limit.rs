//! What no link can beat: the driver's own copy of one large range.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::measure::median;
use crate::tool::allocation::Allocation;
use crate::tool::cuda::Gpu;
use crate::tool::failure::Result;

/// Several times a GPU's cache, and enough to hide the cost of the call.
const BYTES_MAX: u64 = 256 << 20;
const ROUNDS: usize = 5;

/// In bytes a second. The host's end is pinned.
#[derive(Serialize)]
pub struct Limit {
    pub bytes: u64,
    pub to_host: u64,
    pub from_host: u64,
    pub within_gpu: u64,
}

impl Limit {
    pub fn measure(gpu: &Gpu, cache_bytes: u64) -> Result<Self> {
        let bytes = cache_bytes.min(BYTES_MAX) as usize;
        let allocate = |gpu| Allocation::new(bytes, gpu);
        let (host, one, other) = (allocate(None)?, allocate(Some(gpu))?, allocate(Some(gpu))?);
        let rate = |to: &Allocation, from: &Allocation| -> Result<u64> {
            let time = |_| {
                let start = Instant::now();
                // SAFETY: each allocation has that many bytes.
                unsafe { gpu.copy(to.address(), from.address(), bytes) }.map(|()| start.elapsed())
            };
            let mut times: Vec<Duration> = (0..ROUNDS).map(time).collect::<Result<_>>()?;
            times.sort();
            Ok((bytes as f64 / median(&times).as_secs_f64()) as u64)
        };
        let measure = || {
            let (from_host, within_gpu) = (rate(&one, &host)?, rate(&other, &one)?);
            Ok(Self { bytes: bytes as u64, from_host, within_gpu, to_host: rate(&host, &other)? })
        };
        gpu.with_pinned(host.words(), measure)
    }
}
