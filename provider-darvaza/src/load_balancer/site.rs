//! Which addresses a Service may have, given the pools and everyone else. Nothing here writes.

use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::kube_vip::{self, reason};
use ccm_core::{Error, Result, Service, ServicePort, first_few};

use super::annotations::{self, KUBE_VIP_ADDRESSES, POOL, sharing_key};
use super::history::{Assigned, is_in_our_care, written};
use super::index::{Hold, Index};
use super::kept::{Kept, Record};
use crate::pool::{self, Pool, family_of};
use crate::quote::quote;

/// The most Services that may exchange their addresses at once.
const LONGEST_CIRCLE: usize = 64;

/// The site as one Service sees it.
pub(super) struct Site<'a> {
    pub(super) service: &'a Service,
    /// The name of the address that it asks for.
    pub(super) name: Option<&'a str>,
    /// The other live Services that ask for that name.
    pub(super) sharers: Vec<Arc<Service>>,
    /// The Services that have its sharing key.
    pub(super) key_sharers: Vec<Arc<Service>>,
    pub(super) pools: &'a [Pool],
    pub(super) index: &'a mut Index,
    pub(super) kept: &'a Kept,
    /// The name of the Node that has an address.
    pub(super) node_at: &'a dyn Fn(IpAddr) -> Option<String>,
}

impl<'a> Site<'a> {
    /// The addresses that the Service has. Until we have confirmed them, they rest on its status,
    /// and so are not its own if we know them to be someone else's.
    pub(super) fn own(&self) -> Vec<IpAddr> {
        let announced = annotations::announced(self.service).unwrap_or_default();
        let is_copied = |address: IpAddr| {
            let mut rivals = self.index.rivals(self.service, address, Hold::Announced);
            rivals.any(|it| written(it).contains(&address) && !self.may_share(it))
        };
        // A restore of etcd can bring a Service back after its address has gone to another.
        let may_be_outdated = self.index.may_be_restored(self.service)
            && sharing_key(self.service).is_none()
            && Assigned::of(self.service).is_some_and(|it| it.name.is_none());
        let mut own = self.index.given(self.service);
        own.retain(|&address| match announced.contains(&address) {
            _ if may_be_outdated && self.is_kept_for_another(address) => false,
            _ if self.index.is_confirmed(self.service) => true,
            _ if self.is_kept_elsewhere(address) => false,
            // A kubelet may report an address that kube-vip has put on its Node.
            true => !is_copied(address),
            false => (self.node_at)(address).is_none(),
        });
        own
    }

    pub(super) fn named_record(&self) -> Option<&'a Record> {
        self.kept.by_key.get(&format!("{}/{}", self.service.metadata.namespace, self.name?))
    }

    /// The addresses that have the name which the Service asks for.
    pub(super) fn named(&self) -> Vec<IpAddr> {
        let has_name =
            |it: &&Arc<Service>| Assigned::of(it).is_none_or(|it| it.name.as_deref() == self.name);
        let shared = self.sharers.iter().filter(has_name).flat_map(|it| self.index.given(it));
        // A Service that is being deleted may have yet to write the record that keeps its address.
        let leaving = self.name.into_iter().flat_map(|_| self.index.leaving());
        let leaving = leaving.filter(|it| self.was_given_the_name(it));
        let left = leaving.flat_map(|it| self.index.given(it));
        let kept = self.named_record().into_iter().flat_map(|it| it.addresses.clone());
        kept.chain(shared).chain(left).collect()
    }

    fn was_given_the_name(&self, other: &Service) -> bool {
        other.metadata.namespace == self.service.metadata.namespace
            && self.name.is_some()
            && Assigned::of(other).is_some_and(|it| it.name.as_deref() == self.name)
    }

    /// Whether it is kept under a name that the Service does not ask for, and at another's wish.
    pub(super) fn is_kept_for_another(&self, address: IpAddr) -> bool {
        self.kept.at(address).is_some_and(|Record { mark, .. }| {
            Some(&*mark.name) != self.name && mark.service != self.service.metadata.name
        })
    }

    fn is_kept_elsewhere(&self, address: IpAddr) -> bool {
        self.kept.at(address).is_some_and(|it| it.mark.namespace != self.service.metadata.namespace)
    }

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
            let remedy = match self.name.filter(|_| self.named().contains(&address)) {
                Some(name) => format!("free it, or ask for another name than {name}"),
                None => format!("ask for another, or remove it from {places}"),
            };
            Err(Error::invalid(format!("{address} {why}")).remedy(remedy))
        };
        if let Some(node) = (self.node_at)(address) {
            return refuse(format!("is the address of Node {node}"));
        }
        if self.is_kept_elsewhere(address) {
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
        let is_named = self.kept.at(address).is_some() || (is_shared && self.name.is_some());
        match is_named || self.serving()?.iter().any(|pool| pool.contains(address)) {
            true => Ok(()),
            false => refuse(format!(
                "is in no pool of namespace {} that serves this Service",
                self.service.metadata.namespace
            )),
        }
    }

    /// Two Services may have one address in their statuses, as kube-vip's cloud provider allows. On
    /// one port, it is the Service's that we confirmed it for first.
    pub(super) fn may_stay(&self, address: IpAddr) -> Result<()> {
        self.staying(address).try_for_each(|rival| self.check_ports(rival, address))
    }

    /// The Service's ports that another had first on an address of its own.
    pub(super) fn taken_ports(&self, address: IpAddr) -> Vec<ServicePort> {
        let taken =
            self.staying(address).flat_map(|it| kube_vip::neighbours(it, Some(self.service)));
        let (taken, ports) = (Vec::from_iter(taken), self.service.spec.ports.iter());
        ports.filter(|port| taken.iter().any(|it| it.has(port))).cloned().collect()
    }

    fn staying(&self, address: IpAddr) -> impl Iterator<Item = &Service> {
        let rivals = self.index.rivals(self.service, address, Hold::Announced);
        rivals.filter(move |it| self.index.is_confirmed(it) && destination(it, address).is_none())
    }

    /// An address that Services with the same sharing key have, and that has room for this one.
    pub(super) fn shared_by_key(&self, family: &str) -> Option<IpAddr> {
        let addresses = self.key_sharers.iter().flat_map(|it| self.index.given(it));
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
        // A Service that is being deleted is no sharer, but it still has the name.
        self.was_given_the_name(other)
            || self.sharers.iter().any(|it| it.metadata.uid == other.metadata.uid)
            || sharing_key(other).is_some_and(|key| Some(key) == sharing_key(self.service))
    }

    fn check_ports(&self, other: &Service, address: IpAddr) -> Result<()> {
        let ports = &self.service.spec.ports;
        let is_there = self.index.given(self.service).contains(&address);
        for neighbour in kube_vip::neighbours(other, is_there.then_some(self.service)) {
            if let Some(port) = ports.iter().find(|port| neighbour.has(port)) {
                return Err(neighbour.conflict(&address.to_string(), port));
            }
        }
        Ok(())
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
    let mut requests = asked.into_iter().chain(annotations::announced(service).ok()).flatten();
    let is_paused = reason(service) == Some("Paused");
    requests
        .find(|request| family_of(request) == family_of(&held))
        .filter(|request| *request != held && is_in_our_care(service) && !is_paused)
}
