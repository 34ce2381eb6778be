//! The host program's streams, and the events and words that tell how far they have come.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use super::driver::{
    DRIVER, Driver, ERROR_INVALID_CONTEXT, ERROR_NOT_READY, ERROR_NOT_SUPPORTED, HOST_REGISTER_DEVICE_MAP,
    HOST_REGISTER_PORTABLE, Handle,
};
use super::{Context, stalls};
use crate::base::error::{Error, Result, error};
use crate::base::library::{HostLibrary, functions};
use crate::base::sync::lock;
use crate::base::sys::PerProcess;

const STREAM_LEGACY: Handle = 1;
const STREAM_PER_THREAD: Handle = 2;
/// Until the word has reached the value, counting cyclically.
const WAIT_VALUE_GEQ: c_uint = 0;
/// After a fence, so that whoever sees the word sees what the stream's kernels have written.
const WRITE_VALUE_FENCED: c_uint = 0;
const EVENT_DISABLE_TIMING: c_uint = 2;
const ERROR_CAPTURE_IMPLICIT: c_int = 906;

functions! {
    Calls
    required {
        fn cuCtxGetDevice(*mut c_int) -> c_int;
        fn cuStreamGetCtx(Handle, *mut Handle) -> c_int;
        fn cuStreamIsCapturing(Handle, *mut c_int) -> c_int;
        fn cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint) -> c_int;
        fn cuEventCreate(*mut Handle, c_uint) -> c_int;
        fn cuEventRecord(Handle, Handle) -> c_int;
        fn cuEventQuery(Handle) -> c_int;
        fn cuEventDestroy_v2(Handle) -> c_int;
    }
    optional {
        // From CUDA 11.7.
        fn cuStreamWaitValue32_v2(Handle, u64, u32, c_uint) -> c_int;
        fn cuStreamWriteValue32_v2(Handle, u64, u32, c_uint) -> c_int;
    }
}

// SAFETY: the table describes this library.
static CALLS: HostLibrary<Calls> = unsafe { HostLibrary::new("libcuda.so.1", Calls::find) };

type WordCall = unsafe extern "C" fn(Handle, u64, u32, c_uint) -> c_int;

fn calls() -> Result<&'static Calls> {
    CALLS.get().ok_or_else(|| error!(Unsupported, "the CUDA driver lacks the calls for events; update it"))
}

/// As a caller gives it.
#[derive(Clone, Copy)]
pub struct StreamName {
    pub handle: usize,
    /// For a handle that stands for a default stream. Without it, that is the one of the calling thread's GPU.
    pub gpu: Option<i32>,
}

/// A stream of the host program, in its GPU's primary context.
#[derive(Clone)]
pub struct Stream {
    context: Arc<Context>,
    handle: Handle,
}

/// Stands for the work that a stream had when it was recorded.
pub struct Event {
    context: Arc<Context>,
    handle: Handle,
}

/// Turns the answer to a query into whether the work has ended.
fn has_ended(driver: &Driver, call: &str, code: c_int) -> Result<bool> {
    if code == ERROR_NOT_READY { Ok(false) } else { driver.check(call, code).map(|()| true) }
}

fn capturing() -> Error {
    error!(
        Unsupported,
        "the stream is part of a CUDA graph capture, and a transfer cannot be captured; make it outside the graph"
    )
}

fn foreign() -> Error {
    error!(
        Unsupported,
        "the stream is not of its GPU's primary context; use one that is, or synchronise it yourself"
    )
}

impl Stream {
    /// `primary_of` gives a GPU's primary context by its ordinal.
    ///
    /// # Safety
    /// The stream is live for as long as the result is used, which is on this thread alone.
    pub unsafe fn named(
        StreamName { handle, gpu }: StreamName,
        primary_of: impl FnOnce(&'static Driver, c_int) -> Result<Arc<Context>>,
    ) -> Result<Self> {
        let absent = || error!(Device, "this process has no CUDA driver loaded, so it has no stream");
        let (driver, calls) = (DRIVER.get().ok_or_else(absent)?, calls()?);
        let (is_default, handle) = (handle <= STREAM_PER_THREAD, handle.max(STREAM_LEGACY));
        let (mut context, mut ordinal, mut status) = (0, gpu.unwrap_or(0), 0);
        // SAFETY: the caller's contract, and the results outlive the calls.
        unsafe {
            // First, because few questions are allowed during a capture.
            if !is_default && (calls.cuStreamIsCapturing)(handle, &mut status) == 0 && status != 0 {
                return Err(capturing());
            }
            if !is_default || gpu.is_none() {
                match (calls.cuStreamGetCtx)(handle, &mut context) {
                    // To CUDA's runtime, a thread that has chosen no GPU means the first.
                    ERROR_INVALID_CONTEXT if is_default => context = 0,
                    // The answer for a green context's stream.
                    ERROR_NOT_SUPPORTED => return Err(foreign()),
                    code => driver.check("cuStreamGetCtx", code)?,
                }
            }
            if context != 0 {
                driver.check("cuCtxPushCurrent", (driver.cuCtxPushCurrent_v2)(context))?;
                let code = (calls.cuCtxGetDevice)(&mut ordinal);
                (driver.cuCtxPopCurrent_v2)(&mut 0);
                driver.check("cuCtxGetDevice", code)?;
            }
        }
        let primary = primary_of(driver, ordinal)?;
        if context != 0 && context != primary.handle {
            return Err(foreign());
        }
        Ok(Self { context: primary, handle })
    }

    /// The legacy default stream, which `cudaMemcpy` waits for.
    pub fn default_of(context: Arc<Context>) -> Self {
        Self { context, handle: STREAM_LEGACY }
    }

    /// Tells the GPUs of a process apart.
    pub fn gpu(&self) -> i32 {
        self.context.device
    }

    /// That of its GPU. It stays valid whatever becomes of this one.
    pub fn default_stream(&self) -> Self {
        Self::default_of(self.context.clone())
    }

    /// Runs `work` unless the stream is part of a capture, which any use of it would join or spoil. The legacy
    /// stream is while any blocking stream captures, and this is the one question that it may then be asked.
    fn outside_capture<T>(&self, work: impl FnOnce(&Driver, &Calls) -> Result<T>) -> Result<Option<T>> {
        let (calls, mut status) = (calls()?, 0);
        self.context.enter(|driver| {
            // SAFETY: the stream is live, and `status` outlives the call.
            match unsafe { (calls.cuStreamIsCapturing)(self.handle, &mut status) } {
                ERROR_CAPTURE_IMPLICIT => return Ok(None),
                code => driver.check("cuStreamIsCapturing", code)?,
            }
            (status == 0).then(|| work(driver, calls)).transpose()
        })
    }

    /// Whether it is known to have no work.
    pub fn is_idle(&self) -> Result<bool> {
        let _call = stalls::Call::begin();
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
            let event = Event { context: self.context.clone(), handle };
            driver.check("cuEventRecord", (calls.cuEventRecord)(handle, self.handle)).map(|()| event)
        })
    }

    /// Holds up the stream's later work until `words[index]` has reached `value`.
    pub fn wait_for_word(&self, words: &'static [AtomicU32], index: usize, value: u32) -> Result<()> {
        let call = ("cuStreamWaitValue32", calls()?.cuStreamWaitValue32_v2, WAIT_VALUE_GEQ);
        self.queue_on_word(call, words, index, value)
    }

    /// Has the stream set `words[index]` to `value`, once it has finished the work that it has now.
    pub fn write_word(&self, words: &'static [AtomicU32], index: usize, value: u32) -> Result<()> {
        let call = ("cuStreamWriteValue32", calls()?.cuStreamWriteValue32_v2, WRITE_VALUE_FENCED);
        self.queue_on_word(call, words, index, value)
    }

    fn queue_on_word(
        &self,
        (name, call, flags): (&str, Option<WordCall>, c_uint),
        words: &'static [AtomicU32],
        index: usize,
        value: u32,
    ) -> Result<()> {
        static REGISTERING: PerProcess<Mutex<()>> = PerProcess::new(Mutex::default);
        assert!(index < words.len(), "a signal has one of the words");
        let too_old = || error!(Unsupported, "a transfer on a stream needs CUDA 11.7; update the driver");
        let call = call.ok_or_else(too_old)?;
        // SAFETY: the stream is live, and the words are never freed.
        let queued = self.outside_capture(|driver, calls| unsafe {
            let (start, mut address) = (words.as_ptr().cast_mut().cast(), 0);
            let only_thread = lock(&REGISTERING);
            // They stay registered, unless their context has been reset.
            if (calls.cuMemHostGetDevicePointer_v2)(&mut address, start, 0) != 0 {
                let flags = HOST_REGISTER_PORTABLE | HOST_REGISTER_DEVICE_MAP;
                driver.check(
                    "cuMemHostRegister",
                    (driver.cuMemHostRegister_v2)(start, size_of_val(words), flags),
                )?;
                driver.check(
                    "cuMemHostGetDevicePointer",
                    (calls.cuMemHostGetDevicePointer_v2)(&mut address, start, 0),
                )?;
            }
            drop(only_thread);
            let word = address + (index * size_of::<AtomicU32>()) as u64;
            driver.check(name, call(self.handle, word, value, flags))
        });
        queued?.ok_or_else(capturing)
    }
}

impl Event {
    pub fn has_passed(&self) -> Result<bool> {
        let calls = calls()?;
        self.context.enter(|driver| {
            // SAFETY: the event is ours, and was not recorded in a capture.
            has_ended(driver, "cuEventQuery", unsafe { (calls.cuEventQuery)(self.handle) })
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver does not wait for one that has yet to pass.
        let _ = self.context.enter(|_| Ok(unsafe { (calls()?.cuEventDestroy_v2)(self.handle) }));
    }
}
