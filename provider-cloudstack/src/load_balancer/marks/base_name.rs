//! The names that tie cloud resources to a Service. Clouds hold them, so they never change.

use ccm_core::{Goal, Service};
use k8s_openapi::jiff::Timestamp;
use sha1::{Digest, Sha1};

use crate::api::Rule;

/// Starts the `reason` of an ACL item, which would otherwise look like one made by hand.
const ACL_REASON: &str = "Kubernetes load balancer ";

/// `a` and the first 31 digits of the Service's UID.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BaseName(String);

/// The two shapes of a rule's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `<base>-<protocol>-<port>`.
    External,
    /// `<base>-<port>`, from the provider inside Kubernetes, which left the firewall to the operator.
    InTree,
}

impl BaseName {
    pub fn of(service: &Service) -> Self {
        Self(service.default_load_balancer_name())
    }

    /// An orphan's ID is the base name of the Service that left it. That of a named address
    /// matches no rule and no tag.
    pub fn of_goal(goal: Goal<'_>) -> Self {
        match goal {
            Goal::Serve(desired) => Self::of(&desired.service),
            Goal::Delete(service) => Self::of(service),
            Goal::Discard(orphan) => Self(orphan.id.clone()),
        }
    }

    /// The base name in a rule's name or a tag's value, whichever cluster made it.
    pub fn starting(text: &str) -> Option<Self> {
        let base = text.split('-').next()?;
        let digits = base.strip_prefix('a')?;
        (digits.len() == 31 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then(|| Self(base.to_owned()))
    }

    /// That of a rule which a controller made for any Service.
    pub fn of_rule(rule: &Rule) -> Option<Self> {
        Self::starting(&rule.name).filter(|base| base.owns(rule))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn rule_name(&self, layout: Layout, protocol: &str, port: u16) -> String {
        match layout {
            Layout::External => format!("{}-{protocol}-{port}", self.0),
            Layout::InTree => format!("{}-{port}", self.0),
        }
    }

    /// `None` for someone else's rule, even one that a search for this name finds.
    pub fn layout_of(&self, rule: &Rule) -> Option<Layout> {
        let (prefix, port) = rule.name.strip_prefix(&self.0)?.rsplit_once('-')?;
        port.parse::<u16>().ok()?;
        match prefix {
            "" => Some(Layout::InTree),
            "-tcp" | "-udp" | "-tcp-proxy" => Some(Layout::External),
            _ => None,
        }
    }

    pub fn owns(&self, rule: &Rule) -> bool {
        self.layout_of(rule).is_some()
    }

    /// The ID that we give the job of the request for an address that was made at this time. A copy
    /// of the Service has another UID, so its annotation leads to no job.
    pub fn job_id(&self, asked_at: Timestamp) -> String {
        let digest = Sha1::digest(format!("{}@{asked_at}", self.0));
        uuid::Builder::from_sha1_bytes(std::array::from_fn(|at| digest[at])).into_uuid().to_string()
    }

    pub fn acl_reason(&self) -> String {
        format!("{ACL_REASON}{}", self.0)
    }
}

/// Whether an ACL item with this `reason` belongs to one Service, and goes when that one does.
pub fn is_acl_reason(reason: &str) -> bool {
    reason.starts_with(ACL_REASON)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A later release has to find the jobs of this one.
    #[test]
    fn a_job_id_never_changes() {
        let id =
            BaseName(crate::tests::BASE.into()).job_id("2030-01-01T12:00:00.5Z".parse().unwrap());
        assert_eq!(id, "884b2621-9aee-57bd-9a9c-8a9ae1cbcef7");
    }

    #[test]
    fn only_the_two_shapes_are_ours() {
        let mut service = Service::default();
        service.metadata.uid = "3f2b8c1e-7d4a-4e6b-9c05-1a2b3c4d5e6f".into();
        let base = BaseName::of(&service);
        assert_eq!(
            base.rule_name(Layout::External, "tcp-proxy", 443),
            "a3f2b8c1e7d4a4e6b9c051a2b3c4d5e6-tcp-proxy-443"
        );
        assert_eq!(
            BaseName::starting(&base.rule_name(Layout::InTree, "tcp", 80)).as_ref(),
            Some(&base)
        );
        for (name, layout) in [
            ("B-tcp-80", Some(Layout::External)),
            ("B-udp-53", Some(Layout::External)),
            ("B-tcp-proxy-443", Some(Layout::External)),
            ("B-80", Some(Layout::InTree)),
            ("B", None),
            ("Bf-80", None),
            ("B-tcp-80-copy", None),
            ("B-backup-80", None),
            ("old-B-tcp-80", None),
        ] {
            let rule = Rule { name: name.replace('B', base.as_str()), ..Rule::default() };
            assert_eq!(base.layout_of(&rule), layout, "{name}");
        }
    }
}
