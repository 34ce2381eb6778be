//! Signals: words of host memory, through which a CUDA stream and Weir tell each other how far they have come.
//!
//! Once one is queued, neither side needs the driver. That matters, because a thread that loads a kernel or frees GPU
//! memory waits for all streams while it holds a lock that other driver calls need.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::device::Stream;
use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::base::sys::PerProcess;

/// Not yet raised, in a process.
const SIGNALS_MAX: usize = 65_536;

static POOL: PerProcess<Mutex<Pool>> = PerProcess::new(Mutex::default);

#[derive(Default)]
struct Pool {
    /// Never freed, because a stream may come to one long after its engine has gone.
    words: &'static [AtomicU32],
    /// By word, the value of its latest signal. A word only counts up, so it is free as soon as it has that value.
    values: Vec<u32>,
    last: usize,
}

/// Its word is taken until it is raised, even if it is dropped.
pub struct Signal {
    words: &'static [AtomicU32],
    index: usize,
    value: u32,
}

/// Shared, so that the GPU and this process still have the same pages after a fork.
fn map_words() -> Result<&'static [AtomicU32]> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping, which is zeroed and never unmapped.
    unsafe {
        match libc::mmap(std::ptr::null_mut(), SIGNALS_MAX * size_of::<AtomicU32>(), access, kind, -1, 0) {
            libc::MAP_FAILED => Err(error!(Limit, "out of memory")),
            start => Ok(std::slice::from_raw_parts(start.cast(), SIGNALS_MAX)),
        }
    }
}

impl Pool {
    fn take(&mut self) -> Result<Signal> {
        if self.words.is_empty() {
            (self.words, self.values) = (map_words()?, vec![0; SIGNALS_MAX]);
        }
        let mut in_turn = (1..=SIGNALS_MAX).map(|step| (self.last + step) % SIGNALS_MAX);
        let index =
            in_turn.find(|&index| self.words[index].load(SeqCst) == self.values[index]).ok_or_else(|| {
                error!(
                    Limit,
                    "the process's CUDA streams have too many transfers and waits ahead; let them catch up"
                )
            })?;
        (self.last, self.values[index]) = (index, self.values[index].wrapping_add(1));
        Ok(Signal { words: self.words, index, value: self.values[index] })
    }
}

impl Signal {
    /// The stream raises it once it has finished the work that it has now.
    pub fn after(stream: &Stream) -> Result<Self> {
        Self::queued(|signal| stream.write_word(signal.words, signal.index, signal.value))
    }

    /// The work that the stream gets from now on waits until it is raised.
    pub fn before(stream: &Stream) -> Result<Self> {
        Self::queued(|signal| stream.wait_for_word(signal.words, signal.index, signal.value))
    }

    fn queued(queue: impl FnOnce(&Self) -> Result<()>) -> Result<Self> {
        let signal = lock(&POOL).take()?;
        if let Err(why) = queue(&signal) {
            signal.raise();
            return Err(why);
        }
        Ok(signal)
    }

    /// For one that no stream raises.
    pub fn raise(self) {
        // A plain store, as memory that a device reads need not support more.
        self.words[self.index].store(self.value, SeqCst);
    }

    pub fn is_raised(&self) -> bool {
        self.words[self.index].load(SeqCst).wrapping_sub(self.value).cast_signed() >= 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_taken_again_only_once_it_has_been_raised() {
        let mut pool = Pool::default();
        let mut signals = Vec::from_iter((0..SIGNALS_MAX).map(|_| pool.take().unwrap()));
        signals.truncate(10);
        assert!(pool.take().is_err());
        let old = signals.pop().unwrap();
        Signal { ..old }.raise();
        let new = pool.take().unwrap();
        assert!(new.index == old.index && old.is_raised() && !new.is_raised());
        new.raise();
        assert!(old.is_raised() && !signals.iter().any(Signal::is_raised));
    }
}
