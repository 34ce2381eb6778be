//! Gates: waits in the host program's CUDA streams, which Weir ends.
//!
//! The stream waits for a word of host memory, so opening a gate is one store. That needs no driver call and no
//! particular thread, whereas host functions all share one thread of the driver.
//!
//! CUDA does not know that a gate waits for Weir's copies, and may put those behind it: in a hardware queue that two
//! streams share, or through a call that synchronises. A thread that makes no driver call watches for that deadlock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::Mark;
use super::device::{Stream, longest_call};
use crate::base::error::{Error, Result, error};
use crate::base::sync::lock;
use crate::base::sys::{self, PerProcess};

/// Closed at once in a process. Their words fill the largest page that there is.
const GATES_MAX: usize = 16_384;
/// For a stream at a gate and one of Weir's copies, side by side. With two ticks, it keeps a cancel under 1 s.
const STALL_MAX: Duration = Duration::from_millis(600);
const TICK: Duration = Duration::from_millis(50);

static GATES: PerProcess<Mutex<Gates>> = PerProcess::new(Mutex::default);

#[derive(Default)]
struct Gates {
    /// Never freed, because a stream may come to a gate long after its engine has gone.
    words: &'static [AtomicU32],
    /// A word only counts up, so it is free as soon as its gate is open.
    free: VecDeque<usize>,
    closed: BTreeMap<u64, Closed>,
    last_number: u64,
    is_watched: bool,
}

type Alarm = Box<dyn FnOnce(&Error) + Send>;

struct Closed {
    word: usize,
    reached: Mark,
    reached_at: Option<Instant>,
    /// `None` once it has been taken.
    alarm: Option<Alarm>,
}

/// Dropping it lets the stream go on.
pub struct Gate(u64);

/// Shared, so that the GPU and this process still have the same page after a fork.
fn map_words() -> Result<&'static [AtomicU32]> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping, which is zeroed and never unmapped.
    unsafe {
        match libc::mmap(std::ptr::null_mut(), GATES_MAX * size_of::<AtomicU32>(), access, kind, -1, 0) {
            libc::MAP_FAILED => Err(error!(Limit, "out of memory")),
            start => Ok(std::slice::from_raw_parts(start.cast(), GATES_MAX)),
        }
    }
}

impl Gate {
    /// Holds up the work that `stream` gets from now on. `reached` marks this point in it. If the gate has to be opened
    /// by force, `alarm` is called first.
    pub fn close(
        stream: &Stream,
        reached: Mark,
        alarm: impl FnOnce(&Error) + Send + 'static,
    ) -> Result<Self> {
        let mut gates = lock(&GATES);
        if gates.words.is_empty() {
            (gates.words, gates.free) = (map_words()?, (0..GATES_MAX).collect());
        }
        if !gates.is_watched {
            sys::spawn_thread("weir-gates", watch)
                .map_err(|why| error!(Internal, "cannot start a thread: {why}; check `ulimit -u`"))?;
            gates.is_watched = true;
        }
        let word = gates.free.pop_front().ok_or_else(|| {
            error!(Limit, "streams already wait for {GATES_MAX} transfers; let some of those end")
        })?;
        gates.last_number += 1;
        let (number, words) = (gates.last_number, gates.words);
        let value = words[word].load(SeqCst).wrapping_add(1);
        gates.closed.insert(number, Closed { word, reached, reached_at: None, alarm: Some(Box::new(alarm)) });
        drop(gates);
        let gate = Self(number);
        stream.wait_for_word(words, word, value).map(|()| gate)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let mut gates = lock(&GATES);
        let Some(closed) = gates.closed.remove(&self.0) else { return };
        let word = &gates.words[closed.word];
        // A plain store, as memory that a device reads need not support more.
        word.store(word.load(SeqCst).wrapping_add(1), SeqCst);
        gates.free.push_back(closed.word);
        drop(gates);
    }
}

impl Closed {
    fn has_stalled(&mut self, now: Instant) -> bool {
        self.reached.is_set() && now >= *self.reached_at.get_or_insert(now) + STALL_MAX
    }
}

/// Ends when no gate is closed.
fn watch() {
    loop {
        sleep(TICK);
        let (mut gates, now) = (lock(&GATES), Instant::now());
        gates.is_watched = !gates.closed.is_empty();
        if !gates.is_watched {
            return;
        }
        let stalled =
            gates.closed.values_mut().map(|closed| closed.has_stalled(now)).filter(|&has| has).count();
        if stalled == 0 || longest_call() < STALL_MAX {
            continue;
        }
        // All, because the copy may be behind any of them.
        let alarms: Vec<_> =
            gates.closed.iter_mut().map(|(&number, closed)| (Gate(number), closed.alarm.take())).collect();
        drop(gates);
        let why = error!(
            Device,
            "a device copy was stuck for {STALL_MAX:?} while a CUDA stream waited for a transfer, so the stream was let \
             go; set CUDA_DEVICE_MAX_CONNECTIONS=32 and CUDA_MODULE_LOADING=EAGER, or wait on the host instead"
        );
        log::error!("{why}");
        let gates: Vec<Gate> = alarms
            .into_iter()
            .map(|(gate, alarm)| {
                alarm.into_iter().for_each(|alarm| alarm(&why));
                gate
            })
            .collect();
        drop(gates);
    }
}
