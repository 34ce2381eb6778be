//! A blocking TCP connection whose every step ends by one deadline, however slowly the server works.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use super::limits::CALL_TIME_MAX;
use crate::base::error::{Result, error};
use crate::base::name::Name;
use crate::base::sync::{lock, wait_while};
use crate::base::sys::{self, Socket};

#[derive(Debug)]
pub struct Endpoint {
    name: Name,
    /// Shared by all callers, so that a stuck name server costs one thread.
    lookup: Mutex<Weak<Lookup>>,
}

#[derive(Debug, Default)]
struct Lookup {
    answer: Mutex<Option<Result<Vec<SocketAddr>>>>,
    answered: Condvar,
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
}

impl Endpoint {
    pub fn new(name: Name) -> Self {
        Self { name, lookup: Mutex::default() }
    }

    pub fn connect(&self, deadline: Instant) -> io::Result<Connection> {
        let addresses = self.resolve(deadline)?;
        let mut failure = io::Error::other("its host has no address; check the name");
        for (tried, address) in addresses.iter().enumerate() {
            // A silent address must leave time for the others.
            let share = time_left(deadline)? / (addresses.len() - tried).min(2) as u32;
            match Connection::open(*address, Instant::now() + share) {
                Ok(connection) => return Ok(Connection { deadline, ..connection }),
                Err(why) => failure = why,
            }
        }
        Err(failure)
    }

    fn resolve(&self, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
        let port = self.name.port.unwrap_or_default();
        if let Some(mut address) = self.name.literal() {
            address.set_port(port);
            return Ok(vec![address]);
        }
        let lookup = self.start_lookup(port)?;
        time_left(deadline)?;
        let answer =
            wait_while(&lookup.answered, lock(&lookup.answer), Some(deadline), |answer| answer.is_none());
        let silent =
            || Err(error!(Timeout, "cannot resolve {:?} in time; check the DNS server", self.name.host));
        answer.clone().unwrap_or_else(silent).map_err(io::Error::other)
    }

    /// On a thread, because `getaddrinfo` takes no timeout.
    fn start_lookup(&self, port: u16) -> io::Result<Arc<Lookup>> {
        let mut current = lock(&self.lookup);
        if let Some(lookup) = current.upgrade().filter(|lookup| lock(&lookup.answer).is_none()) {
            return Ok(lookup);
        }
        let lookup = Arc::<Lookup>::default();
        let (host, shared) = (self.name.host.clone(), lookup.clone());
        sys::spawn_thread("weir-store-dns", move || {
            let answer = sys::resolve(&host, port);
            *lock(&shared.answer) = Some(answer);
            shared.answered.notify_all();
        })?;
        *current = Arc::downgrade(&lookup);
        Ok(lookup)
    }
}

#[derive(Debug)]
pub struct Connection {
    socket: Socket,
    pub deadline: Instant,
}

impl Connection {
    fn open(address: SocketAddr, deadline: Instant) -> io::Result<Self> {
        let connection = Self { socket: Socket::connect(address)?, deadline };
        connection.by_deadline(libc::POLLOUT, || connection.socket.check_connected())?;
        connection.socket.set_nodelay().map(|()| connection)
    }

    /// False if the server has closed the connection or sent something unasked.
    pub fn is_quiet(&self) -> bool {
        sys::receive(self.socket.as_raw_fd(), &mut [0]).is_err_and(|why| why.kind() == ErrorKind::WouldBlock)
    }

    fn by_deadline<T>(
        &self,
        events: libc::c_short,
        mut step: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let left = time_left(self.deadline)?;
            match step() {
                Err(why) if why.kind() == ErrorKind::WouldBlock => {
                    _ = sys::is_ready(self.socket.as_raw_fd(), events, left)
                }
                result => return result,
            }
        }
    }
}

impl Read for Connection {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        match self.by_deadline(libc::POLLIN, || sys::receive(self.socket.as_raw_fd(), bytes)) {
            Err(why) if why.kind() == ErrorKind::UnexpectedEof => Ok(0),
            result => result,
        }
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.by_deadline(libc::POLLOUT, || sys::send(self.socket.as_raw_fd(), bytes, None))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether a kept connection could fail this way just because the store has restarted.
pub fn is_hang_up(failure: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(failure.kind(), UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe)
}

/// The cause and the cure.
pub fn explain(failure: &io::Error) -> String {
    match failure.kind() {
        ErrorKind::ConnectionRefused => {
            "nothing listens there; check the address and that the store runs".into()
        }
        ErrorKind::TimedOut => {
            format!("it did not answer within {CALL_TIME_MAX:?}; check the network and that it is not frozen")
        }
        _ if is_hang_up(failure) => "it closed the connection; check the scheme, the port and its log".into(),
        _ if failure.raw_os_error() == Some(libc::EMFILE) => format!("{failure}; raise `ulimit -n`"),
        _ if failure.raw_os_error().is_some() => format!("{failure}; check the address and the network"),
        // Made in these modules, with a cure.
        _ => failure.to_string(),
    }
}
