//! Which Nodes are members with no option set.

use super::*;

#[tokio::test(flavor = "local", start_paused = true)]
async fn every_way_of_removing_a_node_drains_it_and_spares_the_only_pod() -> Result<()> {
    let taint = |key| json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}});
    let label = json!({"metadata": {"labels": {EXCLUDED: "karpenter"}}});
    for removal in [
        json!({"spec": {"unschedulable": true}}),
        taint("ToBeDeletedByClusterAutoscaler"),
        taint("karpenter.sh/disrupted"),
        merged(taint("karpenter.sh/disruption"), label),
    ] {
        let it = Subject::local(&[1]).await?;
        it.add("wide", json!({})).await?;
        it.site.cluster.patch_node("worker-1", &removal).await?;
        sleep(MINUTE).await;
        assert_eq!([it.members("wide"), it.members("web")], ["23", "1"], "{removal}");
        it.place(&[2]).await?;
        sleep(SECOND).await;
        assert_eq!(it.members("web"), "2", "{removal}");
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_node_that_karpenter_deletes_stays_until_another_has_a_ready_pod() -> Result<()> {
    let it = Subject::local(&[1]).await?;
    let held = json!({"metadata": {"finalizers": ["karpenter.sh/termination"]}});
    it.site.cluster.patch_node("worker-1", &held).await?;
    it.site.cluster.delete("/api/v1/nodes/worker-1").await?;
    it.exclude("worker-1").await?;
    sleep(MINUTE).await;
    assert_eq!(it.members("web"), "1");
    it.place(&[1, 3]).await?;
    sleep(SECOND).await;
    assert_eq!(it.members("web"), "3");

    // On a Node that is not being removed, the label is its operator's word.
    it.place(&[3]).await?;
    it.exclude("worker-3").await?;
    sleep(MINUTE).await;
    assert_eq!(it.members("web"), "2");
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_slow_cloud_with_a_health_check_lists_every_node_until_it_is_quick_again() -> Result<()> {
    let mut it = Subject::local(&[1]).await?;
    it.world().checks_node_ports = true;
    for (seconds, pod, members) in [(1, 2, "2"), (15, 3, "123"), (15, 1, "123")] {
        it.world().job_time = seconds * SECOND;
        it.place(&[pod]).await?;
        sleep(MINUTE).await;
        assert_eq!(it.members("web"), members, "{seconds} s");
    }
    let writes = it.count("apply");
    it.restart();
    sleep(MINUTE).await;
    // As `kubectl replace` does.
    it.edit(json!({"metadata": {"annotations": null}})).await?;
    sleep(MINUTE).await;
    assert_eq!(it.count("apply"), writes);

    it.world().job_time = SECOND;
    it.join(4).await?;
    sleep(MINUTE).await;
    assert_eq!(it.members("web"), "1");
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_cloud_that_is_quick_enough_for_one_port_is_too_slow_for_three() -> Result<()> {
    let it = Subject::local(&[1]).await?;
    (it.world().job_time, it.world().checks_node_ports) = (2 * SECOND, true);
    it.place(&[2]).await?;
    sleep(MINUTE).await;
    assert_eq!(it.members("web"), "2");
    let ports = [80, 81, 82].map(|port| json!({"name": format!("p{port}"), "port": port}));
    it.edit(json!({"spec": {"ports": ports}})).await?;
    sleep(MINUTE).await;
    assert_eq!(it.members("web"), "123");
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn an_address_is_in_proxy_mode_for_as_long_as_a_node_has_it() -> Result<()> {
    let it = Subject::served().await?;
    let mode = async |name| {
        let service = it.site.cluster.service(name).await?;
        anyhow::Ok(text(&service["status"]["loadBalancer"]["ingress"][0]["ipMode"]).to_owned())
    };
    it.world().next_address = Some("192.0.2.1");
    it.add("on-node", json!({})).await?;
    sleep(SECOND).await;
    assert_eq!([mode("web").await?, mode("on-node").await?], ["VIP", "Proxy"]);

    // A Node that is no member runs kube-proxy too.
    it.world().add_machine("host", OLD);
    let excluded = json!({"metadata": {"labels": {EXCLUDED: ""}}});
    it.site.cluster.add_node(&merged(objects::node("host"), excluded)).await?;
    sleep(2 * SECOND).await;
    assert_eq!(mode("web").await?, "Proxy");
    it.site.cluster.delete_node("host").await?;
    sleep(2 * SECOND).await;
    assert_eq!([mode("web").await?, mode("on-node").await?], ["VIP", "Proxy"]);
    Ok(())
}
