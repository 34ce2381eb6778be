//! The byte by which a target tells a caller that left from one that died.
//!
//! It is less than a header, so a target that does not know it just sees the connection end.

use crate::link::pipe::channel::Channel;

const GOODBYE: u8 = 5;

/// Just before the connection is closed. Inside a frame the byte would land as payload, so there it is left out.
pub fn say(channel: &mut Channel) {
    if channel.is_flushed() {
        channel.heads.push(GOODBYE);
        let _ = channel.flush();
    }
}

/// Once the connection has ended between two frames.
pub fn was_said(channel: &mut Channel) -> bool {
    channel.peek(1) == Ok(Some(&[GOODBYE]))
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::base::counters::Counters;
    use crate::base::sys::Socket;
    use crate::link::tcp::TcpPipe;
    use crate::link::wake_ups::WakeUps;
    use crate::memory::Staging;

    #[test]
    fn it_is_said_only_between_frames() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let wake_ups = WakeUps::new(Staging::new(2 << 20, &Counters::default())).unwrap();
        for (unsent, expected) in [(&[][..], &[GOODBYE][..]), (&[2, 0], &[])] {
            let socket = Socket::new(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
            let mut channel =
                Channel::new(Box::new(TcpPipe::new(socket).unwrap()), wake_ups.staging_handle(0));
            channel.heads.extend(unsent);
            say(&mut channel);
            drop(channel);
            let mut received = Vec::new();
            listener.accept().unwrap().0.read_to_end(&mut received).unwrap();
            assert_eq!(received, expected);
        }
    }
}
