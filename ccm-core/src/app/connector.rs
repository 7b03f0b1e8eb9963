//! Connects the provider to its cloud, and the process to its cluster.

use std::time::Duration;

use tokio::time::sleep;

use crate::backoff::Backoff;
use crate::client::{Fence, KubeOptions, kubeconfig};
use crate::panics::contain_async;
use crate::{Cloud, Error, ErrorKind, Flags, Kube, Metrics, Provider, Result, Setup};

pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };

pub(crate) struct Connector {
    provider: Box<dyn Provider>,
    pub setup: Setup,
    /// Why there is no cluster. It waits its turn, so that a bad cloud-config is reported first.
    pub cluster_failure: Option<Error>,
}

impl Connector {
    pub async fn new(provider: Box<dyn Provider>, flags: Flags, is_report: bool) -> Self {
        let options = KubeOptions::new(&Metrics::default(), &Fence::default())
            .with_profile(&provider.profile())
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
        contain_async(self.provider.connect(&self.setup)).await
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

pub(super) fn may_pass(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Transient | ErrorKind::Throttled)
}
