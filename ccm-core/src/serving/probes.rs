//! `/healthz`, `/livez` and `/readyz` in Kubernetes' format, and the record of their results on `/metrics/slis`.

use std::fmt::Write;

use http::StatusCode;

use crate::{Metric, Metrics};

const LATEST: Metric = Metric::gauge(
    "kubernetes_healthcheck",
    &["name", "type"],
    "Whether a health check passed when last run",
);
const TOTALS: Metric = Metric::counter(
    "kubernetes_healthchecks_total",
    &["name", "status", "type"],
    "Runs of a health check, by result",
);

/// A check's name, and why it fails if it does.
pub(super) type Check = (String, Result<(), String>);

#[derive(Default)]
pub(super) struct Probes {
    pub slis: Metrics,
}

impl Probes {
    /// Answers `/<probe>`, with its `verbose` and `exclude` parameters.
    pub(super) fn all(&self, probe: &str, checks: Vec<Check>, query: &str) -> (StatusCode, String) {
        let parameters = || form_urlencoded::parse(query.as_bytes());
        let excluded = |check: &str| {
            parameters().any(|(key, names)| {
                key == "exclude" && names.split(',').any(|name| name.trim() == check)
            })
        };
        let (mut report, mut healthy) = (String::new(), true);
        for (name, result) in with_ping(checks) {
            if excluded(&name) {
                let _ = writeln!(report, "[+]{name} excluded: ok");
                continue;
            }
            self.record(probe, &name, result.is_ok());
            healthy &= result.is_ok();
            let _ = match result {
                Ok(()) => writeln!(report, "[+]{name} ok"),
                Err(reason) => writeln!(report, "[-]{name} failed: {reason}"),
            };
        }
        if !healthy {
            (StatusCode::INTERNAL_SERVER_ERROR, format!("{report}{probe} check failed\n"))
        } else if parameters().any(|(key, _)| key == "verbose") {
            (StatusCode::OK, format!("{report}{probe} check passed\n"))
        } else {
            (StatusCode::OK, "ok".into())
        }
    }

    /// Answers `/<probe>/<name>`, if there is such a check.
    pub(super) fn one(
        &self,
        probe: &str,
        checks: Vec<Check>,
        name: &str,
    ) -> Option<(StatusCode, String)> {
        let (_, result) = with_ping(checks).find(|(check, _)| check == name)?;
        self.record(probe, name, result.is_ok());
        Some(match result {
            Ok(()) => (StatusCode::OK, "ok".into()),
            Err(reason) => {
                (StatusCode::INTERNAL_SERVER_ERROR, format!("{name} failed: {reason}\n"))
            }
        })
    }

    fn record(&self, probe: &str, name: &str, passed: bool) {
        self.slis.set(&LATEST, &[name, probe], u8::from(passed).into());
        self.slis.increment(&TOTALS, &[name, if passed { "success" } else { "error" }, probe]);
    }
}

fn with_ping(checks: Vec<Check>) -> impl Iterator<Item = Check> {
    [("ping".to_owned(), Ok(()))].into_iter().chain(checks)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checks() -> Vec<Check> {
        vec![("leaderElection".into(), Ok(())), ("route".into(), Err("stuck".into()))]
    }

    #[test]
    fn a_failure_lists_every_check_and_is_recorded() {
        let probes = Probes::default();
        let (status, text) = probes.all("healthz", checks(), "");
        assert_eq!(status, 500);
        assert_eq!(
            text,
            "[+]ping ok\n[+]leaderElection ok\n[-]route failed: stuck\nhealthz check failed\n"
        );
        let slis = probes.slis.render();
        for line in [
            r#"kubernetes_healthcheck{name="route",type="healthz"} 0"#,
            r#"kubernetes_healthcheck{name="ping",type="healthz"} 1"#,
            r#"kubernetes_healthchecks_total{name="route",status="error",type="healthz"} 1"#,
        ] {
            assert!(slis.contains(line), "{slis}");
        }
    }

    #[test]
    fn an_excluded_check_cannot_fail_the_probe() {
        let probes = Probes::default();
        assert_eq!(
            probes.all("livez", checks(), "exclude=ping&exclude=route"),
            (StatusCode::OK, "ok".into())
        );
        let (_, text) = probes.all("livez", checks(), "verbose&exclude=other%2Croute");
        assert_eq!(
            text,
            "[+]ping ok\n[+]leaderElection ok\n[+]route excluded: ok\nlivez check passed\n"
        );
    }

    #[test]
    fn one_check_can_be_asked_by_name() {
        let probes = Probes::default();
        let status =
            |name| probes.one("healthz", checks(), name).map(|(status, _)| status.as_u16());
        assert_eq!(
            [status("leaderElection"), status("route"), status("other")],
            [Some(200), Some(500), None]
        );
        assert!(
            !probes.slis.render().contains("other"),
            "a caller must not be able to add label values"
        );
    }
}
