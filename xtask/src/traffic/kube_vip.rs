//! The real kube-vip on every Node, with the settings, rights and capabilities that a chart renders.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use sandbox::objects::{items, name, text};
use sandbox::{Process, yaml_documents};
use serde_json::{Value, json};

use super::network::{BRIDGE, ip, via_gateway};
use super::world::World;
use crate::provider::Provider;

/// Holds every simulator's pool.
const POOLS: &str = "198.18.0.0/15";
const ROUTER_ASN: u32 = 65001;

/// What a chart renders with kube-vip turned on.
pub struct Release(Vec<Value>);

impl Release {
    /// With a router's address, kube-vip speaks BGP to it.
    pub async fn render(provider: Provider, router: Option<&str>) -> Result<Self> {
        let mut values = json!({"kube-vip": {"enabled": true}});
        if let Some(router) = router {
            let peers = [format!("{router}:{ROUTER_ASN}")];
            values["announce"] =
                json!({"mode": "bgp", "interface": "eth0", "bgp": {"peers": peers}});
        }
        Ok(Self(yaml_documents(
            &crate::chart::helm(&["template", "ccm"], provider.name(), &values).await?,
        )?))
    }

    fn container(&self, kind: &str) -> Result<&Value> {
        let workload = self.0.iter().find(|object| object["kind"] == kind);
        Ok(
            &workload.with_context(|| format!("the chart has no {kind}"))?["spec"]["template"]["spec"]
                ["containers"][0],
        )
    }

    /// The controller's flags that concern kube-vip.
    pub fn controller_flags(&self) -> Result<Vec<String>> {
        let args = items(&self.container("Deployment")?["args"]).iter().map(text);
        Ok(args.filter(|arg| arg.contains("kube-vip")).map(str::to_owned).collect())
    }

    /// One process for each of the world's Nodes.
    pub async fn start(&self, world: &World, program: &Path) -> Result<Vec<Process>> {
        let is_rbac = |object: &&Value| name(object) == "kube-vip" && object["kind"] != "DaemonSet";
        let rbac = String::from_iter(
            self.0.iter().filter(is_rbac).map(|object| format!("---\n{object}\n")),
        );
        let kubeconfig =
            via_gateway(&world.cluster().identity(&rbac).await?.kubeconfig, world.network.gateway)?;
        let container = self.container("DaemonSet")?;
        let added = items(&container["securityContext"]["capabilities"]["add"]).iter();
        let capabilities =
            String::from_iter(added.map(|it| format!(",+{}", text(it).to_lowercase())));
        let start = |node: &super::network::Node| {
            // A pod on the host's network has the host's name.
            let script = r#"hostname "$0" && exec setpriv "$@""#;
            let mut command = node.command("unshare");
            command.args([
                "--uts",
                "sh",
                "-c",
                script,
                node.name(),
                &format!("--bounding-set=-all{capabilities}"),
            ]);
            command.arg(program).args(items(&container["args"]).iter().map(text));
            command.env("KUBECONFIG", &kubeconfig).env("k8s_config_file", &kubeconfig);
            for entry in items(&container["env"]) {
                let is_node_name = entry["valueFrom"]["fieldRef"]["fieldPath"] == "spec.nodeName";
                command.env(
                    text(&entry["name"]),
                    if is_node_name { node.name() } else { text(&entry["value"]) },
                );
            }
            Process::spawn(
                &mut command,
                &kubeconfig.with_file_name(format!("kube-vip-{}", node.name())),
            )
        };
        world.nodes.iter().map(start).collect()
    }
}

/// Lets the gateway reach the addresses: by ARP on the Nodes' network or, with the real BIRD, by BGP.
pub fn start_router(world: &World, speaks_bgp: bool) -> Result<Option<Process>> {
    if !speaks_bgp {
        return ip(&format!("route replace {POOLS} dev {BRIDGE}")).map(|()| None);
    }
    let (router, folder) = (world.network.gateway, world.cluster().dir());
    let config = format!(
        "router id {router}; protocol device {{}}
         protocol kernel {{ ipv4 {{ export all; }}; }}
         protocol bgp {{
           local {router} as {ROUTER_ASN}; neighbor range 10.0.0.0/8 as 65000; hold time 9;
           ipv4 {{ import all; export none; }};
         }}"
    );
    fs::write(folder.join("bird.conf"), config)?;
    let mut bird = Command::new("bird");
    bird.args(["-d", "-s", "/run/bird.ctl", "-c"]).arg(folder.join("bird.conf"));
    Process::spawn(&mut bird, &folder.join("bird.log")).map(Some)
}
