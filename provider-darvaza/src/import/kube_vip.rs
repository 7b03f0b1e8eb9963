//! The ConfigMap of kube-vip's cloud provider.

use ccm_core::serde_json::{Value, json};
use ccm_core::{Kube, Result};

use super::draft::{Import, text};

const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/kubevip";
const SKIP_ENDS: &str = "skip-end-ips-in-cidr";

pub(super) async fn read(kube: &Kube, import: &mut Import) -> Result<()> {
    let map: Value = kube.get(CONFIG_MAP).await?.unwrap_or_default();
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
                    true => json!(entries),
                    false => import.addresses(scope, &entries, true),
                };
                let namespaces = (scope != "global").then(|| ("namespaces", json!([scope])));
                let fields = [("name", json!(scope)), ("addresses", addresses.clone())]
                    .into_iter()
                    .chain(namespaces);
                import.pools.extend((addresses != json!([])).then(|| fields.collect()));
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
    Ok(())
}
