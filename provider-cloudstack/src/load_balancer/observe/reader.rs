//! The reads that an observation is made of, and the caches of those that Services share.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccm_core::{Locked, Neighbour, Result, Snapshot, ago};
use futures::future::try_join_all;
use tokio::time::Instant;

use crate::api::{
    AclItem, AclList, Address, Api, FirewallRule, Internal, Listed, Member, Network, PortForward,
    Rule, Version,
};
use crate::load_balancer::marks::BaseName;

/// A network's services and ACL list, and the server's version, hardly ever change.
const SETTINGS_LIFETIME: Duration = Duration::from_secs(60);
/// The Kubernetes service's role may not ask for the version, and exists only from this one on.
const OLDEST_WITH_SERVICE_ROLE: Version = Version(4, 19, 3);

/// A guest network, and how ports are opened on it.
#[derive(Debug, Default)]
pub struct Topology {
    pub network: Arc<Network>,
    pub has_firewall: bool,
    /// False on Netris, which refuses any algorithm in an update.
    pub can_update_algorithm: bool,
    /// The id of its ACL list, unless there is a firewall or the list is a built-in one.
    pub acl: Option<String>,
}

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
    pub fn is_idle(&self) -> bool {
        self.rules.is_empty() && self.firewall.is_empty() && self.neighbours.is_empty()
    }

    pub fn rules_on(&self, port: u16) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| rule.public_port == port)
    }

    pub fn network(&self) -> Option<&str> {
        self.address
            .network
            .as_deref()
            .or_else(|| self.rules.first().map(|rule| rule.network.as_str()))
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
#[derive(Default)]
pub struct Listing {
    rules: BTreeMap<BaseName, Vec<Rule>>,
    addresses: HashMap<String, (Address, Vec<FirewallRule>)>,
}

impl Listing {
    pub fn own_rules(&self, base: &BaseName) -> Vec<Rule> {
        self.rules.get(base).cloned().unwrap_or_default()
    }

    /// The address of one of `known`, which are the Service's rules.
    pub fn frontend(&self, id: &str, known: &[Rule]) -> Option<Frontend> {
        let (address, firewall) = self.addresses.get(id)?.clone();
        let rules = known.iter().filter(|rule| rule.address == id).cloned().collect();
        Some(Frontend { address, rules, firewall, ..Frontend::default() })
    }
}

pub struct Reader {
    pub api: Arc<Api>,
    configured_version: Option<Version>,
    version: Snapshot<Version>,
    listing: Snapshot<Listing>,
    topologies: Mutex<HashMap<String, Arc<Snapshot<Topology>>>>,
}

impl Reader {
    pub fn new(api: Arc<Api>, configured_version: Option<Version>) -> Self {
        Self {
            api,
            configured_version,
            version: Snapshot::default(),
            listing: Snapshot::default(),
            topologies: Mutex::default(),
        }
    }

    pub async fn version(&self) -> Result<Version> {
        if let Some(version) = self.configured_version {
            return Ok(version);
        }
        let read = async {
            let version = self.api.permissions.optional("listCapabilities", self.api.version());
            Ok(version.await?.unwrap_or(OLDEST_WITH_SERVICE_ROLE))
        };
        Ok(*self.version.since(ago(SETTINGS_LIFETIME), read).await?)
    }

    pub async fn topology(&self, network: &str) -> Result<Arc<Topology>> {
        let snapshot = self.topologies.locked().entry(network.to_owned()).or_default().clone();
        snapshot.since(ago(SETTINGS_LIFETIME), self.read_topology(network)).await
    }

    async fn read_topology(&self, id: &str) -> Result<Topology> {
        let network: Network =
            self.api.require(id).await.map_err(|error| error.remedy("check project-id"))?;
        let has_firewall = network.offers("Firewall");
        let acl = network.acl.clone().filter(|_| !has_firewall && network.offers("NetworkACL"));
        let acl_name = match (&acl, &network.acl_name) {
            (Some(id), None) => self
                .api
                .optional(self.api.list::<AclList>(&[("id", id)]))
                .await?
                .pop()
                .map(|list| list.name),
            (_, name) => name.clone(),
        };
        let acl =
            acl.filter(|_| !matches!(acl_name.as_deref(), Some("default_allow" | "default_deny")));
        let can_update_algorithm = !network.providers("Lb").contains(&"Netris");
        Ok(Topology { network: Arc::new(network), has_firewall, can_update_algorithm, acl })
    }

    pub async fn listing(&self, since: Instant) -> Result<Arc<Listing>> {
        let read = async {
            let (api, mut listing) = (&self.api, Listing::default());
            let (rules, addresses, firewall) = tokio::try_join!(
                api.list::<Rule>(&[]),
                api.list::<Address>(&[]),
                self.api.optional(api.list::<FirewallRule>(&[]))
            )?;
            for (base, rule) in
                rules.into_iter().filter_map(|rule| Some((BaseName::of_rule(&rule)?, rule)))
            {
                listing.rules.entry(base).or_default().push(rule);
            }
            listing
                .addresses
                .extend(addresses.into_iter().map(|it| (it.id.clone(), (it, Vec::new()))));
            for rule in firewall {
                listing
                    .addresses
                    .entry(rule.address.clone())
                    .and_modify(|(_, rules)| rules.push(rule));
            }
            Ok(listing)
        };
        self.listing.since(since, read).await
    }

    /// The account's addresses, with those that a job has yet to give to a network. Those are listed
    /// first, so that an address whose job ends meanwhile is in one of the two listings.
    pub async fn addresses(&self, expects_some: bool) -> Result<Vec<Address>> {
        let mut allocating: Vec<Address> = self.api.list(&[("state", "Allocating")]).await?;
        let mut addresses: Vec<Address> = self.list(&[], expects_some).await?;
        allocating.retain(|early| addresses.iter().all(|late| late.id != early.id));
        addresses.extend(allocating);
        Ok(addresses)
    }

    pub async fn own_internals(&self, base: &BaseName) -> Result<Vec<Internal>> {
        let mut found: Vec<Internal> =
            self.api.list(&[("keyword", base.as_str()), ("scheme", "Internal")]).await?;
        found.retain(|it| base.layout_named(&it.name).is_some());
        Ok(found)
    }

    pub async fn own_rules(&self, base: &BaseName) -> Result<Vec<Rule>> {
        let mut rules: Vec<Rule> = self.api.list(&[("keyword", base.as_str())]).await?;
        rules.retain(|rule| base.owns(rule));
        Ok(rules)
    }

    /// `known` are the Service's rules on any address.
    pub async fn frontend(
        &self,
        base: &BaseName,
        address: Address,
        known: &[Rule],
        depth: Depth,
    ) -> Result<Frontend> {
        let rules = known.iter().filter(|rule| rule.address == address.id).cloned().collect();
        let mut frontend = Frontend { address, rules, ..Frontend::default() };
        if !frontend.address.is_usable() {
            return Ok(frontend);
        }
        if depth == Depth::WithNeighbours {
            self.add_neighbours(&mut frontend, base).await?;
        }
        let filter = [("ipaddressid", frontend.address.id.as_str())];
        let listing = || self.list(&filter, !frontend.rules.is_empty());
        let firewall = match frontend.network() {
            Some(network) if self.topology(network).await?.has_firewall => listing().await?,
            Some(_) => Vec::new(),
            // From 4.23 an address of a VPC can have firewall rules before it has a tier.
            None => self.api.optional(listing()).await?,
        };
        frontend.firewall = firewall;
        Ok(frontend)
    }

    async fn add_neighbours(&self, frontend: &mut Frontend, base: &BaseName) -> Result<()> {
        let id = frontend.address.id.as_str();
        let mut add =
            |name, ports| frontend.neighbours.push(Neighbour { name, ports, protocol: None });
        for rule in self.api.list::<Rule>(&[("publicipid", id)]).await? {
            if !base.owns(&rule) {
                add(
                    format!("load balancer rule {}", rule.name),
                    rule.public_port..=rule.public_port,
                );
                frontend.is_shared |= BaseName::of_rule(&rule).is_some();
            } else if frontend.rules.iter().all(|known| known.id != rule.id) {
                frontend.rules.push(rule);
            }
        }
        let forwards = self.api.optional(self.api.list(&[("ipaddressid", id)])).await?;
        for PortForward { id, start_port, end_port } in forwards {
            add(format!("port forwarding rule {id}"), start_port..=end_port.max(start_port));
        }
        if frontend.address.is_static_nat {
            add("static NAT".into(), 0..=u16::MAX);
        }
        Ok(())
    }

    /// The members of each rule, by its id.
    pub async fn members(&self, rules: &[Rule]) -> Result<BTreeMap<String, Vec<Member>>> {
        let of_rule = async |rule: &Rule| {
            Ok((rule.id.clone(), self.list(&[("id", &rule.id)], rule.state == "Active").await?))
        };
        try_join_all(rules.iter().map(of_rule)).await.map(BTreeMap::from_iter)
    }

    pub async fn acl_items(&self, topology: &Topology) -> Result<Vec<AclItem>> {
        match &topology.acl {
            Some(list) => self.api.list(&[("aclid", list)]).await,
            None => Ok(Vec::new()),
        }
    }

    /// If `expects_some`, an empty listing is confirmed before it is believed: acting on a false one
    /// would leave a wider firewall rule, an old member or an address behind.
    pub async fn list<T: Listed>(
        &self,
        filters: &[(&str, &str)],
        expects_some: bool,
    ) -> Result<Vec<T>> {
        match self.api.list(filters).await? {
            none if none.is_empty() && expects_some => self.api.list(filters).await,
            items => Ok(items),
        }
    }
}
