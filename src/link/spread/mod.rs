//! Sharing one job among several lanes, whatever carries them. No I/O and no clock.
//!
//! [`split`] makes pieces, each a job of its own. [`soonest`] picks a piece's lane from what the
//! lanes' [`Gauge`]s show, and the piece's [`Ticket`] weighs on that gauge until it has ended.

mod gauge;
mod pieces;

pub use gauge::{Gauge, Outage, Reading, Ticket, drain_times, soonest};
pub use pieces::{Sorting, piece_bytes, split};
