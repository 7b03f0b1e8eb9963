//! Harvester's load balancer controller: it books an address for each `LoadBalancer` object, and
//! releases it before the object goes.

use sandbox::objects::{items, name, text};
use serde_json::{Value, json};

use crate::objects::{NAMESPACE, annotation, is_terminating};
use crate::operator::Verdict;
use crate::pools::{Pools, Tenant};

const FINALIZER: &str = "wrangler.cattle.io/harvester-lb-controller";

/// A patch carries the version that it was made for, so it collides with a provider's writes as the
/// real controller's updates do.
pub fn reconcile(balancer: &Value, pools: &mut Pools) -> Verdict {
    let owner = format!("{NAMESPACE}/{}", name(balancer));
    let (ours, mut finalizers): (Vec<_>, Vec<_>) = items(&balancer["metadata"]["finalizers"])
        .iter()
        .cloned()
        .partition(|entry| entry == FINALIZER);
    let allocated = &balancer["status"]["allocatedAddress"];
    let mut patch = json!({});

    if is_terminating(balancer) {
        if ours.is_empty() {
            return Verdict::Settled;
        }
        // Any other deletion leaks the booking, as it does on a real Harvester.
        if balancer["spec"]["ipam"] == "pool" && !text(&allocated["ipPool"]).is_empty() {
            pools.release(&owner);
        }
    } else {
        if text(&allocated["ip"]).is_empty() {
            patch["status"] = allocate(balancer, &owner, pools);
            let is_old_news = patch["status"]["conditions"] == balancer["status"]["conditions"];
            if is_old_news && patch["status"]["allocatedAddress"].is_null() {
                return Verdict::Retry;
            }
        } else if !ours.is_empty() {
            return Verdict::Settled;
        }
        finalizers.push(json!(FINALIZER));
    }
    let version = &balancer["metadata"]["resourceVersion"];
    patch["metadata"] = json!({ "finalizers": finalizers, "resourceVersion": version });
    Verdict::Patch(patch)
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
