//! Whether a caller may have a path: by its group, by the list of open paths, or on the API server's word.

use std::time::Duration;

use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::cache::Cache;
use super::delegate::{self, Reviews};
use super::user::User;
use crate::Result;
use crate::client::KubeOptions;

#[derive(Clone, Debug)]
pub(super) struct Options {
    pub(super) kubeconfig: String,
    pub(super) open_paths: OpenPaths,
    pub(super) allowed_ttl: Duration,
    pub(super) denied_ttl: Duration,
}

/// Paths that anyone may have: exact, or a prefix followed by `*`. The leading slash is optional.
#[derive(Clone, Debug)]
pub(super) struct OpenPaths(Vec<String>);

impl OpenPaths {
    pub(super) fn parse(patterns: &[String]) -> Result<Self, String> {
        match patterns
            .iter()
            .find(|pattern| pattern.strip_suffix('*').unwrap_or(pattern).contains('*'))
        {
            Some(pattern) => Err(format!("{pattern:?} may have a * only at its end")),
            None => Ok(Self(patterns.iter().map(|pattern| relative(pattern).to_owned()).collect())),
        }
    }

    pub(super) fn contains(&self, path: &str) -> bool {
        let path = relative(path);
        self.0.iter().any(|pattern| {
            pattern.strip_suffix('*').map_or(pattern == path, |start| path.starts_with(start))
        })
    }
}

fn relative(path: &str) -> &str {
    path.strip_prefix('/').unwrap_or(path)
}

pub(super) struct Authorizer {
    options: Options,
    reviews: Option<Reviews>,
    decisions: Cache<bool>,
}

#[derive(Deserialize)]
struct AccessStatus {
    allowed: bool,
}

impl Authorizer {
    pub(super) fn new(options: Options, client: &KubeOptions) -> Result<Self> {
        let delegate =
            delegate::connect("--authorization-kubeconfig", &options.kubeconfig, client)?;
        let reviews = delegate.map(|delegate| {
            let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            Reviews::new(delegate, path, "only --authorization-always-allow-paths are served")
        });
        Ok(Self { options, reviews, decisions: Cache::new() })
    }

    /// An error means that the API server gave no decision.
    pub(super) async fn allows(&self, user: &User, method: &Method, path: &str) -> Result<bool> {
        if user.groups.iter().any(|group| group == "system:masters")
            || self.options.open_paths.contains(path)
        {
            return Ok(true);
        }
        let Some(reviews) = &self.reviews else { return Ok(false) };
        let mut spec = json!(user);
        spec["nonResourceAttributes"] =
            json!({ "path": path, "verb": method.as_str().to_ascii_lowercase() });
        let question = spec.to_string();
        if let Some(allowed) = self.decisions.get(&question) {
            return Ok(allowed);
        }
        let allowed = reviews.ask::<AccessStatus>(spec).await?.is_some_and(|status| status.allowed);
        let ttl = if allowed { self.options.allowed_ttl } else { self.options.denied_ttl };
        self.decisions.put(&question, allowed, ttl);
        Ok(allowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_paths_are_exact_or_prefixes() {
        let open = OpenPaths::parse(&["/metrics".into(), "healthz/*".into()]).unwrap();
        for path in ["/metrics", "/healthz/", "/healthz/ping"] {
            assert!(open.contains(path), "{path}");
        }
        for path in ["/", "/metrics/slis", "//metrics", "/healthz"] {
            assert!(!open.contains(path), "{path}");
        }
        assert!(OpenPaths::parse(&["/*/slis".into()]).unwrap_err().contains("only at its end"));
    }
}
