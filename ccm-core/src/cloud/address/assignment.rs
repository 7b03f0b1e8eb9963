//! The one function that decides whose an address is, and what becomes of it. It does no I/O.

use super::claim::{AddressClaim, Claimant, Order};
use super::mark::{AddressMark, Keep};
use super::name::Naming;
use super::observed::{Address, Link, Neighbour, PORT_CONFLICT};
use crate::error::Error;
use crate::object::{Service, ServicePort};
use crate::plan::Notice;
use crate::text::Clipped;

pub(crate) const NAME_IGNORED: &str = "AddressNameIgnored";

/// What a deletion does with an address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It is someone else's, so neither it nor its mark is written.
    Foreign,
    /// It stays, with this mark if it is a named one.
    Stays(Option<AddressMark>),
    /// It goes back to the cloud.
    Released,
}

/// The core's decision about the addresses that a provider reported.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Assignment {
    /// The position of the address to serve on. With `None`, a new one is to be acquired.
    pub chosen: Option<usize>,
    /// The mark that this address should have.
    pub mark: Option<AddressMark>,
    /// The Service's ports that neighbours have taken. The core refuses them.
    pub taken_ports: Vec<ServicePort>,
    /// For a deletion, the fate of each address, in the order in which they were reported.
    pub fates: Vec<Fate>,
    /// Whether the cloud shows a load balancer or an address of the Service's own.
    pub(crate) is_served: bool,
    /// Whether `mark` gives a name that no address was seen to have.
    pub(crate) gives_name: bool,
    /// Whether the cloud shows that the address in the Service's status is someone else's.
    pub(crate) is_status_foreign: bool,
    /// Whether a listing lacks an address that it should show.
    pub(crate) has_unlisted: bool,
    /// The keys of the named addresses that a plan may change.
    pub(crate) names: Vec<String>,
    pub(crate) refusals: Vec<Error>,
    pub(crate) notices: Vec<Notice>,
}

pub(crate) fn assign(claim: &AddressClaim, addresses: &[Address]) -> Assignment {
    let marks = addresses.iter().filter_map(|address| address.mark.as_ref());
    let names = marks.filter(|mark| claim.owns(mark)).map(AddressMark::key).collect();
    let has_unlisted = addresses.iter().any(|address| address.is_unlisted);
    let mut assignment = Assignment { names, has_unlisted, ..Assignment::default() };
    let applicant = |service, naming| Applicant { claim, service, naming, addresses };
    match &claim.claimant {
        Claimant::Live(service, naming) => applicant(service, naming).serve(&mut assignment),
        Claimant::Leaving(service, naming) => applicant(service, naming).leave(&mut assignment),
        Claimant::Operator(order, named) => {
            let fate = |address| obey(claim, order, named.as_ref(), address);
            assignment.fates = addresses.iter().map(fate).collect();
        }
    }
    assignment
}

/// Whether the cloud shows an address to be of another cluster, namespace or Service.
fn is_foreign(claim: &AddressClaim, address: &Address) -> bool {
    address.mark.as_ref().map_or(address.is_anothers, |mark| !claim.owns(mark))
}

/// The fate of an address of ours, once it has `mark` and the claimant has left it.
fn fate(claim: &AddressClaim, address: &Address, mark: Option<AddressMark>) -> Fate {
    let is_wanted = match &mark {
        Some(mark) => mark.is_kept() || !claim.sharers_of(&mark.key()).is_empty(),
        None => address.is_borrowed || address.link != Link::Own,
    };
    if is_wanted || !address.neighbours.is_empty() { Fate::Stays(mark) } else { Fate::Released }
}

/// An order applies only to the very address that the operator named.
fn obey(
    claim: &AddressClaim,
    order: &Order,
    named: Option<&(String, AddressMark)>,
    address: &Address,
) -> Fate {
    let is_named =
        |mark: &AddressMark| claim.is_for(mark) && named.is_some_and(|(ip, _)| *ip == address.ip);
    // A Service that names the address does not hold it back if it is served at another.
    let is_idle = |mark: &AddressMark| {
        let sharers = claim.sharers_of(&mark.key());
        address.neighbours.is_empty()
            && sharers.iter().all(|(sharer, _)| sharer.is_elsewhere_than(&address.ip))
    };
    match (order, address.mark.clone()) {
        _ if is_foreign(claim, address) => Fate::Foreign,
        (Order::HandOver(new), Some(old)) if is_named(&old) => {
            let cluster_name = if claim.owns(new) { old.cluster_name } else { String::new() };
            Fate::Stays(Some(AddressMark { cluster_name, ..*new.clone() }))
        }
        (Order::Release, Some(mark)) if is_named(&mark) && is_idle(&mark) => Fate::Released,
        (Order::Release, Some(mark)) if is_named(&mark) => {
            fate(claim, address, Some(AddressMark { keep: Keep::No, ..mark }))
        }
        (Order::Delete, Some(mark)) if is_named(&mark) && !mark.is_kept() && is_idle(&mark) => {
            Fate::Released
        }
        (_, mark) if named.is_some() && !mark.as_ref().is_some_and(is_named) => Fate::Stays(mark),
        (_, mark) => fate(claim, address, mark),
    }
}

/// A Service, and the addresses that concern it.
struct Applicant<'a> {
    claim: &'a AddressClaim,
    service: &'a Service,
    naming: &'a Naming,
    addresses: &'a [Address],
}

impl Applicant<'_> {
    fn serve(&self, assignment: &mut Assignment) {
        // Even an address of the Service's namespace is barred, unless its mark points at the Service.
        let is_barred = |it: &Address| {
            it.mark.as_ref().map_or(it.is_anothers, |mark| !self.claim.may_return_to(mark))
        };
        let is_copied = |it: &Address| it.link == Link::Remembered && is_barred(it);
        let is_usable = |it: &Address| it.link <= Link::Requested || !is_barred(it);
        let usable = self.addresses.iter().enumerate().filter(|(_, it)| is_usable(it));
        let (position, address) = usable.min_by_key(|(_, it)| it.link).unzip();
        let (mark, notice) = self.mark(address);
        let old_key = address.and_then(|it| it.mark.as_ref()).map(AddressMark::key);
        assignment.chosen = position;
        assignment.is_served = address.is_some_and(|it| it.link == Link::Own);
        assignment.is_status_foreign = self.addresses.iter().any(is_copied);
        assignment.gives_name = mark.as_ref().is_some_and(|it| Some(it.key()) != old_key);
        assignment.mark = mark;
        assignment.notices.extend(notice);
        let Some(address) = address else { return };
        if address.link == Link::Requested {
            assignment.refusals.extend(self.refuse_request(address));
        }
        for port in &self.service.spec.ports {
            if let Some(neighbour) = address.neighbours.iter().find(|it| it.has(port)) {
                let name = self.holder(address, port).unwrap_or_else(|| neighbour.name.clone());
                let neighbour = Neighbour { name, ..neighbour.clone() };
                assignment.refusals.push(neighbour.conflict(&address.ip, port));
                assignment.taken_ports.push(port.clone());
            }
        }
    }

    /// The Service that is served on a port, which the cloud may know only by the name of a rule. One
    /// of another namespace is not named to this Service's owner.
    fn holder(&self, address: &Address, port: &ServicePort) -> Option<String> {
        let holds = |other: &Service| {
            other.metadata.namespace == self.service.metadata.namespace
                && other
                    .spec
                    .ports
                    .iter()
                    .any(|it| (it.port, it.protocol) == (port.port, port.protocol))
                && other.status.conditions.iter().all(|it| it.reason != PORT_CONFLICT)
        };
        let (holder, _) =
            self.claim.sharers_of(&address.ip).into_iter().find(|(it, _)| holds(it))?;
        Some(format!("Service {}", holder.key()))
    }

    fn refuse_request(&self, address: &Address) -> Option<Error> {
        let ip = Clipped(&address.ip, 60);
        if let Some(mark) = address.mark.as_ref().filter(|mark| !self.claim.owns(mark)) {
            let is_near = mark.cluster_id == self.claim.cluster_id;
            let owner = if is_near { "namespace" } else { "cluster" };
            let problem = format!("address {ip} is a named address of another {owner}");
            return Some(Error::invalid(problem).remedy("ask for another"));
        }
        let (name, other) = (self.naming.name.as_ref()?, &self.namesake(Some(address))?.ip);
        let problem = format!("it asks for {ip}, but the address named {name} is {other:.60}");
        Some(Error::invalid(problem).remedy("ask for only one of them"))
    }

    fn leave(&self, assignment: &mut Assignment) {
        for address in self.addresses {
            assignment.fates.push(match address.link {
                _ if is_foreign(self.claim, address) => Fate::Foreign,
                Link::Own => {
                    let (mark, notice) = self.mark(Some(address));
                    assignment.notices.extend(notice.filter(|_| self.naming.keep == Some(true)));
                    fate(self.claim, address, mark)
                }
                // A Service that was never given the address has no say in whether it is kept.
                _ => fate(self.claim, address, address.mark.clone()),
            });
        }
    }

    /// Another address than this one that has the name which the Service asks for.
    fn namesake(&self, address: Option<&Address>) -> Option<&Address> {
        let has_name = |it: &&Address| it.mark.as_ref().is_some_and(|mark| self.claim.is_for(mark));
        self.addresses.iter().filter(has_name).find(|it| Some(*it) != address)
    }

    /// The mark for the Service's address, or for a new one. The Warning says that the address
    /// cannot have the name which the Service asks for.
    fn mark(&self, address: Option<&Address>) -> (Option<AddressMark>, Option<Notice>) {
        let (meta, asked) = (&self.service.metadata, self.naming.name.as_ref());
        let present = address.and_then(|it| it.mark.as_ref());
        // Even a Service that is served there takes no mark over: a restore of etcd brings a Service
        // back with its UID, after its address may have been handed over.
        if let Some(foreign) = present.filter(|mark| !self.claim.owns(mark)) {
            let message = format!(
                "The Service's address is named {} in cluster {}, so the Service can neither keep nor \
                 release it; hand the address over, or delete and create the Service",
                foreign.key(),
                foreign.cluster_id
            );
            let is_served = address.is_some_and(|it| it.link == Link::Own);
            let notice = is_served.then(|| Notice::warning(NAME_IGNORED, message));
            return (Some(foreign.clone()), notice);
        }
        let has_name = present.is_some_and(|it| Some(&it.name) == asked);
        let is_shared = present.is_some_and(|it| !self.claim.sharers_of(&it.key()).is_empty());
        let is_denied = !has_name && (is_shared || self.namesake(address).is_some());
        let notice = asked.filter(|_| is_denied).map(|name| {
            let message = format!(
                "The Service stays on its address, which cannot be named {name}: another address \
                 has that name, or other Services share this one; to move, delete and create the Service"
            );
            Notice::warning(NAME_IGNORED, message)
        });
        let name = match (asked.filter(|_| !is_denied), present) {
            (Some(name), _) => name,
            (None, Some(mark)) => &mark.name,
            // The address is kept all the same, under a name that nobody has.
            (None, None) if self.naming.keep == Some(true) => &meta.uid,
            (None, None) => return (None, notice),
        };
        let (service, keep) = self.keeper(name, address);
        let (cluster_id, namespace) = (self.claim.cluster_id.clone(), meta.namespace.clone());
        let (name, cluster_name) = (name.clone(), self.claim.cluster_name.clone());
        let mark = AddressMark { cluster_id, cluster_name, namespace, name, service, keep };
        // The cluster's name is no reason to write a mark again.
        (present.filter(|it| it.values() == mark.values()).cloned().or(Some(mark)), notice)
    }

    /// Whether the address of this name is kept, and the Service that its mark records.
    fn keeper(&self, name: &str, address: Option<&Address>) -> (String, Keep) {
        let (meta, present) = (&self.service.metadata, address.and_then(|it| it.mark.as_ref()));
        let is_borrowed = address.is_some_and(|it| it.is_borrowed);
        let is_arriving =
            self.claim.found_it_kept || address.is_some_and(|it| it.link != Link::Own);
        // The say is with the Services that are at the address or on their way there, by any name.
        let (key, ip) = (format!("{}/{name}", meta.namespace), address.map_or("", |it| &it.ip));
        let sharers = ip.split(',').chain([&*key]).flat_map(|key| self.claim.sharers_of(key));
        let mut here = sharers.filter(|(sharer, _)| {
            sharer.metadata.namespace == meta.namespace && !sharer.is_elsewhere_than(ip)
        });
        let other = here.find(|(_, naming)| naming.keep == Some(true));
        let recorded = present.map_or(&meta.name, |mark| &mark.service);
        let is_leaving = matches!(self.claim.claimant, Claimant::Leaving(..));
        let (service, keep) = match (present.map(|mark| mark.keep), self.naming.keep, &other) {
            (kept, ..) if is_borrowed || kept == Some(Keep::Always) => (recorded, Keep::Always),
            // `keep-address` stays in force after its Service is deleted. Only a Service that sets
            // it to "false" clears it.
            (Some(Keep::Asked), keep, _)
                if (*recorded != meta.name || is_leaving)
                    && (keep != Some(false) || other.is_some()) =>
            {
                (recorded, Keep::Asked)
            }
            // An earlier Service of the same name asked. If the mark went on naming that one, this
            // one would seem to have withdrawn the wish.
            (Some(Keep::Asked), None, None) if is_arriving => (&meta.uid, Keep::Asked),
            (_, Some(true), _) => (&meta.name, Keep::Asked),
            (_, _, Some((other, _))) => (&other.metadata.name, Keep::Asked),
            (_, _, None) => (recorded, Keep::No),
        };
        (service.clone(), keep)
    }
}
