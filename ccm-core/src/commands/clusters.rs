//! `clusters`: every cluster whose ID is on something in this cloud. It needs no cluster itself.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::liveness;
use super::survey::{Report, Survey, count, each};
use super::terminal::{Table, Tone};
use crate::{Cloud, Orphan, Result};

/// The table names this many resources of one cluster; the JSON has them all.
const ROWS_PER_CLUSTER: usize = 10;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Alive,
    /// It holds only addresses, which lead to no machine whether it runs or not.
    Unknown,
    Dead,
}

#[derive(Serialize)]
struct Entry {
    id: String,
    /// The names in its marks. There are several if its `--cluster-name` has changed.
    name: Option<String>,
    state: State,
    /// What shows that it is alive.
    #[serde(skip_serializing_if = "Option::is_none")]
    life: Option<String>,
    resources: Vec<Orphan>,
}

#[derive(Serialize)]
pub(super) struct Clusters {
    clusters: Vec<Entry>,
    /// What has our names but no cluster ID.
    unmarked: Vec<Orphan>,
    /// The kinds of resource that the credentials may not list.
    unlisted: Vec<Orphan>,
}

pub(super) async fn run(survey: &Survey<'_>, cloud: &Cloud) -> Result<Clusters> {
    let (own, mut all) = (survey.cluster_id().await?, Vec::new());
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
    let (mut by_id, mut rest) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for orphan in all {
        match orphan.cluster_id.clone() {
            Some(id) => by_id.entry(id).or_default().push(orphan),
            None => rest.push(orphan),
        }
    }
    let look = async |(id, resources): (String, Vec<Orphan>)| {
        let life = match id == own {
            true => Some("it is the context's cluster".to_owned()),
            false => {
                liveness::of_machines(cloud, &id, &resources, &[]).await?.map(|it| it.to_string())
            }
        };
        let state = match life {
            Some(_) => State::Alive,
            None if resources.iter().all(|it| it.named.is_some()) => State::Unknown,
            None => State::Dead,
        };
        let names = BTreeSet::from_iter(resources.iter().filter_map(|it| it.cluster_name.clone()));
        let name = names.into_iter().reduce(|all, next| format!("{all}, {next}"));
        Ok(Entry { id, name, state, life, resources })
    };
    let clusters = each("clusters", Vec::from_iter(by_id), look).await;
    let (unlisted, unmarked) = rest.into_iter().partition(|it| it.is_unlisted);
    Ok(Clusters { clusters: clusters.into_iter().collect::<Result<_>>()?, unmarked, unlisted })
}

impl Report for Clusters {
    fn to_text(&self) -> String {
        let mut table = Table::new(["STATE", "ID", "NAME", "HOLDS"]);
        for Entry { id, name, state, resources, .. } in &self.clusters {
            let (tone, word) = match state {
                State::Alive => (Tone::Good, "alive"),
                State::Unknown => (Tone::Plain, "unknown"),
                State::Dead => (Tone::Notable, "dead"),
            };
            let mut cluster = Some([word, id, name.as_deref().unwrap_or("-")]);
            for orphan in resources.iter().take(ROWS_PER_CLUSTER) {
                let [word, id, name] = cluster.take().unwrap_or_default();
                table.row(tone, [word, id, name, &orphan.resource]);
            }
            if let Some(rest @ [_, ..]) = resources.get(ROWS_PER_CLUSTER..) {
                let more = format!("and {} more, which -o json lists", rest.len());
                table.row(tone, ["", "", "", &more]);
            }
        }
        if !self.unmarked.is_empty() {
            let resources = count(self.unmarked.len(), "resource");
            let holds = format!("{resources} with no cluster ID, which -o json lists");
            table.row(Tone::Plain, ["unknown", "-", "-", &holds]);
        }
        for Orphan { resource, doubt, .. } in &self.unlisted {
            let holds = format!("{resource} {}", doubt.as_deref().unwrap_or_default());
            table.row(Tone::Plain, ["unknown", "-", "-", &holds]);
        }
        format!("{}Found {}.\n", table.render(), count(self.clusters.len(), "cluster"))
    }

    fn exit_code(&self) -> u8 {
        0
    }
}
