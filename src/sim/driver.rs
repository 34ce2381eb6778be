//! Does what routers and rails ask for, in simulated time and with no decisions of its own.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cluster::Cluster;
use super::host::{Call, Engine, Peer};
use super::ledger::{INJECTED, Order};
use super::rpc::{find, greet, shake};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::link::failures::restarted;
use crate::link::machine::Command;
use crate::link::path::{Listener, PathEvent};
use crate::link::rdma::rail::{Answer, Errand};
use crate::peer::{Action, Connected, FarEnd, Input, LinkId, Place, Report, Router, Way};
use crate::wire::Identity;
use crate::wire::stream::{Hello, VERSION};

/// Takes one of the calls that wait for the engine's control thread.
pub fn control(world: &Rc<Cluster>, engine: &Rc<Engine>) -> bool {
    let Some(call) = engine.calls.1.borrow().as_ref().and_then(|calls| calls.try_recv().ok()) else {
        return false;
    };
    match call {
        Call::Input { peer, input } => {
            if let Input::Path { place, event, .. } = &input {
                note_event(world, engine, *place, event);
            }
            drive(world, engine, peer, |router, now| router.handle(now, input));
        }
        Call::Errand { rail, path, errand } => {
            let (later, engine) = (world.clone(), engine.clone());
            world.spawn(async move {
                let answer = run(&later, &engine, errand).await.unwrap_or_else(Answer::Failed);
                if let Answer::Failed(why) = &answer {
                    later.fabric().trace(format_args!("an errand of host {} fails: {why}", engine.host));
                }
                engine.rails[rail].post(move |rail| rail.handle_answer(path, answer));
            });
        }
        Call::Announce { peer, attempt } => {
            let later = world.clone();
            engine.target.post(move |target| target.announce_close(later.now(), peer, attempt));
        }
        Call::Gone(identity) if engine.is_present(identity) => {}
        Call::Gone(identity) => {
            engine.rails.iter().for_each(|rail| rail.post(move |rail| rail.forget(identity)))
        }
    }
    true
}

fn note_event(world: &Cluster, engine: &Engine, place: Place, event: &PathEvent) {
    let fabric = &mut *world.fabric();
    let (what, why) = match (event, place.link) {
        (PathEvent::Unsent(jobs), _) if jobs.is_empty() => return,
        (PathEvent::Unsent(jobs), LinkId::Rail(_)) if jobs[0].has_only_checks_left() => {
            ("work leaves a rail for its checks", None)
        }
        (PathEvent::Unsent(_), LinkId::Stream(0)) => ("work leaves the first lane", None),
        (PathEvent::Unsent(_), LinkId::Stream(_)) => ("work leaves an extra lane", None),
        (PathEvent::Unsent(_), _) => ("work leaves a rail", None),
        (PathEvent::Up, _) => ("a path is up", None),
        (PathEvent::Down(outage), _) => ("a path is down", Some(&outage.why)),
        (PathEvent::Closed(why) | PathEvent::Refused(why), _) => ("a path is closed", Some(why)),
        (PathEvent::NeedsMetadata(why), _) => ("a path needs metadata", Some(why)),
        (PathEvent::QpsClosed(_), _) => ("a close is announced", None),
        (PathEvent::Nics(_), _) => unreachable!("no NIC comes late"),
        (PathEvent::GpuRing(_), _) => unreachable!("no pipe is shared memory"),
        (PathEvent::Metadata(_), _) => ("a rail has fetched metadata", None),
    };
    fabric.trace(format_args!("host {} hears of {place:x?}: {why:?}", engine.host));
    fabric.note(what);
}

async fn run(world: &Rc<Cluster>, engine: &Engine, errand: Errand) -> Result<Answer> {
    match errand {
        Errand::Pause { failures: 0 } => {}
        Errand::Pause { failures } => world.sleep_up_to(Duration::from_millis(1 << failures.min(9))).await,
        Errand::Drain { .. } => unreachable!("no peer is stock"),
        Errand::Fetch { address, .. } => {
            return find(world, engine, address.port().into()).await.map(Answer::Fetched);
        }
        Errand::Shake { address, attempt, request } => {
            let (closes, reply) = (request.closes(), shake(world, address.port().into(), request).await?);
            return Ok(if closes {
                Answer::Closed { attempt, reply }
            } else {
                Answer::Replied { attempt, reply, route: Ok(()) }
            });
        }
        Errand::Confirm { address, request } => _ = shake(world, address.port().into(), request).await,
    }
    Ok(Answer::Done)
}

/// Changes a peer's router, and does what it then asks for.
pub fn drive(
    world: &Rc<Cluster>,
    engine: &Rc<Engine>,
    peer: usize,
    change: impl FnOnce(&mut Router, Instant),
) {
    let mut peers = engine.peers.borrow_mut();
    let Some(state) = peers.get_mut(&peer) else { return };
    change(&mut state.router, world.now());
    while let Some(action) = state.router.poll_action() {
        perform(world, engine, peer, state, action);
    }
}

fn perform(world: &Rc<Cluster>, engine: &Rc<Engine>, peer: usize, state: &mut Peer, action: Action) {
    let listener = |place, dial| {
        let calls = engine.calls.0.clone();
        let hear =
            move |event| _ = calls.send(Call::Input { peer, input: Input::Path { place, dial, event } });
        Listener::new(engine.withdrawals.clone(), hear)
    };
    let initiator = |lane: usize| &engine.initiators[lane % engine.initiators.len()];
    let give = |Place { link, path }, command: Command| {
        let later = world.clone();
        match link {
            LinkId::Stream(lane) => {
                initiator(lane).post(move |link| command.perform(link, path, || later.now()))
            }
            LinkId::Rail(rail) => {
                engine.rails[rail].post(move |link| command.perform(link, path, || later.now()))
            }
            LinkId::Local | LinkId::Stock => unreachable!("every peer is another Weir engine"),
        }
    };
    let (later, own) = (world.clone(), engine.clone());
    let handle = move |world: &Rc<Cluster>, engine: &Rc<Engine>, input| {
        drive(world, engine, peer, |router, now| router.handle(now, input))
    };
    match action {
        Action::Command(place, command) => {
            if let Command::Submit(job) = &command
                && job.job.routing.is_packed
            {
                let is_its = |order: &Order| job.job.descriptors.iter().any(|own| own.task == order.id);
                world.fabric().ledger.mark(is_its, |fate| fate.is_packed = true);
                world.fabric().note("a job is packed");
            }
            give(place, command);
        }
        Action::TakeUnsent(place, pick) => give(place, Command::TakeUnsent(pick, listener(place, 0))),
        Action::Attach { place, dial, far } => match (place.link, far, listener(place, dial)) {
            (LinkId::Stream(lane), FarEnd::Stream(far), listener) => {
                initiator(lane).post(move |link| link.attach(place.path, far, listener));
            }
            (LinkId::Rail(rail), FarEnd::Nic(far), listener) => {
                engine.rails[rail].post(move |link| link.attach(place.path, far, listener));
            }
            _ => unreachable!("a far end suits its link"),
        },
        Action::Dial { lane, dial, only, is_spare, ring } => world.spawn(async move {
            let result = connect(&later, &own, peer, lane, only, is_spare, ring).await;
            let outcome =
                result.as_ref().map(|connected| connected.stream.as_ref().map(|stream| stream.epoch));
            later
                .fabric()
                .trace(format_args!("host {} has dialled lane {lane} to host {peer}: {outcome:?}", own.host));
            handle(&later, &own, Input::Dialled { lane, dial, result });
        }),
        Action::Fetch { dial } => world.spawn(async move {
            let result = find(&later, &own, peer).await.map(Arc::new);
            handle(&later, &own, Input::Fetched { dial, result });
        }),
        Action::WakeAt(time) => world.spawn(async move {
            later.sleep(time.saturating_duration_since(later.now())).await;
            handle(&later, &own, Input::Timer);
        }),
        Action::Report(Report::Bound(identity)) => {
            state.presence =
                identity.filter(|_| world.has_stream).map(|identity| engine.presence_of(identity));
        }
        Action::Report(Report::Unbound) => (state.presence, state.has_fallen_back) = (None, false),
        Action::Report(Report::FellBack(_)) => {
            world.fabric().note("a peer falls back to the stream");
            state.has_fallen_back = true;
        }
        Action::Report(Report::BackOnRdma) => state.has_fallen_back = false,
        Action::Report(Report::RingLost(_)) => world.fabric().note("a ring is lost under work"),
        Action::Report(_) => {}
    }
}

async fn connect(
    world: &Rc<Cluster>,
    engine: &Engine,
    peer: usize,
    lane: usize,
    only: Option<Identity>,
    is_spare: bool,
    ring: Option<(usize, String)>,
) -> Result<Box<Connected>> {
    if lane == 0 || !world.has_rdma {
        world.fabric().ledger.excuse_writes_to_new_regions(engine.host, peer);
    }
    // Unlike a rail, a router gives up after a few of these.
    let injected = |why: Error| why.context(INJECTED);
    let (attempt, found) = (world.serial(), Arc::new(find(world, engine, peer).await.map_err(injected)?));
    if lane > 0 && found.metadata.identity() != only {
        return Err(restarted().with_kind(ErrorKind::Unreachable));
    }
    let mut stream = None;
    if world.has_stream && engine.is_running() {
        let (name, identity) = (engine.own.name.clone(), engine.own.identity);
        let (versions, channel) = (vec![VERSION], lane as u64);
        let hello = Hello { versions, name, identity, channel, attempt, extra: is_spare, ring: None };
        let device = |host, rail| host * world.rails_per_host + rail;
        let ring = ring.filter(|_| !world.fabric().strikes(8, "a ring is refused"));
        let devices = ring.map(|(rail, far)| {
            [device(engine.host, rail), device(peer, far["nic".len()..].parse().unwrap())]
        });
        let welcomed =
            stream.insert(greet(world, engine.host, peer, hello, devices).await.map_err(injected)?);
        if Some(welcomed.identity) != found.metadata.identity() {
            return Err(error!(PeerLost, "it restarted while it was being opened"));
        }
    }
    let nics = (0..world.rails_per_host).map(|index| format!("nic{index}")).collect();
    let way = if world.has_rdma { Way::Rdma(nics, world.topology.clone()) } else { Way::Stream };
    Ok(Box::new(Connected { found, stream, way }))
}
