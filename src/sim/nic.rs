//! The NIC traits over the fabric. A call that real verbs would punish later fails the run at once.

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::fabric::{Fabric, Qp, Queue, Stage, Work};
use super::ledger::INJECTED;
use super::provider::Provider;
use crate::base::error::{Result, error};
use crate::base::sync::lock;
use crate::link::rdma::nic::*;
use crate::memory::DmaBuf;

/// What the host takes for each work request, from the submit to the completion.
const POST_TIME: Duration = Duration::from_nanos(80);

/// A way to one device.
#[derive(Clone)]
struct Port {
    fabric: Arc<Mutex<Fabric>>,
    device: usize,
}

pub struct SimulatedNic(Port, NicInfo);

struct SimulatedMemoryRegion(Port, u32);

/// With the depth that was granted.
struct SimulatedCompletionQueue(Port, u32);

impl Port {
    /// A NIC works beside its driver, so it may have moved on between any two calls.
    fn enter(&self) -> MutexGuard<'_, Fabric> {
        let mut fabric = lock(&self.fabric);
        while !std::thread::panicking() && !fabric.is_hollow && fabric.dice.one_in(3) && fabric.step() {}
        fabric
    }

    /// For a call that takes so many firmware commands.
    fn command(&self, count: u32) -> MutexGuard<'_, Fabric> {
        let mut fabric = self.enter();
        if !std::thread::panicking() {
            fabric.command(self.device, count);
        }
        fabric
    }

    fn command_or_refuse(&self, count: u32, call: &str) -> Result<MutexGuard<'_, Fabric>> {
        let mut fabric = self.command(count);
        let odds = fabric.odds.refusal;
        let refuses =
            fabric.devices[self.device].is_removed || fabric.strikes(odds, "a verbs call is refused");
        if refuses { Err(error!(Device, "cannot {call}: {INJECTED}")) } else { Ok(fabric) }
    }

    fn qp(&self, fabric: &Fabric, number: u32) -> usize {
        *fabric.devices[self.device].numbers.get(&number).expect("a queue pair was used after it had gone")
    }

    fn queue<'a>(&self, fabric: &'a mut Fabric) -> Result<&'a mut Queue> {
        let queue = fabric.devices[self.device].queue.as_mut();
        queue.ok_or_else(|| error!(Device, "there is no completion queue: {INJECTED}"))
    }

    fn destroy_queues(&self) {
        let mut fabric = self.command(1);
        fabric.devices[self.device].numbers.clone().into_values().for_each(|id| fabric.destroy(id));
        let device = &mut fabric.devices[self.device];
        device.queue = None;
        device.events.retain(|&event| event != Event::QueueOverrun);
    }
}

impl SimulatedNic {
    pub fn open(fabric: &Arc<Mutex<Fabric>>, device: usize, name: String) -> Arc<dyn Nic> {
        let provider = lock(fabric).devices[device].provider;
        let info = NicInfo {
            name,
            gid: [device as u8; 16],
            mtu_bytes: 4096,
            speed_gbps: provider.speed_gbps(),
            is_software: provider == Provider::Rxe,
            region_max_bytes: u64::MAX,
            message_max_bytes: 1 << 30,
            ..NicInfo::default()
        };
        Arc::new(Self(Port { fabric: fabric.clone(), device }, info))
    }
}

impl Nic for SimulatedNic {
    fn info(&self) -> &NicInfo {
        &self.1
    }

    unsafe fn pin(&self, address: u64, length: u64, remote: bool) -> Result<Box<dyn MemoryRegion>> {
        let mut fabric = if remote { self.0.command(1) } else { self.0.command_or_refuse(1, "pin")? };
        let odds = fabric.region_refusal_odds;
        let may_refuse = remote && fabric.devices[self.0.device].provider == Provider::Mlx5;
        if may_refuse && fabric.strikes(odds, "a NIC refuses a region") {
            return Err(error!(Device, "cannot pin: {INJECTED}"));
        }
        fabric.last_key += 1;
        let freed = fabric.devices[self.0.device].free_keys.pop();
        let key = freed.inspect(|_| fabric.note("a key is given out again")).unwrap_or(fabric.last_key);
        fabric.devices[self.0.device].pins.insert(key, (address..address + length, remote));
        Ok(Box::new(SimulatedMemoryRegion(self.0.clone(), key)))
    }

    unsafe fn pin_dmabuf(&self, _: &DmaBuf, _: u64, _: u64, _: bool) -> Result<Box<dyn MemoryRegion>> {
        Err(error!(Unsupported, "the simulation has no device memory"))
    }

    fn open_cq(&self, depth: u32) -> Result<Box<dyn CompletionQueue>> {
        let fabric = &mut *lock(&self.0.fabric);
        let device = &mut fabric.devices[self.0.device];
        device.first_number = fabric.qps.len() as u32 + 1;
        let depth = ((depth + 1).next_power_of_two() - 1).min(device.queue_depth_max);
        assert!(device.queue.replace(Queue { depth, ..Queue::default() }).is_none(), "one queue a device");
        Ok(Box::new(SimulatedCompletionQueue(self.0.clone(), depth)))
    }

    fn is_active(&self) -> bool {
        let fabric = self.0.command(1);
        let device = &fabric.devices[self.0.device];
        device.inactive_until <= fabric.now && !device.is_removed
    }

    fn now(&self) -> Instant {
        lock(&self.0.fabric).now
    }
}

// SAFETY: the fabric checks each key's range, and forgets it in `drop`.
unsafe impl MemoryRegion for SimulatedMemoryRegion {
    fn local_key(&self) -> u32 {
        self.1
    }

    fn remote_key(&self) -> u32 {
        self.1
    }

    fn release(self: Box<Self>) -> Result<()> {
        Ok(())
    }

    fn may_hang(&self) -> bool {
        false
    }
}

impl Drop for SimulatedMemoryRegion {
    fn drop(&mut self) {
        let device = &mut self.0.command(1).devices[self.0.device];
        device.pins.remove(&self.1);
        device.free_keys.extend((device.provider == Provider::Mlx5).then_some(self.1));
    }
}

impl QueuePairs for Port {
    fn create_qp(&self, depth: u32) -> Result<QueuePair> {
        let fabric = &mut *self.command_or_refuse(2, "create a queue pair")?;
        self.queue(fabric)?;
        let (id, device) = (fabric.qps.len(), &mut fabric.devices[self.device]);
        if device.has_failed {
            return Err(error!(Device, "the device has failed: {INJECTED}"));
        }
        let depth = match device.provider {
            Provider::Mlx5 => depth.next_power_of_two(),
            Provider::Rxe => (depth + 1).next_power_of_two() - 1,
        }
        .min(device.qp_depth_max);
        // The worst case: within an engine's life, a number is reused at once.
        let number = (device.first_number..)
            .find(|number| !device.numbers.contains_key(number))
            .expect("numbers are many");
        device.numbers.insert(number, id);
        let port = device.ports.as_mut().map_or(0, |ports| ports.give());
        fabric.qps.push(Qp::new(self.device, number, depth, port));
        fabric.trace(format_args!("pair {id} is made, as number {number} of device {}", self.device));
        Ok(QueuePair { number, depth })
    }

    fn connect(&self, qp: u32, far: &FarEnd) -> Result<()> {
        let mut fabric = self.command_or_refuse(2, "connect a queue pair")?;
        let first_packets = far.first_packets;
        let (id, far) = (self.qp(&fabric, qp), (far.gid[0].into(), far.number));
        fabric.trace(format_args!("pair {id} connects to number {} of device {}", far.1, far.0));
        let qp = &mut fabric.qps[id];
        if qp.stage == Stage::Failed {
            return Err(error!(Device, "the queue pair is in the error state: {INJECTED}"));
        }
        assert_eq!(qp.stage, Stage::Unconnected, "a queue pair was connected twice");
        (qp.stage, qp.far, qp.first_packets) = (Stage::Ready, far, first_packets);
        Ok(())
    }

    fn fail_qp(&self, qp: u32) -> Result<()> {
        let mut fabric = self.command_or_refuse(1, "fail a queue pair")?;
        let id = self.qp(&fabric, qp);
        fabric.fail(id, false);
        Ok(())
    }

    fn destroy_qp(&self, qp: u32) -> Result<()> {
        let mut fabric = self.command(2);
        let id = self.qp(&fabric, qp);
        if !fabric.qps[id].work.is_empty() {
            fabric.note("a pair is destroyed before it has flushed");
        }
        fabric.destroy(id);
        Ok(())
    }
}

impl CompletionQueue for SimulatedCompletionQueue {
    fn depth(&self) -> u32 {
        self.1
    }

    fn qps(&self) -> Arc<dyn QueuePairs> {
        Arc::new(self.0.clone())
    }

    unsafe fn post(&mut self, qp: u32, chain: &[WorkRequest]) -> std::result::Result<(), PartialPost> {
        let fabric = &mut *self.0.enter();
        let id = self.0.qp(fabric, qp);
        let is_cut = fabric.strikes(fabric.odds.partial_post, "a post is cut short");
        let accepted = if is_cut { fabric.dice.below(chain.len()) } else { chain.len() };
        let qp = &mut fabric.qps[id];
        assert_ne!(qp.stage, Stage::Unconnected, "work was posted before its pair was connected");
        assert!(!qp.error_was_polled, "work was posted after its pair had reported an error");
        assert!(qp.posted - qp.freed + chain.len() as u64 <= qp.depth.into(), "a send queue overflowed");
        for (place, &request) in chain[..accepted].iter().enumerate() {
            let signalled = place + 1 == chain.len();
            let descriptors = if fabric.is_hollow { Vec::new() } else { fabric.ledger.posted(&request) };
            if descriptors.len() > 1 {
                *fabric.tally.entry("descriptors share a request").or_default() += 1;
            }
            qp.work.push_back(Work { request, signalled, sequence: qp.posted, descriptors, at: fabric.now });
            qp.posted += 1;
        }
        fabric.spent += POST_TIME * accepted as u32;
        // The rail cannot tell these from the others once the completion queue has failed.
        for request in &chain[accepted..] {
            let descriptors = fabric.ledger.posted(request);
            fabric.ledger.left_nic(&descriptors);
        }
        if !fabric.busy.contains(&id) {
            fabric.busy.push(id);
        }
        fabric.trace(format_args!("pair {id} is given {accepted} of {} requests", chain.len()));
        fabric.assert_within_credits(fabric.devices[self.0.device].host);
        if is_cut {
            Err(PartialPost { accepted, error: error!(Device, "a post was cut short") })
        } else {
            Ok(())
        }
    }

    fn rebuild(&mut self) -> Result<()> {
        self.0.destroy_queues();
        let mut fabric = self.0.command_or_refuse(1, "create a completion queue")?;
        fabric.devices[self.0.device].queue = Some(Queue { depth: self.1, ..Queue::default() });
        fabric.note("a completion queue is rebuilt");
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let fabric = &mut *self.0.enter();
        let batch = if fabric.is_hollow { 64 } else { fabric.dice.pick(&[1, 4, 64]) };
        for _ in 0..batch {
            let queue = self.0.queue(fabric)?;
            if queue.refuses_polls {
                return Err(error!(Device, "cannot poll: {INJECTED}"));
            }
            let Some((completion, id, sequence)) = queue.entries.pop_front() else { break };
            let qp = &mut fabric.qps[id];
            qp.freed = qp.freed.max(sequence + 1);
            qp.error_was_polled |= completion.status != Status::Success;
            completions.push(completion);
        }
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        self.0.queue(&mut self.0.enter()).map(|queue| queue.armed = true)
    }

    fn take_events(&mut self, events: &mut Vec<Event>) {
        let device = &mut self.0.enter().devices[self.0.device];
        device.queue.iter_mut().for_each(|queue| queue.woken = false);
        events.append(&mut device.events);
    }

    /// The world asks `Device::is_calling` instead.
    fn wake_fds(&self) -> Vec<RawFd> {
        Vec::new()
    }
}

impl Drop for SimulatedCompletionQueue {
    fn drop(&mut self) {
        self.0.destroy_queues();
    }
}
