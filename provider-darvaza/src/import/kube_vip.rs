//! The ConfigMap of kube-vip's cloud provider.

use ccm_core::serde_json::{Value, json};
use ccm_core::{Kube, Result};
use ipnet::IpNet;

use super::draft::{Import, items, text};

/// The cloud provider can be told to keep it in any namespace.
const CONFIG_MAPS: &str = "/api/v1/configmaps?fieldSelector=metadata.name%3Dkubevip";
const SKIP_ENDS: &str = "skip-end-ips-in-cidr";

pub(super) async fn read(kube: &Kube, import: &mut Import) -> Result<()> {
    let maps: Value = kube.get(CONFIG_MAPS).await?.unwrap_or_default();
    items(&maps["items"]).iter().for_each(|map| read_map(map, import));
    Ok(())
}

fn read_map(map: &Value, import: &mut Import) {
    let data = &map["data"];
    for (key, value) in data.as_object().into_iter().flatten().filter(|(key, _)| *key != SKIP_ENDS)
    {
        let (kind, scope) = key.split_once('-').unwrap_or_default();
        let is_overruled =
            || ["global", scope].iter().any(|it| data[format!("cidr-{it}")].is_string());
        let loss = match kind {
            "range" if is_overruled() => "a cidr key overrules it, so it was not in use",
            "cidr" | "range" => {
                let entries: Vec<_> = text(value).split(',').collect();
                // Our own CIDRs lack their ends, as that setting asks.
                let addresses = match kind == "cidr" && data[SKIP_ENDS] == "true" {
                    true => entries.iter().map(|entry| network_of(entry)).collect(),
                    false => import.addresses(scope, &entries, true),
                };
                if addresses != json!([]) {
                    add_pool(import, scope, addresses);
                }
                continue;
            }
            "allow" => {
                "Services that share now go on sharing; give new ones ccm.k8s.rs/address-name"
            }
            "interface" => "annotate new Services with kube-vip.io/serviceInterface",
            "search" => "the lowest free address is always drawn",
            _ => "it has no counterpart",
        };
        import.losses.push(format!("key {key} of the ConfigMap kubevip: {loss}"));
    }
}

/// kube-vip takes any address of a network for the network.
fn network_of(entry: &str) -> String {
    entry.trim().parse().map_or(entry.to_owned(), |it: IpNet| it.trunc().to_string())
}

/// Namespaces that were given the same addresses share one pool, since pools may not overlap.
fn add_pool(import: &mut Import, scope: &str, addresses: Value) {
    let is_same = |pool: &&mut Vec<(&str, Value)>| pool[1].1 == addresses && pool.len() == 3;
    match import.pools.iter_mut().find(is_same).and_then(|pool| pool[2].1.as_array_mut()) {
        Some(namespaces) if scope != "global" => namespaces.push(json!(scope)),
        _ => {
            let mut pool = vec![("name", json!(scope)), ("addresses", addresses)];
            pool.extend((scope != "global").then(|| ("namespaces", json!([scope]))));
            import.pools.push(pool);
        }
    }
}
