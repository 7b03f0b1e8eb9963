//! Connects the provider to its cloud, and the process to its cluster.

use std::time::Duration;

use tokio::time::sleep;

use crate::backoff::Backoff;
use crate::client::{Fence, KubeOptions, kubeconfig};
use crate::controllers::registry::Registry;
use crate::controllers::service::defaults::Defaults;
use crate::panics::contain_async;
use crate::{Cloud, Cluster, Error, ErrorKind, Flags, Kube, Metrics, Provider, Result, Setup};

pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };

pub(crate) struct Connector {
    pub provider: Box<dyn Provider>,
    pub setup: Setup,
    /// Why there is no cluster. It waits its turn, so that a bad cloud-config is reported first.
    pub cluster_failure: Option<Error>,
    /// The kubeconfig's context that is in use.
    pub context: Option<String>,
}

impl Connector {
    pub async fn new(provider: Box<dyn Provider>, flags: Flags, is_report: bool) -> Self {
        let profile = provider.profile();
        let options = KubeOptions::new(&Metrics::default(), &Fence::default())
            .with_profile(&profile)
            .with_rate(flags.number("kube-api-qps"), flags.integer("kube-api-burst"));
        let [path, master, context] = ["kubeconfig", "master", "context"].map(|it| flags.text(it));
        let connection = kubeconfig::find(path, master, context, is_report).await;
        let context = connection.as_ref().ok().and_then(|(_, context)| context.clone());
        let kube = connection.and_then(|(config, _)| {
            Kube::new(config, options.clone()).map_err(|error| error.context("--kubeconfig"))
        });
        let cluster_failure = kube.as_ref().err().cloned();
        let kube = kube.unwrap_or_else(|why| Kube::unavailable(why, options));
        let setup = Setup::new(flags, crate::host::environment(), kube);
        Self { provider, setup, cluster_failure, context }
    }

    /// Puts an empty cluster with this ID in place of the real one, which is never read again.
    pub fn take_for_dead(&mut self, id: String) {
        let options = self.setup.cluster.kube().options().clone();
        let kube = Kube::absent("with --cluster-id, no cluster is read", options);
        let cluster = Cluster::new(kube, self.setup.flags());
        cluster.nodes().fill([]);
        cluster.services().fill([]);
        cluster.identity.assume(id);
        self.setup.cluster = cluster;
    }

    pub async fn connect(&self) -> Result<Cloud> {
        contain_async(connect(&*self.provider, &self.setup)).await
    }

    /// Tries until the cloud answers, beginning with the result of a first attempt.
    pub async fn connect_patiently(&self, mut result: Result<Cloud>) -> Result<Cloud> {
        for failures in 1.. {
            let Some(error) = result.as_ref().err().filter(|error| may_pass(error)) else { break };
            tracing::warn!("connecting to the cloud: {error}; trying again");
            sleep(RETRY.after(failures)).await;
            result = self.connect().await;
        }
        result
    }
}

/// Has a provider connect, and gives the cloud that provider's profile.
pub(crate) async fn connect(provider: &dyn Provider, setup: &Setup) -> Result<Cloud> {
    let profile = provider.profile();
    Defaults { flags: setup.flags(), profile: &profile }.check()?;
    let mut cloud = provider.connect(setup).await?;
    cloud.profile = profile;
    cloud.visibility.is_optional = !Registry::runs_for_nodes(setup.flags().list("controllers"));
    Ok(cloud)
}

pub(super) fn may_pass(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Transient | ErrorKind::Throttled)
}
