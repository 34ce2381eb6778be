//! Waiting for the host program's streams.

use std::time::{Duration, Instant};

use super::Gpu;
use super::driver::{DRIVER, Driver, ERROR_INVALID_CONTEXT, ERROR_NOT_READY};
use crate::base::error::{Result, error};
use crate::base::interrupt;

/// Waits for the work that the host program has put on a stream. It polls, so that the host can interrupt it.
///
/// # Safety
/// `stream` is a live stream, or a number that stands for a default one.
pub unsafe fn wait_for_stream(stream: usize) -> Result<()> {
    /// Short beside a kernel's launch and a transfer's round trip together.
    const PAUSE: Duration = Duration::from_micros(20);
    let absent = || error!(Device, "this process has no CUDA driver loaded, so it has no stream to wait for");
    let driver = DRIVER.get().ok_or_else(absent)?;
    let wait = |driver: &Driver| {
        interrupt::wait(None, |until| {
            loop {
                // SAFETY: the caller vouches for the stream.
                match unsafe { (driver.cuStreamQuery)(stream) } {
                    ERROR_NOT_READY if until.is_some_and(|until| Instant::now() >= until) => return None,
                    ERROR_NOT_READY => std::thread::sleep(PAUSE),
                    code => return Some(code),
                }
            }
        })
    };
    let code = match wait(driver)? {
        // To CUDA's runtime, a thread that has chosen no GPU means the first.
        Some(ERROR_INVALID_CONTEXT) => Gpu::open(driver, 0)?.in_context(wait)?,
        code => code,
    };
    driver.check("cuStreamQuery", code.expect("the wait has no deadline"))
}
