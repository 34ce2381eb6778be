//! The bounds that every client keeps.

use std::time::Duration;

/// For one call to one endpoint, from the name look-up to the last byte. Stock allows the same.
pub const CALL_TIME_MAX: Duration = Duration::from_secs(3);

/// Room for the metadata of an engine with as many regions as it may have.
pub const REPLY_MAX_BYTES: usize = 128 << 20;

/// Connections kept open for each endpoint. Further callers make their own, so nobody queues.
pub const IDLE_CONNECTIONS_MAX: usize = 4;
