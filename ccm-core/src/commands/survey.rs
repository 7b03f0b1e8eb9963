//! What the commands share: their view of the cluster and the cloud, and the form of their result.

use std::sync::Arc;

use futures::{StreamExt, stream};
use serde::Serialize;
use tokio::time::Instant;

use super::origin::Context;
use super::terminal::Progress;
use crate::controllers::service::names::Names;
use crate::controllers::service::planner::Planner;
use crate::{Cloud, Controller, Freshness, Instances, Node, Presence, Result, Setup};

const AT_ONCE: usize = 32;

/// A command's result, which has a form for people and one for programs.
pub(super) trait Report: Serialize {
    fn to_text(&self) -> String;
    fn exit_code(&self) -> u8;
}

/// What a command works with.
pub(super) struct Survey<'a> {
    pub setup: &'a Setup,
    pub controllers: &'a [Controller],
    /// With `--cluster-id`, what the context has, in whose place `setup` has an empty cluster.
    pub context: Context,
    pub names: Names,
    /// One listing made after this serves the whole command.
    pub since: Instant,
}

impl Survey<'_> {
    /// Whether a built-in controller is enabled and has something to do.
    pub fn runs(&self, name: &str, cloud: &Cloud) -> bool {
        self.controllers.iter().any(|controller| {
            controller.name == name && (controller.applies)(cloud, self.setup.flags())
        })
    }

    pub fn planner<'a>(&'a self, cloud: &'a Cloud) -> Result<Planner<'a>> {
        Planner::new(cloud, self.setup.cluster(), self.setup.flags(), &self.names)
    }

    pub fn is_cluster_dead(&self) -> bool {
        !self.setup.flags().text("cluster-id").is_empty()
    }

    pub async fn cluster_id(&self) -> Result<String> {
        self.setup.cluster().read_id().await
    }

    pub async fn nodes(&self) -> Result<Vec<Arc<Node>>> {
        let nodes = self.setup.cluster().nodes();
        nodes.synced().await.map(|()| nodes.all())
    }

    /// Each Node with what the cloud knows of it. An unmanaged one is not asked about.
    pub async fn presences(
        &self,
        instances: &dyn Instances,
    ) -> Result<Vec<(Arc<Node>, Result<Presence>)>> {
        let look_up = async |node: Arc<Node>| {
            let presence = match node.is_unmanaged() {
                true => Ok(Presence::NotOurs),
                false => instances.lookup(&node, Freshness::Since(self.since)).await,
            };
            (node, presence)
        };
        Ok(each("Nodes", self.nodes().await?, look_up).await)
    }
}

/// Works through `items` side by side, showing progress, and returns the results in order.
pub(super) async fn each<T, R>(
    what: &'static str,
    items: Vec<T>,
    work: impl AsyncFn(T) -> R,
) -> Vec<R> {
    let mut progress = Progress::new(what, items.len());
    stream::iter(items)
        .map(|item| work(item))
        .buffered(AT_ONCE)
        .inspect(|_| progress.advance())
        .collect()
        .await
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
