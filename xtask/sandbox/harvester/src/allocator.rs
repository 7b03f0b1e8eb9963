//! Harvester's load balancer controller: it books an address for each `LoadBalancer` object, and
//! releases it before the object goes.

use sandbox::objects::{items, name, text, uid};
use serde_json::{Value, json};

use crate::objects::{GUEST_CLUSTER, NAMESPACE, annotation, is_terminating, label};
use crate::operator::Decision;
use crate::pools::{Pools, Tenant, Trouble};

const FINALIZER: &str = "wrangler.cattle.io/harvester-lb-controller";

/// The booking, the status and the finalizer are three writes, in that order.
///
/// A patch carries the version that it was made for, so it collides with a provider's writes as the
/// real controller's updates do.
pub fn reconcile(balancer: &Value, pools: &mut Pools) -> Decision {
    let owner = format!("{NAMESPACE}/{}", name(balancer));
    let (ours, mut finalizers): (Vec<_>, Vec<_>) = items(&balancer["metadata"]["finalizers"])
        .iter()
        .cloned()
        .partition(|entry| entry == FINALIZER);
    let allocated = &balancer["status"]["allocatedAddress"];
    let mut patch = json!({});

    if is_terminating(balancer) {
        if ours.is_empty() {
            return Decision::Settled;
        }
        // Any other deletion leaks the booking, as it does on a real Harvester.
        if balancer["spec"]["ipam"] == "pool" && !text(&allocated["ipPool"]).is_empty() {
            pools.release(&owner);
        }
        patch["metadata"] = json!({ "finalizers": finalizers });
    } else if let Some(status) = new_status(balancer, &owner, pools) {
        if pools.trouble == Some(Trouble::SlowToRecord) {
            pools.unrecorded.insert(uid(balancer).to_owned(), status);
            return Decision::Retry;
        }
        patch["status"] = status;
    } else if ours.is_empty() && pools.trouble != Some(Trouble::SlowToFinalize) {
        finalizers.push(json!(FINALIZER));
        patch["metadata"] = json!({ "finalizers": finalizers });
    } else if ours.is_empty() || text(&allocated["ip"]).is_empty() {
        return Decision::Retry;
    } else {
        return Decision::Settled;
    }
    patch["metadata"]["resourceVersion"] = balancer["metadata"]["resourceVersion"].clone();
    Decision::Patch(patch)
}

/// Whether a load balancer is deleted along with this VM of a cluster that Rancher removes.
pub fn goes_with(balancer: &Value, vm: &Value) -> bool {
    balancer["spec"]["workloadType"] == "cluster"
        && label(balancer, "cloudprovider.harvesterhci.io/cluster") == label(vm, GUEST_CLUSTER)
}

/// Tries to get an address for a load balancer that has none, and says so if that is news.
fn new_status(balancer: &Value, owner: &str, pools: &mut Pools) -> Option<Value> {
    if !text(&balancer["status"]["allocatedAddress"]["ip"]).is_empty() {
        return None;
    }
    let waiting = pools.unrecorded.remove(uid(balancer));
    let status = waiting.unwrap_or_else(|| allocate(balancer, owner, pools));
    let is_old_news = status["conditions"] == balancer["status"]["conditions"];
    (!is_old_news || status["allocatedAddress"].is_object()).then_some(status)
}

fn allocate(balancer: &Value, owner: &str, pools: &mut Pools) -> Value {
    let address = match text(&balancer["spec"]["ipam"]) {
        "dhcp" => Ok(json!({ "ip": "0.0.0.0" })),
        _ => book(balancer, owner, pools),
    };
    match address {
        Ok(address) => json!({
            "allocatedAddress": address,
            "conditions": [{ "type": "Ready", "status": "True" }],
        }),
        Err(message) => {
            json!({ "conditions": [{ "type": "Ready", "status": "False", "message": message }] })
        }
    }
}

fn book(balancer: &Value, owner: &str, pools: &mut Pools) -> Result<Value, String> {
    let wants =
        |key| annotation(balancer, &format!("loadbalancer.harvesterhci.io/{key}")).to_owned();
    let tenant = Tenant {
        project: wants("project"),
        namespace: wants("namespace"),
        cluster: wants("cluster"),
    };
    let pool = match text(&balancer["spec"]["ipPool"]) {
        "" => pools.select(&wants("network"), &tenant)?,
        named => named.to_owned(),
    };
    let ip = pools.book(&pool, owner)?;
    let [a, b, ..] = ip.octets();
    Ok(
        json!({ "ipPool": pool, "ip": ip, "mask": "255.255.0.0", "gateway": format!("{a}.{b}.0.1") }),
    )
}
