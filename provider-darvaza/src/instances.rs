//! Machines, as their kubelets and the inventory describe them.
//!
//! Nothing here can see a machine, so none is ever reported as stopped or gone.

use std::collections::BTreeMap;

use ccm_core::{
    AddressKind, Cluster, Error, Freshness, Instance, Instances, Node, NodeAddress, Presence,
    Result, Selector, async_trait,
};

/// Frozen: Nodes carry it for life.
const PROVIDER_ID_PREFIX: &str = "darvaza://";

pub(crate) struct Inventory {
    pub(crate) machines: BTreeMap<String, Instance>,
    pub(crate) node_selector: Selector,
    pub(crate) cluster: Cluster,
}

#[async_trait]
impl Instances for Inventory {
    async fn lookup(&self, node: &Node, _: Freshness) -> Result<Presence> {
        let Some(name) = self.machine_name(node) else { return Ok(Presence::NotOurs) };
        let instance = self.describe(name, node)?;
        let has_ip = instance.addresses.iter().any(|address| address.ip().is_some());
        if !has_ip && node.is_uninitialized() {
            return Err(Error::invalid("its kubelet reported no IP address")
                .remedy("start the kubelet with --node-ip, or give the machine internalIPs in the cloud-config"));
        }
        Ok(instance.into())
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        self.cluster.nodes().synced().await?;
        let (nodes, unregistered) = (self.cluster.nodes().all(), Node::default());
        let listed = self.machines.keys().map(|name| (name.as_str(), &unregistered));
        let registered = nodes.iter().filter_map(|node| Some((self.machine_name(node)?, &**node)));
        let machines: BTreeMap<_, _> = listed.chain(registered).collect();
        // One kubelet's bad --node-ip is its look-up's to report, and hides no machine.
        let describe = |(name, node)| {
            self.describe(name, node).or_else(|_| self.describe(name, &unregistered))
        };
        machines.into_iter().map(describe).collect()
    }

    fn keeps_labels_current(&self) -> bool {
        true
    }

    /// The machines come from a file and the Nodes, so no listing can come back empty by mistake.
    async fn lists_any(&self) -> Result<bool> {
        Ok(true)
    }

    fn is_watched(&self) -> bool {
        true
    }
}

impl Inventory {
    fn describe(&self, name: &str, node: &Node) -> Result<Instance> {
        let listed = self.machines.get(name);
        let mut instance = listed.cloned().unwrap_or_else(|| instance_named(name, "self-reported"));
        if !instance.has_configured_order {
            let mut reported = reported_addresses(node)?;
            // An ExternalIP on the Node came from the inventory, and must go when that drops it.
            reported.retain(|address| listed.is_none() || address.kind != AddressKind::ExternalIp);
            instance.addresses.splice(..0, reported);
        }
        Ok(instance)
    }

    /// `None` for a Node that is another provider's.
    fn machine_name<'a>(&self, node: &'a Node) -> Option<&'a str> {
        match node.provider_id() {
            Some(id) => id.strip_prefix(PROVIDER_ID_PREFIX),
            None => self.node_selector.matches(&node.metadata).then(|| node.name()),
        }
    }
}

pub(crate) fn instance_named(name: &str, state: &str) -> Instance {
    let mut instance = Instance::new(format!("{PROVIDER_ID_PREFIX}{name}"), name);
    instance.state = state.into();
    instance
}

fn reported_addresses(node: &Node) -> Result<Vec<NodeAddress>> {
    Ok(match &node.provided_ips()?[..] {
        [] => node.status.addresses.clone(),
        ips => ips.iter().map(NodeAddress::internal).collect(),
    })
}

#[cfg(test)]
mod tests {
    use ccm_core::testing::{Harness, node};
    use sandbox::objects::{UNINITIALIZED, merged};
    use serde_json::{Value, json};

    use super::*;
    use crate::tests::{block_on, connect};

    const INVENTORY: &str = "machines:
  - {name: full, internalIPs: [10.0.0.1, 'fd00::1'], externalIPs: [203.0.113.1], zone: a, region: r, type: t}
  - {name: zoned, zone: b, labels: {rack: '7'}}";

    fn registered(name: &str, patch: Value) -> std::sync::Arc<Node> {
        let addresses = json!([
            {"type": "InternalIP", "address": "10.9.9.9"},
            {"type": "ExternalIP", "address": "203.0.113.9"},
        ]);
        node(merged(json!({"metadata": {"name": name}, "status": {"addresses": addresses}}), patch))
    }

    fn provided(ips: &str) -> Value {
        json!({"metadata": {"annotations": {Node::PROVIDED_IP: ips}}})
    }

    async fn found(harness: &Harness, name: &str, patch: Value) -> Instance {
        match harness.lookup_directly(&registered(name, patch)).await.unwrap() {
            Presence::Found(instance) => *instance,
            other => panic!("{name} is {other:?}"),
        }
    }

    #[tokio::test]
    async fn addresses_come_from_the_inventory_then_the_node_ip_then_the_status() {
        let harness = connect(INVENTORY).await;
        let (internal, external) = (NodeAddress::internal, NodeAddress::external);
        for (name, patch, expected) in [
            (
                "full",
                provided("10.0.0.1"),
                vec![internal("10.0.0.1"), internal("fd00::1"), external("203.0.113.1")],
            ),
            (
                "zoned",
                provided("fd00::2,10.0.0.2"),
                vec![internal("fd00::2"), internal("10.0.0.2")],
            ),
            ("zoned", json!({}), vec![internal("10.9.9.9")]),
            ("unlisted", provided("10.0.0.3"), vec![internal("10.0.0.3")]),
            ("unlisted", json!({}), vec![internal("10.9.9.9"), external("203.0.113.9")]),
        ] {
            let instance = found(&harness, name, patch).await;
            assert_eq!(instance.addresses, expected, "{name}");
            assert_eq!(instance.has_configured_order, name == "full");
        }
    }

    #[tokio::test]
    async fn no_machine_is_ever_gone_and_others_nodes_are_left_alone() {
        let harness = connect(INVENTORY).await;
        let with_id = |id: &str| json!({"spec": {"providerID": id}});
        let unlisted = found(&harness, "old", with_id("darvaza://old")).await;
        assert!(unlisted.provider_id == "darvaza://old" && !unlisted.is_stopped);
        assert_eq!(found(&harness, "renamed", with_id("darvaza://zoned")).await.zone, "b");
        assert_eq!(
            harness.lookup(&registered("full", with_id("metal://7"))).await,
            Ok(Presence::NotOurs)
        );
    }

    #[tokio::test]
    async fn a_node_with_no_ip_address_is_told_how_to_get_one() {
        for addresses in [json!([]), json!([{"type": "Hostname", "address": "bare"}])] {
            let status = json!({"addresses": addresses});
            let bare = json!({"spec": {"taints": [{"key": UNINITIALIZED}]}, "status": status});
            let error = connect("").await.lookup(&registered("bare", bare)).await.unwrap_err();
            assert!(error.to_string().contains("--node-ip"), "{error}");
        }
    }

    proptest::proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn fuzz_provider_ids_and_node_ips(id in "(darvaza://)?(full|zoned|.{0,20})", ips in r"(10\.0\.0\.1|::|,|.){0,5}") {
            let patch = merged(provided(&ips), json!({"spec": {"providerID": id}}));
            match block_on(async { connect(INVENTORY).await.lookup(&registered("a", patch)).await }) {
                Ok(Presence::Found(instance)) => assert!(id.is_empty() || instance.provider_id == id),
                Ok(presence) => assert_eq!(presence, Presence::NotOurs),
                Err(error) => assert_eq!(error.kind(), ccm_core::ErrorKind::Invalid),
            }
        }
    }

    #[tokio::test]
    async fn the_list_joins_the_inventory_and_the_nodes() {
        let harness = connect(INVENTORY).await;
        let foreign = registered("foreign", json!({"spec": {"providerID": "metal://7"}}));
        harness.set_cluster(
            &[registered("zoned", json!({})), registered("typo", provided("10.0")), foreign],
            &[],
        );
        let names: Vec<_> =
            harness.list().await.unwrap().into_iter().map(|instance| instance.name).collect();
        assert_eq!(names, ["full", "typo", "zoned"]);
    }
}
