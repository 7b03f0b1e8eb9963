//! A simulated machine: its network, files, environment and wall clock.

use std::collections::BTreeMap;
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::header::{ACCEPT, HOST};
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes};
use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt};

use super::process::Process;
use crate::client::{Chunks, Connections};
use crate::{App, Error, Locked, Result};

/// A paused clock gives many events one instant. Since a request takes time to arrive, a listing
/// still shows all that happened in the instant in which it began.
const LATENCY: Duration = Duration::from_millis(1);

type Network = BoxCloneSyncService<Request<Full<Bytes>>, Response<Chunks>, Error>;
type Stderr = Arc<dyn Fn(&str) + Send + Sync>;

/// A machine in memory, on which an [`App`] runs as tasks of the caller's runtime. Clones share
/// their files.
///
/// On a paused single-threaded runtime, and after `fastrand::seed`, a run can be repeated exactly.
/// The framework opens no socket there and reads neither the disk nor the real environment. A
/// provider must take the time from [`now`](crate::now), its files from
/// [`Setup`](crate::Setup), and its tasks from [`spawn_vital`](crate::spawn_vital).
#[derive(Clone)]
#[must_use]
pub struct Host {
    network: Network,
    files: Arc<Mutex<BTreeMap<PathBuf, Bytes>>>,
    environment: BTreeMap<String, String>,
    /// What the wall clock showed at that instant.
    clock: (Timestamp, Instant),
    pub(super) stderr: Option<Stderr>,
}

impl Host {
    /// `network` gets every request to the cloud and to Kubernetes, with an absolute URL, 1 ms
    /// after it was sent. Its error stands for a connection that failed. The wall clock shows `now`,
    /// and then follows tokio's.
    pub fn new<S, B>(network: S, now: Timestamp) -> Self
    where
        S: Service<Request<Full<Bytes>>, Response = Response<B>> + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
        S::Error: Into<BoxError>,
        B: Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let network = network.map_err(broken).map_response(|response: Response<B>| {
            response.map(|body| body.map_err(broken).boxed_unsync())
        });
        Self {
            network: BoxCloneSyncService::new(network),
            files: Arc::default(),
            environment: BTreeMap::new(),
            clock: (now, Instant::now()),
            stderr: None,
        }
    }

    /// Sets an environment variable.
    pub fn with_env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.environment.insert(name.into(), value.into());
        self
    }

    /// Hands over each line of standard error. Log lines have no timestamp, and are lost if the
    /// program has installed a `tracing` subscriber of its own.
    pub fn with_stderr(self, receive: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { stderr: Some(Arc::new(receive)), ..self }
    }

    /// Creates or replaces a file.
    pub fn write_file(&self, path: impl Into<PathBuf>, text: impl Into<String>) {
        self.files.locked().insert(path.into(), text.into().into());
    }

    /// Removes a file, if it is there.
    pub fn remove_file(&self, path: impl AsRef<Path>) {
        self.files.locked().remove(path.as_ref());
    }

    /// Starts the program with these arguments after its name. It listens on no port.
    ///
    /// # Panics
    ///
    /// Outside a `LocalRuntime` or a `LocalSet` of tokio's.
    pub fn start(
        &self,
        app: App,
        arguments: impl IntoIterator<Item = impl Into<String>>,
    ) -> Process {
        Process::start(self.clone(), app, arguments.into_iter().map(Into::into).collect())
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.clock.0 + self.clock.1.elapsed()
    }

    pub(crate) fn environment(&self) -> BTreeMap<String, String> {
        self.environment.clone()
    }

    pub(crate) fn open(&self, path: &Path) -> io::Result<Cursor<Bytes>> {
        let file = self.files.locked().get(path).cloned();
        file.map(Cursor::new).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    pub(crate) fn say(&self, text: &str) {
        if let Some(receive) = &self.stderr {
            text.lines().for_each(&**receive);
        }
    }

    /// Sends a request of the cloud's client.
    pub(crate) async fn fetch(&self, request: reqwest::RequestBuilder) -> Result<Response<Chunks>> {
        let request = request.build().and_then(Request::<reqwest::Body>::try_from);
        let mut request = request.map_err(|cause| Error::from_source(cause.without_url()))?;
        request.headers_mut().entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
        send(self.network.clone(), request).await
    }

    /// Takes the requests of a Kubernetes client.
    pub(crate) fn connections(&self) -> Connections {
        let network = self.network.clone();
        let send = tower::service_fn(move |request| send(network.clone(), request));
        Connections::new(send.map_err(BoxError::from))
    }
}

async fn send<B>(network: Network, request: Request<B>) -> Result<Response<Chunks>>
where
    B: Body<Error: Into<BoxError>>,
{
    let (mut head, body) = request.into_parts();
    if let Some(Ok(authority)) = head.uri.authority().map(|it| it.as_str().try_into()) {
        head.headers.insert(HOST, authority);
    }
    let body = body.collect().await.map_err(broken)?.to_bytes();
    sleep(LATENCY).await;
    network.oneshot(Request::from_parts(head, Full::new(body))).await
}

fn broken(cause: impl Into<BoxError>) -> Error {
    Error::from_source(cause)
}
