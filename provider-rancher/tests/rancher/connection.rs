//! Discovery, keys, origins and limits.

use anyhow::Result;
use axum::Json;
use axum::http::Uri;
use ccm_core::ErrorKind;
use sandbox::{Access, Fault, Operation, Options, Server, Simulator, Traffic};
use sandbox_rancher::{Host, Rancher};
use serde_json::{Value, json};

use crate::world::{World, assert_says, connect, found, node};

#[tokio::test]
async fn the_injected_v1_url_a_users_key_and_no_access_control_all_work() -> Result<()> {
    let rancher = Rancher::serve(Options::default()).await?;
    rancher.add_host(Host::new("web", "192.0.2.1"));
    let (user, url) = (rancher.user_key(), |path| format!("{}{path}", rancher.cattle_url()));
    let (injected, selecting) = (url("/v1"), url("/v1/projects/1a5"));
    let as_user = [
        ("CATTLE_URL", &*selecting),
        ("CATTLE_ACCESS_KEY", &user.access),
        ("CATTLE_SECRET_KEY", &user.secret),
    ];
    for environment in [&[("CATTLE_URL", &*injected)][..], &as_user] {
        let provider = connect(&rancher, environment).await?;
        assert_eq!((provider.scope(), provider.list().await?.len()), ("environment 1a5", 1));
    }
    rancher.turn_access_control_off();
    let keyless =
        connect(&rancher, &[("CATTLE_ACCESS_KEY", ""), ("CATTLE_SECRET_KEY", "")]).await?;
    assert_eq!(keyless.list().await?.len(), 1);
    assert!(rancher.traffic().calls().iter().all(|call| call.uri.starts_with("/v2-beta")));
    Ok(())
}

#[tokio::test]
async fn a_failure_to_connect_names_its_cause_and_remedy() -> Result<()> {
    let rancher = Rancher::serve(Options::default()).await?;
    let failure =
        async |variable, value: &str| connect(&rancher, &[(variable, value)]).await.err().unwrap();

    let wrong_key = failure("CATTLE_SECRET_KEY", &rancher.key(Access::WrongKey).secret).await;
    assert_eq!(wrong_key.kind(), ErrorKind::Denied);
    assert_says(wrong_key, "HTTP 401: Unauthorized; check the access key");
    let wrong_project =
        failure("CATTLE_URL", &format!("{}/v2-beta/projects/1a9", rancher.cattle_url())).await;
    assert_says(wrong_project, "HTTP 403: Forbidden; use an API key of the cluster's environment");
    assert_says(failure("CATTLE_URL", &rancher.metadata_url()).await, "not a Cattle v2-beta API");

    rancher.traffic().fail("*", 1, Fault::Hang);
    let silence = failure("RANCHER_CLIENT_TIMEOUT", "1").await;
    assert_eq!(silence.kind(), ErrorKind::Transient);
    assert_says(silence, "deadline of 1s");
    Ok(())
}

#[tokio::test]
async fn the_key_goes_only_to_the_configured_origin() -> Result<()> {
    let (mut world, elsewhere) = (World::start().await?, Rancher::serve(Options::default()).await?);
    world.rancher.advertise(&elsewhere.cattle_url());
    world.rancher.cap_pages(1);
    world.restart().await?;
    let nodes = [world.join("a", 1), world.join("b", 2)];
    found(world.lookup(&node("b", "")).await?)?;
    world.serve(&crate::world::service(80), &nodes).await?;
    assert_eq!(elsewhere.traffic().total(), 0);
    Ok(())
}

/// A server that passes for Cattle, and answers every call for hosts with `page`.
async fn serve_hosts(page: Value) -> Result<Server> {
    let answer = async move |uri: Uri| {
        let schema = |id| json!({"id": id, "links": {"collection": format!("/{id}")}});
        let schemas =
            ["host", "stack", "setting", "loadBalancerService", "externalService"].map(schema);
        let body = if uri.path() == "/host" {
            page
        } else {
            json!({"type": "collection", "data": schemas})
        };
        ([("x-api-schemas", "/schemas")], Json(body))
    };
    Traffic::default()
        .serve(axum::Router::new().fallback(answer), |_, _| Operation::read("any"))
        .await
}

#[tokio::test]
async fn endless_paging_and_an_endless_answer_are_refused_by_name() -> Result<()> {
    let world = World::start().await?;
    for (hosts, limit) in [(0, "limit of 1000 pages"), (1000, "limit of 50000 items")] {
        let data = vec![json!({"id": "1h1"}); hosts];
        let server = serve_hosts(
            json!({"type": "collection", "data": data, "pagination": {"next": "/host"}}),
        )
        .await?;
        let provider = connect(&world.rancher, &[("CATTLE_URL", &server.url())]).await?;
        assert_says(provider.list().await.unwrap_err(), limit);
    }
    world.traffic().fail("list hosts", 1, Fault::Endless);
    assert_says(world.list().await.unwrap_err(), "size limit of 32 MiB");
    Ok(())
}

#[tokio::test]
async fn a_filter_that_the_server_ignores_is_applied_here() -> Result<()> {
    let hosts = json!([
        {"id": "1h1", "uuid": "other", "hostname": "web", "state": "active"},
        {"id": "1h2", "uuid": "old", "hostname": "web", "state": "active", "removed": "2020-06-30T00:00:00Z"},
    ]);
    let (server, rancher) = (
        serve_hosts(json!({"type": "collection", "data": hosts})).await?,
        Rancher::serve(Options::default()).await?,
    );
    let provider = connect(&rancher, &[("CATTLE_URL", &server.url())]).await?;
    assert_eq!(
        provider.lookup_directly(&node("web", "rancher://wanted")).await?,
        ccm_core::Presence::Gone
    );
    assert_eq!(found(provider.lookup(&node("web", "")).await?)?.provider_id, "rancher://other");
    Ok(())
}
