//! Choosing a pool, sharing, and exchanging addresses.

use super::*;

const CHOICE: &str = "pools:
  - {name: lan, addresses: [192.0.2.1]}
  - {name: public, addresses: [203.0.113.1-203.0.113.9], autoAssign: false}
  - {name: edge, addresses: [198.51.100.1], serviceSelectors: ['tier in (edge)']}
  - {name: first, addresses: [198.51.100.2], serviceSelectors: [tier=edge], priority: 1}";

#[tokio::test]
async fn a_pool_is_chosen_by_name_selector_and_priority_and_can_opt_out() {
    let mut site = Site::new(CHOICE).await;
    for (name, address) in [("a", "198.51.100.2"), ("b", "198.51.100.1"), ("c", "192.0.2.1")] {
        assert_eq!(
            site.serve(name, json!({"metadata": {"labels": {"tier": "edge"}}})).await,
            address
        );
    }
    assert_says(&site.serve("plain", json!({})).await, r#"pool "lan" is full"#);
    for (key, value, expected) in [
        ("ccm.k8s.rs/pool", "public", "203.0.113.1"),
        ("metallb.io/address-pool", "public", "203.0.113.2"),
        ("metallb.universe.tf/address-pool", "public", "203.0.113.3"),
        ("metallb.io/loadBalancerIPs", "203.0.113.8", "203.0.113.8"),
        ("metallb.universe.tf/loadBalancerIPs", "203.0.113.9", "203.0.113.9"),
        ("ccm.k8s.rs/pool", "edge", r#"no pool "edge" serves this Service"#),
    ] {
        let name = format!("s{}", site.version);
        assert_says(&site.serve(&name, with(key, value)).await, expected);
    }
}

#[tokio::test]
async fn a_sharing_key_follows_metallbs_rules() {
    let mut site = Site::new(POOLS).await;
    let sharer = |key: &str, port: Value, spec: Value| {
        let spec = merged(json!({"ports": [port], "loadBalancerIP": "192.0.2.2"}), spec);
        merged(with("metallb.io/allow-shared-ip", key), json!({"spec": spec}))
    };
    let local = json!({"externalTrafficPolicy": "Local", "selector": {"app": "a"}});
    for (name, patch, expected) in [
        ("tcp", sharer("dns", json!({"port": 53}), json!({})), "192.0.2.2"),
        ("udp", sharer("dns", json!({"port": 53, "protocol": "UDP"}), json!({})), "192.0.2.2"),
        ("any", sharer("dns", json!({"port": 80}), json!({"loadBalancerIP": null})), "192.0.2.2"),
        (
            "elsewhere",
            sharer("dns", json!({"port": 80}), json!({"loadBalancerIP": null})),
            "192.0.2.1",
        ),
        (
            "clash",
            sharer("dns", json!({"port": 53}), json!({})),
            "port 53/TCP of address 192.0.2.2 is taken",
        ),
        ("stranger", sharer("web", json!({"port": 1}), json!({})), "192.0.2.2 is in use by"),
        ("local", sharer("dns", json!({"port": 2}), local), "192.0.2.2 cannot be shared"),
    ] {
        let outcome = site.serve(name, patch).await;
        assert!(
            outcome == expected || (expected.contains(' ') && outcome.starts_with(expected)),
            "{name}: {outcome}"
        );
    }
}

#[tokio::test]
async fn services_that_ask_for_each_others_addresses_all_get_them() {
    let mut site = Site::new(POOLS).await;
    let circle = [("a", "192.0.2.2"), ("b", "192.0.2.3"), ("c", "192.0.2.1")];
    for (name, _) in circle {
        site.serve(name, json!({})).await;
    }
    for (name, wanted) in circle {
        assert_says(&site.ensure("a").await, if name == "a" { "192.0.2.1" } else { "in use by" });
        site.edit(name, |service| service.spec.load_balancer_ip = wanted.into());
    }
    for (name, wanted) in [circle[0], circle[2], circle[1]] {
        assert_eq!(site.ensure(name).await, wanted);
    }
}

#[tokio::test]
async fn a_service_that_is_refused_one_port_keeps_its_others() {
    let mut site = Site::new(POOLS).await;
    for (name, port) in [("a", 80), ("b", 443), ("c", 8080)] {
        let ports = json!({"spec": {"ports": [{"port": port}]}});
        let sharer = merged(with("metallb.io/allow-shared-ip", "web"), ports);
        assert_eq!(site.serve(name, sharer).await, "192.0.2.1");
    }
    for (name, port, owner) in [("b", 80, "a"), ("c", 443, "b")] {
        let mut service = site.services[name].clone();
        service.spec.ports.push(service.spec.ports[0].clone());
        service.spec.ports[1].port = port;
        site.store(service.clone());
        let refusal = site.harness.ensure_once(&mut service, &[]).await.outcome.unwrap_err();
        assert_says(&refusal.to_string(), &format!("taken by Service default/{owner}"));
        site.store(service);
        assert_eq!(site.ensure("a").await, "192.0.2.1", "the first keeps its port");
    }
    site.edit("b", |it| it.spec.ports.truncate(1));
    assert_eq!(site.ensure("b").await, "192.0.2.1");
    assert_eq!(ccm_core::kube_vip::REFUSED_PORTS.get(&site.services["b"].metadata), None);
}
