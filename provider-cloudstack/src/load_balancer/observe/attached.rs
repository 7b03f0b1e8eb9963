//! Reads the stickiness policies and certificates of a Service's rules.
//!
//! That costs calls and rights that the Go controller does without. So they are read only for a
//! Service that asks for them, or whose annotation says that it has had them.

use ccm_core::{Error, Result};

use crate::api::{self, Api, Certificate, Network, Policies, Rule};
use crate::load_balancer::desired::{Extras, SSL, protocol_of};

/// What the network, the role or the cloud lacks becomes a refusal in `extras`.
pub async fn read(api: &Api, extras: &mut Extras, on: &Network, rules: &mut [Rule]) -> Result<()> {
    if let Some(Err(error)) = extras.stickiness.as_ref().map(|it| it.check_offered(on)) {
        extras.stickiness_refusal.get_or_insert(error);
    }
    for rule in &mut *rules {
        let filter = [("lbruleid", rule.id.as_str())];
        if extras.may_be_sticky() {
            match api.list::<Policies>(&filter).await {
                Err(error) if api::is_forbidden(&error) => extras.stickiness_refusal = Some(error),
                listed => rule.policies = listed?.into_iter().flat_map(|it| it.policies).collect(),
            }
        }
        if protocol_of(rule) == SSL {
            let bound = api.list_if_allowed::<Certificate>(&filter).await?.pop();
            rule.certificate = bound.map(|it| it.id);
        }
    }
    let is_bound = rules.iter().any(|rule| rule.certificate.as_ref() == Some(&extras.certificate));
    if !extras.tls_ports.is_empty() && extras.tls_refusal.is_none() && !is_bound {
        extras.tls_refusal = check_certificate(api, &extras.certificate, on).await.err();
    }
    Ok(())
}

async fn check_certificate(api: &Api, id: &str, network: &Network) -> Result<()> {
    if !network.lb_capability("SslTermination").eq_ignore_ascii_case("true") {
        return Err(Error::invalid("the Nodes' network does not offer to end TLS")
            .remedy("the virtual router does from CloudStack 4.22"));
    }
    match api.list::<Certificate>(&[("certid", id)]).await {
        Ok(found) if !found.is_empty() => Ok(()),
        // The server reports another account's certificate as an error of its own.
        Err(error) if error.status() == Some(530) => Err(error.remedy(format_args!(
            "check that certificate {id} belongs to the Nodes' account or project"
        ))),
        Err(error) if error.status() != Some(431) => Err(error),
        _ => Err(Error::invalid(format!("there is no certificate {id}"))
            .remedy("upload it to the Nodes' account or project")),
    }
}
