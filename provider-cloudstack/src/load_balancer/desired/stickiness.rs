//! A stickiness policy, read from annotations.
//!
//! The router copies its values unchecked into the one HAProxy file that holds every rule of the
//! network. So only values that HAProxy is known to take get through.

use std::collections::BTreeMap;

use ccm_core::config::parse_bool;
use ccm_core::{Error, Meta, Result};

use crate::api::{Network, Policy};
use crate::load_balancer::annotations::{STICKINESS, STICKINESS_PARAMETERS};

const COOKIE: &str = "LbCookie";
const SOURCE: &str = "SourceBased";
/// HAProxy's timers overflow a little later.
const LONGEST_EXPIRY: u64 = 24 * 86_400;
/// A larger table could use up the memory of a router that others share.
const LARGEST_TABLE: u64 = 1 << 20;
/// The server stores the parameters as one text, and cuts it here without an error.
const LONGEST_PARAMETERS: usize = 255;
/// The units that both the server and HAProxy know.
const SIZES: &[(&str, u64)] = &[("k", 1 << 10), ("m", 1 << 20)];
const TIMES: &[(&str, u64)] = &[("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stickiness {
    pub method: &'static str,
    pub parameters: BTreeMap<String, String>,
}

impl Stickiness {
    pub fn of(service: &Meta) -> Result<Option<Self>> {
        let method = STICKINESS.parse(service, |text| {
            let known =
                [COOKIE, SOURCE].into_iter().find(|it| it.eq_ignore_ascii_case(text.trim()));
            known.ok_or(format!(
                "write {COOKIE} or {SOURCE}; the router's HAProxy has no other method"
            ))
        })?;
        let parameters = STICKINESS_PARAMETERS.parse(service, |text| match method {
            Some(method) => parameters(method, text),
            None => Err(format!("it needs the annotation {}", STICKINESS.name())),
        })?;
        Ok(method.map(|method| Self { method, parameters: parameters.unwrap_or_default() }))
    }

    /// Whether it puts its ports in HTTP mode, which breaks TLS and every other protocol.
    pub fn needs_http(&self) -> bool {
        self.method == COOKIE
    }

    pub fn is(&self, policy: &Policy) -> bool {
        policy.method.eq_ignore_ascii_case(self.method) && policy.params == self.parameters
    }

    pub fn check_offered(&self, network: &Network) -> Result<()> {
        let (method, offered) = (self.method, network.lb_capability("SupportedStickinessMethods"));
        let problem = format!("the Nodes' network does not offer the stickiness method {method}");
        if offered.contains(&format!("\"{method}\"")) {
            Ok(())
        } else {
            Err(Error::invalid(problem))
        }
    }
}

fn parameters(method: &str, text: &str) -> Result<BTreeMap<String, String>, String> {
    let mut parameters = BTreeMap::new();
    for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let (key, value) = entry.split_once('=').unwrap_or((entry, "true"));
        let (key, value) = (key.trim(), value.trim());
        let is_flag = method == COOKIE && ["nocache", "indirect", "postonly"].contains(&key);
        let (is_valid, form) = match (method, key) {
            _ if is_flag => (parse_bool(value).is_ok(), "true or false"),
            (COOKIE, "cookie-name") => (is_word(value, "-_"), "up to 63 letters, digits, - and _"),
            (COOKIE, "mode") => {
                (["insert", "rewrite", "prefix"].contains(&value), "insert, rewrite or prefix")
            }
            (COOKIE, "domain") => (is_domain(value), "a DNS name such as example.com"),
            (SOURCE, "tablesize") => (
                is_within(value, SIZES, LARGEST_TABLE),
                "a number with k or m, such as 200k, up to 1m",
            ),
            (SOURCE, "expire") => {
                (is_within(value, TIMES, LONGEST_EXPIRY), "a time such as 30m, up to 24d")
            }
            _ => return Err(format!("{method} has no parameter \"{key:.40}\"")),
        };
        if !is_valid {
            return Err(format!("{key} must be {form}"));
        }
        // The router takes any value of a flag for true.
        if !is_flag || parse_bool(value) == Ok(true) {
            parameters.insert(key.to_owned(), if is_flag { "true" } else { value }.to_owned());
        }
    }
    let mode = parameters.get("mode").map_or("insert", String::as_str);
    let pairs = Vec::from_iter(parameters.iter().map(|(key, value)| format!("{key}={value}")));
    let length = pairs.join("&").len();
    if length > LONGEST_PARAMETERS {
        Err(format!("they take {length} characters, and CloudStack stores {LONGEST_PARAMETERS}"))
    } else if parameters.contains_key("indirect") && mode == "rewrite" {
        Err("indirect does not go with the mode rewrite".to_owned())
    } else if parameters.contains_key("postonly") && mode != "insert" {
        Err("postonly goes only with the mode insert".to_owned())
    } else {
        Ok(parameters)
    }
}

fn is_word(text: &str, marks: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

fn is_domain(text: &str) -> bool {
    let name = text.strip_prefix('.').unwrap_or(text);
    text.len() <= 253 && name.contains('.') && name.split('.').all(|label| is_word(label, "-"))
}

/// Whether it is a number with one of the units, from 1 to `most`.
fn is_within(text: &str, units: &[(&str, u64)], most: u64) -> bool {
    let amount = |&(unit, factor): &(&str, u64)| {
        let digits = text.strip_suffix(unit).filter(|it| !it.starts_with(['0', '+']))?;
        digits.parse::<u64>().ok()?.checked_mul(factor)
    };
    units.iter().find_map(amount).is_some_and(|amount| amount <= most)
}
