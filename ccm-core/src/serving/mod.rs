//! The HTTPS server for health checks, metrics and `/configz`, and the plain one for metrics alone.
//!
//! An idle server does nothing: certificates and authorities are read again when a caller needs
//! them, and the API server is asked only about callers that want more than the open paths or bring
//! a token.

mod authentication;
mod authorization;
mod cache;
mod certificate;
mod client_ca;
mod delegate;
mod listener;
mod options;
mod pages;
mod probes;
mod reloaded;
#[cfg(test)]
mod tests;
mod tls;
mod user;

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use http::StatusCode;
use http::request::Parts;
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpStream};

use self::authentication::Authenticator;
use self::authorization::Authorizer;
pub(crate) use self::options::{FLAGS, Options};
pub(crate) use self::pages::Pages;
use self::pages::{Response, text};
use self::tls::Tls;
use crate::client::KubeOptions;
use crate::{Error, Flags, Result};

/// Binds the ports and reads the certificates, then returns the future that serves. That future
/// never ends; dropping it closes the ports and every connection.
pub(crate) async fn start(
    options: Options,
    flags: &Flags,
    pages: Pages,
    client: &KubeOptions,
) -> Result<impl Future<Output = ()> + Send + use<>> {
    let (pages, mut servers) = (Arc::new(pages), vec![std::future::pending().boxed()]);
    if let Some(address) = options.secure {
        let listener =
            listener::bind(address, flags.boolean("permit-port-sharing")).map_err(|error| {
                cannot_listen(address, error)
                    .remedy("choose another --bind-address or --secure-port, or 0 for no port")
            })?;
        let authenticator = Authenticator::new(flags, client).await?;
        let authorizer = Authorizer::new(flags, client)?;
        let tls = Tls::new(flags, address.ip(), authenticator.takes_certificates())?;
        tracing::info!("serving health checks and metrics on https://{address}");
        let server =
            Arc::new(SecureServer { tls, authenticator, authorizer, pages: pages.clone() });
        servers
            .push(listener::accept_forever(listener, move |it| server.clone().serve(it)).boxed());
    }
    if let Some(address) = options.metrics_address {
        let listener = bind_by_name(&address).await.map_err(|error| {
            cannot_listen(&address, error)
                .remedy("choose another --metrics-address, or leave it empty")
        })?;
        tracing::info!("serving metrics on http://{address}");
        servers.push(listener::serve_plain(listener, move |it| pages.metrics_only(&it)).boxed());
    }
    Ok(join_all(servers).map(drop))
}

/// As in Go, a name that has addresses of both families means its IPv4 one.
async fn bind_by_name(address: &str) -> io::Result<TcpListener> {
    let found = tokio::net::lookup_host(address).await?.min_by_key(|found| found.is_ipv6());
    listener::bind(found.ok_or(io::ErrorKind::AddrNotAvailable)?, false)
}

fn cannot_listen(address: impl Display, error: io::Error) -> Error {
    Error::invalid(format!("cannot listen on {address}: {error}")).with_source(error)
}

struct SecureServer {
    tls: Tls,
    authenticator: Authenticator,
    authorizer: Authorizer,
    pages: Arc<Pages>,
}

impl SecureServer {
    async fn serve(self: Arc<Self>, stream: TcpStream) {
        let stream = match self.tls.accept(stream).await {
            Ok(stream) => stream,
            Err(error) => return tracing::debug!("TLS handshake failed: {error}"),
        };
        let (_, session) = stream.get_ref();
        let chain: Arc<[_]> = session.peer_certificates().unwrap_or_default().into();
        let is_http2 = session.alpn_protocol() == Some(b"h2");
        listener::serve(stream, is_http2, move |it| self.clone().respond(chain.clone(), it)).await;
    }

    async fn respond(
        self: Arc<Self>,
        chain: Arc<[CertificateDer<'static>]>,
        request: Parts,
    ) -> Response {
        let Some(user) = self.authenticator.user(&chain, &request.headers).await else {
            return text(StatusCode::UNAUTHORIZED, "the certificate or token is not valid\n");
        };
        let path = request.uri.path();
        match self.authorizer.allows(&user, &request.method, path).await {
            Ok(true) => self.pages.any(&request),
            Ok(false) => {
                text(StatusCode::FORBIDDEN, format!("user {:?} may not have {path:?}\n", user.name))
            }
            Err(_) => text(
                StatusCode::SERVICE_UNAVAILABLE,
                "the API server gave no decision on this request\n",
            ),
        }
    }
}

/// Responds to every plain HTTP request with this text, for ever.
pub(crate) async fn serve_text(address: SocketAddr, text: String) -> Result<()> {
    let listener = listener::bind(address, false).map_err(|error| cannot_listen(address, error))?;
    listener::serve_plain(listener, move |_| Response::new(text.clone())).await;
    Ok(())
}
