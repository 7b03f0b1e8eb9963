//! How the cloud-config and the credentials get from values to the pod.

use super::*;

/// The Secret and key behind each file of /etc/ccm.
fn mounted(release: &Release) -> Vec<String> {
    let mount = json!([{"name": "config", "mountPath": "/etc/ccm", "readOnly": true}]);
    assert_eq!(release.container()["volumeMounts"], mount, "a subPath would never be updated");
    let sources = items(&release.pod()["volumes"][0]["projected"]["sources"]).iter();
    let describe = |secret: &Value| {
        let item = &secret["items"][0];
        format!("{} = {}/{}", text(&item["path"]), text(&secret["name"]), text(&item["key"]))
    };
    sources.map(|source| describe(&source["secret"])).collect()
}

#[tokio::test]
async fn a_cloud_config_reaches_its_secret_byte_for_byte() {
    let content = format!("\u{feff}{HOSTILE}\r\n");
    for provider in PROVIDERS {
        let given = json!({"cloudConfig": {"secretName": null, "content": content}});
        let release = Release::of(provider, &minimal(provider, given)).await;
        assert_eq!(release.secret("cloud-config"), content);
        let secret = sandbox::objects::name(release.object("Secret"));
        assert_eq!(mounted(&release)[0], format!("cloud-config = {secret}/cloud-config"));
        assert!(release.has_arg("--cloud-config=/etc/ccm/cloud-config"));
    }
}

#[tokio::test]
async fn existing_secrets_are_mounted_and_none_is_made() {
    let values = json!({
        "cloudConfig": {"secretName": "mine", "secretKey": "cloud.yaml"},
        "serviceAccountKey": {"secretName": "key"},
        "remoteWrite": {"endpoint": "https://metrics.example/push", "secretName": "push"},
    });
    let release = Release::of("stackit", &values).await;
    let expected = [
        "cloud-config = mine/cloud.yaml",
        "remote-write-password = push/password",
        "remote-write-user = push/username",
        "sa_key.json = key/sa_key.json",
    ];
    assert_eq!(mounted(&release), expected);
    assert!(release.find("Secret").is_none());
    assert_eq!(
        release.env("STACKIT_REMOTEWRITE_PASSWORD_PATH"),
        Some("/etc/ccm/remote-write-password")
    );
}

#[tokio::test]
async fn ini_values_are_quoted_as_gcfg_reads_them() {
    let key = "a\"b\\c;d#e\n[Evil]";
    let cloudstack = json!({"apiUrl": "https://cloud.example/client/api", "apiKey": "k", "secretKey": key, "sslNoVerify": false});
    let release = Release::of("cloudstack", &json!({"cloudstack": cloudstack})).await;
    let expected = r#"[Global]
api-key = "k"
api-url = "https://cloud.example/client/api"
secret-key = "a\"b\\c;d#e\n[Evil]"
ssl-no-verify = "false"
"#;
    assert_eq!(release.secret("cloud-config"), expected);

    let cattle = json!({"url": "https://cattle.example", "metadataUrl": ""});
    let release = Release::of("rancher", &json!({"cattle": cattle})).await;
    let expected = "[Global]\ncattle-url = \"https://cattle.example\"\nmetadata-url = \"\"\n";
    assert_eq!(release.secret("cloud-config"), expected);
}

#[tokio::test]
async fn stackit_values_stay_text_and_its_secrets_stay_out_of_the_pod() {
    let id = "00000000-0000-4000-8000-000000000001";
    let labels = json!({"team": HOSTILE, "tier": "010"});
    let values = json!({
        "stackit": {"projectId": id, "region": "no", "networkId": id, "extraLabels": labels, "defaultNetwork": "1"},
        "serviceAccountKey": {"content": "the private key"},
        "remoteWrite": {"endpoint": "https://metrics.example/push", "user": "u", "password": "the password"},
    });
    let release = Release::of("stackit", &values).await;
    let expected = json!({
        "global": {"projectId": id, "region": "no"},
        "loadBalancer": {"networkId": id, "extraLabels": labels},
        "instance": {"defaultNetwork": "1"},
    });
    assert_eq!(serde_saphyr::from_str::<Value>(&release.secret("cloud-config")).unwrap(), expected);
    for (file, secret) in
        [("sa_key.json", "the private key"), ("remote-write-password", "the password")]
    {
        assert_eq!(release.secret(file), secret);
        assert!(!release.pod().to_string().contains(secret));
    }
}

#[tokio::test]
async fn darvaza_needs_no_cloud_config() {
    let release = Release::of("darvaza", &json!({})).await;
    assert!(release.pod()["volumes"].is_null());
    assert!(!release.container()["args"].to_string().contains("--cloud-config"));
}

#[tokio::test]
async fn harvester_takes_the_values_of_the_go_chart() {
    let values = json!({
        "global": {"cattle": {"clusterName": "guest", "systemDefaultRegistry": "registry.example", "clusterId": "c-1"}},
        "cloudConfigPath": "/etc/harvester.yaml",
        "replicasCount": 3,
        "extraArgs": ["--node-ip-cidr=192.0.2.0/24"],
        "image": {"repository": "team/ccm", "tag": "v1", "pullPolicy": "Always"},
        "kube-vip": {"env": {"svc_election": true, "vip_interface": "eth0"}},
    });
    let release = Release::of("harvester", &values).await;
    let deployment = release.object("Deployment");
    let selector = json!({"app.kubernetes.io/name": "harvester-cloud-provider", "app.kubernetes.io/instance": "ccm"});
    assert_eq!(deployment["metadata"]["name"], "harvester-cloud-provider");
    assert_eq!(deployment["spec"]["selector"]["matchLabels"], selector);
    assert_eq!(deployment["spec"]["replicas"], 3);
    assert_eq!(release.container()["image"], "registry.example/team/ccm:v1");
    assert!(
        release.has_arg("--cluster-name=guest") && release.has_arg("--node-ip-cidr=192.0.2.0/24")
    );
    assert_eq!(release.pod()["volumes"][0]["hostPath"]["path"], "/etc/harvester.yaml");

    let kube_vip = &release.object("DaemonSet")["spec"]["template"]["spec"]["containers"][0];
    assert!(text(&kube_vip["image"]).starts_with("registry.example/rancher/"));
    for (name, value) in
        [("svc_election", "true"), ("vip_interface", "eth0"), ("svc_enable", "true")]
    {
        assert!(items(&kube_vip["env"]).contains(&json!({"name": name, "value": value})), "{name}");
    }
}

#[tokio::test]
async fn a_host_file_is_read_as_root_unless_a_user_is_named() {
    for (given, user, non_root) in [(json!({}), 0, false), (json!({"runAsUser": 1000}), 1000, true)]
    {
        let release = Release::of("harvester", &json!({"podSecurityContext": given})).await;
        assert_eq!(release.pod()["securityContext"]["runAsUser"], user);
        assert_eq!(release.pod()["securityContext"]["runAsNonRoot"], non_root);
    }
}
