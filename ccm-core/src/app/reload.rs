//! Connects the provider again when the files that it read have changed.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::connector::{Connector, RETRY, may_pass};
use crate::metrics::names::CONFIG_RELOADS;
use crate::{Cloud, Result};

/// Files are polled because the kubelet swaps a symlink, which a file watch does not follow.
const POLL: Duration = Duration::from_secs(2);
/// A file must hold still for this long, so that one caught half written is not taken for the new one.
const SETTLE: Duration = Duration::from_millis(250);

impl Connector {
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
