//! Bad settings and bad responses: each stops as little as it can, and gives nothing away.

use anyhow::Result;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use ccm_core::Outcome;
use sandbox::{Fault, Operation};
use sandbox_stackit::{NETWORK, STATIC_TOKEN};
use serde_json::json;

use crate::rig::{Rig, TOKEN, assert_mentions, failure, made_by_go, nodes, served, web};

#[tokio::test]
async fn a_bad_load_balancer_setting_stops_only_creates_and_edits() -> Result<()> {
    let label = "  extraLabels: {kubernetes.io/cluster: a}\n  networkId";
    let user = ("STACKIT_REMOTEWRITE_USER", "writer");
    for ((from, to), env, words) in [
        (("  networkId", label), &[TOKEN][..], "kubernetes.io/cluster"),
        (
            ("  networkId", "  healthCheck: {useKubeProxy: 2}\n  networkId"),
            &[TOKEN],
            "useKubeProxy",
        ),
        ((NETWORK, ""), &[TOKEN], "loadBalancer.networkId must be set"),
        (
            ("", ""),
            &[TOKEN, user],
            "lacks STACKIT_REMOTEWRITE_ENDPOINT, STACKIT_REMOTEWRITE_PASSWORD;",
        ),
    ] {
        let (mut rig, mut service) = (Rig::new().await?, web(json!({})));
        rig.cloud.add_server("w1");
        rig.config = rig.config.replace(from, to);
        let provider = rig.connect_with(env).await?;
        assert_eq!(provider.list().await?.len(), 1);
        assert_mentions(&failure(provider.ensure(&mut service, &nodes(1)).await), &[words]);
        assert_eq!(rig.writes(), [""; 0]);

        rig.cloud.create_load_balancer(made_by_go(json!({})))?;
        assert_mentions(&failure(provider.ensure(&mut service, &nodes(3)).await), &[words]);
        assert_eq!(rig.targets().len(), 3);
        assert_eq!(provider.delete(&mut service).await.outcome?, Outcome::Removed);
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_url_of_the_load_balancer_api_leaves_nodes_served() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.cloud.add_server("w1");
    rig.config = rig.config.replace("loadBalancerApi: http://", "loadBalancerApi: ");
    let provider = rig.connect().await?;
    assert_eq!(provider.list().await?.len(), 1);
    let report = provider.delete(&mut web(json!({}))).await;
    assert_mentions(&failure(report), &["loadBalancerApi is not usable"]);
    Ok(())
}

#[tokio::test]
async fn a_routing_table_that_cannot_be_placed_leaves_nodes_and_services_served() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.cloud.add_server("w1");
    rig.config += "route: {routingTableId: a}\n";
    let provider = rig.connect().await?;
    assert_eq!(provider.list().await?.len(), 1);
    served(provider.ensure(&mut web(json!({})), &nodes(1)).await).map(drop)
}

#[tokio::test]
async fn a_refusal_that_quotes_the_request_is_one_line_with_no_secret() -> Result<()> {
    let quote = async |method: Method, uri: Uri, headers: HeaderMap, body: String| match method {
        Method::GET if uri.path().ends_with("credentials") => (StatusCode::OK, "{}".to_owned()),
        Method::GET => (StatusCode::NOT_FOUND, String::new()),
        _ => {
            let message = format!("bad request\n{:?}\n{body}", headers["authorization"]);
            (StatusCode::BAD_REQUEST, json!({"message": message}).to_string())
        }
    };
    let mut rig = Rig::new().await?;
    let routes = axum::Router::new().fallback(quote);
    let quoting = rig.traffic().serve(routes, |_, _| Operation::read("any")).await?;
    rig.config = rig.config.replace(&rig.cloud.url(), &quoting.url());
    let env = [
        TOKEN,
        ("STACKIT_REMOTEWRITE_ENDPOINT", "https://metrics.example"),
        ("STACKIT_REMOTEWRITE_USER", "writer"),
        ("STACKIT_REMOTEWRITE_PASSWORD", "hunter2\"quoted"),
    ];
    let text = failure(rig.connect_with(&env).await?.ensure(&mut web(json!({})), &nodes(1)).await);
    assert_mentions(&text, &["bad request", "Bearer", "writer"]);
    assert!([STATIC_TOKEN, "hunter2", "\n"].iter().all(|it| !text.contains(it)), "{text}");
    Ok(())
}

#[tokio::test]
async fn a_line_break_in_a_load_balancer_reaches_no_step() -> Result<()> {
    let rig = Rig::new().await?;
    let mut forged = made_by_go(json!({}));
    forged["targetPools"][0]["targets"][0]["displayName"] = "w2\nERROR forged".into();
    rig.traffic().fail("GetLoadBalancer", 1, Fault::Forged(forged.to_string().leak()));
    let steps = rig.connect().await?.plan(&web(json!({})), &nodes(2)).await?;
    assert_mentions(&steps.concat(), &["w2 ERROR forged"]);
    Ok(())
}
