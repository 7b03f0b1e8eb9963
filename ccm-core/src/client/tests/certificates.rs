//! The certificates that Go takes and rustls alone would refuse.

use std::sync::Arc;

use axum::Router;
use base64::prelude::*;
use p521::ecdsa::signature::Signer as _;
use p521::ecdsa::{DerSignature, SigningKey as P521Key};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{CertifiedKey, Signer, SigningKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{
    NamedGroup, ServerConfig, SignatureAlgorithm, SignatureScheme, SupportedProtocolVersion,
};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;

use super::routes::{get, listen};
use super::stub::{Stub, sent};
use crate::client::{HttpBuilder, crypto, parse_chain};
use crate::{Metrics, Result};

/// Made by `openssl req -x509` for 127.0.0.1, so it is its own authority and is signed with SHA-256.
const P521_CERTIFICATE: &str = "\
-----BEGIN CERTIFICATE-----
MIICDDCCAW+gAwIBAgIUcwibJ7DNHIPT5JVagLuHhY33Dt4wCgYIKoZIzj0EAwIw
DzENMAsGA1UEAwwEdGVzdDAgFw0yNzAxMDEwODMzMDlaGA8yMTI2MTIwODA4MzMw
OVowDzENMAsGA1UEAwwEdGVzdDCBmzAQBgcqhkjOPQIBBgUrgQQAIwOBhgAEAev2
mioFsDrq35iVlchD3sKMrQ26I1hT7fsW7n9sWVKRTXCXE3BnJaKT9dRRsxdbgE8h
kRBYVDkFPxx0Z6qvCKsIANHSYx+8WS0qt5ov/pFrHTdHGw0bIOyNt34yjUIHKB3D
Rax11xVPN+EVL+iSegF4I95QMzMc7RPyPlPIVn9vl++1o2QwYjAdBgNVHQ4EFgQU
O00Z6zpOZXOoCsxM7zp92hYQGq0wHwYDVR0jBBgwFoAUO00Z6zpOZXOoCsxM7zp9
2hYQGq0wDwYDVR0TAQH/BAUwAwEB/zAPBgNVHREECDAGhwR/AAABMAoGCCqGSM49
BAMCA4GKADCBhgJBMxS19HCHkEN0f6WNpIDvbeT0Bp8vhAZTlRAkxtkT7KTL2WYZ
MlZ9waLQSCMsQ7+G8Bn/6wxa+6KFWRwVrA8ZfxECQWVoqkZy/MM6km/lGQS8Zbhu
MqcUuYInQsRnRSMqFjdawf2rp547x5ZhPm0pf/Zm4Xq75k3iW1t+awDRKGLp8djN
-----END CERTIFICATE-----
";
const P521_KEY: &str =
    "ACpvsCR71YRgyqtPQCFtrto+Wk8bnFq1TmnOUmXgOhYJJ7ou1JZNRhtf0pBRjJGyyoHwVvQefY1l8dOKrDm4Yy0r";

#[derive(Clone, Debug)]
struct P521(P521Key);

impl SigningKey for P521 {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521 {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature: DerSignature = self.0.sign(message);
        Ok(signature.as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ECDSA_NISTP521_SHA512
    }
}

struct Identity {
    pem: String,
    key: Arc<dyn SigningKey>,
}

impl Identity {
    fn own_authority(name: &str, last_year: i32) -> Self {
        let (mut params, key) =
            (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(last_year, 1, 1);
        let der = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let pem = params.self_signed(&key).unwrap().pem();
        Self { pem, key: crypto().key_provider.load_private_key(der).unwrap() }
    }

    /// What the two clients get from a server with this identity, if they trust `trusted`. The server
    /// has no key exchange but P-521's.
    async fn responses(
        &self,
        trusted: &str,
        version: &'static SupportedProtocolVersion,
    ) -> [Result<Value>; 2] {
        let mut provider = crypto();
        provider.kx_groups.retain(|group| group.name() == NamedGroup::secp521r1);
        let key = CertifiedKey::new(parse_chain(self.pem.as_bytes()).unwrap(), self.key.clone());
        let config = ServerConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let respond = move |stream| {
            let accepting = acceptor.accept(stream);
            async move {
                let mut stream = accepting.await?;
                let _request = stream.read(&mut [0; 4096]).await?;
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n7").await?;
                stream.shutdown().await
            }
        };
        let (url, stub) =
            (format!("https://{}", listen(respond).await), Stub::start(Router::new()).await);
        stub.files.write("ca.crt", trusted).unwrap();
        let kubeconfig = stub.kubeconfig("certificate-authority: ca.crt", "");
        let kube = stub.kube_from(kubeconfig.replace(&stub.server.url(), &url)).await.unwrap();
        let http = HttpBuilder::new(Metrics::default(), Default::default()).without_proxy();
        let http = http.with_root_certificates(trusted).unwrap().build().unwrap();
        [sent(&kube, "any").await, get(&http, url).await]
    }

    async fn is_refused(&self, trusted: &str, words: &str) {
        for response in self.responses(trusted, &TLS13).await {
            let error = response.unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}

#[tokio::test]
async fn a_certificate_that_is_its_own_authority_is_taken_only_if_it_is_trusted_current_and_named()
{
    let own = Identity::own_authority("127.0.0.1", 2200);
    assert_eq!(own.responses(&own.pem, &TLS13).await, [Ok(7.into()), Ok(7.into())]);

    let namesake = Identity::own_authority("127.0.0.1", 2200);
    namesake.is_refused(&own.pem, "trust that very certificate").await;
    Identity { pem: own.pem.clone(), ..namesake }.is_refused(&own.pem, "BadSignature").await;
    let elsewhere = Identity::own_authority("other.example", 2200);
    elsewhere.is_refused(&elsewhere.pem, "a name that the certificate lists").await;
    let expired = Identity::own_authority("127.0.0.1", 2001);
    expired.is_refused(&expired.pem, "expired").await;
}

#[tokio::test]
async fn a_p521_key_is_taken_from_the_server_that_has_it() {
    let with_key = |key: &[u8]| Identity {
        pem: P521_CERTIFICATE.into(),
        key: Arc::new(P521(P521Key::from_slice(key).unwrap())),
    };
    let server = with_key(&BASE64_STANDARD.decode(P521_KEY).unwrap());
    for version in [&TLS12, &TLS13] {
        assert_eq!(server.responses(P521_CERTIFICATE, version).await, [Ok(7.into()), Ok(7.into())]);
    }
    with_key(&[1; 66]).is_refused(P521_CERTIFICATE, "BadSignature").await;
}

#[test]
fn a_certificate_may_be_signed_with_p521_and_a_shorter_hash() {
    use x509_cert::der::{Decode, Encode};
    let der = parse_chain(P521_CERTIFICATE.as_bytes()).unwrap().remove(0);
    let certificate = x509_cert::Certificate::from_der(&der).unwrap();
    let key = certificate.tbs_certificate.subject_public_key_info.subject_public_key.raw_bytes();
    let takers = |message: &[u8]| {
        let all = crypto().signature_verification_algorithms.all.iter();
        all.filter(|it| {
            it.verify_signature(key, message, certificate.signature.raw_bytes()).is_ok()
        })
        .count()
    };
    assert_eq!((takers(&certificate.tbs_certificate.to_der().unwrap()), takers(b"other")), (1, 0));
}
