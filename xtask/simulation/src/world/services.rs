//! What users do to their Services.

use anyhow::Result;
use sandbox::objects::{items, merged};
use serde_json::{Value, json};

use super::World;
use crate::keys::{self, annotation, key_of};
use crate::oracle::{Author, is_terminating};
use crate::provider::Provider;
use crate::script::{Edit, Families, Key, Mistake, PORT_BLOCK, Spelling};

const TYPO: &str = "ccm.k8s.rs/keep-adress";

fn path(key: &str) -> String {
    format!("/api/v1/namespaces/{}", key.replacen('/', "/services/", 1))
}

pub fn status_path(service: &Value) -> String {
    path(&key_of(service)) + "/status"
}

pub fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

pub fn metadata(key: Key) -> Value {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    json!({"namespace": namespace, "name": name})
}

fn selector(key: Key) -> Value {
    json!({"app": metadata(key)["name"]})
}

fn first_port(service: &Value) -> u64 {
    let port = service["spec"]["ports"][0]["port"].as_u64().unwrap_or_default();
    port - port % u64::from(PORT_BLOCK)
}

fn ports(ports: impl IntoIterator<Item = Value>) -> Value {
    json!({"spec": {"ports": Value::from_iter(ports)}})
}

fn ports_of<'a>(
    service: &'a Value,
    is_wanted: impl Fn(&Value) -> bool + 'a,
) -> impl Iterator<Item = Value> {
    items(&service["spec"]["ports"]).iter().filter(move |it| is_wanted(&it["protocol"])).cloned()
}

impl World<'_> {
    pub(super) async fn create_service(
        &mut self,
        cluster: usize,
        key: Key,
        first_port: u16,
        families: Families,
        edits: &[Edit],
    ) -> Result<()> {
        let families = match families {
            Families::V4 => json!({}),
            Families::V4ThenV6 => {
                json!({"ipFamilyPolicy": "PreferDualStack", "ipFamilies": ["IPv4", "IPv6"]})
            }
            Families::V6ThenV4 => {
                json!({"ipFamilyPolicy": "PreferDualStack", "ipFamilies": ["IPv6", "IPv4"]})
            }
        };
        let port =
            json!({"name": "http", "port": first_port, "protocol": "TCP", "appProtocol": "http"});
        let spec = json!({"type": "LoadBalancer", "ports": [port], "selector": selector(key)});
        let spec = merged(spec, families);
        let plain =
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata(key), "spec": spec});
        let edit = |service: Value, edit| merged(service.clone(), self.patch_for(&service, edit));
        if self.clusters[cluster].service(key).is_none() {
            self.clusters[cluster].plane.add_service(&edits.iter().fold(plain, edit)).await?;
        }
        Ok(())
    }

    pub(super) async fn edit_service(
        &mut self,
        cluster: usize,
        key: &str,
        edit: &Edit,
    ) -> Result<()> {
        let cluster = &self.clusters[cluster];
        let Some(service) = cluster.service(key) else { return Ok(()) };
        cluster.plane.patch_service(key, &self.patch_for(&service, edit)).await.map(drop)
    }

    pub(super) async fn delete_service(&mut self, cluster: usize, key: &str) -> Result<()> {
        self.clusters[cluster].plane.delete(&path(key)).await
    }

    pub(super) async fn force_delete_service(&mut self, cluster: usize, key: Key) -> Result<()> {
        self.delete_service(cluster, key).await?;
        if let Some(service) = self.clusters[cluster].service(key) {
            self.oracle.saw_loss(&service);
            self.oracle.expects_orphans = true;
            let stripped = json!({"metadata": {"finalizers": null}});
            self.clusters[cluster].plane.patch_service(key, &stripped).await?;
        }
        Ok(())
    }

    /// As a backup tool does it: with a new UID and new node ports, and the status in a second call.
    pub(super) async fn restore_service(
        &mut self,
        cluster: usize,
        from: Key,
        to: Key,
        new_first_port: u16,
        has_status: bool,
    ) -> Result<()> {
        self.look(Author::Other).await?;
        let cluster = &self.clusters[cluster];
        let Some(saved) = cluster.saved.get(from).filter(|_| cluster.service(to).is_none()) else {
            return Ok(());
        };
        let moved = ports_of(saved, |_| true).map(|port| {
            let offset = port["port"].as_u64().unwrap_or_default() - first_port(saved);
            merged(port, json!({"port": u64::from(new_first_port) + offset, "nodePort": null}))
        });
        let unallocated =
            json!({"clusterIP": null, "clusterIPs": null, "healthCheckNodePort": null});
        let unallocated = merged(saved["spec"].clone(), unallocated);
        let copy = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": merged(metadata(to), json!({"annotations": saved["metadata"]["annotations"]})),
            "spec": merged(unallocated, json!({"selector": selector(to)})),
        });
        let created = cluster.plane.add_service(&merged(copy, ports(moved))).await?;
        if has_status {
            cluster
                .plane
                .patch(&status_path(&created), &json!({"status": saved["status"]}))
                .await?;
        }
        self.look(Author::Restore).await
    }

    /// The merge patch that makes `edit`. It is empty where the API server would refuse the edit.
    fn patch_for(&self, service: &Value, edit: &Edit) -> Value {
        let is_balanced = service["spec"]["type"] == "LoadBalancer";
        let is_cloudstack = self.setup.provider == Provider::Cloudstack;
        let text = |value: Option<bool>| value.map(|value| value.to_string());
        match edit {
            Edit::Ports(offsets) => {
                let tcp = offsets.iter().enumerate().map(|(index, offset)| {
                    let name = if index == 0 { "http".to_owned() } else { format!("port-{offset}") };
                    json!({"name": name, "port": first_port(service) + u64::from(*offset), "protocol": "TCP", "appProtocol": "http"})
                });
                ports(tcp.chain(ports_of(service, |protocol| protocol != "TCP")))
            }
            Edit::Ranges(..) | Edit::IsLocal(_) if !is_balanced => json!({}),
            Edit::Ranges(ranges, spelling) => self.ranges_patch(ranges, *spelling),
            Edit::IsLoadBalancer(_) if is_terminating(service) => json!({}),
            Edit::IsLoadBalancer(true) => json!({"spec": {"type": "LoadBalancer"}}),
            Edit::IsLoadBalancer(false) => {
                let mut patch = self.ranges_patch(&[], Spelling::Usual);
                patch["spec"]["type"] = "ClusterIP".into();
                patch
            }
            Edit::IsLocal(is_local) => {
                json!({"spec": {"externalTrafficPolicy": if *is_local { "Local" } else { "Cluster" }}})
            }
            Edit::Label(value) => json!({"metadata": {"labels": {"release": value.to_string()}}}),
            Edit::Typo => annotated(json!({TYPO: "true"})),
            Edit::Paused(is_paused) => {
                annotated(json!({keys::PAUSED: is_paused.then_some("true")}))
            }
            Edit::AddressName(name) => annotated(json!({keys::ADDRESS_NAME: name})),
            Edit::Keep(keep, Spelling::Alias) if is_cloudstack => {
                annotated(json!({keys::KEEP_ADDRESS: null, keys::LEASEWEB_KEEP: text(*keep)}))
            }
            Edit::Keep(keep, _) => {
                annotated(json!({keys::KEEP_ADDRESS: text(*keep), keys::LEASEWEB_KEEP: null}))
            }
            Edit::SelectsEdge(is_set) => annotated(
                json!({keys::NODE_SELECTOR: is_set.then(|| format!("{}=true", keys::EDGE_POOL))}),
            ),
            Edit::MaxMembers(limit) => annotated(json!({keys::MAX_MEMBERS: limit.to_string()})),
            Edit::Drains(drains) => annotated(json!({keys::DRAIN: drains.to_string()})),
            Edit::Follows(follows) => annotated(json!({keys::FOLLOW: follows.to_string()})),
            Edit::CloudExtra(number) => {
                let extras = self.cloud.features();
                let extra = extras.get(usize::from(*number) % extras.len().max(1));
                annotated(extra.cloned().unwrap_or(json!({})))
            }
            Edit::Mistake(mistake) => mistake_patch(service, *mistake, is_cloudstack),
            Edit::Mend => mending_patch(service),
        }
    }

    fn ranges_patch(&self, ranges: &[&str], spelling: Spelling) -> Value {
        let mut patch =
            annotated(json!({keys::SOURCE_RANGES: null, keys::YAWOL_SOURCE_RANGES: null}));
        patch["spec"]["loadBalancerSourceRanges"] = Value::Null;
        let is_yawol = self.setup.provider == Provider::Stackit && ranges.len() > 1;
        let alias = if is_yawol { keys::YAWOL_SOURCE_RANGES } else { keys::SOURCE_RANGES };
        match spelling {
            _ if ranges.is_empty() => {}
            Spelling::Usual => patch["spec"]["loadBalancerSourceRanges"] = ranges.into(),
            Spelling::Alias => patch["metadata"]["annotations"][alias] = ranges.join(",").into(),
        }
        patch
    }
}

fn mistake_patch(service: &Value, mistake: Mistake, is_cloudstack: bool) -> Value {
    let with_port = |protocol: &'static str| {
        let number = &service["spec"]["ports"][0]["port"];
        let port = json!({"name": protocol.to_lowercase(), "port": number, "protocol": protocol});
        ports(ports_of(service, move |other| other != protocol).chain([port]))
    };
    match mistake {
        Mistake::UdpPort => with_port("UDP"),
        Mistake::SctpPort => with_port("SCTP"),
        Mistake::KeepInWords => {
            annotated(json!({keys::KEEP_ADDRESS: "yes please", keys::LEASEWEB_KEEP: null}))
        }
        Mistake::UnknownCertificate if is_cloudstack => annotated(
            json!({keys::CERTIFICATE: keys::UNKNOWN_CERTIFICATE, keys::TLS_PORTS: "http"}),
        ),
        Mistake::MaxMembersInWords | Mistake::UnknownCertificate => {
            annotated(json!({keys::MAX_MEMBERS: "ten"}))
        }
    }
}

fn mending_patch(service: &Value) -> Value {
    let mut patch = ports(ports_of(service, |protocol| protocol == "TCP"));
    for (key, wrong, mended) in [
        (keys::MAX_MEMBERS, "ten", json!({keys::MAX_MEMBERS: null})),
        (keys::KEEP_ADDRESS, "yes please", json!({keys::KEEP_ADDRESS: "true"})),
        (
            keys::CERTIFICATE,
            keys::UNKNOWN_CERTIFICATE,
            json!({keys::CERTIFICATE: null, keys::TLS_PORTS: null}),
        ),
    ] {
        let changes = mended.as_object().filter(|_| annotation(service, key) == Some(wrong));
        for (key, value) in changes.into_iter().flatten() {
            patch["metadata"]["annotations"][key] = value.clone();
        }
    }
    patch
}
