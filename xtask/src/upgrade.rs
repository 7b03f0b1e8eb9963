//! `cargo xtask upgrade`: from what each format version stored and installed to this checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use futures::future::try_join_all;
use sandbox::ControlPlane;
use sandbox::objects::{items, text};
use serde_json::{Value, json};

use crate::isolation::output;
use crate::provider::Provider;
use crate::target::Target;
use crate::{chart, takeover};

/// The commits of the format versions, which are those of the releases 0.1.0 and 0.2.0.
const RELEASES: [&str; 2] = ["96698ca", "400083e"];

/// Values that are carried over keep what was the default, which now takes these flags.
const OLD_DEFAULTS: [&str; 2] = ["--drain-cordoned-nodes=false", "--follow-endpoints=false"];

/// Builds earlier releases from git, and upgrades their charts and takes over from their controllers
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only from this commit, and not from every format version
    #[arg(long, value_name = "COMMIT", value_parser = RELEASES)]
    from: Option<String>,
    /// A folder that has the binaries of that commit already
    #[arg(long, value_name = "FOLDER", requires = "from")]
    binaries: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    for commit in args.from.as_deref().map_or(RELEASES.to_vec(), |commit| vec![commit]) {
        println!("From {commit}:");
        upgrade_from(commit, args.binaries.clone())
            .await
            .with_context(|| format!("from {commit}"))?;
    }
    Ok(())
}

async fn upgrade_from(commit: &str, binaries: Option<PathBuf>) -> Result<()> {
    let (home, providers) = (crate::target_dir().join(commit), Provider::value_variants());
    check_out(commit, &home).context("this needs the repository's whole history")?;
    upgrade_charts(&home.join("charts")).await?;
    let binaries = binaries.map_or_else(|| build_in(&home), Ok)?;
    let mut pairs = Vec::new();
    for &provider in providers {
        pairs.push((provider, provider.binary(None)?, binaries.join(provider.binary_name())));
    }
    let take_over = async |(provider, new, old): (Provider, PathBuf, PathBuf)| {
        takeover::between(provider, &Target::default(), &new, &old, &[])
            .await
            .context(provider.name())
    };
    try_join_all(pairs.into_iter().map(take_over)).await.map(drop)
}

fn check_out(commit: &str, home: &Path) -> Result<()> {
    let archive = home.with_extension("tar");
    fs::create_dir_all(home)?;
    let mut git = Command::new("git");
    output(git.current_dir(crate::root()).args(["archive", commit, "--output"]).arg(&archive))?;
    Ok(tar::Archive::new(fs::File::open(archive)?).unpack(home)?)
}

fn build_in(home: &Path) -> Result<PathBuf> {
    // The releases have the same dependencies, so one folder spares a second build of those.
    let (mut cargo, target) = (crate::cargo(), crate::target_dir().join("releases"));
    cargo.current_dir(home).args(["build", "--quiet", "--locked", "--target-dir"]).arg(&target);
    cargo.args(
        Provider::value_variants().iter().map(|it| format!("--package=provider-{}", it.name())),
    );
    ensure!(cargo.status()?.success(), "it did not build");
    Ok(target.join("debug"))
}

/// In each of the three ways in which a user's values reach an upgrade.
async fn upgrade_charts(old_charts: &Path) -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let kubeconfig = format!("--kubeconfig={}", cluster.admin_kubeconfig().display());
    for provider in Provider::value_variants().iter().map(|provider| provider.name()) {
        let old = old_charts.join(provider);
        let read = |file| {
            anyhow::Ok(serde_saphyr::from_str::<Value>(&fs::read_to_string(old.join(file))?)?)
        };
        let mut values = read("ci/minimal-values.yaml")?;
        values.as_object_mut().map(|values| values.remove("kube-vip"));
        let whole_file = sandbox::objects::merged(read("values.yaml")?, values.clone());
        for (flag, given) in [
            ("--reuse-values", json!({})),
            ("--reset-then-reuse-values", json!({})),
            ("--reset-values", whole_file),
        ] {
            chart::helm_at(&["install", "ccm", &kubeconfig], &old, &values).await?;
            let before = essentials(&cluster).await?;
            let upgraded =
                chart::helm(&["upgrade", "ccm", &kubeconfig, flag], provider, &given).await;
            upgraded.with_context(|| format!("helm upgrade {flag}"))?;
            let after = essentials(&cluster).await?;
            ensure!(before == after, "{provider} {flag}: {before:#} became {after:#}");
            let mut helm = Command::new(sandbox::programs::find("helm").await?);
            output(helm.args(["uninstall", "ccm", "--namespace=kube-system", &kubeconfig]))?;
        }
        println!("ok: {provider}: The chart upgrades with the same flags, mounts and capabilities");
    }
    Ok(())
}

/// What an upgrade must not change of the workloads.
async fn essentials(cluster: &ControlPlane) -> Result<Value> {
    let mut found = json!({});
    for kind in ["deployments", "daemonsets"] {
        for workload in cluster.list(&format!("/apis/apps/v1/{kind}")).await? {
            let pod = &workload["spec"]["template"]["spec"];
            let container = &pod["containers"][0];
            let args =
                items(&container["args"]).iter().filter(|it| !OLD_DEFAULTS.contains(&text(it)));
            found[text(&workload["metadata"]["uid"])] = json!([
                Vec::from_iter(args),
                pod["volumes"],
                container["securityContext"]["capabilities"]
            ]);
        }
    }
    ensure!(found != json!({}), "nothing is installed");
    Ok(found)
}
