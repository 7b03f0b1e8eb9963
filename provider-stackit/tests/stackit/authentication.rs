//! The flows, their order, and the life of a token.

use std::time::Duration;

use anyhow::Result;
use ccm_core::ErrorKind;
use ccm_core::testing::Harness;
use futures::future::join_all;
use sandbox::{Fault, Simulator};
use sandbox_stackit::{ACCOUNT, RsaKey, STATIC_TOKEN};
use serde_json::json;

use crate::rig::{Rig, TOKEN, assert_mentions, nodes, web};

const KEY: &str = "STACKIT_SERVICE_ACCOUNT_KEY";
const KEY_PATH: &str = "STACKIT_SERVICE_ACCOUNT_KEY_PATH";
const EMAIL: (&str, &str) = ("STACKIT_SERVICE_ACCOUNT_EMAIL", ACCOUNT);
const FEDERATED: &str = "STACKIT_FEDERATED_TOKEN_FILE";

/// Makes one call of the load balancer API.
async fn read(provider: &Harness) -> ccm_core::Result<()> {
    provider.plan(&web(json!({})), &nodes(1)).await.map(drop)
}

/// The token endpoint that a working environment uses, if any.
async fn endpoint(rig: &Rig, env: &[(&str, &str)]) -> Result<Option<String>> {
    read(&rig.connect_with(env).await?).await?;
    let mut calls = rig.traffic().clear().into_iter();
    Ok(calls.find(|call| call.operation == "GetAccessToken").map(|call| call.uri))
}

async fn with_key(rig: &Rig) -> Result<Harness> {
    rig.connect_with(&[(KEY, &rig.cloud.key_file(&RsaKey::registered()).to_string())]).await
}

#[tokio::test]
async fn the_first_flow_that_can_be_set_up_wins() -> Result<()> {
    let rig = Rig::new().await?;
    let key = rig.file("key.json", rig.cloud.key_file(&RsaKey::registered()))?;
    let federated = rig.file("token", rig.cloud.federated_token() + "\n")?;
    let junk = rig.file("junk", "junk")?;
    for (federated, key, expected) in [
        (&federated, &key, Some("/oauth/v2/token")),
        (&junk, &key, Some("/token")),
        (&junk, &junk, None),
    ] {
        let env = [EMAIL, (FEDERATED, federated), (KEY_PATH, key), TOKEN];
        assert_eq!(endpoint(&rig, &env).await?.as_deref(), expected);
    }
    Ok(())
}

#[tokio::test]
async fn a_key_is_found_in_every_place_and_encoding() -> Result<()> {
    let rig = Rig::new().await?;
    let (good, bad) = (RsaKey::registered(), RsaKey::unregistered());
    let (right, wrong) = (rig.cloud.key_file(&good), rig.cloud.key_file(&bad).to_string());
    let windows = |text: String| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let key = rig.file("key.json", windows(format!("{right:#}\n")))?;
    let pkcs1 = rig.file("key.pem", windows(good.pkcs1_pem()))?;
    let credentials = rig.file("credentials.json", json!({KEY_PATH: key, KEY: wrong}))?;
    let environments: [&[(&str, &str)]; 6] = [
        &[(KEY, &right.to_string())],
        &[(KEY_PATH, &key), (KEY, &wrong)],
        &[(KEY, &wrong), ("STACKIT_PRIVATE_KEY_PATH", &pkcs1)],
        &[(KEY, &wrong), ("STACKIT_PRIVATE_KEY", &good.pkcs8_pem())],
        &[(KEY_PATH, &key), ("STACKIT_PRIVATE_KEY_PATH", &format!("{key}.absent"))],
        &[("STACKIT_CREDENTIALS_PATH", &credentials), TOKEN],
    ];
    for (index, env) in environments.into_iter().enumerate() {
        assert_eq!(endpoint(&rig, env).await?.as_deref(), Some("/token"), "environment {index}");
    }
    // With the variable empty, the key's own endpoint is used, which is the simulator's too.
    let env = [(KEY_PATH, &*key), ("STACKIT_TOKEN_BASEURL", "")];
    assert_eq!(endpoint(&rig, &env).await?.as_deref(), Some("/token"));
    Ok(())
}

#[tokio::test]
async fn with_no_usable_flow_each_failure_is_named_and_no_secret_shown() -> Result<()> {
    let rig = Rig::new().await?;
    let refusal =
        async |env: &[(&str, &str)]| rig.connect_with(env).await.err().unwrap().to_string();
    assert_mentions(&refusal(&[]).await, &["no STACKIT credentials were found", KEY_PATH]);
    assert_mentions(&refusal(&[("STACKIT_LB_API_EMERGENCY_TOKEN", "x")]).await, &["no STACKIT"]);

    let junk = rig.file("junk", r#"{"credentials": "hunter2"}"#)?;
    let both = refusal(&[EMAIL, (FEDERATED, &junk), (KEY_PATH, &junk)]).await;
    assert_mentions(&both, &["workload identity: ", "holds no JWT", "account key: ", "line 1"]);
    let misplaced = refusal(&[(KEY_PATH, r#"{"credentials": "hunter2"}"#)]).await;
    assert_mentions(&misplaced, &["holds a key, not a path"]);
    assert!(!both.contains("hunter2") && !misplaced.contains("hunter2"));

    let mut key = rig.cloud.key_file(&RsaKey::registered());
    key["credentials"]["privateKey"] = "hunter2".into();
    assert_mentions(&refusal(&[(KEY, &key.to_string())]).await, &["not unencrypted PEM"]);
    key["credentials"]["privateKey"].take();
    assert_mentions(&refusal(&[(KEY, &key.to_string())]).await, &["STACKIT_PRIVATE_KEY_PATH"]);
    Ok(())
}

#[tokio::test]
async fn one_exchange_serves_all_callers_and_a_401_discards_its_token() -> Result<()> {
    let rig = Rig::new().await?;
    let provider = with_key(&rig).await?;
    assert_eq!(rig.traffic().total(), 0);
    for exchanges in [1, 2] {
        join_all((0..20).map(|_| read(&provider))).await.into_iter().try_for_each(|it| it)?;
        provider.list().await?;
        assert_eq!(rig.traffic().count("GetAccessToken"), exchanges);
        rig.cloud.revoke_access_tokens();
    }
    Ok(())
}

#[tokio::test]
async fn a_refused_key_fails_all_callers_with_one_exchange() -> Result<()> {
    let rig = Rig::new().await?;
    let key = rig.cloud.key_file(&RsaKey::unregistered()).to_string();
    let provider = rig.connect_with(&[(KEY, &key)]).await?;
    for result in join_all((0..20).map(|_| read(&provider))).await {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Denied);
        assert_mentions(&error.to_string(), &["HTTP 400", "signature is invalid", ACCOUNT]);
    }
    assert_eq!(rig.calls(), ["GetAccessToken"]);
    Ok(())
}

#[tokio::test]
async fn a_token_is_renewed_before_it_expires() -> Result<()> {
    let rig = Rig::new().await?;
    rig.cloud.set_token_lifetime(Duration::from_secs(600));
    let provider = with_key(&rig).await?;
    read(&provider).await?;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(550)).await;
    tokio::time::resume();
    read(&provider).await?;
    assert_eq!(
        rig.calls(),
        ["GetAccessToken", "GetLoadBalancer", "ListServers", "ListSecurityGroups"].repeat(2)
    );
    Ok(())
}

#[tokio::test]
async fn the_federated_token_is_read_anew_for_each_exchange() -> Result<()> {
    let rig = Rig::new().await?;
    let file = rig.file("token", rig.cloud.federated_token())?;
    let provider = rig.connect_with(&[EMAIL, (FEDERATED, &file)]).await?;
    read(&provider).await?;
    rig.cloud.rotate_credentials().await?;
    rig.cloud.revoke_old_credentials().await?;
    assert!(read(&provider).await.is_err());
    rig.file("token", rig.cloud.federated_token())?;
    Ok(read(&provider).await?)
}

#[tokio::test]
async fn the_emergency_token_serves_the_load_balancer_api_only() -> Result<()> {
    let rig = Rig::new().await?;
    let env = [(TOKEN.0, "revoked"), ("STACKIT_LB_API_EMERGENCY_TOKEN", STATIC_TOKEN)];
    let provider = rig.connect_with(&env).await?;
    read(&provider).await?;
    assert_mentions(&provider.list().await.unwrap_err().to_string(), &["HTTP 401", TOKEN.0]);
    assert_eq!(rig.calls(), ["GetLoadBalancer", "ListServers", "ListServers"]);
    Ok(())
}

#[tokio::test]
async fn requests_are_counted_under_the_names_of_the_go_controller() -> Result<()> {
    let rig = Rig::new().await?;
    let provider = with_key(&rig).await?;
    read(&provider).await?;
    rig.traffic().fail("ListServers", 1, Fault::Disconnect);
    assert!(provider.list().await.is_err());

    let host = rig.cloud.url().replace("http://", "");
    let series = |name: &str, method: &str, operation: &str, code: &str| {
        format!(
            "stackit_api_http_{name}{{component=\"cloud-controller-manager\",host=\"{host}\",\
             method=\"{method}\",operation=\"{operation}\",status_code=\"{code}\"}} 1\n"
        )
    };
    let metrics = provider.setup().metrics().render();
    assert_mentions(
        &metrics,
        &[
            &series("requests_total", "POST", "GetAccessToken", "200"),
            &series("request_duration_seconds_count", "GET", "GetLoadBalancer", "404"),
            &series("errors_total", "GET", "GetLoadBalancer", "404"),
            &series("errors_total", "GET", "ListServers", "network_error"),
        ],
    );
    assert!(!metrics.contains(&series("errors_total", "POST", "GetAccessToken", "200")));
    Ok(())
}
