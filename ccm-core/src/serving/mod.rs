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

use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::OptionFuture;
use http::StatusCode;
use http::request::Parts;
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpStream};

use self::authentication::Authenticator;
use self::authorization::Authorizer;
pub(crate) use self::options::{FLAGS, Options};
pub(crate) use self::pages::Endpoints;
use self::pages::{Pages, Response, text};
use self::tls::Tls;
use crate::client::KubeOptions;
use crate::{Error, Result};

/// Binds the ports and reads the certificates, then returns the future that serves. That future
/// never ends; dropping it closes the ports and every connection.
pub(crate) async fn start(
    options: Options,
    endpoints: Endpoints,
    client: &KubeOptions,
) -> Result<impl Future<Output = ()> + Send + use<>> {
    let pages = Arc::new(Pages::new(endpoints));
    let secure = OptionFuture::from(
        options.secure.map(|secure| start_secure(secure, pages.clone(), client.clone())),
    );
    let secure = OptionFuture::from(secure.await.transpose()?);
    let plain =
        OptionFuture::from(options.metrics_address.map(|address| start_plain(address, pages)));
    let plain = OptionFuture::from(plain.await.transpose()?);
    Ok(async {
        tokio::join!(secure, plain, std::future::pending::<()>());
    })
}

async fn start_secure(
    options: options::Secure,
    pages: Arc<Pages>,
    client: KubeOptions,
) -> Result<impl Future<Output = ()>> {
    let address = options.address;
    let listener = listener::bind(address, options.share_port).map_err(|error| {
        Error::invalid(format!("cannot listen on {address}: {error}"))
            .with_source(error)
            .remedy("choose another --bind-address or --secure-port, or 0 for no port")
    })?;
    let authenticator = Authenticator::new(options.authentication, &client).await?;
    let authorizer = Authorizer::new(options.authorization, &client)?;
    let tls = Tls::new(options.tls, address.ip(), authenticator.takes_certificates())?;
    tracing::info!("serving health checks and metrics on https://{address}");
    let server = Arc::new(SecureServer { tls, authenticator, authorizer, pages });
    Ok(listener::accept_forever(listener, move |stream| server.clone().serve(stream)))
}

async fn start_plain(address: String, pages: Arc<Pages>) -> Result<impl Future<Output = ()>> {
    let bind = async || -> std::io::Result<TcpListener> {
        // As in Go, a name that has addresses of both families means its IPv4 one.
        let found = tokio::net::lookup_host(&address).await?.min_by_key(|found| found.is_ipv6());
        listener::bind(found.ok_or(std::io::ErrorKind::AddrNotAvailable)?, false)
    };
    let listener = bind().await.map_err(|error| {
        Error::invalid(format!("cannot listen on {address}: {error}"))
            .with_source(error)
            .remedy("choose another --metrics-address, or leave it empty")
    })?;
    tracing::info!("serving metrics on http://{address}");
    Ok(listener::accept_forever(listener, move |stream| {
        let pages = pages.clone();
        listener::http1(stream, move |request| std::future::ready(pages.metrics_only(&request)))
    }))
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
        let respond = move |request| self.clone().respond(chain.clone(), request);
        match session.alpn_protocol() {
            Some(b"h2") => listener::http2(stream, respond).await,
            _ => listener::http1(stream, respond).await,
        }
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
    let listener = listener::bind(address, false)
        .map_err(|cause| Error::from_source(cause).context(format!("listening on {address}")))?;
    let serve = |stream| {
        let text = text.clone();
        listener::http1(stream, move |_| std::future::ready(http::Response::new(text.clone())))
    };
    listener::accept_forever(listener, serve).await;
    Ok(())
}
