//! A healthy cluster in memory, and what its operator sees: the commands, and the chart's alerts.

use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ccm_core::Controller;
use ccm_core::testing::{Exit, Host, Process};
use sandbox::objects::{self, Endpoint, condition, merged, text};
use sandbox::{Access, ControlPlane, Options, Run, Scratch, Simulator, lock, yaml_documents};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::health;
use crate::provider::Provider;

pub const MINUTE: Duration = Duration::from_secs(60);
pub const NODES: [&str; 2] = ["worker-1", "worker-2"];
pub const FILES: &str = "/simulated/ccm";
const SCREEN_LINES: usize = 24;
const SERIES: &str = r#"job="ccm""#;
const TEMPLATE: &str = include_str!("../../../../charts/library/templates/_monitoring.tpl");
/// Renewals would be most of the work of an hour in which nothing else happens.
const SLOW_LEASE: [&str; 3] = [
    "--leader-elect-retry-period=30s",
    "--leader-elect-renew-deadline=60s",
    "--leader-elect-lease-duration=90s",
];

pub struct Site<C> {
    pub cluster: ControlPlane,
    pub cloud: C,
    pub controller: Option<Process>,
    pub provider: Provider,
    /// The leader's last scrape.
    metrics: Arc<Mutex<String>>,
    run: Run,
}

impl<C: Simulator> Site<C> {
    /// Two Nodes and the Service `web`, of which no command and no alert has anything to say.
    pub async fn healthy(provider: Provider) -> Result<Self> {
        let (run, cluster) = (Run::begin(), ControlPlane::in_memory()?);
        let options = Options { has_own_control_plane: true, ..Options::default() };
        let cloud = C::start(options, &cluster).await?;
        let mut site =
            Self { cluster, cloud, controller: None, provider, metrics: Arc::default(), run };
        site.start_controller();
        for name in NODES {
            site.join(name).await?;
        }
        sleep(MINUTE).await;
        site.add_service("web", json!({})).await?;
        sleep(MINUTE).await;
        for words in
            [&["check"][..], &["status"], &["status", "default/web"], &["status", "node/worker-1"]]
        {
            let exit = site.command(words).await;
            ensure!(exit.code == 0 && !exit.stdout.to_lowercase().contains("warning"), "{exit:?}");
        }
        site.expect_alerts("", 0)?;
        site.expect_health("web", "Healthy").await?;
        Ok(site)
    }

    pub async fn join(&self, name: &str) -> Result<Value> {
        let machine = self.cloud.add_machine(name).await?;
        self.cluster.add_node(&self.cloud.node(&machine)).await
    }

    /// With a ready pod.
    pub async fn add_service(&self, name: &str, patch: Value) -> Result<()> {
        let service = merged(
            merged(self.cloud.service(name), json!({"spec": {"selector": {"app": name}}})),
            patch,
        );
        let pod =
            Endpoint { address: "10.128.0.5".into(), node: NODES[0].into(), is_terminating: false };
        self.cluster.create(SLICES, &objects::endpoint_slice(&service, &[pod])).await?;
        self.cluster.add_service(&service).await.map(drop)
    }

    pub fn start_controller(&mut self) {
        let metrics = self.metrics.clone();
        // Only a task of the process has its clock.
        let scraped = Controller::new("scraped", async move |context| {
            loop {
                *lock(&metrics) = context.metrics().render();
                sleep(MINUTE / 2).await;
            }
        });
        let (host, mut flags) = self.host(&self.cloud);
        flags
            .iter_mut()
            .filter(|it| it.starts_with("--controllers="))
            .for_each(|it| *it += ",scraped");
        self.controller = Some(host.start(self.provider.app().add_controller(scraped), flags));
    }

    /// As a pod that is killed, which leaves the Lease to expire.
    pub fn kill_controller(&mut self) {
        (self.controller, *lock(&self.metrics)) = (None, String::new());
    }

    /// A machine with the present credentials of `cloud`, and the flags that use them.
    pub fn host(&self, cloud: &dyn Simulator) -> (Host, Vec<String>) {
        let (launch, cluster) = (cloud.launch(Path::new(FILES), Access::Valid), &self.cluster);
        let host = Host::new(self.run.network(), sandbox::now());
        let host =
            launch.env.into_iter().fold(host, |host, (key, value)| host.with_env(key, value));
        launch
            .files
            .into_iter()
            .for_each(|(name, text)| host.write_file(format!("{FILES}/{name}"), text));
        let kubeconfig =
            sandbox::kubeconfig(cluster.url(), cluster.ca_pem(), cluster.admin_token(), "default");
        host.write_file("/kubeconfig", kubeconfig);
        let flags =
            ["--kubeconfig=/kubeconfig", "--leader-elect=true"].into_iter().chain(SLOW_LEASE);
        (host, launch.args.into_iter().chain(flags.map(str::to_owned)).collect())
    }

    pub async fn command(&self, words: &[&str]) -> Exit {
        let (host, flags) = self.host(&self.cloud);
        host.start(self.provider.app(), words.iter().map(|&word| word.to_owned()).chain(flags))
            .await
    }

    /// The command's first screen must have all of `phrases`.
    pub async fn expect_screen(&self, words: &[&str], phrases: &[&str]) -> Result<Exit> {
        let exit = self.command(words).await;
        let screen = Vec::from_iter(exit.stdout.lines().take(SCREEN_LINES)).join("\n");
        ensure!(
            phrases.iter().all(|it| screen.contains(it)),
            "{words:?} lacks one of {phrases:?}:\n{}{:?}",
            exit.stdout,
            exit.error
        );
        Ok(exit)
    }

    /// After a while, the condition, a Warning, both commands and an alert must all tell of the
    /// Service's problem, and `status` must mark `hop`.
    pub async fn expect_problem(
        &self,
        name: &str,
        reason: &str,
        hop: &str,
        phrases: &[&str],
    ) -> Result<()> {
        sleep(17 * MINUTE).await;
        let (service, key) = (self.cluster.service(name).await?, format!("default/{name}"));
        let ready = condition(&service, "LoadBalancerReady");
        let says_all = |message: &str| phrases.iter().all(|it| message.contains(it));
        ensure!(
            ready["status"] == "False"
                && ready["reason"] == reason
                && says_all(text(&ready["message"])),
            "{ready}"
        );
        let events = self.cluster.events(name).await?;
        ensure!(
            events.iter().any(|it| it.kind == "Warning" && says_all(&it.message)),
            "{events:?}"
        );
        // No other Service has ever been Ready.
        let is_ensured = events.iter().any(|it| it.reason == "EnsuredLoadBalancer");
        ensure!(is_ensured == (name == "web"), "{events:?}");
        for words in [&["check"][..], &["status"]] {
            ensure!(self.expect_screen(words, &[phrases, &[&key]].concat()).await?.code == 1);
        }
        self.expect_screen(
            &["status", &key],
            &[phrases, &[reason, &format!("BROKEN  {hop}")]].concat(),
        )
        .await?;
        self.expect_health(name, "Degraded").await?;
        self.expect_alert("ServiceNotReady", &format!(r#"name="{key}",reason="{reason}""#))
    }

    pub async fn expect_health(&self, name: &str, expected: &str) -> Result<()> {
        health::expect(&self.cluster.service(name).await?, expected)
    }

    pub fn expect_alert(&self, name: &str, labels: &str) -> Result<()> {
        self.expect_alerts(&format!(r#"alertname="CloudController{name}",{labels}"#), 1)
    }

    /// Has Prometheus evaluate the chart's rules, on the metrics as they are now for 10 minutes.
    pub fn expect_alerts(&self, labels: &str, count: usize) -> Result<()> {
        let scrape = lock(&self.metrics).clone();
        let series = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
            let is_read = !name.starts_with('#') && TEMPLATE.contains(&format!("{name}{{"));
            is_read.then(|| json!({"series": format!("{name}{{{SERIES},{labels}"), "values": format!("{value}x10")}))
        };
        let expected = Vec::from_iter((count > 0).then(|| json!({"value": count})));
        let query = format!(r#"count(ALERTS{{alertstate="firing",{labels}}})"#);
        let test = json!({
            "interval": "1m",
            "input_series": Value::from_iter(scrape.lines().filter_map(series)),
            "promql_expr_test": [{"expr": query, "eval_time": "10m", "exp_samples": expected}],
        });
        let rules = TEMPLATE.split('`').nth(1).context("the template has no rules")?;
        let rules =
            yaml_documents(&format!("name: ccm\nrules:{}", rules.replace("SERIES", SERIES)))?;
        let files = Scratch::new()?;
        files.write("rules.json", json!({"groups": rules}).to_string())?;
        let tests = files.write(
            "tests.json",
            json!({"rule_files": ["rules.json"], "tests": [test]}).to_string(),
        )?;
        let promtool = std::env::var_os("PROMTOOL").unwrap_or_else(|| "promtool".into());
        let output = Command::new(promtool).args(["test", "rules"]).arg(tests).output();
        let output = output.context("running promtool, which `cargo xtask test` fetches")?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(output.status.success(), "{said}\n{}", test["input_series"]);
        Ok(())
    }
}

pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
