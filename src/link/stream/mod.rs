//! The Weir stream: framed requests and replies over any byte pipe.
//!
//! A connection has one direction of command. The engine that dials is its `initiator`, and the one
//! that accepts is its `target`. It also carries notices, and its end tells that a peer has gone.

mod deferral;
mod expiry;
mod frames;
mod gathering;
mod goodbye;
pub mod greeting;
mod horizon;
pub mod initiator;
mod queueing;
mod replies;
mod requests;
pub mod target;
#[cfg(test)]
mod tests;
