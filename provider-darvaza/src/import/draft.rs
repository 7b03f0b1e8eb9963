//! The cloud-config that `import` builds up.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ccm_core::serde_json::{Value, json};
use ccm_core::{Error, Node, Result, excerpt, first_few};
use ipnet::{IpNet, Ipv4Net};

use crate::config::Config;
use crate::pool::Pool;

/// A larger range is not cut around every .0 and .255.
const MOST_PIECES: u32 = 256;

/// The pools as the cloud-config has them, and what it cannot say.
#[derive(Default)]
pub(super) struct Import {
    pub(super) pools: Vec<Vec<(&'static str, Value)>>,
    pub(super) losses: Vec<String>,
}

impl Import {
    /// Values are written as JSON, so that they stay text whatever they hold.
    pub(super) fn render(mut self, nodes: &[Arc<Node>]) -> Result<String> {
        let mut config = "pools:\n".to_owned();
        for (index, (key, value)) in self.pools.iter().flat_map(|pool| pool.iter().enumerate()) {
            let _ = writeln!(config, "  {} {key}: {value}", if index == 0 { '-' } else { ' ' });
        }
        let explain = |error: Error| {
            let remedy = "change them where they are now and import again, or write the cloud-config by hand";
            error.context("the pools cannot be carried over as they are").remedy(remedy)
        };
        for pool in Config::parse(&config).map_err(explain)?.pools {
            self.check_nodes(&pool, nodes).map_err(explain)?;
        }
        let notes =
            self.losses.iter().map(|loss| format!("# Not carried over: {}\n", excerpt(loss)));
        Ok(notes.chain([config]).collect())
    }

    /// A Node's address is never handed out, so it is an error if a pool has no other.
    fn check_nodes(&mut self, pool: &Pool, nodes: &[Arc<Node>]) -> Result<()> {
        let addresses = nodes.iter().flat_map(|node| &node.status.addresses);
        let taken = addresses.filter_map(|it| it.ip()).filter(|ip| pool.contains(*ip));
        let (taken, name) = (BTreeSet::from_iter(taken), &pool.name);
        let list = first_few(&taken);
        let loss = format!("pool {name} has {list}, and a Node's address is never handed out");
        if pool.ranges.iter().all(|it| taken.range(it.addresses()).count() as u128 == it.size()) {
            return Err(Error::invalid(loss));
        }
        self.losses.extend(taken.first().map(|_| loss));
        Ok(())
    }

    /// The same addresses in our terms, where a CIDR lacks its ends. `skips_ends` leaves out every
    /// IPv4 address that ends in .0 or .255.
    pub(super) fn addresses(&mut self, pool: &str, entries: &[&str], skips_ends: bool) -> Value {
        let mut ranges = Vec::new();
        for entry in entries.iter().map(|entry| entry.trim()) {
            match (ipv4_ends(entry), entry.parse::<IpNet>()) {
                (Some((first, _)), _) if first.is_unspecified() => {
                    self.losses.push(format!("pool {pool} has {entry}, which means DHCP; annotate such Services with kube-vip.io/loadbalancerIPs: 0.0.0.0"));
                }
                (Some((first, last)), _) if skips_ends => match without_ends(first, last) {
                    Some(pieces) => ranges.extend(pieces),
                    None => {
                        self.losses.push(format!(
                            "pool {pool} no longer avoids .0 and .255 within {entry}"
                        ));
                        ranges.push(entry.to_owned());
                    }
                },
                (_, Ok(network)) => {
                    ranges.push(format!("{}-{}", network.network(), network.broadcast()))
                }
                _ => ranges.push(entry.to_owned()),
            }
        }
        json!(ranges)
    }
}

fn ipv4_ends(entry: &str) -> Option<(Ipv4Addr, Ipv4Addr)> {
    match entry.split_once('-') {
        Some((first, last)) => first.trim().parse().ok().zip(last.trim().parse().ok()),
        None => {
            entry.parse::<Ipv4Net>().ok().map(|network| (network.network(), network.broadcast()))
        }
    }
}

fn without_ends(first: Ipv4Addr, last: Ipv4Addr) -> Option<Vec<String>> {
    let (first, last) = (first.to_bits(), last.to_bits());
    let piece = |block: u32| {
        let (from, to) = (first.max(block << 8 | 1), last.min(block << 8 | 254));
        (from <= to).then(|| format!("{}-{}", Ipv4Addr::from_bits(from), Ipv4Addr::from_bits(to)))
    };
    let blocks = first >> 8..=last >> 8;
    (blocks.end().saturating_sub(*blocks.start()) < MOST_PIECES)
        .then(|| blocks.filter_map(piece).collect())
}

pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_keeps_exactly_its_addresses() {
        for (entry, skips_ends, expected) in [
            ("192.0.2.8/30", false, json!(["192.0.2.8-192.0.2.11"])),
            ("2001:db8::/126", true, json!(["2001:db8::-2001:db8::3"])),
            ("10.0.0.0/23", true, json!(["10.0.0.1-10.0.0.254", "10.0.1.1-10.0.1.254"])),
            ("10.0.0.250 - 10.0.1.0", true, json!(["10.0.0.250-10.0.0.254"])),
        ] {
            let mut import = Import::default();
            assert_eq!(import.addresses("a", &[entry], skips_ends), expected);
            assert!(import.losses.is_empty());
        }
        let mut import = Import::default();
        assert_eq!(
            import.addresses("a", &["10.0.0.0/8", "0.0.0.0/32"], true),
            json!(["10.0.0.0/8"])
        );
        assert_eq!(import.losses.len(), 2);
    }
}
