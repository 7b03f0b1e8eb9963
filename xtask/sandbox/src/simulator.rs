//! What a simulated cloud offers to the tests, the demo, the benchmark and the chaos run.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::Value;

use crate::{Call, ControlPlane, Listener, Traffic, objects};

/// The `--cluster-cidr` of a controller that makes routes.
pub const POD_NETWORKS: &str = "10.128.0.0/9,fd00:244::/48";

/// How slow the cloud is. The default answers at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Added to every call; pass it to [`Traffic::set_latency`].
    pub latency: Duration,
    /// How long an asynchronous job runs, on a cloud that has jobs.
    pub job_time: Duration,
    /// How long a new load balancer takes to become ready, on a cloud that provisions them.
    pub provisioning_time: Duration,
    /// Whether the controller is set up to route [`POD_NETWORKS`], on a cloud that can.
    pub has_routes: bool,
    /// Whether the real kube-vip runs, so that nothing must stand in for it.
    pub has_kube_vip: bool,
    /// Whether node ports have their default range, which is too small for the benchmarks.
    pub has_usual_node_ports: bool,
    /// Whether a cloud that is itself Kubernetes gets a control plane of its own.
    pub has_own_control_plane: bool,
    /// Whether a Go controller runs too, which may need more rights on a real server.
    pub has_peer: bool,
}

/// What the provider can do, so that shared scenarios ask for nothing else.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// The provider notices that a machine is switched off.
    pub power_states: bool,
    /// The provider notices that a machine is gone.
    pub removals: bool,
    /// The cloud enforces `loadBalancerSourceRanges`.
    pub source_ranges: bool,
    /// There are credentials and a scope, so [`Access`] and rotation mean something.
    pub credentials: bool,
}

/// What the provider can do with `ccm.k8s.rs/address-name`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// It refuses the annotation.
    None,
    /// An address has one Service at a time.
    Exclusive,
    /// Services share an address on distinct ports.
    Shared,
}

/// Which credentials a [`Launch`] carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The newest ones.
    Valid,
    /// Well-formed ones that the cloud refuses.
    WrongKey,
    /// Valid ones, with another project, namespace or region.
    OtherScope,
}

/// How to run the controller against this cloud. Every URL in it must be on loopback.
///
/// [`Stage`](crate::Stage) adds `--kubeconfig`, `--bind-address` and `--secure-port`. Two replicas
/// may run at once, so no flag may name a fixed port.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// The flags of the Go controller's manifest.
    pub args: Vec<String>,
    /// The environment; the process inherits none.
    pub env: Vec<(String, String)>,
    /// File names and contents, to be written into the folder given to [`Simulator::launch`].
    /// The cloud-config comes first.
    pub files: Vec<(String, String)>,
}

/// A machine, and what its Node should come to say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// Also the Node's name.
    pub name: String,
    /// The `InternalIP`.
    pub address: String,
    /// The provider ID that the controller should write.
    pub provider_id: String,
}

/// Everything that serves one Service at one address, in no cloud's terms.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Balancer {
    /// The cloud's name for it.
    pub name: String,
    /// The UID of the Service that it belongs to, if that is among those given.
    pub owner: Option<String>,
    /// The address that the Service's status should show, once there is one.
    pub address: Option<String>,
    /// The ports it listens on; `None` where the cloud does not know them.
    pub ports: Option<BTreeSet<u16>>,
    /// The machines, by name, that every port forwards to; `None` where the cloud carries no traffic.
    pub members: Option<BTreeSet<String>>,
    /// The CIDRs that can reach any port right now: `0.0.0.0/0` if open, empty if closed. `None`
    /// where the cloud does not filter.
    pub sources: Option<BTreeSet<String>>,
}

/// Makes a controller's writes with no reads, and awaits each before the next.
#[async_trait]
pub trait PlainClient: Send {
    /// Makes a load balancer with an address of its own.
    async fn create(&mut self, ports: &[u16], members: &[Machine]) -> Result<()>;

    /// Adds a machine to each load balancer that it has made.
    async fn add_member(&mut self, machine: &Machine) -> Result<()>;

    /// Deletes them, with their addresses.
    async fn delete_all(&mut self) -> Result<()>;
}

/// A stateful cloud on loopback. Dropping it stops it.
#[async_trait]
pub trait Simulator: Send + Sync + 'static {
    /// Starts an empty cloud with room for 5,000 machines and 1,000 load balancers.
    ///
    /// `cluster` is the one that the controller will manage. A cloud that is itself Kubernetes may
    /// keep its objects there too.
    async fn start(options: Options, cluster: &ControlPlane) -> Result<Self>
    where
        Self: Sized;

    /// The provider's name, as in `ccm-<name>` and `charts/<name>`.
    fn name(&self) -> &'static str;

    /// What the provider can do.
    fn abilities(&self) -> Abilities {
        Abilities { power_states: true, removals: true, source_ranges: true, credentials: true }
    }

    /// What it can do with named addresses.
    fn naming(&self) -> Naming {
        Naming::None
    }

    /// Changes a [`Balancer`] as a person might. False if the cloud holds nothing to change.
    async fn tamper(&self, _balancer: &str) -> Result<bool> {
        Ok(false)
    }

    /// Sets how long the work that is asked for from now on takes, and returns the time before.
    /// `None` if the cloud has no jobs.
    fn set_job_time(&self, _time: Duration) -> Option<Duration> {
        None
    }

    /// Makes the cloud return what it is sent in another form, in each way that no source rules
    /// out. False if its source is known, in which case it always does as the real one.
    fn start_normalising(&self) -> bool {
        false
    }

    /// The controller's calls. A cloud with no API returns one that serves nothing.
    fn traffic(&self) -> &Traffic;

    /// The controller's flags, environment and files, the latter to be put in `dir`.
    fn launch(&self, dir: &Path, access: Access) -> Launch;

    /// The Go manifest's ServiceAccount, roles and bindings, as YAML documents.
    fn rbac(&self) -> String;

    /// Adds a running machine with an address of its own.
    async fn add_machine(&self, name: &str) -> Result<Machine>;

    /// Powers a machine on or off.
    async fn set_running(&self, name: &str, running: bool) -> Result<()>;

    /// Destroys a machine, which also takes it out of load balancers if the real cloud does that.
    async fn remove_machine(&self, name: &str) -> Result<()>;

    /// Gives a machine a new address.
    async fn readdress_machine(&self, name: &str) -> Result<Machine>;

    /// The Node that the machine's kubelet would register.
    fn node(&self, machine: &Machine) -> Value {
        objects::node(&machine.name)
    }

    /// A one-port Service that this cloud can serve.
    fn service(&self, name: &str) -> Value {
        objects::service(name)
    }

    /// Sets of annotations, each of which turns on a feature that only this cloud has.
    fn features(&self) -> Vec<Value> {
        Vec::new()
    }

    /// Whether the cloud cannot serve a Service whose spec has these fields.
    fn refuses(&self, _spec: &Value) -> bool {
        false
    }

    /// The most members that a load balancer may have.
    fn max_members(&self) -> usize {
        usize::MAX
    }

    /// What the load balancers forward right now, on a cloud that carries traffic.
    fn listeners(&self) -> Vec<Listener> {
        Vec::new()
    }

    /// Each route but the foreign ones, as its destination and next hop. `None` if routes are off.
    fn routes(&self) -> Option<Vec<(String, String)>> {
        None
    }

    /// Every load balancer but the foreign ones. `services` may include deleted Services.
    async fn balancers(&self, services: &[Value]) -> Result<Vec<Balancer>>;

    /// What the controller made that is part of no [`Balancer`], such as a bare address. Each entry
    /// is the name or address by which the controller would report it.
    async fn leftovers(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Adds someone else's resources, as like the controller's own as the cloud allows.
    async fn add_foreign(&self) -> Result<()>;

    /// The present state of those resources; any change means that they were touched.
    async fn foreign(&self) -> Result<Value>;

    /// Issues new credentials, which [`launch`](Self::launch) gives from now on. The old ones still work.
    async fn rotate_credentials(&self) -> Result<()>;

    /// Refuses all but the newest credentials, and every token issued so far.
    async fn revoke_old_credentials(&self) -> Result<()>;

    /// Every key, password and token issued so far. None may appear in a log or event.
    fn secrets(&self) -> Vec<String>;

    /// Whether a call asks if a write has finished.
    fn is_job_poll(&self, _call: &Call) -> bool {
        false
    }

    /// What the benchmark holds the controllers against.
    fn plain_client(&self) -> Option<Box<dyn PlainClient>> {
        None
    }

    /// Removes what it has made on a [real server](crate::Real).
    async fn close(&self) -> Result<()> {
        Ok(())
    }
}
