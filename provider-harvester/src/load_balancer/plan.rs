//! Decides what a Service needs, from what was observed and with no I/O.
//!
//! A load balancer that has an address is deleted only with its Service. No failure, timeout or bad
//! annotation leads to that, because the address would be lost.

use std::sync::Arc;
use std::time::Duration;

use ccm_core::kube_vip::{self, HANDED_OVER};
use ccm_core::{
    Address, Assignment, Effect, Error, Fate, Keep, Link, Notice, Outcome, Result, Service,
};

use super::annotations::{ASSIGNED, INTERFACE, IPAM, NETWORK, POOL, PRIMARY, VIP, label};
use super::booking::{self, Clock, is_recorded};
use super::desired::{ADDRESS, Owner, check_fits, check_network, ipam_of, network_of, pool_of};
use super::observe::Observed;
use super::ownership::{address_of, assignment, bears_cluster_name, made_under};
use super::sharing;
use super::write::{self, Operation, Write};
use crate::api::Balancer;

pub type Plan = ccm_core::Plan<Operation>;

/// This is only a safety net, since the watches wake a waiting Service at once.
const CHECK_IN: Duration = Duration::from_secs(5);
const RESERVING: &str = "waiting for Harvester to reserve an address";

pub struct Planner<'a> {
    pub owner: Owner<'a>,
    pub observed: &'a Observed,
    pub assignment: &'a Assignment,
    /// Whether the Service names or keeps its address.
    pub is_named: bool,
    pub clock: Clock,
}

impl Planner<'_> {
    pub fn serve(&self, service: &Service) -> Result<Plan> {
        let plan = match (sharing::primary_of(service)?, self.assignment.chosen) {
            (Some(primary), _) => self.attach(service, &primary)?,
            (None, Some(chosen)) => self.keep_up(service, &self.observed.balancers[chosen].0),
            (None, None) => {
                let ipam = ipam_of(service)?;
                let (name, object) =
                    self.owner.new_object(service, ipam, self.assignment.mark.as_ref());
                if self.observed.balancers.iter().any(|(it, _)| it.meta.name == name) {
                    return Ok(self.give_way(service, &name));
                }
                let plan = self.begin(waiting(RESERVING)).refusing(self.refuse_name(ipam));
                plan.then([write::create(service, name, ipam, object)])
            }
        };
        Ok(plan.refusing(self.observed.unmapped.clone()))
    }

    /// Plans for a Service that goes or, with `None`, for an orphan.
    pub fn delete(&self, service: Option<&Service>) -> Result<Plan> {
        // Go leaves the address there, for kube-vip to announce again if the type ever changes back.
        // By then it may be another Service's.
        let letting_go = service.filter(|_| self.observed.lives_on).and_then(write::take_back);
        let (writes, wait) = self.release(service, &self.assignment.fates, "")?;
        Ok(Plan::new(wait.unwrap_or(Outcome::Removed)).then(letting_go).then(writes))
    }

    /// For a Service whose load balancer was handed over. Its UID allows no other name for a new one.
    fn give_way(&self, service: &Service, name: &str) -> Plan {
        let problem = format!("its load balancer {name} was handed over");
        let remedy = "hand the address back, or delete and create the Service";
        let plan = self.begin(HANDED_OVER).then(write::take_back(service));
        plan.then(write::clear_status(service)).refusing([Error::invalid(problem).remedy(remedy)])
    }

    /// Every plan first deletes the predecessors, since one may hold the pool's last address.
    fn begin(&self, outcome: Outcome) -> Plan {
        let why = ", left by an earlier Service of this name";
        let due = self.observed.predecessors.iter();
        let due = due.filter(|it| !it.is_going() && self.clock.may_delete(it));
        Plan::new(outcome).then(due.map(|it| write::delete(None, it, why)))
    }

    fn keep_up(&self, service: &Service, balancer: &Arc<Balancer>) -> Plan {
        if balancer.is_going() {
            return self.begin(waiting("waiting for Harvester to delete the old load balancer"));
        }
        let (ip, config) = (&balancer.allocated_ip, self.owner.config);
        let misfit = check_fits(balancer, service).err();
        let is_outdated = ip.is_empty()
            && made_under(balancer, service, config).is_some()
            && (!bears_cluster_name(balancer, config)
                || (balancer.ipam == "pool"
                    && pool_of(&balancer.meta) != pool_of(&service.metadata))
                || (misfit.is_some() && ipam_of(service).is_ok()));
        let plan = if is_outdated {
            // It has no address to lose, and its cluster name, network or pool may be why it gets none.
            let why = ", which has no address and was made for other settings";
            let deletion =
                self.clock.may_delete(balancer).then(|| write::delete(None, balancer, why));
            return self.begin(waiting("waiting to replace the load balancer")).then(deletion);
        } else if let Some(refusal) = booking::refusal(balancer) {
            // A new --management-network may be just what lets Harvester find a pool.
            let plan = self.begin(HANDED_OVER).then(self.correct(service, balancer));
            plan.refusing([refusal])
        } else if ip.is_empty() {
            // A write of ours could make Harvester lose the status that records its booking.
            self.begin(waiting(RESERVING))
        } else {
            let update = self.correct(service, balancer).filter(|_| is_recorded(balancer));
            let edit = self.announce(service, balancer, misfit.is_none());
            let warning = edit.as_ref().and_then(|_| self.warn_of_move(service, ip));
            // The mark for a Service that arrives at a named address can differ from the one that it
            // would get once it is there, so the mark is written first.
            let is_own = self.observed.balancers.iter().any(|(_, it)| it.link == Link::Own);
            let writes = if is_own { [edit, update] } else { [update, edit] };
            // The Service must not be Ready at an address that it is leaving.
            let is_leaving = ip != kube_vip::DHCP
                && self.assignment.taken_ports.is_empty()
                && address_of(service).is_some_and(|shown| shown != ip);
            let outcome = match is_leaving {
                true => waiting(format!("waiting for kube-vip to announce {ip}")),
                false => HANDED_OVER,
            };
            self.begin(outcome)
                .with_notices(ignored_addresses(service, ip).into_iter().chain(warning))
                .with_notices(ignored_pool(service, balancer))
                .then(writes.into_iter().flatten())
        };
        plan.refusing(misfit).refusing(self.refuse_name(balancer.ipam))
    }

    /// Tells kube-vip the load balancer's address and, if the network `fits`, its interface.
    fn announce(&self, service: &Service, balancer: &Balancer, fits: bool) -> Option<Write> {
        let (ip, taken) = (&balancer.allocated_ip, &self.assignment.taken_ports);
        let mut annotations = vec![(VIP.name(), Some(ip.clone())), kube_vip::refused_ports(taken)];
        // A takeover writes this record only on the Services that cannot do without it.
        let is_due = self.assignment.mark.is_some()
            || kube_vip::told(service) != Some(ip)
            || (self.observed.needs_record && address_of(service).is_none());
        if is_due && taken.is_empty() {
            annotations.push((ASSIGNED.name(), Some(assignment(service, balancer))));
        }
        let interface = self.observed.interface.clone().filter(|_| fits);
        annotations.extend(interface.map(|name| (INTERFACE.name(), Some(name))));
        // It has stopped sharing an address, goes back to its own after someone edited the annotation,
        // or is new and at the address that kube-vip found in its spec.
        let is_asked = sharing::attached_to(service).is_some()
            || balancer.address == balancer.allocated_ip
            || (kube_vip::told(service).is_none()
                && address_of(service) == Some(&service.spec.load_balancer_ip));
        let of_move = if is_asked { Effect::Moves } else { Effect::Acquires };
        // kube-vip announces all of a Service's ports or none.
        write::edit(service, annotations, Some(String::new()), of_move)
            .filter(|edit| edit.effect == Effect::Other || taken.is_empty())
    }

    /// kube-vip writes the status, so the core cannot tell that the Service leaves another's address.
    fn warn_of_move(&self, service: &Service, new: &str) -> Option<Notice> {
        let old = address_of(service).filter(|old| *old != new)?;
        self.observed.balancers.iter().find(|(_, it)| it.is_anothers && it.ip == old)?;
        let message =
            format!("The address changes from {old}, which is another Service's, to {new}");
        Some(Notice::warning("AddressChanged", message))
    }

    fn correct(&self, service: &Service, balancer: &Arc<Balancer>) -> Option<Write> {
        let mark = self.assignment.mark.as_ref().filter(|_| balancer.ipam != "dhcp");
        let (object, edits) = self.owner.correct(balancer, service, mark)?;
        // Copying a new address onto the load balancer ends every provisioning, and deserves no events
        // of its own. For a Service that the Go controller left, it is a repair that `plan` must show.
        let is_routine = kube_vip::reason(service).is_some()
            && matches!(edits[..], [(ADDRESS, _)] | [(ADDRESS, _), (label::CLUSTER_ID, _)]);
        let write = write::update(balancer, (object, edits));
        Some(if is_routine { Write::bookkeeping(write.operation) } else { write })
    }

    fn refuse_name(&self, ipam: &str) -> Option<Error> {
        let problem = "an address from DHCP can be neither named nor kept, since its lease goes with the Service";
        (self.is_named && ipam == "dhcp")
            .then(|| Error::invalid(problem).remedy("remove that annotation, or use an IP pool"))
    }

    /// Plans for a secondary. `key` is its primary's.
    fn attach(&self, service: &Service, key: &str) -> Result<Plan> {
        let primary = self.observed.primary.as_ref().ok_or_else(|| {
            Error::invalid(format!("the primary Service {key:.130} does not exist"))
                .remedy(format!("create it, or correct the annotation {}", PRIMARY.name()))
        })?;
        sharing::check_can_lend(&primary.service)?;
        let label = sharing::label_for(key)?;
        if self.is_named {
            return Err(Error::invalid("a secondary has no address of its own to name or keep")
                .remedy(format!("annotate the primary, or remove {}", PRIMARY.name())));
        }
        if let Some(balancer) =
            primary.balancer.as_ref().filter(|_| !network_of(service).is_empty())
        {
            check_network(balancer, network_of(service))?;
        }
        let Some(address) = address_of(&primary.service) else {
            let why = format!("waiting for the primary Service {key} to get its address");
            return Ok(self.begin(waiting(why)));
        };
        let mut annotations = vec![
            (VIP.name(), Some(address.to_owned())),
            (INTERFACE.name(), None),
            (IPAM.name(), None),
            (ASSIGNED.name(), None),
            kube_vip::refused_ports(&self.assignment.taken_ports),
        ];
        let network = Some(network_of(&primary.service)).filter(|network| !network.is_empty());
        annotations.extend(network.map(|network| (NETWORK.name(), Some(network.to_owned()))));
        let mut edit = write::edit(service, annotations, Some(label), Effect::Moves);
        if let Some(edit) = edit.as_mut().filter(|_| !sharing::is_attached(service, key)) {
            // The label gives the Service its ports, even if it was copied with the address.
            edit.effect = Effect::Moves;
        }
        let fates =
            Vec::from_iter(self.observed.balancers.iter().map(|(_, it)| fate_of_former(it)));
        let why = ", since the Service now shares an address";
        let (writes, wait) = self.release(Some(service), &fates, why)?;
        // The Service lets go of its old address before anyone else can be given it.
        let plan = self.begin(wait.unwrap_or(HANDED_OVER)).then(edit).then(writes);
        Ok(plan.holding(format!("primary {key}")))
    }

    /// Gives each load balancer its fate. One that may be booking an address is awaited while
    /// Harvester works on it, and then left for the collector with this cluster's ID.
    fn release(
        &self,
        service: Option<&Service>,
        fates: &[Fate],
        why: &str,
    ) -> Result<(Vec<Write>, Option<Outcome>)> {
        let mut writes = Vec::new();
        for ((balancer, address), fate) in self.observed.balancers.iter().zip(fates) {
            let mark = match fate {
                _ if balancer.is_going() => continue,
                Fate::Stays(mark) => mark.as_ref().filter(|_| balancer.ipam != "dhcp"),
                Fate::Released => None,
                _ => continue,
            };
            sharing::check_unshared(&self.observed.secondaries)?;
            if mark.is_none() && self.clock.may_delete(balancer) {
                writes.push(write::delete(service, balancer, why));
            } else if mark.is_some() && mark == address.mark.as_ref() {
                continue;
            } else if is_recorded(balancer) || self.clock.is_idle(balancer) {
                let left = self.owner.leave(balancer, mark);
                writes.extend(left.map(|(object, edits)| match mark {
                    Some(mark) => write::name(balancer, object, mark),
                    None => write::update(balancer, (object, edits)),
                }));
            } else {
                let why = "waiting for Harvester to record the address, so that it is released";
                return Ok((Vec::new(), Some(waiting(why))));
            }
        }
        Ok((writes, None))
    }
}

/// What becomes of an address that a Service had before it became a secondary.
fn fate_of_former(address: &Address) -> Fate {
    match &address.mark {
        Some(mark) if mark.keep != Keep::No || !address.neighbours.is_empty() => {
            Fate::Stays(Some(mark.clone()))
        }
        Some(_) if address.link != Link::Own => Fate::Foreign,
        _ if address.is_anothers => Fate::Foreign,
        _ => Fate::Released,
    }
}

fn waiting(why: impl Into<String>) -> Outcome {
    Outcome::pending(CHECK_IN, why)
}

fn ignored_pool(service: &Service, balancer: &Balancer) -> Option<Notice> {
    let asked = pool_of(&service.metadata).filter(|asked| *asked != balancer.pool)?;
    let text = format!(
        "The Service keeps its address, though {} asks for pool {asked:.60}; to move it, delete and \
         create the Service",
        POOL.name()
    );
    Some(Notice::warning("AnnotationIgnored", text))
}

/// Harvester chooses every address itself. `given` is the one that it has chosen, if any.
pub fn ignored_addresses(service: &Service, given: &str) -> Vec<Notice> {
    let annotated = kube_vip::told(service).filter(|_| sharing::attached_to(service).is_none());
    let requests = [
        ("FieldIgnored", "spec.loadBalancerIP", service.spec.load_balancer_ip.as_str()),
        ("AnnotationIgnored", VIP.name(), annotated.unwrap_or_default()),
    ];
    let is_met =
        |asked: &str| asked.is_empty() || asked == given || address_of(service) == Some(asked);
    let notice = |(reason, place, asked): (&'static str, &str, &str)| {
        let text = format!(
            "{place} asks for {asked:.60}, but Harvester chooses the address from its IP pools; \
             to have one that lasts, set ccm.k8s.rs/keep-address"
        );
        Notice::warning(reason, text)
    };
    requests.into_iter().filter(|(.., asked)| !is_met(asked)).map(notice).collect()
}

#[cfg(test)]
mod tests;
