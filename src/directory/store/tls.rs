//! Which certificates an `https://` store may show.

use std::io;
use std::sync::Arc;

use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::directory::crypto;

/// Trusts `SSL_CERT_FILE` and `SSL_CERT_DIR` if either is set, and else the system's roots.
pub fn config() -> Result<TlsConfig, String> {
    let found = rustls_native_certs::load_native_certs();
    if found.certs.is_empty() {
        let why = found.errors.first().map(|why| format!(" ({why})")).unwrap_or_default();
        return Err(format!(
            "no root certificate was found{why}; install ca-certificates or set SSL_CERT_FILE"
        ));
    }
    let roots = found.certs.iter().map(|root| Certificate::from_der(root).to_owned());
    Ok(TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots.collect())))
        .unversioned_rustls_crypto_provider(Arc::new(crypto::provider()))
        .build())
}

/// The cause and the cure, if `failure` came from TLS.
pub fn explain(failure: &io::Error) -> Option<String> {
    Some(match failure.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(why) => format!(
            "its certificate was refused ({why}); use a host name that it lists, and put its authority in SSL_CERT_FILE"
        ),
        why => format!("TLS failed ({why}); check that the port serves https://"),
    })
}
