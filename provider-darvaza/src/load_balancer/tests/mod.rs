//! The rules for addresses, with the tests playing the API server and the service controller.

mod pools;
mod takeover;

use std::collections::BTreeMap;
use std::net::IpAddr;

use ccm_core::testing::{self, Harness};
use ccm_core::{Effect, Ingress, Service, StepAction};
use proptest::prelude::*;
use sandbox::objects::merged;
use serde_json::{Value, json};

use super::annotations::KUBE_VIP_ADDRESSES;
use super::*;
use crate::config::Config;
use crate::tests::{block_on, connect};

const POOLS: &str = "pools:
  - {name: lan, addresses: [192.0.2.1-192.0.2.3, '2001:db8::/64']}
  - {name: shop, addresses: [198.51.100.1], namespaces: [shop]}";
const OTHER_POOLS: &str = "pools: [{name: moved, addresses: [192.0.2.3-192.0.2.6]}]";

struct Site {
    harness: Harness,
    services: BTreeMap<String, Service>,
    nodes: Vec<Arc<ccm_core::Node>>,
    version: u32,
}

impl Site {
    async fn new(config: &str) -> Self {
        Self {
            harness: connect(config).await,
            services: BTreeMap::new(),
            nodes: Vec::new(),
            version: 0,
        }
    }

    async fn restart(&mut self, config: &str) {
        self.harness = connect(config).await;
        self.publish();
    }

    fn publish(&self) {
        self.harness.set_cluster(&self.nodes, &self.services.values().cloned().collect::<Vec<_>>());
    }

    fn add(&mut self, name: &str, patch: Value) {
        let uid = format!("uid-{}", self.version);
        let base = json!({"metadata": {"name": name, "namespace": "default", "uid": uid}, "spec": {"type": "LoadBalancer"}});
        self.store(testing::service(merged(base, patch)));
    }

    fn store(&mut self, mut service: Service) {
        self.version += 1;
        service.metadata.resource_version = self.version.to_string();
        self.services.insert(service.metadata.name.clone(), service);
        self.publish();
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Service)) {
        let mut service = self.services[name].clone();
        edit(&mut service);
        self.store(service);
    }

    fn remove(&mut self, name: &str) {
        self.services.remove(name);
        self.publish();
    }

    /// Plans and applies, and returns the Service as it would be written.
    async fn attempt(&self, name: &str) -> Result<Service> {
        let mut service = self.services[name].clone();
        self.harness.ensure_once(&mut service, &[]).await.outcome.map(|_| service)
    }

    /// The Service's addresses, or why it got none.
    async fn ensure(&mut self, name: &str) -> String {
        match self.attempt(name).await {
            Ok(service) => self.store(service),
            Err(error) => return error.to_string(),
        }
        self.services[name].ingress().iter().map(Ingress::to_string).collect::<Vec<_>>().join(",")
    }

    async fn serve(&mut self, name: &str, patch: Value) -> String {
        self.add(name, patch);
        self.ensure(name).await
    }

    async fn plan(&self, name: &str) -> Vec<String> {
        self.harness.plan(&self.services[name], &[]).await.unwrap()
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        KUBE_VIP_ADDRESSES.get(&self.services[name].metadata)
    }
}

fn asking(address: &str) -> Value {
    json!({"spec": {"loadBalancerIP": address}})
}

fn annotated(addresses: &str) -> Value {
    with(KUBE_VIP_ADDRESSES.name(), addresses)
}

fn with(annotation: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {annotation: value}}})
}

fn dual_stack(policy: &str) -> Value {
    json!({"spec": {"ipFamilies": ["IPv4", "IPv6"], "ipFamilyPolicy": policy}})
}

#[track_caller]
fn assert_says(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is missing from: {text}");
}

#[tokio::test]
async fn a_full_pool_is_named_and_a_freed_address_is_given_again() {
    let mut site = Site::new(POOLS).await;
    site.add("a", json!({}));
    assert_eq!(site.plan("a").await, [r#"assign an IPv4 address from pool "lan""#]);
    for (name, address) in [("a", "192.0.2.1"), ("b", "192.0.2.2"), ("c", "192.0.2.3")] {
        assert_eq!(site.serve(name, json!({})).await, address);
        assert!(site.annotation(name) == Some(address) && site.plan(name).await.is_empty());
    }
    assert_says(&site.serve("d", json!({})).await, r#"pool "lan" is full"#);
    site.remove("b");
    assert_eq!(site.ensure("d").await, "192.0.2.2");
}

#[tokio::test]
async fn a_namespace_with_a_pool_of_its_own_uses_no_other() {
    let mut site = Site::new(POOLS).await;
    let in_shop = |patch| merged(json!({"metadata": {"namespace": "shop"}}), patch);
    assert_says(
        &site.serve("outsider", asking("198.51.100.1")).await,
        "in no pool of namespace default",
    );
    site.remove("outsider");
    assert_eq!(site.serve("a", in_shop(dual_stack("PreferDualStack"))).await, "198.51.100.1");
    assert_says(&site.serve("b", in_shop(json!({}))).await, r#"pool "shop" is full"#);
    site.edit("a", |service| service.spec.ip_family_policy = "RequireDualStack".into());
    assert_says(&site.ensure("a").await, "no pool has IPv6 addresses for namespace shop");
}

#[tokio::test]
async fn addresses_follow_the_ip_families() {
    let mut site = Site::new(POOLS).await;
    assert_eq!(site.serve("six", json!({"spec": {"ipFamilies": ["IPv6"]}})).await, "2001:db8::1");
    assert_eq!(site.serve("both", dual_stack("RequireDualStack")).await, "192.0.2.1,2001:db8::2");
    site.edit("both", |service| service.spec.ip_families.truncate(1));
    assert_eq!(site.plan("both").await, ["release 2001:db8::2"]);
    assert_eq!(site.ensure("both").await, "192.0.2.1");
    assert_eq!(site.annotation("both"), Some("192.0.2.1"));
    assert_says(&site.serve("wrong", asking("2001:db8::9")).await, "spec.ipFamilies has no IPv6");
}

#[tokio::test]
async fn a_requested_address_is_granted_if_it_is_free_and_in_a_pool() {
    let mut site = Site::new(POOLS).await;
    site.add("early", asking("192.0.2.1"));
    assert_eq!(
        site.serve("any", json!({})).await,
        "192.0.2.2",
        "an address that is asked for is passed over"
    );
    assert_eq!(site.ensure("early").await, "192.0.2.1");
    assert_says(&site.serve("copy", annotated("192.0.2.2")).await, "in use by Service default/any");
    assert_says(&site.serve("far", annotated("203.0.113.1")).await, "in no pool");
    assert_says(
        &site.serve("typo", asking("192.0.2")).await,
        "spec.loadBalancerIP is not an IP address",
    );
    assert_says(&site.serve("two", annotated("192.0.2.8,192.0.2.9")).await, "one of each family");

    site.edit("early", |service| service.spec.load_balancer_ip = "192.0.2.3".into());
    assert_eq!(site.plan("early").await, ["assign 192.0.2.3 and release 192.0.2.1"]);
    assert_eq!(site.ensure("early").await, "192.0.2.3");
    assert_eq!(site.serve("next", json!({})).await, "192.0.2.1");
}

#[tokio::test]
async fn an_address_outlives_its_pool_and_the_loss_of_either_record() {
    let mut site = Site::new(POOLS).await;
    site.serve("a", json!({})).await;
    site.restart(OTHER_POOLS).await;
    assert!(site.plan("a").await.is_empty());
    site.edit("a", |service| service.status.load_balancer.ingress.clear());
    assert_eq!(site.ensure("a").await, "192.0.2.1");
    site.edit("a", |service| service.metadata.annotations.clear());
    site.restart(OTHER_POOLS).await;
    assert_eq!(site.plan("a").await, ["have kube-vip announce 192.0.2.1"]);
}

#[tokio::test]
async fn no_change_of_a_pool_touches_a_served_service() {
    let mut site = Site::new(POOLS).await;
    for (name, patch) in [("drawn", dual_stack("RequireDualStack")), ("asked", asking("192.0.2.2"))]
    {
        site.serve(name, patch).await;
    }
    for pools in [
        "pools: [{name: lan, addresses: [192.0.2.3]}]",
        "pools: [{name: lan, addresses: ['2001:db8:9::/64']}]",
        "pools: [{name: lan, addresses: [192.0.2.0/24], namespaces: [shop]}]",
        "pools: [{name: own, addresses: [10.0.0.0/24], namespaces: [default]}]",
    ] {
        site.restart(pools).await;
        for (name, service) in &site.services {
            assert_eq!(site.attempt(name).await.as_ref(), Ok(service), "{pools}");
        }
    }
}

#[tokio::test]
async fn a_step_is_disruptive_only_if_the_status_loses_an_address() {
    use StepAction::{Create, Update};
    let mut site = Site::new(POOLS).await;
    site.add("a", json!({}));
    type Edit = fn(&mut Service);
    let edits: [(Edit, &[_]); 4] = [
        (|_| (), &[(Create, "address IPv4", false)]),
        (|it| it.metadata.annotations.clear(), &[(Update, "address 192.0.2.1", false)]),
        (
            |it| it.spec.ip_families = vec!["IPv4".into(), "IPv6".into()],
            &[(Create, "address IPv6", false)],
        ),
        (
            |it| it.spec.load_balancer_ip = "192.0.2.3".into(),
            &[(Create, "address 192.0.2.3", true)],
        ),
    ];
    for (edit, expected) in edits {
        site.edit("a", edit);
        let steps = site.harness.plan_steps(&site.services["a"], &[]).await.unwrap();
        let fields = steps.iter().map(|step| (step.action, &*step.resource, step.is_disruptive));
        assert_eq!(fields.collect::<Vec<_>>(), expected);
        site.ensure("a").await;
    }
}

#[tokio::test]
async fn what_kube_vip_and_other_controllers_wrote_is_respected() {
    let mut site = Site::new(POOLS).await;
    let ingress = json!([{"ip": "2001:db8::7", "ports": [{"port": 80}]}, {"ip": "192.0.2.1", "ports": [{"port": 80}]}]);
    let written = merged(
        annotated("2001:DB8::7, 192.0.2.1"),
        json!({"status": {"loadBalancer": {"ingress": ingress}}}),
    );
    site.add("old", merged(dual_stack("RequireDualStack"), written));
    let (mut after, before) = (site.attempt("old").await.unwrap(), &site.services["old"]);
    after.metadata.annotations.remove(annotations::HANDLED_REQUEST.name());
    after.metadata.annotations.remove(annotations::ASSIGNED.name());
    assert_eq!(after, *before);
    let status = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.2"}]}});
    site.add("metallb", json!({"spec": {"loadBalancerClass": "other"}, "status": status}));
    assert_eq!(site.serve("new", json!({})).await, "192.0.2.3");
}

#[tokio::test]
async fn a_service_that_changes_its_type_gives_its_address_back() {
    let mut site = Site::new(POOLS).await;
    site.serve("a", json!({})).await;
    site.edit("a", |service| service.spec.kind = "ClusterIP".into());
    let mut service = site.services["a"].clone();
    assert_eq!(site.harness.delete(&mut service).await.descriptions(), ["release 192.0.2.1"]);
    site.store(service);
    assert_eq!(site.serve("b", json!({})).await, "192.0.2.1");

    // Of an annotation that the user began, only the part that we added goes.
    site.serve("both", merged(dual_stack("RequireDualStack"), annotated("192.0.2.3"))).await;
    site.add("odd", annotated("a\nb"));
    for (name, left) in [("both", "192.0.2.3"), ("odd", "a\nb")] {
        let mut service = site.services[name].clone();
        site.harness.delete(&mut service).await.outcome.unwrap();
        assert_eq!(Vec::from_iter(service.metadata.annotations.values()), [left]);
    }
}

#[test]
fn a_plan_that_gives_a_first_or_another_address_says_why() {
    use Effect::{Acquires, Moves, Other};
    let pools = Config::parse(POOLS).unwrap().pools;
    let (at, named) = (json!([{"ip": "192.0.2.1"}]), json!([{"hostname": "lb.example.test"}]));
    for (ingress, patch, expected) in [
        (&json!([]), json!({}), Acquires),
        (&json!([]), asking("192.0.2.2"), Moves),
        (&at, json!({}), Other),
        (&at, dual_stack("RequireDualStack"), Other),
        (&at, asking("192.0.2.2"), Moves),
        (&at, annotated("192.0.2.2"), Moves),
        (&at, json!({"spec": {"ipFamilies": ["IPv6"]}}), Acquires),
        (&named, json!({}), Acquires),
    ] {
        let base = json!({"metadata": {"name": "a", "annotations": {annotations::HANDLED_REQUEST.name(): "IPv4;"}}, "status": {"loadBalancer": {"ingress": ingress}}});
        let service = testing::service(merged(base, patch.clone()));
        let (mut index, kept) = Default::default();
        let mut site = site::Site {
            service: &service,
            name: None,
            sharers: Vec::new(),
            key_sharers: Vec::new(),
            pools: &pools,
            index: &mut index,
            kept: &kept,
            node_at: &|_| None,
        };
        let desired = desired::choose(&mut site).unwrap();
        assert_eq!(plan::effect(&service, &desired), expected, "{ingress} {patch}");
    }
}

#[derive(Clone, Copy, Debug)]
enum Move {
    Create {
        asks: Option<u8>,
    },
    Delete,
    Ensure,
    /// The address is handed out, but its writes have not landed yet.
    EnsureSlowly,
    Land,
    /// The annotation is written, and then the process dies.
    Crash,
    EditPools,
}

fn moves() -> impl Strategy<Value = Vec<(Move, String)>> {
    let create = proptest::option::weighted(0.3, 1..5u8).prop_map(|asks| Move::Create { asks });
    let others = [
        Move::Delete,
        Move::Ensure,
        Move::Ensure,
        Move::EnsureSlowly,
        Move::Land,
        Move::Crash,
        Move::EditPools,
    ];
    let any = prop_oneof![1 => create, 3 => proptest::sample::select(others.to_vec())];
    proptest::collection::vec((any, "[a-e]"), 0..80)
}

async fn play(moves: Vec<(Move, String)>) {
    let (mut site, mut configs) = (Site::new(POOLS).await, [POOLS, OTHER_POOLS]);
    let (mut in_flight, mut first_given) = (BTreeMap::new(), BTreeMap::new());
    for (step, name) in moves {
        match (step, site.services.contains_key(&name)) {
            (Move::Create { asks }, false) => {
                site.add(&name, asks.map_or(json!({}), |n| asking(&format!("192.0.2.{n}"))))
            }
            (Move::Create { .. }, true) | (_, false) => {}
            (Move::Delete, _) => {
                in_flight.remove(&name);
                site.remove(&name);
            }
            (Move::Ensure, _) => drop(site.ensure(&name).await),
            (Move::EnsureSlowly, _) => {
                in_flight.extend(site.attempt(&name).await.ok().map(|service| (name, service)))
            }
            (Move::Land, _) => {
                in_flight.remove(&name).into_iter().for_each(|service| site.store(service))
            }
            (Move::Crash | Move::EditPools, _) => {
                if let (Move::Crash, Ok(written)) = (step, site.attempt(&name).await) {
                    site.edit(&name, |service| {
                        service.metadata.annotations = written.metadata.annotations
                    });
                } else {
                    configs.reverse();
                }
                in_flight.clear();
                site.restart(configs[0]).await;
            }
        }
        let mut owners = BTreeMap::new();
        for (name, service) in &site.services {
            let Some(address) = site.annotation(name) else { continue };
            assert_eq!(owners.insert(address, name), None, "{address} was also given to {name}");
            assert_eq!(
                first_given.entry(service.metadata.uid.clone()).or_insert(address.to_owned()),
                address
            );
        }
    }
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn no_address_is_given_twice_or_changes(moves in moves()) {
        block_on(play(moves));
    }

    #[test]
    fn fuzz_requested_addresses(text in r"(192\.0\.2\.[0-4]|::|[ ,.:/%\n]|.){0,4}") {
        for request in [asking(&text), annotated(&text)] {
            let outcome = block_on(async { Site::new(POOLS).await.serve("a", request).await });
            let granted = outcome.parse::<IpAddr>().is_ok();
            prop_assert!(!outcome.contains('\n'), "{outcome}");
            prop_assert!(!granted || ["192.0.2.1", "192.0.2.2", "192.0.2.3"].contains(&outcome.as_str()), "{outcome}");
        }
    }
}
