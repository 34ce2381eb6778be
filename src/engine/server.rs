//! What the engine does for peers that call it: metadata, handshakes, notices and streams.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use super::context::Context;
use super::describing::{Reader, introduction, metadata};
use super::dial::find;
use crate::base::error::{ErrorKind, Result, error};
use crate::base::sync::lock;
use crate::base::sys::Socket;
use crate::directory::PeerSocket;
use crate::directory::gate::{Gate, Visitor};
use crate::directory::pairing::{self, Inviter};
use crate::directory::server::{self, Handlers};
use crate::directory::shares::{Origin, Resource, Sender};
use crate::link::gpu_ring::RingEnd;
use crate::link::stream::greeting::{self, Caller};
use crate::link::stream::target::Inbox;
use crate::wire::Notice;
use crate::wire::handshake::{Handshake, split_nic_path};
use crate::wire::metadata::SegmentMetadata;
use crate::wire::refusal::Refusal;
use crate::wire::rpc::{self, Kind};

struct Server {
    context: Arc<Context>,
    gate: Arc<Gate>,
    /// `None` if the engine shares no memory.
    inviter: Option<Inviter>,
    /// The metadata for each `Reader`, as a reply frame. It can be many MiB, so callers share it.
    replies: Mutex<[Option<Reply>; 3]>,
}

struct Reply {
    /// The regions' count of changes, and the key epoch.
    edition: (u64, u64),
    frame: Arc<Vec<u8>>,
}

pub fn serve(context: &Arc<Context>, port: Socket, data: Socket, same_host: Option<Socket>) {
    let Context { directory, counters, runtime, settings, .. } = &**context;
    let gate = Arc::new(Gate::new(directory.clone(), counters.clone()));
    let inviter =
        same_host.is_some().then(|| Inviter::new(settings.socket_directory(), settings.key.is_some()));
    let server =
        Arc::new(Server { context: context.clone(), gate: gate.clone(), inviter, replies: Mutex::default() });
    server::serve(runtime, port, gate.clone(), settings.rpc_max_bytes, server.clone());
    let for_stock = server.clone();
    server::accept_all(runtime, data, gate.clone(), move |socket, visitor| {
        for_stock.clone().accept_stock(socket, visitor)
    });
    if let Some(listener) = same_host {
        server::accept_all(runtime, listener, gate, move |socket, visitor| {
            let server = server.clone();
            async move {
                server
                    .accept(
                        greeting::greet_shm(socket, visitor, &server.gate, server.context.own.identity)
                            .await?,
                    )
                    .await
            }
        });
    }
}

impl Server {
    async fn accept(&self, mut caller: Caller) -> Result<()> {
        if caller.hello.extra && !self.context.has_room_for_lanes() {
            return caller.refuse("the engine has too many streams to take an extra lane");
        }
        if let Some(rings) = &self.context.gpu_rings {
            caller.pipe.add_gpu_ring(RingEnd::target(rings, &caller.hello.name));
        }
        caller.kept.push(Box::new(self.context.presences.of(caller.hello.identity)));
        // All connections of one channel meet in one worker, so that a new one can close the old.
        let target = self
            .context
            .links
            .targets
            .of((caller.hello.identity.0 as u64).wrapping_add(caller.hello.channel));
        target.start()?;
        target.ask(|target| target.accept(caller)).get().await?
    }

    async fn accept_stock(self: Arc<Self>, socket: Socket, visitor: Visitor) -> Result<()> {
        self.gate.screen_stock(&visitor)?;
        let target = self.context.links.stock_targets.of(socket.as_raw_fd() as u64);
        target.start()?;
        target.ask(|target| target.accept(socket, visitor)).get().await?
    }

    fn reply_for(&self, reader: Reader) -> Arc<Vec<u8>> {
        let edition = (self.context.regions.changes(), self.context.own.keys.epoch());
        let cached = &mut lock(&self.replies)[reader as usize];
        cached.take_if(|reply| reply.edition != edition);
        let encode =
            || Reply { edition, frame: rpc::encode(Kind::Metadata, &metadata(&self.context, reader)).into() };
        cached.get_or_insert_with(encode).frame.clone()
    }

    /// Before 0.3.11, stock gives its NIC's address only in its metadata.
    async fn fill_in_address(&self, origin: Origin, request: &mut Handshake) -> Result<()> {
        let (name, device) = split_nic_path(&request.local_nic_path).unwrap_or_default();
        self.context.directory.check_name(name)?;
        let _turn = self.gate.shares.wait_for(Resource::LookUps, Sender::named(origin, name)).await;
        let found = find(&self.context, name).await?;
        let listed = found.metadata.devices.into_iter().find(|listed| listed.name == device);
        let listed =
            listed.ok_or_else(|| error!(Invalid, "the metadata of {name} has no device {device:?}"))?;
        (request.local_gid, request.local_lid) = (listed.gid, listed.lid);
        Ok(())
    }
}

impl Handlers for Server {
    fn describe(&self, caller: &SegmentMetadata) -> Arc<Vec<u8>> {
        if let Err(why) = self.context.check_version(caller) {
            return rpc::encode_refusal(Kind::Metadata, &Refusal { reason: why.to_string(), passing: false })
                .into();
        }
        // A stock engine has one transport, and cannot use the other's metadata.
        let over_rdma = self.context.rdma().is_some() && caller.protocol != "tcp";
        let reader = match (caller.weir.is_some(), over_rdma) {
            // On the stream it is the target that checks ranges.
            (true, false) => return rpc::encode(Kind::Metadata, &introduction(&self.context)).into(),
            (true, true) => Reader::WeirRdma,
            (false, true) => Reader::StockRdma,
            (false, false) => Reader::StockTcp,
        };
        match caller.identity() {
            Some(peer) => self.context.own.keys.show(peer, &self.context.regions, || self.reply_for(reader)),
            None => self.reply_for(reader),
        }
    }

    async fn handshake(&self, origin: Origin, mut request: Handshake) -> Handshake {
        let Some(rdma) = self.context.rdma() else {
            return Handshake::refusal(error!(
                Unsupported,
                "{} has not installed \"rdma\"", self.context.own.name
            ));
        };
        // If this side is dialling too, stock 0.3.9 answers no RPC until it has this reply.
        if request.local_gid.is_empty()
            && !rdma.has_route_to(&request).await
            && let Err(why) = self.fill_in_address(origin, &mut request).await
        {
            return Handshake::refusal(why);
        }
        // If the caller has no stream, dropping this takes its queue pairs away again.
        let _presence = request.identity().map(|identity| self.context.presences.of(identity));
        rdma.handshake(origin, &request).await.unwrap_or_else(|why| {
            if why.kind() == ErrorKind::Limit {
                self.gate.report(origin, &why);
            }
            Handshake::refusal(why)
        })
    }

    fn notice(&self, origin: Origin, notice: Notice) -> bool {
        let mut result = false;
        self.context.inbox.deliver(origin.into(), notice, &mut |taken| result = taken);
        result
    }

    async fn stream(&self, peer: PeerSocket, visitor: Visitor) -> Result<()> {
        self.accept(greeting::greet_tcp(peer, visitor, &self.gate, self.context.rdma()).await?).await
    }

    async fn pair(&self, mut peer: PeerSocket, visitor: Visitor) -> Result<()> {
        let Some(inviter) = &self.inviter else {
            return pairing::refuse(&mut peer, error!(Unsupported, "it shares no memory (WEIR_SAME_HOST)"))
                .await;
        };
        // For the listener, which is open beside the caller's connection.
        let seat = match self.gate.take(Resource::Connections, visitor.origin.into(), 1) {
            Ok(seat) => seat,
            Err(why) => return pairing::refuse(&mut peer, why).await,
        };
        let socket = inviter.invite(&mut peer).await?;
        drop((peer, seat));
        self.accept(greeting::greet_paired(socket, visitor, &self.gate).await?).await
    }
}
