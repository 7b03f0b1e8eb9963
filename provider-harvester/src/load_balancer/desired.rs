//! What a Service's `LoadBalancer` object should say, and how an existing one differs.

use ccm_core::kube_vip::{DHCP, Edit};
use ccm_core::{AddressMark, Error, Meta, Result, Service, excerpt};
use serde_json::{Value, json};

use super::annotations::{self, annotation, label};
use super::ownership::{address_of, made_under, name_mark, name_under};
use crate::api::{BALANCER_API, Balancer};
use crate::config::Config;

/// The field of the object's status that mirrors the Service's address.
pub const ADDRESS: &str = "address";

const LABELS: &[&str] = &["metadata", "labels"];
const ANNOTATIONS: &[&str] = &["metadata", "annotations"];

/// The object with corrections made and all else kept, and those corrections.
pub type Corrected = (Value, Vec<Edit>);

/// A field that we keep up to date: its parent's path, its key, and its value if it is to have one.
type Field<'a> = (&'static [&'static str], &'static str, Option<&'a str>);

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

/// The IP pool that a Service, or the `LoadBalancer` made for it, asks for.
pub fn pool_of(object: &Meta) -> Option<&str> {
    annotations::POOL.get(object).map(str::trim).filter(|name| !name.is_empty())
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

/// Fails if `balancer` could only become what the Service asks for by giving up its address.
pub fn check_fits(balancer: &Balancer, service: &Service) -> Result<()> {
    let (key, ipam) = (annotations::IPAM.name(), ipam_of(service)?);
    if balancer.ipam == ipam {
        return check_network(balancer, network_of(service));
    }
    Err(Error::invalid(format!(
        "annotation {key}: Harvester cannot change a load balancer to {ipam}"
    ))
    .remedy("restore the annotation, or create the Service anew"))
}

/// The cluster that writes the objects.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub config: &'a Config,
    pub cluster_id: &'a str,
    /// Whether a missing cluster ID is by itself a reason to write.
    pub marks_existing: bool,
}

impl<'a> Owner<'a> {
    /// The name and the content of a Service's new object.
    pub fn new_object(
        self,
        service: &Service,
        ipam: &str,
        mark: Option<&AddressMark>,
    ) -> (String, Value) {
        let given = |key: ccm_core::config::Annotation| key.get(&service.metadata).unwrap_or("");
        let name = name_under(&self.config.cluster_name, service);
        let object = json!({
            "apiVersion": BALANCER_API,
            "kind": "LoadBalancer",
            "metadata": {
                "name": name,
                "annotations": {
                    annotation::NETWORK: given(annotations::NETWORK),
                    annotation::REQUESTED_NETWORK: given(annotations::NETWORK),
                    annotation::PROJECT: given(annotations::PROJECT),
                    annotation::NAMESPACE: given(annotations::NAMESPACE),
                },
            },
        });
        let mut fields = self.own_fields(service, &self.config.cluster_name, ipam);
        let pool = pool_of(&service.metadata).filter(|_| ipam == "pool");
        fields.push((&["spec"], "ipPool", pool));
        // The annotation tells the Service's choice from one that someone made in Harvester.
        fields.push((ANNOTATIONS, annotations::POOL.name(), pool));
        fields.extend(mark_fields(mark).chain([self.id_field()]));
        (name, correct(object, fields).0)
    }

    /// What the load balancer that serves `service` lacks; `None` if it needs no write.
    pub fn correct(
        self,
        balancer: &Balancer,
        service: &Service,
        mark: Option<&AddressMark>,
    ) -> Option<Corrected> {
        let mut fields = match made_under(balancer, service, self.config) {
            // The label must go on matching the name, whatever --cluster-name has become.
            Some(cluster_name) => self.own_fields(service, cluster_name, balancer.ipam),
            None => cluster_fields(Some(&self.config.cluster_name)).into(),
        };
        // Harvester's UI shows the address, and after a rollback the Go controller deletes only
        // objects that have one. It is never cleared, and never one that the object does not hold.
        let held = balancer.allocated_ip.as_str();
        let address = address_of(service).filter(|ip| held == *ip || held == DHCP);
        fields.extend(address.map(|ip| (&["status"][..], ADDRESS, Some(ip))));
        fields.extend(mark_fields(mark));
        let object = balancer.whole();
        let is_due = self.marks_existing || fields.iter().any(|field| differs(&object, field));
        fields.extend(is_due.then(|| self.id_field()));
        Some(correct(object, fields)).filter(|(_, edits)| !edits.is_empty())
    }

    /// Gives this mark, or none, to a load balancer that its Service leaves behind.
    pub fn leave(self, balancer: &Balancer, mark: Option<&AddressMark>) -> Option<Corrected> {
        let mut fields = Vec::from_iter(mark_fields(mark));
        if let Some((new, old)) = mark.zip(name_mark(balancer))
            && (new.cluster_id != old.cluster_id || new.namespace != old.namespace)
        {
            // A restore of etcd may bring back the Service that it was made for.
            fields.extend(
                [label::SERVICE_NAMESPACE, label::SERVICE_NAME].map(|it| (LABELS, it, None)),
            );
        }
        if mark.is_some_and(|mark| mark.cluster_id != self.cluster_id) {
            // It is being handed over. The next owner writes its own name and ID when it uses it.
            fields.extend(cluster_fields(None));
            fields.push((LABELS, label::CLUSTER_ID, None));
        } else {
            fields.push(self.id_field());
        }
        Some(correct(balancer.whole(), fields)).filter(|(_, edits)| !edits.is_empty())
    }

    fn own_fields(self, service: &'a Service, cluster: &'a str, ipam: &'a str) -> Vec<Field<'a>> {
        let mut fields = vec![
            (LABELS, label::SERVICE_NAMESPACE, Some(&*service.metadata.namespace)),
            (LABELS, label::SERVICE_NAME, Some(&*service.metadata.name)),
            (
                ANNOTATIONS,
                annotation::MANAGEMENT_NETWORK,
                self.config.management_network.as_deref(),
            ),
            (&["spec"], "workloadType", Some("cluster")),
            (&["spec"], "ipam", Some(ipam)),
        ];
        fields.extend(cluster_fields(Some(cluster)));
        fields
    }

    fn id_field(self) -> Field<'a> {
        (LABELS, label::CLUSTER_ID, Some(self.cluster_id))
    }
}

/// When Rancher removes a cluster, Harvester deletes every load balancer whose label names it.
fn cluster_fields(name: Option<&str>) -> [Field<'_>; 2] {
    [(LABELS, label::CLUSTER, name), (ANNOTATIONS, annotation::CLUSTER, name)]
}

fn mark_fields(mark: Option<&AddressMark>) -> impl Iterator<Item = Field<'_>> {
    let values = mark.map_or([None; 5], |mark| mark.values().map(Some));
    AddressMark::LABELS.into_iter().zip(values).map(|(key, value)| (LABELS, key, value))
}

fn differs(object: &Value, (path, key, wanted): &Field<'_>) -> bool {
    path.iter().fold(object, |parent, step| &parent[step])[key].as_str() != *wanted
}

/// Harvester's role does not let us patch, so the whole object is corrected here.
fn correct(mut object: Value, mut fields: Vec<Field<'_>>) -> Corrected {
    fields.retain(|field| differs(&object, field));
    for &(path, key, wanted) in &fields {
        let parent = path.iter().fold(&mut object, |parent, step| &mut as_object(parent)[step]);
        match wanted {
            Some(value) => as_object(parent)[key] = value.into(),
            None => drop(parent.as_object_mut().map(|parent| parent.remove(key))),
        }
    }
    (object, fields.iter().map(|(_, key, wanted)| (*key, wanted.map(str::to_owned))).collect())
}

fn as_object(value: &mut Value) -> &mut Value {
    if !value.is_object() {
        *value = json!({});
    }
    value
}
