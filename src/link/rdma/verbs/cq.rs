//! One completion queue, its wake-up channel and the queue pairs that feed it.

use std::collections::HashMap;
use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering;

use super::chain::Chain;
use super::context::prepare_for_event_loop;
use super::device::Device;
use super::library::{check, created};
use super::qp::{self, Transition};
use super::{abi, events, memlock};
use crate::base::error::{Error, Result, error};
use crate::base::sys::opening;
use crate::link::rdma::nic::{
    Completion, CompletionQueue, Event, FarEnd, PartialPost, QueuePair, WorkRequest,
};

/// Enough to spread the provider's lock and doorbell, and only 3 KiB.
const POLL_BATCH: usize = 64;

pub struct VerbsCompletionQueue {
    device: Device,
    takes_events: bool,
    post_send: abi::PostSend,
    poll_cq: abi::PollCq,
    req_notify_cq: abi::ReqNotifyCq,
    /// NULL only while `open` is at work.
    channel: *mut abi::CompChannel,
    /// NULL after a failed `rebuild` too.
    queue: *mut abi::Cq,
    depth: u32,
    qps: HashMap<u32, *mut abi::Qp>,
    chain: Chain,
    polled: [abi::Wc; POLL_BATCH],
}

// SAFETY: the pointers are to objects that this value owns, and verbs ties none of them to a thread.
unsafe impl Send for VerbsCompletionQueue {}

impl VerbsCompletionQueue {
    pub fn open(device: &Device, depth: u32) -> Result<Self> {
        let context = &device.context;
        let abi::ContextOps {
            post_send: Some(post_send),
            poll_cq: Some(poll_cq),
            req_notify_cq: Some(req_notify_cq),
            ..
        } = context.operations()
        else {
            return Err(error!(Device, "{}: its libibverbs provider cannot post and poll", context.name));
        };
        // From here on, `drop` undoes whatever has been done.
        let mut this = Self {
            device: device.clone(),
            takes_events: !device.queues_open.swap(true, Ordering::Acquire),
            post_send,
            poll_cq,
            req_notify_cq,
            channel: ptr::null_mut(),
            queue: ptr::null_mut(),
            depth: 0,
            qps: HashMap::new(),
            chain: Chain::default(),
            polled: [abi::Wc::default(); POLL_BATCH],
        };
        // SAFETY: the context is open.
        this.channel = opening(|| created(unsafe { (context.verbs.ibv_create_comp_channel)(context.raw()) }))
            .map_err(|cause| this.failure("create a completion channel", &cause))?;
        prepare_for_event_loop(this.channel_fd())?;
        this.create_queue(depth)?;
        Ok(this)
    }

    fn create_queue(&mut self, depth: u32) -> Result<()> {
        let Device { context, limits, .. } = &self.device;
        let (create, depth) = (context.verbs.ibv_create_cq, clamp_depth(depth, limits.max_cqe));
        // SAFETY: the context is open, and the channel is one of its own.
        self.queue = created(unsafe { create(context.raw(), depth, ptr::null_mut(), self.channel, 0) })
            .map_err(|cause| self.creation_failure("a completion queue", depth, &cause))?;
        // SAFETY: the queue was just made.
        self.depth = unsafe { (*self.queue).cqe as u32 };
        Ok(())
    }

    fn queue(&self) -> Result<*mut abi::Cq> {
        let lost = || error!(Device, "{} has lost its completion queue; see the log", self.device.info.name);
        Some(self.queue).filter(|queue| !queue.is_null()).ok_or_else(lost)
    }

    fn channel_fd(&self) -> RawFd {
        // SAFETY: the channel is alive, and this field never changes.
        unsafe { (*self.channel).fd }
    }

    fn find(&self, qp: u32) -> Result<*mut abi::Qp> {
        let unknown = || error!(Internal, "{} has no queue pair {qp}", self.device.info.name);
        self.qps.get(&qp).copied().ok_or_else(unknown)
    }

    fn modify(&mut self, qp: u32, transition: Transition) -> Result<()> {
        let Transition { state_name, mut attributes, mask } = transition;
        let raw = self.find(qp)?;
        // SAFETY: the QP is alive, and `attributes` outlives the call.
        check(unsafe { (self.device.context.verbs.ibv_modify_qp)(raw, &mut attributes, mask) })
            .map_err(|cause| self.failure(format_args!("move queue pair {qp} to {state_name}"), &cause))
    }

    fn failure(&self, action: impl std::fmt::Display, cause: &io::Error) -> Error {
        error!(Device, "{} cannot {action}: {cause}", self.device.info.name)
    }

    fn creation_failure(&self, what: &str, depth: c_int, cause: &io::Error) -> Error {
        let failure = self.failure(format_args!("create {what} of depth {depth}"), cause);
        error!(Device, "{failure}; {}", memlock::explain(cause))
    }
}

fn clamp_depth(wanted: u32, device_max: c_int) -> c_int {
    c_int::try_from(wanted).unwrap_or(c_int::MAX).min(device_max).max(1)
}

impl CompletionQueue for VerbsCompletionQueue {
    fn depth(&self) -> u32 {
        self.depth
    }

    fn create_qp(&mut self, depth: u32) -> Result<QueuePair> {
        let context = &self.device.context;
        let depth = clamp_depth(depth, self.device.limits.max_qp_wr);
        let mut request = abi::QpInitAttr {
            send_cq: self.queue()?,
            recv_cq: self.queue()?,
            // No receive is ever posted, but not every provider takes an empty receive queue.
            cap: abi::QpCap {
                max_send_wr: depth as u32,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                ..abi::QpCap::default()
            },
            qp_type: abi::IBV_QPT_RC,
            sq_sig_all: 0,
            ..abi::QpInitAttr::default()
        };
        // SAFETY: the domain and the queue are alive, and `request` outlives the call.
        let raw = created(unsafe { (context.verbs.ibv_create_qp)(context.domain(), &mut request) })
            .map_err(|cause| self.creation_failure("a queue pair", depth, &cause))?;
        // SAFETY: the QP was just made.
        let number = unsafe { (*raw).qp_num };
        self.qps.insert(number, raw);
        if let Err(error) = self.modify(number, qp::to_init(&self.device.options)) {
            // If this fails too, the QP stays listed and `drop` tries again.
            let _ = self.destroy_qp(number);
            return Err(error);
        }
        Ok(QueuePair { number, depth: request.cap.max_send_wr })
    }

    fn connect(&mut self, qp: u32, far: &FarEnd) -> Result<()> {
        let Device { info, options, limits, .. } = &self.device;
        let (to_receive, to_send) = (qp::to_receive(info, options, limits, far)?, qp::to_send(limits, far));
        self.find(qp)?;
        // This is the step at which the kernel looks for a route to the peer.
        self.modify(qp, to_receive).map_err(|failure| qp::no_route(failure, &self.device.info, far.gid))?;
        self.modify(qp, to_send)
    }

    unsafe fn post(&mut self, qp: u32, chain: &[WorkRequest]) -> std::result::Result<(), PartialPost> {
        let raw = self.find(qp).map_err(|error| PartialPost { accepted: 0, error })?;
        if chain.is_empty() {
            return Ok(());
        }
        let head = self.chain.build(chain);
        let mut refused = ptr::null_mut();
        // SAFETY: the QP is alive, the list outlives the call, and the caller lends the local ranges.
        check(unsafe { (self.post_send)(raw, head, &mut refused) }).map_err(|cause| PartialPost {
            accepted: self.chain.accepted(refused),
            error: self.failure(format_args!("post to queue pair {qp}"), &cause),
        })
    }

    fn fail_qp(&mut self, qp: u32) -> Result<()> {
        self.modify(qp, qp::to_error())
    }

    fn destroy_qp(&mut self, qp: u32) -> Result<()> {
        let raw = self.find(qp)?;
        // SAFETY: the QP is alive, and is forgotten below if it goes.
        check(unsafe { (self.device.context.verbs.ibv_destroy_qp)(raw) })
            .map_err(|cause| self.failure(format_args!("destroy queue pair {qp}"), &cause))?;
        self.qps.remove(&qp);
        Ok(())
    }

    fn rebuild(&mut self) -> Result<()> {
        let qps: Vec<u32> = self.qps.keys().copied().collect();
        qps.into_iter().try_for_each(|qp| self.destroy_qp(qp))?;
        // The old one goes first, as there may be locked memory for only one. Its unread events go with it.
        if let Ok(queue) = self.queue() {
            // SAFETY: the queue is alive and has no QPs, and is forgotten below if it goes.
            check(unsafe { (self.device.context.verbs.ibv_destroy_cq)(queue) })
                .map_err(|cause| self.failure("destroy its completion queue", &cause))?;
            self.queue = ptr::null_mut();
        }
        self.create_queue(self.depth)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        // SAFETY: the queue is alive, and `polled` has room for the number asked for.
        let code = unsafe { (self.poll_cq)(self.queue()?, POLL_BATCH as c_int, self.polled.as_mut_ptr()) };
        let count = usize::try_from(code).map_err(|_| {
            error!(Device, "{} cannot poll its completion queue: code {code}", self.device.info.name)
        })?;
        let completion = |raw: &abi::Wc| Completion { id: raw.wr_id, status: events::status(raw.status) };
        completions.extend(self.polled.iter().take(count).map(completion));
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        // SAFETY: the queue is alive.
        check(unsafe { (self.req_notify_cq)(self.queue()?, 0) })
            .map_err(|cause| self.failure("arm its completion queue", &cause))
    }

    fn take_events(&mut self, events: &mut Vec<Event>) {
        let Device { context, info, .. } = &self.device;
        // SAFETY: `open` made the channel on this context, and made it non-blocking.
        let wake_ups = unsafe { events::drain_wake_ups(context, self.channel) };
        // Reading fails for good once the device has been removed.
        let others = if self.takes_events {
            events::drain_async(context, info.port, self.queue, events)
        } else {
            Ok(())
        };
        if let Err(cause) = others.and(wake_ups) {
            log::debug!("{}", self.failure("read its events", &cause));
            events.push(Event::DeviceFailed);
        }
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        [self.channel_fd()]
            .into_iter()
            .chain(self.takes_events.then(|| self.device.context.event_fd()))
            .collect()
    }
}

impl Drop for VerbsCompletionQueue {
    fn drop(&mut self) {
        let context = &self.device.context;
        let verbs = context.verbs;
        // SAFETY: each object is ours, goes before those it refers to, and is not used again.
        unsafe {
            for &qp in self.qps.values() {
                context.log_if_leaked("a queue pair", (verbs.ibv_destroy_qp)(qp));
            }
            if !self.queue.is_null() {
                context.log_if_leaked("the completion queue", (verbs.ibv_destroy_cq)(self.queue));
            }
            if !self.channel.is_null() {
                context
                    .log_if_leaked("the completion channel", (verbs.ibv_destroy_comp_channel)(self.channel));
            }
        }
        self.device.queues_open.fetch_and(!self.takes_events, Ordering::Release);
    }
}
