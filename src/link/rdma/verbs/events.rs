//! Reads completion statuses, wake-ups and asynchronous events.
//!
//! Destroying a queue waits until its events are acknowledged, so each is acknowledged as it is read.

use std::ffi::{c_int, c_uint};
use std::io::{self, ErrorKind};
use std::ptr;

use super::abi::{self, AsyncEvent};
use super::context::Context;
use super::library::check;
use crate::link::rdma::nic::{Event, Status};

pub fn status(code: c_uint) -> Status {
    Status::Rejected(match code {
        abi::IBV_WC_SUCCESS => return Status::Success,
        abi::IBV_WC_WR_FLUSH_ERR => return Status::Flushed,
        abi::IBV_WC_RETRY_EXC_ERR => return Status::RetryExceeded,
        abi::IBV_WC_LOC_LEN_ERR => "local length error",
        abi::IBV_WC_LOC_QP_OP_ERR => "local queue pair operation error",
        abi::IBV_WC_LOC_PROT_ERR => "local protection error",
        abi::IBV_WC_BAD_RESP_ERR => "bad response",
        abi::IBV_WC_LOC_ACCESS_ERR => "local access error",
        abi::IBV_WC_REM_INV_REQ_ERR => "remote invalid request",
        abi::IBV_WC_REM_ACCESS_ERR => "remote access error",
        abi::IBV_WC_REM_OP_ERR => "remote operation error",
        abi::IBV_WC_RNR_RETRY_EXC_ERR => "receiver not ready",
        abi::IBV_WC_REM_ABORT_ERR => "remote abort",
        abi::IBV_WC_FATAL_ERR => "fatal error",
        abi::IBV_WC_RESP_TIMEOUT_ERR => "response timeout",
        abi::IBV_WC_GENERAL_ERR => "general error",
        _ => "an unexpected completion status",
    })
}

/// # Safety
/// `channel` is alive, non-blocking and belongs to `context`.
pub unsafe fn drain_wake_ups(context: &Context, channel: *mut abi::CompChannel) -> io::Result<()> {
    let (mut queue, mut tag) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the caller vouches for the channel, and both results outlive the call.
    while read(|| unsafe { (context.verbs.ibv_get_cq_event)(channel, &mut queue, &mut tag) })? {
        // SAFETY: a queue cannot be destroyed before its event is acknowledged.
        unsafe { (context.verbs.ibv_ack_cq_events)(queue, 1) };
    }
    Ok(())
}

/// Appends the waiting events, but for those about other ports. `queue` is the caller's own.
pub fn drain_async(
    context: &Context,
    port: u8,
    queue: *mut abi::Cq,
    events: &mut Vec<Event>,
) -> io::Result<()> {
    let mut raw = AsyncEvent::default();
    let mut previous = None;
    // SAFETY: the context is open, and `raw` outlives the call.
    while read(|| unsafe { (context.verbs.ibv_get_async_event)(context.raw(), &mut raw) })? {
        // SAFETY: the event was just read, and is not yet acknowledged.
        let event = unsafe { translate(&raw, port, queue) };
        // SAFETY: each event is acknowledged once.
        unsafe { (context.verbs.ibv_ack_async_event)(&mut raw) };
        // Soft-RoCE reports an overrun again for every completion that it drops.
        if event != previous {
            events.extend(event);
        }
        previous = event;
    }
    Ok(())
}

/// Whether `call` read an event.
fn read(mut call: impl FnMut() -> c_int) -> io::Result<bool> {
    loop {
        match check(call()) {
            Ok(()) => return Ok(true),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(false),
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
}

/// # Safety
/// If the event is about a queue pair, that QP is alive.
unsafe fn translate(raw: &AsyncEvent, port: u8, queue: *mut abi::Cq) -> Option<Event> {
    let on_port = |event| {
        // SAFETY: a port event keeps an `int` at the start of the union.
        let number = unsafe { (&raw const raw.element).cast::<c_int>().read() };
        (number == c_int::from(port)).then_some(event)
    };
    match raw.event_type {
        abi::IBV_EVENT_CQ_ERR if raw.element.cast() == queue => Some(Event::QueueOverrun),
        abi::IBV_EVENT_CQ_ERR => Some(Event::OtherQueueOverrun),
        abi::IBV_EVENT_QP_FATAL | abi::IBV_EVENT_QP_REQ_ERR | abi::IBV_EVENT_QP_ACCESS_ERR => {
            // SAFETY: these events keep a queue pair in the union, and the caller vouches for it.
            Some(Event::QpFailed(unsafe { (*raw.element.cast::<abi::Qp>()).qp_num }))
        }
        abi::IBV_EVENT_DEVICE_FATAL => Some(Event::DeviceFailed),
        abi::IBV_EVENT_COMM_EST => Some(Event::Other("a queue pair received its first packet")),
        abi::IBV_EVENT_PORT_ACTIVE => on_port(Event::PortUp),
        abi::IBV_EVENT_PORT_ERR => on_port(Event::PortDown),
        abi::IBV_EVENT_LID_CHANGE | abi::IBV_EVENT_GID_CHANGE => on_port(Event::AddressChanged),
        abi::IBV_EVENT_PKEY_CHANGE => on_port(Event::Other("the port's partition table changed")),
        abi::IBV_EVENT_SM_CHANGE => on_port(Event::Other("the subnet manager changed")),
        abi::IBV_EVENT_CLIENT_REREGISTER => on_port(Event::Other("the subnet manager restarted")),
        _ => Some(Event::Other("an event about a feature that Weir does not use")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_ports_event_is_dropped() {
        let mut raw = AsyncEvent {
            element: ptr::without_provenance_mut(usize::MAX),
            event_type: abi::IBV_EVENT_PORT_ERR,
        };
        // SAFETY: the `int` fits in the union, and the event is not about a queue pair.
        let seen = unsafe {
            (&raw mut raw.element).cast::<c_int>().write(2);
            [1, 2].map(|port| translate(&raw, port, ptr::null_mut()))
        };
        assert_eq!(seen, [None, Some(Event::PortDown)]);
    }
}
