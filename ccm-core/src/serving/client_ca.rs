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

use super::options::path;
use super::reloaded::Reloaded;
use super::user::{Credential, User};
use crate::client::{crypto, parse_chain};
use crate::config::file::read_text;
use crate::{Error, Flags, Kube, Result};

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
    /// `None` if the flags leave no source of authorities. Of the cluster's failures only a refusal
    /// is fatal: an API server that is not up yet is asked again when a certificate arrives.
    pub(super) async fn new(flags: &Flags, cluster: Option<Kube>) -> Result<Option<Self>> {
        let cluster = cluster.filter(|_| !flags.boolean("authentication-skip-lookup"));
        let (source, max_age) = match (path(flags, "client-ca-file"), cluster) {
            (Some(path), _) => (Source::File(path), FILE_MAX_AGE),
            (None, Some(kube)) => (Source::Cluster(kube), CONFIG_MAP_MAX_AGE),
            (None, None) => return Ok(None),
        };
        // Go insists on the ConfigMap only for the front proxy's CA, so it runs when given that.
        let tolerates_refusal = flags.boolean("authentication-tolerate-lookup-failure")
            || path(flags, "requestheader-client-ca-file").is_some();
        let verifier = match source.load().await {
            Err(error) if error.is_forbidden() && !tolerates_refusal => {
                return Err(error.remedy(
                    "bind the Role kube-system/extension-apiserver-authentication-reader, or pass \
                     --authentication-skip-lookup",
                ));
            }
            Err(error) if matches!(source, Source::Cluster(_)) => {
                tracing::warn!(
                    "{error}; until it can be read, callers with a client certificate count as anonymous"
                );
                None
            }
            loaded => loaded?,
        };
        Ok(Some(Self { verifier: Reloaded::new(verifier, max_age), source }))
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
                let pem = read_text(path).map_err(|error| error.context("--client-ca-file"))?;
                verifier(&pem)
                    .map_err(|it| it.context(format!("--client-ca-file {}", path.display())))
            }
            Self::Cluster(kube) => {
                let found = kube.get::<serde_json::Value>(CONFIG_MAP).await;
                let read = |found: serde_json::Value| {
                    found["data"]["client-ca-file"].as_str().map(verifier)
                };
                let place =
                    "the client CA in ConfigMap kube-system/extension-apiserver-authentication";
                found
                    .and_then(|it| it.and_then(read).unwrap_or(Ok(None)))
                    .map_err(|it| it.context(place))
            }
        }
    }
}

fn verifier(pem: &str) -> Result<Verifier> {
    let mut roots = RootCertStore::empty();
    for certificate in parse_chain(pem.as_bytes())? {
        roots.add(certificate).map_err(|error| Error::invalid(error.to_string()))?;
    }
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto().into());
    builder.build().map(Some).map_err(|error| Error::invalid(error.to_string()))
}

/// Kubernetes' convention: the common name is the user, and the organisations are the groups.
fn subject(certificate: &[u8]) -> Option<User> {
    let subject = Certificate::from_der(certificate).ok()?.tbs_certificate.subject;
    let values = |oid: ObjectIdentifier| {
        let attributes = subject.0.iter().flat_map(|name| name.0.iter());
        let wanted = attributes.filter(move |attribute| attribute.oid == oid);
        wanted.filter_map(|attribute| String::from_utf8(attribute.value.value().to_vec()).ok())
    };
    let name = values(COMMON_NAME).next_back().filter(|name| !name.is_empty())?;
    Some(User::new(name, values(ORGANIZATION_NAME).collect()))
}
