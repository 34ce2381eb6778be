//! A rail's completion queue, the commands for its queue pairs, and whether it and its NIC can be used.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::firmware::{Done, Firmware, Rank, Subject};
use super::queue::NicQueue;
use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, Result, error};
use crate::link::rdma::nic::{CompletionQueue, FarEnd, Nic, QueuePairs, WorkRequest};

pub struct Cq {
    /// `None` once the NIC is dead and no path has anything on it.
    open: Option<NicQueue>,
    pub firmware: Arc<Firmware>,
    pub nic: Arc<dyn Nic>,
    /// The credits that it has to have room for.
    pub depth: u32,
    pub send_queue_depth: u32,
    /// Why the NIC can no longer be used.
    pub dead: Option<Error>,
    /// By name, the peers that may still write through a queue pair that could not be destroyed.
    pub stuck: BTreeMap<String, Error>,
    pub stuck_qps: Vec<u32>,
    /// Why it cannot be used until it is rebuilt.
    pub failure: Option<Error>,
    /// When the port was last asked.
    is_port_active: bool,
    is_asking_port: bool,
    counters: Counters,
}

impl Cq {
    pub fn new(open: NicQueue, firmware: Arc<Firmware>, counters: Counters) -> Self {
        Self {
            firmware,
            nic: open.nic.clone(),
            depth: open.depth,
            send_queue_depth: open.send_queue_depth,
            dead: None,
            stuck: BTreeMap::new(),
            stuck_qps: Vec::new(),
            failure: None,
            is_port_active: true,
            is_asking_port: false,
            open: Some(open),
            counters,
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Only while the NIC is dead, and no path has anything on it.
    pub fn close(&mut self, stand_in: Arc<dyn Nic>) -> impl Sized + use<> {
        (self.open.take(), std::mem::replace(&mut self.nic, stand_in))
    }

    /// Follows `close`.
    pub fn reopen(&mut self, open: NicQueue) {
        (self.nic, self.dead, self.failure, self.is_port_active) = (open.nic.clone(), None, None, true);
        self.open = Some(open);
    }

    pub fn queue(&mut self) -> &mut dyn CompletionQueue {
        &mut *self.open.as_mut().expect("a NIC in use is open").queue
    }

    fn opened(&self) -> &NicQueue {
        self.open.as_ref().expect("a NIC in use is open")
    }

    fn qps(&self) -> Arc<dyn QueuePairs> {
        self.opened().qps.clone()
    }

    pub fn wake_fds(&self) -> Vec<std::os::fd::RawFd> {
        self.open.iter().flat_map(|open| open.queue.wake_fds()).collect()
    }

    pub fn name(&self) -> &str {
        &self.nic.info().name
    }

    /// Whether completions can be counted on to come.
    pub fn is_sound(&self) -> bool {
        self.dead.is_none() && self.failure.is_none()
    }

    /// A READ of the last byte of `write`. It cannot overtake the write on the way to the peer's memory.
    pub fn read_behind(&self, write: &WorkRequest) -> WorkRequest {
        WorkRequest {
            id: 0,
            write: false,
            local_address: self.opened().sink.address,
            local_key: self.opened().sink.mr.local_key(),
            remote_address: write.remote_address + u64::from(write.length) - 1,
            remote_key: write.remote_key,
            length: 1,
        }
    }

    /// Not every driver says when a port comes back, so one that was down is asked again.
    pub fn check_port(&mut self) -> Result<()> {
        if !self.is_port_active && !self.is_asking_port {
            self.ask_port();
        }
        self.is_port_active.then_some(()).ok_or_else(|| self.port_is_down())
    }

    pub fn port_is_down(&self) -> Error {
        error!(Device, "the port of {} is down", self.name())
    }

    pub fn ask_port(&mut self) {
        let nic = self.nic.clone();
        self.is_asking_port = true;
        self.firmware.order(Rank::Urgent, (0, 0), move || Done::PortRead { is_active: nic.is_active() });
    }

    /// Gives whether it was active before.
    pub fn note_port(&mut self, is_active: bool) -> bool {
        self.is_asking_port = false;
        std::mem::replace(&mut self.is_port_active, is_active)
    }

    pub fn create_qp(&self, subject: Subject, depth: u32) {
        let qps = self.qps();
        self.firmware.order(Rank::Create, subject, move || {
            Done::Created(subject, qps.create_qp(depth).map(|qp| qp.number))
        });
    }

    pub fn connect_qp(&self, subject: Subject, qp: u32, far: FarEnd) {
        let qps = self.qps();
        self.firmware.order(Rank::Connect, subject, move || Done::Connected(subject, qps.connect(qp, &far)));
    }

    pub fn fail_qp(&self, subject: Subject, qp: u32) {
        let qps = self.qps();
        self.firmware.order(Rank::Urgent, subject, move || Done::Failed(subject, qps.fail_qp(qp)));
    }

    pub fn destroy_qp(&self, subject: Subject, qp: u32) {
        let qps = self.qps();
        self.firmware
            .order(Rank::Destroy, subject, move || Done::Destroyed(subject.0, qp, qps.destroy_qp(qp)));
    }

    /// They go once the kernel has let go of a device that was removed, or its firmware has recovered.
    pub fn destroy_stuck_qps(&self) {
        let (qps, mut stuck) = (self.qps(), self.stuck_qps.clone());
        self.firmware.order(Rank::Destroy, (0, 0), move || {
            stuck.retain(|&qp| qps.destroy_qp(qp).is_err());
            Done::StillStuck(stuck)
        });
    }

    /// Fails if the peer may still write through a queue pair that was closed.
    pub fn check_closed(&self, peer: &str) -> Result<()> {
        self.stuck.get(peer).cloned().map_or(Ok(()), Err)
    }

    /// Stops all use of the queue. The rail then rebuilds it.
    pub fn lose(&mut self, why: Error) {
        if self.is_sound() {
            self.counters.add(Counter::RdmaCqErrors, 1);
            log::error!("{why}; rebuilding the queue and its queue pairs. Please report it");
            self.failure = Some(error!(Device, "{why}, and its posted work was lost; submit it again"));
        }
    }

    /// Comes after every endpoint has been closed, while no command is out.
    pub fn rebuild(&mut self) -> Result<()> {
        let result = self.replace_queue();
        let earlier = std::mem::replace(&mut self.failure, result.clone().err());
        if let Some(why) = self.failure.as_ref().filter(|&why| Some(why) != earlier.as_ref()) {
            log::error!("{why}; this NIC's transfers fail until its completion queue can be rebuilt");
        }
        result
    }

    fn replace_queue(&mut self) -> Result<()> {
        self.queue().rebuild()?;
        let (granted, needed, name) = (self.queue().depth(), self.depth, self.name());
        if granted < needed {
            return Err(error!(Device, "{name} now grants a completion queue of {granted}, not {needed}"));
        }
        // A new queue that fails at once would be rebuilt again without pause.
        self.queue().poll(&mut Vec::new()).and_then(|()| self.queue().arm())
    }

    /// Destroys it with all its queue pairs.
    pub fn destroy(&mut self) {
        self.firmware.stop();
        self.open = None;
    }
}
