//! Makes one write.

use std::time::Duration;

use ccm_core::{Error, ErrorKind, Locked, Outcome, Result, Run};
use serde_json::{Value, json};

use super::annotations::NAMED_ADDRESS;
use super::balancers::Balancers;
use super::difference::describe;
use super::operation::{Body, Operation};
use super::public_ip::labels;
use super::remote_write::RemoteWrite;
use super::status;
use crate::api::wire::LoadBalancer;
use crate::api::{EPHEMERAL_ADDRESS, Project};

/// How long to wait before repeating an update that a pending load balancer refused.
const BUSY_WAIT: Duration = Duration::from_secs(10);
const NEW_ADDRESS: &str = "the public IP";
const NEW_CREDENTIAL: &str = "the credential";

impl Balancers {
    pub(super) async fn write(&self, operation: Operation, run: &Run) -> Result<()> {
        let Project { nlb, iaas, .. } = &*self.project;
        match operation {
            Operation::Annotate(key, value) => {
                run.service()?.annotate(&[(key, value.as_deref())]).await
            }
            Operation::CreateIp(mark) => {
                let address = iaas.create_public_ip(&labels(&mark)).await?.ip;
                run.set_id(NEW_ADDRESS, &address);
                run.service()?.annotate(&[(NAMED_ADDRESS.name(), Some(&address))]).await
            }
            Operation::LabelIp(id, mark) => iaas.label_public_ip(&id, &labels(&mark)).await,
            Operation::DeleteIp(id) => iaas.delete_public_ip(&id).await,
            Operation::CreateCredential(name) => {
                run.set_id(NEW_CREDENTIAL, nlb.create_credential(&self.login(&name)?).await?);
                Ok(())
            }
            Operation::UpdateCredential(reference, name) => {
                nlb.update_credential(&reference, &self.login(&name)?).await
            }
            Operation::DeleteCredential(reference) => nlb.delete_credential(&reference).await,
            Operation::Create(mut body) => {
                fill_in(&mut body.balancer, run);
                report(&body, &nlb.create(&body.balancer).await?, run).await
            }
            Operation::Update(mut body) => {
                fill_in(&mut body.balancer, run);
                match nlb.update(&body.balancer).await {
                    Ok(stored) => report(&body, &stored, run).await,
                    Err(error) => self.classify(error, &body.balancer, run).await,
                }
            }
            Operation::UpdatePool(name, pool) => nlb.update_pool(&name, &pool).await,
            Operation::Delete(name) => nlb.delete(&name).await,
        }
    }

    fn login(&self, name: &str) -> Result<Value> {
        let Ok(Some(RemoteWrite { username, password, .. })) = &self.remote_write else {
            return Err(Error::invalid("remote write is off"));
        };
        Ok(json!({"displayName": name, "username": username, "password": password.expose()}))
    }

    /// Which status an update of a stale, missing or busy load balancer gets is not documented, so
    /// another read tells those from an update that is wrong in itself.
    async fn classify(&self, error: Error, body: &LoadBalancer, run: &Run) -> Result<()> {
        if error.has_reason(EPHEMERAL_ADDRESS) && self.barred.locked().insert(body.name.clone()) {
            run.postpone(Duration::ZERO, "STACKIT accepts no update with an ephemeral address");
            return Ok(());
        }
        if !matches!(error.status(), Some(400 | 404 | 409)) {
            return Err(error);
        }
        match self
            .project
            .nlb
            .load_balancer(&body.name)
            .await?
            .filter(|now| now.version == body.version)
        {
            None => Err(error.with_kind(ErrorKind::Conflict)),
            Some(now) if now.status == LoadBalancer::PENDING => {
                let why = "the load balancer accepts no update while it is pending";
                run.postpone(BUSY_WAIT, format!("{why} ({error})"));
                Ok(())
            }
            Some(_) if error.status() == Some(409) => Err(error.with_kind(ErrorKind::Transient)),
            Some(_) => Err(error),
        }
    }
}

/// Puts what the plan's earlier writes have made into the body.
fn fill_in(body: &mut LoadBalancer, run: &Run) {
    if let Ok(address) = run.id(NEW_ADDRESS) {
        body.external_address = address;
    }
    if let Ok(reference) = run.id(NEW_CREDENTIAL) {
        body.options.observability.metrics.credentials_ref = reference;
    }
}

/// Takes the outcome from the response, unless the next plan has to say whether the write has held.
async fn report(body: &Body, stored: &LoadBalancer, run: &Run) -> Result<()> {
    let is_final = !body.needs_reading_back && describe(&body.balancer, stored).is_empty();
    match status::outcome(stored, &*run.service()?.service().await) {
        Ok(outcome @ Outcome::Ready(_)) if is_final => run.report(outcome),
        Ok(outcome @ Outcome::Pending { .. }) => run.report(outcome),
        _ => {}
    }
    Ok(())
}
