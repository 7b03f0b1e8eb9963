use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::assignment::{Fate, assign};
use super::claim::{AddressClaim, Claimant, Order};
use super::mark::{AddressMark, Keep};
use super::name::{ADDRESS_NAME, KEEP_ADDRESS, Naming};
use super::observed::{Address, Link, Neighbour, PORT_CONFLICT};
use crate::object::Service;

type Named = (Arc<Service>, Naming);

/// A Service in `shop` with port 80. `name` and `keep` are left out if empty.
fn service(service_name: &str, name: &str, keep: &str) -> Named {
    let given = [(ADDRESS_NAME.name(), name), (KEEP_ADDRESS.name(), keep)];
    let annotations = Value::from_iter(given.into_iter().filter(|(_, value)| !value.is_empty()));
    let uid = format!("uid-{service_name}");
    let metadata =
        json!({"namespace": "shop", "name": service_name, "uid": uid, "annotations": annotations});
    let service =
        crate::testing::service(json!({"metadata": metadata, "spec": {"ports": [{"port": 80}]}}));
    let naming = Naming::of(&service, &KEEP_ADDRESS);
    (Arc::new(service), naming)
}

fn claim(claimant: Claimant, others: &[Named]) -> AddressClaim {
    let others = others.to_vec();
    let sharers = move |key: &str| {
        let names_it = |(it, _): &&Named| Naming::key(it, &KEEP_ADDRESS).as_deref() == Some(key);
        others.iter().filter(names_it).cloned().collect()
    };
    AddressClaim {
        found_it_kept: false,
        claimant,
        cluster_id: "c1".into(),
        cluster_name: String::new(),
        sharers: Arc::new(sharers),
    }
}

fn live((service, naming): Named, others: &[Named]) -> AddressClaim {
    claim(Claimant::Live(service, naming), others)
}

fn leaving((service, naming): Named, others: &[Named]) -> AddressClaim {
    claim(Claimant::Leaving(service, naming), others)
}

/// From `name service keep`, or nothing.
fn mark(text: &str) -> Option<AddressMark> {
    mark_of("c1", "shop", text)
}

fn mark_of(cluster: &str, namespace: &str, text: &str) -> Option<AddressMark> {
    let mut words = [cluster, namespace].into_iter().chain(text.split_whitespace());
    AddressMark::from_values(std::array::from_fn(|_| words.next()))
}

fn own(mark: Option<AddressMark>) -> Address {
    Address::new("192.0.2.1", Link::Own, mark)
}

fn other(link: Link, mark: Option<AddressMark>) -> Address {
    Address::new("192.0.2.2", link, mark)
}

fn neighbour(port: u16) -> Neighbour {
    Neighbour { name: "Service shop/b".into(), ports: port..=port, protocol: None }
}

#[test]
fn the_mark_follows_the_annotations_of_all_that_share_the_address() {
    let (sharer, keeper) = (|| vec![service("b", "pay", "")], || vec![service("b", "pay", "true")]);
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
        ("Pay!", "true", vec![], "pay a asked", "pay a asked", true),
        ("new", "", sharer(), "pay a no", "pay a no", true),
    ];
    for (name, keep, others, before, after, outlives) in rows {
        let (a, row) = (service("a", name, keep), format!("{name} {keep} on {before}"));
        let served = assign(&live(a.clone(), &others), &[own(mark(before))]);
        assert_eq!(served.mark, mark(after), "{row}");
        assert_eq!(served.notices.len(), usize::from(name == "new"), "{row}");
        let fate = if outlives { Fate::Stays(mark(after)) } else { Fate::Released };
        assert_eq!(assign(&leaving(a, &others), &[own(mark(after))]).fates, [fate], "{row}");
    }
}

#[test]
fn an_address_stays_kept_under_a_new_service_that_is_named_like_the_one_that_asked() {
    let claim = live(service("a", "pay", ""), &[]);
    let arrived = assign(&claim, &[other(Link::Named, mark("pay a asked"))]).mark;
    assert_eq!(assign(&claim, &[own(arrived)]).mark, mark("pay uid-a asked"));
}

#[test]
fn a_service_is_served_on_its_own_address_first_and_on_nobody_elses() {
    let (pay, elsewhere) = (|| mark("pay b no"), || mark_of("c1", "blog", "pay b no"));
    let anothers = || Address { is_anothers: true, ..other(Link::Remembered, None) };
    let requested = |mark| Address::new("192.0.2.3", Link::Requested, mark);
    #[rustfmt::skip]
    let rows = [
        // the addresses, the one that is chosen, whether the name is new, a part of the refusal
        (vec![], None, true, ""),
        (vec![other(Link::Named, pay())], Some(0), false, ""),
        (vec![other(Link::Named, pay()), own(None)], Some(1), false, ""),
        (vec![other(Link::Named, mark_of("c2", "shop", "pay b no"))], None, true, ""),
        (vec![other(Link::Remembered, None)], Some(0), true, ""),
        (vec![other(Link::Remembered, elsewhere())], None, true, ""),
        (vec![other(Link::Remembered, mark("mail b asked"))], None, true, ""),
        (vec![anothers()], None, true, ""),
        (vec![requested(pay())], Some(0), false, ""),
        (vec![requested(elsewhere())], Some(0), false, "another namespace"),
        (vec![requested(mark_of("c2", "shop", "pay b no"))], Some(0), false, "another cluster"),
        (vec![requested(None), other(Link::Named, pay())], Some(0), false, "only one of them"),
    ];
    for (addresses, chosen, gives_name, refusal) in rows {
        let it = assign(&live(service("a", "pay", ""), &[]), &addresses);
        assert_eq!((it.chosen, it.gives_name), (chosen, gives_name), "{addresses:?}");
        let refused: String = it.refusals.iter().map(ToString::to_string).collect();
        assert!(refused.contains(refusal) && refused.is_empty() == refusal.is_empty(), "{refused}");
    }
}

#[test]
fn an_address_that_cannot_have_the_name_is_kept_under_another() {
    let addresses = [own(None), other(Link::Named, mark("pay b no"))];
    let it = assign(&live(service("a", "pay", "true"), &[]), &addresses);
    assert_eq!((it.mark, it.notices[0].reason), (mark("uid-a a asked"), "AddressNameIgnored"));
}

#[test]
fn a_port_that_a_neighbour_has_is_refused_and_the_neighbour_keeps_the_address() {
    for (port, taken) in [(80, 1), (443, 0)] {
        let address = [Address { neighbours: vec![neighbour(port)], ..own(None) }];
        let it = assign(&live(service("a", "", ""), &[]), &address);
        assert_eq!((it.taken_ports.len(), it.refusals.len()), (taken, taken));
        assert!(it.refusals.iter().all(|refusal| refusal.has_reason(PORT_CONFLICT)));
        assert_eq!(
            assign(&leaving(service("a", "", ""), &[]), &address).fates,
            [Fate::Stays(None)]
        );
    }
}

#[test]
fn only_the_operator_releases_a_kept_address_and_only_the_one_that_was_named() {
    let (kept, theirs) = (mark("pay a asked"), mark_of("c2", "shop", "pay a asked"));
    let fates = |order| {
        let claim = claim(
            Claimant::Operator(order, Some(("192.0.2.1".into(), kept.clone().unwrap()))),
            &[],
        );
        assign(&claim, &[own(kept.clone()), other(Link::Named, kept.clone()), own(theirs.clone())])
            .fates
    };
    let stays = || Fate::Stays(kept.clone());
    assert_eq!(fates(Order::Delete), [stays(), stays(), Fate::Foreign]);
    assert_eq!(fates(Order::Release), [Fate::Released, stays(), Fate::Foreign]);
    let handed_over = fates(Order::HandOver(theirs.clone().unwrap().into()));
    assert_eq!(handed_over, [Fate::Stays(theirs.clone()), stays(), Fate::Foreign]);
}

#[test]
fn a_service_that_is_served_on_an_address_that_was_handed_over_does_not_take_it_back() {
    for theirs in [mark_of("c2", "shop", "a a asked"), mark_of("c1", "blog", "a a asked")] {
        let (a, address) = (service("a", "", "true"), [own(theirs.clone())]);
        let it = assign(&live(a.clone(), &[]), &address);
        assert_eq!((it.chosen, it.mark, it.notices.len()), (Some(0), theirs, 1));
        assert_eq!(assign(&leaving(a, &[]), &address).fates, [Fate::Foreign]);
    }
}

#[test]
fn the_clusters_name_goes_only_into_a_mark_that_is_written_anyway() {
    let claim = AddressClaim { cluster_name: "blue".into(), ..live(service("a", "", "true"), &[]) };
    for (before, name) in [("", "blue"), ("a a no", "blue"), ("a a asked", "")] {
        assert_eq!(assign(&claim, &[own(mark(before))]).mark.unwrap().cluster_name, name);
    }
}

fn keeps() -> impl Strategy<Value = &'static str> {
    select(&["", "true", "false"][..])
}

fn services(name: &'static str) -> impl Strategy<Value = Named> {
    (select(&["", "pay", "new"][..]), keeps()).prop_map(move |(it, keep)| service(name, it, keep))
}

fn addresses() -> impl Strategy<Value = Vec<Address>> {
    let owners = select(&[("c1", "shop"), ("c1", "shop"), ("c1", "blog"), ("c2", "shop")][..]);
    let texts = select(&["", "pay a no", "pay b asked", "a a asked", "new gone always"][..]);
    let links = select(&[Link::Own, Link::Requested, Link::Remembered, Link::Named][..]);
    let parts = (links, owners, texts, any::<[bool; 3]>());
    prop::collection::vec(parts, 0..4).prop_map(|all| {
        let numbered = all.into_iter().enumerate();
        let addresses =
            numbered.map(|(number, (link, (cluster, namespace), text, flags))| Address {
                is_borrowed: flags[0],
                is_anothers: flags[1],
                neighbours: Vec::from_iter(flags[2].then(|| neighbour(443))),
                ..Address::new(format!("192.0.2.{number}"), link, mark_of(cluster, namespace, text))
            });
        addresses.collect()
    })
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn sharers_agree_on_a_mark_that_keeps_the_address_if_any_asks(
        keeps in prop::collection::vec(keeps(), 1..4),
        before in select(&["", "pay s0 no", "pay s0 asked", "pay gone asked"][..]),
    ) {
        let sharer = |(index, keep): (usize, &&str)| service(&format!("s{index}"), "pay", keep);
        let services: Vec<_> = keeps.iter().enumerate().map(sharer).collect();
        let step = |present, it: &Named| assign(&live(it.clone(), &services), &[own(present)]).mark;
        let settled = services.iter().fold(mark(before), step);
        prop_assert!(services.iter().all(|it| step(settled.clone(), it) == settled));
        let settled = settled.unwrap();
        prop_assert!(settled.is_kept() || !keeps.contains(&"true"));
        prop_assert_eq!(AddressMark::from_values(settled.values().map(Some)), Some(settled));
    }

    #[test]
    fn a_deletion_releases_nothing_that_is_kept_shared_borrowed_or_anothers(
        a in services("a"), b in services("b"), addresses in addresses(),
    ) {
        let claim = leaving(a.clone(), std::slice::from_ref(&b));
        let fates = assign(&claim, &addresses).fates;
        prop_assert_eq!(fates.len(), addresses.len());
        for (address, fate) in addresses.iter().zip(fates) {
            let (mark, is_own) = (address.mark.as_ref(), address.link == Link::Own);
            let is_foreign = mark.map_or(address.is_anothers, |it| it.cluster_id != "c1" || it.namespace != "shop");
            prop_assert_eq!(fate == Fate::Foreign, is_foreign);
            if fate == Fate::Released {
                prop_assert!(address.neighbours.is_empty() && !(is_own && address.is_borrowed));
                prop_assert!(!is_own || a.1.keep != Some(true));
                prop_assert!(mark.map_or(is_own, |it| Some(&it.name) != b.1.name.as_ref()));
                let is_cleared = is_own && a.1.keep == Some(false);
                prop_assert!(mark.is_none_or(|it| it.keep == Keep::No || (it.keep == Keep::Asked && is_cleared)));
            } else if let (Fate::Stays(after), false) = (fate, is_own) {
                prop_assert_eq!(after.as_ref(), mark);
            }
        }
    }

    #[test]
    fn serving_gives_no_name_a_second_address_and_takes_no_foreign_one(
        a in services("a"), b in services("b"), addresses in addresses(),
    ) {
        let claim = live(a, &[b]);
        let it = assign(&claim, &addresses);
        prop_assert_eq!(it.is_served, addresses.iter().any(|it| it.link == Link::Own));
        let Some(chosen) = it.chosen.map(|position| &addresses[position]) else {
            prop_assert!(!addresses.iter().flat_map(|it| &it.mark).any(|it| claim.is_for(it)));
            return Ok(());
        };
        if it.gives_name {
            let key = it.mark.as_ref().unwrap().key();
            prop_assert!(!addresses.iter().flat_map(|it| &it.mark).any(|it| claim.owns(it) && it.key() == key));
        }
        if chosen.mark.as_ref().is_some_and(|mark| !claim.owns(mark)) {
            prop_assert!((it.is_served || !it.refusals.is_empty()) && it.mark == chosen.mark);
        }
    }
}
