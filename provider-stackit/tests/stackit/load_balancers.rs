//! The life of a load balancer on a cloud that works.

use std::time::Duration;

use anyhow::Result;
use ccm_core::testing::Harness;
use ccm_core::{IpMode, Outcome};
use sandbox::Simulator;
use sandbox::objects::merged;
use sandbox_stackit::{NETWORK, Nic, Quirk};
use serde_json::{Value, json};

use crate::rig::{
    MARK, NAME, Rig, annotated, assert_mentions, failure, made_by_go, node, nodes, served, web,
};

const ADDRESS: &str = "lb.stackit.cloud/external-address";
const INTERNAL: &str = "lb.stackit.cloud/internal-lb";
const OTHER_NETWORK: &str = "0e7304c0-0000-4000-8000-000000000002";
const GET: &str = "GetLoadBalancer";
const LIST: &str = "ListLoadBalancers";
const SERVERS: &str = "ListServers";
const GROUPS: &str = "ListSecurityGroups";
const UPDATE: &str = "UpdateLoadBalancer";

/// No quirk, each one alone, and all at once.
fn every_cloud() -> impl Iterator<Item = &'static [Quirk]> {
    Quirk::ALL.chunks(1).chain([&[][..], &Quirk::ALL])
}

fn elaborate(plan: &str) -> Value {
    let annotations = json!({
        "lb.stackit.cloud/service-plan-id": plan,
        "lb.stackit.cloud/listener-network": OTHER_NETWORK,
        "lb.stackit.cloud/tcp-proxy-protocol": "true",
        "ccm.k8s.rs/use-health-check-node-port": "true",
    });
    let spec = json!({
        "externalTrafficPolicy": "Local",
        "healthCheckNodePort": 31000,
        "loadBalancerSourceRanges": ["192.0.2.0/24", "198.51.100.0/24"],
        "ports": [
            {"name": "tcp", "port": 53, "nodePort": 30053},
            {"name": "udp", "port": 53, "nodePort": 30053, "protocol": "UDP"},
        ],
    });
    json!({"metadata": {"annotations": annotations}, "spec": spec})
}

/// cloud-provider-stackit#1233: the simulator refuses read-only fields.
#[tokio::test]
async fn the_life_cycle_takes_the_fewest_calls_whatever_the_api_does() -> Result<()> {
    for quirks in every_cloud() {
        let rig = Rig::with(quirks).await?;
        let provider = rig.connect().await?;
        let address = served(provider.ensure(&mut web(elaborate("p10")), &nodes(2)).await)?;
        assert_eq!(rig.calls(), [GET, SERVERS, GROUPS, "CreateLoadBalancer", GET], "{quirks:?}");

        for (mut service, count) in [(web(elaborate("p10")), 3), (web(elaborate("p50")), 1)] {
            assert_eq!(served(provider.ensure(&mut service, &nodes(count)).await)?, address);
            assert_eq!(rig.writes(), [UPDATE], "{quirks:?}");
            assert_eq!(rig.targets().len(), usize::from(count));
            served(provider.ensure(&mut service, &nodes(count)).await)?;
            assert_eq!(rig.calls(), [GET], "{quirks:?}");
        }
        assert_eq!(rig.balancer()["planId"], "p50");

        assert_eq!(provider.delete(&mut web(json!({}))).await.outcome?, Outcome::Removed);
        assert_eq!(rig.calls(), [GET, "DeleteLoadBalancer", GET, LIST], "{quirks:?}");
    }
    Ok(())
}

#[tokio::test]
async fn taking_over_from_the_go_controller_is_one_read_for_each_service() -> Result<()> {
    let ranges = json!({"accessControl": {"allowedSourceRanges": ["10.1.2.3/8", "192.0.2.0/24"]}});
    let stale = json!({"loadBalancerIP": "192.0.2.7"});
    let yawol = |name: &str, value| json!({"metadata": {"annotations": {format!("yawol.stackit.cloud/{name}"): value}}});
    let cases = [
        (json!({}), json!({})),
        (json!({"spec": stale}), json!({"disableTargetSecurityGroupAssignment": null})),
        (
            json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24", "10.1.2.3/8"]}}),
            json!({"options": ranges}),
        ),
        (yawol("internalLB", "misspelt"), json!({"labels": {"foreign": "label"}})),
        (yawol("flavorId", "aa603f7b-4214-486c-81ce-369535cef8ed"), json!({"planId": "p50"})),
        (
            yawol("existingFloatingIP", "192.0.2.1"),
            json!({"externalAddress": "192.0.2.1", "options": {"ephemeralAddress": false}}),
        ),
        (
            yawol("internalLB", "true"),
            json!({"options": {"privateNetworkOnly": true, "ephemeralAddress": false}}),
        ),
    ];
    for quirks in [&[][..], &Quirk::ALL] {
        let rig = Rig::with(quirks).await?;
        let provider = rig.connect().await?;
        // All Services share these two.
        let mut listings = vec![SERVERS, GROUPS];
        for (service, balancer) in cases.clone() {
            rig.cloud.create_load_balancer(made_by_go(balancer))?;
            let address = served(provider.ensure(&mut web(service.clone()), &nodes(2)).await)?;
            let expected = Vec::from_iter([GET].into_iter().chain(listings.drain(..)));
            assert_eq!(rig.calls(), expected, "{service} with {quirks:?}");
            assert_eq!(Some(address), rig.cloud.balancers(&[]).await?[0].address);
            rig.cloud.delete_load_balancer(NAME);
        }
    }
    Ok(())
}

#[tokio::test]
async fn each_edit_and_its_undoing_is_one_update_that_the_plan_describes() -> Result<()> {
    let rig = Rig::new().await?.with_servers()?;
    let provider = rig.connect().await?;
    served(provider.ensure(&mut web(json!({})), &nodes(1)).await)?;
    let original = rig.balancer();
    let port =
        |port, node_port| json!({"ports": [{"name": "http", "port": port, "nodePort": node_port}]});
    let local = json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000});
    for (spec, words) in [
        (port(8080, 30080), "add listeners http (TCP 8080 to pool http, idle 3600s); remove"),
        (port(80, 30081), "add pools http (node port 30081); remove pools http (node port 30080)"),
        (json!({"loadBalancerSourceRanges": ["192.0.2.0/24"]}), "admit 192.0.2.0/24"),
        (json!({"sessionAffinity": "ClientIP"}), "(node port 30080, by source IP)"),
        (local, "set the health check of http"),
    ] {
        rig.calls();
        let report = provider.ensure(&mut web(json!({"spec": spec})), &nodes(1)).await;
        assert_mentions(
            &report.descriptions().concat(),
            &[&format!("update load balancer {NAME}: "), words],
        );
        served(provider.ensure(&mut web(json!({})), &nodes(1)).await)?;
        assert_eq!(rig.writes(), [UPDATE, UPDATE]);
        let mut restored = rig.balancer();
        restored["version"] = original["version"].clone();
        assert_eq!(restored, original);
    }
    Ok(())
}

/// cloud-provider-stackit#1185: the security group setting of an old load balancer never changes.
#[tokio::test]
async fn an_update_keeps_what_others_have_set() -> Result<()> {
    let mut rig = Rig::new().await?;
    let credential = rig.cloud.create_credential("by-hand", "me", "secret")?;
    let shipping = json!({"credentialsRef": credential, "pushUrl": "https://example.com"});
    let mut body = made_by_go(json!({
        "disableTargetSecurityGroupAssignment": false,
        "labels": {"foreign": "kept", "team": "old"},
        "options": {"observability": {"logs": shipping, "metrics": shipping}},
    }));
    body["targetPools"][0]["activeHealthCheck"] = json!({"interval": "7s", "altPort": 10256});
    rig.cloud.create_load_balancer(body)?;
    let before = rig.balancer();

    rig.config += "  extraLabels: {team: new}\n";
    let report = rig.connect().await?.ensure(&mut web(json!({})), &nodes(2)).await;
    let changes = "label team=new; mark it with this cluster's ID";
    assert_eq!(report.descriptions(), [format!("update load balancer {NAME}: {changes}")]);
    assert_eq!(Vec::from_iter(report.notices.iter().map(|it| it.reason)), ["TargetSecurityGroup"]);
    let after = rig.balancer();
    assert_eq!(
        after["labels"],
        json!({"foreign": "kept", "team": "new", MARK: Harness::CLUSTER_ID, "ccm.k8s.rs_cluster-name": "kubernetes"})
    );
    for kept in
        ["/options", "/targetPools/0/activeHealthCheck", "/disableTargetSecurityGroupAssignment"]
    {
        assert_eq!(after.pointer(kept), before.pointer(kept));
    }
    Ok(())
}

#[tokio::test]
async fn an_ephemeral_address_can_become_static_and_nothing_else_can_change() -> Result<()> {
    let mut rig = Rig::new().await?;
    let provider = rig.connect().await?;
    let refusal =
        async |annotations| failure(provider.ensure(&mut annotated(annotations), &nodes(1)).await);
    let address = served(provider.ensure(&mut web(json!({})), &nodes(1)).await)?;
    rig.calls();

    let other = refusal(json!({ADDRESS: "192.0.2.1"})).await;
    assert_mentions(&other, &[".externalAddress", &address, ADDRESS]);
    assert_mentions(&refusal(json!({INTERNAL: "true"})).await, &[".privateNetworkOnly", INTERNAL]);
    let network = refusal(json!({"lb.stackit.cloud/listener-network": OTHER_NETWORK})).await;
    assert_mentions(&network, &[".networks", NETWORK, "listener-network"]);

    let mut promoted = annotated(json!({ADDRESS: address}));
    assert_eq!(served(provider.ensure(&mut promoted, &nodes(1)).await)?, address);
    assert_eq!(rig.balancer()["options"]["ephemeralAddress"], false);
    assert_mentions(&refusal(json!({})).await, &[".ephemeralAddress", ADDRESS]);

    rig.config = rig.config.replace(NETWORK, OTHER_NETWORK);
    let moved = failure(rig.connect().await?.ensure(&mut promoted, &nodes(1)).await);
    assert_mentions(&moved, &["loadBalancer.networkId in the cloud-config"]);
    assert_eq!(rig.writes(), [UPDATE]);
    Ok(())
}

#[tokio::test]
async fn a_bad_service_creates_nothing_but_its_load_balancer_follows_the_nodes() -> Result<()> {
    let rig = Rig::new().await?;
    let provider = rig.connect().await?;
    for (name, value) in [("yawol.stackit.cloud/internalLB", "ture"), (ADDRESS, "soon")] {
        let report = provider.ensure(&mut annotated(json!({name: value})), &nodes(1)).await;
        assert_mentions(&failure(report), &[name]);
    }
    assert_eq!(rig.writes(), [""; 0]);

    served(provider.ensure(&mut web(elaborate("p50")), &nodes(1)).await)?;
    let before = rig.balancer();
    let internal =
        merged(elaborate("p50"), json!({"metadata": {"annotations": {INTERNAL: "true"}}}));
    for (mut service, count) in [(web(elaborate("p51")), 2), (web(internal), 3)] {
        rig.calls();
        for _ in 0..2 {
            assert!(provider.ensure(&mut service, &nodes(count)).await.outcome.is_err());
        }
        assert_eq!((rig.writes(), rig.targets().len()), (vec![UPDATE.into()], count.into()));
    }
    for kept in ["planId", "options", "listeners", "externalAddress"] {
        assert_eq!(rig.balancer()[kept], before[kept]);
    }
    assert_eq!(provider.delete(&mut web(elaborate("p51"))).await.outcome?, Outcome::Removed);
    Ok(())
}

/// cloud-provider-stackit#1185
#[tokio::test]
async fn provisioning_is_pending_and_ends_with_an_address_and_a_security_group() -> Result<()> {
    let rig = Rig::new().await?;
    rig.cloud.configure(|settings| settings.provisioning = Duration::MAX);
    let provider = rig.connect().await?;
    let mut service = annotated(json!({"lb.stackit.cloud/ip-mode-proxy": "true"}));
    for _ in 0..2 {
        let outcome = provider.ensure_once(&mut service, &nodes(1)).await.outcome?;
        assert!(matches!(outcome, Outcome::Pending { .. }), "{outcome:?}");
    }
    let early = provider.plan(&annotated(json!({ADDRESS: "192.0.2.1"})), &nodes(1)).await;
    assert_mentions(&early.unwrap_err().to_string(), &[".externalAddress is not assigned yet"]);

    rig.cloud.configure(|settings| settings.provisioning = Duration::ZERO);
    let notices = provider.ensure(&mut service, &nodes(1)).await.notices;
    let balancer = rig.balancer();
    assert_eq!(service.ingress()[0].ip.as_deref(), balancer["externalAddress"].as_str());
    assert_eq!(service.ingress()[0].ip_mode, Some(IpMode::Proxy));
    assert!(!notices[0].is_warning);
    assert_mentions(
        &notices[0].message,
        &[balancer["targetSecurityGroup"]["id"].as_str().unwrap()],
    );
    Ok(())
}

/// The Go controller reports a deletion at once. We wait, since the address is still taken.
#[tokio::test]
async fn a_terminating_load_balancer_is_waited_for_and_never_written() -> Result<()> {
    let rig = Rig::new().await?;
    let (provider, mut service) = (rig.connect().await?, web(json!({})));
    let first = served(provider.ensure(&mut service, &nodes(1)).await)?;
    rig.cloud.add_server("w1");
    rig.cloud.configure(|settings| settings.teardown = Duration::MAX);
    provider.delete_once(&mut service).await.outcome?;
    rig.calls();
    let deleting = provider.delete_once(&mut service).await.outcome?;
    assert!(matches!(deleting, Outcome::Pending { .. }));
    assert_eq!(provider.ensure_once(&mut service, &nodes(2)).await.outcome?, deleting);

    rig.cloud.configure(|settings| settings.teardown = Duration::ZERO);
    assert_eq!(provider.delete_once(&mut service).await.outcome?, Outcome::Removed);
    let calls = Vec::from_iter(rig.calls().into_iter().filter(|it| it != "ListServers"));
    assert_eq!(calls, [GET, GET, GET, LIST]);
    assert_ne!(served(provider.ensure(&mut service, &nodes(2)).await)?, first);
    Ok(())
}

/// cloud-provider-stackit#994
#[tokio::test]
async fn targets_follow_the_rule_of_stackits_fork() -> Result<()> {
    let rig = Rig::new().await?;
    let provider = rig.connect().await?;
    let conditions = |conditions| json!({"status": {"conditions": conditions}});
    let is = |kind, status| json!({"type": kind, "status": status});
    let excluded = json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""});
    let all = [
        node("not-ready", &["10.0.0.1"], conditions(json!([is("Ready", "Unknown")]))),
        node("excluded", &["10.0.0.2"], json!({"metadata": {"labels": excluded}})),
        node(
            "scaled-in",
            &["10.0.0.3"],
            json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}}),
        ),
        node("no-address", &[], json!({})),
        node(
            "draining",
            &["10.0.0.4"],
            conditions(json!([is("Ready", "True"), is("Terminating", "True")])),
        ),
        node(
            "deleted",
            &["10.0.0.5"],
            json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
        ),
        node("twin", &["10.0.0.5"], json!({})),
        node("only-ipv6", &["fd00::6"], json!({})),
        node("worker-0.okd01.example.cloud", &["fd00::7", "10.0.0.7"], json!({})),
    ];
    let (deleted, dotted) = ("deleted=10.0.0.5", "worker-0-okd01-example-cloud-2fb7617=10.0.0.7");
    for (policy, nodes, expected) in [
        ("Cluster", &all[..], &["twin=10.0.0.5", dotted][..]),
        ("Local", &all, &[deleted, "draining=10.0.0.4", dotted]),
        ("Cluster", &all[..4], &["not-ready=10.0.0.1"]),
        ("Cluster", &all[7..8], &["only-ipv6=fd00::6"]),
        ("Cluster", &all[1..4], &[]),
    ] {
        let mut service = web(json!({"spec": {"externalTrafficPolicy": policy}}));
        served(provider.ensure(&mut service, nodes).await)?;
        assert_eq!(rig.targets(), expected);
    }
    Ok(())
}

/// cloud-provider-stackit#1307
#[tokio::test]
async fn a_node_on_two_networks_is_reached_on_ours_unless_a_default_is_named() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.cloud.add_server("w1");
    let nics = vec![Nic::on(OTHER_NETWORK, "backup", "10.9.0.1"), Nic::new("10.0.0.1")];
    rig.cloud.edit_server("w1", |server| server.nics = nics)?;
    let nodes = [node("w1", &["10.9.0.1", "10.0.0.1"], json!({}))];
    let provider = rig.connect().await?;
    served(provider.ensure(&mut web(json!({})), &nodes).await)?;
    assert_eq!(rig.targets(), ["w1=10.0.0.1"]);
    assert_eq!(rig.traffic().count("ListServers"), 1);

    rig.config += "instance: {defaultNetwork: backup}\n";
    served(rig.connect().await?.ensure(&mut web(json!({})), &nodes).await)?;
    assert_eq!(rig.targets(), ["w1=10.9.0.1"]);
    Ok(())
}

#[tokio::test]
async fn orphans_are_what_is_named_for_a_service_that_we_do_not_have() -> Result<()> {
    let rig = Rig::new().await?;
    rig.cloud.add_foreign().await?;
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    for index in 0..100 {
        rig.cloud.create_load_balancer(made_by_go(json!({"name": format!("by-hand-{index}")})))?;
    }
    let orphans = rig.connect().await?.orphans(&[web(json!({}))]).await?;
    assert!(orphans.iter().all(|it| it.doubt.is_some() && it.resource.contains("f04e1900")));
    assert_eq!(orphans.len(), 2);
    assert_eq!(
        rig.calls(),
        ["ListLoadBalancers", "ListLoadBalancers", "ListCredentials", "ListPublicIPs"]
    );
    Ok(())
}
