//! Plans the deletion of a load balancer, and then of its credentials and its address. Pure.
//!
//! It does not depend on the user's annotations being valid.

use ccm_core::config::Annotation;
use ccm_core::{
    Address, AddressMark, Fate, Keep, Notice, Outcome, Plan, Request, Result, Service, excerpt,
};

use super::annotations::{NAMED_ADDRESS, STORED_LOGIN};
use super::difference::unchanged;
use super::observed::Observed;
use super::operation::{self, Operation};
use super::{names, public_ip, status};
use crate::api::wire::LoadBalancer;

/// The first of two plans. The address stays taken until the load balancer is gone.
pub(super) fn of_balancer(
    request: &Request<'_>,
    observed: &Observed,
    present: &LoadBalancer,
    fate: &Fate,
) -> Plan<Operation> {
    let address = &present.external_address;
    let is_ephemeral = present.options.ephemeral_address && !address.is_empty();
    let credentials = observed.credentials.iter().flatten();
    let mut later =
        Vec::from_iter(credentials.map(|it| operation::delete_credential(&it.credentials_ref)));
    if let Fate::Stays(Some(mark)) = fate
        && is_ephemeral
        && !present.is_terminating()
    {
        let mut body = unchanged(present);
        body.set_static(address);
        let outcome = status::waiting("STACKIT is making the address static");
        let writes = [operation::delete(&observed.name)].into_iter().chain(later);
        let later = writes.filter_map(|write| write.step);
        return Plan::new(outcome)
            .then(operation::update(body, present, request))
            .followed_by([operation::labelling(address, mark)].into_iter().chain(later));
    }

    let (mut writes, mut notices) = (Vec::new(), Vec::new());
    let service = request.goal.service();
    if let Some(service) = service.filter(|it| STORED_LOGIN.get(&it.metadata).is_none()) {
        let record = (!later.is_empty()).then_some("unknown");
        writes.extend(operation::annotate(service, &STORED_LOGIN, record));
    }
    match (observed.public_ip(address), fate) {
        (_, Fate::Foreign | Fate::Stays(None)) => {}
        _ if !present.is_static() => {}
        (None, _) => notices.push(status::unlisted_notice("PublicAddressKept", address)),
        (Some(ip), fate) => {
            let old = public_ip::mark_on(ip);
            let mark = match fate {
                Fate::Stays(mark) => mark.clone(),
                _ => old
                    .clone()
                    .filter(|mark| mark.keep == Keep::No && service.is_some())
                    .or_else(|| mark_for_release(request, &observed.name, old.as_ref())),
            };
            let new = mark.filter(|mark| Some(mark) != old.as_ref());
            writes.extend(new.map(|mark| operation::label_ip(ip, &mark)));
            let record = |service| operation::annotate(service, &NAMED_ADDRESS, Some(address));
            writes.extend(service.and_then(record));
            later.extend((*fate == Fate::Released).then(|| operation::delete_ip(ip)));
        }
    }
    writes.extend((!present.is_terminating()).then(|| operation::delete(&observed.name)));
    let later = later.into_iter().filter_map(|write| write.step);
    Plan::new(status::terminating()).then(writes).followed_by(later).with_notices(notices)
}

/// Once the load balancer is gone, only a mark shows that its address is to go too. This one names
/// the address after the UID in the load balancer's name, which no other Service has.
fn mark_for_release(
    request: &Request<'_>,
    name: &str,
    old: Option<&AddressMark>,
) -> Option<AddressMark> {
    let uid = names::service_uid(name)?;
    let (namespace, service) = match (old, request.goal.service()) {
        (Some(old), _) => (old.namespace.as_str(), old.service.as_str()),
        (None, Some(it)) => (it.metadata.namespace.as_str(), it.metadata.name.as_str()),
        (None, None) => ("unknown", names::service_name(name)),
    };
    AddressMark::from_values([request.cluster_id, namespace, uid, service, "no"].map(Some))
}

/// For a goal that has no load balancer. A credential that is in use cannot be deleted.
pub(super) fn of_remains<'a>(
    request: &Request<'_>,
    observed: &Observed,
    fates: impl Iterator<Item = (&'a Address, &'a Fate)>,
) -> Result<Plan<Operation>> {
    may_leak(request, &observed.credentials, "a credential", &STORED_LOGIN)?;
    may_leak(request, &observed.public_ips, "a public IP", &NAMED_ADDRESS)?;
    let (mut writes, mut notices) = (Vec::new(), Vec::new());
    for (address, fate) in fates {
        let Some(ip) = observed.public_ip(&address.ip) else { continue };
        let is_attached = !address.neighbours.is_empty() && request.address.sharers().is_empty();
        match fate {
            Fate::Released => writes.push(operation::delete_ip(ip)),
            Fate::Stays(Some(mark)) if mark.keep == Keep::No && is_attached => {
                let ip = excerpt(&ip.ip);
                let text = format!("public IP {ip} is kept, since something is attached to it");
                notices.push(Notice::warning("PublicAddressKept", text));
            }
            Fate::Stays(Some(mark))
                if mark.keep != Keep::No && Some(mark) != address.mark.as_ref() =>
            {
                writes.push(operation::label_ip(ip, mark));
            }
            _ => {}
        }
    }
    let credentials = observed.credentials.iter().flatten();
    writes.extend(credentials.map(|it| operation::delete_credential(&it.credentials_ref)));
    // The annotation goes only once a listing has shown that no credential is left.
    let service = request.goal.service().filter(|it| !it.metadata.is_terminating());
    if let Some(service) = service.filter(|_| writes.is_empty()) {
        writes.extend(operation::annotate(service, &STORED_LOGIN, None));
    }
    Ok(Plan::new(Outcome::Removed).then(writes).with_notices(notices))
}

/// Fails if `thing` cannot be looked for, while the Service's annotation says that it has one.
fn may_leak<T>(
    request: &Request<'_>,
    listing: &Result<T>,
    thing: &str,
    annotation: &Annotation,
) -> Result<()> {
    let is_recorded = |service: &Service| annotation.get(&service.metadata).is_some();
    match listing {
        Err(error) if request.goal.service().is_some_and(is_recorded) => {
            let name = annotation.name();
            Err(error
                .clone()
                .context(format!("looking for {thing} that the annotation {name} records")))
        }
        _ => Ok(()),
    }
}
