//! What the engine does for peers that call it: descriptors, handshakes, notices and streams.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::Engine;
use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::base::sys::Socket;
use crate::directory::server::{self, Handlers};
use crate::link::stream::greeting::{self, Caller};
use crate::link::stream::target::Inbox;
use crate::memory::Region;
use crate::wire::descriptor::{Buffer, Descriptor, Extension};
use crate::wire::handshake::Handshake;
use crate::wire::{Identity, Notice};

pub type Presences = HashMap<Identity, Weak<Presence>>;

/// Held by each stream from or to a Weir peer. RDMA has no goodbye, so the last one to go takes the
/// peer's queue pairs with it.
pub struct Presence {
    engine: Weak<Engine>,
    identity: Identity,
}

impl Drop for Presence {
    fn drop(&mut self) {
        // This runs under a worker's lock, so the work goes to the control thread.
        let (Some(engine), identity) = (self.engine.upgrade(), self.identity) else { return };
        engine.runtime.clone().spawn(async move { engine.forget_if_absent(identity) });
    }
}

struct Server(Arc<Engine>);

impl Engine {
    pub(super) fn serve(self: &Arc<Self>, port: Socket, same_host: Option<Socket>) {
        server::serve(&self.runtime, port, self.settings.rpc_max_bytes, Arc::new(Server(self.clone())));
        if let Some(listener) = same_host {
            let engine = self.clone();
            server::accept_all(&self.runtime, listener, move |socket| {
                let engine = engine.clone();
                async move { engine.accept(greeting::greet_shm(socket).await?) }
            });
        }
    }

    fn accept(self: &Arc<Self>, caller: Caller) -> Result<()> {
        let presence = Box::new(self.presence_of(caller.hello.identity));
        self.links.target(caller.hello.identity).with(|target| target.accept(caller, presence))?
    }

    /// Only on the control thread, so that it cannot cross with `forget_if_absent`.
    pub(super) fn presence_of(self: &Arc<Self>, identity: Identity) -> Arc<Presence> {
        let mut presences = lock(&self.presences);
        let known = presences.entry(identity).or_default();
        known.upgrade().unwrap_or_else(|| {
            let presence = Arc::new(Presence { engine: Arc::downgrade(self), identity });
            *known = Arc::downgrade(&presence);
            presence
        })
    }

    fn forget_if_absent(&self, identity: Identity) {
        let mut presences = lock(&self.presences);
        if presences.get(&identity).is_some_and(|presence| presence.strong_count() == 0) {
            presences.remove(&identity);
            drop(presences);
            self.links.rdma.get().into_iter().for_each(|rdma| rdma.forget(identity));
        }
    }

    /// The descriptor without its buffers, which is all that a peer needs to know of a caller.
    pub(super) fn introduction(&self) -> Descriptor {
        let rdma = self.links.rdma.get();
        Descriptor {
            name: self.own.name.clone(),
            protocol: if rdma.is_some() { "rdma" } else { "tcp" }.into(),
            devices: rdma.map(|rdma| rdma.devices()).unwrap_or_default(),
            priority_matrix: rdma.map(|rdma| rdma.topology().clone()).unwrap_or_default(),
            weir: Some(Extension { identity: self.own.identity, host: self.host.clone() }),
            ..Descriptor::default()
        }
    }

    /// Closes every path from the engine named `peer` and raises its epoch, with no help from it.
    /// No write that a Weir peer submitted before it learns of this lands afterwards.
    pub fn fence(&self, peer: &str) {
        self.own.raise_epoch(peer);
        for target in &self.links.targets {
            let _ = target.with(|target| target.close_where(|hello| hello.name == peer));
        }
        self.links.rdma.get().into_iter().for_each(|rdma| rdma.cut_off(peer));
    }
}

fn buffer_of(region: &Region) -> Buffer {
    let rkey: Vec<u32> = region.keys.get().into_iter().flatten().map(|keys| keys.remote).collect();
    Buffer {
        // Stock voids a descriptor with an unnamed buffer.
        name: if region.spec.location.is_empty() { "*" } else { &region.spec.location }.into(),
        addr: region.start(),
        length: region.spec.length,
        lkey: vec![0; rkey.len()],
        rkey,
        weir_generation: Some(region.generation),
    }
}

impl Handlers for Server {
    fn describe(&self) -> Descriptor {
        // The protocol is read before the keys, so that an RDMA descriptor never lacks them.
        let mut descriptor = self.0.introduction();
        let regions = self.0.regions.snapshot();
        descriptor.buffers = regions
            .iter()
            .filter(|region| region.spec.remote_accessible)
            .map(|region| buffer_of(region))
            .collect();
        descriptor
    }

    fn handshake(&self, request: &Handshake) -> Handshake {
        // If the caller has no stream, dropping this takes its queue pairs away again.
        let _presence = request.identity().map(|identity| self.0.presence_of(identity));
        match self.0.links.rdma.get() {
            Some(rdma) => rdma.handshake(request),
            None => Handshake::refusal(error!(Unsupported, "{} has not installed \"rdma\"", self.0.own.name)),
        }
    }

    fn notice(&self, notice: Notice) -> bool {
        let mut result = false;
        self.0.inbox.deliver(notice, &mut |taken| result = taken);
        result
    }

    async fn stream(&self, socket: Socket) -> Result<()> {
        self.0.accept(greeting::greet_tcp(socket).await?)
    }
}
