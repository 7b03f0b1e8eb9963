//! The cryptography behind every TLS connection.

use rustls::crypto::{CryptoProvider, ring};

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is the one crypto library we link"
)]
pub(crate) fn crypto() -> CryptoProvider {
    ring::default_provider()
}

/// reqwest and kube both panic without this.
pub(crate) fn install_crypto() {
    // An error only says that it is installed already.
    let _ = crypto().install_default();
}
