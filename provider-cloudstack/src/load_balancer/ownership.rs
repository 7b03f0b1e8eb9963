//! Whether a public address is the Service's to release.
//!
//! Releasing one deletes every rule on it and gives away whatever DNS points at it, so each doubt
//! falls on the side of keeping it.

use ccm_core::Service;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::annotations::{ACQUIRED, ACQUIRING_SINCE};
use super::names::{self, BaseName, OWNER_TAG};
use crate::api::{Address, Rule};

/// How far the server's clock may be from ours. Much further ahead, it refuses every signature.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// Acquired for this Service.
    Ours,
    /// Only the Service's status still points to it: enough to rebuild the rules, not to release it.
    Advertised,
    /// Perhaps acquired for this Service. It is used and reported, but never released.
    Unproven,
    /// Someone else's, or one that the user wants kept.
    Borrowed,
}

/// What is known about an address, beside its own fields.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    /// The Service's rules on it.
    pub rules: &'a [Rule],
    /// This process got it in answer to its own request.
    pub is_acquired_here: bool,
    /// It is the address that the Service had last.
    pub is_former: bool,
}

impl Ownership {
    pub fn of(address: &Address, service: &Service, evidence: Evidence<'_>) -> Self {
        let (base, meta) = (BaseName::of(service), &service.metadata);
        let requested = &service.spec.load_balancer_ip;
        let is_pinned = *requested == address.ip;
        let is_annotated = ACQUIRED.get(meta) == Some("true");
        if address.is_source_nat || address.is_system || (is_pinned && !is_annotated) {
            return Self::Borrowed;
        }
        match address.tag(OWNER_TAG) {
            Some(tag) if tag == base.as_str() => return Self::Ours,
            Some(tag) if tag == base.unproven_tag() => return Self::Unproven,
            Some(_) => return Self::Borrowed,
            None if evidence.is_acquired_here => return Self::Ours,
            None => {}
        }

        // With no tag it is the Go controller's, or the account's role may not tag.
        let created =
            meta.creation_timestamp.as_ref().and_then(|time| time.parse::<Timestamp>().ok());
        let is_older = created
            .zip(address.allocated_at())
            .is_some_and(|(created, at)| created.duration_since(at) > CLOCK_SKEW);
        if is_older || evidence.rules.iter().any(names::is_on_borrowed_address) {
            Self::Borrowed
        } else if !is_pinned && !requested.is_empty() {
            Self::Unproven
        } else if !evidence.rules.is_empty() || (is_pinned && ACQUIRING_SINCE.get(meta).is_some()) {
            Self::Ours
        } else if evidence.is_former {
            Self::Advertised
        } else {
            Self::Borrowed
        }
    }
}

/// How well an unmarked address fits a request whose answer was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// Allocated while the request could have been under way.
    Likely,
    /// The same, but only if the clocks disagree.
    Possible,
}

impl Fit {
    pub fn of(address: &Address, asked_at: Timestamp) -> Option<Self> {
        if address.is_system || address.is_static_nat || !address.tags.is_empty() {
            return None;
        }
        match address.allocated_at()?.duration_since(asked_at) {
            delay if (-5..=120).contains(&delay.as_secs()) => Some(Self::Likely),
            delay if delay.abs() <= CLOCK_SKEW => Some(Self::Possible),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Ownership::{Advertised, Borrowed, Ours, Unproven};
    use super::*;
    use crate::api::Tag;
    use crate::tests::{BASE, service};

    fn address(allocated: &str, tag: Option<&str>) -> Address {
        let tags = tag
            .map(|value| Tag { key: OWNER_TAG.into(), value: value.into() })
            .into_iter()
            .collect();
        Address {
            ip: "192.0.2.1".into(),
            allocated: Some(format!("2030-01-01T{allocated}+0000")),
            tags,
            ..Address::default()
        }
    }

    fn pinned(ip: &str, annotations: Value) -> Value {
        json!({"metadata": {"annotations": annotations}, "spec": {"loadBalancerIP": ip}})
    }

    #[test]
    fn an_address_is_ours_only_on_evidence() {
        let (plain, tagged) = (address("12:00:01", None), address("12:00:01", Some(BASE)));
        let (rule, marked) = (
            [Rule::default()],
            [Rule { description: names::rule_description("a/b", true), ..Rule::default() }],
        );
        let acquired = json!({ACQUIRED.name(): "true"});
        let acquiring =
            json!({ACQUIRED.name(): "true", ACQUIRING_SINCE.name(): "2030-01-01T12:00:00Z"});
        let cases: [(&str, &Address, Value, &[Rule], Ownership); 14] = [
            ("tagged", &tagged, json!({}), &[], Ours),
            ("left by Go", &plain, json!({}), &rule, Ours),
            ("only in the status", &plain, json!({}), &[], Advertised),
            ("another Service's", &address("12:00:01", Some("aother")), json!({}), &rule, Borrowed),
            (
                "found after a crash",
                &address("12:00:01", Some(&format!("{BASE}-unproven"))),
                json!({}),
                &rule,
                Unproven,
            ),
            (
                "source NAT",
                &Address { is_source_nat: true, ..tagged.clone() },
                json!({}),
                &rule,
                Borrowed,
            ),
            ("reserved", &plain, pinned("192.0.2.1", json!({})), &rule, Borrowed),
            ("pinned later", &tagged, pinned("192.0.2.1", json!({})), &rule, Borrowed),
            ("requested while free", &plain, pinned("192.0.2.1", acquired.clone()), &rule, Ours),
            ("requested just before a crash", &plain, pinned("192.0.2.1", acquiring), &[], Ours),
            ("another is requested now", &plain, pinned("192.0.2.2", acquired), &rule, Unproven),
            (
                "another is requested, but tagged",
                &tagged,
                pinned("192.0.2.2", json!({})),
                &rule,
                Ours,
            ),
            ("reserved, then no longer requested", &plain, json!({}), &marked, Borrowed),
            ("older than the Service", &address("11:00:00", None), json!({}), &rule, Borrowed),
        ];
        for (case, address, patch, rules, ownership) in cases {
            let mut service = service(patch);
            service.metadata.creation_timestamp = Some("2030-01-01T12:00:00Z".into());
            let evidence = Evidence { rules, is_acquired_here: false, is_former: true };
            assert_eq!(Ownership::of(address, &service, evidence), ownership, "{case}");
        }
    }

    #[test]
    fn only_an_unmarked_address_of_the_right_moment_fits_a_lost_request() {
        let fit = |allocated, tag| {
            Fit::of(&address(allocated, tag), "2030-01-01T12:00:00Z".parse().unwrap())
        };
        assert_eq!(fit("12:00:00", None), Some(Fit::Likely));
        assert_eq!(fit("11:59:00", None), Some(Fit::Possible));
        assert_eq!(fit("11:00:00", None), None);
        assert_eq!(fit("12:00:00", Some("aother")), None);
    }
}
