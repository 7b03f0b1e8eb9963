//! Plans for primaries, secondaries and deletions.

use ccm_core::{AddressMark, ErrorKind, Step, StepAction};
use proptest::prelude::*;
use sandbox::objects::merged;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::*;
use crate::config::Config;
use crate::fixtures::parse;
use crate::load_balancer::annotations::{self, label};
use crate::load_balancer::booking::QUIET;
use crate::load_balancer::ownership::{name_mark, name_under, orphan, owned_by};
use crate::load_balancer::sharing::Primary;

const IP: &str = "192.0.2.50";
const NAME: &str = "guest-default-web-4a4411bc";
const IPAM: &str = annotations::IPAM.name();
const NETWORK: &str = annotations::NETWORK.name();
const PRIMARY: &str = annotations::PRIMARY.name();
const VIP: &str = annotations::VIP.name();
const INTERFACE: &str = annotations::INTERFACE.name();
const ID: &str = "c1a55e00";
const DELETED_AT: &str = "2026-01-01T00:00:00Z";

fn config() -> Config {
    Config { cluster_name: "guest".into(), ..Config::default() }
}

/// A Service, and what was observed for it.
#[derive(Clone)]
struct Case {
    service: Arc<Service>,
    observed: Observed,
}

/// How a Service is planned for. Nothing in Harvester has changed for `quiet_for`.
struct Setting {
    config: Config,
    marks_existing: bool,
    quiet_for: Duration,
    is_namespace_busy: bool,
}

impl Setting {
    fn new() -> Self {
        Self {
            config: config(),
            marks_existing: false,
            quiet_for: Duration::ZERO,
            is_namespace_busy: false,
        }
    }

    fn clock(&self) -> Clock {
        let start = Instant::now();
        let now = start + self.quiet_for;
        Clock { now, last_change: if self.is_namespace_busy { now } else { start } }
    }

    /// Plans as the core would have it for addresses with no name: the first is used, and all go.
    fn plan(&self, case: &Case, plan: impl FnOnce(Planner<'_>) -> Result<Plan>) -> Result<Plan> {
        let (observed, mut assignment) = (&case.observed, Assignment::default());
        assignment.chosen = observed.balancers.first().map(|_| 0);
        let fate = |(_, it): &(_, Address)| {
            it.mark.clone().map_or(Fate::Released, |it| Fate::Stays(Some(it)))
        };
        assignment.fates = observed.balancers.iter().map(fate).collect();
        let owner =
            Owner { config: &self.config, cluster_id: ID, marks_existing: self.marks_existing };
        plan(Planner {
            owner,
            observed,
            assignment: &assignment,
            is_named: false,
            clock: self.clock(),
        })
    }

    fn serve(&self, case: &Case) -> Result<Plan> {
        self.plan(case, |planner| planner.serve(&case.service))
    }

    fn delete(&self, case: &Case) -> Result<Plan> {
        self.plan(case, |planner| planner.delete(Some(&case.service)))
    }
}

fn try_decide(case: &Case) -> Result<Plan> {
    Setting::new().serve(case)
}

fn marked(id: &str) -> Value {
    json!({"metadata": {"labels": {label::CLUSTER_ID: id}}})
}

fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

fn ingress(ip: &str) -> Value {
    json!({"status": {"loadBalancer": {"ingress": [{"ip": ip}]}}})
}

/// A new Service with port 80.
fn service(name: &str, patches: &[Value]) -> Arc<Service> {
    let base = json!({
        "metadata": {"namespace": "default", "name": name, "uid": "1"},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 80, "protocol": "TCP"}]},
    });
    Arc::new(parse(patches.iter().cloned().fold(base, merged)))
}

/// `web` once it has its address.
fn served(patch: Value) -> Arc<Service> {
    service("web", &[annotations(json!({VIP: IP})), ingress(IP), patch])
}

/// A Service on port 443 that asks for the address of `web`.
fn secondary(name: &str, patch: Value) -> Arc<Service> {
    service(
        name,
        &[
            annotations(json!({PRIMARY: "default/web"})),
            json!({"spec": {"ports": [{"port": 443}]}}),
            patch,
        ],
    )
}

fn attached() -> Value {
    json!({"metadata": {"annotations": {VIP: IP}, "labels": {PRIMARY: "default.web"}}})
}

/// The load balancer of `web` as the Go controller and Harvester leave it.
fn balancer(patch: Value) -> Arc<Balancer> {
    let settled = json!({
        "metadata": {
            "name": NAME,
            "finalizers": ["wrangler.cattle.io/harvester-lb-controller"],
            "labels": {
                "cloudprovider.harvesterhci.io/cluster": "guest",
                "cloudprovider.harvesterhci.io/serviceNamespace": "default",
                "cloudprovider.harvesterhci.io/serviceName": "web",
            },
            "annotations": {
                "cloudprovider.harvesterhci.io/lb-network": "",
                "loadbalancer.harvesterhci.io/cluster": "guest",
                "loadbalancer.harvesterhci.io/namespace": "tenant",
                "loadbalancer.harvesterhci.io/network": "default/vlan1",
                "loadbalancer.harvesterhci.io/project": "c-1/p-1",
            },
        },
        "spec": {"workloadType": "cluster", "ipam": "pool"},
        "status": {"address": IP, "allocatedAddress": {"ip": IP, "ipPool": "pool"}},
    });
    Arc::new(parse(merged(settled, patch)))
}

fn refused(message: &str) -> Arc<Balancer> {
    let conditions = json!([{"type": "Ready", "status": "False", "message": message}]);
    balancer(
        json!({"status": {"address": null, "allocatedAddress": null, "conditions": conditions}}),
    )
}

fn owning(service: Arc<Service>, balancers: impl IntoIterator<Item = Arc<Balancer>>) -> Case {
    let own =
        |it: Arc<Balancer>| (it.clone(), Address::new(&it.allocated_ip, Link::Own, name_mark(&it)));
    let balancers = balancers.into_iter().map(own).collect();
    Case { service, observed: Observed { balancers, ..Observed::default() } }
}

fn alone(service: Arc<Service>, balancer: impl Into<Option<Arc<Balancer>>>) -> Case {
    owning(service, balancer.into())
}

fn sharing_web(secondary: Arc<Service>, siblings: &[Arc<Service>]) -> Case {
    let (service, balancer) = (served(json!({})), Some(balancer(json!({}))));
    let mut case = alone(secondary, None);
    case.observed.primary =
        Some(Primary { service, balancer, secondaries: siblings.to_vec(), sharers: Vec::new() });
    case
}

fn lines(plan: &Plan) -> Vec<String> {
    plan.steps().map(|step| step.description.clone()).collect()
}

fn operations(plan: &Plan) -> Vec<&Operation> {
    plan.writes().map(|write| &write.operation).collect()
}

fn decide(case: &Case) -> Plan {
    try_decide(case).unwrap()
}

#[track_caller]
fn assert_settled(case: &Case) {
    let plan = decide(case);
    assert!(operations(&plan).is_empty(), "{plan:?}");
    assert_eq!((plan.outcome(), plan.refusal()), (&HANDED_OVER, None));
}

#[track_caller]
fn assert_waits(plan: Plan, needle: &str) {
    assert!(operations(&plan).is_empty(), "{plan:?}");
    assert!(
        matches!(plan.outcome(), Outcome::Pending { why, .. } if why.contains(needle)),
        "{plan:?}"
    );
}

#[track_caller]
fn assert_untouched(case: &Case, needle: &str) {
    let error = try_decide(case)
        .map_or_else(Some, |plan| plan.refusal().filter(|_| operations(&plan).is_empty()));
    let error = error.expect("a refusal, and no write");
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(needle), "{error}");
}

fn written(plan: &Plan) -> &Value {
    match operations(plan)[..] {
        [Operation::Create { object, .. } | Operation::Update { object, .. }] => object,
        _ => panic!("not one write of a load balancer: {plan:?}"),
    }
}

mod deletion;
mod fuzz;
mod ownership;
mod primary;
mod secondary;

fn any_json() -> impl Strategy<Value = Value> {
    prop::sample::select(vec![
        json!(null),
        json!(7),
        json!("pool"),
        json!([]),
        json!([1]),
        json!({}),
        json!({"ip": IP}),
    ])
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    /// Whatever the annotations and Harvester's response hold, a primary never loses its load balancer,
    /// and one update is enough.
    #[test]
    fn fuzz_a_primary_keeps_its_load_balancer_and_converges(
        ipam in "pool|dhcp|.{0,3}",
        network in "|default/vlan1|.{0,3}",
        fields in [any_json(), any_json(), any_json(), any_json()],
        spoils_all in any::<bool>(),
    ) {
        let [spec_ipam, address, allocated, conditions] = fields;
        let patch = if spoils_all {
            let metadata = json!({"labels": null, "annotations": null});
            json!({"metadata": metadata, "spec": spec_ipam, "status": address})
        } else {
            let status =
                json!({"address": address, "allocatedAddress": allocated, "conditions": conditions});
            json!({"spec": {"ipam": spec_ipam}, "status": status})
        };
        let service = served(annotations(json!({IPAM: ipam, NETWORK: network})));
        let plan = |balancer| decide(&alone(service.clone(), balancer));
        for operation in operations(&plan(balancer(patch))) {
            let Operation::Update { object, .. } = operation else { panic!("it would {operation:?}") };
            prop_assert!(operations(&plan(Arc::new(parse(object.clone())))).is_empty());
        }
    }

    #[test]
    fn fuzz_any_reference_that_leads_nowhere_is_refused(reference in "[a-z/.]{0,80}|.{0,200}") {
        let observed = alone(service("api", &[annotations(json!({PRIMARY: reference}))]), None);
        prop_assert_eq!(try_decide(&observed).unwrap_err().kind(), ErrorKind::Invalid);
    }
}
