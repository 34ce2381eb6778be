//! The guard over a vendor that moves nothing, and whose calls end when a test says so.

use std::collections::{HashMap, HashSet};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread::scope;

use super::vendor::{NOT_CONNECTED, TIMEOUT};
use super::*;
use crate::adxl::{Adxl, Options};
use crate::base::error::ErrorKind;
use crate::base::sync::wait_while;

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(30);
const FAILED: u32 = 503_900;
const START: usize = 0x10_0000;

#[derive(Default)]
struct Books {
    /// Descriptors inside, by peer. A timed-out call's stay until a `Disconnect`.
    inside: HashMap<String, usize>,
    high_water: usize,
    moved: Vec<usize>,
    timeouts: Vec<Duration>,
    frozen: HashSet<&'static str>,
    /// A request to the peer "slow" completes no sooner than its instant.
    requests: Vec<(String, Vec<Descriptor>, Instant)>,
    refuses_disconnect: bool,
    /// A `Disconnect` of this peer takes all its time, and fails.
    clings_to: Option<&'static str>,
    events: Vec<&'static str>,
}

#[derive(Default)]
struct Fake(Mutex<Books>, Condvar);

impl Books {
    fn enter(&mut self, peer: &str, count: usize) {
        *self.inside.entry(peer.to_owned()).or_default() += count;
        self.high_water = self.high_water.max(self.inside.values().sum());
    }

    fn complete(&mut self, peer: &str, piece: &[Descriptor]) {
        self.inside.entry(peer.to_owned()).and_modify(|inside| *inside -= piece.len());
        self.moved.extend(piece.iter().map(|descriptor| descriptor.remote));
    }
}

impl Fake {
    fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.0)
    }

    fn thaw(&self) {
        self.books().frozen.clear();
        self.1.notify_all();
    }

    fn until(&self, holds: impl Fn(&Books) -> bool) {
        let began = Instant::now();
        while !holds(&self.books()) {
            assert!(began.elapsed() < LONG);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Vendor for Arc<Fake> {
    fn initialize(&self) -> Answer {
        Ok(())
    }

    fn finalize(self: Box<Self>) {
        self.books().events.push("finalize");
    }

    unsafe fn register(&self, memory: Memory) -> Answer<usize> {
        Ok(memory.start)
    }

    unsafe fn deregister(&self, _: usize) -> Answer {
        let mut books = self.books();
        let event =
            if books.inside.values().any(|&count| count > 0) { "deregister in use" } else { "deregister" };
        books.events.push(event);
        Ok(())
    }

    fn connect(&self, _: &str, _: Duration) -> Answer {
        Err(ALREADY_CONNECTED)
    }

    fn disconnect(&self, peer: &str, timeout: Duration) -> Answer {
        let mut books = self.books();
        if books.clings_to == Some(peer) {
            std::thread::sleep(timeout);
            return Err(TIMEOUT);
        } else if books.refuses_disconnect {
            return Err(FAILED);
        }
        books.events.push("disconnect");
        books.inside.remove(peer).map(drop).ok_or(NOT_CONNECTED)
    }

    unsafe fn transfer(&self, peer: &str, _: Op, piece: &[Descriptor], timeout: Duration) -> Answer {
        self.books().enter(peer, piece.len());
        // So that calls overlap.
        std::thread::sleep(Duration::from_micros(200));
        let is_frozen = |books: &mut Books| books.frozen.contains(peer);
        let mut books = wait_while(&self.1, self.books(), Some(Instant::now() + timeout), is_frozen);
        books.timeouts.push(timeout);
        if is_frozen(&mut books) {
            return Err(TIMEOUT);
        }
        books.complete(peer, piece);
        Ok(())
    }

    unsafe fn start(&self, peer: &str, _: Op, piece: &[Descriptor]) -> Answer<usize> {
        let mut books = self.books();
        books.enter(peer, piece.len());
        books.requests.push((peer.to_owned(), piece.to_vec(), Instant::now() + Duration::from_millis(2)));
        Ok(books.requests.len() - 1)
    }

    unsafe fn poll(&self, request: usize) -> Answer<State> {
        let mut books = self.books();
        let (peer, piece, due) = books.requests[request].clone();
        if books.frozen.contains(&*peer) || peer == "slow" && Instant::now() < due {
            return Ok(State::Waiting);
        }
        books.complete(&peer, &piece);
        Ok(State::Completed)
    }
}

struct Rig {
    adxl: Adxl,
    vendor: Arc<Fake>,
    region: u64,
}

fn descriptors(count: usize) -> Vec<Descriptor> {
    (0..count).map(|at| Descriptor { local: START + at, remote: START + at, length: 1 }).collect()
}

fn kind<T>(outcome: Outcome<T>) -> Option<ErrorKind> {
    outcome.err().map(|failure| failure.why.kind())
}

impl Rig {
    /// `auto_connect` is the option's value.
    fn new(name: &str, credits: u32, auto_connect: &str, frozen: &[&'static str]) -> Self {
        let (vendor, mut options) = (Arc::<Fake>::default(), Options::default());
        vendor.books().frozen.extend(frozen);
        options.set("AutoConnect", auto_connect);
        let settings = Settings { guard_credits: credits, ..Settings::from_source(&|_| None).unwrap() };
        let adxl = Adxl::initialize(name, &options, settings, Some(Box::new(vendor.clone()))).unwrap();
        // SAFETY: this vendor touches no memory.
        let region = unsafe { adxl.register(Memory { start: START, length: START, is_host: true }) }.unwrap();
        if auto_connect == "0" {
            ["a", "b", "far"].into_iter().for_each(|peer| adxl.connect(peer, LONG).unwrap());
        }
        Self { adxl, vendor, region }
    }

    fn transfer(&self, peer: &str, count: usize, timeout: Duration) -> Outcome {
        // SAFETY: as above.
        unsafe { self.adxl.transfer(peer, Op::Read, &descriptors(count), timeout) }
    }

    fn start(&self, peer: &str, count: usize) -> u64 {
        // SAFETY: as above.
        unsafe { self.adxl.start(peer, Op::Write, &descriptors(count)) }.unwrap()
    }

    fn finish(&self, request: u64) -> Outcome {
        loop {
            match self.adxl.poll(request).unwrap() {
                Some(outcome) => return outcome,
                None => std::thread::yield_now(),
            }
        }
    }

    /// Leaves one timed-out piece inside the vendor.
    fn strand(&self, peer: &str) {
        // On a busy machine a short timeout can pass before the vendor is called.
        while self.transfer(peer, 1, SHORT).unwrap_err().vendor_status != Some(TIMEOUT) {}
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.adxl.finalize();
    }
}

#[test]
fn one_bound_holds_over_threads_peers_and_both_kinds_of_call() {
    let rig = Rig::new("self", 64, "1", &[]);
    scope(|scope| {
        for peer in ["a", "a", "b", "c", "d", "e"] {
            scope.spawn(|| rig.transfer(peer, 1000, LONG).unwrap());
            scope.spawn(|| rig.finish(rig.start(peer, 1000)).unwrap());
        }
    });
    let mut books = rig.vendor.books();
    assert!(books.high_water <= 64, "{}", books.high_water);
    books.moved.sort_unstable();
    assert!(books.moved.iter().copied().eq((START..START + 1000).flat_map(|at| [at; 12])));
}

#[test]
fn pieces_go_in_order_and_share_one_timeout() {
    let rig = Rig::new("self", 8, "0", &[]);
    rig.transfer("a", 21, LONG).unwrap();
    let books = rig.vendor.books();
    assert!(books.moved.iter().copied().eq(START..START + 21));
    assert!(books.timeouts.len() == 11 && books.timeouts[0] <= LONG);
    assert!(books.timeouts.is_sorted_by(|earlier, later| earlier > later));
    drop(books);
    assert_eq!(kind(rig.transfer("a", 100_000, SHORT)), Some(ErrorKind::Timeout));
}

#[test]
fn timed_out_credits_return_only_after_a_disconnect_that_worked() {
    let rig = Rig::new("self", 1, "0", &["a"]);
    rig.strand("a");
    rig.vendor.thaw();
    rig.vendor.books().refuses_disconnect = true;
    assert_eq!(rig.adxl.disconnect("a", LONG).unwrap_err().vendor_status, Some(FAILED));
    assert!(rig.transfer("b", 1, SHORT).unwrap_err().why.message().ends_with("Disconnect a"));
    rig.vendor.books().refuses_disconnect = false;
    rig.adxl.disconnect("a", LONG).unwrap();
    rig.transfer("b", 1, LONG).unwrap();
    assert_eq!(rig.vendor.books().high_water, 1);
}

#[test]
fn with_auto_connect_the_guard_sends_the_disconnect_and_tries_it_again() {
    let rig = Rig::new("self", 1, "1", &["a"]);
    rig.strand("a");
    assert_eq!(rig.vendor.books().events, ["disconnect"]);
    rig.vendor.books().refuses_disconnect = true;
    rig.strand("a");
    rig.vendor.books().refuses_disconnect = false;
    rig.transfer("b", 1, LONG).unwrap();
    assert_eq!(rig.vendor.books().high_water, 1);
}

#[test]
fn a_timed_out_call_is_disconnected_whatever_another_peer_does() {
    let rig = Rig::new("self", 2, "1", &["a", "b"]);
    rig.vendor.books().clings_to = Some("a");
    rig.strand("a");
    rig.strand("b");
    assert_eq!(rig.vendor.books().inside.get("b"), None);
}

/// Mooncake sends one `Disconnect` for each `Connect`, however many of its calls then time out.
#[test]
fn a_call_that_times_out_after_the_callers_disconnect_loses_no_credits() {
    let rig = Rig::new("self", 1, "0", &["a"]);
    scope(|scope| {
        let caller = scope.spawn(|| rig.transfer("a", 1, Duration::from_secs(1)));
        while rig.vendor.books().high_water == 0 && !caller.is_finished() {
            std::thread::yield_now();
        }
        rig.adxl.disconnect("a", Duration::ZERO).unwrap();
    });
    rig.transfer("b", 1, Duration::from_secs(10)).unwrap();
}

#[test]
fn a_disconnect_that_the_caller_gave_up_on_is_tried_again() {
    let rig = Rig::new("self", 1, "0", &["a"]);
    rig.strand("a");
    rig.vendor.books().refuses_disconnect = true;
    rig.adxl.disconnect("a", LONG).unwrap_err();
    rig.vendor.books().refuses_disconnect = false;
    rig.transfer("b", 1, Duration::from_secs(10)).unwrap();
}

#[test]
fn disconnect_does_not_wait_while_only_other_peers_move() {
    let rig = Rig::new("self", 4, "1", &["a"]);
    let (stuck, moving) = (rig.start("a", 1), rig.start("slow", 5000));
    rig.adxl.disconnect("a", LONG).unwrap();
    assert_eq!(rig.adxl.poll(moving), Ok(None));
    assert_eq!(kind(rig.finish(stuck)), Some(ErrorKind::Cancelled));
}

/// By then Mooncake has told its application that the request failed.
#[test]
fn a_poller_that_gives_up_stops_even_a_request_that_moves() {
    let rig = Rig::new("self", 4, "1", &[]);
    let request = rig.start("slow", 5000);
    assert_eq!(rig.adxl.poll(request), Ok(None));
    rig.adxl.disconnect("slow", LONG).unwrap();
    assert_eq!(kind(rig.finish(request)), Some(ErrorKind::Cancelled));
}

#[test]
fn any_other_disconnect_waits_for_a_request_that_moves() {
    let rig = Rig::new("self", 4, "1", &[]);
    let request = rig.start("slow", 400);
    rig.adxl.disconnect("slow", LONG).unwrap();
    rig.finish(request).unwrap();
}

#[test]
fn the_guards_own_disconnect_ends_the_requests_on_that_link() {
    let rig = Rig::new("self", 64, "1", &["a"]);
    let request = rig.start("a", 5);
    rig.strand("a");
    assert_eq!(rig.adxl.poll(request).unwrap().map(kind), Some(Some(ErrorKind::Cancelled)));
}

#[test]
fn a_frozen_peer_holds_up_no_other() {
    let rig = Rig::new("self", 64, "1", &["a"]);
    let stuck: Vec<_> = (0..20).map(|_| rig.start("a", 1000)).collect();
    rig.transfer("b", 1000, LONG).unwrap();
    rig.vendor.thaw();
    stuck.into_iter().for_each(|request| rig.finish(request).unwrap());
}

#[test]
fn deregistering_waits_for_a_transfer_and_bars_new_ones() {
    let rig = Rig::new("self", 64, "1", &["a"]);
    scope(|scope| {
        scope.spawn(|| rig.transfer("a", 100, LONG).unwrap());
        rig.vendor.until(|books| books.high_water > 0);
        let deregistering = scope.spawn(|| rig.adxl.deregister(rig.region).unwrap());
        while !deregistering.is_finished() && rig.transfer("b", 1, LONG).is_ok() {}
        rig.vendor.thaw();
    });
    assert_eq!(rig.vendor.books().events, ["deregister"]);
    assert_eq!(kind(rig.adxl.deregister(rig.region)), Some(ErrorKind::Invalid));
}

#[test]
fn deregistering_disconnects_a_timed_out_call_or_keeps_the_region() {
    let rig = Rig::new("self", 64, "0", &["a"]);
    rig.strand("a");
    rig.vendor.books().refuses_disconnect = true;
    assert!(rig.adxl.deregister(rig.region).unwrap_err().why.message().contains("keep it mapped"));
    rig.vendor.books().refuses_disconnect = false;
    rig.adxl.deregister(rig.region).unwrap();
    assert_eq!(rig.vendor.books().events, ["disconnect", "deregister"]);
}

#[test]
fn a_siblings_region_is_leased_too() {
    let (near, far) = (Rig::new("near", 64, "0", &["far"]), Rig::new("far", 64, "0", &[]));
    near.strand("far");
    far.adxl.deregister(far.region).unwrap();
    assert_eq!(near.vendor.books().events, ["disconnect"]);
}

#[test]
fn a_local_buffer_that_only_a_sibling_registered_is_leased_too() {
    let (user, owner) = (Rig::new("user", 64, "0", &["a"]), Rig::new("owner", 64, "0", &[]));
    // No other test's engine has this range.
    let (start, length) = (16 * START, 1);
    // SAFETY: these vendors touch no memory.
    let register = |start| unsafe { owner.adxl.register(Memory { start, length, is_host: true }) }.unwrap();
    let [region, ..] = [start, start / 2, start / 4].map(register);
    let descriptor = [Descriptor { local: start, remote: START, length }];
    while user.vendor.books().high_water == 0 {
        // SAFETY: as above.
        unsafe { user.adxl.transfer("a", Op::Read, &descriptor, SHORT) }.unwrap_err();
    }
    owner.adxl.deregister(region).unwrap();
    assert_eq!(user.vendor.books().events, ["disconnect"]);
}

#[test]
fn finalizing_fences_a_siblings_transfer() {
    let (near, gone) = (Rig::new("near", 64, "0", &["gone"]), Rig::new("gone", 64, "0", &[]));
    near.adxl.connect("gone", LONG).unwrap();
    near.strand("gone");
    gone.adxl.finalize();
    assert_eq!(near.vendor.books().events, ["disconnect"]);
}

#[test]
fn disconnect_ends_requests_and_returns_their_credits() {
    let rig = Rig::new("self", 1, "0", &["a"]);
    let requests = [rig.start("a", 5), rig.start("a", 5)];
    rig.adxl.disconnect("a", SHORT).unwrap();
    assert_eq!(requests.map(|request| kind(rig.finish(request))), [Some(ErrorKind::Cancelled); 2]);
    rig.transfer("b", 1, LONG).unwrap();
    rig.adxl.connect("b", LONG).unwrap();
    let books = rig.vendor.books();
    assert_eq!((books.high_water, books.moved.len()), (1, 1));
}

#[test]
fn finalizing_ends_requests_and_reaches_the_vendor_once() {
    let rig = Rig::new("self", 1, "1", &["a"]);
    let request = rig.start("a", 5);
    rig.adxl.finalize();
    rig.adxl.finalize();
    assert_eq!(
        [kind(rig.finish(request)), kind(rig.transfer("b", 1, LONG))],
        [Some(ErrorKind::Cancelled); 2]
    );
    assert_eq!(rig.vendor.books().events, ["finalize"]);
}
