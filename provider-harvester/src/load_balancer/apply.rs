//! Carries out a decision's writes, in order.

use ccm_core::{ErrorKind, Outcome, Result, ServiceHandle};

use super::desired::Edit;
use super::plan::Decision;
use super::write::Write;
use crate::api::Host;

pub async fn apply(
    host: &Host,
    service: &mut ServiceHandle,
    decision: Decision,
) -> Result<Outcome> {
    let store = &host.balancers;
    for write in &decision.writes {
        let (name, result) = match write {
            Write::EditService { annotations, labels } => {
                service.edit(&borrowed(annotations), &borrowed(labels)).await?;
                continue;
            }
            Write::Create { name, object, .. } => {
                (name, store.create(host.namespace(), object).await.map(drop))
            }
            Write::Update { balancer, object, .. } => {
                (&balancer.meta.name, store.replace(balancer, object).await.map(drop))
            }
            Write::Delete { balancer, .. } => (&balancer.meta.name, store.delete(balancer).await),
        };
        if let Err(error) = result {
            if error.kind() == ErrorKind::Conflict {
                // The cache trails Harvester; this brings it level for the next plan.
                host.fetch(store, name).await?;
            }
            return Err(host.explain(error).context(write.step(service.service()).description));
        }
    }
    decision.outcome
}

fn borrowed(edits: &[Edit]) -> Vec<(&str, Option<&str>)> {
    edits.iter().map(|(key, value)| (*key, value.as_deref())).collect()
}
