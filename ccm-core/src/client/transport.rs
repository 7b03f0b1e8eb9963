//! Takes a request for a path to a Kubernetes API server, with the kubeconfig's credentials.
//!
//! It never repeats one: a hidden retry would outlast its deadline, and could write after the Lease
//! is lost.

use std::sync::{Arc, Mutex};

use http::header::{AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use kube::client::{Body, ConfigExt};
use tower::{ServiceBuilder, ServiceExt};

use super::Chunks;
use super::kube_error::{error_from_kube, invalid, load_credentials};
use super::pool::{self, Connections};
use super::token::Token;
use crate::host::unblock;
use crate::panics::contain_async;
use crate::{Error, ErrorKind, Locked, Result, Secret};

/// The connections, and whatever an exec plugin gave for them.
type Session = Arc<Connections>;

pub(super) struct Transport {
    config: kube::Config,
    token: Option<Token>,
    /// `None` once the server has refused what the plugin gave.
    session: tokio::sync::Mutex<Option<Session>>,
}

impl Transport {
    /// Blocks while an exec plugin runs.
    pub fn new(mut config: kube::Config, user_agent: &HeaderValue) -> Result<Self> {
        if !matches!(config.cluster_url.scheme_str(), Some("http" | "https")) {
            return Err(Error::invalid("the server's URL must start with https://"));
        }
        config.headers.push((USER_AGENT, user_agent.clone()));
        let token = Token::take(&mut config.auth_info)?;
        Ok(Self { session: Some(open(&config)?).into(), config, token })
    }

    pub async fn send(self: Arc<Self>, mut request: Request<Body>) -> Result<Response<Chunks>> {
        request
            .headers_mut()
            .extend(self.token.iter().map(|token| (AUTHORIZATION, token.header())));
        let session = self.session().await?;
        let response = contain_async(async {
            let response = (*session).clone().oneshot(request).await;
            response.map_err(|cause| error_from_kube(kube::Error::Service(cause)))
        });
        let response = response.await?;
        if response.status() == StatusCode::UNAUTHORIZED && self.config.auth_info.exec.is_some() {
            self.session.lock().await.take_if(|current| Arc::ptr_eq(current, &session));
        }
        Ok(response)
    }

    async fn session(self: &Arc<Self>) -> Result<Session> {
        let mut current = self.session.lock().await;
        if let Some(session) = &*current {
            return Ok(session.clone());
        }
        let this = self.clone();
        let opened = unblock(move || open(&this.config)).await.map_err(Error::from_source)?;
        Ok(current.insert(opened.map_err(|error| error.with_kind(ErrorKind::Denied))?).clone())
    }
}

fn open(config: &kube::Config) -> Result<Session> {
    let credentials = load_credentials(|| config.auth_layer())?;
    let (pool, in_use) = (pool::open(config)?, Arc::new(Mutex::new(None)));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(credentials)
        .layer(config.extra_headers_layer().map_err(invalid)?)
        .service_fn(move |request: Request<Body>| {
            keep_secret(request.headers(), &mut in_use.locked());
            pool.clone().oneshot(request)
        });
    Ok(Arc::new(Connections::new(service)))
}

/// Whatever gave the credential, a server that quotes it is redacted.
fn keep_secret(headers: &HeaderMap, in_use: &mut Option<Secret>) {
    let sent = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let sent = sent.map(|(_scheme, credential)| credential);
    if sent != in_use.as_ref().map(Secret::expose) {
        *in_use = sent.map(Secret::new);
    }
}
