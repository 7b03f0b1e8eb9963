//! Connects the provider, and connects it again when the files that it read have changed.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::backoff::Backoff;
use crate::client::{Fence, KubeOptions, kubeconfig};
use crate::metrics::names::CONFIG_RELOADS;
use crate::{Cloud, Error, ErrorKind, Flags, Kube, Metrics, Provider, Result, Setup};

/// Files are polled because the kubelet swaps a symlink, which a file watch does not follow.
const POLL: Duration = Duration::from_secs(2);
/// A file must hold still for this long, so that one caught half written is not taken for the new one.
const SETTLE: Duration = Duration::from_millis(250);
const RETRY: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };

pub(crate) struct Connector {
    provider: Box<dyn Provider>,
    pub setup: Setup,
    /// Why there is no cluster. It waits its turn, so that a bad cloud-config is reported first.
    pub cluster_failure: Option<Error>,
}

impl Connector {
    pub async fn new(provider: Box<dyn Provider>, flags: Flags, is_report: bool) -> Self {
        let options = KubeOptions::new(&Metrics::default(), &Fence::default())
            .with_rate(flags.number("kube-api-qps"), flags.integer("kube-api-burst"));
        let config =
            kubeconfig::find(flags.text("kubeconfig"), flags.text("master"), is_report).await;
        let kube = config.and_then(|config| {
            Kube::new(config, options.clone()).map_err(|error| error.context("--kubeconfig"))
        });
        let cluster_failure = kube.as_ref().err().cloned();
        let kube = kube.unwrap_or_else(|why| Kube::unavailable(why, options));
        let is_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        let environment = std::env::vars_os().filter_map(is_text).collect();
        Self { provider, setup: Setup::new(flags, environment, kube), cluster_failure }
    }

    pub async fn connect(&self) -> Result<Cloud> {
        self.provider.connect(&self.setup).await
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

    /// Publishes a new cloud after each good change of the files.
    pub async fn reload_forever(&self, current: &watch::Sender<Arc<Cloud>>) {
        let (files, mut failures) = (&self.setup.files, 0);
        loop {
            sleep(if failures == 0 { POLL } else { RETRY.after(failures).min(POLL * 2) }).await;
            let change = files.change();
            if change.is_none() && failures == 0 {
                continue;
            }
            sleep(SETTLE).await;
            if files.change() == change {
                files.acknowledge();
                failures = if self.reload(current).await.is_err_and(|error| may_pass(&error)) {
                    failures + 1
                } else {
                    0
                };
            }
        }
    }

    async fn reload(&self, current: &watch::Sender<Arc<Cloud>>) -> Result<()> {
        let count = |result| self.setup.metrics.increment(&CONFIG_RELOADS, &[result]);
        let cloud = self.connect().await.inspect_err(|error| {
            tracing::error!("the changed configuration is not usable, so the last good one stays in use: {error}");
            count("failed");
        })?;
        let scope = current.borrow().scope.clone();
        if cloud.scope == scope {
            current.send_replace(Arc::new(cloud));
            tracing::info!("reloaded the configuration");
            count("applied");
        } else {
            let change = format!("from {scope} to {}", cloud.scope);
            tracing::error!(
                "refused a change {change}, after which every Node would look gone; restart to apply it"
            );
            count("refused");
        }
        Ok(())
    }
}

pub(super) fn may_pass(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Transient | ErrorKind::Throttled)
}
