//! What a target answers to a read and a write: on the Weir stream, or in Mooncake's TCP protocol.
//!
//! The first byte chooses the protocol, whether the stream verifies, and into how many pieces the rest is cut.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use weir::internal::base::counters::Counters;
use weir::internal::base::error::Error;
use weir::internal::flow::{Tracked, Verifying};
use weir::internal::link::job::{Descriptor, HoldId, Job, Outcomes};
use weir::internal::link::machine::Carrier;
use weir::internal::link::mooncake_tcp::{self, Dialect};
use weir::internal::link::path::Listener;
use weir::internal::link::stream::greeting::Welcomed;
use weir::internal::link::stream::initiator::Initiator;
use weir::internal::link::tcp::TcpPipe;
use weir::internal::memory::{Bindings, Staging};
use weir::internal::wire::mooncake_tcp::ACCEPTED;
use weir::internal::wire::stream::{NO_HORIZON, Verdict, encode_hashes, encode_reply};
use weir::internal::wire::{Identity, Op, metadata};

use super::arena::{Arena, OPEN, OPEN_BYTES};
use super::messages::found;
use super::wire::{self, Peer, SETTINGS, settle};

const PATH: u64 = 1;
const BYTES: u64 = 8;
/// Each job has a descriptor at both edges of the open memory.
const LOCAL: [u64; 2] = [OPEN, OPEN + OPEN_BYTES - BYTES];

/// The XXH3 of that many sevens.
const PAYLOAD_HASH: u64 = 0x6473_761b_0013_dd58;

/// Each task that has ended, and whether it completed.
#[derive(Default)]
struct Ended(Mutex<Vec<(u32, bool)>>);

impl Outcomes for Ended {
    fn end(&self, tasks: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>) {
        self.0.lock().unwrap().extend(tasks.map(|task| (task, failure.is_none())));
    }

    fn hold(&self) -> HoldId {
        HoldId::default()
    }

    fn release(&self, _: HoldId) {}
}

fn submit(initiator: &mut impl Carrier, arena: &Arena, ended: &Arc<Ended>, verifying: Verifying) {
    for (first, op) in [(0, Op::Read), (2, Op::Write)] {
        let mut bindings = Bindings::default();
        let describe = |(task, local)| {
            let binding = arena.regions.binder().bind(&mut bindings, local, BYTES).unwrap();
            Descriptor { local, remote: local, length: BYTES, binding, task }
        };
        let job = Job {
            op,
            peer: PATH,
            peer_name: "target".into(),
            peer_meters: Arc::default(),
            batch: 1,
            submitted: Instant::now(),
            deadline: None,
            descriptors: (first..).zip(LOCAL).map(describe).collect(),
            bindings,
            horizon: NO_HORIZON,
            outcomes: ended.clone(),
            routing: Default::default(),
        };
        let mut job = Tracked::from(Box::new(job));
        job.set_verifying(verifying);
        initiator.enqueue(PATH, job);
    }
    settle(initiator);
}

pub fn run(input: &[u8]) -> bool {
    let Some((&choice, bytes)) = input.split_first() else { return false };
    let (arena, counters, pieces) = (Arena::new(), Counters::default(), 1 + usize::from(choice >> 2 & 7));
    let (staging, ended) = (Staging::new(SETTINGS.staging_bytes, &counters), Arc::default());
    let listener = Listener::new(Arc::default(), drop);
    if choice & 1 == 0 {
        let (mut peer, socket) = Peer::connect();
        let mut initiator = Initiator::new(SETTINGS.timeout, staging, counters).unwrap();
        let pipe = Box::new(TcpPipe::new(socket).unwrap());
        let welcomed =
            Welcomed { pipe, identity: Identity(2), epoch: 0, fenced_by: None, horizon: 0, defers: true };
        initiator.attach(PATH, welcomed, listener);
        submit(&mut initiator, &arena, &ended, if choice & 2 == 0 { Verifying::Off } else { Verifying::On });
        peer.say(bytes, pieces, || settle(&mut initiator));
    } else {
        let mut initiator = mooncake_tcp::initiator::Initiator::new(&SETTINGS, staging, counters).unwrap();
        let buffers = vec![metadata::Buffer { addr: OPEN, length: OPEN_BYTES, ..Default::default() }];
        let found = found(metadata::SegmentMetadata { buffers, ..Default::default() });
        let dialect = if choice & 2 == 0 { Dialect::V2 } else { Dialect::V1 };
        initiator.attach(PATH, wire::address(), dialect, &found, listener);
        submit(&mut initiator, &arena, &ended, Verifying::Off);
        let mut peer = Peer::accept();
        peer.say(bytes, pieces, || settle(&mut initiator));
        // Before the initiator closes, so that its port is not left waiting.
        drop(peer);
    }
    arena.check();
    let mut ended = ended.0.lock().unwrap();
    ended.sort_unstable();
    assert!(ended.iter().map(|task| task.0).eq(0..4), "each task ends once, but {ended:?} did");
    let reads_completed = ended[..2].iter().filter(|task| task.1).count();
    assert!(reads_completed * BYTES as usize <= bytes.len(), "a read completed without its bytes");
    ended.iter().any(|task| task.1)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let payload = [7; BYTES as usize];
    let mut stream = vec![8];
    encode_reply(&mut stream, 3, 9, &[Verdict::Done, Verdict::NotRegistered]);
    stream.extend(payload);
    encode_reply(&mut stream, 3, 9, &[Verdict::Done, Verdict::Expired]);
    // In many pieces, so that each check is sent before its answer comes.
    let mut verified = [&[30], &stream[1..]].concat();
    encode_hashes(&mut verified, 3, 9, &[Verdict::Done], &[PAYLOAD_HASH]);
    encode_hashes(&mut verified, 3, 9, &[Verdict::Unregistered], &[]);
    let with_statuses =
        [&[9][..], &[ACCEPTED, payload, ACCEPTED, payload, ACCEPTED, ACCEPTED].concat()].concat();
    vec![stream, verified, with_statuses, [&[11][..], &payload, &payload, &[7]].concat()]
}
