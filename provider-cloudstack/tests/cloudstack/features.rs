//! Internal load balancers, stickiness and TLS.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use ccm_core::Service;
use sandbox::{Scratch, Simulator, haproxy_config};
use sandbox_cloudstack::{AclItem, Cloud, Variety};
use serde_json::json;

use crate::world::*;

fn key(name: &str) -> String {
    format!("service.beta.kubernetes.io/cloudstack-load-balancer-{name}")
}

fn with(mut service: Service, annotations: &[(&str, &str)]) -> Service {
    annotations.iter().for_each(|(name, value)| annotate(&mut service, &key(name), value));
    service
}

fn two_ports() -> Service {
    let ports = json!([{"name": "http", "port": 80, "nodePort": 30080, "appProtocol": "http"}, {"name": "https", "port": 443, "nodePort": 30443}]);
    service(1, json!({"spec": {"ports": ports}}))
}

pub fn internal_tier(cloud: &mut Cloud) {
    cloud.use_vpc("default_allow");
    cloud.networks.values_mut().for_each(|network| network.schemes = "Internal");
}

#[tokio::test]
async fn an_internal_load_balancer_has_one_address_through_every_edit() -> Result<()> {
    let (mut world, mut web) =
        (World::with(internal_tier).await?, with(two_ports(), &[("internal", "true")]));
    let ip = world.serve(&mut web).await?;
    let edits: [fn(&mut Service); 4] = [
        |_| (),
        |it| it.spec.ports.truncate(1),
        |it| it.spec.ports[0].port = 81,
        |it| it.spec.ports[0].node_port = 30081,
    ];
    for (number, edit) in edits.into_iter().enumerate() {
        edit(&mut web);
        world.join(&format!("new-{number}"));
        assert_eq!(world.serve(&mut web).await?, ip);
        let rules = world
            .rules()
            .into_iter()
            .map(|it| (it.internal_ip, it.public_port, it.private_port, it.members.len()));
        let wanted = web
            .spec
            .ports
            .iter()
            .map(|it| (Some(ip.clone()), it.port, it.node_port, world.nodes.len()));
        assert_eq!(Vec::from_iter(rules), Vec::from_iter(wanted));
    }
    assert_eq!(world.provider.orphans(&[]).await?.len(), 1);
    web.metadata.annotations.clear();
    world.remove(&mut web).await?;
    assert!(world.rules().is_empty() && world.acquired().is_empty());
    Ok(())
}

#[tokio::test]
async fn what_cannot_work_is_refused_before_any_write() -> Result<()> {
    const UNKNOWN: &str = "ce470000-0000-4000-8000-000000000001";
    type Case = (fn(&mut Cloud), &'static [(&'static str, &'static str)], &'static str);
    let cases: [Case; 10] = [
        (|_| (), &[("internal", "true")], "offers no internal"),
        (internal_tier, &[], "offers no public"),
        (
            internal_tier,
            &[("internal", "true"), ("source-cidrs", "10.0.0.0/8")],
            "cannot restrict its sources",
        ),
        (
            internal_tier,
            &[("internal", "true"), ("stickiness-method-name", "LbCookie")],
            "cannot end TLS or have",
        ),
        (|_| (), &[("stickiness-method-name", "AppCookie")], "write LbCookie or SourceBased"),
        (
            |_| (),
            &[
                ("stickiness-method-name", "SourceBased"),
                ("stickiness-method-param", "tablesize=5000"),
            ],
            "a number with k or m",
        ),
        (
            |it| it.settings.version = "4.21.0.0".into(),
            &[("ssl-cert-id", UNKNOWN)],
            "does not offer to end TLS",
        ),
        (|_| (), &[("ssl-cert-id", UNKNOWN)], "there is no certificate"),
        (|_| (), &[("ssl-cert-id", UNKNOWN), ("ssl-ports", "8443")], "no TCP port \"8443\""),
        (|_| (), &[("ssl-cert-id", UNKNOWN), ("proxy-protocol", "true")], "cannot send the PROXY"),
    ];
    for (prepare, annotations, expected) in cases {
        let world = World::with(prepare).await?;
        assert_says(world.refusal(&mut with(two_ports(), annotations)).await?, &[expected]);
        assert_eq!(world.writes(), NOTHING);
    }
    Ok(())
}

#[tokio::test]
async fn a_policy_and_a_certificate_follow_the_annotations_and_a_persons_stay() -> Result<()> {
    let world = World::new().await?;
    let [first, second] = [(); 2].map(|()| world.cloud().add_certificate());
    let state = || {
        Vec::from_iter(
            world
                .rules()
                .into_iter()
                .map(|it| (it.public_port, it.policy.map(|it| it.method), it.certificate)),
        )
    };
    let sorted = || {
        let mut state = state();
        state.sort();
        state
    };
    let mut web =
        with(two_ports(), &[("stickiness-method-name", "sourcebased"), ("ssl-cert-id", &first)]);
    world.serve(&mut web).await?;
    let source = Some("SourceBased".to_owned());
    assert_eq!(sorted(), [(80, source.clone(), None), (443, source.clone(), Some(first.clone()))]);
    web = with(web, &[("ssl-cert-id", &second)]);
    web.spec.ports[0].node_port = 30081;
    world.serve(&mut web).await?;
    assert_eq!(sorted(), [(80, source.clone(), None), (443, source, Some(second))]);
    web.metadata.annotations.retain(|key, _| key.starts_with("ccm.k8s.rs/"));
    world.serve(&mut web).await?;
    assert_eq!(
        (sorted(), web.metadata.annotations.len()),
        (vec![(80, None, None), (443, None, None)], 0)
    );

    for rule in world.cloud().rules.values_mut().filter(|rule| rule.public_port == 443) {
        (rule.protocol, rule.certificate) = (Some("ssl".into()), Some(first.clone()));
    }
    let report = world.ensure(&mut web).await;
    assert!(
        report.steps.is_empty() && warnings(&report).contains("switched to ssl by hand"),
        "{report:?}"
    );
    web.spec.ports[1].node_port = 30444;
    world.serve(&mut web).await?;
    assert_eq!(sorted()[1], (443, None, Some(first)));
    Ok(())
}

/// Every value is tried by itself and then in pairs. All that get through share one file, as on a router.
#[tokio::test]
#[ignore = "it needs haproxy, which cannot be fetched; CI installs that and runs it"]
async fn no_annotation_can_break_the_routers_haproxy_file() -> Result<()> {
    let values = [
        "a",
        "a b",
        "a#b",
        "a\"",
        "a'",
        "a\\",
        "$(a)",
        "a\nlisten x",
        "é",
        "",
        "-",
        "0",
        "0k",
        "1",
        "+1",
        "1m",
        "2m",
        "4g",
        "1K",
        "24d",
        "25d",
        "99999999999999999999s",
        "30",
        "insert",
        "rewrite",
        "prefix",
        "example.com",
        ".example.com",
        "example",
        "a..b",
        "a_b.c",
        "true",
        "false",
    ];
    let each = |keys: &[&str]| {
        Vec::from_iter(keys.iter().flat_map(|key| values.map(|value| format!("{key}={value}"))))
    };
    let mut cookies =
        each(&["cookie-name", "mode", "domain", "nocache", "indirect", "postonly", "tablesize"]);
    for mode in ["insert", "rewrite", "prefix"] {
        cookies.extend(
            ["nocache", "indirect", "postonly", "nocache,indirect,postonly"]
                .map(|flags| format!("mode={mode},{flags}")),
        );
    }
    let cases = cookies
        .into_iter()
        .map(|it| ("LbCookie", it))
        .chain(each(&["tablesize", "expire"]).into_iter().map(|it| ("SourceBased", it)));
    let (world, mut web, folder) = (World::new().await?, plain(), Scratch::new()?);
    web.spec.ports[0].app_protocol = Some("http".into());
    let mut listeners = Vec::new();
    for (port, (method, parameters)) in (1..).zip(cases) {
        web = with(
            web,
            &[("stickiness-method-name", method), ("stickiness-method-param", &parameters)],
        );
        if world.ensure(&mut web).await.outcome.is_ok() {
            listeners.extend(world.simulator.listeners().into_iter().map(|mut listener| {
                listener.address.set_port(port);
                listener
            }));
        }
    }
    let check = |listeners: &[sandbox::Listener]| {
        let file = folder.write("haproxy.cfg", haproxy_config(listeners, ""))?;
        let output = Command::new("haproxy")
            .arg("-c")
            .arg("-f")
            .arg(file)
            .output()
            .context("this test needs haproxy")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    };
    assert!(listeners.len() > 40, "only {} values got through", listeners.len());
    check(&listeners)?;
    listeners[0].directives = vec!["cookie a b insert".into()];
    assert!(check(&listeners).is_err());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn parameters_that_the_server_would_cut_are_refused() -> Result<()> {
    let world = World::new().await?;
    let domain = vec!["d".repeat(60); 3].join(".");
    for (letters, fits) in [(54, false), (53, true)] {
        let parameters = format!("cookie-name={},domain={domain}", "c".repeat(letters));
        let sticky =
            [("stickiness-method-name", "LbCookie"), ("stickiness-method-param", &parameters)];
        let mut web = with(two_ports(), &sticky);
        if fits {
            world.serve(&mut web).await?;
        } else {
            assert_says(world.refusal(&mut web).await?, &["256 characters", "255"]);
            assert_eq!(world.writes(), NOTHING);
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cookie_goes_only_on_ports_that_speak_http() -> Result<()> {
    let world = World::new().await?;
    let sticky = || Vec::from_iter(world.rules().iter().map(|rule| rule.policy.is_some()));
    let cookie = [("stickiness-method-name", "LbCookie")];
    assert_says(world.refusal(&mut with(plain(), &cookie)).await?, &["appProtocol: http"]);
    let mut web = with(two_ports(), &cookie);
    world.serve(&mut web).await?;
    assert_eq!(sticky(), [true, false]);

    // Release 0.2.0 gave every port the policy, and the Go controller marks its own by a description.
    let policy = world.rules()[0].policy.clone().context("no policy")?;
    let description = Some("Managed by the CloudStack Kubernetes Provider".to_owned());
    let gos = sandbox_cloudstack::Policy { name: "go".into(), description, ..policy.clone() };
    for mut policy in [policy, gos] {
        policy.id = world.new_id();
        for rule in world.cloud().rules.values_mut().filter(|rule| rule.public_port == 443) {
            rule.policy = Some(policy.clone());
        }
        world.serve(&mut web).await?;
        assert_eq!(sticky(), [true, false]);
    }
    let certificate = world.cloud().add_certificate();
    world.serve(&mut with(web, &[("ssl-cert-id", &certificate)])).await?;
    assert_eq!(sticky(), [true, true]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn another_accounts_certificate_and_a_taken_address_of_the_tier_are_named() -> Result<()> {
    let world = World::new().await?;
    let id = world.new_id();
    world.cloud().foreign_certificates.insert(id.clone());
    let refusal = world.refusal(&mut with(two_ports(), &[("ssl-cert-id", &id)])).await?;
    assert_says(refusal, &["HTTP 530", &id, "belongs to the Nodes' account or project"]);

    let world = World::with(internal_tier).await?;
    let refusal =
        world.refusal(&mut with(pinned(1, "10.1.0.2", 80), &[("internal", "true")])).await?;
    assert_says(&refusal, &["HTTP 533", "the tier"]);
    assert!(!refusal.contains("public"), "{refusal}");
    Ok(())
}

/// So it is on NSX and Netris.
#[tokio::test(start_paused = true)]
async fn with_both_schemes_only_an_internal_service_needs_the_right_to_list_its_kind() -> Result<()>
{
    let world = World::of(Variety::KubernetesService).await?;
    world.edit_network(|network| network.schemes = "Public,Internal");
    let mut web = plain();
    world.serve(&mut web).await?;
    let mut internal = with(service(2, json!({})), &[("internal", "true")]);
    assert_says(world.refusal(&mut internal).await?, &["listLoadBalancers", "HTTP 432"]);
    world.remove(&mut web).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn an_internal_port_that_the_tiers_acl_shuts_gets_a_warning() -> Result<()> {
    type Item = (&'static str, &'static str, Option<(u16, u16)>);
    let cases: [(&str, Option<Item>, &[u16]); 5] = [
        ("default_allow", None, &[]),
        ("default_deny", None, &[80, 443]),
        ("custom", Some(("Allow", "tcp", Some((1, 100)))), &[443]),
        ("custom", Some(("Allow", "all", None)), &[]),
        ("custom", Some(("Deny", "all", None)), &[80, 443]),
    ];
    for (name, item, shut) in cases {
        let world = World::with(|cloud| cloud.use_vpc(name)).await?;
        world.edit_network(|network| network.schemes = "Internal");
        let list = world.cloud().acl_lists.keys().next().cloned().unwrap_or_default();
        if let Some((action, protocol, ports)) = item {
            let (id, action, protocol) = (world.new_id(), action.into(), protocol.into());
            let (traffic, cidrs, reason) = ("Ingress".into(), vec!["10.0.0.0/8".into()], None);
            let item = AclItem { list, number: 1, protocol, ports, action, traffic, cidrs, reason };
            world.cloud().acl_items.insert(id, item);
        }
        let told = warnings(&world.ensure(&mut with(two_ports(), &[("internal", "true")])).await);
        let named = [80, 443].into_iter().filter(|port| told.contains(&format!("port {port},")));
        assert_eq!(Vec::from_iter(named), shut, "{name} {item:?}: {told}");
    }
    Ok(())
}
