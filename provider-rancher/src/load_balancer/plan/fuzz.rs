//! Arbitrary and mutated responses, from their text to the body of the next write.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use super::routing::Routing;
use super::tests::{member, update};
use super::*;
use crate::api::wire::{Balancer, External, Host, Page, Problem, Schema};
use crate::load_balancer::targets::assign;

/// It has the fields of a balancer, an external service and a host.
fn resource() -> Value {
    let endpoint = |port, service| json!({"ipAddress": "192.0.2.1", "port": port, "hostId": "1s1", "serviceId": service});
    json!({
        "id": "1s1", "name": "a", "hostname": "", "uuid": "u", "stackId": "1st1", "state": "active", "removed": null,
        "description": "Kubernetes node a", "externalIpAddresses": ["192.0.2.1"], "transitioningMessage": "m",
        "metadata": {"ccm.k8s.rs/cluster-id": "blue"}, "launchConfig": {"ports": ["80:80/tcp"]},
        "lbConfig": {"portRules": [{"sourcePort": 80, "targetPort": 30080, "protocol": "tcp", "serviceId": "1s1"}]},
        "linkedServices": {"a": "1s1"}, "publicEndpoints": [endpoint(80, "1s1"), endpoint(81, "1s2")],
        "labels": {"io.rancher.host.zone": "z"}, "links": {"self": "/s"}, "actions": {"activate": "/a"},
    })
}

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i64>().prop_map(Value::from),
        (0..70_000u32).prop_map(Value::from),
        "(inactive|upgraded|removing|A|.){0,2}\n?".prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 8, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec(("id|ports|portRules|.", inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// Replaces the part of `value` that `path` leads to.
fn replace(value: &mut Value, path: &[Index], new: Value) {
    let mut parts: Vec<&mut Value> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    match path {
        [step, rest @ ..] if !parts.is_empty() => {
            replace(parts.swap_remove(step.index(parts.len())), rest, new);
        }
        _ => *value = new,
    }
}

fn items<T: serde::de::DeserializeOwned>(page: &[u8]) -> Vec<T> {
    serde_json::from_slice::<Page<T>>(page).map(|page| page.data).unwrap_or_default()
}

/// Every line that a plan made from this page would log.
fn lines(page: &[u8]) -> Vec<String> {
    let externals = Vec::from_iter(items::<External>(page).into_iter().map(Arc::new));
    let _ = (items::<Host>(page), items::<Schema>(page), serde_json::from_slice::<Problem>(page));
    let sweep = writes::sweep("lb", &externals).and_then(|it| it.step);
    let mut lines = Vec::from_iter(sweep.map(|it| it.description));
    let (members, ports) = ([member("a", 1), member("b", 2)], [Port { port: 81, node_port: 1 }]);
    for is_restricted in [false, true] {
        for balancer in items::<Balancer>(page) {
            let targets = assign("blue", &members, &externals, &balancer.stack_id, |_| true);
            assert_eq!(targets.len(), 2);
            lines.push(state::waiting_for(&targets, &balancer).1);
            let routing = Routing::new(ports.to_vec(), &targets);
            let config = balancer.lb_config.with_rules(|rules| routing.port_rules(rules), None);
            let failures = [config.err(), balancer.metadata.marked("green").err()];
            lines.extend(failures.iter().flatten().map(ToString::to_string));
            match (Update { is_restricted, ..update(&ports, targets, balancer) })
                .plan(Duration::MAX, None)
            {
                Ok(plan) => lines.extend(plan.steps().map(|it| it.description.clone())),
                Err(error) => lines.push(error.to_string()),
            }
        }
    }
    lines
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn fuzz_responses(
        edits in prop::collection::vec((prop::collection::vec(any::<Index>(), 1..5), any_value()), 0..4),
        noise in prop::option::weighted(0.2, any::<(Index, u8)>()),
    ) {
        let mut resource = resource();
        edits.into_iter().for_each(|(path, new)| replace(&mut resource, &path, new));
        let mut page = json!({"type": "collection", "data": [resource]}).to_string().into_bytes();
        if let Some((place, byte)) = noise {
            *place.get_mut(&mut page) = byte;
        }
        for line in lines(&page) {
            prop_assert!(!line.contains(char::is_control), "{line:?}");
        }
    }
}
