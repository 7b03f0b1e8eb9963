//! The cluster's ID on load balancers: when it is written, and what it says of orphans.

use anyhow::Result;
use ccm_core::testing::Harness;
use serde_json::{Map, json};

use crate::rig::{MARK, NAME, Rig, made_by_go, nodes, served, web};

const OTHER_CLUSTER: &str = "c1a55e00-0000-4000-8000-000000000002";
const UPDATE: &str = "UpdateLoadBalancer";

#[tokio::test]
async fn what_is_adopted_is_marked_with_its_next_write_or_on_request() -> Result<()> {
    for (flag, members) in [("--mark-existing=false", 3), ("--mark-existing", 2)] {
        let (mut rig, mut service) = (Rig::new().await?, web(json!({})));
        rig.cloud.create_load_balancer(made_by_go(json!({})))?;
        let address = served(rig.connect().await?.ensure(&mut service, &nodes(2)).await)?;
        assert_eq!(rig.calls(), ["GetLoadBalancer", "ListServers", "ListSecurityGroups"]);

        rig.flags.push(flag.to_owned());
        let provider = rig.connect().await?;
        for _ in 0..2 {
            assert_eq!(served(provider.ensure(&mut service, &nodes(members)).await)?, address);
        }
        assert_eq!(rig.writes(), [UPDATE]);
        assert_eq!(
            rig.balancer()["labels"],
            json!({MARK: Harness::CLUSTER_ID, "ccm.k8s.rs_cluster-name": "kubernetes"})
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_changed_cluster_id_loses_nothing() -> Result<()> {
    let (rig, mut service) = (Rig::new().await?, web(json!({})));
    let provider = rig.connect().await?;
    let address = served(provider.ensure(&mut service, &nodes(1)).await)?;
    assert_eq!(rig.balancer()["labels"][MARK], Harness::CLUSTER_ID);
    provider.set_cluster_id(OTHER_CLUSTER);
    assert_eq!(served(provider.ensure(&mut service, &nodes(1)).await)?, address);
    provider.delete(&mut service).await.outcome?;
    assert_eq!(rig.writes(), ["CreateLoadBalancer", "DeleteLoadBalancer"]);
    Ok(())
}

#[tokio::test]
async fn a_load_balancer_with_no_room_for_a_label_stays_unmarked() -> Result<()> {
    let mut rig = Rig::new().await?;
    let labels: Map<_, _> = (0..64).map(|i| (format!("key{i}"), json!("a"))).collect();
    rig.config += &format!("  extraLabels: {}\n", json!(labels));
    rig.flags.push("--mark-existing".to_owned());
    served(rig.connect().await?.ensure(&mut web(json!({})), &nodes(1)).await)?;
    assert_eq!(rig.balancer()["labels"], json!(labels));
    assert_eq!(rig.writes(), ["CreateLoadBalancer"]);
    Ok(())
}

#[tokio::test]
async fn an_orphan_is_ours_or_unknown_and_another_clusters_is_not_listed() -> Result<()> {
    let rig = Rig::new().await?;
    for (prefix, labels) in [
        ("aaaaaaaa", json!({MARK: Harness::CLUSTER_ID})),
        ("bbbbbbbb", json!({MARK: OTHER_CLUSTER})),
        ("cccccccc", json!({})),
    ] {
        let name = NAME.replace("3f2b8c1e", prefix);
        rig.cloud.create_load_balancer(made_by_go(json!({"name": name, "labels": labels})))?;
        rig.cloud.create_credential(&name, "writer", "secret")?;
    }
    let orphans = rig.connect().await?.orphans(&[]).await?;
    let kind = |resource: &str| resource.split("-7a4d").next().map(|it| it.replace("k8s-svc-", ""));
    let classes = orphans.iter().map(|it| (kind(&it.resource).unwrap(), it.doubt.is_none()));
    let expected = [
        ("load balancer aaaaaaaa", true),
        ("load balancer cccccccc", false),
        ("credential aaaaaaaa", true),
        ("credential cccccccc", false),
    ];
    assert_eq!(Vec::from_iter(classes), expected.map(|(it, is_ours)| (it.to_owned(), is_ours)));
    Ok(())
}
