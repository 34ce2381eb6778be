//! Read-only memory, for the callers that the C suite has none of.

use std::io::{Read, Write};
use std::net::TcpStream;

use weir::internal::memory::RegionSpec;
use weir::internal::wire::Op;
use weir::internal::wire::mooncake_tcp::{ACCEPTED, REFUSED, Request};

use super::access::data_port;
use super::tcp;

#[test]
fn a_stock_caller_may_read_constants_and_not_write_them() {
    static CONSTANTS: [u8; 4] = *b"weir";
    let (target, address) = (tcp(vec![0]), CONSTANTS.as_ptr() as u64);
    // SAFETY: it is mapped for good, and read-only.
    unsafe { target.engine.registrar.register(vec![RegionSpec::host(address, 4, "cpu:0", true)]) }.unwrap();
    let mut socket = TcpStream::connect(("127.0.0.1", data_port(&target))).unwrap();
    let request = |op| Request { length: 4, address, op, with_status: true }.encode();
    socket.write_all(&[&request(Op::Read)[..], &request(Op::Write), b"WEIR"].concat()).unwrap();
    let mut answers = [0; 20];
    socket.read_exact(&mut answers).unwrap();
    assert_eq!(answers[..], [&ACCEPTED[..], b"weir", &REFUSED].concat());
}
