//! `clusters`: every cluster whose ID is on something in this cloud. It needs no cluster itself.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::json;

use super::liveness;
use super::survey::{Report, Survey, count, each};
use super::terminal::{MOST_ROWS, Table, Tone, more};
use crate::{Orphan, Result};

#[derive(Serialize)]
struct Entry {
    id: String,
    /// The names in its marks. There are several if its `--cluster-name` has changed.
    name: Option<String>,
    state: &'static str,
    /// What shows that it is alive.
    #[serde(skip_serializing_if = "Option::is_none")]
    life: Option<String>,
    resources: Vec<Orphan>,
}

pub(super) async fn run(survey: &Survey) -> Result<Report> {
    let (own, cloud, mut all) = (survey.cluster().read_id().await?, &survey.cloud, Vec::new());
    if let Some(load_balancers) = &cloud.load_balancers {
        all = load_balancers.inventory(&[]).await?;
    }
    if let Some(routes) = cloud.routes.as_deref().filter(|routes| routes.is_shared()) {
        let routes = routes.list().await.map_err(|error| error.context("listing the routes"))?;
        all.extend(routes.into_iter().filter(|it| !it.cluster_id.is_empty()).map(|route| Orphan {
            cluster_id: Some(route.cluster_id.clone()),
            ..Orphan::route(route, None)
        }));
    }
    all.sort_by_key(|it| (it.named.is_none(), it.route.is_some(), it.resource.clone()));
    let mut by_id = BTreeMap::<_, Vec<_>>::new();
    all.into_iter().for_each(|it| by_id.entry(it.cluster_id.clone()).or_default().push(it));
    // The credentials may not list some kinds of resource. The rest has our names but no ID.
    let rest = by_id.remove(&None).unwrap_or_default();
    let (unlisted, unmarked): (Vec<_>, Vec<_>) = rest.into_iter().partition(|it| it.is_unlisted);
    let look = async |(id, resources): (Option<String>, Vec<Orphan>)| {
        let id = id.unwrap_or_default();
        let life = match id == own {
            true => Some("it is the context's cluster".to_owned()),
            false => liveness::of_machines(cloud, &id, &resources, &[]).await?,
        };
        let state = match life {
            Some(_) => "alive",
            // Addresses lead to no machine, whether their cluster runs or not.
            None if resources.iter().all(|it| it.named.is_some()) => "unknown",
            None => "dead",
        };
        let names = BTreeSet::from_iter(resources.iter().filter_map(|it| it.cluster_name.clone()));
        let name = names.into_iter().reduce(|all, next| format!("{all}, {next}"));
        Ok(Entry { id, name, state, life, resources })
    };
    let clusters = each("clusters", Vec::from_iter(by_id), look).await;
    let clusters = clusters.into_iter().collect::<Result<Vec<_>>>()?;

    let mut table = Table::new(["STATE", "ID", "NAME", "HOLDS"]);
    for Entry { id, name, state, life, resources } in &clusters {
        let tone = if life.is_some() { Tone::Good } else { Tone::Notable };
        let mut cluster = Some([*state, id, name.as_deref().unwrap_or("-")]);
        for orphan in resources.iter().take(MOST_ROWS) {
            let [state, id, name] = cluster.take().unwrap_or_default();
            table.row(tone, [state, id, name, &orphan.resource]);
        }
        if let Some(rest @ [_, ..]) = resources.get(MOST_ROWS..) {
            table.row(tone, ["", "", "", &more(rest)]);
        }
    }
    if !unmarked.is_empty() {
        let resources = count(unmarked.len(), "resource");
        let holds = format!("{resources} with no cluster ID, which -o json lists");
        table.row(Tone::Plain, ["unknown", "-", "-", &holds]);
    }
    for Orphan { resource, doubt, .. } in &unlisted {
        let holds = format!("{resource} {}", doubt.as_deref().unwrap_or_default());
        table.row(Tone::Plain, ["unknown", "-", "-", &holds]);
    }
    let text = format!("{}Found {}.\n", table.render(), count(clusters.len(), "cluster"));
    let json = json!({"clusters": clusters, "unmarked": unmarked, "unlisted": unlisted});
    Ok(Report { text, json, exit_code: 0 })
}
