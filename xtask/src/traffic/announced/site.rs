//! A world with kube-vip and one pod on each Node, and what the cases ask of it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox::objects::{self, condition, ingress, merged, name, text};
use serde_json::{Value, json};

use crate::provider::Provider;
use crate::traffic::client::Client;
use crate::traffic::kube_vip::{Daemons, holders};
use crate::traffic::pod::Pod;
use crate::traffic::world::{CLIENTS, World};

pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

pub struct Site {
    pub daemons: Daemons,
    pods: Vec<Pod>,
    pub world: World,
    /// Whether kube-vip elects a Node for each Service.
    pub elects: bool,
}

impl Site {
    pub async fn start(world: World, daemons: Daemons, elects: bool) -> Result<Self> {
        let mut pods = Vec::new();
        for node in &world.nodes {
            pods.push(Pod::start(node, 1, world.cluster().dir()).await?);
        }
        Ok(Self { daemons, pods, world, elects })
    }

    pub fn is_darvaza(&self) -> bool {
        self.world.cloud.provider == Provider::Darvaza
    }

    /// Creates a Service on this port, with the pods of these Nodes.
    pub async fn add(&self, name: &str, port: u16, patch: Value, nodes: &[usize]) -> Result<()> {
        let mut service = merged(self.world.stage.cloud.service(name), patch);
        service["spec"]["ports"][0]["port"] = port.into();
        self.world.cluster().add_service(&service).await?;
        self.place(name, nodes).await
    }

    pub async fn edit(&self, name: &str, patch: Value) -> Result<()> {
        self.world.cluster().patch_service(name, &patch).await.map(drop)
    }

    /// Makes the pods of these Nodes the Service's endpoints.
    pub async fn place(&self, name: &str, nodes: &[usize]) -> Result<()> {
        self.world.cluster().apply(&self.slice(name, nodes).await?).await.map(drop)
    }

    pub async fn slice(&self, name: &str, nodes: &[usize]) -> Result<Value> {
        let endpoints = Vec::from_iter(nodes.iter().map(|node| self.pods[*node].endpoint.clone()));
        Ok(objects::endpoint_slice(&self.world.cluster().service(name).await?, &endpoints))
    }

    /// Waits until the Service is Ready and responds, and one Node holds each of its addresses. The
    /// condition must name that Node. Returns a client, and the Node's position.
    pub async fn answers(&self, name: &str) -> Result<(Client, usize)> {
        let answers = async || {
            let service = self.world.cluster().service(name).await?;
            let ready = condition(&service, "LoadBalancerReady");
            ensure!(ready["status"] == "True", "it is not Ready: {ready}");
            let addresses = ingress(&service).into_iter().map(|it| it.parse());
            let addresses: Vec<IpAddr> = addresses.collect::<Result<_, _>>()?;
            let port = service["spec"]["ports"][0]["port"].as_u64().context("no port")?;
            let target =
                SocketAddr::new(*addresses.first().context("no address")?, port.try_into()?);
            let client = Client::new(CLIENTS[0].1.into(), target);
            let holder = *holders(&self.world, target.ip())?.first().context("no Node has it")?;
            for address in addresses {
                let holders = holders(&self.world, address)?;
                ensure!(holders == [holder], "{address} is on the Nodes {holders:?}");
            }
            let node = format!("Node {} ", self.world.nodes[holder].name());
            ensure!(text(&ready["message"]).contains(&node), "{node}has it, but: {ready}");
            client.pods().await?;
            Ok((client, holder))
        };
        self.world.until(&format!("{name} answers"), answers).await
    }

    /// Waits until the Service is not Ready, and its condition has these words.
    pub async fn says(&self, name: &str, words: &str) -> Result<()> {
        let says = async || {
            let service = self.world.cluster().service(name).await?;
            let ready = condition(&service, "LoadBalancerReady");
            ensure!(
                ready["status"] == "False" && text(&ready["message"]).contains(words),
                "{ready}"
            );
            Ok(())
        };
        self.world.until(&format!("{name} says {words:?}"), says).await
    }

    pub async fn is_withdrawn(&self, address: IpAddr) -> Result<()> {
        let is_withdrawn = async || {
            let holders = holders(&self.world, address)?;
            ensure!(holders.is_empty(), "it is on the Nodes {holders:?}");
            Ok(())
        };
        self.world.until(&format!("no Node has {address}"), is_withdrawn).await
    }

    /// Deletes every Service, and waits until their addresses have gone.
    pub async fn clear(&mut self) -> Result<()> {
        self.daemons.revive(&self.world)?;
        let cluster = self.world.cluster();
        let mut services = cluster.list(sandbox::SERVICES).await?;
        services.retain(|it| name(it) != "kubernetes");
        let paths = services.iter().map(|it| format!("{}/{}", sandbox::SERVICES, name(it)));
        for path in paths.clone() {
            cluster.delete(&path).await?;
        }
        for (service, path) in services.iter().zip(paths) {
            cluster.wait_gone(&path).await?;
            cluster.delete(&format!("{SLICES}/{}", name(service))).await?;
        }
        for address in services.iter().flat_map(ingress) {
            self.is_withdrawn(address.parse()?).await?;
        }
        Ok(())
    }

    /// Creates a Service that names a pool which does not exist.
    pub async fn add_waiting(&self, name: &str) -> Result<()> {
        let mistyped = json!({"metadata": {"annotations": {"ccm.k8s.rs/pool": "mistyped"}}});
        self.add(name, 80, mistyped, &[0]).await
    }

    pub fn last_words(&self) -> String {
        let tails =
            self.daemons.processes.iter().map(|it| format!("== kube-vip\n{}\n", it.log_tail(40)));
        tails.chain([self.world.last_words()]).collect()
    }
}

/// Lets kube-vip act on what has just changed, so that a check does not pass on the state before.
pub async fn settle() {
    tokio::time::sleep(Duration::from_secs(4)).await;
}
