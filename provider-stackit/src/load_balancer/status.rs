//! What the state of a load balancer means for its Service. Pure.

use std::time::Duration;

use ccm_core::{Error, Ingress, IpMode, Notice, Outcome, Result, Service, excerpt};

use super::annotations::{IP_MODE_PROXY, switch};
use super::health_check;
use crate::api::wire::LoadBalancer;

/// The first wait for the cloud. The controller lengthens it while nothing changes.
const FIRST_CHECK: Duration = Duration::from_millis(250);

pub(super) fn waiting(why: &str) -> Outcome {
    Outcome::pending(FIRST_CHECK, why)
}

/// Leaves it to the next plan to say whether a write has held.
pub(super) fn applying() -> Outcome {
    waiting("STACKIT is applying the change")
}

pub(super) fn terminating() -> Outcome {
    waiting("STACKIT is deleting the load balancer")
}

pub(super) fn outcome(balancer: &LoadBalancer, service: &Service) -> Result<Outcome> {
    let address = balancer.address();
    let is_serving = match balancer.status.as_str() {
        LoadBalancer::READY => true,
        LoadBalancer::ERROR if only_lacks_local_pods(balancer) && !address.is_empty() => true,
        LoadBalancer::ERROR => return Err(failure(balancer)),
        _ => false,
    };
    if !is_serving || address.is_empty() {
        return Ok(waiting("STACKIT is provisioning the load balancer"));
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
        errors => excerpt(&errors),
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
pub(super) fn security_group_notice(balancer: &LoadBalancer) -> Option<Notice> {
    let group = excerpt(&balancer.target_security_group.id);
    let is_needed = balancer.disable_target_security_group_assignment == Some(true);
    (is_needed && !group.is_empty()).then(|| {
        let text = format!(
            "attach the security group {group} to the nodes' servers, unless their own groups \
             already let the load balancer reach the node ports"
        );
        Notice::normal("TargetSecurityGroup", text)
    })
}

/// For a static address that can be neither labelled nor deleted.
pub(super) fn unlisted_notice(reason: &'static str, address: &str) -> Notice {
    let text = format!(
        "{} is static and outlives the Service. It can be neither named nor released, since it is \
         not among the project's public IPs; check the permission iaas.public-ip.list",
        excerpt(address)
    );
    Notice::warning(reason, text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_ready_load_balancer_with_an_address_serves() {
        let outcome_in = |status: &str, address: &str| {
            let (status, external_address) = (status.to_owned(), address.to_owned());
            outcome(
                &LoadBalancer { status, external_address, ..Default::default() },
                &Service::default(),
            )
        };
        let ready = Outcome::Ready(vec![Ingress::ip("192.0.2.1")]);
        assert_eq!(outcome_in("STATUS_READY", "192.0.2.1"), Ok(ready));
        for (status, address) in [("STATUS_READY", ""), ("STATUS_NEW", "192.0.2.1"), ("", "")] {
            assert!(matches!(outcome_in(status, address), Ok(Outcome::Pending { .. })), "{status}");
        }
        assert!(outcome_in("STATUS_ERROR", "192.0.2.1").is_err());
    }
}
