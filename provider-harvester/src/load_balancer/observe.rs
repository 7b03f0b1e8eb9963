//! Gathers what a plan is decided by, from the watch caches.

use std::sync::{Arc, Mutex};

use ccm_core::{
    Address, AddressClaim, AddressMark, Cluster, Error, Goal, Index, Link, Locked, Neighbour, Read,
    Request, Result, Service, kube_vip,
};
use tokio::time::Instant;

use super::annotations::PRIMARY;
use super::booking::Clock;
use super::desired::network_of;
use super::ownership::{
    address_of, is_copy, is_handed_over, made_under, mark_of, name_mark, name_under, owned_by,
    service_of, was_given,
};
use super::sharing::{self, Primary};
use crate::api::{Balancer, Host};
use crate::config::Config;
use crate::network_mapping::NetworkMapping;

#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The load balancers that concern the goal, each with what the core is told of its address.
    pub balancers: Vec<(Arc<Balancer>, Address)>,
    /// The live Services that share the Service's address, or ask to.
    pub secondaries: Vec<Arc<Service>>,
    /// The Service that it names as its primary, if that exists.
    pub primary: Option<Primary>,
    /// The load balancers that this cluster made for earlier Services of the same name.
    pub predecessors: Vec<Arc<Balancer>>,
    /// The guest interface of the network that it asks for.
    pub interface: Option<String>,
    /// Why that network has no interface.
    pub unmapped: Option<Error>,
    /// Whether a Service whose load balancer is to go has only changed its type.
    pub lives_on: bool,
    /// Whether kube-vip announces only the Services that have our record of their address.
    pub needs_record: bool,
    pub announcement: kube_vip::Announcement,
}

pub struct Observer {
    pub config: Arc<Config>,
    pub host: Host,
    pub cluster: Cluster,
    pub mapping: NetworkMapping,
    pub secondaries_by_primary: Index<Service>,
    /// The live LoadBalancer Services, by the address that kube-vip is told to announce.
    pub users_by_address: Index<Service>,
    balancers_by_service: Index<Balancer>,
    balancers_by_address: Index<Balancer>,
    balancers_by_name: Index<Balancer>,
    last_change: Mutex<Instant>,
}

impl Observer {
    pub fn new(
        config: &Arc<Config>,
        host: &Host,
        cluster: &Cluster,
        mapping: &NetworkMapping,
    ) -> Self {
        Self {
            config: config.clone(),
            host: host.clone(),
            cluster: cluster.clone(),
            mapping: mapping.clone(),
            secondaries_by_primary: cluster.services().index(sharing::primaries_of),
            users_by_address: cluster.services().index(|service| {
                let is_live = service.is_load_balancer() && !service.metadata.is_terminating();
                Vec::from_iter(kube_vip::told(service).filter(|_| is_live).map(str::to_owned))
            }),
            balancers_by_service: host.balancers.index(|it| Vec::from_iter(service_of(it))),
            balancers_by_address: host.balancers.index(|it| vec![it.allocated_ip.clone()]),
            balancers_by_name: host
                .balancers
                .index(|it| Vec::from_iter(name_mark(it).map(|it| it.key()))),
            last_change: Mutex::new(Instant::now()),
        }
    }

    pub fn record_change(&self) {
        *self.last_change.locked() = Instant::now();
    }

    pub fn clock(&self) -> Clock {
        // A failing watch is silent whatever Harvester is doing.
        if self.host.balancers.failure().is_some() {
            self.record_change();
        }
        let last_change = *self.last_change.locked();
        Clock { now: Instant::now(), last_change }
    }

    /// A Service's load balancers, the one in use first.
    pub fn balancers_of(&self, service: &Service) -> Vec<Arc<Balancer>> {
        let mut candidates = self.balancers_by_service.find(&service.key());
        // Someone may have removed its labels.
        let name = name_under(&self.config.cluster_name, service);
        candidates.extend(self.host.cached(&self.host.balancers, &name));
        owned_by(service, candidates, &self.config)
    }

    pub async fn observe(&self, request: &Request<'_>) -> Result<Observed> {
        let services = self.cluster.services();
        tokio::try_join!(self.host.synced(&self.host.balancers), services.synced())?;
        if request.read == Read::Direct {
            self.refresh(request).await?;
        }
        let mut observed = Observed { balancers: self.find(request), ..Observed::default() };
        let Some(service) = request.goal.service() else { return Ok(observed) };
        let (key, uid) = (service.key(), &service.metadata.uid);
        let present = services.get(&key);
        // The secondaries may name a Service that has replaced this one.
        if present.as_ref().is_none_or(|it| it.metadata.uid == *uid) {
            observed.secondaries = self.secondaries_by_primary.find(&key);
            observed.lives_on =
                present.is_some_and(|it| !it.metadata.is_terminating() && !it.is_load_balancer());
        }
        if request.goal.desired().is_some() && !network_of(service).is_empty() {
            let interface = self.mapping.interface(network_of(service)).await?.transpose();
            (observed.unmapped, observed.interface) =
                (interface.clone().err(), interface.unwrap_or_default());
        }
        let primary = sharing::primary_of(service).ok().flatten().and_then(|it| services.get(&it));
        observed.primary = primary.map(|service| {
            let balancer =
                self.balancers_of(&service).into_iter().chain(self.holders(&service)).next();
            let sharers = balancer.as_ref().map(|it| self.sharers(it, Some(&*service)));
            let secondaries = self.secondaries_by_primary.find(&service.key());
            Primary { service, balancer, secondaries, sharers: sharers.unwrap_or_default() }
        });
        observed.predecessors = self.balancers_by_service.find(&key);
        observed.predecessors.retain(|it| {
            mark_of(it) == Some(request.cluster_id)
                && made_under(it, service, &self.config).is_none()
                && name_mark(it).is_none()
        });
        Ok(observed)
    }

    /// Reads from Harvester itself what the cache does not show.
    async fn refresh(&self, request: &Request<'_>) -> Result<()> {
        let (host, goal, found) = (&self.host, request.goal, self.find(request));
        // A create needs no such read: if the cache trails a lost response, it is a conflict.
        if let Goal::Delete(service) = goal
            && self.balancers_of(service).is_empty()
        {
            host.fetch(&host.balancers, &name_under(&self.config.cluster_name, service)).await?;
        }
        // A load balancer can bear the name of another Service or cluster, so only a listing finds it.
        if found.iter().all(|(_, address)| address.link == Link::Remembered) {
            let [_, namespace_label, name_label, ..] = AddressMark::LABELS;
            let has_address = goal.service().and_then(address_of).is_some();
            let selector = match request.address.name() {
                _ if has_address && goal.desired().is_some() => String::new(),
                Some((namespace, _)) if has_address => format!("{namespace_label}={namespace}"),
                Some((namespace, name)) => {
                    format!("{namespace_label}={namespace},{name_label}={name}")
                }
                None => return Ok(()),
            };
            host.refresh_balancers(&selector).await?;
        }
        Ok(())
    }

    fn find(&self, request: &Request<'_>) -> Vec<(Arc<Balancer>, Address)> {
        let (goal, claim) = (request.goal, request.address);
        let mut linked = match goal {
            Goal::Discard(orphan) if orphan.named.is_none() => {
                let balancer = self.host.cached(&self.host.balancers, &orphan.id);
                Vec::from_iter(balancer.map(|it| (it, Link::Own, false)))
            }
            _ => goal.service().map(|it| self.linked_to(it, claim)).unwrap_or_default(),
        };
        let named = claim.key().map(|key| self.balancers_by_name.find(&key)).unwrap_or_default();
        let named =
            named.into_iter().filter(|it| name_mark(it).is_some_and(|it| claim.is_for(&it)));
        linked.extend(named.map(|it| (it, Link::Named, false)));
        let mut found: Vec<(Arc<Balancer>, Address)> = Vec::new();
        for (balancer, link, is_anothers) in linked {
            if found.iter().all(|(other, _)| other.meta.name != balancer.meta.name) {
                let mut address = Address::new(&balancer.allocated_ip, link, name_mark(&balancer));
                (address.is_anothers, address.neighbours) =
                    (is_anothers, self.neighbours(&balancer, goal));
                found.push((balancer, address));
            }
        }
        found
    }

    /// What leads from a Service to each load balancer, and whether that was made for another.
    fn linked_to(
        &self,
        service: &Service,
        claim: &AddressClaim,
    ) -> Vec<(Arc<Balancer>, Link, bool)> {
        // Only the first is in use. A spare one has no claim to the Service's address name.
        let links = std::iter::once(Link::Own).chain(std::iter::repeat(Link::Remembered));
        let (lost, own): (Vec<_>, Vec<_>) = self
            .balancers_of(service)
            .into_iter()
            .partition(|it| is_handed_over(it, claim, &self.config));
        // A Service stays on a named address that it was given, whatever it names now, and even if
        // it got a load balancer of its own while listings left that address out.
        let is_given = |it: &Arc<Balancer>| {
            name_mark(it).is_some_and(|it| claim.owns(&it)) && was_given(service, it)
        };
        let (given, others): (Vec<_>, Vec<_>) =
            self.holders(service).into_iter().chain(lost).partition(is_given);
        let own = given.into_iter().chain(own).zip(links).map(|(it, link)| (it, link, false));
        own.chain(others.into_iter().map(|it| (it, Link::Remembered, true))).collect()
    }

    /// The load balancers that have the address at which a Service is announced, unless it has that
    /// address from a primary.
    fn holders(&self, service: &Service) -> Vec<Arc<Balancer>> {
        let address =
            kube_vip::told(service).or(address_of(service)).filter(|it| *it != kube_vip::DHCP);
        let address = address.filter(|_| sharing::attached_to(service).is_none());
        address.map(|it| self.balancers_by_address.find(it)).unwrap_or_default()
    }

    /// The Services on a named address, apart from `service` and its secondaries.
    fn sharers(&self, balancer: &Balancer, service: Option<&Service>) -> Vec<Arc<Service>> {
        let Some(mark) = name_mark(balancer) else { return Vec::new() };
        let mut users = self.users_by_address.find(&balancer.allocated_ip);
        users.retain(|user| {
            user.metadata.namespace == mark.namespace
                && !is_copy(user, balancer)
                && service.is_none_or(|it| {
                    it.metadata.uid != user.metadata.uid && !sharing::is_attached(user, &it.key())
                })
        });
        users
    }

    /// The ports of the other Services on a named address.
    fn neighbours(&self, balancer: &Balancer, goal: Goal<'_>) -> Vec<Neighbour> {
        // A Service that becomes a secondary leaves the address, and must see all that stay on it.
        let holder = goal.desired().map(|it| &*it.service).filter(|it| {
            kube_vip::told(it) == Some(balancer.allocated_ip.as_str())
                && !is_copy(it, balancer)
                && PRIMARY.get(&it.metadata).is_none()
        });
        let users = self.sharers(balancer, goal.service());
        users.iter().flat_map(|user| kube_vip::neighbours(user, holder)).collect()
    }
}
