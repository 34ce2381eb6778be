//! What goes wrong in a run, and what users do to work that is under way.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::cluster::Cluster;
use super::driver::drive;
use super::fabric::Stage;
use super::host::{Engine, name_of};
use super::ledger::{Order, REGIONS, overlap};
use super::network::opposite;
use super::rpc::find;

use super::users::{BATCHES, submit};
use super::world::World;
use crate::base::error::{Error, error};
use crate::base::sync::lock;
use crate::link::failures::locally_unregistered;
use crate::link::job::Selection;
use crate::link::machine::StateMachine;
use crate::link::rdma::nic::Event;
use crate::link::rdma::rail::Rail;
use crate::wire::Op;

/// Longer than a write's lifetime on a stream.
pub const LONG_FAULT: Duration = Duration::from_millis(2000);
/// What the flushes of one withdrawal may take, however many NICs hang.
const FLUSH_LIMIT: Duration = Duration::from_millis(200);
const MOMENT: Duration = Duration::from_micros(100);

/// Something that is done by, or to, a host and one of its peers.
type Action = fn(&Rc<Cluster>, &Rc<Engine>, usize);

pub const FAULTS: [(&str, Action); 20] = [
    ("a batch is cancelled", |world, engine, _| world.spawn(cancel(world.clone(), engine.clone()))),
    ("a region is unregistered", |world, engine, _| world.spawn(unregister(world.clone(), engine.clone()))),
    ("metadata is fetched again", refresh),
    ("a stream breaks", break_a_stream),
    ("a relay holds a stream back", |world, engine, peer| _ = hold_a_stream(world, engine, peer)),
    ("a control thread is busy", |world, engine, _| {
        world.busy_until.borrow_mut()[engine.host] = world.now() + world.dice.delay(3 * world.tempo);
    }),
    ("an engine freezes", |world, engine, _| {
        let until = world.now() + world.dice.delay(LONG_FAULT);
        engine.threads.iter().for_each(|thread| thread.stall(until));
    }),
    ("a peer is fenced", fence),
    ("a segment is removed", |world, engine, peer| {
        world
            .fabric()
            .ledger
            .mark(|order| (order.from, order.to) == (engine.host, peer), |fate| fate.excused = true);
        drive(world, engine, peer, |router, now| {
            router.reset(now, &error!(Cancelled, "its segment was removed"))
        });
    }),
    ("a way breaks under new work", break_under_work),
    ("work whose way has broken is cancelled", |world, engine, peer| {
        break_under_work(world, engine, peer);
        world.spawn(cancel(world.clone(), engine.clone()));
    }),
    ("work whose way has broken is fenced off", |world, engine, peer| {
        break_under_work(world, engine, peer);
        fence(world, &world.engine(peer), engine.host);
        submit(world, &world.engine(peer), engine.host, true);
    }),
    ("a region is replaced under work whose way has broken", |world, engine, peer| {
        break_under_work(world, engine, peer);
        world.spawn(unregister(world.clone(), world.engine(peer)));
    }),
    ("an engine restarts", restart),
    ("a queue pair fails", fail_a_qp),
    ("a link goes down", take_a_link_down),
    ("a NIC hangs", |world, engine, _| {
        let until = world.now() + world.dice.delay(3 * world.tempo);
        world.fabric().devices[a_device(world, engine)].hung_until = until;
    }),
    ("a poller stalls", stall),
    ("a region is unregistered behind a stalled poller", |world, engine, peer| {
        stall(world, &world.engine(peer), engine.host);
        world.spawn(unregister(world.clone(), engine.clone()));
    }),
    ("a completion queue breaks", |world, engine, _| {
        world.fabric().break_queue(a_device(world, engine), !world.dice.one_in(4));
    }),
];

pub fn a_device(world: &World, engine: &Engine) -> usize {
    engine.host * world.rails_per_host + world.dice.below(world.rails_per_host)
}

/// Most guards matter only for a job that is half done.
fn break_under_work(world: &Rc<Cluster>, engine: &Rc<Engine>, peer: usize) {
    (0..2).for_each(|_| submit(world, engine, peer, world.dice.one_in(2)));
    world.pass(world.dice.delay(10 * MOMENT));
    if world.dice.one_in(2) {
        let host = world.dice.pick(&[engine.host, peer, peer]);
        world.silent_until.borrow_mut()[host] = world.now() + a_while(world);
    }
    match world.dice.below(3) {
        0 => break_a_stream(world, engine, peer),
        1 if !world.has_rdma => _ = hold_a_stream(world, engine, peer),
        _ => take_a_link_down(world, engine, peer),
    }
    world.pass(world.dice.delay(10 * MOMENT));
}

fn take_a_link_down(world: &Rc<Cluster>, engine: &Rc<Engine>, _: usize) {
    let until = world.now() + a_while(world);
    let mut fabric = world.fabric();
    let is_reported = world.has_stream && fabric.strikes(2, "a port reports that it is down");
    let device = &mut fabric.devices[a_device(world, engine)];
    device.down_until = until;
    if is_reported {
        // The event for its coming back is missed.
        device.inactive_until = until;
        device.events.push(Event::PortDown);
    }
}

/// Often near the drain time, or the lifetime of a write on a stream.
fn a_while(world: &World) -> Duration {
    let (dice, tenths) =
        (&world.dice, |most| Duration::from_millis(100) * (1 + world.dice.below(most) as u32));
    dice.pick(&[dice.delay(3 * world.tempo), dice.delay(3 * world.tempo), tenths(3), tenths(10)])
}

fn stall(world: &Rc<Cluster>, engine: &Rc<Engine>, _: usize) {
    engine.threads[world.dice.below(engine.threads.len())]
        .stall(world.now() + world.dice.delay(3 * world.tempo));
}

/// As `Links::withdraw`. Other threads go on between its visits.
async fn withdraw(world: &Cluster, engine: &Engine, selection: Selection, why: &Error) {
    world.fabric().trace(format_args!("host {} withdraws {selection:?}: {why}", engine.host));
    let is_announced = !matches!(selection, Selection::ClosedRegions { .. });
    let withdrawal = is_announced.then(|| engine.withdrawals.announce(selection, why));
    let mut flushes = Vec::new();
    // The target is the first, and only regions concern it.
    for thread in &engine.threads[usize::from(is_announced)..] {
        flushes.extend(thread.withdraw(world, selection, why).map(|deadline| (thread, deadline)));
        world.sleep_up_to(MOMENT).await;
    }
    let began = world.now();
    for (thread, deadline) in flushes {
        while !thread.has_flushed(world, deadline) {
            assert!(world.now() < began + FLUSH_LIMIT, "a withdrawal keeps waiting for its NIC");
            world.sleep((world.now() - began).clamp(MOMENT, 100 * MOMENT)).await;
        }
    }
    let have_arrived = withdrawal.as_ref().map(|withdrawal| withdrawal.watch_moves());
    while have_arrived.as_ref().is_some_and(|have_arrived| !have_arrived()) {
        world.fabric().note("a withdrawal waits for a move");
        world.sleep((world.now() - began).clamp(MOMENT, 100 * MOMENT)).await;
    }
}

async fn cancel(world: Rc<Cluster>, engine: Rc<Engine>) {
    let (host, batch, count) = (engine.host, world.dice.below(BATCHES) as u64, world.fabric().ledger.count());
    let is_chosen = |order: &Order| (order.from, order.batch) == (host, batch) && order.id < count;
    world.fabric().ledger.mark(is_chosen, |fate| fate.excused = true);
    world.fabric().ledger.cancelling.push((host, batch));
    withdraw(&world, &engine, Selection::Batch(batch), &error!(Cancelled, "it was cancelled")).await;
    let ledger = &mut world.fabric().ledger;
    if engine.is_running() {
        ledger.assert_ended("a cancel", is_chosen);
    }
    let place = ledger.cancelling.iter().position(|&other| other == (host, batch));
    ledger.cancelling.remove(place.expect("it was added"));
}

/// As opening a segment again does.
pub fn refresh(world: &Rc<Cluster>, engine: &Rc<Engine>, peer: usize) {
    let (later, engine) = (world.clone(), engine.clone());
    world.spawn(async move {
        let Ok(found) = find(&later, &engine, peer).await.map(Arc::new) else { return };
        later.fabric().trace(format_args!("host {} has new metadata of host {peer}", engine.host));
        if engine.binding(peer).is_some_and(|bound| Some(bound.0) != found.metadata.identity()) {
            // The metadata may be the older of the two.
            later
                .fabric()
                .ledger
                .mark(|order| (order.from, order.to) == (engine.host, peer), |fate| fate.excused = true);
        }
        drive(&later, &engine, peer, |router, now| router.refresh(now, &found, later.has_rdma));
    });
}

/// In the engine's steps, between which other threads go on. The zone is registered again later.
async fn unregister(world: Rc<Cluster>, engine: Rc<Engine>) {
    let zone = world.dice.below(REGIONS);
    let range = world.fabric().ledger.zone(engine.host, zone);
    let Some(region) = engine.own.keys.remove(&engine.regions, range.start).filter(|_| engine.is_running())
    else {
        return;
    };
    world.fabric().trace(format_args!("host {} closes region {zone}", engine.host));
    let touches = |order: &Order| overlap(&order.local, &range) || overlap(&order.remote, &range);
    world.fabric().ledger.mark(touches, |fate| fate.excused = true);
    world.sleep_up_to(MOMENT).await;
    withdraw(&world, &engine, Selection::CLOSED_REGIONS, &locally_unregistered()).await;
    if !engine.is_running() {
        return;
    }
    assert!(!region.is_leased(), "a link kept its lease on a closed region");
    engine.nic_regions().deregister(&[region]).unwrap();
    world.fabric().ledger.wipe(range.clone());
    world.sleep_up_to(world.tempo).await;
    let new = engine.prepare(&world, zone);
    if let Some(sweep) = engine.own.keys.begin_sweep(&new).filter(|_| world.has_rdma) {
        close_on_every_rail(&world, &engine, |rail| rail.sweep(sweep)).await;
        engine.own.keys.end_sweep(sweep);
    }
    if engine.is_running() {
        world.fabric().trace(format_args!("host {} registers region {zone} again", engine.host));
        world.fabric().ledger.assert_blank(range.clone());
        engine.register(&world, zone, &new);
        world.fabric().ledger.renewed.push(range);
        // Peers that are told of it look at once.
        for peer in (0..world.hosts).filter(|&peer| peer != engine.host && world.dice.one_in(2)) {
            refresh(&world, &world.engine(peer), engine.host);
        }
    }
}

/// Gives the wire, which goes to the target of one of the engine's streams to the peer.
fn hold_a_stream(world: &World, engine: &Engine, peer: usize) -> Option<usize> {
    let until = world.now() + a_while(world);
    let wires = &mut world.fabric().network.wires;
    let is_live = |&wire: &usize| wires[wire].ends == (engine.host, peer) && !wires[wire].is_cut;
    let live: Vec<_> = (0..wires.len()).step_by(2).filter(is_live).collect();
    let wire = *live.get(world.dice.below(live.len().max(1)))?;
    wires[if world.dice.one_in(4) { opposite(wire) } else { wire }].held_until = until;
    Some(wire)
}

/// One end may hear of it long after the other.
fn break_a_stream(world: &Rc<Cluster>, engine: &Rc<Engine>, peer: usize) {
    let now = world.now();
    match hold_a_stream(world, engine, peer) {
        Some(wire) => {
            [wire, opposite(wire)].into_iter().for_each(|wire| world.fabric().network.cut(now, wire))
        }
        None => {
            drive(world, engine, peer, |router, now| router.suspect(now, &error!(PeerLost, "it was doubted")))
        }
    }
}

/// Begins at once, and gives the wait.
fn close_on_every_rail(
    world: &Rc<Cluster>,
    engine: &Engine,
    close: impl Fn(&mut Rail),
) -> Pin<Box<dyn Future<Output = ()>>> {
    let begin = |rail: &mut Rail| {
        close(rail);
        rail.take_flush_deadline()
    };
    let flushes: Vec<_> =
        engine.rails.iter().filter_map(|rail| Some((rail.clone(), rail.with(world, begin)??))).collect();
    let world = world.clone();
    Box::pin(async move {
        for (rail, _) in flushes {
            while rail.with(&world, |rail| rail.has_cut_off(world.now())) == Some(false) {
                world.sleep_up_to(100 * MOMENT).await;
            }
        }
    })
}

fn fence(world: &Rc<Cluster>, engine: &Rc<Engine>, peer: usize) {
    // Only a stream carries an epoch.
    if !world.has_stream {
        return;
    }
    let (host, name, count) = (engine.host, name_of(peer), world.fabric().ledger.count());
    let is_write =
        move |order: &Order| (order.from, order.to, order.op) == (peer, host, Op::Write) && order.id < count;
    world.fabric().ledger.mark(is_write, |fate| fate.excused = true);
    world.fabric().ledger.fencing.push((peer, host));
    lock(&engine.own.epochs).raise(&name, world.now());
    engine.target.with(world, |target| target.close_where(|hello| hello.name == name));
    let closed = close_on_every_rail(world, engine, |rail| rail.cut_off(&name));
    let (later, engine) = (world.clone(), engine.clone());
    world.spawn(async move {
        closed.await;
        let ledger = &mut later.fabric().ledger;
        ledger.mark(is_write, |fate| fate.barred |= engine.is_running());
        ledger
            .fencing
            .remove(ledger.fencing.iter().position(|&pair| pair == (peer, host)).expect("it was added"));
        let is_last = !ledger.fencing.contains(&(peer, host));
        ledger.mark(
            |order| (order.from, order.to) == (peer, host),
            |fate| fate.barred |= fate.is_doomed && is_last,
        );
    });
}

fn restart(world: &Rc<Cluster>, engine: &Rc<Engine>, _: usize) {
    let host = engine.host;
    engine.stop(world);
    // Work that is not yet bound to any start goes to the one that its connection finds.
    let is_bound: Vec<_> = (0..world.hosts).map(|peer| world.engine(peer).binding(host).is_some()).collect();
    let mut fabric = world.fabric();
    for (peer, is_bound) in is_bound.into_iter().enumerate() {
        let is_its = |order: &Order| (order.from, order.to) == (peer, host);
        fabric.ledger.mark(is_its, |fate| (fate.excused, fate.barred) = (true, is_bound));
    }
    for zone in 0..REGIONS {
        let range = fabric.ledger.zone(host, zone);
        fabric.ledger.wipe(range);
    }
    drop(fabric);
    let next = Engine::start(world, host);
    world.engines.borrow_mut()[host] = next;
}

fn fail_a_qp(world: &Rc<Cluster>, engine: &Rc<Engine>, _: usize) {
    let mut fabric = world.fabric();
    let qps: Vec<usize> = fabric.devices[a_device(world, engine)].numbers.values().copied().collect();
    if !qps.is_empty() {
        let qp = world.dice.pick(&qps);
        // One that is not connected handles no packet, so nothing can go wrong in it.
        if fabric.qps[qp].stage != Stage::Unconnected {
            fabric.fail(qp, true);
        }
    }
}
