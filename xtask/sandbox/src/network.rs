//! The servers of a [`Run`](crate::Run), reached by a function call in place of a socket.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use axum::BoxError;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::response::Response;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use http::{HeaderValue, header};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::lock;

const FIRST_PORT: u16 = 1001;

/// Gives the response to a request, or `None` to drop the connection.
type Respond = dyn Fn(Request) -> BoxFuture<'static, Option<Response>> + Send + Sync;

/// A service that hands each request to the server at the authority of its URI.
///
/// It fails with `ConnectionRefused` if no server is there, and with `ConnectionReset` if the
/// server drops the connection.
#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<Hosts>>);

#[derive(Default)]
struct Hosts {
    by_authority: BTreeMap<String, Host>,
    ports_given: u16,
}

#[derive(Clone)]
struct Host {
    respond: Arc<Respond>,
    closed: CancellationToken,
}

/// A server's place on the network. Dropping it cuts the server's connections.
pub(crate) struct Binding {
    pub address: SocketAddr,
    network: Network,
    _closes: DropGuard,
}

impl Drop for Binding {
    fn drop(&mut self) {
        // The server may own other bindings, so it must be dropped after the lock is released.
        let _host = lock(&self.network.0).by_authority.remove(&self.address.to_string());
    }
}

impl Network {
    pub(crate) fn bind<F: Future<Output = Option<Response>> + Send + 'static>(
        &self,
        respond: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> Binding {
        let mut hosts = lock(&self.0);
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, FIRST_PORT + hosts.ports_given));
        hosts.ports_given += 1;
        let closed = CancellationToken::new();
        let respond = Arc::new(move |request| respond(request).boxed());
        hosts.by_authority.insert(address.to_string(), Host { respond, closed: closed.clone() });
        Binding { address, network: self.clone(), _closes: closed.drop_guard() }
    }

    async fn send(self, mut request: Request) -> Result<Response, Error> {
        let uri = std::mem::take(request.uri_mut());
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        let host = lock(&self.0).by_authority.get(authority).cloned();
        let Host { respond, closed } = host.ok_or(ErrorKind::ConnectionRefused)?;
        // The server sees what HTTP/1.1 would show it.
        let name = HeaderValue::from_str(authority).map_err(Error::other)?;
        request.headers_mut().entry(header::HOST).or_insert(name);
        *request.uri_mut() = uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
        let response = closed.run_until_cancelled(respond(request)).await.flatten();
        Ok(response.ok_or(ErrorKind::ConnectionReset)?.map(|body| cut_when(closed, body)))
    }
}

/// Makes a body that is still being written fail when its server goes away.
fn cut_when(closed: CancellationToken, body: Body) -> Body {
    if body.size_hint().exact().is_some() {
        return body;
    }
    let chunks = body.into_data_stream().take_until(closed.clone().cancelled_owned());
    let reset = move || axum::Error::new(Error::from(ErrorKind::ConnectionReset));
    let end = stream::once(async move { closed.is_cancelled().then(reset).map(Err) });
    Body::from_stream(chunks.chain(end.filter_map(std::future::ready)))
}

impl<B> tower::Service<http::Request<B>> for Network
where
    B: HttpBody<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        self.clone().send(request.map(Body::new)).boxed()
    }
}
