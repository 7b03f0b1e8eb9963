//! Hosts as instances, from Cattle and from the metadata service.

use std::time::Duration;

use anyhow::Result;
use ccm_core::{Freshness, Node, NodeAddress, Presence};
use sandbox::{Access, Fault, until};
use sandbox_rancher::Host;
use tokio::time::Instant;

use crate::world::{World, assert_says, connect, found, node};

/// Look-ups that share one listing, as those of a controller do.
fn sharing_a_listing(world: &World) -> impl AsyncFn(&Node) -> ccm_core::Result<Presence> {
    let (instances, since) =
        (world.cloud().instances().expect("Rancher has instances"), Instant::now());
    async move |node| instances.lookup(node, Freshness::Since(since)).await
}

fn labelled(hostname: &str, zone: &str, region: &str) -> Host {
    let mut host = Host::new(hostname, "192.0.2.1");
    host.labels.insert("io.rancher.host.zone".to_owned(), zone.to_owned());
    host.labels.insert("io.rancher.host.region".to_owned(), region.to_owned());
    host
}

#[tokio::test]
async fn a_host_gives_its_identity_addresses_and_topology() -> Result<()> {
    let world = World::start().await?;
    let host = Host { name: Some("db".to_owned()), ..labelled("Web", "north-a", "north") };
    world.rancher.add_host(host.clone());
    world.rancher.add_host(labelled("odd", "rack 1", ""));
    world.join("plain", 3);
    let lookup = sharing_a_listing(&world);

    let web = found(lookup(&node("web", "")).await?)?;
    assert_eq!(web.provider_id, format!("rancher://{}", host.uuid));
    let expected = [
        NodeAddress::internal("192.0.2.1"),
        NodeAddress::external("192.0.2.1"),
        NodeAddress::hostname("Web"),
    ];
    assert_eq!(web.addresses, expected);
    assert_eq!([web.instance_type, web.zone, web.region], ["rancher", "north-a", "north"]);
    assert_eq!(
        lookup(&node("db", "")).await?,
        Presence::Unlisted,
        "the display name is not the hostname"
    );
    for name in ["odd", "plain"] {
        let instance = found(lookup(&node(name, "")).await?)?;
        assert_eq!([instance.zone, instance.region], ["FailureDomain1", "Region1"]);
    }
    Ok(())
}

/// rancher/rancher#25314: Go reads only the first hundred hosts.
#[tokio::test]
async fn the_last_of_250_hosts_is_found_and_a_failed_page_fails_the_listing() -> Result<()> {
    let world = World::start().await?;
    world.rancher.cap_pages(100);
    let nodes: Vec<_> = (1..=250).map(|n| world.join(&format!("node-{n}"), n)).collect();
    world.traffic().clear();
    let lookup = sharing_a_listing(&world);
    for known in &nodes {
        assert_eq!(found(lookup(known).await?)?, found(lookup(&node(known.name(), "")).await?)?);
    }
    assert_eq!(world.traffic().total(), 3, "one call per page, and none per node");

    world.traffic().inject(|call| call.uri.contains("marker=m200").then_some(Fault::Status(500)));
    assert_says(world.list().await.unwrap_err(), "HTTP 500");
    Ok(())
}

/// rancher/rancher#10096, and the ambiguous name for which Go returns a cached host.
#[tokio::test]
async fn short_and_long_names_resolve_and_an_ambiguous_one_names_its_hosts() -> Result<()> {
    let world = World::start().await?;
    for (hostname, n) in
        ["alpha", "beta.example.test", "web.a.test", "web.b.test"].into_iter().zip(1..)
    {
        world.join(hostname, n);
    }
    let lookup = sharing_a_listing(&world);
    for (name, hostname) in
        [("alpha.example.test", "alpha"), ("beta.example.test", "beta.example.test")]
    {
        assert_eq!(found(lookup(&node(name, "")).await?)?.name, hostname);
    }
    assert_says(
        lookup(&node("web", "")).await.unwrap_err(),
        "several hosts: 1h3 (web.a.test), 1h4 (web.b.test)",
    );
    Ok(())
}

#[tokio::test]
async fn only_removal_makes_a_host_gone_and_no_state_stops_it() -> Result<()> {
    let world = World::start().await?;
    let web = world.join("web", 1);
    world.join("other", 2);
    let stored = "active activating updating-active requested registering provisioning provisioned erroring error \
        inactive deactivating updating-inactive of-a-later-release";
    let of_the_agent = "reconnecting reconnected finishing-reconnect disconnecting disconnected";
    let states = stored
        .split(' ')
        .map(|state| (state, "active"))
        .chain(of_the_agent.split(' ').map(|state| ("active", state)));
    for (state, agent_state) in states {
        world.rancher.edit_host("web", |host| {
            (host.state, host.agent_state) = (state.into(), agent_state.into())
        })?;
        assert!(!found(world.lookup_directly(&web).await?)?.is_stopped, "{state} {agent_state}");
    }
    for state in ["removing", "removed", "purging", "purged"] {
        world.rancher.edit_host("web", |host| host.state = state.to_owned())?;
        assert_eq!(world.lookup_directly(&web).await?, Presence::Gone, "{state}");
    }
    Ok(())
}

#[tokio::test]
async fn a_provider_id_never_falls_back_to_the_name() -> Result<()> {
    let world = World::start().await?;
    let old = world.join("web", 1);
    world.rancher.edit_host("web", |host| host.state = "removing".to_owned())?;
    let new = world.join("web", 1);
    let lookup = sharing_a_listing(&world);
    assert_eq!(
        (lookup(&old).await?, world.lookup_directly(&old).await?),
        (Presence::Unlisted, Presence::Gone)
    );
    assert_eq!(found(lookup(&node("web", "")).await?)?.provider_id, new.spec.provider_id);

    world.traffic().clear();
    assert_eq!(world.lookup_directly(&node("web", "metal://7")).await?, Presence::NotOurs);
    assert_says(
        world.lookup_directly(&node("web", "rancher://")).await.unwrap_err(),
        "rancher://<host uuid>",
    );
    assert_eq!(world.traffic().total(), 0);
    Ok(())
}

#[tokio::test]
async fn no_failure_reads_as_a_missing_host() -> Result<()> {
    let world = World::start().await?;
    let web = world.join("web", 1);
    let statuses = [401, 403, 404, 500].map(Fault::Status);
    for fault in statuses.into_iter().chain([
        Fault::Html(200),
        Fault::Html(404),
        Fault::CutOff,
        Fault::Disconnect,
    ]) {
        world.traffic().fail("find hosts", usize::MAX, fault);
        assert!(world.lookup_directly(&web).await.is_err(), "{fault:?}");
        world.traffic().heal();
    }

    let other = world.rancher.key(Access::OtherScope);
    let keys = [("CATTLE_ACCESS_KEY", &*other.access), ("CATTLE_SECRET_KEY", &other.secret)];
    let misdirected = connect(&world.rancher, &keys).await?;
    assert_says(
        misdirected.lookup_directly(&web).await.unwrap_err(),
        "environment 1a7 has no hosts at all",
    );
    assert_says(
        misdirected.lookup(&web).await.unwrap_err(),
        "use an API key of the cluster's environment",
    );
    assert_eq!(misdirected.list().await?, []);
    Ok(())
}

/// Go reports a host with no address as missing, which gets its Node deleted.
#[tokio::test]
async fn a_host_without_its_mirrored_address_uses_the_link_or_exists_with_none() -> Result<()> {
    let world = World::start().await?;
    let web = world.join("web", 1);
    let rows = [
        ("192.0.2.9", "removed"),
        ("192.0.2.5", "active"),
        ("192.0.2.5", "active"),
        ("192.0.2.4", "active"),
    ];
    let rows = rows.map(|(address, state)| (address.to_owned(), state.to_owned())).to_vec();
    world.rancher.cap_pages(3);
    world.rancher.edit_host("web", |host| (host.agent_ip, host.addresses) = (None, rows))?;
    let addresses = found(world.lookup_directly(&web).await?)?.addresses;
    let addresses: Vec<&str> = addresses.iter().map(|entry| entry.address.as_str()).collect();
    assert_eq!(addresses, ["192.0.2.5", "192.0.2.5", "192.0.2.4", "192.0.2.4", "web"]);

    world.rancher.edit_host("web", |host| host.set_address(None))?;
    assert_eq!(
        found(world.lookup_directly(&web).await?)?.addresses,
        [NodeAddress::hostname("web")]
    );
    Ok(())
}

#[tokio::test]
async fn metadata_stands_in_while_cattle_is_down_but_proves_no_absence() -> Result<()> {
    let world = World::start().await?;
    let host = labelled("web.example.test", "north-a", "north");
    let (web, linked) = (node("web", &host.provider_id()), Host::new("linked", "192.0.2.2"));
    world.rancher.add_host(host);
    world.rancher.add_linked_host(linked.clone());
    let from_cattle = world.lookup(&web).await?;

    world.traffic().fail("*", usize::MAX, Fault::Status(503));
    let lookup = sharing_a_listing(&world);
    assert_eq!(lookup(&web).await?, from_cattle);
    assert_eq!(lookup(&node("web.example.test", "")).await?, from_cattle);
    for unknown in
        [node("web", ""), node("gone", "rancher://0b6f"), node("linked", &linked.provider_id())]
    {
        assert_says(lookup(&unknown).await.unwrap_err(), "HTTP 503");
    }
    assert_says(world.lookup_directly(&web).await.unwrap_err(), "HTTP 503");

    world.traffic().heal();
    world.traffic().fail("*", usize::MAX, Fault::Status(401));
    assert_says(world.lookup(&web).await.unwrap_err(), "HTTP 401");
    Ok(())
}

#[tokio::test]
async fn the_long_poll_survives_errors_and_only_a_changed_host_outdates_the_listing() -> Result<()>
{
    let world = World::start().await?;
    let (web, metadata) = (world.join("web", 1), world.rancher.metadata_traffic());
    metadata.fail("version", 1, Fault::Status(502));
    let _watch = world.start_tasks();
    let polls = async |count| {
        until("the next poll begins", async || Ok(metadata.count("version") >= count)).await
    };
    polls(3).await?;
    let lookup = sharing_a_listing(&world);
    lookup(&web).await?;

    world.rancher.edit_host("web", |host| host.agent_state = "reconnecting".to_owned())?;
    polls(4).await?;
    lookup(&web).await?;
    assert_eq!(world.traffic().count("list hosts"), 1);

    world.rancher.edit_host("web", |host| host.set_address(Some("192.0.2.99")))?;
    polls(5).await?;
    assert_eq!(found(lookup(&web).await?)?.addresses[0].address, "192.0.2.99");
    let calls = metadata.calls();
    assert!(calls[1].at - calls[0].at >= Duration::from_secs(1), "an error is followed by a pause");
    assert!(
        calls[calls.len() - 1].uri.ends_with("version?wait=true&value=3-reload&maxWait=60"),
        "{calls:?}"
    );
    Ok(())
}
