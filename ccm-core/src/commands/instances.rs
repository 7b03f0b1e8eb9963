//! `instances`: the cloud's machines, each with its Node.

use std::collections::HashMap;

use regex_lite::Regex;
use serde_json::json;

use super::survey::{Report, Survey};
use super::terminal::{Table, Tone, or_dash};
use crate::controllers::node::addresses;
use crate::{AddressKind, Error, Presence, Result};

pub(super) async fn run(survey: &Survey, pattern: Option<Regex>) -> Result<Report> {
    let instances = survey.cloud.instances();
    let instances = instances.ok_or_else(|| Error::invalid("this provider has no instances"))?;
    let mut listed = instances.list().await.map_err(|it| it.context("listing the machines"))?;
    listed.retain(|it| pattern.as_ref().is_none_or(|pattern| pattern.is_match(&it.name)));
    listed.sort_by(|a, b| (&a.name, &a.provider_id).cmp(&(&b.name, &b.provider_id)));
    let (presences, mut nodes) = (survey.presences(instances).await, HashMap::new());
    for (node, presence) in presences.iter().flatten() {
        if let Ok(Presence::Found(instance)) = presence {
            nodes.insert(&instance.provider_id, node.name());
        }
    }
    let mut table = Table::new(["NAME", "STATE", "ADDRESSES", "ZONE", "NODE", "PROVIDER ID"]);
    let mut machines = Vec::new();
    for mut it in listed {
        let node = nodes.remove(&it.provider_id);
        let state = match it.state.as_str() {
            "" if it.is_stopped => "stopped",
            "" => "running",
            state => state,
        };
        machines.push(json!({
            "name": it.name, "providerID": it.provider_id, "node": node,
            "state": state, "addresses": it.addresses,
            "instanceType": it.instance_type, "zone": it.zone, "region": it.region,
        }));
        it.addresses.retain(|address| address.kind != AddressKind::Hostname);
        let (ips, node) = (addresses::list(&it.addresses), node.unwrap_or_default());
        let cells = [&it.name, state, &ips, &it.zone, node, &it.provider_id];
        table.row(Tone::Plain, cells.map(or_dash));
    }
    let mut text = if machines.is_empty() { "No machines.\n".to_owned() } else { table.render() };
    let mut json = json!({"instances": machines});
    if let Err(error) = &presences {
        let warning = format!("Nodes are not shown: {error}");
        text += &format!("\n{warning}\n");
        json["warning"] = warning.into();
    }
    Ok(Report { text, json, exit_code: 0 })
}
