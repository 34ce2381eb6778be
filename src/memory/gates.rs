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

use super::device::{Stream, Turn, oldest_call};
use super::signals::Signal;
use crate::base::error::{Error, Result, error};
use crate::base::sync::lock;
use crate::base::sys::{self, PerProcess};

const TICK: Duration = Duration::from_millis(50);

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
    /// With one of Weir's driver calls stuck beside it. Ticks leave out the time for which the process was frozen.
    stalled: Duration,
    stalled_max: Duration,
    _turn: Turn,
    /// `None` once it has been taken.
    alarm: Option<Alarm>,
}

/// Dropping it lets the stream go on.
pub struct Gate(u64);

impl Gate {
    /// Holds up the work that `stream` gets from now on. It is opened by force, after a call to `alarm`, once the
    /// stream has stood there for `stalled_max` beside a stuck driver call.
    pub fn close(
        stream: &Stream,
        stalled_max: Duration,
        alarm: impl FnOnce(&Error) + Send + 'static,
    ) -> Result<Self> {
        let _turn = Turn::to_wait();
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
        let (stalled, alarm) = (Duration::ZERO, Some(Box::new(alarm) as Alarm));
        gates.closed.insert(number, Closed { reached, opened, stalled, stalled_max, _turn, alarm });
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
        for Closed { reached, stalled, .. } in gates.closed.values_mut() {
            *stalled = if is_stuck && reached.is_raised() { *stalled + TICK } else { Duration::ZERO };
        }
        let overdue = gates.closed.values().filter(|closed| closed.stalled >= closed.stalled_max);
        let Some(stalled) = overdue.map(|closed| closed.stalled).max() else { continue };
        // The call may be behind any gate, but those with more time are likely to open by themselves.
        let due = gates.closed.iter_mut().filter(|(_, closed)| closed.stalled_max <= stalled);
        let (forced, alarms): (Vec<_>, Vec<_>) =
            due.map(|(&number, closed)| (Gate(number), closed.alarm.take())).unzip();
        drop(gates);
        let why = error!(
            Device,
            "a device copy was stuck for {stalled:?} while a CUDA stream waited for a transfer, so the stream was let \
             go; set CUDA_DEVICE_MAX_CONNECTIONS=32 and CUDA_MODULE_LOADING=EAGER, or wait on the host instead"
        );
        log::error!("{why}");
        alarms.into_iter().flatten().for_each(|alarm| alarm(&why));
        drop(forced);
    }
}
