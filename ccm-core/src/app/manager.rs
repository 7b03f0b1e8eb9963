//! The life of the controller process: serve, connect, win the Lease, lead, drain, release.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::connector::{Connector, may_pass};
use super::invocation::Invocation;
use super::signals::Signals;
use crate::cluster::events::Events;
use crate::controllers::breaker::Breakers;
use crate::controllers::log_limiter::LogLimiter;
use crate::controllers::service;
use crate::controllers::trouble::watch_expiry;
use crate::election::{self, Elector, LEASES};
use crate::health::{Health, Probe};
use crate::host::in_this_process;
use crate::metrics::names::{BUILD_INFO, LEADER, RUNNING_CONTROLLERS};
use crate::panics::spawn_vital;
use crate::sync::Watched;
use crate::{
    Cloud, Context, Controller, Error, Flags, Meta, Notice, Profile, Result, Setup, serving,
};

/// With the time to flush and release, this fits a pod's default grace period of 30 s.
const LONGEST_DRAIN: Duration = Duration::from_secs(20);
const LONGEST_FLUSH: Duration = Duration::from_millis(500);
const MANAGER: &str = "cloud-controller-manager";

pub(crate) async fn run(invocation: Invocation, signals: Signals) -> Result<()> {
    let Invocation { provider, profile, flags, controllers } = invocation;
    let controllers = controllers.select(flags.list("controllers"))?;
    let (serving, election) =
        (serving::Options::from_flags(&flags)?, election::Settings::from_flags(&flags)?);
    let connector = Connector::new(provider, flags, false).await;
    // A mistake in the configuration is reported before any port is taken.
    let first_attempt = tokio::select! {
        biased;
        result = connector.connect() => result,
        () = signals.stop.cancelled() => return Ok(()),
    };
    if let Some(error) = first_attempt
        .as_ref()
        .err()
        .filter(|error| !may_pass(error))
        .or(connector.cluster_failure.as_ref())
    {
        return Err(error.clone());
    }
    let setup = &connector.setup;
    tracing::info!(
        version = profile.version,
        cluster = setup.cluster_name(),
        "starting the controller for {}",
        profile.title
    );
    setup.flags.ignored().for_each(|flag| tracing::info!("--{flag} has no effect"));
    let platform = format!("{}/{}", std::env::consts::OS, std::env::consts::ARCH);
    setup.metrics.set(&BUILD_INFO, &[&format!("v{}", profile.version), &platform], 1.0);

    let (health, connected) = (Health::default(), CancellationToken::new());
    add_readiness_checks(&health, setup, &connected);
    let pages = serving::Pages::new(health.clone(), setup.metrics.clone(), configz(&setup.flags)?);
    let client = setup.cluster.kube().options();
    let _server = spawn_vital(serving::start(serving, &setup.flags, pages, client).await?);
    let Some(cloud) =
        signals.stop.run_until_cancelled(connector.connect_patiently(first_attempt)).await
    else {
        return Ok(());
    };
    let cloud = Arc::new(Watched::new(Arc::new(cloud?)));
    connected.cancel();

    let (events, sending) = Events::new(setup.cluster.kube(), MANAGER);
    let _sender = spawn_vital(sending);
    let (log, breakers) = Default::default();
    let leader = Leader { setup, cloud: cloud.clone(), health, events, log, breakers, signals };
    tokio::select! {
        biased;
        result = leader.campaign(election, controllers) => result,
        () = connector.reload_forever(&cloud, |notice| leader.publish_on_lease(notice)) => Ok(()),
    }
}

/// Only the framework's own flags are shown, since a provider's may hold a secret.
fn configz(flags: &Flags) -> Result<serde_json::Value> {
    let shown = crate::flags::sections(&Profile::default(), &[])?;
    Ok(flags.to_json(shown.iter().flat_map(|section| &section.flags)))
}

/// A standby is ready too, or a rolling update would wait for it for ever.
fn add_readiness_checks(health: &Health, setup: &Setup, connected: &CancellationToken) {
    let (connected, cluster) = (connected.clone(), setup.cluster.clone());
    health.add("cloud", Probe::Readiness, move || match connected.is_cancelled() {
        true => Ok(()),
        false => Err("the cloud has not answered yet".into()),
    });
    health.add("informer-sync", Probe::Readiness, move || {
        match cluster.nodes().is_loading() || cluster.services().is_loading() {
            true => Err("Nodes or Services have not been listed yet".into()),
            false => Ok(()),
        }
    });
}

struct Leader<'a> {
    setup: &'a Setup,
    cloud: Arc<Watched<Arc<Cloud>>>,
    health: Health,
    events: Events,
    log: Arc<LogLimiter>,
    breakers: Arc<Breakers>,
    signals: Signals,
}

impl Leader<'_> {
    async fn campaign(
        &self,
        election: Option<election::Settings>,
        controllers: Vec<Controller>,
    ) -> Result<()> {
        let Setup { cluster, metrics, fence, .. } = self.setup;
        let Some(settings) = election else {
            fence.open();
            return self.lead(controllers).await;
        };
        let lease_name = settings.name.clone();
        metrics.set(&LEADER, &[&lease_name], 0.0);
        let lapsed = fence.clone();
        self.health.add("leaderElection", Probe::Liveness, move || lapsed.health());
        let program = self.cloud.get().profile.binary_name();
        let describe = crate::commands::describe_leader(self.setup, program.clone());
        let mut elector = Elector::new(cluster.kube(), settings, fence, &program, describe);
        let has_won = self.signals.stop.run_until_cancelled(elector.acquire()).await.is_some();
        let mut result = Ok(());
        if has_won {
            tracing::info!(identity = elector.identity(), "leading");
            metrics.set(&LEADER, &[&lease_name], 1.0);
            let notice =
                Notice::normal("LeaderElection", format!("{} became leader", elector.identity()));
            self.events.publish_on(LEASES, &elector.lease(), notice);
            result = tokio::select! {
                biased;
                lost = elector.hold() => return Err(lost),
                result = self.lead(controllers) => result,
            };
        }
        // Even a candidate that was stopped may have won without hearing of it.
        match timeout(Duration::from_secs(if has_won { 5 } else { 1 }), elector.release()).await {
            Ok(Err(error)) if has_won => tracing::warn!("releasing the Lease: {error}"),
            _ => tracing::info!("stopped"),
        }
        result
    }

    /// An event about the process itself. A standby writes none.
    fn publish_on_lease(&self, notice: Notice) {
        let Setup { flags, fence, .. } = self.setup;
        let lease = Meta {
            namespace: flags.text("leader-elect-resource-namespace").to_owned(),
            name: flags.text("leader-elect-resource-name").to_owned(),
            ..Meta::default()
        };
        if fence.is_open() {
            self.events.publish_on(LEASES, &lease, notice);
        }
    }

    /// Runs the controllers until one fails or, after a signal, all have finished their work in hand.
    async fn lead(&self, controllers: Vec<Controller>) -> Result<()> {
        let mut running = JoinSet::new();
        let runs_for_services = controllers.iter().any(|it| it.name == service::NAME);
        for controller in controllers {
            running.spawn(in_this_process(self.start(controller)?));
        }
        let finish = async {
            while let Some(ended) = running.join_next().await {
                ended.map_err(|panic| Error::from_cause(&panic))??;
            }
            self.signals.stop.cancelled().await;
            let _ = timeout(LONGEST_FLUSH, self.events.flush()).await;
            Ok(())
        };
        let give_up = async {
            self.signals.stop.cancelled().await;
            tracing::info!("finishing the work in hand");
            self.signals.hurry.run_until_cancelled(sleep(LONGEST_DRAIN)).await;
            tracing::warn!("leaving unfinished work to the next leader");
        };
        tokio::select! {
            biased;
            error = self.setup.cluster.identity.keep() => Err(error),
            result = self.run_cloud_tasks(runs_for_services) => result,
            result = finish => result,
            () = give_up => Ok(()),
            () = self.breakers.run(&self.cloud) => Ok(()),
            () = watch_expiry(&self.cloud, &self.setup.metrics, |it| self.publish_on_lease(it)) => Ok(()),
        }
    }

    fn start(&self, controller: Controller) -> Result<impl Future<Output = Result<()>> + use<>> {
        let Setup { flags, cluster, metrics, .. } = self.setup;
        let kube = match flags.boolean("use-service-account-credentials") {
            true => cluster.kube().as_service_account(controller.client_name)?,
            false => cluster.kube().sibling(),
        };
        let context = Context {
            name: controller.name,
            short_name: controller.short_name(),
            flags: flags.clone(),
            events: self.events.as_source(&kube, controller.event_source),
            cluster: cluster.written_by(kube),
            cloud: self.cloud.clone(),
            metrics: metrics.clone(),
            health: self.health.clone(),
            log: self.log.clone(),
            breakers: self.breakers.clone(),
            stop: self.signals.stop.clone(),
        };
        let (name, labels, metrics) =
            (controller.name, [controller.short_name(), MANAGER], metrics.clone());
        if (controller.applies)(&context.cloud(), flags) {
            context.add_health_check(|| Ok(()));
            metrics.set(&RUNNING_CONTROLLERS, &labels, 1.0);
        }
        let running = (controller.run)(context);
        Ok(async move {
            let result = running.await;
            metrics.set(&RUNNING_CONTROLLERS, &labels, 0.0);
            result.map_err(|error| error.context(name))
        })
    }

    /// Runs each cloud's background tasks until a reload replaces it. Returns only if one panics.
    async fn run_cloud_tasks(&self, runs_for_services: bool) -> Result<()> {
        loop {
            let mut replaced = std::pin::pin!(self.cloud.changed());
            let mut tasks: JoinSet<()> = self
                .cloud
                .get()
                .take_tasks(runs_for_services)
                .into_iter()
                .map(in_this_process)
                .collect();
            loop {
                tokio::select! {
                    biased;
                    Some(ended) = tasks.join_next() => ended.map_err(|panic| Error::from_cause(&panic))?,
                    () = &mut replaced => break,
                }
            }
            self.setup.cluster.wake_all();
        }
    }
}
