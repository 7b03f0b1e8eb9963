//! Which cluster and which cloud a command reads. Against the wrong ones it would look just as sure.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::app::connector::Connector;
use crate::client::kubeconfig;
use crate::controllers::service::orphans::owners;
use crate::{Cloud, Error, Flags, Node, Result, Service};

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

/// What the context has, while `--cluster-id` names another cluster. It may be that cluster's
/// replacement, or the same cluster under a newer ID.
#[derive(Default)]
pub(super) struct Context {
    pub services: Vec<Arc<Service>>,
    pub nodes: Vec<Arc<Node>>,
}

/// Obeys `--cluster-id`. Returns words for the cluster and, with that flag, what the context has.
pub(super) async fn choose_cluster(connector: &mut Connector) -> Result<(String, Context)> {
    let cluster = connector.setup.cluster();
    let current = match (&connector.cluster_failure, &connector.context) {
        (Some(_), _) => "none".to_owned(),
        (None, Some(context)) => format!("context {context}, at {}", cluster.kube().server()),
        (None, None) => cluster.kube().server().to_string(),
    };
    if !connector.setup.flags().is_given("cluster-id") {
        return Ok((current, Context::default()));
    }
    let id = parse_cluster_id(connector.setup.flags().text("cluster-id"))?;
    let unread = |error: Error| {
        error.context("--cluster-id: the context may be that very cluster, and cannot be read").remedy(
            "use one that may list every Service or, if the cluster is gone, --kubeconfig=/dev/null",
        )
    };
    let context = match &connector.cluster_failure {
        Some(_) if names_no_cluster(connector.setup.flags()) => Context::default(),
        Some(error) => return Err(unread(error.clone())),
        None => {
            let silence = |_| Err(Error::transient(format!("no listing within {PATIENCE:?}")));
            let listing = tokio::time::timeout(PATIENCE, cluster.read_id()).await;
            if listing.unwrap_or_else(silence).map_err(unread)? == id {
                let problem = format!("--cluster-id: cluster {id} is alive: {current}");
                return Err(Error::invalid(problem)
                    .remedy("drop the flag, so that its Services are spared"));
            }
            // Nodes that cannot be read only leave more machines that count as signs of life.
            let _ = tokio::time::timeout(PATIENCE, cluster.nodes().synced()).await;
            Context { services: owners(cluster.services().all()), nodes: cluster.nodes().all() }
        }
    };
    connector.take_for_dead(id.clone());
    Ok((format!("{id}, named by --cluster-id"), context))
}

/// For a command that needs no cluster: one that cannot be read gives way to an empty one.
pub(super) async fn do_without_unread_cluster(connector: &mut Connector) {
    let read = async || tokio::time::timeout(PATIENCE, connector.setup.cluster().read_id()).await;
    if connector.cluster_failure.is_some() || !matches!(read().await, Ok(Ok(_))) {
        connector.cluster_failure = Some(Error::transient("the context cannot be read"));
        connector.take_for_dead(uuid::Uuid::nil().to_string());
    }
}

pub(super) fn parse_cluster_id(text: &str) -> Result<String> {
    uuid::Uuid::try_parse(text.trim()).map(|id| id.to_string()).map_err(|_| {
        Error::invalid(format!("\"{text:.60}\" is not a cluster ID"))
            .remedy("give the UUID that `check` or `clusters` prints for that cluster")
    })
}

/// Whether there is no context at all, as opposed to one that is broken.
fn names_no_cluster(flags: &Flags) -> bool {
    !flags.is_given("context")
        && !flags.is_given("master")
        && kubeconfig::is_absent(flags.text("kubeconfig"))
}
