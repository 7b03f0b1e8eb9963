//! Nodes and their VMs. Look-ups are served by the watch caches; only the one that precedes a
//! Node's deletion asks Harvester itself.

mod addresses;
mod hostnames;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::{Arc, Mutex, Once};

pub use addresses::HIDDEN_IPS;
use async_trait::async_trait;
use ccm_core::{
    Change, Cluster, Error, Freshness, Index, Instance, Instances, Locked, Node, Presence, Result,
    Service, Snapshot,
};
use tokio::time::Instant;

use self::hostnames::Hostnames;
use crate::api::{Host, Vm, Vmi};
use crate::config::Config;

/// Frozen: every existing Node has it, followed by its VM's UID.
const ID_PREFIX: &str = "harvester://";

#[derive(Clone)]
pub struct Machines(Arc<Shared>);

pub struct Shared {
    config: Arc<Config>,
    host: Host,
    cluster: Cluster,
    vms_by_uid: Index<Vm>,
    services_by_ip: Index<Service>,
    /// What look-ups have found, by the VM's UID. An entry outlives its VM, so that the VM's end
    /// can be confirmed by name.
    links: Mutex<BTreeMap<String, Link>>,
    /// New Nodes that have no VM yet, and since when.
    unmatched: Mutex<BTreeMap<String, Instant>>,
    hostnames: Hostnames,
    network_warning: Once,
    live_names: Snapshot<HashMap<String, String>>,
}

struct Link {
    node: String,
    vm: String,
}

impl Deref for Machines {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

#[async_trait]
impl Instances for Machines {
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence> {
        let uid = node.provider_id().and_then(|id| id.strip_prefix(ID_PREFIX));
        if uid.is_none() && node.provider_id().is_some() {
            return Ok(Presence::NotOurs);
        }
        self.synced().await?;
        let vm = match (uid, freshness) {
            (None, _) => self.find_by_name(node.name()).await?,
            (Some(uid), Freshness::Since(_)) => match self.vms_by_uid.find(uid).pop() {
                None if self.is_replaced(uid, node.name()) => return Ok(Presence::Gone),
                found => found,
            },
            (Some(uid), Freshness::Direct) => match self.fetch_by_uid(uid, node.name()).await? {
                None => return Ok(Presence::Gone),
                found => found,
            },
        };
        let Some(vm) = vm else { return Ok(Presence::Unlisted) };
        // Linked before the VMI is read, so that any later change of it wakes the Node.
        let link = Link { node: node.name().to_owned(), vm: vm.meta.name.clone() };
        self.links.locked().insert(vm.meta.uid.clone(), link);
        self.describe_for(node, &vm).map(Presence::from)
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        self.synced().await?;
        let describe = |vm: Arc<Vm>| {
            let (mut instance, vmi) = self.describe(&vm);
            let addresses = vmi.map(|vmi| {
                addresses::ip_addresses(&vmi, &Node::default(), &self.config, |ip| {
                    self.is_services(ip)
                })
            });
            instance.addresses = addresses.and_then(Result::ok).unwrap_or_default();
            instance
        };
        Ok(self.host.vms.all().into_iter().map(describe).collect())
    }

    /// A live migration moves a VM to another zone. Go taints the Node to have it initialised again;
    /// here the labels simply follow.
    fn keeps_labels_current(&self) -> bool {
        self.config.has_vmi_controller
    }

    async fn lists_any(&self) -> Result<bool> {
        self.host.lists_any::<Vm>("VMs").await
    }

    fn is_watched(&self) -> bool {
        true
    }
}

impl Machines {
    pub fn new(config: &Arc<Config>, host: &Host, cluster: &Cluster) -> Self {
        Self(Arc::new(Shared {
            config: config.clone(),
            host: host.clone(),
            cluster: cluster.clone(),
            vms_by_uid: host.vms.index(|vm| vec![vm.meta.uid.clone()]),
            services_by_ip: cluster.services().index(addresses::service_ips),
            links: Mutex::default(),
            unmatched: Mutex::default(),
            hostnames: Hostnames::default(),
            network_warning: Once::new(),
            live_names: Snapshot::default(),
        }))
    }

    /// Has a Node looked up again whenever its VM changes. It never returns.
    pub async fn follow_vms(self) {
        let (mut vms, mut vmis) = (self.host.vms.changes(), self.host.vmis.changes());
        loop {
            tokio::select! {
                biased;
                Some(change) = vms.recv() => self.vm_changed(change),
                Some(change) = vmis.recv() => self.vmi_changed(change),
            }
        }
    }

    fn vm_changed(&self, change: Change<Vm>) {
        if change.is_initial {
            return;
        }
        change.old.iter().chain(&change.new).for_each(|vm| self.wake_node_of(vm));
        if change.new.is_none() {
            self.links.locked().retain(|_, link| self.cluster.nodes().get(&link.node).is_some());
        }
    }

    fn vmi_changed(&self, change: Change<Vmi>) {
        if let Some(vm) = self.host.vms.get(&change.key).filter(|_| !change.is_initial) {
            self.wake_node_of(&vm);
        }
    }

    fn wake_node_of(&self, vm: &Vm) {
        let links = self.links.locked();
        if let Some(link) = links.get(&vm.meta.uid) {
            return self.cluster.wake_node(&link.node);
        }
        self.cluster.wake_node(&vm.meta.name);
        // The Node of an earlier VM of this name may go by another.
        let earlier = links.values().filter(|link| link.vm == vm.meta.name);
        earlier.for_each(|link| self.cluster.wake_node(&link.node));
        let mut unmatched = self.unmatched.locked();
        unmatched.retain(|name, _| {
            self.cluster.nodes().get(name).is_some_and(|node| node.provider_id().is_none())
        });
        unmatched.keys().for_each(|name| self.cluster.wake_node(name));
    }

    async fn synced(&self) -> Result<()> {
        // Nodes must not depend on the right to read Services, so a failure of theirs is ignored.
        let (vms, vmis, _) = tokio::join!(
            self.host.synced(&self.host.vms),
            self.host.synced(&self.host.vmis),
            self.cluster.services().synced(),
        );
        vms.and(vmis)
    }

    fn is_services(&self, ip: IpAddr) -> bool {
        !self.services_by_ip.find(&ip.to_string()).is_empty()
    }

    /// Whether a VM that the cache lacks has been made again under its name, as by a restore. Its
    /// mere absence could be the cache's delay.
    fn is_replaced(&self, uid: &str, node: &str) -> bool {
        let links = self.links.locked();
        let name = links.get(uid).map_or(node, |link| &link.vm);
        self.host.cached(&self.host.vms, name).is_some_and(|vm| vm.meta.uid != uid)
    }

    /// Other guest clusters share the namespace.
    fn is_anothers(&self, cluster_label: &str) -> bool {
        self.config.has_own_cluster_name()
            && !cluster_label.is_empty()
            && cluster_label != self.config.cluster_name
    }

    async fn find_by_name(&self, node: &str) -> Result<Option<Arc<Vm>>> {
        let namesake = self.host.cached(&self.host.vms, node);
        if !self.config.has_vmi_controller
            || namesake.as_ref().is_some_and(|vm| !self.is_anothers(&vm.cluster))
        {
            return Ok(namesake);
        }
        self.cluster.nodes().synced().await?;
        let since = *self.unmatched.locked().entry(node.to_owned()).or_insert_with(Instant::now);
        let ask = async |vm: String| self.host.fetch_hostname(&vm).await;
        let finding = self.hostnames.find(node, since, &self.discovery_candidates(), ask).await;
        let vm_named = |name: &String| self.host.cached(&self.host.vms, name);
        let mut silent = finding.silent.iter().filter_map(vm_named);
        let has_heard_from_all_ours = silent.all(|vm| self.is_anothers(&vm.cluster));
        match &finding.vms[..] {
            [name] => Ok(vm_named(name)),
            // A label can be wrong, so the namesake is taken once none of our own VMs can be meant.
            [] => Ok(namesake.filter(|_| has_heard_from_all_ours)),
            names => Err(Error::invalid(format!(
                "the VMs {} all have the hostname {node}",
                names.join(", ")
            ))
            .remedy("give each its own, and set --cluster-name if they are in different clusters")),
        }
    }

    /// The running VMs from Rancher's node driver that may be ours and that no Node has yet.
    fn discovery_candidates(&self) -> Vec<Arc<Vmi>> {
        let nodes = self.cluster.nodes().all();
        let taken: HashSet<_> =
            nodes.iter().filter_map(|node| node.provider_id()?.strip_prefix(ID_PREFIX)).collect();
        let mut vmis = self.host.vmis.all();
        // If no VM bears --cluster-name, the labels spell this cluster's name differently.
        let trusts_labels = vmis.iter().any(|vmi| vmi.cluster == self.config.cluster_name);
        let is_free = |vm: Arc<Vm>| !taken.contains(vm.meta.uid.as_str());
        vmis.retain(|vmi| {
            vmi.is_from_node_driver
                && vmi.is_running
                && !(trusts_labels && self.is_anothers(&vmi.cluster))
                && self.host.vms.get(&vmi.meta.key()).is_some_and(is_free)
        });
        vmis
    }

    /// Asks Harvester itself. Kubernetes reads by name only, so a UID whose name was never seen
    /// takes a whole listing to rule out.
    async fn fetch_by_uid(&self, uid: &str, node: &str) -> Result<Option<Arc<Vm>>> {
        let fetch = async |name: &str| {
            Ok(self.host.fetch(&self.host.vms, name).await?.filter(|vm| vm.meta.uid == uid))
        };
        let known_name = self.links.locked().get(uid).map(|link| link.vm.clone());
        let found = fetch(known_name.as_deref().unwrap_or(node)).await?;
        if found.is_some() || known_name.is_some() {
            return Ok(found);
        }
        match self.live_names.since(Instant::now(), self.host.fetch_vm_names()).await?.get(uid) {
            Some(name) => fetch(name).await,
            None => Ok(None),
        }
    }

    fn describe(&self, vm: &Vm) -> (Instance, Option<Arc<Vmi>>) {
        let mut instance = Instance::new(format!("{ID_PREFIX}{}", vm.meta.uid), &vm.meta.name);
        (instance.is_stopped, instance.state) = (!vm.is_ready, vm.state.clone());
        let vmi = self.host.cached(&self.host.vmis, &vm.meta.name);
        // A VM that is paused, or fails its readiness probe, still holds its volumes.
        let may_run = vmi.as_ref().map_or(self.host.vmis.failure().is_some(), |it| !it.has_ended);
        instance.is_paused = instance.is_stopped && may_run;
        if let Some(vmi) = &vmi {
            (instance.region, instance.zone) = (vmi.region.clone(), vmi.zone.clone());
        }
        (instance, vmi)
    }

    fn describe_for(&self, node: &Node, vm: &Vm) -> Result<Instance> {
        let (mut instance, vmi) = self.describe(vm);
        let Some(vmi) = vmi else { return Ok(instance) };
        if vmi.nics.len() > 1 && self.config.management_network.is_none() {
            self.network_warning.call_once(|| {
                let hint = "--management-network chooses another";
                tracing::warn!(vm = vm.meta.name, "the first of several networks is used; {hint}");
            });
        }
        match addresses::node_addresses(&vmi, node, &self.config, |ip| self.is_services(ip)) {
            Ok(addresses) => instance.addresses = addresses,
            // A new Node is waiting for this, so it is told why. Any other keeps what it has.
            Err(error) if node.is_uninitialized() && vm.is_ready => {
                return Err(error.context(format!("VM {}", vm.meta.name)));
            }
            Err(error) => {
                tracing::debug!(vm = vm.meta.name, "its Node keeps its addresses: {error}")
            }
        }
        Ok(instance)
    }
}
