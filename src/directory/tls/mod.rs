//! TLS 1.3 between engines that hold one key. Each side proves it with a key pair that is derived from it.

mod credentials;
mod handshake;
mod keyring;

pub use credentials::Venue;
pub use handshake::{accept, connect};
pub use keyring::Keyring;
