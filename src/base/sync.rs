//! Locks that outlive a panic: shutting down and fencing memory must still work after one.
//!
//! A file that loom models takes its primitives from `super::sync`: this module, or else `model`.

pub use std::sync::atomic::AtomicU64;
pub use std::sync::{Condvar, Mutex};
use std::sync::{MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
pub use std::thread::sleep;
use std::time::Instant;

pub fn now() -> Instant {
    Instant::now()
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// Sleeps while `waiting` holds, but not past `deadline`.
pub fn wait_while<'a, T>(
    changed: &Condvar,
    guard: MutexGuard<'a, T>,
    deadline: Option<Instant>,
    waiting: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
        Some(left) => {
            changed.wait_timeout_while(guard, left, waiting).unwrap_or_else(PoisonError::into_inner).0
        }
        None => changed.wait_while(guard, waiting).unwrap_or_else(PoisonError::into_inner),
    }
}
