//! The route controller, on the example's table.

use anyhow::Result;
use sandbox::objects::condition;
use sandbox::{Fault, NODES};
use serde_json::{Value, json};

use crate::cloud::Acme;

const PASSES: &str = "route_controller_route_sync_total";

async fn give_cidrs(acme: &Acme, node: &str, cidrs: &[&str]) -> Result<Value> {
    acme.cluster.patch_node(node, &json!({"spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs}})).await
}

async fn network_becomes(acme: &Acme, node: &str, status: &str, reason: &str) -> Result<Value> {
    let shows = |node: &Value| {
        let condition = condition(node, "NetworkUnavailable");
        condition["status"] == status && condition["reason"] == reason
    };
    acme.cluster.wait_node(node, reason, shows).await
}

/// No timer is due within this test, so every pass follows from a watch or a retry.
#[tokio::test]
async fn routes_follow_the_nodes_and_foreign_ones_stay() -> Result<()> {
    let acme = Acme::start().await?;
    acme.set_server("a", "10.0.0.1", "running");
    acme.add_route("0.0.0.0/0", "nat", "10.0.0.254");
    acme.add_route("10.245.1.0/24", "other-cluster", "10.0.1.1");
    acme.add_route("10.246.0.0/24", "", "");
    acme.add_route("10.244.3.0/24", "deleted-node", "10.0.0.3");
    acme.add_route("10.244.4.0/24", "", "");
    let with_foreign = async |ours: &[&str]| {
        acme.routes_become(
            &[&["0.0.0.0/0>10.0.0.254", "10.245.1.0/24>10.0.1.1", "10.246.0.0/24>"], ours].concat(),
        )
        .await
    };
    let plan = acme.command.clone().args(&["plan"]).output().await?.expect_code(2)?.stdout;
    assert!(
        plan.contains("10.244.3.0/24")
            && plan.contains("10.244.4.0/24")
            && !plan.contains("10.245"),
        "{plan}"
    );
    assert!(acme.traffic.writes().is_empty());

    let controller = acme.run(&["--node-status-update-frequency=1s"])?;
    with_foreign(&[]).await?;
    acme.join("a", "10.0.0.1").await?;
    acme.join("no-cidr", "10.0.0.9").await?;
    let calico = json!({"type": "NetworkUnavailable", "status": "False", "reason": "CalicoIsUp"});
    acme.cluster
        .patch_strategic(&format!("{NODES}/a/status"), &json!({"status": {"conditions": [calico]}}))
        .await?;
    give_cidrs(&acme, "a", &["10.244.1.0/24", "fd00:0:0:1::/64"]).await?;
    let routed = network_becomes(&acme, "a", "False", "RouteCreated").await?;
    assert_eq!(condition(&routed, "Ready")["status"], "True", "other conditions survive");
    with_foreign(&["10.244.1.0/24>10.0.0.1", "fd00:0:0:1::/64>fd01::1"]).await?;

    acme.traffic.clear();
    acme.set_server("a", "10.0.0.11", "running");
    with_foreign(&["10.244.1.0/24>10.0.0.11", "fd00:0:0:1::/64>fd01::11"]).await?;
    assert_eq!(["delete", "create"].map(|write| acme.traffic.count(write)), [2, 2]);
    controller.stop().await?;

    // A restart writes nothing, and changes that do not bear on routes cause no pass.
    acme.traffic.clear();
    acme.cluster.clear_requests()?;
    let controller = acme.run(&[])?;
    controller.metric_reaches("ccm_reconcile_total", r#"controller="route""#, 1).await?;
    for round in 0..3 {
        acme.cluster
            .patch_node("a", &json!({"metadata": {"labels": {"round": round.to_string()}}}))
            .await?;
        acme.cluster.heartbeat("a").await?;
        // Longer than the pause between passes, which would otherwise merge a needless one with the next.
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    }
    assert_eq!(controller.metric(PASSES, "").await?, 1.0);
    assert!(acme.traffic.writes().is_empty() && acme.cluster.writes()?.is_empty());
    let untouched = acme.cluster.get(&format!("{NODES}/no-cidr")).await?;
    assert!(condition(&untouched, "NetworkUnavailable").is_null());

    acme.cluster.delete_node("a").await?;
    with_foreign(&[]).await
}

#[tokio::test]
async fn failures_are_reported_and_retried_and_drift_is_repaired() -> Result<()> {
    let acme = Acme::start().await?;
    let without_cidr = acme.run(&["--cluster-cidr="])?;
    assert_eq!(without_cidr.exited().await?.code(), Some(1));
    assert!(without_cidr.log().contains("--cluster-cidr"));

    // A route that cannot be deleted holds up only the Node that needs its destination.
    acme.add_route("10.244.1.0/24", "deleted-node", "10.0.0.3");
    acme.traffic.fail("/routes", 1, Fault::Status(503));
    acme.traffic.fail("delete", usize::MAX, Fault::Status(500));
    let controller = acme.run(&["--leader-elect=false"])?;
    for (node, ip, cidr) in
        [("heir", "10.0.0.1", "10.244.1.0/24"), ("other", "10.0.0.2", "10.244.2.0/24")]
    {
        acme.join(node, ip).await?;
        give_cidrs(&acme, node, &[cidr]).await?;
    }
    network_becomes(&acme, "other", "False", "RouteCreated").await?;
    network_becomes(&acme, "heir", "True", "NoRouteCreated").await?;
    let event = acme.cluster.wait_event("heir", "FailedToCreateRoute").await?;
    assert!(event.kind == "Warning" && event.message.contains("500"), "{event:?}");
    assert_eq!(acme.traffic.count("create"), 1);

    acme.traffic.heal();
    network_becomes(&acme, "heir", "False", "RouteCreated").await?;
    let routes = ["10.244.1.0/24>10.0.0.1", "10.244.2.0/24>10.0.0.2"];
    acme.routes_become(&routes).await?;
    controller.stop().await?;

    let controller = acme.run(&["--leader-elect=false", "--route-reconciliation-period=200ms"])?;
    controller.metric_reaches(PASSES, "", 2).await?;
    acme.traffic.fail("create", 1, Fault::LostAnswer);
    acme.clear_routes();
    acme.routes_become(&routes).await?;
    for node in ["heir", "other"] {
        network_becomes(&acme, node, "False", "RouteCreated").await?;
    }
    controller.stop().await
}
