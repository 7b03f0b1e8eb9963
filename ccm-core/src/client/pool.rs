//! Connections to one Kubernetes API server, directly or through a proxy.
//!
//! kube's own client speaks only HTTP/1.1, on which a dead watch looks like a quiet one. reqwest
//! cannot present a kubeconfig's `tls-server-name` while it connects to another host.

use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_rustls::builderstates::WantsProtocols1;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::{Body, ConfigExt};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};

use super::Chunks;
use super::keepalive::{LONGEST_IDLE, PING_AFTER, PING_DEADLINE};
use super::kube_error::load_credentials;
use super::tls::Verifier;
use crate::host::if_simulated;
use crate::{Error, Result};

const CONNECT_DEADLINE: Duration = Duration::from_secs(30);

/// Opens a stream to a server. It is TLS only if the proxy's is.
type Dialer = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

pub(crate) type Connections = BoxCloneSyncService<Request<Body>, Response<Chunks>, BoxError>;

pub(super) fn open(config: &kube::Config) -> Result<Connections> {
    if_simulated!(process => Ok(process.connections()));
    let tls = &tls_config(config)?;
    let name = config.tls_server_name.clone().map(ServerName::try_from).transpose();
    let name = name.map_err(|cause| {
        Error::invalid("tls-server-name is not a host name or an address").with_source(cause)
    })?;
    let secure = || match name.clone() {
        Some(name) => https(tls).with_server_name_resolver(FixedServerNameResolver::new(name)),
        None => https(tls),
    };
    let dialer = dialer(config.proxy_url.as_ref(), tls)?;
    let mut builder = Client::builder(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(LONGEST_IDLE)
        // hyper takes a connection with one watch for idle, once the pool has let go of it.
        .http2_keep_alive_while_idle(true)
        .http2_keep_alive_interval(PING_AFTER)
        .http2_keep_alive_timeout(PING_DEADLINE);
    // Watches use HTTP/2 where the server has it, for its pings.
    let watches = builder.build(secure().enable_all_versions().wrap_connector(dialer.clone()));
    // Other requests use HTTP/1.1, so that one that passes its deadline takes its connection with
    // it, and the next renewal of the Lease gets another.
    let requests = builder.build(secure().enable_http1().wrap_connector(dialer));
    let send = service_fn(move |request: Request<Body>| {
        if is_watch(request.uri()) { &watches } else { &requests }.request(request)
    });
    let boxed = |body: Incoming| body.map_err(Error::from_source).boxed_unsync();
    Ok(Connections::new(send.map_response(move |it| it.map(boxed)).map_err(BoxError::from)))
}

fn tls_config(config: &kube::Config) -> Result<ClientConfig> {
    let mut tls = load_credentials(|| config.rustls_client_config())?;
    let verifier = match &config.root_cert {
        _ if config.accept_invalid_certs => return Ok(tls),
        Some(roots) => {
            let trusted = roots.iter().map(|it| it.clone().into()).collect();
            Verifier { trusted, file: config.root_cert_file.clone() }
        }
        None => Verifier::of_system(Vec::new()),
    };
    tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    Ok(tls)
}

fn is_watch(uri: &Uri) -> bool {
    uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"))
}

fn https(tls: &ClientConfig) -> HttpsConnectorBuilder<WantsProtocols1> {
    HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http()
}

fn dialer(proxy: Option<&Uri>, tls: &ClientConfig) -> Result<Dialer> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(PING_AFTER));
    tcp.set_connect_timeout(Some(CONNECT_DEADLINE));
    let Some(proxy) = proxy else {
        return Ok(Dialer::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)));
    };
    let matcher = Matcher::builder().all(proxy.to_string()).build();
    let proxy = matcher.intercept(&Uri::from_static("https://server")).ok_or_else(unknown_proxy)?;
    match proxy.uri().scheme_str() {
        Some("http" | "https") => {
            let mut tunnel =
                Tunnel::new(proxy.uri().clone(), https(tls).enable_http1().wrap_connector(tcp));
            if let Some(login) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(login.clone());
            }
            Ok(Dialer::new(tunnel.map_err(BoxError::from)))
        }
        Some("socks5" | "socks5h") => {
            let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.to_owned(), password.to_owned());
            }
            Ok(Dialer::new(socks.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)))
        }
        _ => Err(unknown_proxy()),
    }
}

pub(super) fn unknown_proxy() -> Error {
    Error::invalid("the proxy is not a URL that starts with http://, https:// or socks5://")
        .remedy("correct proxy-url, HTTPS_PROXY or HTTP_PROXY")
}
