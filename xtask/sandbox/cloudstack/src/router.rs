//! What the virtual router does with packets. A job reprograms it as it ends, so a new record does
//! nothing yet, and one that is being deleted still works.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ipnet::IpNet;
use sandbox::objects::EVERYONE;
use sandbox::{HealthCheck, Listener};

use crate::{Cloud, FirewallRule, Policy, Rule};

impl Rule {
    fn has_protocol(&self, name: &str) -> bool {
        self.protocol.as_ref().is_some_and(|protocol| protocol.eq_ignore_ascii_case(name))
    }
}

impl Cloud {
    fn is_being_created(&self, id: &str) -> bool {
        self.unapplied.contains(id)
            || self.jobs.queue.iter().any(|job| job.created.as_deref() == Some(id))
    }

    /// Who gets through both the firewall, where there is one, and the rule's own list. A VPC's ACL
    /// does not filter load balancer traffic.
    pub fn admitted(&self, rule: &Rule) -> BTreeSet<String> {
        let everyone = vec![EVERYONE.to_owned()];
        let opens = |(id, opening): &(&String, &FirewallRule)| {
            opening.address == rule.address
                && opening.protocol == if rule.has_protocol("udp") { "udp" } else { "tcp" }
                && opening
                    .ports
                    .is_none_or(|(start, end)| (start..=end).contains(&rule.public_port))
                && !self.is_being_created(id)
        };
        let outer = if self.has_firewall(Some(&rule.network)) {
            self.firewall.iter().filter(opens).flat_map(|(_, it)| it.cidrs.clone()).collect()
        } else {
            everyone.clone()
        };
        let parse = |cidrs: &[String]| {
            cidrs.iter().filter_map(|cidr| cidr.parse().ok()).collect::<Vec<IpNet>>()
        };
        // NSX stores a rule's list, and never applies it.
        let is_nsx = self.networks.get(&rule.network).is_some_and(|it| it.provider == "Nsx");
        let cidrs = rule.programmed_cidrs.as_ref().unwrap_or(&rule.cidrs);
        let inner = parse(if cidrs.is_empty() || is_nsx { &everyone } else { cidrs });
        let overlap =
            |a: IpNet, b: IpNet| if a.contains(&b) { Some(b) } else { b.contains(&a).then_some(a) };
        let both = parse(&outer)
            .into_iter()
            .flat_map(|a| inner.iter().filter_map(move |&b| overlap(a, b)));
        both.map(|cidr| cidr.to_string()).collect()
    }

    pub(crate) fn ip_of<'a>(&'a self, rule: &'a Rule) -> Option<&'a String> {
        rule.internal_ip.as_ref().or_else(|| Some(&self.addresses.get(&rule.address)?.ip))
    }

    /// The routes that the router has been given, as their destination and next hop.
    pub(crate) fn active_routes(&self) -> impl Iterator<Item = (String, String)> {
        let active = self.routes.iter().filter(|(id, _)| !self.is_being_created(id));
        active.map(|(_, route)| (route.cidr.clone(), route.next_hop.clone()))
    }

    /// A rule reaches HAProxy with its first member.
    pub(crate) fn listeners(&self) -> Vec<Listener> {
        let socket = |ip: &str, port| Some(SocketAddr::new(ip.parse().ok()?, port));
        let listener = |rule: &Rule| {
            let target = |id| socket(&self.vms.get(id)?.nics.first()?.1, rule.private_port);
            Some(Listener {
                address: socket(self.ip_of(rule)?, rule.public_port)?,
                is_udp: rule.has_protocol("udp"),
                sources: self.admitted(rule),
                targets: rule.members.iter().filter_map(target).collect(),
                is_sticky: rule.algorithm == "source",
                sends_proxy_header: rule.has_protocol("tcp-proxy"),
                check: Some(HealthCheck::CONNECT),
                directives: rule.policy.iter().flat_map(directives).collect(),
                ends_tls: rule.certificate.is_some(),
            })
        };
        let applied = self.rules.iter().filter(|(id, _)| !self.unapplied.contains(*id));
        applied
            .map(|(_, rule)| rule)
            .filter(|it| !it.members.is_empty())
            .filter_map(listener)
            .collect()
    }
}

/// The lines that the router writes for a policy, with every value as it was given.
fn directives(Policy { method, parameters, .. }: &Policy) -> Vec<String> {
    let value =
        |key: &str, default: &str| parameters.get(key).map_or(default, String::as_str).to_owned();
    let flags = String::from_iter(
        ["indirect", "nocache", "postonly"]
            .iter()
            .filter(|it| parameters.contains_key(**it))
            .map(|it| format!(" {it}")),
    );
    let domain =
        parameters.get("domain").map(|domain| format!(" domain {domain}")).unwrap_or_default();
    match method.as_str() {
        "LbCookie" => vec![format!(
            "cookie {} {}{flags}{domain}",
            value("cookie-name", "LB_1"),
            value("mode", "insert")
        )],
        "SourceBased" => vec![
            format!(
                "stick-table type ip size {} expire {}",
                value("tablesize", "200k"),
                value("expire", "30m")
            ),
            "stick on src".to_owned(),
        ],
        _ => vec![format!("appsession {} len 52 timeout 3h", value("cookie-name", "appcookie"))],
    }
}
