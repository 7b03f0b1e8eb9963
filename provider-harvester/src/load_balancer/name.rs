//! The name of a Service's `LoadBalancer` object.
//!
//! Frozen: the name is the only link between a Service's UID and its address, so any change here
//! would give every existing Service a new address.

use crate::config::is_rfc1123_label;

/// A name is at most 63 bytes, and the checksum takes eight.
const MAX_BASE: usize = 55;

pub fn balancer_name(cluster: &str, namespace: &str, service: &str, uid: &str) -> String {
    let prefix = if is_rfc1035_label(cluster) { "" } else { "a" };
    let base = format!("{prefix}{cluster}-{namespace}-{service}-");
    let checksum = crc32fast::hash(format!("{base}{uid}").as_bytes());
    format!("{}{checksum:08x}", &base[..base.floor_char_boundary(MAX_BASE)])
}

fn is_rfc1035_label(text: &str) -> bool {
    is_rfc1123_label(text) && text.starts_with(|first: char| first.is_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const UID: &str = "d4b50d98-39ec-4d88-8098-36579de5db4a";

    #[test]
    fn names_equal_the_go_controllers() {
        for (cluster, namespace, service, name) in [
            ("test", "default", "abcd", "test-default-abcd-7198d990"),
            ("1test", "default", "abcd", "a1test-default-abcd-725d6700"),
            ("my.cluster", "default", "web", "amy.cluster-default-web-6814a583"),
            ("", "default", "web", "a-default-web-0ffc2fd1"),
            (
                "prod",
                "kube-system",
                "rke2-ingress-nginx-controller-public-ipv4",
                "prod-kube-system-rke2-ingress-nginx-controller-public-i7bb510f0",
            ),
            (
                "test",
                "default-default",
                "kube-system-rke2-ingress-nginx-co-abcd",
                "test-default-default-kube-system-rke2-ingress-nginx-co-88b790f1",
            ),
        ] {
            assert_eq!(balancer_name(cluster, namespace, service, UID), name);
        }
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        /// harvester/harvester#3333: a long name was cut after hashing and ended in a hyphen.
        #[test]
        fn a_name_is_a_valid_label_that_keeps_its_whole_checksum(
            cluster in "[a-z0-9][a-z0-9-]{0,70}",
            service in "[a-z][a-z0-9-]{0,62}",
        ) {
            let name = balancer_name(&cluster, "kube-system", &service, UID);
            prop_assert!(is_rfc1035_label(&name), "{name}");
            prop_assert!(name[name.len() - 8..].bytes().all(|byte| byte.is_ascii_hexdigit()));
            prop_assert_ne!(name, balancer_name(&cluster, "kube-system", &service, "another"));
        }

        #[test]
        fn any_cluster_name_gives_at_most_63_bytes(cluster in ".{0,80}") {
            prop_assert!(balancer_name(&cluster, "default", "web", UID).len() <= 63);
        }
    }
}
