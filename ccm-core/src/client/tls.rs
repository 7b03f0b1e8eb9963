//! The cryptography behind every TLS connection, and what to do when a handshake fails.

use rustls::crypto::{CryptoProvider, ring};

use crate::Error;

const KEYS: &str = "use RSA of 2048 bits or more, P-256, P-384 or Ed25519; P-521 is not supported";

/// By words of rustls' errors, which reach us inside several libraries' own, with the type lost.
const REMEDIES: [(&str, &str); 8] = [
    (
        "CaUsedAsEndEntity",
        "the server's certificate is marked as a CA; issue it again with basicConstraints=CA:FALSE",
    ),
    ("UnknownIssuer", "trust the CA that signed the server's certificate"),
    ("not valid for name", "connect by a name that the certificate lists as a subjectAltName"),
    ("UnsupportedCertVersion", "issue the certificate again as X.509 version 3"),
    ("UnsupportedSignatureAlgorithm", KEYS),
    ("failed to parse private key", KEYS),
    (
        "HandshakeFailure",
        "the server must offer TLS 1.2 or 1.3, with ECDHE and AES-GCM or ChaCha20, and a key of \
         RSA, P-256, P-384 or Ed25519; P-521 is not supported",
    ),
    ("InvalidContentType", "this port does not speak TLS; check the URL's port and scheme"),
];

/// Adds the remedy to an error that comes from TLS.
pub(super) fn explain(error: Error) -> Error {
    let text = error.to_string();
    match REMEDIES.iter().find(|(words, _)| text.contains(words)) {
        Some((_, remedy)) => error.remedy(remedy),
        None => error,
    }
}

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
