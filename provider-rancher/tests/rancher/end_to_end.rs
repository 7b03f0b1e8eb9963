//! The binary, a real API server and the simulator.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox::objects::{addresses, ingress, is_initialized};
use sandbox::{
    Access, Fault, Invocation, Options, Scratch, Simulator, Stage, each, scenarios, until,
};
use sandbox_rancher::{Host, Rancher};
use serde_json::{Value, json};

use crate::world::{BINARY, assert_says};

#[tokio::test]
async fn nodes_and_services_live_and_die_under_either_rbac() -> Result<()> {
    let mut stage = Stage::<Rancher>::start(BINARY).await?;
    scenarios::life_cycle(&stage).await?;
    scenarios::condition(&stage).await?;
    // `check` fails on an environment with no hosts at all.
    stage.cloud.add_machine("not-a-node").await?;
    scenarios::life_cycle_under_chart(&mut stage).await
}

#[tokio::test]
async fn what_asks_to_be_internal_gets_no_public_address() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    scenarios::internal(&stage, scenarios::Addresses::Public).await
}

#[tokio::test]
async fn a_refusal_holds_back_only_what_is_refused() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    scenarios::refusals(&stage).await
}

#[tokio::test]
async fn the_timeout_warns_of_a_balancer_that_is_stuck_and_not_of_one_that_is_slow() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    let cluster = &stage.cluster;
    stage.join("a").await?;
    // A balancer takes four processes, which together outlast the timeout.
    stage.cloud.set_job_time(Duration::from_millis(1500));
    let _controller =
        stage.invocation(Access::Valid).env("RANCHER_BALANCER_TIMEOUT", "4s").spawn()?;
    let port = json!({"spec": {"ports": [{"port": 80}]}});
    stage.add_service("slow", port.clone()).await?;
    cluster.served("slow").await?;

    stage.cloud.set_job_time(Duration::ZERO);
    stage.add_service("stuck", port).await?;
    let warning = cluster.wait_event("stuck", "host needs ports 80/tcp available").await?;
    assert_eq!(warning.kind, "Warning");
    assert_says(warning.message, "not ready after 4s");
    assert!(cluster.events("slow").await?.iter().all(|event| event.kind != "Warning"));

    let room = stage.join("room").await?;
    assert_eq!(cluster.served("stuck").await?, room.address);
    assert_eq!(stage.cloud.traffic().count("create loadbalancerservices"), 2);
    Ok(())
}

#[tokio::test]
async fn day_two() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    scenarios::day_two(&stage).await
}

#[tokio::test]
async fn a_copied_service_takes_no_address() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    scenarios::copied_services(&stage).await
}

#[tokio::test]
async fn clusters_are_listed() -> Result<()> {
    scenarios::clusters(&Stage::<Rancher>::start(BINARY).await?, "blue").await
}

#[tokio::test]
async fn proof_before_a_loss() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    scenarios::proof_before_a_loss(&stage).await
}

#[tokio::test]
async fn the_commands_tell_the_truth() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    scenarios::check(&stage).await?;
    scenarios::instances(&stage).await?;
    scenarios::options(&stage).await?;
    scenarios::plan(&stage).await?;

    assert_says(stage.command(&["check"]).await?.expect_code(1)?.stdout, "no hosts at all");
    stage.cloud.add_machine("web").await?;
    stage.cloud.add_machine("web-2").await?;
    for (pattern, expected) in [("web", 1), ("'web.*'", 2), ("eb", 0)] {
        let listed = stage.command(&["instances", pattern]).await?.expect_code(0)?.stdout;
        assert_eq!(listed.matches("rancher://").count(), expected, "{pattern}: {listed}");
    }
    stage.command(&["instances", "("]).await?.expect_code(1)?;

    assert_says(
        stage.command(&["check"]).await?.expect_code(0)?.stdout,
        "in zone north-a, region north",
    );
    stage.cloud.metadata_traffic().fail("*", usize::MAX, Fault::Status(404));
    assert_says(
        stage.command(&["check"]).await?.expect_code(0)?.stdout,
        "set metadata-url to nothing",
    );
    Ok(())
}

#[tokio::test]
async fn restarts_are_silent_and_keys_reload() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    scenarios::silent_restart(&stage).await?;
    scenarios::credential_reload(&stage).await
}

#[tokio::test]
async fn calls_do_not_grow_with_nodes_and_a_changed_host_is_followed() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    let (cluster, traffic) = (&stage.cluster, stage.cloud.traffic());
    let names: Vec<String> = (0..50).map(|n| format!("node-{n}")).collect();
    stage.join_all(&names).await?;
    // With the periodic look-up out of the way, only the metadata's signal can bring news of a host.
    let _controller = stage.run(&["--node-status-update-frequency=1h"])?;
    each(&names, |name| cluster.initialized(name)).await?;
    ensure!(traffic.total() <= 10, "{:?}", traffic.counts());

    let services = ["a", "b", "c"];
    each(services, |name| stage.add_service(name, Value::Null)).await?;
    stage.converged().await?;
    traffic.clear();
    stage.join("joining").await?;
    stage.converged().await?;
    let writes = traffic.writes();
    ensure!(
        traffic.count("create externalservices") == 1 && writes.len() == 1 + 2 * services.len(),
        "{writes:?}"
    );

    // The balancers run on the oldest host, so their addresses change too.
    let before = cluster.served("a").await?;
    let carrier = cluster
        .list(sandbox::NODES)
        .await?
        .into_iter()
        .find(|node| addresses(node, "InternalIP") == [&before]);
    let moved = stage.cloud.readdress_machine(sandbox::objects::name(&carrier.unwrap())).await?;
    cluster
        .wait_node(&moved.name, "has its new address", |node| {
            addresses(node, "InternalIP") == [&moved.address]
        })
        .await?;
    cluster
        .wait_service("a", "has its new address", |service| ingress(service) == [&moved.address])
        .await?;
    stage.converged().await
}

#[tokio::test]
async fn a_disconnected_hosts_node_leaves_its_balancers_while_it_is_not_ready() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    each(["a", "b"], |name| stage.join(name)).await?;
    stage.add_service("web", Value::Null).await?;
    let _controller = stage.run(&[])?;
    stage.converged().await?;
    for (is_up, members) in [(false, &["a"][..]), (true, &["a", "b"])] {
        stage.cloud.set_running("b", is_up).await?;
        stage.cluster.set_ready("b", is_up).await?;
        until("the members follow", async || {
            Ok(stage.balancer("web").await?.members.is_some_and(|found| found.iter().eq(members)))
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn nodes_that_keep_joining_do_not_keep_a_service_from_its_address() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    stage.join("node-0").await?;
    stage.cloud.set_paused(true);
    let _controller = stage.run(&[])?;
    stage.add_service("web", Value::Null).await?;
    let reads = || stage.cloud.traffic().count("list loadbalancerservices");
    // Each of Cattle's processes outlasts the arrival of a Node, and the next looks at the balancer.
    for joined in 1..=10 {
        let name = format!("node-{joined}");
        stage.join(&name).await?;
        stage.cluster.initialized(&name).await?;
        let before = reads();
        until("the balancer is read again", async || Ok(reads() >= before + 3)).await?;
        if !ingress(&stage.cluster.service("web").await?).is_empty() {
            return Ok(());
        }
        stage.cloud.step();
    }
    anyhow::bail!("the Service has no address")
}

#[tokio::test]
async fn the_injected_variables_are_enough_and_bad_input_holds_up_nothing_else() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    let (cluster, rancher, key) = (&stage.cluster, &stage.cloud, stage.cloud.key(Access::Valid));
    rancher.metadata_traffic().fail("*", usize::MAX, Fault::Hang);
    rancher.add_host(Host::new("twin.a.test", "192.0.2.1"));
    rancher.add_host(Host::new("twin.b.test", "192.0.2.2"));
    cluster.add_node(&sandbox::objects::node("twin")).await?;
    stage.join("good").await?;
    let _controller = Invocation::new(BINARY)
        .args(&[&format!("--kubeconfig={}", stage.identity.kubeconfig.display())])
        .env("CATTLE_URL", &format!("{}/v1", rancher.cattle_url()))
        .env("CATTLE_ACCESS_KEY", &key.access)
        .env("CATTLE_SECRET_KEY", &key.secret)
        .env("RANCHER_METADATA_URL", &rancher.metadata_url())
        .spawn()?;

    cluster.initialized("good").await?;
    assert_eq!(
        cluster.wait_event("twin", "1h1 (twin.a.test), 1h2 (twin.b.test)").await?.kind,
        "Warning"
    );
    assert!(!is_initialized(&cluster.node("twin").await?.unwrap()));
    for (name, spec, why) in [
        ("udp", json!({"ports": [{"port": 53, "protocol": "UDP"}]}), "carry only TCP"),
        ("reserved", json!({"ports": [{"port": 42}]}), "port 42 is reserved"),
        ("address", json!({"loadBalancerIP": "192.0.2.1"}), "loadBalancerIP"),
    ] {
        stage.add_service(name, json!({"spec": spec})).await?;
        assert_eq!(cluster.wait_event(name, why).await?.kind, "Warning");
    }
    assert_eq!(rancher.traffic().writes(), [""; 0]);

    stage.add_service("web", Value::Null).await?;
    cluster.served("web").await?;
    cluster.wait_event("web", "Left out of the balancer: twin").await?;
    until("the long poll was tried", async || Ok(rancher.metadata_traffic().total() > 0)).await
}

#[tokio::test]
async fn a_bad_configuration_ends_the_process_with_its_cause() -> Result<()> {
    let (rancher, files) = (Rancher::serve(Options::default()).await?, Scratch::new()?);
    let kubeconfig = files
        .write("kubeconfig", sandbox::kubeconfig("http://127.0.0.1:1", "", "token", "default"))?;
    let misspelt = files.write("misspelt", "[Global]\ncattle-uri = http://127.0.0.1:1\n")?;
    let flag = |path: &std::path::Path| format!("--cloud-config={}", path.display());
    for (flag, causes) in [
        ("--cloud-config=".to_owned(), ["no Cattle URL", "set CATTLE_URL"]),
        (flag(&files.path().join("absent")), ["absent", "cannot be read"]),
        (flag(&misspelt), ["misspelt: line 2", "cattle-uri"]),
    ] {
        let run = Invocation::new(BINARY).env("RANCHER_METADATA_URL", &rancher.metadata_url());
        let run = run.args(&[
            &flag,
            "--secure-port=0",
            &format!("--kubeconfig={}", kubeconfig.display()),
        ]);
        let output = run.output().await?.expect_code(1)?;
        causes.iter().for_each(|cause| assert_says(&output.stderr, cause));
    }
    Ok(())
}

#[tokio::test]
async fn input_without_end_is_refused_within_a_memory_cap() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    scenarios::huge_config(&stage).await?;
    let page = r#"{"type": "collection", "pagination": {"next": "/v2-beta/externalservices"}}"#;
    scenarios::endless_paging(&stage, "list externalservices", page, "limit of 1000 pages").await?;
    scenarios::endless_answers(&stage).await
}

/// Each of these responses is within the size limit, and would grow tenfold or more as it is read.
#[tokio::test]
async fn a_response_of_tiny_entries_stays_within_a_memory_cap() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    stage.join("worker").await?;
    let web = stage.add_service("web", Value::Null).await?;
    let name = format!("lb-a{:.31}", sandbox::objects::uid(&web).replace('-', ""));
    let balancers = "list loadbalancerservices";
    let (hosts, rules) = (
        r#"[{"id":"1h1","publicEndpoints":LIST}]"#,
        r#"[{"id":"1s1","name":"NAME","lbConfig":{"portRules":LIST}}]"#,
    );
    let ports = r#"[{"id":"1s1","name":"NAME","launchConfig":{"ports":LIST}}]"#;
    let too_many = "limit of 2000000 JSON values";
    for (operation, resource, entry, count, says) in [
        ("list hosts", "LIST", r#"{"id":""}"#, 1_200_000, too_many),
        ("list hosts", hosts, "{}", 4_000_000, too_many),
        (balancers, rules, "{}", 4_000_000, too_many),
        (balancers, ports, r#""""#, 4_000_000, too_many),
        // Just within that limit.
        ("list hosts", "LIST", r#"{"id":""}"#, 190_000, "limit of"),
        (balancers, rules, "{}", 220_000, "create and activate"),
        (balancers, ports, r#""1234""#, 1_900_000, "create and activate"),
    ] {
        let list = format!("[{}{entry}]", format!("{entry},").repeat(count));
        let data = resource.replace("NAME", &name).replace("LIST", &list);
        let page = format!(r#"{{"type":"collection","data":{data}}}"#);
        stage.cloud.traffic().fail(operation, usize::MAX, Fault::Forged(page.leak()));
        let mut plan = stage.invocation(Access::Valid);
        plan.args.insert(0, "plan".to_owned());
        assert_says(plan.capped(256).output().await?.text(), says);
        stage.cloud.traffic().heal();
    }
    Ok(())
}
