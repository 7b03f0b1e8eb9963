//! From Nodes to the addresses that a balancer forwards to.

use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{Node, Result};

use crate::instances::hosts::{Hosts, Listing};
use crate::instances::identity;

const NO_ADDRESS: &str = "its host has no address";

/// A node, and its host's first address.
#[derive(Clone, Debug)]
pub struct Member {
    pub node: String,
    pub address: IpAddr,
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

/// The members, and the Nodes that have no host with an address, each with its reason. A failed
/// call is an error, and never leaves a Node out.
pub async fn resolve(
    hosts: &Hosts,
    listing: &Listing,
    nodes: &[Arc<Node>],
) -> Result<(Vec<Member>, Vec<String>)> {
    hosts.require_any(listing)?;
    let (mut members, mut left_out) = (Vec::with_capacity(nodes.len()), Vec::new());
    for node in nodes {
        let host = match node.provider_id().map(identity::uuid) {
            // The Go provider goes by name alone, so a Node of another provider is a member too.
            None | Some(Ok(None)) => listing.named(node.name()),
            Some(Ok(Some(uuid))) => Ok(hosts.find(listing, uuid).await?),
            Some(Err(broken)) => Err(broken),
        };
        let address = match host {
            Ok(Some(host)) => {
                hosts.addresses(&host).await?.first().copied().ok_or(NO_ADDRESS.into())
            }
            Ok(None) => Err("it has no Cattle host".to_owned()),
            Err(error) => Err(error.to_string()),
        };
        match address {
            Ok(address) => members.push(Member { node: node.name().to_owned(), address }),
            Err(why) => left_out.push(format!("{} ({why})", node.name())),
        }
    }
    Ok((members, left_out))
}
