//! Mooncake's TCP data protocol. Version 2 adds a status to each request; both use one header.

use super::Op;

pub const VERSION: u32 = 2;
pub const REQUEST_BYTES: usize = 24;
pub const ACCEPTED: [u8; 8] = *b"\0\0\0\0VTCM";
/// The target closes the connection after it.
pub const REFUSED: [u8; 8] = *b"\x01\0\0\0VTCM";

const WRITE: u8 = 0x01;
const WITH_STATUS: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub length: u64,
    pub address: u64,
    pub op: Op,
    /// Version 2.
    pub with_status: bool,
}

impl Request {
    pub fn encode(&self) -> [u8; REQUEST_BYTES] {
        let mut bytes = [0; REQUEST_BYTES];
        bytes[..8].copy_from_slice(&self.length.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.address.to_le_bytes());
        bytes[16] = u8::from(self.op == Op::Write) * WRITE + u8::from(self.with_status) * WITH_STATUS;
        bytes
    }

    /// `None` for an unknown opcode. The padding is ignored: old releases send garbage in it.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (length, rest) = bytes.split_first_chunk()?;
        let (address, &[opcode, ..]) = rest.split_first_chunk()? else { return None };
        let op = *[Op::Read, Op::Write].get(usize::from(opcode & !WITH_STATUS))?;
        Some(Self {
            length: u64::from_le_bytes(*length),
            address: u64::from_le_bytes(*address),
            op,
            with_status: opcode & WITH_STATUS != 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_size_address_opcode() {
        let request = Request { length: 0x0102, address: 0x0304, op: Op::Write, with_status: true };
        let mut bytes = request.encode();
        assert_eq!(bytes, [2, 1, 0, 0, 0, 0, 0, 0, 4, 3, 0, 0, 0, 0, 0, 0, 0x81, 0, 0, 0, 0, 0, 0, 0]);
        bytes[17..].fill(0xaa);
        assert_eq!(Request::decode(&bytes), Some(request));
        bytes[16] = 2;
        assert_eq!(Request::decode(&bytes), None);
        assert_eq!(u64::from_le_bytes(REFUSED), 0x4d43_5456_0000_0001);
    }
}
