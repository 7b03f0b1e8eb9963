//! Finds a Service's public address: by its rules, its request, its tag, its status, or the note
//! that was written before it was acquired. A new one is acquired only when all of them fail.

use std::net::Ipv4Addr;

use ccm_core::{Error, Result, Service};
use k8s_openapi::jiff::Timestamp;

use super::annotations::{ACQUIRED, ACQUIRING_SINCE};
use super::desired::Desired;
use super::memory::Recall;
use super::names::{BaseName, OWNER_TAG};
use super::observe::{Depth, Observer, Site};
use super::ownership::{Evidence, Fit, Ownership};
use super::step::Wish;
use crate::api::{Address, Network, Rule};

/// The address to serve on.
#[derive(Debug)]
pub enum Target {
    Held(Box<Site>, Ownership),
    /// It fits a request whose answer was lost, and has yet to be claimed.
    Recovered(Box<Site>),
    Missing(Wish),
}

impl Target {
    pub fn site(&self) -> Option<&Site> {
        match self {
            Self::Held(site, _) | Self::Recovered(site) => Some(site),
            Self::Missing(_) => None,
        }
    }
}

pub struct Search<'a> {
    observer: &'a Observer,
    service: &'a Service,
    base: BaseName,
    recall: Recall,
    rules: Vec<Rule>,
    /// Addresses that a lost request may have acquired, and that are not going to be used.
    pub suspects: Vec<String>,
}

impl<'a> Search<'a> {
    pub async fn start(
        observer: &'a Observer,
        service: &'a Service,
        recall: Recall,
    ) -> Result<Self> {
        let base = BaseName::of(service);
        let rules = observer.own_rules(&base).await?;
        Ok(Self { observer, service, base, recall, rules, suspects: Vec::new() })
    }

    pub async fn target(&mut self, desired: &Desired, network: &Network) -> Result<Target> {
        let on = |ip: Option<&str>| self.rules.iter().find(|rule| Some(rule.ip.as_str()) == ip);
        if let Some(rule) =
            on(self.former_ip()).or(on(desired.requested.as_deref())).or(self.rules.first())
        {
            return self.held(self.observer.api.require(&rule.address).await?, desired).await;
        }
        if let Some(ip) = &desired.requested {
            self.note_suspects().await?;
            return match self.by_ip(ip).await? {
                Some(address) if address.allocated.is_some() => self.held(address, desired).await,
                Some(_) => Ok(Target::Missing(Wish::Requested(ip.clone()))),
                None => Err(Error::invalid(format!(
                    "spec.loadBalancerIP {ip} is neither free nor held by this account or project"
                ))),
            };
        }
        let mut marked = self.marked().await?;
        marked.sort_by_key(|address| Some(address.ip.as_str()) != self.former_ip());
        if let Some(address) = marked.into_iter().next() {
            return self.held(address, desired).await;
        }
        let wish = match self.former().await? {
            Some(address) if address.allocated.is_none() => Wish::Former(address.ip),
            Some(address) if address.network.as_ref().is_none_or(|id| *id == network.id) => {
                return self.held(address, desired).await;
            }
            _ => Wish::Any,
        };

        let filter = network
            .vpc
            .as_deref()
            .map_or(("associatednetworkid", network.id.as_str()), |vpc| ("vpcid", vpc));
        let mut lost = self.lost(&[filter]).await?;
        if lost.first().is_some_and(|(fit, _)| *fit == Fit::Likely) {
            return Ok(Target::Recovered(Box::new(lost.swap_remove(0).1)));
        }
        self.suspects = lost.into_iter().map(|(_, site)| site.address.ip).collect();
        Ok(Target::Missing(wish))
    }

    /// The addresses, other than `kept`, that carry a rule of the Service.
    pub async fn strays(&self, kept: Option<&Site>) -> Result<Vec<Site>> {
        let mut sites = Vec::new();
        for address in self.with_rules(kept.map(|site| &site.address)).await? {
            sites.push(
                self.observer.site(self.service, address, &self.rules, Depth::OwnRules).await?,
            );
        }
        Ok(sites)
    }

    /// Every address that has something to do with the Service, for its deletion.
    pub async fn all(&mut self) -> Result<Vec<(Site, Ownership)>> {
        let mut addresses = self.with_rules(None).await?;
        addresses.extend(self.marked().await?);
        if addresses.is_empty() {
            addresses.extend(self.former().await?);
        }
        if addresses.is_empty() && self.asked_at().is_some() {
            self.note_suspects().await?;
            if let Ok(ip) = self.service.spec.load_balancer_ip.parse::<Ipv4Addr>() {
                addresses.extend(self.by_ip(&ip.to_string()).await?);
            }
        }
        addresses.retain(|address| address.allocated.is_some() && address.state != "Releasing");
        addresses.sort_by(|a, b| a.id.cmp(&b.id));
        addresses.dedup_by(|a, b| a.id == b.id);
        let mut sites = Vec::new();
        for address in addresses {
            let site = self
                .observer
                .site(self.service, address, &self.rules, Depth::WithNeighbours)
                .await?;
            let ownership = self.ownership(&site);
            sites.push((site, ownership));
        }
        Ok(sites)
    }

    async fn held(&self, address: Address, desired: &Desired) -> Result<Target> {
        if address.state == "Releasing" {
            return Err(Error::transient(format!("address {} is being released", address.ip)));
        }
        let is_served = |port: &u16| {
            self.rules.iter().any(|rule| rule.address == address.id && rule.public_port == *port)
        };
        let depth = if desired.ports.keys().all(is_served) {
            Depth::OwnRules
        } else {
            Depth::WithNeighbours
        };
        let site = self.observer.site(self.service, address, &self.rules, depth).await?;
        let ownership = self.ownership(&site);
        Ok(Target::Held(Box::new(site), ownership))
    }

    fn ownership(&self, Site { address, rules, .. }: &Site) -> Ownership {
        let is_acquired_here = self.recall.acquired.as_ref() == Some(&address.id);
        let evidence =
            Evidence { rules, is_acquired_here, is_former: self.former_ip() == Some(&address.ip) };
        match Ownership::of(address, self.service, evidence) {
            // A Service has one address; of several with untagged rules, nothing tells which it is.
            Ownership::Ours
                if address.tag(OWNER_TAG).is_none()
                    && !evidence.is_former
                    && self.has_rules_beside(address) =>
            {
                Ownership::Unproven
            }
            ownership => ownership,
        }
    }

    fn has_rules_beside(&self, address: &Address) -> bool {
        self.rules.iter().any(|rule| rule.address != address.id)
    }

    async fn with_rules(&self, except: Option<&Address>) -> Result<Vec<Address>> {
        let mut addresses: Vec<Address> = Vec::new();
        for rule in &self.rules {
            if addresses.iter().chain(except).all(|address| address.id != rule.address) {
                addresses.push(self.observer.api.require(&rule.address).await?);
            }
        }
        Ok(addresses)
    }

    /// Those with the Service's tag, and one that this process acquired but could not tag.
    async fn marked(&self) -> Result<Vec<Address>> {
        let filter = [("tags[0].key", OWNER_TAG), ("tags[0].value", self.base.as_str())];
        let mut addresses: Vec<Address> =
            self.observer.list(&filter, self.asked_at().is_some()).await?;
        addresses.retain(|address| address.tag(OWNER_TAG) == Some(self.base.as_str()));
        if let Some(id) = self.recall.acquired.as_ref().filter(|_| addresses.is_empty()) {
            let acquired = self.observer.api.get::<Address>(id, &[]).await?;
            addresses.extend(
                acquired
                    .filter(|address| address.allocated.is_some() && !self.is_anothers(address)),
            );
        }
        Ok(addresses)
    }

    /// The address that the Service had last, free or not, unless another Service has it now.
    async fn former(&self) -> Result<Option<Address>> {
        let Some(ip) = self.former_ip() else { return Ok(None) };
        Ok(self.by_ip(ip).await?.filter(|address| !self.is_anothers(address)))
    }

    /// Unused addresses that appeared when the Service last asked for one, the likeliest first.
    async fn lost(&self, filters: &[(&str, &str)]) -> Result<Vec<(Fit, Site)>> {
        let Some(asked_at) = self.asked_at() else { return Ok(Vec::new()) };
        let (claim, mut found) = (self.base.unproven_tag(), Vec::new());
        for address in self.observer.list::<Address>(filters, true).await? {
            let is_claimed = address.tag(OWNER_TAG) == Some(&claim);
            let fit = if is_claimed { Some(Fit::Likely) } else { Fit::of(&address, asked_at) };
            let Some(fit) = fit.filter(|_| !self.is_anothers(&address)) else { continue };
            let site =
                self.observer.site(self.service, address, &[], Depth::WithNeighbours).await?;
            if is_claimed || site.is_idle() {
                found.push((fit, site));
            }
        }
        let distance =
            |address: &Address| address.allocated_at().map(|at| at.duration_since(asked_at).abs());
        found.sort_by_key(|(fit, site)| {
            (*fit, site.address.tags.is_empty(), distance(&site.address))
        });
        Ok(found)
    }

    /// A request for one particular address leaves no doubt about what it acquired.
    async fn note_suspects(&mut self) -> Result<()> {
        if ACQUIRED.get(&self.service.metadata).is_none() {
            self.suspects =
                self.lost(&[]).await?.into_iter().map(|(_, site)| site.address.ip).collect();
        }
        Ok(())
    }

    async fn by_ip(&self, ip: &str) -> Result<Option<Address>> {
        let mut found: Vec<Address> =
            self.observer.api.list(&[("ipaddress", ip), ("allocatedonly", "false")]).await?;
        found.retain(|address| address.ip == ip);
        match found.len() {
            0 | 1 => Ok(found.pop()),
            count => Err(Error::invalid(format!(
                "CloudStack lists the address {ip} {count} times; choose one that is unique"
            ))),
        }
    }

    fn is_anothers(&self, address: &Address) -> bool {
        match address.tag(OWNER_TAG) {
            Some(tag) => !tag.starts_with(self.base.as_str()),
            None => self.recall.acquired_by_others.contains(&address.id),
        }
    }

    fn former_ip(&self) -> Option<&str> {
        self.recall.last_ip.as_deref().or_else(|| self.service.ingress().first()?.ip.as_deref())
    }

    fn asked_at(&self) -> Option<Timestamp> {
        ACQUIRING_SINCE.get(&self.service.metadata)?.parse().ok()
    }
}
