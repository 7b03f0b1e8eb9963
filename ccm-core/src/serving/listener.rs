//! Sockets: binding as Go does, and a bounded set of connections.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures::FutureExt;
use http::Request;
use http::request::Parts;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::pages::Response;

/// Past this the oldest connection is closed. Refusing the newest instead would let idle ones lock out the probes.
pub(super) const MAX_CONNECTIONS: usize = 128;
const MAX_STREAMS: u32 = 16;
const MAX_HEADER_BYTES: u32 = 64 * 1024;
const BACKLOG: u32 = 128;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// An unspecified address stands for both IP families, on a host that has both.
pub(super) fn bind(address: SocketAddr, share_port: bool) -> io::Result<TcpListener> {
    let (socket, address) = match (address, TcpSocket::new_v6()) {
        (_, Ok(socket)) if address.ip().is_unspecified() => {
            (socket, (Ipv6Addr::UNSPECIFIED, address.port()).into())
        }
        (SocketAddr::V6(_), socket) => (socket?, address),
        (SocketAddr::V4(_), _) => (TcpSocket::new_v4()?, address),
    };
    // Go sets this on every listener. Without it a restart would wait for the old connections to time out.
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(share_port)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Serves each connection in a task of its own. Dropping the future closes them all.
pub(super) async fn accept_forever<F>(listener: TcpListener, serve: impl Fn(TcpStream) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut connections = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                connections.retain(|connection| !connection.is_finished());
                if connections.len() >= MAX_CONNECTIONS {
                    connections.pop_front();
                }
                #[expect(clippy::disallowed_methods, reason = "a simulation serves nothing")]
                connections.push_back(AbortOnDropHandle::new(tokio::spawn(serve(stream))));
            }
            Err(error) => {
                tracing::debug!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

/// Answers the requests of one connection. No page takes a body.
pub(super) async fn serve<F: Future<Output = Response> + Send + 'static>(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    is_http2: bool,
    respond: impl Fn(Parts) -> F,
) {
    let server = auto::Builder::new(TokioExecutor::new());
    let mut server = if is_http2 { server.http2_only() } else { server.http1_only() };
    server.http1().max_buf_size(MAX_HEADER_BYTES as usize);
    server.http2().max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEADER_BYTES);
    let service = service_fn(move |request: Request<Incoming>| {
        respond(request.into_parts().0).map(Ok::<_, Infallible>)
    });
    if let Err(error) = server.serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!("a connection ended: {error}");
    }
}

/// Answers plain HTTP for ever.
pub(super) async fn serve_plain(
    listener: TcpListener,
    respond: impl Fn(Parts) -> Response + Clone + Send + 'static,
) {
    let connect = move |stream| {
        let respond = respond.clone();
        serve(stream, false, move |request| std::future::ready(respond(request)))
    };
    accept_forever(listener, connect).await;
}
