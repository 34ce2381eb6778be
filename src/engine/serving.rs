//! What the engine does for peers that call it: descriptors, handshakes, notices and streams.

use std::collections::HashMap;
use std::future::ready;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};

use super::Engine;
use super::describing::Reader;
use crate::base::error::{ErrorKind, Result, error};
use crate::base::sync::lock;
use crate::base::sys::Socket;
use crate::directory::gate::{Gate, Visitor};
use crate::directory::server::{self, Handlers};
use crate::directory::shares::{Origin, Resource, Sender};
use crate::link::shm;
use crate::link::stream::greeting::{self, Caller};
use crate::link::stream::target::Inbox;
use crate::wire::handshake::{Handshake, split_nic_path};
use crate::wire::metadata::SegmentMetadata;
use crate::wire::proof::Refusal;
use crate::wire::rpc::{self, Kind};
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

struct Server {
    engine: Arc<Engine>,
    gate: Arc<Gate>,
    /// The descriptor for each `Reader`, as a reply frame. They can be many MiB, so callers share them.
    replies: Mutex<[Option<Reply>; 3]>,
}

struct Reply {
    region_changes: u64,
    frame: Arc<Vec<u8>>,
}

impl Engine {
    pub(super) fn serve(self: &Arc<Self>, port: Socket, data: Socket, same_host: Option<Socket>) {
        let gate = Arc::new(Gate::new(
            self.directory.clone(),
            self.address.clone(),
            shm::socket_name(self.own.identity),
            self.counters.clone(),
        ));
        let server = Arc::new(Server { engine: self.clone(), gate: gate.clone(), replies: Mutex::default() });
        server::serve(&self.runtime, port, gate.clone(), self.settings.rpc_max_bytes, server.clone());
        let for_stock = server.clone();
        server::accept_all(&self.runtime, data, gate.clone(), move |socket, visitor| {
            ready(for_stock.accept_stock(socket, visitor))
        });
        if let Some(listener) = same_host {
            server::accept_all(&self.runtime, listener, gate, move |socket, visitor| {
                let server = server.clone();
                async move { server.engine.accept(greeting::greet_shm(socket, visitor, &server.gate).await?) }
            });
        }
    }

    fn accept(self: &Arc<Self>, caller: Caller) -> Result<()> {
        if caller.hello.extra && !self.has_room_for_lanes() {
            return caller.refuse("the engine has too many streams to take an extra lane");
        }
        let presence = Box::new(self.presence_of(caller.hello.identity));
        // All connections of one channel meet in one worker, so that a new one can close the old.
        let target =
            self.links.targets.of((caller.hello.identity.0 as u64).wrapping_add(caller.hello.channel));
        target.start()?;
        target.with(|target| target.accept(caller, presence))?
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
}

impl Server {
    fn accept_stock(&self, socket: Socket, visitor: Visitor) -> Result<()> {
        self.gate.screen_stock(&visitor)?;
        let target = self.engine.links.stock_targets.of(socket.as_raw_fd() as u64);
        target.start()?;
        target.with(|target| target.accept(socket, visitor))?
    }

    /// Before 0.3.11, stock gives its NIC's address only in its descriptor.
    async fn fill_in_address(&self, origin: Origin, request: &mut Handshake) -> Result<()> {
        let (name, device) = split_nic_path(&request.local_nic_path).unwrap_or_default();
        self.engine.directory.check_name(name)?;
        let _turn = self.gate.shares.wait_for(Resource::LookUps, Sender::named(origin, name)).await;
        let found = self.engine.directory.find(name, &self.engine.introduction()).await?;
        let listed = found.metadata.devices.into_iter().find(|listed| listed.name == device);
        let listed =
            listed.ok_or_else(|| error!(Invalid, "the metadata of {name} has no device {device:?}"))?;
        (request.local_gid, request.local_lid) = (listed.gid, listed.lid);
        Ok(())
    }
}

impl Handlers for Server {
    fn describe(&self, caller: &SegmentMetadata) -> Arc<Vec<u8>> {
        if let Err(why) = self.engine.check_version(caller) {
            return rpc::encode_refusal(Kind::Metadata, &Refusal { reason: why.to_string(), passing: false })
                .into();
        }
        // A stock engine has one transport, and cannot use the other's descriptor.
        let over_rdma = self.engine.links.rdma.get().is_some() && caller.protocol != "tcp";
        let reader = match (caller.weir.is_some(), over_rdma) {
            // On the stream it is the target that checks ranges.
            (true, false) => return rpc::encode(Kind::Metadata, &self.engine.introduction()).into(),
            (true, true) => Reader::WeirRdma,
            (false, true) => Reader::StockRdma,
            (false, false) => Reader::StockTcp,
        };
        let (region_changes, cached) =
            (self.engine.regions.changes(), &mut lock(&self.replies)[reader as usize]);
        cached.take_if(|reply| reply.region_changes != region_changes);
        let encode = || Reply {
            region_changes,
            frame: rpc::encode(Kind::Metadata, &self.engine.descriptor(reader)).into(),
        };
        cached.get_or_insert_with(encode).frame.clone()
    }

    async fn handshake(&self, origin: Origin, mut request: Handshake) -> Handshake {
        let Some(rdma) = self.engine.links.rdma.get() else {
            return Handshake::refusal(error!(
                Unsupported,
                "{} has not installed \"rdma\"", self.engine.own.name
            ));
        };
        // If this side is dialling too, stock 0.3.9 answers no RPC until it has this reply.
        if request.local_gid.is_empty()
            && !rdma.has_route_to(&request)
            && let Err(why) = self.fill_in_address(origin, &mut request).await
        {
            return Handshake::refusal(why);
        }
        // If the caller has no stream, dropping this takes its queue pairs away again.
        let _presence = request.identity().map(|identity| self.engine.presence_of(identity));
        rdma.handshake(origin, &request).await.unwrap_or_else(|why| {
            if why.kind() == ErrorKind::Limit {
                self.gate.report(origin, &why);
            }
            Handshake::refusal(why)
        })
    }

    fn notice(&self, origin: Origin, notice: Notice) -> bool {
        let mut result = false;
        self.engine.inbox.deliver(origin.into(), notice, &mut |taken| result = taken);
        result
    }

    async fn stream(&self, socket: Socket, visitor: Visitor) -> Result<()> {
        self.engine
            .accept(greeting::greet_tcp(socket, visitor, &self.gate, self.engine.links.rdma.get()).await?)
    }
}
