//! Who gets in: firewall rules, ACL items and rule CIDRs, on both kinds of network and on each version.

use anyhow::Result;
use sandbox_cloudstack::{AclItem, Cloud, FirewallRule};
use serde_json::json;

use crate::world::*;

fn vpc(version: &str) -> impl FnOnce(&mut Cloud) {
    move |cloud| {
        cloud.use_vpc("custom");
        cloud.settings.version = version.into();
    }
}

/// E6.
#[tokio::test(start_paused = true)]
async fn the_firewall_follows_the_source_ranges() -> Result<()> {
    let (world, mut web) =
        (World::with(|cloud| cloud.settings.version = "4.15.2.0".into()).await?, plain());
    annotate(&mut web, "service.beta.kubernetes.io/load-balancer-source-ranges", "198.51.100.0/24");
    world.serve(&mut web).await?;
    assert_eq!(world.admitted(), ["198.51.100.0/24"]);
    world.writes();

    restrict(&mut web, &["192.0.2.0/24", "10.0.0.0/8"]);
    world.serve(&mut web).await?;
    assert_eq!(world.writes(), ["deleteFirewallRule", "createFirewallRule"]);
    assert_eq!(world.admitted(), ["10.0.0.0/8", "192.0.2.0/24"]);
    restrict(&mut web, &["10.0.0.0/8", "192.0.2.0/24"]);
    world.serve(&mut web).await?;
    assert_eq!(world.writes(), NOTHING);
    Ok(())
}

/// The Go controller creates the narrower rule and forgets the failure.
#[tokio::test(start_paused = true)]
async fn a_wider_rule_that_cannot_be_deleted_fails_the_sync() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    world.serve(&mut web).await?;
    restrict(&mut web, &["192.0.2.0/24"]);
    world.cloud().failing_jobs.push("deleteFirewallRule".into());
    assert_says(world.refusal(&mut web).await?, &["cannot close firewall port tcp/80"]);
    world.serve(&mut web).await?;
    assert_eq!(world.admitted(), ["192.0.2.0/24"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_rule_for_a_range_of_ports_is_reported_and_never_touched() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    let ip = world.serve(&mut web).await?;
    let (id, address) = (world.new_id(), world.rules()[0].address.clone());
    let range = FirewallRule {
        address,
        protocol: "tcp".into(),
        ports: Some((1, 1024)),
        cidrs: vec![EVERYONE.into()],
    };
    world.cloud().firewall.insert(id.clone(), range);
    restrict(&mut web, &["192.0.2.0/24"]);
    assert_says(warnings(&world.ensure(&mut web).await), &["SourceRangesBypassed", &id]);
    assert_says(world.remove(&mut web).await?, &["PublicAddressKept", &ip, &id]);
    assert_eq!(Vec::from_iter(world.cloud().firewall.keys()), [&id]);
    Ok(())
}

/// apache/cloudstack-kubernetes-provider#53, and #94 for the User role.
#[tokio::test(start_paused = true)]
async fn in_a_vpc_the_rule_itself_enforces_the_ranges() -> Result<()> {
    let replaced = ["deleteLoadBalancerRule", "createLoadBalancerRule", "assignToLoadBalancerRule"];
    for (version, writes) in
        [("4.22.0.0", &["updateLoadBalancerRule"][..]), ("4.18.1.0", &replaced)]
    {
        let (world, mut web) = (World::with(vpc(version)).await?, plain());
        restrict(&mut web, &["10.0.0.0/8"]);
        let ip = world.serve(&mut web).await?;
        assert_eq!(world.admitted(), ["10.0.0.0/8"]);
        assert!(
            world
                .traffic()
                .counts()
                .keys()
                .all(|command| !command.contains("Firewall") && !command.contains("Management"))
        );
        world.writes();

        annotate(&mut web, CIDRS, "10.1.0.0/16, 192.0.2.0/24");
        assert_eq!(world.serve(&mut web).await?, ip);
        assert_eq!(world.writes(), writes);
        assert_eq!(world.admitted(), ["10.1.0.0/16"]);

        restrict(&mut web, &["198.51.100.0/24"]);
        assert_says(world.refusal(&mut web).await?, &["no client is in both"]);
        restrict(&mut web, &[]);
        web.metadata.annotations.clear();
        world.serve(&mut web).await?;
        assert_eq!(world.admitted(), [EVERYONE]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn before_4_18_a_restriction_needs_a_firewall() -> Result<()> {
    let (world, mut web) = (World::with(vpc("4.17.2.0")).await?, plain());
    annotate(&mut web, CIDRS, "10.0.0.0/8");
    assert_says(world.refusal(&mut web).await?, &["no firewall", "4.17.2", "4.18"]);
    assert_eq!(world.writes(), NOTHING);
    world.serve(&mut service(2, json!({}))).await?;

    let world = World::with(|cloud| cloud.settings.version = "4.17.2.0".into()).await?;
    world.serve(&mut web).await?;
    assert_eq!(
        (world.admitted(), world.rules()[0].cidrs.len()),
        (vec!["10.0.0.0/8".to_owned()], 0)
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_unknown_version_holds_up_only_what_depends_on_it() -> Result<()> {
    let (world, mut web) = (
        World::with(|cloud| cloud.settings.version = "invalid.version.string".into()).await?,
        plain(),
    );
    world.serve(&mut web).await?;
    annotate(&mut web, CIDRS, "10.0.0.0/8");
    assert_says(world.refusal(&mut web).await?, &["listCapabilities", "not a CloudStack version"]);
    world.cloud().settings.version = "4.22.1.0-SNAPSHOT".into();
    later().await;
    world.serve(&mut web).await?;
    assert_eq!(world.rules()[0].cidrs, ["10.0.0.0/8"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_service_removes_only_the_acl_item_that_it_made() -> Result<()> {
    let world = World::with(vpc("4.22.0.0")).await?;
    let list = world.cloud().acl_lists.keys().next().cloned().unwrap_or_default();
    for (action, traffic) in [("Deny", "Ingress"), ("Allow", "Egress")] {
        let (id, cidrs) = (world.new_id(), vec![EVERYONE.into()]);
        let (list, protocol, ports) = (list.clone(), "tcp".into(), Some((80, 80)));
        let item = AclItem {
            list,
            protocol,
            ports,
            action: action.into(),
            traffic: traffic.into(),
            cidrs,
            reason: None,
        };
        world.cloud().acl_items.insert(id, item);
    }
    let (mut first, mut second) =
        (service(1, json!({"metadata": {"annotations": {PROXY: "true"}}})), service(2, json!({})));
    world.serve(&mut first).await?;
    world.serve(&mut second).await?;
    assert_eq!(world.acl_items().len(), 4);

    world.remove(&mut first).await?;
    world.writes();
    world.serve(&mut second).await?;
    assert_eq!((world.writes().len(), world.acl_items().len()), (0, 3));
    second.spec.ports[0].port = 8080;
    world.serve(&mut second).await?;
    assert_eq!(
        Vec::from_iter(world.acl_items().iter().map(|item| item.ports.map(|ports| ports.0))),
        [80, 80, 8080].map(Some)
    );
    assert_eq!(world.remove(&mut second).await?, "");
    assert_eq!((world.acl_items().len(), world.acquired().len()), (2, 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_default_acl_lists_are_left_alone() -> Result<()> {
    for list in ["default_allow", "default_deny"] {
        let (world, mut web) = (World::with(|cloud| cloud.use_vpc(list)).await?, plain());
        world.serve(&mut web).await?;
        world.remove(&mut web).await?;
        assert!(world.writes().iter().all(|command| !command.contains("ACL")));
    }
    Ok(())
}
