//! The reads that an observation is made of, and the caches of those that Services share.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use ccm_core::{Error, Locked, Neighbour, Result, Snapshot, ago};
use futures::future::try_join_all;
use tokio::time::Instant;

use crate::api::{
    AclItem, AclList, Address, Api, Cause, FirewallRule, Internal, Listed, Member, Network,
    PortForward, Rule, SETTINGS_LIFETIME, Version,
};
use crate::load_balancer::desired::PublicPort;
use crate::load_balancer::marks::BaseName;

/// The Kubernetes service's role may not ask for the version, and exists only from this one on.
const OLDEST_WITH_SERVICE_ROLE: Version = Version(4, 19, 3);

/// A public address and what is on it.
#[derive(Clone, Debug, Default)]
pub struct Frontend {
    pub address: Address,
    /// The Service's own rules.
    pub rules: Vec<Rule>,
    pub firewall: Vec<FirewallRule>,
    /// Empty unless [`Depth::WithNeighbours`] was asked for.
    pub neighbours: Vec<Neighbour>,
    /// Whether one of the neighbours is another Service.
    pub is_shared: bool,
}

impl Frontend {
    /// `known` are the Service's rules on any address.
    pub fn new(address: Address, known: &[Rule]) -> Self {
        let rules = known.iter().filter(|rule| rule.address == address.id).cloned().collect();
        Self { address, rules, ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.rules.is_empty() && self.firewall.is_empty() && self.neighbours.is_empty()
    }

    pub fn rules_on(&self, port: u16) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| rule.public_port == port)
    }

    pub fn network(&self) -> Option<&str> {
        self.address.network.as_ref().or(self.rules.first().map(|it| &it.network)).map(|id| &**id)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Enough to keep existing rules right.
    OwnRules,
    /// Needed before a port is taken or an address released.
    WithNeighbours,
}

/// All of the account's rules and addresses, for a routine check of every Service.
pub struct Listing {
    pub rules: BTreeMap<BaseName, Vec<Rule>>,
    /// Each address by its id, and its firewall rules.
    pub addresses: HashMap<String, (Address, Vec<FirewallRule>)>,
}

pub struct Reader {
    pub api: Arc<Api>,
    listing: Snapshot<Listing>,
    networks: Mutex<HashMap<String, Arc<Snapshot<Network>>>>,
}

impl Reader {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, listing: Snapshot::default(), networks: Mutex::default() }
    }

    pub async fn version(&self) -> Result<Version> {
        let version = self.api.permissions.optional("listCapabilities", self.api.version());
        Ok(version.await?.unwrap_or(OLDEST_WITH_SERVICE_ROLE))
    }

    /// A guest network. It has an ACL list only if that is not a built-in one, which takes no items.
    pub async fn network(&self, id: &str) -> Result<Arc<Network>> {
        let read = async {
            let mut it: Network =
                self.api.require(id).await.map_err(|error| error.remedy("check project-id"))?;
            if let Some(id) = &it.vpc {
                it.parent =
                    self.api.list_if_allowed(&[("id", id)]).await?.pop().unwrap_or_default();
            }
            it.acl = it.acl.take().filter(|_| it.offers("NetworkACL"));
            if let (Some(id), None) = (&it.acl, &it.acl_name) {
                let list = self.api.list_if_allowed::<AclList>(&[("id", id)]).await?.pop();
                it.acl_name = list.map(|list| list.name);
            }
            it.acl.take_if(|_| {
                matches!(it.acl_name.as_deref(), Some("default_allow" | "default_deny"))
            });
            Ok(it)
        };
        let snapshot = self.networks.locked().entry(id.to_owned()).or_default().clone();
        snapshot.since(ago(SETTINGS_LIFETIME), read).await
    }

    pub async fn listing(&self, since: Instant) -> Result<Arc<Listing>> {
        let read = async {
            let (rules, addresses, firewall) = tokio::try_join!(
                self.api.list::<Rule>(&[]),
                self.api.list::<Address>(&[]),
                self.api.list_if_allowed::<FirewallRule>(&[])
            )?;
            let addresses = addresses.into_iter().map(|it| (it.id.clone(), (it, Vec::new())));
            let mut listing = Listing { rules: BTreeMap::new(), addresses: addresses.collect() };
            for rule in rules {
                if let Some(base) = BaseName::of_rule(&rule) {
                    listing.rules.entry(base).or_default().push(rule);
                }
            }
            for rule in firewall {
                listing.addresses.entry(rule.address.clone()).and_modify(|it| it.1.push(rule));
            }
            Ok(listing)
        };
        self.listing.since(since, read).await
    }

    /// The account's addresses, with those that a job has yet to give to a network. Those are listed
    /// first, so that an address whose job ends meanwhile is in one of the two listings.
    pub async fn addresses(&self) -> Result<Vec<Address>> {
        let mut allocating: Vec<Address> = self.api.list(&[("state", "Allocating")]).await?;
        let addresses: Vec<Address> = self.api.list(&[]).await?;
        allocating.retain(|early| addresses.iter().all(|late| late.id != early.id));
        Ok(addresses.into_iter().chain(allocating).collect())
    }

    /// The Service's rules of one kind: [`Rule`] or [`Internal`].
    pub async fn own_rules<T: Listed + Into<Rule>>(&self, base: &BaseName) -> Result<Vec<Rule>> {
        let found = self.api.list::<T>(&[("keyword", base.as_str())]).await?;
        Ok(found.into_iter().map(T::into).filter(|rule| base.owns(rule)).collect())
    }

    /// Not every role may list them, which matters only if they `are_needed`.
    pub async fn own_internals(&self, base: &BaseName, are_needed: bool) -> Result<Vec<Rule>> {
        let listing = self.own_rules::<Internal>(base);
        if are_needed {
            return listing.await;
        }
        Ok(self.api.permissions.optional(Internal::COMMAND, listing).await?.unwrap_or_default())
    }

    /// Reads what else is on an address.
    pub async fn fill(&self, mut it: Frontend, base: &BaseName, depth: Depth) -> Result<Frontend> {
        if !it.address.is_usable() {
            return Ok(it);
        }
        if depth == Depth::WithNeighbours {
            self.add_neighbours(&mut it, base).await?;
        }
        let filter = [("ipaddressid", it.address.id.as_str())];
        let is_complete = |firewall: &[FirewallRule]| {
            it.rules.iter().all(|rule| PublicPort::of(rule).rules_in(firewall).next().is_some())
        };
        it.firewall = match it.network() {
            Some(id) if !self.network(id).await?.has_firewall() => Vec::new(),
            Some(_) => self.list(&filter, is_complete).await?,
            // From 4.23 an address of a VPC can have firewall rules before it has a tier.
            None => self.api.list_if_allowed(&filter).await?,
        };
        Ok(it)
    }

    async fn add_neighbours(&self, frontend: &mut Frontend, base: &BaseName) -> Result<()> {
        let id = frontend.address.id.as_str();
        let mut add =
            |name, ports| frontend.neighbours.push(Neighbour { name, ports, protocol: None });
        for rule in self.api.list::<Rule>(&[("publicipid", id)]).await? {
            if frontend.rules.iter().any(|known| known.id == rule.id) {
                continue;
            }
            if !base.owns(&rule) {
                let Rule { name, public_port, .. } = &rule;
                add(format!("load balancer rule {name}"), *public_port..=*public_port);
                frontend.is_shared |= BaseName::of_rule(&rule).is_some();
            } else {
                frontend.rules.push(rule);
            }
        }
        let forwards = self.api.list_if_allowed(&[("ipaddressid", id)]).await?;
        for PortForward { id, start_port, end_port } in forwards {
            add(format!("port forwarding rule {id}"), start_port..=end_port.max(start_port));
        }
        if frontend.address.is_static_nat {
            add("static NAT".into(), 0..=u16::MAX);
        }
        Ok(())
    }

    /// Reads the members of each public rule. An internal one is listed with them.
    pub async fn add_members(&self, rules: &mut [Rule]) -> Result<()> {
        let public = rules.iter_mut().filter(|rule| !rule.address.is_empty());
        let reads = public.map(|rule| async move {
            let is_plausible = |it: &[Member]| !it.is_empty() || rule.state != "Active";
            rule.members = match self.list(&[("id", &rule.id)], is_plausible).await {
                Err(error) if Cause::of(&error) == Some(Cause::UnknownId) => {
                    return Err(Error::conflict(format!("rule {} has just gone", rule.name)));
                }
                members => members?,
            };
            Ok(())
        });
        try_join_all(reads).await.map(drop)
    }

    /// The items that concern public ports. Behind a firewall there are none.
    pub async fn acl_items(&self, network: &Network) -> Result<Vec<AclItem>> {
        match network.acl.as_ref().filter(|_| !network.has_firewall()) {
            Some(list) => self.api.list(&[("aclid", list)]).await,
            None => Ok(Vec::new()),
        }
    }

    /// The items by which a tier filters what comes from other tiers; `None` if it is not known to.
    pub async fn filtering_items(&self, network: &Network) -> Result<Option<Vec<AclItem>>> {
        let Some(list) = &network.acl else {
            return Ok((network.acl_name.as_deref() == Some("default_deny")).then(Vec::new));
        };
        self.api.permissions.optional(AclItem::COMMAND, self.api.list(&[("aclid", list)])).await
    }

    /// Lists once more if something is missing that should be there. Acting on a false absence would
    /// leave a firewall rule, an old member or an address behind.
    pub async fn list<T: Listed>(
        &self,
        filters: &[(&str, &str)],
        is_complete: impl FnOnce(&[T]) -> bool,
    ) -> Result<Vec<T>> {
        let first = self.api.list(filters).await?;
        if is_complete(&first) {
            return Ok(first);
        }
        let second = self.api.list(filters).await?;
        Ok(if second.len() < first.len() { first } else { second })
    }
}
