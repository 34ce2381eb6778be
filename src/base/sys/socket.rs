//! Sockets: never blocking, never raising SIGPIPE, and closed on exec.

use std::io;
use std::mem::zeroed;
use std::net::{Shutdown, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use socket2::{Domain, SockAddr, SockRef, TcpKeepalive, Type};

use super::errno::{check, uninterrupted};
use super::fork;
use super::opening::{open_unshared, opening};

/// The most buffers that one `sendmsg` or `recvmsg` takes.
pub const VECTORS_MAX: usize = 1024;

pub fn vector(address: *const u8, length: usize) -> libc::iovec {
    libc::iovec { iov_base: address.cast_mut().cast(), iov_len: length }
}

/// Room for one fd's control message, aligned as `cmsghdr` needs.
type Ancillary = [u64; 3];

fn message(vectors: &[libc::iovec], ancillary: Option<&mut Ancillary>) -> libc::msghdr {
    // SAFETY: all zeros is an empty message.
    let mut message: libc::msghdr = unsafe { zeroed() };
    message.msg_iov = vectors.as_ptr().cast_mut();
    message.msg_iovlen = vectors.len().min(VECTORS_MAX) as _;
    if let Some(ancillary) = ancillary {
        message.msg_control = ancillary.as_mut_ptr().cast();
        message.msg_controllen = size_of::<Ancillary>() as _;
    }
    message
}

/// Sends what fits without blocking, and `passing` along with it.
///
/// # Safety
/// Every vector is readable.
pub unsafe fn send_vectored(
    socket: RawFd,
    vectors: &[libc::iovec],
    passing: Option<RawFd>,
) -> io::Result<usize> {
    let mut ancillary = Ancillary::default();
    let message = message(vectors, passing.map(|_| &mut ancillary));
    if let Some(fd) = passing {
        // SAFETY: `ancillary` has room for this header and one fd.
        unsafe {
            let header = libc::CMSG_FIRSTHDR(&message);
            (*header).cmsg_level = libc::SOL_SOCKET;
            (*header).cmsg_type = libc::SCM_RIGHTS;
            (*header).cmsg_len = libc::CMSG_LEN(size_of::<RawFd>() as u32) as _;
            libc::CMSG_DATA(header).cast::<RawFd>().write(fd);
        }
    }
    // SAFETY: the caller vouches for the vectors.
    uninterrupted(|| unsafe { libc::sendmsg(socket, &message, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT) })
}

pub fn send(socket: RawFd, bytes: &[u8], passing: Option<RawFd>) -> io::Result<usize> {
    // SAFETY: the one vector is `bytes`.
    unsafe { send_vectored(socket, &[vector(bytes.as_ptr(), bytes.len())], passing) }
}

/// # Safety
/// Every vector of `message` is writable.
unsafe fn receive_message(socket: RawFd, message: &mut libc::msghdr) -> io::Result<usize> {
    // SAFETY: the caller vouches for the vectors.
    match uninterrupted(|| unsafe {
        libc::recvmsg(socket, message, libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC)
    })? {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection")),
        count => Ok(count),
    }
}

/// Takes what has arrived without blocking. The end of the stream is an error.
///
/// # Safety
/// Every vector is writable.
pub unsafe fn receive_vectored(socket: RawFd, vectors: &[libc::iovec]) -> io::Result<usize> {
    // SAFETY: the caller's contract.
    unsafe { receive_message(socket, &mut message(vectors, None)) }
}

pub fn receive(socket: RawFd, bytes: &mut [u8]) -> io::Result<usize> {
    // SAFETY: the one vector is `bytes`.
    unsafe { receive_vectored(socket, &[vector(bytes.as_mut_ptr(), bytes.len())]) }
}

/// Receives one byte and the fd that came with it, if any.
pub fn receive_passed(socket: RawFd) -> io::Result<Option<OwnedFd>> {
    opening(|| receive_with_fd(socket, &mut [0])).map(|(_, fd)| fd)
}

/// As `receive`, with the fd that came along, if any. It stops after the bytes that have one.
pub fn receive_with_fd(socket: RawFd, bytes: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut ancillary = Ancillary::default();
    let vectors = [vector(bytes.as_mut_ptr(), bytes.len())];
    let mut message = message(&vectors, Some(&mut ancillary));
    // SAFETY: the one vector is `bytes`. The kernel wrote the control message, and each fd
    // in it is new and ours. Padding leaves room for a second one, which is closed here.
    unsafe {
        let received = receive_message(socket, &mut message)?;
        let header = libc::CMSG_FIRSTHDR(&message);
        if header.is_null()
            || ((*header).cmsg_level, (*header).cmsg_type) != (libc::SOL_SOCKET, libc::SCM_RIGHTS)
        {
            return Ok((received, None));
        }
        let count = ((*header).cmsg_len as usize - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>();
        let fds = libc::CMSG_DATA(header).cast::<RawFd>();
        let mut passed: Vec<OwnedFd> = (0..count).map(|n| OwnedFd::from_raw_fd(fds.add(n).read())).collect();
        Ok((received, passed.pop()))
    }
}

fn with_options<T>(socket: RawFd, call: impl FnOnce(SockRef<'_>) -> T) -> T {
    // SAFETY: the caller keeps its socket open. With a wrong number the call would only fail.
    call(SockRef::from(&unsafe { BorrowedFd::borrow_raw(socket) }))
}

/// Ends a TCP connection whose other host has taken nothing for three times `timeout`: one that
/// vanishes sends no FIN. On a listener, it holds for the connections that are accepted.
pub fn end_when_silent(socket: RawFd, timeout: Duration) -> io::Result<()> {
    let idle_seconds = timeout.as_secs().clamp(1, 30);
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(idle_seconds))
        .with_interval(Duration::from_secs((idle_seconds / 3).max(1)));
    // Probes go only while nothing is being sent. This limit covers retransmissions too.
    let limit = timeout.saturating_mul(3).min(Duration::from_millis(libc::c_int::MAX as u64));
    with_options(socket, |socket| {
        socket.set_tcp_keepalive(&probes)?;
        socket.set_tcp_user_timeout(Some(limit))
    })
}

/// Closing then leaves no local port waiting. Only for a connection with nothing left to deliver.
pub fn reset_on_close(socket: RawFd) {
    let _ = with_options(socket, |socket| socket.set_linger(Some(Duration::ZERO)));
}

pub fn finish_sending(socket: RawFd) {
    let _ = with_options(socket, |socket| socket.shutdown(Shutdown::Write));
}

/// The shortest that a TCP connection has seen. `None` if the kernel does not tell.
pub fn least_round_trip(socket: RawFd) -> Option<std::time::Duration> {
    // SAFETY: all zeros is a valid value, and the kernel writes no more than `length` bytes of it.
    let info = unsafe {
        let (mut info, mut length) =
            (zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as libc::socklen_t);
        check(libc::getsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut length,
        ))
        .ok()?;
        info
    };
    (info.tcpi_min_rtt != u32::MAX).then(|| std::time::Duration::from_micros(info.tcpi_min_rtt.into()))
}

/// What a TCP socket has sent, or holds, that the peer has not acknowledged. A FIN counts as one.
pub fn unacknowledged_bytes(socket: RawFd) -> io::Result<libc::c_int> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one int.
    check(unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut bytes) }).map(|_| bytes)
}

/// `None` for any other family.
///
/// # Safety
/// `address` is null, or has the type that its family says.
pub(super) unsafe fn internet_address(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's contract.
    unsafe {
        match libc::c_int::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let v4 = &*address.cast::<libc::sockaddr_in>();
                Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = &*address.cast::<libc::sockaddr_in6>();
                Some(
                    SocketAddrV6::new(
                        v6.sin6_addr.s6_addr.into(),
                        u16::from_be(v6.sin6_port),
                        0,
                        v6.sin6_scope_id,
                    )
                    .into(),
                )
            }
            _ => None,
        }
    }
}

/// A socket that ends when it is dropped or its process dies, even if that process has forked.
#[derive(Debug)]
pub struct Socket(socket2::Socket);

fn abstract_address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

/// The two ends of a connection number their interfaces differently.
fn without_zone(address: SockAddr) -> Option<SocketAddr> {
    address.as_socket().map(|address| SocketAddr::new(address.ip(), address.port()))
}

impl Socket {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        let socket = socket.into();
        fork::close_in_children(socket.as_raw_fd());
        Self(socket.into())
    }

    fn open(domain: Domain) -> io::Result<Self> {
        open_unshared(|| socket2::Socket::new(domain, Type::STREAM.nonblocking(), None))
            .map(|fd| Self(fd.into()))
    }

    fn listen_on(self, address: &SockAddr) -> io::Result<Self> {
        self.0.bind(address)?;
        // The kernel lowers the backlog to its own limit.
        self.0.listen(libc::c_int::MAX).map(|()| self)
    }

    /// Can be bound again at once after a restart. On `::` it takes IPv4 too, whatever the system's default.
    pub fn listen(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open(Domain::for_address(address))?;
        socket.0.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.0.set_only_v6(false)?;
        }
        socket.listen_on(&address.into())
    }

    /// An abstract Unix address leaves no file behind, and is seen only in this network namespace.
    pub fn listen_abstract(name: &str) -> io::Result<Self> {
        Self::open(Domain::UNIX)?.listen_on(&abstract_address(name)?)
    }

    pub fn connect_abstract(name: &str) -> io::Result<Self> {
        let socket = Self::open(Domain::UNIX)?;
        socket.0.connect(&abstract_address(name)?).map(|()| socket)
    }

    pub(super) fn listen_file(path: &Path) -> io::Result<Self> {
        let socket = Self::open(Domain::UNIX)?;
        let _ = socket.allow_passing(false);
        socket.listen_on(&SockAddr::unix(path)?)
    }

    /// Two joined Unix sockets that keep messages apart. The second is to be passed to another process.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let pair = || socket2::Socket::pair(Domain::UNIX, Type::SEQPACKET.nonblocking(), None);
        opening(|| pair().map(|(ours, theirs)| (Self::new(ours), theirs.into())))
    }

    /// Whoever waits to receive finds the end.
    pub fn finish_receiving(&self) {
        let _ = self.0.shutdown(Shutdown::Read);
    }

    /// Whether fds can be sent to this Unix socket, or to a listener's later connections.
    /// Before Linux 6.16 it fails, and they always can.
    pub fn allow_passing(&self, is_allowed: bool) -> io::Result<()> {
        const SO_PASSRIGHTS: libc::c_int = 83;
        let (value, length) = (libc::c_int::from(is_allowed), size_of::<libc::c_int>() as libc::socklen_t);
        // SAFETY: the kernel reads `length` bytes of `value`.
        check(unsafe {
            libc::setsockopt(
                self.as_raw_fd(),
                libc::SOL_SOCKET,
                SO_PASSRIGHTS,
                (&raw const value).cast(),
                length,
            )
        })
        .map(drop)
    }

    pub(super) fn connect_file(path: &Path) -> io::Result<Self> {
        let socket = Self::open(Domain::UNIX)?;
        socket.0.connect(&SockAddr::unix(path)?).map(|()| socket)
    }

    /// Whether this process listens at the other end, on a socket that it has bound to `path`.
    pub(super) fn is_to_own_listener(&self, path: &Path) -> io::Result<bool> {
        Ok(getsockopt(self, sockopt::PeerCredentials)?.pid() as u32 == std::process::id()
            && self.0.peer_addr()?.as_pathname() == Some(path))
    }

    /// Only begins the connection; `check_connected` tells how it went.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open(Domain::for_address(address))?;
        match socket.0.connect(&address.into()) {
            Err(failure) if failure.raw_os_error() != Some(libc::EINPROGRESS) => Err(failure),
            _ => Ok(socket),
        }
    }

    /// `WouldBlock` while the connection is being made.
    pub fn check_connected(&self) -> io::Result<()> {
        match (self.0.take_error()?, self.0.peer_addr()) {
            (Some(failure), _) => Err(failure),
            (None, Err(failure)) if failure.kind() == io::ErrorKind::NotConnected => {
                Err(io::ErrorKind::WouldBlock.into())
            }
            (None, result) => result.map(drop),
        }
    }

    pub fn set_nodelay(&self) -> io::Result<()> {
        self.0.set_tcp_nodelay(true)
    }

    /// `None` for a Unix socket.
    pub fn own_address(&self) -> io::Result<Option<SocketAddr>> {
        self.0.local_addr().map(without_zone)
    }

    /// `None` for a Unix socket.
    pub fn peer_address(&self) -> io::Result<Option<SocketAddr>> {
        self.0.peer_addr().map(without_zone)
    }

    /// Of the process that made a connection to a Unix socket.
    pub fn peer_user(&self) -> io::Result<u32> {
        Ok(getsockopt(self, sockopt::PeerCredentials)?.uid())
    }

    pub fn accept(&self) -> io::Result<Self> {
        let accept = || Ok(self.0.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?.0);
        open_unshared(accept).map(|fd| Self(fd.into()))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // First, so that a child that is forked now can keep only a socket that has ended.
        let _ = self.0.shutdown(Shutdown::Both);
        fork::forget(self.as_raw_fd());
    }
}
