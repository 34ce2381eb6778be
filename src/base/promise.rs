//! A value that is set once, and that threads or control tasks wait for.

use std::future::poll_fn;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Poll, Waker};

use super::error::Result;
use super::interrupt;
use super::sync::{lock, wait_while};

/// Any clone may set it, and the first to do so wins. At most one task awaits it.
pub struct Promise<T>(Arc<(Mutex<Slot<T>>, Condvar)>);

struct Slot<T> {
    value: Option<T>,
    waker: Option<Waker>,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self(Arc::new((Mutex::new(Slot { value: None, waker: None }), Condvar::new())))
    }
}

impl<T> Clone for Promise<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Clone> Promise<T> {
    pub fn set(&self, value: T) {
        let mut slot = lock(&self.0.0);
        slot.value.get_or_insert(value);
        let waker = slot.waker.take();
        drop(slot);
        self.0.1.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    pub fn is_set(&self) -> bool {
        lock(&self.0.0).value.is_some()
    }

    /// Whether this is the last clone, so that nobody else can set or read the value.
    pub fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Fails only if the host interrupts it.
    pub fn block(&self) -> Result<T> {
        let value = interrupt::wait(None, |until| {
            wait_while(&self.0.1, lock(&self.0.0), until, |slot| slot.value.is_none()).value.clone()
        });
        Ok(value?.expect("the wait ends only with a value"))
    }

    pub fn poll(&self, waker: &Waker) -> Poll<T> {
        let mut slot = lock(&self.0.0);
        slot.waker = Some(waker.clone());
        slot.value.clone().map_or(Poll::Pending, Poll::Ready)
    }

    pub async fn get(&self) -> T {
        poll_fn(|context| self.poll(context.waker())).await
    }
}
