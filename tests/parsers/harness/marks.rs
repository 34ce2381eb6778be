//! The marks of a stream over RDMA, on a NIC that only checks each READ and completes it.
//!
//! The first byte says into how many pieces the rest is cut.

use std::io::ErrorKind;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use weir::internal::base::error::Result;
use weir::internal::base::sys::vector;
use weir::internal::link::pipe::Pipe;
use weir::internal::link::rdma::nic::*;
use weir::internal::link::rdma::pipe::{RdmaPipe, Rings};
use weir::internal::link::tcp::TcpPipe;
use weir::internal::memory::DmaBuf;
use weir::internal::wire::stream::{Marks, RING_BYTES};

use super::wire::Peer;

const DEPTH: u32 = 4;

#[derive(Clone, Default)]
struct Checker {
    info: NicInfo,
    /// Where each ring starts. The pipe is its own far end.
    rings: Arc<Mutex<Vec<u64>>>,
    completions: Vec<Completion>,
}

impl Nic for Checker {
    fn info(&self) -> &NicInfo {
        &self.info
    }

    unsafe fn pin(&self, address: u64, _: u64, _: bool) -> Result<Box<dyn MemoryRegion>> {
        self.rings.lock().unwrap().push(address);
        Ok(Box::new(self.clone()))
    }

    unsafe fn pin_dmabuf(&self, _: &DmaBuf, _: u64, _: u64, _: bool) -> Result<Box<dyn MemoryRegion>> {
        unreachable!("rings are host memory")
    }

    fn open_cq(&self, _: u32) -> Result<Box<dyn CompletionQueue>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: this NIC touches no memory.
unsafe impl MemoryRegion for Checker {
    fn local_key(&self) -> u32 {
        1
    }

    fn remote_key(&self) -> u32 {
        1
    }

    fn release(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl QueuePairs for Checker {
    fn create_qp(&self, _: u32) -> Result<QueuePair> {
        Ok(QueuePair { number: 1, depth: DEPTH })
    }

    fn connect(&self, _: u32, _: &FarEnd) -> Result<()> {
        Ok(())
    }

    fn fail_qp(&self, _: u32) -> Result<()> {
        Ok(())
    }

    fn destroy_qp(&self, _: u32) -> Result<()> {
        Ok(())
    }
}

impl CompletionQueue for Checker {
    fn depth(&self) -> u32 {
        DEPTH
    }

    fn qps(&self) -> Arc<dyn QueuePairs> {
        Arc::new(self.clone())
    }

    unsafe fn post(&mut self, _: u32, chain: &[WorkRequest]) -> std::result::Result<(), PartialPost> {
        for request in chain {
            let rings = self.rings.lock().unwrap();
            for (address, ring) in [request.remote_address, request.local_address].into_iter().zip(&*rings) {
                assert!(*ring <= address && address + u64::from(request.length) <= ring + RING_BYTES);
            }
            self.completions.push(Completion { id: request.id, status: Status::Success });
            assert!(self.completions.len() <= DEPTH as usize, "the completion queue overran");
        }
        Ok(())
    }

    fn rebuild(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        completions.append(&mut self.completions);
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn take_events(&mut self, _: &mut Vec<Event>) {}

    fn wake_fds(&self) -> Vec<RawFd> {
        Vec::new()
    }
}

pub fn run(input: &[u8]) -> bool {
    let Some((&choice, bytes)) = input.split_first() else { return false };
    let (mut peer, socket) = Peer::connect();
    let (mut rings, offer) = Rings::open(&Checker::default(), "far", Arc::default()).unwrap();
    rings.connect(&offer).unwrap();
    let mut pipe = RdmaPipe::new(rings, Box::new(TcpPipe::new(socket).unwrap()));
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(1));
    poll.registry().register(&mut SourceFd(&pipe.fd()), Token(0), Interest::READABLE).unwrap();
    let (mut buffer, mut has_received) = (vec![0; 64 << 10], false);
    peer.say(bytes, 1 + usize::from(choice & 7), || {
        poll.poll(&mut events, Some(Duration::ZERO)).unwrap();
        events.iter().for_each(|event| pipe.handle_event(event));
        let room = [vector(buffer.as_mut_ptr(), buffer.len())];
        // SAFETY: the vectors lie in `buffer`.
        let (received, _) = unsafe { (pipe.receive(&room), pipe.send(&[vector(buffer.as_ptr(), 100)])) };
        match received {
            Ok(received) => has_received |= received > 0,
            Err(failure) => assert_eq!(failure.kind(), ErrorKind::InvalidData),
        }
    });
    has_received
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut bytes = vec![3];
    Marks { sent: 5, received: 0, inline: 5 }.encode(&mut bytes);
    bytes.extend(b"hello");
    for (sent, received) in [(70_000, 0), (RING_BYTES, 100), (RING_BYTES + 5, 200)] {
        Marks { sent, received, inline: 0 }.encode(&mut bytes);
    }
    vec![bytes]
}
