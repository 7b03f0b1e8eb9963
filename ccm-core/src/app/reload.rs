//! Connects the provider again when the files that it read have changed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::connector::{Connector, RETRY, may_pass};
use crate::cloud::visibility::{HIDDEN_REASON, hidden};
use crate::metrics::names::{CONFIG_IS_CURRENT, CONFIG_RELOADS};
use crate::sync::Watched;
use crate::{Cloud, Error, Locked, Notice, Result, excerpt};

/// Files are polled because the kubelet swaps a symlink, which a file watch does not follow.
const POLL: Duration = Duration::from_secs(2);
/// A file must hold still for this long, so that one caught half written is not taken for the new one.
const SETTLE: Duration = Duration::from_millis(250);

/// Why the last good configuration stays in use.
struct Refusal {
    /// The `result` label of the metric.
    result: &'static str,
    error: Error,
    /// Whether the same files may be taken later.
    is_retried: bool,
}

impl Connector {
    /// Publishes a new cloud after each good change of the files, and `warn`s once of each bad one.
    pub async fn reload_forever(&self, current: &Watched<Arc<Cloud>>, warn: impl Fn(Notice)) {
        let (files, mut failures, mut retry_at) = (&self.setup.files, 0, None);
        self.setup.metrics.declare(&CONFIG_RELOADS, &["applied", "failed", "refused"]);
        self.setup.metrics.set(&CONFIG_IS_CURRENT, &[], 1.0);
        let count = |result| {
            self.setup.metrics.increment(&CONFIG_RELOADS, &[result]);
            self.setup.metrics.set(&CONFIG_IS_CURRENT, &[], u8::from(result == "applied").into());
        };
        loop {
            sleep(POLL).await;
            let change = files.change();
            if change.is_none() && retry_at.is_none_or(|at| Instant::now() < at) {
                continue;
            }
            sleep(SETTLE).await;
            if files.change() != change {
                continue;
            }
            files.acknowledge();
            (failures, retry_at) = (if change.is_some() { 1 } else { failures + 1 }, None);
            let old = current.get();
            match self.replacement_for(&old).await {
                Ok(cloud) => {
                    current.set(Arc::new(cloud));
                    tracing::info!("reloaded the configuration");
                    count("applied");
                    *self.setup.refusal.locked() = None;
                }
                Err(Refusal { result, error, is_retried }) => {
                    retry_at = is_retried.then(|| Instant::now() + RETRY.after(failures));
                    if failures == 1 {
                        let message = format!("The last good configuration stays in use: {error}");
                        tracing::error!("{message}");
                        warn(Notice::warning("ReloadRefused", message));
                        count(result);
                        *self.setup.refusal.locked() = Some(excerpt(&error.to_string()));
                    }
                }
            }
        }
    }

    async fn replacement_for(&self, old: &Cloud) -> Result<Cloud, Refusal> {
        let new = self.connect().await.map_err(|error| Refusal {
            result: "failed",
            is_retried: may_pass(&error),
            error,
        })?;
        if new.scope != old.scope {
            let error = Error::invalid(format!(
                "after a change from {} to {}, every Node would look gone",
                old.scope, new.scope
            ));
            return Err(Refusal {
                result: "refused",
                error: error.remedy("restart to apply it"),
                is_retried: false,
            });
        }
        // New credentials may become valid a little later, and the old ones may be revoked.
        let refuse = |error: Error| Refusal {
            result: "refused",
            error: error.context("trying the new one"),
            is_retried: true,
        };
        is_no_worse(self.find_machines(&new), self.find_machines(old)).await.map_err(refuse)?;
        is_no_worse(probe_load_balancers(&new), probe_load_balancers(old)).await.map_err(refuse)?;
        Ok(new)
    }

    async fn find_machines(&self, cloud: &Cloud) -> Result<()> {
        let Some(instances) = cloud.instances() else { return Ok(()) };
        let nodes = self.setup.cluster.nodes().all();
        let found = cloud.visibility.search(instances, nodes, Instant::now()).await?;
        // A standby has listed no Nodes.
        if found.is_some() || instances.lists_any().await? { Ok(()) } else { Err(hidden()) }
    }
}

async fn probe_load_balancers(cloud: &Cloud) -> Result<()> {
    let Some(load_balancers) = &cloud.load_balancers else { return Ok(()) };
    load_balancers.probe().await.unwrap_or(Ok(()))
}

/// Fails as `new` does, unless `old` fails too, and not for a cause that may pass.
async fn is_no_worse(
    new: impl Future<Output = Result<()>>,
    old: impl Future<Output = Result<()>>,
) -> Result<()> {
    let Err(error) = new.await else { return Ok(()) };
    match old.await {
        Err(old) if !may_pass(&old) || old.has_reason(HIDDEN_REASON) => Ok(()),
        _ => Err(error),
    }
}
