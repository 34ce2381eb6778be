//! A deterministic simulation of real routers, rails and streams, on simulated NICs and connections.
//!
//! A seed draws a cluster, its queue sizes, its work and its faults, and decides every interleaving.
//! `script` says what happens. `nic`, `fabric`, `thread` and `ledger` check it as it does, and fail the run by
//! panicking. docs/development.md says how to run it.

mod cluster;
mod dice;
mod driver;
mod fabric;
mod failover;
mod faults;
mod firmware;
mod host;
mod ledger;
mod names;
mod network;
mod nic;
mod pipe;
mod placement;
mod ports;
mod provider;
mod removal;
mod rpc;
mod script;
mod speed;
mod thread;
mod users;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;

use cluster::Cluster;
use provider::Provider;
use world::{World, has_refusals, has_small_pages, is_verified};

type Tally = BTreeMap<&'static str, u64>;

const QUICK_SEEDS: Range<u64> = 0..200;
/// Of these, only the ones with `WEIR_VERIFY` are run.
const QUICK_VERIFIED_SEEDS: Range<u64> = 200..440;
/// Of these, only the ones with small pages are run.
const QUICK_SMALL_PAGE_SEEDS: Range<u64> = 440..600;
/// Of these, only the ones in which NICs refuse regions are run.
const QUICK_REFUSAL_SEEDS: Range<u64> = 600..800;
/// Each is the first to fail without some guard, or to have something happen, that no quick seed shows.
const RARE_SEEDS: [u64; 11] = [309, 370, 378, 540, 769, 1883, 4826, 10867, 15692, 55068, 77581];
/// It fails unless checks count among a stream's requests when writes are sealed.
const RARE_VERIFIED_SEED: u64 = 5503;
/// Each fails without some guard of merging or packing.
const RARE_SMALL_PAGE_SEEDS: [u64; 8] =
    [100_000, 100_003, 100_004, 100_013, 100_026, 100_027, 100_154, 100_712];
/// On mlx5 NICs, each fails if a probe is not timed once its path has no other way.
const RARE_PROBE_SEEDS: [u64; 3] = [41422, 55088, 60253];
/// On Soft-RoCE, each fails if probes of paths that are down always go before data.
const RARE_STARVING_SEEDS: [u64; 2] = [297, 1289];
/// A run stops after this many, because a failed seed leaks its world.
const FAILURES_MAX: usize = 5;

/// Gives what happened, and a number that any difference between two runs would change.
fn run(seed: u64, provider: Option<Provider>, traced: bool) -> (Tally, u64) {
    let world = Cluster::start(World::new(seed, provider, traced), driver::control);
    script::play(&world);
    let fabric = world.fabric();
    (fabric.tally.clone(), fabric.dice.roll() ^ world.dice.roll())
}

fn run_all(seeds: impl IntoIterator<Item = u64>, provider: Option<Provider>, traced: bool) -> Tally {
    let mut total = Tally::new();
    let fails = |&seed: &u64| {
        let outcome =
            catch_unwind(|| run(seed, provider, traced)).inspect_err(|_| eprintln!("that was seed {seed}"));
        let add = |(what, count)| {
            if !total.contains_key(what) {
                println!("seed {seed} is the first in which {what}");
            }
            *total.entry(what).or_default() += count;
        };
        outcome.map(|(tally, _)| tally.into_iter().for_each(add)).is_err()
    };
    let failed: Vec<u64> = seeds.into_iter().filter(fails).take(FAILURES_MAX).collect();
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed; to watch one: make soak-simulation SEEDS={}, with the same NIC",
        failed[0]
    );
    total
}

fn run_on_every_core(seeds: Range<u64>, provider: Option<Provider>) -> Tally {
    let (cores, mut total) = (std::thread::available_parallelism().map_or(1, usize::from), Tally::new());
    let start = |core| {
        let own = seeds.clone().skip(core).step_by(cores);
        std::thread::spawn(move || run_all(own, provider, false))
    };
    for thread in Vec::from_iter((0..cores).map(start)) {
        let tally = thread.join().expect("every seed passes");
        tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
    }
    total
}

#[test]
fn the_promises_hold_under_every_fault() {
    let tally = run_all(QUICK_SEEDS.chain(RARE_SEEDS), None, false);
    let consequences = [
        "a post is cut short",
        "a verbs call is refused",
        "a good request is rejected",
        "an answer is lost",
        "a request is lost",
        "a reply is lost",
        "a request comes after its caller has left",
        "a request arrives after its pair has stopped",
        "a request drains away",
        "a failure waits for its seal",
        "a pair is destroyed before it has flushed",
        "a completion queue is rebuilt",
        "descriptors timed out",
        "a port reports that it is down",
        "a path is closed at its target",
        "a probe is answered",
        "a NIC is taken back into use",
        "a NIC is removed",
        "a peer falls back to the stream",
        "work leaves the first lane",
        "work leaves an extra lane",
        "work leaves a rail",
        "a path needs metadata",
        "a handshake waits for its NIC",
        "a close is announced",
        "a key is given out again",
        "a read pushes writes into memory",
        "a withdrawal waits for a move",
    ];
    let faults = faults::FAULTS.map(|fault| fault.0).into_iter().chain(failover::LOSSES.map(|loss| loss.0));
    for what in faults.chain(consequences) {
        assert!(tally.contains_key(what), "no seed had this happen: {what}");
    }
    assert!(tally["descriptors completed"] > tally["descriptors failed"], "{tally:#?}");
}

#[test]
fn checks_find_each_flipped_bit_and_nothing_else() {
    let tally = run_all(
        QUICK_VERIFIED_SEEDS.filter(|&seed| is_verified(seed)).chain([RARE_VERIFIED_SEED]),
        None,
        false,
    );
    for what in ["a NIC flips a bit", "a check finds wrong bytes", "work leaves a rail for its checks"] {
        assert!(tally.contains_key(what), "no seed had this happen: {what}");
    }
}

#[test]
fn the_promises_hold_for_small_pages() {
    let quick = QUICK_SMALL_PAGE_SEEDS.filter(|&seed| has_small_pages(seed));
    let tally = run_all(quick.chain(RARE_SMALL_PAGE_SEEDS), None, false);
    for what in
        ["descriptors share a request", "a job is packed", "a ring is refused", "a ring is lost under work"]
    {
        assert!(tally.contains_key(what), "no seed had this happen: {what}");
    }
}

#[test]
fn the_promises_hold_when_nics_refuse_regions() {
    let tally = run_all(QUICK_REFUSAL_SEEDS.filter(|&seed| has_refusals(seed)), Some(Provider::Mlx5), false);
    assert!(tally.contains_key("a NIC refuses a region") && tally.contains_key("a path needs metadata"));
}

#[test]
fn lost_probes_give_their_credits_back_and_starve_no_work() {
    run_all(RARE_PROBE_SEEDS, Some(Provider::Mlx5), false);
    run_all(RARE_STARVING_SEEDS, Some(Provider::Rxe), false);
}

#[test]
fn a_seed_replays_its_run() {
    let runs = || (0..10).map(|seed| run(seed, None, false)).collect::<Vec<_>>();
    let first = runs();
    assert_eq!(first, runs());
    assert_ne!(first[0], first[1]);
}

#[test]
#[ignore = "long: run it with `make soak`"]
fn soak() {
    let seeds = std::env::var("SEEDS").expect("set SEEDS to one seed, or to a range such as 0..1000");
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is one seed, or a range such as 0..1000");
    let provider = Provider::named(&std::env::var("NIC").unwrap_or_default());
    let tally = match seeds.split_once("..") {
        Some((first, end)) => run_on_every_core(number(first)..number(end), provider),
        None => run_all([number(&seeds)], provider, true),
    };
    assert!(!tally.is_empty(), "SEEDS={seeds} holds no seed");
    println!("seeds {seeds} passed: {tally:#?}");
}
