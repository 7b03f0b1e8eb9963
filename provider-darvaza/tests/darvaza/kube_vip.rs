//! What the controller does for a kube-vip that elects a Node for each Service.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use sandbox::objects::{
    ADDRESS_NAME, Endpoint, condition, endpoint_slice, merged, name, text, uid,
};
use sandbox::scenarios::annotated;
use sandbox::{ControlPlane, SERVICES, Simulator};
use sandbox_darvaza::KubeVip;
use serde_json::{Value, json};

use crate::{configure, stage};

const ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";
const IGNORE: &str = "kube-vip.io/ignore";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
const RIGHTS: &str = "
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: election}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: election}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: election}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: 'system:serviceaccounts'}]
";

struct Site<'a> {
    cluster: &'a ControlPlane,
    kube_vip: KubeVip,
}

impl Site<'_> {
    async fn slice(&self, name: &str, nodes: &[&str]) -> Result<Value> {
        let pod = |node: &&str| Endpoint {
            address: "10.244.0.9".into(),
            node: node.to_string(),
            is_terminating: false,
        };
        let pods = Vec::from_iter(nodes.iter().map(pod));
        Ok(endpoint_slice(&self.cluster.service(name).await?, &pods))
    }

    async fn place(&self, name: &str, nodes: &[&str]) -> Result<()> {
        self.cluster.apply(&self.slice(name, nodes).await?).await.map(drop)
    }

    /// Lets kube-vip act until the Node holds the Service's Lease, and the controller has seen that.
    async fn until_holder_is_noted(&mut self, name: &str, node: &str) -> Result<()> {
        self.until(name, &format!("Node {node} announces"), |_| true).await?;
        for _ in 0..300 {
            self.kube_vip.step(self.cluster).await?;
            let service = self.cluster.service(name).await?;
            let noted = text(&service["metadata"]["annotations"]["ccm.k8s.rs/lease-handovers"]);
            let is_noted = |it: &Value| {
                it["spec"]["holderIdentity"] == node
                    && noted == format!("{}={}", uid(it), it["spec"]["leaseTransitions"])
            };
            if self.cluster.list(LEASES).await?.iter().any(is_noted) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        bail!("the holder of {name}'s Lease was not noted")
    }

    /// Lets kube-vip act until the Service's condition has these words, and `is_right` holds.
    async fn until(
        &mut self,
        name: &str,
        words: &str,
        is_right: fn(&KubeVip) -> bool,
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            self.kube_vip.step(self.cluster).await?;
            let (service, bound) = (self.cluster.service(name).await?, &self.kube_vip.bound);
            ensure!(bound.keys().all(|it| it.starts_with("192.0.2.")), "it binds {bound:?}");
            let message = text(&condition(&service, "LoadBalancerReady")["message"]);
            if message.contains(words) && is_right(&self.kube_vip) {
                return Ok(());
            }
            ensure!(
                start.elapsed().as_secs() < 60,
                "{name} says {message:?}, with {bound:?} bound"
            );
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

#[tokio::test]
async fn kube_vip_binds_what_was_given_on_one_node_and_waits_for_nothing() -> Result<()> {
    let stage = stage().await?;
    stage.cluster.identity(&(stage.cloud.rbac() + RIGHTS)).await?;
    configure(&stage, "pools: [{name: lan, addresses: [192.0.2.1]}]")?;
    let controller = stage.run(&["--kube-vip-election=service"])?;
    let mut site = Site { cluster: &stage.cluster, kube_vip: KubeVip::default() };
    let named = |port: u16| {
        merged(
            annotated(json!({ADDRESS_NAME: "shop"})),
            json!({"spec": {"ports": [{"port": port}]}}),
        )
    };

    stage.add_service("outside", json!({"spec": {"loadBalancerIP": "203.0.113.1"}})).await?;
    site.place("outside", &["w3"]).await?;
    // A kube-vip that ran before the controller has left this Lease.
    stage.cluster.create(LEASES, &json!({"metadata": {"name": "kubevip-web"}})).await?;
    stage.add_service("web", named(80)).await?;
    site.place("web", &[]).await?;
    site.until("web", "no ready pod", |it| it.bound.is_empty()).await?;
    let has_address = |it: &Value| sandbox::objects::ingress(it) == ["192.0.2.1"];
    let web =
        stage.cluster.wait_for(&format!("{SERVICES}/web"), "has its address", has_address).await?;
    ensure!(condition(&web, "LoadBalancerReady")["reason"] == "NoReadyPod", "{web}");
    stage.add_service("waiting", Value::Null).await?;
    site.place("waiting", &["w4"]).await?;
    site.place("web", &["w1"]).await?;
    site.until("web", "Node w1 announces", |it| it.waits_for.is_empty()).await?;

    stage.add_service("z-sharer", named(443)).await?;
    site.place("z-sharer", &["w2"]).await?;
    let has_one_holder = |it: &KubeVip| it.bound.values().eq([&BTreeSet::from(["w1".to_owned()])]);
    site.until("z-sharer", "Node w1 announces", has_one_holder).await?;
    let local = json!({"spec": {"externalTrafficPolicy": "Local"}});
    stage.cluster.patch_service("z-sharer", &local).await?;
    site.until("z-sharer", "cannot share", |_| true).await?;
    stage.cluster.remove_service("z-sharer").await?;

    site.until("web", "Node w1 announces", has_one_holder).await?;
    stage.cluster.patch_service("web", &local).await?;
    site.until("web", "no Node holds", |it| it.bound.is_empty()).await?;

    let extra = merged(site.slice("web", &["w1"]).await?, json!({"metadata": {"name": "extra"}}));
    stage.cluster.apply(&extra).await?;
    site.until("web", "Node w1 announces", has_one_holder).await?;
    stage.cluster.delete(&format!("{SLICES}/extra")).await?;
    site.until("web", "", |it| it.bound.is_empty()).await?;
    site.until("web", "Node w1 announces", has_one_holder).await?;

    stage.cluster.patch_service("web", &json!({"spec": {"type": "ClusterIP"}})).await?;
    let has_moved = |it: &KubeVip| it.bound.values().eq([&BTreeSet::from(["w4".to_owned()])]);
    site.until("waiting", "192.0.2.1; Node w4 announces", has_moved).await?;

    // kube-vip still knows `web` at this address, so the Node that loses the Lease would keep it.
    for (policy, nodes) in [("Cluster", ["w4", "w1"]), ("Local", ["w2", "w1"])] {
        let spec = json!({"spec": {"externalTrafficPolicy": policy}});
        stage.cluster.patch_service("waiting", &spec).await?;
        site.place("waiting", &nodes[..1]).await?;
        site.until_holder_is_noted("waiting", nodes[0]).await?;
        site.place("waiting", &nodes[1..]).await?;
        site.until("waiting", "Node w1 announces", has_one_holder).await?;
    }

    // Another finalizer lets kube-vip see the Service as the controller leaves it.
    let held = json!({"metadata": {"finalizers": ["example.com/held"]}});
    stage.cluster.patch_strategic(&format!("{SERVICES}/waiting"), &held).await?;
    stage.cluster.delete(&format!("{SERVICES}/waiting")).await?;
    site.until("waiting", "", |it| it.remembered.values().any(String::is_empty)).await?;
    controller.stop().await
}

/// kube-vip waits a second at each event of a Service that has no address and is not to be ignored.
#[tokio::test]
async fn only_its_creation_shows_kube_vip_a_service_with_no_address() -> Result<()> {
    let stage = stage().await?;
    configure(&stage, "pools: [{name: lan, addresses: [192.0.2.1]}]")?;
    let (sender, events) = std::sync::mpsc::channel();
    let _watch = stage.cluster.watch(SERVICES, move |_, it| drop(sender.send(it))).await?;
    let controller = stage.run(&["--wait-for-kube-vip"])?;
    let annotation =
        |it: &Value, key: &str| it["metadata"]["annotations"][key].as_str().map(str::to_owned);
    for (service, addresses) in [("served", "192.0.2.1"), ("waiting", "")] {
        stage.add_service(service, Value::Null).await?;
        let is_told = |it: &Value| annotation(it, ADDRESSES).as_deref() == Some(addresses);
        let told = stage.cluster.wait_service(service, "has its addresses", is_told).await?;
        assert_eq!(annotation(&told, IGNORE).is_some(), addresses.is_empty());
    }
    let is_awaited = |it: &Value| {
        it["spec"]["type"] == "LoadBalancer"
            && annotation(it, ADDRESSES).or(annotation(it, IGNORE)).is_none()
    };
    let awaited = events.try_iter().filter(is_awaited).map(|it| name(&it).to_owned());
    assert_eq!(Vec::from_iter(awaited), ["served", "waiting"]);
    controller.stop().await
}

#[tokio::test]
async fn without_the_right_to_leases_a_service_is_told_so_and_is_not_ready() -> Result<()> {
    let stage = stage().await?;
    configure(&stage, "pools: [{name: lan, addresses: [192.0.2.1]}]")?;
    let controller = stage.run(&["--kube-vip-election=service"])?;
    stage.add_service("web", Value::Null).await?;
    stage.cluster.wait_event("web", "LeasesForbidden").await?;
    let web = stage.cluster.service("web").await?;
    ensure!(condition(&web, "LoadBalancerReady")["status"] != "True", "{web}");
    controller.stop().await
}

#[tokio::test]
async fn a_node_whose_last_pod_terminates_is_relieved_of_a_local_address_once() -> Result<()> {
    let stage = stage().await?;
    stage.cluster.identity(&(stage.cloud.rbac() + RIGHTS)).await?;
    configure(&stage, "pools: [{name: lan, addresses: [192.0.2.1]}]")?;
    let _controller = stage.run(&["--kube-vip-election=service"])?;
    let (cluster, lease) = (&stage.cluster, format!("{LEASES}/kubevip-web"));
    let mut site = Site { cluster, kube_vip: KubeVip::default() };
    stage.add_service("web", json!({"spec": {"externalTrafficPolicy": "Local"}})).await?;
    site.place("web", &["w1", "w2"]).await?;
    site.until("web", "Node w1 announces", |_| true).await?;
    let held_by_w1 = |transitions: u8| json!({"spec": {"holderIdentity": "w1", "leaseDurationSeconds": 600, "leaseTransitions": transitions}});
    cluster.patch(&lease, &held_by_w1(1)).await?;

    let mut slice = site.slice("web", &["w1", "w2"]).await?;
    slice["endpoints"][0]["conditions"] =
        json!({"ready": false, "serving": true, "terminating": true});
    cluster.apply(&slice).await?;
    let moved =
        cluster.wait_for(&lease, "is w2's", |it| it["spec"]["holderIdentity"] == "w2").await?;
    assert_eq!(moved["spec"]["leaseTransitions"], 2);
    let names = |node: &'static str| {
        move |it: &Value| text(&condition(it, "LoadBalancerReady")["message"]).contains(node)
    };
    cluster.wait_service("web", "names w2", names("w2")).await?;

    // w1 takes the Lease back, as it does if no kube-vip runs on w2. Each further move would cost a gap.
    cluster.patch(&lease, &held_by_w1(3)).await?;
    cluster.wait_service("web", "names w1", names("w1")).await?;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(cluster.get(&lease).await?["spec"]["holderIdentity"], "w1");
    Ok(())
}
