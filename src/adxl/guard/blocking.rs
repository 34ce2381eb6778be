//! `TransferSync`: one piece after another on the caller's thread, all within its one timeout.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::state::{Core, DISCONNECT_TIMEOUT};
use super::vendor::{TIMEOUT, finalized};
use crate::adxl::{Descriptor, Outcome};
use crate::base::error::error;
use crate::base::sync::lock;
use crate::wire::Op;

/// # Safety
/// As for `Adxl::transfer`.
pub(super) unsafe fn transfer(
    core: &Core,
    peer: &Arc<str>,
    op: Op,
    all: &[Descriptor],
    timeout: Duration,
) -> Outcome {
    let deadline = Instant::now() + timeout;
    // Kept back for a `Disconnect` of the guard's own.
    let reserve = DISCONNECT_TIMEOUT.min(timeout / 10);
    core.disconnect_stranded(peer, Instant::now() + reserve);

    let is_stopped = lock(&core.calls).entry(peer.clone()).or_default().clone();
    // SAFETY: the same contract.
    let result = unsafe { feed(core, peer, op, all, deadline - reserve, &is_stopped) };
    drop(is_stopped);
    lock(&core.calls).retain(|_, flag| Arc::strong_count(flag) > 1);
    // Even if the vendor has overrun its time: it must not go on using the caller's memory.
    result.inspect_err(|_| core.disconnect_stranded(peer, deadline.max(Instant::now() + reserve)))
}

/// # Safety
/// As for `transfer`.
unsafe fn feed(
    core: &Core,
    peer: &Arc<str>,
    op: Op,
    all: &[Descriptor],
    deadline: Instant,
    is_stopped: &AtomicBool,
) -> Outcome {
    let (leases, mut rest) = (core.lease(peer, all, Some(deadline))?, all);
    let gives_up = || is_stopped.load(Relaxed) || core.is_stopping.load(Relaxed);
    while !rest.is_empty() {
        let claim = core.credits.ask(peer, rest.len());
        let granted = claim.wait(deadline, gives_up);
        let left = deadline.saturating_duration_since(Instant::now());
        let result = match granted.filter(|_| !left.is_zero()) {
            _ if core.is_stopping.load(Relaxed) => Err(finalized().into()),
            _ if gives_up() => Err(error!(Cancelled, "Disconnect stopped the transfer").into()),
            None => Err(core.out_of_time()),
            Some(count) => core
                // SAFETY: the same contract.
                .call("TransferSync", |vendor| unsafe { vendor.transfer(peer, op, &rest[..count], left) })
                .map(|()| rest = &rest[count..]),
        };
        if let Err(failure) = result {
            if failure.vendor_status == Some(TIMEOUT) {
                core.strand(peer, claim, &leases);
            }
            let (unfinished, all) = (rest.len(), all.len());
            return Err(failure.context(format_args!("{unfinished} of {all} descriptors to {peer} are left")));
        }
        core.note_progress(peer);
    }
    Ok(())
}

/// The blocking calls to `peer` that are under way send no further piece.
pub(super) fn stop_calls(core: &Core, peer: &str) {
    lock(&core.calls).remove(peer).inspect(|is_stopped| is_stopped.store(true, Relaxed));
    core.credits.wake();
}
