//! The writes that a plan is made of, and how each reads as a step.

use std::sync::Arc;

use ccm_core::{Service, Step, excerpt};
use serde_json::Value;

use super::annotations::{DHCP_ADDRESS, INTERFACE, LEASE, VIP, label};
use super::desired::{ADDRESS, Edit};
use super::ownership::address_of;
use crate::api::Balancer;

#[derive(Debug)]
pub enum Write {
    Create { name: String, ipam: &'static str, object: Value },
    Update { balancer: Arc<Balancer>, object: Value, corrections: Vec<Edit> },
    Delete { balancer: Arc<Balancer>, why: &'static str },
    EditService { annotations: Vec<Edit>, labels: Vec<Edit> },
}

impl Write {
    /// The step that people read, for a write made on behalf of `service`.
    pub fn step(&self, service: &Service) -> Step {
        let (resource, served) = (self.resource(service), address_of(service));
        match self {
            // Harvester gives a returning name its old address only if that is still free.
            Self::Create { ipam, .. } => {
                let why = served.map(|address| format!(", since none holds {address}"));
                let description = format!("create {resource} ({ipam}){}", why.unwrap_or_default());
                Step::create(resource, description).disruptive(served.is_some() && *ipam == "pool")
            }
            Self::Update { corrections, .. } => {
                Step::update(&resource, format!("update {resource}: {}", describe(corrections)))
            }
            Self::Delete { balancer, why } => {
                let holds = |ip| balancer.allocated_ip == ip || balancer.address == ip;
                Step::delete(&resource, format!("delete {resource}{why}"))
                    .disruptive(served.or(VIP.get(&service.metadata)).is_some_and(holds))
            }
            Self::EditService { annotations, labels } => {
                let rebinds = annotations.iter().any(|(key, _)| *key == INTERFACE.name());
                let edits = describe(annotations.iter().chain(labels));
                Step::update(resource, format!("edit the Service: {edits}"))
                    .disruptive(served.is_some() && (rebinds || self.moves(service)))
            }
        }
    }

    /// Whether kube-vip will announce something else for `service` than it does now.
    pub fn moves(&self, service: &Service) -> bool {
        let Self::EditService { annotations, .. } = self else { return false };
        let Some((_, wanted)) = annotations.iter().find(|(key, _)| *key == VIP.name()) else {
            return false;
        };
        // kube-vip keeps a lease on the Service, so asking for DHCP again gives the same address.
        let next = match wanted.as_deref() {
            Some(DHCP_ADDRESS) => service.metadata.annotation(LEASE),
            address => address,
        };
        next.is_none() || next != address_of(service)
    }

    /// Copying a new address onto the load balancer ends every provisioning, and deserves no events
    /// of its own. For a Service that the Go controller left, it is a repair that `plan` must show.
    pub fn is_bookkeeping(&self, service: &Service) -> bool {
        let Self::Update { corrections, .. } = self else { return false };
        let mut conditions = service.status.conditions.iter();
        let is_in_our_care = conditions.any(|condition| condition.kind == "LoadBalancerReady");
        is_in_our_care
            && matches!(corrections[..], [(ADDRESS, _)] | [(ADDRESS, _), (label::CLUSTER_ID, _)])
    }

    fn resource(&self, service: &Service) -> String {
        match self {
            Self::Create { name, .. } => format!("load balancer {}", excerpt(name)),
            Self::Update { balancer, .. } | Self::Delete { balancer, .. } => {
                format!("load balancer {}", excerpt(&balancer.meta.name))
            }
            Self::EditService { .. } => format!("Service {}", service.key()),
        }
    }
}

fn describe<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> String {
    let words = edits.into_iter().map(|(key, value)| match value {
        Some(value) => format!("set {key}={}", excerpt(value)),
        None => format!("remove {key}"),
    });
    Vec::from_iter(words).join(", ")
}
