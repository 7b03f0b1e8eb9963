//! The pod readiness gate.

use sandbox::objects::{containers_ready, gated_pod, is_gate_open};

use super::*;

const PODS: &str = "/api/v1/namespaces/default/pods";

impl Subject {
    /// Starts a gated pod of `web` on a Node. Its name is `web-` and the Node's number.
    async fn start_pod(&self, node: u8) -> Result<()> {
        let pod = gated_pod(&format!("web-{node}"), "web", &format!("worker-{node}"));
        self.site.cluster.create(PODS, &pod).await?;
        let status = format!("{PODS}/web-{node}/status");
        self.site.cluster.patch(&status, &containers_ready()).await.map(drop)
    }

    async fn is_open(&self, node: u8) -> Result<bool> {
        Ok(self
            .site
            .cluster
            .find(&format!("{PODS}/web-{node}"))
            .await?
            .is_some_and(|it| is_gate_open(&it)))
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pod_becomes_ready_just_after_its_node_is_a_member_and_the_node_stays() -> Result<()> {
    let it = Subject::local(&[1]).await?;
    (it.world().job_time, it.world().checks_node_ports) = (15 * SECOND, true);
    it.site.cluster.create(PODS, &gated_pod("starting", "web", "worker-3")).await?;
    it.start_pod(2).await?;
    sleep(15 * SECOND).await;
    assert_eq!((it.members("web"), it.is_open(2).await?), ("1".into(), false));
    sleep(SECOND).await;
    assert_eq!((it.members("web"), it.is_open(2).await?), ("12".into(), true));
    sleep(MINUTE).await;
    assert_eq!(it.members("web"), "12");

    it.start_pod(1).await?;
    sleep(SECOND).await;
    assert!(it.is_open(1).await?);
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pod_waits_through_a_failure_and_a_restart() -> Result<()> {
    let mut it = Subject::local(&[1]).await?;
    it.world().fail("apply web", Error::transient("503"));
    it.start_pod(2).await?;
    sleep(MINUTE).await;
    it.restart();
    sleep(MINUTE).await;
    assert!(!it.is_open(2).await?);
    it.world().failures.clear();
    sleep(2 * MINUTE).await;
    assert_eq!((it.members("web"), it.is_open(2).await?), ("12".into(), true));
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pod_is_not_held_for_a_change_that_will_never_come() -> Result<()> {
    for cause in ["paused", "refused", "gone", "Cluster", "excluded"] {
        let it = Subject::local(&[1]).await?;
        it.world().fail("apply web", Error::transient("503"));
        it.start_pod(2).await?;
        sleep(10 * SECOND).await;
        assert!(!it.is_open(2).await?, "{cause}");
        match cause {
            "paused" => _ = it.edit(annotated(json!({PAUSED: "true"}))).await?,
            "refused" => it.world().fail("apply web", Error::invalid("no")),
            "gone" => it.delete("web").await?,
            "Cluster" => _ = it.edit(json!({"spec": {"externalTrafficPolicy": cause}})).await?,
            _ => _ = it.exclude("worker-2").await?,
        }
        sleep(30 * SECOND).await;
        assert!(it.is_open(2).await?, "{cause}");
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_pod_waits_for_each_load_balancer_that_selects_it() -> Result<()> {
    let it = Subject::local(&[1]).await?;
    let spec = json!({"externalTrafficPolicy": "Local", "selector": {"app": "web"}});
    it.world().fail("apply second", Error::transient("503"));
    it.add("second", json!({"spec": spec})).await?;
    it.start_pod(2).await?;
    sleep(MINUTE).await;
    assert_eq!((it.members("web"), it.is_open(2).await?), ("12".into(), false));
    it.world().failures.clear();
    sleep(2 * MINUTE).await;
    assert!(it.is_open(2).await?);
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn only_the_pods_that_list_the_gate_are_kept() -> Result<()> {
    let mut it = Subject::served().await?;
    let plain =
        merged(gated_pod("plain", "web", "worker-1"), json!({"spec": {"readinessGates": null}}));
    it.site.cluster.create(PODS, &plain).await?;
    it.start_pod(1).await?;
    for _watched_and_then_listed in 0..2 {
        sleep(SECOND).await;
        let kept = it.world().cluster().pods.store.all();
        assert_eq!(Vec::from_iter(kept.iter().map(|pod| &pod.metadata.name)), ["web-1"]);
        it.restart();
    }
    Ok(())
}
