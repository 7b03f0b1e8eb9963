//! Which cluster and which cloud a command reads. Against the wrong ones it would look just as sure.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::Serialize;

use super::cleanup::parse_cluster_id;
use crate::app::connector::Connector;
use crate::{Cloud, Error, Result};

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

/// Obeys `--cluster-id`, and returns words for the cluster.
pub(super) async fn choose_cluster(connector: &mut Connector) -> Result<String> {
    let cluster = connector.setup.cluster();
    let current = match (&connector.cluster_failure, &connector.context) {
        (Some(_), _) => "none".to_owned(),
        (None, Some(context)) => format!("context {context}, at {}", cluster.kube().server()),
        (None, None) => cluster.kube().server().to_string(),
    };
    if !connector.setup.flags().is_given("cluster-id") {
        return Ok(current);
    }
    let id = parse_cluster_id(connector.setup.flags().text("cluster-id"))?;
    if connector.cluster_failure.is_none() {
        let _ = tokio::time::timeout(PATIENCE, cluster.services().synced()).await;
        if cluster.id().is_ok_and(|current| current == id) {
            let problem = format!("--cluster-id: cluster {id} is alive: {current}");
            return Err(
                Error::invalid(problem).remedy("drop the flag, so that its Services are spared")
            );
        }
    }
    connector.take_for_dead(id.clone());
    Ok(format!("{id}, taken for dead"))
}
