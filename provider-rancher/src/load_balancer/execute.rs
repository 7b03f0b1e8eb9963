//! Makes one write. Cattle carries it out afterwards, and the next plan sees how far it has come.

use std::sync::atomic::{AtomicBool, Ordering};

use ccm_core::{ErrorKind, Locked, Result, Run};

use super::balancers::{Balancers, run_all};
use super::names;
use super::plan::operation::{CHECK_IN, Operation, Repairs};
use super::targets::{self, Repair, Target};
use crate::api::ExternalFields;

/// What a plan calls the stack that it creates. No external service can have this name.
const NEW_STACK: &str = "the stack";

impl Balancers {
    /// A conflict means that the plan rested on something which has changed, so another follows.
    pub(super) async fn write_or_postpone(&self, operation: Operation, run: &Run) -> Result<()> {
        match self.write(operation, run).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                self.shared.externals.invalidate();
                run.postpone(CHECK_IN, error.to_string());
                Ok(())
            }
            outcome => outcome,
        }
    }

    async fn write(&self, operation: Operation, run: &Run) -> Result<()> {
        let cattle = &self.cattle;
        match operation {
            Operation::CreateStack { observed_at } => {
                let create = cattle.create_stack(names::STACK, names::STACK_EXTERNAL_ID);
                let id = self.shared.writes.once(NEW_STACK.to_owned(), observed_at, create).await?;
                run.set_id(NEW_STACK, id);
                Ok(())
            }
            Operation::CreateBalancer { stack, balancer } => {
                let stack = stack.map_or_else(|| run.id(NEW_STACK), Ok)?;
                cattle.create_balancer(&stack, balancer).await
            }
            Operation::Repair(repairs) => self.repair_all(&repairs, run).await,
            Operation::SetLinks(action, routing) => {
                cattle.set_links(action.as_deref(), &routing.resolve(run)?.ids).await
            }
            Operation::Update { link, mut update, rules } => {
                // The old rules are dropped here, so that they are not held while Cattle works.
                if let Some((config, routing)) = rules {
                    let routing = routing.resolve(run)?;
                    update.lb_config = Some(config.with_rules(|it| routing.port_rules(it))?);
                }
                cattle.update_balancer(link.as_deref(), update).await
            }
            Operation::Activate(actions) => cattle.activate(&actions).await,
            Operation::Delete { name, links } => {
                cattle.delete(&links).await?;
                self.shared.usage.locked().record_removal(&name);
                Ok(())
            }
            Operation::Sweep { balancer, ids } => self.sweep(&balancer, &ids).await,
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
                self.repair(repairs, target).await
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
        let description = &targets::description(&member.node);
        let fields = ExternalFields {
            address: member.address,
            description,
            cluster_id: &repairs.cluster_id,
        };
        let Some(external) = existing else {
            return self.cattle.create_external(name, &repairs.stack, fields).await;
        };
        match repairs.repair {
            Repair::Activate => self.cattle.activate(&external.actions).await?,
            _ => self.cattle.update_external(external, fields).await?,
        }
        Ok(external.id.clone())
    }
}
