//! Finding a Node's server, and what may count as its being gone.

use std::sync::Arc;

use anyhow::{Result, bail};
use ccm_core::{Freshness, Instance, Node, NodeAddress, Presence};
use futures::future::try_join_all;
use sandbox::{Fault, Simulator};
use sandbox_stackit::{PROJECT, RsaKey};
use serde_json::json;

use crate::rig::{Rig, TOKEN, assert_mentions, node};

fn named(name: &str) -> Arc<Node> {
    node(name, &[], json!({}))
}

fn identified(provider_id: &str) -> Arc<Node> {
    node("renamed", &[], json!({"spec": {"providerID": provider_id}}))
}

fn found(presence: Presence) -> Result<Instance> {
    match presence {
        Presence::Found(instance) => Ok(*instance),
        other => bail!("not found: {other:?}"),
    }
}

#[tokio::test]
async fn one_listing_serves_every_node() -> Result<()> {
    let rig = Rig::new().await?;
    let servers: Vec<_> = (0..50).map(|i| rig.cloud.add_server(&format!("w{i}"))).collect();
    let provider = rig.connect_with(&[TOKEN, ("OS_CCM_REGIONAL", "true")]).await?;
    let by_id = servers.iter().map(|it| identified(&format!("openstack://eu01/{}", it.id)));
    let nodes: Vec<_> = servers.iter().map(|it| named(&it.name)).chain(by_id).collect();
    let (instances, now) = (provider.cloud().instances().unwrap(), tokio::time::Instant::now());
    let lookups = nodes.iter().map(|node| instances.lookup(node, Freshness::Since(now)));

    for (presence, server) in try_join_all(lookups).await?.into_iter().zip(servers.iter().cycle()) {
        let instance = found(presence)?;
        let address = NodeAddress::internal(server.nics[0].ipv4.as_ref().unwrap());
        assert_eq!(instance.provider_id, format!("stackit://{}", server.id));
        assert_eq!(instance.addresses, [address, NodeAddress::hostname(&server.name)]);
        assert_eq!(
            [instance.instance_type, instance.zone, instance.region],
            ["g2i.4", &server.zone, "eu01"]
        );
    }
    assert_eq!(rig.calls(), ["ListServers"]);
    Ok(())
}

/// The Go controller counts only `STOPPING` as stopped.
#[tokio::test]
async fn a_server_exists_in_every_state_and_is_stopped_unless_it_runs() -> Result<()> {
    let rig = Rig::new().await?;
    let node = identified(&rig.cloud.add_server("w1").id);
    let provider = rig.connect().await?;
    let (running, stopped, paused) = ((false, false), (true, false), (true, true));
    for (statuses, power, expected) in [
        (&["ACTIVE", "ERROR", "DELETING", "REBOOTING", "NOVEL"][..], "RUNNING", running),
        (&["ACTIVE"], "ERROR", running),
        (&["STOPPING", "INACTIVE", "DEALLOCATING", "DEALLOCATED"], "RUNNING", stopped),
        (&["ACTIVE", "ERROR", "INACTIVE"], "STOPPED", stopped),
        (&["ACTIVE", "ERROR"], "CRASHED", stopped),
        (&["PAUSED"], "RUNNING", paused),
        (&["PAUSED", "REBOOTING", "MIGRATING", "NOVEL"], "STOPPED", paused),
    ] {
        for &status in statuses {
            rig.cloud.edit_server("w1", |it| (it.status, it.power_status) = (status, power))?;
            let instance = found(provider.lookup_directly(&node).await?)?;
            assert_eq!((instance.is_stopped, instance.is_paused), expected, "{status}, {power}");
            assert_eq!(instance.state, status);
        }
    }
    Ok(())
}

#[tokio::test]
async fn only_a_default_network_that_the_server_is_on_fixes_the_order_of_addresses() -> Result<()> {
    let mut rig = Rig::new().await?;
    let node = identified(&rig.cloud.add_server("w1").id);
    for (network, expected) in [("", false), ("absent", false), ("nodes", true)] {
        rig.config =
            format!("{}instance: {{defaultNetwork: '{network}'}}", rig.cloud.cloud_config());
        let instance = found(rig.connect().await?.lookup(&node).await?)?;
        assert_eq!(instance.has_configured_order, expected, "{network}");
    }
    Ok(())
}

#[tokio::test]
async fn only_a_direct_read_by_id_that_a_listing_confirms_says_gone() -> Result<()> {
    let rig = Rig::new().await?;
    let node = identified(&rig.cloud.add_server("w1").id);
    rig.cloud.remove_machine("w1").await?;
    let provider = rig.connect().await?;
    assert_eq!(provider.lookup_directly(&identified("metal://7")).await?, Presence::NotOurs);
    assert_eq!(provider.lookup_directly(&node).await?, Presence::Gone);
    assert_eq!(rig.calls(), ["GetServer", "ListServers"]);

    assert_eq!(provider.lookup(&node).await?, Presence::Unlisted);
    assert_eq!(provider.lookup_directly(&named("w1")).await?, Presence::Unlisted);
    rig.traffic().fail("ListServers", 1, Fault::Status(500));
    assert!(provider.lookup_directly(&node).await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_404_from_anything_but_the_server_is_never_gone() -> Result<()> {
    let mut rig = Rig::new().await?;
    let node = identified(&rig.cloud.add_server("w1").id);
    let refusal = async |rig: &Rig, env: &[(&str, &str)]| {
        let presence = rig.connect_with(env).await?.lookup_directly(&node).await;
        anyhow::Ok(presence.unwrap_err().to_string())
    };

    rig.traffic().fail("GetServer", 1, Fault::Html(404));
    assert_mentions(&refusal(&rig, &[TOKEN]).await?, &["GetServer: HTTP 404"]);

    let key = rig.cloud.key_file(&RsaKey::registered()).to_string();
    let nowhere = format!("{}/nowhere", rig.cloud.url());
    let env = [("STACKIT_SERVICE_ACCOUNT_KEY", &*key), ("STACKIT_TOKEN_BASEURL", &nowhere)];
    assert_mentions(&refusal(&rig, &env).await?, &["GetAccessToken: HTTP 404"]);

    rig.config = rig.cloud.cloud_config().replace(&rig.cloud.url(), &nowhere);
    assert_mentions(&refusal(&rig, &[TOKEN]).await?, &["HTTP 404", "global.apiEndpoints.iaasApi"]);

    rig.config = rig.cloud.cloud_config().replace(PROJECT, "other/../project");
    assert_mentions(&refusal(&rig, &[TOKEN]).await?, &["project not found", "global.projectId"]);
    Ok(())
}

#[tokio::test]
async fn servers_of_one_name_are_told_apart_only_by_the_kubelets_address() -> Result<()> {
    let rig = Rig::new().await?;
    let [_, second] = ["w1", "w1"].map(|name| rig.cloud.add_server(name));
    let provider = rig.connect().await?;
    let error = provider.lookup(&named("w1")).await.unwrap_err();
    assert_mentions(&error.to_string(), &["2 servers are named w1", "--node-ip"]);

    let reported = json!({"metadata": {"annotations": {Node::PROVIDED_IP: second.nics[0].ipv4}}});
    let instance = found(provider.lookup(&node("w1", &[], reported)).await?)?;
    assert_eq!(instance.provider_id, format!("stackit://{}", second.id));
    Ok(())
}

#[tokio::test]
async fn without_the_right_to_list_a_node_is_still_found_by_its_id() -> Result<()> {
    let rig = Rig::new().await?;
    let server = rig.cloud.add_server("w1");
    rig.cloud.configure(|settings| settings.denied.extend(["iaas.server.list"]));
    let provider = rig.connect().await?;
    assert_eq!(found(provider.lookup(&identified(&server.id)).await?)?.name, "w1");
    let error = provider.lookup(&named("w1")).await.unwrap_err();
    assert_mentions(&error.to_string(), &["HTTP 403", "permission iaas.server.list"]);
    Ok(())
}

#[tokio::test]
async fn an_endless_listing_is_refused_by_its_limit() -> Result<()> {
    let rig = Rig::new().await?;
    rig.traffic().fail("ListServers", 1, Fault::Endless);
    let error = rig.connect().await?.list().await.unwrap_err();
    assert_mentions(&error.to_string(), &["ListServers", "limit of 128 MiB"]);
    Ok(())
}
