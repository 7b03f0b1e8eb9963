//! The life cycle of the credentials with which load balancers ship metrics.

use anyhow::Result;
use ccm_core::testing::Harness;
use ccm_core::{Outcome, Service};
use sandbox::{Fault, Moment, Simulator};
use sandbox_stackit::Quirk;
use serde_json::{Value, json};

use crate::rig::{
    NAME, Rig, TOKEN, annotated, assert_mentions, failure, made_by_go, nodes, served, web,
};

const URL: &str = "https://metrics.example/write";
const ENDPOINT: (&str, &str) = ("STACKIT_REMOTEWRITE_ENDPOINT", URL);
const USER: (&str, &str) = ("STACKIT_REMOTEWRITE_USER", "writer");
const PASSWORD: &str = "STACKIT_REMOTEWRITE_PASSWORD";
const UPDATE: &str = "UpdateLoadBalancer";

async fn shipping(rig: &Rig, password: &str) -> Result<Harness> {
    let file = rig.file("password", format!("{password}\r\n"))?;
    rig.connect_with(&[TOKEN, ENDPOINT, USER, ("STACKIT_REMOTEWRITE_PASSWORD_PATH", &file)]).await
}

/// The password of the credential that the load balancer ships with.
fn password(rig: &Rig) -> Option<String> {
    let metrics = &rig.balancer()["options"]["observability"]["metrics"];
    rig.cloud.credentials().remove(metrics["credentialsRef"].as_str()?).map(|it| it.password)
}

/// Creates a load balancer that ships with a credential of this name.
fn existing(rig: &Rig, name: &str, username: &str, patch: Value) -> Result<String> {
    let reference = rig.cloud.create_credential(name, username, "first")?;
    let mut body = made_by_go(patch);
    body["options"]["observability"]["metrics"] =
        json!({"credentialsRef": reference, "pushUrl": URL});
    rig.cloud.create_load_balancer(body)?;
    Ok(reference)
}

async fn writes(rig: &Rig, provider: &Harness, service: &mut Service) -> Result<Vec<String>> {
    served(provider.ensure(service, &nodes(2)).await)?;
    Ok(rig.writes())
}

/// The Go controller stores the login again at every sync.
#[tokio::test]
async fn a_login_is_stored_when_it_changes_and_removed_when_switched_off() -> Result<()> {
    let (rig, mut service) = (Rig::new().await?, web(json!({})));
    let first = shipping(&rig, "first").await?;
    assert_eq!(
        writes(&rig, &first, &mut service).await?,
        ["CreateCredentials", "CreateLoadBalancer"]
    );
    assert_eq!(password(&rig).as_deref(), Some("first"));

    let restarted = rig.connect_with(&[TOKEN, ENDPOINT, USER, (PASSWORD, "first")]).await?;
    assert_eq!(writes(&rig, &restarted, &mut service).await?, [""; 0]);

    let rotated = shipping(&rig, "second").await?;
    assert_eq!(writes(&rig, &rotated, &mut service).await?, ["UpdateCredentials"]);
    assert_eq!(password(&rig).as_deref(), Some("second"));

    rig.cloud.credentials().keys().for_each(|it| rig.cloud.lose_credential(it));
    assert_eq!(writes(&rig, &rotated, &mut service).await?, ["CreateCredentials", UPDATE]);
    assert_eq!(password(&rig).as_deref(), Some("second"));

    let off = rig.connect().await?;
    assert_eq!(writes(&rig, &off, &mut service).await?, [UPDATE, "DeleteCredentials"]);
    assert!(rig.cloud.credentials().is_empty() && service.metadata.annotations.is_empty());
    Ok(())
}

#[tokio::test]
async fn an_incomplete_login_leaves_the_stored_one_in_use() -> Result<()> {
    let rig = Rig::new().await?;
    existing(&rig, NAME, USER.1, json!({}))?;
    let provider = rig.connect_with(&[TOKEN, ENDPOINT, USER]).await?;
    assert_mentions(&failure(provider.ensure(&mut web(json!({})), &nodes(3)).await), &[PASSWORD]);
    assert_eq!((rig.targets().len(), password(&rig).as_deref()), (3, Some("first")));
    Ok(())
}

#[tokio::test]
async fn a_takeover_writes_only_if_the_user_differs() -> Result<()> {
    for (username, expected) in [(USER.1, &[][..]), ("former", &["UpdateCredentials"])] {
        let rig = Rig::new().await?;
        existing(&rig, NAME, username, json!({}))?;
        let provider = shipping(&rig, "first").await?;
        assert_eq!(provider.plan(&web(json!({})), &nodes(2)).await?.len(), expected.len());
        assert_eq!(writes(&rig, &provider, &mut web(json!({}))).await?, expected);
    }
    Ok(())
}

#[tokio::test]
async fn a_failing_create_keeps_one_credential_and_the_deletion_removes_it() -> Result<()> {
    let (rig, mut service) = (Rig::new().await?, web(json!({})));
    let provider = shipping(&rig, "first").await?;
    let mut invalid = annotated(json!({"lb.stackit.cloud/service-plan-id": "huge"}));
    assert!(provider.ensure(&mut invalid, &nodes(2)).await.outcome.is_err());
    assert_eq!(rig.writes(), [""; 0]);

    rig.cloud.configure(|settings| settings.max_load_balancers = Some(0));
    for _ in 0..2 {
        assert_mentions(&failure(provider.ensure(&mut service, &nodes(2)).await), &["quota"]);
    }
    assert_eq!(rig.writes(), ["CreateCredentials", "CreateLoadBalancer", "CreateLoadBalancer"]);
    // By then remote write is off, and only the Service's annotation remembers it.
    assert_eq!(rig.connect().await?.delete(&mut service).await.outcome?, Outcome::Removed);
    assert!(rig.cloud.credentials().is_empty() && service.metadata.annotations.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_deletion_ends_with_every_credential_of_its_name_and_no_other() -> Result<()> {
    let rig = Rig::new().await?;
    existing(&rig, NAME, USER.1, json!({}))?;
    rig.cloud.create_credential(NAME, "leaked", "x")?;
    let other = rig.cloud.create_credential(&format!("{NAME}-2"), "other", "x")?;
    rig.traffic().fail("DeleteCredentials", 1, Fault::Status(404));
    assert_eq!(rig.connect().await?.delete(&mut web(json!({}))).await.outcome?, Outcome::Removed);
    assert_eq!(rig.writes(), [&["DeleteLoadBalancer"][..], &["DeleteCredentials"; 3]].concat());
    assert_eq!(rig.cloud.credentials().into_keys().collect::<Vec<_>>(), [other]);
    Ok(())
}

#[tokio::test]
async fn a_credential_that_someone_deleted_first_holds_up_nothing() -> Result<()> {
    for quirks in [&[][..], &[Quirk::DeletingMissingCredentialIsNotFound]] {
        let rig = std::sync::Arc::new(Rig::with(quirks).await?);
        let (reference, other_client) = (existing(&rig, NAME, USER.1, json!({}))?, rig.clone());
        rig.traffic().around_writes(move |_, call| {
            if call.operation == "DeleteCredentials" {
                other_client.cloud.lose_credential(&reference);
            }
            None
        });
        let outcome = rig.connect().await?.delete(&mut web(json!({}))).await.outcome;
        rig.traffic().heal();
        assert_eq!(outcome?, Outcome::Removed);
        assert_eq!(rig.writes(), ["DeleteLoadBalancer", "DeleteCredentials"]);
    }
    Ok(())
}

#[tokio::test]
async fn someone_elses_credential_is_never_changed_or_deleted() -> Result<()> {
    let (rig, mut service) = (Rig::new().await?, web(json!({})));
    existing(&rig, "by-hand", "me", json!({}))?;
    let theirs = rig.cloud.credentials();
    let provider = shipping(&rig, "ours").await?;
    assert_eq!(writes(&rig, &provider, &mut service).await?, ["CreateCredentials", UPDATE]);
    assert_eq!(provider.delete(&mut service).await.outcome?, Outcome::Removed);
    assert_eq!(rig.cloud.credentials(), theirs);
    Ok(())
}

#[tokio::test]
async fn with_remote_write_off_no_right_to_credentials_is_needed() -> Result<()> {
    let (rig, mut service) = (Rig::new().await?, web(json!({})));
    existing(&rig, "by-hand", "me", json!({}))?;
    rig.cloud.configure(|settings| settings.denied.extend(["nlb.credentials.list"]));
    let provider = rig.connect().await?;
    assert_eq!(writes(&rig, &provider, &mut service).await?, [""; 0]);
    assert_eq!(provider.delete(&mut service).await.outcome?, Outcome::Removed);
    Ok(())
}

/// Each of the four writes of a life cycle is cut off once, before or after it takes effect.
#[tokio::test]
async fn a_life_cycle_that_is_cut_off_at_any_write_leaks_nothing() -> Result<()> {
    let life_cycle = async |moment: Moment, writes: u8| {
        let (rig, mut service) = (Rig::with(&Quirk::ALL).await?, web(json!({})));
        let provider = shipping(&rig, "first").await?;
        rig.cloud.add_server("w1");
        let seen = std::sync::Mutex::new(std::collections::BTreeSet::new());
        rig.traffic().around_writes(move |now, call| {
            let is_first = now == moment && sandbox::lock(&seen).insert(call.operation.clone());
            is_first.then_some(Fault::Disconnect)
        });
        let mut failures = 0;
        while provider.ensure(&mut service, &nodes(2)).await.outcome.is_err() && failures < 9 {
            failures += 1;
        }
        assert_eq!((rig.cloud.credentials().len(), password(&rig).as_deref()), (1, Some("first")));
        while provider.delete(&mut service).await.outcome.is_err() && failures < 9 {
            failures += 1;
        }
        assert_eq!(
            (failures, rig.balancer(), rig.cloud.leftovers().await?),
            (writes, Value::Null, vec![])
        );
        anyhow::Ok(())
    };
    // A credential whose creation was never confirmed is written once more.
    tokio::try_join!(life_cycle(Moment::Before, 4), life_cycle(Moment::After, 5)).map(drop)
}
