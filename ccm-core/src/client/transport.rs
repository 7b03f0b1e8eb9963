//! Takes a request for a path to a Kubernetes API server, with the kubeconfig's credentials.
//!
//! It never repeats one: a hidden retry would outlast its deadline, and could write after the Lease
//! is lost.

use std::sync::{Arc, Mutex};

use http::header::AUTHORIZATION;
use http::{HeaderMap, Request, Response, StatusCode};
use kube::client::{Body, ConfigExt};
use tower::{ServiceBuilder, ServiceExt};

use super::Chunks;
use super::kube_error::{explain, invalid, load_credentials};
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
    pub fn new(mut config: kube::Config) -> Result<Self> {
        if !matches!(config.cluster_url.scheme_str(), Some("http" | "https")) {
            return Err(Error::invalid("the server's URL must start with https://"));
        }
        let token = Token::take(&mut config.auth_info)?;
        Ok(Self { session: Some(open(&config)?).into(), config, token })
    }

    pub async fn send(self: &Arc<Self>, mut request: Request<Body>) -> Result<Response<Chunks>> {
        request
            .headers_mut()
            .extend(self.token.iter().map(|token| (AUTHORIZATION, token.header())));
        let session = self.session().await?;
        let sending = (*session).clone().oneshot(request);
        let response = contain_async(async { sending.await.map_err(explain) }).await?;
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use http_body_util::{BodyExt, Full};
    use serde_json::{Value, json};

    use super::*;
    use crate::client::{Fence, KubeOptions};
    use crate::{Kube, Metrics, Patch};

    #[tokio::test(start_paused = true)]
    async fn a_write_outlasts_a_webhook_that_hangs_and_a_read_does_not_wait_as_long() {
        let respond_late = async |_: Request<Body>| {
            tokio::time::sleep(Duration::from_secs(34)).await;
            Ok(Response::new(Full::from("{}").map_err(Error::from_source).boxed_unsync()))
        };
        let session = Some(Arc::new(Connections::new(tower::service_fn(respond_late)))).into();
        let config = kube::Config::new(http::Uri::default());
        let transport = Arc::new(Transport { config: config.clone(), token: None, session });
        let options = KubeOptions::new(&Metrics::default(), &Fence::opened());
        let kube = Kube::over(Ok(transport), config, options);
        assert_eq!(kube.patch("/", &Patch::Merge(json!({}))).await, Ok(json!({})));
        let late = Error::transient("no response within the deadline of 30s");
        assert_eq!(kube.get::<Value>("/").await, Err(late));
    }
}
