//! One side of the conversation about a ring.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::holder::Holder;
use super::rings::GpuRings;
use crate::base::error::{Error, Result, error};
use crate::base::runtime::{Runtime, when_ready, within};
use crate::base::sys::{self, Socket};
use crate::memory::{Device, GpuRing, SharedMemory};
use crate::wire::gpu_ring::{MESSAGE_MAX_BYTES, Message};

/// For each message. The other side may have to wait for its GPU.
pub const PATIENCE: Duration = Duration::from_secs(5);

pub struct Conversation {
    pub rings: Arc<GpuRings>,
    pub runtime: Runtime,
    pub holder: Arc<Holder>,
    pub socket: Arc<Socket>,
    pub peer: Arc<str>,
}

/// An engine that takes no rings closes the socket unread.
fn hung_up(_: std::io::Error) -> Error {
    error!(PeerLost, "the peer takes none: it has WEIR_GPU_RING=off, is an earlier release, or has gone")
}

pub fn out_of_turn() -> Error {
    error!(Protocol, "the peer sent a message out of turn")
}

impl Conversation {
    /// One message is out at a time, so there is room for it.
    pub fn say(&self, message: &Message, fd: Option<OwnedFd>) -> Result<()> {
        let passing = fd.as_ref().map(AsRawFd::as_raw_fd);
        sys::send(self.socket.as_raw_fd(), &message.encode(), passing).map(drop).map_err(hung_up)
    }

    async fn receive(&self) -> Result<(Vec<u8>, Option<OwnedFd>)> {
        let mut packet = vec![0; MESSAGE_MAX_BYTES];
        let receive = || sys::opening(|| sys::receive_with_fd(self.socket.as_raw_fd(), &mut packet));
        let (bytes, fd) = when_ready(&*self.socket, receive).await.map_err(hung_up)?;
        packet.truncate(bytes);
        Ok((packet, fd))
    }

    pub async fn hear(&self) -> Result<(Message, Option<OwnedFd>)> {
        let silent = || error!(Timeout, "the peer did not answer within {PATIENCE:?}");
        let (packet, fd) = within(PATIENCE, self.receive()).await.ok_or_else(silent)??;
        Ok((Message::decode(&packet)?, fd))
    }

    /// Returns once the other side has let go of the ring, or has broken the protocol.
    pub async fn await_end(&self) {
        // An answer that came too late may still lie ahead.
        let _ = self.receive().await.is_ok() && self.receive().await.is_ok();
    }

    /// The ring is unmapped on this thread, whichever lets go of it last. `then` follows that.
    pub fn ring_of(
        &self,
        device: &Arc<dyn Device>,
        memory: Box<dyn SharedMemory>,
        then: impl FnOnce(&Socket) + Send + Sync + 'static,
    ) -> Arc<GpuRing> {
        let (runtime, socket) = (self.runtime.clone(), self.socket.clone());
        GpuRing::new(device, memory, move |memory| {
            runtime.spawn(async move {
                drop(memory);
                then(&socket);
            });
        })
    }
}
