//! Load balancers that the Go controller, or the provider inside Kubernetes, left behind.

use anyhow::Result;
use ccm_core::{Ingress, Service};
use sandbox_cloudstack::{AclItem, FirewallRule, Rule};
use serde_json::json;

use crate::world::*;

/// What an older controller made for port 80.
#[derive(Clone, Copy, Debug)]
struct Layout {
    suffix: &'static str,
    protocol: Option<&'static str>,
    cidrs: &'static [&'static str],
    firewall: Option<&'static str>,
}

const V1_2: Layout = Layout {
    suffix: "tcp-80",
    protocol: Some("tcp"),
    cidrs: &[EVERYONE],
    firewall: Some(EVERYONE),
};
const V1_1: Layout = Layout { cidrs: &[], ..V1_2 };
const PROXIED: Layout = Layout { suffix: "tcp-proxy-80", protocol: Some("tcp-proxy"), ..V1_1 };
const IN_TREE: Layout = Layout { suffix: "80", protocol: Some("TCP"), cidrs: &[], firewall: None };

fn leave_behind(world: &World, service: &mut Service, layout: Layout) -> Result<String> {
    let (address, ip) = world.reserve()?;
    let mut cloud = world.cloud();
    let rule = Rule {
        name: format!("{}-{}", service.default_load_balancer_name(), layout.suffix),
        address: address.clone(),
        network: cloud.network.clone(),
        algorithm: "roundrobin".into(),
        protocol: layout.protocol.map(str::to_owned),
        public_port: 80,
        private_port: 30080,
        cidrs: layout.cidrs.iter().map(|&cidr| cidr.into()).collect(),
        members: cloud.vms.keys().cloned().collect(),
        ..Rule::default()
    };
    cloud
        .addresses
        .entry(address.clone())
        .and_modify(|address| address.network = Some(rule.network.clone()));
    let (rule_id, opening_id) = (cloud.new_id(), cloud.new_id());
    cloud.rules.insert(rule_id, rule);
    let opening = |cidr: &str| FirewallRule {
        address,
        protocol: "tcp".into(),
        ports: Some((80, 80)),
        cidrs: vec![cidr.into()],
    };
    cloud.firewall.extend(layout.firewall.map(|cidr| (opening_id, opening(cidr))));
    service.status.load_balancer.ingress = vec![Ingress::ip(&ip)];
    Ok(ip)
}

#[tokio::test(start_paused = true)]
async fn every_older_layout_is_adopted_with_no_write_and_removed_whole() -> Result<()> {
    let annotated = |name: &str, value| json!({"metadata": {"annotations": {name: value}}});
    let cases = [
        (V1_2, json!({})),
        (
            Layout { cidrs: &["192.0.2.0/24", "10.0.0.0/8"], ..V1_2 },
            annotated(CIDRS, "10.0.0.0/8,192.0.2.0/24"),
        ),
        (V1_1, annotated(CIDRS, "")),
        (V1_1, json!({})),
        (
            Layout { firewall: Some("10.0.0.0/8"), ..V1_1 },
            json!({"spec": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}}),
        ),
        (PROXIED, annotated(PROXY, "true")),
        (PROXIED, annotated(PROXY, "enabled")),
        (IN_TREE, json!({})),
        (Layout { protocol: None, firewall: Some("192.0.2.0/24"), ..IN_TREE }, json!({})),
    ];
    for version in ["4.19.1.0", "4.22.0.0"] {
        let mut world = World::with(|cloud| cloud.settings.version = version.into()).await?;
        world.nodes = vec![node("w1", ""), node("w2", "external-cloudstack")];
        for (number, (layout, patch)) in (1..).zip(&cases) {
            let mut web = service(number, patch.clone());
            let ip = leave_behind(&world, &mut web, *layout)?;
            let before = web.clone();
            world.writes();
            assert_eq!(world.serve(&mut web).await?, ip);
            assert_eq!((world.writes(), &web.metadata), (vec![], &before.metadata), "{layout:?}");
            assert_eq!(web.ingress()[0].ip_mode.is_some(), layout.protocol == PROXIED.protocol);
            assert_eq!(world.remove(&mut web).await?, "");
            assert_eq!(world.acquired(), NOTHING, "{layout:?}");
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn only_what_go_got_wrong_is_repaired() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    leave_behind(&world, &mut web, Layout { firewall: None, ..V1_2 })?;
    world.cloud().rules.values_mut().for_each(|rule| rule.members.clear());
    let name = format!("{}-tcp-80", web.default_load_balancer_name());
    let steps = [
        format!("assign w1, w2 to rule {name}"),
        "open firewall port tcp/80 to 0.0.0.0/0".to_owned(),
    ];
    assert_eq!(world.provider.plan(&web, &world.nodes).await?, steps);
    assert_eq!(world.writes(), NOTHING);
    assert_eq!(world.ensure(&mut web).await.descriptions(), steps);
    assert_eq!(world.writes().len(), 2);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn in_a_vpc_gos_acl_item_is_kept_and_ignored_ranges_are_enforced() -> Result<()> {
    let (world, mut web) = (World::with(|cloud| cloud.use_vpc("custom")).await?, plain());
    leave_behind(&world, &mut web, Layout { firewall: None, ..V1_2 })?;
    let (id, list) =
        (world.new_id(), world.cloud().acl_lists.keys().next().cloned().unwrap_or_default());
    let (protocol, action, traffic) = ("tcp".into(), "Allow".into(), "Ingress".into());
    let item = AclItem {
        list,
        number: 1,
        protocol,
        ports: Some((80, 80)),
        action,
        traffic,
        cidrs: vec![EVERYONE.into()],
        reason: None,
    };
    world.cloud().acl_items.insert(id.clone(), item);
    world.serve(&mut web).await?;
    assert_eq!(world.writes(), NOTHING);

    restrict(&mut web, &["10.0.0.0/8"]);
    world.serve(&mut web).await?;
    assert_eq!(world.admitted(), ["10.0.0.0/8"]);
    assert_says(world.remove(&mut web).await?, &["NetworkACLKept", &id]);
    assert_eq!((world.acl_items().len(), world.acquired().len()), (1, 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_replaced_in_tree_rule_still_leaves_the_firewall_to_the_operator() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    leave_behind(&world, &mut web, Layout { firewall: Some("192.0.2.0/24"), ..IN_TREE })?;
    web.spec.ports[0].node_port = 31000;
    world.serve(&mut web).await?;
    assert_eq!(
        world.writes(),
        [
            "createTags",
            "deleteLoadBalancerRule",
            "createLoadBalancerRule",
            "assignToLoadBalancerRule"
        ]
    );
    assert_eq!(
        (&world.rules()[0].name[32..], world.admitted()),
        ("-80", vec!["192.0.2.0/24".to_owned()])
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_status_is_enough_to_rebuild_a_rule_but_not_to_release() -> Result<()> {
    let (world, mut rebuilt, mut deleted) = (World::new().await?, plain(), service(2, json!({})));
    let ips =
        [leave_behind(&world, &mut rebuilt, V1_2)?, leave_behind(&world, &mut deleted, V1_2)?];
    world.cloud().rules.clear();
    assert_eq!(world.serve(&mut rebuilt).await?, ips[0]);
    assert_says(world.remove(&mut deleted).await?, &["PublicAddressKept", &ips[1]]);
    assert_says(world.remove(&mut rebuilt).await?, &["PublicAddressKept", &ips[0]]);
    assert_eq!(world.acquired(), ips);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_copied_status_does_not_lead_onto_an_untagged_address_of_another_service() -> Result<()> {
    let (world, mut original, mut copy) = (World::new().await?, plain(), service(2, json!({})));
    let ip = leave_behind(&world, &mut original, V1_2)?;
    copy.status = original.status.clone();
    assert_ne!(world.serve(&mut copy).await?, ip);
    world.remove(&mut copy).await?;
    assert!(world.address(&ip).tags.is_empty());
    assert_eq!(world.serve(&mut original).await?, ip);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn gos_annotation_decides_whether_a_requested_address_is_released() -> Result<()> {
    let world = World::new().await?;
    for (number, annotation, other_request, is_kept) in
        [(1, "true", false, false), (2, "", false, true), (3, "true", true, true)]
    {
        let mut web = service(number, json!({"metadata": {"annotations": {ACQUIRED: annotation}}}));
        let ip = leave_behind(&world, &mut web, V1_2)?;
        web.spec.load_balancer_ip = if other_request { "198.18.0.200".into() } else { ip.clone() };
        world.remove(&mut web).await?;
        assert_eq!((world.acquired().contains(&ip), world.rules().len()), (is_kept, 0), "{number}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_rule_on_a_second_address_goes_and_that_address_is_reported() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    let (stray, served) =
        (leave_behind(&world, &mut web, V1_2)?, leave_behind(&world, &mut web, V1_2)?);
    assert_says(warnings(&world.ensure(&mut web).await), &["PublicAddressKept", &stray]);
    assert_eq!(world.serve(&mut web).await?, served);
    assert_eq!((world.rules().len(), world.firewall().len(), world.acquired().len()), (1, 1, 2));
    Ok(())
}

/// The Go controller's retry finds no rule, and so no address.
#[tokio::test(start_paused = true)]
async fn a_failed_release_is_retried_after_the_rules_are_gone() -> Result<()> {
    let (mut world, mut web) = (World::new().await?, plain());
    leave_behind(&world, &mut web, V1_1)?;
    world.cloud().failing_jobs.push("disassociateIpAddress".into());
    assert!(world.provider.delete(&mut web).await.outcome.is_err());
    assert_eq!(world.rules().len(), 0);
    world.restart().await?;
    world.remove(&mut web).await?;
    assert_eq!(world.acquired(), NOTHING);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn nodes_of_rke2_and_k3s_stay_members_and_are_otherwise_left_alone() -> Result<()> {
    let (mut world, mut web) = (World::new().await?, plain());
    leave_behind(&world, &mut web, V1_2)?;
    world.nodes = vec![node("w1", "rke2://w1"), node("w2", "k3s://w2"), node("metal", "metal://7")];
    world.serve(&mut web).await?;
    assert_eq!(world.writes(), NOTHING);

    world.cloud().add_vm("w3");
    world.nodes.push(node("w3", "rke2://w3"));
    later().await;
    world.serve(&mut web).await?;
    assert_eq!(world.members(&world.rules()[0]), ["w1", "w2", "w3"]);
    assert_eq!(world.provider.lookup_directly(&world.nodes[0]).await?, ccm_core::Presence::NotOurs);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_list_that_an_update_stored_with_commas_is_repaired() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    leave_behind(&world, &mut web, Layout { cidrs: &["10.0.0.0/8,192.0.2.0/24"], ..V1_2 })?;
    annotate(&mut web, CIDRS, "10.0.0.0/8,192.0.2.0/24");
    world.serve(&mut web).await?;
    assert_eq!(world.rules()[0].cidrs, ["10.0.0.0/8", "192.0.2.0/24"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_rule_with_no_protocol_is_updated_at_the_first_attempt() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    leave_behind(&world, &mut web, Layout { protocol: None, ..V1_1 })?;
    web.spec.session_affinity = "ClientIP".into();
    world.serve(&mut web).await?;
    assert_eq!(world.writes(), ["updateLoadBalancerRule"]);
    Ok(())
}
