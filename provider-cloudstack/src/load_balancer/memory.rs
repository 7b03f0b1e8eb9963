//! What this process remembers of each Service between two rounds. Losing it is no worse than a crash.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use ccm_core::{Locked, Service};
use tokio::time::Instant;

use super::work::Work;

/// Work is visited every few seconds, so a claim this old was abandoned.
const CLAIM_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Memory {
    /// The script under way. It is taken out while it is being advanced.
    pub work: Option<Box<Work>>,
    /// The address that the script acts on, and when it last did.
    pub claim: Option<(String, Instant)>,
    /// The id of an address that this process acquired, until the Service is served on it.
    pub acquired: Option<String>,
    /// The address last served on, which a status with a host name does not show.
    pub last_ip: Option<String>,
}

/// What a search for the Service's address can use.
#[derive(Default)]
pub struct Recall {
    pub acquired: Option<String>,
    pub last_ip: Option<String>,
    pub acquired_by_others: HashSet<String>,
}

/// By Service UID.
#[derive(Default)]
pub struct Memories(Mutex<HashMap<String, Memory>>);

impl Memories {
    fn all<T>(&self, visit: impl FnOnce(&mut HashMap<String, Memory>) -> T) -> T {
        visit(&mut self.0.locked())
    }

    pub(super) fn of<T>(&self, service: &Service, visit: impl FnOnce(&mut Memory) -> T) -> T {
        self.all(|all| visit(all.entry(service.metadata.uid.clone()).or_default()))
    }

    pub(super) fn served(&self, service: &Service, ip: &str) {
        self.of(service, |memory| {
            *memory = Memory { last_ip: Some(ip.to_owned()), ..Memory::default() }
        });
    }

    pub(super) fn forget(&self, service: &Service) {
        self.all(|all| all.remove(&service.metadata.uid));
    }

    pub(super) fn recall(&self, service: &Service) -> Recall {
        let (acquired, last_ip) =
            self.of(service, |memory| (memory.acquired.clone(), memory.last_ip.clone()));
        let others = self.all(|all| {
            all.values()
                .filter_map(|memory| memory.acquired.clone())
                .filter(|id| Some(id) != acquired.as_ref())
                .collect()
        });
        Recall { acquired, last_ip, acquired_by_others: others }
    }

    /// Lets one Service at a time change an address that several share, so that none releases it
    /// under another's new rule. False if it is another's turn.
    pub(super) fn claim(&self, service: &Service, ip: &str) -> bool {
        if ip.is_empty() {
            return true;
        }
        let uid = &service.metadata.uid;
        self.all(|all| {
            let holds = |memory: &Memory| {
                memory
                    .claim
                    .as_ref()
                    .is_some_and(|(claimed, at)| claimed == ip && at.elapsed() < CLAIM_LIFETIME)
            };
            let is_free = !all.iter().any(|(other, memory)| other != uid && holds(memory));
            all.entry(uid.clone()).or_default().claim =
                is_free.then(|| (ip.to_owned(), Instant::now()));
            is_free
        })
    }
}
