//! The writes that a plan is made of: how each reads as a step, and how it is sent.

use std::sync::Arc;

use ccm_core::kube_vip::{self, Edit, KubeVip};
use ccm_core::{
    AddressMark, Cluster, Effect, ErrorKind, Patch, Result, Run, Service, Step, excerpt,
};
use serde_json::{Value, json};

use super::annotations::{ASSIGNED, INTERFACE, IPAM, NETWORK, PRIMARY, VIP, annotation, label};
use super::desired::{ADDRESS, Corrected};
use super::ownership::address_of;
use crate::api::{Balancer, Host};

/// Annotations that only the controller reads. Writing them is no step of a plan.
const BOOKKEEPING: [&str; 2] = [ASSIGNED.name(), kube_vip::REFUSED_PORTS.name()];

/// What people call each annotation, label or field that we write.
const NOUNS: [(&str, &str); 14] = [
    (VIP.name(), "kube-vip's address"),
    (INTERFACE.name(), "kube-vip's interface"),
    (NETWORK.name(), "the network"),
    (PRIMARY.name(), "the primary Service"),
    (IPAM.name(), "the source of the address"),
    ("ipam", "the source of the address"),
    ("workloadType", "the kind of workload"),
    (ADDRESS, "the address that Harvester shows"),
    (label::CLUSTER_ID, "the cluster's ID"),
    (label::CLUSTER, "the cluster's name"),
    (annotation::CLUSTER, "the cluster's name"),
    (annotation::MANAGEMENT_NETWORK, "the management network"),
    (label::SERVICE_NAMESPACE, "the Service's namespace"),
    (label::SERVICE_NAME, "the Service's name"),
];

pub type Write = ccm_core::Write<Operation>;

#[derive(Debug)]
pub enum Operation {
    Create { name: String, object: Value },
    Update { balancer: Arc<Balancer>, object: Value },
    Delete(Arc<Balancer>),
    EditService { annotations: Vec<Edit>, labels: Vec<Edit> },
    ClearStatus,
}

/// This moves no Service yet, and it is the only way to get a lost address back: Harvester gives a
/// returning name its old address if that is still free.
pub fn create(service: &Service, name: String, ipam: &str, object: Value) -> Write {
    let (resource, served) = (resource(&name), address_of(service));
    let why = served.map(|address| format!(", since none holds {address}")).unwrap_or_default();
    let step = Step::create(&resource, format!("create {resource} ({ipam}){why}"));
    let step = step.disruptive(served.is_some() && ipam == "pool");
    Write::new(Effect::Opens, step, Operation::Create { name, object })
}

pub fn update(balancer: &Arc<Balancer>, (object, edits): Corrected) -> Write {
    let resource = resource(&balancer.meta.name);
    let mark = AddressMark::LABELS.map(|key| object["metadata"]["labels"][key].as_str());
    let edits = describe(&edits, AddressMark::from_values(mark));
    let step = Step::update(&resource, format!("update {resource}: {edits}"));
    Write::new(Effect::Other, step, Operation::Update { balancer: balancer.clone(), object })
}

/// Leaves the load balancer as a named address, with the labels that say so.
pub fn name(balancer: &Arc<Balancer>, object: Value, mark: &AddressMark) -> Write {
    let resource = resource(&balancer.meta.name);
    let words = format!("name {resource} {}, for cluster {}", mark.describe(), mark.cluster_id);
    let operation = Operation::Update { balancer: balancer.clone(), object };
    Write::new(Effect::Other, Step::update(&resource, words), operation)
}

pub fn delete(service: Option<&Service>, balancer: &Arc<Balancer>, why: &str) -> Write {
    let resource = resource(&balancer.meta.name);
    let served = service.and_then(|it| address_of(it).or(kube_vip::told(it)));
    let step = Step::delete(&resource, format!("delete {resource}{why}"))
        .disruptive(served.is_some_and(|ip| balancer.allocated_ip == ip || balancer.address == ip));
    Write::new(Effect::Releases, step, Operation::Delete(balancer.clone()))
}

/// Writes those of the annotations and the primary's label that do not hold yet, where empty counts
/// as absent. It has the effect `of_move` if kube-vip will then announce another address.
pub fn edit(
    service: &Service,
    mut annotations: Vec<Edit>,
    label: Option<String>,
    of_move: Effect,
) -> Option<Write> {
    let differs = |now: Option<&str>, wanted: &Option<String>| {
        now.unwrap_or_default() != wanted.as_deref().unwrap_or_default()
    };
    let mut labels = vec![(PRIMARY.name(), label)];
    annotations.retain(|(key, wanted)| differs(service.metadata.annotation(key), wanted));
    labels.retain(|(key, wanted)| differs(service.metadata.label(key), wanted));
    let moves = annotations.iter().any(|(key, it)| *key == VIP.name() && moves(service, it));
    let rebinds = annotations.iter().any(|(key, _)| *key == INTERFACE.name());
    let is_shown = |(key, _): &&Edit| !BOOKKEEPING.contains(key);
    let edits = describe(annotations.iter().chain(&labels).filter(is_shown), None);
    let is_due = !annotations.is_empty();
    let operation = Operation::EditService { annotations, labels };
    if edits.is_empty() {
        return is_due.then(|| Write::bookkeeping(operation));
    }
    let step =
        Step::update(format!("Service {}", service.key()), format!("edit the Service: {edits}"))
            .disruptive(address_of(service).is_some() && (rebinds || moves));
    Some(Write::new(if moves { of_move } else { Effect::Other }, step, operation))
}

/// Takes back what we told kube-vip, and our bookkeeping.
pub fn take_back(service: &Service) -> Option<Write> {
    let keys = [VIP.name()].into_iter().chain(BOOKKEEPING);
    edit(service, keys.map(|key| (key, None)).collect(), None, Effect::Other)
}

/// kube-vip leaves an address in the status when its annotation goes.
pub fn clear_status(service: &Service) -> Option<Write> {
    let description = format!("take {} out of the Service's status", address_of(service)?);
    let step = Step::update(format!("Service {}", service.key()), description).disruptive(true);
    Some(Write::new(Effect::Other, step, Operation::ClearStatus))
}

fn moves(service: &Service, announced: &Option<String>) -> bool {
    // kube-vip keeps a lease on the Service, so asking for DHCP again gives the same address.
    let next = match announced.as_deref() {
        Some(kube_vip::DHCP) => service.metadata.annotation(kube_vip::FROM_DHCP),
        address => address,
    };
    next.is_none() || next != address_of(service)
}

fn resource(name: &str) -> String {
    format!("load balancer {}", excerpt(name))
}

/// Several keys may say one thing, which is then said once.
fn describe<'a>(edits: impl IntoIterator<Item = &'a Edit>, mark: Option<AddressMark>) -> String {
    let mut phrases = Vec::new();
    for (key, value) in edits {
        let noun = NOUNS.iter().find(|(known, _)| known == key).map_or(*key, |(_, noun)| noun);
        let phrase = match (value.as_deref().unwrap_or_default(), &mark) {
            (_, Some(mark)) if AddressMark::LABELS.contains(key) => {
                format!("name the address {}", mark.describe())
            }
            _ if AddressMark::LABELS.contains(key) => "clear the address's name".to_owned(),
            ("", _) => format!("clear {noun}"),
            (kube_vip::DHCP, _) => format!("set {noun} to one from DHCP"),
            (value, _) => format!("set {noun} to {}", excerpt(value)),
        };
        phrases.extend((!phrases.contains(&phrase)).then_some(phrase));
    }
    phrases.join("; ")
}

pub async fn execute(
    host: &Host,
    cluster: &Cluster,
    kube_vip: &KubeVip,
    operation: &Operation,
    run: &Run,
) -> Result<()> {
    let store = &host.balancers;
    let (name, result) = match operation {
        Operation::EditService { annotations, labels } => {
            return kube_vip.write(run, annotations, labels).await;
        }
        Operation::ClearStatus => {
            let patch = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": null}}}));
            let service = run.service()?.service().await;
            return cluster.services().patch_status(&service, patch).await.map(drop);
        }
        Operation::Create { name, object } => {
            (name, store.create(host.namespace(), object).await.map(drop))
        }
        Operation::Update { balancer, object } => {
            (&balancer.meta.name, store.replace(balancer, object).await.map(drop))
        }
        Operation::Delete(balancer) => {
            (&balancer.meta.name, store.delete(balancer).await.map(|()| balancer.set_deleted()))
        }
    };
    if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Conflict) {
        // The cache trails Harvester, and this read brings it level for the next plan.
        host.fetch(store, name).await?;
    }
    result.map_err(|error| host.explain(error))
}
