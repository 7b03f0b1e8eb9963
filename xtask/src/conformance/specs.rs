//! Which specs there are, and which of them a cloud's own rules exclude.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::isolation::output;
use crate::provider::Provider::{self, Cloudstack, Darvaza, Harvester, Rancher, Stackit};

const FEATURE: &str = "[Feature:LoadBalancer]";
const PROXIES: &[Provider] = &[Cloudstack, Stackit, Rancher];

/// Part of a title, the clouds that cannot pass such a spec, and why.
const RULES: &[(&str, &[Provider], &str)] = &[
    ("UDP", &[Cloudstack, Rancher], "HAProxy does not balance UDP"),
    ("without NodePort", PROXIES, "the load balancer can forward only to node ports"),
    ("should work for type=LoadBalancer", PROXIES, "a proxy hides the client's address"),
    ("only target nodes with endpoints", &[Cloudstack], "the router keeps port 8081 for itself"),
    ("target all nodes with endpoints", &[Harvester, Darvaza], "by ARP, one Node has the address"),
];

/// The titles, with the rolling updates first, since they take as long as all the others.
pub fn list(e2e_test: &Path) -> Result<Vec<String>> {
    let listing = output(Command::new(e2e_test).arg("--list-tests"))?;
    let lines =
        listing.lines().filter(|line| line.contains("/loadbalancer.go:") && line.contains(FEATURE));
    let mut titles = Vec::from_iter(lines.filter_map(|it| Some(it.split_once(": ")?.1.to_owned())));
    titles.sort_by_key(|title| !title.contains("rolling update"));
    Ok(titles)
}

pub fn excluded_by(provider: Provider, title: &str) -> Option<&'static str> {
    let mut rules = RULES.iter().filter(|(_, clouds, _)| clouds.contains(&provider));
    rules.find(|(words, ..)| title.contains(words)).map(|(.., rule)| *rule)
}

/// A title without its tags.
pub fn shorten(title: &str) -> String {
    let is_shown = |word: &&str| !word.starts_with('[') && *word != "LoadBalancers";
    Vec::from_iter(title.split(' ').filter(is_shown)).join(" ")
}

/// The pattern that matches only this title.
pub fn focus(title: &str) -> String {
    format!(r"\Q{title}\E$")
}
