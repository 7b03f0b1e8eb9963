use proptest::prelude::*;
use sandbox::objects::merged;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{NETWORK, config};

const OTHER_NETWORK: &str = "0e7304c0-0000-4000-8000-000000000002";

/// `l/`, `y/` and `c/` stand for the prefixes of STACKIT, yawol and our own annotations.
fn read(annotations: &[(&str, &str)], spec: Value, present: Option<&LoadBalancer>) -> Wanted {
    let expand = |(name, value): &(&str, &str)| {
        let name = match name.split_at(2) {
            ("l/", rest) => format!("lb.stackit.cloud/{rest}"),
            ("y/", rest) => format!("yawol.stackit.cloud/{rest}"),
            ("c/", rest) => format!("ccm.k8s.rs/{rest}"),
            _ => (*name).to_owned(),
        };
        (name, json!(value))
    };
    let annotations: serde_json::Map<_, _> = annotations.iter().map(expand).collect();
    let ports = json!({"type": "LoadBalancer", "ports": [
        {"name": "http", "port": 80, "nodePort": 30080},
        {"name": "https", "port": 443, "nodePort": 30443},
        {"name": "quic", "port": 443, "nodePort": 30443, "protocol": "UDP"},
    ]});
    let service = json!({
        "metadata": {"name": "web", "uid": "u", "annotations": annotations},
        "spec": merged(ports, spec),
    });
    let service = ccm_core::testing::service(service);
    Wanted::new(&service, service.source_ranges().ok().as_deref(), &config(), present)
}

fn desire(annotations: &[(&str, &str)], spec: Value) -> Result<Wanted> {
    let wanted = read(annotations, spec, None);
    wanted.refusal.clone().map_or(Ok(wanted), Err)
}

fn body(annotations: &[(&str, &str)]) -> Value {
    json!(desire(annotations, json!({})).unwrap().balancer)
}

fn refusal(annotations: &[(&str, &str)], spec: Value) -> String {
    desire(annotations, spec).unwrap_err().to_string()
}

fn notices(annotations: &[(&str, &str)], spec: Value) -> Vec<String> {
    let notices = desire(annotations, spec).unwrap().notices;
    notices.iter().map(|it| format!("{}: {}", it.reason, it.message)).collect()
}

#[test]
fn a_plain_service_gives_the_body_that_the_go_controller_sends() {
    let desired = desire(&[], json!({"ports": [{"port": 80, "nodePort": 31867}]})).unwrap();
    assert!(desired.notices.is_empty());
    assert_eq!(
        json!(desired.balancer),
        json!({
            "name": "k8s-svc-u-web",
            "planId": "p10",
            "disableTargetSecurityGroupAssignment": true,
            "networks": [{"networkId": NETWORK, "role": "ROLE_LISTENERS_AND_TARGETS"}],
            "options": {"privateNetworkOnly": false, "ephemeralAddress": true, "accessControl": {}},
            "listeners": [{
                "displayName": "port-tcp-80", "port": 80, "protocol": "PROTOCOL_TCP",
                "targetPool": "port-tcp-80", "tcp": {"idleTimeout": "3600s"},
            }],
            "targetPools": [{
                "name": "port-tcp-80", "targetPort": 31867, "targets": [],
                "sessionPersistence": {"useSourceIpAddress": false},
            }],
        })
    );
}

#[test]
fn each_annotation_and_alias_sets_its_field() {
    let (tcp, udp) = ("/listeners/0/tcp/idleTimeout", "/listeners/2/udp/idleTimeout");
    let sticky = "/targetPools/2/sessionPersistence/useSourceIpAddress";
    let ranges = "/options/accessControl/allowedSourceRanges";
    let standard = "service.beta.kubernetes.io/load-balancer-source-ranges";
    let networks = json!([
        {"networkId": NETWORK, "role": "ROLE_TARGETS"},
        {"networkId": OTHER_NETWORK, "role": "ROLE_LISTENERS"},
    ]);
    for (name, value, field, expected) in [
        ("l/internal-lb", "T", "/options/privateNetworkOnly", json!(true)),
        ("y/internalLB", "1", "/options/ephemeralAddress", json!(false)),
        ("l/external-address", "192.0.2.1", "/externalAddress", json!("192.0.2.1")),
        ("y/existingFloatingIP", "192.0.2.1", "/options/ephemeralAddress", json!(false)),
        ("l/service-plan-id", "p750", "/planId", json!("p750")),
        ("y/flavorId", "72f11e14-2825-471d-a237-b1afa775fdad", "/planId", json!("p250")),
        ("y/flavorId", "aa603f7b-4214-486c-81ce-369535cef8ed", "/planId", json!("p50")),
        ("l/tcp-idle-timeout", "1m30s", tcp, json!("90s")),
        ("l/tcp-idle-timeout", "1.5s", tcp, json!("2s")),
        ("l/tcp-idle-timeout", "2.5s", tcp, json!("2s")),
        ("y/tcpIdleTimeout", "500ms", tcp, json!("0s")),
        ("y/tcpIdleTimeout", "soon", tcp, json!("3600s")),
        ("l/udp-idle-timeout", "1m", udp, json!("60s")),
        ("y/udpIdleTimeout", "soon", udp, json!("120s")),
        ("l/session-persistence-with-source-ip", "true", sticky, json!(true)),
        ("l/listener-network", OTHER_NETWORK, "/networks", networks),
        ("l/listener-network", "", "/networks/0/role", json!("ROLE_LISTENERS_AND_TARGETS")),
        (
            "y/loadBalancerSourceRanges",
            "10.0.0.1/8, 1.2.3.4/32",
            ranges,
            json!(["10.0.0.0/8", "1.2.3.4/32"]),
        ),
        (standard, "10.0.0.0/8", ranges, json!(["10.0.0.0/8"])),
    ] {
        assert_eq!(body(&[(name, value)]).pointer(field), Some(&expected), "{name}: {value}");
    }
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (name, values) in [
        ("l/internal-lb", &["yes", ""][..]),
        ("l/external-address", &["", "2001:db8::1", "::ffff:192.0.2.1", "192.0.2.01", "web"]),
        ("y/existingFloatingIP", &["web"]),
        ("l/service-plan-id", &["p11", "P10", ""]),
        ("y/flavorId", &["tiny"]),
        ("l/tcp-idle-timeout", &["60", "-1s", "", "61m"]),
        ("y/tcpIdleTimeout", &["2h"]),
        ("l/udp-idle-timeout", &["121s"]),
        ("l/tcp-proxy-protocol", &["on"]),
        ("l/session-persistence-with-source-ip", &["on"]),
        ("l/listener-network", &["public"]),
        ("y/loadBalancerSourceRanges", &["10.0.0.1", "10.0.0.0/8,"]),
    ] {
        for value in values {
            let message = refusal(&[(name, value)], json!({}));
            assert!(message.contains(&format!("cloud/{}: ", &name[2..])), "{value}: {message}");
        }
    }
}

#[test]
fn an_annotation_and_its_alias_must_agree() {
    let proxy = ("l/tcp-proxy-protocol", "true");
    for (name, alias, value, agreeing, differing) in [
        ("l/internal-lb", "y/internalLB", "false", "misspelt", "true"),
        ("l/internal-lb", "y/internalLB", "true", "1", "misspelt"),
        ("l/external-address", "y/existingFloatingIP", "192.0.2.1", "192.0.2.1", "192.0.2.2"),
        ("l/tcp-idle-timeout", "y/tcpIdleTimeout", "1m", "60s", "soon"),
        ("l/udp-idle-timeout", "y/udpIdleTimeout", "0", "soon", "1s"),
        ("l/tcp-proxy-protocol", "y/tcpProxyProtocol", "true", "True", "false"),
        ("l/tcp-proxy-protocol-ports-filter", "y/tcpProxyProtocolPortsFilter", "80", "80", " 80"),
    ] {
        let agreed = body(&[proxy, (name, value), (alias, agreeing)]);
        assert_eq!(agreed, body(&[proxy, (name, value)]));
        let message = refusal(&[proxy, (name, value), (alias, differing)], json!({}));
        assert!(message.contains(&name[2..]) && message.contains(&alias[2..]), "{message}");
    }
}

#[test]
fn the_proxy_protocol_follows_its_filter_and_never_covers_udp() {
    let (on, filter) = (("y/tcpProxyProtocol", "true"), "l/tcp-proxy-protocol-ports-filter");
    let protocols = |annotations: &[(&str, &str)]| {
        let listeners = desire(annotations, json!({})).unwrap().balancer.listeners;
        listeners.into_iter().map(|it| it.protocol).collect::<Vec<_>>()
    };
    let (tcp, proxy, udp) = (Listener::TCP, Listener::PROXY, Listener::UDP);
    assert_eq!(protocols(&[on]), [proxy, proxy, udp]);
    assert_eq!(protocols(&[on, (filter, " 443, 9")]), [tcp, proxy, udp]);
    assert_eq!(protocols(&[on, (filter, " ")]), [tcp, tcp, udp]);
    assert_eq!(protocols(&[(filter, "unread")]), [tcp, tcp, udp]);
    for bad in ["65536", "80,", "+80", "http"] {
        assert!(refusal(&[on, (filter, bad)], json!({})).contains("ports-filter"), "{bad}");
    }
}

#[test]
fn what_does_not_apply_is_not_checked() {
    let internal = body(&[("l/internal-lb", "true"), ("l/external-address", "unread")]);
    assert_eq!(internal.get("externalAddress"), None);
    assert!(
        notices(&[("l/service-plan-id", "p50"), ("y/flavorId", "unread")], json!({})).is_empty()
    );
    let tcp_only = json!({"ports": [{"port": 80, "nodePort": 30080}]});
    assert!(desire(&[("l/udp-idle-timeout", "1h")], tcp_only.clone()).is_ok());
    assert!(desire(&[("l/udp-idle-timeout", "60")], tcp_only).is_err());
}

#[test]
fn source_ranges_come_from_the_field_then_yawol_then_the_standard_annotation() {
    let both = [
        ("y/loadBalancerSourceRanges", "10.2.0.0/16"),
        ("service.beta.kubernetes.io/load-balancer-source-ranges", "10.3.0.0/16"),
    ];
    let ranges = |spec| desire(&both, spec).unwrap().balancer.options.access_control;
    let field = json!({"loadBalancerSourceRanges": [" 10.1.0.0/16 "]});
    assert_eq!(ranges(field).allowed_source_ranges, ["10.1.0.0/16"]);
    assert_eq!(ranges(json!({})).allowed_source_ranges, ["10.2.0.0/16"]);
    assert!(notices(&both, json!({}))[0].contains("overrides the standard annotation"));
}

#[test]
fn ports_are_checked_against_the_limits_of_the_api() {
    let ports = |count: u16| {
        let ports = (1..=count).map(|port| json!({"port": port, "nodePort": 30000 + port}));
        json!({"ports": ports.collect::<Vec<_>>()})
    };
    assert_eq!(desire(&[], ports(20)).unwrap().balancer.listeners.len(), 20);
    assert!(refusal(&[], ports(21)).contains("21 ports, and the limit is 20; split"));
    let odd = json!({"ports": [{"port": 1, "nodePort": 2, "protocol": "SCTP"}, {"port": 3}]});
    let message = refusal(&[], odd);
    assert!(message.contains("port 1 is SCTP") && message.contains("port 3 has no nodePort"));
}

#[test]
fn every_problem_is_reported_in_the_order_of_the_go_controller() {
    let names = ["l/internal-lb", "l/service-plan-id", "l/external-address", "l/tcp-idle-timeout"];
    let message = refusal(&names.map(|name| (name, "?")), json!({}));
    let places = names.map(|name| message.find(&name[2..]).unwrap());
    assert!(places.is_sorted(), "{message}");
}

#[test]
fn what_is_guessed_or_ignored_gives_one_notice() {
    let flavor = notices(&[("y/flavorId", "osAyv1W3z2TU5D6h")], json!({}));
    assert!(matches!(&flavor[..], [it] if it.starts_with("SelectedPlanID: selected plan p10")));
    assert_eq!(
        notices(&[("y/replicas", "2"), ("y/imageId", ""), ("y/className", "x")], json!({})),
        ["YawolAnnotationPresent: these annotations have no effect: \
          yawol.stackit.cloud/imageId, yawol.stackit.cloud/replicas"]
    );
    for name in ["y/internalLB", "y/tcpIdleTimeout", "y/tcpProxyProtocol", "l/ip-mode-proxy"] {
        let ignored = notices(&[(name, "yes")], json!({}));
        assert!(matches!(&ignored[..], [it] if it.contains(&name[2..])), "{ignored:?}");
    }
}

#[test]
fn the_standard_fields_are_obeyed_unless_an_annotation_says_no() {
    for (spec, switch, field, expected) in [
        (
            json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}),
            "c/use-health-check-node-port",
            "/targetPools/0/activeHealthCheck/altPort",
            json!(31000),
        ),
        (
            json!({"loadBalancerIP": "192.0.2.1"}),
            "c/use-load-balancer-ip",
            "/externalAddress",
            json!("192.0.2.1"),
        ),
        (
            json!({"sessionAffinity": "ClientIP"}),
            "c/use-session-affinity",
            "/targetPools/0/sessionPersistence/useSourceIpAddress",
            json!(true),
        ),
    ] {
        let tcp = json!({"ports": [{"port": 80, "nodePort": 30080}]});
        let (spec, plain) = (merged(spec, tcp.clone()), json!(desire(&[], tcp).unwrap().balancer));
        for annotations in [&[][..], &[(switch, "true")]] {
            let obeyed = desire(annotations, spec.clone()).unwrap();
            assert_eq!(json!(obeyed.balancer).pointer(field), Some(&expected));
            assert_eq!((obeyed.notices.len(), obeyed.objection), (0, None));
        }
        let ignored = desire(&[(switch, "false")], spec).unwrap();
        assert_eq!((json!(ignored.balancer), ignored.notices.len()), (plain, 0));
        assert_eq!(body(&[(switch, "true")]), body(&[]));
    }
}

#[test]
fn a_service_with_a_udp_port_gets_a_health_check_only_if_it_asks() {
    let local = json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000});
    for (annotations, port) in
        [(&[][..], None), (&[("c/use-health-check-node-port", "true")], Some(31000))]
    {
        let pools = desire(annotations, local.clone()).unwrap().balancer.target_pools;
        assert_eq!(Vec::from_iter(pools.iter().map(Pool::probed_port)), [port; 3]);
    }
}

#[test]
fn a_requested_address_that_cannot_be_honoured_is_an_error() {
    let field = |address| json!({"loadBalancerIP": address});
    for other in [("l/external-address", "192.0.2.2"), ("l/internal-lb", "true")] {
        assert!(refusal(&[other], field("192.0.2.1")).contains(&other.0[2..]));
    }
    assert!(refusal(&[], field("2001:db8::1")).starts_with("spec.loadBalancerIP: "));
    assert!(notices(&[("l/external-address", "192.0.2.1")], field("192.0.2.1")).is_empty());
}

#[test]
fn a_load_balancer_that_has_another_address_than_the_field_stays_as_it_is() {
    for annotations in
        [&[][..], &[("l/external-address", "192.0.2.2")], &[("l/internal-lb", "true")]]
    {
        let present = read(annotations, json!({}), None).balancer;
        for field in ["192.0.2.1", "2001:db8::1"] {
            let wanted = read(annotations, json!({"loadBalancerIP": field}), Some(&present));
            assert_eq!((json!(wanted.balancer), wanted.refusal), (json!(present), None));
            assert!(matches!(&wanted.notices[..], [it] if it.reason == "FieldIgnored"));
        }
    }
}

#[test]
fn a_refused_setting_keeps_what_the_load_balancer_has() {
    let local = || json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000});
    for (name, value) in [
        ("l/internal-lb", "true"),
        ("l/external-address", "192.0.2.1"),
        ("l/service-plan-id", "p50"),
        ("l/tcp-idle-timeout", "1m"),
        ("l/udp-idle-timeout", "1m"),
        ("l/tcp-proxy-protocol", "true"),
        ("l/session-persistence-with-source-ip", "true"),
        ("l/listener-network", OTHER_NETWORK),
        ("y/loadBalancerSourceRanges", "10.0.0.0/8"),
        ("c/use-health-check-node-port", "true"),
    ] {
        let present = read(&[(name, value)], local(), None).balancer;
        let refused = read(&[(name, "?")], local(), Some(&present));
        assert!(refused.refusal.is_some(), "{name}");
        assert_eq!(json!(refused.balancer), json!(present), "{name}");
    }
}

proptest! {
    #![proptest_config(sandbox::seeded())]
    #[test]
    fn fuzz_annotations(
        values in prop::collection::vec(
            (0..annotation::ALL.len(), any::<bool>(), "(true|[0-9.,/hms+-]){0,12}|\\PC{0,8}"),
            0..6,
        ),
    ) {
        let aliases = [
            "y/internalLB", "y/existingFloatingIP", "y/tcpIdleTimeout", "y/udpIdleTimeout",
            "y/tcpProxyProtocol", "y/tcpProxyProtocolPortsFilter",
        ];
        let annotations = values.iter().map(|(index, is_alias, value)| match is_alias {
            true => (aliases[index % aliases.len()], value.as_str()),
            false => (annotation::ALL[*index].name(), value.as_str()),
        });
        let annotations = Vec::from_iter(annotations);
        let present = read(&[], json!({}), None).balancer;
        let Wanted { balancer, refusal, .. } = read(&annotations, json!({}), Some(&present));
        // No annotation costs a port, or gives a body that the API refuses.
        prop_assert_eq!((balancer.listeners.len(), balancer.target_pools.len()), (3, 3));
        prop_assert!(PLANS.contains(&balancer.plan_id.as_str()));
        for listener in &balancer.listeners {
            let most = if listener.is_udp() { LONGEST_UDP_IDLE } else { LONGEST_TCP_IDLE };
            prop_assert!(annotation::parse_seconds(listener.idle_timeout()).unwrap() <= most);
        }
        let options = &balancer.options;
        let kinds = [options.private_network_only, options.ephemeral_address, balancer.is_static()];
        prop_assert_eq!(kinds.iter().filter(|it| **it).count(), 1);
        if let Some(message) = refusal.map(|it| it.to_string()) {
            let is_named = annotations.iter().any(|(name, _)| message.contains(&name[2..]));
            prop_assert!(is_named, "{}", message);
        }
    }
}
