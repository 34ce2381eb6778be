//! Cases that hold on every link. Each takes a way to make a node on that link, and the link's name.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use weir::base::error::{Error, ErrorKind, Result};
use weir::engine::Span;
use weir::memory::{Device, DeviceCopy, RegionSpec};
use weir::wire::Op;

use super::node::{Node, eventually, pattern};

pub fn a_fence_stops_old_writes_and_nothing_else(node: impl Fn(Vec<u8>) -> Node, link: &str) {
    const BYTES: usize = 1 << 20;
    let (writer, mut target) = (node(pattern(1, BYTES)), node(vec![0; BYTES]));
    let name = target.engine.name().to_owned();
    // Far more than can move before the fence comes.
    let endless = writer.start(&name, Op::Write, &writer.blocks(&target, BYTES).repeat(1_000_000));
    let mut scratch = vec![0u8; 1 << 16];
    let look = Span { local: scratch.as_mut_ptr() as u64, remote: target.address, length: 1 << 16 };
    eventually("the first write", || writer.counter(&format!("{link}.write_bytes")) > 0);
    let read = writer.start(&name, Op::Read, &[look; 300]);

    target.engine.fence(writer.engine.name());
    target.memory().fill(0xee);
    let why = writer.finish(endless).unwrap_err();
    assert!(why.kind() == ErrorKind::PeerLost && why.message().contains("fenced"), "{why}");
    assert_eq!(writer.finish(read), Ok(()));
    assert!(target.memory().iter().all(|&byte| byte == 0xee), "a write landed after the fence");

    assert_eq!(writer.transfer(&name, Op::Write, &writer.blocks(&target, 4096)), Ok(()));
    assert!(target.memory() == pattern(1, BYTES));
}

/// Stands in for an accelerator. Its addresses are not mapped, so touching one crashes the test.
#[derive(Default)]
pub struct Accelerator {
    pub memory: Mutex<Vec<u8>>,
    calls: AtomicUsize,
    broken: AtomicBool,
}

pub const DEVICE_START: u64 = 1 << 60;

impl Accelerator {
    pub fn holding(memory: Vec<u8>) -> Self {
        Self { memory: memory.into(), ..Self::default() }
    }

    pub fn register_with(self: &Arc<Self>, node: &Node) {
        let host = RegionSpec::host(DEVICE_START, self.memory.lock().unwrap().len() as u64, "npu:0", true);
        // SAFETY: the range is reached only through the device.
        unsafe { node.engine.register(vec![RegionSpec { device: Some(self.clone()), ..host }]) }.unwrap();
    }

    fn copy(
        &self,
        copies: &[DeviceCopy],
        mut copy: impl FnMut(&mut [u8], std::ops::Range<usize>),
    ) -> Result<()> {
        self.calls.fetch_add(1, SeqCst);
        if self.broken.load(SeqCst) {
            return Err(Error::new(ErrorKind::Device, "the copy engine is broken"));
        }
        for &DeviceCopy { address, staging_offset, bytes } in copies {
            let mut memory = self.memory.lock().unwrap();
            copy(
                &mut memory[(address - DEVICE_START) as usize..][..bytes],
                staging_offset..staging_offset + bytes,
            );
        }
        Ok(())
    }
}

impl Device for Accelerator {
    fn gather(&self, copies: &[DeviceCopy], staging: &mut [u8]) -> Result<()> {
        self.copy(copies, |device, range| staging[range].copy_from_slice(device))
    }

    fn scatter(&self, copies: &[DeviceCopy], staging: &[u8]) -> Result<()> {
        self.copy(copies, |device, range| device.copy_from_slice(&staging[range]))
    }
}

/// Moves a host buffer to a device and back. The device is the initiator's, or else the target's.
pub fn memory_behind_a_device_is_staged(node: impl Fn(Vec<u8>) -> Node, on_initiator: bool) {
    const BYTES: usize = 1 << 20;
    let (mut host, owner) = (node(pattern(3, BYTES)), node(vec![0]));
    let device = Arc::new(Accelerator::holding(vec![0; BYTES]));
    device.register_with(&owner);
    let transfer = |host: &Node, to_device: bool| {
        let pairs = (0..BYTES as u64).step_by(4096).map(|at| [host.address + at, DEVICE_START + at]);
        let (initiator, target, near) = if on_initiator { (&owner, host, 1) } else { (host, &owner, 0) };
        let spans: Vec<_> =
            pairs.map(|pair| Span { local: pair[near], remote: pair[1 - near], length: 4096 }).collect();
        initiator.transfer(
            target.engine.name(),
            if to_device == on_initiator { Op::Read } else { Op::Write },
            &spans,
        )
    };

    device.broken.store(true, SeqCst);
    for to_device in [true, false] {
        assert_eq!(transfer(&host, to_device).unwrap_err().kind(), ErrorKind::Device);
    }
    device.broken.store(false, SeqCst);
    device.calls.store(0, SeqCst);
    assert_eq!(transfer(&host, true), Ok(()));
    assert!(*device.memory.lock().unwrap() == pattern(3, BYTES));
    host.memory().fill(0);
    assert_eq!(transfer(&host, false), Ok(()));
    assert!(host.memory() == pattern(3, BYTES));
    assert!(device.calls.load(SeqCst) <= 2 * BYTES / 4096 / 16, "copies were not batched");
}
