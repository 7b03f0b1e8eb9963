//! From Nodes to the addresses that a balancer forwards to.

use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{Desired, Node, Result};

use crate::instances::hosts::{Hosts, Listing};
use crate::instances::identity;

const NO_ADDRESS: &str = "its host has no address";

/// A node, and its host's first address.
#[derive(Clone, Debug)]
pub struct Member {
    pub node: String,
    pub address: IpAddr,
    /// A spare has no pod of a `Local` Service. It gets an external service and a link but no rule,
    /// so that a pod which moves there need not wait for Cattle to register and activate one.
    pub is_spare: bool,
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

/// The members and the spares, and the members that have no host with an address, each with its
/// reason. A failed call is an error, and never leaves a Node out.
pub async fn resolve(
    hosts: &Hosts,
    listing: &Listing,
    desired: &Desired,
) -> Result<(Vec<Member>, Vec<String>)> {
    hosts.require_any(listing)?;
    let (mut members, mut left_out) = (Vec::with_capacity(desired.members.len()), Vec::new());
    let spares = desired.spares.iter().map(|node| (node, true));
    for (node, is_spare) in desired.members.iter().map(|node| (node, false)).chain(spares) {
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
            Ok(address) => members.push(Member { node: node.name().to_owned(), address, is_spare }),
            Err(_) if is_spare => {}
            Err(why) => left_out.push(format!("{} ({why})", node.name())),
        }
    }
    Ok((members, left_out))
}
