//! Which Service has which address: an index of the Services, which are the record.
//!
//! It adds one thing, the addresses just handed out, since a write takes time to show in the watch
//! and may land although it seemed to fail.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::Service;
use ccm_core::kube_vip::{self, published};

use super::annotations::{asked_text, sharing_key};
use super::history::{self, served};
use crate::pool::Range;

/// How firmly a Service has an address, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hold {
    /// Its spec names it.
    Asked,
    /// It is in the annotation or the status, and nothing shows that it was given.
    Announced,
    /// We or another controller gave it to the Service.
    Given,
}

#[derive(Default)]
pub(super) struct Index {
    /// By UID.
    entries: BTreeMap<String, Entry>,
    /// Each address that a Service has any hold on, with that Service's UID.
    holders: BTreeSet<(IpAddr, String)>,
    /// For the start of a range, an address below which none is free. It keeps drawing linear.
    floors: HashMap<IpAddr, IpAddr>,
    has_loosened: bool,
    /// The keys of the Services that lack an address which another may give up.
    pub(super) waiting: BTreeSet<String>,
}

#[derive(Clone, Default)]
struct Entry {
    service: Arc<Service>,
    recorded: Vec<(IpAddr, Hold)>,
    handed_out: Vec<IpAddr>,
    /// Whether it has appeared or gone back in time, and has been handed out nothing since.
    may_be_restored: bool,
}

impl Entry {
    fn holds(&self) -> impl Iterator<Item = (IpAddr, Hold)> {
        let handed_out = self.handed_out.iter().map(|&address| (address, Hold::Given));
        self.recorded.iter().copied().chain(handed_out)
    }

    fn hold_on(&self, address: IpAddr) -> Option<Hold> {
        self.holds().filter(|(held, _)| *held == address).map(|(_, hold)| hold).max()
    }
}

/// Skips what does not parse: one bad entry must not free the addresses beside it.
fn recorded(service: &Service) -> Vec<(IpAddr, Hold)> {
    let asked =
        service.spec.external_ips.iter().map(String::as_str).chain(asked_text(service).split(','));
    let announced = kube_vip::told(service).unwrap_or_default().split(',');
    (asked.map(|text| (text, Hold::Asked)))
        .chain(announced.map(|text| (text, Hold::Announced)))
        .filter_map(|(text, hold)| Some((text.trim().parse().ok()?, hold)))
        .chain(published(service).map(|address| (address, Hold::Announced)))
        .chain(served(service).into_iter().map(|address| (address, Hold::Given)))
        .collect()
}

impl Index {
    /// Takes in a Service of any type or class.
    pub(super) fn observe(&mut self, service: &Arc<Service>, is_initial: bool) {
        let uid = &service.metadata.uid;
        let known = self.entries.get(uid).filter(|_| service.is_load_balancer());
        // A port or a sharing key that it gives up may be what another Service waits for.
        self.has_loosened |= known.is_some_and(|it| {
            it.service.spec != service.spec || sharing_key(&it.service) != sharing_key(service)
        });
        // A restore of etcd takes a Service back to an earlier version, or revives one that we had
        // served. Another Service may have been given its addresses since the backup.
        let version = |it: &Service| it.metadata.resource_version.parse::<u64>().ok();
        let entry = match known.filter(|it| version(&it.service) <= version(service)) {
            Some(known) => known.clone(),
            None => Entry { may_be_restored: !is_initial, ..Entry::default() },
        };
        let entry = Entry { service: service.clone(), recorded: recorded(service), ..entry };
        self.replace(
            uid,
            Some(entry).filter(|entry| service.is_load_balancer() || !entry.recorded.is_empty()),
        );
    }

    /// Drops a Service that is gone.
    pub(super) fn forget(&mut self, service: &Service) {
        self.replace(&service.metadata.uid, None);
        self.waiting.remove(&service.key());
    }

    /// Counts the Services that hold `address` among the waiting.
    pub(super) fn await_at(&mut self, address: IpAddr) {
        let keys = self.entries_at(address).map(|entry| entry.service.key());
        self.waiting.extend(Vec::from_iter(keys));
    }

    /// The Services that are being deleted.
    pub(super) fn leaving(&self) -> impl Iterator<Item = &Service> {
        self.entries.values().map(|it| &*it.service).filter(|it| it.metadata.is_terminating())
    }

    /// Says that an address may have become free.
    pub(super) fn loosen(&mut self) {
        self.has_loosened = true;
        self.floors.clear();
    }

    /// The waiting Services, if any hold has ended or weakened since the last call.
    pub(super) fn take_due(&mut self) -> BTreeSet<String> {
        match std::mem::take(&mut self.has_loosened) {
            true => std::mem::take(&mut self.waiting),
            false => BTreeSet::new(),
        }
    }

    /// Keeps `addresses` for a Service, in place of any kept before. False if the Service is gone.
    pub(super) fn hand_out(&mut self, service: &Service, addresses: &[IpAddr]) -> bool {
        let uid = &service.metadata.uid;
        let Some(entry) = self.entries.get(uid).cloned() else { return false };
        self.replace(
            uid,
            Some(Entry { handed_out: addresses.to_vec(), may_be_restored: false, ..entry }),
        );
        true
    }

    pub(super) fn handed_out(&self, service: &Service) -> &[IpAddr] {
        self.entries.get(&service.metadata.uid).map_or(&[], |entry| &entry.handed_out)
    }

    pub(super) fn may_be_restored(&self, service: &Service) -> bool {
        self.entries.get(&service.metadata.uid).is_some_and(|entry| entry.may_be_restored)
    }

    /// The addresses that a Service has been given.
    pub(super) fn given(&self, service: &Service) -> Vec<IpAddr> {
        match self.handed_out(service) {
            [] => served(service),
            addresses => addresses.to_vec(),
        }
    }

    /// Whether it was we who gave them.
    pub(super) fn is_confirmed(&self, service: &Service) -> bool {
        !self.handed_out(service).is_empty() || history::is_confirmed(service)
    }

    /// The other Services that hold `address` more firmly than `hold`.
    pub(super) fn rivals(
        &self,
        service: &Service,
        address: IpAddr,
        hold: Hold,
    ) -> impl Iterator<Item = &Service> {
        let firmer = self.entries_at(address).filter(move |it| it.hold_on(address) > Some(hold));
        firmer.map(|it| &*it.service).filter(|it| it.metadata.uid != service.metadata.uid)
    }

    fn entries_at(&self, address: IpAddr) -> impl Iterator<Item = &Entry> {
        let holders = self.held_from(address).take_while(move |(held, _)| *held == address);
        holders.filter_map(|(_, uid)| self.entries.get(uid))
    }

    /// The addresses of a range that any Service has a hold on.
    pub(super) fn held_in(&self, range: &Range) -> impl Iterator<Item = &IpAddr> {
        let (first, last) = range.addresses().into_inner();
        self.held_from(first).map(|(address, _)| address).take_while(move |it| **it <= last)
    }

    fn held_from(&self, first: IpAddr) -> impl Iterator<Item = &(IpAddr, String)> {
        self.holders.range((first, String::new())..)
    }

    /// The lowest address that is not reserved, and that no Service so much as asks for.
    pub(super) fn first_free(
        &mut self,
        range: &Range,
        is_reserved: impl Fn(IpAddr) -> bool,
    ) -> Option<IpAddr> {
        let first = *range.addresses().start();
        let floor = self.floors.remove(&first).unwrap_or(first);
        let is_held = |address| self.held_from(address).next().is_some_and(|it| it.0 == address);
        let is_taken = |address| is_held(address) || is_reserved(address);
        // Nothing tells when a Node gives up an address, so a range is full only from its start.
        let free =
            range.first_free(floor, is_taken).or_else(|| range.first_free(first, is_taken))?;
        self.floors.insert(first, free);
        Some(free)
    }

    fn replace(&mut self, uid: &str, new: Option<Entry>) {
        let old = self.entries.remove(uid).unwrap_or_default();
        for (address, hold) in old.holds() {
            if new.as_ref().and_then(|new| new.hold_on(address)) < Some(hold) {
                self.loosen();
            }
            self.holders.remove(&(address, uid.to_owned()));
        }
        let Some(new) = new else { return };
        self.holders.extend(new.holds().map(|(address, _)| (address, uid.to_owned())));
        self.entries.insert(uid.to_owned(), new);
    }
}
