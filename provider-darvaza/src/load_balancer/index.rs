//! Which Service has which address: an index of the Services, which are the only record.
//!
//! It adds one thing, the addresses just handed out, since a write takes time to show in the watch
//! and may land although it seemed to fail.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use ccm_core::Service;

use super::annotations::KUBE_VIP_ADDRESSES;
use crate::pool::Range;

/// How firmly a Service has an address, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hold {
    /// Its spec names it.
    Asked,
    /// It is in the annotation, which is written before the status.
    Announced,
    /// It is in the status, or was handed out by this process.
    Given,
}

#[derive(Default)]
pub(super) struct Index {
    /// By UID.
    entries: HashMap<String, Entry>,
    /// The UIDs of the Services that have any hold on an address.
    holders: BTreeMap<IpAddr, Vec<String>>,
    has_loosened: bool,
}

#[derive(Clone, Default, PartialEq)]
struct Entry {
    key: String,
    recorded: Vec<(IpAddr, Hold)>,
    handed_out: Vec<IpAddr>,
}

impl Entry {
    fn holds(&self) -> impl Iterator<Item = (IpAddr, Hold)> {
        self.recorded
            .iter()
            .copied()
            .chain(self.handed_out.iter().map(|&address| (address, Hold::Given)))
    }

    fn hold_on(&self, address: IpAddr) -> Option<Hold> {
        self.holds().filter(|(held, _)| *held == address).map(|(_, hold)| hold).max()
    }
}

/// The addresses in a Service's status.
pub(super) fn published(service: &Service) -> impl Iterator<Item = IpAddr> {
    service.ingress().iter().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok())
}

/// Skips what does not parse: one bad entry must not free the addresses beside it.
fn recorded(service: &Service) -> Vec<(IpAddr, Hold)> {
    let asked = service.spec.external_ips.iter().chain([&service.spec.load_balancer_ip]);
    let announced = KUBE_VIP_ADDRESSES.get(&service.metadata).unwrap_or_default().split(',');
    (asked.map(|text| (text.as_str(), Hold::Asked)))
        .chain(announced.map(|text| (text, Hold::Announced)))
        .filter_map(|(text, hold)| Some((text.trim().parse().ok()?, hold)))
        .chain(published(service).map(|address| (address, Hold::Given)))
        .collect()
}

impl Index {
    /// Takes in a Service of any type or class.
    pub(super) fn observe(&mut self, service: &Service) {
        let uid = &service.metadata.uid;
        let known = self.entries.get(uid).filter(|_| service.is_load_balancer());
        let handed_out = known.map(|entry| entry.handed_out.clone()).unwrap_or_default();
        let entry = Entry { key: service.key(), recorded: recorded(service), handed_out };
        self.replace(
            uid,
            Some(entry).filter(|entry| service.is_load_balancer() || !entry.recorded.is_empty()),
        );
    }

    /// Drops a Service that is gone.
    pub(super) fn forget(&mut self, service: &Service) {
        self.replace(&service.metadata.uid, None);
    }

    /// Whether any hold has ended or weakened since the last call.
    pub(super) fn take_loosened(&mut self) -> bool {
        std::mem::take(&mut self.has_loosened)
    }

    /// Keeps `addresses` for a Service, in place of any kept before. False if the Service is gone.
    pub(super) fn hand_out(&mut self, service: &Service, addresses: &[IpAddr]) -> bool {
        let uid = &service.metadata.uid;
        let Some(entry) = self.entries.get(uid).cloned() else { return false };
        self.replace(uid, Some(Entry { handed_out: addresses.to_vec(), ..entry }));
        true
    }

    pub(super) fn handed_out(&self, service: &Service) -> &[IpAddr] {
        self.entries.get(&service.metadata.uid).map_or(&[], |entry| &entry.handed_out)
    }

    /// The key of another Service that holds `address` more firmly than `hold`.
    pub(super) fn rival(&self, service: &Service, address: IpAddr, hold: Hold) -> Option<&str> {
        let others = self.holders.get(&address)?.iter().filter(|uid| **uid != service.metadata.uid);
        let mut entries = others.filter_map(|uid| self.entries.get(uid));
        entries.find(|entry| entry.hold_on(address) > Some(hold)).map(|entry| entry.key.as_str())
    }

    /// The lowest address that no Service so much as asks for.
    pub(super) fn first_free(&self, range: &Range) -> Option<IpAddr> {
        range.first_free(self.holders.range(range.addresses()).map(|(address, _)| *address))
    }

    fn replace(&mut self, uid: &str, new: Option<Entry>) {
        if self.entries.get(uid) == new.as_ref() {
            return;
        }
        let old = self.entries.remove(uid).unwrap_or_default();
        for (address, hold) in old.holds() {
            self.has_loosened |= new.as_ref().and_then(|new| new.hold_on(address)) < Some(hold);
            let holders = self.holders.entry(address).or_default();
            holders.retain(|holder| holder != uid);
            if holders.is_empty() {
                self.holders.remove(&address);
            }
        }
        let Some(new) = new else { return };
        for (address, _) in new.holds() {
            self.holders.entry(address).or_default().push(uid.to_owned());
        }
        self.entries.insert(uid.to_owned(), new);
    }
}
