//! The loopback listener behind [`Traffic`](super::Traffic). It is our own loop and not
//! `axum::serve`, because a fault must be able to drop a connection with no response.

use std::any::Any;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use axum::body::Body;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::Front;
use crate::pki::Pki;

/// A running server. Dropping it closes the port and every connection.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    ca_pem: Option<String>,
    /// The task that accepts connections or, during a run, the place on its network.
    _listener: Box<dyn Any + Send + Sync>,
}

impl Server {
    pub(super) async fn start(front: Front, has_tls: bool) -> Result<Self> {
        if let Some(network) = crate::run::network() {
            let ca_pem = has_tls.then(Pki::unused_authority).transpose()?;
            let binding = network.bind(move |request| front.clone().respond(request));
            return Ok(Self { address: binding.address, ca_pem, _listener: Box::new(binding) });
        }
        let pki = has_tls.then(Pki::new).transpose()?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let tls = pki.as_ref().map(Pki::acceptor).transpose()?;
        let task = AbortOnDropHandle::new(tokio::spawn(accept(listener, tls, front)));
        Ok(Self { address, ca_pem: pki.map(|pki| pki.ca), _listener: Box::new(task) })
    }

    /// Such as `http://127.0.0.1:41234`, with no slash at the end.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.ca_pem.is_some() { "https" } else { "http" }, self.address)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The authority that signed the certificate of an HTTPS server.
    pub fn ca_pem(&self) -> Option<&str> {
        self.ca_pem.as_deref()
    }
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, front: Front) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else { continue };
        while connections.try_join_next().is_some() {}
        stream.set_nodelay(true).ok();
        let (tls, front) = (tls.clone(), front.clone());
        connections.spawn(async move {
            match tls {
                Some(tls) => converse(tls.accept(stream).await.ok()?, front).await,
                None => converse(stream, front).await,
            }
        });
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    front: Front,
) -> Option<()> {
    let service = hyper::service::service_fn(|request: http::Request<hyper::body::Incoming>| {
        let response = front.clone().respond(request.map(Body::new));
        async { response.await.ok_or("dropped on purpose") }
    });
    Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await.ok()
}
