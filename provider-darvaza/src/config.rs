//! The cloud-config: an inventory of machines and the address pools, both optional.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ccm_core::config::yaml;
use ccm_core::{Problems, Result, null_as_default};
use serde::Deserialize;

use crate::pool::{self, Pool};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Config {
    /// By Node name.
    pub(crate) machines: BTreeMap<String, Machine>,
    pub(crate) pools: Vec<Pool>,
}

/// What the operator says about one machine.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Machine {
    pub(crate) internal_ips: Vec<IpAddr>,
    pub(crate) external_ips: Vec<IpAddr>,
    pub(crate) zone: Option<String>,
    pub(crate) region: Option<String>,
    pub(crate) instance_type: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    #[serde(deserialize_with = "null_as_default")]
    machines: Vec<MachineEntry>,
    #[serde(deserialize_with = "null_as_default")]
    pools: Vec<PoolEntry>,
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
#[serde(deny_unknown_fields)]
struct PoolEntry {
    name: String,
    addresses: Option<Vec<String>>,
    namespaces: Option<Vec<String>>,
}

impl Config {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let file: File = yaml::parse(text)?;
        let mut found = Vec::new();
        found.extend(repeats("machines", file.machines.iter().map(|entry| entry.name.trim())));
        found.extend(repeats("pools", file.pools.iter().map(|entry| entry.name.trim())));
        let config = Self {
            machines: file.machines.into_iter().map(|entry| entry.read(&mut found)).collect(),
            pools: file.pools.into_iter().map(|entry| entry.read(&mut found)).collect(),
        };
        found.extend(pool::overlaps(&config.pools));
        found.extend(config.machines_in_pools());

        let mut problems = Problems::default();
        found.iter().for_each(|problem| problems.add(problem));
        problems.finish().map(|()| config)
    }

    fn machines_in_pools(&self) -> Vec<String> {
        let owners: BTreeMap<IpAddr, &String> = (self.machines.iter())
            .flat_map(|(name, machine)| {
                machine.internal_ips.iter().chain(&machine.external_ips).map(move |ip| (*ip, name))
            })
            .collect();
        let clash = |pool: &Pool| {
            let (ip, machine) =
                pool.ranges.iter().find_map(|range| owners.range(range.addresses()).next())?;
            Some(format!(
                "pool {:?} holds {ip}, the address of machine {machine:?}; narrow the pool",
                pool.name
            ))
        };
        self.pools.iter().filter_map(clash).collect()
    }
}

fn repeats<'a>(list: &str, names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut places = BTreeMap::new();
    let repeat = |(name, place)| {
        let earlier = places.insert(name, place)?;
        Some(format!(
            "entries {earlier} and {place} of {list} are both named {name:?}; merge or rename them"
        ))
    };
    names.zip(1..).filter_map(repeat).collect()
}

impl MachineEntry {
    fn read(self, found: &mut Vec<String>) -> (String, Machine) {
        let name = self.name.trim().to_owned();
        let mut complain = |problem: String| found.push(format!("machine {name:?}: {problem}"));
        if !is_dns_name(&name) {
            complain("no Node can have this name; use lower-case letters, digits, - and .".into());
        }
        let [internal_ips, external_ips] = [self.internal_ips, self.external_ips].map(|texts| {
            let parse = |text: &String| {
                text.trim()
                    .parse()
                    .map_err(|_| complain(format!("{text:?} is not an IP address")))
                    .ok()
            };
            texts.iter().flatten().filter_map(parse).collect()
        });
        let mut label_value = |key: &str, value: Option<String>| {
            let value = value.as_deref().map(str::trim).filter(|value| !value.is_empty())?;
            if !is_label_word(value) {
                complain(format!("{key} {value:?} cannot be a label's value; {LABEL_RULE}"));
            }
            Some(value.to_owned())
        };
        let machine = Machine {
            internal_ips,
            external_ips,
            zone: label_value("zone", self.zone),
            region: label_value("region", self.region),
            instance_type: label_value("type", self.instance_type),
            labels: (self.labels.into_iter().flatten())
                .map(|(key, value)| {
                    (key.trim().to_owned(), label_value(&key, value).unwrap_or_default())
                })
                .collect(),
        };
        machine.labels.keys().filter_map(|key| label_key_problem(key)).for_each(complain);
        (name, machine)
    }
}

impl PoolEntry {
    fn read(self, found: &mut Vec<String>) -> Pool {
        let name = self.name.trim().to_owned();
        let mut complain = |problem: String| found.push(format!("pool {name:?}: {problem}"));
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
                "{namespace:?} is not the name of a namespace; list each one in full"
            ));
        }
        Pool { name, ranges, namespaces }
    }
}

const LABEL_RULE: &str =
    "use at most 63 letters, digits, -, _ and ., with a letter or digit at each end";

fn label_key_problem(key: &str) -> Option<String> {
    let (prefix, word) =
        key.split_once('/').map_or((None, key), |(prefix, word)| (Some(prefix), word));
    let is_under = |domain| prefix.is_some_and(|prefix| format!(".{prefix}").ends_with(domain));
    if !is_label_word(word) || !prefix.is_none_or(is_dns_name) {
        Some(format!(
            "{key:?} cannot be a label's key; after an optional domain and /, {LABEL_RULE}"
        ))
    } else if is_under(".kubernetes.io") || is_under(".k8s.io") {
        Some(format!(
            "the label {key} is reserved for Kubernetes; use zone, region or type, or a domain of your own"
        ))
    } else {
        None
    }
}

fn is_label_word(text: &str) -> bool {
    text.len() <= 63 && is_word(text, "-_.")
}

fn is_dns_name(text: &str) -> bool {
    text.len() <= 253
        && !text.contains(char::is_uppercase)
        && text.split('.').all(|part| is_word(part, "-"))
}

fn is_word(text: &str, punctuation: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || punctuation.contains(c))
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
";

    fn error(text: &str) -> String {
        Config::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn values_that_look_like_numbers_stay_as_written() {
        let config = Config::parse(SAMPLE).unwrap();
        let machine = &config.machines["edge-1"];
        assert_eq!(
            (machine.zone.as_deref(), machine.instance_type.as_deref()),
            (Some("01"), Some("2.50"))
        );
        assert_eq!((&*machine.labels["example.com/gpu"], &*machine.labels["spare"]), ("true", ""));
        assert_eq!((machine.internal_ips.len(), config.pools[0].ranges.len()), (2, 2));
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
  - {name: empty, namespaces: ['team-*']}",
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
        fn no_edit_of_a_config_panics(place in 0..SAMPLE.len(), cut in 0..8usize, text in "[-0-9a-f:./ \\[\\]{}é]{0,8}") {
            let rest = SAMPLE.get(place + cut..).unwrap_or_default();
            if let Err(error) = Config::parse(&format!("{}{text}{rest}", &SAMPLE[..place])) {
                prop_assert_eq!(error.kind(), ccm_core::ErrorKind::Invalid);
            }
        }
    }
}
