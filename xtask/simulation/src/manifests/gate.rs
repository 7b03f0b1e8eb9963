//! `check -f` and `plan -f`, held against what the controller then does.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use sandbox::objects::{self, items, merged, text};
use sandbox::scenarios::annotated;
use sandbox::{Access, Naming, lock};
use serde_json::{Value, json};

use super::{FILES, NODE, SETTLING, Site, is_ready};
use crate::provider::Provider;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

fn named(name: &str, address: &str, port: u16, protocol: &str) -> Value {
    let spec = json!({"spec": {"ports": [{"name": "a", "port": port, "protocol": protocol}]}});
    merged(
        merged(objects::service(name), spec),
        annotated(json!({"ccm.k8s.rs/address-name": address})),
    )
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn check_fails_what_the_controller_refuses_and_warns_of_what_it_warns_of() -> Result<()> {
    let patches = [
        json!({}),
        annotated(json!({"ccm.k8s.rs/pause": "true"})),
        annotated(json!({"ccm.k8s.rs/max-members": "ten"})),
        annotated(json!({"ccm.k8s.rs/keep-address": "true"})),
        annotated(json!({"service.beta.kubernetes.io/load-balancer-source-range": "10.0.0.0/8"})),
        annotated(json!({"service.beta.kubernetes.io/load-balancer-source-ranges": "10.0.0.0/8"})),
        json!({"spec": {"sessionAffinity": "ClientIP"}}),
        json!({"spec": {"ports": [{"port": 9000, "protocol": "SCTP"}]}}),
        json!({"spec": {"allocateLoadBalancerNodePorts": false}}),
    ];
    for &provider in Provider::value_variants() {
        let site = Site::new(provider).await?;
        let _controller = site.start_controller().await?;
        for (number, patch) in patches.iter().enumerate() {
            let name = format!("web-{number}");
            let manifest = merged(site.cloud.service(&name), patch.clone());
            let is_served = is_ready(&site.create(&manifest).await?);
            let is_clean = is_served && site.warnings(&name).await?.is_empty();
            let about = || format!("{patch}, which is served: {is_served}");
            let report = site.gate(&["check"], &[&manifest], (!is_served).into()).await;
            let report = report.map_err(|error| error.context(about()))?;
            ensure!(report.contains("no problem") == is_clean, "{provider}, {}: {report}", about());
            if is_served {
                site.gate(&["check", "--fail-on=warnings"], &[&manifest], (!is_clean).into())
                    .await?;
            }
        }
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn both_gates_find_the_services_that_cannot_share_an_address() -> Result<()> {
    for &provider in Provider::value_variants() {
        let site = Site::new(provider).await?;
        if site.cloud.naming() == Naming::None {
            continue;
        }
        let _controller = site.start_controller().await?;
        for (name, port, protocol) in
            [("same", 80, "TCP"), ("udp", 80, "UDP"), ("other", 81, "TCP")]
        {
            let first = named(&format!("{name}-a"), name, 80, "TCP");
            let second = named(&format!("{name}-b"), name, port, protocol);
            let planned = site.run(&["plan"], &[&first, &second]).await?;
            ensure!(is_ready(&site.create(&first).await?));
            let is_shared = is_ready(&site.create(&second).await?);
            ensure!(planned.code == if is_shared { 2 } else { 1 }, "{provider}: {planned:#?}");
            let report = site.gate(&["check"], &[&first, &second], (!is_shared).into()).await?;
            for report in [report, planned.stdout] {
                ensure!(
                    is_shared || report.contains(&format!("Service default/{name}-a")),
                    "{report}"
                );
            }
        }
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn both_gates_warn_of_the_ports_that_the_virtual_router_refuses() -> Result<()> {
    let site = Site::new(Provider::Cloudstack).await?;
    for (port, protocol) in [(53, "UDP"), (8081, "TCP")] {
        let manifest = named("web", "web", port, protocol);
        let report = site.gate(&["check", "--fail-on=warnings"], &[&manifest], 1).await?;
        for report in [report, site.gate(&["plan"], &[&manifest], 2).await?] {
            ensure!(report.contains(&format!("Port {port}/{protocol} is refused if")), "{report}");
        }
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn check_reads_the_cloud_config_and_calls_no_cloud() -> Result<()> {
    for &provider in Provider::value_variants() {
        let (site, web) = (Site::new(provider).await?, objects::service("web"));
        site.gate(&["check"], &[&web], 0).await?;
        site.host.write_file(&site.config, "[{ \"this is no config\n");
        let report = site.gate(&["check"], &[&web], 1).await?;
        ensure!(report.contains(&site.config) && report.contains("line "), "{provider}: {report}");
        ensure!(site.cloud.traffic().total() == 0, "{provider} called its cloud");
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn check_holds_services_against_darvazas_pools() -> Result<()> {
    let site = Site::new(Provider::Darvaza).await?;
    let pools = |second: &str| {
        let shop = json!({"name": "shop", "addresses": [second], "namespaces": ["shop"]});
        json!({"pools": [{"name": "public", "addresses": ["192.0.2.0/28"]}, shop]}).to_string()
    };
    let web = |patch| merged(objects::service("web"), patch);
    site.host.write_file(&site.config, pools("192.0.2.8/29"));
    let report = site.gate(&["check"], &[&web(json!({}))], 1).await?;
    ensure!(report.contains("overlap"), "{report}");

    site.host.write_file(&site.config, pools("198.51.100.0/28"));
    let of_shop =
        json!({"metadata": {"namespace": null, "annotations": {"ccm.k8s.rs/pool": "shop"}}});
    for (patch, cause) in [
        (annotated(json!({"ccm.k8s.rs/pool": "pubilc"})), "no pool \"pubilc\" serves this Service"),
        (json!({"spec": {"loadBalancerIP": "203.0.113.1"}}), "203.0.113.1 is in no pool"),
        (json!({"spec": {"ipFamilyPolicy": "RequireDualStack"}}), "no pool has IPv6"),
        (of_shop.clone(), "no pool \"shop\" serves this Service"),
    ] {
        let report = site.gate(&["check"], &[&web(patch)], 1).await?;
        ensure!(report.contains(cause), "{report}");
    }
    let default = "--default-annotations=ccm.k8s.rs/pool=pubilc";
    ensure!(site.gate(&["check", default], &[&web(json!({}))], 1).await?.contains("pubilc"));
    let default = "--default-annotations=ccm.k8s.rs/paused=true";
    let exit = site.run(&["check", default], &[&web(json!({}))]).await?;
    ensure!(exit.error.is_some_and(|it| it.contains("no new Service would be served")));
    site.gate(&["check", "--namespace=shop"], &[&web(of_shop)], 0).await.map(drop)
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn plan_shows_what_manifests_would_do_to_the_live_cloud_and_writes_nothing() -> Result<()> {
    for &provider in Provider::value_variants() {
        let site = Site::new(provider).await?;
        let controller = site.start_controller().await?;
        let (web, new) = (site.cloud.service("web"), site.cloud.service("new"));
        let applied = merged(web.clone(), annotated(json!({LAST_APPLIED: web.to_string()})));
        let live = site.create(&applied).await?;
        controller.stop();
        controller.await;
        // What the controller has yet to do for others is not the manifests' doing.
        site.cluster.add_service(&site.cloud.service("unrelated")).await?;
        let services = site.cluster.load_balancer_services().await?;
        let before = site.cloud.balancers(&services).await?;

        let report = site.gate(&["plan"], &[&web], 0).await?;
        ensure!(report.contains("No changes for 1 Service"), "{provider}: {report}");
        let report = site.gate(&["plan"], &[&web, &new], 2).await?;
        ensure!(report.contains("default/new") && !report.contains("default/web"), "{report}");
        site.gate(&["plan", "--fail-on=disruptive"], &[&web, &new], 0).await?;
        let inner = merged(web.clone(), json!({"spec": {"type": "ClusterIP"}}));
        site.gate(&["plan", "--fail-on=disruptive"], &[&inner], 2).await?;
        let paused = merged(inner, annotated(json!({objects::PAUSED: "true"})));
        site.gate(&["plan", "--fail-on=disruptive"], &[&paused], 2).await?;
        if provider.has_members() {
            let moved =
                merged(web.clone(), json!({"spec": {"ports": [{"name": "http", "port": 8443}]}}));
            let report = site.gate(&["plan"], &[&moved], 2).await?;
            ensure!(report.contains("8443"), "{provider}: {report}");
        }
        for (patch, cause) in [
            (annotated(json!({"ccm.k8s.rs/max-members": "ten"})), "max-members"),
            (json!({"spec": {"loadBalancerSourceRange": []}}), "the nearest field"),
            (json!({"spec": {"loadBalancerClass": "example.com/other"}}), "cannot be changed"),
        ] {
            let report = site.gate(&["plan"], &[&merged(web.clone(), patch)], 1).await?;
            ensure!(report.contains(cause), "{provider}: {report}");
        }
        let port =
            json!({"name": "http", "port": 80, "nodePort": live["spec"]["ports"][0]["nodePort"]});
        let rival = merged(new.clone(), json!({"spec": {"ports": [port]}}));
        let report = site.gate(&["plan"], &[&rival], 1).await?;
        ensure!(report.contains("is taken by Service default/web"), "{provider}: {report}");
        ensure!(site.gate(&["plan"], &[], 1).await?.contains("no object"));

        tokio::time::sleep(SETTLING).await;
        ensure!(site.cloud.balancers(&services).await? == before, "{provider}: the cloud changed");
        ensure!(
            site.cluster.load_balancer_services().await? == services && services.contains(&live)
        );
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_steps_that_plan_prints_for_a_deletion_are_those_that_run() -> Result<()> {
    let keep = annotated(json!({"ccm.k8s.rs/keep-address": "true"}));
    let name = annotated(json!({"ccm.k8s.rs/address-name": "shop"}));
    for &provider in Provider::value_variants() {
        // What the Service has while it is served, and what it gets just before it is deleted.
        for (served, last) in [(&json!({}), &json!({})), (&name, &json!({})), (&json!({}), &keep)] {
            let mut site = Site::new(provider).await?;
            if site.cloud.naming() == Naming::None && served != last {
                continue;
            }
            let controller = site.start_controller().await?;
            site.create(&merged(site.cloud.service("web"), served.clone())).await?;
            controller.stop();
            controller.await;
            site.cluster.patch_service("web", last).await?;
            site.cluster.delete("/api/v1/namespaces/default/services/web").await?;
            let plan: Value = site.start(&["plan", "--output=json"]).await.stdout.parse()?;
            let mut printed = Vec::from_iter(items(&plan["services"][0]["steps"]).iter().map(text));
            ensure!(printed.pop() == Some("remove the finalizer"), "{provider}: {plan}");

            let log = Arc::new(Mutex::new(Vec::new()));
            let lines = log.clone();
            site.host = site.host.clone().with_stderr(move |line| {
                let steps = line.strip_suffix(r#" object="default/web""#);
                lock(&lines)
                    .extend(steps.and_then(|it| it.strip_prefix("INFO ")).map(str::to_owned));
            });
            let _controller = site.start_controller().await?;
            tokio::time::sleep(SETTLING).await;
            ensure!(site.cluster.load_balancer_services().await?.is_empty(), "{provider}");
            let [printed, run] = [printed.join("; "), lock(&log).join("; ")]
                .map(|steps| BTreeSet::from_iter(steps.split("; ").map(str::to_owned)));
            ensure!(printed == run, "{provider}, {served}, {last}: {printed:#?} {run:#?}");
        }
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_cloudstack_region_that_no_label_can_hold_is_a_warning_until_the_node_has_one()
-> Result<()> {
    let (site, region) = (Site::new(Provider::Cloudstack).await?, "topology.kubernetes.io/region");
    let (_, config) = &site.cloud.launch(FILES.as_ref(), Access::Valid).files[0];
    site.host.write_file(&site.config, format!("{config}\nregion = ｅｕ\n"));
    let _controller = site.start_controller().await?;
    tokio::time::sleep(SETTLING).await;
    let (node, warnings) = (site.cluster.initialized(NODE).await?, site.warnings(NODE).await?);
    ensure!(node["metadata"]["labels"][region].is_null(), "{node}");
    ensure!(
        matches!(&warnings[..], [it] if it.contains(region) && it.contains("ｅｕ")),
        "{warnings:?}"
    );
    ensure!(site.start(&["plan"]).await.stdout.contains(region));
    site.cluster.patch_node(NODE, &json!({"metadata": {"labels": {region: "eu"}}})).await?;
    ensure!(!site.start(&["plan"]).await.stdout.contains(region));
    Ok(())
}
