use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::config;
use crate::load_balancer::desired::Wanted;

/// Any load balancer that differs from the others only in what can be changed.
fn balancers() -> impl Strategy<Value = LoadBalancer> {
    let ports = prop::collection::btree_set((80..83u16, any::<bool>()), 1..4);
    let sets = || prop::collection::btree_set(1..4u8, 0..3);
    (ports, sets(), sets(), any::<[bool; 4]>()).prop_map(|(ports, ranges, nodes, switches)| {
        let port = |&(port, udp): &(u16, bool)| {
            let protocol = if udp { "UDP" } else { "TCP" };
            json!({"port": port, "nodePort": 30000 + port, "protocol": protocol})
        };
        let ranges = Value::from_iter(ranges.iter().map(|it| format!("10.{it}.0.0/16")));
        let service = json!({
            "metadata": {"annotations": {
                "lb.stackit.cloud/tcp-proxy-protocol": switches[0].to_string(),
                "lb.stackit.cloud/session-persistence-with-source-ip": switches[1].to_string(),
                "ccm.k8s.rs/use-health-check-node-port": switches[2].to_string(),
                "lb.stackit.cloud/udp-idle-timeout": if switches[3] { "1m" } else { "2m" },
            }},
            "spec": {
                "type": "LoadBalancer",
                "externalTrafficPolicy": "Local",
                "healthCheckNodePort": 31000,
                "ports": Value::from_iter(ports.iter().map(port)),
                "loadBalancerSourceRanges": ranges,
            },
        });
        let service = ccm_core::testing::service(service);
        let ranges = service.source_ranges().unwrap();
        let mut balancer = Wanted::new(&service, Some(&ranges), &config(), None).balancer;
        let target = |&i: &u8| Target { display_name: format!("w{i}"), ip: [10, 0, 0, i].into() };
        let targets = Arc::new(Vec::from_iter(nodes.iter().map(target)));
        balancer.target_pools.iter_mut().for_each(|pool| pool.targets = targets.clone());
        balancer
    })
}

/// Every port and client that gets in, among those that [`balancers`] can tell apart.
fn admitted(balancer: &LoadBalancer) -> BTreeSet<(u16, bool, u8)> {
    let ranges = &balancer.options.access_control.allowed_source_ranges;
    let gets_in = |it: &u8| ranges.is_empty() || ranges.contains(&format!("10.{it}.0.0/16"));
    let clients = (0..4).filter(gets_in);
    set(clients
        .flat_map(|client| balancer.listeners.iter().map(move |it| (it.port, it.is_udp(), client))))
}

proptest! {
    #![proptest_config(sandbox::seeded())]
    #[test]
    fn an_update_is_planned_exactly_when_needed_and_one_is_enough(
        present in balancers(),
        wanted in balancers(),
    ) {
        let mut body = updated(wanted.clone(), &present);
        prop_assert_eq!(json!(body), json!(wanted));
        prop_assert_eq!(describe(&body, &present).is_empty(), json!(present) == json!(wanted));

        body.listeners.reverse();
        body.target_pools.reverse();
        body.options.access_control.allowed_source_ranges.reverse();
        prop_assert_eq!(describe(&updated(wanted, &body), &body), [""; 0]);
    }

    #[test]
    fn an_update_opens_exactly_if_it_lets_more_in_and_holding_that_back_cuts_off_nobody(
        present in balancers(),
        wanted in balancers(),
    ) {
        let (now, asked) = (admitted(&present), admitted(&wanted));
        let mut body = updated(wanted, &present);
        prop_assert_eq!(hold_openings(&mut body, &present), !asked.is_subset(&now));
        prop_assert!(!opens(&body, &present));
        let (held, common) = (admitted(&body), &now & &asked);
        prop_assert!(held.is_subset(&now));
        prop_assert!(common.is_empty() || held == common);
    }

    /// Whatever a response holds, one update brings it to what is wanted.
    #[test]
    fn fuzz_load_balancers_in_responses(
        wanted in balancers(),
        place in any::<prop::sample::Index>(),
        junk in prop_oneof![
            prop::sample::select(vec![json!(null), json!({}), json!([])]),
            any::<i64>().prop_map(Value::from),
            "\\PC{0,9}".prop_map(Value::from),
        ],
    ) {
        let mut response = json!(wanted);
        let places = [
            "/name", "/networks", "/networks/0/role", "/options", "/listeners/0",
            "/listeners/0/port", "/options/accessControl/allowedSourceRanges/0",
            "/targetPools", "/targetPools/0/targets", "/targetPools/0/activeHealthCheck",
            "/targetPools/0/activeHealthCheck/altPort",
        ];
        if let Some(field) = response.pointer_mut(places[place.index(places.len())]) {
            *field = junk;
        }
        if let Ok(present) = serde_json::from_value::<LoadBalancer>(response) {
            let body = updated(wanted.clone(), &present);
            prop_assert_eq!(admitted(&body), admitted(&wanted));
            prop_assert_eq!(describe(&updated(wanted, &body), &body), [""; 0]);
            prop_assert_eq!(describe(&unchanged(&present), &present), [""; 0]);
        }
    }
}
