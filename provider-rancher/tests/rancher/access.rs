//! Roles, the choice of an environment, and access control that is off.

use anyhow::{Context, Result};
use ccm_core::testing::Harness;
use ccm_core::{Error, ErrorKind};
use sandbox::{Access, Options, Simulator, Stage, scenarios};
use sandbox_rancher::{Host, Key, Login, Rancher, Role};

use crate::world::{BINARY, World, assert_says, connect, found, node, service};

const SELECTING: &str = "/v2-beta/projects/1a5";

async fn log_in(rancher: &Rancher, path: &str, key: Option<Key>) -> Result<Harness, Error> {
    let url = format!("{}{path}", rancher.cattle_url());
    let (access, secret) = key.map(|key| (key.access, key.secret)).unwrap_or_default();
    let environment =
        [("CATTLE_URL", &*url), ("CATTLE_ACCESS_KEY", &access), ("CATTLE_SECRET_KEY", &secret)];
    connect(rancher, &environment).await
}

/// Two environments that each have a host named `web`, and the provider ID of ours.
async fn two_environments() -> Result<(Rancher, String)> {
    let (rancher, ours) =
        (Rancher::serve(Options::default()).await?, Host::new("web", "192.0.2.1"));
    rancher.add_host(ours.clone());
    rancher.add_host_elsewhere(Host::new("web", "198.51.100.1"));
    Ok((rancher, ours.provider_id()))
}

#[tokio::test]
async fn a_url_that_ends_in_an_environments_id_selects_it() -> Result<()> {
    let (rancher, ours) = two_environments().await?;
    for role in [Role::Member, Role::Admin, Role::Environment, Role::Injected, Role::InjectedPlain]
    {
        for path in [SELECTING, "/v1/projects/1a5/", "/v2-beta/projects/1a5/schemas"] {
            let provider = log_in(&rancher, path, Some(rancher.key_of(role))).await?;
            assert_eq!(provider.scope(), "environment 1a5", "{role:?} {path}");
            assert_eq!(found(provider.lookup(&node("web", "")).await?)?.provider_id, ours);
        }
    }
    assert!(rancher.traffic().calls().iter().all(|call| call.uri.starts_with("/v2-beta")));
    Ok(())
}

#[tokio::test]
async fn an_account_that_is_no_environment_is_refused() -> Result<()> {
    let (rancher, _) = two_environments().await?;
    rancher.set_access_control(false);
    for role in [Some(Role::Member), Some(Role::Admin), None] {
        let key = role.map(|role| rancher.key_of(role));
        let error = log_in(&rancher, "/v1", key).await.err().context("it connected")?;
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert_says(&error, "is no environment");
        assert_says(&error, "/v2-beta/projects/<id>");
    }
    Ok(())
}

#[tokio::test]
async fn a_wrong_key_is_refused_even_with_access_control_off() -> Result<()> {
    let (rancher, _) = two_environments().await?;
    rancher.set_access_control(false);
    let running = connect(&rancher, &[]).await?;
    for path in ["/v1", SELECTING] {
        let outcome = log_in(&rancher, path, Some(rancher.key(Access::WrongKey))).await;
        assert_says(outcome.err().context("it connected")?, "HTTP 401");
    }
    rancher.rotate_credentials().await?;
    rancher.revoke_old_credentials().await?;
    assert_says(running.list().await.unwrap_err(), "HTTP 401");
    Ok(())
}

#[tokio::test]
async fn a_read_only_key_is_denied_and_not_retried_as_a_conflict() -> Result<()> {
    let world = World::start().await?;
    let nodes = [world.join("a", 1), world.join("b", 2)];
    let web = world.lay_out_like_go(80, &[("a", 1), ("b", 2)])?;
    let key = world.rancher.key_of(Role::ReadOnly);
    let viewer = log_in(&world.rancher, "/v2-beta/projects/1a5/schemas", Some(key)).await?;
    viewer.ensure_once(&mut web.clone(), &nodes).await.outcome?;

    let create = viewer.ensure_once(&mut service(81), &nodes).await;
    let action = viewer.ensure_once(&mut web.clone(), &nodes[..1]).await;
    let delete = viewer.delete_once(&mut web.clone()).await;
    for report in [create, action, delete] {
        let error = report.outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
        assert_says(error, "not read-only");
    }
    Ok(())
}

#[tokio::test]
async fn the_life_cycle_runs_under_each_login_and_check_wants_one_that_writes() -> Result<()> {
    let stage = Stage::<Rancher>::start(BINARY).await?;
    let rancher = &stage.cloud;
    rancher.add_machine("not-a-node").await?;
    rancher.add_host_elsewhere(Host::new("life-1", "198.51.100.1"));
    let check = async |login| {
        rancher.set_login(login);
        stage.write_files(Access::Valid)?;
        stage.command(&["check"]).await
    };
    assert_says(check(Login::Key(Role::ReadOnly)).await?.expect_code(1)?.stdout, "not read-only");
    for (has_access_control, login) in [
        (true, Login::Key(Role::Injected)),
        (true, Login::Key(Role::InjectedPlain)),
        (true, Login::Key(Role::Member)),
        (true, Login::Key(Role::Admin)),
        (false, Login::Key(Role::Environment)),
        (false, Login::Anonymous),
    ] {
        rancher.set_access_control(has_access_control);
        check(login).await?.expect_code(0)?;
        scenarios::life_cycle(&stage).await.with_context(|| format!("{login:?}"))?;
    }
    Ok(())
}
