//! The charts, as the real `helm` renders them.

mod config;
mod kube_vip;
mod options;
mod recipes;
mod start_up;

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sandbox::objects::{items, merged, text};
use sandbox::yaml_documents;
use serde_json::{Value, json};

use super::helm;

const PROVIDERS: [&str; 5] = ["cloudstack", "darvaza", "harvester", "rancher", "stackit"];

/// Breaks out of YAML, INI, a template, a shell or Kubernetes' own expansion, if any can be broken.
const HOSTILE: &str = "a\"b' \\n\\ #c;d: {{ .Release.Name }} $(HOME) <no value> é\n---\nkind: Evil";

/// The least that a chart installs with, changed by a merge patch.
fn minimal(provider: &str, patch: Value) -> Value {
    merged(super::minimal_values(provider).unwrap(), patch)
}

/// Every optional object turned on.
fn everything(provider: &str) -> Value {
    let on = json!({"enabled": true});
    let metrics = json!({"serviceMonitor": on, "alerts": on, "dashboard": on, "plainPort": 9100});
    let mut values = minimal(provider, json!({"metrics": metrics, "podDisruptionBudget": on}));
    values.as_object_mut().unwrap().remove("kube-vip");
    values
}

/// What a chart rendered.
struct Release(Vec<Value>);

impl Release {
    async fn of(provider: &str, values: &Value) -> Self {
        let manifest = helm(&["template", "ccm"], provider, values).await.unwrap();
        Self(yaml_documents(&manifest).unwrap())
    }

    fn find(&self, kind: &str) -> Option<&Value> {
        self.0.iter().find(|object| object["kind"] == kind)
    }

    fn object(&self, kind: &str) -> &Value {
        self.find(kind).with_context(|| format!("no {kind}")).unwrap()
    }

    fn pod(&self) -> &Value {
        &self.object("Deployment")["spec"]["template"]["spec"]
    }

    fn container(&self) -> &Value {
        &self.pod()["containers"][0]
    }

    fn has_arg(&self, arg: &str) -> bool {
        items(&self.container()["args"]).iter().any(|given| given == arg)
    }

    fn env(&self, name: &str) -> Option<&str> {
        let mut all = items(&self.container()["env"]).iter();
        all.find(|entry| entry["name"] == name).map(|entry| text(&entry["value"]))
    }

    fn secret(&self, key: &str) -> String {
        let encoded = text(&self.object("Secret")["data"][key]);
        String::from_utf8(STANDARD.decode(encoded).unwrap()).unwrap()
    }

    fn grants(&self, verb: &str, resource: &str) -> bool {
        let mut rules = self.0.iter().flat_map(|object| items(&object["rules"]));
        rules.any(|rule| {
            items(&rule["verbs"]).contains(&json!(verb))
                && items(&rule["resources"]).contains(&json!(resource))
        })
    }
}

#[tokio::test]
async fn every_chart_passes_strict_lint_bare_and_with_every_option() {
    for provider in PROVIDERS {
        for values in [json!({}), everything(provider)] {
            helm(&["lint", "--strict"], provider, &values).await.unwrap();
        }
    }
}

#[test]
fn every_chart_has_the_version_of_the_code() {
    for provider in PROVIDERS {
        let chart = super::package::metadata(provider).unwrap();
        for version in
            [&chart["version"], &chart["appVersion"], &chart["dependencies"][0]["version"]]
        {
            assert_eq!(version, env!("CARGO_PKG_VERSION"), "{provider}");
        }
    }
}

#[tokio::test]
async fn a_wrong_or_missing_value_is_named() {
    let no_secret = json!({"secretName": null});
    let keyless =
        json!({"cloudConfig": no_secret, "cloudstack": {"apiUrl": "https://cloud.example"}});
    let cases = [
        ("darvaza", json!({"replicaCuont": 2}), "replicaCuont"),
        (
            "darvaza",
            json!({"darvaza": {"pools": [{"name": "a", "adresses": ["192.0.2.1"]}]}}),
            "adresses",
        ),
        (
            "darvaza",
            json!({"darvaza": {"machines": [{"name": "a", "internalIP": "192.0.2.1"}]}}),
            "internalIP",
        ),
        ("darvaza", json!({"darvaza": {"pool": []}}), "'pool'"),
        ("darvaza", json!({"replicaCount": "two"}), "replicaCount"),
        ("darvaza", json!({"image": {"tag": 1.10}}), "tag"),
        ("darvaza", json!({"image": {"repository": "team/ccm:v1"}}), "repository"),
        ("darvaza", json!({"apiServer": {"host": "https://10.0.0.1"}}), "host"),
        ("darvaza", json!({"apiServer": {"host": "10.0.0.1:6443"}}), "host"),
        ("darvaza", json!({"loadBalancers": {"driftCheckPeriod": "1d"}}), "driftCheckPeriod"),
        ("darvaza", json!({"loadBalancers": {"ignoreClassless": true}}), "set loadBalancers.class"),
        (
            "darvaza",
            json!({"metrics": {"alerts": {"enabled": true}}}),
            "metrics.serviceMonitor.enabled",
        ),
        ("darvaza", json!({"metrics": {"plainPort": 10268}}), "securePort"),
        (
            "harvester",
            json!({"kube-vip": {"enabled": true, "image": {"tag": "v0.8.7"}}}),
            "cannot bind",
        ),
        (
            "harvester",
            json!({"kube-vip": {"enabled": true, "image": {"tag": "v1.0.4"}}}),
            "svc_election=false",
        ),
        (
            "darvaza",
            json!({"nodes": {"enabled": false}, "loadBalancers": {"enabled": false}}),
            "nothing to do",
        ),
        ("cloudstack", json!({"cloudConfig": no_secret}), "set cloudstack.apiUrl"),
        ("cloudstack", keyless, "secretKey"),
        ("cloudstack", json!({"cloudConfig": {"content": "[Global]"}}), "more than once"),
        (
            "rancher",
            json!({"cattle": {"url": "https://cattle.example", "accessKey": "a"}}),
            "go together",
        ),
        ("stackit", json!({"serviceAccountKey": no_secret}), "serviceAccountKey.content"),
        (
            "stackit",
            json!({"remoteWrite": {"endpoint": "https://metrics.example"}}),
            "remoteWrite needs",
        ),
        (
            "harvester",
            json!({"cloudConfig": {"secretName": "", "hostPath": ""}, "cloudConfigPath": ""}),
            "no cloud-config",
        ),
    ];
    for (provider, patch, named) in cases {
        let outcome = helm(&["template", "ccm"], provider, &minimal(provider, patch.clone())).await;
        let error = outcome.expect_err(&patch.to_string()).to_string();
        assert!(error.contains(named), "{patch}: {error}");
    }
}
