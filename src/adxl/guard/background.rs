//! The vendor can only be polled, so one thread does that while any request is unfinished.

use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::vendor::finalized;
use crate::adxl::requests::Request;
use crate::base::error::{Error, error};
use crate::base::sync::{lock, wait_while};
use crate::memory::AscendContext;

/// The pause after a round in which nothing changed doubles between these.
const PAUSE_MIN: Duration = Duration::from_micros(20);
const PAUSE_MAX: Duration = Duration::from_millis(1);

pub(super) trait Polled: Request {
    /// Takes one step if it can, and says whether it did.
    fn advance(&self) -> bool;
    fn has_ended(&self) -> bool;
    /// Fails it if it has a piece for `peer` inside the vendor.
    fn cancel_if_posted(&self, peer: &str);
}

#[derive(Default)]
pub(super) struct Background {
    queue: Mutex<Queue>,
    filled: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: Vec<Arc<dyn Polled>>,
    thread: Option<JoinHandle<()>>,
    is_closed: bool,
}

impl Background {
    pub fn add(self: &Arc<Self>, context: AscendContext, job: Arc<dyn Polled>) -> Result<(), Error> {
        let mut queue = lock(&self.queue);
        if queue.is_closed {
            return Err(finalized());
        } else if queue.thread.is_none() {
            let background = self.clone();
            let thread = crate::base::sys::spawn_thread("weir-guard", move || {
                if let Err(why) = context.run(|| background.run()) {
                    // The vendor's own refusals then end the requests.
                    log::warn!("the guard's thread has no context: {why}");
                    background.run();
                }
            });
            queue.thread = Some(thread.map_err(|why| error!(Internal, "cannot start a thread: {why}"))?);
        }
        queue.jobs.push(job);
        self.filled.notify_one();
        Ok(())
    }

    fn run(&self) {
        let mut pause = Duration::ZERO;
        loop {
            let mut queue = lock(&self.queue);
            queue.jobs.retain(|job| !job.has_ended());
            if !pause.is_zero() {
                let known = queue.jobs.len();
                let is_same = |queue: &mut Queue| queue.jobs.len() == known && !queue.is_closed;
                queue = wait_while(&self.filled, queue, (known > 0).then(|| Instant::now() + pause), is_same);
                if queue.jobs.len() != known {
                    pause = Duration::ZERO;
                }
            }
            if queue.is_closed {
                return;
            }
            let jobs = queue.jobs.clone();
            drop(queue);
            let changed = jobs.iter().filter(|job| job.advance()).count();
            pause = if changed > 0 { Duration::ZERO } else { (pause * 2).clamp(PAUSE_MIN, PAUSE_MAX) };
        }
    }

    /// Fails the requests to `peer` that have a piece inside the vendor.
    pub fn cancel_posted(&self, peer: &str) {
        let jobs = lock(&self.queue).jobs.clone();
        jobs.iter().for_each(|job| job.cancel_if_posted(peer));
    }

    pub fn stop(&self) {
        let closed = Queue { is_closed: true, ..Queue::default() };
        let Queue { jobs, thread, .. } = std::mem::replace(&mut *lock(&self.queue), closed);
        self.filled.notify_one();
        let _ = thread.map(JoinHandle::join);
        jobs.iter().for_each(|job| job.cancel(&finalized()));
    }
}
