//! What a provider implements, and what it is given to do so.

pub(crate) mod address;
pub(crate) mod census;
pub(crate) mod instances;
pub(crate) mod load_balancers;
pub(crate) mod orphan;
pub(crate) mod profile;
pub(crate) mod request;
pub(crate) mod routes;
pub(crate) mod setup;
pub(crate) mod visibility;

use std::any::Any;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use self::load_balancers::AnyLoadBalancers;
use self::visibility::Visibility;
use crate::sync::Locked;
use crate::{Cluster, Error, Instances, LoadBalancers, Profile, Result, Routes, Service, Setup};

/// How long a cloud's reads may fail to show a write.
pub(crate) const READ_LAG: Duration = Duration::from_secs(3);
/// How long a job that an earlier leader started may stay queued, where no read shows it.
const LATE_JOBS: Duration = Duration::from_secs(150);

/// The time until the next check for drift, where zero means never. After a change of leader the
/// check comes early, to undo what a late job has done.
pub(crate) fn next_check(period: Duration, inherited_at: Option<Instant>) -> Duration {
    let may_have_job = inherited_at.is_some_and(|at| at.elapsed() < LATE_JOBS);
    if may_have_job && (period.is_zero() || period > LATE_JOBS) { LATE_JOBS } else { period }
}

/// A cloud, as the framework first meets it.
#[async_trait]
pub trait Provider: Send + Sync + 'static {
    /// Its name, flags, annotations and other fixed facts.
    fn profile(&self) -> Profile;

    /// Reads the configuration and builds the clients, writing nothing.
    ///
    /// It runs on every replica at start, and again whenever a file that it read through `setup`
    /// changes. State that must outlive a reload belongs in the provider itself. At start a
    /// [transient](crate::ErrorKind::Transient) error is retried and any other ends the process; on
    /// a reload the last good cloud stays in use after an error, and for as long as the new one
    /// cannot read what the old one can.
    async fn connect(&self, setup: &Setup) -> Result<Cloud>;

    /// For `check -f --cloud-config`: reads the configuration as [`connect`](Self::connect) does,
    /// and calls nothing outside. A provider that plans from its configuration alone returns its
    /// cloud, and each Service is then planned as in an empty cluster.
    async fn check_config(&self, _setup: &Setup) -> Result<Option<Cloud>> {
        Ok(None)
    }

    /// Carries out a command [of its own](Profile::with_command), and returns what to print. It can
    /// only read.
    async fn run_command(&self, name: &str, _setup: &Setup) -> Result<String> {
        Err(Error::invalid(format!("there is no command {name}")))
    }
}

pub(crate) struct Diagnostic {
    pub name: &'static str,
    pub is_required: bool,
    pub run: Box<dyn Fn() -> BoxFuture<'static, Result<String>> + Send + Sync>,
}

/// Background work that has not been started yet.
type Tasks = Mutex<Vec<BoxFuture<'static, ()>>>;

/// A connected cloud. A controller whose capability is absent stays idle and starts no watch.
#[derive(Default)]
#[must_use]
pub struct Cloud {
    pub(crate) instances: Option<Arc<dyn Instances>>,
    pub(crate) load_balancers: Option<Box<dyn AnyLoadBalancers>>,
    pub(crate) routes: Option<Arc<dyn Routes>>,
    pub(crate) profile: Profile,
    pub(crate) scope: String,
    pub(crate) expiry: Option<Timestamp>,
    pub(crate) diagnostics: Vec<Diagnostic>,
    pub(crate) visibility: Visibility,
    tasks: Tasks,
    service_tasks: Tasks,
    extensions: Vec<Box<dyn Any + Send + Sync>>,
}

impl Cloud {
    /// A cloud that can do nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Enables the node and node lifecycle controllers.
    pub fn with_instances(mut self, instances: impl Instances) -> Self {
        self.instances = Some(Arc::new(instances));
        self
    }

    /// Enables the service controller.
    pub fn with_load_balancers(mut self, load_balancers: impl LoadBalancers) -> Self {
        self.load_balancers = Some(Box::new(Arc::new(load_balancers)));
        self
    }

    /// Enables the route controller.
    pub fn with_routes(mut self, routes: impl Routes) -> Self {
        self.routes = Some(Arc::new(routes));
        self
    }

    /// Says in words where machines are looked for, such as `project 42 in eu01`. A reload that
    /// changes it is refused, since every Node would look gone.
    pub fn with_scope(mut self, scope: impl Into<String>) -> Self {
        self.scope = scope.into();
        self
    }

    /// Says when the credentials expire, unless something renews them. In their last week there is a
    /// Warning, a line in `check` and an alert.
    pub fn with_expiry(self, expiry: Timestamp) -> Self {
        Self { expiry: Some(expiry), ..self }
    }

    /// Adds background work. It runs on the leader only, until a reload replaces this cloud or the
    /// process stops.
    pub fn with_task(self, task: impl Future<Output = ()> + Send + 'static) -> Self {
        self.tasks.locked().push(task.boxed());
        self
    }

    /// As [`with_task`](Self::with_task), for work that writes to load balancers or Services. It
    /// runs only if the service controller is enabled. Ask [`Cluster::may_let_go`] before it deletes
    /// anything of a Service.
    pub fn with_service_task(self, task: impl Future<Output = ()> + Send + 'static) -> Self {
        self.service_tasks.locked().push(task.boxed());
        self
    }

    /// Adds a line to the `check` command: what was found, or an error that fails the command.
    pub fn with_check<F: Future<Output = Result<String>> + Send + 'static>(
        mut self,
        name: &'static str,
        check: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        let run = Box::new(move || check().boxed());
        self.diagnostics.push(Diagnostic { name, is_required: true, run });
        self
    }

    /// As [`with_check`](Self::with_check), but an error is only a warning.
    pub fn with_optional_check<F: Future<Output = Result<String>> + Send + 'static>(
        mut self,
        name: &'static str,
        check: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        let run = Box::new(move || check().boxed());
        self.diagnostics.push(Diagnostic { name, is_required: false, run });
        self
    }

    /// Keeps a value, such as the provider's own client, for added controllers to find by its type.
    pub fn with_extension(mut self, value: impl Any + Send + Sync) -> Self {
        self.extensions.push(Box::new(value));
        self
    }

    /// The value of this type that was given to [`with_extension`](Self::with_extension).
    pub fn extension<T: Any>(&self) -> Option<&T> {
        self.extensions.iter().find_map(|value| value.downcast_ref())
    }

    /// Its machines, if it has that capability.
    pub fn instances(&self) -> Option<&dyn Instances> {
        self.instances.as_deref()
    }

    /// Which cloud it is, and where in it we work.
    pub(crate) fn describe(&self) -> String {
        [self.profile.title, &self.scope].join(", ").trim_end_matches([',', ' ']).to_owned()
    }

    /// Fails while the cloud hides our machines: see [`Visibility::before_loss`].
    pub(crate) async fn before_loss(
        &self,
        cluster: &Cluster,
        service: Option<&Service>,
        since: Instant,
    ) -> Result<()> {
        let Some(instances) = self.instances() else { return Ok(()) };
        self.visibility.before_loss(instances, cluster.nodes(), service, since).await
    }

    /// As [`before_loss`](Self::before_loss), for a write that loses nothing.
    pub(crate) async fn before_write(&self, cluster: &Cluster) -> Result<()> {
        let Some(instances) = self.instances() else { return Ok(()) };
        self.visibility.before_write(instances, cluster.nodes()).await
    }

    pub(crate) async fn probe_instances(&self) -> Result<()> {
        let Some(instances) = self.instances() else { return Ok(()) };
        instances.list().await.map(drop)
    }

    pub(crate) async fn probe_load_balancers(&self) -> Result<()> {
        let Some(load_balancers) = &self.load_balancers else { return Ok(()) };
        match load_balancers.probe().await {
            Some(result) => result,
            None => self.probe_instances().await,
        }
    }

    pub(crate) fn take_tasks(&self, runs_for_services: bool) -> Vec<BoxFuture<'static, ()>> {
        let mut tasks = std::mem::take(&mut *self.tasks.locked());
        tasks.extend(self.service_tasks.locked().drain(..).filter(|_| runs_for_services));
        tasks
    }
}
