//! What happens in a run: users and faults at random, and then a calm in which all must come right.

use std::rc::Rc;

use super::cluster::Cluster;
use super::driver::drive;
use super::fabric::Odds;
use super::failover;
use super::faults::{FAULTS, LONG_FAULT, refresh};
use super::host::Engine;
use super::users::{settle, submit};

fn each_pair(world: &Cluster, act: impl Fn(&Rc<Engine>, usize)) {
    for host in 0..world.hosts {
        (0..world.hosts).filter(|&peer| peer != host).for_each(|peer| act(&world.engine(host), peer));
    }
}

fn open(world: &Rc<Cluster>, engine: &Rc<Engine>, peer: usize) {
    drive(world, engine, peer, |router, _| _ = router.reach());
}

pub fn play(world: &Rc<Cluster>) {
    let dice = &world.dice;
    // Others connect at their first use.
    each_pair(world, |engine, peer| {
        if !dice.one_in(4) {
            open(world, engine, peer);
        }
    });
    // Each run has only some kinds of fault, so that no kind always hides another.
    let odds = |choices: &[usize]| if dice.one_in(2) { dice.pick(choices) } else { 0 };
    world.fabric().odds = Odds {
        partial_post: odds(&[10, 100]),
        refusal: odds(&[0, 10, 100]),
        rejection: odds(&[0, 30, 300]),
        lost_answer: odds(&[30, 300]),
        mishap: odds(&[4, 8, 30]),
        // Only where every descriptor is checked.
        flipped_bit: if world.has_stream && !world.verifiers.is_empty() { odds(&[5, 50]) } else { 0 },
    };
    let faults: Vec<_> = FAULTS.into_iter().filter(|_| dice.one_in(2)).collect();
    let two_hosts = || {
        let host = dice.below(world.hosts);
        (host, (host + 1 + dice.below(world.hosts - 1)) % world.hosts)
    };
    let (mut host, mut peer) = two_hosts();
    for _ in 0..10 + dice.below(50) {
        world.pass(dice.delay(world.tempo));
        // Faults matter most where work has just begun, so the same two hosts often come up again.
        (host, peer) = match dice.below(4) {
            0 => (host, peer),
            1 => (peer, host),
            _ => two_hosts(),
        };
        let engine = world.engine(host);
        if faults.is_empty() || dice.one_in(2) {
            submit(world, &engine, peer, !dice.one_in(4));
        } else {
            let (what, action) = dice.pick(&faults);
            world.fabric().trace(format_args!("at host {host}, with host {peer}:"));
            world.fabric().note(what);
            action(world, &engine, peer);
        }
    }

    world.fabric().odds = Odds::default();
    // This finds a completion queue that broke unseen under an idle rail.
    world.engines.borrow().iter().flat_map(|engine| &engine.rails).for_each(|rail| rail.post(|_| ()));
    world.pass(LONG_FAULT);
    settle(world, "the faults stopped");
    // With no stream, nothing shows a restart.
    each_pair(world, |engine, peer| refresh(world, engine, peer));
    settle(world, "fetching metadata");
    each_pair(world, |engine, peer| open(world, engine, peer));
    settle(world, "connecting");
    each_pair(world, |engine, peer| submit(world, engine, peer, false));
    let failed = || world.fabric().tally.get("descriptors failed").copied();
    let failed_before = failed();
    settle(world, "a calm");
    assert_eq!(failed(), failed_before, "work failed in the calm");
    if world.has_rdma && (world.rails_per_host > 1 || world.has_stream) {
        failover::play(world);
        assert_eq!(failed(), failed_before, "work failed with the loss of one NIC");
    }
    world.engines.take().iter().for_each(|engine| engine.stop(world));
    world.fabric().ledger.assert_no_stray_byte();
}
