//! Carries out a change. It may be cut off after any write: the next plan resumes from there.

use std::time::Duration;

use ccm_core::{Error, ErrorKind, Outcome, Result, ServiceHandle};
use secrecy::ExposeSecret;

use super::annotations::STORED_LOGIN;
use super::plan::{Change, Write, judge};
use super::remote_write::{RemoteWrite, Store};
use crate::api::wire::LoadBalancer;
use crate::api::{Login, Nlb};

/// How long to wait before repeating an update that a pending load balancer refused.
const BUSY_WAIT: Duration = Duration::from_secs(10);

pub(super) async fn apply(
    api: &Nlb,
    remote_write: Option<&RemoteWrite>,
    service: &mut ServiceHandle,
    mut change: Change,
) -> Result<Outcome> {
    if let Some(remote_write) = remote_write {
        store_login(api, remote_write, &mut change).await?;
        if change.record_login {
            service.annotate(&[(STORED_LOGIN.name(), Some(&remote_write.digest))]).await?;
        }
    }
    if change.note_credentials && STORED_LOGIN.get(&service.service().metadata).is_none() {
        service.annotate(&[(STORED_LOGIN.name(), Some("unknown"))]).await?;
    }
    let answer = match &change.write {
        None => None,
        Some(Write::Create(body)) => Some(api.create(body).await?),
        Some(Write::Update(body)) => match api.update(body).await {
            Ok(answer) => Some(answer),
            Err(error) => return explain_refusal(api, body, error).await,
        },
    };
    for reference in &change.discard_credentials {
        api.delete_credential(reference).await?;
    }
    if change.forget_login {
        service.annotate(&[(STORED_LOGIN.name(), None)]).await?;
    }
    if change.delete {
        api.delete(&change.name).await?;
    }
    change.outcome.unwrap_or_else(|| judge(&answer.unwrap_or_default(), service.service()))
}

/// Stores the login, and puts the reference of a new credential into the write that follows.
async fn store_login(api: &Nlb, remote_write: &RemoteWrite, change: &mut Change) -> Result<()> {
    let login = Login {
        display_name: &change.name,
        username: &remote_write.username,
        password: remote_write.password.expose_secret(),
    };
    match &change.store_login {
        None => {}
        Some(Store::Update(reference)) => api.update_credential(reference, &login).await?,
        Some(Store::Create) => {
            let reference = api.create_credential(&login).await?;
            if let Some(Write::Create(body) | Write::Update(body)) = &mut change.write {
                body.options.observability.metrics.credentials_ref = reference;
            }
        }
    }
    Ok(())
}

/// Which status a stale, missing or busy load balancer gets is not documented, so a second look
/// tells those from an update that is wrong in itself.
async fn explain_refusal(api: &Nlb, body: &LoadBalancer, error: Error) -> Result<Outcome> {
    if !matches!(error.status(), Some(400 | 404 | 409)) {
        return Err(error);
    }
    match api.load_balancer(&body.name).await?.filter(|now| now.version == body.version) {
        None => Err(error.with_kind(ErrorKind::Conflict)),
        Some(now) if now.status == LoadBalancer::PENDING => {
            let why = format!("the load balancer accepts no update while it is pending ({error})");
            Ok(Outcome::pending(BUSY_WAIT, why))
        }
        Some(_) if error.status() == Some(409) => Err(error.with_kind(ErrorKind::Transient)),
        Some(_) => Err(error),
    }
}
