//! The calls on a NIC that control tasks need, made on other threads.
//!
//! The chief one has the kernel find the way to a peer's NIC. Connecting does that too, but waits a second for a
//! neighbour that is silent, and would hold up other queue pairs. After a look-up it finds the answer in a cache.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::nic::{Gid, Nic, narrow_lid};
use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::directory::blocking::Blocking;
use crate::wire::handshake::Handshake;
use crate::wire::metadata::decode_gid;

/// Then they are all forgotten.
const SILENT_MAX: usize = 16_384;

/// One for each NIC, so that a dead link holds up no other.
#[derive(Clone)]
pub struct Lookup {
    /// `None` while the device has gone.
    nic: Arc<Mutex<Option<Arc<dyn Nic>>>>,
    /// The second is for silent NICs, which are probed again and again, so that they hold up only each other.
    threads: Arc<[Blocking; 2]>,
    /// Those whose last look-up failed.
    silent: Arc<Mutex<BTreeSet<Gid>>>,
}

impl Lookup {
    pub fn new(nic: Arc<dyn Nic>) -> Self {
        Self { nic: Arc::new(Some(nic).into()), threads: Arc::default(), silent: Arc::default() }
    }

    pub fn nic(&self) -> Result<Arc<dyn Nic>> {
        lock(&self.nic)
            .clone()
            .ok_or_else(|| error!(Device, "the NIC has failed or been removed; see the kernel log"))
    }

    pub fn set_nic(&self, nic: Option<Arc<dyn Nic>>) {
        // Closing a device can block, so the old one goes after the lock.
        let _old = std::mem::replace(&mut *lock(&self.nic), nic);
        lock(&self.silent).clear();
    }

    /// For what takes the device's firmware, which may hang.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Nic) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let nic = self.nic()?;
        let made = self.threads[0].run(move || call(&*nic).map(|made| Arc::new(Mutex::new(Some(made)))))?;
        Ok(lock(&*made.get().await?).take().expect("it is taken once"))
    }

    /// Fails if the message offers queue pairs on a NIC that does not answer.
    pub async fn find_sender_of(&self, message: &Handshake) -> Result<()> {
        let is_offer =
            message.reply_msg.is_empty() && !message.qp_num.is_empty() && message.ready_ack != Some(true);
        let Some(gid) = decode_gid(&message.local_gid).filter(|_| is_offer) else { return Ok(()) };
        // Connecting refuses it at once, and no later attempt would fare better.
        let Ok(lid) = narrow_lid(message.local_lid) else { return Ok(()) };
        self.find(gid, lid).await
    }

    /// Fails if that NIC does not answer.
    pub async fn find(&self, gid: Gid, lid: u16) -> Result<()> {
        let (nic, silent) = (self.nic()?, self.silent.clone());
        let threads = &self.threads[usize::from(lock(&silent).contains(&gid))];
        let look_up = move || {
            let (found, mut silent) = (nic.find_route(gid, lid), lock(&silent));
            if found.is_ok() {
                silent.remove(&gid);
            } else if silent.insert(gid) && silent.len() > SILENT_MAX {
                silent.clear();
            }
            found
        };
        threads.run(look_up)?.get().await
    }
}
