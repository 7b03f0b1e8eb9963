//! An address keeps its one owner when objects are copied, restored or made again.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::addresses::OTHER_CLUSTER;
use super::{annotated, populate, ready, tear_down};
use crate::objects::{self, ADDRESS_NAME, KEEP_ADDRESS, items, merged, name, text};
use crate::{Naming, SERVICES, Stage, until};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const FLAGS: &[&str] = &["--leader-elect=false"];

fn keeping(keeps: bool) -> Value {
    annotated(json!({KEEP_ADDRESS: keeps.to_string()}))
}

/// Deletes the Leases that record the cluster's ID.
pub(super) async fn delete_leases(stage: &Stage) -> Result<()> {
    for lease in stage.cluster.list(LEASES).await? {
        if lease["metadata"]["annotations"]["ccm.k8s.rs/cluster"].is_string() {
            stage.cluster.delete(&format!("{LEASES}/{}", name(&lease))).await?;
        }
    }
    Ok(())
}

/// What `cleanup` says of a named address.
async fn listed(stage: &Stage, key: &str, flags: &[&str]) -> Result<Value> {
    let report = stage.command(&[&["cleanup", "-o", "json"], flags].concat()).await?.json()?;
    Ok(items(&report["items"]).iter().find(|it| it["name"] == key).cloned().unwrap_or_default())
}

/// Serves `web` on a kept address, and returns the Service.
async fn serve_kept(stage: &Stage) -> Result<Value> {
    stage.add_service("web", keeping(true)).await?;
    ready(stage, "web").await?;
    stage.planned_nothing().await?;
    stage.cluster.service("web").await
}

/// A kept address comes back although `default/kubernetes` was made again while no controller ran.
/// It needs a cloud that has named addresses.
pub async fn lasting_id(stage: &Stage) -> Result<()> {
    let (cluster, controller) = (&stage.cluster, stage.run(&[])?);
    populate(stage, &["worker"], &[]).await?;
    let (id, web) = (stage.cluster_id().await?, serve_kept(stage).await?);
    cluster.remove_service("web").await?;
    controller.stop().await?;
    cluster.delete(&format!("{SERVICES}/kubernetes")).await?;
    until("the Service is made again", || async { Ok(stage.cluster_id().await? != id) }).await?;

    let kept = listed(stage, "default/web", &[]).await?;
    ensure!(kept["state"] == "kept", "`cleanup` says of the kept address: {kept}");
    let controller = stage.run(&[])?;
    let back = serve_kept(stage).await?;
    ensure!(objects::ingress(&back) == objects::ingress(&web), "the address did not come back");
    cluster.patch_service("web", &keeping(false)).await?;
    tear_down(stage, controller).await
}

/// Creates a Service from a saved one, with all of its annotations, as a backup tool does.
async fn restore(stage: &Stage, saved: &Value, key: &str, has_status: bool) -> Result<()> {
    let (namespace, name) = key.split_once('/').unwrap_or(("default", key));
    let (annotations, labels) = (&saved["metadata"]["annotations"], &saved["metadata"]["labels"]);
    let metadata = json!({"namespace": namespace, "annotations": annotations, "labels": labels});
    stage.add_service(name, json!({"metadata": metadata})).await?;
    if has_status {
        let path = format!("/api/v1/namespaces/{namespace}/services/{name}/status");
        stage.cluster.patch(&path, &json!({"status": saved["status"]})).await?;
    }
    Ok(())
}

/// Waits until a Service is at none of `saved`'s addresses. Where addresses cannot be named they
/// are the hosts' own, and every Service may have the same.
async fn moves_off(stage: &Stage, key: &str, saved: &Value) -> Result<()> {
    if stage.cloud.naming() == Naming::None {
        return ready(stage, key).await.map(drop);
    }
    until(&format!("{key} has an address of its own"), || async {
        let service = stage.cluster.service(key).await?;
        let (own, theirs) = (objects::ingress(&service), objects::ingress(saved));
        let is_apart = !own.is_empty() && own.iter().all(|it| !theirs.contains(it));
        ensure!(is_apart, "it has {}", service["status"]);
        Ok(true)
    })
    .await
}

/// Deletes a Service, and releases the address if it kept one.
async fn discard(stage: &Stage, key: &str) -> Result<()> {
    stage.cluster.remove_service(key).await?;
    if listed(stage, key, &[]).await?["state"] == "kept" {
        stage.command(&["cleanup", "--yes", key]).await?.expect_code(0)?;
    }
    Ok(())
}

/// A Service is copied, restored with its status, and restored while no controller runs. The
/// original is a plain Service, one that keeps its address, and one that has gone and left it kept.
/// Neither a copy nor its deletion touches the original's address.
pub async fn copied_services(stage: &Stage) -> Result<()> {
    let has_names = stage.cloud.naming() != Naming::None;
    // No copy may wait for the delay, unless addresses are the hosts', and so show no owner.
    let flags = &[FLAGS, if has_names { &["--address-change-delay=1h"] } else { &[] }].concat();
    let (cluster, mut controller) = (&stage.cluster, stage.run(flags)?);
    populate(stage, &["worker"], &["plain"]).await?;
    let mut originals = vec![(cluster.service("plain").await?, true)];
    if has_names {
        let web = serve_kept(stage).await?;
        originals.extend([(web.clone(), true), (web, false)]);
    }
    for (saved, is_live) in &originals {
        if !is_live {
            cluster.remove_service(name(saved)).await?;
        }
        // Where addresses are the hosts', a Service of the same name would ask for a port that is taken.
        let namesake = format!("kube-public/{}", if has_names { name(saved) } else { "unseen" });
        let copies = ["kube-public/copy", "kube-public/restored", &namesake];
        restore(stage, saved, copies[0], false).await?;
        restore(stage, saved, copies[1], true).await?;
        for key in &copies[..2] {
            moves_off(stage, key, saved).await?;
        }
        controller.stop().await?;
        restore(stage, saved, copies[2], true).await?;
        let plan = stage.command(&["plan"]).await?.expect_code(2)?.stdout;
        ensure!(!has_names || !plan.contains("no longer shows"), "`plan` expects a delay: {plan}");
        // This one is deleted before it is ever served.
        restore(stage, saved, "kube-public/brief", true).await?;
        let finalizers = json!({"metadata": {"finalizers": saved["metadata"]["finalizers"]}});
        cluster.patch_service("kube-public/brief", &merged(keeping(false), finalizers)).await?;
        let brief = "/api/v1/namespaces/kube-public/services/brief";
        cluster.delete(brief).await?;
        controller = stage.run(flags)?;
        cluster.wait_gone(brief).await?;
        moves_off(stage, copies[2], saved).await?;
        stage.converged().await?;
        for key in copies {
            discard(stage, key).await?;
        }
        if *is_live {
            let now = ready(stage, name(saved)).await?;
            ensure!(objects::ingress(&now) == objects::ingress(saved), "the original has moved");
            stage.converged().await?;
        }
    }
    if let Some((saved, _)) = originals.last().filter(|_| has_names) {
        controller.stop().await?;
        restore(stage, saved, "web", true).await?;
        controller = stage.run(flags)?;
        stage.converged().await?;
        stage.planned_nothing().await?;
        let back = ready(stage, "web").await?;
        ensure!(
            objects::ingress(&back) == objects::ingress(saved),
            "the address did not come back"
        );
        let by_name = annotated(json!({ADDRESS_NAME: "web"}));
        cluster.patch_service("web", &merged(keeping(false), by_name)).await?;
        // The restored status passes the checks above even before the controller has seen it, and a
        // Service that was never served has no say in whether an address is kept.
        until("the address is no longer kept", || async {
            Ok(listed(stage, "default/web", &[]).await?.is_null())
        })
        .await?;
    }
    tear_down(stage, controller).await
}

/// A restore of etcd brings a Service back, with its UID, after its address was handed over. It
/// needs a cloud that has named addresses, and that is not stored in the same etcd.
pub async fn restore_after_hand_over(stage: &Stage) -> Result<()> {
    let (cluster, controller) = (&stage.cluster, stage.run(FLAGS)?);
    populate(stage, &["worker"], &[]).await?;
    let saved = serve_kept(stage).await?;
    let name = listed(stage, "default/web", &[]).await?["clusterName"].clone();
    ensure!(!text(&name).is_empty(), "the mark has no cluster name");
    cluster.back_up()?;
    cluster.remove_service("web").await?;
    controller.stop().await?;
    stage.command(&["hand-over", "default/web", OTHER_CLUSTER]).await?.expect_code(0)?;
    cluster.restore().await?;

    let controller = stage.run(FLAGS)?;
    let address = objects::ingress(&saved)[0];
    let has_let_go = |it: &Value| {
        !objects::ingress(it).contains(&address)
            && it["metadata"]["annotations"]["kube-vip.io/loadbalancerIPs"] != address
    };
    cluster.wait_service("web", "lets go of the address", has_let_go).await?;
    cluster.patch_service("web", &keeping(false)).await?;
    cluster.remove_service("web").await?;
    let as_other = format!("--cluster-id={OTHER_CLUSTER}");
    let theirs = listed(stage, "default/web", &[&as_other]).await?;
    ensure!(theirs["state"] == "kept" && theirs["clusterName"] != name, "theirs is {theirs}");
    stage.command(&["cleanup", "--yes", "default/web", &as_other]).await?.expect_code(0)?;
    tear_down(stage, controller).await
}
