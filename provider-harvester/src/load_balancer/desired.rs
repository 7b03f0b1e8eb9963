//! What a Service's `LoadBalancer` object should say, and how an existing one differs.

use ccm_core::{AddressClaim, AddressMark, Error, Request, Result, Service, excerpt};
use serde_json::{Value, json};

use super::annotations::{self, DHCP_ADDRESS, annotation, label};
use super::ownership::{address_of, made_under, name_under};
use crate::api::Balancer;
use crate::config::Config;

/// The field of the object's status that mirrors the Service's address.
pub const ADDRESS: &str = "address";

/// A key, with its new value or `None` to remove it.
pub type Edit = (&'static str, Option<String>);

/// The object with corrections made and all else kept, and those corrections.
pub type Corrected = (Value, Vec<Edit>);

/// This cluster's mark.
pub struct Mark {
    pub cluster_id: String,
    /// Whether its absence alone is a reason to write.
    pub is_required: bool,
    /// What the Service asks of its address.
    pub claim: AddressClaim,
}

impl Mark {
    pub fn of(request: &Request<'_>) -> Self {
        Self {
            cluster_id: request.cluster_id.to_owned(),
            is_required: request.marks_existing,
            claim: request.address.clone(),
        }
    }

    /// Gives `balancer` this mark and the name, or no name. `None` if it has them already.
    pub fn put_on(&self, balancer: &Balancer, name: Option<&AddressMark>) -> Option<Corrected> {
        correct(balancer, name_fields(name).chain([self.field()]))
    }

    fn field(&self) -> Field<'_> {
        Field::label(label::CLUSTER_ID, &self.cluster_id)
    }
}

fn name_fields(name: Option<&AddressMark>) -> impl Iterator<Item = Field<'_>> {
    let values = name.map_or([None; 5], |name| name.values().map(Some));
    AddressMark::LABELS
        .into_iter()
        .zip(values)
        .map(|(key, wanted)| Field { wanted, ..Field::label(key, "") })
}

pub fn ipam_of(service: &Service) -> Result<&'static str> {
    let ipam = annotations::IPAM.parse(&service.metadata, |text| match text {
        // Harvester would never release the address of an object with no `ipam`.
        "" | "pool" => Ok("pool"),
        "dhcp" => Ok("dhcp"),
        other => Err(format!("\"{other:.40}\" is not known; write pool or dhcp")),
    })?;
    Ok(ipam.unwrap_or("pool"))
}

/// The network that a Service asks for; empty if none.
pub fn network_of(service: &Service) -> &str {
    annotations::NETWORK.get(&service.metadata).unwrap_or_default()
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
    let (key, name) = (annotations::NETWORK.name(), &balancer.meta.name);
    Err(Error::invalid(format!(
        "annotation {key} is {:?}, but load balancer {name} was made for {:?}",
        excerpt(wanted),
        excerpt(recorded)
    ))
    .remedy("restore the annotation, or create the Service anew for an address on another network"))
}

/// A field of the object that we keep up to date. `None` means that it must be absent.
struct Field<'a> {
    path: &'static [&'static str],
    key: &'static str,
    wanted: Option<&'a str>,
    read: for<'b> fn(&'b Balancer, &str) -> Option<&'b str>,
}

pub struct Desired<'a> {
    service: &'a Service,
    config: &'a Config,
    mark: &'a Mark,
    address_name: Option<&'a AddressMark>,
    pub ipam: &'static str,
}

impl<'a> Desired<'a> {
    pub fn new(
        service: &'a Service,
        config: &'a Config,
        mark: &'a Mark,
        address_name: Option<&'a AddressMark>,
    ) -> Result<Self> {
        let ipam = ipam_of(service)?;
        if ipam == "dhcp" && mark.claim.name().is_some() {
            return Err(Error::invalid("an address from DHCP can be neither named nor kept, since its lease goes with the Service")
                .remedy("remove that annotation, or use an IP pool"));
        }
        Ok(Self { service, config, mark, address_name, ipam })
    }

    pub fn name(&self) -> String {
        name_under(&self.config.cluster_name, self.service)
    }

    pub fn new_object(&self) -> Value {
        let given =
            |key: ccm_core::config::Annotation| key.get(&self.service.metadata).unwrap_or_default();
        let mut object = json!({
            "apiVersion": "loadbalancer.harvesterhci.io/v1beta1",
            "kind": "LoadBalancer",
            "metadata": {
                "name": self.name(),
                "annotations": {
                    annotation::NETWORK: given(annotations::NETWORK),
                    annotation::REQUESTED_NETWORK: given(annotations::NETWORK),
                    annotation::PROJECT: given(annotations::PROJECT),
                    annotation::NAMESPACE: given(annotations::NAMESPACE),
                },
            },
        });
        let fields = self
            .fields(&self.config.cluster_name)
            .chain([self.mark.field()])
            .chain(name_fields(self.address_name));
        fields.for_each(|field| field.write(&mut object));
        object
    }

    /// Fails if `balancer` could only become what is wanted by giving up its address.
    pub fn check_fits(&self, balancer: &Balancer) -> Result<()> {
        check_network(balancer, network_of(self.service))?;
        if (balancer.ipam == "dhcp") == (self.ipam == "dhcp") {
            return Ok(());
        }
        let key = annotations::IPAM.name();
        Err(Error::invalid(format!(
            "annotation {key}: Harvester cannot change a load balancer to {}",
            self.ipam
        ))
        .remedy("restore the annotation, or create the Service anew"))
    }

    /// `None` if `balancer` needs no write.
    pub fn correct(&self, balancer: &'a Balancer) -> Option<Corrected> {
        // The label must go on matching the name, whatever --cluster-name has become.
        let cluster_name = made_under(balancer, self.service, self.config);
        let own = || cluster_name.into_iter().flat_map(|name| self.fields(name));
        let fields = || own().chain(self.address(balancer)).chain(name_fields(self.address_name));
        let is_due = self.mark.is_required || fields().any(|field| field.differs(balancer));
        correct(balancer, fields().chain(is_due.then(|| self.mark.field())))
    }

    fn fields(&self, cluster_name: &'a str) -> impl Iterator<Item = Field<'a>> {
        let annotation = |key, wanted| Field {
            path: &["metadata", "annotations"],
            key,
            wanted,
            read: |balancer, key| balancer.meta.annotation(key),
        };
        let spec = |key, value, read| Field { path: &["spec"], key, wanted: Some(value), read };
        [
            Field::label(label::CLUSTER, cluster_name),
            Field::label(label::SERVICE_NAMESPACE, &self.service.metadata.namespace),
            Field::label(label::SERVICE_NAME, &self.service.metadata.name),
            annotation(annotation::CLUSTER, Some(cluster_name)),
            annotation(annotation::MANAGEMENT_NETWORK, self.config.management_network.as_deref()),
            spec("workloadType", "cluster", |balancer, _| Some(&balancer.workload_type)),
            spec("ipam", self.ipam, |balancer, _| Some(&balancer.ipam)),
        ]
        .into_iter()
    }

    /// Harvester's UI shows this field, and after a rollback the Go controller deletes only objects
    /// that have it. It is never cleared, and never names an address that the object does not hold.
    fn address(&self, balancer: &Balancer) -> Option<Field<'a>> {
        let held = balancer.allocated_ip.as_str();
        let address = address_of(self.service).filter(|ip| held == *ip || held == DHCP_ADDRESS)?;
        Some(Field {
            path: &["status"],
            key: ADDRESS,
            wanted: Some(address),
            read: |balancer, _| Some(&balancer.address),
        })
    }
}

fn correct<'a>(
    balancer: &Balancer,
    fields: impl IntoIterator<Item = Field<'a>>,
) -> Option<Corrected> {
    let wrong = Vec::from_iter(fields.into_iter().filter(|field| field.differs(balancer)));
    if wrong.is_empty() {
        return None;
    }
    let mut object = balancer.whole();
    wrong.iter().for_each(|field| field.write(&mut object));
    Some((object, wrong.iter().map(|field| (field.key, field.wanted.map(str::to_owned))).collect()))
}

impl<'a> Field<'a> {
    fn label(key: &'static str, value: &'a str) -> Self {
        Self {
            path: &["metadata", "labels"],
            key,
            wanted: Some(value),
            read: |balancer, key| balancer.meta.label(key),
        }
    }

    fn differs(&self, balancer: &Balancer) -> bool {
        (self.read)(balancer, self.key) != self.wanted
    }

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
