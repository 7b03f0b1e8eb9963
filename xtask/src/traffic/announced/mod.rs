//! Traffic to an address that kube-vip announces, through the changes that a controller has a part in.

mod cases;
mod readme;
mod site;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use sandbox::Access;
use sandbox::objects::merged;
use serde_json::json;

use self::site::Site;
use super::cloud::Cloud;
use super::kube_vip::{Daemons, Release, bgp_values, start_router};
use super::world::{Contender, Timing, World};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Have darvaza's kube-vip speak BGP to a real BIRD, in place of ARP
    #[arg(long, requires = "kube_vip")]
    bgp: bool,
    /// Run kube-vip with one leader, as after a takeover, and skip what needs an election for each Service
    #[arg(long, requires = "kube_vip", conflicts_with = "bgp")]
    one_leader: bool,
    /// In place of the cases, follow the provider's README, with the chart's pods on a real kubelet
    #[arg(long, requires = "kube_vip", conflicts_with_all = ["bgp", "one_leader", "cases"])]
    pub as_pod: bool,
    /// After Harvester's README, install this darvaza beside it
    #[arg(long, value_name = "BINARY", requires = "as_pod")]
    beside: Option<PathBuf>,
    /// With kube-vip, run only these cases
    #[arg(long, value_name = "NAMES", value_delimiter = ',', requires = "kube_vip")]
    cases: Vec<Case>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Case {
    /// A restart of the controller and a new port lose no request
    Lossless,
    /// Under the policy Local the address follows the pods, and the condition follows it
    Local,
    /// Services that share an address have one holder
    Shared,
    /// A Service with a class is announced, on darvaza in both families
    Class,
    /// An address that is refused is never bound, and a waiting Service delays no other
    Refused,
    /// The address answers after a change of policy, address or slices, and goes with the type
    Changes,
    /// With no kube-vip running, the Service is not Ready
    Stopped,
    /// Failover takes as long beside 50 waiting Services as beside none
    Failover,
    /// On Harvester, one leader serves an address from DHCP, and an election for each Service refuses it
    Dhcp,
    /// One Node holds an address that a Service had before it was deleted or changed its type
    Reused,
}

pub async fn run(
    cloud: Cloud,
    timing: Timing,
    binary: &Path,
    kube_vip: &Path,
    options: &Options,
) -> Result<()> {
    let mut world = World::start(cloud, timing, Contender::ours(binary)).await?;
    let _router = start_router(&world, options.bgp)?;
    if options.as_pod {
        return readme::run(world, kube_vip, options.beside.as_deref()).await;
    }
    let mut values = if options.bgp { bgp_values(&world) } else { json!({}) };
    if options.one_leader {
        values = merged(values, json!({"kube-vip": {"env": {"svc_election": false}}}));
    }
    let config = world.stage.cloud.launch("/etc/ccm".as_ref(), Access::Valid).files.remove(0).1;
    values["cloudConfig"] = json!({"content": config});
    let release = Release::render(cloud.provider, values).await?;
    release.equip_controller(&mut world).await?;
    let daemons = Daemons::start(&release, &world, kube_vip).await?;
    let mut site = Site::start(world, daemons, !options.one_leader).await?;

    let mut failed = Vec::new();
    for case in if options.cases.is_empty() { Case::value_variants() } else { &options.cases } {
        let start = Instant::now();
        let outcome = match case {
            Case::Lossless => cases::lossless(&mut site).await,
            Case::Local => cases::local(&site).await,
            Case::Shared => cases::shared(&mut site).await,
            Case::Class => cases::class(&site).await,
            Case::Refused => cases::refused(&site).await,
            Case::Changes | Case::Stopped | Case::Reused if !site.elects => {
                println!("        {case:?}: skipped, since it needs an election for each Service");
                continue;
            }
            Case::Changes => cases::changes(&site).await,
            Case::Stopped => cases::stopped(&mut site).await,
            Case::Failover => cases::failover(&mut site).await,
            Case::Dhcp if site.is_darvaza() => continue,
            Case::Dhcp => cases::dhcp(&mut site).await,
            Case::Reused => cases::reused(&mut site).await,
        };
        let verdict =
            outcome.as_ref().map_or_else(|it| format!("FAILED: {it:#}"), |()| "ok".into());
        println!("{:>4} s  {case:?}: {verdict}", start.elapsed().as_secs());
        if outcome.is_err() {
            eprintln!("{}", site.last_words());
            failed.push(case);
        }
        check_rights(&site)?;
        site.clear().await?;
    }
    ensure!(failed.is_empty(), "these failed: {failed:?}");
    Ok(())
}

fn check_rights(site: &Site) -> Result<()> {
    // kube-vip is meant to be refused the Leases that the controller has not created.
    let is_refusal = |line: &&str| line.contains("forbidden") && !line.contains("cannot create");
    for log in site.daemons.processes.iter().map(|process| process.log()) {
        let refusal = log.lines().find(is_refusal);
        ensure!(refusal.is_none(), "kube-vip lacks a right: {}", refusal.unwrap_or_default());
    }
    Ok(())
}
