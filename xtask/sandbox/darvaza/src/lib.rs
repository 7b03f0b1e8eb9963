//! Bare metal on loopback. There is no cloud API, so a file and the kubelets stand in for one.
//!
//! A new machine's kubelet reports its address. A later address goes into the inventory, as an
//! operator would put it there. A load balancer is an address that kube-vip would announce.

mod kube_vip;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use sandbox::objects::{self, merged, name, text, uid};
use sandbox::{
    Abilities, Access, Balancer, ControlPlane, Launch, Machine, Naming, Options, Simulator,
    Traffic, lock,
};
use serde_json::{Value, json};

pub use self::kube_vip::KubeVip;

/// The annotation from which kube-vip takes a Service's addresses.
pub const KUBE_VIP_ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";

/// The name of the cloud-config.
pub const CONFIG_FILE: &str = "cloud-config.yaml";
const KEPT: &str = "/api/v1/namespaces/kube-system/configmaps/ccm-darvaza-addresses";
const MACHINE_NETWORK: Ipv4Addr = Ipv4Addr::new(10, 16, 0, 0);
const POOL: [&str; 2] = ["198.18.0.0/16", "2001:db8::/64"];
/// The Service of another controller, which sits on the pool's first address.
const FOREIGN_SERVICE: &str = "kube-public/foreign";
const FOREIGN_ADDRESS: &str = "198.18.0.1";

/// The machines and address pools of one site.
pub struct Darvaza {
    cluster: ControlPlane,
    traffic: Traffic,
    site: Mutex<Site>,
}

#[derive(Default)]
struct Site {
    machines: BTreeSet<String>,
    /// Addresses by machine name.
    inventory: BTreeMap<String, String>,
    addresses_given: u32,
    /// Where a controller reads the cloud-config.
    copies: BTreeSet<PathBuf>,
}

impl Site {
    fn with_new_address(&mut self, name: &str) -> Machine {
        self.addresses_given += 1;
        let address = Ipv4Addr::from_bits(MACHINE_NETWORK.to_bits() + self.addresses_given);
        Machine {
            name: name.into(),
            address: address.to_string(),
            provider_id: format!("darvaza://{name}"),
        }
    }

    fn config(&self) -> String {
        let entry =
            |(name, address)| json!({"name": name, "internalIPs": [address], "zone": "rack-a"});
        let machines: Vec<_> = self.inventory.iter().map(entry).collect();
        let pools = json!([{"name": "default", "addresses": POOL}]);
        format!("{:#}\n", json!({"machines": machines, "pools": pools}))
    }

    /// Replaces each copy in one step, as the kubelet does with a mounted Secret.
    fn publish(&self) -> Result<()> {
        for path in self.copies.iter().filter(|path| path.exists()) {
            let next = path.with_extension("next");
            std::fs::write(&next, self.config())?;
            std::fs::rename(next, path)?;
        }
        Ok(())
    }
}

/// The patch by which a kubelet reports its `--node-ip`, or that it has none.
fn node_ip(address: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {"alpha.kubernetes.io/provided-node-ip": address}}})
}

#[async_trait]
impl Simulator for Darvaza {
    async fn start(_: Options, cluster: &ControlPlane) -> Result<Self> {
        Ok(Self { cluster: cluster.clone(), traffic: Traffic::default(), site: Mutex::default() })
    }

    fn name(&self) -> &'static str {
        "darvaza"
    }

    fn abilities(&self) -> Abilities {
        Abilities { power_states: false, removals: false, source_ranges: false, credentials: false }
    }

    fn naming(&self) -> Naming {
        Naming::Shared
    }

    fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    fn launch(&self, dir: &Path, _: Access) -> Launch {
        let (mut site, path) = (lock(&self.site), dir.join(CONFIG_FILE));
        let args =
            vec!["--cloud-provider=darvaza".into(), format!("--cloud-config={}", path.display())];
        // A controller in memory has no disk, and is given each new file by whoever runs it.
        site.copies.extend(self.cluster.model().is_none().then_some(path));
        Launch { args, env: Vec::new(), files: vec![(CONFIG_FILE.into(), site.config())] }
    }

    fn rbac(&self) -> String {
        include_str!("rbac.yaml").into()
    }

    async fn add_machine(&self, name: &str) -> Result<Machine> {
        let mut site = lock(&self.site);
        site.machines.insert(name.into());
        Ok(site.with_new_address(name))
    }

    async fn set_running(&self, _: &str, _: bool) -> Result<()> {
        bail!("darvaza cannot see whether a machine runs")
    }

    async fn remove_machine(&self, name: &str) -> Result<()> {
        let mut site = lock(&self.site);
        site.machines.remove(name);
        site.inventory.remove(name).map_or(Ok(()), |_| site.publish())
    }

    async fn readdress_machine(&self, name: &str) -> Result<Machine> {
        // A kubelet that still insisted on the old address would overrule the inventory.
        if self.cluster.node(name).await?.is_some() {
            self.cluster.patch_node(name, &node_ip(None)).await?;
        }
        let mut site = lock(&self.site);
        site.machines.get(name).with_context(|| format!("there is no machine {name}"))?;
        let machine = site.with_new_address(name);
        site.inventory.insert(name.into(), machine.address.clone());
        site.publish()?;
        Ok(machine)
    }

    fn node(&self, machine: &Machine) -> Value {
        merged(objects::node(&machine.name), node_ip(Some(&machine.address)))
    }

    async fn balancers(&self, services: &[Value]) -> Result<Vec<Balancer>> {
        let known: BTreeSet<_> = services.iter().map(uid).collect();
        // Every type of Service is read, so that an annotation left behind shows as a leak.
        let present = self.cluster.list("/api/v1/services").await?;
        let announced = present.iter().filter_map(|service| {
            let addresses = service["metadata"]["annotations"][KUBE_VIP_ADDRESSES].as_str();
            let addresses = addresses.filter(|it| !it.is_empty())?;
            Some(Balancer {
                name: format!("{}/{}", text(&service["metadata"]["namespace"]), name(service)),
                owner: known.get(uid(service)).map(|uid| (*uid).to_owned()),
                address: addresses.split(',').next().map(str::to_owned),
                ..Balancer::default()
            })
        });
        Ok(announced.collect())
    }

    async fn leftovers(&self) -> Result<Vec<String>> {
        let (kept, used) =
            (self.cluster.find(KEPT).await?.unwrap_or_default(), self.balancers(&[]).await?);
        let records = kept["data"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(_, it)| serde_json::from_str(text(it)));
        let records: Vec<Value> = records.collect::<Result<_, _>>()?;
        let addresses = records.iter().map(|record| text(&record["addresses"][0]).to_owned());
        Ok(addresses
            .filter(|address| used.iter().all(|it| it.address.as_ref() != Some(address)))
            .collect())
    }

    async fn add_foreign(&self) -> Result<()> {
        let (namespace, name) = FOREIGN_SERVICE.split_once('/').context("a namespace")?;
        let other_class = json!({
            "metadata": {"namespace": namespace},
            "spec": {"loadBalancerClass": "example.com/other", "loadBalancerIP": FOREIGN_ADDRESS},
        });
        self.cluster.add_service(&merged(objects::service(name), other_class)).await.map(drop)
    }

    async fn foreign(&self) -> Result<Value> {
        self.cluster.service(FOREIGN_SERVICE).await
    }

    async fn rotate_credentials(&self) -> Result<()> {
        bail!("darvaza has no credentials")
    }

    async fn revoke_old_credentials(&self) -> Result<()> {
        bail!("darvaza has no credentials")
    }

    fn secrets(&self) -> Vec<String> {
        Vec::new()
    }
}
