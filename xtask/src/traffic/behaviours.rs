//! What Kubernetes' own end-to-end tests ask of a load balancer's traffic.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use sandbox::HealthCheck;
use sandbox::objects::{ingress, merged};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::changes::{AFTERMATH, local, other, ranges};
use super::client::Client;
use super::proxy;
use super::scenario::Outcome;
use super::world::{SERVICE, World};

async fn served(world: &World, client: &Client) -> Result<()> {
    let what = format!("{} is served at {}", client.source, client.target);
    world.until(&what, async || client.pods().await.map(drop)).await
}

async fn refused(world: &World, client: &Client) -> Result<()> {
    let what = format!("{} is refused at {}", client.source, client.target);
    world.until(&what, async || client.is_refused().await).await
}

fn annotated(annotation: Option<&str>, is_on: bool) -> Value {
    let annotations = Value::from_iter(annotation.map(|name| (name, is_on.to_string())));
    json!({"metadata": {"annotations": annotations}})
}

/// The count is of the port that stays.
pub async fn ports(world: &mut World) -> Result<Outcome> {
    let first = world.stage.cloud.service(SERVICE)["spec"]["ports"][0].take();
    let with_second = |port: u16, node_port: u16| {
        let second =
            json!({"name": "second", "protocol": "TCP", "port": port, "nodePort": node_port});
        json!({"spec": {"ports": [first, second]}})
    };
    let client = world.deploy(with_second(9000, 30001), &[0, 1]).await?;
    let on = |port| Client::new(client.source, SocketAddr::new(client.target.ip(), port));
    let tally = client.count(async {
        for (port, node_port) in [(9000, 30002), (9001, 30002)] {
            world.edit(with_second(port, node_port)).await?;
            world.quiet().await;
            served(world, &on(port)).await?;
        }
        refused(world, &on(9000)).await
    });
    tally.await.map(Outcome::Counted)
}

/// The count is of a client that every list admits.
pub async fn swap_ranges(world: &mut World) -> Result<Outcome> {
    if !world.stage.cloud.abilities().source_ranges {
        return Ok(Outcome::NotApplicable);
    }
    let client = world.deploy(ranges(&[0, 1]), &[0, 1]).await?;
    let (second, third) = (other(&client, 1), other(&client, 2));
    let tally = client.count(async {
        tokio::try_join!(served(world, &second), third.is_refused())?;
        world.edit(ranges(&[0, 2])).await?;
        tokio::try_join!(served(world, &third), refused(world, &second))?;
        world.edit(ranges(&[])).await?;
        served(world, &second).await?;
        world.quiet().await;
        third.pods().await.map(drop)
    });
    tally.await.map(Outcome::Counted)
}

/// Every Node has a pod, so that the change of policy costs nothing.
pub async fn affinity(world: &mut World) -> Result<Outcome> {
    if world.stage.cloud.refuses(&json!({"sessionAffinity": "ClientIP"})) {
        return Ok(Outcome::NotApplicable);
    }
    let client = world.deploy(json!({}), &[0, 1, 2, 3]).await?;
    let tally = client.count(async {
        for policy in ["Cluster", "Local"] {
            for (affinity, is_on) in [("ClientIP", true), ("None", false)] {
                let spec = json!({"externalTrafficPolicy": policy, "sessionAffinity": affinity});
                world
                    .edit(merged(annotated(world.cloud.affinity, is_on), json!({"spec": spec})))
                    .await?;
                world.quiet().await;
                world
                    .until(&format!("affinity {affinity} holds under {policy}"), async || {
                        let pods = client.pods().await?;
                        ensure!((pods.len() == 1) == is_on, "the client reaches {pods:?}");
                        Ok(())
                    })
                    .await?;
            }
        }
        Ok(())
    });
    tally.await.map(Outcome::Counted)
}

/// The flow must move to a successor on the same Node, and then to one on another.
pub async fn udp(world: &mut World) -> Result<Outcome> {
    let spec = json!({"ports": [{"name": "dns", "port": 53, "protocol": "UDP"}]});
    if world.stage.cloud.refuses(&spec) {
        return Ok(Outcome::NotApplicable);
    }
    let client = world.deploy(json!({"spec": spec}), &[0]).await?;
    let tally = client.count(async {
        for node in [0, 1] {
            world.start_pod(node).await?;
            world.terminate_pod().await?;
            sleep(world.timing.grace).await;
            world.stop_pod().await?;
            let reached = world.until("the flow moves", async || client.request().await).await?;
            ensure!(reached.pod == world.pods[0].endpoint.address, "it reaches {}", reached.pod);
        }
        Ok(())
    });
    tally.await.map(Outcome::Counted)
}

async fn change_policy(world: &mut World, client: &Client, patch: Value) -> Result<()> {
    world.edit(patch).await?;
    sleep(world.timing.job * 2 + AFTERMATH).await;
    ensure!(world.address().await? == client.target.ip(), "the address changed");
    Ok(())
}

pub async fn to_cluster(world: &mut World) -> Result<Outcome> {
    let client = world.deploy(local(), &[0, 1]).await?;
    let patch = json!({"spec": {"externalTrafficPolicy": "Cluster"}});
    client.count(change_policy(world, &client, patch)).await.map(Outcome::Counted)
}

pub async fn to_local(world: &mut World, narrows_first: bool) -> Result<Outcome> {
    let client = world.deploy(json!({}), &[0, 1]).await?;
    let selector =
        |value| json!({"metadata": {"annotations": {"ccm.k8s.rs/node-selector": value}}});
    let tally = client.count(async {
        if narrows_first {
            let idle =
                world.nodes[2..].iter().map(|it| format!("kubernetes.io/hostname!={}", it.name()));
            world.edit(selector(Vec::from_iter(idle).join(",").into())).await?;
            world.quiet().await;
        }
        change_policy(world, &client, local()).await?;
        if narrows_first {
            world.edit(selector(json!(""))).await?;
            world.quiet().await;
        }
        Ok(())
    });
    tally.await.map(Outcome::Counted)
}

pub async fn no_pods(world: &mut World) -> Result<Outcome> {
    let client = world.deploy(json!({}), &[0]).await?;
    world.stop_pod().await?;
    refused(world, &client).await?;
    world.start_pod(1).await?;
    served(world, &client).await.map(|()| Outcome::Passed)
}

pub async fn cluster_ip(world: &mut World) -> Result<Outcome> {
    let client = world.deploy(json!({}), &[0]).await?;
    world.edit_spec(json!({"type": "ClusterIP"})).await?;
    world
        .until("the status and the cloud are empty", async || {
            let service = world.cluster().service(SERVICE).await?;
            let is_released =
                service["metadata"]["finalizers"].is_null() && ingress(&service).is_empty();
            ensure!(is_released && world.stage.cloud.listeners().is_empty(), "it is {service}");
            Ok(())
        })
        .await?;
    refused(world, &client).await.map(|()| Outcome::Passed)
}

/// These load balancers are proxies, so only the PROXY protocol shows the pod its client.
pub async fn client_address(world: &mut World) -> Result<Outcome> {
    let Some(annotation) = world.cloud.proxy_protocol else { return Ok(Outcome::NotApplicable) };
    let client = world.deploy(merged(annotated(Some(annotation), true), local()), &[0]).await?;
    let service = world.cluster().service(SERVICE).await?;
    let port = service["spec"]["healthCheckNodePort"].as_u64().context("no health check port")?;
    let check = HealthCheck { path: Some("/healthz".into()), ..HealthCheck::CONNECT };
    for (index, node) in world.nodes.iter().enumerate() {
        let target = SocketAddr::new(node.machine.address.parse()?, port.try_into()?);
        let passes = proxy::test(target, &check).await.is_ok();
        ensure!(passes == (index == 0), "the health check of {} passes: {passes}", node.name());
    }
    let seen = world.until("it responds", async || client.request().await).await?.client;
    ensure!(seen == client.source.to_string(), "the pod sees {seen}");
    Ok(Outcome::Passed)
}
