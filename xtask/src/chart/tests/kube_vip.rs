//! What the charts with kube-vip decide from the cluster, and what their admission policy rejects.

use anyhow::Result;
use sandbox::scenarios::annotated;
use sandbox::{ControlPlane, SERVICES, objects, until};

use super::*;

const ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";
const NODE: &str = "192.0.2.15";

async fn release(
    cluster: &ControlPlane,
    action: &str,
    provider: &str,
    values: Value,
) -> Result<()> {
    let kubeconfig = format!("--kubeconfig={}", cluster.admin_kubeconfig().display());
    let values = merged(json!({"kube-vip": {"enabled": true}}), values);
    helm(&[action, provider, &kubeconfig], provider, &values).await.map(drop)
}

/// Creates a Service that is served at 192.0.2.10, and that is told this by its annotation.
async fn add_served(cluster: &ControlPlane, name: &str, told: &str) -> Result<()> {
    cluster
        .add_service(&merged(objects::service(name), annotated(json!({ADDRESSES: told}))))
        .await?;
    let ready = json!({
        "type": "LoadBalancerReady", "status": "True", "reason": "Ready", "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    let status =
        json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.10"}]}, "conditions": [ready]});
    cluster.patch(&format!("{SERVICES}/{name}/status"), &json!({"status": status})).await.map(drop)
}

/// The policy's objection to this patch of a served Service, or of a new one. It is empty if there is none.
async fn objection(cluster: &ControlPlane, is_new: bool, patch: Value) -> String {
    let new = merged(objects::service("new"), patch.clone());
    let outcome = match is_new {
        true => cluster.create(&format!("{SERVICES}?dryRun=All"), &new).await,
        false => cluster.patch(&format!("{SERVICES}/web?dryRun=All"), &patch).await,
    };
    outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()
}

/// Each row says whether the Service is new, the patch, and the objection. The first row must differ
/// from the earlier policy, since it shows that the new one is in force.
async fn expect(cluster: &ControlPlane, rows: &[(bool, Value, &str)]) -> Result<()> {
    let holds = async |(is_new, patch, words): &(bool, Value, &str)| {
        let objection = objection(cluster, *is_new, patch.clone()).await;
        (objection.contains(words) && objection.is_empty() == words.is_empty(), objection)
    };
    until("the policy is in force", || async { Ok(holds(&rows[0]).await.0) }).await?;
    for row in rows {
        let (is_right, objection) = holds(row).await;
        assert!(is_right, "{row:?}: {objection}");
    }
    Ok(())
}

#[tokio::test]
async fn the_policy_rejects_what_kube_vip_would_bind_unchecked() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    cluster.add_node(&objects::node("w1")).await?;
    let addresses = json!({"status": {"addresses": [{"type": "InternalIP", "address": NODE}]}});
    cluster.patch("/api/v1/nodes/w1/status", &addresses).await?;
    add_served(&cluster, "web", "192.0.2.10").await?;
    let told = |address: Option<&str>| annotated(json!({ADDRESSES: address}));
    let asks = |address: &str| json!({"spec": {"loadBalancerIP": address}});
    let config = "pools: [{name: a, addresses: [192.0.2.10 - 192.0.3.20, 198.51.100.0/28, 203.0.113.5, 2001:db8::/64]}]";
    let pools = json!({"cloudConfig": {"content": config}});

    release(&cluster, "install", "darvaza", pools.clone()).await?;
    let rows = [
        (false, told(Some("192.0.2.11")), "spec.loadBalancerIP"),
        (false, merged(told(None), asks("192.0.2.11")), "spec.loadBalancerIP"),
        (false, told(None), ""),
        (false, asks("192.0.2.11"), ""),
        (true, told(Some(NODE)), ""),
    ];
    expect(&cluster, &rows).await?;

    let one_leader = json!({"kube-vip": {"env": {"svc_election": false}}});
    release(&cluster, "upgrade", "darvaza", merged(pools, one_leader)).await?;
    let other_class = json!({"spec": {"loadBalancerClass": "example.com/other"}});
    let mut rows = vec![
        (true, asks(NODE), "Node w1"),
        (false, told(Some("192.0.2.11")), ""),
        (false, told(Some("192.0.2.9")), "no pool"),
        (true, told(Some("192.0.2.11, 2001:DB8::1")), ""),
        (true, told(Some("192.0.2.11,2001:db9::1")), "no pool"),
        (true, merged(asks(NODE), other_class), ""),
        (true, merged(asks("10.0.0.1"), annotated(json!({objects::ADDRESS_NAME: "kept"}))), ""),
        (true, json!({}), ""),
    ];
    let inside = ["192.0.2.200", "192.0.3.20", "198.51.100.7", "203.0.113.5", "0.0.0.0"];
    rows.extend(inside.map(|it| (true, asks(it), "")));
    let outside = ["192.0.3.21", "198.51.100.16", "203.0.113.6", "example.com"];
    rows.extend(outside.map(|it| (true, asks(it), "no pool")));
    expect(&cluster, &rows).await?;

    release(&cluster, "upgrade", "darvaza", json!({"kube-vip": {"admissionPolicy": false}}))
        .await?;
    expect(&cluster, &[(true, asks(NODE), "")]).await?;

    // A Service that uses DHCP keeps one leader even for a new release, so a Node's address is rejected.
    add_served(&cluster, "leased", "0.0.0.0").await?;
    release(&cluster, "install", "harvester", json!({})).await?;
    let rows = [(true, asks(NODE), "Node w1"), (false, told(Some("192.0.2.11")), "as it is")];
    expect(&cluster, &rows).await
}

/// RKE2's older charts have this setting among their defaults, which an upgrade does not carry over.
#[tokio::test]
async fn an_upgrade_keeps_the_nodes_other_ports_closed_on_an_address() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let setting_after = async |action, env: Value| {
        release(&cluster, action, "harvester", json!({"kube-vip": {"env": env}})).await?;
        let set = cluster.get("/apis/apps/v1/namespaces/kube-system/daemonsets/kube-vip").await?;
        let mut env = items(&set["spec"]["template"]["spec"]["containers"][0]["env"]).iter();
        let entry = env.find(|it| it["name"] == "enable_service_security");
        anyhow::Ok(entry.map(|it| it["value"].clone()).unwrap_or_default())
    };
    assert_eq!(setting_after("install", json!({"enable_service_security": "true"})).await?, "true");
    assert_eq!(setting_after("upgrade", json!({})).await?, "true");
    assert_eq!(setting_after("upgrade", json!({"enable_service_security": false})).await?, "false");
    assert_eq!(setting_after("upgrade", json!({})).await?, Value::Null);
    Ok(())
}
