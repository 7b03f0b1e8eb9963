//! What an operator sees and does: the use of pools, the wait for kube-vip, `import` and hand-overs.

use anyhow::Result;
use sandbox::objects::{condition, ingress, merged, text};
use sandbox::scenarios::annotated;
use sandbox::{SERVICES, until_ok};
use sandbox_darvaza::KUBE_VIP_ADDRESSES;
use serde_json::{Value, json};

use crate::{configure, stage};

fn says(words: &str) -> impl Fn(&Value) -> bool {
    move |service| text(&condition(service, "LoadBalancerReady")["message"]).contains(words)
}

#[tokio::test]
async fn the_condition_waits_for_kube_vip_and_a_service_outlives_no_pool() -> Result<()> {
    let stage = stage().await?;
    let cluster = &stage.cluster;
    configure(&stage, "pools: [{name: lan, addresses: [192.0.2.1-192.0.2.4]}]")?;
    let controller = stage.run(&["--wait-for-kube-vip"])?;
    stage.add_service("web", Value::Null).await?;
    let waiting = cluster.wait_service("web", "waits", says("Waiting for kube-vip")).await?;
    assert!(
        ingress(&waiting).is_empty()
            && waiting["metadata"]["annotations"][KUBE_VIP_ADDRESSES] == "192.0.2.1"
    );
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
    cluster
        .patch(
            &format!("{SERVICES}/web/status"),
            &merged(annotated(json!({"kube-vip.io/vipHost": "w1"})), status),
        )
        .await?;
    cluster.wait_service("web", "names its Node", says("192.0.2.1; Node w1 announces it")).await?;

    controller.metric_reaches("ccm_pool_addresses_used", r#"pool="lan""#, 1).await?;
    assert_eq!(controller.metric("ccm_pool_addresses", r#"pool="lan""#).await?, 4.0);
    let report = stage.command(&["check"]).await?.expect_code(0)?.stdout;
    assert!(report.contains(r#""lan" uses 1 of 4 IPv4 addresses"#), "{report}");

    configure(&stage, "")?;
    controller.metric_reaches("ccm_config_reloads_total", r#"result="applied""#, 1).await?;
    cluster.remove_service("web").await?;
    controller.stop().await
}

#[tokio::test]
async fn a_kept_address_goes_to_another_cluster_by_its_number() -> Result<()> {
    let (old, new) = tokio::try_join!(stage(), stage())?;
    let _controllers = (old.run(&[])?, new.run(&[])?);
    let keep = || annotated(json!({"ccm.k8s.rs/keep-address": "true"}));
    old.add_service("web", merged(keep(), json!({"spec": {"loadBalancerIP": "198.18.7.7"}})))
        .await?;
    let address = old.cluster.served("web").await?;
    old.cluster.remove_service("web").await?;
    new.add_service("web", merged(keep(), json!({"spec": {"loadBalancerIP": address}}))).await?;
    assert_eq!(new.cluster.served("web").await?, address);
    old.command(&["cleanup", "--yes", "default/web"]).await?.expect_code(0)?;
    new.cluster.remove_service("web").await?;
    assert_eq!((old.holds(&address).await?, new.holds(&address).await?), (false, true));
    Ok(())
}

#[tokio::test]
async fn hand_over_between_clusters_takes_each_ones_own_credentials() -> Result<()> {
    let (old, new) = tokio::try_join!(stage(), stage())?;
    configure(&new, "pools: [{name: lan, addresses: [192.0.2.1-192.0.2.4]}]")?;
    let _controllers = (old.run(&[])?, new.run(&[])?);
    let keep = || annotated(json!({"ccm.k8s.rs/keep-address": "true"}));
    old.add_service("web", keep()).await?;
    new.add_service("other", Value::Null).await?;
    let (address, used) = (old.cluster.served("web").await?, new.cluster.served("other").await?);
    old.cluster.remove_service("web").await?;

    let advice = old.command(&["hand-over", "default/web", &new.cluster_id().await?]).await?;
    let advice = advice.expect_code(1)?.stderr;
    assert!(advice.contains(&format!("`hand-over {address} default/web`")), "{advice}");
    let refusal = new.command(&["hand-over", &used, "default/web"]).await?.expect_code(1)?.stderr;
    assert!(refusal.contains("in use by Service default/other"), "{refusal}");
    for _ in 0..2 {
        new.command(&["hand-over", &address, "default/web"]).await?.expect_code(0)?;
    }
    new.add_service("web", keep()).await?;
    assert_eq!(new.cluster.served("web").await?, address);
    let listed = new.command(&["clusters"]).await?.expect_code(0)?.stdout;
    assert!(listed.contains(&format!("address {address}, named default/web")), "{listed}");
    Ok(())
}

#[tokio::test]
async fn import_reads_kube_vips_pools_and_names_what_it_leaves() -> Result<()> {
    let stage = stage().await?;
    let import =
        ["import", &format!("--kubeconfig={}", stage.cluster.admin_kubeconfig().display())];
    assert!(stage.command(&import).await?.expect_code(1)?.stderr.contains("no IPAddressPool"));
    let data = json!({"range-global": "192.0.2.10-192.0.2.20", "range-shop": "10.0.0.250-10.0.1.2,10.0.2.7-10.0.2.7", "interface-shop": "eth1\nx: y"});
    let map = json!({"metadata": {"name": "kubevip"}, "data": data});
    until_ok("it is created", || {
        stage.cluster.create("/api/v1/namespaces/kube-system/configmaps", &map)
    })
    .await?;
    let config = stage.command(&import).await?.expect_code(0)?.stdout;
    assert!(config.starts_with("# Not carried over: key interface-shop"), "{config}");
    configure(&stage, &config)?;
    let report = stage.command(&["check"]).await?.expect_code(0)?.stdout;
    assert!(
        report.contains(r#""global" uses 0 of 11 IPv4 addresses; "shop" uses 0 of 8"#),
        "{report}"
    );

    let (cluster, maps) = (&stage.cluster, "/api/v1/namespaces/kube-public/configmaps");
    cluster.delete("/api/v1/namespaces/kube-system/configmaps/kubevip").await?;
    let node = stage.join("worker").await?.address;
    let status = json!({"status": {"addresses": [{"type": "InternalIP", "address": node}]}});
    cluster.patch("/api/v1/nodes/worker/status", &status).await?;
    let range = "192.0.2.10-192.0.2.20";
    for (data, code, words) in [
        (
            json!({"cidr-global": "198.19.0.220/29", "skip-end-ips-in-cidr": "true"}),
            0,
            r#"["198.19.0.216/29"]"#,
        ),
        (json!({"range-blog": range, "range-shop": range}), 0, r#"namespaces: ["blog","shop"]"#),
        (json!({"range-global": range, "range-shop": "192.0.2.15-192.0.2.30"}), 1, "overlaps"),
        (json!({"cidr-global": format!("{node}/32")}), 1, "a Node's address is never handed out"),
        (json!({"cidr-global": format!("{node}/28")}), 0, "a Node's address is never handed out"),
    ] {
        cluster.create(maps, &json!({"metadata": {"name": "kubevip"}, "data": data})).await?;
        let said = stage.command(&import).await?.expect_code(code)?.text();
        assert!(said.contains(words), "{data}: {said}");
        cluster.delete(&format!("{maps}/kubevip")).await?;
    }
    Ok(())
}
