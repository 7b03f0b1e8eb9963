//! Named addresses, which are static public IPs with the mark in their labels. Pure.
//!
//! A new one is created with its labels. The address of a load balancer that exists is made static
//! first, and labelled when the project lists it.

use ccm_core::{AddressClaim, AddressMark, Error, Notice, Result, Service, Step, excerpt};

use super::annotations::{EXTERNAL_ADDRESS, NAMED_ADDRESS};
use crate::api::wire::{Labels, LoadBalancer, PublicIp};

#[derive(Debug)]
pub(super) enum IpWrite {
    /// Its address goes into the create of the load balancer.
    Create(AddressMark),
    Label(PublicIp, AddressMark),
    Delete(PublicIp),
}

impl IpWrite {
    pub fn step(&self) -> Step {
        let resource = |it: &PublicIp| format!("public IP {}", excerpt(&it.ip));
        match self {
            Self::Create(mark) => {
                Step::create("public IP", format!("create a public IP named {}", mark.describe()))
            }
            Self::Label(ip, mark) => {
                Step::update(resource(ip), format!("name {} {}", resource(ip), mark.describe()))
            }
            Self::Delete(ip) => {
                Step::delete(resource(ip), format!("delete {}", resource(ip))).disruptive(true)
            }
        }
    }
}

/// STACKIT allows no slash in a key, so an underscore stands for it.
fn keys() -> [String; 5] {
    AddressMark::LABELS.map(|key| key.replace('/', "_"))
}

pub(super) fn labels(mark: &AddressMark) -> Labels {
    keys().into_iter().zip(mark.values().map(|value| Some(value.to_owned()))).collect()
}

pub(super) fn mark_on(ip: &PublicIp) -> Option<AddressMark> {
    AddressMark::from_values(keys().map(|key| ip.labels.get(&key)?.as_deref()))
}

/// Whether the project's public IPs can matter to the Service whatever its load balancer is like.
pub(super) fn is_involved(service: &Service, claim: &AddressClaim) -> bool {
    claim.name().is_some() || NAMED_ADDRESS.get(&service.metadata).is_some()
}

pub(super) fn is_static(balancer: &LoadBalancer) -> bool {
    !balancer.options.ephemeral_address && !balancer.external_address.is_empty()
}

/// What a Service's address needs, beside the load balancer.
#[derive(Debug, Default)]
pub(super) struct Naming {
    /// The static address that the load balancer is to have, if the Service gives none by number.
    pub address: Option<String>,
    pub writes: Vec<IpWrite>,
    pub notices: Vec<Notice>,
    /// Why the load balancer cannot be created yet.
    pub wait: Option<String>,
}

impl Naming {
    pub fn put_on(&self, body: &mut LoadBalancer) {
        if let Some(address) = &self.address {
            body.options.ephemeral_address = false;
            body.external_address.clone_from(address);
        }
    }
}

/// The project's public IPs, as one Service sees them.
#[derive(Clone, Copy)]
pub(super) struct PublicIps<'a> {
    pub service: &'a Service,
    pub claim: &'a AddressClaim,
    pub all: &'a [PublicIp],
}

impl PublicIps<'_> {
    /// For a load balancer that is to be created as `body`.
    pub fn for_create(&self, body: &LoadBalancer) -> Result<Naming> {
        self.check_is_public(body)?;
        if let Some(other) = self.claim.senior_sharers().first() {
            let problem = format!(
                "Service {} has the address of this name, and STACKIT gives an address to one load balancer only",
                other.key()
            );
            return Err(Error::invalid(problem)
                .remedy("choose another name, or put the ports into one Service"));
        }
        let (requested, named) = (body.external_address.as_str(), self.named().next());
        let wait = self.claim.wait_for_acquirer();
        if !requested.is_empty() {
            self.claim
                .check_may_take(requested, self.find(requested).and_then(mark_on).as_ref())?;
            named.map_or(Ok(()), |named| self.claim.check_same(requested, &named.ip))?;
            return Ok(Naming { wait, ..Naming::default() });
        }
        Ok(match self.noted().filter(|_| !self.service.ingress().is_empty()).or(named) {
            Some(ip) => {
                let in_use =
                    format!("public IP {} is still attached to something else", excerpt(&ip.ip));
                let wait = wait.or((!ip.network_interface.is_empty()).then_some(in_use));
                Naming { address: Some(ip.ip.clone()), wait, ..Naming::default() }
            }
            None => {
                let writes =
                    Vec::from_iter(self.claim.mark(None, false, false).0.map(IpWrite::Create));
                Naming {
                    address: writes.first().map(|_| String::new()),
                    writes,
                    wait,
                    ..Naming::default()
                }
            }
        })
    }

    /// For a load balancer that exists, whether it stays or goes.
    pub fn for_present(&self, present: &LoadBalancer) -> Naming {
        let address = &present.external_address;
        if address.is_empty() || present.options.private_network_only {
            return Naming::default();
        }
        let (held, is_borrowed) = (self.find(address), self.is_requested(address));
        let (old, is_taken) = (held.and_then(mark_on), self.named().any(|it| it.ip != *address));
        let (mark, notice) = self.claim.mark(old.as_ref(), is_borrowed, is_taken);
        let mut naming = Naming { notices: Vec::from_iter(notice), ..Naming::default() };
        let Some(mark) = mark else { return naming };
        naming.address = Some(address.clone());
        match held {
            _ if !is_static(present) || old.as_ref() == Some(&mark) => {}
            Some(ip) => naming.writes.push(IpWrite::Label(ip.clone(), mark)),
            None => naming.notices.push(Notice::warning(
                "AddressNameIgnored",
                format!(
                    "{} is static and outlives the Service, but cannot be named, since it is not among the \
                     project's public IPs; check the permission iaas.public-ip.list",
                    excerpt(address)
                ),
            )),
        }
        naming
    }

    /// Whether the address of a load balancer that is to go must be made static first.
    pub fn must_outlive(&self, present: &LoadBalancer) -> bool {
        let mark = self.claim.mark(None, false, self.named().next().is_some()).0;
        present.options.ephemeral_address
            && !present.external_address.is_empty()
            && mark.is_some_and(|mark| self.claim.outlives(&mark))
    }

    /// The deletion that [`for_removal`](Self::for_removal) will ask for once `present` is gone.
    pub fn freed_by(&self, present: &LoadBalancer) -> Option<IpWrite> {
        let ip = self.find(&present.external_address)?;
        let is_taken = self.named().any(|named| named.id != ip.id);
        let mark = self.claim.mark(mark_on(ip).as_ref(), self.is_requested(&ip.ip), is_taken).0?;
        (!self.claim.outlives(&mark)).then(|| IpWrite::Delete(ip.clone()))
    }

    /// For a Service whose load balancer is gone.
    pub fn for_removal(&self) -> Naming {
        let (mut naming, noted) = (Naming::default(), self.noted());
        for ip in noted
            .into_iter()
            .chain(self.named().filter(|it| noted.is_none_or(|noted| noted.id != it.id)))
        {
            let old = mark_on(ip);
            let is_taken = self.named().any(|named| named.id != ip.id);
            let mark = match noted.is_some_and(|noted| noted.id == ip.id) {
                true => self.claim.mark(old.as_ref(), self.is_requested(&ip.ip), is_taken).0,
                false => old.clone().map(|mark| self.claim.mark_if_unused(mark)),
            };
            let Some(mark) = mark else { continue };
            if self.claim.outlives(&mark) {
                naming.writes.extend(
                    (old.as_ref() != Some(&mark)).then(|| IpWrite::Label(ip.clone(), mark)),
                );
            } else if ip.network_interface.is_empty() {
                naming.writes.push(IpWrite::Delete(ip.clone()));
            } else {
                let text = format!(
                    "public IP {} is kept, since something else is attached to it",
                    excerpt(&ip.ip)
                );
                naming.notices.push(Notice::warning("PublicAddressKept", text));
            }
        }
        naming
    }

    pub fn check_is_public(&self, body: &LoadBalancer) -> Result<()> {
        match self.claim.name().is_some() && body.options.private_network_only {
            true => Err(Error::invalid("STACKIT cannot name or keep a private address")
                .remedy("remove that annotation, or the one that makes the Service internal")),
            false => Ok(()),
        }
    }

    fn find(&self, address: &str) -> Option<&PublicIp> {
        self.all.iter().find(|ip| ip.ip == address)
    }

    /// There are two only if a create was repeated while the listing lagged.
    fn named(&self) -> impl Iterator<Item = &PublicIp> {
        self.all.iter().filter(|ip| mark_on(ip).is_some_and(|mark| self.claim.is_for(&mark)))
    }

    /// Anyone who may edit the Service can write the note, so it counts only within its namespace.
    fn noted(&self) -> Option<&PublicIp> {
        let noted = self.find(NAMED_ADDRESS.get(&self.service.metadata)?);
        noted.filter(|ip| mark_on(ip).is_some_and(|mark| self.claim.is_within_reach(&mark)))
    }

    /// An address that is asked for by number is the user's own.
    fn is_requested(&self, address: &str) -> bool {
        EXTERNAL_ADDRESS.get(&self.service.metadata) == Some(address)
            || self.service.spec.load_balancer_ip == address
    }
}
