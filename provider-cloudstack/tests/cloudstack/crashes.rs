//! A crash or a lost response at any point converges, with no address leaked or acquired twice.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use ccm_core::{Outcome, Service};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sandbox::{Fault, Moment};
use sandbox_cloudstack::Variety;
use serde_json::json;

use crate::world::*;

/// Lets `survivors` writes take effect, the last of them unanswered, and no more.
fn cut_off_after(world: &World, survivors: usize) {
    let seen = AtomicUsize::new(0);
    world.traffic().around_writes(move |moment, _| match moment {
        Moment::Before => {
            (seen.fetch_add(1, Ordering::SeqCst) >= survivors).then_some(Fault::Disconnect)
        }
        Moment::After => (seen.load(Ordering::SeqCst) >= survivors).then_some(Fault::LostAnswer),
    });
}

async fn recover(world: &mut World) -> Result<()> {
    world.traffic().heal();
    world.restart().await
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_write_of_a_creation_or_deletion_leaks_nothing() -> Result<()> {
    for requested in ["", "198.18.0.200"] {
        for survivors in 0..=5 {
            let (mut world, mut web) =
                (World::new().await?, service(1, json!({"spec": {"loadBalancerIP": requested}})));
            cut_off_after(&world, survivors);
            world.refusal(&mut web).await?;
            recover(&mut world).await?;
            let notices = warnings(&world.ensure(&mut web).await);
            let ip = world.serve(&mut web).await?;
            assert_eq!(
                (world.acquired(), world.rules()[0].members.len()),
                (vec![ip.clone()], 2),
                "{survivors}"
            );
            assert_eq!(notices, "", "{survivors}");
            cut_off_after(&world, survivors % 4);
            let interrupted = warnings(&world.provider.delete(&mut web).await);
            recover(&mut world).await?;
            let notices = interrupted + &world.remove(&mut web).await?;
            assert_eq!((world.acquired().len(), notices.as_str()), (0, ""), "{survivors}");
            assert_eq!((world.rules().len(), world.firewall().len()), (0, 0));
        }
    }
    Ok(())
}

async fn lose_an_address(world: &World, service: &mut Service) -> Result<String> {
    world.traffic().fail("associateIpAddress", 1, Fault::LostAnswer);
    world.refusal(service).await?;
    Ok(world.acquired().pop().unwrap_or_default())
}

#[tokio::test(start_paused = true)]
async fn two_lost_addresses_go_to_two_services_and_a_reserved_one_to_none() -> Result<()> {
    let (mut world, mut first, mut second) = (World::new().await?, plain(), service(2, json!({})));
    world.reserve()?;
    let lost =
        [lose_an_address(&world, &mut first).await?, lose_an_address(&world, &mut second).await?];
    world.restart().await?;
    world.traffic().fail("listPublicIpAddresses", 3, Fault::EmptyListing);
    let served =
        <[String; 2]>::from(tokio::try_join!(world.serve(&mut first), world.serve(&mut second))?);
    assert_eq!((served, world.acquired().len()), (lost, 3));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_lost_address_that_is_not_wanted_any_more_is_released() -> Result<()> {
    for variety in [Variety::V4_22, Variety::KubernetesService] {
        let (mut world, mut deleted, mut pinned) =
            (World::of(variety).await?, plain(), service(2, json!({})));
        lose_an_address(&world, &mut deleted).await?;
        lose_an_address(&world, &mut pinned).await?;
        world.restart().await?;
        pinned.spec.load_balancer_ip = FREE.into();
        assert_eq!(world.remove(&mut deleted).await?, "");
        assert_eq!(world.serve(&mut pinned).await?, FREE);
        assert_eq!(world.acquired(), [FREE]);
    }
    Ok(())
}

/// The other request stands for that of another cluster on the same network.
#[tokio::test(start_paused = true)]
async fn neither_a_copy_nor_a_request_that_never_arrived_takes_anothers_address() -> Result<()> {
    let (mut world, mut web, mut other) = (World::new().await?, plain(), service(2, json!({})));
    world.traffic().fail("associateIpAddress", 1, Fault::Disconnect);
    world.refusal(&mut web).await?;
    let theirs = lose_an_address(&world, &mut other).await?;
    let mut copy = service(3, json!({"metadata": {"annotations": other.metadata.annotations}}));
    world.restart().await?;
    assert_ne!(world.serve(&mut web).await?, theirs);
    assert_ne!(world.serve(&mut copy).await?, theirs);
    assert_eq!(world.serve(&mut other).await?, theirs);
    Ok(())
}

/// So it is after a day, and for a request of release 0.2.0.
#[tokio::test(start_paused = true)]
async fn the_address_of_a_request_that_has_no_job_is_named_and_left_alone() -> Result<()> {
    for is_deleted in [false, true] {
        let (world, mut web) = (World::new().await?, plain());
        let ip = lose_an_address(&world, &mut web).await?;
        world.cloud().expire_jobs();
        let report = match is_deleted {
            true => world.provider.delete(&mut web).await,
            false => world.ensure(&mut web).await,
        };
        assert_says(warnings(&report), &["PublicAddressUnproven", &ip]);
        assert!(report.outcome.is_ok() && world.acquired().contains(&ip));
        assert!(world.address(&ip).tags.is_empty());
    }
    Ok(())
}

/// The controller removes the finalizer only after two looks in a row find nothing.
#[tokio::test(start_paused = true)]
async fn a_deletion_waits_for_a_lost_request_only_once() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    world.traffic().fail("associateIpAddress", 1, Fault::Disconnect);
    world.refusal(&mut web).await?;
    assert_eq!(world.provider.delete(&mut web).await.outcome?, Outcome::Removed);
    assert_eq!(world.provider.delete_once(&mut web).await.outcome?, Outcome::Removed);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_failed_job_or_poll_acquires_no_second_address() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    world
        .cloud()
        .failing_jobs
        .extend(["associateIpAddress", "createTags", "createTags"].map(str::to_owned));
    world.refusal(&mut web).await?;
    world.refusal(&mut web).await?;
    // The first query of an attempt is its observation's, for the job of the request.
    let fail_polls = |times, fault| {
        let mut faults = std::iter::once(None).chain(std::iter::repeat_n(Some(fault), times));
        world.traffic().inject(move |call| {
            if call.operation == "queryAsyncJobResult" { faults.next()? } else { None }
        });
    };
    fail_polls(3, Fault::Status(503));
    assert_says(world.refusal(&mut web).await?, &["queryAsyncJobResult", "503"]);
    fail_polls(2, Fault::Disconnect);
    assert_eq!(vec![world.serve(&mut web).await?], world.acquired());
    assert_eq!(world.remove(&mut web).await?, "");
    assert_eq!(world.acquired(), NOTHING);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_release_that_is_still_queued_is_not_sent_again() -> Result<()> {
    let (mut world, mut web) = (World::new().await?, plain());
    world.serve(&mut web).await?;
    world.cloud().rules.clear();
    world.cloud().firewall.clear();
    world.cloud().held_jobs.push("disassociateIpAddress".into());
    world.crash_during("disassociateIpAddress", world.provider.delete(&mut web)).await;
    world.restart().await?;
    let waiting = world.provider.delete_once(&mut web).await.outcome?;
    assert!(matches!(waiting, Outcome::Pending { .. }));
    world.cloud().held_jobs.clear();
    world.remove(&mut web).await?;
    assert_eq!(world.traffic().count("disassociateIpAddress"), 1);
    Ok(())
}

/// A form of a Service, and after how many writes the change to it crashes.
#[derive(Clone, Debug)]
struct Edit {
    ports: Vec<(u16, u16)>,
    is_proxied: bool,
    ranges: Option<&'static str>,
    cidrs: Option<&'static str>,
    survivors: usize,
}

impl Edit {
    fn apply(&self, web: &mut Service) {
        let ports: Vec<_> = self
            .ports
            .iter()
            .map(|(port, node_port)| json!({"port": port, "nodePort": node_port}))
            .collect();
        let annotations = json!({PROXY: self.is_proxied.to_string(), CIDRS: self.cidrs});
        let edited =
            service(1, json!({"metadata": {"annotations": annotations}, "spec": {"ports": ports}}));
        (web.spec, web.metadata) = (edited.spec, edited.metadata);
        restrict(web, self.ranges.as_slice());
    }

    /// The ranges are nested, so the longest prefix is their intersection.
    fn admits(&self) -> &'static str {
        self.ranges
            .into_iter()
            .chain(self.cidrs)
            .max_by_key(|cidr| prefix(cidr))
            .unwrap_or(EVERYONE)
    }
}

fn prefix(cidr: &str) -> Option<u8> {
    cidr.rsplit('/').next()?.parse().ok()
}

fn edits() -> impl Strategy<Value = Edit> {
    let range = || prop::sample::select(&[None, Some("10.0.0.0/8"), Some("10.1.0.0/16")][..]);
    let ports =
        prop::collection::btree_map(80..83_u16, 30000..30002_u16, 1..3).prop_map(Vec::from_iter);
    (ports, any::<bool>(), range(), range(), 0..6_usize).prop_map(
        |(ports, is_proxied, ranges, cidrs, survivors)| Edit {
            ports,
            is_proxied,
            ranges,
            cidrs,
            survivors,
        },
    )
}

async fn follow(is_vpc: bool, version: &str, edits: &[Edit]) -> Result<()> {
    let mut world = World::with(|cloud| {
        cloud.settings.version = version.into();
        is_vpc.then(|| cloud.use_vpc("custom"));
    })
    .await?;
    let mut web = plain();
    let (ip, mut old) = (world.serve(&mut web).await?, EVERYONE);
    for edit in edits {
        edit.apply(&mut web);
        cut_off_after(&world, edit.survivors);
        world.ensure(&mut web).await;
        let widest = prefix(old).min(prefix(edit.admits()));
        assert!(
            world.admitted().iter().all(|cidr| prefix(cidr) >= widest),
            "{:?} after {old}",
            world.admitted()
        );

        recover(&mut world).await?;
        assert_eq!(
            (world.serve(&mut web).await?, world.admitted()),
            (ip.clone(), vec![edit.admits().to_owned()])
        );
        assert_eq!(
            Vec::from_iter(world.rules().iter().map(|rule| (rule.public_port, rule.private_port))),
            edit.ports
        );
        assert!(world.rules().iter().all(|rule| rule.members.len() == 2));
        let cloud = world.cloud();
        assert_eq!(
            (cloud.firewall.len() + cloud.acl_items.len(), cloud.acquired().count()),
            (edit.ports.len(), 1)
        );
        old = edit.admits();
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 16, ..Default::default() })]

    #[test]
    fn any_edit_cut_short_is_never_wider_and_then_converges(
        is_vpc: bool,
        version in prop::sample::select(&["4.19.0.0", "4.22.0.0"][..]),
        edits in prop::collection::vec(edits(), 4),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build()?;
        prop_assert_eq!(runtime.block_on(follow(is_vpc, version, &edits)).map_err(|error| error.to_string()), Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn ranges_that_a_dying_server_stored_and_never_applied_are_applied() -> Result<()> {
    for (is_vpc, command) in [(true, "updateLoadBalancerRule"), (false, "createFirewallRule")] {
        let world = World::with(|cloud| {
            if is_vpc {
                cloud.use_vpc("custom");
            }
        })
        .await?;
        let mut web = plain();
        restrict(&mut web, &["10.0.0.0/8"]);
        world.serve(&mut web).await?;
        if !is_vpc {
            world.cloud().firewall.clear();
        }
        restrict(&mut web, &["10.1.0.0/16"]);
        world.cloud().held_jobs.push(command.into());
        let die = async {
            world.job_is_polled(command).await;
            world.cloud().restart_server();
            world.cloud().held_jobs.clear();
        };
        assert_says(tokio::join!(die, world.refusal(&mut web)).1?, &["cancelled"]);
        assert_ne!(world.admitted(), ["10.1.0.0/16"]);
        let steps = world.provider.plan_steps(&web, &world.nodes).await?;
        assert!(steps.iter().all(|step| !step.is_disruptive), "{steps:?}");
        world.serve(&mut web).await?;
        assert_eq!(world.admitted(), ["10.1.0.0/16"], "{command}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_source_nat_address_of_a_young_network_is_no_suspect() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    for address in world.cloud().addresses.values_mut().filter(|it| it.source_nat) {
        address.allocated = Some(ccm_core::now());
    }
    world.traffic().fail("associateIpAddress", 1, Fault::Disconnect);
    world.refusal(&mut web).await?;
    assert_eq!(world.remove(&mut web).await?, "");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn members_that_a_dying_server_stored_and_never_applied_are_applied() -> Result<()> {
    for (version, is_internal) in [("4.22.0.0", false), ("4.22.0.0", true), ("4.20.1.0", true)] {
        let world = World::with(|cloud| {
            cloud.settings.version = version.into();
            if is_internal {
                crate::features::internal_tier(cloud);
            }
        })
        .await?;
        let mut web = plain();
        annotate(&mut web, "ccm.k8s.rs/internal", &is_internal.to_string());
        world.cloud().held_jobs.push("assignToLoadBalancerRule".into());
        let die = async {
            world.job_is_polled("assignToLoadBalancerRule").await;
            world.cloud().restart_server();
            world.cloud().held_jobs.clear();
        };
        assert_says(tokio::join!(die, world.refusal(&mut web)).1?, &["cancelled"]);
        let listeners = || sandbox::Simulator::listeners(&world.simulator).len();
        assert_eq!((world.rules()[0].members.len(), listeners()), (2, 0));
        let steps = world.provider.plan_steps(&web, &world.nodes).await?;
        assert!(steps.iter().all(|step| !step.is_disruptive), "{steps:?}");
        world.serve(&mut web).await?;
        assert_eq!(listeners(), 1, "{version}, internal: {is_internal}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_goes_between_two_reads_is_no_fault() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    world.serve(&mut web).await?;
    world.traffic().clear();
    let delay = Fault::Delay(std::time::Duration::from_secs(5));
    world.traffic().fail("listLoadBalancerRuleInstances", 1, delay);
    let delete = async {
        while world.traffic().count("listLoadBalancerRuleInstances") == 0 {
            later().await;
        }
        world.cloud().rules.clear();
    };
    let ((), plan) = tokio::join!(delete, world.provider.plan(&web, &world.nodes));
    assert_eq!(plan.err().map(|error| error.kind()), Some(ccm_core::ErrorKind::Conflict));
    Ok(())
}
