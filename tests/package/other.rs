//! Another project's Rust archive, with its own standard library and unwinder hooks.

#[unsafe(no_mangle)]
pub extern "C" fn other_catches_a_panic() -> bool {
    std::panic::catch_unwind(|| panic!("on purpose")).is_err()
}
