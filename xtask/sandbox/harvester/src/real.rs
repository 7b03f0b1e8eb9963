//! Harvester's own load balancer controller and webhook, in place of the simulated ones.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};
use sandbox::objects::{merged, text};
use sandbox::{ControlPlane, Mirror, Process, free_port, until_ok};
use serde_json::{Value, json};

use crate::objects::NETWORK;
use crate::pools::Pool;

/// The variable with the path of `harvester-load-balancer`.
pub const CONTROLLER_VARIABLE: &str = "CCM_HARVESTER_CONTROLLER";
/// The variable with the path of `harvester-load-balancer-webhook`.
pub const WEBHOOK_VARIABLE: &str = "CCM_HARVESTER_WEBHOOK";

const POOLS: &str = "/apis/loadbalancer.harvesterhci.io/v1beta1/ippools";
const SYSTEM: &str = "harvester-system";
const WEBHOOK: &str = "harvester-load-balancer-webhook";

pub struct Programs {
    controller: PathBuf,
    webhook: PathBuf,
}

impl Programs {
    pub fn from_env() -> Result<Option<Self>> {
        match [CONTROLLER_VARIABLE, WEBHOOK_VARIABLE].map(sandbox::env_var) {
            [Some(controller), Some(webhook)] => {
                Ok(Some(Self { controller: controller.into(), webhook: webhook.into() }))
            }
            [None, None] => Ok(None),
            _ => bail!("set both {CONTROLLER_VARIABLE} and {WEBHOOK_VARIABLE}, or neither"),
        }
    }
}

/// Both run until it is dropped.
pub struct Real {
    cluster: ControlPlane,
    pools: Mirror,
    _processes: [Process; 2],
}

impl Real {
    pub async fn start(cluster: &ControlPlane, programs: &Programs) -> Result<Self> {
        for object in prerequisites() {
            cluster.apply(&object).await?;
        }
        let port = free_port()?;
        let webhook =
            spawn(cluster, &programs.webhook, WEBHOOK, &[format!("--https-port={port}")])?;
        redirect_webhook(cluster, port).await.with_context(|| webhook.log_tail(20))?;
        let controller = spawn(cluster, &programs.controller, "harvester-load-balancer", &[])?;
        let pools = cluster.mirror(POOLS).await?;
        Ok(Self { cluster: cluster.clone(), pools, _processes: [controller, webhook] })
    }

    pub async fn add_pool(&self, pool: &Pool) -> Result<()> {
        let object = pool.object();
        // The webhook may not have seen the pool's network yet.
        let created = until_ok("the pool is admitted", || self.cluster.create(POOLS, &object));
        let path = format!("{POOLS}/{}", sandbox::objects::name(&created.await?));
        let is_ready = |pool: &Value| pool["status"]["total"].as_u64() > Some(0);
        self.cluster.wait_for(&path, "is taken up by the controller", is_ready).await.map(drop)
    }

    pub fn bookings(&self) -> BTreeMap<Ipv4Addr, String> {
        let pools = self.pools.all();
        let tables = pools.iter().filter_map(|pool| pool["status"]["allocated"].as_object());
        tables
            .flatten()
            .filter_map(|(ip, owner)| Some((ip.parse().ok()?, text(owner).to_owned())))
            .collect()
    }
}

fn spawn(
    cluster: &ControlPlane,
    program: impl AsRef<OsStr>,
    name: &str,
    arguments: &[String],
) -> Result<Process> {
    let mut command = Command::new(program);
    // Neither has a flag for it, and without the variable they would go to a default server.
    command.args(arguments).env_clear().env("KUBECONFIG", cluster.admin_kubeconfig());
    Process::spawn(&mut command, &cluster.dir().join(format!("{name}.log")))
}

fn prerequisites() -> [Value; 3] {
    let (namespace, network) = NETWORK.split_once('/').unwrap_or_default();
    [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": SYSTEM}}),
        json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": WEBHOOK, "namespace": SYSTEM},
            "spec": {"type": "ExternalName", "externalName": "localhost"},
        }),
        json!({
            "apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition",
            "metadata": {"name": network, "namespace": namespace},
            "spec": {"config": json!({"type": "bridge", "vlan": 1}).to_string()},
        }),
    ]
}

/// The webhook registers itself at port 443, some 15 s after it starts, and the CRD's conversion last.
async fn redirect_webhook(cluster: &ControlPlane, port: u16) -> Result<()> {
    let redirect = json!({"clientConfig": {"service": {"port": port}}});
    let definition = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions\
        /loadbalancers.loadbalancer.harvesterhci.io";
    let converts = |it: &Value| it["spec"]["conversion"]["strategy"] == "Webhook";
    cluster.wait_for(definition, "names the webhook", converts).await?;
    cluster.patch(definition, &json!({"spec": {"conversion": {"webhook": redirect}}})).await?;
    for kind in ["validating", "mutating"] {
        let path =
            format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/{WEBHOOK}");
        let hook = merged(cluster.get(&path).await?["webhooks"][0].take(), redirect.clone());
        cluster.patch(&path, &json!({"webhooks": [hook]})).await?;
    }
    Ok(())
}
