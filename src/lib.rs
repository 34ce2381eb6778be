//! Weir moves KV cache between the processes and hosts of an LLM serving cluster.
//!
//! Each module imports only those below it in this list: `tool`, `ffi`, `adxl`, `engine`, `peer`, `link`,
//! `directory`, `flow`, `memory`, `wire`, `base`. The stable interface is the C one, in `ffi`.
//! Rust code outside the crate sees only `internal`.

// Without the command, what only it uses is left over.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod adxl;
mod base;
mod directory;
mod engine;
mod ffi;
mod flow;
#[doc(hidden)]
#[rustfmt::skip]
pub mod internal;
mod link;
mod memory;
mod peer;
#[cfg(test)]
mod sim;
#[cfg(feature = "cli")]
mod tool;
mod wire;
