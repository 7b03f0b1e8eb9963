//! The writes for one Service, and the steps that describe them.

use ccm_core::{Outcome, Plan, Result, Step, excerpt};

use super::difference::{describe, interrupts, sources, summarize};
use super::labels::Mark;
use super::public_ip::IpWrite;
use super::remote_write::Store;
use crate::api::wire::LoadBalancer;

/// The writes are made in the order of the fields.
#[derive(Debug, Default)]
pub(crate) struct Change {
    /// The name of the load balancer and of its credentials.
    pub(super) name: String,
    /// The named address to note on the Service.
    pub(super) note_address: Option<String>,
    pub(super) ip_writes: Vec<IpWrite>,
    pub(super) store_login: Option<Store>,
    /// Whether to note the digest of the stored login on the Service.
    pub(super) record_login: bool,
    /// Whether to note on the Service that credentials exist, before the reference to them goes.
    pub(super) note_credentials: bool,
    pub(super) write: Option<Write>,
    pub(super) discard_credentials: Vec<String>,
    pub(super) forget_login: bool,
    pub(super) delete: bool,
    /// How things stand afterwards, unless the response to `write` tells.
    pub(super) outcome: Option<Result<Outcome>>,
}

/// A create or an update of the load balancer.
#[derive(Debug)]
pub(super) struct Write {
    pub step: Step,
    pub body: LoadBalancer,
    /// Whether another plan must follow: it changes who may connect, or makes the address static.
    pub needs_reading_back: bool,
}

impl Write {
    pub fn create(mut body: LoadBalancer, mark: Mark<'_>) -> Self {
        mark.put_on(&mut body);
        let resource = format!("load balancer {}", body.name);
        let step = Step::create(&resource, format!("create {resource}: {}", summarize(&body)));
        let options = &body.options;
        let needs_reading_back = options.private_network_only
            || !options.access_control.allowed_source_ranges.is_empty();
        Self { step, body, needs_reading_back }
    }

    /// `None` if it would change nothing.
    pub fn update(mut body: LoadBalancer, present: &LoadBalancer, mark: Mark<'_>) -> Option<Self> {
        let mut changes = describe(&body, present);
        if (mark.is_required || !changes.is_empty()) && mark.put_on(&mut body) {
            changes.push("mark it with this cluster's ID".to_owned());
        }
        if changes.is_empty() {
            return None;
        }
        let resource = format!("load balancer {}", excerpt(&body.name));
        let step = Step::update(&resource, format!("update {resource}: {}", changes.join("; ")))
            .disruptive(interrupts(&body, present));
        let needs_reading_back = sources(&body) != sources(present)
            || body.options.ephemeral_address != present.options.ephemeral_address;
        Some(Self { step, needs_reading_back, body })
    }
}

impl Change {
    pub(super) fn into_plan(self) -> Result<Plan<Self>> {
        let (name, mut steps) = (&self.name, Vec::new());
        let credential = |reference: &str| format!("credential {}", excerpt(reference));
        let delete = |resource: String| Step::delete(&resource, format!("delete {resource}"));
        steps.extend(self.ip_writes.iter().map(IpWrite::step));
        steps.extend(self.store_login.iter().map(|store| match store {
            Store::Create => Step::create(credential(name), format!("create {}", credential(name))),
            Store::Update(it) => {
                Step::update(credential(it), format!("update {}: the login", credential(it)))
            }
        }));
        steps.extend(self.write.iter().map(|write| write.step.clone()));
        steps.extend(self.discard_credentials.iter().map(|it| delete(credential(it))));
        steps.extend(self.delete.then(|| delete(format!("load balancer {name}")).disruptive(true)));
        match self.outcome {
            Some(outcome)
                if steps.is_empty()
                    && !self.record_login
                    && !self.forget_login
                    && self.note_address.is_none() =>
            {
                outcome.map(Plan::settled)
            }
            _ => Ok(Plan::new(self, steps)),
        }
    }
}
