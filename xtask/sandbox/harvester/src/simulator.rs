//! Harvester in the terms that the shared scenarios, the benchmark and the chaos run use.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use async_trait::async_trait;
use sandbox::objects::{name, text, uid};
use sandbox::{
    Abilities, Access, Balancer, ControlPlane, Launch, Machine, Naming, Options, Simulator,
    Traffic, lock,
};
use serde_json::{Value, json};

use crate::objects::{is_terminating, label};
use crate::real::Programs;
use crate::{
    BALANCERS, CLUSTER, Harvester, NAMESPACE, OTHER_NAMESPACE, Pool, VMIS, VMS, Vm, manifests,
};

const FIRST_MACHINE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 10);
const FIRST_BALANCER: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 10);
const CLUSTER_LABEL: &str = "cloudprovider.harvesterhci.io/cluster";

impl Harvester {
    fn next_address(&self) -> String {
        let offset = self.addresses_given.fetch_add(1, Ordering::Relaxed);
        Ipv4Addr::from_bits(FIRST_MACHINE.to_bits() + offset).to_string()
    }

    fn recall(&self, name: &str) -> Result<(Vm, String)> {
        lock(&self.machines)
            .get(name)
            .cloned()
            .with_context(|| format!("no machine is called {name}"))
    }

    fn remember(&self, vm: Vm, provider_id: String) -> Machine {
        let machine = Machine { name: vm.name.clone(), address: vm.ips.concat(), provider_id };
        lock(&self.machines).insert(vm.name.clone(), (vm, machine.provider_id.clone()));
        machine
    }

    /// Harvester's own controller puts a finalizer on every VM and VMI.
    async fn remove(&self, path: &str) -> Result<()> {
        self.cluster.delete(path).await?;
        self.cluster.wait_gone(path).await
    }

    /// The guest cluster's load balancers, and everyone else's.
    async fn ours_and_theirs(&self) -> Result<(Vec<Value>, Vec<Value>)> {
        let mut all = self.cluster.list(BALANCERS).await?;
        // A provider does not wait for Harvester's own finalizer.
        all.retain(|balancer| !is_terminating(balancer));
        // A named address that was handed over has no cluster's name until a Service uses it.
        Ok(all.into_iter().partition(|balancer| match label(balancer, CLUSTER_LABEL) {
            "" => !label(balancer, "ccm.k8s.rs/address-name").is_empty(),
            cluster => cluster == CLUSTER,
        }))
    }
}

/// The end of the name of a Service's load balancer, which is all that ties the two together.
fn checksum(service: &Value) -> String {
    let namespace = text(&service["metadata"]["namespace"]);
    let hashed = format!("{CLUSTER}-{namespace}-{}-{}", name(service), uid(service));
    format!("{:08x}", crc32fast::hash(hashed.as_bytes()))
}

#[async_trait]
impl Simulator for Harvester {
    async fn start(options: Options, cluster: &ControlPlane) -> Result<Self> {
        let host = if options.has_own_control_plane { &cluster.another().await? } else { cluster };
        let pools = vec![Pool::global("global", FIRST_BALANCER, 4096)];
        let mut harvester =
            Self::install(host, cluster, pools, Programs::from_env()?.as_ref()).await?;
        harvester.kube_vip.take_if(|_| options.has_kube_vip);
        harvester.traffic.set_latency(options.latency);
        // The shared scenarios delete Nodes, so they get the one verb that the Go chart lacks.
        Ok(Self { may_delete_nodes: true, ..harvester })
    }

    fn name(&self) -> &'static str {
        "harvester"
    }

    fn abilities(&self) -> Abilities {
        Abilities { power_states: true, removals: true, source_ranges: false, credentials: true }
    }

    fn naming(&self) -> Naming {
        Naming::Shared
    }

    async fn tamper(&self, balancer: &str) -> Result<bool> {
        let unlabelled =
            json!({"metadata": {"labels": {"cloudprovider.harvesterhci.io/serviceName": null}}});
        self.cluster.patch(&format!("{BALANCERS}/{balancer}"), &unlabelled).await?;
        Ok(true)
    }

    fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    fn launch(&self, dir: &Path, access: Access) -> Launch {
        let config = match access {
            Access::Valid => self.kubeconfig(NAMESPACE),
            Access::WrongKey => self.kubeconfig_with("never-issued", NAMESPACE),
            Access::OtherScope => self.kubeconfig(OTHER_NAMESPACE),
        };
        let path = dir.join("cloud-config");
        Launch {
            args: vec![
                format!("--cloud-config={}", path.display()),
                format!("--cluster-name={CLUSTER}"),
            ],
            env: Vec::new(),
            files: vec![("cloud-config".into(), config)],
        }
    }

    fn rbac(&self) -> String {
        manifests::guest_access(self.may_delete_nodes)
    }

    async fn add_machine(&self, name: &str) -> Result<Machine> {
        let vm = Vm::new(name, &self.next_address());
        let provider_id = self.add_vm(&vm).await?;
        Ok(self.remember(vm, provider_id))
    }

    async fn set_running(&self, name: &str, running: bool) -> Result<()> {
        let instance = format!("{VMIS}/{name}");
        if !running {
            self.remove(&instance).await?;
        } else if self.cluster.find(&instance).await?.is_none() {
            self.cluster.create(VMIS, &self.recall(name)?.0.instance()).await?;
        }
        let word = if running { "Running" } else { "Stopped" };
        // KubeVirt leaves `ready` out when it is false.
        let status =
            json!({ "status": { "ready": running.then_some(true), "printableStatus": word } });
        self.cluster.patch(&format!("{VMS}/{name}"), &status).await.map(drop)
    }

    async fn remove_machine(&self, name: &str) -> Result<()> {
        lock(&self.machines).remove(name);
        self.remove(&format!("{VMIS}/{name}")).await?;
        self.remove(&format!("{VMS}/{name}")).await
    }

    async fn readdress_machine(&self, name: &str) -> Result<Machine> {
        let (vm, provider_id) = self.recall(name)?;
        let vm = Vm { ips: vec![self.next_address()], ..vm };
        if self.cluster.find(&format!("{VMIS}/{name}")).await?.is_some() {
            self.update_vm(&vm).await?;
        }
        Ok(self.remember(vm, provider_id))
    }

    async fn balancers(&self, services: &[Value]) -> Result<Vec<Balancer>> {
        let owners: HashMap<_, _> =
            services.iter().map(|service| (checksum(service), uid(service))).collect();
        let describe = |balancer: &Value| {
            let (name, status) = (name(balancer), &balancer["status"]);
            let address = match text(&status["allocatedAddress"]["ip"]) {
                "0.0.0.0" => &status["address"],
                _ => &status["allocatedAddress"]["ip"],
            };
            Balancer {
                name: name.to_owned(),
                owner: owners
                    .get(&name[name.len().saturating_sub(8)..])
                    .map(|uid| (*uid).to_owned()),
                address: address.as_str().map(str::to_owned),
                ..Balancer::default()
            }
        };
        let (objects, present) =
            (self.ours_and_theirs().await?.0, self.guest.load_balancer_services().await?);
        // A named one is a load balancer of each Service that kube-vip announces its address for.
        let with_sharers = |object: &Value| {
            let (balancer, is_named) = (
                describe(object),
                object["metadata"]["labels"]["ccm.k8s.rs/address-name"].is_string(),
            );
            let has_it = |it: &&Value| {
                is_named
                    && it["metadata"]["annotations"]["kube-vip.io/loadbalancerIPs"].as_str()
                        == balancer.address.as_deref()
            };
            let shared = Vec::from_iter(
                present
                    .iter()
                    .filter(has_it)
                    .map(|it| Balancer { owner: Some(uid(it).to_owned()), ..balancer.clone() }),
            );
            if shared.is_empty() { vec![balancer] } else { shared }
        };
        Ok(objects.iter().flat_map(with_sharers).collect())
    }

    async fn leftovers(&self) -> Result<Vec<String>> {
        let mut bookings = self.bookings();
        let balancers = self.cluster.list(BALANCERS).await?;
        let owners: Vec<_> =
            balancers.iter().map(|balancer| format!("{NAMESPACE}/{}", name(balancer))).collect();
        // Read before and after the listing, since Harvester books and releases meanwhile.
        let later = self.bookings();
        bookings.retain(|ip, owner| later.get(ip) == Some(owner) && !owners.contains(owner));
        Ok(bookings.keys().map(ToString::to_string).collect())
    }

    async fn add_foreign(&self) -> Result<()> {
        // Another guest cluster, whose name starts like ours.
        self.add_balancer("guest-2-default-web-0badc0de", "guest-2", "web", json!({}))
            .await
            .map(drop)
    }

    async fn foreign(&self) -> Result<Value> {
        Ok(self.ours_and_theirs().await?.1.into())
    }

    async fn rotate_credentials(&self) -> Result<()> {
        self.issue_token();
        Ok(())
    }

    async fn revoke_old_credentials(&self) -> Result<()> {
        let mut tokens = lock(&self.front.tokens);
        tokens.revoked = tokens.issued.len() - 1;
        Ok(())
    }

    fn secrets(&self) -> Vec<String> {
        lock(&self.front.tokens).issued.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sandbox::{Run, objects};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn books_and_announces_an_address_on_control_planes_in_memory() -> Result<()> {
        let _run = Run::begin();
        let guest = ControlPlane::in_memory()?;
        let options = Options { has_own_control_plane: true, ..Options::default() };
        let harvester = Harvester::start(options, &guest).await?;
        guest.identity(&harvester.rbac()).await?;
        harvester.add_machine("w1").await?;
        harvester.set_running("w1", false).await?;
        assert!(guest.get(VMS).await.is_err(), "the host is another cluster");

        harvester.add_balancer("web", CLUSTER, "web", json!({})).await?;
        let address = harvester.balancers(&[]).await?.remove(0).address;
        assert_eq!(address, Some(FIRST_BALANCER.to_string()));
        let asks = json!({"metadata": {"annotations": {"kube-vip.io/loadbalancerIPs": address}}});
        guest.add_service(&objects::merged(objects::service("web"), asks)).await?;
        assert_eq!(Some(guest.served("web").await?), address);

        harvester.cluster.delete(&format!("{BALANCERS}/web")).await?;
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(harvester.bookings().is_empty());
        Ok(())
    }
}
