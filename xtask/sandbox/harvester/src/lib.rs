//! A Harvester simulator on loopback.
//!
//! Harvester's API is Kubernetes, so its objects live on the sandbox's real API server, under the
//! real role and a user of their own. Simulated are the address pools, the webhook, `guestosinfo`,
//! and the guest cluster's kube-vip. If the environment names Harvester's own load balancer
//! controller and webhook, they run in place of the first two.

mod allocator;
mod front;
mod kube_vip;
mod manifests;
mod objects;
mod operator;
mod pools;
mod real;
mod simulator;
mod webhook;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use axum::body::Bytes;
use sandbox::objects::{merged, name, uid};
use sandbox::{ControlPlane, Server, Traffic, lock, until};
use serde_json::{Value, json};

use crate::front::Front;
use crate::kube_vip::KubeVip;
pub use crate::objects::{BALANCERS, CLUSTER, NAMESPACE, NETWORK, VMIS, VMS, Vm};
use crate::operator::Operator;
use crate::pools::Pools;
pub use crate::pools::{Pool, Tenant, Trouble};
pub use crate::real::{CONTROLLER_VARIABLE, WEBHOOK_VARIABLE};
use crate::real::{Programs, Real};

/// A namespace that the provider may use too, and that holds nothing.
const OTHER_NAMESPACE: &str = "other-tenant";

/// A Harvester cluster that hosts one guest cluster.
pub struct Harvester {
    cluster: ControlPlane,
    /// Often the same control plane.
    guest: ControlPlane,
    traffic: Traffic,
    server: Server,
    front: Arc<Front>,
    allocator: Allocator,
    /// The machines made through the `Simulator` trait, with their provider IDs.
    machines: Mutex<BTreeMap<String, (Vm, String)>>,
    addresses_given: AtomicU32,
    may_delete_nodes: bool,
    kube_vip: Option<Operator>,
}

/// What books the addresses.
enum Allocator {
    Simulated { pools: Arc<Mutex<Pools>>, _operator: Operator },
    Real(Box<Real>),
}

impl Allocator {
    async fn start(
        cluster: &ControlPlane,
        pools: Vec<Pool>,
        programs: Option<&Programs>,
    ) -> Result<Self> {
        if let Some(programs) = programs {
            for definition in manifests::controllers_definitions() {
                cluster.apply(&definition).await?;
            }
            let real = Real::start(cluster, programs).await?;
            sandbox::each(&pools, |pool| real.add_pool(pool)).await?;
            return Ok(Self::Real(Box::new(real)));
        }
        let pools = Arc::new(Mutex::new(Pools::new(pools)));
        let shared = pools.clone();
        let operator = Operator::start(
            cluster,
            BALANCERS,
            |_, name| format!("{BALANCERS}/{name}"),
            move |balancer| allocator::reconcile(balancer, &mut lock(&shared)),
        );
        Ok(Self::Simulated { pools, _operator: operator.await? })
    }
}

impl Harvester {
    /// Installs Harvester on `cluster`, with these address pools. The controller gets exactly the
    /// Go chart's rights in the guest cluster.
    pub async fn with_pools(cluster: &ControlPlane, pools: Vec<Pool>) -> Result<Self> {
        Self::install(cluster, cluster, pools, Programs::from_env()?.as_ref()).await
    }

    /// As [`with_pools`](Self::with_pools), but never with Harvester's own programs, so that
    /// [`set_trouble`](Self::set_trouble) works.
    pub async fn simulated(cluster: &ControlPlane, pools: Vec<Pool>) -> Result<Self> {
        Self::install(cluster, cluster, pools, None).await
    }

    async fn install(
        cluster: &ControlPlane,
        guest: &ControlPlane,
        pools: Vec<Pool>,
        programs: Option<&Programs>,
    ) -> Result<Self> {
        define(cluster).await?;
        let (allocator, kube_vip) =
            (Allocator::start(cluster, pools, programs), Mutex::new(KubeVip::default()));
        let announcer = Operator::start(
            guest,
            "/api/v1/services",
            |namespace, name| format!("/api/v1/namespaces/{namespace}/services/{name}/status"),
            move |service| lock(&kube_vip).reconcile(service),
        );
        let (allocator, announcer, front) =
            tokio::try_join!(allocator, announcer, Front::start(cluster, programs.is_none()))?;
        let traffic = Traffic::default();
        let harvester = Self {
            cluster: cluster.clone(),
            guest: guest.clone(),
            server: traffic.serve_tls(front.routes(), front::classify).await?,
            traffic,
            front,
            allocator,
            machines: Mutex::default(),
            addresses_given: AtomicU32::default(),
            may_delete_nodes: false,
            kube_vip: Some(announcer),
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
        lock(&self.front.tokens).issued.push(format!("harvester-{}", sandbox::uuid()));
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

    /// Deletes a VM as Rancher does when it removes the VM's cluster. Harvester then deletes every
    /// load balancer whose label names that cluster.
    pub async fn remove_cluster(&self, vm: &str) -> Result<()> {
        let path = format!("{VMS}/{vm}");
        let removal = json!({ "metadata": { "annotations": { webhook::REMOVAL: "true" } } });
        let doomed = self.cluster.patch(&path, &removal).await?;
        self.cluster.delete(&format!("{VMIS}/{vm}")).await?;
        self.cluster.delete(&path).await?;
        if matches!(self.allocator, Allocator::Simulated { .. }) {
            let balancers = self.cluster.list(BALANCERS).await?;
            for balancer in balancers.iter().filter(|it| allocator::goes_with(it, &doomed)) {
                self.cluster.delete(&format!("{BALANCERS}/{}", name(balancer))).await?;
            }
        }
        Ok(())
    }

    /// Adds an address pool. Load balancers that are waiting for one try again soon.
    pub async fn add_pool(&self, pool: Pool) -> Result<()> {
        match &self.allocator {
            Allocator::Simulated { pools, .. } => lock(pools).add(pool),
            Allocator::Real(real) => real.add_pool(&pool).await?,
        }
        Ok(())
    }

    /// Makes the simulated controller fall behind, or with `None` catch up.
    pub fn set_trouble(&self, trouble: Option<Trouble>) -> Result<()> {
        let Allocator::Simulated { pools, .. } = &self.allocator else {
            bail!("Harvester's own controller takes no orders; use Harvester::simulated");
        };
        lock(pools).trouble = trouble;
        Ok(())
    }

    /// Every booked address, with the `namespace/name` of its load balancer.
    pub fn bookings(&self) -> BTreeMap<Ipv4Addr, String> {
        match &self.allocator {
            Allocator::Simulated { pools, .. } => lock(pools).bookings(),
            Allocator::Real(real) => real.bookings(),
        }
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
        let is_handled = |balancer: &Value| {
            balancer["status"]["conditions"].is_array()
                && balancer["metadata"]["finalizers"].is_array()
        };
        self.cluster.wait_for(&format!("{BALANCERS}/{name}"), "is taken up", is_handled).await
    }
}

async fn define(cluster: &ControlPlane) -> Result<()> {
    let specs = sandbox::env_var("CCM_SPECS_DIR").map(PathBuf::from);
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
        Ok(cluster.send(listing.body(Bytes::new())?).await?.status().is_success())
    })
    .await
}
