//! The project's hosts: one shared listing, which serves Nodes and balancers alike.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{Error, Result, Snapshot, excerpt, first_few};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use super::identity::Hostnames;
use crate::api::wire::{self, Resource};
use crate::api::{Cattle, account};

pub struct Hosts {
    cattle: Arc<Cattle>,
    listing: Snapshot<Listing>,
}

/// A host that is not being removed.
pub struct Host {
    pub row: wire::Host,
    linked_addresses: OnceCell<Vec<IpAddr>>,
}

impl Host {
    fn new(row: wire::Host) -> Arc<Self> {
        Arc::new(Self { row, linked_addresses: OnceCell::new() })
    }
}

pub struct Listing {
    by_uuid: BTreeMap<String, Arc<Host>>,
    by_name: Hostnames<Arc<Host>>,
    /// What direct reads said of hosts that this listing lacks.
    reread: Mutex<BTreeMap<String, Option<Arc<Host>>>>,
}

impl Listing {
    fn new(rows: Vec<wire::Host>) -> Self {
        let hosts: Vec<Arc<Host>> = rows.into_iter().map(Host::new).collect();
        Self {
            by_name: hosts.iter().map(|host| (host.row.hostname.as_str(), host.clone())).collect(),
            by_uuid: hosts.into_iter().map(|host| (host.row.uuid.clone(), host)).collect(),
            reread: Mutex::default(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Host>> {
        self.by_uuid.values()
    }

    pub fn with_uuid(&self, uuid: &str) -> Option<Arc<Host>> {
        self.by_uuid.get(uuid).cloned()
    }

    pub fn with_id(&self, id: &str) -> Option<&wire::Host> {
        self.all().map(|host| &host.row).find(|host| host.id == id)
    }

    pub fn named(&self, node: &str) -> Result<Option<Arc<Host>>> {
        match self.by_name.matching(node)[..] {
            [] => Ok(None),
            [host] => Ok(Some(host.clone())),
            ref several => {
                let named =
                    several.iter().map(|host| format!("{} ({})", host.row.id, host.row.hostname));
                let message =
                    format!("the name {node} fits several hosts: {}", excerpt(&first_few(named)));
                Err(Error::invalid(message)
                    .remedy("remove the stale host, or give the kubelet --provider-id"))
            }
        }
    }
}

impl Hosts {
    pub fn new(cattle: Arc<Cattle>) -> Self {
        Self { cattle, listing: Snapshot::default() }
    }

    /// A listing begun at or after `since`, which may be empty.
    pub async fn since(&self, since: Instant) -> Result<Arc<Listing>> {
        self.listing.since(since, async { self.cattle.hosts().await.map(Listing::new) }).await
    }

    /// A key for the wrong account gets empty lists and no error, so an empty project proves nothing.
    pub fn require_any(&self, listing: &Listing) -> Result<()> {
        if !listing.by_uuid.is_empty() {
            return Ok(());
        }
        self.invalidate();
        Err(Error::transient(format!("{} has no hosts at all", self.cattle.scope()))
            .remedy(account::REMEDY))
    }

    pub fn invalidate(&self) {
        self.listing.invalidate();
    }

    /// Asks Cattle about one host, now. `None` means that it is gone.
    pub async fn read_directly(&self, uuid: &str) -> Result<Option<Arc<Host>>> {
        let asked_at = Instant::now();
        if let Some(row) = self.cattle.host(uuid).await? {
            return Ok(row.is_live().then(|| Host::new(row)));
        }
        let listing = self.since(asked_at).await?;
        self.require_any(&listing).map(|()| listing.with_uuid(uuid))
    }

    /// The host in `listing`, or else by a direct read: pages are cut by offset, so a removal between
    /// two of them hides a host that exists.
    pub async fn find(&self, listing: &Listing, uuid: &str) -> Result<Option<Arc<Host>>> {
        if let Some(host) = listing.with_uuid(uuid) {
            return Ok(Some(host));
        }
        let mut reread = listing.reread.lock().await;
        if let Some(known) = reread.get(uuid) {
            return Ok(known.clone());
        }
        let host = self.cattle.host(uuid).await?.filter(Resource::is_live).map(Host::new);
        reread.insert(uuid.to_owned(), host.clone());
        Ok(host)
    }

    /// Cattle keeps one address per host and mirrors it in the host's own row. So the `ipAddresses`
    /// link, which costs a call per host, is followed only where the mirror is empty.
    pub async fn addresses<'a>(&self, host: &'a Host) -> Result<&'a [IpAddr]> {
        if host.row.agent_ip_address.is_some() {
            return Ok(host.row.agent_ip_address.as_slice());
        }
        Ok(host
            .linked_addresses
            .get_or_try_init(|| self.cattle.linked_addresses(&host.row))
            .await?)
    }
}
