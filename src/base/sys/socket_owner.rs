//! Which user has the other end of a connection within this host.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Protocol, Type};

use super::opening::open;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    User(u32),
    /// Its process has closed it, and the kernel then forgets whose it was.
    Closed,
}

impl Owner {
    /// The kernel shows a closed socket as root's.
    fn of(user: u32, inode: u64) -> Self {
        if user == 0 && inode == 0 { Self::Closed } else { Self::User(user) }
    }
}

/// Inside a user namespace, the kernel shows every user from outside it as `nobody`.
pub fn may_be_any_user(user: u32) -> bool {
    let maps_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    user == 65534 && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !maps_all(map))
}

/// Of the TCP socket in this network namespace that is connected `from` one address `to` another, if there is one.
pub fn tcp_socket_owner(from: SocketAddr, to: SocketAddr) -> io::Result<Option<Owner>> {
    let [from, to] = [from, to].map(canonical);
    // sock_diag takes microseconds, and the table milliseconds. But sandboxes and some kernels have only the table.
    ask_sock_diag(from, to).map(Some).or_else(|_| search_tables(from, to))
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// The layouts are those of sock_diag(7): `nlmsghdr`, then `inet_diag_req_v2` or `inet_diag_msg`.
fn ask_sock_diag(from: SocketAddr, to: SocketAddr) -> io::Result<Owner> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    };
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
    let family = if from.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let (any_state, any_interface, no_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
    let request = [
        &72u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &any_state,
        &ports,
        &padded(from),
        &padded(to),
        &any_interface,
        &no_cookie,
    ];
    let (domain, protocol) = (Domain::from(libc::AF_NETLINK), Protocol::from(libc::NETLINK_SOCK_DIAG));
    let mut kernel = socket2::Socket::from(open(|| {
        socket2::Socket::new(domain, Type::DGRAM.nonblocking(), Some(protocol))
    })?);
    // The kernel answers before the call returns.
    kernel.send(&request.concat())?;
    let mut reply = [0; 88];
    let is_whole =
        kernel.read(&mut reply)? == reply.len() && reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
    // For a connection that it does not have, the kernel gives whoever listens on `from`.
    if !is_whole || reply[20..24] != ports {
        return Err(io::ErrorKind::NotFound.into());
    }
    let word = |at: usize| u32::from_ne_bytes(*reply[at..].first_chunk().expect("it is inside the reply"));
    Ok(Owner::of(word(80), word(84).into()))
}

fn search_tables(from: SocketAddr, to: SocketAddr) -> io::Result<Option<Owner>> {
    // A table that changes while it is read can skip a row, so each is read twice.
    for table in ["tcp", "tcp6", "tcp", "tcp6"] {
        let rows = match open(|| std::fs::File::open(format!("/proc/net/{table}"))) {
            Err(failure) if failure.kind() == io::ErrorKind::NotFound => continue,
            file => io::read_to_string(std::fs::File::from(file?))?,
        };
        let owner = |row: &str| match Vec::from_iter(row.split_whitespace())[..] {
            [_, near, far, _, _, _, _, user, _, inode, ..]
                if (address(near)?, address(far)?) == (from, to) =>
            {
                Some(Owner::of(user.parse().ok()?, inode.parse().ok()?))
            }
            _ => None,
        };
        if let Some(owner) = rows.lines().find_map(owner) {
            return Ok(Some(owner));
        }
    }
    Ok(None)
}

/// The table prints an address as 32-bit words in this machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let word = |at: usize| Some(u32::from_str_radix(host.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let host = match host.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(<[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].concat()).ok()?),
    };
    Some(canonical(SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?)))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_ways_find_the_caller_and_neither_takes_a_listener_or_a_closed_socket_for_it() {
        let own = Some(Owner::User(nix::unistd::geteuid().as_raw()));
        for (listening, dialled) in
            [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")]
        {
            let listener = TcpListener::bind((listening, 0)).unwrap();
            let to = listener.local_addr().unwrap();
            let caller = TcpStream::connect((dialled, to.port())).unwrap();
            let (mut accepted, from) = listener.accept().unwrap();
            let both = |from, to| [ask_sock_diag(from, to).ok(), search_tables(from, to).unwrap()];
            assert_eq!(both(from, to), [own; 2]);
            assert_eq!(both(to, SocketAddr::new(to.ip(), 1)), [None; 2]);
            drop(caller);
            assert_eq!(accepted.read(&mut [0]).unwrap(), 0);
            // Some kernels remember the user until the connection has only a timer left.
            let is_closed = || both(from, to) == [Some(Owner::Closed); 2];
            assert!(
                (0..100).any(|_| (std::thread::sleep(std::time::Duration::from_millis(10)), is_closed()).1)
            );
        }
    }
}
