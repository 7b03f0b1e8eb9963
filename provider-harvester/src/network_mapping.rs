//! Which guest interface each VM network appears as, so that kube-vip can be told where to bind an
//! address. The mapping lives in a ConfigMap, which Rancher's UI and the Go controller read too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ccm_core::{
    Change, Error, Kube, Meta, Object, Permission, Resource, Result, Selection, Store, excerpt,
    first_few,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use crate::api::{Host, Vmi};
use crate::config::Config;

const NAMESPACE: &str = "kube-system";
const NAME: &str = "harvester-nad-mapping";
const KEY: &str = "interface-nad-mapping";

/// Each pass reads every VMI, so a burst of changes shares one.
const SPACING: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(10);

const LOSS: &str = "a Service's network does not choose the interface for its address";
pub const PERMISSIONS: &[Permission] = &[
    Permission::new(&["list", "watch", "update"], "", "configmaps")
        .on(NAMESPACE, NAME)
        .optional(LOSS),
    Permission::new(&["create"], "", "configmaps").on(NAMESPACE, "").optional(LOSS),
];

/// Kept whole, since the Go controller's role cannot patch it.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct ConfigMap {
    meta: Meta,
    whole: Value,
}

impl TryFrom<Value> for ConfigMap {
    type Error = serde_json::Error;

    fn try_from(whole: Value) -> Result<Self, Self::Error> {
        Ok(Self { meta: Meta::deserialize(&whole["metadata"])?, whole })
    }
}

impl Object for ConfigMap {
    const RESOURCE: Resource = Resource::new("", "v1", "ConfigMap", "configmaps");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl ConfigMap {
    fn value(&self) -> &str {
        self.whole["data"][KEY].as_str().unwrap_or_default()
    }

    fn interface(&self, network: &str) -> Result<String> {
        let mut mapping: BTreeMap<String, String> = match self.value() {
            "" => BTreeMap::new(),
            text => serde_json::from_str(text).map_err(|cause| {
                Error::invalid(format!("{KEY} is not a JSON object of names: {cause}"))
                    .context(format!("ConfigMap {NAMESPACE}/{NAME}"))
                    .remedy("correct it, or delete the ConfigMap")
            })?,
        };
        mapping.remove(network).ok_or_else(|| {
            let (network, known) = (excerpt(network), excerpt(&first_few(mapping.keys())));
            Error::invalid(format!(
                "the network {network:?} is not on the same interface of every VM of this cluster"
            ))
            .remedy(format!("attach it to all of them, or choose one of [{known}]"))
        })
    }
}

#[derive(Clone)]
pub struct NetworkMapping(Store<ConfigMap>);

impl NetworkMapping {
    pub fn new(guest: &Kube) -> Self {
        // Upstream's plain manifest grants nothing on ConfigMaps.
        Self(Store::new(guest, Selection::namespace(NAMESPACE).named(NAME).optional()))
    }

    /// The guest interface of `network`; `None` if there is no mapping at all. The inner error is
    /// the mapping's refusal of the network.
    pub async fn interface(&self, network: &str) -> Result<Option<Result<String>>> {
        self.0.synced().await?;
        Ok(self.current().map(|map| map.interface(network)))
    }

    pub fn changes(&self) -> UnboundedReceiver<Change<ConfigMap>> {
        self.0.changes()
    }

    /// Keeps the ConfigMap in line with the cluster's VMIs, if the flags allow it.
    pub async fn maintain(self, config: Arc<Config>, host: Host) {
        if !config.has_vmi_controller || !config.has_own_cluster_name() {
            return;
        }
        let (mut vmis, mut maps) = (host.vmis.changes(), self.changes());
        tokio::join!(host.vmis.ready(), self.0.ready());
        let mut last_failure = None;
        loop {
            while vmis.try_recv().is_ok() || maps.try_recv().is_ok() {}
            let failure =
                self.publish(common_mapping(&host.vmis.all(), &config.cluster_name)).await.err();
            if let Some(error) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!("writing the ConfigMap {NAMESPACE}/{NAME}: {error}");
            }
            last_failure = failure;
            sleep(SPACING).await;
            tokio::select! {
                biased;
                _ = vmis.recv() => {}
                _ = maps.recv() => {}
                () = sleep(RETRY), if last_failure.is_some() => {}
            }
        }
    }

    fn current(&self) -> Option<Arc<ConfigMap>> {
        self.0.get(&format!("{NAMESPACE}/{NAME}"))
    }

    async fn publish(&self, value: Option<String>) -> Result<()> {
        let is_forbidden =
            self.0.is_forbidden() || self.0.failure().is_some_and(|error| error.is_forbidden());
        let Some(value) = value.filter(|_| !is_forbidden) else { return Ok(()) };
        match self.current() {
            Some(map) if map.value() == value => Ok(()),
            Some(map) => {
                let mut whole = map.whole.clone();
                whole["data"][KEY] = value.into();
                self.0.replace(&map, &whole).await.map(drop)
            }
            None => self
                .0
                .create(NAMESPACE, &json!({"metadata": {"name": NAME}, "data": {KEY: value}}))
                .await
                .map(drop),
        }
    }
}

/// The pairs that hold on every VMI of the cluster, as the ConfigMap spells them. `None` while no
/// VMI has reported its interfaces: unlike in Go, one that is still booting empties nothing.
fn common_mapping(vmis: &[Arc<Vmi>], cluster: &str) -> Option<String> {
    let mappings = vmis
        .iter()
        .filter(|vmi| vmi.cluster == cluster && vmi.is_running && !vmi.is_migrating)
        .map(|vmi| {
            let named =
                vmi.nics.iter().filter(|nic| !nic.network.is_empty() && !nic.interface.is_empty());
            named.map(|nic| (&nic.network, &nic.interface)).collect::<BTreeMap<_, _>>()
        });
    let common = mappings.filter(|mapping| !mapping.is_empty()).reduce(|mut common, other| {
        common.retain(|network, interface| other.get(network) == Some(interface));
        common
    })?;
    Some(if common.is_empty() { String::new() } else { json!(common).to_string() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{parse, vmi};

    fn mapping(vmis: &[Value]) -> Option<String> {
        common_mapping(
            &Vec::from_iter(vmis.iter().cloned().map(|vmi| Arc::new(parse(vmi)))),
            "guest",
        )
    }

    #[test]
    fn only_pairs_that_every_vm_shares_are_kept() {
        let both = vmi(&[("default/b", "enp2s0", &[]), ("default/a", "enp1s0", &[])]);
        let (one, swapped) =
            (vmi(&[("default/a", "enp1s0", &[])]), vmi(&[("default/a", "enp2s0", &[])]));
        assert_eq!(
            mapping(&[both.clone(), both.clone()]).unwrap(),
            r#"{"default/a":"enp1s0","default/b":"enp2s0"}"#
        );
        assert_eq!(mapping(&[both.clone(), one]).unwrap(), r#"{"default/a":"enp1s0"}"#);
        assert_eq!(mapping(&[both, swapped]).unwrap(), "");
    }

    #[test]
    fn vms_that_boot_migrate_stop_or_belong_elsewhere_have_no_say() {
        let settled = vmi(&[("default/a", "enp1s0", &[])]);
        let odd = |patch| sandbox::objects::merged(vmi(&[("default/z", "eth9", &[])]), patch);
        for ignored in [
            vmi(&[("default/a", "", &[])]),
            odd(json!({"status": {"migrationState": {}}})),
            odd(json!({"status": {"phase": "Succeeded"}})),
            odd(json!({"metadata": {"labels": {"guestcluster.harvesterhci.io/name": "other"}}})),
        ] {
            assert_eq!(mapping(std::slice::from_ref(&ignored)), None);
            assert_eq!(mapping(&[settled.clone(), ignored]).unwrap(), r#"{"default/a":"enp1s0"}"#);
        }
        assert!(
            mapping(&[odd(json!({"status": {"migrationState": {"completed": true}}}))]).is_some()
        );
    }

    #[test]
    fn a_network_that_is_not_mapped_is_an_error() {
        let interface = |value: Value| {
            parse::<ConfigMap>(json!({"metadata": {}, "data": {KEY: value}})).interface("default/a")
        };
        assert_eq!(interface(json!(r#"{"default/a":"enp1s0"}"#)), Ok("enp1s0".into()));
        for value in [json!(null), json!(""), json!("{}"), json!(r#"{"default/b":"enp2s0"}"#)] {
            assert!(
                interface(value).unwrap_err().to_string().contains("not on the same interface")
            );
        }
        assert!(interface(json!("{")).unwrap_err().to_string().contains("not a JSON object"));
    }
}
