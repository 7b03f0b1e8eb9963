//! What each provider's defaults do for a `Local` Service, and for a Service that is replaced.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox::objects::{self, Endpoint, endpoint_slice, ingress, merged};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{SETTLING, Site, is_ready};
use crate::provider::Provider;

const SECOND: Duration = Duration::from_secs(1);
const PODS: &str = "/api/v1/namespaces/default/pods";
const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/web";

impl Site {
    /// Adds a Node, and returns its address.
    async fn join(&self, name: &str) -> Result<String> {
        let machine = self.cloud.add_machine(name).await?;
        self.cluster.add_node(&self.cloud.node(&machine)).await?;
        self.cluster.initialized(name).await.map(|_| machine.address)
    }

    fn targets(&self) -> BTreeSet<String> {
        let targets = self.cloud.listeners().into_iter().flat_map(|it| it.targets);
        targets.map(|it| it.ip().to_string()).collect()
    }
}

fn local() -> Value {
    merged(objects::service("web"), json!({"spec": {"externalTrafficPolicy": "Local"}}))
}

/// With a health check and a slow cloud, a move loses what listing every Node loses, since that is
/// what is listed. Otherwise the pod's new Node is a member after one job.
#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pod_that_moves_finds_its_node_listed_or_waits_for_one_job() -> Result<()> {
    for (provider, seconds, lists_every_node) in [
        (Provider::Cloudstack, 1, false),
        (Provider::Cloudstack, 4, true),
        (Provider::Cloudstack, 15, true),
        (Provider::Stackit, 1, true),
        (Provider::Stackit, 15, true),
        (Provider::Rancher, 1, false),
        (Provider::Rancher, 15, false),
    ] {
        let (site, job) = (Site::new(provider).await?, seconds * SECOND);
        let _controller = site.start_controller().await?;
        let address = site.join("other").await?;
        site.join("idle").await?;
        site.cloud.set_job_time(job);
        let service = site.create(&local()).await?;
        sleep(job * 10).await;
        let (before, case) = (site.targets().len(), format!("{provider}, jobs of {job:?}"));
        ensure!(before == if lists_every_node { 3 } else { 1 }, "{case}: {before} members");

        site.cloud.traffic().clear();
        let (node, is_terminating) = ("other".into(), false);
        let pod = Endpoint { address: "10.244.1.5".into(), node, is_terminating };
        site.cluster.patch(SLICE, &endpoint_slice(&service, &[pod])).await?;
        sleep(job + SECOND).await;
        ensure!(site.targets().contains(&address), "{case}: {:?}", site.targets());
        sleep(SETTLING).await;
        let (after, writes) = (site.targets().len(), site.cloud.traffic().writes());
        ensure!(after == before && writes.is_empty() == lists_every_node, "{case}: {writes:?}");
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_service_that_is_internal_by_default_stays_so_when_it_is_replaced() -> Result<()> {
    let mut site = Site::new(Provider::Stackit).await?;
    site.flags.push("--default-annotations=ccm.k8s.rs/internal=true".into());
    let _controller = site.start_controller().await?;
    let before = site.create(&objects::service("web")).await?;
    site.cloud.traffic().clear();
    let bare = json!({"metadata": {"annotations": null, "finalizers": null}});
    site.cluster.patch_service("web", &bare).await?;
    sleep(SETTLING).await;
    let after = site.cluster.service("web").await?;
    ensure!(is_ready(&after) && ingress(&after) == ingress(&before), "{after:#}");
    ensure!(after["metadata"]["annotations"]["ccm.k8s.rs/internal"] == "true", "{after:#}");
    ensure!(site.cloud.traffic().writes().is_empty() && site.warnings("web").await?.is_empty());
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn with_no_members_the_gate_opens_at_once() -> Result<()> {
    let site = Site::new(Provider::Darvaza).await?;
    let _controller = site.start_controller().await?;
    site.cluster.create(PODS, &objects::gated_pod("web", "web", super::NODE)).await?;
    site.cluster.patch(&format!("{PODS}/web/status"), &objects::containers_ready()).await?;
    sleep(SETTLING).await;
    let pod = site.cluster.find(&format!("{PODS}/web")).await?;
    ensure!(pod.is_some_and(|it| objects::is_gate_open(&it)));
    Ok(())
}
