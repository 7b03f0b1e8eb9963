//! Plans the writes that serve a Service. Pure.
//!
//! An update replaces the whole load balancer. Under a refusal its body therefore keeps what is
//! refused as it is, and still follows the Nodes, closes ports and narrows ranges.

use std::sync::Arc;

use ccm_core::{
    Assignment, Desired, Effect, Error, Notice, Outcome, Plan, Request, Result, Write, excerpt,
};
use serde_json::Value;

use super::annotations::{EXTERNAL_ADDRESS, NAMED_ADDRESS, USE_HEALTH_CHECK};
use super::desired::Wanted;
use super::difference::{check_mutable, hold_openings, only_targets, sources, updated};
use super::labels::MADE_STATIC;
use super::observed::Observed;
use super::operation::{self, Operation};
use super::remote_write::{self, RemoteWrite};
use super::security_groups::{self, Port};
use super::{health_check, public_ip, status};
use crate::api::wire::LoadBalancer;
use crate::config::MAX_LABELS;

pub(super) struct Serving<'a> {
    pub request: &'a Request<'a>,
    pub desired: &'a Desired,
    pub observed: &'a Observed,
    pub assignment: &'a Assignment,
    pub remote_write: &'a Result<Option<RemoteWrite>>,
}

impl Serving<'_> {
    /// `chosen` is the address that the core has assigned, unless a new one is to be acquired.
    pub fn create(&self, wanted: Wanted, chosen: Option<&str>) -> Plan<Operation> {
        let Wanted { balancer: mut body, refusal, objection, mut notices, .. } = wanted;
        let (service, mark) = (&self.desired.service, self.assignment.mark.as_ref());
        let refusals = [refusal, objection, self.refuse_name(&body)];
        let mut writes = Vec::new();
        let effect = match chosen {
            None => Effect::Acquires,
            Some(address) if service.is_at(address) => Effect::Opens,
            Some(_) => Effect::Moves,
        };
        if let Some(address) = chosen {
            body.set_static(address);
            writes.extend(mark.and_then(|_| operation::annotate(service, &NAMED_ADDRESS, chosen)));
            if let Some((ip, mark)) = self.observed.public_ip(address).zip(mark)
                && public_ip::mark_on(ip).is_some_and(|old| old != *mark)
            {
                writes.push(operation::label_ip(ip, mark));
            }
            if let Err(error) = &self.observed.public_ips {
                let text = format!(
                    "cannot check that {address} belongs to no other namespace or cluster: {error}"
                );
                notices.push(Notice::warning("AddressNotChecked", text));
            }
        } else if let Some(mark) = mark {
            body.set_static("");
            writes.push(operation::create_ip(mark));
        }
        self.set_targets(&mut body);
        let assigns = self.observed.security_groups.are_to_be_assigned(&body);
        body.disable_target_security_group_assignment = Some(!assigns);
        let login = self.login(&mut body);
        let is_restricted = body.options.private_network_only
            || !body.options.access_control.allowed_source_ranges.is_empty();
        let needs_reading_back = is_restricted || (chosen.is_some() && mark.is_some());
        writes.extend(login.before);
        writes.push(operation::create(body, effect, needs_reading_back, self.request));
        Plan::new(status::applying())
            .then(writes.into_iter().chain(login.after))
            .refusing(refusals.into_iter().flatten())
            .with_notices(notices)
    }

    pub fn update(&self, wanted: Wanted, present: &LoadBalancer) -> Plan<Operation> {
        let Wanted {
            balancer: mut asked, refusal, restriction, insists_on_check, mut notices, ..
        } = wanted;
        let (service, address) = (&self.desired.service, &present.external_address);
        let mut refusals = Vec::from_iter(refusal.into_iter().chain(self.refuse_name(&asked)));
        if asked.options.ephemeral_address && self.is_to_be_static(present) {
            asked.set_static(address);
            // The name may be withdrawn before the address is labelled, and it must not leak then.
            if present.options.ephemeral_address && present.labels.len() < MAX_LABELS {
                asked.labels.insert(MADE_STATIC.to_owned(), "true".to_owned());
            }
        }
        refusals.extend(check_mutable(&asked, present).err());

        let mut body = updated(asked, present);
        if public_ip::is_requested(service, address) {
            body.labels.remove(MADE_STATIC);
        }
        let restriction = restriction.or(self.desired.unread_restriction.clone());
        let new = body.listeners.iter().filter(|it| !present.listens(it.port, it.is_udp()));
        let new_ports = Vec::from_iter(new.map(|it| it.port));
        if restriction.is_some() && hold_openings(&mut body, present) {
            refusals.extend(restriction.clone());
            refusals.extend(new_ports.into_iter().map(ccm_core::held_back));
        }
        self.set_targets(&mut body);
        let blocked = self.hold_blocked_checks(&mut body, present, insists_on_check);
        let awaits_groups = blocked.is_some() && self.observed.security_groups.has_failed;
        notices.extend(blocked);
        // STACKIT needs one listener at least, so the last ports are closed by emptying their pools.
        if body.listeners.is_empty() {
            body.listeners.clone_from(&present.listeners);
            body.target_pools.clone_from(&present.target_pools);
            body.target_pools.iter_mut().for_each(|pool| pool.targets = Arc::default());
        }

        // An address is not published while the load balancer admits others than it should.
        let outcome = status::outcome(present, service);
        let serving_at = match &outcome {
            Ok(Outcome::Ready(ingress))
                if restriction.is_none() && sources(&body) == sources(present) =>
            {
                ingress.clone()
            }
            _ => Vec::new(),
        };
        let login = self.login(&mut body);
        let updates = self.updates(body, present, &mut notices);
        let updates = updates.map_err(|refusal| refusals.push(refusal)).unwrap_or_default();
        let mut outages = Vec::from_iter(outcome.clone().err());
        let outcome = match updates.is_empty() {
            true => outcome.unwrap_or(Outcome::Ready(Vec::new())),
            false => status::applying(),
        };
        match self.observed.security_groups.check(present) {
            Ok(notice) => notices.extend(notice.or_else(|| self.doubt_security_groups(present))),
            Err(outage) => outages.push(outage),
        }
        let writes = login.before.into_iter().chain(updates).chain(login.after).collect();
        let (naming, unlisted) = self.name_address(present);
        Plan::new(outcome)
            .then_each([naming, writes])
            .refusing(refusals)
            .provisional(awaits_groups || unlisted.is_some())
            .with_notices(notices.into_iter().chain(unlisted))
            .with_outages(outages)
            .serving_at(serving_at)
    }

    /// This is said once, as the Service gets its address.
    fn doubt_security_groups(&self, present: &LoadBalancer) -> Option<Notice> {
        let is_arriving =
            self.desired.service.ingress().is_empty() && present.status == LoadBalancer::READY;
        let is_in_doubt = is_arriving && !self.observed.security_groups.admit_all(present);
        is_in_doubt.then(|| status::security_group_notice(present))
    }

    /// A new health check would take away every target whose security groups keep its port closed.
    /// So it waits until the port is known to be open, or someone insists and none shows it closed.
    fn hold_blocked_checks(
        &self,
        body: &mut LoadBalancer,
        present: &LoadBalancer,
        insists: bool,
    ) -> Option<Notice> {
        let (number, Observed { targets, security_groups: groups, .. }) =
            (health_check::new_port(body, present)?, self.observed);
        let port = Port { number, is_udp: false };
        let any = |verdict| targets.iter().any(|it| groups.admit(present, it.ip, port) == verdict);
        let why = if any(Some(false)) {
            let remedy = security_groups::remedy(present);
            format!("security groups keep it from port {number}/TCP; {remedy}")
        } else if any(None) && !insists {
            format!(
                "nothing shows that security groups let it reach port {number}/TCP; grant \
                 iaas.server.list and iaas.security-group.list or, if the port is open on every \
                 Node, set the annotation {} to \"true\"",
                USE_HEALTH_CHECK.name()
            )
        } else {
            return None;
        };
        for pool in &mut body.target_pools {
            let old = present.target_pools.iter().find(|it| it.name == pool.name);
            pool.active_health_check =
                old.map(|it| health_check::merge(&Value::Null, it)).unwrap_or_default();
        }
        let text = format!("the load balancer gets no health check, since {why}");
        Some(Notice::warning("HealthCheckBlocked", text))
    }

    /// Why the address cannot have the name that the Service asks for, or that it had.
    fn refuse_name(&self, asked: &LoadBalancer) -> Option<Error> {
        if self.request.address.name().is_some() && asked.options.private_network_only {
            let remedy = "remove that annotation, or the one that makes the Service internal";
            return Some(
                Error::invalid("STACKIT cannot name or keep a private address").remedy(remedy),
            );
        }
        // The Go controller needs no right to public IPs, so a 403 stops only what needs them.
        let error = self.observed.public_ips.as_ref().err()?;
        (!error.is_forbidden() || public_ip::are_needed(self.request)).then(|| error.clone())
    }

    /// Whether the address is to be static although the Service does not ask for it by number.
    fn is_to_be_static(&self, present: &LoadBalancer) -> bool {
        match self.observed.public_ips {
            _ if present.is_static() && present.labels.contains_key(MADE_STATIC) => true,
            Ok(_) => self.assignment.mark.is_some() && !present.external_address.is_empty(),
            Err(_) => present.is_static() && public_ip::are_needed(self.request),
        }
    }

    /// Also returns a notice if the listing of public IPs lacks the address.
    fn name_address(&self, present: &LoadBalancer) -> (Vec<Write<Operation>>, Option<Notice>) {
        let address = present.external_address.as_str();
        let is_nameable = !address.is_empty() && self.observed.public_ips.is_ok();
        let Some(mark) = self.assignment.mark.as_ref().filter(|_| is_nameable) else {
            return (Vec::new(), None);
        };
        let record = operation::annotate(&self.desired.service, &NAMED_ADDRESS, Some(address));
        let mut writes = Vec::from_iter(record);
        match self.observed.public_ip(address) {
            _ if !present.is_static() => {}
            Some(ip) if public_ip::mark_on(ip).as_ref() == Some(mark) => {}
            Some(ip) => writes.push(operation::label_ip(ip, mark)),
            None => return (writes, Some(status::unlisted_notice("AddressNameIgnored", address))),
        }
        (writes, None)
    }

    /// Where STACKIT accepts no update while the address is ephemeral, targets have a call of their
    /// own. Any other edit has to name the address, which makes it static.
    fn updates(
        &self,
        mut body: LoadBalancer,
        present: &LoadBalancer,
        notices: &mut Vec<Notice>,
    ) -> Result<Vec<Write<Operation>>> {
        let (address, annotation) = (&present.external_address, EXTERNAL_ADDRESS.name());
        let is_barred = self.observed.bars_ephemeral_updates && !address.is_empty();
        if !is_barred || !body.options.ephemeral_address {
            return Ok(Vec::from_iter(operation::update(body, present, self.request)));
        }
        let Some(pools) = only_targets(&body, present) else {
            body.set_static(address);
            body.labels.insert(MADE_STATIC.to_owned(), "true".to_owned());
            let text = format!(
                "STACKIT accepts no edit while the address {} is ephemeral, so it is made static. It \
                 is still released with the Service, unless you put it in the annotation {annotation}",
                excerpt(address)
            );
            notices.push(Notice::normal("AddressMadeStatic", text));
            return Ok(Vec::from_iter(operation::update(body, present, self.request)));
        };
        let writes =
            pools.into_iter().map(|pool| operation::update_pool(&self.observed.name, pool));
        let writes = Vec::from_iter(writes);
        // The cluster's ID alone is not worth a static address.
        if writes.is_empty() && operation::update(body, present, self.request).is_some() {
            return Err(Error::invalid("STACKIT accepts no label while the address is ephemeral")
                .remedy(format!(
                    "put the address in the annotation {annotation}, or drop --mark-existing"
                )));
        }
        Ok(writes)
    }

    /// Sets where the body ships its metrics. While the settings are wrong, that stays as it is.
    fn login(&self, body: &mut LoadBalancer) -> remote_write::Writes {
        match (self.remote_write, &self.observed.credentials) {
            (Ok(wanted), Ok(ours)) => {
                remote_write::plan(wanted.as_ref(), body, ours, &self.desired.service)
            }
            _ => remote_write::Writes::default(),
        }
    }

    fn set_targets(&self, body: &mut LoadBalancer) {
        let targets = Arc::new(self.observed.targets.clone());
        body.target_pools.iter_mut().for_each(|pool| pool.targets = targets.clone());
    }
}
