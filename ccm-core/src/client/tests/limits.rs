//! What a response may cost, and how long a server may ask us to wait.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::routing::any;
use http::header::RETRY_AFTER;
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::stub::{Stub, failure};
use crate::{Answer, Http, Locked, Node, Result, Selection, Store};

async fn get(stub: &Stub, http: &Http, path: &str) -> Result<Answer> {
    http.read("get", http.request(Method::GET, stub.server.url() + path)).send().await
}

fn empty_objects(key: &str, bytes: usize) -> String {
    format!(r#"{{"{key}": [{}{{}}]}}"#, "{},".repeat(bytes / 3))
}

#[tokio::test]
async fn an_error_response_is_cut_short_and_keeps_its_status() {
    let body = format!(r#"{{"details": {}}}"#, empty_objects("causes", 4 << 20));
    let routes = Router::new().route("/", any(async move || (StatusCode::BAD_GATEWAY, body)));
    let stub = Stub::start(routes).await;
    let response = get(&stub, &stub.http().await, "/").await.unwrap();
    assert_eq!((response.status, response.body.len()), (502, 256 << 10));
    let error = stub.kube("").await.unwrap().get::<Value>("/").await.unwrap_err();
    assert_eq!(error.status(), Some(502));
}

#[tokio::test]
async fn json_that_would_swell_in_memory_is_refused_before_it_is_parsed() {
    let body = empty_objects("items", 1 << 20);
    let stub = Stub::start(Router::new().route("/", any(async move || body))).await;
    for error in [
        failure(get(&stub, &stub.http().await, "/").await),
        failure(stub.kube("").await.unwrap().get::<Value>("/").await),
    ] {
        assert!(error.contains("over the size limit of 2000000 JSON values"), "{error}");
    }
}

#[tokio::test]
async fn a_throttled_listing_waits_as_asked_and_is_no_failure() {
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let seen = arrivals.clone();
    let list = async move || {
        seen.locked().push(Instant::now());
        let page = json!({"metadata": {"resourceVersion": "1"}, "items": [{"metadata": {}}]});
        let status = if seen.locked().len() == 1 { 429 } else { 200 };
        (StatusCode::from_u16(status).unwrap(), [(RETRY_AFTER, "1")], page.to_string())
    };
    let stub = Stub::start(Router::new().route("/api/v1/nodes", any(list))).await;
    let store = Store::<Node>::new(&stub.kube("").await.unwrap(), Selection::all());
    assert_eq!(store.synced().await, Ok(()));
    let arrivals = arrivals.locked();
    assert!(arrivals[1] - arrivals[0] >= Duration::from_secs(1));
}

#[tokio::test]
async fn retry_after_may_be_a_date() {
    let refuse =
        async || (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "Fri, 01 Jan 2100 00:00:00 GMT")]);
    let stub = Stub::start(Router::new().route("/", any(refuse))).await;
    let error = get(&stub, &stub.http().await, "/").await.err().unwrap();
    assert_eq!(error.retry_after(), Some(Duration::from_secs(60)));
}

#[tokio::test]
async fn a_cloud_that_is_unavailable_for_a_stated_time_is_left_alone() {
    let refuse = async || (StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, "1")]);
    let stub = Stub::start(Router::new().route("/", any(refuse))).await;
    let (http, start) = (stub.http().await, Instant::now());
    for _ in 0..2 {
        assert_eq!(get(&stub, &http, "/").await.unwrap().status, 503);
    }
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_watch_that_never_starts_fails_at_the_deadline() {
    let stub = Stub::start(Router::new()).await;
    stub.traffic.fail("*", 1, sandbox::Fault::Hang);
    let kube = stub.kube("").await.unwrap().unrestricted(Duration::from_millis(100));
    let request = "/api/v1/nodes?watch=true";
    let outcome = tokio::time::timeout(sandbox::PATIENCE / 10, kube.stream(request)).await;
    assert!(failure(outcome.expect("it still waits")).contains("deadline"));
}

#[tokio::test]
async fn a_watch_that_is_throttled_is_followed_by_a_new_listing() {
    let count = Arc::new(Mutex::new(0));
    let respond = async move |uri: http::Uri| {
        if uri.query().unwrap().contains("watch=true") {
            return (StatusCode::TOO_MANY_REQUESTS, String::new());
        }
        *count.locked() += 1;
        let node = json!({"metadata": {"name": format!("listing-{}", count.locked())}});
        (StatusCode::OK, json!({"metadata": {"resourceVersion": "1"}, "items": [node]}).to_string())
    };
    let stub = Stub::start(Router::new().route("/api/v1/nodes", any(respond))).await;
    let store = Store::<Node>::new(&stub.kube("").await.unwrap(), Selection::all());
    store.ready().await;
    let is_replaced = || async { Ok(store.get("listing-1").is_none()) };
    sandbox::until("the first listing is replaced", is_replaced).await.unwrap();
}
