//! Reading frames, at either end.

use crate::base::error::Result;
use crate::link::pipe::channel::Channel;
use crate::wire::stream::{HEADER_BYTES, Header};

/// The next frame's header and body, once both are here. Its payload must then go to `incoming`.
pub fn next_frame(channel: &mut Channel) -> Result<Option<(Header, &[u8])>> {
    let Some(header) = channel.peek(HEADER_BYTES)?.and_then(<[u8]>::first_chunk) else { return Ok(None) };
    let header = Header::decode(header)?;
    Ok(channel.take(HEADER_BYTES + header.body_bytes)?.map(|frame| (header, &frame[HEADER_BYTES..])))
}
