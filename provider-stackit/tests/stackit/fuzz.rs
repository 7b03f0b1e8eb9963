//! Mutated responses, through every call that the controllers make.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use axum::http::{Method, StatusCode};
use ccm_core::Outcome;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;
use sandbox::{Operation, lock};
use serde_json::{Value, json};

use crate::rig::{MARK, NAME, Rig, TOKEN, UID, made_by_go, node, web};

/// One object that passes for the response to any operation.
fn sample() -> Value {
    let nic = json!({"networkId": "a", "networkName": "b", "ipv4": "10.0.0.1", "publicIp": null});
    let server = json!({"id": UID, "name": "w1", "status": "ACTIVE", "nics": [nic]});
    let credential = json!({"credentialsRef": "c-1", "displayName": NAME, "username": "writer"});
    made_by_go(json!({
        "id": UID, "items": [server], "credential": credential, "credentials": [credential],
        "loadBalancers": [{"name": NAME, "labels": {MARK: UID}}], "message": "ephemeral",
        "status": "STATUS_READY", "version": "lb-1", "externalAddress": "192.0.2.1",
        "errors": [{"type": "TYPE_INTERNAL", "description": ""}],
        "options": {"observability": {"metrics": {"credentialsRef": "c-1", "pushUrl": "u"}}},
    }))
}

/// The JSON pointer of every value.
fn places(value: &Value, at: &str) -> Vec<String> {
    let below = |key: &dyn std::fmt::Display, value| places(value, &format!("{at}/{key}"));
    let mut all: Vec<_> = match value {
        Value::Object(fields) => fields.iter().flat_map(|(key, it)| below(key, it)).collect(),
        Value::Array(items) => items.iter().enumerate().flat_map(|(i, it)| below(&i, it)).collect(),
        _ => Vec::new(),
    };
    all.push(at.to_owned());
    all
}

fn bodies() -> impl Strategy<Value = Vec<u8>> {
    let junk = prop_oneof![
        select(vec![json!(null), json!({}), json!([]), json!([{}]), json!(true), json!(1e300)]),
        select(vec!["", "..", "STATUS_ERROR", "STATUS_TERMINATING", "::"]).prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        "(?s).{0,80}".prop_map(Value::from),
    ];
    let mutated = prop::collection::vec((any::<Index>(), junk), 0..4).prop_map(|edits| {
        let mut body = sample();
        for (place, junk) in edits {
            let place = place.get(&places(&body, "")).clone();
            *body.pointer_mut(&place).expect("the place was just listed") = junk;
        }
        body.to_string().into_bytes()
    });
    prop_oneof![9 => mutated, 1 => any::<Vec<u8>>()]
}

/// Shared listings are spaced out, so the clock jumps over the wait.
async fn later<T>(call: impl Future<Output = T>) -> T {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(1)).await;
    tokio::time::resume();
    call.await
}

#[test]
fn fuzz_responses() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let next = Arc::new(Mutex::new((Vec::new(), [200; 2])));
    let (rig, _server, provider) = runtime.block_on(async {
        let (mut rig, next) = (Rig::new().await?, next.clone());
        let routes = axum::Router::new().fallback(async move |method: Method| {
            let (body, statuses) = lock(&next).clone();
            (StatusCode::from_u16(statuses[usize::from(method != Method::GET)]).unwrap(), body)
        });
        let server = rig
            .traffic()
            .serve(routes, |request, _| match request.method {
                Method::GET => Operation::read("GET"),
                _ => Operation::write("write"),
            })
            .await?;
        rig.config = rig.config.replace(&rig.cloud.url(), &server.url());
        let env = [
            TOKEN,
            ("STACKIT_REMOTEWRITE_ENDPOINT", "https://metrics.example"),
            ("STACKIT_REMOTEWRITE_USER", "writer"),
            ("STACKIT_REMOTEWRITE_PASSWORD", "fuzzed-password"),
        ];
        let provider = rig.connect_with(&env).await?;
        anyhow::Ok((rig, server, provider))
    })?;
    let nodes = [node("w1", &["10.0.0.1", "10.9.0.1"], json!({"spec": {"providerID": UID}}))];
    let status = || prop_oneof![3 => Just(200), 1 => select(vec![400, 401, 403, 404, 409, 500])];
    let outcome =
        TestRunner::new(sandbox::seeded()).run(&(bodies(), [status(), status()]), |case| {
            *lock(&next) = case.clone();
            let (reads_fail, writes_fail) = (case.1[0] != 200, case.1[1] != 200);
            let is_unreadable = reads_fail && case.1[0] != 404;
            let (ensured, deleted, presence, orphans) = runtime.block_on(async {
                (
                    later(provider.ensure_once(&mut web(json!({})), &nodes)).await,
                    later(provider.delete_once(&mut web(json!({})))).await.outcome,
                    later(provider.lookup_directly(&nodes[0])).await,
                    later(provider.orphans(&[])).await,
                )
            });
            let calls = rig.traffic().clear();
            // What cannot be read is never taken for absent, and causes no write.
            if is_unreadable {
                prop_assert!(ensured.outcome.is_err() && deleted.is_err() && presence.is_err());
                prop_assert!(calls.iter().all(|call| call.operation == "GET"));
            }
            prop_assert!(!reads_fail || orphans.is_err());
            let is_ready = matches!(ensured.outcome, Ok(Outcome::Ready(_)));
            prop_assert!(!(is_ready && writes_fail && !ensured.steps.is_empty()), "{ensured:?}");
            Ok(())
        });
    Ok(outcome?)
}
