//! The project's hosts: one shared listing, which serves Nodes and balancers alike.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::{Error, Result, Snapshot, excerpt, first_few};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::identity::{first_label, matching};
use crate::api::wire::{Host, Resource};
use crate::api::{Cattle, account};

pub struct Hosts {
    cattle: Arc<Cattle>,
    listing: Snapshot<Listing>,
}

/// The hosts that are not being removed.
#[derive(Default)]
pub struct Listing {
    pub by_uuid: BTreeMap<String, Arc<Host>>,
    by_first_label: HashMap<String, Vec<Arc<Host>>>,
    /// What direct reads said of hosts that this listing lacks.
    reread: Mutex<BTreeMap<String, Option<Arc<Host>>>>,
}

impl Listing {
    fn new(hosts: Vec<Host>) -> Self {
        let mut listing = Self::default();
        for host in hosts.into_iter().map(Arc::new) {
            listing
                .by_first_label
                .entry(first_label(&host.hostname))
                .or_default()
                .push(host.clone());
            listing.by_uuid.insert(host.uuid.clone(), host);
        }
        listing
    }

    pub fn with_id(&self, id: &str) -> Option<&Arc<Host>> {
        self.by_uuid.values().find(|host| host.id == id)
    }

    pub fn named(&self, node: &str) -> Result<Option<Arc<Host>>> {
        let alike = self.by_first_label.get(&first_label(node)).map_or(&[][..], Vec::as_slice);
        match matching(node, alike, |host| &host.hostname)[..] {
            [] => Ok(None),
            [host] => Ok(Some(host.clone())),
            ref several => {
                let hosts = several.iter().map(|it| format!("{} ({})", it.id, it.hostname));
                let hosts = excerpt(&first_few(hosts));
                Err(Error::invalid(format!("the name {node} fits several hosts: {hosts}"))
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

    /// For the `check` command.
    pub async fn check(self: Arc<Self>) -> Result<String> {
        self.require_any(&*self.since(Instant::now()).await?)?;
        Ok("the key sees its hosts".to_owned())
    }

    pub fn invalidate(&self) {
        self.listing.invalidate();
    }

    /// Asks Cattle about one host, now. `None` means that it is gone.
    pub async fn read_directly(&self, uuid: &str) -> Result<Option<Arc<Host>>> {
        let asked_at = Instant::now();
        if let Some(row) = self.cattle.host(uuid).await? {
            return Ok(row.is_live().then(|| Arc::new(row)));
        }
        let listing = self.since(asked_at).await?;
        self.require_any(&listing).map(|()| listing.by_uuid.get(uuid).cloned())
    }

    /// The host in `listing`, or else by a direct read: pages are cut by offset, so a removal between
    /// two of them hides a host that exists.
    pub async fn find(&self, listing: &Listing, uuid: &str) -> Result<Option<Arc<Host>>> {
        if let Some(host) = listing.by_uuid.get(uuid) {
            return Ok(Some(host.clone()));
        }
        let mut reread = listing.reread.lock().await;
        if let Some(known) = reread.get(uuid) {
            return Ok(known.clone());
        }
        let host = self.cattle.host(uuid).await?.filter(Resource::is_live).map(Arc::new);
        reread.insert(uuid.to_owned(), host.clone());
        Ok(host)
    }

    /// Cattle keeps one address per host and mirrors it in the host's own row. So the `ipAddresses`
    /// link, which costs a call per host, is followed only where the mirror is empty.
    pub async fn addresses<'a>(&self, host: &'a Host) -> Result<&'a [IpAddr]> {
        if host.agent_ip_address.is_some() {
            return Ok(host.agent_ip_address.as_slice());
        }
        Ok(host.linked_addresses.get_or_try_init(|| self.cattle.linked_addresses(host)).await?)
    }
}
