//! The files in `deploy`, rendered and applied to a real API server.

use sandbox::objects::name;
use sandbox::{Access, ControlPlane, Options, Scratch};

use super::*;
use crate::chart::{helm_at, package};
use crate::provider::Provider;

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn recipe(file: &str) -> Vec<Value> {
    yaml_documents(&std::fs::read_to_string(crate::root().join("deploy").join(file)).unwrap())
        .unwrap()
}

/// Renders the chart as it is released, and applies all of it.
async fn install(cluster: &ControlPlane, provider: &str, values: &Value) -> Release {
    let (scratch, repository) =
        (Scratch::new().unwrap(), format!("registry.example/team/ccm-{provider}"));
    let chart =
        scratch.write("chart.tgz", package::provider(provider, &repository).unwrap()).unwrap();
    let manifest = helm_at(&["template", "ccm"], &chart, values).await.unwrap();
    let release = Release(yaml_documents(&manifest).unwrap());
    for object in &release.0 {
        cluster.apply(object).await.unwrap();
    }
    release
}

/// Applies another program's object, under a definition of its kind that takes any field.
async fn apply_custom(cluster: &ControlPlane, object: &Value) {
    let (group, version) = text(&object["apiVersion"]).split_once('/').unwrap();
    let plural = text(&object["kind"]).to_lowercase() + "s";
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": object["kind"]},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    });
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": object["metadata"]["namespace"]}});
    cluster.apply(&definition).await.unwrap();
    cluster.apply(&namespace).await.unwrap();
    sandbox::until_ok("its kind is discovered", || cluster.apply(object)).await.unwrap();
}

fn mounted_secret(release: &Release) -> &Value {
    &release.pod()["volumes"][0]["projected"]["sources"][0]["secret"]["name"]
}

#[tokio::test]
async fn argo_cd_and_flux_install_this_version() {
    let cluster = ControlPlane::start().await.unwrap();
    let objects = [recipe("argo-cd.yaml"), recipe("flux.yaml")].concat();
    for object in &objects {
        apply_custom(&cluster, object).await;
    }
    let [argo, source, flux] = &objects[..] else { panic!("{objects:?}") };
    let argo = &argo["spec"]["source"];
    assert_eq!([&argo["targetRevision"], &source["spec"]["ref"]["tag"]], [VERSION; 2]);
    assert_eq!(flux["spec"]["chartRef"]["name"], name(source));
    for values in [&argo["helm"]["valuesObject"], &flux["spec"]["values"]] {
        let release = install(&cluster, "cloudstack", values).await;
        assert_eq!(
            release.container()["image"],
            format!("registry.example/team/ccm-cloudstack:{VERSION}")
        );
        assert_eq!(mounted_secret(&release), "cloud-config");
    }
}

#[tokio::test]
async fn cluster_api_gets_a_manifest_that_needs_nothing_else() {
    let cluster = ControlPlane::start().await.unwrap();
    apply_custom(&cluster, &recipe("cluster-api.yaml")[0]).await;
    let config = json!({"cloudConfig": {"content": "[Global]"}});
    let values = merged(recipe("cluster-api-values.yaml").remove(0), config);
    let release = install(&cluster, "cloudstack", &values).await;
    assert_eq!(mounted_secret(&release), name(release.object("Secret")));
    assert_eq!(release.env("KUBERNETES_SERVICE_HOST"), Some("192.0.2.10"));
    // A ClusterResourceSet has no default namespace to put them in.
    let is_placed = |it: &Value| {
        text(&it["kind"]).starts_with("Cluster") || it["metadata"]["namespace"] == "kube-system"
    };
    assert!(release.0.iter().all(is_placed));
}

#[tokio::test]
async fn the_cloudstack_kubernetes_service_finds_a_controller_that_is_not_its_own() {
    let cluster = ControlPlane::start().await.unwrap();
    let release = install(&cluster, "cloudstack", &recipe("cks-values.yaml")[0]).await;
    assert!(name(release.object("Deployment")).contains("cloud-controller-manager"));
    assert!(release.0.iter().all(|object| name(object) != "cloud-controller-manager"));
    assert_eq!(mounted_secret(&release), "cloudstack-secret");
}

#[tokio::test]
async fn an_air_gapped_site_pulls_only_from_its_mirror() {
    let cluster = ControlPlane::start().await.unwrap();
    let release = install(&cluster, "harvester", &recipe("air-gapped-values.yaml")[0]).await;
    for kind in ["Deployment", "DaemonSet"] {
        let pod = &release.object(kind)["spec"]["template"]["spec"];
        assert!(text(&pod["containers"][0]["image"]).starts_with("mirror.example/"), "{kind}");
        assert_eq!(pod["imagePullSecrets"], json!([{"name": "mirror"}]), "{kind}");
    }
}

/// Any difference from the pod that the Go controller's chart installs would restart kube-vip.
#[tokio::test]
async fn ranchers_values_leave_kube_vips_pods_alone() {
    let cluster = ControlPlane::start().await.unwrap();
    let values = json!({
        "cloudConfigPath": "/var/lib/rancher/rke2/etc/config-files/cloud-provider-config",
        "global": {"cattle": {"clusterName": "prod", "systemDefaultRegistry": "mirror.example"}, "clusterCIDR": "10.42.0.0/16"},
        "fullnameOverride": "",
        "serviceAccount": {"name": ""},
        "kube-vip": {"podMonitor": {"enabled": false}, "config": {"address": ""}},
    });
    // The first release stands in for the Go controller's, whose kube-vip has one leader.
    let kubeconfig = format!("--kubeconfig={}", cluster.admin_kubeconfig().display());
    let one_leader = json!({"kube-vip": {"env": {"svc_election": false}}});
    let first = merged(values.clone(), one_leader);
    helm(&["install", "ccm", &kubeconfig], "harvester", &first).await.unwrap();
    helm(&["upgrade", "ccm", &kubeconfig, "--reset-values"], "harvester", &values).await.unwrap();
    let path = "/apis/apps/v1/namespaces/kube-system/deployments/harvester-cloud-provider";
    let release = Release(vec![cluster.get(path).await.unwrap()]);
    assert!(
        release.has_arg("--cluster-name=prod") && !release.has_arg("--kube-vip-election=service")
    );
    assert_eq!(release.pod()["securityContext"]["runAsUser"], 0);

    let mut stored =
        cluster.get("/apis/apps/v1/namespaces/kube-system/daemonsets/kube-vip").await.unwrap();
    assert_eq!(stored["metadata"]["generation"], 1, "the upgrade has changed the DaemonSet");
    let mut template = stored["spec"]["template"].take();
    let keys = |object: &Value| {
        Vec::from_iter(object.as_object().unwrap().keys().map(String::as_str)).join(" ")
    };
    assert_eq!(keys(&template["metadata"]), "labels");
    assert_eq!(
        keys(&template["metadata"]["labels"]),
        "app.kubernetes.io/instance app.kubernetes.io/name"
    );
    let container = template["spec"]["containers"][0].take();
    assert_eq!(
        keys(&template["spec"]),
        "affinity containers dnsPolicy hostNetwork restartPolicy schedulerName securityContext \
         serviceAccount serviceAccountName terminationGracePeriodSeconds tolerations"
    );
    assert_eq!(
        keys(&container),
        "args env image imagePullPolicy name resources securityContext terminationMessagePath terminationMessagePolicy"
    );
    assert_eq!(
        container["image"],
        "mirror.example/rancher/mirrored-kube-vip-kube-vip-iptables:v1.2.3"
    );
    assert_eq!(
        Vec::from_iter(items(&container["env"]).iter().map(|it| text(&it["name"]))).join(" "),
        "cp_enable lb_enable lb_port prometheus_server svc_election svc_enable vip_arp vip_interface \
         vip_leaderelection vip_subnet"
    );
}

#[tokio::test]
async fn gardeners_flags_run_the_image_that_its_values_name() -> anyhow::Result<()> {
    let images = yaml_documents(text(&recipe("gardener-values.yaml")[0]["imageVectorOverwrite"]))?;
    assert_eq!(images[0]["images"][0]["tag"], VERSION);
    let stage =
        Provider::Stackit.stage(&Provider::Stackit.binary(None)?, Options::default()).await?;
    let shoot = stage.cluster.admin_kubeconfig();
    let mut invocation = stage.invocation(Access::Valid).args(&[
        "--use-service-account-credentials",
        "--route-reconciliation-period=30s",
        "--cluster-name=shoot--team--prod",
        "--controllers=*",
    ]);
    let flags = ["kubeconfig", "authentication-kubeconfig", "authorization-kubeconfig"];
    invocation.args.extend(flags.map(|flag| format!("--{flag}={}", shoot.display())));
    let controller = invocation.spawn()?;
    stage.join("w1").await?;
    stage.add_service("web", Value::Null).await?;
    stage.cluster.initialized("w1").await?;
    stage.converged().await?;
    assert_eq!(controller.get("/metrics", None).await?.0, 200);
    Ok(())
}

#[tokio::test]
async fn a_chart_works_when_copied_and_as_a_subchart() {
    let parent = Scratch::new().unwrap();
    let dependency =
        json!({"name": "ccm-harvester", "version": VERSION, "condition": "ccm-harvester.enabled"});
    let chart = json!({"apiVersion": "v2", "name": "site", "version": "1.0.0", "dependencies": [dependency]});
    parent.write("Chart.yaml", chart.to_string()).unwrap();
    let copy = parent.path().join("charts/ccm-harvester");
    std::fs::create_dir_all(parent.path().join("charts")).unwrap();
    let mut cp = std::process::Command::new("cp");
    crate::isolation::output(cp.arg("-RP").arg(crate::chart::folder("harvester")).arg(&copy))
        .unwrap();

    let (action, alone) = (["template", "ccm"], json!({}));
    let original = helm(&action, "harvester", &alone).await.unwrap();
    assert_eq!(helm_at(&action, &copy, &alone).await.unwrap(), original);
    for (enabled, expected) in [(true, yaml_documents(&original).unwrap()), (false, Vec::new())] {
        let values = json!({"ccm-harvester": {"enabled": enabled}});
        let manifest = helm_at(&action, parent.path(), &values).await.unwrap();
        assert_eq!(yaml_documents(&manifest).unwrap(), expected);
    }
}
