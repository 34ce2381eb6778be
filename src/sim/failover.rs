//! The last act of a run: one NIC is lost under load, for longer than any work can wait, and comes back.

use std::rc::Rc;
use std::time::Duration;

use super::cluster::Cluster;
use super::faults::a_device;
use super::provider::Provider;
use super::removal;
use super::users::{settle, submit};
use super::world::World;
use crate::link::rdma::nic::Event;

/// The longer timeout: work has to move before it could expire.
const FAILOVER_LIMIT: Duration = Duration::from_secs(30);
/// Of work, a second apart. Chance decides whether a round has any that suits the NIC.
const RETURN_ROUNDS_MAX: usize = 1000;

pub const LOSSES: [(&str, Loss); 4] = [
    ("a NIC is lost in silence", Loss::Silent),
    ("a NIC is lost, and its port says so", Loss::Reported),
    ("a NIC is lost, and does not even flush", Loss::Hung),
    ("a NIC fails, until it is opened again", Loss::Fatal),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    Silent,
    Reported,
    Hung,
    Fatal,
}

/// No descriptor may fail: none has a deadline or an excuse, and each has another way.
pub fn play(world: &Rc<Cluster>) {
    let (dice, host) = (&world.dice, world.dice.below(world.hosts));
    let (peer, device) = ((host + 1) % world.hosts, a_device(world, &world.engine(host)));
    let load = || {
        for (from, to) in [(host, peer), (peer, host)].repeat(3) {
            submit(world, &world.engine(from), to, false);
        }
    };
    let (what, loss) = dice.pick(&LOSSES);
    load();
    world.pass(dice.delay(Duration::from_millis(2)));
    world.fabric().trace(format_args!("at device {device}:"));
    world.fabric().note(what);
    lose(world, device, loss);
    load();
    if loss == Loss::Fatal {
        removal::let_go(world, device);
        load();
    }
    let limit = world.now() + FAILOVER_LIMIT;
    world.run_until(|| world.fabric().ledger.waiting == 0 || world.now() > limit);
    world.fabric().ledger.assert_ended("the loss of one NIC", |_| true);

    let unknown_keys = || world.fabric().devices[device].unknown_keys;
    let unknown_before = unknown_keys();
    if loss == Loss::Fatal {
        removal::take_back(world, device)
    } else {
        restore(world, device)
    }
    let carried = || world.fabric().devices[device].carried;
    let carried_before = carried();
    let has_fallen_back = |from: usize, to| world.engine(from).peers.borrow()[&to].has_fallen_back;
    let is_back = (0..RETURN_ROUNDS_MAX).any(|_| {
        world.pass(Duration::from_secs(1));
        load();
        settle(world, "the NIC's return");
        // A NIC that refuses memory may have no work to come back to.
        let is_used = carried() > carried_before || world.fabric().region_refusal_odds > 0;
        is_used && !has_fallen_back(host, peer) && !has_fallen_back(peer, host)
    });
    assert!(is_back, "a NIC that has recovered is not taken back into use");
    assert!(
        loss != Loss::Fatal || unknown_keys() == unknown_before,
        "a peer has used a key of the old device"
    );
    world.fabric().note("a NIC is taken back into use");
    settle(world, "the loss of one NIC");
}

fn lose(world: &World, index: usize, loss: Loss) {
    let fabric = &mut *world.fabric();
    let until = fabric.now + 2 * FAILOVER_LIMIT;
    let device = &mut fabric.devices[index];
    match loss {
        Loss::Silent => device.down_until = until,
        Loss::Hung => device.hung_until = until,
        Loss::Reported => {
            (device.down_until, device.inactive_until) = (until, until);
            device.events.push(Event::PortDown);
        }
        Loss::Fatal => {
            device.has_failed = true;
            device.events.push(Event::DeviceFailed);
            // The kernel destroys the queue pairs of a device that it removes, and nothing is flushed.
            let is_removed = device.provider == Provider::Mlx5;
            (device.is_removed, device.hung_until) =
                (is_removed, if is_removed { until } else { fabric.now });
            device.numbers.clone().into_values().for_each(|id| fabric.fail(id, false));
            if is_removed {
                fabric.note("a NIC is removed");
            }
        }
    }
}

fn restore(world: &World, index: usize) {
    let fabric = &mut *world.fabric();
    let (now, device) = (fabric.now, &mut fabric.devices[index]);
    let is_reported = device.inactive_until > now && world.dice.one_in(2);
    device.events.extend(is_reported.then_some(Event::PortUp));
    (device.down_until, device.inactive_until, device.hung_until) = (now, now, now);
}
