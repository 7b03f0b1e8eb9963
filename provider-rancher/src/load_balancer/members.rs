//! From Nodes to the addresses that a balancer forwards to.

use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{Error, Node, Notice, Result, first_few};
use tokio::time::Instant;

use super::desired::Member;
use crate::instances::hosts::{Hosts, Listing};
use crate::instances::identity;

/// A balancer has no health check, so a Node that is not Ready would lose its share of the requests.
/// With none Ready, the control plane is the likelier fault, and all stay.
pub fn choose(mut nodes: Vec<Arc<Node>>) -> Vec<Arc<Node>> {
    nodes.retain(|node| node.may_be_member());
    if nodes.iter().any(|node| node.is_ready()) {
        nodes.retain(|node| node.is_ready());
    }
    nodes
}

/// The members, and a warning about the Nodes that were left out.
///
/// A failed call is an error and never leaves a Node out. Neither do all Nodes drop out together:
/// that is more likely a wrong key than a cluster with no machines.
pub async fn resolve(
    hosts: &Hosts,
    nodes: &[Arc<Node>],
    since: Instant,
) -> Result<(Vec<Member>, Option<Notice>)> {
    let listing = hosts.since(since).await?;
    hosts.require_any(&listing)?;
    let (mut members, mut left_out) = (Vec::with_capacity(nodes.len()), Vec::new());
    for node in nodes {
        match address(hosts, &listing, node).await? {
            Ok(address) => members.push(Member { node: node.name().to_owned(), address }),
            Err(why) => left_out.push(format!("{} ({why})", node.name())),
        }
    }
    if left_out.is_empty() {
        return Ok((members, None));
    }
    let left_out = first_few(&left_out);
    if members.is_empty() {
        return Err(Error::transient(format!(
            "no node can be a member, so the balancer is left as it is: {left_out}"
        ))
        .with_reason("NoEligibleNodes"));
    }
    Ok((
        members,
        Some(Notice::warning("NodesLeftOut", format!("Left out of the balancer: {left_out}"))),
    ))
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
