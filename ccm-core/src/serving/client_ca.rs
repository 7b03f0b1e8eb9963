//! The authorities whose client certificates we believe, and the user that such a certificate names.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::rfc4519::{COMMON_NAME, ORGANIZATION_NAME};

use super::certificate::parse_chain;
use super::reloaded::Reloaded;
use super::user::{Credential, User};
use crate::client::crypto;
use crate::config::file::read_text;
use crate::{Error, Kube, Result};

const CONFIG_MAP: &str =
    "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
const CONFIG_MAP_MAX_AGE: Duration = Duration::from_secs(60);
const FILE_MAX_AGE: Duration = Duration::from_secs(1);

/// `None` while no authority is known.
type Verifier = Option<Arc<dyn ClientCertVerifier>>;

pub(super) struct ClientCa {
    source: Source,
    verifier: Reloaded<Verifier>,
}

enum Source {
    File(PathBuf),
    Cluster(Kube),
}

impl ClientCa {
    pub(super) async fn from_file(path: PathBuf) -> Result<Self> {
        let source = Source::File(path);
        Ok(Self { verifier: Reloaded::new(source.load().await?, FILE_MAX_AGE), source })
    }

    /// Only a refusal is fatal. An API server that is not up yet is asked again when a certificate arrives.
    pub(super) async fn from_cluster(kube: Kube, tolerate_refusal: bool) -> Result<Self> {
        let source = Source::Cluster(kube);
        let verifier = match source.load().await {
            Ok(verifier) => verifier,
            Err(error) if error.is_forbidden() && !tolerate_refusal => {
                return Err(error.remedy(
                    "bind the Role kube-system/extension-apiserver-authentication-reader, or pass \
                     --authentication-skip-lookup",
                ));
            }
            Err(error) => {
                tracing::warn!(
                    "{error}; until it can be read, callers with a client certificate count as anonymous"
                );
                None
            }
        };
        Ok(Self { verifier: Reloaded::new(verifier, CONFIG_MAP_MAX_AGE), source })
    }

    /// The handshake has already shown that the caller holds the key of the first certificate.
    pub(super) async fn verify(&self, chain: &[CertificateDer<'_>]) -> Credential {
        let Some((leaf, intermediates)) = chain.split_first() else { return Credential::Absent };
        let Some(verifier) = self.verifier.get(self.source.load()).await else {
            return Credential::Absent;
        };
        match verifier.verify_client_cert(leaf, intermediates, UnixTime::now()) {
            Ok(_) => subject(leaf).map_or(Credential::Bad, Credential::Good),
            Err(error) => {
                tracing::debug!("client certificate rejected: {error}");
                Credential::Bad
            }
        }
    }
}

impl Source {
    async fn load(&self) -> Result<Verifier> {
        match self {
            Self::File(path) => {
                verifier(&read_text(path).map_err(|error| error.context("--client-ca-file"))?)
                    .map_err(|cause| {
                        Error::invalid(format!("--client-ca-file {}: {cause}", path.display()))
                    })
            }
            Self::Cluster(kube) => {
                let place =
                    "the client CA in ConfigMap kube-system/extension-apiserver-authentication";
                let config_map = kube
                    .get::<serde_json::Value>(CONFIG_MAP)
                    .await
                    .map_err(|error| error.context(place))?;
                let pem =
                    config_map.as_ref().and_then(|found| found["data"]["client-ca-file"].as_str());
                let Some(pem) = pem else { return Ok(None) };
                verifier(pem).map_err(|cause| Error::invalid(format!("{place}: {cause}")))
            }
        }
    }
}

fn verifier(pem: &str) -> Result<Verifier, String> {
    let mut roots = RootCertStore::empty();
    for certificate in parse_chain(pem)? {
        roots.add(certificate).map_err(|error| error.to_string())?;
    }
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto().into());
    builder.build().map(Some).map_err(|error| error.to_string())
}

/// Kubernetes' convention: the common name is the user, and the organisations are the groups.
fn subject(certificate: &[u8]) -> Option<User> {
    let subject = Certificate::from_der(certificate).ok()?.tbs_certificate.subject;
    let values = |oid: ObjectIdentifier| {
        let attributes = subject
            .0
            .iter()
            .flat_map(|name| name.0.iter())
            .filter(move |attribute| attribute.oid == oid);
        attributes.filter_map(|attribute| String::from_utf8(attribute.value.value().to_vec()).ok())
    };
    let name = values(COMMON_NAME).next_back().filter(|name| !name.is_empty())?;
    Some(User::new(name, values(ORGANIZATION_NAME).collect()))
}
