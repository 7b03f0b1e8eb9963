//! Finds the rules that leaseweb's fork of the Go controller made for a Service.
//!
//! It names a rule `K8s_svc_<cluster>_<namespace>_<name>-<protocol>-<port>`, and writes the address on
//! the Service. A copy of the Service in another cluster has all of that too, and clusters often have
//! one name. So a rule counts only if it sends traffic to this cluster, or to nobody.

use ccm_core::{Request, Result};

use crate::api::Rule;
use crate::load_balancer::Balancers;
use crate::load_balancer::annotations::ADDRESS;

const PREFIX: &str = "K8s_svc_";

impl Balancers {
    pub(super) async fn leasewebs_rules(&self, request: &Request<'_>) -> Result<Vec<Rule>> {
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
        let mut rules = self.reader.api.list::<Rule>(&[("keyword", &stem)]).await?;
        rules.retain(is_its);
        if rules.is_empty() {
            return Ok(rules);
        }
        self.reader.add_members(&mut rules).await?;
        self.nodes.synced().await?;
        let mut nodes = self.nodes.all();
        nodes.extend(request.goal.desired().iter().flat_map(|it| &it.members).cloned());
        let ours = self.members_of(&nodes, request.since).await?;
        let members = Vec::from_iter(rules.iter().flat_map(|rule| &rule.members).cloned());
        let is_ours = members.is_empty() || ours.surplus(&members).len() < members.len();
        Ok(if is_ours { rules } else { Vec::new() })
    }
}
