//! How rails tell a peer's fan that something has changed. They hold their own lock, so it is only a note.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::base::sync::lock;
use crate::directory::Found;

pub struct Watch {
    /// Has `Fan::steer` called soon, from elsewhere.
    call_steward: Box<dyn Fn() + Send + Sync>,
    is_called: AtomicBool,
    /// A descriptor that the fan has yet to read. `None` if it has no use for them.
    news: Option<Mutex<Option<Found>>>,
}

impl Watch {
    pub fn new(call_steward: Box<dyn Fn() + Send + Sync>, takes_news: bool) -> Self {
        Self { call_steward, is_called: false.into(), news: takes_news.then(Mutex::default) }
    }

    pub fn call(&self) {
        if self.book() {
            (self.call_steward)();
        }
    }

    /// Gives whether no steward was due yet.
    pub(super) fn book(&self) -> bool {
        !self.is_called.swap(true, SeqCst)
    }

    /// Before the steward looks, so that it misses no call.
    pub(super) fn arrive(&self) {
        self.is_called.store(false, SeqCst);
    }

    pub(super) fn tell(&self, found: &Found) {
        let Some(mut news) = self.news.as_ref().map(lock) else { return };
        if news.as_ref().is_none_or(|known| known.asked_at < found.asked_at) {
            *news = Some(found.clone());
        }
    }

    pub(super) fn take_news(&self) -> Option<Found> {
        lock(self.news.as_ref()?).take()
    }
}
