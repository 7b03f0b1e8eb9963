//! The cluster's ID, with the whole program in memory.

use std::time::Duration;

use anyhow::Result;
use sandbox::{SERVICES, objects};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::host::Site;
use crate::Locked;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const LEASE: &str =
    "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager";
const NO_ELECTION: &str = "--leader-elect=false";
const WHILE: Duration = Duration::from_secs(30);
const NO_LEASES: &str = "
apiVersion: v1
kind: ServiceAccount
metadata: {name: ccm, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: ccm}
rules: [{apiGroups: [''], resources: ['*'], verbs: ['*']}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: ccm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ccm}
subjects: [{kind: ServiceAccount, name: ccm, namespace: kube-system}]
";

impl Site {
    /// The ID that a command reads, or its error.
    async fn id(&self) -> Result<String, String> {
        let exit = self.start(self.app(), &["plan", "-o", "json"]).await;
        let report: Value = serde_json::from_str(&exit.stdout).unwrap_or_default();
        report["clusterID"].as_str().map(str::to_owned).ok_or(format!("{exit:?}"))
    }

    async fn service_uid(&self) -> Result<String> {
        Ok(objects::uid(&self.cluster.service("kubernetes").await?).to_owned())
    }

    async fn make_service_again(&self) -> Result<()> {
        let before = self.service_uid().await?;
        self.cluster.delete(&format!("{SERVICES}/kubernetes")).await?;
        sleep(WHILE).await;
        assert_ne!(self.service_uid().await?, before);
        Ok(())
    }

    async fn run_a_while(&self, flags: &[&str]) {
        let controller = self.start(self.app(), flags);
        sleep(WHILE).await;
        controller.stop();
        assert_eq!(controller.await.code, 0);
    }

    async fn forbid_leases(&self) -> Result<()> {
        let (cluster, identity) = (&self.cluster, self.cluster.identity(NO_LEASES).await?);
        let kubeconfig =
            sandbox::kubeconfig(cluster.url(), cluster.ca_pem(), &identity.token, "default");
        self.host.write_file("/kubeconfig", kubeconfig);
        Ok(())
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_id_outlasts_its_service_and_its_lease_with_and_without_an_election() -> Result<()> {
    for flags in [&[][..], &[NO_ELECTION]] {
        let site = Site::new().await?;
        let (id, revision) = (site.service_uid().await?, site.revision());
        assert_eq!((site.id().await, site.revision()), (Ok(id.clone()), revision));
        site.run_a_while(flags).await;
        site.make_service_again().await?;
        assert_eq!(site.id().await, Ok(id.clone()));

        let controller = site.start(site.app(), flags);
        sleep(WHILE).await;
        site.cluster.delete(LEASE).await?;
        site.make_service_again().await?;
        assert!(!controller.is_finished());
        drop(controller);
        assert_eq!(site.id().await, Ok(id));
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_lease_that_is_restored_into_another_cluster_does_not_bring_the_id() -> Result<()> {
    let site = Site::new().await?;
    site.run_a_while(&[]).await;
    let saved = site.cluster.get(LEASE).await?;
    drop(site);

    let site = Site::new().await?;
    let unsaved = json!({"metadata": {"uid": null, "resourceVersion": null}});
    site.cluster.create(LEASES, &objects::merged(saved, unsaved)).await?;
    let id = site.service_uid().await?;
    assert_eq!(site.id().await, Ok(id.clone()));
    site.run_a_while(&[]).await;
    site.make_service_again().await?;
    assert_eq!(site.id().await, Ok(id));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_command_finds_a_lease_of_another_name() -> Result<()> {
    let site = Site::new().await?;
    let id = site.service_uid().await?;
    let _controller = site.start(site.app(), &["--leader-elect-resource-name=ours"]);
    sleep(WHILE).await;
    site.make_service_again().await?;
    assert_eq!(site.id().await, Ok(id));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_role_that_never_could_record_the_id_serves_and_says_so_once() -> Result<()> {
    let site = Site::new().await?;
    site.forbid_leases().await?;
    site.run_a_while(&[NO_ELECTION]).await;
    assert!(site.world.locked().balancer("web").is_some());
    assert_eq!(site.logged("recording the cluster's ID"), 1);
    assert_eq!(site.id().await, Ok(site.service_uid().await?));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_record_that_cannot_be_read_is_not_taken_for_none() -> Result<()> {
    let site = Site::new().await?;
    site.run_a_while(&[NO_ELECTION]).await;
    site.make_service_again().await?;
    site.run_a_while(&[NO_ELECTION]).await;
    let damaged = json!({"metadata": {"annotations": {"ccm.k8s.rs/cluster": "{"}}});
    site.cluster.patch(LEASE, &damaged).await?;
    assert!(site.id().await.is_err_and(|error| error.contains("ccm.k8s.rs/cluster of Lease")));

    site.forbid_leases().await?;
    assert!(site.id().await.is_err_and(|error| error.contains("403")));
    site.cluster.add_service(&objects::service("shop")).await?;
    site.world.locked().add_machine("new", "192.0.2.9");
    site.cluster.add_node(&objects::node("new")).await?;
    site.run_a_while(&[NO_ELECTION]).await;
    assert!(site.world.locked().balancer("shop").is_none());
    site.cluster.initialized("new").await.map(drop)
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_leader_that_could_not_read_the_record_never_overwrites_it() -> Result<()> {
    let site = Site::new().await?;
    let id = site.service_uid().await?;
    site.run_a_while(&[NO_ELECTION]).await;
    site.make_service_again().await?;
    site.forbid_leases().await?;
    let controller = site.start(site.app(), &[NO_ELECTION]);
    sleep(WHILE).await;
    site.cluster.identity(&NO_LEASES.replace("['']", "['*']")).await?;
    assert!(controller.await.error.is_some_and(|error| error.contains(&id)));
    assert_eq!(site.id().await, Ok(id));
    Ok(())
}
