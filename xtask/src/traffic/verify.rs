//! The `verify` command, with its backend on a real kubelet: on a sound data path, on a broken one,
//! and cut off by Ctrl-C.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use sandbox::objects::items;
use sandbox::{Access, Invocation, until};
use serde_json::json;

use super::kubelets::Kubelets;
use super::world::World;
use crate::image;

pub async fn run(world: World, binary: &Path) -> Result<()> {
    let provider = world.cloud.provider;
    // Only the first Node gets a kubelet.
    let taint = json!({"spec": {"taints": [{"key": "no-kubelet", "effect": "NoSchedule"}]}});
    for other in &world.nodes[1..] {
        world.cluster().patch_node(other.name(), &taint).await?;
    }
    let kubelet = Kubelets::start(&world, 1, &[image::archive_path(provider)]).await?;

    let image = image::Name::parse(None, &provider.binary_name())?.to_string();
    let admin = format!("--kubeconfig={}", world.cluster().admin_kubeconfig().display());
    let verify = Invocation { binary: binary.to_owned(), ..world.stage.invocation(Access::Valid) };
    let outcome = trials(&world, verify.args(&["verify", &image, &admin])).await;
    outcome.inspect_err(|_| eprintln!("{}\n{}", kubelet.logs(), world.last_words()))
}

async fn trials(world: &World, verify: Invocation) -> Result<()> {
    let passed = verify.clone().args(&["--verify-timeout=60s"]).output().await?.expect_code(0)?;
    println!("{}{}", passed.stderr, passed.stdout);
    expect_clean(world, "it passes").await?;

    world.gateway.set_broken(true);
    let impatient = verify.clone().args(&["--verify-timeout=20s", "-o", "json"]);
    let report = impatient.output().await?.expect_code(1)?.json()?;
    let failure = items(&report["checks"]).iter().find(|check| check["status"] == "failed");
    let failure = failure.context("no check failed")?;
    ensure!(failure["check"] == "traffic", "the wrong check failed: {report}");
    expect_clean(world, &format!("with the data path broken it fails: {}", failure["detail"]))
        .await?;

    let running = verify.spawn()?;
    running.logged("Sending traffic").await?;
    running.signal("INT")?;
    ensure!(running.exited().await?.code() == Some(1), "{}", running.log());
    expect_clean(world, "Ctrl-C stops it").await
}

async fn expect_clean(world: &World, what: &str) -> Result<()> {
    let cloud = &world.stage.cloud;
    let (balancers, rest) = (cloud.balancers(&[]).await?, cloud.leftovers().await?);
    ensure!(balancers.is_empty() && rest.is_empty(), "the cloud holds {balancers:?} and {rest:?}");
    let namespaces = "/api/v1/namespaces?labelSelector=app.kubernetes.io/name";
    until("its namespace is gone", || async {
        Ok(world.cluster().list(namespaces).await?.is_empty())
    })
    .await?;
    println!("ok: {what}; nothing is left");
    Ok(())
}
