//! Cattle's resources, cut down to the fields that we use.
//!
//! Cattle may send any field as `null` or leave it out, so all but the ids default to empty.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ccm_core::{Result, null_as_default};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use tokio::sync::OnceCell;

use super::partial::{Partial, to_json};

/// Text that is no IP address, an empty one included, counts as none.
pub fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<IpAddr>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.and_then(|text| text.parse().ok()))
}

/// One odd value that a person put there must not fail a whole listing.
fn text_or_none<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let text = serde_json::from_str::<String>(Box::<RawValue>::deserialize(from)?.get()).ok();
    Ok(text.filter(|text| !text.is_empty()))
}

/// The values of a map of links. There is one for each node, and nothing reads their names.
fn link_ids<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    null_as_default(from).map(|links: BTreeMap<String, String>| links.into_values().collect())
}

#[derive(Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
pub struct Page<T> {
    /// Required, so that another server's JSON is never taken for an empty list.
    #[serde(rename = "type")]
    _kind: CollectionTag,
    #[serde(default, deserialize_with = "null_as_default")]
    pub data: Vec<T>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub pagination: Pagination,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum CollectionTag {
    Collection,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ErrorTag {
    Error,
}

#[derive(Default, Deserialize)]
pub struct Pagination {
    pub next: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Schema {
    pub id: String,
    /// Those that the caller's role allows.
    #[serde(default, deserialize_with = "null_as_default")]
    pub collection_methods: Vec<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub links: SchemaLinks,
}

#[derive(Default, Deserialize)]
pub struct SchemaLinks {
    pub collection: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Problem {
    #[serde(rename = "type")]
    _kind: ErrorTag,
    pub code: String,
    pub field_name: Option<String>,
    pub message: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
pub struct Links {
    #[serde(rename = "self")]
    pub own: Option<String>,
    #[serde(rename = "ipAddresses")]
    pub ip_addresses: Option<String>,
    #[serde(rename = "consumedbyservices")]
    pub consumers: Option<String>,
}

/// Only those that the resource's present state allows.
#[derive(Debug, Default, Deserialize)]
pub struct Actions {
    pub activate: Option<String>,
    #[serde(rename = "setservicelinks")]
    pub set_links: Option<String>,
}

/// What every resource with a life cycle has.
pub trait Resource {
    /// The state, and whether `removed` has its timestamp.
    fn life(&self) -> (&str, bool);

    /// Whether removal has not begun. `removed` is set only when it ends, so the state counts too.
    fn is_live(&self) -> bool {
        !self.is_removed() && self.life().0 != "removing"
    }

    /// Whether removal has ended, which frees the name.
    fn is_removed(&self) -> bool {
        matches!(self.life(), ("removed" | "purging" | "purged", _) | (_, true))
    }
}

macro_rules! resources {
    ($($kind:ty),+) => {$(
        impl Resource for $kind {
            fn life(&self) -> (&str, bool) {
                (&self.state, self.removed.is_some())
            }
        }
    )+};
}
resources!(Host, IpAddress, Stack, External, Balancer);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Host {
    pub id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub uuid: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub hostname: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub state: String,
    removed: Option<String>,
    #[serde(default, deserialize_with = "address")]
    pub agent_ip_address: Option<IpAddr>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub labels: HostLabels,
    #[serde(default, deserialize_with = "null_as_default")]
    pub public_endpoints: Vec<Endpoint>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub links: Links,
    /// What the `ipAddresses` link has given, once it has been followed.
    #[serde(skip)]
    pub linked_addresses: OnceCell<Vec<IpAddr>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct HostLabels {
    #[serde(rename = "io.rancher.host.zone")]
    pub zone: Option<String>,
    #[serde(rename = "io.rancher.host.region")]
    pub region: Option<String>,
}

#[derive(Deserialize)]
pub struct IpAddress {
    #[serde(default, deserialize_with = "address")]
    pub address: Option<IpAddr>,
    #[serde(default, deserialize_with = "null_as_default")]
    state: String,
    removed: Option<String>,
}

#[derive(Deserialize)]
pub struct Created {
    pub id: String,
}

#[derive(Deserialize)]
pub struct Setting {
    pub name: String,
    pub value: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Stack {
    pub id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub state: String,
    removed: Option<String>,
}

/// An `externalService`: a name for an address outside Cattle's network.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct External {
    pub id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub stack_id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub state: String,
    removed: Option<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub hostname: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub external_ip_addresses: Vec<String>,
    #[serde(default)]
    pub metadata: Partial<Metadata>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub links: Links,
    #[serde(default, deserialize_with = "null_as_default")]
    pub actions: Actions,
}

/// A `loadBalancerService`. Any other service that consumes an external one reads as this too.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Balancer {
    pub id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub stack_id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub state: String,
    removed: Option<String>,
    pub transitioning_message: Option<String>,
    /// What the checks of its containers show, from other hosts.
    pub health_state: Option<String>,
    #[serde(default)]
    pub launch_config: Partial<LaunchConfig>,
    #[serde(default)]
    pub lb_config: Partial<LbConfig>,
    #[serde(default)]
    pub metadata: Partial<Metadata>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub public_endpoints: Vec<Endpoint>,
    /// The ids of the services that it links.
    #[serde(default, deserialize_with = "link_ids")]
    pub linked_services: Vec<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub links: Links,
    #[serde(default, deserialize_with = "null_as_default")]
    pub actions: Actions,
}

impl Balancer {
    /// A name is free only once removal has ended.
    pub fn holds_name(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name) && !self.is_removed()
    }

    /// The ids of the services that it links or has a rule for, with repeats.
    pub fn consumed(&self) -> impl Iterator<Item = &str> {
        let ruled = self.lb_config.port_rules.iter().map(|rule| rule.service_id.as_str());
        self.linked_services.iter().map(String::as_str).chain(ruled)
    }

    /// The ids of the services that its rules lead to or, while it has no rule, that it links.
    pub fn members(&self) -> impl Iterator<Item = &str> {
        let has_rules = !self.lb_config.port_rules.is_empty();
        self.consumed().skip(if has_rules { self.linked_services.len() } else { 0 })
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct LaunchConfig {
    #[serde(default, deserialize_with = "null_as_default")]
    pub ports: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", bound = "R: Deserialize<'de>")]
pub struct LbConfig<R = Route> {
    #[serde(default, deserialize_with = "null_as_default")]
    pub port_rules: Vec<R>,
    /// Lines that the balancer's image adds to its `haproxy.cfg`.
    #[serde(default, deserialize_with = "null_as_default")]
    pub config: String,
}

impl Partial<LbConfig> {
    /// The object as it was read, but for what `edit` does to its rules, and for a new `config`.
    pub fn with_rules(
        &self,
        edit: impl Fn(Vec<PortRule>) -> Vec<PortRule>,
        config: Option<&str>,
    ) -> Result<Box<RawValue>> {
        let rules = to_json(edit(self.reread::<LbConfig<PortRule>>()?.port_rules))?;
        let config = config.map(to_json).transpose()?;
        let config = config.as_deref().map(|text| ("config", text));
        self.with_all([("portRules", &*rules)].into_iter().chain(config))
    }
}

/// A service's `metadata`: any JSON under any keys, which Cattle stores and returns. Cattle holds
/// our two keys, so they never change.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Metadata {
    #[serde(default, rename = "ccm.k8s.rs/cluster-id", deserialize_with = "text_or_none")]
    pub cluster_id: Option<String>,
    #[serde(default, rename = "ccm.k8s.rs/cluster-name", deserialize_with = "text_or_none")]
    pub cluster_name: Option<String>,
}

impl Metadata {
    pub fn is_of(&self, cluster_id: &str) -> bool {
        self.cluster_id.as_deref() == Some(cluster_id)
    }
}

impl Partial<Metadata> {
    /// The metadata with this cluster ID, unless it has that already.
    pub fn marked(&self, cluster_id: &str) -> Result<Option<Box<RawValue>>> {
        let is_news = !self.is_of(cluster_id);
        is_news.then(|| self.with("ccm.k8s.rs/cluster-id", cluster_id)).transpose()
    }
}

/// The part of a port rule that we manage.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    #[serde(default, deserialize_with = "null_as_default")]
    pub source_port: u32,
    #[serde(default, deserialize_with = "null_as_default")]
    pub target_port: u32,
    #[serde(default, deserialize_with = "null_as_default")]
    pub protocol: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub service_id: String,
}

/// A port rule. One that stays goes back as it was read, with whatever an operator added to it.
pub type PortRule = Partial<Route>;

/// A port that a container publishes on a host.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    #[serde(default, deserialize_with = "address")]
    pub ip_address: Option<IpAddr>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub port: u32,
    #[serde(default, deserialize_with = "null_as_default")]
    pub host_id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub service_id: String,
}

/// Reads a resource that a test has written as JSON.
#[cfg(test)]
pub fn fixture<T: serde::de::DeserializeOwned>(json: serde_json::Value) -> T {
    serde_json::from_str(&json.to_string()).unwrap()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const FIELDS: &str = "uuid hostname name state removed agentIpAddress labels links actions stackId description \
        externalIpAddresses launchConfig lbConfig portRules ports sourcePort publicEndpoints linkedServices metadata data";

    #[test]
    fn any_field_but_the_id_may_be_null() {
        let mut nulls: Value =
            FIELDS.split_whitespace().map(|field| (field, Value::Null)).collect();
        nulls["id"] = json!("1x1");
        assert!(fixture::<Host>(nulls.clone()).is_live());
        assert!(fixture::<External>(nulls.clone()).external_ip_addresses.is_empty());
        assert_eq!(fixture::<Balancer>(nulls).consumed().count(), 0);
    }

    #[test]
    fn only_a_collection_is_a_list() {
        let is_list = |text| serde_json::from_str::<Page<Host>>(text).is_ok();
        assert!(is_list(r#"{"type":"collection","data":null,"pagination":null}"#));
        for other in [
            "{}",
            "[]",
            r#"{"type":"error","status":500}"#,
            r#"{"type":"collection","data":[{"id":"#,
        ] {
            assert!(!is_list(other), "{other}");
        }
    }

    #[test]
    fn settings_that_we_do_not_manage_go_back_as_read() {
        let rule = json!({"sourcePort": 80, "targetPort": 1, "protocol": "tcp", "serviceId": "1s1", "priority": 3});
        let config = json!({"config": "defaults\n  timeout client 5m", "certificateIds": ["1c1"], "portRules": [rule]});
        let sent = fixture::<Partial<LbConfig>>(config.clone()).with_rules(|rules| rules, None);
        assert_eq!(json!(sent.unwrap()), config);
    }
}
