//! Mooncake's own TCP protocol, for stock peers.
//!
//! Each slice is a request of its own, so that cancelling and unregistering cut in as they do on the
//! Weir stream, and leave the connection whole.

mod exchange;
pub mod initiator;
pub mod target;

/// What a stock target can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Pipelined, with a status for each request.
    V2,
    /// Pipelined. Writes are confirmed by a read behind them.
    V1,
    /// One request on each connection. A write is confirmed by the connection's end.
    V1Once,
}
