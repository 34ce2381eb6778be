//! What a caller sends to a target: on the Weir stream, or in Mooncake's TCP protocol.
//!
//! The first byte chooses the protocol, and into how many pieces the rest is cut.

use std::sync::{Arc, LazyLock};

use weir::internal::base::counters::Counters;

use weir::internal::directory::Directory;
use weir::internal::directory::gate::Gate;
use weir::internal::directory::shares::Sender;
use weir::internal::link::own::Own;
use weir::internal::link::stream::greeting::Caller;
use weir::internal::link::stream::target::{Inbox, Served, Target};
use weir::internal::link::{mooncake_tcp, tcp::TcpPipe};
use weir::internal::memory::Staging;
use weir::internal::wire::mooncake_tcp::Request;
use weir::internal::wire::stream::{self, Entry, Hello, Kind, NO_HORIZON, VERSION};
use weir::internal::wire::{Identity, Notice, Op};

use super::arena::{Arena, OPEN, OPEN_BYTES, PART_BYTES, PRIVATE, SECRET};
use super::wire::{Peer, SETTINGS, settle};

static GATE: LazyLock<Gate> = LazyLock::new(|| {
    let directory = Arc::new(Directory::new("P2PHANDSHAKE", &SETTINGS).unwrap());
    Gate::new(directory, Counters::default())
});

struct Bin;

impl Inbox for Bin {
    fn deliver(&self, _: Sender, notice: Notice, acknowledge: &mut dyn FnMut(bool)) {
        assert!(notice.bytes() <= Notice::MAX_BYTES);
        acknowledge(true);
    }
}

pub fn run(input: &[u8]) -> bool {
    let Some((&choice, bytes)) = input.split_first() else { return false };
    let (arena, counters, pieces) = (Arena::new(), Counters::default(), 1 + usize::from(choice >> 1 & 7));
    let (regions, staging) = (arena.regions.clone(), Staging::new(SETTINGS.staging_bytes, &counters));
    let (mut peer, socket) = Peer::connect();
    let visitor = GATE.admit(&socket).unwrap().0;
    if choice & 1 == 0 {
        let (own, inbox) = (Arc::new(Own::new("target".into(), Identity(1))), Arc::new(Bin));
        let mut target =
            Target::new(Served { own, regions, staging, inbox, counters: counters.clone() }).unwrap();
        let (pipe, sender) = (Box::new(TcpPipe::new(socket).unwrap()), visitor.origin.into());
        let caller = Caller { pipe, hello: hello(), ring: None, sender, kept: vec![Box::new(visitor)] };
        target.accept(caller).unwrap();
        peer.say(bytes, pieces, || settle(&mut target));
    } else {
        let mut target = mooncake_tcp::target::Target::new(regions, staging, counters.clone()).unwrap();
        target.accept(socket, visitor).unwrap();
        peer.say(bytes, pieces, || settle(&mut target));
    }
    arena.check();
    // One such byte may be a length. A caller that has sent one may have written it, and read it back.
    let has_leaked = peer.heard.windows(2).any(|pair| pair == [SECRET; 2]);
    assert!(!has_leaked || bytes.contains(&SECRET), "it sent bytes that are not open to peers");
    ["tcp.served_bytes", "mooncake_tcp.served_bytes"].iter().any(|name| counters.by_name(name) > Some(0))
}

pub fn hello() -> Hello {
    let (versions, name) = (vec![VERSION], "caller".into());
    Hello { versions, name, identity: Identity(2), channel: 0, attempt: 1, extra: false, ring: None }
}

pub fn seeds() -> Vec<Vec<u8>> {
    // Over the seam, up to the edge, and then past it or private.
    let starts = [OPEN + PART_BYTES - 4, OPEN + OPEN_BYTES - 8, OPEN + OPEN_BYTES - 4, PRIVATE, OPEN - 4];
    let mut seeds = Vec::new();
    for op in [Op::Read, Op::Write] {
        let payload = |requests: usize| vec![7; usize::from(op == Op::Write) * 8 * requests];
        let (mut frames, kind) = (vec![4], if op == Op::Read { Kind::Read } else { Kind::Write });
        let entries = starts.map(|address| Entry { address, length: 8, offset: 0, bytes: 8 });
        stream::encode_request(&mut frames, kind, NO_HORIZON, u64::MAX, entries.into_iter());
        frames.extend(payload(starts.len()));
        // A caller with no GPU ring names a slot.
        let start = frames.len();
        stream::encode_request(&mut frames, kind, NO_HORIZON, u64::MAX, entries.into_iter());
        stream::set_slot(&mut frames[start..], 3);
        stream::encode_request(&mut frames, Kind::Check, NO_HORIZON, 0, entries.into_iter());
        stream::encode_notice(&mut frames, &Notice { name: b"name".into(), text: b"text".into() });
        seeds.push(frames);
        for with_status in [false, true] {
            let request = |address| {
                [&Request { length: 8, address, op, with_status }.encode()[..], &payload(1)].concat()
            };
            seeds.push([vec![5], starts.map(request).concat()].concat());
        }
    }
    seeds
}
