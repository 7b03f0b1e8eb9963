//! Finds the rules that leaseweb's fork of the Go controller made for a Service.
//!
//! It names a rule `K8s_svc_<cluster>_<namespace>_<name>-<protocol>-<port>`, and writes the address on
//! the Service. A copy of the Service in another cluster has all of that too, and clusters often have
//! one name. So a rule counts only if it sends traffic to this cluster, or to nobody.

use ccm_core::{Request, Result};

use super::reader::Reader;
use crate::api::Rule;
use crate::load_balancer::annotations::ADDRESS;

const PREFIX: &str = "K8s_svc_";

/// With their members, which tell whose they are.
pub async fn rules(reader: &Reader, request: &Request<'_>) -> Result<Vec<Rule>> {
    let meta = request.goal.service().map(|service| &service.metadata);
    let Some((meta, ip)) = meta.and_then(|it| Some((it, ADDRESS.get(it)?))) else {
        return Ok(Vec::new());
    };
    let stem = format!("_{}_{}-", meta.namespace, meta.name);
    let is_its = |rule: &Rule| {
        let ends_with = |it| rule.name.ends_with(&format!("{stem}{it}-{}", rule.public_port));
        let has_name = ["tcp", "udp", "tcp-proxy"].into_iter().any(ends_with);
        has_name && rule.name.starts_with(PREFIX) && rule.ip == ip.trim()
    };
    let mut rules = reader.api.list::<Rule>(&[("keyword", &stem)]).await?;
    rules.retain(is_its);
    reader.add_members(&mut rules).await?;
    Ok(rules)
}
