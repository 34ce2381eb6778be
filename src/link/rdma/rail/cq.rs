//! A rail's completion queue, and whether it and its NIC can be used.

use std::sync::Arc;

use crate::base::counters::{Counter, Counters};
use crate::base::error::{Error, Result, error};
use crate::base::settings::Settings;
use crate::link::rdma::nic::{CompletionQueue, Nic};

pub struct Cq {
    /// `None` only while the rail is being dropped.
    queue: Option<Box<dyn CompletionQueue>>,
    pub nic: Arc<dyn Nic>,
    /// The credits that it has to have room for.
    pub depth: u32,
    pub send_queue_depth: u32,
    /// Why the NIC can no longer be used.
    pub dead: Option<Error>,
    /// A queue pair could not be destroyed, so some peer may still write through it.
    pub stuck_qp: Option<Error>,
    /// Why it cannot be used until it is rebuilt.
    pub failure: Option<Error>,
    counters: Counters,
}

impl Cq {
    pub fn open(nic: Arc<dyn Nic>, settings: &Settings, counters: Counters) -> Result<Self> {
        let mut queue = nic.open_cq(settings.rdma.cq_depth)?;
        // A device may grant less than was asked, and shows its send-queue limit only by granting a queue.
        let depth = queue.depth().min(settings.rdma.cq_depth);
        let wanted_depth = settings.rdma.send_queue_depth.min(depth);
        let trial = queue.create_qp(wanted_depth)?;
        queue.destroy_qp(trial.number)?;
        let (send_queue_depth, (dead, stuck_qp, failure)) =
            (trial.depth.min(wanted_depth), Default::default());
        Ok(Self { queue: Some(queue), nic, depth, send_queue_depth, dead, stuck_qp, failure, counters })
    }

    pub fn queue(&mut self) -> &mut dyn CompletionQueue {
        self.queue.as_deref_mut().expect("a rail has its completion queue")
    }

    pub fn wake_fds(&self) -> Vec<std::os::fd::RawFd> {
        self.queue.iter().flat_map(|queue| queue.wake_fds()).collect()
    }

    pub fn name(&self) -> &str {
        &self.nic.info().name
    }

    /// Whether completions can be counted on to come.
    pub fn is_sound(&self) -> bool {
        self.dead.is_none() && self.failure.is_none()
    }

    pub fn check_port(&self) -> Result<()> {
        if self.nic.is_active() { Ok(()) } else { Err(error!(Device, "the port of {} is down", self.name())) }
    }

    pub fn destroy_qp(&mut self, qp: u32) {
        if let Err(why) = self.queue().destroy_qp(qp) {
            log::error!("{why}");
            self.stuck_qp = Some(why.clone());
            self.dead.get_or_insert(why);
        }
    }

    /// Stops all use of the queue. The rail's next turn rebuilds it.
    pub fn lose(&mut self, why: Error) {
        if self.is_sound() {
            self.counters.add(Counter::RdmaCqErrors, 1);
            log::error!("{why}; rebuilding the queue and its queue pairs. Please report it");
            self.failure = Some(error!(Device, "{why}, and its posted work was lost; submit it again"));
        }
    }

    /// Comes after every endpoint has been closed.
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
        self.queue = None;
    }
}
