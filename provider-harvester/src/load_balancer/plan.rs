//! Decides what a Service needs, from what was observed and with no I/O.
//!
//! A primary's load balancer is deleted only with its Service. No failure, timeout or bad annotation
//! leads to that, because the address would be lost.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use ccm_core::{Error, Outcome, Result, Service};
use serde_json::Value;

use super::desired::{ADDRESS, Desired, Edit, address_of, check_network, name_for, network_of};
use super::{keys, sharing};
use crate::api::Balancer;
use crate::settings::Settings;

/// Only a safety net: the watches wake a waiting Service at once.
const CHECK_IN: Duration = Duration::from_secs(5);
/// How long a deletion waits for an allocation that seems to be under way.
const ALLOCATION_PATIENCE: Duration = Duration::from_secs(15);
const HANDED_OVER: Outcome = Outcome::Delegated { to: "kube-vip" };

/// A Service, its own load balancer, and the live Services that share or ask to share its address.
#[derive(Clone, Debug)]
pub struct Holder {
    pub service: Arc<Service>,
    pub balancer: Option<Arc<Balancer>>,
    pub secondaries: Vec<Arc<Service>>,
}

#[derive(Clone, Debug)]
pub struct Observed {
    pub own: Holder,
    /// The Service that it names as its primary, if that exists.
    pub primary: Option<Holder>,
    /// Load balancers of earlier Services of the same name.
    pub predecessors: Vec<Arc<Balancer>>,
    /// The guest interface of the network that it asks for.
    pub interface: Option<String>,
}

#[derive(Debug)]
pub enum Step {
    Create { name: String, ipam: &'static str, object: Value },
    Update { balancer: Arc<Balancer>, object: Value, corrections: Vec<Edit> },
    Delete { balancer: Arc<Balancer>, why: &'static str },
    EditService { annotations: Vec<Edit>, labels: Vec<Edit> },
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create { name, ipam, .. } => write!(f, "create load balancer {name} ({ipam})"),
            Self::Update { balancer, corrections, .. } => {
                write!(f, "update load balancer {}: {}", balancer.meta.name, describe(corrections))
            }
            Self::Delete { balancer, why } => {
                write!(f, "delete load balancer {}{why}", balancer.meta.name)
            }
            Self::EditService { annotations, labels } => {
                write!(f, "edit the Service: {}", describe(annotations.iter().chain(labels)))
            }
        }
    }
}

impl Step {
    /// Copying a new address onto the load balancer ends every provisioning, and deserves no events
    /// of its own. For a Service that the Go controller left, it is a repair that `plan` must show.
    pub fn is_bookkeeping(&self, service: &Service) -> bool {
        let Self::Update { corrections, .. } = self else { return false };
        let mut conditions = service.status.conditions.iter();
        let is_in_our_care = conditions.any(|condition| condition.kind == "LoadBalancerReady");
        is_in_our_care && matches!(corrections[..], [(ADDRESS, _)])
    }
}

fn describe<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> String {
    let words = edits.into_iter().map(|(key, value)| match value {
        Some(value) => format!("set {key}={value}"),
        None => format!("remove {key}"),
    });
    Vec::from_iter(words).join(", ")
}

/// The writes to make, in order, and where the Service stands after them.
#[derive(Debug)]
pub struct Decision {
    pub steps: Vec<Step>,
    pub outcome: Result<Outcome>,
}

/// An error means that nothing is to be touched.
pub fn ensure(observed: &Observed, settings: &Settings) -> Result<Decision> {
    // First, since a predecessor may hold the pool's last address.
    let leftovers = observed
        .predecessors
        .iter()
        .filter(|old| !old.meta.is_terminating() && !is_being_allocated(old));
    let why = ", left by an earlier Service of this name";
    let mut steps: Vec<_> =
        leftovers.map(|old| Step::Delete { balancer: old.clone(), why }).collect();
    let outcome = match sharing::primary_of(&observed.own.service)? {
        None => ensure_primary(observed, settings, &mut steps)?,
        Some(primary) => Ok(ensure_secondary(observed, &primary, &mut steps)?),
    };
    Ok(Decision { steps, outcome })
}

/// `lives_on` is for a Service that only changed its type.
pub fn delete(own: &Holder, lives_on: bool) -> Result<Decision> {
    let mut steps = Vec::new();
    if lives_on {
        // Go leaves the address there, for kube-vip to announce again if the type ever changes back.
        // By then it may be another Service's.
        steps.extend(edit(&own.service, vec![(keys::VIP.name(), None)], None));
    }
    let outcome = release(own, "", &mut steps)?.unwrap_or(Outcome::Removed);
    Ok(Decision { steps, outcome: Ok(outcome) })
}

/// The inner error is Harvester's refusal, which does not hold back the steps.
fn ensure_primary(
    observed: &Observed,
    settings: &Settings,
    steps: &mut Vec<Step>,
) -> Result<Result<Outcome>> {
    let service = &observed.own.service;
    let desired = Desired::new(service, settings)?;
    let allocating =
        || Ok(Ok(Outcome::pending(CHECK_IN, "waiting for Harvester to reserve an address")));
    let Some(balancer) = &observed.own.balancer else {
        steps.push(Step::Create {
            name: name_for(service, settings),
            ipam: desired.ipam,
            object: desired.new_object(),
        });
        return allocating();
    };
    if balancer.meta.is_terminating() {
        return Ok(Ok(Outcome::pending(
            CHECK_IN,
            "waiting for Harvester to finish deleting the old load balancer",
        )));
    }
    desired.check_fits(balancer)?;
    let update = desired.correct(balancer).map(|(object, corrections)| Step::Update {
        balancer: balancer.clone(),
        object,
        corrections,
    });
    if let Some(refusal) = &balancer.refusal {
        // A new --management-network may be just what lets Harvester find a pool.
        steps.extend(update);
        return Ok(Err(explain_refusal(refusal)));
    }
    if balancer.allocated_ip.is_empty() {
        // A write of ours could make Harvester lose the status that records its booking.
        return allocating();
    }
    let mut annotations = vec![(keys::VIP.name(), Some(balancer.allocated_ip.clone()))];
    annotations.extend(
        observed.interface.clone().map(|interface| (keys::INTERFACE.name(), Some(interface))),
    );
    steps.extend(edit(service, annotations, Some(String::new())));
    steps.extend(update);
    Ok(Ok(HANDED_OVER))
}

fn ensure_secondary(observed: &Observed, key: &str, steps: &mut Vec<Step>) -> Result<Outcome> {
    let service = &observed.own.service;
    let primary = observed.primary.as_ref().ok_or_else(|| {
        Error::invalid(format!("the primary Service {key:.130} does not exist"))
            .remedy(format!("create it, or correct the annotation {}", keys::PRIMARY.name()))
    })?;
    sharing::check_can_lend(&primary.service)?;
    let label = sharing::label_for(key)?;
    sharing::check_ports(service, &primary.service, &primary.secondaries)?;
    if let Some(balancer) = primary.balancer.as_ref().filter(|_| !network_of(service).is_empty()) {
        check_network(balancer, network_of(service))?;
    }
    let Some(address) = address_of(&primary.service) else {
        return Ok(Outcome::pending(
            CHECK_IN,
            format!("waiting for the primary Service {key} to get its address"),
        ));
    };
    let mut annotations = vec![
        (keys::VIP.name(), Some(address.to_owned())),
        (keys::INTERFACE.name(), None),
        (keys::IPAM.name(), None),
    ];
    let network = Some(network_of(&primary.service)).filter(|network| !network.is_empty());
    annotations.extend(network.map(|network| (keys::NETWORK.name(), Some(network.to_owned()))));
    // The Service lets go of its old address before anyone else can be given it.
    steps.extend(edit(service, annotations, Some(label)));
    Ok(release(&observed.own, ", since the Service now shares an address", steps)?
        .unwrap_or(HANDED_OVER))
}

/// Adds the deletion of a Service's own load balancer, or says what that is waiting for.
fn release(own: &Holder, why: &'static str, steps: &mut Vec<Step>) -> Result<Option<Outcome>> {
    let Some(balancer) = own.balancer.as_ref().filter(|balancer| !balancer.meta.is_terminating())
    else {
        return Ok(None);
    };
    sharing::check_unshared(&own.secondaries)?;
    if is_being_allocated(balancer) {
        return Ok(Some(Outcome::pending(
            CHECK_IN,
            "waiting for Harvester to record the address, so that it is released",
        )));
    }
    steps.push(Step::Delete { balancer: balancer.clone(), why });
    Ok(None)
}

/// Harvester books an address before it records it, and a deletion in between leaks the address.
fn is_being_allocated(balancer: &Balancer) -> bool {
    let is_retrying =
        balancer.refusal.as_ref().is_none_or(|refusal| refusal.contains("duplicate allocation"));
    balancer.allocated_ip.is_empty()
        && is_retrying
        && balancer.seen_at.elapsed() < ALLOCATION_PATIENCE
}

/// The part of the wanted annotations and primary label that does not hold yet. Empty counts as absent.
fn edit(service: &Service, mut annotations: Vec<Edit>, label: Option<String>) -> Option<Step> {
    let differs = |now: Option<&str>, wanted: &Option<String>| {
        now.unwrap_or_default() != wanted.as_deref().unwrap_or_default()
    };
    let mut labels = vec![(keys::PRIMARY.name(), label)];
    annotations.retain(|(key, wanted)| differs(service.metadata.annotation(key), wanted));
    labels.retain(|(key, wanted)| differs(service.metadata.label(key), wanted));
    (!annotations.is_empty() || !labels.is_empty())
        .then_some(Step::EditService { annotations, labels })
}

/// Our role cannot read pools, so Harvester's own words are all there is to go on.
pub fn explain_refusal(refusal: &str) -> Error {
    let message = format!("Harvester has no address to give: {refusal:.400}");
    if refusal.contains("no IP addresses available") {
        Error::invalid(message)
            .remedy("the IP pool is full: widen it in Harvester, or delete a Service that uses it")
    } else if refusal.contains("no matched IPPool") {
        Error::invalid(message).remedy("create an IP pool for that network and scope in Harvester")
    } else {
        Error::transient(message).remedy("Harvester keeps trying")
    }
}

#[cfg(test)]
mod tests;
