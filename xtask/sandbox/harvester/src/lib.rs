//! A Harvester simulator on loopback.
//!
//! Harvester's API is Kubernetes, so its objects live on the sandbox's real API server, under the
//! real role and a user of their own. Simulated are the address pools, the webhook, `guestosinfo`,
//! and the guest cluster's kube-vip.

mod allocator;
mod front;
mod kube_vip;
mod manifests;
mod objects;
mod operator;
mod pools;
mod simulator;
mod webhook;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use sandbox::objects::{merged, uid};
use sandbox::{ControlPlane, Server, Traffic, lock, until};
use serde_json::{Value, json};

use crate::front::Front;
use crate::kube_vip::KubeVip;
pub use crate::objects::{BALANCERS, CLUSTER, NAMESPACE, NETWORK, VMIS, VMS, Vm};
use crate::operator::Operator;
use crate::pools::Pools;
pub use crate::pools::{Pool, Tenant};

/// A namespace that the provider may use too, and that holds nothing.
const OTHER_NAMESPACE: &str = "other-tenant";

/// A Harvester cluster that hosts one guest cluster.
pub struct Harvester {
    cluster: ControlPlane,
    traffic: Traffic,
    server: Server,
    front: Arc<Front>,
    pools: Arc<Mutex<Pools>>,
    /// The machines made through the `Simulator` trait, with their provider IDs.
    machines: Mutex<BTreeMap<String, (Vm, String)>>,
    addresses_given: AtomicU32,
    may_delete_nodes: bool,
    _operators: [Operator; 2],
}

impl Harvester {
    /// Installs Harvester on `cluster`, with these address pools. The controller gets exactly the
    /// Go chart's rights in the guest cluster.
    pub async fn with_pools(cluster: &ControlPlane, pools: Vec<Pool>) -> Result<Self> {
        install(cluster).await?;
        let pools = Arc::new(Mutex::new(Pools::new(pools)));
        let (allocating, kube_vip) = (pools.clone(), Mutex::new(KubeVip::default()));
        let allocator = Operator::start(
            cluster,
            BALANCERS,
            |_, name| format!("{BALANCERS}/{name}"),
            move |balancer| allocator::reconcile(balancer, &mut lock(&allocating)),
        );
        let announcer = Operator::start(
            cluster,
            "/api/v1/services",
            |namespace, name| format!("/api/v1/namespaces/{namespace}/services/{name}/status"),
            move |service| lock(&kube_vip).reconcile(service),
        );
        let (allocator, announcer, front) =
            tokio::try_join!(allocator, announcer, Front::start(cluster))?;
        let traffic = Traffic::default();
        let harvester = Self {
            cluster: cluster.clone(),
            server: traffic.serve_tls(front.routes(), front::classify).await?,
            traffic,
            front,
            pools,
            machines: Mutex::default(),
            addresses_given: AtomicU32::default(),
            may_delete_nodes: false,
            _operators: [allocator, announcer],
        };
        harvester.issue_token();
        Ok(harvester)
    }

    /// A cloud-config with the newest token, for any namespace.
    pub fn kubeconfig(&self, namespace: &str) -> String {
        let token = lock(&self.front.tokens).issued.last().cloned().unwrap_or_default();
        self.kubeconfig_with(&token, namespace)
    }

    fn kubeconfig_with(&self, token: &str, namespace: &str) -> String {
        sandbox::kubeconfig(
            &self.server.url(),
            self.server.ca_pem().unwrap_or_default(),
            token,
            namespace,
        )
    }

    fn issue_token(&self) {
        lock(&self.front.tokens).issued.push(format!("harvester-{}", uuid::Uuid::new_v4()));
    }

    /// Creates and starts a VM, and returns the provider ID that its Node should get.
    pub async fn add_vm(&self, vm: &Vm) -> Result<String> {
        let created = self.cluster.create(VMS, &vm.machine()).await?;
        self.cluster.create(VMIS, &vm.instance()).await?;
        Ok(format!("harvester://{}", uid(&created)))
    }

    /// Makes a running VM report what `vm` says, as after a migration or a new lease.
    pub async fn update_vm(&self, vm: &Vm) -> Result<()> {
        let path = format!("{VMIS}/{}", vm.name);
        self.cluster.patch(&path, &vm.instance()).await.map(drop)
    }

    /// Adds an address pool. Load balancers that are waiting for one try again soon.
    pub fn add_pool(&self, pool: Pool) {
        lock(&self.pools).add(pool);
    }

    /// While jammed, every booking fails as a duplicate allocation.
    pub fn jam_pools(&self, is_jammed: bool) {
        lock(&self.pools).is_jammed = is_jammed;
    }

    /// Every booked address, with the `namespace/name` of its load balancer.
    pub fn bookings(&self) -> BTreeMap<Ipv4Addr, String> {
        lock(&self.pools).bookings()
    }

    /// Creates a load balancer as another controller would have for a Service in `default`, with a
    /// merge patch applied, and returns it once Harvester has dealt with it.
    pub async fn add_balancer(
        &self,
        name: &str,
        cluster: &str,
        service: &str,
        patch: Value,
    ) -> Result<Value> {
        let balancer = json!({
            "apiVersion": "loadbalancer.harvesterhci.io/v1beta1",
            "kind": "LoadBalancer",
            "metadata": {
                "name": name,
                "labels": {
                    "cloudprovider.harvesterhci.io/cluster": cluster,
                    "cloudprovider.harvesterhci.io/serviceNamespace": "default",
                    "cloudprovider.harvesterhci.io/serviceName": service,
                },
                "annotations": { "loadbalancer.harvesterhci.io/cluster": cluster },
            },
            "spec": { "workloadType": "cluster", "ipam": "pool" },
        });
        self.cluster.create(BALANCERS, &merged(balancer, patch)).await?;
        let is_handled = |balancer: &Value| balancer["status"]["conditions"].is_array();
        self.cluster.wait_for(&format!("{BALANCERS}/{name}"), "has a condition", is_handled).await
    }
}

async fn install(cluster: &ControlPlane) -> Result<()> {
    let specs = std::env::var_os("CCM_SPECS_DIR").map(PathBuf::from);
    let namespaces = [OTHER_NAMESPACE, NAMESPACE];
    for object in manifests::host_access(front::USER, &namespaces) {
        cluster.apply(&object).await?;
    }
    sandbox::each(&manifests::definitions(specs.as_deref())?, |definition| {
        cluster.apply(definition)
    })
    .await?;
    until("Harvester's role is in force", || async {
        let listing =
            cluster.request(axum::http::Method::GET, VMS).header("Impersonate-User", front::USER);
        Ok(listing.send().await?.status().is_success())
    })
    .await
}
