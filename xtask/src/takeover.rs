//! `cargo xtask takeover`: a peer builds the state, we take it over, and the peer takes it back.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox::objects::{self, addresses, condition, ingress, items, merged, name};
use sandbox::{
    Access, Controller, Invocation, NODES, Options, Stage, each, scenarios, until_ok_within,
    until_within,
};
use serde_json::{Value, json};

use crate::provider::Provider;
use crate::target::Target;

/// How long a controller must write nothing to the cloud for its work to count as over.
const QUIET: Duration = Duration::from_secs(3);
/// A Go controller serves one Service at a time, and a real server takes seconds for each write.
const PATIENCE: Duration = Duration::from_secs(600);

/// Takes over from a peer with no cloud write unasked, and hands back with no address changed
#[derive(Debug, clap::Args)]
pub struct Args {
    provider: Provider,
    /// Another controller with the same flags, such as the Go one or an earlier release
    #[arg(long, value_name = "BINARY")]
    peer: PathBuf,
    /// A flag for the peer, as in --peer-flag=--v=4; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    peer_flag: Vec<String>,
    /// Run this controller instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
}

/// What no change of controller may alter, by the object that has it.
type Identities = BTreeMap<String, String>;

pub async fn run(args: Args) -> Result<()> {
    ensure!(args.peer.is_file(), "there is no program at {}", args.peer.display());
    let binary = args.provider.binary(args.binary.as_deref())?;
    between(args.provider, &args.target, &binary, &args.peer, &args.peer_flag).await
}

pub async fn between(
    provider: Provider,
    target: &Target,
    binary: &Path,
    peer: &Path,
    flags: &[String],
) -> Result<()> {
    let stage =
        target.stage(provider, binary, Options { has_peer: true, ..Options::default() }).await?;
    let outcome = there_and_back(&stage, provider, peer, flags).await;
    outcome.and(stage.cloud.close().await)
}

async fn there_and_back(
    stage: &Stage,
    provider: Provider,
    peer: &Path,
    flags: &[String],
) -> Result<()> {
    // A Go controller leaves its Lease held, and each successor would wait for it to expire.
    let ours = stage.invocation(Access::Valid).args(&["--leader-elect=false"]);
    let mut peer = Invocation { binary: peer.to_owned(), ..ours.clone() }.confined()?;
    peer.args.extend_from_slice(flags);
    let titled = |title| format!("{}: {title}", provider.name());

    let built =
        under(&peer, titled("The peer builds the state"), build_state(stage, provider)).await?;
    stage.clear_counts()?;
    let updates = planned_updates(stage, provider).await?;
    let title = titled("We take over with no cloud write that a Service does not ask for");
    under(&ours, title, take_over(stage, &built, updates)).await?;
    let edited =
        under(&ours, titled("We edit it with no address changed"), edit(stage, "ours", &built))
            .await?;
    under(
        &peer,
        titled("The peer takes back with no address changed"),
        edit(stage, "back", &edited),
    )
    .await?;
    under(&peer, titled("The peer deletes everything"), delete_all(stage)).await
}

/// Runs a controller for as long as `work` takes.
async fn under<T>(
    invocation: &Invocation,
    title: String,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let controller = invocation.spawn()?;
    let outcome = tokio::select! {
        outcome = work => outcome,
        error = ended(&controller) => Err(error),
    };
    let done = outcome
        .inspect_err(|_| eprintln!("The controller's log ends:\n{}", controller.log_tail(40)));
    let done = done.with_context(|| format!("failed: {title}"))?;
    // Some Go controllers ignore SIGTERM.
    controller.kill();
    controller.exited().await?;
    println!("ok: {title}");
    Ok(done)
}

async fn ended(controller: &Controller) -> anyhow::Error {
    loop {
        match controller.exit_status() {
            Some(status) => return anyhow::anyhow!("the controller ended with {status}"),
            None => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn build_state(stage: &Stage, provider: Provider) -> Result<Identities> {
    each(["node-1", "node-2"], |node| join(stage, node)).await?;
    let sample = stage.cloud.service("sample")["spec"]["ports"][0].clone();
    let port = |name, number, protocol| {
        merged(sample.clone(), json!({"name": name, "port": number, "protocol": protocol}))
    };
    let mut services = vec![
        ("plain", json!({})),
        ("two-ports", json!({"ports": [port("http", 8080, "TCP"), port("https", 8443, "TCP")]})),
        ("udp", json!({"ports": [port("dns", 53, "UDP")]})),
        ("sticky", json!({"sessionAffinity": "ClientIP"})),
        ("local", json!({"externalTrafficPolicy": "Local"})),
    ];
    if stage.cloud.abilities().source_ranges {
        let ranges = ["192.0.2.0/24", "198.51.100.0/24"];
        services.push(("restricted", json!({"loadBalancerSourceRanges": ranges})));
    }
    services.retain(|(_, spec)| !stage.cloud.refuses(spec));
    // No peer on Rancher can serve these two.
    services.retain(|(name, _)| {
        provider != Provider::Rancher || !["sticky", "restricted"].contains(name)
    });
    each(services, |(name, spec)| stage.add_service(name, json!({"spec": spec}))).await?;
    settle(stage).await?;
    join(stage, "node-3").await?;
    settle(stage).await?;
    identities(stage).await
}

/// How many load balancers `plan` would update. Only on STACKIT may there be any, since Go's
/// controller and our earlier releases ignore two fields of a Service there.
async fn planned_updates(stage: &Stage, provider: Provider) -> Result<usize> {
    let plan = stage.command(&["plan", "--output=json"]).await?;
    if plan.code == 0 {
        return Ok(0);
    }
    let json = plan.json()?;
    let entries = ["nodes", "services", "cloud"].into_iter().flat_map(|kind| items(&json[kind]));
    // These documented corrections write only to Kubernetes. With an admin's key, Go gives a CloudStack
    // Node its hypervisor's name. On Rancher, a balancer on a Node needs another `ipMode`.
    let is_correction = |entry: &Value| {
        let (name, step) = (objects::text(&entry["name"]), objects::text(&entry["steps"][0]));
        items(&entry["steps"]).len() == 1
            && match provider {
                Provider::Cloudstack => {
                    step.starts_with("set addresses to ") && step.ends_with(&format!(", {name}"))
                }
                Provider::Rancher => step.starts_with(r#"write the status: ipMode "Proxy" for "#),
                _ => false,
            }
    };
    let (corrected, changed): (Vec<_>, Vec<_>) = entries
        .filter(|entry| !items(&entry["steps"]).is_empty())
        .partition(|entry| is_correction(entry));
    if plan.code == 2 && changed.is_empty() && !corrected.is_empty() {
        return Ok(0);
    }
    let is_asked = |entry: &&Value| {
        ["default/local", "default/sticky"].contains(&objects::text(&entry["name"]))
            && items(&entry["steps"]).len() == 1
    };
    let is_expected = provider == Provider::Stackit && plan.code == 2 && !changed.is_empty();
    ensure!(is_expected && changed.iter().all(is_asked), "`plan` finds something to do: {json:#}");
    Ok(changed.len())
}

async fn take_over(stage: &Stage, before: &Identities, updates: usize) -> Result<()> {
    let services = stage.cluster.load_balancer_services().await?;
    let is_ready = |service: &Value| condition(service, "LoadBalancerReady")["status"] == "True";
    each(&services, |service| stage.cluster.wait_service(name(service), "is ready", is_ready))
        .await?;
    settle(stage).await?;
    let writes = stage.cloud.traffic().writes();
    ensure!(writes.len() == updates, "`plan` showed {updates} writes, and these came: {writes:?}");
    expect_kept(stage, before).await.map(drop)
}

/// Adds a Node and a Service and moves every Service's port, so that each load balancer is written.
async fn edit(stage: &Stage, suffix: &str, before: &Identities) -> Result<Identities> {
    for service in stage.cluster.load_balancer_services().await? {
        let mut ports = service["spec"]["ports"].clone();
        ports[0] = scenarios::moved_port(&service)["spec"]["ports"][0].take();
        stage.cluster.patch_service(name(&service), &json!({"spec": {"ports": ports}})).await?;
    }
    stage.add_service(&format!("added-{suffix}"), Value::Null).await?;
    // CloudStack's Go controller misses a Node that joins before it has seen the Services.
    settle(stage).await?;
    join(stage, &format!("node-{suffix}")).await?;
    settle(stage).await?;
    expect_kept(stage, before).await
}

async fn delete_all(stage: &Stage) -> Result<()> {
    let services = stage.cluster.load_balancer_services().await?;
    each(&services, |service| {
        until_ok_within(PATIENCE, "it goes", || stage.cluster.remove_service(name(service)))
    })
    .await?;
    until_within(PATIENCE, "nothing is left in the cloud", || async {
        let (balancers, rest) =
            (stage.cloud.balancers(&services).await?, stage.cloud.leftovers().await?);
        ensure!(balancers.is_empty() && rest.is_empty(), "it still has {balancers:?} and {rest:?}");
        Ok(true)
    })
    .await
}

async fn join(stage: &Stage, node: &str) -> Result<()> {
    stage.join(node).await?;
    stage.cluster.initialized(node).await?;
    let has_address = |node: &Value| !addresses(node, "InternalIP").is_empty();
    stage.cluster.wait_node(node, "has an address", has_address).await?;
    // Go's framework may update the members before the Node has its address, and then never again.
    let touch = json!({"metadata": {"annotations": {"example.com/last-joined": node}}});
    for service in stage.cluster.load_balancer_services().await? {
        stage.cluster.patch_service(name(&service), &touch).await?;
    }
    Ok(())
}

/// Waits until every load balancer is right, and stays so.
async fn settle(stage: &Stage) -> Result<()> {
    until_within(PATIENCE, "the controller stops writing", || async {
        stage.converged().await?;
        let writes = stage.cloud.traffic().writes().len();
        tokio::time::sleep(QUIET).await;
        Ok(stage.cloud.traffic().writes().len() == writes && stage.mismatches().await?.is_empty())
    })
    .await
}

async fn identities(stage: &Stage) -> Result<Identities> {
    let (nodes, services) =
        (stage.cluster.list(NODES).await?, stage.cluster.load_balancer_services().await?);
    let nodes = nodes.iter().map(|node| {
        let (id, ips) = (objects::text(&node["spec"]["providerID"]), addresses(node, "InternalIP"));
        (format!("Node {}", name(node)), format!("{id} at {ips:?}"))
    });
    let services =
        services.iter().map(|it| (format!("Service {}", name(it)), format!("{:?}", ingress(it))));
    Ok(nodes.chain(services).collect())
}

/// Returns the present identities, which may include new objects.
async fn expect_kept(stage: &Stage, before: &Identities) -> Result<Identities> {
    let now = identities(stage).await?;
    for (object, identity) in before {
        let present = now.get(object).map_or("gone", String::as_str);
        ensure!(present == identity, "{object} was {identity}, and is {present}");
    }
    Ok(now)
}
