//! Decides what a Service needs, from what was observed and with no I/O.
//!
//! A primary's load balancer is deleted only with its Service. No failure, timeout or bad annotation
//! leads to that, because the address would be lost.

use std::sync::Arc;
use std::time::Duration;

use ccm_core::{
    AddressClaim, AddressMark, Error, NewAddress, Notice, Outcome, Plan, Result, Service,
};

use super::annotations::{INTERFACE, IPAM, NETWORK, PRIMARY, VIP};
use super::booking::{Clock, explain_refusal, is_recorded};
use super::desired::{Corrected, Desired, Edit, Mark, check_network, network_of};
use super::ownership::{address_of, made_under, mark_of, name_mark};
use super::sharing;
use super::write::Write;
use crate::api::Balancer;
use crate::config::Config;

/// Only a safety net: the watches wake a waiting Service at once.
const CHECK_IN: Duration = Duration::from_secs(5);
const HANDED_OVER: Outcome = Outcome::Delegated { to: "kube-vip" };

/// A Service, its own load balancers, and the live Services that share or ask to share its address.
#[derive(Clone, Debug, Default)]
pub struct Holder {
    pub service: Arc<Service>,
    /// The one in use is first. Any other is left alone until the Service goes.
    pub balancers: Vec<Arc<Balancer>>,
    pub secondaries: Vec<Arc<Service>>,
    /// The load balancer that has the name which the Service asks for.
    pub named: Option<Arc<Balancer>>,
    /// Whether another live Service of its namespace has the same address.
    pub has_neighbours: bool,
}

impl Holder {
    /// The name that a load balancer of the Service should have, and why it is not the one asked for.
    fn name_for(
        &self,
        balancer: Option<&Arc<Balancer>>,
        claim: &AddressClaim,
    ) -> (Option<AddressMark>, Option<Notice>) {
        let is_taken = self
            .named
            .as_ref()
            .zip(balancer)
            .is_some_and(|(named, own)| named.meta.uid != own.meta.uid);
        claim.mark(balancer.and_then(|it| name_mark(it)).as_ref(), false, is_taken)
    }
}

#[derive(Clone, Debug)]
pub struct Observed {
    pub own: Holder,
    /// The Service that it names as its primary, if that exists.
    pub primary: Option<Holder>,
    /// Load balancers of other Services of the same name: earlier ones, or other clusters'.
    pub namesakes: Vec<Arc<Balancer>>,
    /// The guest interface of the network that it asks for.
    pub interface: Option<String>,
}

/// What holds for every Service.
pub struct Context<'a> {
    pub config: &'a Config,
    pub mark: &'a Mark,
    pub clock: Clock,
}

/// The writes to make, in order, and where the Service stands after them.
#[derive(Debug)]
pub struct Decision {
    pub writes: Vec<Write>,
    pub new_address: Option<NewAddress>,
    /// An error is Harvester's refusal, which does not hold back the writes.
    pub outcome: Result<Outcome>,
}

impl Decision {
    fn new(writes: impl IntoIterator<Item = Write>, outcome: Outcome) -> Self {
        Self { writes: writes.into_iter().collect(), new_address: None, outcome: Ok(outcome) }
    }

    fn waiting(why: impl Into<String>) -> Self {
        Self::new([], Outcome::pending(CHECK_IN, why))
    }

    fn after(mut self, earlier: impl IntoIterator<Item = Write>) -> Self {
        self.writes.splice(..0, earlier);
        self
    }

    /// Gives the reason for a new address, should the writes lead to one.
    fn moving(self, service: &Service, why: NewAddress) -> Self {
        let moves = self.writes.iter().any(|write| write.moves(service));
        Self { new_address: moves.then_some(why), ..self }
    }

    pub fn into_plan(self, service: &Service) -> Result<Plan<Self>> {
        if self.writes.is_empty() {
            return self.outcome.map(Plan::settled);
        }
        let news = self.writes.iter().filter(|write| !write.is_bookkeeping(service));
        let steps = Vec::from_iter(news.map(|write| write.step(service)));
        Ok(match self.new_address {
            Some(why) => Plan::new(self, steps).with_new_address(why),
            None => Plan::new(self, steps),
        })
    }
}

/// An error means that nothing is to be touched.
pub fn ensure(observed: &Observed, context: &Context<'_>) -> Result<Decision> {
    let decision = match sharing::primary_of(&observed.own.service)? {
        None => ensure_primary(observed, context)?,
        Some(primary) => ensure_secondary(observed, &primary, context)?,
    };
    let predecessors = observed.namesakes.iter().filter(|old| {
        mark_of(old) == Some(&context.mark.cluster_id)
            && !old.meta.is_terminating()
            && context.clock.may_delete(old)
    });
    let why = ", left by an earlier Service of this name";
    // First, since a predecessor may hold the pool's last address.
    Ok(decision.after(predecessors.map(|old| Write::Delete { balancer: old.clone(), why })))
}

/// What the Service asks for in vain.
pub fn notices(own: &Holder, claim: &AddressClaim) -> Vec<Notice> {
    let Some(balancer) = own.balancers.first().filter(|it| !it.allocated_ip.is_empty()) else {
        return Vec::new();
    };
    let mut notices = ignored_addresses(&own.service, &balancer.allocated_ip);
    notices.extend(own.name_for(Some(balancer), claim).1);
    notices
}

/// Harvester chooses every address itself. `given` is the one that it has chosen, if any.
pub fn ignored_addresses(service: &Service, given: &str) -> Vec<Notice> {
    let annotated = VIP.get(&service.metadata).filter(|_| sharing::attached_to(service).is_none());
    let wishes = [
        ("FieldIgnored", "spec.loadBalancerIP", service.spec.load_balancer_ip.as_str()),
        ("AnnotationIgnored", VIP.name(), annotated.unwrap_or_default()),
    ];
    let is_met = |wish: &str| wish.is_empty() || wish == given || address_of(service) == Some(wish);
    let notice = |(reason, place, wish): (&'static str, &str, &str)| {
        let text = format!(
            "{place} asks for {wish:.60}, but Harvester chooses the address from its IP pools; \
             to have one that lasts, set ccm.k8s.rs/keep-address"
        );
        Notice::warning(reason, text)
    };
    wishes.into_iter().filter(|(.., wish)| !is_met(wish)).map(notice).collect()
}

/// `lives_on` is for a Service that only changed its type.
pub fn delete(own: &Holder, lives_on: bool, context: &Context<'_>) -> Result<Decision> {
    // Go leaves the address there, for kube-vip to announce again if the type ever changes back.
    // By then it may be another Service's.
    let letting_go = edit(&own.service, vec![(VIP.name(), None)], None).filter(|_| lives_on);
    Ok(release(own, "", Outcome::Removed, context)?.after(letting_go))
}

fn ensure_primary(observed: &Observed, context: &Context<'_>) -> Result<Decision> {
    let service = &observed.own.service;
    let claim = &context.mark.claim;
    let name = observed.own.name_for(observed.own.balancers.first(), claim).0;
    let desired = Desired::new(service, context.config, context.mark, name.as_ref())?;
    let allocating = || Decision::waiting("waiting for Harvester to reserve an address");
    let Some(balancer) = observed.own.balancers.first() else {
        if let Some(why) = claim.wait_for_acquirer() {
            return Ok(Decision::waiting(why));
        }
        // This moves nothing yet, and is the only way to get a lost address back.
        let (name, ipam, object) = (desired.name(), desired.ipam, desired.new_object());
        return Ok(allocating().after([Write::Create { name, ipam, object }]));
    };
    if balancer.meta.is_terminating() {
        return Ok(Decision::waiting(
            "waiting for Harvester to finish deleting the old load balancer",
        ));
    }
    desired.check_fits(balancer)?;
    if name.as_ref().is_some_and(|name| claim.is_for(name)) {
        claim.check_ports()?;
    }
    let update = desired.correct(balancer).map(|correction| update(balancer, correction));
    if let Some(refusal) = &balancer.refusal {
        // A new --management-network may be just what lets Harvester find a pool.
        let outcome = Err(explain_refusal(refusal));
        return Ok(Decision { writes: Vec::from_iter(update), new_address: None, outcome });
    }
    if balancer.allocated_ip.is_empty() {
        // A write of ours could make Harvester lose the status that records its booking.
        return Ok(allocating());
    }
    let mut annotations = vec![(VIP.name(), Some(balancer.allocated_ip.clone()))];
    annotations.extend(observed.interface.clone().map(|name| (INTERFACE.name(), Some(name))));
    let edit = edit(service, annotations, Some(String::new()));
    // It has stopped sharing an address, or goes back to its own after someone edited the annotation.
    let is_asked =
        sharing::attached_to(service).is_some() || balancer.address == balancer.allocated_ip;
    let why = if is_asked { NewAddress::Requested } else { NewAddress::Missing };
    let update = update.filter(|_| is_recorded(balancer));
    Ok(Decision::new(edit.into_iter().chain(update), HANDED_OVER).moving(service, why))
}

fn ensure_secondary(observed: &Observed, key: &str, context: &Context<'_>) -> Result<Decision> {
    let service = &observed.own.service;
    if context.mark.claim.name().is_some() {
        return Err(Error::invalid("a secondary has no address of its own to name or keep")
            .remedy(format!("annotate the primary, or remove {}", PRIMARY.name())));
    }
    let primary = observed.primary.as_ref().ok_or_else(|| {
        Error::invalid(format!("the primary Service {key:.130} does not exist"))
            .remedy(format!("create it, or correct the annotation {}", PRIMARY.name()))
    })?;
    sharing::check_can_lend(&primary.service)?;
    let label = sharing::label_for(key)?;
    sharing::check_ports(service, &primary.service, &primary.secondaries)?;
    if let Some(balancer) = primary.balancers.first().filter(|_| !network_of(service).is_empty()) {
        check_network(balancer, network_of(service))?;
    }
    if let Some(balancer) =
        primary.balancers.first().filter(|_| sharing::attached_to(service).as_deref() != Some(key))
    {
        context.mark.claim.check_may_take(&balancer.allocated_ip, name_mark(balancer).as_ref())?;
    }
    let Some(address) = address_of(&primary.service) else {
        return Ok(Decision::waiting(format!(
            "waiting for the primary Service {key} to get its address"
        )));
    };
    let mut annotations =
        vec![(VIP.name(), Some(address.to_owned())), (INTERFACE.name(), None), (IPAM.name(), None)];
    let network = Some(network_of(&primary.service)).filter(|network| !network.is_empty());
    annotations.extend(network.map(|network| (NETWORK.name(), Some(network.to_owned()))));
    let why = ", since the Service now shares an address";
    // The Service lets go of its old address before anyone else can be given it.
    Ok(release(&observed.own, why, HANDED_OVER, context)?
        .after(edit(service, annotations, Some(label)))
        .moving(service, NewAddress::Requested))
}

/// Deletes a Service's own load balancers. One that may be booking an address is awaited while
/// Harvester works on it, and then left for later with this cluster's mark.
fn release(
    own: &Holder,
    why: &'static str,
    done: Outcome,
    context: &Context<'_>,
) -> Result<Decision> {
    let mut writes = Vec::new();
    let claim = &context.mark.claim;
    for (index, balancer) in
        own.balancers.iter().enumerate().filter(|(_, it)| !it.meta.is_terminating())
    {
        sharing::check_unshared(&own.secondaries)?;
        let was_given = made_under(balancer, &own.service, context.config).is_some()
            || VIP.get(&own.service.metadata) == Some(&balancer.allocated_ip);
        let name = match was_given {
            true => own.name_for(Some(balancer), claim).0,
            false => name_mark(balancer).map(|mark| claim.mark_if_unused(mark)),
        };
        let name = name.filter(|_| index == 0 && balancer.ipam != "dhcp");
        let staying = name.filter(|name| own.has_neighbours || claim.outlives(name));
        let marked =
            || context.mark.put_on(balancer, staying.as_ref()).map(|it| update(balancer, it));
        if staying.is_some() && (is_recorded(balancer) || staying == name_mark(balancer)) {
            writes.extend(marked().filter(|_| staying != name_mark(balancer)));
        } else if staying.is_none() && context.clock.may_delete(balancer) {
            writes.push(Write::Delete { balancer: balancer.clone(), why });
        } else if context.clock.is_idle(balancer) {
            writes.extend(marked());
        } else {
            let why = "waiting for Harvester to record the address, so that it is released";
            return Ok(Decision::waiting(why));
        }
    }
    Ok(Decision::new(writes, done))
}

fn update(balancer: &Arc<Balancer>, (object, corrections): Corrected) -> Write {
    Write::Update { balancer: balancer.clone(), object, corrections }
}

/// The part of the wanted annotations and primary label that does not hold yet. Empty counts as absent.
fn edit(service: &Service, mut annotations: Vec<Edit>, label: Option<String>) -> Option<Write> {
    let differs = |now: Option<&str>, wanted: &Option<String>| {
        now.unwrap_or_default() != wanted.as_deref().unwrap_or_default()
    };
    let mut labels = vec![(PRIMARY.name(), label)];
    annotations.retain(|(key, wanted)| differs(service.metadata.annotation(key), wanted));
    labels.retain(|(key, wanted)| differs(service.metadata.label(key), wanted));
    (!annotations.is_empty() || !labels.is_empty())
        .then_some(Write::EditService { annotations, labels })
}

#[cfg(test)]
mod tests;
