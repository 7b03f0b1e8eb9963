//! The server's certificate and the terms of the handshake.

use std::os::unix::fs::PermissionsExt;

use reqwest::tls::Version;
use sandbox::{Scratch, until};

use super::*;

fn trusting(pem: &str) -> ClientBuilder {
    Client::builder().tls_certs_only([reqwest::Certificate::from_pem(pem.as_bytes()).unwrap()])
}

async fn start_with_files(dir: &Scratch, certificate: &str, key: &str) -> Result<Server> {
    let certificate =
        format!("--tls-cert-file={}", dir.write("tls.crt", certificate).unwrap().display());
    let key = format!("--tls-private-key-file={}", dir.write("tls.key", key).unwrap().display());
    Server::start(&[&certificate, &key]).await
}

#[tokio::test]
async fn a_replaced_certificate_is_served_without_a_restart() {
    let (dir, old, new) = (Scratch::new().unwrap(), Authority::new(), Authority::new());
    let (certificate, key) = old.issue("server", "servers");
    let server = start_with_files(&dir, &certificate.replace('\n', "\r\n"), &key).await.unwrap();
    let verifies = async |authority: &Authority| {
        server.request(trusting(&authority.0.pem()), "/healthz").send().await.is_ok()
    };
    assert!(verifies(&old).await && !verifies(&new).await);

    let (certificate, key) = new.issue("server", "servers");
    dir.write("tls.crt", certificate).unwrap();
    dir.write("tls.key", key).unwrap();
    until("the new certificate is served", || async { Ok(verifies(&new).await) }).await.unwrap();
}

#[tokio::test]
async fn a_bad_pair_is_explained_without_quoting_the_key() {
    let (dir, authority) = (Scratch::new().unwrap(), Authority::new());
    let ((certificate, key), (_, other_key)) =
        (authority.issue("a", "a"), authority.issue("b", "b"));
    let one_line = key.replace('\n', " ");
    for (certificate, key, cause) in [
        (&certificate, &other_key, "belongs to another certificate"),
        (&key, &certificate, "expected certificates"),
        (&certificate, &one_line, "expected an unencrypted private key"),
    ] {
        let error = start_with_files(&dir, certificate, key).await.unwrap_err().to_string();
        assert!(
            error.contains(cause) && error.contains("tls.key") && !error.contains("BEGIN"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn the_certificate_in_cert_dir_is_made_once() {
    let scratch = Scratch::new().unwrap();
    let dir = scratch.path().join("certs");
    let flag = format!("--cert-dir={}", dir.display());
    drop(Server::start(&[&flag]).await.unwrap());
    let certificate = std::fs::read_to_string(dir.join("cloud-controller-manager.crt")).unwrap();
    let key = std::fs::metadata(dir.join("cloud-controller-manager.key")).unwrap();
    assert_eq!(key.permissions().mode() & 0o077, 0);

    let restarted = Server::start(&[&flag]).await.unwrap();
    assert_eq!(status(restarted.request(trusting(&certificate), "/healthz")).await, 200);
}

#[tokio::test]
async fn flags_narrow_the_versions_suites_and_protocols() {
    let over_tls12 = async |flag: &str| {
        let server = Server::start(&[flag]).await.unwrap();
        assert_eq!(status(server.get("/healthz")).await, 200, "TLS 1.3 works with {flag}");
        let request = server.request(careless().tls_version_max(Version::TLS_1_2), "/healthz");
        request.send().await.ok().map(|response| response.version())
    };
    assert_eq!(over_tls12("--tls-min-version=VersionTLS10").await, Some(http::Version::HTTP_2));
    assert_eq!(over_tls12("--disable-http2-serving").await, Some(http::Version::HTTP_11));
    assert_eq!(over_tls12("--tls-min-version=VersionTLS13").await, None);
    // The self-signed certificate has an ECDSA key.
    assert!(
        over_tls12("--tls-cipher-suites=TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384").await.is_some()
    );
    assert!(
        over_tls12("--tls-cipher-suites=TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384").await.is_none()
    );
}
