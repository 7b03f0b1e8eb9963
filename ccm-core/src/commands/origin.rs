//! Which cluster and which cloud a command reads. Against the wrong ones it would look just as sure.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::cleanup::parse_cluster_id;
use crate::app::connector::Connector;
use crate::client::kubeconfig;
use crate::controllers::service::orphans::owners;
use crate::{Cloud, Error, Flags, Result, Service};

/// The context of a cluster that was torn down often leads nowhere.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize)]
pub(super) struct Origin {
    cluster: String,
    cloud: String,
}

impl Origin {
    pub fn new(cluster: String, cloud: &Result<Cloud>) -> Self {
        Self { cluster, cloud: cloud.as_ref().map_or_else(|_| "none".to_owned(), Cloud::describe) }
    }
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cluster: {}\nCloud: {}", self.cluster, self.cloud)
    }
}

/// Obeys `--cluster-id`. Returns words for the cluster and, with that flag, the Services of the
/// context, which may be the same cluster under a newer ID.
pub(super) async fn choose_cluster(
    connector: &mut Connector,
) -> Result<(String, Vec<Arc<Service>>)> {
    let cluster = connector.setup.cluster();
    let current = match (&connector.cluster_failure, &connector.context) {
        (Some(_), _) => "none".to_owned(),
        (None, Some(context)) => format!("context {context}, at {}", cluster.kube().server()),
        (None, None) => cluster.kube().server().to_string(),
    };
    if !connector.setup.flags().is_given("cluster-id") {
        return Ok((current, Vec::new()));
    }
    let id = parse_cluster_id(connector.setup.flags().text("cluster-id"))?;
    let unread = |error: Error| {
        error.context("--cluster-id: the context may be that very cluster, and cannot be read").remedy(
            "use one that may list every Service or, if the cluster is gone, --kubeconfig=/dev/null",
        )
    };
    let services = match &connector.cluster_failure {
        Some(_) if names_no_cluster(connector.setup.flags()) => Vec::new(),
        Some(error) => return Err(unread(error.clone())),
        None => {
            let silence = |_| Err(Error::transient(format!("no listing within {PATIENCE:?}")));
            let listing = tokio::time::timeout(PATIENCE, cluster.services().synced()).await;
            if listing.unwrap_or_else(silence).and_then(|()| cluster.id()).map_err(unread)? == id {
                let problem = format!("--cluster-id: cluster {id} is alive: {current}");
                return Err(Error::invalid(problem)
                    .remedy("drop the flag, so that its Services are spared"));
            }
            owners(cluster.services().all())
        }
    };
    connector.take_for_dead(id.clone());
    Ok((format!("{id}, named by --cluster-id"), services))
}

/// Whether there is no context at all, as opposed to one that is broken.
fn names_no_cluster(flags: &Flags) -> bool {
    !flags.is_given("context")
        && !flags.is_given("master")
        && kubeconfig::is_absent(flags.text("kubeconfig"))
}
