//! A Kubernetes client that speaks JSON by path.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::{HeaderValue, Method};
use http_body_util::BodyExt;
use kube::client::Body;
use kube::core::Status;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::Fence;
use super::budget::ByteBudget;
use super::http::{Answer, no_response, retry_after};
use super::kube_error::{error_from_kube, status_error};
use super::metered::Metered;
use super::rate_limiter::{Rate, RateLimiter};
use super::transport::Transport;
use crate::{Error, Metrics, Profile, Result};

const JSON: &str = "application/json";
/// An API server gives a write 34 s, of which a hanging webhook may take 30. A client that gave up
/// sooner would cancel the write each time.
pub(crate) const WRITE_DEADLINE: Duration = Duration::from_secs(40);

/// A partial update.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Patch {
    /// RFC 7386: lists are replaced whole, and `null` removes a key.
    Merge(Value),
    /// Kubernetes' own, for built-in kinds: lists merge by their key.
    Strategic(Value),
}

#[derive(Clone)]
pub(crate) struct KubeOptions {
    pub metrics: Metrics,
    pub fence: Fence,
    pub is_cloud: bool,
    /// Whether no API server is meant to exist, as in a test or for a cluster that is gone.
    pub is_absent: bool,
    pub deadline: Duration,
    pub write_deadline: Duration,
    pub rate: Option<Rate>,
    /// Its first word is also the field manager of what we write.
    pub user_agent: HeaderValue,
}

impl KubeOptions {
    pub fn new(metrics: &Metrics, fence: &Fence) -> Self {
        Self {
            metrics: metrics.clone(),
            fence: fence.clone(),
            is_cloud: false,
            is_absent: false,
            deadline: Duration::from_secs(30),
            write_deadline: WRITE_DEADLINE,
            rate: None,
            user_agent: HeaderValue::from_static("ccm"),
        }
    }

    /// Names the provider's binary in every request.
    pub fn with_profile(self, profile: &Profile) -> Self {
        let named = format!("{}/{}", profile.binary_name(), profile.version).try_into();
        Self { user_agent: named.unwrap_or(self.user_agent), ..self }
    }

    /// The same outside the fence and the rate, with one deadline for reads and writes.
    pub fn unrestricted(&self, deadline: Duration) -> Self {
        Self {
            fence: Fence::opened(),
            deadline,
            write_deadline: deadline,
            rate: None,
            ..self.clone()
        }
    }

    /// Applies `--kube-api-qps` and `--kube-api-burst`, where a rate of 0 or less means none.
    pub fn with_rate(self, per_second: f64, burst: i64) -> Self {
        let interval =
            (per_second > 0.0).then(|| Duration::from_secs_f64(1.0 / per_second.max(0.001)));
        let burst = u32::try_from(burst.max(1)).unwrap_or(u32::MAX);
        Self { rate: interval.map(|interval| Rate { interval, burst }), ..self }
    }
}

/// Bearer tokens that come from elsewhere than the kubeconfig.
#[async_trait]
pub(super) trait TokenSource: Send + Sync {
    async fn authorization(&self) -> Result<HeaderValue>;

    /// Forgets a token that the server has refused.
    async fn discard(&self);
}

/// A client of one Kubernetes API server. Writes go through a [`Store`](crate::Store), and are
/// withheld unless this replica is the leader.
#[derive(Clone)]
pub struct Kube(Arc<Inner>);

struct Inner {
    client: kube::Client,
    config: kube::Config,
    options: KubeOptions,
    /// Shared by the clients of one API server, so that the cap holds for the process.
    slots: Arc<RateLimiter>,
    rate: RateLimiter,
    tokens: Option<Box<dyn TokenSource>>,
}

impl Kube {
    /// Each call in flight costs a connection, since only watches use HTTP/2.
    const IN_FLIGHT: usize = 24;

    pub(crate) fn new(config: kube::Config, options: KubeOptions) -> Result<Self> {
        Ok(Self::with_client(connect(&config, &options)?, config, options))
    }

    /// A client of nothing, whose every request fails with `why`.
    pub(crate) fn unavailable(why: Error, options: KubeOptions) -> Self {
        let refuse = move |_: http::Request<Body>| {
            std::future::ready(Err::<http::Response<Body>, _>(why.clone()))
        };
        let client = kube::Client::new(tower::service_fn(refuse), "default");
        Self::with_client(client, kube::Config::new(http::Uri::default()), options)
    }

    /// As [`unavailable`](Self::unavailable), where that is no failure: an optional store starts empty.
    pub(crate) fn absent(why: &str, options: KubeOptions) -> Self {
        Self::unavailable(Error::denied(why), KubeOptions { is_absent: true, ..options })
    }

    fn with_client(client: kube::Client, config: kube::Config, options: KubeOptions) -> Self {
        let slots = Arc::new(RateLimiter::new(Self::IN_FLIGHT, None));
        let rate = RateLimiter::new(Self::IN_FLIGHT, options.rate);
        Self(Arc::new(Inner { client, config, options, slots, rate, tokens: None }))
    }

    /// The same identity outside the fence, the rate and the cap: for the Lease and for reviews.
    pub(crate) fn unrestricted(&self, deadline: Duration) -> Self {
        let options = self.0.options.unrestricted(deadline);
        Self::with_client(self.0.client.clone(), self.0.config.clone(), options)
    }

    /// The same identity with a rate of its own, as each of Go's named clients has.
    pub(crate) fn sibling(&self) -> Self {
        self.derive(self.0.client.clone(), self.0.slots.clone(), None)
    }

    /// A client that drops these credentials for those of `tokens`.
    pub(super) fn with_tokens(&self, tokens: impl TokenSource + 'static) -> Result<Self> {
        let mut anonymous = self.0.config.clone();
        anonymous.auth_info = kube::config::AuthInfo::default();
        let client = connect(&anonymous, &self.0.options)?;
        Ok(self.derive(client, self.0.slots.clone(), Some(Box::new(tokens))))
    }

    /// A token must be obtainable while every slot is taken by calls that wait for it.
    pub(super) fn unrestricted_cap(&self) -> Self {
        let slots = Arc::new(RateLimiter::new(1, None));
        self.derive(self.0.client.clone(), slots, None)
    }

    fn derive(
        &self,
        client: kube::Client,
        slots: Arc<RateLimiter>,
        tokens: Option<Box<dyn TokenSource>>,
    ) -> Self {
        let (config, options) = (self.0.config.clone(), self.0.options.clone());
        let rate = RateLimiter::new(Self::IN_FLIGHT, options.rate);
        Self(Arc::new(Inner { client, config, options, slots, rate, tokens }))
    }

    /// For the watcher: a list or a watch, whose body it reads itself. A refusal is an error, with
    /// the pause that the server asked for.
    pub(crate) async fn stream(
        &self,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>> {
        // A watch may be silent for minutes, but it starts at once. Until then the store is blind.
        let deadline = self.0.options.deadline;
        let response = timeout(deadline, self.0.client.send(request)).await;
        let response = response.map_err(|_| no_response(deadline))?.map_err(error_from_kube)?;
        if response.status().is_success() {
            return Ok(response);
        }
        let response = read_whole(response).await?;
        let message = match response.json::<Status>() {
            Ok(status) => status.message,
            Err(_) => String::from_utf8_lossy(&response.body).into_owned(),
        };
        let error = status_error(response.status, &message);
        Err(match retry_after(&response.headers) {
            Some(pause) => error.with_retry_after(pause),
            None => error,
        })
    }

    pub(crate) fn options(&self) -> &KubeOptions {
        &self.0.options
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.0.slots.in_flight()
    }

    /// The namespace of the kubeconfig's current context, or `default`.
    pub fn namespace(&self) -> &str {
        Some(self.0.config.default_namespace.as_str())
            .filter(|name| !name.is_empty())
            .unwrap_or("default")
    }

    /// The server's URL, without any user name or password.
    pub fn server(&self) -> String {
        let url = &self.0.config.cluster_url;
        format!(
            "{}://{}{}",
            url.scheme_str().unwrap_or("https"),
            host(url),
            url.path().trim_end_matches('/')
        )
    }

    /// Reads from the server. `None` means that the API server itself said that this object does not
    /// exist; any other 404, such as a proxy's or that of a missing CRD, is an error.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let response = self.send(Method::GET, path, JSON, None).await?;
        if says_not_found(&response) { Ok(None) } else { decode(&response).map(Some) }
    }

    /// Posts an object to a collection.
    pub(crate) async fn create<T: DeserializeOwned>(
        &self,
        path: &str,
        object: &Value,
    ) -> Result<T> {
        decode(&self.send(Method::POST, path, JSON, Some(object)).await?)
    }

    /// Replaces an object whole.
    pub(crate) async fn replace<T: DeserializeOwned>(
        &self,
        path: &str,
        object: &Value,
    ) -> Result<T> {
        decode(&self.send(Method::PUT, path, JSON, Some(object)).await?)
    }

    /// Patches an object.
    pub(crate) async fn patch<T: DeserializeOwned>(&self, path: &str, patch: &Patch) -> Result<T> {
        let (content_type, body) = match patch {
            Patch::Merge(body) => ("application/merge-patch+json", body),
            Patch::Strategic(body) => ("application/strategic-merge-patch+json", body),
        };
        decode(&self.send(Method::PATCH, path, content_type, Some(body)).await?)
    }

    /// Deletes an object, unless another of that name has replaced it. Gone already is a success.
    pub(crate) async fn delete(&self, path: &str, uid: &str) -> Result<()> {
        let response = self
            .send(Method::DELETE, path, JSON, Some(&json!({"preconditions": {"uid": uid}})))
            .await?;
        if says_not_found(&response) {
            Ok(())
        } else {
            decode(&response).map(|serde::de::IgnoredAny| ())
        }
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Option<&Value>,
    ) -> Result<Answer> {
        let Inner { client, options, slots, rate, tokens, .. } = &*self.0;
        let mut request = http::Request::builder()
            .method(&method)
            .uri(path)
            .header(http::header::CONTENT_TYPE, content_type);
        if let Some(tokens) = tokens {
            request = request.header(http::header::AUTHORIZATION, tokens.authorization().await?);
        }
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let request = request.body(body.into()).map_err(Error::from_source)?;
        drop(rate.acquire().await);
        let _permit = slots.acquire().await;
        let is_write = method != Method::GET;
        let deadline = if is_write { options.write_deadline } else { options.deadline };
        let call = options.fence.guard(is_write, exchange(client, request));
        let response = timeout(deadline, call).await.map_err(|_| no_response(deadline))??;
        match (response.status, tokens) {
            (429, _) => {
                return Err(refusal(&response)
                    .with_retry_after(slots.throttle(retry_after(&response.headers))));
            }
            (401, Some(tokens)) => tokens.discard().await,
            _ => slots.succeed(),
        }
        Ok(response)
    }
}

fn connect(config: &kube::Config, options: &KubeOptions) -> Result<kube::Client> {
    let metered = Metered {
        transport: Arc::new(Transport::new(config.clone(), &options.user_agent)?),
        metrics: options.metrics.clone(),
        budget: ByteBudget::default(),
        host: (!options.is_cloud).then(|| host(&config.cluster_url).to_owned()),
    };
    Ok(kube::Client::new(
        tower::service_fn(move |request| metered.clone().send(request)),
        "default",
    ))
}

fn host(url: &http::Uri) -> &str {
    url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

async fn exchange(client: &kube::Client, request: http::Request<Body>) -> Result<Answer> {
    read_whole(client.send(request).await.map_err(error_from_kube)?).await
}

async fn read_whole(response: http::Response<Body>) -> Result<Answer> {
    let (head, body) = response.into_parts();
    let body = body.collect().await.map_err(error_from_kube)?;
    Ok(Answer { status: head.status.as_u16(), headers: head.headers, body: body.to_bytes().into() })
}

fn decode<T: DeserializeOwned>(response: &Answer) -> Result<T> {
    if response.is_success() { response.json() } else { Err(refusal(response)) }
}

fn says_not_found(response: &Answer) -> bool {
    let names_an_object = |status: Status| {
        status.reason == "NotFound" && status.details.is_some_and(|d| !d.name.is_empty())
    };
    response.status == 404 && response.json().is_ok_and(names_an_object)
}

fn refusal(response: &Answer) -> Error {
    let message = response.json::<Status>().map(|status| status.message).unwrap_or_default();
    let error = status_error(response.status, &message);
    if says_not_found(response) { error.for_missing_object() } else { error }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_write_outlasts_a_webhook_that_hangs_and_a_read_does_not_wait_as_long() {
        let respond_late = async |_: http::Request<Body>| {
            tokio::time::sleep(Duration::from_secs(34)).await;
            Ok::<_, Error>(http::Response::new(Body::from(b"{}".to_vec())))
        };
        let kube = Kube::with_client(
            kube::Client::new(tower::service_fn(respond_late), "default"),
            kube::Config::new(http::Uri::default()),
            KubeOptions::new(&Metrics::default(), &Fence::opened()),
        );
        assert_eq!(kube.patch("/", &Patch::Merge(json!({}))).await, Ok(json!({})));
        assert_eq!(kube.get::<Value>("/").await, Err(no_response(Duration::from_secs(30))));
    }
}
