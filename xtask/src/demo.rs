//! `cargo xtask demo`: the real controller at work on a real API server and a simulated cloud.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use sandbox::objects::{addresses, condition, ingress, items, name, text};
use sandbox::scenarios::annotated;
use sandbox::{NODES, Naming, Options, Stage, each};
use serde_json::{Value, json};

use crate::provider::Provider;
use crate::sim::kubectl_line;
use crate::table::table;

const SERVICES: [&str; 2] = ["web", "api"];

/// Shows a controller at work; needs no cloud and no cluster
#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(default_value = "harvester")]
    provider: Provider,
    /// Stay up until Ctrl-C, and print a kubectl line to try
    #[arg(long)]
    keep: bool,
    /// Run this controller instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    let program = args.provider.binary_name();
    let binary = args.provider.binary(args.binary.as_deref())?;
    heading(&format!(
        "Starting etcd, kube-apiserver and the {} simulator on loopback",
        args.provider.name()
    ));
    let stage = args.provider.stage(&binary, Options::default()).await?;
    let nodes = crate::numbered("node", 3);
    stage.join_all(&nodes).await?;
    each(SERVICES, |service| stage.add_service(service, Value::Null)).await?;
    show_cluster(&stage).await?;

    heading(&format!("{program} check"));
    print!("{}", stage.command(&["check"]).await?.expect_code(0)?.stdout);
    heading(&format!("{program} plan"));
    print!("{}", stage.command(&["plan"]).await?.expect_code(2)?.stdout);

    heading("Starting the controller");
    let (start, controller) = (Instant::now(), stage.run(&[])?);
    let story = async {
        each(&nodes, |node| stage.cluster.initialized(node)).await?;
        ready(&stage).await?;
        println!("Every Node and Service was done after {:.1?}.\n", start.elapsed());
        show_cluster(&stage).await?;
        if stage.cloud.abilities().removals {
            lose_machine(&stage, &nodes[2]).await?;
        }
        if stage.cloud.naming() != Naming::None {
            keep_address(&stage, &program).await?;
        }
        mistype(&stage).await?;
        heading(&format!("{program} plan"));
        print!("{}", stage.planned_nothing().await?.stdout);
        anyhow::Ok(())
    };
    story
        .await
        .inspect_err(|_| eprintln!("The controller's log ends:\n{}", controller.log_tail(20)))?;

    if args.keep {
        heading("The cluster stays up until Ctrl-C. Try:");
        println!("{}", kubectl_line(&stage).await?);
        tokio::signal::ctrl_c().await?;
    }
    Ok(())
}

/// A Service gets its address first, and is Ready once its load balancer has the latest Nodes.
async fn ready(stage: &Stage) -> Result<()> {
    let is_ready = |service: &Value| condition(service, "LoadBalancerReady")["status"] == "True";
    stage.converged().await?;
    for service in SERVICES {
        stage.cluster.wait_service(service, "is Ready", is_ready).await?;
    }
    Ok(())
}

async fn lose_machine(stage: &Stage, node: &str) -> Result<()> {
    heading(&format!("Destroying the machine of {node}, whose kubelet goes quiet"));
    let start = Instant::now();
    stage.cloud.remove_machine(node).await?;
    stage.cluster.set_ready(node, false).await?;
    stage.cluster.node_gone(node).await?;
    println!("Its Node was gone after {:.1?}.\n", start.elapsed());
    ready(stage).await?;
    show_cluster(stage).await
}

async fn keep_address(stage: &Stage, program: &str) -> Result<()> {
    let (name, keep) = (SERVICES[0], annotated(json!({"ccm.k8s.rs/keep-address": "true"})));
    heading(&format!("Annotating {name} with ccm.k8s.rs/keep-address, and deleting it"));
    let address = stage.cluster.served(name).await?;
    stage.cluster.patch_service(name, &keep).await?;
    stage.cluster.remove_service(name).await?;
    println!("$ {program} cleanup\n{}", stage.command(&["cleanup"]).await?.expect_code(0)?.stdout);
    stage.add_service(name, keep).await?;
    let again = stage.cluster.served(name).await?;
    ensure!(again == address, "{name} was at {address}, and came back at {again}");
    println!("Created again, {name} is at {again} as before.");
    Ok(())
}

async fn mistype(stage: &Stage) -> Result<()> {
    const TYPO: &str = "service.beta.kubernetes.io/load-balancer-source-range";
    heading("Creating a Service with a typo in the annotation that should restrict it");
    stage.add_service("admin", annotated(json!({TYPO: "10.0.0.0/8"}))).await?;
    let event = stage.cluster.wait_event("admin", TYPO).await?;
    println!("{}: {}", event.kind, event.message);
    stage.cluster.remove_service("admin").await
}

fn heading(text: &str) {
    println!("\n== {text}\n");
}

async fn show_cluster(stage: &Stage) -> Result<()> {
    let row = |cells: &[&str]| {
        cells.iter().map(|cell| if cell.is_empty() { "-" } else { cell }.to_owned()).collect()
    };
    let mut rows = vec![row(&["NODE", "INTERNAL-IP", "ZONE", "PROVIDER-ID", "TAINTS"])];
    for node in stage.cluster.list(NODES).await? {
        let taints: Vec<_> =
            items(&node["spec"]["taints"]).iter().map(|taint| text(&taint["key"])).collect();
        let zone = text(&node["metadata"]["labels"]["topology.kubernetes.io/zone"]);
        let address = addresses(&node, "InternalIP").join(",");
        rows.push(row(&[
            name(&node),
            &address,
            zone,
            text(&node["spec"]["providerID"]),
            &taints.join(","),
        ]));
    }
    println!("{}\n", table(&rows));

    let mut rows = vec![row(&["SERVICE", "EXTERNAL-IP", "PORT", "READY"])];
    for service in stage.cluster.load_balancer_services().await? {
        let (address, port) =
            (ingress(&service).join(","), service["spec"]["ports"][0]["port"].to_string());
        rows.push(row(&[
            name(&service),
            &address,
            &port,
            text(&condition(&service, "LoadBalancerReady")["status"]),
        ]));
    }
    println!("{}", table(&rows));
    Ok(())
}
