//! The HTTP client for cloud APIs. Its errors never hold a URL, which may be signed.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Response};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Bytes;
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use reqwest::{IntoUrl, Method, RequestBuilder};
use rustls::pki_types::CertificateDer;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use super::budget::{ByteBudget, MAX_RESPONSE_BYTES, Reservation};
use super::keepalive::{LONGEST_IDLE, PING_AFTER, PING_DEADLINE};
use super::rate_limiter::{LONGEST_PAUSE, RateLimiter};
use super::{Fence, Proxies, tls};
use crate::host::if_simulated;
use crate::metrics::names::{CLOUD_REQUEST_DURATION, CLOUD_REQUESTS};
use crate::panics::contain_async;
use crate::{Error, ErrorKind, Metrics, Result};

const DEADLINE: Duration = Duration::from_secs(30);
const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const IN_FLIGHT: usize = 64;
/// Only an error's first words are ever shown, so the rest is left unread.
const MAX_ERROR_BYTES: usize = 256 << 10;

/// The body of a response.
pub(crate) type Chunks = UnsyncBoxBody<Bytes, Error>;

/// Options for an [`Http`] client, from [`Setup::http`](crate::Setup::http).
#[must_use]
pub struct HttpBuilder {
    client: reqwest::ClientBuilder,
    /// The authorities to trust beside the system's. With `None`, no certificate is verified.
    roots: Option<Vec<CertificateDer<'static>>>,
    metrics: Metrics,
    fence: Fence,
}

impl HttpBuilder {
    pub(crate) fn new(metrics: Metrics, fence: Fence) -> Self {
        let client = reqwest::Client::builder()
            .pool_idle_timeout(LONGEST_IDLE)
            .http2_keep_alive_while_idle(true)
            .http2_keep_alive_interval(PING_AFTER)
            .http2_keep_alive_timeout(PING_DEADLINE)
            .connect_timeout(CONNECT_DEADLINE)
            // A redirect would carry credentials to a place that nobody configured.
            .redirect(reqwest::redirect::Policy::none());
        Self { client, roots: Some(Vec::new()), metrics, fence }
    }

    pub(crate) fn with_user_agent(self, user_agent: HeaderValue) -> Self {
        Self { client: self.client.user_agent(user_agent), ..self }
    }

    pub(crate) fn with_proxies(self, proxies: Proxies) -> Self {
        let proxy =
            reqwest::Proxy::custom(move |url| proxies.for_cloud(&url.as_str().parse().ok()?));
        Self { client: self.client.proxy(proxy), ..self }
    }

    /// Whether to skip verifying the server's certificate.
    pub fn accept_invalid_certificates(self, accept: bool) -> Self {
        Self { roots: self.roots.filter(|_| !accept), ..self }
    }

    /// Also trusts the certificate authorities in this PEM text.
    pub fn with_root_certificates(self, pem: &str) -> Result<Self> {
        let roots = tls::parse_chain(pem.as_bytes());
        Ok(self.trusting(roots.map_err(|_| Error::invalid("it holds no PEM certificate"))?))
    }

    pub(crate) fn trusting(self, more: Vec<CertificateDer<'static>>) -> Self {
        Self { roots: self.roots.map(|roots| [roots, more].concat()), ..self }
    }

    /// Ignores `HTTP_PROXY` and its like, for a link-local service.
    pub fn without_proxy(self) -> Self {
        Self { client: self.client.no_proxy(), ..self }
    }

    /// The client. It follows no redirect and keeps at most 64 calls in flight.
    pub fn build(self) -> Result<Http> {
        let client = secure(self.client, self.roots)?.build().map_err(|cause| {
            Error::from_source(cause)
                .with_kind(ErrorKind::Invalid)
                .context("setting up the HTTP client")
        })?;
        Ok(Http {
            client,
            limiter: Arc::new(RateLimiter::new(IN_FLIGHT, None)),
            budget: ByteBudget::default(),
            metrics: self.metrics,
            fence: self.fence,
        })
    }
}

fn secure(
    client: reqwest::ClientBuilder,
    roots: Option<Vec<CertificateDer<'static>>>,
) -> Result<reqwest::ClientBuilder> {
    // Loading the system's certificates would be most of the cost of a simulated start.
    if_simulated!(_ => Ok(client.tls_certs_only([])));
    Ok(match roots {
        Some(roots) => client.tls_backend_preconfigured(tls::client_config(roots)?),
        None => client.danger_accept_invalid_certs(true),
    })
}

/// A client for one cloud API. Clones share connections and pauses.
#[derive(Clone)]
pub struct Http {
    client: reqwest::Client,
    limiter: Arc<RateLimiter>,
    budget: ByteBudget,
    metrics: Metrics,
    fence: Fence,
}

impl Http {
    /// The most pages that one listing may have.
    pub const MAX_PAGES: usize = super::paging::MAX_PAGES;

    /// Starts a request, to be passed to [`read`](Self::read) or [`write`](Self::write).
    pub fn request(&self, method: Method, url: impl IntoUrl) -> RequestBuilder {
        self.client.request(method, url)
    }

    /// A call that changes nothing in the cloud, whatever its method. `operation` labels its metrics.
    pub fn read(&self, operation: &'static str, request: RequestBuilder) -> Call<'_> {
        Call {
            http: self,
            operation,
            request,
            is_write: false,
            deadline: DEADLINE,
            limit: MAX_RESPONSE_BYTES,
            heeds_429: true,
            pause_in_body: |_| None,
        }
    }

    /// A call that changes something. It is withheld unless this replica is the leader.
    pub fn write(&self, operation: &'static str, request: RequestBuilder) -> Call<'_> {
        Call { is_write: true, ..self.read(operation, request) }
    }

    /// Slows every caller as a 429 does, for a cloud that says so in another way. Returns the pause.
    pub fn throttle(&self, asked: Option<Duration>) -> Duration {
        self.limiter.throttle(asked)
    }
}

/// A request that is ready to be sent.
#[must_use]
pub struct Call<'a> {
    http: &'a Http,
    operation: &'static str,
    request: RequestBuilder,
    is_write: bool,
    deadline: Duration,
    limit: usize,
    heeds_429: bool,
    pause_in_body: fn(&[u8]) -> Option<Duration>,
}

impl Call<'_> {
    /// The time allowed for the whole response, in place of 30 s.
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// The largest response in bytes, in place of 32 MiB.
    pub fn with_limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Hands back a 429 as an ordinary response, for a call where it means something else.
    pub fn without_throttling(self) -> Self {
        Self { heeds_429: false, ..self }
    }

    /// For a cloud whose 429 gives the pause in its body, and not in `Retry-After`.
    pub fn with_pause_in_body(self, pause_in_body: fn(&[u8]) -> Option<Duration>) -> Self {
        Self { pause_in_body, ..self }
    }

    /// Sends it once. Any status is an [`Answer`], except that a 429 pauses every caller and is a
    /// [throttled](ErrorKind::Throttled) error. Other errors have no [`status`](Error::status).
    /// A 503 with `Retry-After` pauses every caller too.
    pub async fn send(self) -> Result<Answer> {
        let Self { http, operation, request, is_write, deadline, limit, heeds_429, pause_in_body } =
            self;
        let _permit = http.limiter.acquire().await;
        let start = Instant::now();
        let exchange = async { read(fetch(request).await?, http.budget.reserve(limit)).await };
        // The exchange takes kilobytes. Unless it is boxed, every future above it holds several copies,
        // even while it waits for its turn.
        let exchange = Box::pin(exchange);
        let response = within(deadline, http.fence.guard(is_write, contain_async(exchange))).await;
        let code = response
            .as_ref()
            .map_or_else(|_| "error".to_owned(), |response| response.status.to_string());
        http.metrics.increment(&CLOUD_REQUESTS, &[operation, &code]);
        http.metrics.observe(&CLOUD_REQUEST_DURATION, &[operation], start.elapsed());
        tracing::trace!(operation, code, elapsed = ?start.elapsed(), "cloud call");
        let response = response.map_err(|error| error.context(operation))?;
        if response.status == 429 && heeds_429 {
            let asked = retry_after(&response.headers).or_else(|| pause_in_body(&response.body));
            let pause = http.limiter.throttle(asked);
            let error = Error::from_status(429, "the cloud asks for fewer requests");
            return Err(error.with_retry_after(pause).context(operation));
        }
        match retry_after(&response.headers).filter(|_| response.status == 503) {
            Some(asked) => _ = http.limiter.throttle(Some(asked)),
            None => http.limiter.succeed(),
        }
        Ok(response)
    }
}

/// Reads a response to its end, within the limits of `reservation`.
pub(super) async fn read(
    response: Response<Chunks>,
    mut reservation: Reservation,
) -> Result<Answer> {
    let (head, mut chunks) = response.into_parts();
    let mut body = Vec::new();
    while let Some(frame) = chunks.frame().await {
        let chunk = frame?.into_data().unwrap_or_default();
        reservation.grow(&chunk)?;
        body.extend_from_slice(&chunk);
        if !head.status.is_success() && body.len() >= MAX_ERROR_BYTES {
            body.truncate(MAX_ERROR_BYTES);
            break;
        }
    }
    Ok(Answer { status: head.status.as_u16(), headers: head.headers, body })
}

async fn fetch(request: RequestBuilder) -> Result<Response<Chunks>> {
    if_simulated!(process => process.fetch(request).await);
    let failed = |cause: reqwest::Error| tls::explain(Error::from_source(cause.without_url()));
    let response = Response::from(request.send().await.map_err(failed)?);
    Ok(response.map(|body| body.map_err(failed).boxed_unsync()))
}

/// Runs a call, and fails it once `deadline` has passed.
pub(super) async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    let late = |_| Error::transient(format!("no response within the deadline of {deadline:?}"));
    timeout(deadline, call).await.map_err(late)?
}

/// The pause that a server asks for, in seconds or as a date, up to the longest that we grant.
pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(http::header::RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || {
        let date = DateTimeParser::new().parse_timestamp(text).ok()?;
        Duration::try_from(date.duration_since(crate::now())).ok()
    };
    let pause = text.parse().ok().map(Duration::from_secs).or_else(until_date)?;
    Some(pause.min(LONGEST_PAUSE))
}

/// A complete response. It has no `Debug`, since it may hold a token.
#[doc(alias = "Response")]
#[non_exhaustive]
pub struct Answer {
    /// The HTTP status.
    pub status: u16,
    /// The whole body or, unless the status is 2xx, its first 256 KiB.
    pub body: Vec<u8>,
    pub(super) headers: HeaderMap,
}

impl Answer {
    /// Whether the status is 2xx.
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// A header's value, if it is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The body as JSON. The error says where it went wrong, and never quotes a value.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|cause| {
            let fault = match cause.to_string() {
                missing if missing.starts_with("missing field") => missing,
                _ if cause.is_data() => {
                    format!("unexpected value at line {} column {}", cause.line(), cause.column())
                }
                syntax => syntax,
            };
            Error::transient(format!(
                "the response (HTTP {}) is not the JSON that was expected: {fault}",
                self.status
            ))
        })
    }
}
