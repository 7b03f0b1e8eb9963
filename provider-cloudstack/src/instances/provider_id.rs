//! The forms of `spec.providerID` that Nodes on CloudStack carry.

use crate::api::is_uuid;

/// What the Go controller writes, two slashes included. Live Nodes hold it, so it never changes.
const PREFIX: &str = "external-cloudstack://";

/// How a Node leads to its VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference<'a> {
    Id(&'a str),
    /// The provider ID is absent, or ours but of no use.
    NodeName,
    /// The Node is another provider's. It can be a member, and is otherwise left alone.
    Foreign,
}

impl<'a> Reference<'a> {
    pub fn parse(provider_id: &'a str) -> Self {
        let path = match provider_id.split_once("://") {
            Some(("external-cloudstack" | "cloudstack", path)) => path,
            Some(_) => return Self::Foreign,
            // Go v1.1 wrote the bare provider name on every Node.
            None if matches!(provider_id, "" | "external-cloudstack" | "cloudstack") => {
                return Self::NodeName;
            }
            None if provider_id.contains([':', '/']) => return Self::Foreign,
            None => return Self::Id(provider_id),
        };
        let id = path.rsplit('/').next().unwrap_or_default();
        let is_as_written = !id.is_empty() && provider_id.strip_prefix(PREFIX) == Some(id);
        if is_uuid(id) || is_as_written { Self::Id(id) } else { Self::NodeName }
    }
}

pub fn is_foreign(provider_id: &str) -> bool {
    Reference::parse(provider_id) == Reference::Foreign
}

pub fn of_vm(id: &str) -> String {
    format!("{PREFIX}{id}")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_form_in_the_field_is_read() {
        let id = "915653c4-298b-4d74-bdee-4ced282114f1";
        for prefix in [
            "external-cloudstack://",
            "cloudstack:///",
            "cloudstack://eu-1/",
            "cloudstack://",
            "cloudstack:///Zone A/",
            "",
        ] {
            assert_eq!(Reference::parse(&format!("{prefix}{id}")), Reference::Id(id), "{prefix}");
        }
        for by_name in
            ["", "external-cloudstack", "external-cloudstack://", "cloudstack:///zone-1/i-2-683-VM"]
        {
            assert_eq!(Reference::parse(by_name), Reference::NodeName, "{by_name}");
        }
        assert_eq!(Reference::parse("vm-123"), Reference::Id("vm-123"));
        assert_eq!(of_vm("vm-123"), "external-cloudstack://vm-123");
    }

    /// The Go controller would look for a VM `i-1234567890abcdef0`.
    #[test]
    fn another_scheme_is_not_ours() {
        for foreign in ["aws://i-1234567890abcdef0", "metal://7", "k3s:node"] {
            assert_eq!(Reference::parse(foreign), Reference::Foreign);
        }
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn what_is_written_reads_back(id in "[a-z0-9-]{1,40}") {
            let written = of_vm(&id);
            prop_assert_eq!(Reference::parse(&written), Reference::Id(&id));
        }

        #[test]
        fn fuzz_an_id_is_the_last_segment(text in r"(external-|cloudstack|://|/|\PC){0,8}") {
            if let Reference::Id(id) = Reference::parse(&text) {
                prop_assert!(!id.is_empty() && !id.contains('/') && text.ends_with(id));
            }
        }
    }
}
