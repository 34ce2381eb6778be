//! An initiator against a target that never answers.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::greeting::Welcomed;
use super::initiator::Initiator;
use crate::base::counters::Counters;
use crate::base::error::Error;
use crate::base::sys::Socket;
use crate::link::failures::locally_unregistered;
use crate::link::job::{Descriptor, HoldId, Job, Outcomes, Selection};
use crate::link::machine::{Carrier, StateMachine};
use crate::link::path::{Listener, Pick, Picker};
use crate::link::tcp::TcpPipe;
use crate::memory::{Bindings, Lent, RegionSpec, RegionTable, Staging};
use crate::wire::stream::NO_HORIZON;
use crate::wire::{Identity, Op};

const PATH: u64 = 1;
/// More than a path may have in flight, so that the second descriptor is never sent.
const BYTES: u64 = 64 << 20;

struct Ignored;

impl Outcomes for Ignored {
    fn end(&self, _: &mut dyn ExactSizeIterator<Item = u32>, _: Option<Error>) {}

    fn hold(&self) -> HoldId {
        HoldId::default()
    }

    fn release(&self, _: HoldId) {}
}

#[test]
fn the_rest_of_a_write_stays_on_its_lane_until_its_first_request_is_sealed() {
    let (memory, regions) = (vec![0u8; 2 * BYTES as usize], RegionTable::default());
    let starts = [0, BYTES].map(|offset| memory.as_ptr() as u64 + offset);
    // SAFETY: `memory` outlives the table and the initiator, which only read it.
    let lent = starts.map(|start| unsafe { Lent::new(RegionSpec::host(start, BYTES, "cpu:0", false)) });
    regions.insert(&regions.prepare(lent.into()).unwrap()).unwrap();
    let (now, counters, mut bindings) = (Instant::now(), Counters::default(), Bindings::default());
    let describe = |(task, local)| {
        let binding = regions.binder().bind(&mut bindings, local, BYTES).unwrap();
        Descriptor { local, remote: local, length: BYTES, binding, task }
    };
    let job = Job {
        op: Op::Write,
        peer: PATH,
        peer_name: "target".into(),
        peer_meters: Arc::default(),
        batch: 1,
        submitted: now,
        deadline: None,
        descriptors: (0..).zip(starts).map(describe).collect(),
        bindings,
        horizon: NO_HORIZON,
        outcomes: Arc::new(Ignored),
        routing: Default::default(),
    };
    let target = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(target.local_addr().unwrap()).unwrap();
    socket.set_nonblocking(true).unwrap();
    let pipe = Box::new(TcpPipe::new(Socket::new(socket)).unwrap());
    let mut initiator =
        Initiator::new(Duration::from_secs(30), Staging::new(0, &counters), counters).unwrap();
    let welcomed =
        Welcomed { pipe, identity: Identity(2), epoch: 0, fenced_by: None, horizon: 0, defers: true };
    initiator.attach(PATH, welcomed, Listener::new(Arc::default(), drop));
    initiator.enqueue(PATH, Box::new(job).into());
    initiator.turn(now);

    regions.remove(starts[0]).unwrap();
    initiator.withdraw(now, Selection::CLOSED_REGIONS, &locally_unregistered());
    initiator.detach(now, PATH, &locally_unregistered());
    let (pick, later): (Picker, _) = (Box::new(|_| Pick::Take), now + Duration::from_secs(1));
    assert_eq!(initiator.take_unsent(now, PATH, &pick).len(), 0);
    initiator.turn(later);
    assert_eq!(initiator.take_unsent(later, PATH, &pick).len(), 1);
}
