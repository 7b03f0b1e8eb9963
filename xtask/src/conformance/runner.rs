//! Runs each spec in a process of its own, from a client outside the Nodes' network.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::Result;
use futures::future::try_join_all;
use sandbox::lock;
use tokio::process::Command;

use super::specs;
use crate::traffic::ip;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    Failed,
    /// The spec itself found that it does not apply.
    Skipped,
}

impl Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Passed => "passed",
            Self::Failed => "FAILED",
            Self::Skipped => "SKIPPED",
        })
    }
}

pub struct Runner<'a> {
    pub program: &'a Path,
    pub kubectl: &'a Path,
    pub kubeconfig: &'a Path,
    pub logs: &'a Path,
    /// The network namespaces, each of which runs one spec at a time.
    pub clients: Vec<String>,
}

impl Runner<'_> {
    pub async fn run_all<'t>(&self, titles: Vec<&'t str>) -> Result<BTreeMap<&'t str, Verdict>> {
        let waiting = Mutex::new(titles.into_iter());
        let next = || lock(&waiting).next();
        let work = async |client: &String| {
            let mut verdicts = Vec::new();
            while let Some(title) = next() {
                let start = Instant::now();
                let verdict = self.run(client, title).await?;
                println!(
                    "{:>4} s  {}: {verdict}",
                    start.elapsed().as_secs(),
                    specs::shorten(title)
                );
                verdicts.push((title, verdict));
            }
            anyhow::Ok(verdicts)
        };
        Ok(try_join_all(self.clients.iter().map(work)).await?.into_iter().flatten().collect())
    }

    async fn run(&self, client: &str, title: &str) -> Result<Verdict> {
        let name = specs::shorten(title).replace(|it: char| !it.is_alphanumeric(), "-");
        let path = self.logs.join(name + ".log");
        let (log, mut command) = (File::create(&path)?, Command::new("nsenter"));
        command.arg(format!("--net=/run/netns/{client}")).arg(self.program);
        command.args([
            "--provider=skeleton",
            "--ginkgo.no-color",
            "--ginkgo.v",
            "--disable-log-dump",
        ]);
        command.args([
            "--ginkgo.timeout=20m",
            "--ginkgo.silence-skips",
            "--ginkgo.focus",
            &specs::focus(title),
        ]);
        command
            .arg("--kubectl-path")
            .arg(self.kubectl)
            .env("KUBECONFIG", self.kubeconfig)
            .env("HOME", "/run");
        let status = command.stdout(log.try_clone()?).stderr(log).status().await?;
        let has_run = String::from_utf8_lossy(&fs::read(path)?).contains("-- 1 Passed");
        Ok(match (status.success(), has_run) {
            (true, true) => Verdict::Passed,
            (true, false) => Verdict::Skipped,
            (false, _) => Verdict::Failed,
        })
    }
}

/// Makes a network namespace behind the gateway, and returns its name. Two specs send from one fixed
/// port, so specs that run at once cannot share a client.
pub fn add_client(number: u8) -> Result<String> {
    let (name, network) = (format!("client-{number}"), format!("100.64.{number}"));
    for words in [
        format!("netns add {name}"),
        format!("link add {name} up type veth peer name eth0 netns {name}"),
        format!("address add {network}.1/24 dev {name}"),
        format!("-n {name} link set eth0 up"),
        format!("-n {name} address add {network}.2/24 dev eth0"),
        format!("-n {name} route add default via {network}.1"),
    ] {
        ip(&words)?;
    }
    Ok(name)
}
