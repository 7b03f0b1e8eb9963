//! Plans for primaries, secondaries and deletions.

use ccm_core::{ErrorKind, Step, StepAction};
use proptest::prelude::*;
use sandbox::objects::merged;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::*;
use crate::fixtures::parse;
use crate::load_balancer::annotations::{self, label};
use crate::load_balancer::booking::QUIET;
use crate::load_balancer::ownership::{name_under, orphan, owned_by};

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

/// How a Service is planned for. Nothing in Harvester has changed for `quiet_for`.
struct Planner {
    config: Config,
    mark: Mark,
    quiet_for: Duration,
    is_namespace_busy: bool,
}

impl Planner {
    fn new() -> Self {
        let mark = Mark { cluster_id: ID.into(), is_required: false, claim: Default::default() };
        Self { config: config(), mark, quiet_for: Duration::ZERO, is_namespace_busy: false }
    }

    fn context(&self) -> Context<'_> {
        let (start, Self { config, mark, .. }) = (Instant::now(), self);
        let now = start + self.quiet_for;
        let last_change = if self.is_namespace_busy { now } else { start };
        Context { config, mark, clock: Clock { now, last_change } }
    }
}

fn try_decide(observed: &Observed) -> Result<Decision> {
    ensure(observed, &Planner::new().context())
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

fn holder(service: Arc<Service>, balancer: impl Into<Option<Arc<Balancer>>>) -> Holder {
    Holder {
        service,
        balancers: Vec::from_iter(balancer.into()),
        secondaries: Vec::new(),
        ..Holder::default()
    }
}

fn alone(service: Arc<Service>, balancer: impl Into<Option<Arc<Balancer>>>) -> Observed {
    Observed {
        own: holder(service, balancer),
        primary: None,
        namesakes: Vec::new(),
        interface: None,
    }
}

fn sharing_web(secondary: Arc<Service>, siblings: &[Arc<Service>]) -> Observed {
    let primary =
        Holder { secondaries: siblings.to_vec(), ..holder(served(json!({})), balancer(json!({}))) };
    Observed { primary: Some(primary), ..alone(secondary, None) }
}

fn lines(decision: &Decision) -> Vec<String> {
    steps(decision, &service("web", &[])).into_iter().map(|step| step.description).collect()
}

fn steps(decision: &Decision, service: &Service) -> Vec<Step> {
    decision.writes.iter().map(|write| write.step(service)).collect()
}

fn decide(observed: &Observed) -> Decision {
    try_decide(observed).unwrap()
}

#[track_caller]
fn assert_settled(observed: &Observed) {
    let decision = decide(observed);
    assert_eq!((lines(&decision), decision.outcome), (Vec::new(), Ok(HANDED_OVER)));
}

#[track_caller]
fn assert_waits(decision: Decision, needle: &str) {
    assert_eq!(lines(&decision), [""; 0]);
    assert!(
        matches!(&decision.outcome, Ok(Outcome::Pending { why, .. }) if why.contains(needle)),
        "{decision:?}"
    );
}

#[track_caller]
fn assert_untouched(observed: &Observed, needle: &str) {
    let error = try_decide(observed).unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(needle), "{error}");
}

fn written(decision: &Decision) -> &Value {
    match &decision.writes[..] {
        [Write::Create { object, .. } | Write::Update { object, .. }] => object,
        other => panic!("not one write of a load balancer: {other:?}"),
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
        let steps = |balancer| {
            let decision = try_decide(&alone(service.clone(), balancer));
            decision.map_or(Vec::new(), |decision| decision.writes)
        };
        for step in steps(balancer(patch)) {
            let Write::Update { object, .. } = step else { panic!("it would {step:?}") };
            prop_assert!(steps(Arc::new(parse(object))).is_empty());
        }
    }

    #[test]
    fn fuzz_any_reference_that_leads_nowhere_is_refused(reference in "[a-z/.]{0,80}|.{0,200}") {
        let observed = alone(service("api", &[annotations(json!({PRIMARY: reference}))]), None);
        prop_assert_eq!(try_decide(&observed).unwrap_err().kind(), ErrorKind::Invalid);
    }
}
