//! Who gets in: firewall rules, ACL items and rule CIDRs, on both kinds of network and on each version.

use anyhow::Result;
use sandbox::Fault;
use sandbox_cloudstack::{AclItem, Cloud, FirewallRule, Variety};
use serde_json::json;

use crate::world::*;

fn vpc(version: &str) -> impl FnOnce(&mut Cloud) {
    move |cloud| {
        cloud.use_vpc("custom");
        cloud.settings.version = version.into();
    }
}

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
    assert_eq!(world.writes(), ["createFirewallRule", "deleteFirewallRule"]);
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

/// The server refuses a rule that repeats a CIDR of another whose ports overlap.
#[tokio::test(start_paused = true)]
async fn what_a_rule_for_a_range_of_ports_admits_is_not_admitted_twice() -> Result<()> {
    const OFFICE: &str = "192.0.2.0/24";
    for (theirs, ours, own_rule) in
        [(EVERYONE, &[][..], None), (OFFICE, &["10.0.0.0/8", OFFICE], Some("10.0.0.0/8"))]
    {
        let world = World::new().await?;
        let ((address, ip), id) = (world.reserve()?, world.new_id());
        let (protocol, ports, cidrs) = ("tcp".into(), Some((80, 443)), vec![theirs.into()]);
        world.cloud().firewall.insert(id.clone(), FirewallRule { address, protocol, ports, cidrs });
        let mut web = pinned(1, &ip, 80);
        restrict(&mut web, ours);
        world.serve(&mut web).await?;
        let admitted = world.admitted();
        assert_eq!(admitted, Vec::from_iter(own_rule.into_iter().chain([theirs])));

        world.cloud().firewall.remove(&id);
        world.serve(&mut web).await?;
        assert_eq!((world.admitted(), world.firewall().len()), (admitted, 1));
    }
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
            number: 1,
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

fn ranges(thirds: impl Iterator<Item = u8>) -> Vec<String> {
    thirds.map(|third| format!("198.51.{third}.0/24")).chain(["203.0.113.128/25".into()]).collect()
}

#[tokio::test(start_paused = true)]
async fn ranges_are_merged_to_fit_a_rule_or_refused() -> Result<()> {
    let (world, mut web) = (World::of(Variety::V4_20).await?, plain());
    web.spec.load_balancer_source_ranges = ranges(100..=114);
    world.ensure(&mut web).await.outcome?;
    let merged = [
        "198.51.100.0/22",
        "198.51.104.0/21",
        "198.51.112.0/23",
        "198.51.114.0/24",
        "203.0.113.128/25",
    ];
    assert_eq!(world.admitted(), merged);

    world.writes();
    web.spec.load_balancer_source_ranges = ranges((100..=128).step_by(2));
    assert_says(world.refusal(&mut web).await?, &["256 characters", "255"]);
    assert_eq!(world.writes(), NOTHING);

    let world = World::new().await?;
    world.serve(&mut web).await?;
    assert_eq!(world.admitted().len(), 16, "a firewall rule has no such limit");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_rule_is_updated_in_place_only_to_one_range_or_to_everyone() -> Result<()> {
    let (world, mut web) = (World::with(vpc("4.22.0.0")).await?, plain());
    world.serve(&mut web).await?;
    for (ranges, writes) in
        [(&["10.0.0.0/8"][..], 1), (&["10.0.0.0/8", "192.0.2.0/24"], 3), (&[EVERYONE], 1)]
    {
        world.writes();
        restrict(&mut web, ranges);
        world.serve(&mut web).await?;
        assert_eq!(world.admitted(), ranges);
        assert_eq!(world.writes().len(), writes);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_restriction_that_is_stored_wider_admits_nobody() -> Result<()> {
    for variety in [Variety::V4_20, Variety::V4_22] {
        let (world, mut web) = (World::of(variety).await?, plain());
        restrict(&mut web, &["203.0.113.128/25"]);
        let widen = async {
            loop {
                let widen = |cidrs: &mut Vec<String>| cidrs.fill("192.0.0.0/2".into());
                world.cloud().rules.values_mut().for_each(|rule| widen(&mut rule.cidrs));
                world.cloud().firewall.values_mut().for_each(|rule| widen(&mut rule.cidrs));
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        };
        let outcome = tokio::select! {
            report = world.ensure(&mut web) => report.outcome,
            never = widen => never,
        };
        assert_says(format!("{outcome:?}"), &["192.0.0.0/2", "203.0.113.128/25"]);
        assert!(world.rules()[0].members.is_empty() || world.admitted().is_empty());
        world.serve(&mut web).await?;
        assert_eq!(world.admitted(), ["203.0.113.128/25"]);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_configured_version_stands_in_for_the_servers() -> Result<()> {
    let (mut world, mut web) = (World::of(Variety::KubernetesService).await?, plain());
    world.restart_with("version = 4.22.0.0").await?;
    world.serve(&mut web).await?;
    restrict(&mut web, &["10.0.0.0/8"]);
    world.traffic().clear();
    world.serve(&mut web).await?;
    assert_eq!(world.traffic().count("listCapabilities"), 0);
    assert_eq!(world.writes(), ["updateLoadBalancerRule"]);

    // An older server passes over the parameter, which only reading the rule back can show.
    world.cloud().settings.version = "4.20.1.0".into();
    restrict(&mut web, &["10.1.0.0/16"]);
    assert_says(world.refusal(&mut web).await?, &["10.0.0.0/8", "10.1.0.0/16", "version"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_kubernetes_services_role_is_enough_for_a_restricted_service() -> Result<()> {
    let (mut world, mut web) = (World::of(Variety::KubernetesService).await?, plain());
    let by_name = r#"{"response": {"errorcode": 401, "errortext": "The API [listCapabilities] is not for this role"}}"#;
    world.traffic().fail("listCapabilities", 1, Fault::Forged(by_name));
    for cidr in ["10.0.0.0/8", "192.0.2.0/24"] {
        annotate(&mut web, CIDRS, cidr);
        world.serve(&mut web).await?;
        assert_eq!((world.admitted(), world.acl_items().len()), (vec![cidr.to_owned()], 1));
        world.restart().await?;
    }
    assert_eq!(world.remove(&mut web).await?, "");
    assert_eq!((world.acquired().len(), world.acl_items().len()), (0, 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_global_acl_list_earns_a_notice_and_holds_nothing_up() -> Result<()> {
    let (world, mut web) = (World::with(vpc("4.20.1.0")).await?, plain());
    let lists = world.cloud().acl_lists.keys().cloned().collect();
    world.cloud().global_acl_lists = lists;
    assert_says(warnings(&world.ensure(&mut web).await), &["NetworkACLReadOnly"]);
    world.serve(&mut web).await?;
    assert_eq!(world.traffic().count("createNetworkACL"), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn in_a_vpc_with_a_firewall_an_open_rule_on_an_unused_address_is_closed() -> Result<()> {
    let world = World::with(vpc("4.23.0.0")).await?;
    world.edit_network(|network| network.services.push("Firewall".into()));
    let ((address, ip), id) = (world.reserve()?, world.new_id());
    let open = FirewallRule {
        address,
        protocol: "tcp".into(),
        ports: Some((80, 80)),
        cidrs: vec![EVERYONE.into()],
    };
    world.cloud().firewall.insert(id, open);
    let mut web = pinned(1, &ip, 80);
    restrict(&mut web, &["192.0.2.0/24"]);
    world.ensure(&mut web).await.outcome?;
    assert_eq!(world.admitted(), ["192.0.2.0/24"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn acl_items_are_created_one_at_a_time() -> Result<()> {
    let world = World::with(vpc("4.22.0.0")).await?;
    let ports = [80, 81, 82].map(|port| json!({"port": port, "nodePort": 30000 + port}));
    let [mut first, mut second] =
        [1, 2].map(|number| service(number, json!({"spec": {"ports": ports}})));
    tokio::try_join!(world.serve(&mut first), world.serve(&mut second))?;
    assert_eq!(
        Vec::from_iter(world.acl_items().iter().map(|item| item.number)),
        [1, 2, 3, 4, 5, 6]
    );
    Ok(())
}
