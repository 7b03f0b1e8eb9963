//! A control plane, a simulated cloud and a controller binary, wired together.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use crate::{
    Access, Balancer, ControlPlane, Controller, Identity, Invocation, Machine, NODES, Options,
    Output, Scratch, Simulator, convergence, objects, until, until_ok,
};

/// Everything that an end-to-end test needs.
///
/// Coerce a `&Stage<S>` to `&Stage` for code that works with any cloud.
pub struct Stage<S: ?Sized = dyn Simulator> {
    /// The cluster that the controller manages.
    pub cluster: ControlPlane,
    /// Who the controller is there; at first, the account of the Go manifest.
    pub identity: Identity,
    /// The controller's program.
    pub binary: PathBuf,
    /// Holds the files of the simulator's [`Launch`](crate::Launch).
    pub files: Scratch,
    /// Numbers the Nodes' pod networks.
    joined: AtomicU16,
    /// The cloud.
    pub cloud: S,
}

impl<S: Simulator> Stage<S> {
    /// Starts a cluster and a cloud that answers at once, but no controller yet.
    pub async fn start(binary: impl AsRef<Path>) -> Result<Self> {
        Self::start_with(binary, Options::default()).await
    }

    /// [`start`](Self::start) with a slower cloud.
    pub async fn start_with(binary: impl AsRef<Path>, options: Options) -> Result<Self> {
        // An older etcd cannot tell the cache that it is current, so kube-vip's watches would hang.
        let mut flags = Vec::from_iter(options.has_kube_vip.then_some("--watch-cache=false"));
        flags.extend(
            options.has_usual_node_ports.then_some("--service-node-port-range=30000-32767"),
        );
        let cluster = ControlPlane::start_with(&flags).await?;
        let cloud = S::start(options, &cluster).await?;
        Self::assemble(binary, cluster, cloud).await
    }

    /// A stage from parts that the caller started.
    pub async fn assemble(
        binary: impl AsRef<Path>,
        cluster: ControlPlane,
        cloud: S,
    ) -> Result<Self> {
        let identity = cluster.identity(&cloud.rbac()).await?;
        let stage = Self {
            cluster,
            identity,
            binary: binary.as_ref().into(),
            files: Scratch::new()?,
            joined: AtomicU16::new(0),
            cloud,
        };
        stage.write_files(Access::Valid)?;
        Ok(stage)
    }
}

impl<S: Simulator + ?Sized> Stage<S> {
    /// Writes the simulator's files anew, as when the mounted Secret changes.
    pub fn write_files(&self, access: Access) -> Result<()> {
        for (name, content) in self.cloud.launch(self.files.path(), access).files {
            self.files.write(&name, content)?;
        }
        Ok(())
    }

    /// The Go manifest's command line, pointed at this cluster and cloud. It writes no file.
    pub fn invocation(&self, access: Access) -> Invocation {
        let mut launch = self.cloud.launch(self.files.path(), access);
        let kubeconfig = self.identity.kubeconfig.display().to_string();
        launch.args.push(format!("--kubeconfig={kubeconfig}"));
        // Some of Go's clients ignore the flag, and without the variable would go to a default server.
        launch.env.push(("KUBECONFIG".to_owned(), kubeconfig));
        Invocation { binary: self.binary.clone(), args: launch.args, env: launch.env }
    }

    /// Starts a controller, with metrics and more flags.
    pub fn run(&self, flags: &[&str]) -> Result<Controller> {
        self.invocation(Access::Valid).args(flags).spawn_with_metrics()
    }

    /// Runs a subcommand, such as `["plan", "-o", "json"]`, with the controller's flags.
    pub async fn command(&self, words: &[&str]) -> Result<Output> {
        self.command_with(Access::Valid, words).await
    }

    /// [`command`](Self::command) with the flags and environment of other credentials. Their files
    /// come from [`write_files`](Self::write_files).
    pub async fn command_with(&self, access: Access, words: &[&str]) -> Result<Output> {
        let (subcommand, rest) = words.split_at(words.len().min(1));
        let mut invocation = self.invocation(access).args(rest);
        invocation.args.splice(..0, subcommand.iter().map(|word| (*word).to_owned()));
        invocation.output().await
    }

    /// Adds a machine, and registers its tainted Node.
    pub async fn join(&self, name: &str) -> Result<Machine> {
        self.join_with(name, json!({})).await
    }

    /// [`join`](Self::join), with a merge patch applied to the Node. If routes are on, the first
    /// Node has the pod network 10.244.1.0/24, and so on.
    pub async fn join_with(&self, name: &str, patch: Value) -> Result<Machine> {
        let machine = self.cloud.add_machine(name).await?;
        let mut node = self.cloud.node(&machine);
        if self.cloud.routes().is_some() {
            let [high, low] = (self.joined.fetch_add(1, Ordering::Relaxed) + 1).to_be_bytes();
            node["spec"]["podCIDRs"] = json!([format!("10.{}.{low}.0/24", 244 - high)]);
        }
        self.cluster.add_node(&objects::merged(node, patch)).await?;
        Ok(machine)
    }

    /// [`join`](Self::join) for many machines at once.
    pub async fn join_all(&self, names: &[String]) -> Result<Vec<Machine>> {
        each(names, |name| self.join(name)).await
    }

    /// Creates the cloud's sample Service, with a merge patch applied to it.
    pub async fn add_service(&self, name: &str, patch: Value) -> Result<Value> {
        let sample = self.cloud.service(name);
        self.cluster
            .add_service(&if patch.is_null() { sample } else { objects::merged(sample, patch) })
            .await
    }

    /// The cloud's load balancers, matched to the present Services.
    pub async fn balancers(&self) -> Result<Vec<Balancer>> {
        self.cloud.balancers(&self.cluster.load_balancer_services().await?).await
    }

    /// The one load balancer of a Service.
    pub async fn balancer(&self, service: &str) -> Result<Balancer> {
        let object = self.cluster.service(service).await?;
        let mut found = self.balancers().await?;
        found.retain(|balancer| balancer.owner.as_deref() == Some(objects::uid(&object)));
        ensure!(found.len() == 1, "Service {service} has these load balancers: {found:?}");
        Ok(found.remove(0))
    }

    /// Whether the cloud holds this address, for a Service or for none.
    pub async fn holds(&self, address: &str) -> Result<bool> {
        let is_served =
            self.balancers().await?.iter().any(|it| it.address.as_deref() == Some(address));
        Ok(is_served
            || self
                .cloud
                .leftovers()
                .await?
                .iter()
                .any(|it| it.rsplit(' ').next() == Some(address)))
    }

    /// The UID of the Service `default/kubernetes`.
    pub async fn cluster_id(&self) -> Result<String> {
        Ok(objects::uid(&self.cluster.service("kubernetes").await?).to_owned())
    }

    /// Each way in which a Service's load balancer, or the route table, is not what the cluster asks for right now.
    pub async fn mismatches(&self) -> Result<Vec<String>> {
        self.mismatches_under(usize::MAX).await
    }

    /// [`mismatches`](Self::mismatches) for a controller with this `--max-members`.
    pub async fn mismatches_under(&self, max_members: usize) -> Result<Vec<String>> {
        let limit = max_members.min(self.cloud.max_members());
        let (nodes, services) =
            (self.cluster.list(NODES).await?, self.cluster.load_balancer_services().await?);
        let balancers = self.cloud.balancers(&services).await?;
        let mut wrong = convergence::mismatches(&nodes, &services, &balancers, limit);
        wrong.extend(
            self.cloud.routes().and_then(|routes| convergence::route_mismatch(&nodes, &routes)),
        );
        Ok(wrong)
    }

    /// Waits until every Service has one load balancer with the right address, ports, members and
    /// source ranges.
    pub async fn converged(&self) -> Result<()> {
        until("the load balancers are right", || async {
            let wrong = self.mismatches().await?;
            ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
            Ok(true)
        })
        .await
    }

    /// Waits until `plan` finds nothing to do, and returns what it printed.
    pub async fn planned_nothing(&self) -> Result<Output> {
        until_ok("`plan` finds nothing", || async { self.command(&["plan"]).await?.expect_code(0) })
            .await
    }

    /// Fails if `text`, which came from `place`, holds one of the cloud's secrets.
    pub fn expect_no_secret(&self, place: &str, text: &str) -> Result<()> {
        let secrets = self.cloud.secrets();
        match text.lines().find(|line| secrets.iter().any(|secret| line.contains(secret))) {
            Some(line) => bail!("a secret is in {place}: {line:.500}"),
            None => Ok(()),
        }
    }

    /// Forgets the requests to the cluster and the calls to the cloud.
    pub fn clear_counts(&self) -> Result<()> {
        self.cloud.traffic().clear();
        self.cluster.clear_requests()
    }

    /// Fails if anything but a Lease was written, on either side, since [`clear_counts`](Self::clear_counts).
    pub fn expect_no_writes(&self) -> Result<()> {
        let (cloud, cluster) = (self.cloud.traffic().writes(), self.cluster.writes()?);
        ensure!(
            cloud.is_empty() && cluster.is_empty(),
            "writes to the cloud: {cloud:?}; to the cluster: {cluster:?}"
        );
        Ok(())
    }
}

/// Runs `work` on every item, 16 at a time, and returns the results in order.
pub async fn each<I: IntoIterator, T, F: Future<Output = Result<T>>>(
    items: I,
    work: impl FnMut(I::Item) -> F,
) -> Result<Vec<T>> {
    let jobs: Vec<F> = items.into_iter().map(work).collect();
    futures::stream::iter(jobs).buffered(16).try_collect().await
}
