mod certificates;
mod credentials;
mod limits;
mod routes;
mod stub;

use std::time::Duration;

use axum::Router;
use axum::response::Redirect;
use axum::routing::any;
use http::{Method, StatusCode};
use sandbox::{Fault, Operation, Server, Traffic};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Fence, Http, HttpBuilder, Kube, KubeOptions, install_crypto};
use crate::{ErrorKind, Metrics, Node, Result, Selection, Store};

async fn serve(traffic: &Traffic) -> Server {
    let missing =
        json!({"kind": "Status", "code": 404, "reason": "NotFound", "details": {"name": "vm"}});
    let routes = Router::new()
        .route("/token", any(async || r#"{"token": "hunter2"}"#))
        .route("/moved", any(async || Redirect::temporary("/token")))
        .route("/missing", any(async move || (StatusCode::NOT_FOUND, missing.to_string())));
    traffic.serve(routes, |_, _| Operation::read("call")).await.unwrap()
}

fn http(fence: &Fence) -> Http {
    install_crypto();
    HttpBuilder::new(Metrics::default(), fence.clone()).without_proxy().build().unwrap()
}

#[tokio::test]
async fn every_way_to_fail_is_an_error_that_names_its_limit_and_no_secret() {
    let (traffic, http) = (Traffic::default(), http(&Fence::opened()));
    let server = serve(&traffic).await;
    let call = || {
        http.read(
            "getToken",
            http.request(Method::GET, format!("{}/token?signature=hunter2", server.url())),
        )
    };
    for (fault, expected) in [
        (Fault::Endless, "over the size limit of 1 MiB"),
        (Fault::Disconnect, "getToken: "),
        (Fault::CutOff, ""),
        (Fault::Html(200), "is not the JSON that was expected"),
        (Fault::Delay(Duration::ZERO), "unexpected value at line 1"),
        (Fault::Throttle(2), "HTTP 429"),
    ] {
        traffic.fail("call", 1, fault);
        let response = call().with_limit(1 << 20).send().await;
        let error = response
            .and_then(|response| response.json::<std::collections::HashMap<String, u8>>())
            .unwrap_err();
        assert!(
            error.to_string().contains(expected) && !error.to_string().contains("hunter2"),
            "{fault:?}: {error}"
        );
        assert_eq!(
            error.retry_after(),
            (error.kind() == ErrorKind::Throttled).then_some(Duration::from_secs(2))
        );
    }
    traffic.fail("call", 1, Fault::Hang);
    let error = call().with_deadline(Duration::from_millis(50)).send().await.err().unwrap();
    assert_eq!(error.to_string(), "getToken: no response within the deadline of 50ms");
}

#[tokio::test]
async fn only_a_leader_within_its_lease_writes_and_nobody_follows_a_redirect() {
    let (traffic, fence) = (Traffic::default(), Fence::default());
    let (server, http) = (serve(&traffic).await, http(&fence));
    let kube = Kube::new(
        kube::Config::new(server.url().parse().unwrap()),
        KubeOptions::new(&Metrics::default(), &fence),
    )
    .unwrap();
    let request = || http.request(Method::POST, format!("{}/moved", server.url()));
    let writes = async || {
        (
            http.write("w", request()).send().await.is_ok(),
            kube.create::<Value>("/token", &json!({})).await.is_ok(),
        )
    };
    assert_eq!(writes().await, (false, false));
    fence.open_until(Instant::now());
    assert_eq!((writes().await, traffic.total()), ((false, false), 0));
    assert_eq!(http.read("r", request()).send().await.unwrap().status, 307);
    fence.open_until(Instant::now() + Duration::from_secs(600));
    assert_eq!(writes().await, (true, true));
}

#[tokio::test]
async fn only_the_api_servers_own_not_found_means_absent() {
    install_crypto();
    let traffic = Traffic::default();
    let server = serve(&traffic).await;
    let options = KubeOptions::new(&Metrics::default(), &Fence::opened());
    let kube = Kube::new(kube::Config::new(server.url().parse().unwrap()), options).unwrap();
    let get = async |path| -> Result<Option<Value>> { kube.get(path).await };
    assert_eq!(get("/missing").await, Ok(None));
    assert_eq!(get("/no-such-kind").await.unwrap_err().status(), Some(404));
    traffic.fail("call", 1, Fault::Html(404));
    assert_eq!(get("/missing").await.unwrap_err().status(), Some(404));
}

#[tokio::test]
async fn a_store_refuses_an_endless_response_and_endless_paging_and_doubts_an_empty_listing() {
    install_crypto();
    let traffic = Traffic::default();
    let page = |items: Value, token: &str| {
        json!({"metadata": {"resourceVersion": "1", "continue": token}, "items": items}).to_string()
    };
    let endless = page(json!(vec![json!({"metadata": {"name": "again"}}); 5000]), "more");
    let empty = page(json!([]), "");
    let routes = Router::new()
        .route("/api/v1/nodes", any(async move || endless))
        .route("/api/v1/namespaces/empty/nodes", any(async move || empty));
    let server = traffic.serve(routes, |_, _| Operation::read("call")).await.unwrap();
    let options = KubeOptions::new(&Metrics::default(), &Fence::opened());
    let kube = Kube::new(kube::Config::new(server.url().parse().unwrap()), options).unwrap();
    let list = async |selection| {
        Store::<Node>::new(&kube, selection).synced().await.map_err(|error| error.to_string())
    };
    assert_eq!(list(Selection::namespace("empty")).await, Ok(()));
    assert!(traffic.total() >= 2);
    assert_eq!(
        list(Selection::all()).await.unwrap_err(),
        "watching nodes: the listing is over the limit of 100000 objects"
    );
    traffic.inject(|_| Some(Fault::Endless));
    assert_eq!(
        list(Selection::all()).await.unwrap_err(),
        "watching nodes: the response is over the size limit of 32 MiB"
    );
}
