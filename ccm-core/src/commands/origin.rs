//! Which cluster a command reads.

use std::time::Duration;

use tokio::time::timeout;

use crate::app::connector::Connector;
use crate::client::kubeconfig;
use crate::{Cluster, Error, Flags, Result};

/// The context of a cluster that was torn down often leads nowhere.
const PATIENCE: Duration = Duration::from_secs(10);

/// Obeys `--cluster-id`. Returns words for the cluster and, with that flag, the context's cluster.
pub(super) async fn choose_cluster(connector: &mut Connector) -> Result<(String, Option<Cluster>)> {
    let (cluster, flags) = (connector.setup.cluster().clone(), connector.setup.flags());
    let current = match (&connector.cluster_failure, &connector.context) {
        (Some(_), _) => "none".to_owned(),
        (None, Some(context)) => format!("context {context}, at {}", cluster.kube().server()),
        (None, None) => cluster.kube().server(),
    };
    if !flags.is_given("cluster-id") {
        return Ok((current, None));
    }
    let id = parse_cluster_id(flags.text("cluster-id"))?;
    let has_context = connector.cluster_failure.is_none() || !names_no_cluster(flags);
    if has_context {
        let unread = |error: Error| {
            error.context("--cluster-id: the context may be that very cluster, and cannot be read").remedy(
                "use one that may list every Service or, if the cluster is gone, --kubeconfig=/dev/null",
            )
        };
        if read_id(connector).await.map_err(unread)? == id {
            let problem = format!("--cluster-id: cluster {id} is alive: {current}");
            return Err(
                Error::invalid(problem).remedy("drop the flag, so that its Services are spared")
            );
        }
        // Nodes that cannot be read only leave more machines that count as signs of life.
        let _ = timeout(PATIENCE, cluster.nodes().synced()).await;
    }
    connector.take_for_dead(id.clone());
    Ok((format!("{id}, named by --cluster-id"), has_context.then_some(cluster)))
}

/// For a command that needs no cluster: one that cannot be read gives way to an empty one.
pub(super) async fn do_without_unread_cluster(connector: &mut Connector) {
    if let Err(error) = read_id(connector).await {
        connector.cluster_failure = Some(error);
        connector.take_for_dead(uuid::Uuid::nil().to_string());
    }
}

async fn read_id(connector: &Connector) -> Result<String> {
    connector.cluster_failure.clone().map_or(Ok(()), Err)?;
    let silence = |_| Error::transient(format!("no listing within {PATIENCE:?}"));
    timeout(PATIENCE, connector.setup.cluster().read_id()).await.map_err(silence)?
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
