//! What an engine and the guard both do for `Adxl`, and the arguments that they take.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::requests::Request;
use super::status::{Failure, Outcome};
use crate::wire::Op;

/// `disconnect` lets earlier transfers finish, unless their peer has moved nothing for this long.
pub(super) const STALL: Duration = Duration::from_millis(500);

/// What a `disconnect` found still running from before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unfinished {
    Nothing,
    /// They have been stopped.
    Requests,
    /// Blocking calls, which the mover must stop.
    Calls,
}

/// Laid out as ADXL's `TransferOpDesc`, so that a caller's vector need not be copied.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub local: usize,
    pub remote: usize,
    pub length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub start: usize,
    pub length: usize,
    /// The caller's word, which only the vendor is given.
    pub is_host: bool,
}

/// The part that moves bytes. The `unsafe` methods have the contracts of their namesakes in `Engine`.
pub(super) trait Mover: Send + Sync {
    unsafe fn register(&self, memory: Memory) -> Outcome<u64>;
    fn deregister(&self, handle: u64) -> Outcome;
    fn connect(&self, peer: &str, timeout: Duration) -> Outcome;
    fn disconnect(&self, peer: &str, unfinished: Unfinished, deadline: Instant) -> Outcome;
    unsafe fn transfer(&self, peer: &str, op: Op, descriptors: &[Descriptor], timeout: Duration) -> Outcome;
    unsafe fn start(&self, peer: &str, op: Op, descriptors: &[Descriptor]) -> Outcome<Arc<dyn Request>>;
    /// Follows each request that is reported as failed.
    fn recover(&self, peer: &str, failure: &Failure);
    /// When work to `peer` last got somewhere, if that was within `STALL`.
    fn progress_at(&self, peer: &str) -> Option<Instant>;
    fn stop(&self);
}
