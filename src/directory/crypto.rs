//! The cryptography under rustls, for peers and for `https://` stores.

use rustls::crypto::CryptoProvider;

pub fn provider() -> CryptoProvider {
    // The successor, aws-lc, is 69 MB of C. What ring lacks is post-quantum key exchange.
    #[allow(deprecated)]
    rustls::crypto::ring::default_provider()
}
