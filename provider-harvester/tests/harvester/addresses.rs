//! Services with an address of their own.

use std::mem::replace;
use std::net::Ipv4Addr;

use anyhow::Result;
use sandbox::objects::{ADDRESS_NAME, KEEP_ADDRESS, condition, ingress, text, uid};
use sandbox::{Effect, Fault, Simulator, Stage, until};
use sandbox_harvester::{BALANCERS, CLUSTER, Harvester, NETWORK, Pool, Tenant, VMS};
use serde_json::{Value, json};

use crate::{IPAM, VIP, annotated, balancer_path, cluster_id, go_stage, marked, settled};

const CREATE: &str = "create loadbalancers";

#[tokio::test]
async fn services_get_and_keep_their_addresses() -> Result<()> {
    let stage = go_stage(1).await?;
    stage.cloud.add_machine("vm").await?;
    let ours = marked(&cluster_id(&stage).await?);
    stage.cloud.add_balancer("guest-default-web-00000000", CLUSTER, "web", ours).await?;
    stage
        .cloud
        .add_balancer(
            "guest-default-gone-00000000",
            CLUSTER,
            "gone",
            json!({"spec": {"ipam": "dhcp"}}),
        )
        .await?;
    stage
        .cloud
        .add_balancer(
            "other-default-web-00000000",
            "other",
            "web",
            json!({"spec": {"ipam": "dhcp"}}),
        )
        .await?;
    let foreign = stage.cloud.foreign().await?;

    let controller = stage.run(&[])?;
    a_replaced_service_inherits_the_last_address(&stage).await?;
    a_full_pool_is_reported_and_waited_out(&stage).await?;
    edits_cause_no_conflict(&stage).await?;
    a_service_chooses_its_pool_but_not_its_address(&stage).await?;
    a_lease_is_mirrored_and_dhcp_cannot_be_left(&stage).await?;
    lost_responses_and_a_manual_deletion_cost_no_address(&stage).await?;
    an_unannounced_service_is_cleaned_up(&stage).await?;
    a_webhook_denial_reaches_the_service(&stage).await?;
    controller.stop().await?;

    let plan = stage.command(&["plan"]).await?.text();
    assert!(
        plan.contains("guest-default-gone-00000000") && !plan.contains("other-default"),
        "{plan}"
    );
    clusters_with_the_default_name_leave_each_other_alone(&stage).await?;
    assert_eq!(stage.cloud.foreign().await?, foreign);
    assert_eq!(stage.cloud.leftovers().await?, [""; 0]);
    Ok(())
}

/// No name leads from an heir to its load balancer, so only a listing can find that.
#[tokio::test]
async fn empty_listings_give_no_name_a_second_address() -> Result<()> {
    let stage = go_stage(8).await?;
    let (cluster, traffic) = (&stage.cluster, stage.cloud.traffic());
    let controller = stage.run(&["--leader-elect=false"])?;
    stage.join("worker").await?;
    cluster.initialized("worker").await?;
    let mut kept = Vec::new();
    for name in ["early", "late"] {
        stage.add_service(name, annotated(json!({KEEP_ADDRESS: "true"}))).await?;
        kept.push(settled(&stage, name).await?.0);
        cluster.remove_service(name).await?;
    }
    stage.add_service("early-heir", annotated(json!({ADDRESS_NAME: "early"}))).await?;
    assert_eq!(cluster.served("early-heir").await?, kept[0]);
    controller.stop().await?;

    traffic.clear();
    // The watch gets to see the VMs, so only a new listing shows that something is wrong.
    let mut has_shown_vms = false;
    traffic.inject(move |call| {
        let is_true =
            call.operation == "list virtualmachines" && !replace(&mut has_shown_vms, true);
        (call.effect == Effect::List && !is_true).then_some(Fault::EmptyListing)
    });
    let controller = stage.run(&["--leader-elect=false"])?;
    stage.add_service("late-heir", annotated(json!({ADDRESS_NAME: "late"}))).await?;
    until("it refuses or writes", || async {
        Ok(!warnings(&stage, "late-heir").await?.is_empty() || traffic.count(CREATE) > 0)
    })
    .await?;
    assert_eq!(traffic.writes(), [""; 0]);
    cluster.wait_event("late-heir", "MachinesNotVisible").await?;

    // The watch has no reason to list again.
    traffic.heal();
    assert_eq!([cluster.served("early-heir").await?, cluster.served("late-heir").await?], *kept);
    assert_eq!((traffic.count(CREATE), stage.cloud.bookings().len()), (0, 2));
    controller.stop().await
}

async fn warnings(stage: &Stage<Harvester>, service: &str) -> Result<Vec<String>> {
    let events = stage.cluster.events(service).await?.into_iter();
    Ok(events.filter(|event| event.kind == "Warning").map(|event| event.message).collect())
}

/// harvester/harvester#11345
async fn a_replaced_service_inherits_the_last_address(stage: &Stage<Harvester>) -> Result<()> {
    stage.add_service("web", Value::Null).await?;
    assert_eq!(settled(stage, "web").await?.0, "192.0.2.10");
    stage.cluster.wait_gone(&format!("{BALANCERS}/guest-default-web-00000000")).await
}

async fn a_full_pool_is_reported_and_waited_out(stage: &Stage<Harvester>) -> Result<()> {
    stage.cloud.traffic().clear();
    stage.add_service("waiting", Value::Null).await?;
    let says_why = |service: &Value| {
        text(&condition(service, "LoadBalancerReady")["message"]).contains("pool is full")
    };
    stage.cluster.wait_service("waiting", "says why it waits", says_why).await?;
    assert_eq!(
        stage.cluster.wait_event("waiting", "no IP addresses available").await?.reason,
        "SyncLoadBalancerFailed"
    );
    let report = stage.command(&["check"]).await?.expect_code(1)?.text();
    assert!(report.contains("default/waiting") && report.contains("pool is full"), "{report}");
    assert_eq!(stage.cloud.traffic().writes(), [CREATE]);

    let tenant = Tenant { project: "*".into(), namespace: "*".into(), cluster: CLUSTER.into() };
    stage
        .cloud
        .add_pool(
            Pool::global("more", Ipv4Addr::new(192, 0, 2, 100), 20).scoped(NETWORK, tenant, 1),
        )
        .await?;
    assert_eq!(settled(stage, "waiting").await?.0, "192.0.2.100");
    Ok(())
}

async fn a_service_chooses_its_pool_but_not_its_address(stage: &Stage<Harvester>) -> Result<()> {
    let (cluster, pool) = (&stage.cluster, |name| annotated(json!({"ccm.k8s.rs/pool": name})));
    let tenant = Tenant { project: "*".into(), namespace: "*".into(), cluster: "other".into() };
    let dmz = Pool::global("dmz", Ipv4Addr::new(192, 0, 2, 200), 2).scoped(NETWORK, tenant, 2);
    stage.cloud.add_pool(dmz).await?;
    stage.add_service("picky", pool("dnz")).await?;
    let is_hidden = |it: &Value| it["metadata"]["annotations"]["kube-vip.io/ignore"] == "true";
    cluster.wait_event("picky", "no IP pool has that name").await?;
    cluster.wait_service("picky", "is hidden from kube-vip", is_hidden).await?;
    cluster.patch_service("picky", &pool("dmz")).await?;
    assert_eq!(settled(stage, "picky").await?.0, "192.0.2.200");
    cluster.patch_service("picky", &pool("more")).await?;
    assert_eq!(cluster.wait_event("picky", "keeps its address").await?.reason, "AnnotationIgnored");

    stage.add_service("asking", json!({"spec": {"loadBalancerIP": "203.0.113.1"}})).await?;
    let is_pooled = |it: &Value| ingress(it).first().is_some_and(|ip| ip.starts_with("192.0.2.1"));
    cluster.wait_service("asking", "is at an address of the pool", is_pooled).await?;
    assert!(!warnings(stage, "asking").await?.concat().contains("no longer shows"));
    Ok(())
}

/// harvester/harvester#9019
async fn edits_cause_no_conflict(stage: &Stage<Harvester>) -> Result<()> {
    let traffic = stage.cloud.traffic();
    traffic.clear();
    stage.add_service("edited", Value::Null).await?;
    let edits = std::cell::Cell::new(0);
    until("the Service is served between edits", || async {
        let edit =
            json!({"metadata": {"labels": {"edit": edits.replace(edits.get() + 1).to_string()}}});
        Ok(!ingress(&stage.cluster.patch_service("edited", &edit).await?).is_empty())
    })
    .await?;
    settled(stage, "edited").await?;
    // Harvester's own controller can conflict with itself over a pool that it has just written.
    let mut warnings = warnings(stage, "edited").await?;
    warnings.retain(|it| !it.contains("fail to get ip from pool more"));
    assert_eq!((warnings, traffic.count(CREATE)), (Vec::new(), 1));
    Ok(())
}

async fn a_lease_is_mirrored_and_dhcp_cannot_be_left(stage: &Stage<Harvester>) -> Result<()> {
    stage.add_service("leased", annotated(json!({IPAM: "dhcp"}))).await?;
    let (lease, balancer) = settled(stage, "leased").await?;
    let annotations = stage.cluster.service("leased").await?["metadata"]["annotations"].take();
    assert_eq!(
        (text(&annotations[VIP]), text(&annotations["kube-vip.io/requestedIP"])),
        ("0.0.0.0", &*lease)
    );
    assert_eq!(balancer["status"]["allocatedAddress"]["ip"], "0.0.0.0");

    stage.cluster.patch_service("leased", &annotated(json!({IPAM: "pool"}))).await?;
    assert_eq!(
        stage.cluster.wait_event("leased", "cannot change a load balancer to pool").await?.kind,
        "Warning"
    );
    assert_eq!(settled(stage, "leased").await?, (lease, balancer));
    Ok(())
}

/// Go deletes the load balancer after any such failure.
async fn lost_responses_and_a_manual_deletion_cost_no_address(
    stage: &Stage<Harvester>,
) -> Result<()> {
    let traffic = stage.cloud.traffic();
    traffic.clear();
    traffic.fail(CREATE, 1, Fault::LostAnswer);
    traffic.fail("update loadbalancers", 1, Fault::Status(503));
    stage.add_service("unlucky", Value::Null).await?;
    let (address, first) = settled(stage, "unlucky").await?;
    assert_eq!(traffic.count("delete loadbalancers"), 0);

    let path = balancer_path(stage, "unlucky").await?;
    stage.cluster.delete(&path).await?;
    let is_rebuilt =
        |new: &Value| uid(new) != uid(&first) && new["status"]["allocatedAddress"]["ip"] == address;
    stage.cluster.wait_for(&path, "is back with its address", is_rebuilt).await?;

    stage.cluster.patch_service("unlucky", &annotated(json!({VIP: null}))).await?;
    let is_mended = |service: &Value| service["metadata"]["annotations"][VIP] == address;
    stage.cluster.wait_service("unlucky", "has its annotation back", is_mended).await.map(drop)
}

/// Go takes a load balancer with no `status.address` for absent, and leaves it behind.
async fn an_unannounced_service_is_cleaned_up(stage: &Stage<Harvester>) -> Result<()> {
    let before = stage.cloud.bookings();
    stage.add_service("ignored", annotated(json!({"kube-vip.io/ignore": "true"}))).await?;
    let has_address = |service: &Value| !text(&service["metadata"]["annotations"][VIP]).is_empty();
    let service =
        stage.cluster.wait_service("ignored", "is handed to kube-vip", has_address).await?;
    assert!(ingress(&service).is_empty());
    until("its address is booked", || async { Ok(stage.cloud.bookings() != before) }).await?;
    let path = balancer_path(stage, "ignored").await?;
    stage.cluster.remove_service("ignored").await?;
    stage.cluster.wait_gone(&path).await?;
    until("its address is released", || async { Ok(stage.cloud.bookings() == before) }).await
}

async fn a_webhook_denial_reaches_the_service(stage: &Stage<Harvester>) -> Result<()> {
    stage.cloud.add_machine("doomed").await?;
    let mark = |value: Option<&str>| {
        annotated(json!({"harvesterhci.io/removeAllPersistentVolumeClaims": value}))
    };
    let vm = format!("{VMS}/doomed");
    stage.cluster.patch(&vm, &mark(Some("true"))).await?;
    stage.add_service("too-late", Value::Null).await?;
    assert_eq!(stage.cluster.wait_event("too-late", "is being removed").await?.kind, "Warning");
    stage.cluster.remove_service("too-late").await?;
    // Harvester deletes every load balancer of the cluster along with a VM that has this mark.
    stage.cluster.patch(&vm, &mark(None)).await?;
    stage.cloud.remove_machine("doomed").await
}

async fn clusters_with_the_default_name_leave_each_other_alone(
    stage: &Stage<Harvester>,
) -> Result<()> {
    let name = "kubernetes-default-twin-00000000";
    let theirs = stage
        .cloud
        .add_balancer(name, "kubernetes", "twin", json!({"spec": {"ipam": "dhcp"}}))
        .await?;
    let flags = [
        "--cluster-name=\"kubernetes\"",
        "--load-balancer-class=twins",
        "--ignore-classless-services",
    ];
    let controller = stage.run(&flags)?;
    let twin = json!({"metadata": {"annotations": {IPAM: "dhcp"}}, "spec": {"loadBalancerClass": "twins"}});
    stage.add_service("twin", twin).await?;
    stage.cluster.served("twin").await?;
    stage.cluster.remove_service("twin").await?;
    controller.stop().await?;
    let plan = stage.command(&[&["plan"], &flags[..]].concat()).await?.text();
    assert!(plan.contains(name) && plan.contains("another cluster"), "{plan}");
    let path = format!("{BALANCERS}/{name}");
    assert_eq!(stage.cluster.get(&path).await?, theirs);
    stage.cluster.delete(&path).await?;
    stage.cluster.wait_gone(&path).await
}
