use proptest::prelude::*;
use sandbox::objects::merged;
use serde_json::{Value, json};

use super::*;
use crate::client::{Fence, KubeOptions};
use crate::testing::service;
use crate::{Cluster, Kube, Metrics};

/// `name` and `keep` are left out if empty.
fn naming(service_name: &str, name: &str, keep: &str, patch: Value) -> Service {
    let given = [(ADDRESS_NAME.name(), name), (KEEP_ADDRESS.name(), keep)];
    let annotations = Value::from_iter(given.into_iter().filter(|(_, value)| !value.is_empty()));
    let uid = format!("uid-{service_name}");
    let metadata =
        json!({"namespace": "shop", "name": service_name, "uid": uid, "annotations": annotations});
    let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
    service(merged(json!({"metadata": metadata, "spec": spec}), patch))
}

fn plain(service_name: &str, name: &str, keep: &str) -> Service {
    naming(service_name, name, keep, json!({}))
}

fn claim(own: &Service, others: &[Service], purpose: Purpose) -> AddressClaim {
    let options = KubeOptions::new(&Metrics::default(), &Fence::default());
    let runtime = crate::app::runtime::build().unwrap();
    let _inside = runtime.enter();
    let classes = ClassFilter { class: None, takes_classless: true };
    let cluster = Cluster::new(Kube::unavailable(Error::transient(""), options), classes.clone());
    cluster.services().fill(others.iter().chain([own]).cloned().map(Arc::new));
    AddressClaim::new(own, &KEEP_ADDRESS, "c1", purpose, Some((cluster.named_addresses, classes)))
}

/// From `name service keep`, or nothing.
fn mark(text: &str) -> Option<AddressMark> {
    let mut words = ["c1", "shop"].into_iter().chain(text.split_whitespace());
    AddressMark::from_values(std::array::from_fn(|_| words.next()))
}

#[test]
fn the_mark_follows_the_annotations_of_all_that_share_the_address() {
    let (sharer, keeper) = (|| vec![plain("b", "pay", "")], || vec![plain("b", "pay", "true")]);
    #[rustfmt::skip]
    let rows = [
        // name, keep, the others, the mark before, the mark after, whether it outlives `a`
        ("", "", vec![], "", "", false),
        ("", "true", vec![], "", "a a asked", true),
        ("", "ture", vec![], "", "a a asked", true),
        ("pay", "", vec![], "", "pay a no", false),
        ("pay", "", sharer(), "pay b no", "pay b no", true),
        ("pay", "", keeper(), "pay a no", "pay b asked", true),
        ("pay", "false", keeper(), "pay b asked", "pay b asked", true),
        ("pay", "", vec![], "pay gone asked", "pay gone asked", true),
        ("pay", "false", vec![], "pay gone asked", "pay gone no", false),
        ("pay", "", vec![], "pay a asked", "pay a no", false),
        ("", "", vec![], "a a asked", "a a no", false),
        ("pay", "false", vec![], "pay a always", "pay a always", true),
        ("pay", "true", vec![], "a a asked", "pay a asked", true),
        ("new", "", sharer(), "pay a no", "pay a no", true),
    ];
    for (name, keep, others, before, after, outlives) in rows {
        let claim = claim(&plain("a", name, keep), &others, Purpose::Service);
        let (wanted, warning) = claim.mark(mark(before).as_ref(), false, false);
        assert_eq!(wanted, mark(after), "{name} {keep} on {before}");
        assert_eq!(
            wanted.is_some_and(|it| claim.outlives(&it)),
            outlives,
            "{name} {keep} on {before}"
        );
        assert_eq!(warning.is_some(), name == "new");
    }
}

#[test]
fn an_address_that_cannot_have_the_name_is_kept_under_another() {
    let (wanted, warning) =
        claim(&plain("a", "pay", "true"), &[], Purpose::Service).mark(None, false, true);
    assert!(wanted == mark("uid-a a asked") && warning.is_some(), "{wanted:?}");
}

#[test]
fn only_the_operator_ends_a_keeping_whose_service_is_gone() {
    let after = |purpose| {
        claim(&plain("a", "pay", ""), &[], purpose)
            .mark(mark("pay a asked").as_ref(), false, false)
            .0
    };
    assert_eq!(after(Purpose::Orphan), mark("pay a asked"));
    assert_eq!(after(Purpose::Release), mark("pay a no"));
    assert_eq!(
        after(Purpose::HandOver("c2".into())).unwrap().values(),
        ["c2", "shop", "pay", "a", "asked"]
    );
}

#[test]
fn another_namespace_or_cluster_may_not_take_it() {
    let elsewhere = naming("a", "pay", "", json!({"metadata": {"namespace": "blog"}}));
    let (ours, stranger) = (mark("pay a asked").unwrap(), claim(&elsewhere, &[], Purpose::Service));
    assert!(!stranger.is_for(&ours) && stranger.check_may_take("192.0.2.1", Some(&ours)).is_err());
    let owner = claim(&plain("b", "pay", ""), &[], Purpose::Service);
    assert!(owner.is_for(&ours) && owner.check_may_take("192.0.2.1", Some(&ours)).is_ok());
    assert!(!owner.is_for(&AddressMark { cluster_id: "c2".into(), ..ours }));
}

#[test]
fn a_served_service_comes_first_for_the_address_and_its_ports() {
    let served = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
    let (new, old) = (plain("a", "pay", ""), naming("z", "pay", "", served));
    let second = claim(&new, std::slice::from_ref(&old), Purpose::Service);
    assert!(second.wait_for_acquirer().is_some() && second.check_ports().is_err());
    let first = claim(&old, &[new], Purpose::Service);
    assert!(first.wait_for_acquirer().is_none() && first.check_ports().is_ok());
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn sharers_agree_on_a_mark_that_keeps_the_address_if_any_asks(
        wishes in prop::collection::vec(prop::sample::select(&["", "true", "false"][..]), 1..4),
        before in prop::sample::select(&["", "pay s0 no", "pay s0 asked", "pay gone asked"][..]),
    ) {
        let sharer = |(index, keep): (usize, &&str)| plain(&format!("s{index}"), "pay", keep);
        let services: Vec<_> = wishes.iter().enumerate().map(sharer).collect();
        let claims: Vec<_> = services.iter().map(|it| claim(it, &services, Purpose::Service)).collect();
        let step = |present: Option<AddressMark>, claim: &AddressClaim| claim.mark(present.as_ref(), false, false).0;
        let settled = claims.iter().fold(mark(before), step);
        prop_assert!(claims.iter().all(|claim| step(settled.clone(), claim) == settled));
        let settled = settled.unwrap();
        prop_assert!(settled.is_kept() || !wishes.contains(&"true"));
        prop_assert_eq!(AddressMark::from_values(settled.values().map(Some)), Some(settled));
    }
}
