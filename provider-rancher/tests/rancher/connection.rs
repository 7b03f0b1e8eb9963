//! Discovery, keys, origins and limits.

use anyhow::{Context, Result};
use axum::http::StatusCode;
use axum::http::request::Parts;
use ccm_core::ErrorKind;
use sandbox::{Access, Fault, Operation, Options, Server, Simulator, Traffic};
use sandbox_rancher::Rancher;
use serde_json::{Value, json};

use crate::world::{World, assert_says, connect, found, node};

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

/// A server that passes for Cattle, and responds to every call for a collection as `respond` says.
async fn serve(
    respond: impl Fn(&Parts) -> (u16, String) + Clone + Send + Sync + 'static,
) -> Result<Server> {
    let handle = async move |request: Parts| {
        let schema = |id| json!({"id": id, "links": {"collection": format!("/{id}")}});
        let kinds = ["host", "stack", "setting", "loadBalancerService", "externalService"];
        let (status, body) = if kinds.contains(&&request.uri.path()[1..]) {
            respond(&request)
        } else {
            (200, json!({"type": "collection", "data": kinds.map(schema)}).to_string())
        };
        let headers = [("x-api-schemas", "/schemas"), ("x-api-account-id", "1a5")];
        (StatusCode::from_u16(status).expect("a status code"), headers, body)
    };
    Traffic::default()
        .serve(axum::Router::new().fallback(handle), |_, _| Operation::read("any"))
        .await
}

async fn serve_hosts(page: Value) -> Result<Server> {
    let page = page.to_string();
    serve(move |_| (200, page.clone())).await
}

#[tokio::test]
async fn endless_paging_and_an_endless_response_are_refused_by_name() -> Result<()> {
    let world = World::start().await?;
    let long_named = json!({"id": "1h1", "hostname": "h".repeat(1 << 20)});
    for (data, limit) in [
        (vec![], "limit of 1000 pages"),
        (vec![json!({"id": "1h1"}); 1000], "limit of 100000 items"),
        (vec![long_named], "limit of 96 MiB"),
    ] {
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

#[tokio::test]
async fn a_response_for_another_account_than_the_selected_one_is_refused() -> Result<()> {
    let (server, rancher) =
        (serve_hosts(Value::Null).await?, Rancher::serve(Options::default()).await?);
    let url = format!("{}/v2-beta/projects/1a7", server.url());
    let error = connect(&rancher, &[("CATTLE_URL", &url)]).await.err().context("it connected")?;
    assert_says(error, "account 1a5, not for environment 1a7");
    Ok(())
}

#[tokio::test]
async fn an_error_that_quotes_the_request_is_one_line_with_no_key_in_it() -> Result<()> {
    let rancher = Rancher::serve(Options::default()).await?;
    let key = rancher.key(Access::Valid);
    let login = format!("{}:{}", key.access, key.secret);
    let server = serve(move |request| {
        let message =
            format!("{}\nlevel=info {login}", request.headers["authorization"].to_str().unwrap());
        (500, json!({"type": "error", "code": "ServerError", "message": message}).to_string())
    });
    let server = server.await?;
    let error =
        connect(&rancher, &[("CATTLE_URL", &server.url())]).await?.list().await.unwrap_err();
    assert_says(error, "ServerError, Basic [redacted] level=info [redacted]:[redacted]");
    Ok(())
}
