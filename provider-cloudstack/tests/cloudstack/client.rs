//! Credentials, projects, paging, throttling, deadlines and TLS.

use anyhow::{Context, Result};
use ccm_core::ErrorKind;
use sandbox::Fault;
use sandbox_cloudstack::CloudStack;

use crate::world::*;

#[tokio::test(start_paused = true)]
async fn a_wrong_key_or_project_is_explained_without_a_secret() -> Result<()> {
    let mut world = World::new().await?;
    for (lines, kind, parts) in [
        (
            "secret-key = wrong-s3cret",
            ErrorKind::Denied,
            ["HTTP 401", "check api-key and secret-key"],
        ),
        (
            "project-id = 00000000-0000-4000-8000-000000000000",
            ErrorKind::Invalid,
            ["HTTP 431", "check project-id"],
        ),
        ("project-id = no such~project", ErrorKind::Invalid, ["0 projects named", "project-id"]),
        (
            &format!("api-url = {}/v2", world.simulator.url()),
            ErrorKind::Transient,
            ["HTTP 404", "check api-url"],
        ),
        (
            &format!("api-url = http://127.0.0.1:{}", sandbox::free_port()?),
            ErrorKind::Transient,
            ["listVirtualMachines", "refused"],
        ),
    ] {
        world.restart_with(lines).await?;
        let error = world.provider.list().await.err().context("it worked")?;
        assert_says(&error, &parts);
        assert_eq!(error.kind(), kind, "{error}");
        assert!(
            ["s3cret", "sandbox-", "signature="]
                .iter()
                .all(|secret| !error.to_string().contains(secret)),
            "{error}"
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_project_name_is_resolved_once_and_used_everywhere() -> Result<()> {
    let mut world = World::new().await?;
    world.restart_with("project-id = cluster").await?;
    let mut web = plain();
    world.serve(&mut web).await?;
    world.remove(&mut web).await?;
    assert_eq!(world.traffic().count("listProjects"), 1);
    assert_eq!(world.acquired(), NOTHING);
    Ok(())
}

/// apache/cloudstack-kubernetes-provider#99.
#[tokio::test(start_paused = true)]
async fn the_newest_vms_are_found_past_the_page_size() -> Result<()> {
    for (page_size, pages) in [(500, 2), (20, 31)] {
        let world = World::with(|cloud| {
            cloud.settings.page_size = page_size;
            (0..618).for_each(|number| drop(cloud.add_vm(&format!("other-{number}"))));
        })
        .await?;
        world.serve(&mut plain()).await?;
        assert_eq!(world.members(&world.rules()[0]), ["w1", "w2"]);
        assert_eq!(world.traffic().count("listVirtualMachines"), pages);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_endless_listing_or_response_is_refused_by_name() -> Result<()> {
    let world = World::with(|cloud| {
        cloud.settings.page_size = 1;
        (0..1000).for_each(|number| drop(cloud.add_vm(&format!("other-{number}"))));
    })
    .await?;
    assert_says(world.provider.list().await.err().context("it worked")?, &["limit of 1000 pages"]);
    assert_eq!(world.traffic().total(), 1);
    later().await;
    world.traffic().fail("*", 1, Fault::Endless);
    assert_says(world.provider.list().await.err().context("it worked")?, &["size limit of 32 MiB"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_throttled_call_is_repeated_after_a_pause() -> Result<()> {
    let world = World::new().await?;
    world.traffic().fail("associateIpAddress", 2, Fault::Status(429));
    let start = tokio::time::Instant::now();
    world.serve(&mut plain()).await?;
    assert!(start.elapsed().as_secs() >= 2, "the simulated clock shows no pause");
    assert_eq!((world.traffic().count("associateIpAddress"), world.acquired().len()), (3, 1));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_call_meets_its_deadline_and_holds_up_no_node() -> Result<()> {
    let world = World::new().await?;
    world.traffic().fail("listLoadBalancerRules", 1, Fault::Hang);
    let mut web = plain();
    {
        let mut stuck = std::pin::pin!(world.refusal(&mut web));
        tokio::select! {
            biased;
            early = &mut stuck => panic!("the look-up waited for {early:?}"),
            found = world.provider.lookup(&world.nodes[0]) => drop(found?),
        }
        assert_says(stuck.await?, &["listLoadBalancerRules", "deadline"]);
    }
    world.serve(&mut web).await.map(drop)
}

#[tokio::test]
async fn a_certificate_is_verified_unless_the_config_says_otherwise() -> Result<()> {
    let simulator = CloudStack::serve_untrusted_tls().await?;
    simulator.state().add_vm("w1");
    let strict = connect(&simulator.config()).await?;
    assert_says(strict.list().await.err().context("it worked")?, &["certificate"]);
    let lenient = connect(&(simulator.config() + "ssl-no-verify")).await?;
    assert_eq!(lenient.list().await?.len(), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_is_somewhat_off_is_accepted() -> Result<()> {
    let world = World::new().await?;
    for behind in [2, 280, -500] {
        world.cloud().settings.clock_behind = k8s_openapi::jiff::SignedDuration::from_secs(behind);
        later().await;
        assert_eq!(world.provider.list().await?.len(), 2);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn text_from_the_cloud_brings_no_key_and_no_second_line() -> Result<()> {
    let mut world = World::new().await?;
    let quoted =
        r#"{"response": {"errorcode": 530, "errortext": "apiKey=sandbox-api-key-0\nforged"}}"#;
    let failed =
        r#"{"response": {"jobstatus": 2, "jobresult": "apiKey=sandbox-api-key-0\nforged"}}"#;
    let mistyped = r#"{"response": {"count": "apiKey=sandbox-api-key-0\nforged"}}"#;
    for (command, body) in [
        ("listLoadBalancerRules", quoted),
        ("listLoadBalancerRules", mistyped),
        ("queryAsyncJobResult", failed),
    ] {
        world.traffic().fail(command, 1, Fault::Forged(body));
        let error = world.refusal(&mut plain()).await?;
        assert!(error.contains("apiKey=[redacted]") && !error.contains('\n'), "{error}");
    }
    world.join("w3\nforged");
    later().await;
    let steps = world.provider.plan(&plain(), &world.nodes).await?.concat();
    assert!(steps.contains("w3 forged"), "{steps}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn while_the_cloud_is_down_an_attempt_repeats_no_call() -> Result<()> {
    let world = World::new().await?;
    world.traffic().fail("*", usize::MAX, Fault::Status(503));
    world.refusal(&mut plain()).await?;
    let counts = world.traffic().counts();
    assert!(counts.len() <= 2 && counts.values().all(|&count| count == 1), "{counts:?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_not_in_the_project_is_told_so() -> Result<()> {
    let world = World::with(|cloud| cloud.settings.is_project_member = false).await?;
    let error = world.provider.list().await.err().context("it worked")?;
    assert_says(error, &["HTTP 432", "a member of the project"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_pause_that_a_throttled_response_asks_for_is_kept() -> Result<()> {
    let world = World::with(|cloud| {
        cloud.settings.throttle = Some(1);
        cloud.settings.throttle_interval = std::time::Duration::from_secs(20);
    })
    .await?;
    for _ in 0..2 {
        world.provider.list().await?;
        later().await;
    }
    assert_eq!(world.traffic().total(), 3);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn routes_that_change_places_between_two_pages_are_all_found() -> Result<()> {
    let world = World::with(|cloud| cloud.use_vpc("default_allow")).await?;
    let vpc = world.cloud().vpc().unwrap_or_default().to_owned();
    let config = format!("{}ssl-no-verify\nroute-vpc-id = {vpc}", world.simulator.config());
    let provider = connect_with(&config, &["--cluster-cidr=10.244.0.0/16"]).await?;
    let node = |number: u8| {
        let (name, ip) = (format!("n{number}"), format!("10.1.0.{}", number + 4));
        let id = world.cloud().add_vm(&name);
        ccm_core::testing::node(serde_json::json!({
            "metadata": {"name": name},
            "spec": {"providerID": id, "podCIDRs": [format!("10.244.{number}.0/24")]},
            "status": {"addresses": [{"type": "InternalIP", "address": ip}]},
        }))
    };
    let nodes = Vec::from_iter((0..5).map(node));
    provider.ensure_routes(&nodes).await?;
    assert_eq!(world.cloud().routes.len(), 5);
    world.cloud().settings.page_size = 3;
    later().await;
    let steps = provider.plan_routes(&nodes).await?;
    assert!(steps.iter().all(|step| step.action != ccm_core::StepAction::Create), "{steps:?}");
    Ok(())
}
