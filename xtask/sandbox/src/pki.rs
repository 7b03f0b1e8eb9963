//! A throwaway certificate authority, and a server certificate for loopback.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

/// All in PEM.
pub(crate) struct Pki {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Pki {
    pub fn new() -> Result<Self> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "sandbox authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        // Pods reach an API server at the last of these.
        let names = ["127.0.0.1", "localhost", "10.96.0.1"].map(str::to_owned);
        let certificate = CertificateParams::new(names)?.signed_by(&key, &authority)?;
        Ok(Self { ca: authority.pem(), certificate: certificate.pem(), key: key.serialize_pem() })
    }

    /// A certificate for a server in memory, whose clients read one and never see a handshake.
    pub fn unused_authority() -> Result<String> {
        static AUTHORITY: OnceLock<String> = OnceLock::new();
        if let Some(authority) = AUTHORITY.get() {
            return Ok(authority.clone());
        }
        let authority = Self::new()?.ca;
        Ok(AUTHORITY.get_or_init(|| authority).clone())
    }

    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let builder = rustls::ServerConfig::builder_with_provider(crypto().into());
        let config =
            builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(
                vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?],
                PrivateKeyDer::from_pem_slice(self.key.as_bytes())?,
            )?;
        Ok(Arc::new(config).into())
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, which loopback does not need"
)]
fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Gives `rustls` its algorithms, without which `reqwest` builds no client.
pub fn install_crypto() {
    // Fails only when a provider is installed already.
    crypto().install_default().ok();
}

/// A client for loopback servers, which ignores the environment's proxies.
pub fn http_client() -> Result<reqwest::Client> {
    client_trusting(None)
}

pub(crate) fn client_trusting(ca_pem: Option<&str>) -> Result<reqwest::Client> {
    install_crypto();
    let roots = ca_pem.map(|pem| reqwest::Certificate::from_pem(pem.as_bytes())).transpose()?;
    Ok(reqwest::Client::builder().no_proxy().tls_certs_only(roots).build()?)
}
