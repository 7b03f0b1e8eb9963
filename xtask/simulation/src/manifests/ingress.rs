//! The files of `deploy/ingress`: each one's Service is served, with no Warning, as its guide says.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use sandbox::objects::{self, ingress, items, merged};
use sandbox::{programs, yaml_documents};
use serde_json::{Value, json};

use super::{NODE, SETTLING, Site, is_ready};
use crate::provider::Provider;

/// What an ingress controller makes of its file.
struct Installation {
    annotations: Value,
    policy: Value,
    ports: Vec<Value>,
    reads_proxy_header: bool,
}

fn read(provider: Provider, file: &str) -> Result<Vec<Value>> {
    let folder = if provider.has_members() { provider.to_string() } else { "kube-vip".to_owned() };
    let path = programs::workspace().join("deploy/ingress").join(folder).join(file);
    yaml_documents(&std::fs::read_to_string(path)?)
}

fn ingress_nginx(provider: Provider) -> Result<Installation> {
    let values = &read(provider, "ingress-nginx-values.yaml")?[0]["controller"];
    let port =
        |name, port| json!({"name": name, "port": port, "targetPort": name, "appProtocol": name});
    Ok(Installation {
        annotations: values["service"]["annotations"].clone(),
        policy: values["service"]["externalTrafficPolicy"].clone(),
        ports: vec![port("http", 80), port("https", 443)],
        reads_proxy_header: values["config"]["use-proxy-protocol"] == "true",
    })
}

fn traefik(provider: Provider) -> Result<Installation> {
    let values = &read(provider, "traefik-values.yaml")?[0];
    let ports = [("web", 80), ("websecure", 443)];
    let trusts =
        |name: &str| !items(&values["ports"][name]["proxyProtocol"]["trustedIPs"]).is_empty();
    Ok(Installation {
        annotations: values["service"]["annotations"].clone(),
        policy: values["service"]["spec"]["externalTrafficPolicy"].clone(),
        ports: ports
            .map(|(name, port)| json!({"name": name, "port": port, "targetPort": name}))
            .into(),
        reads_proxy_header: ports.iter().all(|(name, _)| trusts(name)),
    })
}

fn envoy_gateway(provider: Provider) -> Result<Installation> {
    let objects = read(provider, "envoy-gateway.yaml")?;
    let spec =
        |kind| objects.iter().find(|it| it["kind"] == kind).map_or(&Value::Null, |it| &it["spec"]);
    let service = &spec("EnvoyProxy")["provider"]["kubernetes"]["envoyService"];
    let port = |listener: &Value| json!({"name": listener["name"], "port": listener["port"]});
    Ok(Installation {
        annotations: service["annotations"].clone(),
        policy: service["externalTrafficPolicy"].clone(),
        ports: items(&spec("Gateway")["listeners"]).iter().map(port).collect(),
        reads_proxy_header: spec("ClientTrafficPolicy")["proxyProtocol"].is_object(),
    })
}

/// Does what kube-vip does on the Node that has the pod, with the Lease that the controller made.
async fn announce(site: &Site, name: &str) -> Result<()> {
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/default/leases/kubevip-{name}");
    let held = json!({"spec": {"holderIdentity": NODE, "leaseDurationSeconds": 3600}});
    site.cluster.patch(&path, &held).await?;
    let service = site.cluster.service(name).await?;
    let address = &service["metadata"]["annotations"]["kube-vip.io/loadbalancerIPs"];
    let status = json!({
        "metadata": {"annotations": {"kube-vip.io/vipHost": NODE}},
        "status": {"loadBalancer": {"ingress": [{"ip": address}]}},
    });
    site.cluster
        .patch(&format!("/api/v1/namespaces/default/services/{name}/status"), &status)
        .await?;
    tokio::time::sleep(2 * SETTLING).await;
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn every_ingress_controller_is_served_on_every_provider() -> Result<()> {
    for &provider in Provider::value_variants() {
        let mut site = Site::new(provider).await?;
        // A new release of the chart passes this, and the policy Local needs it.
        let has_kube_vip = !provider.has_members();
        site.flags.extend(has_kube_vip.then(|| "--kube-vip-election=service".to_owned()));
        let _controller = site.start_controller().await?;
        let mut addresses = Vec::new();
        for (name, it) in [
            ("nginx", ingress_nginx(provider)?),
            ("traefik", traefik(provider)?),
            ("envoy", envoy_gateway(provider)?),
        ] {
            let for_dns = json!({"external-dns.kubernetes.io/hostname": "shop.example.com"});
            let manifest = merged(
                objects::service(name),
                json!({
                    "metadata": {"annotations": merged(it.annotations, for_dns)},
                    "spec": {"externalTrafficPolicy": it.policy, "ports": it.ports},
                }),
            );
            site.gate(&["check", "--fail-on=warnings"], &[&manifest], 0).await?;
            site.create(&manifest).await?;
            if has_kube_vip {
                announce(&site, name).await?;
            }
            let (service, mut warnings) =
                (site.cluster.service(name).await?, site.warnings(name).await?);
            // This one was true until the test took the Lease.
            warnings.retain(|it| !it.contains("no Node holds kube-vip's Lease"));
            ensure!(
                is_ready(&service) && warnings.is_empty(),
                "{provider}: {service} {warnings:?}"
            );

            let listeners = site.cloud.listeners();
            ensure!(!provider.has_members() || listeners.len() == it.ports.len(), "{listeners:?}");
            for listener in listeners {
                ensure!(!listener.targets.is_empty(), "{provider}, {name}: {listener:?}");
                ensure!(listener.sends_proxy_header == it.reads_proxy_header, "{provider}, {name}");
            }
            // A pod that took a short cut past the load balancer would send no PROXY header.
            let mode = &service["status"]["loadBalancer"]["ingress"][0]["ipMode"];
            ensure!(!it.reads_proxy_header || mode == "Proxy", "{provider}: {service}");
            // This is what external-dns puts into the record.
            addresses.extend(ingress(&service).into_iter().map(str::to_owned));
            site.cluster.remove_service(name).await?;
        }
        ensure!(
            addresses.len() == 3 && addresses.iter().all(|it| *it == addresses[0]),
            "{addresses:?}"
        );
    }
    Ok(())
}
