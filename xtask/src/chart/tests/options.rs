//! The shared options, and what each one renders.

use super::*;

#[tokio::test]
async fn options_become_flags() {
    let values = json!({
        "nodes": {"refreshLabels": true, "taintOutOfService": true},
        "loadBalancers": {"class": "example.com/lb", "ignoreClassless": true, "driftCheckPeriod": "1h30m"},
        "metrics": {"plainPort": 9100},
        "logging": {"format": "json", "verbosity": 4},
    });
    let release = Release::of("darvaza", &values).await;
    let flags = "--refresh-node-labels --taint-out-of-service --load-balancer-class=example.com/lb \
        --ignore-classless-services --drift-check-period=1h30m --metrics-address=:9100 --logging-format=json --v=4";
    for flag in flags.split(' ') {
        assert!(release.has_arg(flag), "{flag}");
    }
}

#[tokio::test]
async fn the_member_options_bring_the_right_that_they_need() {
    let off = json!({"drainCordonedNodes": false, "followEndpoints": false});
    let watching = sandbox::objects::merged(off.clone(), json!({"watchEndpoints": true}));
    let default = json!({"defaultAnnotations": {"a/b": "x,\"y\""}});
    for (values, flag, rights) in [
        (json!({"maxMembers": 25}), "--max-members=25", [true, true]),
        (off, "--drain-cordoned-nodes=false", [false, true]),
        (watching, "--follow-endpoints=false", [true, true]),
        (json!({"readinessGate": false}), "--readiness-gate=false", [true, false]),
        (default, r#"--default-annotations="a/b=x,""y""""#, [true, true]),
    ] {
        let release = Release::of("darvaza", &json!({"loadBalancers": values})).await;
        assert!(release.has_arg(flag), "{values}");
        let granted = [("watch", "endpointslices"), ("patch", "pods/status")];
        assert_eq!(
            granted.map(|(verb, resource)| release.grants(verb, resource)),
            rights,
            "{values}"
        );
    }
}

#[tokio::test]
async fn a_controller_that_is_off_loses_its_rights() {
    let off = json!({"enabled": false});
    let release = Release::of("darvaza", &json!({"nodes": off})).await;
    assert!(release.has_arg("--controllers=service-lb-controller"));
    assert!(!release.grants("delete", "nodes") && !release.grants("patch", "nodes/status"));

    let release = Release::of("harvester", &json!({"loadBalancers": off})).await;
    assert!(release.has_arg("--controllers=*,-service-lb-controller"));
    assert!(!release.grants("watch", "services") && !release.grants("patch", "services/status"));
    assert!(release.find("DaemonSet").is_none());
}

#[tokio::test]
async fn values_stay_text() {
    let note = json!({"note": HOSTILE});
    let values = json!({
        "clusterName": HOSTILE,
        "loadBalancers": {"class": HOSTILE},
        "harvester": {"managementNetwork": HOSTILE},
        "extraArgs": [HOSTILE],
        "extraEnv": [{"name": "NOTE", "value": HOSTILE}],
        "podAnnotations": note,
        "podLabels": {"number": "1e3", "app.kubernetes.io/name": "other"},
        "serviceAccount": {"annotations": note},
        "kube-vip": {"enabled": false},
    });
    let release = Release::of("harvester", &values).await;
    assert!(release.find("Evil").is_none());
    for flag in ["cluster-name", "load-balancer-class", "management-network"] {
        // Kubernetes turns `$$` back into `$`.
        assert!(release.has_arg(&format!("--{flag}={}", HOSTILE.replace('$', "$$"))), "{flag}");
    }
    assert!(release.has_arg(HOSTILE));
    assert_eq!(release.env("NOTE"), Some(HOSTILE));
    assert_eq!(release.object("ServiceAccount")["metadata"]["annotations"], note);
    let pod = &release.object("Deployment")["spec"]["template"]["metadata"];
    assert_eq!(pod["annotations"], note);
    assert_eq!(pod["labels"]["number"], "1e3");
    assert_eq!(pod["labels"]["app.kubernetes.io/name"], "harvester-cloud-provider");
}

#[tokio::test]
async fn monitoring_is_optional() {
    let optional =
        ["PodDisruptionBudget", "Service", "ServiceMonitor", "PrometheusRule", "ConfigMap"];
    let bare = Release::of("darvaza", &json!({})).await;
    assert!(optional.iter().all(|kind| bare.find(kind).is_none()));

    let release = Release::of("darvaza", &everything("darvaza")).await;
    assert!(optional.iter().all(|kind| release.find(kind).is_some()));
}

#[tokio::test]
async fn darvaza_shares_no_name_port_or_lease_with_a_clouds_controller() {
    let claims = async |provider| {
        let values = minimal(provider, json!({"kube-vip": {"enabled": true}}));
        let release = Release::of(provider, &values).await;
        assert!(release.has_arg("--kube-vip-election=service"), "{provider}");
        let kube_vip = &release.object("DaemonSet")["spec"]["template"]["spec"]["containers"][0];
        let port = items(&kube_vip["env"]).iter().filter(|it| it["name"] == "prometheus_server");
        let is_claim =
            |arg: &&Value| text(arg).contains("-port=") || text(arg).contains("resource-name");
        let flags = items(&release.container()["args"]).iter().filter(is_claim);
        let names = release.0.iter().map(|it| json!([it["kind"], it["metadata"]["name"]]));
        Vec::from_iter(names.chain(port.chain(flags).cloned()))
    };
    let (mut shared, clouds) = (claims("darvaza").await, claims("harvester").await);
    shared.retain(|claim| clouds.contains(claim));
    assert!(shared.is_empty(), "{shared:?}");
}
