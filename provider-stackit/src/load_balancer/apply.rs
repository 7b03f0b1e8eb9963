//! Carries out a change. It may be cut off after any write: the next plan resumes from there.

use std::time::Duration;

use ccm_core::{Error, ErrorKind, Outcome, Result, ServiceHandle, StepAction};

use super::annotations::{EXTERNAL_ADDRESS, NAMED_ADDRESS, STORED_LOGIN};
use super::change::{Change, Write};
use super::difference::{describe, only_targets};
use super::labels::MADE_STATIC;
use super::public_ip::{IpWrite, labels};
use super::remote_write::{RemoteWrite, Store};
use super::status;
use crate::api::wire::LoadBalancer;
use crate::api::{Iaas, Login, Nlb};

/// How long to wait before repeating an update that a pending load balancer refused.
const BUSY_WAIT: Duration = Duration::from_secs(10);

pub(super) async fn apply(
    api: &Nlb,
    iaas: &Iaas,
    remote_write: Option<&RemoteWrite>,
    service: &mut ServiceHandle,
    mut change: Change,
) -> Result<Outcome> {
    write_addresses(iaas, service, &mut change).await?;
    if let Some(remote_write) = remote_write {
        store_login(api, remote_write, &mut change).await?;
        if change.record_login {
            service.annotate(&[(STORED_LOGIN.name(), Some(&remote_write.digest))]).await?;
        }
    }
    if change.note_credentials && STORED_LOGIN.get(&service.service().metadata).is_none() {
        service.annotate(&[(STORED_LOGIN.name(), Some("unknown"))]).await?;
    }
    if let Some(Write { step, body, needs_reading_back }) = &change.write {
        let stored = match step.action {
            StepAction::Create => api.create(body).await?,
            _ => match api.update(body).await {
                Ok(stored) => stored,
                Err(error) => return handle_refusal(api, body, error).await,
            },
        };
        change.outcome = Some(match status::outcome(&stored, service.service()) {
            Ok(Outcome::Ready(_)) if *needs_reading_back || !describe(body, &stored).is_empty() => {
                Ok(read_back())
            }
            outcome => outcome,
        });
    }
    for reference in &change.discard_credentials {
        api.delete_credential(reference).await?;
    }
    if change.forget_login {
        service.annotate(&[(STORED_LOGIN.name(), None)]).await?;
    }
    if change.delete {
        api.delete(&change.name).await?;
    }
    change.outcome.unwrap_or_else(|| Ok(read_back()))
}

/// Puts the address of a new public IP into the write that follows.
async fn write_addresses(
    iaas: &Iaas,
    service: &mut ServiceHandle,
    change: &mut Change,
) -> Result<()> {
    for write in &change.ip_writes {
        match write {
            IpWrite::Create(mark) => {
                let address = iaas.create_public_ip(&labels(mark)).await?.ip;
                change
                    .write
                    .iter_mut()
                    .for_each(|it| it.body.external_address.clone_from(&address));
                change.note_address = Some(address);
            }
            IpWrite::Label(ip, mark) => drop(iaas.label_public_ip(&ip.id, &labels(mark)).await?),
            IpWrite::Delete(ip) => iaas.delete_public_ip(&ip.id).await?,
        }
    }
    match &change.note_address {
        Some(address) => service.annotate(&[(NAMED_ADDRESS.name(), Some(address))]).await,
        None => Ok(()),
    }
}

/// Leaves it to the next plan to say whether a write has held.
fn read_back() -> Outcome {
    status::waiting("STACKIT is applying the change")
}

/// Stores the login, and puts the reference of a new credential into the write that follows.
async fn store_login(api: &Nlb, remote_write: &RemoteWrite, change: &mut Change) -> Result<()> {
    let login = Login {
        display_name: &change.name,
        username: &remote_write.username,
        password: remote_write.password.expose(),
    };
    match &change.store_login {
        None => {}
        Some(Store::Update(reference)) => api.update_credential(reference, &login).await?,
        Some(Store::Create) => {
            let reference = api.create_credential(&login).await?;
            if let Some(Write { body, .. }) = &mut change.write {
                body.options.observability.metrics.credentials_ref = reference;
            }
        }
    }
    Ok(())
}

/// Which status a stale, missing or busy load balancer gets is not documented, so a second look
/// tells those from an update that is wrong in itself.
async fn handle_refusal(api: &Nlb, body: &LoadBalancer, error: Error) -> Result<Outcome> {
    if !matches!(error.status(), Some(400 | 404 | 409)) {
        return Err(error);
    }
    match api.load_balancer(&body.name).await?.filter(|now| now.version == body.version) {
        None => Err(error.with_kind(ErrorKind::Conflict)),
        Some(now) if objects_to_ephemeral(&error, body, &now) => {
            update_despite_ephemeral(api, body, &now, error).await.map(|()| read_back())
        }
        Some(now) if now.status == LoadBalancer::PENDING => {
            let why = format!("the load balancer accepts no update while it is pending ({error})");
            Ok(Outcome::busy(BUSY_WAIT, why))
        }
        Some(_) if error.status() == Some(409) => Err(error.with_kind(ErrorKind::Transient)),
        Some(_) => Err(error),
    }
}

/// STACKIT's Go controller keeps an address ephemeral in its updates. STACKIT's Gardener extension
/// says that the API refuses this once the address is assigned.
fn objects_to_ephemeral(error: &Error, body: &LoadBalancer, now: &LoadBalancer) -> bool {
    body.options.ephemeral_address
        && !now.external_address.is_empty()
        && error.to_string().to_lowercase().contains("ephemeral")
}

/// Targets have a call of their own. Any other edit has to name the address, which makes it static.
async fn update_despite_ephemeral(
    api: &Nlb,
    body: &LoadBalancer,
    now: &LoadBalancer,
    error: Error,
) -> Result<()> {
    let Some(pools) = only_targets(body, now) else {
        let mut body = body.clone();
        body.options.ephemeral_address = false;
        body.external_address.clone_from(&now.external_address);
        body.labels.insert(MADE_STATIC.to_owned(), "true".to_owned());
        return api.update(&body).await.map(drop);
    };
    // Nothing but the mark differs, and that is not worth an address that outlives the Service.
    if pools.is_empty() {
        let annotation = EXTERNAL_ADDRESS.name();
        let remedy =
            format!("put the address in the annotation {annotation}, or drop --mark-existing");
        return Err(error.remedy(remedy));
    }
    for pool in pools {
        api.update_pool(&body.name, pool).await?;
    }
    Ok(())
}
