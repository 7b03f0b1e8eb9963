//! The Service that the API server would store once a manifest is applied. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Error, Result, Service, ServiceStatus};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// The parts of a Service whose keys are merged one by one.
const MERGED: [&[&str]; 3] = [&["metadata", "annotations"], &["metadata", "labels"], &["spec"]];

/// Stands in for the API server, which gives a Service its node ports and IP families.
pub(super) struct Allocator {
    used: BTreeSet<u16>,
    /// The key of the live Service that has each node port.
    holders: BTreeMap<u16, String>,
    family: String,
}

impl Allocator {
    pub fn new(live: &[Arc<Service>]) -> Self {
        let held = |it: &Arc<Service>| Vec::from_iter(node_ports(it).map(|port| (port, it.key())));
        let holders = BTreeMap::from_iter(live.iter().flat_map(held));
        let used = holders.keys().copied().collect();
        let first = live.iter().find(|it| it.key() == "default/kubernetes");
        let family = first.and_then(|it| it.spec.ip_families.first().cloned());
        Self { used, holders, family: family.unwrap_or_else(|| "IPv4".into()) }
    }

    /// `live` is the whole object of that name in the cluster, if there is one.
    pub fn apply(&mut self, manifest: &Value, live: Option<&Value>) -> Result<Service> {
        let meta = &manifest["metadata"];
        let mut object = live.cloned().unwrap_or_else(|| {
            let (uid, now) = (crate::random_uuid().to_string(), format!("{:.0}", crate::now()));
            json!({"metadata": {"name": meta["name"], "namespace": meta["namespace"], "uid": uid, "creationTimestamp": now}})
        });
        let old = Service::deserialize(&object).map_err(Error::from_source)?;
        for path in MERGED {
            let mut merged = at(&object, path).as_object().cloned().unwrap_or_default();
            let earlier = applied_keys(live.unwrap_or(&Value::Null), path);
            merged.retain(|key, _| !earlier.contains(key));
            merged.extend(at(manifest, path).as_object().cloned().unwrap_or_default());
            *path.iter().fold(&mut object, |object, key| &mut object[key]) = merged.into();
        }
        for port in object["spec"]["ports"].as_array_mut().into_iter().flatten() {
            port.as_object_mut().into_iter().for_each(|port| port.retain(|_, value| value != ""));
        }
        let mut new = Service::deserialize(&object).map_err(Error::from_source)?;
        self.take_node_ports(&new)?;
        if !new.is_load_balancer() {
            new.spec.load_balancer_class = None;
            new.status = ServiceStatus { conditions: new.status.conditions, ..Default::default() };
        } else if old.is_load_balancer()
            && old.spec.load_balancer_class != new.spec.load_balancer_class
        {
            return Err(Error::invalid("spec.loadBalancerClass cannot be changed")
                .remedy("delete the Service, and create it anew"));
        } else {
            self.complete(&mut new, &old, object["spec"]["allocateLoadBalancerNodePorts"] != false);
        }
        Ok(new)
    }

    /// Fails if the Service asks for a node port that another has. An earlier manifest may have given
    /// that port up.
    fn take_node_ports(&mut self, service: &Service) -> Result<()> {
        let (key, asked) = (service.key(), Vec::from_iter(node_ports(service)));
        let is_left_to_server = service.spec.ports.iter().any(|port| port.node_port == 0);
        self.holders.retain(|port, it| *it != key || is_left_to_server || asked.contains(port));
        match asked
            .iter()
            .find_map(|port| self.holders.get_key_value(port).filter(|it| *it.1 != key))
        {
            Some((port, holder)) => {
                Err(Error::invalid(format!("node port {port} is taken by Service {holder}"))
                    .remedy("choose another, or leave it out"))
            }
            None => Ok(()),
        }
    }

    fn complete(&mut self, Service { spec, .. }: &mut Service, old: &Service, allocates: bool) {
        for (field, default) in [
            (&mut spec.external_traffic_policy, "Cluster"),
            (&mut spec.session_affinity, "None"),
            (&mut spec.ip_family_policy, "SingleStack"),
        ] {
            if field.is_empty() {
                default.clone_into(field);
            }
        }
        if spec.ip_families.is_empty() {
            spec.ip_families.push(self.family.clone());
        }
        if spec.ip_family_policy == "RequireDualStack" && spec.ip_families.len() == 1 {
            spec.ip_families
                .push(if spec.ip_families[0] == "IPv4" { "IPv6" } else { "IPv4" }.into());
        }
        spec.health_check_node_port =
            match (&*spec.external_traffic_policy, spec.health_check_node_port) {
                ("Local", 0) => self.allocate(),
                ("Local", port) => port,
                _ => 0,
            };
        self.used.extend(spec.ports.iter().map(|port| port.node_port));
        for port in &mut spec.ports {
            if port.target_port.is_null() {
                port.target_port = port.port.into();
            }
            let earlier = || old.spec.ports.iter();
            let same = earlier().find(|it| (it.port, it.protocol) == (port.port, port.protocol));
            let kept = same.or_else(|| earlier().find(|it| it.name == port.name));
            if port.node_port == 0 {
                port.node_port = kept.map_or(0, |it| it.node_port);
            }
            if port.node_port == 0 && allocates {
                port.node_port = self.allocate();
            }
        }
    }

    fn allocate(&mut self) -> u16 {
        (30_000..u16::MAX).find(|&port| self.used.insert(port)).unwrap_or(u16::MAX)
    }
}

fn node_ports(Service { spec, .. }: &Service) -> impl Iterator<Item = u16> {
    let ports = spec.ports.iter().map(|port| port.node_port);
    ports.chain([spec.health_check_node_port]).filter(|&port| port != 0)
}

fn at<'a>(object: &'a Value, path: &[&str]) -> &'a Value {
    path.iter().fold(object, |object, key| &object[key])
}

/// The keys that came from an earlier manifest, and so go if the new one lacks them. Those that a
/// controller or a person added stay. Helm and server-side apply keep no copy of their manifest, so
/// there the field manager that set the type or the ports counts as the one that applies manifests.
fn applied_keys(live: &Value, path: &[&str]) -> BTreeSet<String> {
    let keys =
        |map: &Value| Vec::from_iter(map.as_object().into_iter().flat_map(|it| it.keys().cloned()));
    let last_applied = live["metadata"]["annotations"][LAST_APPLIED].as_str();
    if let Some(earlier) = last_applied.and_then(|text| serde_json::from_str(text).ok()) {
        return keys(at(&earlier, path)).into_iter().collect();
    }
    let managers = live["metadata"]["managedFields"].as_array().into_iter().flatten();
    managers
        .map(|manager| &manager["fieldsV1"])
        .filter(|fields| ["f:type", "f:ports"].iter().any(|it| fields["f:spec"].get(it).is_some()))
        .flat_map(|fields| keys(path.iter().fold(fields, |it, key| &it[format!("f:{key}")])))
        .filter_map(|key| key.strip_prefix("f:").map(str::to_owned))
        .collect()
}
