//! Harvester's address pools: which pool serves a load balancer, and which address it gets.
//!
//! A cloud provider may not read `IPPool` objects, so the pools live in memory. The failure texts
//! are Harvester's own, because they are all that a provider ever learns about a pool.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde_json::{Value, json};

/// A way in which Harvester's controller falls behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Every booking fails as a duplicate, as it did in older releases.
    Jammed,
    /// Every booking loses to another write of the pool.
    Contended,
    /// It books, but the write of the status waits in its client's rate limiter.
    SlowToRecord,
    /// The write of its finalizer waits there.
    SlowToFinalize,
}

/// Whom a load balancer belongs to; also one entry of a pool's scope, where `*` matches anything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tenant {
    /// The Rancher project.
    pub project: String,
    /// The Harvester namespace.
    pub namespace: String,
    /// The guest cluster.
    pub cluster: String,
}

impl Tenant {
    fn everyone() -> Self {
        Self { project: "*".into(), namespace: "*".into(), cluster: "*".into() }
    }

    fn admits(&self, asker: &Tenant, blank_is_wildcard: bool) -> bool {
        let fits = |scope: &str, value: &str| scope == value || scope == "*" || value == "*";
        let fits_loosely = |scope: &str, value: &str| {
            fits(scope, value) || (blank_is_wildcard && scope.is_empty())
        };
        fits(&self.namespace, &asker.namespace)
            && fits_loosely(&self.project, &asker.project)
            && fits_loosely(&self.cluster, &asker.cluster)
    }
}

/// One range of addresses and the rule that selects it.
#[derive(Clone, Debug)]
pub struct Pool {
    name: String,
    first: Ipv4Addr,
    size: u32,
    network: String,
    scope: Tenant,
    priority: i32,
    /// Offset of the address to try next.
    cursor: u32,
    booked: BTreeMap<Ipv4Addr, String>,
    history: BTreeMap<Ipv4Addr, String>,
}

impl Pool {
    /// The global pool, which serves every network and tenant that no other pool serves.
    pub fn global(name: &str, first: Ipv4Addr, size: u32) -> Self {
        Self {
            name: name.into(),
            first,
            size,
            network: String::new(),
            scope: Tenant::everyone(),
            priority: 0,
            cursor: 0,
            booked: BTreeMap::new(),
            history: BTreeMap::new(),
        }
    }

    /// Narrows the pool to one network and tenant. Of several that match, the highest priority wins.
    pub fn scoped(self, network: &str, scope: Tenant, priority: i32) -> Self {
        Self { network: network.into(), scope, priority, ..self }
    }

    /// The `IPPool` for Harvester's own controller.
    pub(crate) fn object(&self) -> Value {
        let ([a, b, ..], Tenant { project, namespace, cluster }) =
            (self.first.octets(), &self.scope);
        let (subnet, last) = (format!("{a}.{b}.0.0/16"), self.at(self.size.saturating_sub(1)));
        json!({
            "apiVersion": "loadbalancer.harvesterhci.io/v1beta1",
            "kind": "IPPool",
            "metadata": { "name": self.name },
            "spec": {
                "ranges": [{ "subnet": subnet, "rangeStart": self.first, "rangeEnd": last }],
                "selector": {
                    "network": self.network,
                    "priority": self.priority,
                    "scope": [{ "project": project, "namespace": namespace, "guestCluster": cluster }],
                },
            },
        })
    }

    fn is_global(&self) -> bool {
        self.scope == Tenant::everyone()
    }

    fn at(&self, offset: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.first.to_bits() + offset % self.size.max(1))
    }

    fn failure(&self, cause: &str) -> String {
        format!("fail to get ip from pool {}, error: {cause}", self.name)
    }

    fn duplicate(&self, ip: Ipv4Addr, owner: &str) -> String {
        self.failure(&format!(
            "{ip} has been allocated to {owner}, duplicate allocation is not allowed"
        ))
    }

    fn book(&mut self, owner: &str) -> Result<Ipv4Addr, String> {
        if let Some(ip) = held_by(&self.booked, owner) {
            // The status write after an earlier booking was lost. Harvester frees it and retries.
            self.booked.remove(&ip);
            return Err(self.duplicate(ip, owner));
        }
        let next_free = || {
            (self.cursor..self.cursor + self.size)
                .map(|offset| self.at(offset))
                .find(|ip| !self.booked.contains_key(ip))
        };
        let ip = held_by(&self.history, owner).or_else(next_free).ok_or_else(|| {
            let last = self.at(self.size.saturating_sub(1));
            self.failure(&format!("no IP addresses available in range set: {}-{last}", self.first))
        })?;
        self.history.remove(&ip);
        self.booked.insert(ip, owner.into());
        self.cursor = ip.to_bits() - self.first.to_bits() + 1;
        Ok(ip)
    }
}

fn held_by(table: &BTreeMap<Ipv4Addr, String>, owner: &str) -> Option<Ipv4Addr> {
    table.iter().find(|(_, holder)| *holder == owner).map(|(ip, _)| *ip)
}

/// Every pool of the Harvester cluster.
#[derive(Default)]
pub(crate) struct Pools {
    all: Vec<Pool>,
    pub trouble: Option<Trouble>,
    /// The statuses that are yet to be written, by their load balancer's UID.
    pub unrecorded: BTreeMap<String, Value>,
}

impl Pools {
    pub fn new(pools: Vec<Pool>) -> Self {
        Self { all: pools, ..Self::default() }
    }

    pub fn add(&mut self, pool: Pool) {
        self.all.push(pool);
    }

    /// The name of the pool that serves `tenant` on `network`.
    pub fn select(&self, network: &str, tenant: &Tenant) -> Result<String, String> {
        let best = |blank_is_wildcard| {
            self.all
                .iter()
                .filter(|pool| !pool.is_global() && pool.network == network)
                .filter(|pool| pool.scope.admits(tenant, blank_is_wildcard))
                .max_by_key(|pool| pool.priority)
        };
        let global = || self.all.iter().find(|pool| pool.is_global());
        let pool = best(false).or_else(global).or_else(|| best(true));
        pool.map(|pool| pool.name.clone()).ok_or_else(|| {
            let Tenant { project, namespace, cluster } = tenant;
            format!(
                "no matched IPPool with requirement \
                 &{{Network:{network} Project:{project} Namespace:{namespace} Cluster:{cluster}}}"
            )
        })
    }

    /// Books an address of `pool` for `owner`, which is a load balancer's `namespace/name`.
    pub fn book(&mut self, pool: &str, owner: &str) -> Result<Ipv4Addr, String> {
        let found = self.all.iter_mut().find(|candidate| candidate.name == pool);
        let found = found.ok_or_else(|| format!("fail to get allocator {pool}"))?;
        match self.trouble {
            Some(Trouble::Jammed) => Err(found.duplicate(found.first, owner)),
            Some(Trouble::Contended) => {
                Err(found.failure(&format!("fail to reserve {} into {pool}", found.first)))
            }
            _ => found.book(owner),
        }
    }

    /// Frees `owner`'s address, and remembers it in case the same name comes back.
    pub fn release(&mut self, owner: &str) {
        for pool in &mut self.all {
            if let Some(ip) = held_by(&pool.booked, owner) {
                pool.booked.remove(&ip);
                pool.history.insert(ip, owner.into());
            }
        }
    }

    /// Every booked address with its owner.
    pub fn bookings(&self) -> BTreeMap<Ipv4Addr, String> {
        self.all.iter().flat_map(|pool| pool.booked.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);

    fn tenant(project: &str, namespace: &str, cluster: &str) -> Tenant {
        Tenant { project: project.into(), namespace: namespace.into(), cluster: cluster.into() }
    }

    #[test]
    fn selects_an_exact_scope_then_the_global_pool_then_a_blank_scope() {
        let pool = |name| Pool::global(name, FIRST, 1);
        let asker = tenant("p", "ns", "guest");
        let mut pools = Pools::default();
        assert_eq!(
            pools.select("ns/net", &asker).unwrap_err(),
            "no matched IPPool with requirement &{Network:ns/net Project:p Namespace:ns Cluster:guest}"
        );
        for (added, chosen) in [
            (pool("blank").scoped("ns/net", tenant("", "ns", ""), 9), "blank"),
            (pool("global"), "global"),
            (pool("elsewhere").scoped("ns/other", asker.clone(), 9), "global"),
            (pool("exact").scoped("ns/net", asker.clone(), 1), "exact"),
            (pool("preferred").scoped("ns/net", tenant("*", "ns", "*"), 2), "preferred"),
        ] {
            pools.add(added);
            assert_eq!(pools.select("ns/net", &asker).unwrap(), chosen);
        }
    }

    #[test]
    fn hands_out_addresses_in_turn_and_gives_a_returning_name_its_old_one() {
        let mut pools = Pools::new(vec![Pool::global("p", FIRST, 3)]);
        let book = |pools: &mut Pools, owner| pools.book("p", owner).map(|ip| ip.octets()[3]);
        assert_eq!(book(&mut pools, "a"), Ok(10));
        assert_eq!(book(&mut pools, "b"), Ok(11));
        pools.release("a");
        assert_eq!(book(&mut pools, "a"), Ok(10));
        pools.release("a");
        assert_eq!(book(&mut pools, "c"), Ok(12));
        assert_eq!(book(&mut pools, "d"), Ok(10));
        assert!(book(&mut pools, "a").unwrap_err().ends_with("set: 192.0.2.10-192.0.2.12"));
    }

    #[test]
    fn a_second_booking_fails_once_and_frees_the_first() {
        let mut pools = Pools::new(vec![Pool::global("p", FIRST, 1)]);
        pools.book("p", "a").unwrap();
        assert!(pools.book("p", "a").unwrap_err().contains("duplicate allocation"));
        assert_eq!(pools.book("p", "a"), Ok(FIRST));
    }
}
