//! A conversation in JSON between a command and its other end. It never carries payload.

pub mod process;
pub mod remote;
mod talk;

pub use talk::{Control, parse, unreadable};
