//! The clients against a real API server, through failovers, restores, large objects and panics.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use http::Method;
use sandbox::{ControlPlane, Relay, objects, until};
use serde_json::json;

use super::Fixture;
use crate::client::{Fence, KubeOptions, install_crypto, kubeconfig};
use crate::{Context, Controller, HttpBuilder, Kube, Metrics, Node, Selection, Service, Store};

fn address(cluster: &ControlPlane) -> Result<SocketAddr> {
    Ok(cluster.url().trim_start_matches("https://").parse()?)
}

fn administrator(cluster: &ControlPlane, address: SocketAddr) -> Result<Kube> {
    install_crypto();
    let mut config = kubeconfig::from_file(&cluster.admin_kubeconfig().to_string_lossy())?;
    config.cluster_url = format!("https://{address}").parse()?;
    Ok(Kube::new(config, KubeOptions::new(&Metrics::default(), &Fence::opened()))?)
}

/// Moves the clients' clock on, and lets their connections act at each second.
async fn skip_seconds(seconds: u32) {
    tokio::time::pause();
    for _ in 0..seconds {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    tokio::time::resume();
}

async fn until_named(store: &Store<Node>, names: &[&str]) -> Result<()> {
    until(&format!("the store holds {names:?}"), || async {
        Ok(store.all().iter().map(|node| node.name()).eq(names.iter().copied()))
    })
    .await
}

#[tokio::test]
async fn connections_that_a_failover_swallowed_are_replaced_within_45_seconds() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let relay = Relay::start(address(&cluster)?).await?;
    let store = Store::new(&administrator(&cluster, relay.address())?, Selection::all());
    let http = HttpBuilder::new(Metrics::default(), Fence::opened())
        .without_proxy()
        .with_root_certificates(cluster.ca_pem())?
        .build()?;
    let url = format!("https://{}/livez/ping", relay.address());
    // The API server keeps no connection of an anonymous caller.
    let login = cluster.request(Method::GET, "/").body(())?.headers().clone();
    let cloud_call =
        || http.read("ping", http.request(Method::GET, &url).headers(login.clone())).send();
    store.synced().await?;
    cluster.add_node(&objects::node("a")).await?;
    until_named(&store, &["a"]).await?;
    cloud_call().await?;

    relay.swallow_connections();
    cluster.add_node(&objects::node("b")).await?;
    skip_seconds(45).await;
    cloud_call().await?;
    until_named(&store, &["a", "b"]).await?;
    assert!(store.fetch("", "b").await?.is_some());
    Ok(())
}

#[tokio::test]
async fn a_store_lists_again_after_etcd_is_restored() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    cluster.add_node(&objects::node("a")).await?;
    cluster.back_up()?;
    let store = Store::new(&administrator(&cluster, address(&cluster)?)?, Selection::all());
    store.synced().await?;
    // More revisions than the API server's next start will make up for.
    for revision in 0..100 {
        let labels = json!({"metadata": {"labels": {"revision": revision.to_string()}}});
        cluster.patch_node("a", &labels).await?;
    }
    cluster.add_node(&objects::node("lost")).await?;
    until_named(&store, &["a", "lost"]).await?;

    cluster.restore().await?;
    cluster.add_node(&objects::node("new")).await?;
    until_named(&store, &["a", "new"]).await
}

#[tokio::test]
async fn a_page_that_is_too_large_is_asked_for_in_smaller_ones() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let bulky = json!({
        "metadata": {"annotations": {"bulk": "x".repeat(250_000)}},
        "spec": {"type": "ClusterIP"},
    });
    for index in 0..140 {
        let service = objects::service(&format!("bulky-{index}"));
        cluster.add_service(&objects::merged(service, bulky.clone())).await?;
    }
    let kube = administrator(&cluster, address(&cluster)?)?;
    let store = Store::<Service>::new(&kube, Selection::all());
    store.synced().await?;
    assert_eq!(store.all().len(), 141);
    Ok(())
}

#[tokio::test]
async fn a_panic_in_a_controller_ends_the_manager() -> Result<()> {
    let fixture = Fixture::start().await?;
    let controller = Controller::new("buggy", async |_: Context| panic!("a bug"));
    let replica =
        fixture.run_app(fixture.app().add_controller(controller), &["--controllers=buggy"])?;
    assert!(replica.end().await.unwrap_err().to_string().contains("a bug"));
    Ok(())
}

#[tokio::test]
async fn the_field_manager_is_the_binarys_name() -> Result<()> {
    let fixture = Fixture::start().await?;
    let _replica = fixture.run(&[])?;
    let node = fixture.join("a", "192.0.2.1").await?;
    let managers = objects::items(&node["metadata"]["managedFields"]);
    assert!(managers.iter().any(|entry| entry["manager"] == "ccm-scripted"), "{managers:?}");
    Ok(())
}
