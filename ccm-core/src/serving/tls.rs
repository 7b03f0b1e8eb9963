//! The TLS handshake: versions, cipher suites, the current certificate, and asking for the client's.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::version::{TLS12, TLS13};
use rustls::{
    DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme, SupportedCipherSuite,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::certificate::{self, Certificate, Files};
use super::reloaded::Reloaded;
use crate::client::crypto;
use crate::{Error, Flags, Result};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const CERTIFICATE_MAX_AGE: Duration = Duration::from_secs(1);

pub(super) struct Tls {
    config: ServerConfig,
    files: Option<Files>,
    certificate: Reloaded<Certificate>,
}

impl Tls {
    pub(super) fn new(flags: &Flags, address: IpAddr, ask_for_certificate: bool) -> Result<Self> {
        let (certificate, files) = certificate::open(flags, address)?;
        let cipher_suites = suites(flags.list("tls-cipher-suites"));
        let provider = CryptoProvider { cipher_suites, ..crypto() };
        let algorithms = provider.signature_verification_algorithms;
        let only_tls13 = flags.text("tls-min-version") == "VersionTLS13";
        let versions: &[_] = if only_tls13 { &[&TLS13] } else { &[&TLS13, &TLS12] };
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(versions)
            .map_err(|error| {
                Error::invalid(format!("--tls-min-version and --tls-cipher-suites: {error}"))
                    .with_source(error)
            })?
            .with_client_cert_verifier(Arc::new(ProofOfKey { algorithms, ask_for_certificate }))
            .with_cert_resolver(certificate.clone());
        if !flags.boolean("disable-http2-serving") {
            config.alpn_protocols.push(b"h2".into());
        }
        config.alpn_protocols.push(b"http/1.1".into());
        // Probes and scrapers never resume a session, so remembering theirs would only cost memory.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self { config, files, certificate: Reloaded::new(certificate, CERTIFICATE_MAX_AGE) })
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> std::io::Result<TlsStream<TcpStream>> {
        let mut config = self.config.clone();
        if let Some(files) = &self.files {
            config.cert_resolver = self.certificate.get(async { files.read() }).await;
        }
        tokio::time::timeout(HANDSHAKE_DEADLINE, TlsAcceptor::from(Arc::new(config)).accept(stream))
            .await?
    }
}

/// As in Go, the list narrows TLS 1.2 only.
fn suites(names: &[String]) -> Vec<SupportedCipherSuite> {
    let mut suites = crypto().cipher_suites;
    for name in names.iter().filter(|name| !suites.iter().any(|suite| is_named(suite, name))) {
        tracing::warn!("--tls-cipher-suites: not available, so not offered: {name}");
    }
    let is_wanted = |suite: &_| names.is_empty() || names.iter().any(|name| is_named(suite, name));
    suites.retain(|suite| suite.tls13().is_some() || is_wanted(suite));
    suites
}

fn is_named(suite: &SupportedCipherSuite, go_name: &str) -> bool {
    let name = suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
    // Go's older names for the ChaCha20 suites leave out the hash.
    name == go_name
        || (go_name.ends_with("POLY1305") && name.strip_suffix("_SHA256") == Some(go_name))
}

/// Checks only that a client holds the key of the certificate it sends. Whether that certificate is to be trusted is
/// decided for each request, by the `authentication` module, so that a bad one gets a 401 and a new CA applies at once.
#[derive(Debug)]
struct ProofOfKey {
    algorithms: WebPkiSupportedAlgorithms,
    ask_for_certificate: bool,
}

impl ClientCertVerifier for ProofOfKey {
    fn offer_client_auth(&self) -> bool {
        self.ask_for_certificate
    }

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rustls::CipherSuite;

    use super::*;

    fn tls12_suites(names: &[&str]) -> Vec<CipherSuite> {
        let suites = suites(&names.iter().map(ToString::to_string).collect::<Vec<_>>());
        assert_eq!(suites.iter().filter(|suite| suite.tls13().is_some()).count(), 3);
        suites
            .iter()
            .filter(|suite| suite.tls13().is_none())
            .map(SupportedCipherSuite::suite)
            .collect()
    }

    #[test]
    fn go_names_select_among_the_tls12_suites() {
        assert_eq!(tls12_suites(&[]).len(), 6);
        assert_eq!(tls12_suites(&["TLS_AES_128_GCM_SHA256", "TLS_RSA_WITH_AES_128_CBC_SHA"]), []);
        assert_eq!(
            tls12_suites(&[
                "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
                "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
            ]),
            [
                CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
                CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256
            ]
        );
    }
}
