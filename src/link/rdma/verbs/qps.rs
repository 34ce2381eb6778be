//! The queue pairs of one completion queue. One thread may make and change them while another posts.

use std::collections::HashMap;
use std::ffi::c_int;
use std::io;
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use super::device::Device;
use super::library::{check, created};
use super::qp::{self, Transition};
use super::{abi, memlock, mlx5};
use crate::base::error::{Error, Result, error};
use crate::base::sync::lock;
use crate::link::rdma::nic::{FarEnd, QueuePair, QueuePairs};

pub struct VerbsQueuePairs {
    pub device: Device,
    /// NULL while there is none. It is locked throughout each call that makes, changes or destroys something.
    queue: Mutex<*mut abi::Cq>,
    /// Locked throughout a post, and never across a firmware command.
    qps: Mutex<HashMap<u32, *mut abi::Qp>>,
}

// SAFETY: the pointers are to objects that this value owns, and verbs ties none of them to a thread.
unsafe impl Send for VerbsQueuePairs {}
// SAFETY: nothing is destroyed while another call uses it, by the two locks, and verbs allows all else at once.
unsafe impl Sync for VerbsQueuePairs {}

pub fn clamp_depth(wanted: u32, device_max: c_int) -> c_int {
    c_int::try_from(wanted).unwrap_or(c_int::MAX).min(device_max).max(1)
}

impl VerbsQueuePairs {
    pub fn new(device: Device) -> Self {
        Self { device, queue: Mutex::new(ptr::null_mut()), qps: Mutex::default() }
    }

    /// # Safety
    /// The queue is on this device, and lives until `leave_queue` has returned.
    pub unsafe fn feed(&self, queue: *mut abi::Cq) {
        *lock(&self.queue) = queue;
    }

    /// Destroys them all, and makes no more until `feed`.
    pub fn leave_queue(&self) -> Result<()> {
        *lock(&self.queue) = ptr::null_mut();
        let qps = Vec::from_iter(lock(&self.qps).keys().copied());
        Vec::from_iter(qps.into_iter().map(|qp| self.destroy_qp(qp))).into_iter().collect()
    }

    /// Destroying a queue pair changes its completion queue, which libmlx5 can be told not to lock.
    pub fn hold_for_poll(&self) -> Option<MutexGuard<'_, *mut abi::Cq>> {
        self.device.options.is_single_threaded.then(|| lock(&self.queue))
    }

    /// The queue pair is alive throughout `call`.
    pub fn with<T>(&self, qp: u32, call: impl FnOnce(*mut abi::Qp) -> T) -> Result<T> {
        lock(&self.qps).get(&qp).map(|&raw| call(raw)).ok_or_else(|| self.unknown(qp))
    }

    fn unknown(&self, qp: u32) -> Error {
        error!(Internal, "{} has no queue pair {qp}", self.device.info.name)
    }

    fn modify(&self, qp: u32, transition: Transition) -> Result<()> {
        let Transition { state_name, mut attributes, mask } = transition;
        let (_only_command, raw) = (lock(&self.queue), self.with(qp, |raw| raw)?);
        // SAFETY: destroying the QP needs the same lock, and `attributes` outlives the call.
        check(unsafe { (self.device.context.verbs.ibv_modify_qp)(raw, &mut attributes, mask) })
            .map_err(|cause| self.failure(format_args!("move queue pair {qp} to {state_name}"), &cause))
    }

    pub fn failure(&self, action: impl std::fmt::Display, cause: &io::Error) -> Error {
        error!(Device, "{} cannot {action}: {cause}", self.device.info.name)
    }

    pub fn creation_failure(&self, what: &str, depth: c_int, cause: &io::Error) -> Error {
        let failure = self.failure(format_args!("create {what} of depth {depth}"), cause);
        error!(Device, "{failure}; {}", memlock::explain(cause))
    }

    pub fn present(&self, queue: *mut abi::Cq) -> Result<*mut abi::Cq> {
        let lost = || error!(Device, "{} has lost its completion queue; see the log", self.device.info.name);
        Some(queue).filter(|queue| !queue.is_null()).ok_or_else(lost)
    }

    fn create(&self, depth: u32) -> Result<QueuePair> {
        let (context, only_command) = (&self.device.context, lock(&self.queue));
        let (queue, depth) = (self.present(*only_command)?, clamp_depth(depth, self.device.limits.max_qp_wr));
        let mut request = abi::QpInitAttr {
            send_cq: queue,
            recv_cq: queue,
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
        // SAFETY: the domain is alive, so is the queue while it is locked, and `request` outlives the call.
        let raw = created(unsafe { (context.verbs.ibv_create_qp)(context.domain(), &mut request) })
            .map_err(|cause| self.creation_failure("a queue pair", depth, &cause))?;
        // SAFETY: the QP was just made.
        let number = unsafe { (*raw).qp_num };
        lock(&self.qps).insert(number, raw);
        Ok(QueuePair { number, depth: request.cap.max_send_wr })
    }
}

impl QueuePairs for VerbsQueuePairs {
    fn create_qp(&self, depth: u32) -> Result<QueuePair> {
        let made = self.create(depth)?;
        // If destroying fails too, the QP stays listed, and `leave_queue` tries again.
        self.modify(made.number, qp::to_init(&self.device.options))
            .inspect_err(|_| _ = self.destroy_qp(made.number))
            .map(|()| made)
    }

    fn connect(&self, qp: u32, far: &FarEnd) -> Result<()> {
        let Device { context, latest, options, limits, .. } = &self.device;
        let info = &lock(latest).clone();
        let (to_receive, to_send) = (qp::to_receive(info, options, limits, far)?, qp::to_send(limits, far));
        self.with(qp, drop)?;
        // This is the step at which the kernel looks for a route to the peer.
        self.modify(qp, to_receive).map_err(|failure| qp::no_route(failure, info, far.gid))?;
        self.modify(qp, to_send)?;
        let (_only_command, raw) = (lock(&self.queue), self.with(qp, |raw| raw)?);
        // SAFETY: the QP is this context's and is ready to send, and destroying it needs the same lock.
        unsafe { mlx5::steer(&info.name, context.raw(), raw, far.place, options) };
        Ok(())
    }

    fn fail_qp(&self, qp: u32) -> Result<()> {
        self.modify(qp, qp::to_error())
    }

    fn destroy_qp(&self, qp: u32) -> Result<()> {
        let _only_command = lock(&self.queue);
        let raw = lock(&self.qps).remove(&qp).ok_or_else(|| self.unknown(qp))?;
        // SAFETY: the QP is alive, and no other call can find it.
        let code = unsafe { (self.device.context.verbs.ibv_destroy_qp)(raw) };
        self.device.context.check_freed(code).map_err(|cause| {
            lock(&self.qps).insert(qp, raw);
            self.failure(format_args!("destroy queue pair {qp}"), &cause)
        })
    }
}
