//! What lies between a client and its server: proxies, handshakes and who we say we are.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use http::Method;
use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;

use super::stub::{Stub, failure, sent};
use crate::{Http, Result};

/// Serves until the test ends.
pub async fn listen<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = std::io::Result<()>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    address
}

/// Speaks SOCKS 5 or HTTP's CONNECT, always to `target`, and reports each opening message.
async fn proxy(target: SocketAddr) -> (SocketAddr, mpsc::UnboundedReceiver<String>) {
    let (sender, greetings) = mpsc::unbounded_channel();
    let serve = move |mut client: TcpStream| {
        let sender = sender.clone();
        async move {
            let mut message = [0; 1024];
            let length = client.read(&mut message).await?;
            sender.send(String::from_utf8_lossy(&message[..length]).into_owned()).ok();
            if message[0] == 5 {
                client.write_all(&[5, 0]).await?;
                let _request = client.read(&mut message).await?;
                client.write_all(&[5, 0, 0, 1, 127, 0, 0, 1, 0, 0]).await?;
            } else {
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            }
            copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await.map(drop)
        }
    };
    (listen(serve).await, greetings)
}

pub async fn get(http: &Http, url: String) -> Result<Value> {
    http.read("get", http.request(Method::GET, url)).send().await?.json()
}

/// `me:p@ss` in Base64.
const LOGIN: &str = "Basic bWU6cEBzcw==";

#[tokio::test]
async fn a_kubeconfig_may_name_a_socks_or_an_http_proxy() {
    let stub = Stub::start(Router::new()).await;
    let (address, mut greetings) = proxy(stub.server.address()).await;
    for (prefix, greeting) in [("http://me:p%40ss@", LOGIN), ("socks5://", "\u{5}")] {
        let cluster = format!("certificate-authority: ca.crt, proxy-url: '{prefix}{address}'");
        let kube = stub.kube_from(stub.kubeconfig(&cluster, "")).await.unwrap();
        assert_eq!(sent(&kube, "authorization").await, Ok(Value::Null));
        assert!(greetings.try_recv().unwrap().contains(greeting));
    }
    let error = failure(
        stub.kube_from(stub.kubeconfig("proxy-url: 'ftp://me:hunter2@127.0.0.1'", "")).await,
    );
    assert!(error.contains("socks5://") && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn a_cloud_is_reached_through_the_environments_proxy() {
    let mut stub = Stub::start(Router::new()).await;
    let (address, mut greetings) = proxy(stub.server.address()).await;
    let url = format!("{}/headers/authorization", stub.server.url());
    for (prefix, exempt, greeting) in [
        ("socks5://", "", Some("\u{5}")),
        ("", "a,,b,", Some("CONNECT")),
        ("http://me:p%40ss@", "", Some(LOGIN)),
        ("", &stub.server.address().to_string(), None),
    ] {
        stub.environment =
            vec![("HTTPS_PROXY", format!("{prefix}{address}")), ("NO_PROXY", exempt.to_owned())];
        assert_eq!(get(&stub.http().await, url.clone()).await, Ok(Value::Null));
        let seen = greetings.try_recv().ok();
        assert_eq!(seen.is_some(), greeting.is_some(), "{prefix} {exempt}");
        assert!(seen.unwrap_or_default().contains(greeting.unwrap_or_default()));
    }
}

#[tokio::test]
async fn tls_server_name_is_the_name_that_is_verified() {
    let stub = Stub::start(Router::new()).await;
    let ask = async |name| {
        let cluster = format!("certificate-authority: ca.crt, tls-server-name: {name}");
        sent(&stub.kube_from(stub.kubeconfig(&cluster, "")).await?, "authorization").await
    };
    assert_eq!(ask("localhost").await, Ok(Value::Null));
    assert!(failure(ask("other.example").await).contains("a name that the certificate lists"));
}

/// What the two clients say of the server at `address`, when they trust `authority`.
async fn handshake_failures(address: SocketAddr, authority: &str) -> [String; 2] {
    let stub = Stub::start(Router::new()).await;
    stub.files.write("ca.crt", authority).unwrap();
    let url = format!("https://{address}");
    let kubeconfig = stub.kubeconfig("certificate-authority: ca.crt", "");
    let kube = stub.kube_from(kubeconfig.replace(&stub.server.url(), &url)).await.unwrap();
    [failure(sent(&kube, "user-agent").await), failure(get(&stub.http().await, url).await)]
}

/// A server that only shakes hands, with a self-signed certificate.
async fn self_signed_server() -> SocketAddr {
    let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, "stranger");
    let key = KeyPair::generate().unwrap();
    let certificate = params.self_signed(&key).unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(crate::client::crypto().into());
    let config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![certificate.der().clone()],
            PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        );
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let accept = move |stream| futures::TryFutureExt::map_ok(acceptor.accept(stream), drop);
    listen(accept).await
}

#[tokio::test]
async fn an_unknown_authority_and_a_port_without_tls_are_explained() {
    let authority = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap().cert.pem();
    let address = self_signed_server().await;
    for error in handshake_failures(address, &authority).await {
        assert!(error.contains("trust the CA"), "{error}");
    }
    let plain = async |mut stream: TcpStream| {
        let _hello = stream.read(&mut [0; 4096]).await?;
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await
    };
    for error in handshake_failures(listen(plain).await, &authority).await {
        assert!(error.contains("does not speak TLS"), "{error}");
    }
}

#[tokio::test]
async fn a_client_key_that_we_cannot_use_is_explained() {
    let stub = Stub::start(Router::new()).await;
    let certificate = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap().cert;
    stub.files.write("client.crt", certificate.pem()).unwrap();
    let key = "-----BEGIN PRIVATE KEY-----\nMAA=\n-----END PRIVATE KEY-----\n";
    stub.files.write("client.key", key).unwrap();
    let kube = stub.kube("client-certificate: client.crt, client-key: client.key").await;
    let error = failure(kube.map(drop));
    assert!(error.contains("RSA of 2048 bits"), "{error}");
}

#[tokio::test]
async fn both_clients_give_the_binarys_name_and_version() {
    let stub = Stub::start(Router::new()).await;
    let url = format!("{}/headers/user-agent", stub.server.url());
    assert_eq!(get(&stub.http().await, url).await.unwrap(), "ccm-rack/1.2.3");
    assert_eq!(sent(&stub.kube("").await.unwrap(), "user-agent").await.unwrap(), "ccm-rack/1.2.3");
}
