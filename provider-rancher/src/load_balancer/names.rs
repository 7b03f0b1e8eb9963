//! The names of what we keep in Cattle. They are the Go provider's and are frozen: they are how
//! existing balancers are found and adopted.

use std::borrow::Cow;

use ccm_core::Service;

pub const STACK: &str = "kubernetes-loadbalancers";

/// Cattle removes the stack with this external id along with its Kubernetes system stack.
pub const STACK_EXTERNAL_ID: &str = "kubernetes-loadbalancers://";

const LONGEST_NAME: usize = 63;

pub fn balancer(service: &Service) -> String {
    format!("lb-{}", service.default_load_balancer_name())
}

/// Whether [`balancer`] gives this name for some Service.
pub fn is_balancer(name: &str) -> bool {
    let digits = name.strip_prefix("lb-a").unwrap_or_default();
    digits.len() == 31 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The names that a node's external service may have, best first. The first is the Go provider's.
/// The others tell apart nodes that it maps to one name, and depend on nothing but the node's own name.
pub fn external_candidates(node: &str) -> impl Iterator<Item = Cow<'_, str>> {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_alphanumeric());
    // This runs for every member of every balancer, and most names need no change.
    let is_valid = node.len() <= LONGEST_NAME && node.split('-').all(is_word);
    (0..).map(move |attempt| match attempt {
        0 if is_valid => node.into(),
        _ => altered(node, attempt).into(),
    })
}

fn altered(node: &str, attempt: u32) -> String {
    let words: Vec<&str> =
        node.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let stem = if words.is_empty() { "node".to_owned() } else { words.join("-") };
    let suffix = match attempt {
        0 => String::new(),
        _ => format!("-{:08x}", crc32fast::hash(format!("{node}/{attempt}").as_bytes())),
    };
    let cut = stem.get(..LONGEST_NAME - suffix.len()).unwrap_or(&stem);
    format!("{}{suffix}", cut.trim_end_matches('-'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_balancer_is_named_as_in_go() {
        let metadata =
            serde_json::json!({"metadata": {"uid": "3f2b8c1e-5d4a-4b6c-9e7f-0a1b2c3d4e5f"}});
        let name = balancer(&ccm_core::testing::service(metadata));
        assert_eq!(name, "lb-a3f2b8c1e5d4a4b6c9e7f0a1b2c3d4e5");
        assert!(is_balancer(&name));
        assert!(!is_balancer("lb-api"));
    }

    #[test]
    fn an_external_service_is_named_as_in_go() {
        let long = "a".repeat(62);
        for (node, name) in [
            ("node-1.example.test", "node-1-example-test"),
            ("edge.k8s", "edge-k8s"),
            ("-a..b--c.", "a-b-c"),
            (&format!("{long}bc"), &format!("{long}b")),
            // Go leaves the hyphen at the cut, and Cattle refuses the name.
            (&format!("{long}.c"), &long),
        ] {
            assert_eq!(external_candidates(node).next().unwrap(), name);
        }
    }

    #[test]
    fn the_suffix_is_frozen() {
        assert_eq!(external_candidates("a.b").nth(1).unwrap(), "a-b-2a0c56f4");
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn cattle_accepts_every_candidate(node in "[a-z0-9.é-]{0,100}") {
            let valid = regex_lite::Regex::new("^[A-Za-z0-9]+(-[A-Za-z0-9]+)*$").unwrap();
            for name in external_candidates(&node).take(3) {
                prop_assert!(name.len() <= 63 && valid.is_match(&name), "{name}");
            }
        }
    }
}
