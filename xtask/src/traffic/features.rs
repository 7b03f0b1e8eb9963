//! Packets by the cloud's routes, and through the kinds of load balancer that only CloudStack has.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use reqwest::header::{COOKIE, SET_COOKIE};
use sandbox::objects::{POD_PORT, merged};
use sandbox::scenarios::annotated;
use serde_json::{Value, json};

use super::changes::local;
use super::haproxy::CERTIFICATE;
use super::network::ip;
use super::world::World;
use crate::isolation::output;

pub async fn run(mut world: World) -> Result<()> {
    let identity = rcgen::generate_simple_self_signed(["example.com".to_owned()])?;
    std::fs::write(CERTIFICATE, identity.cert.pem() + &identity.signing_key.serialize_pem())?;
    for annotations in world.stage.cloud.features() {
        let outcome = feature(&mut world, annotations).await;
        println!("ok: {}", outcome.inspect_err(|_| eprintln!("{}", world.last_words()))?);
        world.reset().await?;
    }
    routes(&mut world).await
}

/// Under policy `Local`, the pod that responds shows which Node the load balancer chose.
async fn feature(world: &mut World, annotations: Value) -> Result<&'static str> {
    let text = annotations.to_string();
    if text.contains("internal") {
        let client = world.deploy(merged(local(), annotated(annotations)), &[0, 1]).await?;
        let is_private = matches!(client.target, SocketAddr::V4(it) if it.ip().is_private());
        ensure!(
            is_private && client.pods().await?.len() == 2,
            "{} does not reach both pods",
            client.target
        );
        return Ok("an internal load balancer reaches both pods from an address of the tier");
    }
    let http = json!({"spec": {"ports": [{"name": "http", "port": 80, "appProtocol": "http"}]}});
    let client = world.deploy(merged(local(), http), &[0, 1]).await?;
    ensure!(client.pods().await?.len() == 2, "without the feature, the pods should take turns");
    world.edit(annotated(annotations)).await?;
    world.quiet().await;
    if text.contains("SourceBased") {
        client.request().await?;
        ensure!(client.pods().await?.len() == 1, "a client reached both pods");
        return Ok("SourceBased keeps a client on one Node");
    }
    let http =
        reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true).build()?;
    let url =
        format!("{}://{}/", if text.contains("ssl") { "https" } else { "http" }, client.target);
    let first = world
        .until("it responds over HTTP", async || {
            Ok(http.get(&url).send().await?.error_for_status()?)
        })
        .await?;
    if text.contains("ssl") {
        ensure!(
            first.text().await?.starts_with("10.244.") && client.request().await.is_err(),
            "TLS does not end there"
        );
        return Ok("TLS ends at the load balancer, and the pod gets plain HTTP");
    }
    let cookie = first
        .headers()
        .get(SET_COOKIE)
        .context("there is no cookie")?
        .to_str()?
        .split(';')
        .next()
        .unwrap_or_default();
    let mut responses = BTreeSet::new();
    for _ in 0..12 {
        responses.insert(http.get(&url).header(COOKIE, cookie).send().await?.text().await?);
    }
    ensure!(
        cookie.starts_with("route=") && responses.len() == 1,
        "with {cookie}, the responses were {responses:?}"
    );
    Ok("LbCookie keeps a client on one Node")
}

async fn routes(world: &mut World) -> Result<()> {
    world.deploy(local(), &[0, 1]).await?;
    let [from, to] = [0, 1].map(|index| world.pods[index].endpoint.address.clone());
    // From the pod's own address, so that the response needs a route too.
    ip(&format!(
        "-n {} route add {to} via {} src {from}",
        world.nodes[0].name(),
        world.network.gateway
    ))?;
    let script = format!("exec 3<>/dev/tcp/{to}/{POD_PORT} && echo ping >&3 && cat <&3");
    let call = || output(world.nodes[0].command("timeout").args(["1", "bash", "-c", &script]));
    let response = world.until("one pod reaches the other", async || call()).await?;
    ensure!(response == format!("{to} {from}"), "the other pod says {response}");
    world.cluster().delete_node(world.nodes[1].name()).await?;
    world
        .until("the route is gone", async || call().err().map(drop).context("it still responds"))
        .await?;
    println!(
        "ok: pod {from} reaches pod {to} by the cloud's routes, and not once its Node's route is gone"
    );
    Ok(())
}
