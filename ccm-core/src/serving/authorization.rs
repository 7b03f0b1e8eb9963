//! Whether a caller may have a path: by its group, by the list of open paths, or on the API server's word.

use std::time::Duration;

use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::delegate::{self, Reviews};
use super::user::User;
use crate::client::KubeOptions;
use crate::{Flags, Result};

pub(super) struct Authorizer {
    open_paths: Vec<String>,
    reviews: Option<Reviews<AccessStatus>>,
    allowed_ttl: Duration,
    denied_ttl: Duration,
}

#[derive(Clone, Deserialize)]
struct AccessStatus {
    allowed: bool,
}

impl Authorizer {
    pub(super) fn new(flags: &Flags, client: &KubeOptions) -> Result<Self> {
        let reviews = delegate::connect(flags, "authorization-kubeconfig", client)?.map(|kube| {
            let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            Reviews::new(kube, path, "only --authorization-always-allow-paths are served")
        });
        Ok(Self {
            open_paths: flags.list("authorization-always-allow-paths").to_vec(),
            reviews,
            allowed_ttl: flags.duration("authorization-webhook-cache-authorized-ttl"),
            denied_ttl: flags.duration("authorization-webhook-cache-unauthorized-ttl"),
        })
    }

    /// An error means that the API server gave no decision.
    pub(super) async fn allows(&self, user: &User, method: &Method, path: &str) -> Result<bool> {
        let is_open = self.open_paths.iter().any(|pattern| matches(pattern, path));
        if is_open || user.groups.iter().any(|group| group == "system:masters") {
            return Ok(true);
        }
        let Some(reviews) = &self.reviews else { return Ok(false) };
        let mut spec = json!(user);
        spec["nonResourceAttributes"] =
            json!({ "path": path, "verb": method.as_str().to_ascii_lowercase() });
        let allows = |status: &Option<AccessStatus>| status.as_ref().is_some_and(|it| it.allowed);
        let ttl = |status: &_| if allows(status) { self.allowed_ttl } else { self.denied_ttl };
        Ok(allows(&reviews.ask(spec, ttl).await?))
    }
}

/// A pattern is a path, or a prefix followed by `*`. The leading slash is optional.
fn matches(pattern: &str, path: &str) -> bool {
    let [pattern, path] = [pattern, path].map(|it| it.strip_prefix('/').unwrap_or(it));
    pattern.strip_suffix('*').map_or(pattern == path, |start| path.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_paths_are_exact_or_prefixes() {
        let is_open = |path| ["/metrics", "healthz/*"].iter().any(|it| matches(it, path));
        for path in ["/metrics", "/healthz/", "/healthz/ping"] {
            assert!(is_open(path), "{path}");
        }
        for path in ["/", "/metrics/slis", "//metrics", "/healthz"] {
            assert!(!is_open(path), "{path}");
        }
    }
}
