//! The options that narrow a load balancer's members.

use anyhow::Result;
use sandbox::objects::{self, Endpoint};
use serde_json::{Value, json};

use super::{Fixture, ROLE, Replica};

async fn three_nodes(fixture: &Fixture, flags: &[&str]) -> Result<Replica> {
    let replica = fixture.run(flags)?;
    for number in 1..=3 {
        fixture.join(&format!("w{number}"), &format!("10.0.0.{number}")).await?;
    }
    Ok(replica)
}

async fn with_endpoint_rights() -> Result<Fixture> {
    let rule = "{apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}";
    Fixture::with_role(&ROLE.replace("rules:", &format!("rules:\n  - {rule}"))).await
}

fn local() -> Value {
    json!({"spec": {"externalTrafficPolicy": "Local"}})
}

impl Fixture {
    /// Gives `local` an endpoint on each of these Nodes.
    async fn place(&self, ready: &[u8], terminating: &[u8]) -> Result<()> {
        let endpoint = |number: &u8| Endpoint {
            address: format!("10.244.{number}.1"),
            node: format!("w{number}"),
            is_terminating: terminating.contains(number),
        };
        let endpoints: Vec<_> = ready.iter().chain(terminating).map(endpoint).collect();
        let slice = objects::endpoint_slice(&objects::service("local"), &endpoints);
        self.cluster.apply(&slice).await.map(drop)
    }

    async fn lists(&self, service: &str, numbers: &[u8]) -> Result<()> {
        let members: Vec<_> = numbers.iter().map(|it| format!("w{it}=10.0.0.{it}")).collect();
        self.until(&format!("{service} lists {numbers:?}"), |world| {
            world.balancer(service).is_some_and(|balancer| balancer.members == members)
        })
        .await
    }
}

#[tokio::test]
async fn a_local_service_follows_its_endpoints_and_a_restart_writes_nothing() -> Result<()> {
    let fixture = with_endpoint_rights().await?;
    let replica = three_nodes(&fixture, &[]).await?;
    fixture.serve("local", local()).await?;
    fixture.serve("web", json!({})).await?;
    fixture.lists("local", &[1, 2, 3]).await?;
    for (ready, terminating, members) in
        [(&[1][..], &[][..], &[1][..]), (&[2, 3], &[1], &[2, 3]), (&[], &[3], &[3])]
    {
        fixture.place(ready, terminating).await?;
        fixture.lists("local", members).await?;
    }
    assert_eq!(fixture.count("apply web"), 1);

    replica.stop().await?;
    let applied = fixture.count("apply");
    let _replica = fixture.run(&["--drift-check-period=100ms"])?;
    fixture.after_more("plan local").await?;
    assert_eq!(fixture.count("apply"), applied);
    Ok(())
}

#[tokio::test]
async fn a_cordoned_node_leaves_once_its_local_endpoint_terminates() -> Result<()> {
    let fixture = with_endpoint_rights().await?;
    let _replica = three_nodes(&fixture, &["--follow-endpoints=false"]).await?;
    fixture.place(&[1, 2], &[]).await?;
    fixture.serve("local", local()).await?;
    fixture.serve("web", json!({})).await?;

    fixture.cluster.patch_node("w1", &json!({"spec": {"unschedulable": true}})).await?;
    fixture.lists("web", &[2, 3]).await?;
    fixture.world().machine("w3").is_stopped = true;
    fixture.cluster.set_ready("w3", false).await?;
    fixture.lists("web", &[2]).await?;
    fixture.lists("local", &[1, 2]).await?;
    fixture.place(&[2], &[1]).await?;
    fixture.lists("local", &[2]).await
}

#[tokio::test]
async fn without_the_right_to_endpoints_it_says_so_and_lists_every_node() -> Result<()> {
    let fixture = Fixture::start().await?;
    let _replica = three_nodes(&fixture, &[]).await?;
    fixture.place(&[1], &[]).await?;
    let annotations = json!({"ccm.k8s.rs/follow-endpoints": "true", "ccm.k8s.rs/max-members": "1"});
    let annotated = json!({"metadata": {"annotations": annotations}});
    fixture.serve("local", objects::merged(local(), annotated)).await?;
    fixture.lists("local", &[1, 2, 3]).await?;
    fixture.cluster.wait_event("local", "EndpointsForbidden").await?;
    fixture.cluster.wait_event("local", "ccm.k8s.rs/max-members has no effect").await?;
    fixture.serve("plain", local()).await?;
    assert!(!fixture.reasons("plain").await?.contains(&"EndpointsForbidden".into()));
    let checks = fixture.report("check").await?.to_string();
    assert!(checks.contains("may not watch endpointslices"), "{checks}");
    assert!(checks.contains("may not watch pods"), "{checks}");
    Ok(())
}

#[tokio::test]
async fn a_role_that_may_list_pods_but_not_watch_them_counts_as_having_neither() -> Result<()> {
    let rule = "{apiGroups: [''], resources: [pods], verbs: [list]}";
    let fixture =
        Fixture::with_role(&ROLE.replace("rules:", &format!("rules:\n  - {rule}"))).await?;
    let _replica = three_nodes(&fixture, &["--leader-elect=true"]).await?;
    fixture.serve("local", local()).await?;
    let lease =
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager";
    let says_so = |it: &Value| it["metadata"].to_string().contains(r#"lacksPods\":true"#);
    fixture.cluster.wait_for(lease, "says that pods are refused", says_so).await?;

    // The command has the right, as an admin would.
    let rule = rule.replace("list", "list, watch");
    fixture.cluster.identity(&ROLE.replace("rules:", &format!("rules:\n  - {rule}"))).await?;
    let checks = fixture.report("check").await?.to_string();
    assert!(checks.contains("the leader may not watch pods"), "{checks}");
    Ok(())
}
