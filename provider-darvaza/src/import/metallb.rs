//! MetalLB's IPAddressPools.

use std::collections::BTreeSet;

use ccm_core::serde_json::{Value, json};
use ccm_core::{Kube, Result, first_few, path_segment};

use super::draft::{Import, items, text};

/// What says how addresses are announced, which is kube-vip's to know.
const ANNOUNCING: [(&str, &str); 4] = [
    ("v1beta1/l2advertisements", "L2Advertisement"),
    ("v1beta1/bgpadvertisements", "BGPAdvertisement"),
    ("v1beta2/bgppeers", "BGPPeer"),
    ("v1beta1/bfdprofiles", "BFDProfile"),
];

async fn list(kube: &Kube, path: &str) -> Result<Vec<Value>> {
    match kube.get::<Value>(path).await {
        // A kind that is not installed gets a plain 404, which `get` does not take for absence.
        Err(error) if error.status() == Some(404) => Ok(Vec::new()),
        listing => Ok(items(&listing?.unwrap_or_default()["items"]).to_vec()),
    }
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub(super) async fn read(kube: &Kube, import: &mut Import) -> Result<()> {
    for pool in list(kube, "/apis/metallb.io/v1beta1/ipaddresspools").await? {
        read_pool(kube, &pool, import).await?;
    }
    for (path, kind) in ANNOUNCING {
        let objects = list(kube, &format!("/apis/metallb.io/{path}")).await?;
        if !objects.is_empty() {
            let names = first_few(objects.iter().map(name));
            import.losses.push(format!(
                "{kind} {names}; say how to announce in the chart's kube-vip values"
            ));
        }
    }
    Ok(())
}

async fn read_pool(kube: &Kube, pool: &Value, import: &mut Import) -> Result<()> {
    let (name, spec) = (name(pool), &pool["spec"]);
    let (allocation, entries) =
        (&spec["serviceAllocation"], Vec::from_iter(items(&spec["addresses"]).iter().map(text)));
    let mut namespaces: BTreeSet<String> =
        items(&allocation["namespaces"]).iter().map(|it| text(it).to_owned()).collect();
    let by_labels = items(&allocation["namespaceSelectors"]);
    for selector in by_labels.iter().map(selector) {
        let matching =
            list(kube, &format!("/api/v1/namespaces?labelSelector={}", path_segment(&selector)))
                .await?;
        namespaces.extend(matching.iter().map(|it| self::name(it).to_owned()));
        import.losses.push(format!(
            "pool {name} selects namespaces by {selector}; only those that match now are listed"
        ));
    }
    if namespaces.is_empty() && !by_labels.is_empty() {
        import.losses.push(format!("pool {name}, since it serves no namespace now"));
        return Ok(());
    }
    let mut fields = vec![
        ("name", json!(name)),
        ("addresses", import.addresses(name, &entries, spec["avoidBuggyIPs"] == true)),
    ];
    if !namespaces.is_empty() {
        import.losses.push(format!(
            "the namespaces of pool {name} can no longer use the pools that name no namespace"
        ));
        fields.push(("namespaces", json!(namespaces)));
    }
    let selectors = Vec::from_iter(items(&allocation["serviceSelectors"]).iter().map(selector));
    fields.extend((!selectors.is_empty()).then(|| ("serviceSelectors", json!(selectors))));
    fields.extend((spec["autoAssign"] == false).then_some(("autoAssign", json!(false))));
    fields.extend(
        allocation["priority"].as_u64().filter(|it| *it > 0).map(|it| ("priority", json!(it))),
    );
    import.pools.push(fields);
    Ok(())
}

/// A label selector as `kubectl` writes one.
fn selector(selector: &Value) -> String {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let expressions = items(&selector["matchExpressions"]).iter().map(|term| {
        let (key, values) =
            (text(&term["key"]), Vec::from_iter(items(&term["values"]).iter().map(text)).join(","));
        match text(&term["operator"]) {
            "Exists" => key.to_owned(),
            "DoesNotExist" => format!("!{key}"),
            operator => format!("{key} {} ({values})", operator.to_lowercase()),
        }
    });
    Vec::from_iter(labels.map(|(key, value)| format!("{key}={}", text(value))).chain(expressions))
        .join(",")
}
