//! One completion queue and its wake-up channel.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::chain::Chain;
use super::context::prepare_for_event_loop;
use super::device::Device;
use super::library::{check, created};
use super::qps::{VerbsQueuePairs, clamp_depth};
use super::{abi, events};
use crate::base::error::{Result, error};
use crate::base::sys::opening;
use crate::link::rdma::nic::{Completion, CompletionQueue, Event, PartialPost, QueuePairs, WorkRequest};

/// Enough to spread the provider's lock and doorbell, and only 3 KiB.
const POLL_BATCH: usize = 64;

pub struct VerbsCompletionQueue {
    takes_events: bool,
    post_send: abi::PostSend,
    poll_cq: abi::PollCq,
    req_notify_cq: abi::ReqNotifyCq,
    /// NULL only while `open` is at work.
    channel: *mut abi::CompChannel,
    /// NULL after a failed `rebuild` too.
    queue: *mut abi::Cq,
    depth: u32,
    qps: Arc<VerbsQueuePairs>,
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
            takes_events: !device.queues_open.swap(true, Ordering::Acquire),
            post_send,
            poll_cq,
            req_notify_cq,
            channel: ptr::null_mut(),
            queue: ptr::null_mut(),
            depth: 0,
            qps: Arc::new(VerbsQueuePairs::new(device.clone())),
            chain: Chain::default(),
            polled: [abi::Wc::default(); POLL_BATCH],
        };
        // SAFETY: the context is open.
        this.channel = opening(|| created(unsafe { (context.verbs.ibv_create_comp_channel)(context.raw()) }))
            .map_err(|cause| this.qps.failure("create a completion channel", &cause))?;
        prepare_for_event_loop(this.channel_fd())?;
        this.create_queue(depth)?;
        Ok(this)
    }

    fn create_queue(&mut self, depth: u32) -> Result<()> {
        let Device { context, limits, .. } = &self.qps.device;
        let (create, depth) = (context.verbs.ibv_create_cq, clamp_depth(depth, limits.max_cqe));
        // SAFETY: the context is open, and the channel is one of its own.
        self.queue = created(unsafe {
            create(context.raw(), depth, ptr::null_mut(), self.channel, context.interrupt_vector())
        })
        .map_err(|cause| self.qps.creation_failure("a completion queue", depth, &cause))?;
        // SAFETY: the queue was just made, and `leave_queue` comes before it is destroyed.
        unsafe {
            self.depth = (*self.queue).cqe as u32;
            self.qps.feed(self.queue);
        }
        Ok(())
    }

    fn queue(&self) -> Result<*mut abi::Cq> {
        self.qps.present(self.queue)
    }

    fn channel_fd(&self) -> RawFd {
        // SAFETY: the channel is alive, and this field never changes.
        unsafe { (*self.channel).fd }
    }
}

impl CompletionQueue for VerbsCompletionQueue {
    fn depth(&self) -> u32 {
        self.depth
    }

    fn qps(&self) -> Arc<dyn QueuePairs> {
        self.qps.clone()
    }

    unsafe fn post(&mut self, qp: u32, chain: &[WorkRequest]) -> std::result::Result<(), PartialPost> {
        if chain.is_empty() {
            return Ok(());
        }
        let (head, mut refused) = (self.chain.build(chain), ptr::null_mut());
        // SAFETY: the QP is alive, the list outlives the call, and the caller lends the local ranges.
        let posted = self.qps.with(qp, |raw| check(unsafe { (self.post_send)(raw, head, &mut refused) }));
        posted.map_err(|error| PartialPost { accepted: 0, error })?.map_err(|cause| PartialPost {
            accepted: self.chain.accepted(refused),
            error: self.qps.failure(format_args!("post to queue pair {qp}"), &cause),
        })
    }

    fn rebuild(&mut self) -> Result<()> {
        self.qps.leave_queue()?;
        // The old one goes first, as there may be locked memory for only one. Its unread events go with it.
        if let Ok(queue) = self.queue() {
            // SAFETY: the queue is alive and has no QPs, and is forgotten below if it goes.
            check(unsafe { (self.qps.device.context.verbs.ibv_destroy_cq)(queue) })
                .map_err(|cause| self.qps.failure("destroy its completion queue", &cause))?;
            self.queue = ptr::null_mut();
        }
        self.create_queue(self.depth)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let _alone = self.qps.hold_for_poll();
        // SAFETY: the queue is alive, and `polled` has room for the number asked for.
        let code = unsafe { (self.poll_cq)(self.queue()?, POLL_BATCH as c_int, self.polled.as_mut_ptr()) };
        let count = usize::try_from(code).map_err(|_| {
            error!(Device, "{} cannot poll its completion queue: code {code}", self.qps.device.info.name)
        })?;
        let completion = |raw: &abi::Wc| Completion { id: raw.wr_id, status: events::status(raw.status) };
        completions.extend(self.polled.iter().take(count).map(completion));
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        // SAFETY: the queue is alive.
        check(unsafe { (self.req_notify_cq)(self.queue()?, 0) })
            .map_err(|cause| self.qps.failure("arm its completion queue", &cause))
    }

    fn take_events(&mut self, events: &mut Vec<Event>) {
        let Device { context, info, .. } = &self.qps.device;
        // SAFETY: `open` made the channel on this context, and made it non-blocking.
        let wake_ups = unsafe { events::drain_wake_ups(context, self.channel) };
        // Reading fails for good once the device has been removed.
        let others = if self.takes_events {
            events::drain_async(context, info.port, self.queue, events)
        } else {
            Ok(())
        };
        if let Err(cause) = others.and(wake_ups) {
            log::debug!("{}", self.qps.failure("read its events", &cause));
            events.push(Event::DeviceFailed);
        }
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        [self.channel_fd()]
            .into_iter()
            .chain(self.takes_events.then(|| self.qps.device.context.event_fd()))
            .collect()
    }
}

impl Drop for VerbsCompletionQueue {
    fn drop(&mut self) {
        let context = &self.qps.device.context;
        let verbs = context.verbs;
        self.qps.leave_queue().unwrap_or_else(|why| log::error!("{why}"));
        // SAFETY: each object is ours, goes before those it refers to, and is not used again.
        unsafe {
            if !self.queue.is_null() {
                context.log_if_leaked("the completion queue", (verbs.ibv_destroy_cq)(self.queue));
            }
            // libibverbs keeps a channel whose queue it could not destroy, as on a device that has been removed.
            if !self.channel.is_null() && (verbs.ibv_destroy_comp_channel)(self.channel) != 0 {
                libc::close(self.channel_fd());
            }
        }
        self.qps.device.queues_open.fetch_and(!self.takes_events, Ordering::Release);
    }
}
