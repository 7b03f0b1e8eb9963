//! `cargo xtask monitoring`: the charts' alerts under `promtool`, and every query of the alerts and
//! the dashboard in a real Prometheus that scrapes real controllers.

mod prometheus;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sandbox::objects::{self, PAUSED, items, merged, text};
use sandbox::{Access, Options, Scratch, Stage, until, yaml_documents};
use serde_json::{Value, json};

use crate::chart;
use crate::isolation::output;
use crate::provider::Provider;
use prometheus::Prometheus;

/// These must fire at their first event, although a counter that begins at 1 never shows an increase.
const FIRST_EVENTS: [&str; 2] = ["CloudControllerConfigRefused", "CloudControllerKeepsNodes"];

/// Other tests scrape these. No credentials here expire, and no Service here is Ready with no pod.
const NOT_EMITTED: [&str; 2] =
    ["ccm_credentials_remaining_seconds", "ccm_service_without_ready_pod"];

/// Tests the alerts and the dashboard; needs `prometheus` and `promtool`
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A folder that has the controllers already
    #[arg(long, value_name = "FOLDER")]
    binaries: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    let (rules, dashboard) = render().await?;
    test_rules(&rules).await?;
    let alerts = items(&rules["groups"][0]["rules"]);
    println!("ok: promtool passes {} alerts", alerts.len());

    // One has a cloud, and the other pools. Both are scraped as the one release.
    let start = async |provider: Provider| {
        let given = args.binaries.as_ref().map(|folder| folder.join(provider.binary_name()));
        let binary = provider.binary(given.as_deref())?;
        let stage = provider.stage(&binary, Options::default()).await?;
        let controller = stage.run(&["--node-monitor-period=1s", "--drift-check-period=2s"])?;
        anyhow::Ok((stage, controller))
    };
    let (cloud, metal) = (start(Provider::Cloudstack).await?, start(Provider::Darvaza).await?);
    let prometheus = Prometheus::scraping(&[&cloud.1, &metal.1]).await?;
    prometheus.finds(r#"count(count_over_time(running_managed_controllers[1m]) > 1)"#).await?;
    tokio::try_join!(serve(&cloud.0), serve(&metal.0))?;
    misbehave(&cloud.0).await?;

    for panel in items(&dashboard["panels"]) {
        let query = text(&panel["targets"][0]["expr"]).replace("$__rate_interval", "1m");
        let labels = prometheus.finds(&query).await?;
        let legend = text(&panel["targets"][0]["legendFormat"]).replace(['{', '}'], "");
        ensure!(legend.split(' ').all(|it| labels[it].is_string()), "{query} lacks {legend}");
    }
    println!("ok: each of {} panels shows data", items(&dashboard["panels"]).len());
    for alert in alerts {
        let query = text(&alert["expr"]);
        for metric in metrics_in(query).filter(|it| !NOT_EMITTED.contains(it)) {
            prometheus.finds(metric).await?;
        }
        if FIRST_EVENTS.contains(&text(&alert["alert"])) {
            prometheus.finds(query).await?;
        }
    }
    println!("ok: every alert reads metrics that are emitted");
    Ok(())
}

/// The rule file and the dashboard of darvaza's chart, which has every alert.
async fn render() -> Result<(Value, Value)> {
    let on = json!({"enabled": true});
    let metrics = json!({"metrics": {"serviceMonitor": on, "alerts": on, "dashboard": on}});
    let values = merged(chart::minimal_values("darvaza")?, metrics);
    let objects = yaml_documents(&chart::helm(&["template", "ccm"], "darvaza", &values).await?)?;
    let find = |kind: &str| {
        objects.iter().find(|it| it["kind"] == kind).with_context(|| format!("no {kind}"))
    };
    let dashboard = serde_json::from_str(text(&find("ConfigMap")?["data"]["ccm-darvaza.json"]))?;
    Ok((find("PrometheusRule")?["spec"].clone(), dashboard))
}

async fn test_rules(rules: &Value) -> Result<()> {
    let (scratch, tests) = (Scratch::new()?, include_str!("alerts.yaml"));
    for alert in items(&rules["groups"][0]["rules"]).iter().map(|rule| text(&rule["alert"])) {
        ensure!(
            tests.contains(alert),
            "{alert} has no test in {}",
            Path::new(file!()).with_file_name("alerts.yaml").display()
        );
    }
    scratch.write("rules.json", rules.to_string())?;
    let mut promtool = Command::new(sandbox::programs::find("promtool").await?);
    output(promtool.args(["test", "rules"]).arg(scratch.write("alerts.yaml", tests)?)).map(drop)
}

async fn serve(stage: &Stage) -> Result<()> {
    stage.join_all(&crate::numbered("node", 2)).await?;
    stage.add_service("web", Value::Null).await?;
    stage.converged().await
}

/// Once each: a Service is paused, a Node has no machine, every machine vanishes, and the
/// cloud-config names another project.
async fn misbehave(stage: &Stage) -> Result<()> {
    stage
        .cluster
        .patch_service("web", &json!({"metadata": {"annotations": {PAUSED: "true"}}}))
        .await?;
    stage.cluster.add_node(&objects::node("stranger")).await?;
    for node in crate::numbered("node", 2) {
        stage.cloud.remove_machine(&node).await?;
    }
    stage.cluster.set_ready("node-1", false).await?;
    until("the Node is held", || async {
        Ok(stage.cluster.events("node-1").await?.iter().any(|it| it.reason == "DeletingNodeHeld"))
    })
    .await?;
    stage.write_files(Access::OtherScope)
}

/// The name before each selector.
fn metrics_in(query: &str) -> impl Iterator<Item = &str> {
    let before_selectors = query.rsplit('{').skip(1);
    before_selectors.filter_map(|text| text.rsplit(['(', ' ']).next())
}
