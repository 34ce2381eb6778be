//! Ascend NPUs, through the ACL runtime.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Device, DeviceCopy, Direction, PinnedMemory, are_independent, columns, moves_of};
use crate::base::error::{Result, error};
use crate::base::library::{HostLibrary, functions};
use crate::base::sync::lock;

/// A context or a stream.
type Handle = usize;

const NOT_SUPPORTED: c_int = 207_000;
const PLACE_HOST: u32 = 0;
const PLACE_DEVICE: u32 = 1;
const HOST_TO_DEVICE: c_int = 1;
const DEVICE_TO_HOST: c_int = 2;
const STREAM_FAST_LAUNCH_AND_SYNC: u32 = 3;
/// The most that one call is known to take.
const BATCH_MAX: usize = 4096;

/// The device and the place of the destination, those of the source, and 16 reserved bytes.
type BatchAttribute = [u32; 8];

/// The device, then the place. Mooncake leaves 32 bytes for it, and a later release may fill more.
#[repr(C, align(8))]
pub struct PointerAttributes([u32; 64]);

functions! {
    Acl
    required {
        fn aclrtGetCurrentContext(*mut Handle) -> c_int;
        fn aclrtSetCurrentContext(Handle) -> c_int;
        fn aclrtGetDevice(*mut i32) -> c_int;
        fn aclrtPointerGetAttributes(u64, *mut PointerAttributes) -> c_int;
        fn aclrtMallocHost(*mut u64, usize) -> c_int;
        fn aclrtFreeHost(u64) -> c_int;
        fn aclrtMemcpyAsync(u64, usize, u64, usize, c_int, Handle) -> c_int;
        fn aclrtCreateStreamWithConfig(*mut Handle, u32, u32) -> c_int;
        fn aclrtSynchronizeStreamWithTimeout(Handle, i32) -> c_int;
        fn aclrtDestroyStream(Handle) -> c_int;
        fn aclrtStreamAbort(Handle) -> c_int;
    }
    optional {
        fn aclrtMemcpyBatch(
            *const u64, *const usize, *const u64, *const usize, usize, *const BatchAttribute, *const usize, usize,
            *mut usize
        ) -> c_int;
    }
}

// SAFETY: the table describes this library.
pub static ACL: HostLibrary<Acl> = unsafe { HostLibrary::new("libascendcl.so", Acl::find) };

fn check(call: &str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error!(Device, "{call} failed with {code}")) }
}

impl Acl {
    fn current_context(&self) -> Option<Handle> {
        let mut context = 0;
        // SAFETY: the result outlives the call.
        (unsafe { (self.aclrtGetCurrentContext)(&mut context) } == 0 && context != 0).then_some(context)
    }

    /// A context cannot be unset, so a thread that had none keeps this one.
    fn in_context<T>(&self, context: Handle, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.current_context();
        if before == Some(context) {
            return work();
        }
        // SAFETY: the runtime checks the handle.
        let set =
            |context| check("aclrtSetCurrentContext", unsafe { (self.aclrtSetCurrentContext)(context) });
        set(context)?;
        let result = work();
        before.map_or(Ok(()), set).and(result)
    }
}

/// A thread's Ascend context, or the lack of one, for work that another thread does in its stead.
#[derive(Clone, Copy)]
pub struct AscendContext(Option<Handle>);

impl AscendContext {
    pub fn current() -> Self {
        Self(ACL.get().and_then(Acl::current_context))
    }

    pub fn run<T>(self, work: impl FnOnce() -> T) -> Result<T> {
        match ACL.get().zip(self.0) {
            Some((acl, context)) => acl.in_context(context, || Ok(work())),
            None => Ok(work()),
        }
    }
}

/// What an engine knows of the NPUs. Only a thread's current context tells how to reach one.
pub struct Npus {
    timeout: Duration,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The first that was seen for each device.
    contexts: BTreeMap<u32, Handle>,
    npus: BTreeMap<(u32, Handle), Arc<Npu>>,
}

impl Npus {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, known: Mutex::default() }
    }

    /// Takes note of the calling thread's context, and gives it, or else any that is known.
    pub fn learn_context(&self, acl: &Acl) -> Option<Handle> {
        let (current, mut device) = (acl.current_context(), 0);
        // SAFETY: the result outlives the call.
        let current = current.filter(|_| unsafe { (acl.aclrtGetDevice)(&mut device) } == 0);
        let contexts = &mut lock(&self.known).contexts;
        current
            .inspect(|&context| _ = contexts.entry(device as u32).or_insert(context))
            .or_else(|| contexts.values().next().copied())
    }

    /// `context` is what `learn_context` gave.
    pub fn locate(
        &self,
        acl: &'static Acl,
        context: Option<Handle>,
        address: u64,
    ) -> Result<Option<Arc<dyn Device>>> {
        let cure = "call aclrtSetDevice on the thread that creates the engine";
        let context = context.ok_or_else(|| error!(Device, "no Ascend context is known; {cure}"))?;
        let mut attributes = PointerAttributes([0; 64]);
        acl.in_context(context, || {
            // SAFETY: the result outlives the call, and the address is only looked up.
            let code = unsafe { (acl.aclrtPointerGetAttributes)(address, &mut attributes) };
            check("aclrtPointerGetAttributes", code)
        })?;
        let [id, PLACE_DEVICE, ..] = attributes.0 else { return Ok(None) };
        let known = &mut *lock(&self.known);
        let context = known.contexts.get(&id).copied().unwrap_or(context);
        let npu = known.npus.entry((id, context)).or_insert_with(|| {
            Arc::new(Npu {
                acl,
                name: format!("npu:{id}"),
                id,
                context,
                patience_ms: self.timeout.as_millis().try_into().unwrap_or(i32::MAX),
                lacks_batches: AtomicBool::new(false),
                streams: Mutex::default(),
            })
        });
        Ok(Some(npu.clone()))
    }

    pub fn clear(&self) {
        lock(&self.known).npus.clear();
    }
}

struct Npu {
    acl: &'static Acl,
    name: String,
    id: u32,
    context: Handle,
    patience_ms: i32,
    lacks_batches: AtomicBool,
    /// Those not in use: at most one for each thread that copies.
    streams: Mutex<Vec<Handle>>,
}

impl Npu {
    fn in_context<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.acl.in_context(self.context, work).map_err(|why| why.context(&self.name))
    }

    /// Gives `false` if the copies cannot go as a batch.
    ///
    /// # Safety
    /// As for `Device::copy`.
    unsafe fn copy_batch(&self, direction: Direction, copies: &[DeviceCopy]) -> Result<bool> {
        let moves = moves_of(direction, copies);
        let usable = |_: &_| !self.lacks_batches.load(Relaxed) && are_independent(&moves);
        let Some(batch) = self.acl.aclrtMemcpyBatch.filter(usable) else { return Ok(false) };
        let (to, from, sizes) = columns(&moves);
        let attribute = match direction {
            Direction::FromDevice => [0, PLACE_HOST, self.id, PLACE_DEVICE, 0, 0, 0, 0],
            Direction::ToDevice => [self.id, PLACE_DEVICE, 0, PLACE_HOST, 0, 0, 0, 0],
        };
        // One attribute for each copy is the only form that is known to work.
        let (count, sizes) = (copies.len(), sizes.as_ptr());
        let (attributes, places): (Vec<_>, Vec<_>) = (0..count).map(|place| (attribute, place)).unzip();
        let (attributes, places) = (attributes.as_ptr(), places.as_ptr());
        // SAFETY: every array has `count` entries, and the caller lends what they name.
        match unsafe {
            batch(to.as_ptr(), sizes, from.as_ptr(), sizes, count, attributes, places, count, &mut 0)
        } {
            NOT_SUPPORTED => {
                self.lacks_batches.store(true, Relaxed);
                Ok(false)
            }
            code => check("aclrtMemcpyBatch", code).map(|()| true),
        }
    }

    /// # Safety
    /// As for `Device::copy`.
    unsafe fn copy_singly(&self, direction: Direction, copies: &[DeviceCopy]) -> Result<()> {
        let acl = self.acl;
        let kind = if direction == Direction::ToDevice { HOST_TO_DEVICE } else { DEVICE_TO_HOST };
        let mut stream = lock(&self.streams).pop().unwrap_or(0);
        // SAFETY: the stream is ours alone, and whatever it took is waited for or aborted.
        unsafe {
            if stream == 0 {
                let code = (acl.aclrtCreateStreamWithConfig)(&mut stream, 0, STREAM_FAST_LAUNCH_AND_SYNC);
                check("aclrtCreateStreamWithConfig", code)?;
            }
            let enqueued = copies.iter().try_for_each(|copy| {
                let (to, from) = copy.ends(direction);
                check(
                    "aclrtMemcpyAsync",
                    (acl.aclrtMemcpyAsync)(to, copy.bytes, from, copy.bytes, kind, stream),
                )
            });
            let code = loop {
                let began = Instant::now();
                let code = (acl.aclrtSynchronizeStreamWithTimeout)(stream, self.patience_ms);
                // Copies that are only late, and cannot be stopped, may still land.
                let was_late = began.elapsed().as_millis() >= self.patience_ms as u128 / 2;
                if code == 0 || (acl.aclrtStreamAbort)(stream) == 0 || !was_late {
                    break code;
                }
            };
            if code == 0 {
                lock(&self.streams).push(stream);
            } else {
                (acl.aclrtDestroyStream)(stream);
            }
            enqueued.and(check("aclrtSynchronizeStreamWithTimeout", code))
        }
    }
}

// SAFETY: `copy` waits for the runtime, and `allocate_pinned` asks it for all the bytes.
unsafe impl Device for Npu {
    fn name(&self) -> &str {
        &self.name
    }

    unsafe fn copy(&self, direction: Direction, copies: &[DeviceCopy]) -> Result<()> {
        // SAFETY: the caller's contract.
        let copy = |copies| unsafe {
            if self.copy_batch(direction, copies)? { Ok(()) } else { self.copy_singly(direction, copies) }
        };
        self.in_context(|| copies.chunks(BATCH_MAX).try_for_each(copy))
    }

    fn allocate_pinned(self: Arc<Self>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
        let mut address = 0;
        self.in_context(|| {
            // SAFETY: the result outlives the call.
            check("aclrtMallocHost", unsafe { (self.acl.aclrtMallocHost)(&mut address, bytes) })
        })?;
        Ok(Box::new(HostMemory { npu: self, address }))
    }
}

impl Drop for Npu {
    fn drop(&mut self) {
        for stream in std::mem::take(&mut *lock(&self.streams)) {
            // SAFETY: the stream is ours, and idle.
            let _ = self.in_context(|| Ok(unsafe { (self.acl.aclrtDestroyStream)(stream) }));
        }
    }
}

struct HostMemory {
    npu: Arc<Npu>,
    address: u64,
}

// SAFETY: it owns the allocation, and frees it only in `drop`.
unsafe impl PinnedMemory for HostMemory {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: the memory came from aclrtMallocHost, and no copy uses it any more.
        let _ = self.npu.in_context(|| Ok(unsafe { (self.npu.acl.aclrtFreeHost)(self.address) }));
    }
}
