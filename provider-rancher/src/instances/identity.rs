//! Which host a Node is: by provider ID, or else by name.

use ccm_core::{Error, Result};

/// Frozen: Nodes hold it.
const SCHEME: &str = "rancher://";

pub fn provider_id(uuid: &str) -> String {
    format!("{SCHEME}{uuid}")
}

/// The host's uuid, or `None` for another provider's ID.
pub fn uuid(provider_id: &str) -> Result<Option<&str>> {
    let Some(uuid) = provider_id.strip_prefix(SCHEME) else { return Ok(None) };
    if uuid.is_empty() || !uuid.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        let problem =
            format!("provider ID {provider_id:.80} is not of the form {SCHEME}<host uuid>");
        return Err(
            Error::invalid(problem).remedy("delete the Node and let its kubelet register again")
        );
    }
    Ok(Some(uuid))
}

pub fn first_label(name: &str) -> String {
    name.split('.').next().unwrap_or_default().to_ascii_lowercase()
}

/// The hosts of exactly this name or, if there are none, those with its first label where just one
/// side has dots. The packaged kubelet registers under the machine's FQDN while Cattle often has the
/// short name, or the other way round.
pub fn matching<'a, T>(name: &str, hosts: &'a [T], hostname: fn(&T) -> &str) -> Vec<&'a T> {
    let is_alike = |other: &str| {
        other.contains('.') != name.contains('.') && first_label(other) == first_label(name)
    };
    let exact = Vec::from_iter(hosts.iter().filter(|it| hostname(it).eq_ignore_ascii_case(name)));
    if exact.is_empty() {
        hosts.iter().filter(|it| is_alike(hostname(it))).collect()
    } else {
        exact
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matching<'a>(node: &str, hosts: &[&'a str]) -> Vec<&'a str> {
        super::matching(node, hosts, |host| host).into_iter().copied().collect()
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
