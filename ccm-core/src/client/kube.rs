//! A Kubernetes client that speaks JSON by path.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderValue, Method, Request, Response};
use k8s_openapi::jiff::Timestamp;
use kube::client::Body;
use kube::core::Status;
use secrecy::ExposeSecret;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::budget::{ByteBudget, MAX_RESPONSE_BYTES, Reservation};
use super::http::{Answer, read, retry_after, within};
use super::kube_error::status_error;
use super::rate_limiter::{Rate, RateLimiter};
use super::transport::Transport;
use super::{Chunks, Fence};
use crate::metrics::names::{CLOUD_REQUEST_DURATION, CLOUD_REQUESTS, KUBERNETES_REQUESTS};
use crate::panics::contain;
use crate::{Error, Metrics, Profile, Result};

const JSON: &str = "application/json";
/// An API server gives a write 34 s, of which a hanging webhook may take 30. A client that gave up
/// sooner would cancel the write each time.
pub(crate) const WRITE_DEADLINE: Duration = Duration::from_secs(40);
const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// Each call in flight costs a connection, since only watches use HTTP/2.
const IN_FLIGHT: usize = 24;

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
    /// Whether it stands for a new cluster, so that every store starts empty and synced.
    pub is_empty: bool,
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
            is_empty: false,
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

    /// Applies `--kube-api-qps` and `--kube-api-burst`, where a rate of 0 or less means none.
    pub fn with_rate(self, per_second: f64, burst: i64) -> Self {
        let interval =
            (per_second > 0.0).then(|| Duration::from_secs_f64(1.0 / per_second.max(0.001)));
        let burst = u32::try_from(burst.max(1)).unwrap_or(u32::MAX);
        Self { rate: interval.map(|interval| Rate { interval, burst }), ..self }
    }
}

/// A client of one Kubernetes API server. Writes go through a [`Store`](crate::Store), and are
/// withheld unless this replica is the leader.
#[derive(Clone)]
pub struct Kube(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    /// Or why there is no API server.
    transport: Result<Arc<Transport>>,
    config: Arc<kube::Config>,
    options: KubeOptions,
    budget: ByteBudget,
    /// Shared by the clients of one API server, so that the cap holds for the process.
    slots: Arc<RateLimiter>,
    rate: Arc<RateLimiter>,
    /// Whose tokens are sent, in place of the kubeconfig's credentials.
    account: Option<Arc<dyn Account>>,
}

/// An identity whose tokens the API server issues.
#[async_trait]
pub(super) trait Account: Send + Sync {
    async fn authorization(&self) -> Result<HeaderValue>;

    /// Forgets a token that the server has refused.
    async fn discard(&self);
}

impl Kube {
    pub(crate) fn new(config: kube::Config, options: KubeOptions) -> Result<Self> {
        Ok(Self::over(Ok(Arc::new(Transport::new(config.clone())?)), config, options))
    }

    /// A client of nothing, whose every request fails with `why`.
    pub(crate) fn unavailable(why: Error, options: KubeOptions) -> Self {
        Self::over(Err(why), kube::Config::new(http::Uri::default()), options)
    }

    /// As [`unavailable`](Self::unavailable), where that is no failure: an optional store starts empty.
    pub(crate) fn absent(why: &str, options: KubeOptions) -> Self {
        Self::unavailable(Error::denied(why), KubeOptions { is_absent: true, ..options })
    }

    pub(super) fn over(
        transport: Result<Arc<Transport>>,
        config: kube::Config,
        options: KubeOptions,
    ) -> Self {
        let (config, budget) = (Arc::new(config), ByteBudget::default());
        let (slots, rate) = (limiter(None), limiter(options.rate));
        Self(Arc::new(Inner { transport, config, options, budget, slots, rate, account: None }))
    }

    /// The same identity outside the fence, the rate and the cap, with one deadline for reads and
    /// writes: for the Lease and for reviews.
    pub(crate) fn unrestricted(&self, deadline: Duration) -> Self {
        self.derive(|it| {
            (it.slots, it.rate, it.options.fence) = (limiter(None), limiter(None), Fence::opened());
            (it.options.deadline, it.options.write_deadline) = (deadline, deadline);
        })
    }

    /// The same identity with a rate of its own, as each of Go's named clients has.
    pub(crate) fn sibling(&self) -> Self {
        self.derive(|it| it.rate = limiter(it.options.rate))
    }

    /// A sibling that drops these credentials for the tokens of an account. That gets a client which
    /// keeps them, with which to ask for its tokens.
    pub(super) fn signed_in(&self, account: impl FnOnce(Self) -> Arc<dyn Account>) -> Result<Self> {
        let mut anonymous = kube::Config::clone(&self.0.config);
        anonymous.auth_info = kube::config::AuthInfo::default();
        let transport = Ok(Arc::new(Transport::new(anonymous)?));
        // A token must be obtainable while every slot is taken.
        let issuer = self.sibling().derive(|it| it.slots = limiter(None));
        let account = Some(account(issuer));
        Ok(self.sibling().derive(|it| (it.transport, it.account) = (transport, account)))
    }

    fn derive(&self, change: impl FnOnce(&mut Inner)) -> Self {
        let mut inner = Inner::clone(&self.0);
        change(&mut inner);
        Self(Arc::new(inner))
    }

    /// Starts a listing or a watch, outside the rate and the cap. A refusal is an error, with the
    /// pause that the server asked for.
    pub(crate) async fn stream(&self, path: &str) -> Result<Response<Chunks>> {
        let request = self.request(Method::GET, path, JSON, None).await?;
        // A watch may be silent for minutes, but it starts at once. Until then the store is blind.
        within(self.0.options.deadline, async {
            let response = self.start(request).await?;
            if response.status().is_success() {
                return Ok(response);
            }
            let response = read(response, self.reserve()).await?;
            Err(match retry_after(&response.headers) {
                Some(pause) => refusal(&response).with_retry_after(pause),
                None => refusal(&response),
            })
        })
        .await
    }

    /// Reads one page of a listing.
    pub(crate) async fn page<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let reading = async { read(self.stream(path).await?, self.reserve()).await };
        let page = within(PAGE_DEADLINE, reading).await?;
        contain(|| page.json())
    }

    /// Room for one response, or for one event of a watch.
    pub(crate) fn reserve(&self) -> Reservation {
        self.0.budget.reserve(MAX_RESPONSE_BYTES)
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
        let scheme = url.scheme_str().unwrap_or("https");
        format!("{scheme}://{}{}", host(url), url.path().trim_end_matches('/'))
    }

    /// When its token ends, if the kubeconfig itself holds the token and that is a JWT with an end.
    pub fn token_expiry(&self) -> Option<Timestamp> {
        let token = self.0.config.auth_info.token.as_ref()?.expose_secret();
        let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
        let claims: Value = serde_json::from_slice(&claims).ok()?;
        Timestamp::from_second(claims["exp"].as_i64()?).ok()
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
        let options = json!({"preconditions": {"uid": uid}});
        let response = self.send(Method::DELETE, path, JSON, Some(&options)).await?;
        if says_not_found(&response) { Ok(()) } else { decode(&response).map(|IgnoredAny| ()) }
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Option<&Value>,
    ) -> Result<Answer> {
        let Inner { options, slots, rate, account, .. } = &*self.0;
        let is_write = method != Method::GET;
        let request = self.request(method, path, content_type, body).await?;
        drop(rate.acquire().await);
        let _permit = slots.acquire().await;
        let deadline = if is_write { options.write_deadline } else { options.deadline };
        let exchange = async { read(self.start(request).await?, self.reserve()).await };
        let response = within(deadline, options.fence.guard(is_write, exchange)).await?;
        match (response.status, account) {
            (429, _) => {
                let pause = slots.throttle(retry_after(&response.headers));
                return Err(refusal(&response).with_retry_after(pause));
            }
            (401, Some(account)) => account.discard().await,
            _ => slots.succeed(),
        }
        Ok(response)
    }

    async fn request(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Option<&Value>,
    ) -> Result<Request<Body>> {
        let mut request = Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, content_type)
            .header(USER_AGENT, &self.0.options.user_agent);
        if let Some(account) = &self.0.account {
            request = request.header(AUTHORIZATION, account.authorization().await?);
        }
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        request.body(body.into()).map_err(Error::from_source)
    }

    /// Sends a request and counts it. The future is boxed, to keep those of all its callers small.
    async fn start(&self, request: Request<Body>) -> Result<Response<Chunks>> {
        let Inner { transport, config, options: KubeOptions { metrics, is_cloud, .. }, .. } =
            &*self.0;
        let (method, uri, start) =
            (request.method().clone(), request.uri().clone(), Instant::now());
        let result = Box::pin(transport.clone()?.send(request)).await;
        let status = result.as_ref().ok().map(Response::status);
        let (method, code) = (method.as_str(), status.as_ref().map(http::StatusCode::as_str));
        tracing::trace!(%method, path = uri.path(), code, elapsed = ?start.elapsed(), "Kubernetes request");
        if *is_cloud {
            metrics.increment(&CLOUD_REQUESTS, &[method, code.unwrap_or("error")]);
            metrics.observe(&CLOUD_REQUEST_DURATION, &[method], start.elapsed());
        } else {
            let labels = [code.unwrap_or("<error>"), host(&config.cluster_url), method];
            metrics.increment(&KUBERNETES_REQUESTS, &labels);
        }
        result
    }
}

fn limiter(rate: Option<Rate>) -> Arc<RateLimiter> {
    Arc::new(RateLimiter::new(IN_FLIGHT, rate))
}

fn host(url: &http::Uri) -> &str {
    url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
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
    let of_proxy = |_| Status::failure(&String::from_utf8_lossy(&response.body), "");
    let error = status_error(&response.json().unwrap_or_else(of_proxy).with_code(response.status));
    if says_not_found(response) { error.for_missing_object() } else { error }
}
