//! The annotations that `--default-annotations` gives to the Services that lack them.
//!
//! A default that a load balancer takes in place counts for every Service, and is never written.
//! Any other is written on a Service before it is first served, so that no change of the flag can
//! disrupt one that has traffic. If an edit drops it from there, it is written again.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::lint::{Lint, common_annotations};
use super::members::{self, Policy};
use super::ownership::is_paused;
use super::{record, status};
use crate::config::Annotation;
use crate::config::exposure::{Addresses, INTERNAL};
use crate::object::is_annotation_key;
use crate::plan::INVALID_CONFIGURATION;
use crate::{Flags, Problems, Profile, Result, Service, ServiceHandle, Traits, excerpt};

const FLAG: &str = "default-annotations";

#[derive(Clone, Copy)]
pub(crate) struct Defaults<'a> {
    pub flags: &'a Flags,
    pub profile: &'a Profile,
}

impl<'a> Defaults<'a> {
    /// Fails for a default that every Service would be refused for, or warned of.
    pub fn check(self) -> Result<()> {
        if self.flags.list(FLAG).is_empty() {
            return Ok(());
        }
        let (mut problems, mut service) = (Problems::default(), Service::default());
        for entry in self.flags.list(FLAG).iter().filter(|entry| split(entry).is_none()) {
            problems.add(format_args!(
                "\"{}\" is not key=value, with a key such as name or example.com/name",
                excerpt(entry)
            ));
        }
        for (key, value) in self.entries() {
            if members::RECORDS.iter().chain([&status::SERVED_CLASS]).any(|it| it.name() == key) {
                problems.add(format_args!("only the controller writes {key}"));
            }
            service.metadata.annotations.insert(key.to_owned(), value.to_owned());
        }
        if is_paused(&service) {
            problems
                .add("no new Service would be served while paused; pause each Service by itself");
        }
        let Lint { warnings, refusals, .. } = Lint::of(&service, self.profile);
        let policy = Policy::of(&service, self.flags, Traits::default());
        refusals.iter().chain(&policy.refusals).for_each(|refusal| problems.add(refusal));
        warnings.iter().for_each(|warning| problems.add(&warning.message));
        problems.finish().map_err(|error| error.context(format_args!("--{FLAG}")))
    }

    /// The Service with every default that counts for it.
    pub fn apply(self, service: &Service) -> Cow<'_, Service> {
        let mut service = Cow::Borrowed(service);
        for (key, value, _) in self.missing(&service) {
            service.to_mut().metadata.annotations.insert(key, value);
        }
        service
    }

    /// Writes on a new Service the defaults that must not change under it, and on a served one the
    /// annotations of ours that it has lost.
    pub async fn write(self, handle: &ServiceHandle) -> Result<()> {
        let service = handle.service().await;
        let is_lost = |key: &String| !service.metadata.annotations.contains_key(key);
        let lost = record::of(&service).into_keys().filter(is_lost);
        let mut edits = BTreeMap::from_iter(lost.map(|key| (key, None)));
        let lasting = self.missing(&service).into_iter().filter(|it| !it.2);
        edits.extend(lasting.map(|(key, value, _)| (key, Some(value))));
        drop(service);
        record::write(handle, edits).await
    }

    /// The key and value of each, and whether it can change in place.
    fn missing(self, service: &Service) -> Vec<(String, String, bool)> {
        // A refused Service has our finalizer, though nothing serves it yet.
        let is_refused =
            status::condition(service).is_some_and(|it| it.reason == INVALID_CONFIGURATION);
        let is_new =
            service.ingress().is_empty() && (is_refused || !status::has_finalizer(service));
        let given = self.entries().filter_map(|(key, value)| {
            let is_in_place = self.synonyms(key).iter().any(|it| it.changes_in_place);
            (is_new || is_in_place).then(|| (key.to_owned(), value.to_owned(), is_in_place))
        });
        let written = record::of(service).into_iter().filter(|_| !is_new);
        let is_set = |key: &str| {
            service.metadata.annotation(key).is_some()
                || self.synonyms(key).iter().any(|it| it.get(&service.metadata).is_some())
        };
        let all = given.chain(written.map(|(key, value)| (key, value, false)));
        all.filter(|(key, ..)| !is_set(key)).collect()
    }

    /// The annotations that decide the same as `key`. A Service that has one gets no default.
    fn synonyms(self, key: &str) -> Vec<Annotation> {
        let has_key = |it: &Annotation| it.names().any(|name| name == key);
        if let Addresses::PublicOrPrivate(own) = self.profile.addresses
            && (has_key(&own) || has_key(&INTERNAL))
        {
            return vec![own, INTERNAL];
        }
        let known = common_annotations().into_iter().chain(self.profile.annotations.clone());
        known.chain(self.profile.keep_address()).filter(has_key).collect()
    }

    fn entries(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.flags.list(FLAG).iter().filter_map(|entry| split(entry))
    }
}

/// The API server would refuse a whole write for one bad key.
fn split(entry: &str) -> Option<(&str, &str)> {
    let (key, value) = entry.split_once('=').map(|(key, value)| (key.trim(), value.trim()))?;
    is_annotation_key(key).then_some((key, value))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::flags::{parser::parse, sections};
    use crate::testing::service;

    #[test]
    fn a_new_service_is_internal_unless_it_says_otherwise_by_any_key() {
        let own =
            Annotation::new("lb.example/internal", "", "", "").with_aliases(&["lb.example/old"]);
        let profile = &Profile::new("example", "Example").with_internal(own);
        let arguments = ["--default-annotations= ccm.k8s.rs/internal = true"];
        let flags = &parse(&sections(profile, &[]).unwrap(), &arguments).unwrap().0;
        let saying_no = |key: &str| json!({"metadata": {"annotations": {key: "false"}}});
        let refusal = json!({"type": "LoadBalancerReady", "reason": INVALID_CONFIGURATION});
        let refused = json!({
            "metadata": {"finalizers": [status::FINALIZER]},
            "status": {"conditions": [refusal]},
        });
        for (json, expected) in [
            (refused, Some("true")),
            (json!({}), Some("true")),
            (saying_no(INTERNAL.name()), Some("false")),
            (saying_no("lb.example/old"), None),
            (json!({"metadata": {"finalizers": [status::FINALIZER]}}), None),
            (json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}}), None),
        ] {
            let service = service(json);
            let found = Defaults { flags, profile }.apply(&service);
            assert_eq!(INTERNAL.get(&found.metadata), expected, "{service:?}");
        }
    }
}
