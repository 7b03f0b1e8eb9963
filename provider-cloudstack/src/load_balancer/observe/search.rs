//! The state of a search for a goal's public addresses, and the single look-ups that it is made of.

use std::sync::Arc;

use ccm_core::{Error, Link, Read, Request, Result};
use k8s_openapi::jiff::Timestamp;

use super::memory::{Facts, Memory};
use super::ownership::{Evidence, Ownership};
use super::reader::{Depth, Frontend, Listing, Reader};
use crate::api::{Address, IN_ANY_STATE, Rule};
use crate::load_balancer::annotations;
use crate::load_balancer::marks::{BaseName, OWNER_TAG, Owner, address_name, owner};

/// An address and how it concerns the goal. One that is not usable has yet to be acquired, and has
/// no IP if any will do.
#[derive(Debug)]
pub struct Held {
    pub frontend: Frontend,
    pub ownership: Ownership,
    pub link: Link,
}

/// What has to come before the goal can be planned for.
#[derive(Debug)]
pub enum Obstacle {
    /// Nothing can be decided yet, for this reason.
    Waiting(String),
    /// An address of the Service's own takes no rules, or is not wanted, and has to be released.
    Useless(Box<Address>),
}

/// What a search ends with, unless a read fails.
pub type Found<T> = Result<T, Obstacle>;

pub struct Search<'a> {
    pub reader: &'a Reader,
    pub memory: &'a Memory,
    pub request: Request<'a>,
    pub base: BaseName,
    pub facts: Facts,
    pub rules: Vec<Rule>,
    /// In a routine check, it replaces the reads of the rules and their address.
    pub listing: Option<Arc<Listing>>,
    /// The address that has the Service's name, once it has been looked for.
    pub named: Option<Address>,
    /// The address in the Service's status, if the cloud shows that it is someone else's.
    pub foreign: Option<Address>,
    /// Addresses that a lost request may have acquired, and that are not going to be used.
    pub suspects: Vec<String>,
}

impl<'a> Search<'a> {
    pub async fn start(
        reader: &'a Reader,
        memory: &'a Memory,
        request: Request<'a>,
    ) -> Result<Self> {
        let base = BaseName::of_goal(request.goal);
        let (rules, listing) = if request.read == Read::Routine {
            let listing = reader.listing(request.since).await?;
            (listing.rules.get(&base).cloned().unwrap_or_default(), Some(listing))
        } else {
            (reader.own_rules::<Rule>(&base).await?, None)
        };
        let facts = memory.of(&base, |facts| facts.clone());
        let (named, foreign, suspects) = Default::default();
        Ok(Self { reader, memory, request, base, facts, rules, listing, named, foreign, suspects })
    }

    /// A rule on the address that the Service is to stay on.
    pub fn served_rule(&self) -> Option<&Rule> {
        let on = |ip: Option<&str>| self.rules.iter().find(|rule| Some(rule.ip.as_str()) == ip);
        on(self.former_ip()).or(on(self.requested_ip())).or(self.rules.first())
    }

    pub async fn frontend(&self, address: Address, depth: Depth) -> Result<Frontend> {
        self.reader.fill(Frontend::new(address, &self.rules), &self.base, depth).await
    }

    /// The address with the Service's name. There is no need to look if `at_hand` has it.
    pub async fn find_named(&mut self, at_hand: Option<&Address>) -> Result<Option<Address>> {
        let claim = self.request.address;
        let has_name = |it: &Address| address_name::marks_on(it).any(|mark| claim.is_for(&mark));
        if self.named.is_none() && claim.name().is_some() && !at_hand.is_some_and(has_name) {
            self.named = self.reader.addresses().await?.into_iter().find(has_name);
        }
        Ok(self.named.clone())
    }

    /// What to do about an address that takes no rules, unless only a person may do anything.
    pub fn obstacle(&self, Held { frontend, ownership, .. }: &Held) -> Option<Obstacle> {
        let address @ Address { ip, state, .. } = &frontend.address;
        if address.has_job() {
            let why = format!("CloudStack is working on address {ip}, which is in state {state:?}");
            return Some(Obstacle::Waiting(why));
        }
        (ownership.may_release() && address.is_in_transition())
            .then(|| Obstacle::Useless(Box::new(address.clone())))
    }

    /// Decides whose an address is, and why it concerns the goal.
    pub fn weigh(&self, frontend: Frontend) -> Held {
        let address = &frontend.address;
        let is_on_it = !frontend.rules.is_empty()
            || (self.has_own_tag(address) && !self.has_foreign_name(address));
        let ownership = match self.has_foreign_name(address) && !is_on_it {
            true => Ownership::Borrowed,
            false => self.ownership(&frontend),
        };
        // Once its rules are gone, this may be all that shows whose it is.
        if ownership == Ownership::Ours && self.request.read != Read::Routine {
            self.memory.record_acquired(&self.base, address);
        }
        // An owner's tag says when it has left an address with no name to the Services that share it.
        let is_inherited = ownership == Ownership::Shared && !address_name::is_named(address);
        let link = match ownership {
            Ownership::Ours | Ownership::Likely => Link::Own,
            _ if is_on_it || is_inherited => Link::Own,
            _ if self.requested_ip() == Some(&address.ip) => Link::Requested,
            _ if self.is_former(address) => Link::Remembered,
            _ => Link::Named,
        };
        Held { frontend, ownership, link }
    }

    fn ownership(&self, Frontend { address, rules, .. }: &Frontend) -> Ownership {
        let (is_acquired, cluster) = (self.is_acquired(address), self.request.cluster_id);
        let is_former = self.is_former(address) && !self.memory.is_anothers(&self.base, address);
        let evidence = Evidence { rules, is_acquired, is_former, cluster };
        let has_rules_beside = self.rules.iter().any(|rule| rule.address != address.id);
        let stands_out = is_former || is_acquired || Owner::of(address).is_some();
        match Ownership::of(address, &self.base, self.request.goal.service(), evidence) {
            // A Service has one address; of several with untagged rules, nothing tells which it is.
            Ownership::Ours if has_rules_beside && !stands_out => Ownership::Unproven,
            Ownership::Likely if self.request.address.is_forced() => Ownership::Ours,
            ownership => ownership,
        }
    }

    pub async fn with_rules(&self, except: Option<&Address>) -> Result<Vec<Address>> {
        let mut addresses: Vec<Address> = Vec::new();
        for rule in &self.rules {
            if addresses.iter().chain(except).all(|address| address.id != rule.address) {
                addresses.push(self.reader.api.require(&rule.address).await?);
            }
        }
        Ok(addresses)
    }

    /// Those with the Service's tag, and the one that is known to be its own.
    pub async fn marked(&self) -> Result<Vec<Address>> {
        let filter =
            [("tags[0].key", OWNER_TAG), ("tags[0].value", self.base.as_str()), IN_ANY_STATE];
        let is_plausible = |it: &[Address]| !it.is_empty() || self.asked_at().is_none();
        let mut addresses = self.reader.list(&filter, is_plausible).await?;
        addresses.retain(|address| self.has_own_tag(address));
        let known = self.facts.acquired.as_ref();
        if let Some(known) = known.filter(|known| addresses.iter().all(|it| it.id != known.id)) {
            let is_own = |it: &Address| self.is_acquired(it) && !owner::is_anothers(it, &self.base);
            addresses.extend(self.reader.api.get(&known.id, &[]).await?.filter(is_own));
        }
        Ok(addresses)
    }

    pub async fn by_ip(&self, ip: &str) -> Result<Option<Address>> {
        let mut found: Vec<Address> =
            self.reader.api.list(&[("ipaddress", ip), IN_ANY_STATE]).await?;
        found.retain(|address| address.ip == ip);
        match found.len() {
            0 | 1 => Ok(found.pop()),
            count => Err(Error::invalid(format!(
                "CloudStack lists the address {ip} {count} times; choose one that is unique"
            ))),
        }
    }

    pub fn has_own_tag(&self, address: &Address) -> bool {
        Owner::of(address).is_some_and(|owner| owner.base == self.base.as_str())
    }

    /// False if all that speaks for a marked address is a tag that may have outlived its release.
    pub fn is_certain(&self, address: &Address) -> bool {
        Owner::of(address).is_some_and(|owner| owner.cluster.is_some()) || self.is_acquired(address)
    }

    pub fn is_acquired(&self, address: &Address) -> bool {
        self.facts.acquired.is_some() && self.facts.acquired == address.allocation()
    }

    pub fn is_anothers(&self, address: &Address) -> bool {
        owner::is_anothers(address, &self.base)
            || (!self.has_own_tag(address) && self.memory.is_anothers(&self.base, address))
    }

    /// Whether another cluster or namespace has named it.
    pub fn has_foreign_name(&self, address: &Address) -> bool {
        let claim = self.request.address;
        address_name::mark_on(address, claim).is_some_and(|mark| !claim.owns(&mark))
    }

    pub fn requested_ip(&self) -> Option<&'a str> {
        let requested = self.request.goal.service().map(annotations::requested);
        requested.filter(|ip| ip.parse::<std::net::Ipv4Addr>().is_ok())
    }

    pub fn is_former(&self, address: &Address) -> bool {
        self.former_ip() == Some(&address.ip)
    }

    pub fn former_ip(&self) -> Option<&str> {
        let shown = || self.request.goal.service()?.ingress().first()?.ip.as_deref();
        self.facts.last_ip.as_deref().or_else(shown)
    }

    pub fn asked_at(&self) -> Option<Timestamp> {
        annotations::asked_at(self.request.goal.service()?)
    }
}
