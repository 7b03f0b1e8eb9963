//! Rancher's metadata service: a signal that hosts have changed, and a fallback while Cattle is down.
//!
//! Cattle is the authority. The metadata leaves out some hosts that exist, so absence here means nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ccm_core::{
    Backoff, Cluster, Error, Http, Instance, Result, Setup, Snapshot, excerpt, null_as_default,
};
use reqwest::header::ACCEPT;
use reqwest::{Method, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until};

use super::describe::instance;
use super::hosts::Hosts;
use super::identity;
use crate::api::wire::{self, HostLabels};
use crate::config::Config;

const LONG_POLL: Duration = Duration::from_secs(60);
/// The server checks for expiry only every 5 s.
const LONG_POLL_DEADLINE: Duration = Duration::from_secs(75);
/// Keeps a server that never blocks from being polled in a tight loop.
const SHORTEST_QUIET_POLL: Duration = Duration::from_secs(1);
/// Lets a new leader initialise Nodes from its first listing, before the first read here outdates it.
const HEAD_START: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };

pub struct Metadata {
    http: Http,
    url: Url,
    timeout: Duration,
    hosts: Snapshot<HostsByUuid>,
    own_host: Snapshot<Host>,
}

type HostsByUuid = BTreeMap<String, Host>;

/// Only what bears on a Node, so that equality says whether a change matters.
#[derive(Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
struct Host {
    #[serde(deserialize_with = "null_as_default")]
    uuid: String,
    #[serde(deserialize_with = "null_as_default")]
    hostname: String,
    #[serde(deserialize_with = "wire::address")]
    agent_ip: Option<IpAddr>,
    #[serde(deserialize_with = "null_as_default")]
    state: String,
    #[serde(deserialize_with = "null_as_default")]
    labels: HostLabels,
    environment_uuid: Option<String>,
}

impl Host {
    fn as_instance(&self) -> Instance {
        instance(&self.uuid, &self.hostname, &self.state, self.agent_ip.as_slice(), &self.labels)
    }
}

impl Metadata {
    /// `None` if it is turned off.
    pub fn new(setup: &Setup, config: &Config) -> Result<Option<Self>> {
        let Some(url) = config.metadata_url.clone() else { return Ok(None) };
        let (http, timeout) = (setup.http().without_proxy().build()?, config.request_timeout);
        Ok(Some(Self {
            http,
            url,
            timeout,
            hosts: Snapshot::default(),
            own_host: Snapshot::default(),
        }))
    }

    /// For the `check` command: where the controller itself runs.
    pub async fn check(self: Arc<Self>) -> Result<String> {
        let remedy = "host changes are then noticed only at the next periodic look-up; \
            set metadata-url to nothing if this does not run on a Rancher host";
        let own = self.own_host(Instant::now()).await.map_err(|error| error.remedy(remedy))?;
        let Instance { name, zone, region, .. } = own.as_instance();
        Ok(format!("this is host {} in zone {zone}, region {region}", excerpt(&name)))
    }

    /// A Node's host, if it is in the controller's own environment. Without its `id` only the exact
    /// hostname will do: a looser match might lose to a host that the metadata leaves out.
    pub async fn look_up(&self, node: &str, id: Option<&str>, since: Instant) -> Option<Instance> {
        let (own, hosts) = tokio::try_join!(self.own_host(since), self.hosts(since)).ok()?;
        let mut candidates = match id {
            Some(id) => Vec::from_iter(hosts.get(id)),
            None => {
                hosts.values().filter(|host| host.hostname.eq_ignore_ascii_case(node)).collect()
            }
        };
        let environment = own.environment_uuid.as_ref()?;
        candidates.retain(|host| host.environment_uuid.as_ref() == Some(environment));
        let [host] = candidates[..] else { return None };
        tracing::debug!(node, "Cattle is unreachable; using the metadata service");
        Some(host.as_instance())
    }

    /// Follows the metadata for ever, and wakes the Nodes and Services that a change bears on.
    pub async fn watch(self: Arc<Self>, cattle_hosts: Arc<Hosts>, cluster: Cluster) {
        sleep(HEAD_START).await;
        // Starting from nothing makes every host news, which covers a change made before the first read.
        let (mut version, mut known) = ("init".to_owned(), Arc::default());
        let mut failures = 0;
        loop {
            match self.next_change(&version).await {
                Ok((new_version, hosts)) => {
                    if hosts != known {
                        cattle_hosts.invalidate();
                        wake(&cluster, &known, &hosts);
                    }
                    (version, known, failures) = (new_version, hosts, 0);
                }
                Err(error) => {
                    if failures == 0 {
                        tracing::warn!(
                            "host changes are noticed late until the metadata service responds: {error}"
                        );
                    }
                    sleep(RETRY.doubled(failures)).await;
                    failures += 1;
                }
            }
        }
    }

    /// The version changes with every container in the environment, so the hosts may be the same.
    async fn next_change(&self, old: &str) -> Result<(String, Arc<HostsByUuid>)> {
        let wait =
            [("wait", "true"), ("value", old), ("maxWait", &LONG_POLL.as_secs().to_string())];
        loop {
            let start = Instant::now();
            let version: String =
                self.get("metadataVersion", "version", &wait, LONG_POLL_DEADLINE).await?;
            if version != old {
                return Ok((version, self.hosts(Instant::now()).await?));
            }
            sleep_until(start + SHORTEST_QUIET_POLL).await;
        }
    }

    async fn hosts(&self, since: Instant) -> Result<Arc<HostsByUuid>> {
        let fetch = async {
            let hosts: Option<Vec<Host>> =
                self.get("metadataHosts", "hosts", &[], self.timeout).await?;
            Ok(hosts.into_iter().flatten().map(|host| (host.uuid.clone(), host)).collect())
        };
        self.hosts.since(since, fetch).await
    }

    async fn own_host(&self, since: Instant) -> Result<Arc<Host>> {
        let fetch = self.get("metadataOwnHost", "self/host", &[], self.timeout);
        self.own_host.since(since, fetch).await
    }

    async fn get<T: DeserializeOwned>(
        &self,
        operation: &'static str,
        path: &str,
        query: &[(&str, &str)],
        deadline: Duration,
    ) -> Result<T> {
        let url = format!("{}/{path}", self.url.as_str().trim_end_matches('/'));
        let request =
            self.http.request(Method::GET, url).query(query).header(ACCEPT, "application/json");
        let response = self.http.read(operation, request).with_deadline(deadline).send().await?;
        if !response.is_success() {
            return Err(Error::from_status(response.status, path).context(operation));
        }
        response.json().map_err(|error| error.context(operation))
    }
}

fn wake(cluster: &Cluster, old: &HostsByUuid, new: &HostsByUuid) {
    let has_changed = |uuid: &str| old.get(uuid) != new.get(uuid);
    let is_changed = |id: &str| matches!(identity::uuid(id), Ok(Some(uuid)) if has_changed(uuid));
    // A Node with no provider ID may have been waiting for any new host.
    for node in cluster.nodes().all().iter().filter(|it| it.provider_id().is_none_or(is_changed)) {
        cluster.wake_node(node.name());
    }
    // A balancer has its host's address, whether or not that host is a member.
    let changed = old.values().filter(|host| has_changed(&host.uuid));
    for address in changed.filter_map(|host| Some(host.agent_ip?.to_string())) {
        for service in cluster.services().all().iter().filter(|it| it.is_at(&address)) {
            cluster.wake_service(&service.key());
        }
    }
}
