//! Finds a Service's public address: by its rules, its request, its tag, the job that acquired it,
//! its status or its name. A new one is acquired only when all of them fail.
//!
//! Only an address in state `Allocated` takes rules. One that a job is moving is waited for, and one
//! that no job will ever move is given up.

use std::sync::Arc;

use ccm_core::{Error, Goal, Link, Result};

use super::ownership::Ownership;
use super::reader::{Depth, Frontend};
use super::search::{Found, Held, Obstacle, Search};
use crate::api::{Address, AddressState, Network};
use crate::load_balancer::desired::{PublicPort, Settings};
use crate::load_balancer::marks::address_name;

impl Search<'_> {
    /// The address to serve on.
    pub async fn target(&mut self, settings: &Settings, network: &Network) -> Result<Found<Held>> {
        if let Some(rule) = self.served_rule() {
            let listed = self.listing.as_ref().and_then(|it| it.addresses.get(&rule.address));
            let Some((address, firewall)) = listed.cloned() else {
                return self.held(self.reader.api.require(&rule.address).await?, settings).await;
            };
            return self
                .serve_on(Frontend { firewall, ..Frontend::new(address, &self.rules) })
                .await;
        }
        if let Some(address) = self.surplus().await? {
            return Ok(Err(Obstacle::Useless(Box::new(address))));
        }
        if let Some(ip) = &settings.requested {
            return self.requested(ip, settings).await;
        }
        let mut marked = self.marked().await?;
        marked.retain(|address| self.is_certain(address) || !address.is_outside(network));
        // An owner's tag can stay on an address that is handed over.
        marked.retain(|address| !self.has_foreign_name(address));
        // A restored Service may have acquired an address that it has since left to a name.
        marked.retain(|it| {
            self.has_own_tag(it) || !address_name::is_named(it) || self.may_return(it)
        });
        if let Some(address) = marked.into_iter().min_by_key(|address| !self.is_former(address)) {
            return self.held(address, settings).await;
        }
        let refused = self.facts.refused_ip.clone();
        let wanted = match self.former().await? {
            Some(it) if it.is_available() && refused.as_ref() != Some(&it.ip) => it,
            Some(it) if it.has_job() || (it.is_usable() && !it.is_outside(network)) => {
                return self.held(it, settings).await;
            }
            _ => Address::default(),
        };
        if let Some(address) = self.find_named(None).await? {
            return self.held(address, settings).await;
        }
        Ok(self.await_sharers()?.map_or(Ok(missing(wanted, Link::Remembered)), Err))
    }

    /// The addresses, other than `kept`, that carry a rule of the Service.
    pub async fn strays(&self, kept: &Address) -> Result<Vec<Frontend>> {
        let mut frontends = Vec::new();
        for address in self.with_rules(Some(kept)).await? {
            frontends.push(self.frontend(address, Depth::OwnRules).await?);
        }
        Ok(frontends)
    }

    /// Every address that concerns a deletion. `networks` are those of the Nodes, if any are known.
    pub async fn all(
        &mut self,
        networks: impl Future<Output = Result<Vec<Arc<Network>>>>,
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
        if let Some(ip) = self.former_ip().or(self.requested_ip()).filter(|_| addresses.is_empty())
        {
            // One with the Service's tag has been weighed above.
            let is_new = |it: &Address| self.is_certain(it) || !self.has_own_tag(it);
            addresses.extend(self.by_ip(ip).await?.filter(is_new));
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

    async fn requested(&mut self, ip: &str, settings: &Settings) -> Result<Found<Held>> {
        let address = self.by_ip(ip).await?.ok_or_else(|| {
            Error::invalid(format!(
                "spec.loadBalancerIP {ip} is neither free nor held by this account or project"
            ))
        })?;
        if !address.is_available() {
            return self.held(address, settings).await;
        }
        self.find_named(None).await?;
        Ok(Ok(missing(address, Link::Requested)))
    }

    /// The address that the Service had last, free or not, unless it is someone else's now.
    async fn former(&mut self) -> Result<Option<Address>> {
        let Some(ip) = self.former_ip() else { return Ok(None) };
        let mut former = self.by_ip(ip).await?;
        let is_anothers = match &former {
            None => false,
            Some(it) if self.has_foreign_name(it) || self.is_anothers(it) => true,
            Some(it) if address_name::is_named(it) => !self.may_return(it),
            Some(it) if !it.is_usable() => false,
            // With no tag, only its rules show that another Service has it.
            Some(it) => {
                let frontend = self.frontend(it.clone(), Depth::WithNeighbours).await?;
                frontend.is_shared && frontend.rules.is_empty()
            }
        };
        if is_anothers {
            // One with a name of our namespace is found by that name, if the Service asks for it.
            self.foreign =
                former.take().filter(|it| self.has_foreign_name(it) || !self.may_return(it));
        }
        Ok(former)
    }

    fn may_return(&self, address: &Address) -> bool {
        address_name::marks_on(address).any(|mark| self.request.address.may_return_to(&mark))
    }

    async fn held(&mut self, address: Address, settings: &Settings) -> Result<Found<Held>> {
        let is_served = |port: &u16| {
            self.rules.iter().any(|rule| rule.address == address.id && rule.public_port == *port)
        };
        let replaced = self.request.goal.service().map(PublicPort::being_replaced);
        let is_complete =
            settings.ports.keys().all(is_served) && replaced.unwrap_or_default().is_empty();
        let depth = if is_complete { Depth::OwnRules } else { Depth::WithNeighbours };
        self.serve_on(self.frontend(address, depth).await?).await
    }

    async fn serve_on(&mut self, frontend: Frontend) -> Result<Found<Held>> {
        self.find_named(Some(&frontend.address)).await?;
        let held = self.weigh(frontend);
        let address @ Address { ip, state, .. } = &held.frontend.address;
        if address.is_usable() && !address.has_job() {
            return Ok(Ok(held));
        }
        let problem = format!("address {ip} is in state {state:?}, and no job is under way on it");
        let error = Error::transient(problem).remedy("release it, or choose another");
        self.obstacle(&held).map(Err).ok_or(error)
    }
}

/// An address to acquire. A release would lose one that the account has set aside, so that never
/// becomes the Service's.
fn missing(address: Address, link: Link) -> Held {
    let is_reserved = address.state == AddressState::Reserved;
    let ownership = if is_reserved { Ownership::Borrowed } else { Ownership::Ours };
    Held { frontend: Frontend::new(address, &[]), ownership, link }
}
