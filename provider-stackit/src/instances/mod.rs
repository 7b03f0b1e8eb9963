//! Servers as instances. One shared listing serves every Node; only a deletion asks for more.

pub(crate) mod provider_id;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{
    Error, Freshness, Instance, Instances, Node, NodeAddress, Presence, Result, Snapshot,
    async_trait, label_value,
};
use tokio::time::Instant;

use crate::api::Project;
use crate::api::wire::{Nic, Server};
use crate::config::Config;

/// The project's servers at one moment.
#[derive(Default)]
pub(crate) struct Listing {
    by_id: BTreeMap<String, Server>,
    ids_by_name: BTreeMap<String, Vec<String>>,
    pub on_target_network: Arc<Interfaces>,
}

/// The servers' addresses on the network of the load balancers, each with the IDs of its security
/// groups. Those are `None` if none applies, or if STACKIT does not show them.
pub(crate) type Interfaces = HashMap<IpAddr, Option<Vec<String>>>;

/// Clones share the listing.
#[derive(Clone)]
pub(crate) struct Servers {
    project: Arc<Project>,
    listing: Arc<Snapshot<Listing>>,
}

impl Servers {
    pub fn new(project: Arc<Project>) -> Self {
        Self { project, listing: Arc::default() }
    }

    /// A listing begun at or after `since`.
    pub async fn listing(&self, since: Instant) -> Result<Arc<Listing>> {
        let network = self.project.config.network_id.as_deref().ok();
        let fetch = async { Ok(Listing::new(self.project.iaas.servers().await?, network)) };
        self.listing.since(since, fetch).await
    }

    /// The newest listing, however old.
    pub fn latest(&self) -> Option<Arc<Listing>> {
        self.listing.latest()
    }

    fn presence(&self, server: Option<&Server>) -> Presence {
        server.map_or(Presence::Unlisted, |server| instance(server, &self.project.config).into())
    }

    /// A 404 alone could come from a wrong URL, so a working listing has to agree with it.
    async fn confirm(&self, id: &str) -> Result<Presence> {
        if let Some(server) = self.project.iaas.server(id).await? {
            return Ok(self.presence(Some(&server)));
        }
        Ok(match self.listing(Instant::now()).await?.by_id.get(id) {
            None => Presence::Gone,
            listed => self.presence(listed),
        })
    }
}

#[async_trait]
impl Instances for Servers {
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence> {
        let since = match freshness {
            Freshness::Since(since) => since,
            Freshness::Direct => Instant::now(),
        };
        let Some(provider_id) = node.provider_id() else {
            return Ok(self.presence(self.listing(since).await?.by_name(node)?));
        };
        let Some(id) = provider_id::parse(provider_id, &self.project.config.region)? else {
            return Ok(Presence::NotOurs);
        };
        if freshness == Freshness::Direct {
            return self.confirm(id).await;
        }
        match self.listing(since).await {
            // The Go controller needs no right to list while every Node has a provider ID.
            Err(error) if error.is_forbidden() => {
                Ok(self.presence(self.project.iaas.server(id).await?.as_ref()))
            }
            listing => Ok(self.presence(listing?.by_id.get(id))),
        }
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        let listing = self.listing(Instant::now()).await?;
        Ok(listing.by_id.values().map(|server| instance(server, &self.project.config)).collect())
    }
}

impl Listing {
    fn new(servers: Vec<Server>, target_network: Option<&str>) -> Self {
        let (mut listing, mut interfaces) = (Self::default(), Interfaces::new());
        for mut server in servers {
            for nic in &mut server.nics {
                let groups = nic.security_groups.take().filter(|_| nic.nic_security != Some(false));
                if Some(&*nic.network_id) == target_network {
                    interfaces.extend(nic.private_ips().map(|ip| (ip, groups.clone())));
                }
            }
            listing.ids_by_name.entry(server.name.clone()).or_default().push(server.id.clone());
            listing.by_id.insert(server.id.clone(), server);
        }
        Self { on_target_network: Arc::new(interfaces), ..listing }
    }

    pub fn has_servers(&self) -> bool {
        !self.by_id.is_empty()
    }

    /// Among servers of one name, the address that the kubelet reported decides.
    fn by_name(&self, node: &Node) -> Result<Option<&Server>> {
        let ids = self.ids_by_name.get(node.name()).map_or(&[][..], Vec::as_slice);
        let mut servers: Vec<_> = ids.iter().filter_map(|id| self.by_id.get(id)).collect();
        if servers.len() > 1 {
            let reported = node.provided_ips()?;
            let is_reported = |nic: &Nic| nic.private_ips().any(|ip| reported.contains(&ip));
            servers.retain(|it| it.nics.iter().any(is_reported));
        }
        if ids.len() > 1 && servers.len() != 1 {
            return Err(Error::invalid(format!("{} servers are named {}", ids.len(), node.name()))
                .remedy("rename the others, or give the kubelet --node-ip or --provider-id"));
        }
        Ok(servers.pop())
    }
}

fn instance(server: &Server, config: &Config) -> Instance {
    let mut instance = Instance::new(provider_id::format(&server.id), &server.name);
    (instance.is_stopped, instance.is_paused) = match (&*server.status, &*server.power_status) {
        ("STOPPING" | "INACTIVE" | "DEALLOCATING" | "DEALLOCATED", _)
        | ("ACTIVE" | "ERROR", "STOPPED" | "CRASHED") => (true, false),
        // In the midst of a reboot or a move it is off too, but will go on with its volumes.
        ("PAUSED", _) | (_, "STOPPED" | "CRASHED") => (true, true),
        _ => (false, false),
    };
    instance.state = server.status.clone();
    let default_network = config.default_network.as_deref();
    instance.addresses = addresses(server, default_network);
    instance.has_configured_order = server.nics.iter().any(|nic| is_on(nic, default_network));
    instance.instance_type = server.machine_type.clone();
    instance.zone = zone_label(&server.availability_zone);
    instance.region = config.region.clone();
    instance
}

fn is_on(nic: &Nic, network: Option<&str>) -> bool {
    network.is_some_and(|network| network == nic.network_name || network == nic.network_id)
}

/// The API lists interfaces in any order, and the first address becomes the Node's primary one.
fn addresses(server: &Server, default_network: Option<&str>) -> Vec<NodeAddress> {
    let mut nics: Vec<&Nic> = server.nics.iter().collect();
    nics.sort_by_key(|&it| (&it.network_name, &it.network_id, &it.ipv4, &it.ipv6, &it.public_ip));
    if let Some(index) = nics.iter().position(|nic| is_on(nic, default_network)) {
        nics[..=index].rotate_right(1);
    }
    let mut addresses = Vec::new();
    for nic in nics {
        let public = Some(&nic.public_ip).filter(|it| !it.is_empty()).map(NodeAddress::external);
        for address in nic.private_ips().map(NodeAddress::internal).chain(public) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
    }
    addresses.push(NodeAddress::hostname(&server.name));
    addresses
}

/// The zone as a label value, spelt as volumes and live Nodes have it.
fn zone_label(zone: &str) -> String {
    let is_inner = |c: char| "-_.".contains(c);
    let words = zone.split(|c: char| !c.is_ascii_alphanumeric() && !is_inner(c));
    let joined = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    label_value(joined.trim_start_matches(is_inner), '-')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn server(nics: &[(&str, &str)]) -> Server {
        let nic = |&(network, ip): &(&str, &str)| Nic {
            network_id: format!("id-{network}"),
            network_name: network.to_owned(),
            ipv4: ip.to_owned(),
            ..Nic::default()
        };
        Server { name: "w1".to_owned(), nics: nics.iter().map(nic).collect(), ..Server::default() }
    }

    fn texts(server: &Server, default_network: Option<&str>) -> Vec<String> {
        addresses(server, default_network).into_iter().map(|it| it.address).collect()
    }

    #[test]
    fn the_default_network_comes_first_and_the_rest_by_name() {
        let server = server(&[("foo", "10.3.0.1"), ("default", "10.2.0.1"), ("abc", "10.1.0.1")]);
        for (default_network, expected) in [
            (None, ["10.1.0.1", "10.2.0.1", "10.3.0.1", "w1"]),
            (Some("absent"), ["10.1.0.1", "10.2.0.1", "10.3.0.1", "w1"]),
            (Some("default"), ["10.2.0.1", "10.1.0.1", "10.3.0.1", "w1"]),
            (Some("id-foo"), ["10.3.0.1", "10.1.0.1", "10.2.0.1", "w1"]),
        ] {
            assert_eq!(texts(&server, default_network), expected);
        }
    }

    #[test]
    fn each_interface_gives_its_private_then_public_addresses_once() {
        let mut server = server(&[("a", "10.0.0.1"), ("b", "10.0.0.1")]);
        server.nics[0].ipv6 = "fd00::1".to_owned();
        server.nics[0].public_ip = "192.0.2.1".to_owned();
        let expected = [
            NodeAddress::internal("10.0.0.1"),
            NodeAddress::internal("fd00::1"),
            NodeAddress::external("192.0.2.1"),
            NodeAddress::hostname("w1"),
        ];
        assert_eq!(addresses(&server, None), expected);
    }

    #[test]
    fn a_zone_becomes_a_label_value() {
        for (zone, label) in [
            ("eu01-m", "eu01-m"),
            ("test-label_with.special@chars!", "test-label_with.special-chars"),
            ("...test-label---", "test-label"),
            ("a @ b- c", "a-b--c"),
            ("@!#", ""),
            (&"z".repeat(70), &"z".repeat(63)),
        ] {
            assert_eq!(zone_label(zone), label);
        }
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]
        /// cloud-provider-stackit#1307. Two of the networks share a name.
        #[test]
        fn the_order_of_the_response_plays_no_part(
            nics in Just(vec![("b", "10.0.0.3"), ("a", "10.0.0.2"), ("b", "10.0.0.1")])
                .prop_shuffle(),
        ) {
            let expected = ["10.0.0.1", "10.0.0.2", "10.0.0.3", "w1"];
            prop_assert_eq!(texts(&server(&nics), Some("b")), expected);
        }

        #[test]
        fn fuzz_zones_and_addresses(zone in "\\PC{0,80}", ip in "[0-9a-f:.]{0,16}") {
            let server = Server { availability_zone: zone, ..server(&[("a", &ip)]) };
            prop_assert!(instance(&server, &crate::fixtures::config()).zone.len() <= 63);
        }
    }
}
