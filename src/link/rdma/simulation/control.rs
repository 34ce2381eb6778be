//! The control thread's tasks, after `mend` and the engine's sessions, over RPCs that get lost or come late.

use std::rc::Rc;
use std::time::Duration;

use super::engine::Engine;
use super::routing;
use super::world::World;
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::promise::Promise;
use crate::directory::Found;
use crate::directory::shares::Origin;
use crate::flow::PathId;
use crate::link::job::{Selection, fenced, restarted};
use crate::link::rdma::fan::Connection;
use crate::link::rdma::path::PathKey;
use crate::link::rdma::rail::Step;
use crate::wire::Identity;
use crate::wire::Op;
use crate::wire::handshake::Handshake;

const LATENCY: Duration = Duration::from_micros(300);

/// What an engine's work for one peer is bound to.
#[derive(Clone)]
pub struct Session {
    pub identity: Identity,
    pub epoch: u64,
    /// `None` while it reconnects.
    alarm: Option<Promise<Error>>,
}

/// Has `serve` run on the host's engine, unless the request is lost, and perhaps after the caller has left.
async fn call<T>(
    world: &Rc<World>,
    host: usize,
    serve: impl FnOnce(&Rc<World>, &Rc<Engine>) -> T + 'static,
) -> Result<T> {
    let odds = world.fabric().odds.mishap;
    let strikes = |what| world.fabric().strikes(odds, what);
    let travel = || world.sleep_up_to(if strikes("an RPC is slow") { 2 * world.tempo } else { LATENCY });
    if strikes("a request comes after its caller has left") {
        let later = world.clone();
        world.spawn(async move {
            later.sleep_up_to(3 * later.tempo).await;
            serve(&later, &later.engine(host));
        });
    } else if !strikes("a request is lost") {
        travel().await;
        let reply = serve(world, &world.engine(host));
        if !strikes("a reply is lost") {
            travel().await;
            return Ok(reply);
        }
    }
    world.sleep_up_to(world.tempo).await;
    Err(Error::new(world.dice.pick(&[ErrorKind::Timeout, ErrorKind::PeerLost]), "the RPC got no answer"))
}

/// Gives the peer's descriptor, and the epoch that it holds `caller` to.
async fn find(world: &Rc<World>, caller: &Engine, peer: usize) -> Result<(Found, u64)> {
    let (asked_at, name) = (world.now(), caller.own.name.clone());
    call(world, peer, move |_, engine| (engine.describe(asked_at), engine.own.epoch_of(&name))).await
}

async fn shake(world: &Rc<World>, peer: usize, request: Handshake) -> Result<Handshake> {
    let rail = request.peer_nic_path.rsplit_once("@nic").and_then(|(_, rail)| rail.parse().ok()).unwrap();
    let serve = move |world: &Rc<World>, engine: &Rc<Engine>| {
        let reply = engine.with(world, rail, |rail| rail.handle_request(Origin::ThisHost, &request));
        let reply = reply.expect("a host's present engine runs").unwrap_or_else(Handshake::refusal);
        if request.closes() {
            world.fabric().note("a path is closed at its target");
        }
        let Handshake { local_nic_path, ready_ack, weir, .. } = &request;
        let answer = (reply.weir.map(|weir| weir.attempt), &reply.reply_msg);
        world
            .fabric()
            .trace(format_args!("host {peer} answers {local_nic_path} {ready_ack:?} {weir:?}: {answer:?}"));
        reply
    };
    call(world, peer, serve).await
}

pub async fn mend(world: Rc<World>, engine: Rc<Engine>, rail: usize, lane: PathId) {
    let mut waited_for = 0;
    while let Some(failures) = engine.with(&world, rail, |rail| rail.failures(lane)) {
        if failures > std::mem::replace(&mut waited_for, failures) {
            world.sleep_up_to(Duration::from_millis(1 << failures.min(9))).await;
        }
        let Some(Some((address, step))) = engine.with(&world, rail, |rail| rail.next_step(lane)) else {
            return;
        };
        if let Err(why) = take(&world, &engine, (rail, lane), address.port().into(), step).await {
            world.fabric().trace(format_args!("a step of host {} fails: {why}", engine.host));
            engine.with(&world, rail, |rail| rail.handle_failure(lane, &why));
        }
    }
}

async fn take(
    world: &Rc<World>,
    engine: &Rc<Engine>,
    (rail, lane): (usize, PathId),
    peer: usize,
    step: Step,
) -> Result<()> {
    let Step::Handshake { attempt, request } = step else {
        let (found, _) = find(world, engine, peer).await?;
        world.fabric().trace(format_args!("host {} has a new descriptor of host {peer}", engine.host));
        return engine.with(world, rail, |rail| rail.handle_descriptor(lane, &found)).unwrap_or(Ok(()));
    };
    let (closes, reply) = (request.closes(), shake(world, peer, request).await?);
    if closes {
        return engine.with(world, rail, |rail| rail.handle_closed(lane, attempt, &reply)).unwrap_or(Ok(()));
    }
    let ready = engine.with(world, rail, |rail| rail.handle_reply(lane, attempt, &reply)).transpose()?;
    if let Some(ready) = ready.flatten() {
        let _ = shake(world, peer, ready).await;
    }
    Ok(())
}

/// As opening a segment again does.
pub async fn refresh(world: Rc<World>, engine: Rc<Engine>, peer: usize) {
    let Ok((found, _)) = find(&world, &engine, peer).await else { return };
    world.fabric().trace(format_args!("host {} has a new descriptor of host {peer}", engine.host));
    for device in &found.metadata.devices {
        engine
            .with_each(&world, |rail| _ = rail.refresh(&PathKey::new(&found.metadata, &device.name), &found));
    }
}

pub async fn connect(world: Rc<World>, engine: Rc<Engine>, peer: usize) {
    let (found, epoch) = loop {
        match find(&world, &engine, peer).await {
            _ if !engine.is_running() => return,
            Ok(found) => break found,
            Err(_) => {}
        }
    };
    let identity = found.metadata.identity().expect("every host runs Weir");
    let before = engine.sessions.borrow().get(&peer).cloned();
    if let Some(before) = before.as_ref().filter(|before| before.identity != identity) {
        engine.withdraw(&world, Selection::Peer(peer as u64), &restarted(), |order| order.to == peer);
        engine.fans.borrow_mut().remove(&peer);
        engine.with_each(&world, |rail| rail.forget(before.identity));
    } else if before.is_some_and(|before| before.epoch != epoch) {
        let writes = Selection::WritesTo(peer as u64);
        engine.withdraw(&world, writes, &fenced(), |order| order.to == peer && order.op == Op::Write);
    }
    let alarm = Promise::default();
    routing::attach(&world, &engine, peer, Connection { found: &found, epoch, alarm: &alarm });
    engine.sessions.borrow_mut().insert(peer, Session { identity, epoch, alarm: Some(alarm) });
    let target = world.engine(peer);
    if (target.own.identity, target.own.epoch_of(&engine.own.name)) != (identity, epoch) {
        hang_up(&world, &engine, peer);
    }
}

/// Breaks the engine's stream to the peer, which it notices some time later.
pub fn hang_up(world: &Rc<World>, engine: &Rc<Engine>, peer: usize) {
    let Some(alarm) = engine.sessions.borrow().get(&peer).and_then(|session| session.alarm.clone()) else {
        return;
    };
    let (later, engine) = (world.clone(), engine.clone());
    world.spawn(async move {
        later.sleep_up_to(later.tempo).await;
        alarm.set(error!(PeerLost, "the connection was closed"));
        heed_alarms(&later, &engine);
    });
}

pub fn heed_alarms(world: &Rc<World>, engine: &Rc<Engine>) {
    for (&peer, session) in engine.sessions.borrow_mut().iter_mut() {
        if session.alarm.take_if(|alarm| alarm.is_set()).is_some() {
            world.spawn(connect(world.clone(), engine.clone(), peer));
        }
    }
}
