//! Gates: waits in the host program's CUDA streams, which Weir ends.
//!
//! The stream waits for a signal, so opening a gate is one store. That needs no driver call and no particular thread,
//! whereas host functions all share one thread of the driver.
//!
//! CUDA does not know that a gate waits for Weir's copies, and may put those behind it: in a hardware queue that two
//! streams share, or through a call that synchronises. A thread that makes no driver call watches for that deadlock.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use super::device::{Stream, oldest_call};
use super::signals::Signal;
use crate::base::error::{Error, Result, error};
use crate::base::sync::lock;
use crate::base::sys::{self, PerProcess};

const TICK: Duration = Duration::from_millis(50);
/// For a stream at a gate and one of Weir's driver calls, side by side. It keeps a cancel under 1 s. Counting ticks
/// leaves out the time for which the whole process was frozen.
const STALLED_TICKS_MAX: u32 = 12;

static GATES: PerProcess<Mutex<Gates>> = PerProcess::new(Mutex::default);

#[derive(Default)]
struct Gates {
    /// Each has a signal, which bounds them.
    closed: BTreeMap<u64, Closed>,
    last_number: u64,
    is_watched: bool,
}

type Alarm = Box<dyn FnOnce(&Error) + Send>;

struct Closed {
    reached: Signal,
    opened: Signal,
    stalled_ticks: u32,
    /// `None` once it has been taken.
    alarm: Option<Alarm>,
}

/// Dropping it lets the stream go on.
pub struct Gate(u64);

impl Gate {
    /// Holds up the work that `stream` gets from now on. If the gate has to be opened by force, `alarm` is called first.
    pub fn close(stream: &Stream, alarm: impl FnOnce(&Error) + Send + 'static) -> Result<Self> {
        let (reached, opened) = (Signal::after(stream)?, Signal::before(stream)?);
        let mut gates = lock(&GATES);
        if !gates.is_watched
            && let Err(why) = sys::spawn_thread("weir-gates", watch)
        {
            opened.raise();
            return Err(error!(Internal, "cannot start a thread: {why}; check `ulimit -u`"));
        }
        let number = gates.last_number + 1;
        (gates.is_watched, gates.last_number) = (true, number);
        gates
            .closed
            .insert(number, Closed { reached, opened, stalled_ticks: 0, alarm: Some(Box::new(alarm)) });
        Ok(Self(number))
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let closed = lock(&GATES).closed.remove(&self.0);
        closed.into_iter().for_each(|closed| closed.opened.raise());
    }
}

/// Ends when no gate is closed.
fn watch() {
    let mut call = None;
    loop {
        sleep(TICK);
        let mut gates = lock(&GATES);
        gates.is_watched = !gates.closed.is_empty();
        if !gates.is_watched {
            return;
        }
        let is_stuck = std::mem::replace(&mut call, oldest_call()) == call && call.is_some();
        for Closed { reached, stalled_ticks, .. } in gates.closed.values_mut() {
            *stalled_ticks = if is_stuck && reached.is_raised() { *stalled_ticks + 1 } else { 0 };
        }
        if gates.closed.values().all(|closed| closed.stalled_ticks < STALLED_TICKS_MAX) {
            continue;
        }
        // All, because the copy may be behind any of them.
        let (forced, alarms): (Vec<_>, Vec<_>) =
            gates.closed.iter_mut().map(|(&number, closed)| (Gate(number), closed.alarm.take())).unzip();
        drop(gates);
        let why = error!(
            Device,
            "a device copy was stuck for {:?} while a CUDA stream waited for a transfer, so the stream was let go; set \
             CUDA_DEVICE_MAX_CONNECTIONS=32 and CUDA_MODULE_LOADING=EAGER, or wait on the host instead",
            TICK * STALLED_TICKS_MAX
        );
        log::error!("{why}");
        alarms.into_iter().flatten().for_each(|alarm| alarm(&why));
        drop(forced);
    }
}
