//! Decides what to write, from a Service and what the cloud holds. Pure.

use std::sync::Arc;

use ccm_core::config::Annotation;
use ccm_core::{Error, Ingress, NewAddress, Notice, Outcome, Plan, Result, Service};

use super::annotations::{EXTERNAL_ADDRESS, NAMED_ADDRESS, STORED_LOGIN};
use super::change::{Change, Write};
use super::desired::Desired;
use super::difference::{check_mutable, sources, unchanged, updated};
use super::labels::{MADE_STATIC, Mark};
use super::public_ip::{Naming, PublicIps};
use super::remote_write::{self, RemoteWrite};
use super::status;
use crate::api::wire::{Credential, LoadBalancer, Observability, Target};

/// What the cloud holds for one Service.
pub(super) struct Observed {
    /// The name of its load balancer and credentials.
    pub name: String,
    pub balancer: Option<LoadBalancer>,
    /// The error is a 403, which holds up no load balancer while remote write is off.
    pub credentials: Result<Vec<Credential>>,
}

pub(super) fn ensure(
    ips: PublicIps<'_>,
    desired: Result<Desired>,
    targets: Vec<Target>,
    mark: Mark<'_>,
    remote_write: Option<&RemoteWrite>,
    Observed { name, balancer: present, credentials }: Observed,
) -> Result<Plan<Change>> {
    let (service, targets) = (ips.service, Arc::new(targets));
    let (mut body, mut notices, naming) = match (desired, &present) {
        (desired, Some(present)) if present.is_terminating() => {
            return desired.map(|_| Plan::settled(status::terminating()));
        }
        (Err(error), None) | (Ok(Desired { objection: Some(error), .. }), None) => {
            return Err(error);
        }
        (Ok(Desired { mut balancer, notices, .. }), None) => {
            let naming = ips.for_create(&balancer)?;
            if let Some(why) = &naming.wait {
                return Ok(Plan::settled(status::waiting(why)));
            }
            naming.put_on(&mut balancer);
            (balancer, notices, naming)
        }
        (desired, Some(present)) => {
            let naming = ips.for_present(present);
            let desired = desired.and_then(|it| ips.check_is_public(&it.balancer).map(|()| it));
            match desired.and_then(|it| fit(it, &naming, present)) {
                Ok(Desired { balancer, notices, .. }) => {
                    (updated(balancer, present), notices, naming)
                }
                Err(error) => return follow_nodes(present, &targets, mark, error),
            }
        }
    };

    notices.extend(naming.notices);
    set_targets(&mut body, &targets);
    let recorded = STORED_LOGIN.get(&service.metadata);
    let (are_listed, credentials) = (credentials.is_ok(), credentials.unwrap_or_default());
    let Observability { metrics, logs } = &mut body.options.observability;
    let mut login = remote_write::plan(remote_write, metrics, &credentials, recorded);
    login.discard.retain(|reference| *reference != logs.credentials_ref);
    *metrics = login.metrics;

    let note_credentials = remote_write.is_none() && !login.discard.is_empty();
    let mut change = Change {
        name,
        note_address: note(service, naming.address),
        ip_writes: naming.writes,
        note_credentials,
        store_login: login.store,
        record_login: remote_write.is_some_and(|it| recorded != Some(&it.digest)),
        discard_credentials: login.discard,
        forget_login: note_credentials
            || (remote_write.is_none() && recorded.is_some() && are_listed),
        ..Change::default()
    };
    let Some(present) = present else {
        let new_address = new_address(&body, service);
        change.write = Some(Write::create(body, mark));
        let plan = change.into_plan()?.with_notices(notices);
        return Ok(new_address.into_iter().fold(plan, Plan::with_new_address));
    };

    let outcome = status::outcome(&present, service);
    let serving_at = serving_at(&outcome, &body, &present);
    change.write = Write::update(body, &present, mark);
    change.outcome = change.write.is_none().then_some(outcome);
    // Said once, as the Service gets its address.
    if service.ingress().is_empty() {
        notices.extend(status::security_group_notice(&present));
    }
    Ok(change.into_plan()?.with_notices(notices).serving_at(serving_at))
}

/// Reads no annotation of the user's, so a broken one cannot hold up a deletion.
pub(super) fn delete(
    ips: PublicIps<'_>,
    mark: Mark<'_>,
    Observed { name, balancer, credentials }: Observed,
) -> Result<Plan<Change>> {
    let (service, metadata) = (ips.service, &ips.service.metadata);
    let credentials = match credentials {
        Err(error) if balancer.is_none() && STORED_LOGIN.get(metadata).is_some() => {
            return Err(may_leak(error, "a credential", &STORED_LOGIN));
        }
        listing => listing.unwrap_or_default(),
    };
    let naming = balancer.as_ref().map_or_else(|| ips.for_removal(), |it| ips.for_present(it));
    let mut change = Change { name, ..Change::default() };
    let mut later = Change::default();
    if let Some(present) = &balancer {
        later.discard_credentials =
            credentials.iter().map(|it| it.credentials_ref.clone()).collect();
        later.ip_writes.extend(ips.freed_by(present));
    }
    let later = later.into_plan()?.steps().to_vec();
    let outcome = match balancer {
        Some(present) if !present.is_terminating() && ips.must_outlive(&present) => {
            let mut body = unchanged(&present);
            naming.put_on(&mut body);
            change.write = Write::update(body, &present, mark);
            status::waiting("STACKIT is making the address static")
        }
        // Its address stays taken until it is gone, so the Service stays too.
        Some(present) => {
            change.note_credentials = !credentials.is_empty();
            change.delete = !present.is_terminating();
            status::terminating()
        }
        // They come last, since a credential in use cannot be deleted.
        None if !credentials.is_empty() => {
            change.discard_credentials =
                credentials.into_iter().map(|it| it.credentials_ref).collect();
            status::waiting("STACKIT is deleting the load balancer's credentials")
        }
        None if !naming.writes.is_empty() => status::waiting("STACKIT is changing the public IP"),
        None => {
            change.forget_login =
                STORED_LOGIN.get(metadata).is_some() && !metadata.is_terminating();
            Outcome::Removed
        }
    };
    (change.note_address, change.ip_writes) = (note(service, naming.address), naming.writes);
    let plan = Change { outcome: Some(Ok(outcome)), ..change }.into_plan()?;
    Ok(plan.followed_by(later).with_notices(naming.notices))
}

/// For a deletion that cannot look for `thing`, which the Service's `note` says that it has.
pub(super) fn may_leak(error: Error, thing: &str, note: &Annotation) -> Error {
    let name = note.name();
    error.context(format_args!("looking for {thing} that the annotation {name} records"))
}

/// The named address, unless the Service has a note of it already.
fn note(service: &Service, address: Option<String>) -> Option<String> {
    address.filter(|it| !it.is_empty() && NAMED_ADDRESS.get(&service.metadata) != Some(it))
}

/// Fails unless `present` can be updated to `desired`.
fn fit(mut desired: Desired, naming: &Naming, present: &LoadBalancer) -> Result<Desired> {
    let Desired { balancer, notices, .. } = &mut desired;
    if balancer.options.ephemeral_address {
        naming.put_on(balancer);
    }
    let is_made_static =
        !present.options.ephemeral_address && present.labels.contains_key(MADE_STATIC);
    if is_made_static && balancer.options.ephemeral_address {
        balancer.options.ephemeral_address = false;
        balancer.external_address.clone_from(&present.external_address);
        let text = format!(
            "STACKIT accepted no edit while the address {} was ephemeral, so it was made static and \
             will outlive the Service; put it in the annotation {}",
            present.external_address,
            EXTERNAL_ADDRESS.name()
        );
        notices.push(Notice::warning("AddressMadeStatic", text));
    }
    check_mutable(balancer, present).map(|()| desired)
}

/// An ephemeral address is released with its load balancer, so only a static one can be taken back.
fn new_address(body: &LoadBalancer, service: &Service) -> Option<NewAddress> {
    let is_named = |ingress: &Ingress| ingress.ip.as_ref() == Some(&body.external_address);
    match body.external_address.as_str() {
        "" => Some(NewAddress::Missing),
        _ if service.ingress().iter().any(is_named) => None,
        _ => Some(NewAddress::Requested),
    }
}

/// An address is not published while the load balancer admits others than it should.
fn serving_at(
    outcome: &Result<Outcome>,
    body: &LoadBalancer,
    present: &LoadBalancer,
) -> Vec<Ingress> {
    match outcome {
        Ok(Outcome::Ready(ingress)) if sources(body) == sources(present) => ingress.clone(),
        _ => Vec::new(),
    }
}

/// The plan for a Service that cannot be served as written: only its targets are kept current.
fn follow_nodes(
    present: &LoadBalancer,
    targets: &Arc<Vec<Target>>,
    mark: Mark<'_>,
    error: Error,
) -> Result<Plan<Change>> {
    let mut body = unchanged(present);
    set_targets(&mut body, targets);
    match Write::update(body, present, mark) {
        None => Err(error),
        write => Ok(Change { write, ..Change::default() }.into_plan()?.refusing(error)),
    }
}

fn set_targets(body: &mut LoadBalancer, targets: &Arc<Vec<Target>>) {
    body.target_pools.iter_mut().for_each(|pool| pool.targets = targets.clone());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::config;
    use crate::load_balancer::difference::describe;

    /// Any load balancer that differs from the others only in what can be changed.
    fn balancers() -> impl Strategy<Value = LoadBalancer> {
        let ports = prop::collection::btree_set((80..83u16, any::<bool>()), 1..4);
        let sets = || prop::collection::btree_set(1..4u8, 0..3);
        (ports, sets(), sets(), any::<[bool; 4]>()).prop_map(|(ports, ranges, nodes, switches)| {
            let port = |&(port, udp): &(u16, bool)| {
                let protocol = if udp { "UDP" } else { "TCP" };
                json!({"port": port, "nodePort": 30000 + port, "protocol": protocol})
            };
            let ranges = Value::from_iter(ranges.iter().map(|it| format!("10.{it}.0.0/16")));
            let service = json!({
                "metadata": {"annotations": {
                    "lb.stackit.cloud/tcp-proxy-protocol": switches[0].to_string(),
                    "lb.stackit.cloud/session-persistence-with-source-ip": switches[1].to_string(),
                    "ccm.k8s.rs/use-health-check-node-port": switches[2].to_string(),
                    "lb.stackit.cloud/udp-idle-timeout": if switches[3] { "1m" } else { "2m" },
                }},
                "spec": {
                    "type": "LoadBalancer",
                    "externalTrafficPolicy": "Local",
                    "healthCheckNodePort": 31000,
                    "ports": Value::from_iter(ports.iter().map(port)),
                    "loadBalancerSourceRanges": ranges,
                },
            });
            let service = ccm_core::testing::service(service);
            let mut balancer = Desired::new(&service, &config(), None).unwrap().balancer;
            let target =
                |&i: &u8| Target { display_name: format!("w{i}"), ip: [10, 0, 0, i].into() };
            set_targets(&mut balancer, &Arc::new(nodes.iter().map(target).collect()));
            balancer
        })
    }

    #[test]
    fn a_create_gives_a_new_address_unless_it_names_the_one_in_the_status() {
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
        let service = ccm_core::testing::service(status);
        for (address, expected) in [
            ("", Some(NewAddress::Missing)),
            ("192.0.2.1", None),
            ("192.0.2.2", Some(NewAddress::Requested)),
        ] {
            let body = LoadBalancer { external_address: address.to_owned(), ..Default::default() };
            assert_eq!(new_address(&body, &service), expected);
        }
    }

    #[test]
    fn a_load_balancer_that_lacks_its_restriction_is_not_published() {
        let (open, mut restricted) = <(LoadBalancer, LoadBalancer)>::default();
        restricted.options.access_control.allowed_source_ranges.push("10.0.0.0/8".to_owned());
        let ready = Ok(Outcome::Ready(vec![Ingress::ip("192.0.2.1")]));
        assert_eq!(serving_at(&ready, &restricted, &restricted), [Ingress::ip("192.0.2.1")]);
        assert_eq!(serving_at(&ready, &restricted, &open), []);
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]
        #[test]
        fn an_update_is_planned_exactly_when_needed_and_one_is_enough(
            present in balancers(),
            wanted in balancers(),
        ) {
            let mut body = updated(wanted.clone(), &present);
            prop_assert_eq!(json!(body), json!(wanted));
            prop_assert_eq!(describe(&body, &present).is_empty(), json!(present) == json!(wanted));

            body.listeners.reverse();
            body.target_pools.reverse();
            body.options.access_control.allowed_source_ranges.reverse();
            prop_assert_eq!(describe(&updated(wanted, &body), &body), [""; 0]);
        }

        #[test]
        fn fuzz_load_balancers_in_responses(
            wanted in balancers(),
            place in any::<prop::sample::Index>(),
            junk in prop_oneof![
                prop::sample::select(vec![json!(null), json!({}), json!([])]),
                any::<i64>().prop_map(Value::from),
                "\\PC{0,9}".prop_map(Value::from),
            ],
        ) {
            let mut response = json!(wanted);
            let places = [
                "/name", "/networks", "/networks/0/role", "/options", "/listeners/0",
                "/listeners/0/port", "/options/accessControl/allowedSourceRanges/0",
                "/targetPools", "/targetPools/0/targets", "/targetPools/0/activeHealthCheck",
                "/targetPools/0/activeHealthCheck/altPort",
            ];
            if let Some(field) = response.pointer_mut(places[place.index(places.len())]) {
                *field = junk;
            }
            let balancer = serde_json::from_value(response).ok();
            let desired = Desired { balancer: wanted, objection: None, notices: Vec::new() };
            let observed = Observed { name: String::new(), balancer, credentials: Ok(Vec::new()) };
            let ips = PublicIps { service: &Service::default(), claim: &Default::default(), all: &[] };
            let _ = ensure(ips, Ok(desired), Vec::new(), Mark::default(), None, observed);
        }
    }
}
