//! The host program's streams, and the events that tell how far they have come.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Gpu;
use super::driver::{DRIVER, Driver, ERROR_INVALID_CONTEXT, ERROR_NOT_READY, Handle};
use crate::base::error::{Result, error};
use crate::base::interrupt;
use crate::base::library::{HostLibrary, functions};

const STREAM_LEGACY: Handle = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const ERROR_CAPTURE_IMPLICIT: c_int = 906;

functions! {
    Calls
    required {
        fn cuEventCreate(*mut Handle, c_uint) -> c_int;
        fn cuEventRecord(Handle, Handle) -> c_int;
        fn cuEventQuery(Handle) -> c_int;
        fn cuEventDestroy_v2(Handle) -> c_int;
    }
    optional {
        fn cuStreamIsCapturing(Handle, *mut c_int) -> c_int;
    }
}

// SAFETY: the table describes this library.
static CALLS: HostLibrary<Calls> = unsafe { HostLibrary::new("libcuda.so.1", Calls::find) };

fn calls() -> Result<&'static Calls> {
    CALLS.get().ok_or_else(|| error!(Unsupported, "the CUDA driver lacks the calls for events; update it"))
}

/// A stream of the host program, in its GPU's primary context.
#[derive(Clone)]
pub struct Stream {
    gpu: Arc<Gpu>,
    handle: Handle,
}

/// Stands for the work that a stream had when it was recorded.
pub struct Event {
    gpu: Arc<Gpu>,
    handle: Handle,
}

/// Turns the answer to a query into whether the work has ended.
fn has_ended(driver: &Driver, call: &str, code: c_int) -> Result<bool> {
    if code == ERROR_NOT_READY { Ok(false) } else { driver.check(call, code).map(|()| true) }
}

impl Stream {
    /// The legacy default stream, which `cudaMemcpy` waits for.
    pub(super) fn default_of(gpu: Arc<Gpu>) -> Self {
        Self { gpu, handle: STREAM_LEGACY }
    }

    /// Tells the GPUs of a process apart.
    pub fn gpu(&self) -> i32 {
        self.gpu.device
    }

    /// Streams with the same number finish their work in the order in which it was queued.
    pub fn queue(&self) -> Option<usize> {
        Some(self.handle)
    }

    /// Runs `work` unless the stream is part of a capture, which any use of it would join or spoil. The legacy
    /// stream is while any blocking stream captures, and this is the one question that it may then be asked.
    fn outside_capture<T>(&self, work: impl FnOnce(&Driver, &Calls) -> Result<T>) -> Result<Option<T>> {
        let (calls, mut status) = (calls()?, 0);
        self.gpu.in_context(|driver| {
            // SAFETY: the stream is live, and `status` outlives the call.
            match calls.cuStreamIsCapturing.map_or(0, |ask| unsafe { ask(self.handle, &mut status) }) {
                ERROR_CAPTURE_IMPLICIT => return Ok(None),
                code => driver.check("cuStreamIsCapturing", code)?,
            }
            (status == 0).then(|| work(driver, calls)).transpose()
        })
    }

    /// Whether it is known to have no work.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        let query = |driver: &Driver, _: &Calls| unsafe {
            has_ended(driver, "cuStreamQuery", (driver.cuStreamQuery)(self.handle))
        };
        Ok(self.outside_capture(query)? == Some(true))
    }

    /// `None` during a capture. Like a launch, it blocks while the stream's queue is full.
    pub fn record(&self) -> Result<Option<Event>> {
        // SAFETY: the stream is live, and has the context in which the event is made.
        self.outside_capture(|driver, calls| unsafe {
            let mut handle = 0;
            driver.check("cuEventCreate", (calls.cuEventCreate)(&mut handle, EVENT_DISABLE_TIMING))?;
            let event = Event { gpu: self.gpu.clone(), handle };
            driver.check("cuEventRecord", (calls.cuEventRecord)(handle, self.handle)).map(|()| event)
        })
    }
}

impl Event {
    pub fn has_passed(&self) -> Result<bool> {
        let calls = calls()?;
        self.gpu.in_context(|driver| {
            // SAFETY: the event is ours, and was not recorded in a capture.
            has_ended(driver, "cuEventQuery", unsafe { (calls.cuEventQuery)(self.handle) })
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver does not wait for one that has yet to pass.
        let _ = self.gpu.in_context(|_| Ok(unsafe { (calls()?.cuEventDestroy_v2)(self.handle) }));
    }
}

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
