//! The names of what we create. Live load balancers carry them, so none may ever change.

use ccm_core::Service;
use sha2::{Digest, Sha256};

const PREFIX: &str = "k8s-svc-";
const MAX_LENGTH: usize = 63;

/// The name of a Service's load balancer and of its credential: the only link between them.
pub(super) fn of_service(service: &Service) -> String {
    let (uid, service) = (&service.metadata.uid, &service.metadata.name);
    let name: String = format!("{PREFIX}{uid}-{service}").chars().take(MAX_LENGTH).collect();
    name.trim_end_matches('-').to_owned()
}

/// The UID of the Service that `name` was made for.
pub(super) fn service_uid(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX)?.get(..36).filter(|uid| crate::api::is_uuid(uid))
}

/// What a load balancer's name keeps of its Service's.
pub(super) fn service_name(name: &str) -> &str {
    name.get(PREFIX.len() + 37..).unwrap_or_default()
}

/// The name of a node's target. One that had to be altered gets a hash, to stay distinct.
pub(super) fn target(node: &str) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-';
    if node.len() <= MAX_LENGTH && node.chars().all(is_allowed) {
        return node.to_owned();
    }
    let stem: String = node.chars().map(|c| if is_allowed(c) { c } else { '-' }).take(54).collect();
    let digest = Sha256::digest(node);
    let first_28_bits = u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]]) >> 4;
    format!("{stem}-{first_28_bits:07x}")
}

/// The name of a port's listener and pool.
pub(super) fn port(name: &str, protocol: &str, number: u16) -> String {
    match name {
        "" => format!("port-{}-{number}", protocol.to_lowercase()),
        _ => name.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "3f2b8c1e-7a4d-4e59-9b06-c5d1e8f2a734";

    #[test]
    fn load_balancers_are_named_as_by_the_go_controller() {
        for (service, kept) in [
            ("web", "web"),
            ("postgresql-primary", "postgresql-primary"),
            ("name-exactly-right", "name-exactly-right"),
            ("ingress-nginx-controller", "ingress-nginx-cont"),
            ("prometheus-server-public", "prometheus-server"),
            ("ske-meets-stackit-lb", "ske-meets-stackit"),
            ("gateway-internal--blue", "gateway-internal"),
        ] {
            let metadata = serde_json::json!({"metadata": {"uid": UID, "name": service}});
            let name = of_service(&ccm_core::testing::service(metadata));
            assert_eq!(name, format!("k8s-svc-{UID}-{kept}"));
            assert_eq!(service_uid(&name), Some(UID));
        }
        assert_eq!(service_uid("k8s-svc-made-by-hand-with-a-name-that-is-long-enough"), None);
    }

    #[test]
    fn targets_are_named_as_by_the_go_controller() {
        let times = |text: &str, count| text.repeat(count);
        for (node, name) in [
            ("a-b", "a-b"),
            ("a.b", "a-b-2e7336d"),
            ("node-01.example.com", "node-01-example-com-7c98300"),
            ("worker-0.okd01.example.cloud", "worker-0-okd01-example-cloud-2fb7617"),
            (&times("n", 63), &times("n", 63)),
            (&times("n", 64), &(times("n", 54) + "-ce068a1")),
            (&(times("x", 53) + ".example.org"), &(times("x", 53) + "--088d0a3")),
        ] {
            assert_eq!(target(node), name);
        }
    }
}
