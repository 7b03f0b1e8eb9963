//! Decides whether a server's certificate is trusted, as Go does.
//!
//! rustls refuses a certificate that is marked as an authority, which is what `openssl req -x509`
//! makes. Go takes any certificate that is itself among the trusted ones.

use std::borrow::Cow;
use std::path::PathBuf;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::p521::ALGORITHMS;

#[derive(Debug)]
pub(in crate::client) struct Verifier {
    pub trusted: Vec<CertificateDer<'static>>,
    /// Read for each handshake in place of `trusted`, since a cluster's authority can be replaced.
    pub file: Option<PathBuf>,
}

impl Verifier {
    /// Trusts the system's authorities, and `more`.
    pub fn of_system(more: Vec<CertificateDer<'static>>) -> Self {
        let trusted = [rustls_native_certs::load_native_certs().certs, more].concat();
        Self { trusted, file: None }
    }

    fn trusted_now(&self) -> Cow<'_, [CertificateDer<'static>]> {
        let read = |file| CertificateDer::pem_file_iter(file).ok()?.collect::<Result<_, _>>().ok();
        let current = self.file.as_ref().and_then(read).filter(|it: &Vec<_>| !it.is_empty());
        current.map_or(Cow::Borrowed(&self.trusted), Cow::Owned)
    }
}

/// Whether the certificate only lacks a chain to an authority. Its dates are checked before that.
fn lacks_chain(fault: &CertificateError) -> bool {
    match fault {
        CertificateError::Other(it) => {
            it.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity)
        }
        fault => *fault == CertificateError::UnknownIssuer,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (parsed, trusted) = (ParsedCertificate::try_from(certificate)?, self.trusted_now());
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().map(|it| it.as_ref().into()));
        match verify_server_cert_signed_by_trust_anchor(&parsed, &roots, chain, now, ALGORITHMS.all)
        {
            Err(Error::InvalidCertificate(fault))
                if lacks_chain(&fault) && trusted.contains(certificate) => {}
            verdict => verdict?,
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &ALGORITHMS)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &ALGORITHMS)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}
