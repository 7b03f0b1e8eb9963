//! The cases. Each starts with no Service, and names its own, since kube-vip's Leases go by name.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandbox::objects::{ADDRESS_NAME, KEEP_ADDRESS, ingress, merged};
use sandbox::scenarios::annotated;
use sandbox::{Process, until_ok_within};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::site::{SLICES, Site, settle};
use crate::traffic::client::Client;
use crate::traffic::kube_vip::{CLASS, holders};
use crate::traffic::network::{BRIDGE, ip};

const ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";
const EVERY_NODE: &[usize] = &[0, 1, 2, 3];
const WAITING: usize = 50;
const FAILOVERS: u32 = 3;

fn policy(name: &str) -> Value {
    json!({"spec": {"externalTrafficPolicy": name}})
}

async fn loses_nothing(
    title: &str,
    client: &Client,
    change: impl Future<Output = Result<()>>,
) -> Result<()> {
    let tally = client.count(async {
        change.await?;
        settle().await;
        Ok(())
    });
    let tally = tally.await.context(title.to_owned())?;
    println!("        {title}: lost {tally}");
    ensure!(tally.lost == 0, "requests were lost");
    Ok(())
}

pub async fn lossless(site: &mut Site) -> Result<()> {
    site.add("web", 80, json!({}), &[0, 1]).await?;
    let (client, _) = site.answers("web").await?;
    loses_nothing("The controller restarts", &client, restart_controller(site)).await?;
    let first = site.world.cluster().service("web").await?["spec"]["ports"][0].take();
    let added = merged(first.clone(), json!({"name": "added", "port": 8443, "nodePort": null}));
    let edit = site.edit("web", json!({"spec": {"ports": [first, added]}}));
    loses_nothing("A port is added", &client, edit).await
}

pub async fn local(site: &Site) -> Result<()> {
    site.add("local", 80, policy("Local"), &[]).await?;
    site.says("local", "no ready pod").await?;
    site.place("local", EVERY_NODE).await?;
    settle().await;
    let (client, first) = site.answers("local").await?;
    ensure!(client.request().await?.client == client.source.to_string(), "the source is hidden");
    let next = (first + 1) % EVERY_NODE.len();
    site.place("local", &[next]).await?;
    if !site.elects {
        return site.says("local", "svc_election").await;
    }
    ensure!(site.answers("local").await?.1 == next, "a Node with no pod holds the address");
    site.place("local", &[]).await?;
    site.says("local", "no ready pod").await?;
    site.place("local", &[first]).await?;
    ensure!(site.answers("local").await?.1 == first, "a Node with no pod holds the address");
    Ok(())
}

pub async fn shared(site: &mut Site) -> Result<()> {
    let named = || annotated(json!({ADDRESS_NAME: "shop"}));
    site.add("first", 80, named(), &[0]).await?;
    let (client, _) = site.answers("first").await?;
    loses_nothing("Services join the address, and one leaves", &client, async {
        for (name, port) in [("second", 8443), ("third", 8444)] {
            site.add(name, port, named(), &[1]).await?;
            let (beside, _) = site.answers(name).await?;
            ensure!(beside.target.ip() == client.target.ip(), "{name} has another address");
        }
        site.world.cluster().remove_service("third").await
    })
    .await?;
    if site.elects {
        site.add("picky", 8445, merged(named(), policy("Local")), &[2]).await?;
        site.says("picky", "cannot").await?;
    }
    cut_off(site, "first").await.context("after its Node was cut off")?;
    settle().await;
    site.answers("second").await?;
    site.world.cluster().remove_service("first").await?;
    settle().await;
    site.answers("second").await.map(drop)
}

pub async fn class(site: &Site) -> Result<()> {
    let mut spec = json!({"loadBalancerClass": CLASS, "externalTrafficPolicy": "Local"});
    if site.is_darvaza() {
        spec["ipFamilyPolicy"] = "RequireDualStack".into();
    }
    site.add("classy", 80, json!({"spec": spec}), EVERY_NODE).await?;
    site.answers("classy").await?;
    let count = ingress(&site.world.cluster().service("classy").await?).len();
    ensure!(count == if site.is_darvaza() { 2 } else { 1 }, "it has {count} addresses");
    Ok(())
}

pub async fn refused(site: &Site) -> Result<()> {
    site.add_waiting("mistyped").await?;
    site.says("mistyped", "pool").await?;
    let start = Instant::now();
    site.add("next", 80, json!({}), &[0]).await?;
    site.answers("next").await?;
    println!("        After a mistyped pool, the next Service takes {:.1?}", start.elapsed());
    ensure!(start.elapsed() < Duration::from_secs(20), "it was held up");
    site.edit("mistyped", annotated(json!({"ccm.k8s.rs/pool": null}))).await?;
    site.answers("mistyped").await?;

    let (outside, own) = (["198.19.255.1", "198.19.255.2"], &site.world.nodes[3].machine.address);
    for address in [outside[0], own] {
        is_rejected(site.edit("next", annotated(json!({ADDRESSES: address}))).await)?;
    }
    site.answers("next").await?;
    if !site.elects {
        let asking = |address| json!({"spec": {"loadBalancerIP": address}});
        for address in [own.as_str()].into_iter().chain(site.is_darvaza().then_some(outside[0])) {
            is_rejected(site.add("asking", 80, asking(address), EVERY_NODE).await)?;
        }
        return Ok(());
    }

    // Harvester ignores the address that is asked for, so its Services are kept waiting as well.
    let waits = json!({"ccm.k8s.rs/pool": (!site.is_darvaza()).then_some("mistyped")});
    for (name, patch) in [
        ("outside", json!({"spec": {"loadBalancerIP": outside[0]}})),
        ("annotated", annotated(json!({ADDRESSES: outside[1]}))),
        ("a-nodes", json!({"spec": {"loadBalancerIP": own}})),
    ] {
        site.add(name, 80, merged(patch, annotated(waits.clone())), EVERY_NODE).await?;
    }
    for _ in 0..20 {
        for (address, expected) in [(outside[0], &[][..]), (outside[1], &[]), (own.as_str(), &[3])]
        {
            let holders = holders(&site.world, address.parse()?)?;
            ensure!(holders == expected, "{address} is on the Nodes {holders:?}");
        }
        sleep(Duration::from_millis(400)).await;
    }
    site.says("outside", "pool").await
}

fn is_rejected(write: Result<()>) -> Result<()> {
    let error = write.err().context("the admission policy let the address through")?;
    ensure!(format!("{error:#}").contains("kube-vip would bind"), error);
    Ok(())
}

pub async fn changes(site: &Site) -> Result<()> {
    site.add("restless", 80, json!({}), &[1, 2]).await?;
    site.answers("restless").await?;
    for name in ["Local", "Cluster"] {
        site.edit("restless", policy(name)).await?;
        settle().await;
        site.answers("restless").await.with_context(|| format!("with the policy {name}"))?;
    }

    let cluster = site.world.cluster();
    let extra = merged(site.slice("restless", &[3]).await?, json!({"metadata": {"name": "extra"}}));
    cluster.apply(&extra).await?;
    sleep(Duration::from_secs(1)).await;
    cluster.delete(&format!("{SLICES}/extra")).await?;
    settle().await;
    let (mut client, _) = site.answers("restless").await.context("after a slice was deleted")?;

    if site.is_darvaza() {
        site.edit("restless", json!({"spec": {"loadBalancerIP": "198.18.7.7"}})).await?;
        site.is_withdrawn(client.target.ip()).await?;
        (client, _) = site.answers("restless").await.context("at another address")?;
        ensure!(client.target.ip().to_string() == "198.18.7.7", "it is at {}", client.target);
    }
    site.edit("restless", json!({"spec": {"type": "ClusterIP"}})).await?;
    site.is_withdrawn(client.target.ip()).await?;
    site.edit("restless", json!({"spec": {"type": "LoadBalancer"}})).await?;
    site.answers("restless").await.context("as a LoadBalancer again").map(drop)
}

pub async fn stopped(site: &mut Site) -> Result<()> {
    site.add("alone", 80, json!({}), &[0]).await?;
    site.answers("alone").await?;
    for process in &site.daemons.processes {
        process.terminate().await?;
    }
    site.says("alone", "no Node holds").await?;
    site.daemons.revive(&site.world)?;
    site.answers("alone").await.map(drop)
}

pub async fn failover(site: &mut Site) -> Result<()> {
    // A leader that takes over handles the Services in the order of their names.
    site.add("z-last", 80, json!({}), EVERY_NODE).await?;
    let alone = mean_failover(site, "z-last").await?;
    for number in 0..WAITING {
        site.add_waiting(&format!("waiting-{number}")).await?;
    }
    for number in 0..WAITING {
        site.says(&format!("waiting-{number}"), "pool").await?;
    }
    settle().await;
    let beside = mean_failover(site, "z-last").await?;
    println!(
        "        Failover takes {alone:.1?}, and {beside:.1?} beside {WAITING} waiting Services"
    );
    ensure!(beside <= alone.mul_f32(1.5), "the waiting Services held it up");

    // kube-vip spends a second on each new Service, which must not spill into the next case.
    let has_caught_up = || async {
        let last = format!(r#"for kube-vip "service name"=waiting-{}"#, WAITING - 1);
        let done = site.daemons.processes.iter().filter(|it| it.log().contains(&last)).count();
        ensure!(done >= if site.elects { EVERY_NODE.len() } else { 1 }, "{done} Nodes have");
        Ok(())
    };
    until_ok_within(Duration::from_secs(240), "kube-vip catches up", has_caught_up).await
}

/// One failover varies by half, with the moments at which the Nodes read the Lease.
async fn mean_failover(site: &mut Site, name: &str) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for _ in 0..FAILOVERS {
        total += cut_off(site, name).await?;
    }
    Ok(total / FAILOVERS)
}

pub async fn dhcp(site: &mut Site) -> Result<()> {
    let network = site.world.network.gateway.to_string();
    let network = Vec::from_iter(network.split('.').take(2)).join(".");
    let mut dnsmasq = Command::new("dnsmasq");
    dnsmasq.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping"]);
    dnsmasq.args(["--dhcp-leasefile=/run/dhcp", &format!("--interface={BRIDGE}")]);
    dnsmasq.arg(format!("--dhcp-range={network}.200.1,{network}.200.250"));
    let _server = Process::spawn(&mut dnsmasq, "/var/log/dnsmasq.log".as_ref())?;

    let ipam = annotated(json!({"cloudprovider.harvesterhci.io/ipam": "dhcp"}));
    site.add("leased", 80, ipam, &[0]).await?;
    if site.elects {
        return site.says("leased", "svc_election").await;
    }
    let (client, _) = site.answers("leased").await?;
    loses_nothing("The controller restarts", &client, restart_controller(site)).await?;
    cut_off(site, "leased").await?;
    ensure!(site.answers("leased").await?.0.target == client.target, "the address has changed");
    Ok(())
}

pub async fn reused(site: &mut Site) -> Result<()> {
    let cluster = site.world.cluster().clone();
    for (name, policy_name) in [("heir", "Local"), ("local", "Local"), ("spread", "Cluster")] {
        // Only Node 3 stands for this Lease, so the others would remember the Service.
        let former = format!("before-{name}");
        // Harvester's pool would go on to its next address.
        let kept = annotated(json!({ADDRESS_NAME: name, KEEP_ADDRESS: "true"}));
        site.add(&former, 80, merged(kept.clone(), policy("Local")), &[3]).await?;
        let address = site.answers(&former).await?.0.target.ip();
        if name == "heir" {
            cluster.remove_service(&former).await?;
        } else {
            site.edit(&former, json!({"spec": {"type": "ClusterIP"}})).await?;
        }
        site.is_withdrawn(address).await?;

        site.add(name, 80, merged(kept, policy(policy_name)), &[0]).await?;
        ensure!(site.answers(name).await?.0.target.ip() == address, "{name} has another address");
        settle().await;
        if policy_name == "Local" {
            for node in [1, 2] {
                site.place(name, &[node]).await?;
                settle().await;
                ensure!(site.answers(name).await?.1 == node, "a Node with no pod holds {address}");
                settle().await;
            }
        } else {
            cut_off(site, name).await?;
        }
        let is_started_afresh = cluster.service(name).await?.to_string().contains("handovers");
        ensure!(is_started_afresh == (name != "heir"), "only a deleted Service can be forgotten");
        cluster.remove_service(name).await?;
        site.is_withdrawn(address).await?;
    }
    Ok(())
}

async fn restart_controller(Site { world, .. }: &mut Site) -> Result<()> {
    world.controller = None;
    world.controller = Some(world.spawn(&world.contender, &[])?);
    Ok(())
}

/// Cuts off the Node that holds the address, and returns how long that is silent. The pod is on
/// another Node, so only the address has to move.
async fn cut_off(site: &mut Site, name: &str) -> Result<Duration> {
    let (client, holder) = site.answers(name).await?;
    site.place(name, &[(holder + 1) % EVERY_NODE.len()]).await?;
    settle().await;
    let (node, start) = (&site.world.nodes[holder], Instant::now());
    node.unplug()?;
    let quick_request = async || timeout(Duration::from_millis(200), client.request()).await?;
    let responds = site.world.until("the address responds again", quick_request).await;
    let silence = start.elapsed();
    ip(&format!("link set {} up", node.name()))?;
    responds?;
    settle().await;
    site.daemons.revive(&site.world)?;
    site.answers(name).await.map(|_| silence)
}
