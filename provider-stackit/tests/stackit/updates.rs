//! Updates: their steps, and clouds that store or refuse them in ways of their own.

use anyhow::Result;
use ccm_core::{Ingress, Outcome, Service, StepAction};
use sandbox::Simulator;
use sandbox::objects::KEEP_ADDRESS;
use sandbox_stackit::Quirk;
use serde_json::{Value, json};

use crate::rig::{NAME, Rig, annotated, assert_mentions, failure, made_by_go, nodes, served, web};

const UPDATE: &str = "UpdateLoadBalancer";

fn restricted() -> Service {
    web(json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}}))
}

#[tokio::test]
async fn a_step_is_disruptive_if_it_interrupts_a_port() -> Result<()> {
    let rig = Rig::new().await?;
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    let provider = rig.connect().await?;
    let port = |name, port| json!({"name": name, "port": port, "nodePort": 30000 + port});
    let ports = |ports| web(json!({"spec": {"ports": ports}}));
    for (service, members, is_disruptive) in [
        (web(json!({})), 1, false),
        (restricted(), 2, false),
        (ports(json!([port("http", 80), port("https", 443)])), 2, false),
        (ports(json!([port("http", 81)])), 2, true),
        (annotated(json!({"lb.stackit.cloud/tcp-proxy-protocol": "true"})), 2, true),
        (web(json!({})), 0, true),
    ] {
        let [step] = &provider.plan_steps(&service, &nodes(members)).await?[..] else { panic!() };
        assert_eq!(
            (step.action, step.is_disruptive),
            (StepAction::Update, is_disruptive),
            "{step:?}"
        );
        assert_eq!(step.resource, format!("load balancer {NAME}"));
    }
    let [step] = &provider.delete(&mut web(json!({}))).await.steps[..] else { panic!() };
    assert_eq!((step.action, step.is_disruptive), (StepAction::Delete, true));
    Ok(())
}

#[tokio::test]
async fn a_restriction_is_read_back_before_the_service_is_ready() -> Result<()> {
    let rig = Rig::new().await?;
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    let provider = rig.connect().await?;
    rig.cloud
        .configure(|it| it.rewrite = Some(|body| body["options"]["accessControl"] = json!({})));
    for _ in 0..2 {
        let report = provider.ensure_once(&mut restricted(), &nodes(2)).await;
        assert_mentions(&report.descriptions().concat(), &["admit 192.0.2.0/24"]);
        assert!(matches!(report.outcome?, Outcome::Pending { .. }));
    }
    rig.cloud.configure(|settings| settings.rewrite = None);
    rig.calls();
    served(provider.ensure(&mut restricted(), &nodes(2)).await)?;
    assert_eq!(rig.calls(), ["GetLoadBalancer", UPDATE, "GetLoadBalancer"]);
    Ok(())
}

#[tokio::test]
async fn a_load_balancer_that_lacks_its_restriction_is_not_published() -> Result<()> {
    let rig = Rig::new().await?;
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    let provider = rig.connect().await?;
    for (mut service, is_published) in [(web(json!({})), true), (restricted(), false)] {
        service.status.load_balancer.ingress.push(Ingress::ip("192.0.2.1"));
        provider.ensure_partly(&mut service, &nodes(3), 0).await.outcome?;
        let shown = json!(service.ingress()[0].ip);
        assert_eq!(shown == rig.balancer()["externalAddress"], is_published);
    }
    Ok(())
}

#[tokio::test]
async fn an_idle_timeout_over_the_limit_is_accepted_where_it_is_held_already() -> Result<()> {
    let rig = Rig::with(&[Quirk::AcceptsLongIdleTimeouts]).await?;
    let listener = json!({
        "displayName": "http", "port": 80, "protocol": "PROTOCOL_UDP", "targetPool": "http",
        "udp": {"idleTimeout": "900s"},
    });
    rig.cloud.create_load_balancer(made_by_go(json!({"listeners": [listener]})))?;
    let provider = rig.connect().await?;
    let service = |timeout, ranges: Value| {
        let port = json!({"name": "http", "port": 80, "nodePort": 30080, "protocol": "UDP"});
        web(json!({
            "metadata": {"annotations": {"lb.stackit.cloud/udp-idle-timeout": timeout}},
            "spec": {"ports": [port], "loadBalancerSourceRanges": ranges},
        }))
    };
    served(provider.ensure(&mut service("15m", json!([])), &nodes(2)).await)?;
    assert_eq!(rig.writes(), [""; 0]);
    served(provider.ensure(&mut service("15m", json!(["192.0.2.0/24"])), &nodes(2)).await)?;
    assert_eq!(
        rig.balancer()["options"]["accessControl"]["allowedSourceRanges"][0],
        "192.0.2.0/24"
    );
    let longer = provider.ensure(&mut service("16m", json!([])), &nodes(2)).await;
    assert_mentions(&failure(longer), &["960s", "write 120s or less"]);
    Ok(())
}

async fn refusing_ephemeral_updates() -> Result<Rig> {
    let rig = Rig::new().await?;
    rig.cloud.configure(|settings| settings.refuses_ephemeral_updates = true);
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    Ok(rig)
}

#[tokio::test]
async fn where_an_ephemeral_address_bars_updates_targets_change_pool_by_pool() -> Result<()> {
    let mut rig = refusing_ephemeral_updates().await?;
    let provider = rig.connect().await?;
    served(provider.ensure(&mut web(json!({})), &nodes(3)).await)?;
    assert_eq!(
        (rig.targets().len(), rig.writes()),
        (3, vec![UPDATE.into(), "UpdateTargetPool".into()])
    );
    let mut invalid = annotated(json!({"lb.stackit.cloud/service-plan-id": "huge"}));
    assert_mentions(&failure(provider.ensure(&mut invalid, &nodes(1)).await), &["not a plan"]);
    assert_eq!(rig.targets().len(), 1);

    rig.flags.push("--mark-existing".to_owned());
    let marking = rig.connect().await?.ensure(&mut web(json!({})), &nodes(1)).await;
    assert_mentions(&failure(marking), &["is ephemeral", "--mark-existing"]);
    assert_eq!(rig.balancer()["options"]["ephemeralAddress"], true);
    Ok(())
}

#[tokio::test]
async fn where_an_ephemeral_address_bars_updates_an_edit_makes_it_static_and_says_so() -> Result<()>
{
    let rig = refusing_ephemeral_updates().await?;
    let (provider, address) = (rig.connect().await?, rig.balancer()["externalAddress"].clone());
    let report = provider.ensure(&mut restricted(), &nodes(2)).await;
    let notice = report.notices.iter().find(|it| it.reason == "AddressMadeStatic").unwrap();
    assert_mentions(&notice.message, &[address.as_str().unwrap(), "external-address"]);
    assert_eq!(served(report)?, address);
    assert_eq!(
        rig.balancer()["options"]["accessControl"]["allowedSourceRanges"][0],
        "192.0.2.0/24"
    );

    rig.calls();
    assert_eq!(served(provider.ensure(&mut web(json!({})), &nodes(3)).await)?, address);
    let mut adopted = annotated(json!({"lb.stackit.cloud/external-address": address}));
    let report = provider.ensure(&mut adopted, &nodes(3)).await;
    assert!(report.notices.iter().all(|notice| !notice.is_warning));
    assert_eq!(rig.writes(), [UPDATE, UPDATE]);
    Ok(())
}

#[tokio::test]
async fn a_name_that_is_withdrawn_before_the_address_has_it_leaks_nothing() -> Result<()> {
    let (rig, mut service) = (Rig::new().await?, annotated(json!({KEEP_ADDRESS: "true"})));
    rig.cloud.create_load_balancer(made_by_go(json!({})))?;
    rig.cloud.add_server("w1");
    let provider = rig.connect().await?;
    provider.ensure_once(&mut service, &nodes(2)).await.outcome?;
    assert_eq!(rig.writes(), [UPDATE]);
    service.metadata.annotations.remove(KEEP_ADDRESS);
    served(provider.ensure(&mut service, &nodes(2)).await)?;
    assert_eq!(provider.delete(&mut service).await.outcome?, Outcome::Removed);
    assert_eq!(rig.cloud.leftovers().await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn an_address_that_we_made_static_goes_with_its_service_unless_kept_or_asked_for()
-> Result<()> {
    let by_number = "lb.stackit.cloud/external-address";
    for (key, stays) in [("example.com/other", false), (KEEP_ADDRESS, true), (by_number, true)] {
        // The deletion is also cut off after each of its writes, and then resumed.
        for writes in 0..4 {
            let (rig, mut service) = (refusing_ephemeral_updates().await?, restricted());
            rig.cloud.add_server("w1");
            let provider = rig.connect().await?;
            let address = served(provider.ensure(&mut service, &nodes(2)).await)?;
            assert_eq!(rig.balancer()["options"]["ephemeralAddress"], false);
            let value = if key == by_number { address.clone() } else { "true".to_owned() };
            service.metadata.annotations.insert(key.to_owned(), value);
            provider.delete_partly(&mut service, writes).await.outcome?;
            assert_eq!(provider.delete(&mut service).await.outcome?, Outcome::Removed);
            let left = rig.cloud.leftovers().await?;
            assert_eq!(left.concat().contains(&address), stays, "{key}, {writes}: {left:?}");
        }
    }
    Ok(())
}
