//! Finds a Service's public address: by its rules, its request, its tag, its status, its name, or
//! the annotation that was written before it was acquired. A new one is acquired only when all of
//! them fail.
//!
//! Only an address in state `Allocated` takes rules. One that a job is moving is waited for, and one
//! that no job will ever move is given up.

use ccm_core::{Error, Goal, Result};

use super::reader::{Depth, Frontend};
use super::search::{Found, Held, Search};
use crate::api::{Address, AddressState, Network};
use crate::load_balancer::desired::{PublicPort, Settings};
use crate::load_balancer::marks::address_name;

/// Which address to acquire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Acquisition {
    Any,
    /// The free one in `spec.loadBalancerIP`.
    Requested(String),
    /// The one that the Service had until someone released it.
    Former(String),
    /// One that the account has set aside. A release would lose it, so it never becomes the Service's.
    Reserved(String),
}

impl Acquisition {
    pub fn ip(&self) -> Option<&str> {
        match self {
            Self::Any => None,
            Self::Requested(ip) | Self::Former(ip) | Self::Reserved(ip) => Some(ip),
        }
    }

    pub fn is_reserved(&self) -> bool {
        matches!(self, Self::Reserved(_))
    }
}

/// The address to serve on.
#[derive(Debug)]
pub enum Target {
    Held(Box<Held>),
    Missing(Acquisition),
}

impl Target {
    pub fn held(&self) -> Option<&Held> {
        match self {
            Self::Held(held) => Some(held),
            Self::Missing(_) => None,
        }
    }

    /// Empty if any address will do.
    pub fn ip(&self) -> &str {
        match self {
            Self::Held(held) => &held.frontend.address.ip,
            Self::Missing(acquisition) => acquisition.ip().unwrap_or_default(),
        }
    }
}

impl Search<'_> {
    pub async fn target(
        &mut self,
        settings: &Settings,
        network: &Network,
    ) -> Result<Found<Target>> {
        if let Some(rule) = self.served_rule() {
            let listed =
                self.listing.as_ref().and_then(|it| it.frontend(&rule.address, &self.rules));
            return match listed {
                Some(frontend) => self.serve_on(frontend).await,
                None => self.held(self.reader.api.require(&rule.address).await?, settings).await,
            };
        }
        if let Some(ip) = &settings.requested {
            return self.requested(ip, settings).await;
        }
        let mut marked = self.marked().await?;
        marked.retain(|address| self.is_certain(address) || !address.is_outside(network));
        // An owner's tag can stay on an address that is handed over.
        marked.retain(|address| !self.has_foreign_name(address));
        if let Some(address) = marked.into_iter().min_by_key(|address| !self.is_former(address)) {
            return self.held(address, settings).await;
        }
        let acquisition = match self.former().await? {
            Some(it)
                if it.state == AddressState::Free
                    && self.facts.refused_ip.as_ref() != Some(&it.ip) =>
            {
                Acquisition::Former(it.ip)
            }
            Some(it) if it.state == AddressState::Reserved => Acquisition::Reserved(it.ip),
            Some(it) if self.is_busy(&it) || (it.is_usable() && !it.is_outside(network)) => {
                return self.held(it, settings).await;
            }
            _ => Acquisition::Any,
        };
        if let Some(address) = self.find_named(None).await? {
            self.find_suspects().await?;
            self.suspects.retain(|suspect| *suspect != address.ip);
            return self.held(address, settings).await;
        }
        Ok(self.recover(network).await?.map_or(Ok(Target::Missing(acquisition)), Err))
    }

    /// The addresses, other than `kept`, that carry a rule of the Service.
    pub async fn strays(&self, kept: Option<&Address>) -> Result<Vec<Frontend>> {
        let mut frontends = Vec::new();
        for address in self.with_rules(kept).await? {
            frontends.push(self.frontend(address, Depth::OwnRules).await?);
        }
        Ok(frontends)
    }

    /// Every address that concerns a deletion. `networks` are those of the Nodes, if any are known.
    pub async fn all(
        &mut self,
        networks: impl Future<Output = Result<Vec<Network>>>,
    ) -> Result<Found<Vec<Held>>> {
        let (mut addresses, mut marked) = (self.with_rules(None).await?, self.marked().await?);
        marked.retain(|address| addresses.iter().all(|known| known.id != address.id));
        if !marked.iter().all(|address| self.is_certain(address)) {
            let networks = networks.await?;
            let is_near = |address: &Address| {
                networks.is_empty() || networks.iter().any(|it| !address.is_outside(it))
            };
            marked.retain(|address| self.is_certain(address) || is_near(address));
        }
        addresses.extend(marked);
        let named = match self.request.goal {
            Goal::Discard(ccm_core::Orphan { named: Some((ip, _)), .. }) => self.by_ip(ip).await?,
            _ => self.find_named(addresses.first()).await?,
        };
        if addresses.is_empty() {
            if let Some(waiting) = self.let_request_settle() {
                return Ok(Err(waiting));
            }
            self.find_suspects().await?;
            if let Some(ip) = self.former_ip().or(self.requested_ip()) {
                // One with the Service's tag has been weighed above.
                let is_new = |it: &Address| {
                    !self.suspects.contains(&it.ip)
                        && (self.is_certain(it) || !self.has_own_tag(it))
                };
                addresses.extend(self.by_ip(ip).await?.filter(is_new));
            }
        }
        addresses.extend(named.filter(|named| addresses.iter().all(|known| known.id != named.id)));
        let mut found = Vec::new();
        for address in addresses.into_iter().filter(|address| address.allocated.is_some()) {
            let held = self.weigh(self.frontend(address, Depth::WithNeighbours).await?);
            let (address, may_release) = (&held.frontend.address, held.ownership.may_release());
            if address.is_usable() && !(address.has_job() && may_release) {
                found.push(held);
            } else if let Some(obstacle) = self.obstacle(&held).filter(|_| may_release) {
                return Ok(Err(obstacle));
            }
        }
        Ok(Ok(found))
    }

    async fn requested(&mut self, ip: &str, settings: &Settings) -> Result<Found<Target>> {
        self.find_suspects().await?;
        self.suspects.retain(|suspect| suspect != ip);
        let address = self.by_ip(ip).await?.ok_or_else(|| {
            Error::invalid(format!(
                "spec.loadBalancerIP {ip} is neither free nor held by this account or project"
            ))
        })?;
        let acquisition = match address.state {
            AddressState::Free => Acquisition::Requested(address.ip),
            AddressState::Reserved => Acquisition::Reserved(address.ip),
            _ => return self.held(address, settings).await,
        };
        self.find_named(None).await?;
        Ok(Ok(Target::Missing(acquisition)))
    }

    /// The address that the Service had last, free or not, unless it is someone else's now.
    async fn former(&mut self) -> Result<Option<Address>> {
        let Some(ip) = self.former_ip() else { return Ok(None) };
        let mut former = self.by_ip(ip).await?;
        let is_named = |it: &Address| address_name::marks_on(it).next().is_some();
        let may_return = |it: &Address| {
            address_name::marks_on(it).any(|mark| self.request.address.may_return_to(&mark))
        };
        let is_anothers = match &former {
            None => false,
            Some(it) if self.has_foreign_name(it) || self.is_anothers(it) => true,
            Some(it) if is_named(it) => !may_return(it),
            Some(it) if !it.is_usable() => false,
            // With no tag, only its rules show that another Service has it.
            Some(it) => {
                let frontend = self.frontend(it.clone(), Depth::WithNeighbours).await?;
                frontend.is_shared && frontend.rules.is_empty()
            }
        };
        if is_anothers {
            // One with a name of our namespace is found by that name, if the Service asks for it.
            self.foreign = former.take().filter(|it| self.has_foreign_name(it) || !may_return(it));
        }
        Ok(former)
    }

    async fn held(&mut self, address: Address, settings: &Settings) -> Result<Found<Target>> {
        let is_served = |port: &u16| {
            self.rules.iter().any(|rule| rule.address == address.id && rule.public_port == *port)
        };
        let replaced = self.request.goal.service().map(PublicPort::being_replaced);
        let is_complete =
            settings.ports.keys().all(is_served) && replaced.unwrap_or_default().is_empty();
        let depth = if is_complete { Depth::OwnRules } else { Depth::WithNeighbours };
        self.serve_on(self.frontend(address, depth).await?).await
    }

    async fn serve_on(&mut self, frontend: Frontend) -> Result<Found<Target>> {
        self.find_named(Some(&frontend.address)).await?;
        let held = self.weigh(frontend);
        let address @ Address { ip, state, .. } = &held.frontend.address;
        if address.is_usable() && !address.has_job() {
            return Ok(Ok(Target::Held(Box::new(held))));
        }
        let problem = format!("address {ip} is in state {state:?}, and no job is under way on it");
        let error = Error::transient(problem).remedy("release it, or choose another");
        self.obstacle(&held).map(Err).ok_or(error)
    }
}
