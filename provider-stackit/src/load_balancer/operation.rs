//! The writes that a plan can have, each with its step and its effect. Pure.

use ccm_core::config::Annotation;
use ccm_core::{AddressMark, Effect, Keep, Request, Service, Step, Write, excerpt};

use super::difference::{describe, interrupts, opens, sources, summarize};
use super::labels::put_cluster_id;
use crate::api::wire::{LoadBalancer, Pool, PublicIp};

#[derive(Debug)]
pub(crate) enum Operation {
    /// Sets or removes an annotation of the Service.
    Annotate(&'static str, Option<String>),
    /// Its address goes into the create of the load balancer.
    CreateIp(AddressMark),
    LabelIp(String, AddressMark),
    DeleteIp(String),
    /// It gets this name, and its reference goes into the write of the load balancer.
    CreateCredential(String),
    /// With its reference and its name.
    UpdateCredential(String, String),
    DeleteCredential(String),
    Create(Body),
    Update(Body),
    UpdatePool(String, Pool),
    Delete(String),
}

#[derive(Debug)]
pub(crate) struct Body {
    pub balancer: Box<LoadBalancer>,
    /// Whether another plan must follow, to check who may connect or to label the address.
    pub needs_reading_back: bool,
}

/// `None` if the annotation has that value already.
pub(super) fn annotate(
    service: &Service,
    annotation: &Annotation,
    value: Option<&str>,
) -> Option<Write<Operation>> {
    let operation = Operation::Annotate(annotation.name(), value.map(str::to_owned));
    (annotation.get(&service.metadata) != value).then(|| Write::bookkeeping(operation))
}

pub(super) fn create_ip(mark: &AddressMark) -> Write<Operation> {
    let step = Step::create("public IP", format!("create a public IP named {}", mark.describe()));
    Write::new(Effect::Acquires, step, Operation::CreateIp(mark.clone()))
}

pub(super) fn label_ip(ip: &PublicIp, mark: &AddressMark) -> Write<Operation> {
    let operation = Operation::LabelIp(ip.id.clone(), mark.clone());
    Write::new(Effect::Other, labelling(&ip.ip, mark), operation)
}

pub(super) fn labelling(address: &str, mark: &AddressMark) -> Step {
    let resource = format!("public IP {}", excerpt(address));
    let description = match mark.keep {
        Keep::No if mark.is_nameless() => format!("mark {resource} for release"),
        _ => format!("name {resource} {}", mark.describe()),
    };
    Step::update(resource, description)
}

pub(super) fn delete_ip(ip: &PublicIp) -> Write<Operation> {
    let step = deletion("public IP", &ip.ip).disruptive(true);
    Write::new(Effect::Releases, step, Operation::DeleteIp(ip.id.clone()))
}

pub(super) fn create_credential(name: &str) -> Write<Operation> {
    let step = Step::create(format!("credential {name}"), format!("create credential {name}"));
    Write::new(Effect::Other, step, Operation::CreateCredential(name.to_owned()))
}

pub(super) fn update_credential(reference: String, name: &str) -> Write<Operation> {
    let resource = format!("credential {}", excerpt(&reference));
    let step = Step::update(&resource, format!("update {resource}: the login"));
    Write::new(Effect::Other, step, Operation::UpdateCredential(reference, name.to_owned()))
}

pub(super) fn delete_credential(reference: &str) -> Write<Operation> {
    let step = deletion("credential", reference);
    Write::new(Effect::Other, step, Operation::DeleteCredential(reference.to_owned()))
}

pub(super) fn create(
    mut body: LoadBalancer,
    effect: Effect,
    needs_reading_back: bool,
    request: &Request<'_>,
) -> Write<Operation> {
    put_cluster_id(&mut body, request);
    let resource = format!("load balancer {}", body.name);
    let step = Step::create(&resource, format!("create {resource}: {}", summarize(&body)));
    Write::new(effect, step, Operation::Create(Body { balancer: body.into(), needs_reading_back }))
}

/// `None` if it would change nothing.
pub(super) fn update(
    mut body: LoadBalancer,
    present: &LoadBalancer,
    request: &Request<'_>,
) -> Option<Write<Operation>> {
    let mut changes = describe(&body, present);
    let may_mark = request.marks_existing || !changes.is_empty();
    if may_mark && put_cluster_id(&mut body, request) {
        changes.push("mark it with this cluster's ID".to_owned());
    }
    if changes.is_empty() {
        return None;
    }
    let resource = format!("load balancer {}", excerpt(&body.name));
    let step = Step::update(&resource, format!("update {resource}: {}", changes.join("; ")))
        .disruptive(interrupts(&body, present));
    let effect = if opens(&body, present) { Effect::Opens } else { Effect::Other };
    let needs_reading_back = sources(&body) != sources(present)
        || body.options.ephemeral_address != present.options.ephemeral_address;
    let body = Body { balancer: body.into(), needs_reading_back };
    Some(Write::new(effect, step, Operation::Update(body)))
}

pub(super) fn update_pool(name: &str, pool: &Pool) -> Write<Operation> {
    let resource = format!("pool {} of load balancer {name}", excerpt(&pool.name));
    let description = format!("update {resource}: {} targets", pool.targets.len());
    let step = Step::update(resource, description).disruptive(pool.targets.is_empty());
    Write::new(Effect::Other, step, Operation::UpdatePool(name.to_owned(), pool.clone()))
}

pub(super) fn delete(name: &str) -> Write<Operation> {
    let step = deletion("load balancer", name).disruptive(true);
    Write::new(Effect::Releases, step, Operation::Delete(name.to_owned()))
}

fn deletion(kind: &str, name: &str) -> Step {
    let resource = format!("{kind} {}", excerpt(name));
    Step::delete(&resource, format!("delete {resource}"))
}
