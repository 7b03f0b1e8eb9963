//! Decides what to write, from a Service and what the cloud holds. Pure.

use std::sync::Arc;
use std::time::Duration;

use ccm_core::{Error, Ingress, IpMode, Notice, Outcome, Plan, Result, Service};

use super::annotations::{IP_MODE_PROXY, STORED_LOGIN, switch};
use super::desired::Desired;
use super::difference::{check_mutable, describe, summarize, unchanged, updated};
use super::health_check;
use super::remote_write::{self, RemoteWrite, Store};
use crate::api::wire::{Credential, LoadBalancer, Observability, Shipping, Target};

/// The first wait for the cloud. The controller lengthens it while nothing changes.
const FIRST_CHECK: Duration = Duration::from_millis(250);

/// What the cloud holds for one Service.
pub(super) struct Observed {
    /// The name of its load balancer and credentials.
    pub name: String,
    pub balancer: Option<LoadBalancer>,
    pub credentials: Vec<Credential>,
}

/// The writes for one Service, made in the order of the fields.
#[derive(Debug, Default)]
pub(crate) struct Change {
    pub(super) name: String,
    pub(super) store_login: Option<Store>,
    /// Whether to note the digest of the stored login on the Service.
    pub(super) record_login: bool,
    /// Whether to note on the Service that credentials exist, before the reference to them goes.
    pub(super) note_credentials: bool,
    pub(super) write: Option<Write>,
    pub(super) discard_credentials: Vec<String>,
    pub(super) forget_login: bool,
    pub(super) delete: bool,
    /// How things stand afterwards, unless the answer to `write` tells.
    pub(super) outcome: Option<Result<Outcome>>,
}

#[derive(Debug)]
pub(super) enum Write {
    Create(LoadBalancer),
    Update(LoadBalancer),
}

pub(super) fn ensure(
    service: &Service,
    desired: Result<Desired>,
    targets: Vec<Target>,
    remote_write: Option<&RemoteWrite>,
    Observed { name, balancer: present, credentials }: Observed,
) -> Result<Plan<Change>> {
    let targets = Arc::new(targets);
    let (desired, present) = match (desired, present) {
        (desired, Some(present)) if present.is_terminating() => {
            return desired.map(|_| Plan::settled(terminating()));
        }
        (Err(error), None) | (Ok(Desired { unclear_exposure: Some(error), .. }), None) => {
            return Err(error);
        }
        (Ok(desired), None) => (desired, None),
        (desired, Some(present)) => {
            match desired.and_then(|it| check_mutable(&it.balancer, &present).map(|()| it)) {
                Ok(desired) => (desired, Some(present)),
                Err(error) => return follow_nodes(&present, &targets, error),
            }
        }
    };

    let Desired { balancer, mut notices, .. } = desired;
    let mut body = match &present {
        Some(present) => updated(balancer, present),
        None => balancer,
    };
    set_targets(&mut body, &targets);
    let recorded = STORED_LOGIN.get(&service.metadata);
    let Observability { metrics, logs } = &mut body.options.observability;
    let mut login = remote_write::plan(remote_write, metrics, &credentials, recorded);
    login.discard.retain(|reference| *reference != logs.credentials_ref);
    *metrics = login.metrics;

    let note_credentials = remote_write.is_none() && !login.discard.is_empty();
    let mut change = Change {
        note_credentials,
        store_login: login.store,
        record_login: remote_write.is_some_and(|it| recorded != Some(&it.digest)),
        discard_credentials: login.discard,
        forget_login: note_credentials || (remote_write.is_none() && recorded.is_some()),
        ..Change::default()
    };
    let details = match &present {
        None => summarize(&body),
        Some(present) => describe(&body, present).join("; "),
    };
    match &present {
        None => change.write = Some(Write::Create(body)),
        Some(_) if !details.is_empty() => change.write = Some(Write::Update(body)),
        Some(present) => change.outcome = Some(judge(present, service)),
    }
    // Said once, as the Service gets its address.
    if service.ingress().is_empty() {
        notices.extend(present.as_ref().and_then(security_group_notice));
    }
    Ok(Change { name, ..change }.into_plan(&details)?.with_notices(notices))
}

/// Reads no annotation of the user's, so a broken one cannot hold up a deletion.
pub(super) fn delete(
    service: &Service,
    Observed { name, balancer, credentials }: Observed,
) -> Result<Plan<Change>> {
    let mut change = Change { name, ..Change::default() };
    let mut references: Vec<_> = credentials.iter().map(|it| it.credentials_ref.clone()).collect();
    match balancer {
        // Its address stays taken until it is gone, so the Service stays too.
        Some(present) if present.is_terminating() => {
            return Ok(Plan::settled(terminating()));
        }
        Some(present) => {
            // A credential in use cannot be deleted, and only a ready load balancer is sure to
            // accept an update. Otherwise the credential goes after the load balancer.
            let attached = &present.options.observability.metrics.credentials_ref;
            if present.status != LoadBalancer::READY {
                references.clear();
            } else if references.contains(attached) {
                let mut body = unchanged(&present);
                body.options.observability.metrics = Shipping::default();
                change.write = Some(Write::Update(body));
            }
            references.retain(|it| *it != present.options.observability.logs.credentials_ref);
            change.note_credentials = !credentials.is_empty();
            change.delete = true;
            change.outcome = Some(Ok(terminating()));
        }
        None => {
            let metadata = &service.metadata;
            change.forget_login =
                STORED_LOGIN.get(metadata).is_some() && !metadata.is_terminating();
            change.outcome = Some(Ok(Outcome::Removed));
        }
    }
    change.discard_credentials = references;
    change.into_plan("stop shipping metrics")
}

/// The plan for a Service that cannot be served as written: only its targets are kept current.
fn follow_nodes(
    present: &LoadBalancer,
    targets: &Arc<Vec<Target>>,
    error: Error,
) -> Result<Plan<Change>> {
    let mut body = unchanged(present);
    set_targets(&mut body, targets);
    let details = describe(&body, present).join("; ");
    if details.is_empty() {
        return Err(error);
    }
    let write = Some(Write::Update(body));
    let change = Change { name: present.name.clone(), write, ..Change::default() };
    Ok(change.into_plan(&details)?.refusing(error))
}

fn set_targets(body: &mut LoadBalancer, targets: &Arc<Vec<Target>>) {
    body.target_pools.iter_mut().for_each(|pool| pool.targets = targets.clone());
}

impl Change {
    /// `details` says what the write of the load balancer does.
    fn into_plan(self, details: &str) -> Result<Plan<Self>> {
        let (name, mut steps) = (&self.name, Vec::new());
        steps.extend(self.store_login.iter().map(|store| match store {
            Store::Create => format!("create credential {name}"),
            Store::Update(reference) => format!("update credential {reference}"),
        }));
        steps.extend(self.write.iter().map(|write| match write {
            Write::Create(_) => format!("create load balancer {name}: {details}"),
            Write::Update(_) => format!("update load balancer {name}: {details}"),
        }));
        steps.extend(self.discard_credentials.iter().map(|it| format!("delete credential {it}")));
        steps.extend(self.delete.then(|| format!("delete load balancer {name}")));
        match self.outcome {
            Some(outcome) if steps.is_empty() && !self.record_login && !self.forget_login => {
                outcome.map(Plan::settled)
            }
            _ => Ok(Plan::change(self, steps)),
        }
    }
}

fn terminating() -> Outcome {
    Outcome::pending(FIRST_CHECK, "STACKIT is deleting the load balancer")
}

/// What the state of a load balancer means for its Service.
pub(super) fn judge(balancer: &LoadBalancer, service: &Service) -> Result<Outcome> {
    let address = match balancer.options.private_network_only {
        true => &balancer.private_address,
        false => &balancer.external_address,
    };
    let is_serving = match balancer.status.as_str() {
        LoadBalancer::READY => true,
        LoadBalancer::ERROR if only_lacks_local_pods(balancer) && !address.is_empty() => true,
        LoadBalancer::ERROR => return Err(failure(balancer)),
        _ => false,
    };
    if !is_serving || address.is_empty() {
        return Ok(Outcome::pending(FIRST_CHECK, "STACKIT is provisioning the load balancer"));
    }
    let ingress = Ingress::ip(address);
    Ok(Outcome::Ready(vec![match switch(&IP_MODE_PROXY, &service.metadata) {
        Ok(Some(true)) => ingress.with_ip_mode(IpMode::Proxy),
        _ => ingress,
    }]))
}

/// Under our health check, a node without a pod is inactive on purpose.
fn only_lacks_local_pods(balancer: &LoadBalancer) -> bool {
    !balancer.errors.is_empty()
        && balancer.errors.iter().all(|error| error.kind == "TYPE_TARGET_NOT_ACTIVE")
        && balancer.target_pools.iter().any(health_check::is_ours)
}

fn failure(balancer: &LoadBalancer) -> Error {
    let errors = balancer.errors.iter().map(|it| format!("[{}] {}", it.kind, it.description));
    let errors = match errors.take(10).collect::<Vec<_>>().join("; ") {
        none if none.is_empty() => "STACKIT gives no reason".to_owned(),
        errors => errors,
    };
    let error = Error::transient(errors).context("the load balancer is in STATUS_ERROR");
    let has = |kind: &str| balancer.errors.iter().any(|error| error.kind.starts_with(kind));
    if has("TYPE_FIP_") {
        error.remedy("check that the address is a public IP of this project and is not in use")
    } else if let Some(notice) = security_group_notice(balancer).filter(|_| has("TYPE_TARGET_")) {
        error.remedy(notice.message)
    } else {
        error
    }
}

/// STACKIT makes a security group that lets the load balancer reach the nodes, but does not attach
/// it. The nodes' own groups may do as well, which only their owner knows.
fn security_group_notice(balancer: &LoadBalancer) -> Option<Notice> {
    let group = &balancer.target_security_group.id;
    let is_needed = balancer.disable_target_security_group_assignment == Some(true);
    (is_needed && !group.is_empty()).then(|| {
        let text = format!(
            "attach the security group {group} to the nodes' servers, unless their own groups \
             already let the load balancer reach the node ports"
        );
        Notice::normal("TargetSecurityGroup", text)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::config;

    #[test]
    fn only_a_ready_load_balancer_with_an_address_serves() {
        let judged = |status: &str, address: &str| {
            let (status, external_address) = (status.to_owned(), address.to_owned());
            judge(
                &LoadBalancer { status, external_address, ..Default::default() },
                &Service::default(),
            )
        };
        let ready = Outcome::Ready(vec![Ingress::ip("192.0.2.1")]);
        assert_eq!(judged("STATUS_READY", "192.0.2.1"), Ok(ready));
        for (status, address) in [("STATUS_READY", ""), ("STATUS_NEW", "192.0.2.1"), ("", "")] {
            assert!(matches!(judged(status, address), Ok(Outcome::Pending { .. })), "{status}");
        }
        assert!(judged("STATUS_ERROR", "192.0.2.1").is_err());
    }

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
            let mut balancer = Desired::new(&service, &config()).unwrap().balancer;
            let target =
                |&i: &u8| Target { display_name: format!("w{i}"), ip: [10, 0, 0, i].into() };
            set_targets(&mut balancer, &Arc::new(nodes.iter().map(target).collect()));
            balancer
        })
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
        fn no_answer_panics(
            wanted in balancers(),
            place in any::<prop::sample::Index>(),
            junk in prop_oneof![
                prop::sample::select(vec![json!(null), json!({}), json!([])]),
                any::<i64>().prop_map(Value::from),
                "\\PC{0,9}".prop_map(Value::from),
            ],
        ) {
            let mut answer = json!(wanted);
            let places = [
                "/name", "/networks", "/networks/0/role", "/options", "/listeners/0",
                "/listeners/0/port", "/options/accessControl/allowedSourceRanges/0",
                "/targetPools", "/targetPools/0/targets", "/targetPools/0/activeHealthCheck",
                "/targetPools/0/activeHealthCheck/altPort",
            ];
            if let Some(field) = answer.pointer_mut(places[place.index(places.len())]) {
                *field = junk;
            }
            let balancer = serde_json::from_value(answer).ok();
            let desired = Desired { balancer: wanted, unclear_exposure: None, notices: Vec::new() };
            let observed = Observed { name: String::new(), balancer, credentials: Vec::new() };
            let _ = ensure(&Service::default(), Ok(desired), Vec::new(), None, observed);
        }
    }
}
