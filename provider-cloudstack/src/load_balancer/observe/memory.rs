//! What this process knows of each Service's address between two reconciles. Losing it is no worse
//! than a crash.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ccm_core::Locked;
use tokio::time::Instant;

use crate::api::{Address, Allocation};
use crate::load_balancer::marks::BaseName;

#[derive(Clone, Default)]
pub struct Facts {
    /// An address that is the Service's. Where the role may write no tags, this is the only proof
    /// while the address has no rules.
    pub acquired: Option<Allocation>,
    /// The address last served on, which a status with a host name does not show.
    pub last_ip: Option<String>,
    /// A former address that is listed as free, but that the server would not give back.
    pub refused_ip: Option<String>,
    /// When a plan first found the last request for an address to have left no trace.
    pub unanswered: Option<Instant>,
}

#[derive(Default)]
pub struct Memory(Mutex<BTreeMap<BaseName, Facts>>);

impl Memory {
    pub fn of<T>(&self, base: &BaseName, visit: impl FnOnce(&mut Facts) -> T) -> T {
        visit(self.0.locked().entry(base.clone()).or_default())
    }

    pub fn record_served(&self, base: &BaseName, ip: &str) {
        self.of(base, |facts| (facts.last_ip, facts.refused_ip) = (Some(ip.to_owned()), None));
    }

    /// Proof ends every other Service's hold on the address, whose id stays the same for each holder.
    pub fn record_acquired(&self, base: &BaseName, address: &Address) {
        for facts in self.0.locked().values_mut() {
            facts.acquired.take_if(|theirs| theirs.id == address.id);
        }
        self.of(base, |facts| facts.acquired = address.allocation());
    }

    pub fn is_anothers(&self, base: &BaseName, address: &Address) -> bool {
        let Some(allocation) = address.allocation() else { return false };
        let has_it = |facts: &Facts| facts.acquired.as_ref() == Some(&allocation);
        self.0.locked().iter().any(|(other, facts)| other != base && has_it(facts))
    }

    pub fn forget(&self, base: &BaseName) {
        self.0.locked().remove(base);
    }
}
