//! Makes one write. Cattle carries it out afterwards, and the next plan sees how far it has come.

use std::sync::atomic::{AtomicBool, Ordering};

use ccm_core::{Locked, Result, Run};
use serde_json::json;

use super::balancers::{Balancers, run_all};
use super::names;
use super::plan::operation::{Operation, Repairs};
use super::targets::{self, Repair, Target};
use crate::api::Fields;
use crate::api::partial::{Partial, to_json};
use crate::api::wire::Metadata;

/// What a plan calls the stack that it creates. No external service can have this name.
const NEW_STACK: &str = "the stack";

impl Balancers {
    pub(super) async fn write(&self, operation: Operation, run: &Run) -> Result<()> {
        let cattle = &self.cattle;
        match operation {
            Operation::CreateStack(observed_at) => {
                let body = json!({"name": names::STACK, "externalId": names::STACK_EXTERNAL_ID});
                let create = cattle.create_stack(body);
                let id = self.shared.writes.once(NEW_STACK.to_owned(), observed_at, create).await?;
                run.set_id(NEW_STACK, id);
                Ok(())
            }
            Operation::CreateBalancer(stack, mut body) => {
                body["stackId"] = stack.map_or_else(|| run.id(NEW_STACK), Ok)?.into();
                cattle.create_balancer(body).await
            }
            Operation::Repair(repairs) => self.repair_all(&repairs, run).await,
            Operation::SetLinks { balancer, action, routing, dropped } => {
                cattle.set_links(action.as_deref(), &routing.resolve(run)?.ids).await?;
                self.shared.dropped_links.locked().record(balancer, dropped);
                Ok(())
            }
            Operation::Update(links, mut fields, rules) => {
                // The old rules are dropped here, so that they are not held while Cattle works.
                if let Some((config, routing, text)) = rules {
                    let routing = routing.resolve(run)?;
                    let config = config.with_rules(|it| routing.port_rules(it), text.as_deref())?;
                    fields.insert("lbConfig", config);
                }
                cattle.update("updateBalancer", &links, fields).await
            }
            Operation::Activate(action) => cattle.activate(action.as_deref()).await,
            Operation::Delete(name, links) => {
                cattle.delete(&links).await?;
                self.shared.usage.locked().record_removal(&name);
                Ok(())
            }
            Operation::Sweep(balancer, ids) => self.sweep(&balancer, &ids).await,
        }
    }

    /// Every Service with such a member plans the same write, and the first of them makes it.
    async fn repair_all(&self, repairs: &Repairs, run: &Run) -> Result<()> {
        let (Repairs { repair, stack, observed_at, .. }, has_written) =
            (repairs, &AtomicBool::new(false));
        let outcome = run_all(&repairs.targets, |target| async move {
            let key = format!("{repair:?} {stack} {} {}", target.name, target.member.address);
            let write = async {
                has_written.store(true, Ordering::Relaxed);
                // Most Services only wait for another's write, and need no room for a call.
                Box::pin(self.repair(repairs, target)).await
            };
            let id = self.shared.writes.once(key, *observed_at, write).await;
            run.set_id(&target.name, id.map_err(|error| error.context(&target.name))?);
            Ok(())
        })
        .await;
        if has_written.load(Ordering::Relaxed) {
            self.shared.externals.invalidate();
        }
        outcome
    }

    /// Returns the external service's ID.
    async fn repair(&self, repairs: &Repairs, target: &Target) -> Result<String> {
        let Target { member, name, existing } = target;
        let (description, addresses) = (targets::description(&member.node), [member.address]);
        let Some(external) = existing else {
            // Cattle goes on to activate it, which saves a call for each node.
            let body = json!({
                "name": name, "stackId": repairs.stack, "externalIpAddresses": addresses,
                "description": description, "startOnCreate": true,
                "metadata": Partial::<Metadata>::default().marked(&repairs.cluster_id)?,
            });
            return self.cattle.create_external(body).await;
        };
        if repairs.repair == Repair::Activate {
            self.cattle.activate(external.actions.activate.as_deref()).await?;
        } else {
            let mut fields = Fields::from([("externalIpAddresses", to_json(addresses)?)]);
            fields
                .extend(external.metadata.marked(&repairs.cluster_id)?.map(|it| ("metadata", it)));
            if external.description.is_empty() {
                fields.insert("description", to_json(description)?);
            }
            self.cattle.update("updateExternalService", &external.links, fields).await?;
        }
        Ok(external.id.clone())
    }
}
