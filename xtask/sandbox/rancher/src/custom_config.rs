//! What a balancer's image and its HAProxy make of the custom `haproxy.cfg` in `lbConfig.config`.

use std::collections::BTreeSet;

use sandbox::objects::{EVERYONE, text};
use serde_json::Value;

const SECTIONS: [&str; 8] =
    ["backend", "frontend", "global", "defaults", "listen", "userlist", "peers", "mailers"];

pub struct CustomConfig<'a>(&'a str);

impl<'a> CustomConfig<'a> {
    pub fn of(lb_config: Option<&'a Value>) -> Self {
        Self(lb_config.map_or("", |config| text(&config["config"])))
    }

    /// The image joins the sections that have the same header.
    fn section(&self, header: &str) -> Vec<&'a str> {
        let (mut current, mut lines) = ("", Vec::new());
        for line in self.0.lines().map(str::trim) {
            if SECTIONS.contains(&line.split(' ').next().unwrap_or_default()) {
                current = line;
            } else if current == header {
                lines.extend(line.split('#').next().map(str::trim).filter(|it| !it.is_empty()));
            }
        }
        lines
    }

    pub fn frontend(&self, port: u16) -> Vec<&'a str> {
        self.section(&format!("frontend {port}"))
    }

    pub fn is_sticky(&self) -> bool {
        let last = self.section("defaults").into_iter().rfind(|line| line.starts_with("balance "));
        last == Some("balance source")
    }

    /// The CIDRs that a port admits.
    pub fn sources(&self, port: u16) -> BTreeSet<String> {
        let lines = self.frontend(port);
        let reject = lines.iter().find_map(|it| it.strip_prefix("tcp-request connection reject"));
        let Some(condition) = reject else { return [EVERYONE.to_owned()].into() };
        let acl = format!("acl {} src ", condition.trim_start_matches(" unless "));
        let ranges = lines.iter().filter_map(|line| line.strip_prefix(&acl));
        ranges.flat_map(str::split_whitespace).map(str::to_owned).collect()
    }

    /// The CIDRs that any of these ports admits, or `None` if there is no port.
    pub fn sources_of(&self, ports: &BTreeSet<u16>) -> Option<BTreeSet<String>> {
        ports.iter().map(|port| self.sources(*port)).reduce(|all, more| &all | &more)
    }
}
