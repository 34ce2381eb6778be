//! Blocking calls for control tasks, on a few threads that live only while there are some.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use crate::base::error::{Result, error};
use crate::base::promise::Promise;
use crate::base::sync::lock;
use crate::base::sys;

const THREADS_MAX: usize = 4;
const QUEUE_MAX: usize = 65_536;

#[derive(Default)]
pub struct Blocking(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

impl Blocking {
    /// A call whose promise is dropped before its turn is not made.
    pub fn run<T: Clone + Send + 'static>(
        &self,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Promise<Result<T>>> {
        let mut queue = lock(&self.0);
        if queue.waiting.len() == QUEUE_MAX {
            return Err(error!(
                Limit,
                "{QUEUE_MAX} look-ups are waiting; check the DNS server and the metadata store"
            ));
        }
        if queue.threads < THREADS_MAX {
            let shared = self.0.clone();
            sys::spawn_thread("weir-lookup", move || work(&shared))
                .map_err(|why| error!(Internal, "cannot start a thread: {why}"))?;
            queue.threads += 1;
        }
        let answer = Promise::default();
        let promised = answer.clone();
        queue.waiting.push_back(Box::new(move || {
            if !promised.is_abandoned() {
                promised.set(
                    catch_unwind(AssertUnwindSafe(call))
                        .unwrap_or_else(|_| Err(error!(Internal, "a look-up panicked"))),
                );
            }
        }));
        Ok(answer)
    }
}

fn work(shared: &Mutex<Queue>) {
    loop {
        let mut queue = lock(shared);
        let Some(call) = queue.waiting.pop_front() else {
            queue.threads -= 1;
            return;
        };
        drop(queue);
        call();
    }
}
