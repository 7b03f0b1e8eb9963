//! From Nodes to the addresses that a balancer forwards to.

use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{Error, Node, Notice, Result, first_few};

use crate::instances::hosts::{Hosts, Listing};
use crate::instances::identity;

/// A node, and its host's first address.
#[derive(Clone, Debug)]
pub struct Member {
    pub node: String,
    pub address: IpAddr,
}

/// The Nodes that have no host with an address.
#[derive(Default)]
pub struct LeftOut {
    /// Each with its reason.
    nodes: Vec<String>,
    /// All Nodes dropping out together is more likely a wrong key than a cluster with no machines,
    /// so the balancer then keeps its members.
    pub is_everyone: bool,
}

impl LeftOut {
    pub fn refusal(&self) -> Option<Error> {
        let nodes = self.is_everyone.then(|| first_few(&self.nodes))?;
        let message = format!("no node can be a member, so the members stay as they are: {nodes}");
        Some(Error::transient(message).with_reason("NoEligibleNodes"))
    }

    pub fn notice(&self) -> Option<Notice> {
        let nodes =
            (!self.is_everyone && !self.nodes.is_empty()).then(|| first_few(&self.nodes))?;
        Some(Notice::warning("NodesLeftOut", format!("Left out of the balancer: {nodes}")))
    }
}

/// A balancer has no health check, so a Node that is not Ready would lose its share of the requests.
/// With none Ready, the control plane is the likelier fault, and all stay.
pub fn choose(mut nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
    nodes.retain(|node| node.may_be_member());
    if nodes.iter().any(|node| node.is_ready()) {
        nodes.retain(|node| node.is_ready());
    }
    nodes
}

/// A failed call is an error, and never leaves a Node out.
pub async fn resolve(
    hosts: &Hosts,
    listing: &Listing,
    nodes: &[Arc<Node>],
) -> Result<(Vec<Member>, LeftOut)> {
    hosts.require_any(listing)?;
    let (mut members, mut left_out) = (Vec::with_capacity(nodes.len()), LeftOut::default());
    for node in nodes {
        match address(hosts, listing, node).await? {
            Ok(address) => members.push(Member { node: node.name().to_owned(), address }),
            Err(why) => left_out.nodes.push(format!("{} ({why})", node.name())),
        }
    }
    left_out.is_everyone = members.is_empty() && !nodes.is_empty();
    Ok((members, left_out))
}

/// The first address of the Node's host, or why there is none.
async fn address(hosts: &Hosts, listing: &Listing, node: &Node) -> Result<Result<IpAddr, String>> {
    let host = match node.provider_id().map(identity::uuid) {
        // The Go provider goes by name alone, so a Node of another provider is a member too.
        None | Some(Ok(None)) => listing.named(node.name()),
        Some(Ok(Some(uuid))) => Ok(hosts.find(listing, uuid).await?),
        Some(Err(broken)) => Err(broken),
    };
    Ok(match host {
        Ok(Some(host)) => hosts
            .addresses(&host)
            .await?
            .first()
            .copied()
            .ok_or_else(|| "its host has no address".to_owned()),
        Ok(None) => Err("it has no Cattle host".to_owned()),
        Err(error) => Err(error.to_string()),
    })
}
