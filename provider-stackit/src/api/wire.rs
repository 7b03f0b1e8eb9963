//! What STACKIT's APIs send and receive, as far as we use it.
//!
//! A response may spell "nothing" as an absent field, `null`, `""` or `{}`, and all read alike.
//! Enumerations stay text, so that a new value breaks nothing. Read-only fields are never sent.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ccm_core::null_as_default;
use serde::{Deserialize, Deserializer, Serialize};

/// Twice what the APIs allow in a name.
const LONGEST_NAME: usize = 128;

#[derive(Deserialize)]
pub(crate) struct Listing<T> {
    pub items: Vec<T>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Server {
    #[serde(deserialize_with = "clipped")]
    pub id: String,
    #[serde(deserialize_with = "clipped")]
    pub name: String,
    #[serde(default, deserialize_with = "clipped")]
    pub status: String,
    #[serde(default, deserialize_with = "clipped")]
    pub power_status: String,
    #[serde(default, deserialize_with = "clipped")]
    pub machine_type: String,
    #[serde(default, deserialize_with = "clipped")]
    pub availability_zone: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub nics: Vec<Nic>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Nic {
    #[serde(deserialize_with = "clipped")]
    pub network_id: String,
    #[serde(deserialize_with = "clipped")]
    pub network_name: String,
    #[serde(deserialize_with = "clipped")]
    pub ipv4: String,
    #[serde(deserialize_with = "clipped")]
    pub ipv6: String,
    #[serde(deserialize_with = "clipped")]
    pub public_ip: String,
    /// Unless this is off, the interface sends only from its own and its allowed addresses.
    pub nic_security: Option<bool>,
    #[serde(deserialize_with = "null_as_default")]
    pub allowed_addresses: Vec<String>,
    /// Their IDs.
    pub security_groups: Option<Vec<String>>,
}

impl Nic {
    pub fn private_ips(&self) -> impl Iterator<Item = IpAddr> {
        [&self.ipv4, &self.ipv6].into_iter().filter_map(|address| address.parse().ok())
    }
}

/// A static public address of the project.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PublicIp {
    #[serde(deserialize_with = "clipped")]
    pub id: String,
    #[serde(deserialize_with = "clipped")]
    pub ip: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub labels: Labels,
    /// Empty unless something uses it.
    #[serde(default, deserialize_with = "clipped")]
    pub network_interface: String,
}

/// An entry of a routing table.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Route {
    #[serde(skip_serializing, deserialize_with = "clipped")]
    pub id: String,
    pub destination: Typed,
    pub nexthop: Typed,
    #[serde(default, deserialize_with = "null_as_default")]
    pub labels: Labels,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Typed {
    #[serde(rename = "type", deserialize_with = "clipped")]
    pub kind: String,
    #[serde(default, deserialize_with = "clipped")]
    pub value: String,
}

/// The labels of an IaaS resource, whose values may be null.
pub(crate) type Labels = BTreeMap<String, Option<String>>;

/// What is kept of a listed load balancer.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Summary {
    #[serde(deserialize_with = "clipped")]
    pub name: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(default, rename = "externalAddress", deserialize_with = "clipped")]
    pub external_address: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LoadBalancer {
    /// The one field that must be there, so that no stray JSON passes for a load balancer.
    pub name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub plan_id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disable_target_security_group_assignment: Option<bool>,
    #[serde(default, deserialize_with = "null_as_default")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub external_address: String,
    #[serde(default, deserialize_with = "null_as_default")]
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub networks: Vec<Network>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub options: Options,
    #[serde(default, deserialize_with = "null_as_default")]
    pub listeners: Vec<Listener>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub target_pools: Vec<Pool>,
    #[serde(default, deserialize_with = "null_as_default", skip_serializing)]
    pub status: String,
    #[serde(default, deserialize_with = "null_as_default", skip_serializing)]
    pub errors: Vec<Failure>,
    #[serde(default, deserialize_with = "null_as_default", skip_serializing)]
    pub private_address: String,
    #[serde(default, deserialize_with = "null_as_default", skip_serializing)]
    pub target_security_group: SecurityGroup,
    #[serde(default, deserialize_with = "null_as_default", skip_serializing)]
    pub load_balancer_security_group: SecurityGroup,
}

impl LoadBalancer {
    pub const READY: &str = "STATUS_READY";
    pub const ERROR: &str = "STATUS_ERROR";
    pub const PENDING: &str = "STATUS_PENDING";

    /// Where clients connect. It is empty until STACKIT has assigned it.
    pub fn address(&self) -> &str {
        let is_private = self.options.private_network_only;
        if is_private { &self.private_address } else { &self.external_address }
    }

    pub fn is_static(&self) -> bool {
        !self.options.ephemeral_address && !self.external_address.is_empty()
    }

    pub fn set_static(&mut self, address: &str) {
        self.options.ephemeral_address = false;
        self.external_address = address.to_owned();
    }

    pub fn listens(&self, port: u16, is_udp: bool) -> bool {
        self.listeners.iter().any(|it| it.port == port && it.is_udp() == is_udp)
    }

    pub fn is_terminating(&self) -> bool {
        self.status == "STATUS_TERMINATING"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Network {
    pub network_id: String,
    pub role: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Options {
    #[serde(deserialize_with = "null_as_default")]
    pub private_network_only: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub ephemeral_address: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub access_control: AccessControl,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    pub observability: Observability,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AccessControl {
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub allowed_source_ranges: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Observability {
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    pub metrics: Shipping,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    pub logs: Shipping,
}

/// Where metrics or logs go. The default is nowhere.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Shipping {
    pub credentials_ref: String,
    pub push_url: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Listener {
    pub display_name: String,
    pub port: u16,
    pub protocol: String,
    pub target_pool: String,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    pub tcp: Timeout,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    pub udp: Timeout,
}

impl Listener {
    pub const TCP: &str = "PROTOCOL_TCP";
    pub const PROXY: &str = "PROTOCOL_TCP_PROXY";
    pub const UDP: &str = "PROTOCOL_UDP";

    pub fn is_udp(&self) -> bool {
        self.protocol == Self::UDP
    }

    /// The timeout that applies to its protocol. The API may fill in the other one too.
    pub fn idle_timeout(&self) -> &str {
        if self.is_udp() { &self.udp.idle_timeout } else { &self.tcp.idle_timeout }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Timeout {
    #[serde(deserialize_with = "null_as_default")]
    pub idle_timeout: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Pool {
    pub name: String,
    pub target_port: u16,
    #[serde(deserialize_with = "null_as_default")]
    pub session_persistence: Persistence,
    /// Shared, since every pool of a load balancer gets the same ones.
    #[serde(deserialize_with = "null_as_default")]
    pub targets: Arc<Vec<Target>>,
    /// Untyped, so that a check which someone else set is sent back whole.
    #[serde(skip_serializing_if = "serde_json::Value::is_null")]
    pub active_health_check: serde_json::Value,
}

impl Pool {
    /// The port that its health check asks, if that is not the one that its traffic goes to.
    pub fn probed_port(&self) -> Option<u16> {
        self.active_health_check["altPort"].as_u64()?.try_into().ok().filter(|port| *port != 0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Persistence {
    #[serde(deserialize_with = "null_as_default")]
    pub use_source_ip_address: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Target {
    #[serde(default)]
    pub display_name: String,
    pub ip: IpAddr,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Failure {
    #[serde(rename = "type")]
    pub kind: String,
    pub description: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct SecurityGroup {
    pub id: String,
    pub rules: Option<Vec<Rule>>,
}

/// A rule of a security group. A part that is absent matches everything.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Rule {
    pub direction: String,
    pub ethertype: Option<String>,
    pub protocol: Option<RuleProtocol>,
    pub port_range: Option<PortRange>,
    pub ip_range: Option<String>,
    pub remote_security_group_id: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct RuleProtocol {
    pub name: Option<String>,
    pub number: Option<u8>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct PortRange {
    pub min: u16,
    pub max: u16,
}

/// A stored remote-write login. The API never returns its password.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Credential {
    pub credentials_ref: String,
    #[serde(default)]
    pub display_name: String,
    #[serde(default)]
    pub username: String,
}

/// For the text of a listing, which stays in memory.
fn clipped<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let text: String = null_as_default(input)?;
    Ok(text[..text.floor_char_boundary(LONGEST_NAME)].to_owned())
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// cloud-provider-stackit#1233: an update was refused for carrying `status`.
    #[test]
    fn what_is_read_only_unknown_or_empty_is_not_sent_back() {
        let read: LoadBalancer = serde_json::from_value(json!({
            "name": "a", "version": "lb-1", "externalAddress": "", "labels": null, "novelty": 1,
            "status": "STATUS_NEW", "errors": [{"type": "TYPE_NEW"}], "region": "eu01",
            "privateAddress": "10.0.0.9", "targetSecurityGroup": {"id": "x"},
            "options": {"accessControl": null, "observability": {"metrics": {}, "logs": null}},
            "listeners": [{"name": "tcp-80", "port": 80, "udp": null, "tcp": {}}],
        }))
        .unwrap();
        let options =
            json!({"privateNetworkOnly": false, "ephemeralAddress": false, "accessControl": {}});
        let listener = json!({"displayName": "", "port": 80, "protocol": "", "targetPool": ""});
        assert_eq!(
            json!(read),
            json!({
                "name": "a", "version": "lb-1", "networks": [], "options": options,
                "listeners": [listener], "targetPools": [],
            })
        );
    }
}
