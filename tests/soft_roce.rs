//! The verbs binding and the engine on Soft-RoCE. With no device these tests fail. Run them in the guest:
//!
//! ```sh
//! cargo test --test soft_roce --config 'target."cfg(unix)".runner="tools/rdma-guest"'
//! ```

#[path = "soft_roce/command.rs"]
mod command;
#[path = "soft_roce/engine.rs"]
mod engine;
#[path = "soft_roce/rig.rs"]
mod rig;

use std::net::Ipv4Addr;

use rig::{OPTIONS, Rig, Side, has_passed_with_memlock, in_guest, open, pattern, wait_until};
use weir::internal::base::error::ErrorKind;
use weir::internal::link::rdma::nic::{Completion, Event, NicOptions, Status};
use weir::internal::link::rdma::verbs;

const REMOTE_ACCESS_ERROR: Status = Status::Rejected("remote access error");

fn completions(ids: std::ops::Range<u64>, status: Status) -> Vec<Completion> {
    ids.map(|id| Completion { id, status }).collect()
}

#[test]
fn a_device_opens_on_its_ipv4_gid() {
    let names = verbs::device_names().unwrap();
    assert!(names.contains(&"rxe0".into()) && names.contains(&"rxe1".into()), "{names:?}");
    let info = open("rxe1", &OPTIONS).info().clone();
    assert_eq!((info.gid_index, info.gid), (1, Ipv4Addr::new(192, 0, 2, 2).to_ipv6_mapped().octets()));
    assert_eq!((info.name.as_str(), info.port, info.mtu_bytes), ("rxe1", 1, 4096));
    let chosen = open("rxe1", &NicOptions { gid_index: Some(0), mtu_bytes: 1024, ..OPTIONS });
    assert_eq!((chosen.info().gid_index, chosen.info().mtu_bytes), (0, 1024));
}

#[test]
fn a_pod_takes_its_own_gid_and_not_its_neighbours() {
    in_guest(
        "ip link add pods0 up type veth peer name pods1; ip link set pods1 up
         rdma link add pods type rxe netdev pods0",
    );
    // Each pod calls its interface net1. The first lives until the second has chosen.
    fn in_pod<T: Send>(host: u8, run: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            // SAFETY: the call changes only this thread's namespace.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
            in_guest(&format!(
                "nsenter -t 1 -n ip link add link pods0 name pod netns $$ type macvlan
                 ip link set pod name net1 up; ip addr add 203.0.113.{host}/24 dev net1"
            ));
            run()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }
    let gid_at =
        |gid_index| verbs::open("pods", &NicOptions { gid_index, ..OPTIONS }).map(|nic| nic.info().gid);
    let await_gid = |host| {
        let gid = Ipv4Addr::new(203, 0, 113, host).to_ipv6_mapped().octets();
        wait_until("the pod's GID", || (0..6).any(|index| gid_at(Some(index)) == Ok(gid)));
        gid
    };
    let (own, chosen) = in_pod(1, || {
        await_gid(1);
        in_pod(2, || (await_gid(2), gid_at(None)))
    });
    assert_eq!(chosen, Ok(own));
}

#[test]
fn a_refused_open_names_the_cure() {
    for (name, options, cure) in [
        ("absent0", OPTIONS, "rxe0"),
        ("rxe0", NicOptions { port: 2, ..OPTIONS }, "MC_IB_PORT"),
        ("rxe0", NicOptions { gid_index: Some(9), ..OPTIONS }, "1 (::ffff:192.0.2.1)"),
        ("rxe0", NicOptions { pkey_index: 999, ..OPTIONS }, "MC_PKEY_INDEX"),
    ] {
        let error = verbs::open(name, &options).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.message().contains(name) && error.message().contains(cure), "{error}");
    }
}

#[test]
fn a_port_that_goes_down_is_reported_and_cannot_be_opened() {
    in_guest(
        "ip link add flap0 type veth peer name flap1; ip link set flap0 up; ip link set flap1 up
         rdma link add flapping type rxe netdev flap0",
    );
    wait_until("the port", || verbs::open("flapping", &OPTIONS).is_ok());
    let mut queues = open("flapping", &OPTIONS).open_cq(16).unwrap();
    let mut events = Vec::new();
    let mut expect = |line: &str, event| {
        events.clear();
        in_guest(line);
        wait_until(line, || {
            queues.take_events(&mut events);
            events.contains(&event)
        });
    };
    expect("ip link set flap0 down", Event::PortDown);
    let error = verbs::open("flapping", &OPTIONS).err().unwrap();
    assert!(error.message().contains("port 1 is down: check its cable"), "{error}");
    expect("ip link set flap0 up", Event::PortUp);
}

#[test]
fn depths_are_clamped_to_the_device_and_one_queue_takes_its_events() {
    let nic = open("rxe0", &OPTIONS);
    let queues = nic.open_cq(u32::MAX).unwrap();
    assert!((1024..1 << 24).contains(&queues.depth()), "{}", queues.depth());
    let pair = queues.qps().create_qp(u32::MAX).unwrap();
    assert!((1024..1 << 24).contains(&pair.depth), "{pair:?}");
    assert_eq!((queues.wake_fds().len(), nic.open_cq(16).unwrap().wake_fds().len()), (2, 1));
    drop(queues);
    let next = nic.open_cq(16).unwrap();
    assert!(next.depth() >= 16 && next.wake_fds().len() == 2);
}

#[test]
fn a_pin_over_the_locked_memory_limit_says_so() {
    if has_passed_with_memlock("a_pin_over_the_locked_memory_limit_says_so", 65536) {
        return;
    }
    let mut memory = vec![0u8; 1 << 20];
    // SAFETY: `memory` outlives any pin.
    let error =
        unsafe { open("rxe0", &OPTIONS).pin(memory.as_mut_ptr() as u64, 1 << 20, true) }.err().unwrap();
    for part in ["pin 1048576 bytes", "locked-memory limit (RLIMIT_MEMLOCK) is 65536 bytes", "ulimit -l"] {
        assert!(error.message().contains(part), "{error}");
    }
}

#[test]
fn a_chain_of_writes_and_reads_moves_the_right_bytes() {
    const BYTES: usize = 1 << 20;
    for (far_device, relaxed_ordering) in [("rxe0", true), ("rxe1", false)] {
        let options = NicOptions { relaxed_ordering, ..OPTIONS };
        let side = |device, seed, remote| Side::new(open(device, &options), 64, pattern(seed, BYTES), remote);
        let mut rig = Rig::connect(side("rxe0", 1, false), side(far_device, 2, true));
        let (mut near, mut far) = (pattern(1, BYTES), pattern(2, BYTES));
        let (mut chain, mut offset) = (Vec::new(), 3);
        for length in [1, 0, 4095, 4096, 4097, 200_000] {
            for write in [true, false] {
                chain.push(rig.request(chain.len() as u64, write, offset, length));
                let (from, to) = if write { (&near, &mut far) } else { (&far, &mut near) };
                to[offset..][..length].copy_from_slice(&from[offset..][..length]);
                offset += length + 7;
            }
        }
        rig.post(&chain);
        assert_eq!(rig.reap(1), completions(11..12, Status::Success), "to {far_device}");
        assert!(rig.near.memory == near && rig.far.memory == far, "wrong bytes with {far_device}");
    }
}

#[test]
fn a_bad_key_is_rejected_and_flushes_what_follows() {
    let mut rig = Rig::new(64, 4096);
    let mut chain = rig.small_writes(0..8);
    chain[0].remote_key ^= 1;
    rig.post(&chain);
    assert_eq!(
        rig.reap(8),
        [completions(0..1, REMOTE_ACCESS_ERROR), completions(1..8, Status::Flushed)].concat()
    );
    assert!(rig.far.memory == pattern(2, 4096));
}

#[test]
fn a_local_pin_is_closed_to_peers() {
    for write in [true, false] {
        let side = |seed| Side::new(open("rxe0", &OPTIONS), 16, pattern(seed, 64), false);
        let mut rig = Rig::connect(side(1), side(2));
        rig.post(&[rig.request(0, write, 0, 64)]);
        assert_eq!(rig.reap(1), completions(0..1, REMOTE_ACCESS_ERROR));
        assert_eq!((rig.near.memory.clone(), rig.far.memory.clone()), (pattern(1, 64), pattern(2, 64)));
    }
}

#[test]
fn a_peer_that_is_gone_exhausts_the_retries() {
    let mut rig = Rig::new(16, 4096);
    rig.far.queues.qps().destroy_qp(rig.far.pair.number).unwrap();
    rig.post(&rig.small_writes(0..1));
    assert_eq!(rig.reap(1), completions(0..1, Status::RetryExceeded));
}

#[test]
fn failing_a_pair_flushes_what_it_holds_and_what_comes_later() {
    let mut rig = Rig::new(512, 4096);
    // With nobody to answer, the requests stay in the send queue.
    rig.far.queues.qps().destroy_qp(rig.far.pair.number).unwrap();
    rig.post(&rig.small_writes(0..200));
    rig.near.queues.qps().fail_qp(rig.near.pair.number).unwrap();
    let mut flushed = rig.reap(200);
    // On a stalled machine the first request can run out of retries before the pair is failed.
    if flushed[0].status == Status::RetryExceeded {
        flushed[0].status = Status::Flushed;
    }
    assert_eq!(flushed, completions(0..200, Status::Flushed));
    rig.post(&rig.small_writes(200..210));
    assert_eq!(rig.reap(10), completions(200..210, Status::Flushed));
}

#[test]
fn a_chain_longer_than_the_send_queue_says_how_much_is_live() {
    let mut rig = Rig::new(4096, 4096);
    let chain = rig.small_writes(0..4096);
    rig.far.queues.qps().destroy_qp(rig.far.pair.number).unwrap();
    // SAFETY: the ranges are in `near.memory`, which outlives the queues.
    let accepted = unsafe { rig.near.queues.post(rig.near.pair.number, &chain) }.unwrap_err().accepted;
    assert!((rig.near.pair.depth as usize..chain.len()).contains(&accepted), "{accepted}");
    rig.near.queues.qps().fail_qp(rig.near.pair.number).unwrap();
    assert!(rig.reap(accepted).iter().map(|completion| completion.id).eq(0..accepted as u64));
}

#[test]
fn an_armed_queue_wakes_its_descriptor_once() {
    let mut rig = Rig::new(16, 4096);
    for fd in rig.near.queues.wake_fds() {
        // SAFETY: these commands touch no memory.
        let (status, flags) = unsafe { (libc::fcntl(fd, libc::F_GETFL), libc::fcntl(fd, libc::F_GETFD)) };
        assert_eq!((status & libc::O_NONBLOCK, flags), (libc::O_NONBLOCK, libc::FD_CLOEXEC));
    }
    for (id, armed) in (0..).zip([true, false, true]) {
        assert!(!rig.woken());
        if armed {
            rig.near.queues.arm().unwrap();
        }
        rig.post(&rig.small_writes(id..id + 1));
        if armed {
            wait_until("a wake-up", || rig.woken());
            assert_eq!(rig.events(), []);
        }
        assert_eq!(rig.reap(1), completions(id..id + 1, Status::Success));
    }
    // Destroying a queue hangs if a wake-up was read and not acknowledged.
    drop(rig);
}

// The controls for every "nothing overflows" test: this device does overrun a shallow queue when
// only the send queue limits posting, and `take_events` does report it.

const SHALLOW_DEPTH: u32 = 16;
const BURST: u64 = 100_000;

/// Posts the burst in chains, reaping whenever `window` requests are out. Stops at an overrun, which
/// loses completions, and returns whether there was one.
fn burst_overruns(rig: &mut Rig, window: u64, chain_length: u64) -> bool {
    let (mut posted, mut retired, mut overrun) = (0, 0, false);
    while retired < BURST && !overrun {
        while posted < BURST && posted + chain_length - retired <= window {
            let end = BURST.min(posted + chain_length);
            rig.post(&rig.small_writes(posted..end));
            posted = end;
        }
        wait_until("a completion or an overrun", || {
            let last = rig.drain().pop();
            retired = last.map_or(retired, |completion| completion.id + 1);
            overrun = rig.events().contains(&Event::QueueOverrun);
            last.is_some() || overrun
        });
    }
    overrun
}

#[test]
fn without_credits_a_healthy_burst_overruns_the_queue() {
    let mut rig = Rig::new(SHALLOW_DEPTH, 4096);
    let send_queue_room = rig.near.pair.depth.into();
    assert!(burst_overruns(&mut rig, send_queue_room, 1));
}

#[test]
fn without_credits_a_burst_behind_a_revoked_key_overruns_the_queue() {
    let mut rig = Rig::new(SHALLOW_DEPTH, 4096);
    let send_queue_room = rig.near.pair.depth.into();
    rig.far.pin = None;
    // Only four of these are signalled at a time, so it is the flush that overruns.
    assert!(burst_overruns(&mut rig, send_queue_room, send_queue_room / 4));
}

#[test]
fn within_the_queues_depth_neither_burst_overruns_it() {
    for (revoked, chain_length) in [(false, 1), (true, 4)] {
        let mut rig = Rig::new(SHALLOW_DEPTH, 4096);
        if revoked {
            rig.far.pin = None;
        }
        assert!(!burst_overruns(&mut rig, SHALLOW_DEPTH.into(), chain_length), "revoked: {revoked}");
    }
}
