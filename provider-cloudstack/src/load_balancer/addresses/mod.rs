//! Finds a Service's public address: by its rules, its request, its tag, its status, its name, or
//! the note that was written before it was acquired. A new one is acquired only when all of them fail.
//!
//! Only an address in state `Allocated` takes rules. One that a job is moving is waited for, and one
//! that no job will ever move is given up.

mod recovery;

use std::net::Ipv4Addr;
use std::sync::Arc;

use ccm_core::{AddressClaim, Error, NewAddress, Request, Result, Service};
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::annotations::{self, ACQUIRING_SINCE};
use super::desired::Desired;
use super::marks::{self, OWNER_TAG, Owner};
use super::names::BaseName;
use super::naming::{self, Naming};
use super::observe::{Depth, Frontend, Listing, Observer, TAGGING};
use super::operation::Acquisition;
use super::ownership::{Evidence, Ownership};
use super::state::{SyncState, SyncStates};
use crate::api::{Address, AddressState, IN_ANY_STATE, Network, Rule};

/// A listing shows only the caller's own jobs, so for this long after a request one is assumed.
const UNLISTED_JOB_TIME: SignedDuration = SignedDuration::from_mins(2);

/// The address to serve on.
#[derive(Debug)]
pub enum Target {
    Held(Box<Frontend>, Ownership),
    Missing(Acquisition),
}

impl Target {
    pub fn frontend(&self) -> Option<&Frontend> {
        match self {
            Self::Held(frontend, _) => Some(frontend),
            Self::Missing(_) => None,
        }
    }

    /// Empty if any address will do.
    pub fn ip(&self) -> &str {
        match self {
            Self::Held(frontend, _) => &frontend.address.ip,
            Self::Missing(acquisition) => acquisition.ip().unwrap_or_default(),
        }
    }
}

/// What a search ends with.
#[derive(Debug)]
pub enum Found<T> {
    Ready(T),
    /// Nothing can be decided yet, for this reason.
    Waiting(String),
    /// The Service's own, in a state that takes no rules. It has to be released first.
    Stuck(Box<Address>),
    /// It fits a request whose response was lost, and has yet to be claimed.
    Recovered(Box<Address>),
}

pub struct Search<'a> {
    observer: &'a Observer,
    states: &'a SyncStates,
    service: &'a Service,
    cluster: &'a str,
    claim: &'a AddressClaim,
    /// The address that has the Service's name, once it has been looked for.
    named: Option<Address>,
    base: BaseName,
    state: SyncState,
    rules: Vec<Rule>,
    /// In a routine check, it stands in for the reads of the rules and their address.
    listing: Option<Arc<Listing>>,
    /// Whether the last request is known to have left the Service nothing.
    is_request_settled: bool,
    /// Addresses that a lost request may have acquired, and that are not going to be used.
    pub suspects: Vec<String>,
}

impl<'a> Search<'a> {
    pub async fn start(
        observer: &'a Observer,
        states: &'a SyncStates,
        &Request { service, cluster_id: cluster, address: claim, is_routine, since, .. }: &Request<
            'a,
        >,
    ) -> Result<Self> {
        let (base, state) = (BaseName::of(service), states.of(service, |state| state.clone()));
        let listing = if is_routine { Some(observer.listing(since).await?) } else { None };
        let rules = match &listing {
            Some(listing) => listing.own_rules(&base),
            None => observer.own_rules(&base).await?,
        };
        Ok(Self {
            observer,
            states,
            service,
            cluster,
            claim,
            named: None,
            base,
            is_request_settled: state.absent_at.is_some(),
            state,
            rules,
            listing,
            suspects: Vec::new(),
        })
    }

    pub fn has_rules(&self) -> bool {
        !self.rules.is_empty()
    }

    pub fn naming(&self) -> Naming<'_> {
        let (may_tag, named) = (self.observer.api.permissions.allow(TAGGING), self.named.as_ref());
        Naming { service: self.service, claim: self.claim, named, may_tag }
    }

    pub async fn target(&mut self, desired: &Desired, network: &Network) -> Result<Found<Target>> {
        let on = |ip: Option<&str>| self.rules.iter().find(|rule| Some(rule.ip.as_str()) == ip);
        if let Some(rule) =
            on(self.former_ip()).or(on(desired.requested.as_deref())).or(self.rules.first())
        {
            if let Some(frontend) =
                self.listing.as_ref().and_then(|it| it.frontend(&rule.address, &self.rules))
            {
                return self.serve_on(frontend).await;
            }
            let address = self.observer.api.require(&rule.address).await?;
            return self.held(address, desired).await;
        }
        if let Some(ip) = &desired.requested {
            return self.requested(ip, desired).await;
        }
        let mut marked = self.marked().await?;
        marked.retain(|address| self.is_certain(address) || !address.is_outside(network));
        if let Some(address) = marked.into_iter().min_by_key(|address| !self.is_former(address)) {
            return self.held(address, desired).await;
        }
        let acquisition = match self.former().await? {
            Some(address)
                if address.state == AddressState::Free
                    && self.state.refused_ip.as_ref() != Some(&address.ip) =>
            {
                Acquisition::Former(address.ip)
            }
            Some(address) if address.state == AddressState::Reserved => {
                Acquisition::Reserved(address.ip)
            }
            Some(address)
                if self.is_busy(&address)
                    || (address.is_usable() && !address.is_outside(network)) =>
            {
                return self.held(address, desired).await;
            }
            _ => Acquisition::Any,
        };
        if let Some(address) = self.find_named(None).await? {
            return self.held(address, desired).await;
        }
        if let Some(waiting) = self.wait_for_acquirer()? {
            return Ok(waiting);
        }
        Ok(self.recover(network).await?.unwrap_or(Found::Ready(Target::Missing(acquisition))))
    }

    /// Why serving on `target` would give the Service another address than the one it has.
    pub fn new_address(&self, target: &Target, desired: &Desired) -> Option<NewAddress> {
        let is_own = match target {
            Target::Held(frontend, ownership) => {
                !frontend.rules.is_empty()
                    || *ownership == Ownership::Ours
                    || self.former_ip().is_none()
            }
            Target::Missing(_) => false,
        };
        if is_own || self.former_ip() == Some(target.ip()) {
            None
        } else if desired.requested.is_some() && self.service.ingress().is_empty() {
            Some(NewAddress::Requested)
        } else {
            // Even a request moves no Service whose rules are there, so it takes their absence too.
            Some(NewAddress::Missing)
        }
    }

    /// The addresses, other than `kept`, that carry a rule of the Service.
    pub async fn strays(&self, kept: Option<&Frontend>) -> Result<Vec<Frontend>> {
        let mut frontends = Vec::new();
        for address in self.with_rules(kept.map(|frontend| &frontend.address)).await? {
            frontends.push(
                self.observer.frontend(&self.base, address, &self.rules, Depth::OwnRules).await?,
            );
        }
        Ok(frontends)
    }

    /// Every address that has something to do with the Service, for its deletion. `networks` are
    /// those of the Nodes, if any are known.
    pub async fn all(
        &mut self,
        networks: impl Future<Output = Result<Vec<Network>>>,
    ) -> Result<Found<Vec<(Frontend, Ownership)>>> {
        let (mut addresses, mut marked) = (self.with_rules(None).await?, self.marked().await?);
        marked.retain(|address| addresses.iter().all(|known| known.id != address.id));
        if !marked.iter().all(|address| self.is_certain(address)) {
            let networks = networks.await?;
            let is_near = |address: &Address| {
                networks.is_empty() || networks.iter().any(|it| !address.is_outside(it))
            };
            marked.retain(|address| self.is_certain(address) || is_near(address));
        }
        addresses.extend(marked);
        let named = self.find_named(addresses.first()).await?;
        if addresses.is_empty() {
            if let Some(waiting) = self.let_request_settle() {
                return Ok(waiting);
            }
            self.note_suspects().await?;
            let requested =
                annotations::requested(self.service).parse::<Ipv4Addr>().map(|ip| ip.to_string());
            if let Some(ip) = self.former_ip().or(requested.as_deref().ok()) {
                // One with the Service's tag has been weighed above.
                let is_new = |it: &Address| {
                    !self.suspects.contains(&it.ip)
                        && (self.is_certain(it) || !self.has_own_tag(it))
                };
                let found = self.by_ip(ip).await?.filter(is_new);
                addresses.extend(found.filter(|address| self.check_may_use(address).is_ok()));
            }
        }
        addresses.extend(named.filter(|named| addresses.iter().all(|known| known.id != named.id)));
        let mut frontends = Vec::new();
        for address in addresses.into_iter().filter(|address| address.allocated.is_some()) {
            let frontend = self
                .observer
                .frontend(&self.base, address, &self.rules, Depth::WithNeighbours)
                .await?;
            let ownership = self.ownership(&frontend);
            if frontend.address.is_usable()
                && !(frontend.address.has_job() && ownership.may_release())
            {
                frontends.push((frontend, ownership));
            } else if let Some(found) =
                self.unusable(frontend.address, ownership).filter(|_| ownership.may_release())
            {
                return Ok(found);
            }
        }
        Ok(Found::Ready(frontends))
    }

    async fn requested(&mut self, ip: &str, desired: &Desired) -> Result<Found<Target>> {
        self.note_suspects().await?;
        self.suspects.retain(|suspect| suspect != ip);
        let address = self.by_ip(ip).await?.ok_or_else(|| {
            Error::invalid(format!(
                "spec.loadBalancerIP {ip} is neither free nor held by this account or project"
            ))
        })?;
        if let Some(named) = self.find_named(Some(&address)).await? {
            self.claim.check_same(ip, &named.ip)?;
        }
        let acquisition = match address.state {
            AddressState::Free => Acquisition::Requested(address.ip),
            AddressState::Reserved => Acquisition::Reserved(address.ip),
            _ => return self.held(address, desired).await,
        };
        Ok(self.wait_for_acquirer()?.unwrap_or(Found::Ready(Target::Missing(acquisition))))
    }

    /// The address with the Service's name. There is no need to look if `at_hand` has it.
    async fn find_named(&mut self, at_hand: Option<&Address>) -> Result<Option<Address>> {
        let present = at_hand.and_then(|address| naming::mark_on(address, self.claim));
        if self.named.is_none() && self.claim.is_new_name(present.as_ref()) {
            let has_name = |it: &Address| naming::marks_on(it).any(|mark| self.claim.is_for(&mark));
            self.named = self.observer.addresses(true).await?.into_iter().find(has_name);
        }
        Ok(self.named.clone())
    }

    fn wait_for_acquirer<T>(&self) -> Result<Option<Found<T>>> {
        match self.claim.wait_for_acquirer() {
            Some(_) if !self.naming().may_tag => Err(Error::invalid(
                "the key may not call createTags, so no address can be shared by name",
            )
            .remedy("share it through spec.loadBalancerIP")),
            why => Ok(why.map(Found::Waiting)),
        }
    }

    /// Fails if another cluster or namespace has named the address, and the Service is not on it yet.
    fn check_may_use(&self, address: &Address) -> Result<()> {
        if self.has_own_tag(address) || self.rules.iter().any(|rule| rule.address == address.id) {
            return Ok(());
        }
        self.claim.check_may_take(&address.ip, naming::mark_on(address, self.claim).as_ref())
    }

    async fn held(&mut self, address: Address, desired: &Desired) -> Result<Found<Target>> {
        self.check_may_use(&address)?;
        let is_served = |port: &u16| {
            self.rules.iter().any(|rule| rule.address == address.id && rule.public_port == *port)
        };
        let depth = if desired.ports.keys().all(is_served) {
            Depth::OwnRules
        } else {
            Depth::WithNeighbours
        };
        let frontend = self.observer.frontend(&self.base, address, &self.rules, depth).await?;
        self.serve_on(frontend).await
    }

    async fn serve_on(&mut self, frontend: Frontend) -> Result<Found<Target>> {
        self.find_named(Some(&frontend.address)).await?;
        let ownership = self.ownership(&frontend);
        if frontend.address.is_usable() && !frontend.address.has_job() {
            return Ok(Found::Ready(Target::Held(Box::new(frontend), ownership)));
        }
        let Address { ip, state, .. } = &frontend.address;
        let error = Error::transient(format!(
            "address {ip} is in state {state:?}, and no job is under way on it"
        ));
        self.unusable(frontend.address, ownership)
            .ok_or_else(|| error.remedy("release it, or choose another"))
    }

    /// What to do about an address that takes no rules, unless only a person may do anything.
    fn unusable<T>(&self, address: Address, ownership: Ownership) -> Option<Found<T>> {
        if self.is_busy(&address) {
            return Some(busy(&address));
        }
        (ownership.may_release() && address.is_in_transition())
            .then(|| Found::Stuck(Box::new(address)))
    }

    fn is_busy(&self, address: &Address) -> bool {
        let has_failed =
            self.state.acquired.as_ref().is_some_and(|it| it.has_failed_job && it.is(address));
        let is_recent = self
            .asked_at()
            .is_some_and(|at| ccm_core::now().duration_since(at).abs() < UNLISTED_JOB_TIME);
        address.has_job() || (address.state == AddressState::Allocating && is_recent && !has_failed)
    }

    fn ownership(&self, Frontend { address, rules, .. }: &Frontend) -> Ownership {
        let acquired = self.state.acquired.as_ref().filter(|acquired| acquired.is(address));
        let is_former = self.is_former(address) && !self.states.is_anothers(self.service, address);
        let evidence = Evidence {
            rules,
            acquired,
            is_former,
            asked_at: self.asked_at(),
            cluster: self.cluster,
        };
        let has_rules_beside = self.rules.iter().any(|rule| rule.address != address.id);
        match Ownership::of(address, self.service, evidence) {
            // A Service has one address; of several with untagged rules, nothing tells which it is.
            Ownership::Ours
                if has_rules_beside
                    && !is_former
                    && acquired.is_none()
                    && Owner::of(address).is_none() =>
            {
                Ownership::Unproven
            }
            Ownership::Recovered if self.claim.is_forced() => Ownership::Ours,
            ownership => ownership,
        }
    }

    async fn with_rules(&self, except: Option<&Address>) -> Result<Vec<Address>> {
        let mut addresses: Vec<Address> = Vec::new();
        for rule in &self.rules {
            if addresses.iter().chain(except).all(|address| address.id != rule.address) {
                addresses.push(self.observer.api.require(&rule.address).await?);
            }
        }
        Ok(addresses)
    }

    /// Those with the Service's tag, or else the one that this process knows to be its own.
    async fn marked(&mut self) -> Result<Vec<Address>> {
        let filter =
            [("tags[0].key", OWNER_TAG), ("tags[0].value", self.base.as_str()), IN_ANY_STATE];
        let mut addresses: Vec<Address> =
            self.observer.list(&filter, self.asked_at().is_some()).await?;
        addresses.retain(|address| self.has_own_tag(address));
        if let Some(acquired) = self.state.acquired.as_ref().filter(|_| addresses.is_empty())
            && let Some(address) = self.observer.api.get::<Address>(&acquired.id, &[]).await?
        {
            if acquired.is(&address) && !marks::is_anothers(&address, &self.base) {
                addresses.push(address);
            } else {
                self.is_request_settled = acquired.is_proven;
            }
        }
        Ok(addresses)
    }

    /// The address that the Service had last, free or not, unless another Service has it now.
    async fn former(&self) -> Result<Option<Address>> {
        let Some(ip) = self.former_ip() else { return Ok(None) };
        Ok(self.by_ip(ip).await?.filter(|address| !self.is_anothers(address)))
    }

    async fn by_ip(&self, ip: &str) -> Result<Option<Address>> {
        let mut found: Vec<Address> =
            self.observer.api.list(&[("ipaddress", ip), IN_ANY_STATE]).await?;
        found.retain(|address| address.ip == ip);
        match found.len() {
            0 | 1 => Ok(found.pop()),
            count => Err(Error::invalid(format!(
                "CloudStack lists the address {ip} {count} times; choose one that is unique"
            ))),
        }
    }

    fn has_own_tag(&self, address: &Address) -> bool {
        Owner::of(address).is_some_and(|owner| owner.base == self.base.as_str())
    }

    /// False if all that speaks for a marked address is a tag that may have outlived its release.
    fn is_certain(&self, address: &Address) -> bool {
        Owner::of(address).is_some_and(|owner| owner.cluster.is_some())
            || self.state.acquired.as_ref().is_some_and(|acquired| acquired.is(address))
    }

    fn is_anothers(&self, address: &Address) -> bool {
        marks::is_anothers(address, &self.base)
            || (!self.has_own_tag(address) && self.states.is_anothers(self.service, address))
    }

    fn is_former(&self, address: &Address) -> bool {
        self.former_ip() == Some(&address.ip)
    }

    fn former_ip(&self) -> Option<&str> {
        self.state.last_ip.as_deref().or_else(|| self.service.ingress().first()?.ip.as_deref())
    }

    fn asked_at(&self) -> Option<Timestamp> {
        ACQUIRING_SINCE.get(&self.service.metadata)?.parse().ok()
    }

    /// When the Service made a request whose result is unknown.
    fn unanswered_at(&self) -> Option<Timestamp> {
        self.asked_at().filter(|_| !self.is_request_settled)
    }
}

fn busy<T>(Address { ip, state, .. }: &Address) -> Found<T> {
    Found::Waiting(format!("CloudStack is working on address {ip}, which is in state {state:?}"))
}
