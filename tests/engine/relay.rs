//! Stands between a caller and an engine, and holds back, slows down, damages or cuts off what the caller sends.

use std::io::{Read, Write, copy};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const CONNECTIONS_MAX: usize = 50;
const STEP_BYTES: usize = 4096;

#[derive(Default)]
pub struct Relay {
    /// Holding the lock holds the caller's bytes back, also those of new connections.
    pub gate: Mutex<()>,
    /// After each step.
    pub pause: Mutex<Duration>,
    /// Steps that wait at the gate.
    pub held: AtomicUsize,
    /// How many bytes pass before the one that has a bit flipped.
    pub flip_after: Mutex<Option<usize>>,
    is_closed: AtomicBool,
    callers: Mutex<Vec<TcpStream>>,
}

impl Relay {
    /// Also gives the name to call it by.
    pub fn to(target: &str) -> (Arc<Self>, String) {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), target.to_owned());
        let (relay, name) = (Arc::<Self>::default(), listener.local_addr().unwrap().to_string());
        let shared = relay.clone();
        std::thread::spawn(move || {
            for near in
                listener.incoming().take(CONNECTIONS_MAX).take_while(|_| !shared.is_closed.load(SeqCst))
            {
                let (near, far) = (near.unwrap(), TcpStream::connect(&target).unwrap());
                let [mut from, mut to, kept] = [&far, &near, &near].map(|end| end.try_clone().unwrap());
                shared.callers.lock().unwrap().push(kept);
                std::thread::spawn(move || (copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
                let shared = shared.clone();
                std::thread::spawn(move || shared.pass_on(near, far));
            }
        });
        (relay, name)
    }

    fn pass_on(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut step = [0; STEP_BYTES];
        while let Ok(bytes @ 1..) = from.read(&mut step) {
            self.held.fetch_add(1, SeqCst);
            drop(self.gate.lock());
            self.held.fetch_sub(1, SeqCst);
            let mut flip_after = self.flip_after.lock().unwrap();
            flip_after.filter(|&at| at < bytes).inspect(|&at| step[at] ^= 1);
            *flip_after = flip_after.and_then(|at| at.checked_sub(bytes));
            drop(flip_after);
            if to.write_all(&step[..bytes]).is_err() {
                break;
            }
            let pause = *self.pause.lock().unwrap();
            std::thread::sleep(pause);
        }
        let _ = to.shutdown(Shutdown::Write);
    }

    /// To the caller it looks as if the engine had died. What is held back still goes on.
    pub fn play_dead(&self) {
        self.is_closed.store(true, SeqCst);
        self.callers.lock().unwrap().iter().for_each(|caller| _ = caller.shutdown(Shutdown::Write));
    }
}
