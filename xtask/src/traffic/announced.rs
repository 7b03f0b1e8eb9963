//! Traffic to an address that kube-vip announces, through the changes that a controller has a part in.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandbox::objects::{self, condition, merged, text};
use sandbox::scenarios::annotated;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::client::Client;
use super::cloud::Cloud;
use super::kube_vip::{Release, start_router};
use super::world::{Contender, SERVICE, Timing, World};
use crate::isolation::output;

const AFTERMATH: Duration = Duration::from_secs(4);

pub async fn run(
    cloud: Cloud,
    timing: Timing,
    binary: &Path,
    kube_vip: &Path,
    speaks_bgp: bool,
) -> Result<()> {
    let flags = Release::render(cloud.provider, None).await?.controller_flags()?;
    let mut world =
        World::start(cloud, timing, Contender { flags, ..Contender::ours(binary) }).await?;
    let _router = start_router(&world, speaks_bgp)?;
    let router = speaks_bgp.then(|| world.network.gateway.to_string());
    let processes =
        Release::render(cloud.provider, router.as_deref()).await?.start(&world, kube_vip).await?;
    scenarios(&mut world, speaks_bgp).await.inspect_err(|_| {
        processes.iter().for_each(|process| eprintln!("== kube-vip\n{}", process.log_tail(15)));
        eprintln!("{}", world.last_words());
    })?;
    let refusals = processes.iter().flat_map(|it| {
        Vec::from_iter(
            it.log().lines().filter(|line| line.contains("forbidden")).map(str::to_owned),
        )
    });
    refusals.take(1).try_for_each(|line| anyhow::bail!("kube-vip lacks a right: {line}"))
}

async fn scenarios(world: &mut World, speaks_bgp: bool) -> Result<()> {
    let named = || annotated(json!({"ccm.k8s.rs/address-name": "shop"}));
    let client = world.deploy(named(), &[0, 1]).await?;
    let first = announcer(world).await?;
    println!("ok: {} responds, and the condition names Node {first}", client.target);

    let mut sharer = merged(world.stage.cloud.service("sharer"), named());
    sharer["spec"]["ports"][0]["port"] = 8443.into();
    let beside = Client::new(client.source, SocketAddr::new(client.target.ip(), 8443));
    lossless("The controller restarts", &client, async {
        world.controller = None;
        world.controller = Some(world.spawn(&world.contender, &[])?);
        Ok(())
    })
    .await?;
    lossless("A second Service joins the address, and leaves", &client, async {
        sharer["spec"]["selector"].take();
        world.cluster().add_service(&sharer).await?;
        sleep(AFTERMATH).await;
        ensure!(
            readiness(world, "sharer").await?["status"] == "False",
            "it is ready with no pod, and so unannounced"
        );
        let endpoints: Vec<_> = world.pods.iter().map(|pod| pod.endpoint.clone()).collect();
        world.cluster().apply(&objects::endpoint_slice(&sharer, &endpoints)).await?;
        world.until("the second Service responds", async || beside.request().await).await?;
        world.cluster().remove_service("sharer").await
    })
    .await?;
    lossless("A port is added", &client, async {
        let mut ports = world.cluster().service(SERVICE).await?["spec"]["ports"].take();
        let added =
            merged(ports[0].clone(), json!({"name": "added", "port": 8443, "nodePort": null}));
        ports.as_array_mut().context("no ports")?.push(added);
        world.edit_spec(json!({"ports": ports})).await.map(drop)
    })
    .await?;

    let carrier = if speaks_bgp { next_hop(world, &client)? } else { announcer(world).await? };
    cut_off(world, &client, &carrier).await?;
    if !speaks_bgp {
        let has_moved =
            async || (announcer(world).await? != carrier).then_some(()).context("it has not");
        world.until("the condition names another Node", has_moved).await?;
    }
    world.cluster().remove_service(SERVICE).await?;
    let is_withdrawn = async || {
        let mut live = world.nodes.iter().filter(|node| node.name() != carrier);
        live.try_for_each(|node| {
            let addresses = output(node.command("ip").arg("address"))?;
            ensure!(
                !addresses.contains(&format!(" {}/", client.target.ip())),
                "{} has it",
                node.name()
            );
            Ok(())
        })
    };
    world.until("no Node has the address", is_withdrawn).await?;
    println!("ok: the address goes with its last Service");
    Ok(())
}

async fn lossless(
    title: &str,
    client: &Client,
    change: impl Future<Output = Result<()>>,
) -> Result<()> {
    let tally = client.count(async {
        change.await?;
        sleep(AFTERMATH).await;
        Ok(())
    });
    let tally = tally.await.context(title.to_owned())?;
    println!("{title}: lost {tally}");
    ensure!(tally.lost == 0, "requests were lost");
    Ok(())
}

/// Measures how long the address is silent. The pods are on other Nodes, so only the address has to move.
async fn cut_off(world: &mut World, client: &Client, name: &str) -> Result<()> {
    let index = world.nodes.iter().position(|node| node.name() == name).context("no such Node")?;
    world.start_pod((index + 1) % world.nodes.len()).await?;
    while world.pods.len() > 1 {
        world.stop_pod().await?;
    }
    sleep(AFTERMATH).await;
    client.pods().await?;
    world.nodes[index].unplug()?;
    let start = Instant::now();
    let quick_request =
        async || tokio::time::timeout(Duration::from_millis(200), client.request()).await?;
    world.until("the address responds again", quick_request).await?;
    println!("Node {name} is cut off: the address responds again after {:.1?}", start.elapsed());
    Ok(())
}

async fn readiness(world: &World, service: &str) -> Result<Value> {
    Ok(condition(&world.cluster().service(service).await?, "LoadBalancerReady").clone())
}

async fn announcer(world: &World) -> Result<String> {
    let named = async || {
        let ready = readiness(world, SERVICE).await?;
        let node = world
            .nodes
            .iter()
            .find(|it| text(&ready["message"]).contains(&format!("Node {} ", it.name())));
        Ok(node
            .filter(|_| ready["status"] == "True")
            .with_context(|| ready.to_string())?
            .name()
            .to_owned())
    };
    world.until("the condition names a Node", named).await
}

/// Under BGP every Node announces, and the router chooses.
fn next_hop(world: &World, client: &Client) -> Result<String> {
    let route = output(Command::new("ip").args(["route", "get", &client.target.ip().to_string()]))?;
    let node =
        world.nodes.iter().find(|node| route.contains(&format!("via {} ", node.machine.address)));
    Ok(node.context(route)?.name().to_owned())
}
