//! A real kubelet that waits to be initialised, and its containerd.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use sandbox::{ControlPlane, Machine, Process, programs};
use serde_json::{Value, json};

use super::dns;
use super::runtime::Runtime;

/// The certificate that the API server shows under its DNS name. It signed itself.
pub const API_CERTIFICATE: &str = "/run/api.crt";

/// Starts a control plane that pods reach by name.
pub async fn control_plane() -> Result<ControlPlane> {
    // The name server knows one name, so a pod that reaches that name has resolved it.
    let resolve = async |name: String| (name == dns::API_HOST).then_some(Ipv4Addr::LOCALHOST);
    dns::serve(Ipv4Addr::LOCALHOST.into(), resolve).await?;
    let identity = rcgen::generate_simple_self_signed([dns::API_HOST.to_owned()])?;
    fs::write(API_CERTIFICATE, identity.cert.pem())?;
    fs::write("/run/api.key", identity.signing_key.serialize_pem())?;
    ControlPlane::start_with(&[&format!("--tls-sni-cert-key={API_CERTIFICATE},/run/api.key")]).await
}

/// Where a node runs.
pub struct Site<'a> {
    /// Starts a program in the node's network.
    pub command: &'a dyn Fn(&Path) -> Command,
    /// Reaches the API server from there.
    pub kubeconfig: &'a Path,
    /// The addresses of its pods and their name server, unless it is to have no pod network.
    pub pod_network: Option<(String, IpAddr)>,
}

/// The programs that run pods. They stop in this order, so the kubelet cannot restart a container.
pub struct Node {
    kubelet: Process,
    pub runtime: Runtime,
    home: PathBuf,
}

impl Node {
    /// Starts the kubelet of `machine`, to register with the annotations of `sample`. It
    /// has the images in `archives` already.
    pub async fn start(
        machine: &Machine,
        sample: &Value,
        archives: &[PathBuf],
        site: Site<'_>,
    ) -> Result<Self> {
        let (home, (pod_range, name_server)) =
            (Path::new("/run").join(&machine.name), site.pod_network.unzip());
        fs::create_dir_all(&home)?;
        let containerd = (site.command)("containerd".as_ref());
        let runtime = Runtime::start(containerd, &home, pod_range, archives).await?;
        let mut kubelet = (site.command)(&programs::find("kubelet").await?);
        kubelet.args(["--cloud-provider=external", "--hostname-override", &machine.name]);
        kubelet.arg("--config").arg(kubelet_config(&home, &runtime, name_server)?);
        kubelet
            .arg("--kubeconfig")
            .arg(site.kubeconfig)
            .arg("--root-dir")
            .arg(home.join("kubelet"));
        kubelet.arg("--cert-dir").arg(home.join("certificates"));
        if sample["metadata"]["annotations"]["alpha.kubernetes.io/provided-node-ip"].is_string() {
            kubelet.arg(format!("--node-ip={}", machine.address));
        }
        Ok(Self {
            kubelet: Process::spawn(&mut kubelet, &home.join("kubelet.log"))?,
            runtime,
            home,
        })
    }

    /// The last words of every program and container, to explain a failure.
    pub fn logs(&self) -> String {
        let tails = [("kubelet", &self.kubelet), ("containerd", &self.runtime.process)];
        let mut text =
            String::from_iter(tails.map(|(name, it)| format!("--- {name}\n{}\n", it.log_tail(8))));
        let entries = |folder: PathBuf| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
        };
        for log in entries(self.home.join("logs")).flat_map(entries).flat_map(entries) {
            text +=
                &format!("--- {}\n{}", log.display(), fs::read_to_string(&log).unwrap_or_default());
        }
        text
    }
}

fn kubelet_config(home: &Path, runtime: &Runtime, name_server: Option<IpAddr>) -> Result<PathBuf> {
    let (path, resolv_conf) = (home.join("kubelet.json"), home.join("resolv.conf"));
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{}", runtime.socket.display()),
        "podLogsDir": home.join("logs"),
        "clusterDNS": Vec::from_iter(name_server),
        "clusterDomain": "cluster.local",
        "resolvConf": resolv_conf,
        "volumePluginDir": "/run/no-volume-plugins",
        // This is how soon a changed Secret reaches a pod. Many pods would keep the kubelet busy.
        "syncFrequency": if name_server.is_some() { "1m" } else { "1s" },
        // Only the API server shares its network.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        // It neither manages this machine nor minds its state.
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "makeIPTablesUtilChains": false,
        "failSwapOn": false,
        "failCgroupV1": false,
        "oomScoreAdj": 0,
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
    });
    fs::write(resolv_conf, dns::RESOLV_CONF)?;
    fs::write(&path, config.to_string())?;
    Ok(path)
}
