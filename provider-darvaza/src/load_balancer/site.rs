//! Which addresses a Service may have, given the pools and everyone else. Nothing here writes.

use std::net::IpAddr;

use ccm_core::{AddressClaim, Error, Result, Service, first_few};

use super::annotations::{self, KUBE_VIP_ADDRESSES, POOL, sharing_key};
use super::history::{is_confirmed, is_in_our_care};
use super::index::{Hold, Index};
use super::kept::Kept;
use crate::pool::{self, Pool, family_of};
use crate::quote::quote;

/// The most Services that may exchange their addresses at once.
const LONGEST_CIRCLE: usize = 64;

/// The site as one Service sees it.
pub(super) struct Site<'a> {
    pub(super) service: &'a Service,
    pub(super) claim: &'a AddressClaim,
    pub(super) pools: &'a [Pool],
    pub(super) index: &'a mut Index,
    pub(super) kept: &'a Kept,
    /// The name of the Node that has an address.
    pub(super) node_at: &'a dyn Fn(IpAddr) -> Option<String>,
}

impl<'a> Site<'a> {
    /// The pools that the Service may use.
    fn serving(&self) -> Result<Vec<&'a Pool>> {
        let mut pools = pool::serving(self.pools, &self.service.metadata);
        let Some(name) = annotations::pool(self.service) else { return Ok(pools) };
        let others = first_few(pools.iter().map(|pool| quote(&pool.name)));
        pools.retain(|pool| pool.name == name);
        match pools.is_empty() {
            true => Err(Error::invalid(format!("no pool {} serves this Service", quote(name)))
                .remedy(format_args!("set {} to one of [{others}]", POOL.name()))),
            false => Ok(pools),
        }
    }

    /// An address outside the pools is refused: in a status, it would draw the cluster's traffic for it.
    pub(super) fn may_take(&self, address: IpAddr, hold: Hold) -> Result<()> {
        let refuse = |why: String| {
            let places = format!(
                "spec.loadBalancerIP and annotations such as {}",
                KUBE_VIP_ADDRESSES.name()
            );
            Err(Error::invalid(format!("{address} {why}"))
                .remedy(format!("ask for another, or remove it from {places}")))
        };
        if let Some(node) = (self.node_at)(address) {
            return refuse(format!("is the address of Node {node}"));
        }
        let record = self.kept.at(address);
        if record.is_some_and(|record| !self.claim.is_within_reach(&record.mark)) {
            return refuse("is a named address of another namespace".to_owned());
        }
        let mut is_shared = false;
        for rival in self.index.rivals(self.service, address, hold) {
            if self.may_share(rival) {
                self.check_ports(rival, address)?;
                self.check_backends(rival, address)?;
                is_shared = true;
            } else if !self.waits_for_us(rival, address) {
                return refuse(format!("is in use by Service {}", rival.key()));
            }
        }
        let is_named = record.is_some() || (is_shared && self.claim.name().is_some());
        match is_named || self.serving()?.iter().any(|pool| pool.contains(address)) {
            true => Ok(()),
            false => refuse(format!(
                "is in no pool of namespace {} that serves this Service",
                self.service.metadata.namespace
            )),
        }
    }

    /// Two Services may have one address in their statuses, as kube-vip's cloud provider allows. On
    /// one port, it is the Service's that we gave it to, or else the older one's.
    pub(super) fn may_stay(&self, address: IpAddr) -> Result<()> {
        let rank = |it: &Service| {
            let is_given =
                self.index.handed_out(it).contains(&address) || is_confirmed(it, address);
            (!is_given, it.metadata.creation_timestamp.clone(), it.key())
        };
        let rivals = self.index.rivals(self.service, address, Hold::Announced);
        let mut seniors =
            rivals.filter(|rival| rank(rival) < rank(self.service) && !is_leaving(rival, address));
        seniors.try_for_each(|rival| self.check_ports(rival, address))
    }

    /// An address that Services with the same sharing key have, and that has room for this one.
    pub(super) fn shared_by_key(&self, family: &str) -> Option<IpAddr> {
        let addresses =
            self.index.sharers(sharing_key(self.service)?).flat_map(|it| self.index.given(it));
        let is_automatic = |address: &IpAddr| {
            self.drawable().is_ok_and(|pools| pools.iter().any(|it| it.contains(*address)))
        };
        let fits = |address: &IpAddr| {
            family_of(address) == family
                && is_automatic(address)
                && self.may_take(*address, Hold::Asked).is_ok()
        };
        addresses.filter(fits).min()
    }

    /// The lowest free address, and its pool.
    pub(super) fn draw(&mut self, family: &str) -> Result<(IpAddr, &'a str)> {
        let (kept, node_at, mut full) = (self.kept, self.node_at, Vec::new());
        let is_reserved = |address| kept.at(address).is_some() || node_at(address).is_some();
        for pool in self.drawable()? {
            let mut ranges = pool.ranges.iter().filter(|range| range.family() == family).peekable();
            full.extend(ranges.peek().map(|_| quote(&pool.name)));
            if let Some(address) =
                ranges.find_map(|range| self.index.first_free(range, is_reserved))
            {
                return Ok((address, &pool.name));
            }
        }
        Err(if full.is_empty() {
            let namespace = &self.service.metadata.namespace;
            Error::invalid(format!(
                "no pool has {family} addresses for namespace {namespace} and this Service"
            ))
            .remedy(format_args!("add one to the cloud-config, or name one in {}", POOL.name()))
        } else {
            Error::invalid(format!("no {family} address is free: pool {} is full", first_few(full)))
                .remedy("add addresses to the cloud-config, or delete a Service")
                .with_reason("PoolExhausted")
        })
    }

    fn drawable(&self) -> Result<Vec<&'a Pool>> {
        let mut pools = self.serving()?;
        pools.retain(|pool| pool.auto_assign || annotations::pool(self.service).is_some());
        Ok(pools)
    }

    fn may_share(&self, other: &Service) -> bool {
        self.claim.is_shared_with(other)
            || sharing_key(other).is_some_and(|key| Some(key) == sharing_key(self.service))
    }

    fn check_ports(&self, other: &Service, address: IpAddr) -> Result<()> {
        let mut ports = self.service.spec.ports.iter();
        let clash = ports.find(|own| {
            other.spec.ports.iter().any(|it| (it.port, it.protocol) == (own.port, own.protocol))
        });
        let Some(clash) = clash else { return Ok(()) };
        let problem = format!(
            "{address} has port {}/{} in use by Service {}",
            clash.port,
            clash.protocol,
            other.key()
        );
        Err(Error::invalid(problem)
            .remedy("choose another port or address")
            .with_reason("PortConflict"))
    }

    /// One Node announces an address, and under policy `Local` it must have the pods of every Service.
    fn check_backends(&self, other: &Service, address: IpAddr) -> Result<()> {
        let local_pods = |it: &Service| {
            (it.spec.external_traffic_policy == "Local").then(|| it.spec.selector.clone())
        };
        match local_pods(self.service) == local_pods(other) {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "{address} cannot be shared with Service {}",
                other.key()
            ))
            .remedy(
                "give both externalTrafficPolicy: Cluster, or both Local and the same selector",
            )),
        }
    }

    /// Whether `rival` would leave `address` if only this Service left its own, maybe through others.
    fn waits_for_us(&self, rival: &Service, address: IpAddr) -> bool {
        let (mut waiter, mut held) = (rival, address);
        for _ in 0..LONGEST_CIRCLE {
            let Some(wanted) = destination(waiter, held) else { return false };
            match self.index.rivals(waiter, wanted, Hold::Announced).next() {
                Some(next) if next.metadata.uid == self.service.metadata.uid => return true,
                Some(next) => (waiter, held) = (next, wanted),
                None => return false,
            }
        }
        false
    }
}

/// The address that a Service of ours has asked for in place of `held`.
fn destination(service: &Service, held: IpAddr) -> Option<IpAddr> {
    let asked = annotations::asked(service).ok().filter(|_| !annotations::asks_as_before(service));
    let mut wishes = asked.into_iter().chain(annotations::announced(service).ok()).flatten();
    let is_paused = service.status.conditions.iter().any(|condition| condition.reason == "Paused");
    wishes
        .find(|wish| family_of(wish) == family_of(&held))
        .filter(|wish| *wish != held && is_in_our_care(service) && !is_paused)
}

fn is_leaving(service: &Service, address: IpAddr) -> bool {
    destination(service, address).is_some()
}
