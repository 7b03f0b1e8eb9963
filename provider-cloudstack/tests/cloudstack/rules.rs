//! Load balancer rules and their members.

use anyhow::Result;
use ccm_core::{IpMode, Outcome, StepAction};
use sandbox::Fault;
use serde_json::json;

use crate::world::*;

#[tokio::test(start_paused = true)]
async fn each_port_gets_a_rule_with_members_and_an_opening() -> Result<()> {
    let world = World::with(|cloud| cloud.settings.udp = true).await?;
    let ports = json!([{"port": 53, "nodePort": 30053, "protocol": "UDP"}, {"port": 443, "nodePort": 30443}]);
    let mut web =
        service(1, json!({"metadata": {"annotations": {PROXY: "true"}}, "spec": {"ports": ports}}));
    let ip = world.serve(&mut web).await?;

    let describe = |rule: &sandbox_cloudstack::Rule| {
        format!(
            "{} {:?} {} {:?}",
            &rule.name[32..],
            rule.protocol,
            rule.private_port,
            world.members(rule)
        )
    };
    let rules: Vec<_> = world.rules().iter().map(describe).collect();
    assert_eq!(
        rules,
        [
            r#"-udp-53 Some("udp") 30053 ["w1", "w2"]"#,
            r#"-tcp-proxy-443 Some("tcp-proxy") 30443 ["w1", "w2"]"#
        ]
    );
    let mut openings: Vec<_> =
        world.firewall().iter().map(|rule| (rule.protocol.clone(), rule.ports)).collect();
    openings.sort();
    assert_eq!(
        openings,
        [("tcp".to_owned(), Some((443, 443))), ("udp".to_owned(), Some((53, 53)))]
    );
    assert_eq!(world.acquired(), [ip]);
    assert_eq!(Vec::from_iter(web.metadata.annotations.keys()), [PROXY]);

    assert_eq!(world.remove(&mut web).await?, "");
    assert_eq!((world.rules().len(), world.acquired().len()), (0, 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_new_service_costs_thirteen_calls_and_a_check_four() -> Result<()> {
    let world = World::new().await?;
    world.serve(&mut plain()).await?;
    world.traffic().clear();
    let mut second = service(2, json!({}));
    world.ensure(&mut second).await.outcome?;
    assert_eq!(world.traffic().total(), 13, "{:?}", world.traffic().counts());
    world.traffic().clear();
    world.ensure(&mut second).await.outcome?;
    assert_eq!(world.traffic().total(), 4, "{:?}", world.traffic().counts());
    Ok(())
}

/// apache/cloudstack-kubernetes-provider#2.
#[tokio::test(start_paused = true)]
async fn the_proxy_protocol_is_switched_in_place() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    let ip = world.serve(&mut web).await?;
    world.writes();
    for (value, suffix) in [("true", "-tcp-proxy-80"), ("false", "-tcp-80")] {
        annotate(&mut web, PROXY, value);
        assert_eq!(world.serve(&mut web).await?, ip);
        assert_eq!(web.ingress()[0].ip_mode, (value == "true").then_some(IpMode::Proxy));
        assert_eq!(world.writes(), ["updateLoadBalancerRule"]);
        let rules = world.rules();
        assert_eq!(rules[0].protocol, Some(suffix[1..].replace("-80", "")));
        assert_eq!((rules.len(), &rules[0].name[32..], rules[0].members.len()), (1, suffix, 2));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn affinity_is_updated_in_place_and_ports_move_on_the_same_address() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    let ip = world.serve(&mut web).await?;
    world.writes();
    web.spec.session_affinity = "ClientIP".into();
    world.serve(&mut web).await?;
    assert_eq!(
        (world.writes(), &world.rules()[0].algorithm[..]),
        (vec!["updateLoadBalancerRule".to_owned()], "source")
    );

    for (port, node_port) in [(80, 31000), (8080, 31000)] {
        (web.spec.ports[0].port, web.spec.ports[0].node_port) = (port, node_port);
        assert_eq!(world.serve(&mut web).await?, ip);
        assert_eq!(
            Vec::from_iter(world.rules().iter().map(|rule| (rule.public_port, rule.private_port))),
            [(port, node_port)]
        );
        assert_eq!(
            Vec::from_iter(world.firewall().iter().map(|rule| rule.ports)),
            [Some((port, port))]
        );
    }
    Ok(())
}

/// leaseweb/cloudstack-kubernetes-provider#110.
#[tokio::test(start_paused = true)]
async fn new_members_come_before_old_ones_go() -> Result<()> {
    let (mut world, mut web) = (World::new().await?, plain());
    world.serve(&mut web).await?;
    world.nodes = vec![node("no-vm", "")];
    world.join("w3");
    world.cloud().failing_jobs.push("assignToLoadBalancerRule".into());
    assert_says(world.refusal(&mut web).await?, &["cannot assign w3", "HTTP 530"]);
    assert_eq!(world.members(&world.rules()[0]), ["w1", "w2"]);
    world.writes();
    world.serve(&mut web).await?;
    assert_eq!(world.writes(), ["assignToLoadBalancerRule", "removeFromLoadBalancerRule"]);
    assert_eq!(world.members(&world.rules()[0]), ["w3"]);

    world.nodes.clear();
    assert_says(world.refusal(&mut web).await?, &["no Node"]);
    assert_eq!(world.writes(), NOTHING);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_vm_destroyed_since_the_listing_costs_one_retry() -> Result<()> {
    let (mut world, mut web) = (World::new().await?, plain());
    let doomed = world.join("w3");
    world.provider.list().await?;
    world.cloud().remove_vm(&doomed);
    assert_says(world.refusal(&mut web).await?, &["cannot assign"]);
    world.serve(&mut web).await?;
    assert_eq!(world.members(&world.rules()[0]), ["w1", "w2"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn thousands_of_members_go_in_calls_that_the_server_accepts() -> Result<()> {
    let mut world = World::new().await?;
    (0..2100).for_each(|number| drop(world.join(&format!("node-{number}"))));
    world.ensure(&mut plain()).await.outcome?;
    assert_eq!(
        (world.rules()[0].members.len(), world.traffic().count("assignToLoadBalancerRule")),
        (2102, 3)
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_edit_drops_the_steps_that_have_not_started() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    let first = world.provider.ensure_partly(&mut web, &world.nodes, 1).await;
    assert!(matches!(first.outcome?, Outcome::Pending { .. }));
    web.spec.ports[0].port = 8080;
    world.serve(&mut web).await?;
    assert_eq!(
        (
            world.traffic().count("associateIpAddress"),
            world.traffic().count("createLoadBalancerRule")
        ),
        (1, 1)
    );
    assert_eq!(world.rules()[0].public_port, 8080);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_invalid_edit_leaves_no_port_half_changed() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    world.serve(&mut web).await?;
    restrict(&mut web, &["192.0.2.0/24"]);
    world.provider.ensure_partly(&mut web, &world.nodes, 1).await.outcome?;
    assert_eq!(world.firewall().len(), 2);
    annotate(&mut web, CIDRS, "nonsense");
    assert_says(world.refusal(&mut web).await?, &[CIDRS, "nonsense"]);
    assert_eq!(world.admitted(), ["192.0.2.0/24"]);

    world.remove(&mut web).await?;
    assert_eq!(world.acquired(), NOTHING);
    Ok(())
}

/// With one port for both protocols, apache/cloudstack#4481.
#[tokio::test(start_paused = true)]
async fn what_cannot_be_served_costs_no_write() -> Result<()> {
    let world = World::new().await?;
    for (spec, cause) in [
        (json!({"ports": [{"port": 80, "nodePort": 30080, "protocol": "SCTP"}]}), "SCTP"),
        (json!({"ports": [{"port": 80}]}), "no node port"),
        (
            json!({"ports": [{"port": 53, "nodePort": 30053}, {"port": 53, "nodePort": 30053, "protocol": "UDP"}]}),
            "both TCP and UDP",
        ),
        (json!({"loadBalancerSourceRanges": ["10.0.0.0/33"]}), "not a CIDR"),
    ] {
        assert_says(world.refusal(&mut service(1, json!({"spec": spec}))).await?, &[cause]);
    }
    assert_eq!(world.writes(), NOTHING);
    Ok(())
}

/// apache/cloudstack#7969.
#[tokio::test(start_paused = true)]
async fn a_port_that_the_router_refuses_holds_up_no_other() -> Result<()> {
    let mut world = World::new().await?;
    let ports = json!([{"port": 80, "nodePort": 30080}, {"port": 5000, "nodePort": 30500, "protocol": "UDP"}]);
    let mut web = service(1, json!({"spec": {"ports": ports}}));
    assert_says(world.refusal(&mut web).await?, &["udp-5000", "HTTP 431", "neither UDP"]);
    world.join("w3");
    world.restart().await?;
    world.refusal(&mut web).await?;
    assert_eq!(world.members(&world.rules()[0]), ["w1", "w2", "w3"]);
    assert_eq!(
        (world.admitted(), world.traffic().count("associateIpAddress")),
        (vec![EVERYONE.to_owned()], 1)
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn already_gone_is_success_but_a_failed_listing_is_not() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    assert_eq!(world.remove(&mut web).await?, "");
    world.serve(&mut web).await?;
    world.traffic().fail("listLoadBalancerRules", 1, Fault::Status(503));
    assert!(world.provider.delete(&mut web).await.outcome.is_err());

    let delete_by_hand = async {
        world.job_is_polled("deleteFirewallRule").await;
        world.cloud().rules.clear();
        world.cloud().held_jobs.clear();
    };
    world.cloud().held_jobs.push("deleteFirewallRule".into());
    tokio::join!(delete_by_hand, world.remove(&mut web)).1?;
    assert_eq!((world.traffic().count("deleteLoadBalancerRule"), world.acquired().len()), (1, 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn rules_that_only_resemble_ours_are_left_and_orphans_reported() -> Result<()> {
    let (world, mut ours, mut theirs) =
        (World::new().await?, plain(), service(2, json!({"metadata": {"name": "web-1"}})));
    let their_ip = world.serve(&mut theirs).await?;
    let lookalike = format!("copy of {}-tcp-80", ours.default_load_balancer_name());
    world.cloud().rules.values_mut().for_each(|rule| rule.description = Some(lookalike.clone()));
    assert_ne!(world.serve(&mut ours).await?, their_ip);

    let orphans = world.provider.orphans(std::slice::from_ref(&ours)).await?;
    assert_eq!((orphans.len(), orphans[0].doubt.is_some()), (1, true));
    assert_says(&orphans[0].resource, &[&theirs.default_load_balancer_name(), &their_ip]);
    world.remove(&mut ours).await?;
    assert_eq!((world.rules().len(), world.acquired()), (1, vec![their_ip]));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn steps_say_what_they_do_and_what_they_interrupt() -> Result<()> {
    let (mut world, mut web) = (World::new().await?, plain());
    let rule = format!("load balancer rule {}-tcp-80", web.default_load_balancer_name());
    let summary = |report: ccm_core::testing::Report| -> Vec<_> {
        let steps = report.steps.into_iter();
        steps.map(|step| (step.action, step.resource, step.is_disruptive)).collect()
    };
    let step = |action, resource: &str, is_disruptive| (action, resource.to_owned(), is_disruptive);
    let (create, members) =
        (step(StepAction::Create, &rule, false), step(StepAction::Update, &rule, false));
    let open = step(StepAction::Create, "firewall rule tcp/80", false);
    let acquire = step(StepAction::Create, "public address", false);
    assert_eq!(
        summary(world.ensure(&mut web).await),
        [
            acquire,
            step(StepAction::Update, "public address", false),
            create.clone(),
            members.clone(),
            open
        ]
    );

    world.join("w3");
    web.spec.session_affinity = "ClientIP".into();
    let report = world.ensure(&mut web).await;
    assert_says(report.descriptions()[0], &["algorithm source"]);
    assert_eq!(summary(report), [members.clone(), members.clone()]);

    web.spec.ports[0].node_port = 31000;
    let delete = step(StepAction::Delete, &rule, true);
    assert_eq!(summary(world.ensure(&mut web).await), [delete.clone(), create, members]);

    let release = step(StepAction::Delete, &format!("public address {}", web.ingress()[0]), true);
    let close = step(StepAction::Delete, "firewall rule tcp/80", true);
    assert_eq!(summary(world.provider.delete(&mut web).await), [close, delete, release]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn work_in_hand_finishes_while_nodes_keep_joining() -> Result<()> {
    let (mut world, mut web) = (World::new().await?, plain());
    for number in 3..20 {
        world.provider.ensure_once(&mut web, &world.nodes).await.outcome?;
        world.join(&format!("w{number}"));
        if number == 10 {
            assert_eq!(web.ingress().len(), 1);
            world.nodes.remove(0);
        }
        later().await;
    }
    assert_eq!(world.members(&world.rules()[0])[0], "w2");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn what_is_stuck_in_state_deleting_is_made_again() -> Result<()> {
    for is_vpc in [false, true] {
        let world = World::with(|cloud| {
            if is_vpc {
                cloud.use_vpc("custom");
            }
        })
        .await?;
        let mut web = plain();
        let ip = world.serve(&mut web).await?;
        let ids = || -> Vec<String> {
            let cloud = world.cloud();
            cloud
                .rules
                .keys()
                .chain(cloud.firewall.keys())
                .chain(cloud.acl_items.keys())
                .cloned()
                .collect()
        };
        let stuck = ids();
        world.cloud().revoked.extend(stuck.clone());
        assert_eq!(world.serve(&mut web).await?, ip);
        assert!(ids().len() == 2 && ids().iter().all(|id| !stuck.contains(id)), "{is_vpc}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn netris_is_sent_no_algorithm_in_an_update() -> Result<()> {
    let (mut world, mut web) = (World::with(|cloud| cloud.use_vpc("custom")).await?, plain());
    world.edit_network(|network| network.provider = "Netris".into());
    world.serve(&mut web).await?;
    world.writes();
    restrict(&mut web, &["10.0.0.0/8"]);
    world.serve(&mut web).await?;
    world.cloud().rules.values_mut().for_each(|rule| rule.description = None);
    world.restart_with_flags(&["--mark-existing"]).await?;
    world.serve(&mut web).await?;
    assert_eq!(world.writes(), ["updateLoadBalancerRule"; 2]);

    web.spec.session_affinity = "ClientIP".into();
    world.serve(&mut web).await?;
    assert_eq!(world.rules()[0].algorithm, "source");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn before_4_18_the_proxy_protocol_replaces_the_rule() -> Result<()> {
    let (world, mut web) = (World::of(sandbox_cloudstack::Variety::V4_17).await?, plain());
    let ip = world.serve(&mut web).await?;
    annotate(&mut web, PROXY, "true");
    assert_eq!(world.serve(&mut web).await?, ip);
    assert_eq!(world.traffic().count("deleteLoadBalancerRule"), 1);
    assert_eq!(world.rules()[0].protocol.as_deref(), Some("tcp-proxy"));
    Ok(())
}
