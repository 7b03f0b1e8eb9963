//! What the state of a load balancer means for its Service. Pure.

use std::time::Duration;

use ccm_core::{Diagnosis, Hop, Ingress, IpMode, Notice, Outcome, Service, excerpt};

use super::annotations::{IP_MODE_PROXY, switch};
use super::security_groups;
use crate::api::wire::{Listener, LoadBalancer, Pool};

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

pub(super) fn outcome(balancer: &LoadBalancer, service: &Service) -> Result<Outcome, Diagnosis> {
    let address = balancer.address();
    let is_serving = match balancer.status.as_str() {
        LoadBalancer::READY => true,
        LoadBalancer::ERROR if only_lacks_local_pods(balancer, service) && !address.is_empty() => {
            true
        }
        LoadBalancer::ERROR => return Err(failure(balancer)),
        _ => false,
    };
    if !is_serving || address.is_empty() {
        return Ok(waiting("STACKIT is provisioning the load balancer"));
    }
    // A pod that takes the service proxy's short cut would send no PROXY header.
    let sends_header = balancer.listeners.iter().any(|it| it.protocol == Listener::PROXY);
    let is_proxy = switch(&IP_MODE_PROXY, &service.metadata).ok().flatten().unwrap_or(sends_header);
    let ingress = Ingress::ip(address);
    Ok(Outcome::Ready(vec![if is_proxy { ingress.with_ip_mode(IpMode::Proxy) } else { ingress }]))
}

/// Under the health check of a `Local` Service, a node without a pod is inactive on purpose.
fn only_lacks_local_pods(balancer: &LoadBalancer, service: &Service) -> bool {
    let is_probed = |pool: &Pool| {
        pool.probed_port().is_some() && pool.probed_port() == service.health_check_node_port()
    };
    !balancer.errors.is_empty()
        && balancer.errors.iter().all(|error| error.kind == "TYPE_TARGET_NOT_ACTIVE")
        && balancer.target_pools.iter().any(is_probed)
}

fn failure(balancer: &LoadBalancer) -> Diagnosis {
    let errors = balancer.errors.iter().map(|it| format!("[{}] {}", it.kind, it.description));
    let errors = match errors.take(10).collect::<Vec<_>>().join("; ") {
        none if none.is_empty() => "STACKIT gives no reason".to_owned(),
        errors => excerpt(&errors),
    };
    let has = |kind: &str| balancer.errors.iter().any(|error| error.kind.starts_with(kind));
    let (hop, remedy) = if has("TYPE_FIP_") {
        (
            Hop::Address,
            "check that the address is a public IP of this project and is not in use".into(),
        )
    } else if has("TYPE_TARGET_") {
        let remedy = security_groups::remedy(balancer);
        (Hop::Members, format!("check that the node ports answer, or {remedy}"))
    } else {
        (Hop::LoadBalancer, "if that lasts, ask STACKIT's support".to_owned())
    };
    let cause = format!("the load balancer is in STATUS_ERROR: {errors}");
    Diagnosis::outage(hop, "LoadBalancerFailed", cause, remedy)
}

/// For when we cannot tell whether the servers' security groups let the load balancer in.
pub(super) fn security_group_notice(balancer: &LoadBalancer) -> Notice {
    let remedy = security_groups::remedy(balancer);
    Notice::normal("TargetSecurityGroup", format!("if no traffic arrives, {remedy}"))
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
