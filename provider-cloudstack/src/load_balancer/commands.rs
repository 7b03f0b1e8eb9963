//! The command behind each operation, and what its failure means.

use std::sync::atomic::{AtomicBool, Ordering};

use ccm_core::{Error, ErrorKind, Result, Service, excerpt};
use ipnet::IpNet;
use tokio::sync::Mutex;

use super::desired::PublicPort;
use super::extras::POLICY_NAME;
use super::firewall;
use super::marks::{self, Owner};
use super::names::BaseName;
use super::naming;
use super::observe::{Depth, Observer, TAGGING, acl_permission};
use super::operation::{NewRule, Operation, RuleRef, RuleUpdate};
use super::sources::{Sources, cidr_list};
use super::state::SyncStates;
use super::stickiness::Stickiness;
use crate::api::{
    self, AclItem, Address, Allocation, Api, FirewallRule, Internal, Network, Queued, Rule, Tag,
};
use crate::instances::Inventory;

pub struct Commands<'a> {
    pub observer: &'a Observer,
    pub inventory: &'a Inventory,
    pub states: &'a SyncStates,
    pub service: &'a Service,
    /// The server gives an ACL item the highest number plus one, which it reads without a lock.
    pub acl_numbering: &'a Mutex<()>,
    /// Set when the key is refused an extra, which the next plan has to take into account.
    pub has_skipped: AtomicBool,
}

/// The ids of what the earlier operations of a sequence have created.
#[derive(Default)]
pub struct Created {
    pub rule: String,
    pub temporary_rule: String,
}

impl Commands<'_> {
    pub fn api(&self) -> &Api {
        &self.observer.api
    }

    /// Starts an operation's job; `None` if it needs none. `address` is the id of the Service's address.
    pub async fn submit(
        &self,
        operation: &Operation,
        address: &str,
        created: &Created,
    ) -> Result<Option<Queued>> {
        match self.send(operation, address, created).await {
            Err(error) => self.tolerate(operation, error).await.map(|()| None),
            queued => queued,
        }
    }

    /// Takes a job's result. `Ok` if its sequence may go on.
    pub async fn finish(&self, operation: &Operation, result: Result<()>) -> Result<()> {
        self.states.of(self.service, |state| match (operation, &result, &mut state.acquired) {
            (Operation::Acquire(..), Err(_), Some(acquired)) => acquired.has_failed_job = true,
            (Operation::Release { address, .. }, Ok(()), acquired) => {
                drop(acquired.take_if(|it| it.id == address.id))
            }
            _ => {}
        });
        match result {
            Ok(()) => Ok(()),
            Err(error) => self.tolerate(operation, error).await,
        }
    }

    pub async fn associate(&self, network: &Network, ip: Option<&str>) -> Result<Queued> {
        let place =
            network.vpc.as_deref().map_or(("networkid", network.id.as_str()), |vpc| ("vpcid", vpc));
        let mut parameters = vec![place];
        parameters.extend(self.api().project().await?);
        parameters.extend(ip.map(|ip| ("ipaddress", ip)));
        self.api().create("associateIpAddress", &parameters).await
    }

    async fn send(
        &self,
        operation: &Operation,
        address: &str,
        created: &Created,
    ) -> Result<Option<Queued>> {
        let api = self.api();
        let id_of = |rule: &RuleRef| rule.id.as_deref().unwrap_or(&created.rule).to_owned();
        let on_rule = async |command, rule: &RuleRef, vms: Vec<&str>| {
            api.submit(command, &[("id", &id_of(rule)), ("virtualmachineids", &vms.join(","))])
                .await
        };
        let queued = match operation {
            Operation::Acquire(acquisition, network) => {
                self.associate(network, acquisition.ip()).await
            }
            Operation::Tag(address, tags) => send_tags(api, "createTags", address, tags).await,
            // The tag that was to replace these has been refused, so they have to stay.
            Operation::Untag(..) if !api.permissions.allow(TAGGING) => {
                self.has_skipped.store(true, Ordering::Relaxed);
                return Ok(None);
            }
            Operation::Untag(address, tags) => send_tags(api, "deleteTags", address, tags).await,
            Operation::Release { address, .. } => return self.release(address).await,
            Operation::CreateRule(rule) => create_rule(api, rule, address).await,
            Operation::UpdateRule(rule, update) => update_rule(api, &id_of(rule), update).await,
            Operation::DeleteRule { id, .. } => {
                api.submit("deleteLoadBalancerRule", &[("id", id)]).await
            }
            Operation::CreateInternal(rule, ip) => create_internal(api, rule, ip).await,
            Operation::DeleteInternal { id, .. } => {
                api.submit("deleteLoadBalancer", &[("id", id)]).await
            }
            Operation::Stick(rule, stickiness) => stick(api, &id_of(rule), stickiness).await,
            Operation::Unstick(_, id) => {
                api.submit("deleteLBStickinessPolicy", &[("id", id)]).await
            }
            Operation::Bind { rule, certificate, replaces } => {
                let id = id_of(rule);
                let mut parameters = vec![("lbruleid", id.as_str()), ("certid", certificate)];
                parameters.extend(replaces.then_some(("forced", "true")));
                api.submit("assignCertToLoadBalancer", &parameters).await
            }
            Operation::Assign(rule, vms) => {
                let ids = vms.iter().map(|vm| vm.id.as_str()).collect();
                on_rule("assignToLoadBalancerRule", rule, ids).await
            }
            Operation::Remove(rule, members) => {
                let ids = members.iter().map(|member| member.id.as_str()).collect();
                on_rule("removeFromLoadBalancerRule", rule, ids).await
            }
            Operation::OpenFirewall(port, ranges) | Operation::OpenTemporarily(port, ranges) => {
                open(api, "createFirewallRule", *port, ranges, &[("ipaddressid", address)]).await
            }
            Operation::CloseTemporary(_) => {
                api.submit("deleteFirewallRule", &[("id", &created.temporary_rule)]).await
            }
            Operation::CloseFirewall { id, .. } => {
                api.submit("deleteFirewallRule", &[("id", id)]).await
            }
            Operation::AddAclItem { list, network, port } => {
                let reason = BaseName::of(self.service).acl_reason();
                let rest = [
                    ("aclid", list.as_str()),
                    ("networkid", network),
                    ("reason", &reason),
                    ("action", "Allow"),
                    ("traffictype", "Ingress"),
                ];
                let _one_at_a_time = self.acl_numbering.lock().await;
                open(api, "createNetworkACL", *port, &Sources::everyone().ranges(), &rest).await
            }
            Operation::DeleteAclItem { id, .. } => {
                api.submit("deleteNetworkACL", &[("id", id)]).await
            }
            Operation::VerifyRule(rule, sources) => {
                return verify_rule(api, &id_of(rule), sources).await.map(|()| None);
            }
            Operation::VerifyFirewall(port, sources) => {
                return self.verify_firewall(address, *port, sources).await.map(|()| None);
            }
        };
        queued.map(Some)
    }

    /// A rule that admits too many is deleted at once, since the next plan may be minutes away.
    async fn verify_firewall(
        &self,
        address: &str,
        port: PublicPort,
        sources: &Sources,
    ) -> Result<()> {
        let stored = self.observer.list(&[("ipaddressid", address)], true).await?;
        let Some(wrong) =
            firewall::exactly_on(&stored, port).find(|rule| !sources.equals(&rule.cidrs))
        else {
            return Ok(());
        };
        self.api().submit("deleteFirewallRule", &[("id", &wrong.id)]).await?;
        Err(Error::transient(format!(
            "the firewall rule for {port} was stored with the CIDRs \"{}\" in place of {sources}, and is being deleted",
            excerpt(&wrong.cidrs)
        )))
    }

    /// Releasing takes every rule on the address with it, and the plan may be minutes old.
    async fn release(&self, allocation: &Allocation) -> Result<Option<Queued>> {
        let address: Address = self.api().require(&allocation.id).await?;
        // It may be our own release from before a crash. A second one could hit the next holder.
        if address.has_job() {
            return Err(Error::conflict("a job on it is still running"));
        }
        let base = BaseName::of(self.service);
        let is_shared = Owner::of(&address).is_some_and(|owner| owner.is_shared)
            || naming::marks_on(&address).next().is_some();
        let has_new_holder = address.allocation().as_ref() != Some(allocation)
            || (marks::is_anothers(&address, &base) && !is_shared);
        let frontend = self.observer.frontend(&base, address, &[], Depth::WithNeighbours);
        if has_new_holder || !frontend.await?.is_idle() {
            return Err(Error::conflict("it has come into use"));
        }
        self.api().submit("disassociateIpAddress", &[("id", &allocation.id)]).await.map(Some)
    }

    /// `Ok` if the sequence may go on in spite of the error.
    async fn tolerate(&self, operation: &Operation, error: Error) -> Result<()> {
        let (api, is_bad_parameter) = (self.api(), error.status() == Some(431));
        let says = |text: &str| error.to_string().contains(text);
        let skip = |extra: &str| {
            api.permissions.record_refusal(extra, &error);
            self.has_skipped.store(true, Ordering::Relaxed);
            true
        };
        // "Already gone" has the same code as many other refusals, so it is looked up.
        let is_done = match operation {
            Operation::DeleteRule { id, .. } if is_bad_parameter => {
                api.get::<Rule>(id, &[]).await?.is_none()
            }
            Operation::DeleteInternal { id, .. } if is_bad_parameter => {
                api.get::<Internal>(id, &[]).await?.is_none()
            }
            Operation::CloseFirewall { id, .. } if is_bad_parameter => {
                api.get::<FirewallRule>(id, &[]).await?.is_none()
            }
            Operation::DeleteAclItem { id, .. } if is_bad_parameter => {
                api.get::<AclItem>(id, &[]).await?.is_none()
            }
            Operation::Tag(..) | Operation::Untag(..) if api::is_forbidden(&error) => skip(TAGGING),
            // A tag that was sent before a restart, or by another Service, has landed since the plan.
            Operation::Tag(..) if says("already") => {
                return Err(error.with_kind(ErrorKind::Conflict));
            }
            Operation::Untag(address, tags) => {
                let address = api.get::<Address>(&address.id, &[]).await?;
                address
                    .filter(|it| it.allocated.is_some())
                    .is_none_or(|address| !tags.iter().any(|tag| address.tags.contains(tag)))
            }
            // An ACL does not filter load balancer traffic, so the port works without its item.
            Operation::AddAclItem { list, .. }
                if api::is_forbidden(&error) || (is_bad_parameter && says("Default ACL")) =>
            {
                skip(&acl_permission(list))
            }
            Operation::CreateRule(_) if says("provider cannot support this rule") => {
                let remedy =
                    "the virtual router balances neither UDP nor its statistics port, 8081";
                return Err(error.with_kind(ErrorKind::Invalid).remedy(remedy));
            }
            // One VM that was destroyed since the listing fails the whole call.
            Operation::Assign(..) => {
                self.inventory.invalidate();
                false
            }
            _ => false,
        };
        if is_done { Ok(()) } else { Err(error) }
    }
}

/// With their values, `deleteTags` spares tags that someone has replaced meanwhile.
async fn send_tags(
    api: &Api,
    command: &'static str,
    address: &Allocation,
    tags: &[Tag],
) -> Result<Queued> {
    let names: Vec<_> = (0..tags.len())
        .map(|index| (format!("tags[{index}].key"), format!("tags[{index}].value")))
        .collect();
    let mut parameters = vec![("resourcetype", "PublicIpAddress"), ("resourceids", &address.id)];
    for ((key, value), tag) in names.iter().zip(tags) {
        parameters.extend([(key.as_str(), tag.key.as_str()), (value.as_str(), tag.value.as_str())]);
    }
    api.submit(command, &parameters).await
}

async fn open(
    api: &Api,
    command: &'static str,
    port: PublicPort,
    ranges: &[IpNet],
    rest: &[(&str, &str)],
) -> Result<Queued> {
    let (number, cidrs) = (port.number.to_string(), cidr_list(ranges));
    let traffic = [
        ("protocol", port.transport.name()),
        ("startport", &number),
        ("endport", &number),
        ("cidrlist", &cidrs),
    ];
    api.create(command, &[&traffic, rest].concat()).await
}

async fn create_rule(api: &Api, rule: &NewRule, address: &str) -> Result<Queued> {
    let (public, private, cidrs) =
        (rule.public_port.to_string(), rule.private_port.to_string(), rule.sources.to_string());
    let mut parameters = vec![
        ("name", rule.name.as_str()),
        ("description", &rule.description),
        ("algorithm", rule.algorithm),
        ("protocol", rule.protocol),
        ("publicport", &public),
        ("privateport", &private),
        ("networkid", &rule.network),
        ("publicipid", address),
        // By default the server would open the port to everyone.
        ("openfirewall", "false"),
    ];
    // Before 4.18 the parameter is refused, whatever its value.
    parameters.extend((!rule.sources.is_everyone()).then_some(("cidrlist", cidrs.as_str())));
    api.create("createLoadBalancerRule", &parameters).await
}

async fn create_internal(api: &Api, rule: &NewRule, ip: &str) -> Result<Queued> {
    let (source, instance) = (rule.public_port.to_string(), rule.private_port.to_string());
    let mut parameters = vec![
        ("name", rule.name.as_str()),
        ("description", &rule.description),
        ("scheme", "Internal"),
        ("algorithm", rule.algorithm),
        ("sourceport", &source),
        ("instanceport", &instance),
        ("networkid", &rule.network),
        ("sourceipaddressnetworkid", &rule.network),
    ];
    parameters.extend((!ip.is_empty()).then_some(("sourceipaddress", ip)));
    api.create("createLoadBalancer", &parameters).await
}

async fn stick(
    api: &Api,
    rule: &str,
    Stickiness { method, parameters: own }: &Stickiness,
) -> Result<Queued> {
    let names = Vec::from_iter(
        (0..own.len())
            .map(|index| (format!("param[{index}].name"), format!("param[{index}].value"))),
    );
    let mut parameters = vec![("lbruleid", rule), ("name", POLICY_NAME), ("methodname", method)];
    for ((name, value), (key, text)) in names.iter().zip(own) {
        parameters.extend([(name.as_str(), key.as_str()), (value.as_str(), text.as_str())]);
    }
    api.submit("createLBStickinessPolicy", &parameters).await
}

async fn update_rule(api: &Api, id: &str, update: &RuleUpdate) -> Result<Queued> {
    let cidrs = update.sources.as_ref().map(Sources::to_string);
    let changed = [
        ("algorithm", update.algorithm),
        ("cidrlist", cidrs.as_deref()),
        ("description", update.description.as_deref()),
    ];
    let mut parameters = vec![("id", id)];
    parameters.extend(changed.into_iter().filter_map(|(name, value)| Some((name, value?))));
    parameters.extend(update.unchanged.iter().map(|(name, value)| (*name, value.as_str())));
    api.submit("updateLoadBalancerRule", &parameters).await
}

async fn verify_rule(api: &Api, id: &str, sources: &Sources) -> Result<()> {
    let Rule { name, cidrs, .. } = api.require(id).await?;
    if sources.equals(&cidrs) {
        return Ok(());
    }
    let problem = format!(
        "rule {name} was stored with the CIDRs \"{}\" in place of {sources}",
        excerpt(&cidrs)
    );
    Err(Error::transient(problem)
        .remedy("if the cloud-config sets a version, check that it is the server's"))
}
