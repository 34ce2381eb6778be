//! Links as Mooncake's Rust crate does: the engine and its helpers as static libraries.

use std::ffi::{c_char, c_int, c_void};

#[link(name = "transfer_engine", kind = "static")]
#[link(name = "base", kind = "static")]
#[link(name = "mooncake_common", kind = "static")]
#[link(name = "asio")]
unsafe extern "C" {
    fn createTransferEngine(
        store: *const c_char,
        name: *const c_char,
        host: *const c_char,
        port: u64,
        discover: c_int,
    ) -> *mut c_void;
    fn destroyTransferEngine(engine: *mut c_void);
}

fn main() {
    // SAFETY: the strings end in NUL, and the engine is destroyed once.
    unsafe {
        let engine =
            createTransferEngine(c"P2PHANDSHAKE".as_ptr(), c"127.0.0.1".as_ptr(), c"".as_ptr(), 0, 1);
        assert!(!engine.is_null());
        destroyTransferEngine(engine);
    }
}
