//! Having the kernel find the way to a peer's NIC, before a rail connects a queue pair to it.
//!
//! Connecting does that too, but waits a second for a neighbour that is silent, and would hold the
//! rail and the control thread meanwhile. After a look-up it finds the answer in the kernel's cache.

use std::sync::Arc;

use super::nic::Nic;
use crate::base::error::Result;
use crate::directory::blocking::Blocking;
use crate::wire::descriptor::decode_gid;
use crate::wire::handshake::Handshake;

#[derive(Clone)]
pub struct Lookup {
    nic: Arc<dyn Nic>,
    /// Apart for each NIC, so that a dead link holds up no other.
    threads: Arc<Blocking>,
}

impl Lookup {
    pub fn new(nic: Arc<dyn Nic>) -> Self {
        Self { nic, threads: Arc::default() }
    }

    /// Fails if the message offers queue pairs on a NIC that does not answer.
    pub async fn find_sender_of(&self, message: &Handshake) -> Result<()> {
        let is_offer =
            message.reply_msg.is_empty() && !message.qp_num.is_empty() && message.ready_ack != Some(true);
        let Some(gid) = decode_gid(&message.local_gid).filter(|_| is_offer) else { return Ok(()) };
        let (nic, lid) = (self.nic.clone(), message.local_lid);
        self.threads.run(move || nic.find_route(gid, lid))?.get().await
    }
}
