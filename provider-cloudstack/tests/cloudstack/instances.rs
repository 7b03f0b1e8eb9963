//! Finding a Node's VM, and the one response that may delete a Node.

use anyhow::{Context, Result, bail};
use ccm_core::{Instance, NodeAddress, Presence};
use sandbox::Fault;
use sandbox_cloudstack::Role;
use serde_json::json;

use crate::world::*;

fn found(presence: Presence) -> Result<Instance> {
    match presence {
        Presence::Found(instance) => Ok(*instance),
        other => bail!("{other:?}"),
    }
}

/// With `cloudstack:///`, apache/cloudstack-kubernetes-provider#37.
#[tokio::test(start_paused = true)]
async fn every_form_of_provider_id_finds_the_vm() -> Result<()> {
    let world = World::with(|cloud| cloud.settings.role = Role::RootAdmin).await?;
    let id = world.cloud().add_vm("Shop-1");
    let by_id = [
        format!("external-cloudstack://{id}"),
        format!("cloudstack:///{}", id.to_uppercase()),
        id.clone(),
    ];
    let by_name = ["", "external-cloudstack", "cloudstack:///zone-1/i-2-7-VM"];
    for node in by_id
        .iter()
        .map(|id| node("renamed", id))
        .chain(by_name.map(|id| node("shop-1.example.com", id)))
    {
        for presence in
            [world.provider.lookup(&node).await?, world.provider.lookup_directly(&node).await?]
        {
            let instance = found(presence)?;
            assert_eq!(instance.provider_id, by_id[0]);
            assert_eq!(instance.addresses, [NodeAddress::internal("10.1.0.4")]);
            assert_eq!(
                [instance.instance_type, instance.zone, instance.region],
                ["MediumInstance", "zone-1", "zone-1"]
            );
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn nodes_that_join_together_share_one_listing() -> Result<()> {
    let mut world = World::new().await?;
    (0..200).for_each(|number| drop(world.join(&format!("node-{number}"))));
    let since = ccm_core::Freshness::Since(tokio::time::Instant::now());
    let instances = world.provider.cloud().instances().context("no instances")?;
    for presence in
        futures::future::join_all(world.nodes.iter().map(|node| instances.lookup(node, since)))
            .await
    {
        found(presence?)?;
    }
    assert_eq!(world.traffic().total(), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_name_never_proves_absence_nor_matches_in_part() -> Result<()> {
    let world = World::with(|cloud| cloud.settings.version = "4.15.2.0".into()).await?;
    assert_eq!(world.provider.lookup_directly(&node("w1", "metal://7")).await?, Presence::NotOurs);
    assert_eq!(world.traffic().total(), 0);

    world.cloud().add_vm("web-10");
    for id in ["", "external-cloudstack", "vm-123"] {
        assert_eq!(world.provider.lookup_directly(&node("web-1", id)).await?, Presence::Unlisted);
    }
    let twin = world.cloud().add_vm("W1");
    later().await;
    assert_says(
        world.provider.lookup(&node("w1", "")).await.err().context("it worked")?,
        &["2 VMs are named", "--provider-id"],
    );
    world.cloud().vms.entry(twin).and_modify(|vm| vm.state = "Destroyed".into());
    later().await;
    assert_eq!(found(world.provider.lookup(&node("w1", "")).await?)?.name, "w1");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_vm_is_gone_only_when_the_server_says_so() -> Result<()> {
    let mut world = World::new().await?;
    let id = world.join("w3");
    let (provider, w3) = (&world.provider, &world.nodes[2]);
    for fault in
        [Fault::Status(431), Fault::Status(404), Fault::Html(200), Fault::CutOff, Fault::Disconnect]
    {
        world.traffic().fail("*", 1, fault);
        assert!(provider.lookup_directly(w3).await.is_err(), "{fault:?}");
    }
    world.traffic().fail("*", 1, Fault::EmptyListing);
    assert_eq!(provider.lookup(w3).await?, Presence::Unlisted);

    let set_state = |state: &str| {
        drop(world.cloud().vms.entry(id.clone()).and_modify(|vm| vm.state = state.into()))
    };
    for state in ["Stopped", "Error", "Migrating"] {
        set_state(state);
        assert_eq!(found(provider.lookup_directly(w3).await?)?.is_stopped, state == "Stopped");
    }
    world.cloud().vms.entry(id.clone()).and_modify(|vm| vm.nics.clear());
    assert_says(provider.lookup_directly(w3).await.err().context("it worked")?, &["no NIC"]);
    for state in ["Destroyed", "Expunging"] {
        set_state(state);
        assert_eq!(provider.lookup_directly(w3).await?, Presence::Gone);
    }
    world.cloud().remove_vm(&id);
    assert_eq!(provider.lookup_directly(w3).await?, Presence::Gone);
    let never_known = node("w4", "cloudstack:///00000000-0000-4000-8000-000000000000");
    assert_eq!(provider.lookup_directly(&never_known).await?, Presence::Gone);

    world.restart_with("project-id = 00000000-0000-4000-8000-000000000000").await?;
    assert!(world.provider.lookup_directly(&world.nodes[0]).await.is_err());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_second_nic_is_reported_if_the_kubelet_names_it() -> Result<()> {
    let world = World::new().await?;
    let network = world.new_id();
    let id = world.cloud().add_vm("w3");
    world.cloud().vms.entry(id).and_modify(|vm| vm.nics.push((network, "10.2.0.9".into())));
    let annotations = json!({"alpha.kubernetes.io/provided-node-ip": "10.2.0.9"});
    let named =
        ccm_core::testing::node(json!({"metadata": {"name": "w3", "annotations": annotations}}));
    let both = ["10.1.0.4", "10.2.0.9"].map(NodeAddress::internal);
    assert_eq!(found(world.provider.lookup(&named).await?)?.addresses, both);
    assert_eq!(found(world.provider.lookup(&node("w3", "")).await?)?.addresses, both[..1]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_ipv6_address_is_reported_if_the_kubelet_names_it() -> Result<()> {
    let world = World::new().await?;
    world.cloud().vms.values_mut().for_each(|vm| vm.ipv6 = Some("fd00:0:0:0:0:0:0:5".into()));
    let annotations = json!({"alpha.kubernetes.io/provided-node-ip": "10.1.0.2,fd00::5"});
    let named =
        ccm_core::testing::node(json!({"metadata": {"name": "w1", "annotations": annotations}}));
    let both = ["10.1.0.2", "fd00::5"].map(NodeAddress::internal);
    assert_eq!(found(world.provider.lookup(&named).await?)?.addresses, both);
    assert_eq!(found(world.provider.lookup(&node("w1", "")).await?)?.addresses, both[..1]);
    Ok(())
}

/// The core keeps a Node's `Hostname` unless the cloud gives one.
#[tokio::test(start_paused = true)]
async fn the_hypervisors_name_that_go_reported_gives_way_to_the_nodes_own() -> Result<()> {
    let world = World::with(|cloud| cloud.settings.role = Role::RootAdmin).await?;
    let own = NodeAddress::hostname("w1.example.com");
    for (shown, reported) in [("hypervisor-3", Some(&own)), ("w1.example.com", None)] {
        let node = ccm_core::testing::node(json!({
            "metadata": {"name": "w1", "labels": {"kubernetes.io/hostname": "w1.example.com"}},
            "status": {"addresses": [{"type": "Hostname", "address": shown}]},
        }));
        assert_eq!(found(world.provider.lookup(&node).await?)?.addresses.get(1), reported);
    }
    Ok(())
}
