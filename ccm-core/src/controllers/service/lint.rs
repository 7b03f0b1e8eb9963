//! What can be said of a Service with no cluster and no cloud: its unknown annotations, and the
//! fields that the provider cannot obey. The controller, `check` and `plan` all ask here.

use strsim::damerau_levenshtein as distance;

use super::ownership::PAUSED;
use super::{members, status};
use crate::cloud::address::name::{ADDRESS_NAME, KEEP_ADDRESS, Naming};
use crate::config::exposure::{self, INTERNAL, NOT_INTERNAL};
use crate::config::{Annotation, parse_bool};
use crate::object::SOURCE_RANGES;
use crate::text::Clipped;
use crate::{Error, Notice, Profile, Service};

const OWN_PREFIX: &str = "ccm.k8s.rs/";
/// A Service can hold thousands of keys.
const MOST_REPORTED: usize = 10;
/// How many edits apart two keys may be for one to be a typo of the other.
const TYPO: usize = 2;
const RANGES_NOT_ENFORCED: &str = "SourceRangesNotEnforced";

/// Whether a notice says that clients get in whom the Service means to keep out.
pub(super) fn is_about_exposure(notice: &Notice) -> bool {
    [NOT_INTERNAL, RANGES_NOT_ENFORCED].contains(&notice.reason)
}

/// The annotations that every provider reads.
pub(crate) fn common_annotations() -> Vec<Annotation> {
    let ours = [INTERNAL, ADDRESS_NAME, KEEP_ADDRESS, PAUSED, status::SERVED_CLASS];
    [&[SOURCE_RANGES][..], &members::ANNOTATIONS, &ours].concat()
}

#[derive(Default)]
pub(crate) struct Lint {
    pub warnings: Vec<Notice>,
    /// Why no load balancer may be created. One that exists is kept up.
    pub objection: Option<Error>,
    /// What cannot be read, and keeps the Service from being Ready.
    pub refusals: Vec<Error>,
    /// `None` if they cannot be read.
    pub source_ranges: Option<Vec<ipnet::IpNet>>,
    /// Why we cannot tell whom the Service means to keep out.
    pub unread_restriction: Option<Error>,
}

impl Lint {
    pub fn of(service: &Service, profile: &Profile) -> Self {
        let ranges = service.source_ranges();
        let (unread_restriction, source_ranges) = (ranges.clone().err(), ranges.ok());
        let refusals = Vec::from_iter(unread_restriction.clone());
        let mut lint = Self { refusals, source_ranges, unread_restriction, ..Self::default() };
        match profile.keep_address() {
            Some(keep) => lint.refusals.extend(Naming::of(service, &keep).refusals),
            None => lint.refuse_named_addresses(service, profile),
        }
        if let Err(error) = PAUSED.parse(&service.metadata, |text| parse_bool(text.trim())) {
            lint.warn("AmbiguousAnnotation", &error.remedy("it counts as true"));
        }
        match exposure::check(service, profile.addresses, profile.title) {
            Ok(ignored) => ignored.iter().for_each(|it| lint.warn(NOT_INTERNAL, it)),
            Err(error) => lint.object(NOT_INTERNAL, error),
        }
        if profile.proxy_filters_sources {
            lint.refuse_annotated_ranges(service);
        }
        let spec = &service.spec;
        if profile.lacks_ipv6
            && spec.ip_family_policy != "PreferDualStack"
            && spec.ip_families.iter().any(|family| family == "IPv6")
        {
            let problem = format!(
                "spec.ipFamilies has IPv6, but {} gives IPv4 addresses only",
                profile.title
            );
            lint.warn("FieldIgnored", &Error::invalid(problem));
        }
        lint.find_unknown_keys(service, profile);
        lint
    }

    fn warn(&mut self, reason: &'static str, problem: &Error) {
        self.warnings.push(Notice::warning(reason, problem.to_string()));
    }

    fn object(&mut self, reason: &'static str, problem: Error) {
        self.warn(reason, &problem);
        self.objection.get_or_insert(problem);
    }

    fn refuse_annotated_ranges(&mut self, service: &Service) {
        let restricts = |ranges: Vec<ipnet::IpNet>| {
            !ranges.is_empty() && ranges.iter().all(|range| range.prefix_len() > 0)
        };
        if service.spec.load_balancer_source_ranges.is_empty()
            && service.source_ranges().map_or(true, restricts)
        {
            let problem = format!(
                "annotation {} keeps nobody out, since the service proxy does not read it",
                SOURCE_RANGES.name()
            );
            let remedy = "put the ranges into spec.loadBalancerSourceRanges";
            self.object(RANGES_NOT_ENFORCED, Error::invalid(problem).remedy(remedy));
        }
    }

    fn refuse_named_addresses(&mut self, service: &Service, profile: &Profile) {
        if Naming::of(service, &KEEP_ADDRESS).name.is_some() {
            let error =
                Error::invalid(format!("{} can neither name nor keep an address", profile.title))
                    .remedy(format_args!(
                        "remove {} and {}",
                        ADDRESS_NAME.name(),
                        KEEP_ADDRESS.name()
                    ));
            self.object("AnnotationIgnored", error);
        }
    }

    fn find_unknown_keys(&mut self, service: &Service, profile: &Profile) {
        let all = [common_annotations(), profile.annotations.clone()].concat();
        let known = || all.iter().flat_map(|it| it.names().map(move |name| (name, it)));
        let is_known = |key: &str| {
            known().any(|(name, _)| name == key) || profile.ignored_annotations.contains(&key)
        };
        let is_ours = |key: &str| {
            key.starts_with(OWN_PREFIX) || profile.prefixes.iter().any(|it| key.starts_with(it))
        };
        let is_typo = |key: &str, name: &str| {
            key.len().abs_diff(name.len()) <= TYPO
                && distance(&key.to_lowercase(), &name.to_lowercase()) <= TYPO
        };
        let keys = service.metadata.annotations.keys().filter(|key| !is_known(key));
        for key in keys.filter(|key| is_ours(key) || known().any(|(name, _)| is_typo(key, name))) {
            let restriction = known()
                .filter(|(name, annotation)| {
                    annotation.restricts_access && (is_typo(key, name) || is_alike(key, name))
                })
                .min_by_key(|(name, _)| distance(key, name));
            if self.warnings.len() >= MOST_REPORTED
                && (restriction.is_none() || self.objection.is_some())
            {
                continue;
            }
            let nearest =
                || known().min_by_key(|(name, _)| (!is_alike(key, name), distance(key, name)));
            let Some((nearest, _)) = restriction.or_else(nearest) else { continue };
            let problem = format!(
                "annotation {} is unknown; the nearest known key is {nearest}",
                Clipped(key, 320)
            );
            let error = Error::invalid(problem);
            self.warn("UnknownAnnotation", &error);
            if restriction.is_some() {
                let why = "that key restricts access, so nothing is opened until this one is corrected or removed";
                let error = self.unread_restriction.get_or_insert(error.remedy(why));
                self.objection.get_or_insert(error.clone());
            }
        }
    }
}

/// Whether, but for their prefixes, one key is most of the other.
fn is_alike(key: &str, known: &str) -> bool {
    let stem = |key: &str| {
        key.rsplit('/').next().unwrap_or(key).to_lowercase().replace(['-', '_', '.'], "")
    };
    let (key, known) = (stem(key), stem(known));
    let (short, long) = if key.len() < known.len() { (&key, &known) } else { (&known, &key) };
    (short.len() >= 6 && long.contains(short)) || distance(short, long) <= TYPO
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::service;

    fn lint(key: &str) -> (String, bool) {
        let internal = Annotation::new("lb.example/internal-lb", "", "", "").restricting_access();
        let profile = Profile::new("example", "Example")
            .with_annotations(&[internal, Annotation::new("lb.example/plan", "", "", "")])
            .with_annotation_prefix("lb.example/")
            .with_ignored_annotations(&["lb.example/old"]);
        let service = service(json!({"metadata": {"name": "web", "annotations": {key: "true"}}}));
        let Lint { warnings, objection, .. } = Lint::of(&service, &profile);
        (warnings.into_iter().map(|it| it.message).collect(), objection.is_some())
    }

    #[test]
    fn an_unknown_key_names_the_nearest_and_one_near_a_restriction_holds_back_a_create() {
        for (key, nearest, objects) in [
            ("lb.example/internal", "lb.example/internal-lb", true),
            ("lb.example/InternalLB", "lb.example/internal-lb", true),
            ("lb.exampel/internal-lb", "lb.example/internal-lb", true),
            ("ccm.k8s.rs/source-ranges", SOURCE_RANGES.name(), true),
            ("service.beta.kubernetes.io/load-balancer-source-range", SOURCE_RANGES.name(), true),
            ("lb.example/plan-id", "lb.example/plan", false),
            ("ccm.k8s.rs/pause", "ccm.k8s.rs/paused", false),
            ("ccm.k8s.rs/keep-adress", "ccm.k8s.rs/keep-address", false),
        ] {
            let (message, found) = lint(key);
            assert!(message.contains(key) && message.ends_with(nearest), "{key}: {message}");
            assert_eq!(found, objects, "{key}");
        }
        let others = "service.beta.kubernetes.io/aws-load-balancer-proxy-protocol";
        for key in ["lb.example/plan", "lb.example/old", "ccm.k8s.rs/paused", others] {
            assert_eq!(lint(key), (String::new(), false));
        }
    }

    #[test]
    fn a_provider_with_no_named_addresses_refuses_them() {
        let (message, objects) = lint("ccm.k8s.rs/keep-address");
        assert!(objects && message.starts_with("Example can neither name nor keep"), "{message}");
    }
}
