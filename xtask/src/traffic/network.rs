//! One bridge, with the gateway on it and a network namespace for each Node.

use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use sandbox::{ControlPlane, Machine, Process, programs};
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::isolation::output;

pub const BRIDGE: &str = "guest";
const API_PORT: u16 = 6443;
/// Clients have addresses in these ranges.
const OUTSIDE: [&str; 3] = ["192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"];

/// Runs `ip` with these words.
pub fn ip(words: &str) -> Result<()> {
    output(Command::new("ip").args(words.split(' '))).map(drop)
}

pub struct Network {
    pub gateway: IpAddr,
    /// Reaches the API server from a Node, with every right.
    pub kubeconfig: PathBuf,
    _api_forwarder: AbortOnDropHandle<()>,
}

impl Network {
    pub async fn start(cluster: &ControlPlane, gateway: IpAddr) -> Result<Self> {
        ip(&format!("link add {BRIDGE} up type bridge"))?;
        ip(&format!("address add {gateway}/16 dev {BRIDGE}"))?;
        OUTSIDE.iter().try_for_each(|range| ip(&format!("route replace local {range} dev lo")))?;
        fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;

        let kubeconfig = via_gateway(&cluster.admin_kubeconfig(), gateway)?;
        let listener = TcpListener::bind((gateway, API_PORT)).await?;
        let port = reqwest::Url::parse(cluster.url())?.port().context("no port")?;
        let forwarder = tokio::spawn(async move {
            while let Ok((mut node, _)) = listener.accept().await {
                tokio::spawn(async move {
                    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
                    node.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut node, &mut server).await
                });
            }
        });
        Ok(Self { gateway, kubeconfig, _api_forwarder: AbortOnDropHandle::new(forwarder) })
    }

    /// Plugs a machine in, and starts its kube-proxy. Its Node must have its address.
    pub async fn connect(&self, machine: Machine, number: u8) -> Result<Node> {
        let Machine { name, address, .. } = &machine.clone();
        let mut node = Node { machine, number, kube_proxy: None };
        for words in [
            format!("netns add {name}"),
            format!("link add {name} master {BRIDGE} up type veth peer name eth0 netns {name}"),
            format!("-n {name} link set lo up"),
            format!("-n {name} link set eth0 up"),
            format!("-n {name} address add {address}/16 dev eth0"),
            format!("-n {name} route add default via {}", self.gateway),
        ] {
            ip(&words)?;
        }
        output(node.command("sh").args(["-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"]))?;

        let mut command = node.command(programs::find("kube-proxy").await?);
        command.arg("--kubeconfig").arg(&self.kubeconfig).args([
            &format!("--hostname-override={name}"),
            "--proxy-mode=nftables",
            "--cluster-cidr=10.244.0.0/16",
            "--v=2",
            // These would change the whole machine.
            "--oom-score-adj=0",
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
        ]);
        let kube_proxy = Process::spawn(&mut command, &self.kubeconfig.with_file_name(name))?;
        kube_proxy.logged("SyncProxyRules complete").await.context(kube_proxy.log_tail(20))?;
        node.kube_proxy = Some(kube_proxy);
        Ok(node)
    }
}

/// A copy of a kubeconfig that works on a Node.
pub fn via_gateway(kubeconfig: &Path, gateway: IpAddr) -> Result<PathBuf> {
    let mut config: Value = serde_json::from_slice(&fs::read(kubeconfig)?)?;
    let entry = &mut config["clusters"][0]["cluster"];
    entry["server"] = format!("https://{gateway}:{API_PORT}").into();
    entry["tls-server-name"] = "localhost".into();
    let copy = kubeconfig.with_extension("on-node");
    fs::write(&copy, config.to_string())?;
    Ok(copy)
}

impl Drop for Network {
    fn drop(&mut self) {
        ip(&format!("link delete {BRIDGE}")).ok();
    }
}

pub struct Node {
    pub machine: Machine,
    number: u8,
    kube_proxy: Option<Process>,
}

impl Node {
    pub fn name(&self) -> &str {
        &self.machine.name
    }

    pub fn pod_range(&self) -> String {
        format!("{}/24", self.pod_address(0))
    }

    pub fn pod_address(&self, number: u8) -> IpAddr {
        IpAddr::from([10, 244, self.number, number])
    }

    /// A program that runs in the Node's network namespace.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.name())).arg(program);
        command
    }

    /// From now on its packets vanish, as those of a machine that is off.
    pub fn unplug(&self) -> Result<()> {
        ip(&format!("link set {} down", self.name()))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kube_proxy = None;
        for kind in ["link", "netns"] {
            ip(&format!("{kind} delete {}", self.name())).ok();
        }
    }
}
