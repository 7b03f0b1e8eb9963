//! A run: servers in memory, the virtual clock, and what the contract test cannot wait for.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use axum::body::{Body, BodyDataStream};
use axum::response::Response;
use futures::TryStreamExt;
use sandbox::{ControlPlane, EPOCH, Fault, NODES, Run, Traffic, lock, objects};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

async fn get(run: &Run, cluster: &ControlPlane, url: &str) -> std::io::Result<Response> {
    let request = cluster.request(http::Method::GET, url).body(Body::empty());
    run.network().oneshot(request.map_err(std::io::Error::other)?).await
}

async fn next_event(events: &mut BodyDataStream) -> Result<Value> {
    Ok(serde_json::from_slice(&events.try_next().await?.unwrap_or_default())?)
}

#[tokio::test(start_paused = true)]
async fn a_gateway_in_memory_has_faults_and_cuts_its_watches_when_dropped() -> Result<()> {
    let (run, traffic) = (Run::begin(), Traffic::default());
    let cluster = ControlPlane::in_memory()?;
    let gateway = cluster.serve_behind(&traffic).await?;
    let url = format!("{}{NODES}", gateway.url());
    assert_eq!(url, "https://127.0.0.1:1002/api/v1/nodes");

    traffic.fail("list nodes", 1, Fault::Disconnect);
    traffic.fail("list nodes", 1, Fault::Delay(Duration::from_secs(3600)));
    assert_eq!(get(&run, &cluster, &url).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(get(&run, &cluster, &url).await?.status(), 200);
    assert_eq!(sandbox::now(), EPOCH + Duration::from_secs(3600));

    let watch = get(&run, &cluster, &format!("{url}?watch=true")).await?;
    let mut events = watch.into_body().into_data_stream();
    cluster.add_node(&objects::node("w1")).await?;
    let created = &next_event(&mut events).await?["object"]["metadata"]["creationTimestamp"];
    assert_eq!(created, "2030-01-01T01:00:00Z");
    drop(gateway);
    assert!(events.try_next().await.is_err());
    assert_eq!(get(&run, &cluster, &url).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_watch_gets_bookmarks_times_out_and_is_gone_after_a_compaction() -> Result<()> {
    let (run, start) = (Run::begin(), Instant::now());
    let cluster = ControlPlane::in_memory()?;
    let model = cluster.model().unwrap();
    let query =
        format!("allowWatchBookmarks=true&timeoutSeconds=90&resourceVersion={}", model.revision());
    let url = format!("{}{NODES}?watch=true&{query}", cluster.url());
    let mut events = get(&run, &cluster, &url).await?.into_body().into_data_stream();
    let service = cluster.add_service(&objects::service("web")).await?;
    let bookmark = next_event(&mut events).await?;
    assert_eq!(bookmark["type"], "BOOKMARK");
    let version = |object: &Value| object["metadata"]["resourceVersion"].clone();
    assert_eq!(version(&bookmark["object"]), version(&service));
    assert_eq!(events.try_next().await?, None);
    assert_eq!(start.elapsed(), Duration::from_secs(90));

    model.compact();
    let mut events = get(&run, &cluster, &url).await?.into_body().into_data_stream();
    assert_eq!(next_event(&mut events).await?["object"]["code"], 410);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_seed_gives_the_same_writes_and_a_mirror_follows_a_restore() -> Result<()> {
    let writes = async |seed| {
        fastrand::seed(seed);
        let (_run, writes) = (Run::begin(), Arc::new(Mutex::new(Vec::new())));
        let (cluster, log) = (ControlPlane::in_memory()?, writes.clone());
        cluster.model().unwrap().observe(move |commit| lock(&log).push(format!("{commit:?}")));
        let nodes = cluster.mirror(NODES).await?;
        cluster.add_node(&objects::node("w1")).await?;
        cluster.add_service(&objects::service("web")).await?;
        cluster.back_up()?;
        cluster.add_node(&objects::node("w2")).await?;
        sleep(Duration::from_secs(5)).await;
        assert_eq!(nodes.all().len(), 2);
        cluster.restore().await?;
        sleep(Duration::from_secs(5)).await;
        assert_eq!(nodes.all(), cluster.list(NODES).await?);
        anyhow::Ok(std::mem::take(&mut *lock(&writes)))
    };
    let first = writes(1).await?;
    assert_eq!(first.len(), 3);
    assert_eq!(first, writes(1).await?);
    assert_ne!(first, writes(2).await?);
    Ok(())
}
