//! Marks: points in the host program's CUDA streams, which work waits for on the host.
//!
//! A wait in one of Weir's own streams could not be cancelled, and a NIC cannot wait at all. So a thread polls,
//! and sleeps while there is no mark. A stream that a caller names raises a signal, because a gate may wait for that
//! mark. A default stream gets an event, which any driver has.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::device::{Device, Event, Stream, does_a_stream_wait};
use super::signals::Signal;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Result, error};
use crate::base::promise::Promise;
use crate::base::runtime::destroyed;
use crate::base::sync::{lock, wait_while};
use crate::base::sys;

/// For one thread to poll.
const POINTS_MAX: usize = 16_384;
/// Between two polls. In that range it is a small part of the time since the last change.
const PAUSE_MIN: Duration = Duration::from_micros(20);
const PAUSE_MAX: Duration = Duration::from_millis(1);

/// Set once the stream has finished the work that it had when the mark was made. Dropping it ends the polling.
pub type Mark = Promise<Result<()>>;

/// An engine's. It has no thread until a stream is first found busy.
pub struct Marks {
    heeds_default_streams: AtomicBool,
    counters: Counters,
    /// By GPU, so that one that hangs holds up no other, and by whether the thread has events. Their calls can
    /// block behind a gate, which must not keep the gate's transfer from starting.
    watchers: Mutex<BTreeMap<(i32, bool), Running>>,
}

type Running = (Arc<Watcher>, JoinHandle<()>);

struct Watcher {
    default_stream: Stream,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Marks of the default stream, for which the thread is to record one event.
    unrecorded: Vec<Mark>,
    /// Until the thread takes them.
    recorded: Vec<Watched>,
    /// With those that the thread has.
    points: usize,
    is_stopped: bool,
}

enum Point {
    Signal(Signal),
    /// On the default stream.
    Event(Event),
}

struct Watched {
    point: Point,
    marks: Vec<Mark>,
}

/// Each once.
pub fn distinct<'a>(devices: impl Iterator<Item = &'a Arc<dyn Device>>) -> Vec<&'a Arc<dyn Device>> {
    let mut distinct: Vec<&Arc<dyn Device>> = Vec::new();
    for device in devices {
        if !distinct.iter().any(|known| Arc::ptr_eq(known, device)) {
            distinct.push(device);
        }
    }
    distinct
}

pub fn default_streams<'a>(devices: impl Iterator<Item = &'a Arc<dyn Device>>) -> Vec<Stream> {
    distinct(devices).into_iter().filter_map(|device| device.default_stream()).collect()
}

impl Marks {
    pub(super) fn new(counters: Counters) -> Self {
        Self { heeds_default_streams: true.into(), counters, watchers: Mutex::default() }
    }

    pub fn heed_default_streams(&self, heeds: bool) {
        self.heeds_default_streams.store(heeds, Relaxed);
    }

    /// Marks a stream that a caller has named.
    pub fn of(&self, stream: &Stream) -> Result<Mark> {
        let watcher = self.watcher(stream, false)?;
        if !watcher.has_room() {
            return Err(error!(
                Limit,
                "a GPU's streams already have {POINTS_MAX} transfers ahead of them; let them catch up"
            ));
        }
        Ok(watcher.watch(Some(Point::Signal(Signal::after(stream)?))))
    }

    /// Marks a default stream before it returns, unless a capture is under way. `None` if there is nothing to wait for.
    pub fn of_default(&self, stream: &Stream) -> Result<Option<Mark>> {
        self.unless_idle(stream, true, |watcher| {
            let event = if watcher.has_room() { stream.record()? } else { None };
            Ok(watcher.watch(event.map(Point::Event)))
        })
    }

    /// As `of_default`, for a link, which must not block. The mark may stand for a little more work.
    pub fn of_default_soon(&self, stream: &Stream) -> Result<Option<Mark>> {
        // The link may carry the transfer behind which the driver is stuck.
        self.unless_idle(stream, !does_a_stream_wait(), |watcher| Ok(watcher.watch(None)))
    }

    fn unless_idle(
        &self,
        stream: &Stream,
        may_ask: bool,
        mark: impl FnOnce(&Watcher) -> Result<Mark>,
    ) -> Result<Option<Mark>> {
        if !self.heeds_default_streams.load(Relaxed) || may_ask && stream.is_idle()? {
            return Ok(None);
        }
        let mark = mark(&*self.watcher(stream, true)?)?;
        self.counters.add(Counter::DeviceStreamWaits, 1);
        Ok(Some(mark))
    }

    fn watcher(&self, stream: &Stream, records: bool) -> Result<Arc<Watcher>> {
        let mut watchers = lock(&self.watchers);
        if let Some((watcher, _)) = watchers.get(&(stream.gpu(), records)) {
            return Ok(watcher.clone());
        }
        let (state, changed) = Default::default();
        let watcher = Arc::new(Watcher { default_stream: stream.default_stream(), state, changed });
        let own = watcher.clone();
        let thread = sys::spawn_thread("weir-events", move || own.run())
            .map_err(|why| error!(Internal, "cannot start a thread: {why}; check `ulimit -u`"))?;
        watchers.insert((stream.gpu(), records), (watcher.clone(), thread));
        Ok(watcher)
    }

    /// Joins the threads. Marks that have not passed fail.
    pub(super) fn stop(&self) {
        let watchers = std::mem::take(&mut *lock(&self.watchers));
        for (watcher, thread) in watchers.into_values() {
            lock(&watcher.state).is_stopped = true;
            watcher.changed.notify_one();
            let _ = thread.join();
        }
    }
}

impl Drop for Marks {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Watcher {
    fn has_room(&self) -> bool {
        lock(&self.state).points < POINTS_MAX
    }

    /// With no point, the thread records an event on the default stream as soon as it can.
    fn watch(&self, point: Option<Point>) -> Mark {
        let (state, mark) = (&mut *lock(&self.state), Mark::default());
        match point {
            Some(point) => state.add(point, vec![mark.clone()]),
            None => state.unrecorded.push(mark.clone()),
        }
        self.changed.notify_one();
        mark
    }

    fn run(&self) {
        let (mut watched, mut unrecorded) = (Vec::new(), Vec::new());
        let mut changed_at = Instant::now();
        loop {
            let pause = (changed_at.elapsed() / 32).clamp(PAUSE_MIN, PAUSE_MAX);
            let until = (watched.len() + unrecorded.len() > 0).then(|| Instant::now() + pause);
            let is_quiet = |state: &mut State| !state.has_news() && !state.is_stopped;
            let mut state = wait_while(&self.changed, lock(&self.state), until, is_quiet);
            if state.has_news() {
                changed_at = Instant::now();
            }
            watched.append(&mut state.recorded);
            unrecorded.append(&mut state.unrecorded);
            if state.is_stopped {
                drop(state);
                let marks = watched.iter().flat_map(|watched| &watched.marks).chain(&unrecorded);
                return marks.for_each(|mark| mark.set(Err(destroyed())));
            }
            drop(state);
            if let count @ 1.. = poll(&mut watched) {
                lock(&self.state).points -= count;
                changed_at = Instant::now();
            }
            self.record(&mut unrecorded);
        }
    }

    fn record(&self, marks: &mut Vec<Mark>) {
        marks.retain(|mark| !mark.is_abandoned());
        if marks.is_empty() || !self.has_room() {
            return;
        }
        match self.default_stream.record() {
            Ok(Some(event)) => lock(&self.state).add(Point::Event(event), std::mem::take(marks)),
            Ok(None) => {}
            Err(why) => marks.drain(..).for_each(|mark| mark.set(Err(why.clone()))),
        }
    }
}

impl State {
    fn has_news(&self) -> bool {
        !self.recorded.is_empty() || !self.unrecorded.is_empty()
    }

    fn add(&mut self, point: Point, marks: Vec<Mark>) {
        self.recorded.push(Watched { point, marks });
        self.points += 1;
    }
}

/// Sets the marks that have passed. Gives how many points it has let go of.
fn poll(watched: &mut Vec<Watched>) -> usize {
    let (mut is_busy, before) = (false, watched.len());
    watched.retain(|Watched { point, marks }| {
        let result = match point {
            _ if marks.iter().all(Mark::is_abandoned) => return false,
            Point::Signal(signal) => Ok(signal.is_raised()),
            // An earlier event of the same stream has yet to pass.
            Point::Event(_) if is_busy => return true,
            Point::Event(event) => event.has_passed(),
        };
        if result == Ok(false) {
            is_busy = true;
            return true;
        }
        marks.iter().for_each(|mark| mark.set(result.clone().map(drop)));
        false
    });
    before - watched.len()
}
