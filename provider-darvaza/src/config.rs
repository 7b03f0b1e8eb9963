//! The cloud-config: an inventory of machines and the address pools, both optional.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ccm_core::config::{parse_bool, yaml};
use ccm_core::{
    Error, Instance, NodeAddress, Problems, Result, Selector, is_label_value, null_as_default,
};
use serde::Deserialize;

use crate::instances::instance_named;
use crate::pool::{self, Pool};
use crate::quote::quote;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Config {
    /// By Node name.
    pub(crate) machines: BTreeMap<String, Instance>,
    pub(crate) pools: Vec<Pool>,
    /// Which of the Nodes that have no provider ID yet are ours.
    pub(crate) node_selector: Selector,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    #[serde(deserialize_with = "null_as_default")]
    machines: Vec<MachineEntry>,
    #[serde(deserialize_with = "null_as_default")]
    pools: Vec<PoolEntry>,
    #[serde(rename = "nodeSelector")]
    node_selector: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MachineEntry {
    name: String,
    #[serde(rename = "internalIPs")]
    internal_ips: Option<Vec<String>>,
    #[serde(rename = "externalIPs")]
    external_ips: Option<Vec<String>>,
    zone: Option<String>,
    region: Option<String>,
    #[serde(rename = "type")]
    instance_type: Option<String>,
    labels: Option<BTreeMap<String, Option<String>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct PoolEntry {
    name: String,
    addresses: Option<Vec<String>>,
    namespaces: Option<Vec<String>>,
    service_selectors: Option<Vec<String>>,
    auto_assign: Option<String>,
    priority: Option<String>,
}

impl Config {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let file: File = yaml::parse(text)?;
        let mut problems = Problems::default();
        check_names("machines", file.machines.iter().map(|entry| &entry.name), &mut problems);
        check_names("pools", file.pools.iter().map(|entry| &entry.name), &mut problems);
        let node_selector = file.node_selector.unwrap_or_default().parse();
        let config = Self {
            node_selector: problems
                .keep(node_selector.map_err(|it: Error| it.context("nodeSelector")))
                .unwrap_or_default(),
            machines: file.machines.into_iter().map(|entry| entry.read(&mut problems)).collect(),
            pools: file.pools.into_iter().map(|entry| entry.read(&mut problems)).collect(),
        };
        pool::check_overlaps(&config.pools, &mut problems);
        config.check_machines_in_pools(&mut problems);
        problems.finish().map(|()| config)
    }

    fn check_machines_in_pools(&self, problems: &mut Problems) {
        let owners: BTreeMap<IpAddr, &String> = (self.machines.iter())
            .flat_map(|(name, it)| it.addresses.iter().filter_map(move |it| Some((it.ip()?, name))))
            .collect();
        for pool in &self.pools {
            let owned = pool.ranges.iter().find_map(|range| owners.range(range.addresses()).next());
            if let Some((ip, machine)) = owned {
                let (pool, machine) = (quote(&pool.name), quote(machine));
                problems.add(format_args!(
                    "pool {pool} holds {ip}, the address of machine {machine}; narrow the pool"
                ));
            }
        }
    }
}

fn check_names<'a>(list: &str, names: impl Iterator<Item = &'a String>, problems: &mut Problems) {
    let mut places = BTreeMap::new();
    for (name, place) in names.map(|name| name.trim()).zip(1..) {
        if let Some(earlier) = places.insert(name, place) {
            problems.add(format_args!(
                "entries {earlier} and {place} of {list} are both named {}; merge or rename them",
                quote(name)
            ));
        }
    }
}

impl MachineEntry {
    fn read(self, problems: &mut Problems) -> (String, Instance) {
        let name = self.name.trim().to_owned();
        let quoted = quote(&name);
        let mut complain =
            |problem: String| problems.add(format_args!("machine {quoted}: {problem}"));
        if !is_dns_name(&name) {
            complain("no Node can have this name; use lower-case letters, digits, - and .".into());
        }
        let mut machine = instance_named(&name, "in inventory");
        let [internal, external] = [self.internal_ips, self.external_ips].map(|texts| {
            let parse = |text: &String| {
                let not_ip = |_| complain(format!("{} is not an IP address", quote(text)));
                text.trim().parse::<IpAddr>().map_err(not_ip).ok()
            };
            Vec::from_iter(texts.iter().flatten().filter_map(parse))
        });
        machine.has_configured_order = !internal.is_empty();
        machine.addresses.extend(internal.iter().map(NodeAddress::internal));
        machine.addresses.extend(external.iter().map(NodeAddress::external));
        let mut label_value = |key: &str, value: Option<String>| {
            let value = value.as_deref().unwrap_or_default().trim();
            if !is_label_value(value) {
                complain(format!(
                    "{key:.80} {} cannot be a label's value; {LABEL_RULE}",
                    quote(value)
                ));
            }
            value.to_owned()
        };
        machine.zone = label_value("zone", self.zone);
        machine.region = label_value("region", self.region);
        machine.instance_type = label_value("type", self.instance_type);
        for (key, value) in self.labels.into_iter().flatten() {
            machine.labels.insert(key.trim().to_owned(), label_value(&key, value));
        }
        machine.labels.keys().filter_map(|key| label_key_problem(key)).for_each(complain);
        (name, machine)
    }
}

impl PoolEntry {
    fn read(self, problems: &mut Problems) -> Pool {
        let name = self.name.trim().to_owned();
        let quoted = quote(&name);
        let mut complain = |problem: String| problems.add(format_args!("pool {quoted}: {problem}"));
        let texts = self.addresses.unwrap_or_default();
        if texts.is_empty() {
            complain("it has no addresses; list CIDRs or ranges, or remove it".into());
        }
        let ranges =
            texts.iter().filter_map(|text| text.parse().map_err(&mut complain).ok()).collect();
        let namespaces: BTreeSet<_> =
            self.namespaces.iter().flatten().map(|name| name.trim().to_owned()).collect();
        for namespace in namespaces.iter().filter(|name| name.contains('.') || !is_dns_name(name)) {
            complain(format!(
                "{} is not the name of a namespace; list each one in full",
                quote(namespace)
            ));
        }
        let selector = |text: &String| {
            text.parse().map_err(|why| complain(format!("serviceSelectors: {why}"))).ok()
        };
        let selectors = self.service_selectors.iter().flatten().filter_map(selector).collect();
        let auto_assign = parse_bool(self.auto_assign.as_deref().map_or("true", str::trim));
        let auto_assign =
            auto_assign.map_err(|why| complain(format!("autoAssign: {why}"))) != Ok(false);
        let text = self.priority.as_deref().unwrap_or("0");
        let not_whole = |_| complain(format!("priority {} is not a whole number", quote(text)));
        // In MetalLB, 0 means none.
        let priority = text.trim().parse().map_err(not_whole).ok().filter(|it| *it > 0);
        Pool { name, ranges, namespaces, selectors, auto_assign, priority }
    }
}

const LABEL_RULE: &str =
    "use at most 63 letters, digits, -, _ and ., with a letter or digit at each end";

fn label_key_problem(key: &str) -> Option<String> {
    let (prefix, word) =
        key.split_once('/').map_or((None, key), |(prefix, word)| (Some(prefix), word));
    let is_under = |domain| prefix.is_some_and(|prefix| format!(".{prefix}").ends_with(domain));
    if word.is_empty() || !is_label_value(word) || !prefix.is_none_or(is_dns_name) {
        Some(format!(
            "{} cannot be a label's key; after an optional domain and /, {LABEL_RULE}",
            quote(key)
        ))
    } else if is_under(".kubernetes.io") || is_under(".k8s.io") {
        Some(format!(
            "the label {key} is reserved for Kubernetes; use zone, region or type, or a domain of your own"
        ))
    } else {
        None
    }
}

fn is_dns_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_label = |part: &str| {
        part.starts_with(is_plain)
            && part.ends_with(is_plain)
            && part.chars().all(|c| is_plain(c) || c == '-')
    };
    text.len() <= 253 && text.split('.').all(is_label)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SAMPLE: &str = "\
machines:
  - name: edge-1
    internalIPs: [192.0.2.11, 2001:db8::11]
    externalIPs: [203.0.113.11]
    zone: 01
    type: 2.50
    labels:
      example.com/gpu: true
      spare:
pools:
  - name: lan
    addresses:
      - 192.0.2.100-192.0.2.199
      - 2001:db8:1::/64
    namespaces: [shop]
    serviceSelectors: [tier=web]
    autoAssign: false
    priority: 10
nodeSelector: metal
";

    fn error(text: &str) -> String {
        Config::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn values_that_look_like_numbers_stay_as_written() {
        let config = Config::parse(SAMPLE).unwrap();
        let machine = &config.machines["edge-1"];
        assert_eq!((&*machine.zone, &*machine.instance_type), ("01", "2.50"));
        assert_eq!((&*machine.labels["example.com/gpu"], &*machine.labels["spare"]), ("true", ""));
        assert_eq!((machine.addresses.len(), config.pools[0].ranges.len()), (3, 2));
    }

    #[test]
    fn a_config_as_people_save_it_reads_like_a_clean_one() {
        for variant in [
            format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")),
            format!("---\n{}", SAMPLE.replace('\n', "  # note\n\n")),
            SAMPLE.replace("edge-1", "' edge-1 '").replace("192.0.2.11", "\"192.0.2.11 \""),
            SAMPLE
                .replace("2001:db8:1::/64", "\"2001:db8:1::/64\"")
                .replace("[shop]", "['shop', shop]"),
        ] {
            assert_eq!(Config::parse(&variant), Config::parse(SAMPLE), "{variant}");
        }
        for empty in ["", "# nothing yet\n", "machines:\npools: []\n"] {
            assert_eq!(Config::parse(empty), Ok(Config::default()));
        }
    }

    #[test]
    fn every_bad_entry_is_named_at_once() {
        let error = error(
            "machines:
  - {name: a, internalIPs: [10.0.0.300], zone: rack 1}
  - {name: B, labels: {node-role.kubernetes.io/edge: '', 'a b': c}}
  - {name: a, externalIPs: [10.0.0.7]}
pools:
  - {name: wide, addresses: [10.0.0.0/24]}
  - {name: inner, addresses: [10.0.0.10-10.0.0.20, 10.0.0.99, 10.1.0.9-10.1.0.1]}
  - {name: empty, namespaces: ['team-*'], autoAssign: never, priority: high, serviceSelectors: ['a: b']}",
        );
        for expected in [
            r#"entries 1 and 3 of machines are both named "a""#,
            r#"machine "a": "10.0.0.300" is not an IP address"#,
            r#"machine "a": zone "rack 1" cannot be"#,
            r#"machine "B": no Node can have this name"#,
            r#""a b" cannot be a label's key"#,
            "node-role.kubernetes.io/edge is reserved",
            r#"10.0.0.10-10.0.0.20 of pool "inner" overlaps 10.0.0.0/24 of pool "wide""#,
            r#"10.0.0.99 of pool "inner" overlaps 10.0.0.0/24 of pool "wide""#,
            r#"pool "inner": the range 10.1.0.9-10.1.0.1 is reversed"#,
            r#"pool "wide" holds 10.0.0.7, the address of machine "a""#,
            r#"pool "empty": it has no addresses"#,
            r#"autoAssign: "never""#,
            r#"priority "high" is not"#,
            r#"serviceSelectors: "a: b" is none of"#,
            r#""team-*" is not the name of a namespace"#,
        ] {
            assert!(error.contains(expected), "{expected} is missing from: {error}");
        }
    }

    #[test]
    fn a_mistyped_key_is_refused_and_a_flood_of_problems_is_cut() {
        assert!(
            error("pools: [{name: a, addresses: [10.0.0.1], namespace: b}]")
                .contains("unknown key namespace")
        );
        assert!(
            error(&format!("machines:\n{}", "- name: a\n".repeat(121))).ends_with("and 100 more")
        );
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn fuzz_config(
            edits in prop::collection::vec((any::<prop::sample::Index>(), 0..8usize, r"([-0-9a-f:./ \[\]{}&*\n]|.){0,8}"), 1..4),
        ) {
            let mut text: Vec<char> = SAMPLE.chars().collect();
            for (place, cut, inserted) in edits {
                let place = place.index(text.len());
                text.splice(place..text.len().min(place + cut), inserted.chars());
            }
            if let Err(error) = Config::parse(&String::from_iter(text)) {
                prop_assert_eq!(error.kind(), ccm_core::ErrorKind::Invalid);
            }
        }
    }
}
