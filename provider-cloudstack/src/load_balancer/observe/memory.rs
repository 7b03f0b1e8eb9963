//! What this process knows of each Service's address between two reconciles. Losing it is no worse
//! than a crash.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ccm_core::Locked;
use tokio::time::Instant;

use crate::api::Address;
use crate::load_balancer::marks::BaseName;

/// An address that is the Service's. This record is the proof until its tags are written, and
/// where the role may not write any.
#[derive(Clone, Debug)]
pub struct Acquired {
    pub id: String,
    /// The time of the allocation, once it has been read.
    pub time: Option<String>,
    pub is_proven: bool,
    pub has_failed_job: bool,
}

impl Acquired {
    pub fn new(id: &str, time: Option<&str>) -> Self {
        Self {
            id: id.to_owned(),
            time: time.map(str::to_owned),
            is_proven: true,
            has_failed_job: false,
        }
    }

    pub fn is(&self, address: &Address) -> bool {
        address.id == self.id
            && address
                .allocation()
                .is_some_and(|it| self.time.as_ref().is_none_or(|time| *time == it.time))
    }
}

#[derive(Clone, Default)]
pub struct Facts {
    pub acquired: Option<Acquired>,
    /// The address last served on, which a status with a host name does not show.
    pub last_ip: Option<String>,
    /// A former address that is listed as free, but that the server would not give back.
    pub refused_ip: Option<String>,
    /// When a plan first found the last request for an address to have left no trace.
    pub unanswered_since: Option<Instant>,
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
    pub fn record_acquired(&self, base: &BaseName, acquired: Acquired) {
        for facts in self.0.locked().values_mut().filter(|_| acquired.is_proven) {
            facts.acquired.take_if(|theirs| theirs.id == acquired.id);
        }
        self.of(base, |facts| facts.acquired = Some(acquired));
    }

    pub fn is_anothers(&self, base: &BaseName, address: &Address) -> bool {
        let has_it = |facts: &Facts| facts.acquired.as_ref().is_some_and(|it| it.is(address));
        self.0.locked().iter().any(|(other, facts)| other != base && has_it(facts))
    }

    pub fn forget(&self, base: &BaseName) {
        self.0.locked().remove(base);
    }
}
