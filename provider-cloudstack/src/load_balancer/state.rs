//! What this process knows of each Service's address between two reconciles. Losing it is no worse
//! than a crash.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use ccm_core::{Locked, Service};
use tokio::time::Instant;

use crate::api::Address;

/// Work is visited every few seconds, so a lock this old was abandoned.
const LOCK_LIFETIME: Duration = Duration::from_secs(120);
/// Longer than the controller can take to come back for its second look at a deleted Service.
const ABSENCE_LIFETIME: Duration = Duration::from_secs(600);

/// An address that is the Service's. It stands in for tags that are yet to be written, or that the
/// role may not write.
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
pub struct SyncState {
    pub acquired: Option<Acquired>,
    /// The address last served on, which a status with a host name does not show.
    pub last_ip: Option<String>,
    /// A former address that is listed as free, but that the server would not give back.
    pub refused_ip: Option<String>,
    /// When a plan first found the last request for an address to have left no trace.
    pub unanswered_since: Option<Instant>,
    /// When a deletion found nothing left, even of the last request for an address.
    pub absent_at: Option<Instant>,
    /// The address that the Service's work acts on, and when it last did.
    pub lock: Option<(String, Instant)>,
}

/// By Service UID.
#[derive(Default)]
pub struct SyncStates(Mutex<BTreeMap<String, SyncState>>);

impl SyncStates {
    pub fn of<T>(&self, service: &Service, visit: impl FnOnce(&mut SyncState) -> T) -> T {
        visit(self.0.locked().entry(service.metadata.uid.clone()).or_default())
    }

    pub fn record_served(&self, service: &Service, ip: &str) {
        self.of(service, |state| (state.last_ip, state.refused_ip) = (Some(ip.to_owned()), None));
    }

    /// Proof ends every other Service's hold on the address, whose id stays the same for each holder.
    pub fn record_acquired(&self, service: &Service, acquired: Acquired) {
        for state in self.0.locked().values_mut().filter(|_| acquired.is_proven) {
            state.acquired.take_if(|theirs| theirs.id == acquired.id);
        }
        self.of(service, |state| state.acquired = Some(acquired));
    }

    pub fn is_anothers(&self, service: &Service, address: &Address) -> bool {
        self.0.locked().iter().any(|(uid, state)| {
            *uid != service.metadata.uid && state.acquired.as_ref().is_some_and(|it| it.is(address))
        })
    }

    /// Forgets the Service, but for the fact that it has nothing left: otherwise the look that
    /// confirms this would wait for a lost request all over again.
    pub fn record_absent(&self, service: &Service) {
        let mut all = self.0.locked();
        all.retain(|_, state| state.absent_at.is_none_or(|at| at.elapsed() < ABSENCE_LIFETIME));
        let absent = SyncState { absent_at: Some(Instant::now()), ..SyncState::default() };
        all.insert(service.metadata.uid.clone(), absent);
    }

    /// Lets one Service at a time change an address that several share, so that none releases it
    /// under another's new rule. False if another holds the lock.
    pub fn lock(&self, service: &Service, ip: &str) -> bool {
        if ip.is_empty() {
            return true;
        }
        let (uid, mut all) = (&service.metadata.uid, self.0.locked());
        let holds = |state: &SyncState| {
            state
                .lock
                .as_ref()
                .is_some_and(|(locked, at)| locked == ip && at.elapsed() < LOCK_LIFETIME)
        };
        let is_free = !all.iter().any(|(other, state)| other != uid && holds(state));
        all.entry(uid.clone()).or_default().lock = is_free.then(|| (ip.to_owned(), Instant::now()));
        is_free
    }
}
