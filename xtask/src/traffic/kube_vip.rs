//! The real kube-vip on every Node, with the settings, rights and capabilities that a chart renders.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use sandbox::objects::{items, merged, name, text};
use sandbox::{Process, yaml_documents};
use serde_json::{Value, json};

use super::network::{BRIDGE, Node, ip, via_gateway};
use super::world::World;
use crate::isolation::output;
use crate::provider::Provider;

/// The chart is given this class, and serves Services with none too.
pub const CLASS: &str = "example.com/ours";
/// These hold every simulator's pools.
const POOLS: [&str; 2] = ["198.18.0.0/15", "2001:db8::/64"];
/// An older kube-vip reads no other kubeconfig than the one in its home.
const HOME: &str = "/run/kube-vip";
const ROUTER_V6: &str = "fd00:10::ffff";
const ROUTER_ASN: u32 = 65001;

/// What a chart renders with kube-vip turned on.
pub struct Release(pub Vec<Value>);

impl Release {
    pub async fn render(provider: Provider, values: Value) -> Result<Self> {
        let base = json!({"kube-vip": {"enabled": true}, "loadBalancers": {"class": CLASS}});
        let values = merged(base, values);
        let policies = "--api-versions=admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy";
        let action = ["template", "ccm", policies];
        Ok(Self(yaml_documents(&crate::chart::helm(&action, provider.name(), &values).await?)?))
    }

    pub fn pod(&self, kind: &str) -> Result<&Value> {
        let workload = self.0.iter().find(|object| object["kind"] == kind);
        Ok(
            &workload.with_context(|| format!("the chart has no {kind}"))?["spec"]["template"]["spec"],
        )
    }

    /// Restarts the world's controller with the chart's cluster role and policy, and with its flags for kube-vip.
    pub async fn equip_controller(&self, world: &mut World) -> Result<()> {
        let (pod, account) = (self.pod("Deployment")?, &world.stage.identity);
        let is_own = |it: &&Value| name(it) == text(&pod["serviceAccountName"]);
        let subject =
            json!({"kind": "ServiceAccount", "name": account.name, "namespace": account.namespace});
        for object in self.0.iter().filter(is_own) {
            let renamed = merged(object.clone(), json!({"metadata": {"name": "chart"}}));
            let binding = json!({"roleRef": {"name": "chart"}, "subjects": [subject]});
            match text(&object["kind"]) {
                "ClusterRole" => world.cluster().apply(&renamed).await?,
                "ClusterRoleBinding" => world.cluster().apply(&merged(renamed, binding)).await?,
                kind if kind.contains("Policy") => world.cluster().apply(object).await?,
                _ => continue,
            };
        }
        let args = items(&pod["containers"][0]["args"]).iter().map(text);
        let args = args.filter(|arg| arg.contains("kube-vip") || arg.contains("class"));
        world.contender.flags = args.map(str::to_owned).collect();
        world.controller = None;
        world.controller = Some(world.spawn(&world.contender, &[])?);
        Ok(())
    }
}

/// Stands in for the DaemonSet: one process for each of the world's Nodes.
pub struct Daemons {
    program: PathBuf,
    container: Value,
    kubeconfig: PathBuf,
    pub processes: Vec<Process>,
}

impl Daemons {
    pub async fn start(release: &Release, world: &World, program: &Path) -> Result<Self> {
        let pod = release.pod("DaemonSet")?;
        let objects = release.0.iter().filter(|it| name(it) == text(&pod["serviceAccountName"]));
        let rbac = String::from_iter(objects.map(|object| format!("---\n{object}\n")));
        let identity = world.cluster().identity(&rbac).await?;
        let mut daemons = Self {
            program: program.to_owned(),
            container: pod["containers"][0].clone(),
            kubeconfig: via_gateway(&identity.kubeconfig, world.network.gateway)?,
            processes: Vec::new(),
        };
        fs::create_dir_all(format!("{HOME}/.kube"))?;
        fs::copy(&daemons.kubeconfig, format!("{HOME}/.kube/config"))?;
        daemons.processes =
            world.nodes.iter().map(|it| daemons.spawn(it)).collect::<Result<_>>()?;
        Ok(daemons)
    }

    /// Starts them as the chart of Harvester's Go controller does.
    pub async fn with_one_leader(world: &World, program: &Path) -> Result<Self> {
        let values = json!({"kube-vip": {"env": {"svc_election": false}}});
        Self::start(&Release::render(world.cloud.provider, values).await?, world, program).await
    }

    /// Starts again those that have ended, as a leader does when it loses its Lease.
    pub fn revive(&mut self, world: &World) -> Result<()> {
        for (index, node) in world.nodes.iter().enumerate() {
            if self.processes[index].exit_status().is_some() {
                self.processes[index] = self.spawn(node)?;
            }
        }
        Ok(())
    }

    fn spawn(&self, node: &Node) -> Result<Process> {
        let Self { program, container, kubeconfig, .. } = self;
        let added = items(&container["securityContext"]["capabilities"]["add"]).iter();
        let capabilities =
            String::from_iter(added.map(|it| format!(",+{}", text(it).to_lowercase())));
        // A pod on the host's network has the host's name.
        let script = r#"hostname "$0" && exec setpriv "$@""#;
        let mut command = node.command("unshare");
        command.args(["--uts", "sh", "-c", script, node.name()]);
        command.arg(format!("--bounding-set=-all{capabilities}"));
        command.arg(program).args(items(&container["args"]).iter().map(text));
        command.env("KUBECONFIG", kubeconfig).env("k8s_config_file", kubeconfig).env("HOME", HOME);
        for entry in items(&container["env"]) {
            let is_node_name = entry["valueFrom"]["fieldRef"]["fieldPath"] == "spec.nodeName";
            let value = if is_node_name { node.name() } else { text(&entry["value"]) };
            command.env(text(&entry["name"]), value);
        }
        let log = kubeconfig.with_file_name(format!("kube-vip-{}", node.name()));
        Process::spawn(&mut command, &log)
    }
}

/// The chart's values for speaking BGP to the world's gateway, in both families.
pub fn bgp_values(world: &World) -> Value {
    let peers = [world.network.gateway.to_string(), format!("[{ROUTER_V6}]")];
    let peers = peers.map(|peer| format!("{peer}:{ROUTER_ASN}"));
    json!({"announce": {"mode": "bgp", "interface": "eth0", "bgp": {"peers": peers}}})
}

/// Lets the gateway reach the addresses: by ARP on the Nodes' network or, with the real BIRD, by BGP.
pub fn start_router(world: &World, speaks_bgp: bool) -> Result<Option<Process>> {
    ip(&format!("address add {ROUTER_V6}/64 dev {BRIDGE} nodad"))?;
    for (node, number) in world.nodes.iter().zip(1..) {
        ip(&format!("-n {} address add fd00:10::{number}/64 dev eth0 nodad", node.name()))?;
    }
    if !speaks_bgp {
        POOLS.iter().try_for_each(|pool| ip(&format!("route replace {pool} dev {BRIDGE}")))?;
        return Ok(None);
    }
    let (router, folder) = (world.network.gateway, world.cluster().dir());
    let session = |family, local: &str, peers| {
        format!(
            "protocol kernel {{ {family} {{ export all; }}; }}
             protocol bgp {{
               local {local} as {ROUTER_ASN}; neighbor range {peers} as 65000; hold time 9;
               error wait time 1, 2;
               dynamic name \"{family}_\"; {family} {{ import all; export none; }};
             }}"
        )
    };
    let (v4, v6) = (
        session("ipv4", &router.to_string(), "10.0.0.0/8"),
        session("ipv6", ROUTER_V6, "fd00::/8"),
    );
    fs::write(
        folder.join("bird.conf"),
        format!("router id {router}; protocol device {{}} {v4} {v6}"),
    )?;
    let mut bird = Command::new("bird");
    bird.args(["-d", "-s", "/run/bird.ctl", "-c"]).arg(folder.join("bird.conf"));
    Process::spawn(&mut bird, &folder.join("bird.log")).map(Some)
}

/// The positions of the Nodes that have the address on an interface, or that the gateway routes it to.
pub fn holders(world: &World, address: IpAddr) -> Result<Vec<usize>> {
    let family = if address.is_ipv4() { "-4" } else { "-6" };
    let routes = output(Command::new("ip").args([family, "route", "show", &address.to_string()]))?;
    let next_hop = routes.split_once("via ").and_then(|(_, rest)| rest.split(' ').next());
    let mut holders = Vec::new();
    for (index, node) in world.nodes.iter().enumerate() {
        let has = output(node.command("ip").arg("address"))?;
        let is_next_hop = next_hop.is_some_and(|hop| has.contains(&format!(" {hop}/")));
        holders.extend((is_next_hop || has.contains(&format!(" {address}/"))).then_some(index));
    }
    Ok(holders)
}
