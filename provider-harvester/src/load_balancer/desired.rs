//! What a Service's `LoadBalancer` object should say, and how an existing one differs.

use ccm_core::{Error, Result, Service};
use serde_json::{Value, json};

use super::keys::{self, annotation, label};
use super::name::balancer_name;
use crate::api::Balancer;
use crate::settings::Settings;

/// The field of the object's status that mirrors the Service's address.
pub const ADDRESS: &str = "address";

/// A key, with its new value or `None` to remove it.
pub type Edit = (&'static str, Option<String>);

pub fn name_for(service: &Service, settings: &Settings) -> String {
    let meta = &service.metadata;
    balancer_name(&settings.cluster_name, &meta.namespace, &meta.name, &meta.uid)
}

/// The key of the Service that an object was made for, by its labels.
pub fn service_of(balancer: &Balancer) -> Option<String> {
    let label = |key| balancer.meta.label(key);
    Some(format!("{}/{}", label(label::SERVICE_NAMESPACE)?, label(label::SERVICE_NAME)?))
}

pub fn bears_cluster_name(balancer: &Balancer, settings: &Settings) -> bool {
    balancer.meta.label(label::CLUSTER) == Some(&settings.cluster_name)
}

/// The network that a Service asks for; empty if none.
pub fn network_of(service: &Service) -> &str {
    keys::NETWORK.get(&service.metadata).unwrap_or_default()
}

/// The address that kube-vip published for a Service.
pub fn address_of(service: &Service) -> Option<&str> {
    service.ingress().first()?.ip.as_deref()
}

/// Fails unless `balancer` is on the network that is asked for. An address cannot change networks.
pub fn check_network(balancer: &Balancer, wanted: &str) -> Result<()> {
    let recorded = match balancer.meta.annotation(annotation::REQUESTED_NETWORK) {
        Some(requested) => requested,
        None if wanted.is_empty() => "",
        None => balancer.meta.annotation(annotation::NETWORK).unwrap_or_default(),
    };
    if recorded == wanted {
        return Ok(());
    }
    let (key, name) = (keys::NETWORK.name(), &balancer.meta.name);
    Err(Error::invalid(format!(
        "annotation {key} is {wanted:?}, but load balancer {name} was made for {recorded:?}"
    ))
    .remedy("restore the annotation, or create the Service anew for an address on another network"))
}

/// A field of the object that we keep up to date. `None` means that it must be absent.
struct Field<'a> {
    path: &'static [&'static str],
    key: &'static str,
    wanted: Option<&'a str>,
    read: fn(&'a Balancer, &str) -> Option<&'a str>,
}

pub struct Desired<'a> {
    service: &'a Service,
    settings: &'a Settings,
    pub ipam: &'static str,
}

impl<'a> Desired<'a> {
    pub fn new(service: &'a Service, settings: &'a Settings) -> Result<Self> {
        let ipam = keys::IPAM.parse(&service.metadata, |text| match text {
            // Harvester would never release the address of an object with no `ipam`.
            "" | "pool" => Ok("pool"),
            "dhcp" => Ok("dhcp"),
            other => Err(format!("\"{other:.40}\" is not known; write pool or dhcp")),
        })?;
        Ok(Self { service, settings, ipam: ipam.unwrap_or("pool") })
    }

    pub fn new_object(&self) -> Value {
        let given =
            |key: ccm_core::config::Annotation| key.get(&self.service.metadata).unwrap_or_default();
        let mut object = json!({
            "apiVersion": "loadbalancer.harvesterhci.io/v1beta1",
            "kind": "LoadBalancer",
            "metadata": {
                "name": name_for(self.service, self.settings),
                "annotations": {
                    annotation::NETWORK: given(keys::NETWORK),
                    annotation::REQUESTED_NETWORK: given(keys::NETWORK),
                    annotation::PROJECT: given(keys::PROJECT),
                    annotation::NAMESPACE: given(keys::NAMESPACE),
                },
            },
        });
        self.fields().chain(self.address()).for_each(|field| field.write(&mut object));
        object
    }

    /// Fails if `balancer` could only become what is wanted by giving up its address.
    pub fn check_fits(&self, balancer: &Balancer) -> Result<()> {
        check_network(balancer, network_of(self.service))?;
        if (balancer.ipam == "dhcp") == (self.ipam == "dhcp") {
            return Ok(());
        }
        let key = keys::IPAM.name();
        Err(Error::invalid(format!(
            "annotation {key}: Harvester cannot change a load balancer to {}",
            self.ipam
        ))
        .remedy("restore the annotation, or create the Service anew"))
    }

    /// `balancer` with our fields corrected and all others kept, and the corrections.
    pub fn correct(&self, balancer: &'a Balancer) -> Option<(Value, Vec<Edit>)> {
        let fields =
            self.fields().chain(self.address().filter(|_| !balancer.allocated_ip.is_empty()));
        let wrong: Vec<_> =
            fields.filter(|field| (field.read)(balancer, field.key) != field.wanted).collect();
        if wrong.is_empty() {
            return None;
        }
        let mut object = balancer.whole();
        wrong.iter().for_each(|field| field.write(&mut object));
        Some((
            object,
            wrong.iter().map(|field| (field.key, field.wanted.map(str::to_owned))).collect(),
        ))
    }

    fn fields(&self) -> impl Iterator<Item = Field<'a>> {
        let label = |key, value: &'a String| Field {
            path: &["metadata", "labels"],
            key,
            wanted: Some(value),
            read: |balancer, key| balancer.meta.label(key),
        };
        let annotation = |key, wanted| Field {
            path: &["metadata", "annotations"],
            key,
            wanted,
            read: |balancer, key| balancer.meta.annotation(key),
        };
        let spec = |key, value, read| Field { path: &["spec"], key, wanted: Some(value), read };
        [
            label(label::CLUSTER, &self.settings.cluster_name),
            label(label::SERVICE_NAMESPACE, &self.service.metadata.namespace),
            label(label::SERVICE_NAME, &self.service.metadata.name),
            annotation(annotation::CLUSTER, Some(self.settings.cluster_name.as_str())),
            annotation(annotation::MANAGEMENT_NETWORK, self.settings.management_network.as_deref()),
            spec("workloadType", "cluster", |balancer, _| Some(&balancer.workload_type)),
            spec("ipam", self.ipam, |balancer, _| Some(&balancer.ipam)),
        ]
        .into_iter()
    }

    /// Harvester's UI shows this field, and after a rollback the Go controller deletes only objects
    /// that have it. It is never cleared.
    fn address(&self) -> Option<Field<'a>> {
        let wanted = Some(address_of(self.service)?);
        Some(Field {
            path: &["status"],
            key: ADDRESS,
            wanted,
            read: |balancer, _| Some(&balancer.address),
        })
    }
}

impl Field<'_> {
    fn write(&self, object: &mut Value) {
        let value = self.wanted.map_or(Value::Null, Value::from);
        let patch =
            self.path.iter().rfold(json!({self.key: value}), |inner, key| json!({*key: inner}));
        merge(object, patch);
    }
}

/// Applies a JSON merge patch, which Harvester's role does not let us send as one.
fn merge(target: &mut Value, patch: Value) {
    let Value::Object(changes) = patch else { return *target = patch };
    let mut fields = target.as_object_mut().map(std::mem::take).unwrap_or_default();
    for (key, change) in changes {
        match change {
            Value::Null => drop(fields.remove(&key)),
            change => merge(fields.entry(key).or_insert(Value::Null), change),
        }
    }
    *target = fields.into();
}
