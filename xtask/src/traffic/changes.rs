//! Everyday changes, each under a steady stream of requests.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox::objects::{merged, name, text};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::client::{Client, Tally};
use super::scenario::Outcome;
use super::world::{CLIENTS, Contender, SERVICE, World};

/// Long enough for a health check to take a dead member out.
pub const AFTERMATH: Duration = Duration::from_secs(8);

/// As [`AFTERMATH`], and a slow cloud has time for the four jobs of a rolling update. Every
/// contender is counted for equally long.
fn aftermath(world: &World) -> Duration {
    AFTERMATH + world.timing.job.saturating_sub(Duration::from_secs(1)) * 4
}

pub fn local() -> Value {
    json!({"spec": {"externalTrafficPolicy": "Local"}})
}

/// The ranges of these [`CLIENTS`].
pub fn ranges(clients: &[usize]) -> Value {
    let ranges = Value::from_iter(clients.iter().map(|&index| CLIENTS[index].0));
    json!({"spec": {"loadBalancerSourceRanges": ranges}})
}

/// One of the [`CLIENTS`], calling the same port.
pub fn other(client: &Client, index: usize) -> Client {
    Client::new(CLIENTS[index].1.into(), client.target)
}

/// Open to the first client alone, where the cloud can do that.
async fn deploy_restricted(world: &mut World) -> Result<Client> {
    let can_restrict = world.stage.cloud.abilities().source_ranges;
    world.deploy(if can_restrict { ranges(&[0]) } else { json!({}) }, &[0, 1]).await
}

/// The place in the world's list of a member that has no pod.
async fn idle_member(world: &World) -> Result<usize> {
    let members = world.stage.balancer(SERVICE).await?.members.unwrap_or_default();
    let found = (2..world.nodes.len()).find(|&index| members.contains(world.nodes[index].name()));
    found.with_context(|| format!("the members are {members:?}"))
}

pub async fn steady(world: &mut World) -> Result<Outcome> {
    let client = world.deploy(json!({}), &[0, 1]).await?;
    let wait = async {
        sleep(Duration::from_secs(4)).await;
        Ok(())
    };
    client.count(wait).await.map(Outcome::Counted)
}

/// Counts the first client's requests during `change`, which must let the second in and keep the third out.
async fn widen(client: &Client, change: impl Future<Output = Result<()>>) -> Result<Outcome> {
    let (mut tally, stranger) = (None, other(client, 2));
    let watched = stranger.count(async {
        tally = Some(client.count(change).await?);
        Ok(())
    });
    let refused = watched.await?;
    ensure!(refused.lost == refused.sent, "a client in neither list got in");
    other(client, 1).pods().await.context("the added range is not served")?;
    tally.map(Outcome::Counted).context("nothing was counted")
}

pub async fn add_range(world: &mut World) -> Result<Outcome> {
    if !world.stage.cloud.abilities().source_ranges {
        return Ok(Outcome::NotApplicable);
    }
    let client = deploy_restricted(world).await?;
    widen(&client, async {
        world.edit(ranges(&[0, 1])).await?;
        world.quiet().await;
        Ok(())
    })
    .await
}

pub async fn drain(world: &mut World) -> Result<Outcome> {
    let client = world.deploy(json!({}), &[0, 1]).await?;
    let index = idle_member(world).await?;
    let node = &world.nodes[index];
    let tally = client.count(async {
        world.cluster().patch_node(node.name(), &json!({"spec": {"unschedulable": true}})).await?;
        sleep(world.timing.grace).await;
        node.unplug()?;
        world.stage.cloud.set_running(node.name(), false).await?;
        sleep(aftermath(world)).await;
        Ok(())
    });
    let tally = tally.await?;
    world.remove_node(index).await?;
    Ok(Outcome::Counted(tally))
}

/// Replaces the first `count` of two pods with pods on other Nodes, one a second. Each old pod
/// starts terminating as soon as its successor is ready. Connections that were opened just before
/// that must last for as long as the pod does.
pub async fn replace_pods(world: &mut World, patch: Value, count: usize) -> Result<Outcome> {
    replace_slowly(world, patch, count, Duration::ZERO).await
}

/// As [`replace_pods`], with pods that take `start_time` to become ready.
async fn replace_slowly(
    world: &mut World,
    patch: Value,
    count: usize,
    start_time: Duration,
) -> Result<Outcome> {
    const STEP: Duration = Duration::from_secs(1);
    let (client, mut held) = (world.deploy(patch, &[0, 1]).await?, Vec::new());
    let tally = client.count(async {
        for node in (2..).take(count) {
            let ready_at = Instant::now() + start_time;
            world.stop_pods_until(Some(ready_at)).await?;
            sleep_until(ready_at).await;
            world.start_pod(node).await?;
            if let Some(pause) = world.timing.grace.checked_sub(STEP * 2) {
                // A connection may still reach the pod that began to terminate a step earlier.
                let left = world.next_exit().map(|exit| exit.duration_since(Instant::now() + STEP));
                let pause = left.map_or(pause, |left| left.min(pause));
                held.push(tokio::spawn(client.clone().hold_connections(pause)));
            }
            world.terminate_pod().await?;
            sleep(STEP).await;
        }
        world.stop_pods_until(None).await?;
        sleep(aftermath(world)).await;
        Ok(())
    });
    let mut tally = tally.await?;
    for Tally { sent, lost, .. } in futures::future::try_join_all(held).await? {
        (tally.sent, tally.lost) = (tally.sent + sent, tally.lost + lost);
    }
    Ok(Outcome::Counted(tally))
}

/// Only our controller opens the gate. The others get pods with no gate, which start as late as
/// ours do, since two pods that end together cost less than two that end apart.
pub async fn roll_with_gate(world: &mut World) -> Result<Outcome> {
    if !world.contender.is_judged {
        let wait = if world.cloud.gate_waits { world.timing.job } else { Duration::ZERO };
        return replace_slowly(world, local(), 2, wait).await;
    }
    let account =
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
    world.cluster().apply(&account).await?;
    replace_pods(world, merged(local(), json!({"spec": {"selector": {"app": SERVICE}}})), 2).await
}

pub async fn join_node(world: &mut World) -> Result<Outcome> {
    let client = world.deploy(local(), &[0, 1]).await?;
    let tally = client.count(async {
        world.add_node().await?;
        sleep(world.timing.job * 2 + AFTERMATH).await;
        Ok(())
    });
    tally.await.map(Outcome::Counted)
}

/// The leader is killed at the first write of a change, which the standby must finish.
pub async fn leader_dies(world: &mut World) -> Result<Outcome> {
    const ELECTION: [&str; 4] = [
        "--leader-elect=true",
        "--leader-elect-lease-duration=4s",
        "--leader-elect-renew-deadline=3s",
        "--leader-elect-retry-period=1s",
    ];
    let client = deploy_restricted(world).await?;
    world.controller = None;
    let leader = world.spawn(&world.contender, &ELECTION)?;
    let holder = world.until("a replica leads", async || lease_holder(world).await).await?;
    let _standby = world.spawn(&world.contender, &ELECTION)?;
    let (writes, node) = (|| world.stage.cloud.traffic().writes().len(), idle_member(world).await?);
    let (before, node) = (writes(), world.nodes[node].name().to_owned());
    let fail_over = async {
        world
            .until("it writes", async || (writes() > before).then_some(()).context("not yet"))
            .await?;
        leader.kill();
        let has_changed =
            async || (lease_holder(world).await? != holder).then_some(()).context("not yet");
        world.until("the standby leads", has_changed).await?;
        world.quiet().await;
        Ok(())
    };
    if world.stage.cloud.abilities().source_ranges {
        let edit = async { world.cluster().patch_service(SERVICE, &ranges(&[0, 1])).await };
        return widen(&client, async { edit.await.and(fail_over.await) }).await;
    }
    let exclude = async |value: Value| {
        let labels = json!({"node.kubernetes.io/exclude-from-external-load-balancers": value});
        world.cluster().patch_node(&node, &json!({"metadata": {"labels": labels}})).await
    };
    let tally = client.count(async { exclude("true".into()).await.and(fail_over.await) }).await;
    let members = world.stage.balancer(SERVICE).await?.members.unwrap_or_default();
    exclude(Value::Null).await?;
    ensure!(!members.contains(&node), "the excluded Node is still a member");
    tally.map(Outcome::Counted)
}

async fn lease_holder(world: &World) -> Result<String> {
    let leases = world.cluster().list("/apis/coordination.k8s.io/v1/leases").await?;
    let lease = leases.iter().find(|lease| name(lease).contains("cloud-controller-manager"));
    Ok(text(&lease.context("there is no Lease")?["spec"]["holderIdentity"]).to_owned())
}

/// The takeover also limits the members, so that it has something to write.
pub async fn takeover(world: &mut World, predecessor: &Contender) -> Result<Outcome> {
    if !world.contender.is_judged {
        return Ok(Outcome::NotApplicable);
    }
    world.controller = None;
    world.controller = Some(world.spawn(predecessor, &[])?);
    let client = deploy_restricted(world).await;
    world.controller = None;
    let client = client?;
    let tally = client.count(async {
        world.controller = Some(world.spawn(&world.contender, &["--max-members=3"])?);
        world
            .until("the members are limited", async || {
                let members = world.stage.balancer(SERVICE).await?.members.unwrap_or_default();
                (members.len() < world.nodes.len()).then_some(()).context("they are not")
            })
            .await?;
        world.quiet().await;
        Ok(())
    });
    let tally = tally.await;
    world.controller = None;
    tally.map(Outcome::Counted)
}
