//! A device that fails or is removed, and what the engine's watch does when it goes and when it returns.

use std::rc::Rc;
use std::time::Duration;

use super::cluster::Cluster;
use super::host::Engine;
use crate::link::rdma::rail::NicQueue;

const LOOK_PAUSE: Duration = Duration::from_millis(20);
const LOOKS_MAX: usize = 1000;

/// The engine whose device it is, and the device's place there.
fn owner(world: &Rc<Cluster>, device: usize) -> (Rc<Engine>, usize) {
    (world.engine(device / world.rails_per_host), device % world.rails_per_host)
}

pub fn let_go(world: &Rc<Cluster>, device: usize) {
    let (engine, place) = owner(world, device);
    let has_let_go = (0..LOOKS_MAX).any(|_| {
        world.pass(world.dice.delay(LOOK_PAUSE));
        // The simulated NIC holds nothing itself, so it can stand in for itself.
        let stand_in = engine.nics[place].clone();
        engine.rails[place]
            .with(world, |rail| rail.give_up_nic(&rail.nic_failure()?, stand_in))
            .flatten()
            .is_some()
    });
    assert!(has_let_go, "a rail does not let go of a device that has failed");
    engine.nic_regions().set_nic(place, None);
    let device = &world.fabric().devices[device];
    assert!(
        device.queue.is_none() && device.pins.is_empty(),
        "something is kept of a device that has failed"
    );
}

pub fn take_back(world: &Rc<Cluster>, device: usize) {
    let (engine, place) = owner(world, device);
    {
        let fabric = &mut *world.fabric();
        let device = &mut fabric.devices[device];
        (device.has_failed, device.is_removed, device.hung_until) = (false, false, fabric.now);
        device.events.clear();
    }
    let nic = &engine.nics[place];
    let queue = NicQueue::open(nic.clone(), &world.settings).unwrap();
    engine.nic_regions().set_nic(place, Some(nic.clone()));
    engine.rails[place].with(world, |rail| rail.check_fit(&queue).map(|()| rail.take_nic(queue)).unwrap());
}
