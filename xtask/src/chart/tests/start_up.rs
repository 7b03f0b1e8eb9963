//! A chart has to start on a cluster that has no pod network and whose Nodes are all tainted.

use super::*;

#[tokio::test]
async fn every_chart_follows_the_start_up_rules() {
    for provider in PROVIDERS {
        let api_server = json!({"apiServer": {"host": "192.0.2.1", "port": 8443}});
        let release = Release::of(provider, &merged(everything(provider), api_server)).await;
        needs_no_pod_network_or_cluster_dns(&release);
        tolerates_every_taint_but_leaves_a_dead_node(&release);
        prefers_the_control_plane_by_a_label_that_it_does_not_set(&release);
        reaches_the_api_server_without_a_service_proxy(&release);
        needs_no_node_address(&release);
        elects_among_replicas_on_separate_hosts(&release);
        updates_without_a_surge_pod(&release);
        needs_nothing_that_waits_for_the_taint(&release);
        has_the_rights_of_every_controller(&release);
        is_locked_down(&release);
    }
}

fn needs_no_pod_network_or_cluster_dns(release: &Release) {
    assert_eq!(release.pod()["hostNetwork"], true);
    assert_eq!(release.pod()["dnsPolicy"], "Default");
}

fn tolerates_every_taint_but_leaves_a_dead_node(release: &Release) {
    let [first, rest] = items(&release.pod()["tolerations"]) else { panic!("{}", release.pod()) };
    assert_eq!(first["key"], "node.kubernetes.io/unreachable");
    assert_eq!(first["effect"], "NoExecute");
    assert!(first["tolerationSeconds"].is_u64());
    assert_eq!(*rest, json!({"operator": "Exists"}));
}

fn prefers_the_control_plane_by_a_label_that_it_does_not_set(release: &Release) {
    let affinity = &release.pod()["affinity"]["nodeAffinity"];
    let term = &affinity["preferredDuringSchedulingIgnoredDuringExecution"][0]["preference"];
    let role = json!({"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"});
    assert_eq!(term["matchExpressions"], json!([role]));
    assert!(!release.pod().to_string().contains("topology.kubernetes.io"));
}

fn reaches_the_api_server_without_a_service_proxy(release: &Release) {
    assert_eq!(release.env("KUBERNETES_SERVICE_HOST"), Some("192.0.2.1"));
    assert_eq!(release.env("KUBERNETES_SERVICE_PORT"), Some("8443"));
}

fn needs_no_node_address(release: &Release) {
    assert!(!release.pod().to_string().contains("status."));
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        assert_eq!(release.container()[probe]["httpGet"]["host"], "127.0.0.1");
    }
}

fn elects_among_replicas_on_separate_hosts(release: &Release) {
    let deployment = &release.object("Deployment")["spec"];
    assert_eq!(deployment["replicas"], 2);
    assert!(release.has_arg("--leader-elect=true"));
    let apart = &release.pod()["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        [0];
    assert_eq!(apart["topologyKey"], "kubernetes.io/hostname");
    assert_eq!(apart["labelSelector"], deployment["selector"]);
}

fn updates_without_a_surge_pod(release: &Release) {
    let update = &release.object("Deployment")["spec"]["strategy"]["rollingUpdate"];
    assert_eq!(*update, json!({"maxSurge": 0, "maxUnavailable": 1}));
}

fn needs_nothing_that_waits_for_the_taint(release: &Release) {
    assert_eq!(release.pod()["priorityClassName"], "system-cluster-critical");
    for object in &release.0 {
        let waits = ["Webhook", "Claim", "Job", "Certificate", "Issuer"];
        assert!(!waits.iter().any(|kind| text(&object["kind"]).contains(kind)), "{object}");
        assert!(object["metadata"]["annotations"]["helm.sh/hook"].is_null(), "{object}");
    }
}

fn has_the_rights_of_every_controller(release: &Release) {
    let needed = [
        ("nodes", "get list watch patch delete"),
        ("nodes/status", "patch"),
        ("services", "list watch"),
        ("services/status", "patch"),
        ("events", "create patch"),
        ("leases", "get create update"),
    ];
    for (resource, verbs) in needed {
        assert!(verbs.split(' ').all(|verb| release.grants(verb, resource)), "{resource}");
        assert!(!release.grants("*", resource));
    }
    assert!(!release.grants("get", "secrets") && !release.grants("list", "secrets"));
}

fn is_locked_down(release: &Release) {
    assert_eq!(release.pod()["securityContext"]["runAsNonRoot"], true);
    assert_eq!(release.pod()["securityContext"]["seccompProfile"]["type"], "RuntimeDefault");
    let locked = json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
    assert_eq!(release.container()["securityContext"], locked);
}

#[tokio::test]
async fn a_real_api_server_takes_every_chart_and_replicas_follow_the_hosts() {
    let cluster = sandbox::ControlPlane::start().await.unwrap();
    let kubeconfig = format!("--kubeconfig={}", cluster.admin_kubeconfig().display());
    let deploy = async |provider: &str| {
        let action = ["upgrade", "--install", provider, &kubeconfig];
        let mut values = everything(provider);
        // The other kinds need the Prometheus Operator's CRDs.
        values["metrics"] = json!({});
        helm(&action, provider, &values).await.unwrap();
        let ours = format!(
            "/apis/apps/v1/deployments?labelSelector=app.kubernetes.io/instance%3D{provider}"
        );
        let spec = cluster.list(&ours).await.unwrap()[0]["spec"].take();
        json!([spec["replicas"], spec["strategy"]["rollingUpdate"]["maxUnavailable"]])
    };
    let windows = json!({"metadata": {"labels": {"kubernetes.io/os": "windows"}}});
    cluster.add_node(&merged(sandbox::objects::node("unfit"), windows)).await.unwrap();
    cluster.add_node(&sandbox::objects::node("first")).await.unwrap();
    for provider in PROVIDERS {
        assert_eq!(deploy(provider).await, json!([1, 1]), "{provider}");
    }
    cluster.add_node(&sandbox::objects::node("second")).await.unwrap();
    assert_eq!(deploy("darvaza").await, json!([2, 1]));
}
