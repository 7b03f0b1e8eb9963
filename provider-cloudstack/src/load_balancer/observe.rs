//! Reads what the cloud holds for a Service. Nothing here writes.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccm_core::{ErrorKind, Locked, Result, Service, Snapshot, ago};
use futures::future::try_join_all;

use super::names::BaseName;
use crate::api::{
    AclItem, AclList, Address, Api, FirewallRule, Listed, Member, Network, PortForward, Rule,
    Version,
};

/// A network's services and ACL list, and the server's version, hardly ever change.
const SETTINGS_LIFETIME: Duration = Duration::from_secs(60);

/// A guest network, and how ports are opened on it.
#[derive(Debug, Default)]
pub struct Topology {
    pub network: Arc<Network>,
    pub has_firewall: bool,
    /// The id of its ACL list, if there is no firewall and the list can be edited.
    pub acl: Option<String>,
}

/// A public address and what is on it.
#[derive(Clone, Debug, Default)]
pub struct Site {
    pub address: Address,
    /// The Service's own rules.
    pub rules: Vec<Rule>,
    pub firewall: Vec<FirewallRule>,
    /// Empty unless [`Depth::WithNeighbours`] was asked for.
    pub neighbours: Vec<Neighbour>,
}

impl Site {
    pub fn is_idle(&self) -> bool {
        self.rules.is_empty() && self.firewall.is_empty() && self.neighbours.is_empty()
    }

    pub fn neighbour_on(&self, port: u16) -> Option<&Neighbour> {
        self.neighbours.iter().find(|neighbour| neighbour.ports.contains(&port))
    }

    pub fn network(&self) -> Option<&str> {
        self.address
            .network
            .as_deref()
            .or_else(|| self.rules.first().map(|rule| rule.network.as_str()))
    }
}

/// Someone else's use of an address.
#[derive(Clone, Debug)]
pub struct Neighbour {
    pub ports: RangeInclusive<u16>,
    pub what: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Enough to keep existing rules right.
    OwnRules,
    /// Needed before a port is taken or an address released.
    WithNeighbours,
}

pub struct Observer {
    pub api: Arc<Api>,
    version: Snapshot<Version>,
    topologies: Mutex<HashMap<String, Arc<Snapshot<Topology>>>>,
}

impl Observer {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, version: Snapshot::default(), topologies: Mutex::default() }
    }

    pub async fn version(&self) -> Result<Version> {
        Ok(*self.version.since(ago(SETTINGS_LIFETIME), self.api.version()).await?)
    }

    pub async fn topology(&self, network: &str) -> Result<Arc<Topology>> {
        let snapshot = self.topologies.locked().entry(network.to_owned()).or_default().clone();
        snapshot.since(ago(SETTINGS_LIFETIME), self.read_topology(network)).await
    }

    async fn read_topology(&self, id: &str) -> Result<Topology> {
        let network: Network =
            self.api.require(id).await.map_err(|error| error.remedy("check project-id"))?;
        let has_firewall = network.offers("Firewall");
        let list =
            match network.acl.as_ref().filter(|_| !has_firewall && network.offers("NetworkACL")) {
                Some(id) => self.api.get::<AclList>(id, &[]).await?,
                None => None,
            };
        let acl = list
            .filter(|list| !matches!(list.name.as_str(), "default_allow" | "default_deny"))
            .map(|list| list.id);
        Ok(Topology { network: Arc::new(network), has_firewall, acl })
    }

    pub async fn own_rules(&self, base: &BaseName) -> Result<Vec<Rule>> {
        let mut rules: Vec<Rule> = self.api.list(&[("keyword", base.as_str())]).await?;
        rules.retain(|rule| base.owns(rule));
        Ok(rules)
    }

    /// `known` are the Service's rules on any address.
    pub async fn site(
        &self,
        service: &Service,
        address: Address,
        known: &[Rule],
        depth: Depth,
    ) -> Result<Site> {
        let rules = known.iter().filter(|rule| rule.address == address.id).cloned().collect();
        let mut site = Site { address, rules, ..Site::default() };
        if depth == Depth::WithNeighbours {
            self.add_neighbours(&mut site, &BaseName::of(service)).await?;
        }
        if let Some(network) = site.network()
            && self.topology(network).await?.has_firewall
        {
            site.firewall =
                self.list(&[("ipaddressid", &site.address.id)], !site.rules.is_empty()).await?;
        }
        Ok(site)
    }

    async fn add_neighbours(&self, site: &mut Site, base: &BaseName) -> Result<()> {
        let id = site.address.id.as_str();
        for rule in self.api.list::<Rule>(&[("publicipid", id)]).await? {
            if !base.owns(&rule) {
                let ports = rule.public_port..=rule.public_port;
                site.neighbours
                    .push(Neighbour { ports, what: format!("load balancer rule {}", rule.name) });
            } else if site.rules.iter().all(|known| known.id != rule.id) {
                site.rules.push(rule);
            }
        }
        let forwards = match self.api.list::<PortForward>(&[("ipaddressid", id)]).await {
            // The Go controller never asks, so a role cut to its needs may lack this command.
            Err(error) if error.kind() == ErrorKind::Denied => {
                tracing::warn!(%error, "cannot look for port forwarding on address {}", site.address.ip);
                Vec::new()
            }
            forwards => forwards?,
        };
        site.neighbours.extend(forwards.into_iter().map(
            |PortForward { id, start_port, end_port }| Neighbour {
                ports: start_port..=end_port.max(start_port),
                what: format!("port forwarding rule {id}"),
            },
        ));
        if site.address.is_static_nat {
            site.neighbours.push(Neighbour { ports: 0..=u16::MAX, what: "static NAT".into() });
        }
        Ok(())
    }

    /// The members of each rule, by its id.
    pub async fn members(&self, rules: &[Rule]) -> Result<HashMap<String, Vec<Member>>> {
        let of_rule = async |rule: &Rule| {
            Ok((rule.id.clone(), self.list(&[("id", &rule.id)], rule.state == "Active").await?))
        };
        try_join_all(rules.iter().map(of_rule)).await.map(HashMap::from_iter)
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
