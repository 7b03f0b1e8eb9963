//! `instances`: the cloud's machines, each with its Node.

use std::collections::HashMap;

use regex_lite::Regex;
use serde::Serialize;

use super::survey::{Report, Survey};
use super::terminal::{Table, Tone};
use crate::controllers::node::addresses;
use crate::{AddressKind, Cloud, Error, NodeAddress, Presence, Result};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Machine {
    name: String,
    #[serde(rename = "providerID")]
    provider_id: String,
    state: String,
    addresses: Vec<NodeAddress>,
    instance_type: String,
    zone: String,
    region: String,
    node: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Machines {
    instances: Vec<Machine>,
    /// Why no machine has a Node, when the cluster could not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
}

pub(super) async fn run(
    survey: &Survey<'_>,
    cloud: &Cloud,
    pattern: Option<Regex>,
) -> Result<Machines> {
    let instances =
        cloud.instances().ok_or_else(|| Error::invalid("this provider has no instances"))?;
    let mut listed =
        instances.list().await.map_err(|error| error.context("listing the machines"))?;
    listed
        .retain(|instance| pattern.as_ref().is_none_or(|pattern| pattern.is_match(&instance.name)));
    listed.sort_by(|a, b| (&a.name, &a.provider_id).cmp(&(&b.name, &b.provider_id)));
    let presences = survey.presences(instances).await;
    let warning = presences.as_ref().err().map(|error| format!("Nodes are not shown: {error}"));
    let mut nodes = HashMap::new();
    for (node, presence) in presences.unwrap_or_default() {
        if let Ok(Presence::Found(instance)) = presence {
            nodes.insert(instance.provider_id, node.name().to_owned());
        }
    }
    let machine = |instance: crate::Instance| Machine {
        node: nodes.remove(&instance.provider_id),
        state: match (instance.state.as_str(), instance.is_stopped) {
            ("", true) => "stopped".to_owned(),
            ("", false) => "running".to_owned(),
            _ => instance.state,
        },
        name: instance.name,
        provider_id: instance.provider_id,
        addresses: instance.addresses,
        instance_type: instance.instance_type,
        zone: instance.zone,
        region: instance.region,
    };
    Ok(Machines { instances: listed.into_iter().map(machine).collect(), warning })
}

impl Report for Machines {
    fn to_text(&self) -> String {
        let mut table = Table::new(["NAME", "STATE", "ADDRESSES", "ZONE", "NODE", "PROVIDER ID"]);
        for Machine { name, provider_id, state, addresses, zone, node, .. } in &self.instances {
            let ips: Vec<_> = addresses
                .iter()
                .filter(|address| address.kind != AddressKind::Hostname)
                .cloned()
                .collect();
            let cells = [
                name,
                state,
                &addresses::list(&ips),
                zone,
                node.as_deref().unwrap_or_default(),
                provider_id,
            ];
            table.row(Tone::Plain, cells.map(|cell| if cell.is_empty() { "-" } else { cell }));
        }
        let table =
            if self.instances.is_empty() { "No machines.\n".to_owned() } else { table.render() };
        table + &self.warning.as_ref().map(|warning| format!("\n{warning}\n")).unwrap_or_default()
    }

    fn exit_code(&self) -> u8 {
        0
    }
}
