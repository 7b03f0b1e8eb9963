//! Which host a Node is: by provider ID, or else by name.

use std::collections::HashMap;

use ccm_core::{Error, Result};

/// Frozen: Nodes hold it.
const SCHEME: &str = "rancher://";

pub fn provider_id(uuid: &str) -> String {
    format!("{SCHEME}{uuid}")
}

/// The host's uuid, or `None` for another provider's ID.
pub fn uuid(provider_id: &str) -> Result<Option<&str>> {
    match provider_id.strip_prefix(SCHEME) {
        Some(uuid)
            if uuid.is_empty()
                || !uuid.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') =>
        {
            Err(Error::invalid(format!(
                "provider ID {provider_id:.80} is not of the form {SCHEME}<host uuid>"
            ))
            .remedy("delete the Node and let its kubelet register again"))
        }
        uuid => Ok(uuid),
    }
}

/// Things by hostname. The packaged kubelet registers under the machine's FQDN while Cattle often has
/// the short name, or the other way round.
pub struct Hostnames<T>(HashMap<String, Vec<(String, T)>>);

fn first_label(name: &str) -> String {
    name.split('.').next().unwrap_or_default().to_ascii_lowercase()
}

impl<'a, T> FromIterator<(&'a str, T)> for Hostnames<T> {
    fn from_iter<I: IntoIterator<Item = (&'a str, T)>>(items: I) -> Self {
        let mut by_label: HashMap<_, Vec<_>> = HashMap::new();
        for (hostname, item) in items {
            by_label
                .entry(first_label(hostname))
                .or_insert_with(|| Vec::with_capacity(1))
                .push((hostname.to_owned(), item));
        }
        Self(by_label)
    }
}

impl<T> Hostnames<T> {
    /// The exact matches or, if there are none, those by first label where just one side has dots.
    pub fn matching(&self, name: &str) -> Vec<&T> {
        let alike = self.0.get(&first_label(name)).map(Vec::as_slice).unwrap_or_default();
        let pick = |fits: &dyn Fn(&str) -> bool| -> Vec<&T> {
            alike.iter().filter(|(hostname, _)| fits(hostname)).map(|(_, item)| item).collect()
        };
        let exact = pick(&|hostname| hostname.eq_ignore_ascii_case(name));
        if exact.is_empty() {
            pick(&|hostname| hostname.contains('.') != name.contains('.'))
        } else {
            exact
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matching<'a>(node: &str, hosts: &[&'a str]) -> Vec<&'a str> {
        let index: Hostnames<&str> = hosts.iter().map(|host| (*host, *host)).collect();
        index.matching(node).into_iter().copied().collect()
    }

    #[test]
    fn an_exact_name_beats_a_first_label_and_two_fqdns_never_match() {
        assert_eq!(matching("web", &["web.a.test", "web"]), ["web"]);
        assert_eq!(matching("web", &["Web"]), ["Web"]);
        assert_eq!(
            matching("web", &["web.a.test", "web.b.test", "web2"]),
            ["web.a.test", "web.b.test"]
        );
        assert_eq!(matching("web.a.test", &["web.b.test", "WEB"]), ["WEB"]);
        assert!(matching("web.a.test", &["web.b.test"]).is_empty());
    }

    #[test]
    fn a_provider_id_is_ours_foreign_or_broken() {
        assert_eq!(uuid(&provider_id("0b6f1c52-7d0e")), Ok(Some("0b6f1c52-7d0e")));
        assert_eq!(uuid("aws:///i-1"), Ok(None));
        for broken in ["rancher://", "rancher:///0b6f", "rancher://a&uuid_ne=b"] {
            assert!(uuid(broken).is_err(), "{broken}");
        }
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn fuzz_provider_ids(text in "(rancher://)?(.{0,90}|[a-f0-9-]{0,36})") {
            if let Ok(Some(uuid)) = uuid(&text) {
                prop_assert_eq!(provider_id(uuid), text);
            }
        }

        /// rancher/rancher#10096: in Go, a host without dots spoils the search for those after it.
        #[test]
        fn the_order_of_hosts_does_not_matter(
            node in r"[ab](\.[xy])?",
            hosts in prop::collection::vec(r"[abA](\.[xy])?", 0..5),
        ) {
            let mut hosts: Vec<&str> = hosts.iter().map(String::as_str).collect();
            let mut forward = matching(&node, &hosts);
            hosts.reverse();
            forward.reverse();
            prop_assert_eq!(forward, matching(&node, &hosts));
        }
    }
}
