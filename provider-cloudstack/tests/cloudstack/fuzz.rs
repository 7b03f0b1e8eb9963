//! Whatever the cloud responds, a whole reconcile ends without a panic.

use anyhow::Result;
use proptest::prelude::*;
use sandbox::Fault;
use serde_json::{Map, Value, json};

use crate::world::*;

const COMMANDS: [(&str, &str); 10] = [
    ("listVirtualMachines", "virtualmachine"),
    ("listNetworks", "network"),
    ("listPublicIpAddresses", "publicipaddress"),
    ("listLoadBalancerRules", "loadbalancerrule"),
    ("listLoadBalancerRuleInstances", "loadbalancerruleinstance"),
    ("listFirewallRules", "firewallrule"),
    ("listPortForwardingRules", "portforwardingrule"),
    ("listNetworkACLs", "networkacl"),
    ("associateIpAddress", ""),
    ("queryAsyncJobResult", ""),
];
const FIELDS: &str = "id|name|state|allocated|cidrlist|publicport|startport|endport|protocol|description|tags|nic|\
                      service|ipaddress|publicipid|jobstatus|jobresult|errorcode|errortext|count|vpcid";

fn values() -> impl Strategy<Value = Value> {
    let texts = r"Allocating|Allocated|Releasing|Deleting|(9999|-9999|0000)-12-3[01]T23:59:59[+-]2359|([0-9./, @\n-]|.){0,20}";
    let leaf = prop_oneof![
        texts.prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (0..600).prop_map(Value::from),
        Just(Value::Null)
    ];
    leaf.prop_recursive(2, 8, 3, |inner| {
        let object = prop::collection::vec((FIELDS, inner.clone()), 0..3);
        prop_oneof![
            prop::collection::vec(inner, 0..3).prop_map(Value::from),
            object.prop_map(Value::from_iter)
        ]
    })
}

/// Passes for an entity of any kind, and for one of the Service's.
fn plausible(world: &World) -> Map<String, Value> {
    let (base, cloud) = (plain().default_load_balancer_name(), world.cloud());
    let id = cloud.addresses.keys().nth(1);
    let item = json!({
        "id": id, "publicipid": id, "jobid": id, "jobstatus": 1, "name": format!("{base}-tcp-80"), "protocol": "tcp",
        "publicport": 80, "privateport": 30080, "startport": 80, "endport": 80, "state": "Allocated",
        "ipaddress": "198.18.0.2", "allocated": "2030-01-01T12:00:00+0000", "networkid": cloud.network,
        "nic": [{"networkid": cloud.network}], "service": [{"name": "Lb"}], "tags": [{"key": OWNER_TAG, "value": base}],
    });
    item.as_object().cloned().unwrap_or_default()
}

async fn reconcile(
    is_vpc: bool,
    (command, key): (&str, &str),
    damage: Vec<(String, Value)>,
    note: &str,
) -> Result<String> {
    let world = World::with(|cloud| {
        if is_vpc {
            cloud.use_vpc("custom");
        }
    })
    .await?;
    let mut item = plausible(&world);
    item.extend(damage);
    let body = if key.is_empty() { json!(item) } else { json!({key: [item]}) };
    world.traffic().fail(command, 3, Fault::Forged(json!({"response": body}).to_string().leak()));

    let mut web = plain();
    annotate(&mut web, "ccm.k8s.rs/cloudstack-acquiring-since", note);
    let mut said = Vec::new();
    for round in 0..6 {
        let report = match round {
            0..4 => world.provider.ensure_once(&mut web, &world.nodes).await,
            _ => world.provider.delete_once(&mut web).await,
        };
        said.extend(
            report
                .steps
                .into_iter()
                .map(|step| step.description)
                .chain(report.outcome.err().map(|error| error.to_string())),
        );
        tokio::time::advance(std::time::Duration::from_secs(6)).await;
    }
    Ok(said.concat())
}

proptest! {
    // Each case starts a simulator, so there are a tenth as many as usual.
    #![proptest_config(ProptestConfig { cases: sandbox::seeded().cases.div_ceil(10), ..sandbox::seeded() })]

    #[test]
    fn fuzz_a_reconcile_survives_any_response(
        is_vpc: bool,
        command in prop::sample::select(&COMMANDS[..]),
        damage in prop::collection::vec((FIELDS, values()), 0..3),
        note in r"|(9999|-009999|2030)-01-01T12:00:00Z|.{0,8}",
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build()?;
        let said = runtime.block_on(reconcile(is_vpc, command, damage, &note)).map_err(|error| TestCaseError::fail(error.to_string()))?;
        prop_assert!(!said.contains('\n'), "{said}");
    }
}
