//! The command behind each step, and what its failure means.

use ccm_core::{Error, ErrorKind, Result, Service, ServiceHandle};
use k8s_openapi::jiff::Timestamp;

use super::Balancers;
use super::annotations::{ACQUIRED, ACQUIRING_SINCE};
use super::names::{BaseName, OWNER_TAG};
use super::observe::Depth;
use super::sources::Sources;
use super::step::{Held, NewRule, RuleRef, Step, Wish};
use crate::api::{self, AclItem, Address, Api, FirewallRule, Network, Progress, Queued, Rule};

pub struct Commands<'a> {
    pub balancers: &'a Balancers,
    pub service: &'a Service,
}

impl Commands<'_> {
    fn api(&self) -> &Api {
        &self.balancers.observer.api
    }

    fn remember_acquired(&self, id: Option<&str>) {
        self.balancers.memories.of(self.service, |memory| memory.acquired = id.map(str::to_owned));
    }

    pub async fn progress(&self, job: &str) -> Result<Progress> {
        self.api().progress(job).await
    }

    /// Starts a step's job; `None` if the step turned out to need none. `address` is the Service's,
    /// and `new_rule` the id of the rule that the step's lane created.
    pub async fn submit(
        &self,
        step: &Step,
        address: &Held,
        new_rule: &str,
    ) -> Result<Option<Queued>> {
        match self.send(step, address, new_rule).await {
            Ok(queued) => Ok(Some(queued)),
            Err(error) => self.judge(step, error).await.map(|()| None),
        }
    }

    pub async fn job_failed(&self, step: &Step, error: Error) -> Result<()> {
        if let Step::Acquire { .. } = step {
            // The server has put the address back in the pool, where anyone may take it.
            self.remember_acquired(None);
        }
        self.judge(step, error).await
    }

    async fn send(&self, step: &Step, address: &Held, new_rule: &str) -> Result<Queued> {
        let api = self.api();
        let on_rule = async |command, rule: &RuleRef, vms: Vec<&str>| {
            let id = rule.id.as_deref().unwrap_or(new_rule);
            api.submit(command, &[("id", id), ("virtualmachineids", &vms.join(","))]).await
        };
        match step {
            Step::Acquire { wish, network } => associate(api, network, wish.ip()).await,
            Step::Tag { address, value } => {
                let tag = [&owner_tag(address)[..], &[("tags[0].value", value)]].concat();
                api.submit("createTags", &tag).await
            }
            Step::Untag(address) => api.submit("deleteTags", &owner_tag(address)).await,
            Step::Release(address) => self.release(address).await,
            Step::CreateRule(rule) => create_rule(api, rule, address).await,
            Step::UpdateRule { id, algorithm, sources, .. } => {
                let cidrs = sources.as_ref().map(Sources::to_string);
                let mut parameters = vec![("id", id.as_str()), ("algorithm", algorithm)];
                parameters.extend(cidrs.as_deref().map(|cidrs| ("cidrlist", cidrs)));
                api.submit("updateLoadBalancerRule", &parameters).await
            }
            Step::DeleteRule { id, .. } => {
                api.submit("deleteLoadBalancerRule", &[("id", id)]).await
            }
            Step::Assign(rule, vms) => {
                let ids = vms.iter().map(|vm| vm.id.as_str()).collect();
                on_rule("assignToLoadBalancerRule", rule, ids).await
            }
            Step::Remove(rule, members) => {
                let ids = members.iter().map(|member| member.id.as_str()).collect();
                on_rule("removeFromLoadBalancerRule", rule, ids).await
            }
            Step::OpenFirewall { transport, port, sources } => {
                let (port, cidrs) = (port.to_string(), sources.to_string());
                let parameters = [
                    ("ipaddressid", address.id.as_str()),
                    ("protocol", transport.name()),
                    ("startport", &port),
                    ("endport", &port),
                    ("cidrlist", &cidrs),
                ];
                api.submit("createFirewallRule", &parameters).await
            }
            Step::CloseFirewall { id, .. } => api.submit("deleteFirewallRule", &[("id", id)]).await,
            Step::AddAclItem { list, network, transport, port } => {
                let (port, reason) = (port.to_string(), BaseName::of(self.service).acl_reason());
                let place = [("aclid", list.as_str()), ("networkid", network), ("reason", &reason)];
                let traffic =
                    [("protocol", transport.name()), ("startport", &port), ("endport", &port)];
                let effect =
                    [("action", "Allow"), ("traffictype", "Ingress"), ("cidrlist", "0.0.0.0/0")];
                api.submit("createNetworkACL", &[place, traffic, effect].concat()).await
            }
            Step::DeleteAclItem { id, .. } => api.submit("deleteNetworkACL", &[("id", id)]).await,
        }
    }

    /// Releasing takes every rule on the address with it, and the plan may be minutes old.
    async fn release(&self, held: &Held) -> Result<Queued> {
        let address: Address = self.api().require(&held.id).await?;
        // It may be our own release from before a crash. A second one could hit the next owner.
        if address.job_status == Some(0) {
            return Err(Error::conflict("a job on it is still running"));
        }
        let is_anothers =
            address.tag(OWNER_TAG).is_some_and(|tag| tag != BaseName::of(self.service).as_str());
        let site = self.balancers.observer.site(self.service, address, &[], Depth::WithNeighbours);
        if is_anothers || !site.await?.is_idle() {
            return Err(Error::conflict("it has come into use"));
        }
        self.remember_acquired(None);
        self.api().submit("disassociateIpAddress", &[("id", &held.id)]).await
    }

    /// `Ok` if the lane may go on in spite of the error.
    async fn judge(&self, step: &Step, error: Error) -> Result<()> {
        let (api, is_bad_parameter) = (self.api(), error.status() == Some(431));
        // "Already gone" has the same code as many other refusals, so it is looked up.
        let is_done = match step {
            Step::DeleteRule { id, .. } if is_bad_parameter => {
                api.get::<Rule>(id, &[]).await?.is_none()
            }
            Step::CloseFirewall { id, .. } if is_bad_parameter => {
                api.get::<FirewallRule>(id, &[]).await?.is_none()
            }
            Step::DeleteAclItem { id, .. } if is_bad_parameter => {
                api.get::<AclItem>(id, &[]).await?.is_none()
            }
            // The Go controller sets no tags, so a role cut to its needs may not allow them.
            Step::Tag { .. } | Step::Untag(_) if error.kind() == ErrorKind::Denied => {
                tracing::warn!(%error, "going on without tags; after a crash an address may have to be released by hand");
                true
            }
            Step::CreateRule(_)
                if error.to_string().contains("provider cannot support this rule") =>
            {
                let remedy =
                    "the virtual router balances neither UDP nor its statistics port, 8081";
                return Err(error.with_kind(ErrorKind::Invalid).remedy(remedy));
            }
            // One VM that was destroyed since the listing fails the whole call.
            Step::Assign(..) => {
                self.balancers.inventory.invalidate();
                false
            }
            _ => false,
        };
        if is_done { Ok(()) } else { Err(error) }
    }

    /// Acquiring cannot be repeated safely, so the intent is written on the Service first.
    pub async fn acquire(
        &self,
        handle: &mut ServiceHandle,
        wish: &Wish,
        network: &Network,
    ) -> Result<Queued> {
        let now = format!("{:.0}", Timestamp::now());
        let mut intent = vec![(ACQUIRING_SINCE.name(), Some(now.as_str()))];
        intent
            .extend(matches!(wish, Wish::Requested(_)).then_some((ACQUIRED.name(), Some("true"))));
        handle.annotate(&intent).await?;

        let mut answer = associate(self.api(), network, wish.ip()).await;
        if matches!(wish, Wish::Former(_))
            && answer.as_ref().is_err_and(|error| matches!(error.status(), Some(431 | 531 | 533)))
        {
            answer = associate(self.api(), network, None).await;
        }
        match &answer {
            Ok(queued) => self.remember_acquired(Some(&queued.id)),
            Err(error) if api::is_refusal(error) => {
                intent.iter_mut().for_each(|(_, value)| *value = None);
                handle.annotate(&intent).await?;
            }
            Err(_) => {}
        }
        answer
    }
}

fn owner_tag(address: &Held) -> [(&str, &str); 3] {
    [("resourcetype", "PublicIpAddress"), ("resourceids", &address.id), ("tags[0].key", OWNER_TAG)]
}

async fn associate(api: &Api, network: &Network, ip: Option<&str>) -> Result<Queued> {
    let mut parameters = vec![
        network.vpc.as_deref().map_or(("networkid", network.id.as_str()), |vpc| ("vpcid", vpc)),
    ];
    parameters.extend(api.project().await?);
    parameters.extend(ip.map(|ip| ("ipaddress", ip)));
    api.create("associateIpAddress", &parameters).await
}

async fn create_rule(api: &Api, rule: &NewRule, address: &Held) -> Result<Queued> {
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
        ("publicipid", &address.id),
        // By default the server would open the port to everyone.
        ("openfirewall", "false"),
    ];
    // Before 4.18 the parameter is refused, whatever its value.
    parameters.extend((!rule.sources.is_everyone()).then_some(("cidrlist", cidrs.as_str())));
    api.create("createLoadBalancerRule", &parameters).await
}
