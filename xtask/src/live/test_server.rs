//! The scenarios that the providers' tests share, on a real server.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use sandbox::{Options, Setup, Stage, scenarios};
use tokio::process::Command;

use crate::provider::Provider;
use crate::target::Target;

#[derive(Debug, clap::Args)]
pub struct Flags {
    #[command(flatten)]
    target: Target,
    /// [default: all that the setup can run]
    #[arg(long, value_delimiter = ',', requires = "server")]
    scenarios: Vec<Scenario>,
    /// A shell command that kills the server and returns once it serves again; adds `server-restart`
    #[arg(long, value_name = "COMMAND", requires = "server")]
    #[arg(required_if_eq("scenarios", "server-restart"))]
    restart_command: Option<String>,
    /// After how many writes of a wave of changes the server is killed, once for each number
    #[arg(long, value_name = "WRITES", value_delimiter = ',', default_value = "4")]
    restart_after: Vec<u32>,
    /// In place of the scenarios, compare the simulator with the server on these seeds, as in 0..10
    #[arg(long, value_name = "SEEDS", value_parser = seeds, requires = "server")]
    #[arg(conflicts_with = "scenarios")]
    pub differential: Option<Range<u64>>,
}

fn seeds(text: &str) -> Result<Range<u64>> {
    let (first, end) = text.split_once("..").context("write a range, such as 0..10")?;
    Ok(first.parse()?..end.parse()?)
}

/// They run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, ValueEnum)]
enum Scenario {
    LifeCycle,
    Condition,
    LostResponses,
    Refusals,
    SilentRestart,
    CredentialReload,
    Check,
    Instances,
    Options,
    Plan,
    Typos,
    PauseAndDrift,
    OneName,
    NamedAddresses,
    ServerRestart,
    Cleanup,
    ProofBeforeALoss,
    LastingId,
    CopiedServices,
    RestoreAfterHandOver,
    HandOverToAnotherName,
    HandOverFromADeadCluster,
    TwoAddressesOfOneName,
    Routes,
}

impl Scenario {
    fn name(self) -> String {
        self.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
    }

    /// The later ones leave something in the cloud, or give the cluster another ID.
    fn needs_new_stage(self) -> bool {
        self > Self::Cleanup
    }

    async fn run(self, stage: &Stage, flags: &Flags) -> Result<()> {
        match self {
            Self::LifeCycle => scenarios::life_cycle(stage).await,
            Self::Condition => scenarios::condition(stage).await,
            Self::LostResponses => scenarios::lost_responses(stage).await,
            Self::Refusals => scenarios::refusals(stage).await,
            Self::SilentRestart => scenarios::silent_restart(stage).await,
            Self::CredentialReload => scenarios::credential_reload(stage).await,
            Self::Check => scenarios::check(stage).await,
            Self::Instances => scenarios::instances(stage).await,
            Self::Options => scenarios::options(stage).await,
            Self::Plan => scenarios::plan(stage).await,
            Self::Typos => scenarios::typos(stage).await,
            Self::PauseAndDrift => scenarios::pause_and_drift(stage).await,
            Self::OneName => scenarios::one_name(stage).await,
            Self::NamedAddresses => scenarios::named_addresses(stage).await,
            Self::ServerRestart => restarts(stage, flags).await,
            Self::Cleanup => scenarios::cleanup(stage).await,
            Self::ProofBeforeALoss => scenarios::proof_before_a_loss(stage).await,
            Self::LastingId => scenarios::lasting_id(stage).await,
            Self::CopiedServices => scenarios::copied_services(stage).await,
            Self::RestoreAfterHandOver => scenarios::restore_after_hand_over(stage).await,
            Self::HandOverToAnotherName => scenarios::hand_over_to_another_name(stage).await,
            Self::HandOverFromADeadCluster => scenarios::hand_over_from_a_dead_cluster(stage).await,
            Self::TwoAddressesOfOneName => scenarios::two_addresses_of_one_name(stage).await,
            Self::Routes => scenarios::routes(stage).await,
        }
    }
}

async fn restarts(stage: &Stage, flags: &Flags) -> Result<()> {
    let command = flags.restart_command.as_deref().unwrap_or_default();
    for &writes in &flags.restart_after {
        let restart = async {
            let status = Command::new("/bin/sh").args(["-c", command]).status().await?;
            ensure!(status.success(), "--restart-command ended with {status}");
            Ok(())
        };
        scenarios::server_restart(stage, writes, restart).await?;
    }
    Ok(())
}

/// A failure ends neither the setup nor the run.
pub async fn run(provider: Provider, binary: &Path, flags: &Flags) -> Result<()> {
    let mut failed = Vec::new();
    for setup in flags.target.setups(provider)? {
        let mut used: Option<Box<Stage>> = None;
        for scenario in chosen(flags, setup) {
            if let Some(stage) = used.take_if(|_| scenario.needs_new_stage()) {
                stage.cloud.close().await?;
            }
            let options =
                Options { has_routes: scenario == Scenario::Routes, ..Options::default() };
            let stage = match used.take() {
                Some(stage) => stage,
                None => flags.target.stage_in(setup, provider, binary, options).await?,
            };
            let (title, start) = (format!("{}: {}", setup.name, scenario.name()), Instant::now());
            // A scenario's future is too large for the stack.
            match Box::pin(scenario.run(&stage, flags)).await {
                Ok(()) => {
                    println!("ok: {title} ({:.0?})", start.elapsed());
                    used = Some(stage);
                }
                Err(error) => {
                    println!("FAILED: {title}: {error:#}");
                    print_warnings(&stage).await?;
                    failed.push(title);
                    stage.cloud.close().await?;
                }
            }
        }
        if let Some(stage) = used {
            stage.cloud.close().await?;
        }
    }
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}

pub async fn compare(provider: Provider, flags: &Flags, seeds: &Range<u64>) -> Result<()> {
    let mut total = 0;
    for setup in flags.target.setups(provider)? {
        let differences = flags.target.differences(setup, provider, seeds.clone()).await?;
        differences.iter().for_each(|it| println!("{}, {it}", setup.name));
        println!("{}: {} differences in seeds {seeds:?}", setup.name, differences.len());
        total += differences.len();
    }
    ensure!(total == 0, "the simulator departs from the server");
    Ok(())
}

fn chosen(flags: &Flags, setup: Setup) -> Vec<Scenario> {
    let is_asked = |it: &Scenario| match flags.scenarios.as_slice() {
        [] => *it != Scenario::ServerRestart || flags.restart_command.is_some(),
        named => named.contains(it),
    };
    let asked = Scenario::value_variants().iter().copied().filter(is_asked);
    let (omitted, chosen): (Vec<_>, _) = asked.partition(|it| setup.omits.contains(&&*it.name()));
    if !omitted.is_empty() {
        let names = Vec::from_iter(omitted.into_iter().map(Scenario::name));
        println!("{} cannot run {}", setup.name, names.join(", "));
    }
    chosen
}

async fn print_warnings(stage: &Stage) -> Result<()> {
    let events = stage.cluster.list("/api/v1/events?fieldSelector=type%3DWarning").await?;
    let mut events = Vec::from_iter(events.iter().map(|it| {
        let text = sandbox::objects::text;
        (text(&it["lastTimestamp"]), text(&it["involvedObject"]["name"]), text(&it["message"]))
    }));
    events.sort_unstable();
    for (time, name, message) in events.iter().rev().take(8).rev() {
        println!("  {time} Warning for {name}: {message}");
    }
    Ok(())
}
