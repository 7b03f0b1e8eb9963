//! Kubeconfigs are read as kubectl reads them.

use axum::Router;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandbox::Fault;
use serde_json::Value;

use super::stub::{Stub, failure, sent};
use crate::ErrorKind;

async fn authorization(stub: &Stub, user: &str) -> Value {
    sent(&stub.kube(user).await.unwrap(), "authorization").await.unwrap()
}

#[tokio::test]
async fn a_token_with_a_line_break_is_an_error() {
    let stub = Stub::start(Router::new()).await;
    let error = stub.kube(r#"token: "hunter2\n""#).await.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    let error = error.to_string();
    assert!(error.contains("line break") && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn a_server_with_no_scheme_is_an_error() {
    let stub = Stub::start(Router::new()).await;
    let kubeconfig = stub.kubeconfig("", "").replace("https://", "");
    let error = failure(stub.kube_from(kubeconfig).await);
    assert!(error.contains("https://"), "{error}");
}

#[tokio::test]
async fn a_token_file_is_trimmed_and_followed() {
    let stub = Stub::start(Router::new()).await;
    stub.files.write("token", "first-token\n").unwrap();
    let kube = stub.kube("tokenFile: token").await.unwrap();
    for (content, expected) in [
        ("first-token\n", "Bearer first-token"),
        ("second-token\r\n", "Bearer second-token"),
        ("", "Bearer second-token"),
    ] {
        stub.files.write("token", content).unwrap();
        assert_eq!(sent(&kube, "authorization").await.unwrap(), expected);
    }
}

#[tokio::test]
async fn a_token_file_comes_before_a_token() {
    let stub = Stub::start(Router::new()).await;
    let user = "token: stale-token, tokenFile: token";
    assert_eq!(authorization(&stub, user).await, "Bearer stale-token");
    assert!(failure(stub.kube("tokenFile: token").await).contains("token"));
    stub.files.write("token", "good-token").unwrap();
    assert_eq!(authorization(&stub, user).await, "Bearer good-token");
}

#[tokio::test]
async fn an_empty_field_counts_as_absent() {
    let stub = Stub::start(Router::new()).await;
    let cluster = "certificate-authority: ca.crt, certificate-authority-data: '', proxy-url: '', \
                   tls-server-name: ''";
    let user = "client-certificate: '', client-key: '', client-certificate-data: '', \
                client-key-data: '', tokenFile: '', username: '', password: '', token: only-token";
    let kube = stub.kube_from(stub.kubeconfig(cluster, user)).await.unwrap();
    assert_eq!(sent(&kube, "authorization").await.unwrap(), "Bearer only-token");
    assert_eq!(authorization(&stub, "token: ''").await, Value::Null);
}

#[tokio::test]
async fn base64_may_be_wrapped() {
    let stub = Stub::start(Router::new()).await;
    let data = BASE64_STANDARD.encode(stub.server.ca_pem().unwrap());
    let cluster = format!(r#"certificate-authority-data: "{}\n{}\n""#, &data[..76], &data[76..]);
    let kube = stub.kube_from(stub.kubeconfig(&cluster, "")).await.unwrap();
    assert_eq!(sent(&kube, "authorization").await, Ok(Value::Null));
}

#[tokio::test]
async fn a_kubeconfig_may_end_in_a_document_marker() {
    let stub = Stub::start(Router::new()).await;
    let kubeconfig = stub.kubeconfig("certificate-authority: ca.crt", "") + "---\n";
    let kube = stub.kube_from(kubeconfig).await.unwrap();
    assert_eq!(sent(&kube, "authorization").await, Ok(Value::Null));
}

#[tokio::test]
async fn a_plugin_is_found_beside_the_kubeconfig() {
    let stub = Stub::start(Router::new()).await;
    assert_eq!(authorization(&stub, &stub.plugin("token=plugged-in")).await, "Bearer plugged-in");
}

#[tokio::test]
async fn a_plugin_is_run_again_after_a_401_and_only_then() {
    let stub = Stub::start(Router::new()).await;
    let kube = stub.kube(&stub.plugin("token=early-token").replace("./plug", "/bin/sh")).await;
    let kube = kube.unwrap();
    stub.plugin("token=later-token");
    assert_eq!(sent(&kube, "authorization").await.unwrap(), "Bearer early-token");
    stub.traffic.fail("call", 1, Fault::Status(401));
    assert_eq!(sent(&kube, "authorization").await.unwrap_err().status(), Some(401));
    assert_eq!(sent(&kube, "authorization").await.unwrap(), "Bearer later-token");
}

#[tokio::test]
async fn a_plugin_that_goes_wrong_is_an_error_that_quotes_no_output() {
    let stub = Stub::start(Router::new()).await;
    // The first makes a library panic.
    for script in [r"token='hunter2\n'", "echo hunter2; exit 3", "echo '[hunter2'"] {
        let error = failure(stub.kube(&stub.plugin(script).replace("./plug", "/bin/sh")).await);
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_server_that_quotes_the_token_gives_nothing_away() {
    let stub = Stub::start(Router::new()).await;
    stub.files.write("token", "t0ken-in-a-file").unwrap();
    let plugin = stub.plugin("token=t0ken-of-a-plugin").replace("./plug", "/bin/sh");
    for user in ["token: t0ken-inline", "tokenFile: token", &plugin] {
        let error = failure(stub.kube(user).await.unwrap().get::<Value>("/quote").await);
        assert_eq!(error, r#"HTTP 403: "Bearer [redacted]" is unknown"#);
    }
}

#[tokio::test]
async fn a_certificate_file_has_a_size_limit() {
    let stub = Stub::start(Router::new()).await;
    stub.files
        .write("ca.crt", stub.server.ca_pem().unwrap().to_owned() + &" ".repeat(4 << 20))
        .unwrap();
    assert!(failure(stub.kube("").await).contains("over the limit of 4 MiB"));
}
