//! A change of the allowed sources, looked at after each of its writes and across a crash.

use std::net::IpAddr;

use anyhow::Result;
use ccm_core::ipnet::IpNet;
use ccm_core::{Outcome, Service};

use crate::world::*;

const A: &str = "192.0.2.0/24";
const B: &str = "198.51.100.0/24";
const C: &str = "203.0.113.0/24";

/// The source ranges, and the annotation's one CIDR.
type Allowed = (&'static [&'static str], &'static str);

fn allow(service: &mut Service, (ranges, cidr): Allowed) {
    restrict(service, ranges);
    annotate(service, CIDRS, cidr);
}

/// One client in each half of each range, and a stranger.
fn clients_in(world: &World) -> Result<Vec<bool>> {
    let admitted: Vec<IpNet> = world.admitted().iter().flat_map(|it| it.parse()).collect();
    let clients = "192.0.2.1 192.0.2.200 198.51.100.1 198.51.100.200 203.0.113.1 10.0.0.1";
    let is_in = |client: &str| {
        let client: IpAddr = client.parse()?;
        Ok(admitted.iter().any(|range| range.contains(&client)))
    };
    clients.split(' ').map(is_in).collect()
}

#[tokio::test(start_paused = true)]
async fn no_client_of_both_lists_is_refused_and_none_of_neither_admitted() -> Result<()> {
    let changes: [(Allowed, Allowed); 7] = [
        ((&[A], EVERYONE), (&[A, B], EVERYONE)),
        ((&[A, B], EVERYONE), (&[A], EVERYONE)),
        ((&[A, B], EVERYONE), (&[B, C], EVERYONE)),
        ((&[], EVERYONE), (&[A], EVERYONE)),
        ((&["192.0.2.0/31"], EVERYONE), (&["192.0.2.0/31", B], EVERYONE)),
        // Old and new mixed either way would admit a client that neither does.
        ((&[A, B], "192.0.0.0/8"), (&[A], EVERYONE)),
        ((&[A], EVERYONE), (&[A, B], "192.0.0.0/8")),
    ];
    for (old, new) in changes {
        let (mut world, mut web) = (World::new().await?, plain());
        for crash_at in 0..6 {
            allow(&mut web, old);
            world.serve(&mut web).await?;
            let mut seen = vec![clients_in(&world)?];
            allow(&mut web, new);
            let partial = world.provider.ensure_partly(&mut web, &world.nodes, crash_at).await;
            seen.push(clients_in(&world)?);
            world.restart().await?;
            let mut steps = partial.steps;
            for writes in 1.. {
                let report = world.provider.ensure_partly(&mut web, &world.nodes, writes).await;
                steps.extend(report.steps);
                seen.push(clients_in(&world)?);
                if let Outcome::Ready(_) = report.outcome? {
                    break;
                }
            }
            assert!(steps.iter().all(|step| !step.is_disruptive), "{steps:?}");
            let (first, last) = (&seen[0], &seen[seen.len() - 1]);
            let is_right = |now: &Vec<bool>| {
                (0..now.len()).all(|it| now[it] == first[it] || now[it] == last[it])
            };
            assert!(seen.iter().all(is_right), "{old:?} to {new:?}, crash at {crash_at}: {seen:?}");
            let rules: Vec<_> = world.firewall().into_iter().map(|rule| rule.cidrs).collect();
            assert_eq!(rules, [new.0], "crash at {crash_at}");
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_single_address_in_both_lists_has_a_gap_which_the_plan_shows() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    restrict(&mut web, &[A, "203.0.113.1/32"]);
    world.serve(&mut web).await?;
    restrict(&mut web, &[A, B, "203.0.113.1/32"]);
    let report = world.ensure(&mut web).await;
    let gaps: Vec<_> = report.steps.iter().map(|step| step.is_disruptive).collect();
    assert_eq!(gaps, [false, true, false, false], "{report:?}");
    assert_says(report.descriptions()[0], &["temporary rule for 192.0.2.0/25,192.0.2.128/25"]);
    assert_eq!(world.admitted(), [A, B, "203.0.113.1/32"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn halves_that_the_service_lists_are_not_taken_for_a_temporary_rule() -> Result<()> {
    let (world, mut web, halves) = (World::new().await?, plain(), ["10.0.0.0/9", "10.128.0.0/9"]);
    restrict(&mut web, &halves);
    world.serve(&mut web).await?;
    // The Go controller writes them unmerged.
    world.cloud().firewall.values_mut().for_each(|rule| rule.cidrs = halves.map(Into::into).into());
    assert_eq!(world.provider.plan(&web, &world.nodes).await?, NOTHING);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_firewall_rule_that_cannot_be_read_back_is_not_called_ready() -> Result<()> {
    let (world, mut web) = (World::new().await?, plain());
    restrict(&mut web, &[A]);
    world.traffic().fail("listFirewallRules", 2, sandbox::Fault::EmptyListing);
    let outcome = world.provider.ensure_once(&mut web, &world.nodes).await.outcome?;
    assert!(outcome.is_pending(), "{outcome:?}");
    world.serve(&mut web).await?;
    assert_eq!(world.admitted(), [A]);
    Ok(())
}
