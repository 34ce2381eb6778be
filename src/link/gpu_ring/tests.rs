//! Conversations with a peer that is slow, breaks the protocol, or finds wrong bytes.

use std::fs::File;
use std::io::ErrorKind::{UnexpectedEof, WouldBlock};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{GpuRings, RingEnd};
use crate::base::counters::Counters;
use crate::base::error::Result;
use crate::base::settings::KernelUse;
use crate::base::sys::{self, Socket};
use crate::memory::*;
use crate::wire::gpu_ring::{MESSAGE_MAX_BYTES, Message, RING_MIN_BYTES};

/// Addresses on the GPU, of which peers may use only the first.
const OPEN: u64 = 1 << 40;
const CLOSED: u64 = 2 << 40;

/// Its copies touch nothing, so no trial finds its bytes.
struct Idle;

struct Nowhere(usize);

// SAFETY: the device touches nothing.
unsafe impl SharedMemory for Nowhere {
    fn range(&self) -> Range<u64> {
        0..self.0 as u64
    }

    fn export(&self) -> Result<OwnedFd> {
        Ok(any_fd())
    }
}

// SAFETY: it copies nothing, and allocates all the bytes.
unsafe impl Device for Idle {
    fn name(&self) -> &str {
        "idle:0"
    }

    unsafe fn copy(&self, _: Direction, _: &[DeviceCopy]) -> Result<()> {
        Ok(())
    }

    unsafe fn copy_within(&self, _: &[Move], _: Range<u64>) -> Result<()> {
        Ok(())
    }

    fn allocate_pinned(self: Arc<Self>, bytes: usize) -> Result<Box<dyn PinnedMemory>> {
        Ok(Box::new(vec![0u8; bytes]))
    }

    fn can_share(&self) -> bool {
        true
    }

    fn map_shared(&self, bytes: usize, _: Option<BorrowedFd<'_>>) -> Result<Box<dyn SharedMemory>> {
        Ok(Box::new(Nowhere(bytes)))
    }
}

fn any_fd() -> OwnedFd {
    File::open("/dev/null").unwrap().into()
}

struct Engine(Arc<GpuRings>);

impl Engine {
    fn new() -> Self {
        let regions = Arc::new(RegionTable::default());
        let spec = |start| RegionSpec {
            device: Some(Arc::new(Idle)),
            ..RegionSpec::host(start, 8, "*", start == OPEN)
        };
        // SAFETY: the device touches nothing.
        let lent = [OPEN, CLOSED].map(|start| unsafe { Lent::new(spec(start)) });
        regions.insert(&regions.prepare(lent.into()).unwrap()).unwrap();
        Self(GpuRings::new(KernelUse::On, regions, Counters::default()).unwrap())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.0.stop();
    }
}

fn eventually<T>(mut value: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        match value() {
            Some(value) => return value,
            None => assert!(began.elapsed() < Duration::from_secs(60), "it never came"),
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Gives the socket that the initiator passes to its peer, if it makes an offer at that time.
fn offer(initiator: &RingEnd, now: Instant) -> Option<OwnedFd> {
    let ((ours, theirs), device) = (Socket::pair().unwrap(), Arc::new(Idle) as _);
    let has_asked = initiator.ask(now, ours.as_raw_fd(), &device, OPEN, Waker::noop());
    has_asked.then(|| sys::receive_passed(theirs.as_raw_fd()).unwrap().unwrap())
}

fn call(target: &RingEnd) -> Socket {
    let (ours, theirs) = Socket::pair().unwrap();
    target.take_up(theirs);
    ours
}

/// `None` at the end.
fn hear(socket: &Socket) -> Option<Message> {
    let mut packet = [0; MESSAGE_MAX_BYTES];
    eventually(|| match sys::receive(socket.as_raw_fd(), &mut packet).map_err(|why| why.kind()) {
        Err(WouldBlock) => None,
        Err(UnexpectedEof) => Some(None),
        bytes => Some(Some(Message::decode(&packet[..bytes.unwrap()]).unwrap())),
    })
}

fn say(socket: &Socket, message: &Message, fd: Option<&OwnedFd>) {
    sys::send(socket.as_raw_fd(), &message.encode(), fd.map(AsRawFd::as_raw_fd)).unwrap();
}

#[test]
fn a_target_refuses_closed_memory_odd_rings_and_steps_out_of_turn() {
    let (engine, fd) = (Engine::new(), any_fd());
    let target = RingEnd::target(&engine.0, "caller");
    let (ask, ring) =
        (|address| (Message::Ask { address }, None), |bytes| (Message::Ring { bytes }, Some(&fd)));
    for steps in [
        vec![ask(CLOSED)],
        vec![ask(OPEN + 8)],
        vec![ring(RING_MIN_BYTES)],
        vec![ask(OPEN), (Message::Ring { bytes: RING_MIN_BYTES }, None)],
        vec![ask(OPEN), ring(1 << 40)],
        vec![ask(OPEN), ring(RING_MIN_BYTES), ring(RING_MIN_BYTES)],
    ] {
        let socket = call(&target);
        for (place, (message, fd)) in steps.iter().enumerate() {
            say(&socket, message, *fd);
            match hear(&socket).unwrap() {
                Message::Refusal { .. } => assert_eq!(place + 1, steps.len(), "{steps:?}"),
                answer => assert!(answer == Message::Ready && place + 1 < steps.len(), "{steps:?}"),
            }
        }
        assert!(hear(&socket).is_none() && target.ring().is_none());
    }
}

#[test]
fn only_a_target_takes_offers_and_one_at_a_time() {
    let engine = Engine::new();
    let (target, initiator) = (RingEnd::target(&engine.0, "caller"), RingEnd::initiator(&engine.0, "target"));
    let first = call(&target);
    assert_eq!([&target, &initiator].map(|end| hear(&call(end))), [None, None]);
    say(&first, &Message::Ask { address: OPEN }, None);
    assert_eq!(hear(&first), Some(Message::Ready));
}

#[test]
fn wrong_bytes_at_the_target_end_the_offers_of_a_connection() {
    let (near, far) = (Engine::new(), Engine::new());
    let (initiator, target) = (RingEnd::initiator(&near.0, "target"), RingEnd::target(&far.0, "caller"));
    target.take_up(offer(&initiator, Instant::now()).unwrap());
    assert!(!eventually(|| initiator.result()));
    eventually(|| (near.0.counters.by_name("gpu_ring.bytes") == Some(0)).then_some(()));
    // The conversation's last step is then over too.
    near.0.stop();
    assert!(offer(&initiator, Instant::now() + Duration::from_secs(3600)).is_none());
}

#[test]
fn the_next_offer_waits_until_the_target_has_ended_the_last() {
    let engine = Engine::new();
    let initiator = RingEnd::initiator(&engine.0, "target");
    let socket = Socket::new(offer(&initiator, Instant::now()).unwrap());
    assert_eq!(hear(&socket), Some(Message::Ask { address: OPEN }));
    say(&socket, &Message::Refusal { reason: "not here".into(), passing: true }, None);
    assert_eq!(hear(&socket), None);
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(initiator.result(), None);
    drop(socket);
    assert!(!eventually(|| initiator.result()));
    assert!(offer(&initiator, Instant::now()).is_some());
}
