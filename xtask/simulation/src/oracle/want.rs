//! What a Service asks for, read by the manual and not by the controller's code.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::IpNet;
use sandbox::objects::{EVERYONE, condition, ingress, items, name, text};
use serde_json::Value;

use crate::keys::{self, annotation};
use crate::provider::Provider;
use crate::script::{PORT_BLOCK, Setup};

/// A port's number, and whether it is UDP.
pub type Port = (u16, bool);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    /// It is of type LoadBalancer, and is not being deleted.
    pub is_wanted: bool,
    pub is_paused: bool,
    /// Some part of it cannot be served.
    pub is_refused: bool,
    /// Which block of ports is the Service's.
    pub block: u16,
    /// Each with its node port.
    pub ports: BTreeMap<Port, u16>,
    pub ranges: Vec<IpNet>,
    pub address_name: Option<String>,
    pub keep: Option<bool>,
    pub selects_edge: bool,
    pub is_local: bool,
    pub drains: bool,
    pub follows: bool,
    /// Whether it leaves to the controller how its pods are followed.
    pub uses_default: bool,
    pub has_slow_jobs: bool,
    /// `None` if it cannot be read.
    pub max_members: Option<usize>,
}

impl Want {
    pub fn of(service: &Value, setup: &Setup) -> Self {
        let (spec, get) = (&service["spec"], |key| annotation(service, key));
        let number = |value: &Value| value.as_u64().unwrap_or_default() as u16;
        let ports = items(&spec["ports"]).iter().filter(|port| port["protocol"] != "SCTP");
        let ports = ports
            .map(|it| ((number(&it["port"]), it["protocol"] == "UDP"), number(&it["nodePort"])));
        let keep = get(keys::KEEP_ADDRESS).or(get(keys::LEASEWEB_KEEP));
        // A typo must not lose an address, so what is not "false" keeps it.
        let is_kept = keep.map(|text| text != "false");
        let own_name = (is_kept == Some(true)).then(|| name(service));
        let is_local = spec["externalTrafficPolicy"] == "Local";
        let mut want = Self {
            is_wanted: spec["type"] == "LoadBalancer" && !is_terminating(service),
            is_paused: get(keys::PAUSED) == Some("true"),
            is_refused: keep.is_some_and(|text| text.parse::<bool>().is_err()),
            block: number(&spec["ports"][0]["port"]) / PORT_BLOCK,
            ports: ports.collect(),
            ranges: ranges(service),
            address_name: get(keys::ADDRESS_NAME).or(own_name).map(str::to_owned),
            keep: is_kept,
            selects_edge: get(keys::NODE_SELECTOR).is_some(),
            is_local,
            drains: get(keys::DRAIN).map_or(setup.drains, |text| text == "true"),
            follows: is_local && get(keys::FOLLOW).map_or(setup.follows, |text| text == "true"),
            uses_default: is_local && setup.uses_defaults && get(keys::FOLLOW).is_none(),
            has_slow_jobs: get(keys::SLOW_JOBS).is_some(),
            max_members: match get(keys::MAX_MEMBERS).map_or(Ok(0), str::parse) {
                Ok(limit) if limit == 0 || is_local => Some(usize::MAX),
                limit => limit.ok(),
            },
        };
        want.is_refused |= want.max_members.is_none() || want.is_beyond(setup.provider, service);
        want
    }

    /// Whether it asks for something that this cloud does not have.
    fn is_beyond(&self, provider: Provider, service: &Value) -> bool {
        let has =
            |protocol| items(&service["spec"]["ports"]).iter().any(|it| it["protocol"] == protocol);
        let is_restricted_or_named = self.ranges != [everyone()] || self.address_name.is_some();
        match provider {
            Provider::Cloudstack => {
                has("UDP")
                    || has("SCTP")
                    || annotation(service, keys::CERTIFICATE) == Some(keys::UNKNOWN_CERTIFICATE)
                    || (annotation(service, keys::INTERNAL).is_some() && is_restricted_or_named)
            }
            Provider::Stackit => has("SCTP"),
            Provider::Rancher => has("UDP") || has("SCTP") || self.address_name.is_some(),
            // Their service proxy enforces the ranges, and does not read the annotation.
            Provider::Harvester | Provider::Darvaza => {
                annotation(service, keys::SOURCE_RANGES).is_some()
            }
        }
    }

    /// Whether the controller should be serving all of it.
    pub fn is_servable(&self) -> bool {
        self.is_wanted && !self.is_paused && !self.is_refused
    }
}

fn everyone() -> IpNet {
    IpNet::default()
}

fn ranges(service: &Value) -> Vec<IpNet> {
    let annotated = annotation(service, keys::YAWOL_SOURCE_RANGES)
        .or(annotation(service, keys::SOURCE_RANGES))
        .unwrap_or(EVERYONE);
    match items(&service["spec"]["loadBalancerSourceRanges"]) {
        [] => parse_ranges(annotated.split(',')),
        listed => parse_ranges(listed.iter().map(text)),
    }
}

/// What cannot be read counts as everyone.
pub fn parse_ranges(ranges: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<IpNet> {
    ranges.into_iter().map(|range| range.as_ref().parse().unwrap_or(everyone())).collect()
}

/// Whether `outer` admits every client that `inner` admits.
pub fn covers(outer: &[IpNet], inner: &[IpNet]) -> bool {
    inner.iter().all(|range| outer.iter().any(|wider| wider.contains(range)))
}

/// Whether it is one of the workload's Services, which are in namespaces of their own.
pub fn is_workload(service: &Value) -> bool {
    !matches!(keys::namespace(service), "default" | "kube-public" | "kube-system")
}

pub fn is_terminating(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

pub fn is_ready(service: &Value) -> bool {
    condition(service, "LoadBalancerReady")["status"] == "True"
}

/// The IPv4 address in its status. The other family is optional for every Service of the workload.
pub fn shown_address(service: &Value) -> Option<&str> {
    ingress(service).into_iter().find(|address| address.parse::<Ipv4Addr>().is_ok())
}
