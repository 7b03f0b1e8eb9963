//! Executes one write, and says what its failure means.

use std::time::Duration;

use ccm_core::{AddressMark, Error, ErrorKind, Ingress, Link, Outcome, Result, Run, excerpt};

use super::operation::{Command, NEW_ADDRESS, Operation, Value};
use super::tags;
use crate::api::{
    self, AclItem, Address, AddressState, Allocation, Api, Cause, FirewallRule, Internal, Network,
    Rule, TAGGING,
};
use crate::instances::Inventory;
use crate::load_balancer::annotations::{ACQUIRED, ACQUIRING_SINCE};
use crate::load_balancer::desired::{PublicPort, Sources};
use crate::load_balancer::marks::{BaseName, Owner, address_name, owner};
use crate::load_balancer::observe::{Depth, Frontend, Memory, Reader};

const ACQUISITION_JOB: &str = "the job of the acquisition";
const NEW_IP: &str = "the IP of the address";
/// The server holds its lock only until it has responded to these, and not for their jobs.
const LOCKED_UNTIL_RESPONSE: [&str; 2] = ["createLoadBalancerRule", "createNetworkACL"];

pub struct Writer<'a> {
    pub api: &'a Api,
    pub reader: &'a Reader,
    pub inventory: &'a Inventory,
    pub memory: &'a Memory,
    pub run: &'a mut Run,
}

impl Writer<'_> {
    pub async fn execute(mut self, operation: Operation) -> Result<()> {
        match operation {
            Operation::Send(command) => self.send(&command).await,
            Operation::Acquire(base, address, link, network) => {
                self.acquire(&base, &address, link, &network).await
            }
            Operation::AwaitAcquisition => {
                let result = self.finish(&self.run.id(ACQUISITION_JOB)?).await.flatten();
                result.map_err(|error| error.context("cannot acquire a public address"))
            }
            Operation::Claim { base, cluster, mark } => self.claim(&base, cluster, mark).await,
            Operation::Release(base, allocation) => self.release(&base, &allocation).await,
            Operation::DropName { allocation, delete, restore } => {
                self.send(&delete).await?;
                let address: Address = self.api.require(&allocation.id).await?;
                let is_bare =
                    address.allocation() == Some(allocation) && !address_name::is_named(&address);
                if is_bare { self.send(&restore).await } else { Ok(()) }
            }
            Operation::VerifyRule(id, sources) => self.verify_rule(&id, &sources).await,
            Operation::VerifyFirewall(id, port, to) => self.verify_firewall(&id, port, &to).await,
            Operation::Annotate(edits) => {
                let edits = Vec::from_iter(edits.iter().map(|(key, it)| (*key, it.as_deref())));
                self.run.service()?.annotate(&edits).await
            }
            Operation::Publish(base, ingress) => self.publish(&base, ingress),
        }
    }

    /// The job's own result, unless it cannot be learnt.
    async fn finish(&self, job: &str) -> Result<Result<()>> {
        self.run.await_job(|| self.api.poll(job)).await
    }

    fn text(&self, value: &Value) -> Result<String> {
        match value {
            Value::Text(text) => Ok(text.clone()),
            Value::IdOf(key) => self.run.id(key),
            Value::Vms(vms) => Ok(Vec::from_iter(vms.iter().map(|vm| vm.id.as_str())).join(",")),
        }
    }

    async fn send(&mut self, command: &Command) -> Result<()> {
        // The tag that was to replace these has been refused, so they have to stay.
        if command.name == "deleteTags" && !self.api.permissions.allow(TAGGING) {
            self.plan_again();
            return Ok(());
        }
        let result = match self.submit(command).await {
            Ok(job) => self.finish(&job).await?,
            Err(error) => Err(error),
        };
        match result {
            Err(error) => self.tolerate(command, error).await,
            Ok(()) => Ok(()),
        }
    }

    /// Gives the id of the job.
    async fn submit(&mut self, Command { name, parameters, creates }: &Command) -> Result<String> {
        let texts =
            parameters.iter().map(|(_, value)| self.text(value)).collect::<Result<Vec<_>>>()?;
        let parameters =
            Vec::from_iter(parameters.iter().zip(&texts).map(|((key, _), text)| (&**key, &**text)));
        let queued = match creates {
            Some(_) => self.api.create(name, &parameters).await?,
            None => self.api.submit(name, &parameters).await?,
        };
        creates.iter().for_each(|key| self.run.set_id(key, &queued.id));
        if LOCKED_UNTIL_RESPONSE.contains(name) {
            self.run.unlock();
        }
        Ok(queued.job)
    }

    /// `Ok` if the sequence may go on in spite of the error.
    async fn tolerate(&self, command: &Command, error: Error) -> Result<()> {
        let (api, id, cause) = (self.api, command.text("id"), Cause::of(&error));
        let skip = |permission: &str| {
            api.permissions.record_refusal(permission, &error);
            self.plan_again();
            true
        };
        let is_done = match command.name {
            "deleteLoadBalancerRule" => api.is_gone::<Rule>(id, &error).await?,
            "deleteLoadBalancer" => api.is_gone::<Internal>(id, &error).await?,
            "deleteFirewallRule" => api.is_gone::<FirewallRule>(id, &error).await?,
            "deleteNetworkACL" => api.is_gone::<AclItem>(id, &error).await?,
            // For an internal rule the job does its work, and then fails for lack of a public address.
            "updateLoadBalancerRule" if error.status() == Some(530) => {
                let internal = api.list_if_allowed::<Internal>(&[("id", id)]).await?.pop();
                internal.is_some_and(|it| !Rule::from(it).is_unapplied())
            }
            "createTags" | "deleteTags" if api::is_forbidden(&error) => skip(TAGGING),
            // A tag that was sent before a restart, or by another Service, has landed since the plan.
            "createTags" if cause == Some(Cause::Exists) => {
                return Err(error.with_kind(ErrorKind::Conflict));
            }
            "deleteTags" => {
                let sent = || command.parameters.iter().map(|(_, value)| self.text(value));
                let is_sent = |text: &String| sent().any(|it| it.as_ref() == Ok(text));
                let address = api.get::<Address>(command.text("resourceids"), &[]).await?;
                let mut tags =
                    address.iter().filter(|it| it.allocated.is_some()).flat_map(|it| &it.tags);
                !tags.any(|tag| is_sent(&tag.key) && is_sent(&tag.value))
            }
            // An ACL does not filter load balancer traffic, so the port works without its item.
            "createNetworkACL" if api::is_forbidden(&error) || cause == Some(Cause::DefaultAcl) => {
                skip(&api::acl_permission(command.text("aclid")))
            }
            // One VM that was destroyed since the listing fails the whole call.
            "assignToLoadBalancerRule" => {
                self.inventory.invalidate();
                false
            }
            _ => false,
        };
        if is_done { Ok(()) } else { Err(error) }
    }

    /// The next plan leaves out what the key was refused, and tells the Service's owner.
    fn plan_again(&self) {
        let why = "The key was refused an optional command";
        self.run.report(Outcome::pending(Duration::ZERO, why));
    }

    /// Acquiring cannot be repeated safely, so the time is written on the Service first. It gives the
    /// job its ID, by which a later plan finds the address.
    async fn acquire(
        &mut self,
        base: &BaseName,
        Address { ip, state, .. }: &Address,
        link: Link,
        network: &Network,
    ) -> Result<()> {
        let now = ccm_core::now();
        let (time, job) = (now.to_string(), base.job_id(now));
        let since = (ACQUIRING_SINCE.name(), Some(time.as_str()));
        let mut intent = match state {
            AddressState::Reserved => vec![(ACQUIRED.name(), None)],
            _ if link == Link::Requested => vec![since, (ACQUIRED.name(), Some("true"))],
            _ => vec![since],
        };
        let place =
            network.vpc.as_deref().map_or(("networkid", network.id.as_str()), |vpc| ("vpcid", vpc));
        let mut parameters = vec![place, ("customjobid", &job)];
        parameters.extend(self.api.project().await?);
        parameters.extend((!ip.is_empty()).then_some(("ipaddress", ip.as_str())));
        self.run.service()?.annotate(&intent).await?;
        self.memory.of(base, |facts| (facts.acquired, facts.unanswered) = (None, None));

        let response = self.api.create("associateIpAddress", &parameters).await;
        self.run.unlock();
        if let Some(error) = response.as_ref().err().filter(|error| api::is_refusal(error)) {
            if *state == AddressState::Free && matches!(error.status(), Some(431 | 531 | 533)) {
                self.memory.of(base, |facts| facts.refused_ip = Some(ip.clone()));
            }
            intent.iter_mut().for_each(|(_, value)| *value = None);
            self.run.service()?.annotate(&intent).await?;
        }
        let queued = response?;
        self.run.set_id(NEW_ADDRESS, queued.id);
        self.run.set_id(ACQUISITION_JOB, queued.job);
        Ok(())
    }

    /// Only this read shows the time of the allocation, and the tags that an earlier holder left.
    async fn claim(
        &mut self,
        base: &BaseName,
        cluster: Option<String>,
        mark: Option<AddressMark>,
    ) -> Result<()> {
        let address =
            self.api.get::<Address>(&self.run.id(NEW_ADDRESS)?, &[]).await?.unwrap_or_default();
        // It is back in the pool if its job has failed already, and the job will say why.
        if address.allocated.is_none() {
            self.run.postpone(Duration::ZERO, "CloudStack does not list the new address");
            return Ok(());
        }
        if cluster.is_some() {
            self.memory.record_acquired(base, &address);
        }
        self.run.set_id(NEW_IP, &address.ip);
        let cluster = cluster.filter(|_| self.api.permissions.allow(TAGGING));
        let mut writes =
            cluster.map(|id| tags::set_owner(&address, Owner::new(base, &id))).unwrap_or_default();
        writes.extend(mark.iter().flat_map(|mark| tags::set_name(&address, mark)));
        for write in writes {
            if let Operation::Send(command) = write.operation {
                self.send(&command).await?;
            }
        }
        Ok(())
    }

    fn publish(&self, base: &BaseName, mut ingress: Ingress) -> Result<()> {
        let ip = self.run.id(NEW_IP)?;
        self.memory.record_served(base, &ip);
        ingress.ip = ingress.ip.and(Some(ip));
        self.run.report(Outcome::Ready(vec![ingress]));
        Ok(())
    }

    /// Releasing takes every rule on the address with it, and the plan may be minutes old.
    async fn release(&mut self, base: &BaseName, allocation: &Allocation) -> Result<()> {
        let address: Address = self.api.require(&allocation.id).await?;
        // It may be our own release from before a crash. A second one could hit the next holder.
        if address.has_job() {
            return Err(Error::conflict("a job on it is still running"));
        }
        let is_shared = Owner::of(&address).is_some_and(|owner| owner.is_shared)
            || address_name::is_named(&address);
        let has_new_holder = address.allocation().as_ref() != Some(allocation)
            || (owner::is_anothers(&address, base) && !is_shared);
        let frontend = self.reader.fill(Frontend::new(address, &[]), base, Depth::WithNeighbours);
        if has_new_holder || !frontend.await?.is_idle() {
            return Err(Error::conflict("it has come into use"));
        }
        self.send(&Command::new("disassociateIpAddress", &[("id", &allocation.id)])).await?;
        self.memory.of(base, |facts| facts.acquired.take_if(|it| it.id == allocation.id));
        // A later plan would otherwise wait for the address of the last request to be listed.
        let Ok(service) = self.run.service() else { return Ok(()) };
        service.annotate(&[(ACQUIRING_SINCE.name(), None)]).await
    }

    async fn verify_rule(&self, id: &Value, sources: &Sources) -> Result<()> {
        let Rule { name, cidrs, .. } = self.api.require(&self.text(id)?).await?;
        if sources.equals(&cidrs) {
            return Ok(());
        }
        let cidrs = excerpt(&cidrs);
        Err(Error::transient(format!(
            "rule {name} was stored with the CIDRs \"{cidrs}\" in place of {sources}"
        ))
        .remedy("if the cloud-config sets a version, check that it is the server's"))
    }

    /// A rule that admits too many is deleted at once, since the next plan may be minutes away.
    async fn verify_firewall(
        &mut self,
        address: &Value,
        port: PublicPort,
        sources: &Sources,
    ) -> Result<()> {
        let is_listed = |it: &[FirewallRule]| port.rules_in(it).next().is_some();
        let stored = self.reader.list(&[("ipaddressid", &self.text(address)?)], is_listed).await?;
        // A listing without the rule says nothing of whom it admits, so another plan has to look.
        if !is_listed(&stored) {
            let why = "CloudStack does not list the firewall rule";
            self.run.report(Outcome::pending(Duration::from_secs(3), why));
        }
        let Some(wrong) = port.rules_in(&stored).find(|rule| !sources.equals(&rule.cidrs)) else {
            return Ok(());
        };
        self.send(&Command::new("deleteFirewallRule", &[("id", &wrong.id)])).await?;
        Err(Error::transient(format!(
            "the firewall rule for {port} was stored with the CIDRs \"{}\" in place of {sources}, and has been deleted",
            excerpt(&wrong.cidrs)
        )))
    }
}
