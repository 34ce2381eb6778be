//! What engines ask of each other, over RPCs that get lost or come late.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use super::cluster::Cluster;
use super::host::Engine;
use super::network::opposite;
use super::pipe::SimulatedPipe;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::directory::Found;
use crate::directory::shares::Origin;
use crate::link::rdma::rail::Rail;
use crate::link::stream::greeting::{Caller, Welcomed};
use crate::wire::handshake::Handshake;
use crate::wire::rpc::decode_json;
use crate::wire::stream::{Hello, MAGIC};

const LATENCY: Duration = Duration::from_micros(300);

/// Has `serve` run on the host's engine, unless the request is lost, and perhaps after the caller has left.
async fn call<T>(
    world: &Rc<Cluster>,
    host: usize,
    serve: impl AsyncFnOnce(&Rc<Cluster>, &Rc<Engine>) -> T + 'static,
) -> Result<T> {
    let odds = world.fabric().odds.mishap;
    let strikes = |what| world.fabric().strikes(odds, what);
    let travel = || world.sleep_up_to(if strikes("an RPC is slow") { 2 * world.tempo } else { LATENCY });
    if strikes("a request comes after its caller has left") {
        let later = world.clone();
        world.spawn(async move {
            later.sleep_up_to(3 * later.tempo).await;
            serve(&later, &later.engine(host)).await;
        });
    } else if !strikes("a request is lost") {
        travel().await;
        let until = world.silent_until.borrow()[host];
        world.sleep(until.saturating_duration_since(world.now())).await;
        let reply = serve(world, &world.engine(host)).await;
        if !strikes("a reply is lost") {
            travel().await;
            return Ok(reply);
        }
    }
    world.sleep_up_to(world.tempo).await;
    Err(Error::new(world.dice.pick(&[ErrorKind::Timeout, ErrorKind::PeerLost]), "the RPC got no answer"))
}

pub async fn find(world: &Rc<Cluster>, caller: &Engine, peer: usize) -> Result<Found> {
    let (asked_at, reader) = (world.now(), caller.own.identity);
    call(world, peer, async move |_, engine| {
        engine.own.keys.show(reader, &engine.regions, || engine.describe(asked_at))
    })
    .await
}

pub async fn shake(world: &Rc<Cluster>, peer: usize, request: Handshake) -> Result<Handshake> {
    let rail: usize =
        request.peer_nic_path.rsplit_once("@nic").and_then(|(_, rail)| rail.parse().ok()).unwrap();
    let serve = async move |world: &Rc<Cluster>, engine: &Rc<Engine>| {
        let _presence =
            request.identity().filter(|_| world.has_stream).map(|identity| engine.presence_of(identity));
        let (send, replies) = channel();
        let take = |rail: &mut Rail| {
            rail.handle_request(
                Origin::ThisHost,
                request.clone(),
                Box::new(move |reply| _ = send.send(reply)),
            )
        };
        engine.rails[rail].with(world, take);
        let began = world.now();
        let reply = loop {
            match replies.try_recv() {
                _ if !engine.is_running() => return Err(error!(PeerLost, "the engine has stopped")),
                Ok(reply) => break reply.unwrap_or_else(Handshake::refusal),
                Err(_) => world.fabric().note("a handshake waits for its NIC"),
            }
            world.sleep(((world.now() - began) / 4).max(LATENCY)).await;
        };
        if request.closes() {
            world.fabric().note("a path is closed at its target");
        }
        let Handshake { local_nic_path, ready_ack, weir, .. } = &request;
        let answer = (reply.weir.map(|weir| weir.attempt), &reply.reply_msg);
        world
            .fabric()
            .trace(format_args!("host {peer} answers {local_nic_path} {ready_ack:?} {weir:?}: {answer:?}"));
        Ok(reply)
    };
    call(world, peer, serve).await?
}

/// Opens a stream, which runs over a ring between the `devices` if there are any.
pub async fn greet(
    world: &Rc<Cluster>,
    host: usize,
    peer: usize,
    hello: Hello,
    devices: Option<[usize; 2]>,
) -> Result<Welcomed> {
    let (now, room) = (world.now(), world.dice.pick(&[100, 1000, 1 << 20, 1 << 20]));
    let end = world.fabric().network.connect(now, host, peer, room, devices);
    let pipe = |end| {
        Box::new(SimulatedPipe { fabric: Arc::clone(&world.fabric), end, is_in_memory: world.dice.one_in(2) })
    };
    let (near, far) = (pipe(end), pipe(opposite(end)));
    let accept = async move |world: &Rc<Cluster>, engine: &Rc<Engine>| {
        world.fabric().trace(format_args!("host {peer} is greeted on wire {end}, by host {host}"));
        let kept = vec![Box::new(engine.presence_of(hello.identity)) as _];
        let caller = Caller { pipe: far, hello, ring: None, sender: Origin::ThisHost.into(), kept };
        engine.target.with(world, |target| target.accept(caller));
    };
    call(world, peer, accept).await?;
    let greeting = std::mem::take(&mut world.fabric().network.wires[opposite(end)].greeting);
    Welcomed::by(decode_json(&greeting[MAGIC.len() + 4..])?, |_| Ok(near))
}
