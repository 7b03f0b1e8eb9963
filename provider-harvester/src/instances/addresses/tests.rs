//! The address rules, with the corner cases that the Go controller's tests pin down.

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::fixtures::{parse, vmi};

const A: &str = "192.168.0.10";
const B: &str = "192.168.0.11";
/// A Service has this one.
const SERVICES: &str = "192.168.0.200";
const V6: &str = "fd00::5";

#[derive(Default)]
struct Case {
    node: Node,
    config: Config,
}

impl Case {
    fn new() -> Self {
        Self { node: parse(json!({"metadata": {"name": "node"}})), ..Self::default() }
    }

    fn annotated(mut self, key: &str, value: &str) -> Self {
        self.node.metadata.annotations.insert(key.into(), value.into());
        self
    }

    fn provided(self, value: &str) -> Self {
        self.annotated(Node::PROVIDED_IP, value)
    }

    fn having(mut self, internal: &[&str]) -> Self {
        self.node.status.addresses = internal.iter().map(NodeAddress::internal).collect();
        self
    }

    fn hiding(self, ips: &[&str]) -> Self {
        self.annotated(HIDDEN_IPS.name(), &json!(ips).to_string())
    }

    fn ranges(mut self, internal: &[&str], excluded: &[&str]) -> Self {
        let parse = |ranges: &[&str]| ranges.iter().map(|range| range.parse().unwrap()).collect();
        (self.config.node_ranges, self.config.excluded_ranges) = (parse(internal), parse(excluded));
        self
    }

    /// The IPs, with `*` before each internal one.
    fn on_nics(&self, nics: &[(&str, &str, &[&str])]) -> Result<String> {
        let mut addresses = node_addresses(&parse(vmi(nics)), &self.node, &self.config, |ip| {
            ip.to_string() == SERVICES
        })?;
        assert_eq!(addresses.pop(), Some(NodeAddress::hostname("node")));
        let mark = |entry: &NodeAddress| match entry.kind {
            AddressKind::InternalIp => format!("*{}", entry.address),
            AddressKind::ExternalIp => entry.address.clone(),
            _ => panic!("{entry:?} is no IP"),
        };
        Ok(Vec::from_iter(addresses.iter().map(mark)).join(" "))
    }

    fn on(&self, ips: &[&str]) -> String {
        self.on_nics(&[("default/vlan1", "enp1s0", ips)]).unwrap()
    }
}

#[test]
fn the_provided_ip_is_internal_in_its_place_and_outranks_the_cidr() {
    assert_eq!(
        Case::new().provided(B).ranges(&["192.168.0.10/32"], &[]).on(&[A, B]),
        format!("{A} *{B}")
    );
}

#[test]
fn a_provided_ip_that_matches_nothing_leaves_all_external() {
    for value in ["garbage", "", "192.168.0.99", V6] {
        assert_eq!(Case::new().provided(value).on(&[A, B]), format!("{A} {B}"), "{value}");
    }
}

/// Go compares the whole annotation as text, so a dual-stack Node gets no `InternalIP` there.
#[test]
fn a_provided_pair_is_compared_by_value() {
    let case = Case::new().provided(&format!("fd00:0:0:0::5,{B}"));
    assert_eq!(case.on(&[A, B, "FD00::5"]), format!("{A} *{B} *{V6}"));
}

#[test]
fn each_family_gets_its_first_ip_inside_the_cidr() {
    let case = Case::new().ranges(&["192.168.0.0/24", "fd00::/64"], &[]);
    assert_eq!(case.on(&[A, B, V6, "1.1.1.1"]), format!("*{A} {B} *{V6} 1.1.1.1"));
    assert_eq!(Case::new().ranges(&["10.0.0.0/8"], &[]).on(&[A, V6]), format!("{A} {V6}"));
    assert_eq!(
        Case::new().ranges(&["192.168.0.77/24"], &[]).on(&["10.0.0.1", B]),
        format!("10.0.0.1 *{B}")
    );
}

#[test]
fn only_an_external_ip_can_be_hidden() {
    let everything = ["192.168.0.0/16"];
    let four = [A, B, "192.168.1.1", "192.168.2.2"];
    assert_eq!(Case::new().ranges(&everything, &everything).on(&four), format!("*{A}"));
    assert_eq!(Case::new().hiding(&[A, B]).on(&[A, B, V6]), format!("*{A} *{V6}"));
    assert_eq!(Case::new().provided(B).hiding(&[A, B]).on(&[A, B]), format!("*{B}"));
}

#[test]
fn each_mode_reads_its_own_exclusions() {
    let both = format!("*{A} {B}");
    assert_eq!(Case::new().ranges(&["192.168.0.0/24"], &[]).hiding(&[B]).on(&[A, B]), both);
    assert_eq!(Case::new().ranges(&[], &["192.168.0.0/24"]).on(&[A, B]), both);
    assert_eq!(Case::new().annotated(HIDDEN_IPS.name(), B).on(&[A, B]), both, "not JSON");
    let mut deaf = Case::new().provided(B).hiding(&[B]);
    deaf.config.ignores_node_annotations = true;
    assert_eq!(deaf.on(&[A, B]), both);
}

/// harvester/harvester#7275
#[test]
fn with_no_hint_each_family_gets_its_first_ip() {
    assert_eq!(
        Case::new().on(&["192.0.2.10", "2001:db8::10", "fe80::1"]),
        "*192.0.2.10 *2001:db8::10"
    );
    assert_eq!(Case::new().on(&[A, B, V6]), format!("*{A} {B} *{V6}"));
}

#[test]
fn addresses_that_no_node_can_have_are_dropped() {
    let ips = [
        "127.0.0.1",
        "::1",
        "169.254.10.1",
        "fe80::1%4",
        "224.0.0.1",
        "255.255.255.255",
        "0.0.0.0",
        A,
    ];
    assert_eq!(Case::new().on(&ips), format!("*{A}"));
}

#[test]
fn the_management_network_or_else_the_first_vm_network_gives_the_addresses() {
    let nics: [(_, _, &[_]); 3] =
        [("", "eth0", &["10.52.0.9"]), ("default/a", "eth1", &[A]), ("default/b", "eth2", &[B])];
    let mut case = Case::new();
    assert_eq!(case.on_nics(&nics), Ok(format!("*{A}")));
    case.config.management_network = Some("default/b".into());
    assert_eq!(case.on_nics(&nics), Ok(format!("*{B}")));
    let error = case.on_nics(&[("b", "eth0", &[B])]).unwrap_err().to_string();
    assert!(error.contains("no NIC on default/b, only on [b]"), "{error}");
}

#[test]
fn a_vm_on_the_pod_network_alone_has_only_its_name() {
    assert_eq!(Case::new().on_nics(&[("", "eth0", &["10.52.0.9"])]), Ok(String::new()));
}

/// A departure: Go gives the name alone, which wipes the Node's addresses.
#[test]
fn a_nic_with_no_usable_report_gives_no_addresses() {
    for (ips, cause) in [
        (&[][..], "no address yet"),
        (&["fe80::1"], "no address yet"),
        (&["10.0.0.1", "not-an-ip"], "not an IP"),
    ] {
        let error = Case::new().on_nics(&[("default/a", "eth0", ips)]).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn the_present_internal_ip_stays_while_it_is_listed_and_admitted() {
    let case = || Case::new().having(&[B, V6]);
    assert_eq!(case().on(&[A, B, V6]), format!("{A} *{B} *{V6}"));
    assert_eq!(case().on(&[V6, A, B]), format!("*{B} {A} *{V6}"));
    assert_eq!(case().on(&[A, V6]), format!("*{A} *{V6}"));
    assert_eq!(case().ranges(&["192.168.0.10/32"], &[]).on(&[B, A]), format!("{B} *{A}"));
    assert_eq!(case().provided(A).on(&[B, A]), format!("{B} *{A}"));
}

#[test]
fn a_services_address_is_internal_only_if_it_is_so_already_or_is_the_node_ip() {
    for case in [Case::new(), Case::new().ranges(&["192.168.0.0/24"], &[])] {
        assert_eq!(case.on(&[SERVICES, A]), format!("{SERVICES} *{A}"));
        let error = case.on_nics(&[("default/a", "eth0", &[SERVICES])]).unwrap_err();
        assert!(error.to_string().contains("only Services' addresses"), "{error}");
    }
    assert_eq!(Case::new().on(&[SERVICES, V6]), format!("{SERVICES} *{V6}"));
    // k3s's own load balancer publishes the Nodes' addresses.
    for case in [Case::new().having(&[SERVICES]), Case::new().provided(SERVICES)] {
        assert_eq!(case.on(&[A, SERVICES]), format!("{A} *{SERVICES}"));
    }
}

#[test]
fn a_services_addresses_are_those_asked_for_leased_or_published() {
    let ips = |kind| {
        service_ips(&parse(json!({
            "metadata": {"annotations": {kube_vip::ADDRESSES: format!("{A}, FD00:0::5,x"), kube_vip::FROM_DHCP: B}},
            "spec": {"type": kind},
            "status": {"loadBalancer": {"ingress": [{"ip": SERVICES}]}},
        })))
    };
    assert_eq!(ips("LoadBalancer"), [A, V6, B, SERVICES]);
    assert_eq!(ips("ClusterIP"), [""; 0]);
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    /// The result keeps the NIC's order, whatever the annotations say.
    #[test]
    fn fuzz_no_input_gives_two_internal_ips_of_a_family_or_an_ip_that_the_nic_lacks(
        ips in prop::collection::vec("10\\.0\\.0\\.[0-5]|fd00::[1-5]|fe80::1|.{0,3}", 0..6),
        provided in prop::option::of("10\\.0\\.0\\.[0-5](,fd00::[1-5])?|.{0,9}"),
        hidden in "\\[\"10\\.0\\.0\\.[0-5]\"\\]|.{0,9}",
    ) {
        let case = Case::new().annotated(HIDDEN_IPS.name(), &hidden);
        let case = provided.iter().fold(case, |case, value| case.provided(value));
        let ips = Vec::from_iter(ips.iter().map(String::as_str));
        let result = case.on_nics(&[("default/a", "eth0", &ips)]).unwrap_or_default();
        prop_assert!(result.matches("*10.").count() <= 1 && result.matches("*fd").count() <= 1, "{result}");
        let mut reported = ips.iter();
        for ip in result.split_whitespace().map(|entry| entry.trim_start_matches('*')) {
            prop_assert!(reported.any(|text| parse_ip(text) == parse_ip(ip)), "{result}");
        }
    }
}
