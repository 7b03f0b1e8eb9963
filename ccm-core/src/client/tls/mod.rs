//! The cryptography behind every TLS connection, and what to do when a handshake fails.

mod p521;
mod verifier;

use std::sync::Arc;

use kube::client::RustlsTlsError;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{AlertDescription, CertificateError, ClientConfig, InvalidMessage};

pub(crate) use self::p521::crypto;
pub(super) use self::verifier::Verifier;
use crate::{Error, Result};

const KEYS: &str = "use RSA of 2048 bits or more, P-256, P-384 or Ed25519";

/// Adds the remedy to an error that comes from TLS.
pub(super) fn explain(error: Error) -> Error {
    match remedy_within(&error) {
        Some(remedy) => error.remedy(remedy),
        None => error,
    }
}

fn remedy_within(error: &(dyn std::error::Error + 'static)) -> Option<&'static str> {
    if let Some(error) = error.downcast_ref() {
        return remedy(error);
    }
    if let Some(RustlsTlsError::InvalidPrivateKey(rustls::Error::General(_))) = error.downcast_ref()
    {
        return Some(KEYS);
    }
    // The source of an I/O error is not the error that it wraps, but the source of that one.
    match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => remedy_within(wrapper.get_ref()?),
        None => remedy_within(error.source()?),
    }
}

fn remedy(error: &rustls::Error) -> Option<&'static str> {
    match error {
        rustls::Error::InvalidCertificate(fault) => certificate_remedy(fault),
        rustls::Error::AlertReceived(AlertDescription::HandshakeFailure) => Some(
            "the server must offer TLS 1.2 or 1.3, with ECDHE and AES-GCM or ChaCha20, and a key of \
             RSA, P-256, P-384, P-521 or Ed25519",
        ),
        rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType) => {
            Some("this port does not speak TLS; check the URL's port and scheme")
        }
        _ => None,
    }
}

fn certificate_remedy(fault: &CertificateError) -> Option<&'static str> {
    Some(match fault {
        CertificateError::UnknownIssuer => "trust the CA that signed the server's certificate",
        CertificateError::NotValidForNameContext { .. } => {
            "connect by a name that the certificate lists as a subjectAltName"
        }
        CertificateError::UnsupportedSignatureAlgorithmContext { .. }
        | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => KEYS,
        CertificateError::Other(other) => match other.0.downcast_ref()? {
            webpki::Error::CaUsedAsEndEntity => {
                "the server's certificate is marked as a CA, so trust that very certificate"
            }
            webpki::Error::UnsupportedCertVersion => {
                "issue the certificate again as X.509 version 3"
            }
            _ => return None,
        },
        _ => return None,
    })
}

/// The certificates in a PEM text, of which there must be one at least. The parser's own error is
/// dropped, since it quotes its input, which may be a private key.
pub(crate) fn parse_chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let chain = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty());
    chain.ok_or_else(|| Error::invalid("expected certificates in PEM format"))
}

/// For a client that has no certificate of its own, and trusts the system's authorities and `more`.
pub(super) fn client_config(more: Vec<CertificateDer<'static>>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(crypto().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(Error::from_source)?;
    let verifier = Arc::new(Verifier::of_system(more));
    let mut config =
        builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config)
}

/// reqwest and kube both panic without this.
pub(crate) fn install_crypto() {
    // An error only says that it is installed already.
    let _ = crypto().install_default();
}
