//! Development tasks: `cargo xtask --help`.

mod bench;
mod cargo;
mod chaos;
mod chart;
mod conformance;
mod demo;
mod docs;
mod e2e;
mod examples;
mod image;
#[cfg(test)]
mod imports;
mod isolation;
mod live;
mod metallb;
mod monitoring;
mod provider;
mod release;
mod sim;
mod simulate;
mod table;
mod takeover;
mod target;
mod test;
#[cfg(test)]
mod together;
mod traffic;
mod upgrade;

use std::process::ExitCode;

use clap::Parser;
use sandbox::programs::{target_dir, workspace as root};

use crate::cargo::cargo;

/// Development tasks
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Demo(demo::Args),
    Test(test::Args),
    Sim(sim::Args),
    Bench(bench::Args),
    Simulate(simulate::Args),
    Chaos(chaos::Args),
    Takeover(takeover::Args),
    Upgrade(upgrade::Args),
    Live(live::Args),
    Monitoring(monitoring::Args),
    Traffic(traffic::Args),
    /// Is a pod of `traffic` at this address
    #[command(hide = true)]
    Pod {
        address: std::net::IpAddr,
    },
    Metallb(metallb::Args),
    Image(image::Args),
    Release(release::Args),
    E2e(e2e::Args),
    Conformance(conformance::Args),
    Docs(docs::Args),
    Examples(examples::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo(args) => demo::run(args).await,
        Task::Test(args) => test::run(args).await,
        Task::Sim(args) => sim::run(args).await,
        Task::Bench(args) => bench::run(args).await,
        Task::Simulate(args) => simulate::run(&args),
        Task::Chaos(args) => chaos::run(args).await,
        Task::Takeover(args) => takeover::run(args).await,
        Task::Upgrade(args) => upgrade::run(args).await,
        Task::Live(args) => live::run(args).await,
        Task::Monitoring(args) => monitoring::run(args).await,
        Task::Traffic(args) => isolation::interruptible(traffic::run(args)).await,
        Task::Pod { address } => traffic::pod::serve(address).await,
        Task::Metallb(args) => metallb::run(args).await,
        Task::Image(args) => image::run(args).await.map(drop),
        Task::Release(args) => release::run(args).await,
        Task::E2e(args) => isolation::interruptible(e2e::run(args)).await,
        Task::Conformance(args) => isolation::interruptible(conformance::run(args)).await,
        Task::Docs(args) => docs::run(&args),
        Task::Examples(_) => examples::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// `prefix-1` to `prefix-<count>`.
fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("{prefix}-{number}")).collect()
}
