//! The whole provider against a server that responds with anything.

use std::sync::Arc;

use axum::http::Uri;
use axum::response::IntoResponse;
use axum::{Json, Router};
use ccm_core::Presence;
use ccm_core::testing::{Harness, node};
use proptest::prelude::*;
use sandbox::{Scratch, kubeconfig};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::Harvester;
use crate::fixtures::{any_text, mutated, vmi};

fn machine() -> Value {
    let machine = vmi(&[("default/vlan1", "enp1s0", &["192.0.2.1", "fd00::1"]), ("", "", &[])]);
    sandbox::objects::merged(
        machine,
        json!({"metadata": {"namespace": "tenant", "uid": "1"}, "status": {"ready": true}}),
    )
}

/// Looks a Node up in a Harvester whose every VM and VMI is `object`.
async fn look_up(
    object: Value,
    provider_id: &str,
    flags: Vec<String>,
) -> anyhow::Result<Vec<Presence>> {
    let object = Arc::new(object);
    let respond = async move |uri: Uri| match uri.query() {
        Some(query) if query.contains("watch=") => std::future::pending().await,
        Some(_) => {
            Json(json!({"metadata": {"resourceVersion": "1"}, "items": [*object]})).into_response()
        }
        None => Json(&*object).into_response(),
    };
    let (listener, dir) = (TcpListener::bind("127.0.0.1:0").await?, Scratch::new()?);
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().fallback(respond)).into_future());
    let config = dir.write("config", kubeconfig(&url, "", "token", "tenant"))?;
    let flags = [vec![format!("--cloud-config={}", config.display())], flags].concat();
    let harness = match Harness::connect(&Harvester, &flags, &[]).await {
        Err(_) if flags.len() > 1 => return Ok(Vec::new()),
        connected => connected?,
    };
    let node = node(json!({"metadata": {"name": "vm"}, "spec": {"providerID": provider_id}}));
    let results = [harness.lookup(&node).await, harness.lookup_directly(&node).await];
    harness.list().await.ok();
    Ok(results.into_iter().flatten().collect())
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn fuzz_any_flags_provider_id_and_machine_find_only_the_vm_with_that_id(
        object in mutated(machine()),
        provider_id in prop_oneof!["(harvester://1?)?", "(?s)(harvester://)?.{0,20}"],
        flag in prop::option::weighted(0.3, (
            "cluster-name|management-network|node-ip-cidr|node-exclude-ip-ranges",
            any_text(),
        )),
    ) {
        let flags = Vec::from_iter(flag.map(|(name, value)| format!("--{name}={value}")));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        for presence in runtime.block_on(look_up(object, &provider_id, flags)).unwrap() {
            if let Presence::Found(instance) = presence && !provider_id.is_empty() {
                prop_assert_eq!(&instance.provider_id, &provider_id);
            }
        }
    }
}
