//! Nodes and their VMs.

use anyhow::Result;
use ccm_core::Presence;
use ccm_core::testing::{Harness, node};
use sandbox::objects::{self, addresses, has_taint, is_initialized};
use sandbox::{Access, Fault, Simulator, Stage, until};
use sandbox_harvester::{Harvester, VMIS, VMS, Vm};
use serde_json::{Value, json};

use crate::bare_stage;

const ZONE: &str = "topology.kubernetes.io/zone";
const ASK_AGENT: &str = "get guestosinfo";

#[tokio::test]
async fn nodes_follow_their_vms() -> Result<()> {
    let stage = bare_stage(1).await?;
    let controller = stage.run(&[])?;
    a_joining_node_costs_no_request(&stage).await?;
    addresses_follow_the_nic_and_outlast_a_silent_agent(&stage).await?;
    a_node_is_found_by_hostname_and_follows_a_migration(&stage).await?;
    another_clusters_namesake_is_not_taken(&stage).await?;
    a_services_address_never_becomes_the_nodes(&stage).await?;
    controller.stop().await?;

    let controller = stage.run(&[])?;
    after_a_restart_the_provider_id_decides(&stage).await?;
    controller.stop().await?;
    without_the_vmi_controller_no_agent_is_asked(&stage).await
}

async fn register(stage: &Stage<Harvester>, name: &str) -> Result<()> {
    stage.cluster.add_node(&objects::node(name)).await.map(drop)
}

async fn wait_for_ip(stage: &Stage<Harvester>, node: &str, ip: &str) -> Result<Value> {
    stage
        .cluster
        .wait_node(node, "has its new address", |node| addresses(node, "InternalIP") == [ip])
        .await
}

/// harvester/harvester#7275
async fn a_joining_node_costs_no_request(stage: &Stage<Harvester>) -> Result<()> {
    let ips = ["192.0.2.10", "2001:db8::10", "fe80::1"].map(String::from).to_vec();
    let id = stage.cloud.add_vm(&Vm { ips, ..Vm::new("dual", "") }).await?;
    register(stage, "dual").await?;
    let node = stage.cluster.initialized("dual").await?;
    assert_eq!(node["spec"]["providerID"], id);
    assert_eq!(addresses(&node, "InternalIP"), ["192.0.2.10", "2001:db8::10"]);
    assert_eq!(
        (addresses(&node, "Hostname"), addresses(&node, "ExternalIP")),
        (vec!["dual"], vec![])
    );
    assert_eq!(node["metadata"]["labels"][ZONE], "north-1");
    assert_eq!(node["metadata"]["labels"]["topology.kubernetes.io/region"], "north");

    stage.join("second").await?;
    stage.cluster.initialized("second").await?;
    let mut counts = stage.cloud.traffic().counts();
    counts.retain(|operation, _| !operation.starts_with("watch") && !operation.starts_with("list"));
    assert!(
        counts.is_empty() && stage.cloud.traffic().count("list virtualmachines") <= 2,
        "{counts:?}"
    );
    Ok(())
}

/// Go untaints such a Node with no address, and wipes the addresses of an old one.
async fn addresses_follow_the_nic_and_outlast_a_silent_agent(
    stage: &Stage<Harvester>,
) -> Result<()> {
    let silent = Vm { ips: Vec::new(), ..Vm::new("late", "") };
    register(stage, "late").await?;
    stage.cloud.add_vm(&silent).await?;
    assert_eq!(stage.cluster.wait_event("late", "qemu-guest-agent").await?.kind, "Warning");
    assert!(!stage.cluster.node("late").await?.is_some_and(|node| is_initialized(&node)));

    stage.cloud.update_vm(&Vm::new("late", "192.0.2.20")).await?;
    assert_eq!(addresses(&stage.cluster.initialized("late").await?, "InternalIP"), ["192.0.2.20"]);

    // The new zone shows that the controller has seen the report without addresses.
    let quiet =
        json!({"metadata": {"annotations": {ZONE: "north-2"}}, "status": {"interfaces": null}});
    stage.cluster.patch(&format!("{VMIS}/late"), &quiet).await?;
    let node = stage
        .cluster
        .wait_node("late", "has moved", |node| node["metadata"]["labels"][ZONE] == "north-2")
        .await?;
    assert_eq!(addresses(&node, "InternalIP"), ["192.0.2.20"]);
    stage.cloud.update_vm(&Vm::new("late", "192.0.2.21")).await?;
    wait_for_ip(stage, "late", "192.0.2.21").await.map(drop)
}

/// harvester/harvester#4947, harvester/harvester#11580
async fn a_node_is_found_by_hostname_and_follows_a_migration(
    stage: &Stage<Harvester>,
) -> Result<()> {
    let traffic = stage.cloud.traffic();
    let mut vm =
        Vm { hostname: None, zone: "zone-a".into(), ..Vm::new("demo-pool1-x1", "192.0.2.30") };
    let id = stage.cloud.add_vm(&vm).await?;
    traffic.clear();
    register(stage, "alpha").await?;
    until("the agent has failed to respond", || async {
        Ok(traffic.calls().iter().any(|call| call.status == Some(409)))
    })
    .await?;
    vm.hostname = Some("alpha".into());
    stage.cloud.update_vm(&vm).await?;
    let node = stage.cluster.initialized("alpha").await?;
    assert_eq!(
        (&node["spec"]["providerID"], addresses(&node, "InternalIP")),
        (&json!(id), vec!["192.0.2.30"])
    );
    let asked = traffic.calls().into_iter().filter(|call| call.operation == ASK_AGENT);
    assert!(
        asked.into_iter().all(|call| call.uri.contains(&vm.name)),
        "a VM that has its Node was asked"
    );

    stage.clear_counts()?;
    stage.cloud.update_vm(&Vm { zone: "zone-b".into(), ..vm }).await?;
    let node = stage
        .cluster
        .wait_node("alpha", "has moved", |node| node["metadata"]["labels"][ZONE] == "zone-b")
        .await?;
    assert!(is_initialized(&node));
    let mut others = stage.cluster.writes()?;
    others.retain(|write| write.resource.starts_with("nodes") && write.name != "alpha");
    assert_eq!((others, traffic.count(ASK_AGENT)), (Vec::new(), 0));
    Ok(())
}

async fn another_clusters_namesake_is_not_taken(stage: &Stage<Harvester>) -> Result<()> {
    stage.cloud.add_vm(&Vm { cluster: "other".into(), ..Vm::new("beta", "192.0.2.40") }).await?;
    let ours = Vm { hostname: Some("beta".into()), ..Vm::new("demo-pool1-x2", "192.0.2.41") };
    let id = stage.cloud.add_vm(&ours).await?;
    // Once a later VM's Node is initialised, the controller's caches hold both.
    stage.join("third").await?;
    stage.cluster.initialized("third").await?;
    register(stage, "beta").await?;
    assert_eq!(stage.cluster.initialized("beta").await?["spec"]["providerID"], id);
    Ok(())
}

async fn a_services_address_never_becomes_the_nodes(stage: &Stage<Harvester>) -> Result<()> {
    stage.add_service("web", Value::Null).await?;
    let (vip, own) = (&*stage.cluster.served("web").await?, "192.0.2.60");
    let listing = |ips: &[&str], zone: &str| Vm {
        ips: ips.iter().map(ToString::to_string).collect(),
        zone: zone.into(),
        ..Vm::new("holder", "")
    };
    stage.cloud.add_vm(&listing(&[vip, own], "zone-0")).await?;
    register(stage, "holder").await?;
    assert_eq!(addresses(&stage.cluster.initialized("holder").await?, "InternalIP"), [own]);
    let reports: [&[&str]; 5] =
        [&[own], &[vip, own], &[vip], &["192.0.2.61", own], &["2001:db8::60"]];
    for (number, ips) in (1..).zip(reports) {
        // The new zone shows that the controller has seen the report.
        let zone = format!("zone-{number}");
        stage.cloud.update_vm(&listing(ips, &zone)).await?;
        let has_moved = |node: &Value| node["metadata"]["labels"][ZONE] == zone;
        let node = stage.cluster.wait_node("holder", "has moved", has_moved).await?;
        assert_eq!(addresses(&node, "InternalIP"), [own], "{ips:?}");
    }
    stage.cloud.update_vm(&listing(&[vip, "192.0.2.62"], "zone-0")).await?;
    wait_for_ip(stage, "holder", "192.0.2.62").await.map(drop)
}

/// harvester/harvester#11683. Go forgets hostnames on a restart, and takes a new VM for its namesake.
async fn after_a_restart_the_provider_id_decides(stage: &Stage<Harvester>) -> Result<()> {
    stage.cloud.traffic().clear();
    stage.cluster.set_ready("alpha", false).await?;
    stage.cloud.update_vm(&Vm::new("demo-pool1-x1", "192.0.2.31")).await?;
    wait_for_ip(stage, "alpha", "192.0.2.31").await?;

    stage.cloud.remove_machine("second").await?;
    stage.cloud.add_machine("second").await?;
    let warning = stage.cluster.wait_event("second", "MachineGone").await?;
    assert_eq!(warning.kind, "Warning");
    let plan = stage.command(&["plan"]).await?.text();
    assert!(plan.contains("second") && plan.contains("made again"), "{plan}");
    stage.cluster.set_ready("second", false).await?;
    assert_eq!(stage.cluster.wait_event("second", "DeletingNodeFailed").await?.kind, "Warning");
    let events = stage.cluster.events("alpha").await?;
    assert!(!events.iter().any(|event| event.reason.starts_with("Deleting")), "{events:?}");
    assert_eq!(stage.cloud.traffic().count(ASK_AGENT), 0);
    stage.join("fourth").await?;
    stage.cluster.initialized("fourth").await.map(drop)
}

async fn without_the_vmi_controller_no_agent_is_asked(stage: &Stage<Harvester>) -> Result<()> {
    stage
        .cloud
        .add_vm(&Vm { hostname: Some("gamma".into()), ..Vm::new("demo-pool1-x3", "192.0.2.50") })
        .await?;
    let gamma = node(objects::node("gamma"));
    let disabled = connect(stage, &["--disable-vmi-controller"]).await?;
    assert_eq!(disabled.lookup(&gamma).await?, Presence::Unlisted);
    assert_eq!(stage.cloud.traffic().count(ASK_AGENT), 0);
    assert_eq!(vm_name(connect(stage, &[]).await?.lookup(&gamma).await?), "demo-pool1-x3");
    Ok(())
}

async fn connect(stage: &Stage<Harvester>, flags: &[&str]) -> Result<Harness> {
    let mut arguments = stage.cloud.launch(stage.files.path(), Access::Valid).args;
    arguments.extend(flags.iter().map(ToString::to_string));
    Ok(Harness::connect(&provider_harvester::Harvester, &arguments, &[]).await?)
}

fn vm_name(presence: Presence) -> String {
    match presence {
        Presence::Found(instance) => instance.name,
        other => format!("{other:?}"),
    }
}

#[tokio::test]
async fn only_harvesters_own_word_makes_a_vm_gone() -> Result<()> {
    let stage = bare_stage(1).await?;
    let (cloud, traffic) = (&stage.cloud, stage.cloud.traffic());
    let with_id =
        |name, id: &str| node(json!({"metadata": {"name": name}, "spec": {"providerID": id}}));
    let machine = cloud.add_machine("vm").await?;
    let (renamed, stranger) =
        (with_id("alpha", &machine.provider_id), with_id("vm", "harvester://unknown"));
    let provider = connect(&stage, &[]).await?;

    assert_eq!(provider.lookup_directly(&with_id("vm", "metal://7")).await?, Presence::NotOurs);
    // No look-up has linked this Node to its VM yet, so it takes a listing to find.
    assert_eq!(vm_name(provider.lookup_directly(&renamed).await?), "vm");
    assert_eq!(provider.lookup(&with_id("beta", "harvester://new")).await?, Presence::Unlisted);
    // The VM of its name is another machine.
    assert_eq!(provider.lookup(&stranger).await?, Presence::Gone);
    assert_eq!(provider.lookup_directly(&stranger).await?, Presence::Gone);

    // No failure is taken for absence.
    for fault in [
        Fault::Status(401),
        Fault::Status(404),
        Fault::Html(404),
        Fault::Html(200),
        Fault::CutOff,
        Fault::Endless,
    ] {
        traffic.fail("get virtualmachines", 1, fault);
        assert!(provider.lookup_directly(&renamed).await.is_err(), "{fault:?}");
    }
    traffic.fail("list virtualmachines", 1, Fault::Html(404));
    assert!(provider.lookup_directly(&stranger).await.is_err());

    // A VM with no VMI exists, is stopped, and has nothing to say about addresses or zone.
    cloud.set_running("vm", false).await?;
    until("the VM shows as stopped", || async {
        let Presence::Found(instance) = provider.lookup(&renamed).await? else { return Ok(false) };
        Ok(instance.is_stopped && instance.addresses.is_empty() && instance.zone.is_empty())
    })
    .await?;

    cloud.remove_machine("vm").await?;
    traffic.clear();
    assert_eq!(provider.lookup_directly(&renamed).await?, Presence::Gone);
    assert_eq!(
        (traffic.count("get virtualmachines"), traffic.count("list virtualmachines")),
        (1, 0)
    );

    let flag = format!(
        "--cloud-config={}",
        stage.files.write("foreign", cloud.kubeconfig("theirs"))?.display()
    );
    let error = connect(&stage, &[&flag]).await?.list().await.unwrap_err().to_string();
    assert!(error.contains("403") && error.contains("check that theirs"), "{error}");
    Ok(())
}

#[tokio::test]
async fn only_a_vm_that_has_stopped_running_is_out_of_service() -> Result<()> {
    let stage = bare_stage(1).await?;
    let controller = stage.run(&["--taint-out-of-service"])?;
    for (name, phase, is_out_of_service) in [
        ("paused", Some("Running"), false),
        ("unreachable", Some("Unknown"), false),
        ("crashed", Some("Failed"), true),
        ("halted", Some("Succeeded"), true),
        ("stopped", None, true),
    ] {
        stage.join(name).await?;
        stage.cluster.initialized(name).await?;
        if let Some(phase) = phase {
            stage
                .cluster
                .patch(&format!("{VMIS}/{name}"), &json!({"status": {"phase": phase}}))
                .await?;
            stage
                .cluster
                .patch(&format!("{VMS}/{name}"), &json!({"status": {"ready": null}}))
                .await?;
        } else {
            stage.cloud.set_running(name, false).await?;
        }
        stage.cluster.set_ready(name, false).await?;
        let out_of_service = "node.kubernetes.io/out-of-service";
        let last = if is_out_of_service {
            out_of_service
        } else {
            "node.cloudprovider.kubernetes.io/shutdown"
        };
        let node =
            stage.cluster.wait_node(name, "is tainted", |node| has_taint(node, last)).await?;
        assert_eq!(has_taint(&node, out_of_service), is_out_of_service, "{name}");
    }
    controller.stop().await
}
