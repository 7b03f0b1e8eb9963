//! The writable part of a load balancer, and the API's rules for it.
//!
//! Decoding refuses every field that is unknown or read-only.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Spec {
    pub name: String,
    pub version: String,
    pub plan_id: String,
    pub disable_target_security_group_assignment: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_address: Option<Ipv4Addr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<BTreeMap<String, String>>,
    pub networks: Vec<Network>,
    pub options: Options,
    pub listeners: Vec<Listener>,
    pub target_pools: Vec<Pool>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Network {
    network_id: String,
    role: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Options {
    pub private_network_only: bool,
    pub ephemeral_address: bool,
    pub access_control: AccessControl,
    /// Keyed by `metrics` or `logs`.
    pub observability: BTreeMap<String, Shipping>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct AccessControl {
    pub allowed_source_ranges: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Shipping {
    pub credentials_ref: String,
    push_url: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Listener {
    #[serde(skip_deserializing)]
    name: String,
    #[serde(default)]
    display_name: String,
    pub port: u16,
    pub protocol: String,
    pub target_pool: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    tcp: Option<Timeout>,
    #[serde(skip_serializing_if = "Option::is_none")]
    udp: Option<Timeout>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Timeout {
    idle_timeout: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Pool {
    pub name: String,
    pub target_port: u16,
    pub targets: Vec<Target>,
    pub session_persistence: Persistence,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_health_check: Option<Value>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Persistence {
    pub use_source_ip_address: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Target {
    pub display_name: String,
    pub ip: IpAddr,
}

type Verdict = Result<(), String>;

fn require(holds: bool, otherwise: &str) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}

impl Spec {
    /// Checks everything that does not depend on the project's state, and fills in defaults.
    pub fn admit(&mut self, limits_timeouts: bool) -> Verdict {
        require(is_name(&self.name), "name does not match its pattern")?;
        if self.plan_id.is_empty() {
            self.plan_id = "p10".to_owned();
        }
        require(["p10", "p50", "p250", "p750"].contains(&&*self.plan_id), "unknown planId")?;
        self.check_networks()?;
        self.check_options()?;
        self.check_labels()?;

        require(self.target_pools.len() <= 20, "more than 20 target pools")?;
        let mut pools = HashSet::new();
        for pool in &self.target_pools {
            pool.check()?;
            require(pools.insert(&pool.name), "two target pools share a name")?;
        }
        require((1..=20).contains(&self.listeners.len()), "there must be 1 to 20 listeners")?;
        let mut ports = HashSet::new();
        for listener in &mut self.listeners {
            listener.admit(limits_timeouts)?;
            require(pools.contains(&listener.target_pool), "a listener has no target pool")?;
            require(ports.insert((listener.port, listener.is_udp())), "a port is used twice")?;
        }
        Ok(())
    }

    fn check_networks(&self) -> Verdict {
        let mut roles: Vec<_> = self.networks.iter().map(|network| &*network.role).collect();
        roles.sort_unstable();
        let complete = matches!(
            roles[..],
            ["ROLE_LISTENERS_AND_TARGETS"] | ["ROLE_LISTENERS", "ROLE_TARGETS"]
        );
        require(complete, "networks must cover listeners and targets once")?;
        require(self.networks.iter().all(|it| is_uuid(&it.network_id)), "networkId is no UUID")
    }

    fn check_options(&self) -> Verdict {
        let options = &self.options;
        let ways = [
            options.private_network_only,
            options.ephemeral_address,
            self.external_address.is_some(),
        ];
        require(
            ways.iter().filter(|chosen| **chosen).count() == 1,
            "set one of externalAddress, ephemeralAddress and privateNetworkOnly",
        )?;
        let is_cidr = |range: &String| {
            range.split_once('/').is_some_and(|(address, bits)| {
                address.parse::<IpAddr>().is_ok() && bits.parse::<u8>().is_ok()
            })
        };
        let ranges = &options.access_control.allowed_source_ranges;
        require(ranges.iter().all(is_cidr), "a source range is no CIDR")?;
        let kinds = options.observability.keys();
        require(kinds.into_iter().all(|it| it == "metrics" || it == "logs"), "bad observability")
    }

    fn check_labels(&self) -> Verdict {
        let Some(labels) = &self.labels else { return Ok(()) };
        require(labels.len() <= 64, "more than 64 labels")?;
        labels.iter().try_for_each(|(key, value)| {
            require(is_word(key, "-_.") && !key.starts_with("stackit-"), "bad label key")?;
            require(value.is_empty() || is_word(value, "-_."), "bad label value")
        })
    }

    /// The first field that differs from `old` and may not.
    pub fn immutable_change(&self, old: &Self) -> Option<&'static str> {
        let same_networks = self.networks.len() == old.networks.len()
            && self.networks.iter().all(|network| old.networks.contains(network));
        let assignment = |spec: &Self| spec.disable_target_security_group_assignment;
        let (new_options, old_options) = (&self.options, &old.options);
        if !same_networks {
            Some("networks")
        } else if new_options.private_network_only != old_options.private_network_only {
            Some("options.privateNetworkOnly")
        } else if new_options.ephemeral_address && !old_options.ephemeral_address {
            Some("options.ephemeralAddress")
        } else if assignment(self) != assignment(old) {
            Some("disableTargetSecurityGroupAssignment")
        } else {
            None
        }
    }

    /// The CIDRs that may connect.
    pub fn sources(&self) -> BTreeSet<String> {
        match &self.options.access_control.allowed_source_ranges[..] {
            [] => BTreeSet::from([sandbox::objects::EVERYONE.to_owned()]),
            ranges => ranges.iter().cloned().collect(),
        }
    }

    /// A copy whose JSON, without what is read-only, has been through `change`.
    pub fn edited(&self, change: impl FnOnce(&mut Value)) -> serde_json::Result<Self> {
        let mut body = serde_json::to_value(self)?;
        for listener in body["listeners"].as_array_mut().into_iter().flatten() {
            listener.as_object_mut().map(|listener| listener.remove("name"));
        }
        change(&mut body);
        serde_json::from_value(body)
    }

    pub fn reverse_lists(&mut self) {
        self.networks.reverse();
        self.listeners.reverse();
        self.options.access_control.allowed_source_ranges.reverse();
        self.target_pools.reverse();
        self.target_pools.iter_mut().for_each(|pool| pool.targets.reverse());
    }
}

impl Listener {
    pub fn is_udp(&self) -> bool {
        self.protocol == "PROTOCOL_UDP"
    }

    fn admit(&mut self, limits_timeout: bool) -> Verdict {
        let protocols =
            ["PROTOCOL_TCP", "PROTOCOL_TCP_PROXY", "PROTOCOL_TLS_PASSTHROUGH", "PROTOCOL_UDP"];
        require(protocols.contains(&&*self.protocol), "unknown protocol")?;
        require(self.port > 0, "a listener's port must be 1 to 65535")?;
        let (kind, own, other, default, most) = match self.is_udp() {
            true => ("udp", &mut self.udp, &self.tcp, 60, 120),
            false => ("tcp", &mut self.tcp, &self.udp, 300, 3600),
        };
        require(other.is_none(), "a listener has the options of another protocol")?;
        let timeout = own.get_or_insert(Timeout { idle_timeout: format!("{default}s") });
        let seconds = timeout.idle_timeout.strip_suffix('s').and_then(|it| it.parse::<u32>().ok());
        self.name = format!("{kind}-{}", self.port);
        require(
            seconds.is_some_and(|it| it <= most || !limits_timeout),
            "idleTimeout is out of range",
        )
    }
}

impl Pool {
    pub fn check(&self) -> Verdict {
        require(is_name(&self.name), "a target pool's name does not match its pattern")?;
        require(self.target_port > 0, "targetPort must be 1 to 65535")?;
        let mut addresses = HashSet::new();
        self.targets.iter().try_for_each(|target| {
            require(is_word(&target.display_name, "-"), "a target's displayName is invalid")?;
            require(addresses.insert(target.ip), "a target's ip is not unique")
        })
    }
}

/// 1 to 63 letters and digits, with `inner` allowed between them.
fn is_word(text: &str, inner: &str) -> bool {
    let is_inner = |c: char| inner.contains(c);
    (1..=63).contains(&text.len())
        && text.trim_matches(is_inner) == text
        && text.chars().all(|c| c.is_ascii_alphanumeric() || is_inner(c))
}

pub(crate) fn is_name(text: &str) -> bool {
    is_word(text, "-") && !text.contains(|c: char| c.is_ascii_uppercase())
}

pub(crate) fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f' | '-'))
}
