//! Errors, settings, counters and system calls.

pub mod error;
