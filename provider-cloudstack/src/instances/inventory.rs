//! The one listing of VMs that serves every Node and every load balancer.

use std::collections::BTreeMap;
use std::sync::Arc;

use ccm_core::{Error, Node, Result, Snapshot};
use tokio::time::Instant;

use super::provider_id::Reference;
use crate::api::{Api, Vm};

/// The default, `all`, makes the server gather statistics for each VM.
pub const DETAILS: (&str, &str) = ("details", "min,nics,servoff");

pub struct Inventory {
    api: Arc<Api>,
    listing: Snapshot<Vms>,
}

impl Inventory {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, listing: Snapshot::default() }
    }

    /// A listing begun no earlier than `since`.
    pub async fn since(&self, since: Instant) -> Result<Arc<Vms>> {
        self.listing.since(since, async { Ok(Vms::new(self.api.list(&[DETAILS]).await?)) }).await
    }

    pub fn invalidate(&self) {
        self.listing.invalidate();
    }
}

#[derive(Default)]
pub struct Vms {
    by_id: BTreeMap<String, Arc<Vm>>,
    /// By name in lower case, without the destroyed, whose names can be used again.
    by_name: BTreeMap<String, Vec<Arc<Vm>>>,
}

impl Vms {
    pub fn new(listed: Vec<Vm>) -> Self {
        let mut vms = Self::default();
        for vm in listed.into_iter().map(Arc::new) {
            if !vm.is_destroyed() {
                let namesakes = vms.by_name.entry(vm.name.to_lowercase());
                namesakes.or_insert_with(|| Vec::with_capacity(1)).push(vm.clone());
            }
            vms.by_id.insert(vm.id.to_ascii_lowercase(), vm);
        }
        vms
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Vm>> {
        self.by_id.values()
    }

    /// A Node's VM. Names are compared here, since an older server would match any part of one.
    /// RKE2 and k3s give Nodes IDs of their own, so a foreign Node's VM is found by name too.
    pub fn of_node(&self, node: &Node) -> Result<Option<&Arc<Vm>>> {
        if let Reference::Id(id) = Reference::parse(&node.spec.provider_id) {
            return Ok(self.by_id.get(&id.to_ascii_lowercase()));
        }
        let named = vm_names(node).iter().find_map(|name| self.by_name.get(name));
        let Some(several @ [first, second, ..]) = named.map(Vec::as_slice) else {
            return Ok(named.and_then(|vms| vms.first()));
        };
        let (count, Vm { name, id, .. }) = (several.len(), &**first);
        Err(Error::invalid(format!("{count} VMs are named {name}, such as {id} and {}", second.id))
            .remedy("rename one, or give the kubelet --provider-id=external-cloudstack://<id>"))
    }
}

/// The names, in lower case, that a Node's VM may have, best first.
pub fn vm_names(node: &Node) -> [String; 2] {
    let name = node.name().to_lowercase();
    let first_label = name.split('.').next().unwrap_or_default().to_owned();
    [name, first_label]
}
