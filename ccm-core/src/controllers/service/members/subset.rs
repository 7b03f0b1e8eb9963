//! A stable subset of the Nodes, by rendezvous hashing.
//!
//! Each Service ranks the Nodes of each zone in an order of its own, and takes from the zones in
//! turn. So Services spread over the Nodes, and a Node that joins or goes changes at most one member.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Node;

const ZONE: &str = "topology.kubernetes.io/zone";

/// At most `limit` of the Nodes, in their order. Those with the least `doubt` are taken first.
pub(super) fn choose<D: Copy + Ord>(
    uid: &str,
    nodes: Vec<Arc<Node>>,
    limit: usize,
    doubt: impl Fn(&Node) -> D,
) -> Vec<Arc<Node>> {
    let seed = score(0, uid);
    let mut groups: BTreeMap<(D, &str), Vec<(u64, usize)>> = BTreeMap::new();
    for (index, node) in nodes.iter().enumerate() {
        let group = (doubt(node), node.metadata.label(ZONE).unwrap_or_default());
        groups.entry(group).or_default().push((score(seed, node.name()), index));
    }
    let mut ranked = Vec::new();
    for ((doubt, zone), group) in groups {
        let (zone, best) = (score(seed, zone), lowest(group, limit).into_iter().enumerate());
        ranked.extend(best.map(|(rank, (_, index))| (doubt, rank, zone, index)));
    }
    let mut chosen: Vec<usize> = lowest(ranked, limit).iter().map(|&(.., index)| index).collect();
    chosen.sort_unstable();
    chosen.into_iter().filter_map(|index| nodes.get(index).cloned()).collect()
}

/// The lowest `count` items, sorted.
fn lowest<T: Ord>(mut items: Vec<T>, count: usize) -> Vec<T> {
    if items.len() > count {
        items.select_nth_unstable(count);
        items.truncate(count);
    }
    items.sort_unstable();
    items
}

/// FNV-1a, then SplitMix64's finalizer. Live load balancers hold the members that it picks, so it
/// never changes, which the standard library does not promise of its hash.
fn score(seed: u64, text: &str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let mut hash = text.bytes().fold(seed ^ 0xcbf2_9ce4_8422_2325, step);
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}
