//! The C faces: convert, call the engine, map the error.
//!
//! cbindgen makes `transfer_engine_c.h` from `mooncake`, and `weir.h` from `weir`, each with its
//! namesake in `types`. Their doc comments are written for C readers.
//!
//! # Safety
//! One contract covers every function, and both headers state it: a pointer is NULL or valid for
//! what its type and count say, and a string ends in NUL. Handles need no trust, as they are checked.

#![allow(non_camel_case_types, non_snake_case, clippy::missing_safety_doc)]

mod arena;
mod arguments;
pub mod boundary;
pub mod codes;
pub mod handles;
pub mod mooncake;
mod polled;
mod signals;
mod types;
pub mod weir;
