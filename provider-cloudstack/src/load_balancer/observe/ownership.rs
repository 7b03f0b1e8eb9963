//! Whether a public address is the Service's to release.
//!
//! Releasing one deletes every rule on it and gives away whatever DNS points at it, so an
//! address is kept unless something proves it to be the Service's.

use ccm_core::Service;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::api::{Address, Rule};
use crate::load_balancer::annotations::{self, ACQUIRED, ADDRESS_ID};
use crate::load_balancer::marks::{BaseName, OWNER_TAG, Owner, address_name, owner};

/// How far the server's clock may be from ours. Much further off, it refuses every signature.
pub const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// Acquired for this Service.
    Ours,
    /// Named, or left by its owner to the Services that share it. It goes with the last, unless it is kept.
    Shared,
    /// Only the Service's status still points to it: enough to rebuild the rules, not to release it.
    Advertised,
    /// Its tag says that it is only probably the Service's. It is used and reported, but never released.
    Likely,
    /// It has the Service's rules, but may have been the user's before. It is kept and reported.
    Unproven,
    /// Someone else's, or one that the user wants kept.
    Borrowed,
}

/// What is known about an address, beside its own fields.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    /// The Service's rules on it.
    pub rules: &'a [Rule],
    /// The job of the Service's request names this very allocation, or this process knows it as ours.
    pub is_acquired: bool,
    /// It is the address that the Service had last.
    pub is_former: bool,
    pub cluster: &'a str,
}

impl Ownership {
    pub fn may_release(self) -> bool {
        matches!(self, Self::Ours | Self::Shared)
    }

    /// Whether it is probably the Service's. Its tag then says that this is not proven.
    pub fn is_likely(self) -> bool {
        matches!(self, Self::Advertised | Self::Likely)
    }

    /// An orphan has no `service`.
    pub fn of(
        address: &Address,
        base: &BaseName,
        service: Option<&Service>,
        evidence: Evidence<'_>,
    ) -> Self {
        let (meta, requested) =
            (service.map(|it| &it.metadata), service.map(annotations::requested));
        let is_pinned = requested == Some(&address.ip);
        let is_annotated = meta.is_some_and(|meta| {
            ACQUIRED.get(meta) == Some("true") || meta.annotation(ADDRESS_ID) == Some(&address.id)
        });
        // It was asked for by number just now, so whatever tag it has is an earlier holder's.
        let is_just_acquired = is_pinned && service.and_then(annotations::asked_at).is_some();
        let is_left = |it: Owner<'_>| it.is_shared && it.cluster == Some(evidence.cluster);
        let is_noted_as_borrowed = evidence.rules.iter().any(owner::is_on_borrowed_address);
        match Owner::of(address) {
            _ if address.is_source_nat || address.is_system => return Self::Borrowed,
            Some(owner) if is_left(owner) && owner.base != base.as_str() => return Self::Shared,
            _ if is_pinned && !is_annotated => return Self::Borrowed,
            Some(owner)
                if owner.base == base.as_str() && service.is_none() && is_noted_as_borrowed =>
            {
                return Self::Borrowed;
            }
            Some(owner) if owner.base == base.as_str() && owner.is_proven => return Self::Ours,
            Some(owner) if owner.base == base.as_str() => return Self::Likely,
            _ if address_name::is_named(address) => return Self::Shared,
            Some(owner) if owner.cluster.is_some() => return Self::Borrowed,
            _ if evidence.is_acquired => return Self::Ours,
            Some(_) if !is_just_acquired => return Self::Borrowed,
            _ => {}
        }

        // With no tag it is the Go controller's, or the account's role may not tag.
        let created =
            meta.and_then(|meta| meta.creation_timestamp.as_ref()?.parse::<Timestamp>().ok());
        let is_older = created
            .zip(address.allocated_at())
            .is_some_and(|(created, at)| created.duration_since(at) > CLOCK_SKEW);
        let is_marked = |rule: &Rule| owner::cluster_of(&rule.description).is_some();
        if is_older || is_noted_as_borrowed {
            Self::Borrowed
        } else if service.is_none() && evidence.rules.iter().any(is_marked) {
            // Our description would say so if the address had not been acquired for the orphan.
            Self::Ours
        } else if !is_pinned && requested != Some("") {
            // It asks for another address now or, as an orphan, may have asked for this one.
            Self::Unproven
        } else if !evidence.rules.is_empty() || is_just_acquired {
            Self::Ours
        } else if evidence.is_former && address.tag(OWNER_TAG).is_none() {
            Self::Advertised
        } else {
            Self::Borrowed
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Ownership::{Advertised, Borrowed, Likely, Ours, Unproven};
    use super::*;
    use crate::api::Tag;
    use crate::load_balancer::annotations::ACQUIRING_SINCE;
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
            [Rule {
                description: "Kubernetes Service a/b (its address is not released with it)".into(),
                ..Rule::default()
            }],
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
                Likely,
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
            let evidence = Evidence { rules, is_acquired: false, is_former: true, cluster: "c1" };
            assert_eq!(
                Ownership::of(address, &BaseName::of(&service), Some(&service), evidence),
                ownership,
                "{case}"
            );
        }
    }
}
