//! `cargo xtask sim`: a simulated cloud and a control plane, for any controller or client to use.

use std::time::Duration;

use anyhow::Result;
use sandbox::{Access, Invocation, Options, Stage};

use crate::provider::Provider;

/// Runs a simulated cloud and a control plane until Ctrl-C, with no controller
#[derive(Debug, clap::Args)]
pub struct Args {
    cloud: Provider,
    /// Machines to add, each with a tainted Node
    #[arg(long, default_value_t = 3)]
    nodes: usize,
    /// Milliseconds added to every call
    #[arg(long, default_value_t = 0)]
    latency_ms: u64,
}

pub async fn run(args: Args) -> Result<()> {
    let options = Options { latency: Duration::from_millis(args.latency_ms), ..Options::default() };
    let stage = args.cloud.stage(args.cloud.binary_name().as_ref(), options).await?;
    stage.join_all(&crate::numbered("node", args.nodes)).await?;
    println!(
        "The cloud and the cluster are up, with {} machines and their tainted Nodes.",
        args.nodes
    );
    println!("The cloud's address and credentials are in {}.\n", stage.files.path().display());
    println!("Run a controller:\n  {}\n", shell_line(&stage.invocation(Access::Valid)));
    println!("Look at the cluster:\n  {}\n", kubectl_line(&stage).await?);
    println!("Calls to the cloud follow. Ctrl-C stops everything.");
    let mut interrupted = std::pin::pin!(tokio::signal::ctrl_c());
    loop {
        tokio::select! {
            stop = &mut interrupted => return Ok(stop?),
            () = tokio::time::sleep(Duration::from_millis(200)) => {}
        }
        for call in stage.cloud.traffic().clear() {
            println!("  {}", call.operation);
        }
    }
}

fn shell_line(invocation: &Invocation) -> String {
    let env = invocation.env.iter().map(|(name, value)| format!("{name}={}", quoted(value)));
    let args =
        invocation.args.iter().map(String::as_str).chain(["--bind-address=127.0.0.1"]).map(quoted);
    env.chain([invocation.binary.display().to_string()]).chain(args).collect::<Vec<_>>().join(" ")
}

/// A command that shows the stage's cluster.
pub async fn kubectl_line(stage: &Stage) -> Result<String> {
    let paths = [sandbox::programs::find("kubectl").await?, stage.cluster.admin_kubeconfig()];
    let [kubectl, kubeconfig] = paths.map(|path| quoted(&path.to_string_lossy()));
    Ok(format!("{kubectl} --kubeconfig {kubeconfig} get nodes,services -o wide"))
}

/// `word` as a shell reads it back.
fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_=/.:,".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
