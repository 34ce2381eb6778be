//! The peer's end of a loopback connection.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::time::Instant;

use weir::internal::base::settings::Settings;
use weir::internal::base::sys::{self, Socket};
use weir::internal::link::machine::{Pace, StateMachine};

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings::from_source(&|_| None).unwrap());

thread_local! {
    static LISTENER: TcpListener = TcpListener::bind("127.0.0.1:0").unwrap();
}

pub struct Peer {
    stream: TcpStream,
    pub heard: Vec<u8>,
}

pub fn address() -> SocketAddr {
    LISTENER.with(|listener| listener.local_addr().unwrap())
}

/// Takes turns until nothing moves.
pub fn settle(machine: &mut impl StateMachine) {
    let moves = (0..10_000).take_while(|_| machine.turn(Instant::now()) == Pace::Moved).count();
    assert!(moves < 10_000, "a bounded input keeps it busy without end");
}

impl Peer {
    pub fn accept() -> Self {
        let stream = LISTENER.with(|listener| listener.accept().unwrap().0);
        stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true)).unwrap();
        // Millions of connections must leave no port waiting.
        sys::reset_on_close(stream.as_raw_fd());
        Self { stream, heard: Vec::new() }
    }

    /// Gives Weir's end too.
    pub fn connect() -> (Self, Socket) {
        let ours = TcpStream::connect(address()).unwrap();
        sys::reset_on_close(ours.as_raw_fd());
        (Self::accept(), Socket::new(ours))
    }

    /// Sends `bytes` in `pieces` parts, so that frames arrive cut, and calls `between` after each.
    pub fn say(&mut self, bytes: &[u8], pieces: usize, mut between: impl FnMut()) {
        for piece in bytes.chunks(bytes.len().div_ceil(pieces).max(1)) {
            // Weir may have hung up, which is a fair answer.
            let _ = self.stream.write_all(piece);
            between();
            let _ = self.stream.read_to_end(&mut self.heard);
        }
    }
}
