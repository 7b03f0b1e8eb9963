//! Whether a public address is the Service's to release.
//!
//! Releasing one deletes every rule on it and gives away whatever DNS points at it, so an
//! address is kept unless something proves it to be the Service's.

use ccm_core::Service;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::memory::Acquired;
use crate::api::{Address, AddressState, Rule};
use crate::load_balancer::annotations::{self, ACQUIRED};
use crate::load_balancer::marks::{BaseName, OWNER_TAG, Owner, address_name, owner};

/// How far the server's clock may be from ours. Much further off, it refuses every signature.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// Acquired for this Service.
    Ours,
    /// Named, or left by its owner to the Services that share it. It goes with the last, unless it is kept.
    Shared,
    /// Only the Service's status still points to it: enough to rebuild the rules, not to release it.
    Advertised,
    /// It fitted a request whose response was lost. It is used and reported, but never released.
    Recovered,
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
    /// What this process recorded of this very allocation.
    pub acquired: Option<&'a Acquired>,
    /// It is the address that the Service had last.
    pub is_former: bool,
    /// When the Service asked for an address, unless it has been served since.
    pub asked_at: Option<Timestamp>,
    pub cluster: &'a str,
}

impl Ownership {
    pub fn may_release(self) -> bool {
        matches!(self, Self::Ours | Self::Shared)
    }

    /// Whether it is probably the Service's. Its tag then says that this is not proven.
    pub fn is_likely(self) -> bool {
        matches!(self, Self::Advertised | Self::Recovered)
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
        let is_annotated = meta.and_then(|meta| ACQUIRED.get(meta)) == Some("true");
        let by_proof = |is_proven| if is_proven { Self::Ours } else { Self::Recovered };
        // It was asked for by name just now, so whatever tag it has is an earlier holder's.
        let is_just_acquired = evidence
            .asked_at
            .is_some_and(|at| is_pinned || (evidence.is_former && Fit::of(address, at).is_some()));
        match (Owner::of(address), evidence.acquired) {
            _ if address.is_source_nat || address.is_system => return Self::Borrowed,
            (Some(owner), _)
                if owner.is_shared
                    && owner.cluster == Some(evidence.cluster)
                    && owner.base != base.as_str() =>
            {
                return Self::Shared;
            }
            _ if is_pinned && !is_annotated => return Self::Borrowed,
            (Some(owner), _) if owner.base == base.as_str() => return by_proof(owner.is_proven),
            _ if address_name::marks_on(address).next().is_some() => return Self::Shared,
            (Some(owner), _) if owner.cluster.is_some() => return Self::Borrowed,
            (_, Some(acquired)) => return by_proof(acquired.is_proven),
            (Some(_), _) if !is_just_acquired => return Self::Borrowed,
            _ => {}
        }

        // With no tag it is the Go controller's, or the account's role may not tag.
        let created =
            meta.and_then(|meta| meta.creation_timestamp.as_ref()?.parse::<Timestamp>().ok());
        let is_older = created
            .zip(address.allocated_at())
            .is_some_and(|(created, at)| created.duration_since(at) > CLOCK_SKEW);
        if is_older || evidence.rules.iter().any(owner::is_on_borrowed_address) {
            Self::Borrowed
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

/// How well an address fits a request whose response was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// Allocated while the request could have been under way, by a clock that is at most a minute behind.
    Likely,
    /// The same, but only if the clocks disagree by more.
    Possible,
}

impl Fit {
    pub fn of(address: &Address, asked_at: Timestamp) -> Option<Self> {
        if address.is_system || address.is_static_nat || address.state == AddressState::Reserved {
            return None;
        }
        match address.allocated_at()?.duration_since(asked_at) {
            delay if (-60..=120).contains(&delay.as_secs()) => Some(Self::Likely),
            delay if delay.abs() <= CLOCK_SKEW => Some(Self::Possible),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Ownership::{Advertised, Borrowed, Ours, Recovered, Unproven};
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
                Recovered,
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
            let asked_at = ACQUIRING_SINCE.get(&service.metadata).map(|at| at.parse().unwrap());
            let evidence =
                Evidence { rules, acquired: None, is_former: true, asked_at, cluster: "c1" };
            assert_eq!(
                Ownership::of(address, &BaseName::of(&service), Some(&service), evidence),
                ownership,
                "{case}"
            );
        }
    }

    #[test]
    fn only_an_address_of_the_right_moment_fits_a_lost_request() {
        let fit =
            |allocated| Fit::of(&address(allocated, None), "2030-01-01T12:00:00Z".parse().unwrap());
        assert_eq!(fit("11:59:50"), Some(Fit::Likely));
        assert_eq!(fit("11:58:00"), Some(Fit::Possible));
        assert_eq!(fit("11:00:00"), None);
    }
}
