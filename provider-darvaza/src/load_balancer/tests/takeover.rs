//! Services that others have served, and statuses that others write.

use super::*;

fn at(addresses: &[&str]) -> Value {
    let ingress = Value::from_iter(addresses.iter().map(|ip| json!({"ip": ip})));
    json!({"status": {"loadBalancer": {"ingress": ingress}}})
}

#[tokio::test]
async fn a_takeover_changes_nothing_that_is_announced_and_a_later_edit_counts() {
    let mut site = Site::new(POOLS).await;
    let stale = [
        asking("192.0.2.1"),
        asking("junk"),
        dual_stack("RequireDualStack"),
        with("ccm.k8s.rs/pool", "shop"),
        with("metallb.io/loadBalancerIPs", "192.0.2.1"),
    ];
    for patch in stale {
        site.add("old", merged(merged(annotated("192.0.2.2"), at(&["192.0.2.2"])), patch.clone()));
        for _ in 0..2 {
            assert_eq!(
                (site.plan("old").await, &*site.ensure("old").await),
                (vec![], "192.0.2.2"),
                "{patch}"
            );
            assert_eq!(site.annotation("old"), Some("192.0.2.2"));
            site.restart(POOLS).await;
        }
    }
    site.edit("old", |it| {
        drop(
            it.metadata.annotations.insert("metallb.io/loadBalancerIPs".into(), "192.0.2.3".into()),
        )
    });
    assert_eq!(site.ensure("old").await, "192.0.2.3");

    site.add("metallb", merged(annotated("192.0.2.1"), at(&["10.0.0.1"])));
    assert_eq!(
        (&*site.ensure("metallb").await, site.annotation("metallb")),
        ("10.0.0.1", Some("10.0.0.1"))
    );
    site.add("dhcp", merged(annotated("0.0.0.0"), at(&["10.0.0.2"])));
    assert_eq!(
        (&*site.ensure("dhcp").await, site.annotation("dhcp")),
        ("10.0.0.2", Some("0.0.0.0"))
    );
}

#[tokio::test]
async fn no_service_is_given_a_nodes_address() {
    let mut site = Site::new(POOLS).await;
    let addresses = json!([{"type": "InternalIP", "address": "192.0.2.1"}]);
    site.nodes.push(testing::node(
        json!({"metadata": {"name": "w1"}, "status": {"addresses": addresses}}),
    ));
    assert_eq!(site.serve("drawn", json!({})).await, "192.0.2.2");
    assert_eq!(site.serve("servicelb", at(&["192.0.2.1"])).await, "192.0.2.3");
    assert_says(&site.serve("asked", asking("192.0.2.1")).await, "is the address of Node w1");
}

#[tokio::test]
async fn a_status_that_kube_vip_copied_from_an_annotation_proves_nothing() {
    let mut site = Site::new(POOLS).await;
    let on_port = |port: u16, patch| merged(json!({"spec": {"ports": [{"port": port}]}}), patch);
    let copied = |address| merged(annotated(address), at(&[address]));
    assert_eq!(site.serve("owner", on_port(80, json!({}))).await, "192.0.2.1");
    assert_says(
        &site.serve("copy", on_port(80, copied("192.0.2.1"))).await,
        "in use by Service default/owner",
    );
    assert_eq!(site.ensure("owner").await, "192.0.2.1");
    assert_says(&site.serve("beside", on_port(81, copied("192.0.2.1"))).await, "in use by Service");

    // kube-vip's cloud provider lets Services share an address, and a takeover leaves that so.
    for (name, port) in [("old-a", 80), ("old-b", 81)] {
        assert_eq!(site.serve(name, on_port(port, copied("192.0.2.3"))).await, "192.0.2.3");
    }
    assert_says(
        &site.serve("old-c", on_port(80, copied("192.0.2.3"))).await,
        "by Service default/old-a",
    );

    let refusal =
        json!({"type": "LoadBalancerReady", "status": "False", "reason": "InvalidConfiguration"});
    let refused = merged(copied("10.0.0.1"), json!({"status": {"conditions": [refusal]}}));
    assert_says(&site.serve("outside", refused).await, "is in no pool");
}

#[tokio::test]
async fn what_an_earlier_release_served_stays_and_is_given_back() {
    let ready = json!({"type": "LoadBalancerReady", "status": "True", "reason": "Ready"});
    let first = merged(
        merged(annotated("10.0.0.1"), at(&["10.0.0.1"])),
        json!({"status": {"conditions": [ready]}}),
    );
    let second = merged(first.clone(), with(annotations::HANDLED_REQUEST.name(), "IPv4;"));
    for left in [first, second] {
        let mut site = Site::new(POOLS).await;
        site.add("old", left);
        assert_eq!((site.plan("old").await, &*site.ensure("old").await), (vec![], "10.0.0.1"));
        let mut service = site.services["old"].clone();
        assert_eq!(site.harness.delete(&mut service).await.descriptions(), ["release 10.0.0.1"]);
    }
}

#[tokio::test]
async fn a_status_that_another_controller_wrote_is_told_from_one_that_we_have_yet_to_write() {
    let mut site = Site::new(POOLS).await;
    let ready = json!({"type": "LoadBalancerReady", "status": "True", "reason": "Ready"});
    site.serve("a", json!({"status": {"conditions": [ready]}})).await;
    site.edit("a", |it| it.spec.load_balancer_ip = "192.0.2.3".into());
    let annotations = site.attempt("a").await.unwrap().metadata.annotations;
    site.edit("a", |it| it.metadata.annotations = annotations);
    site.restart(POOLS).await;
    assert_eq!(site.ensure("a").await, "192.0.2.3");

    site.edit("a", |it| it.status.load_balancer.ingress = vec![Ingress::ip("10.0.0.1")]);
    site.restart(POOLS).await;
    assert_eq!(site.ensure("a").await, "10.0.0.1");
}
