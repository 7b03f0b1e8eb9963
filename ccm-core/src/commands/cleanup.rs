//! `cleanup`. It first plans every deletion, and `--yes` runs no step that is not in that preview.

use std::collections::{HashMap, HashSet};

use tokio::time::sleep;

use super::inventory::{Inventory, Item, State, called, find, list};
use super::removal::{LONGEST_POLL, Removal, note, preview, remove};
use super::survey::{Report, Survey, count, each};
use crate::cloud::address::claim::Order;
use crate::{Cloud, Error, Orphan, Result};

/// With names, only those are listed and deleted.
pub(super) async fn run(survey: &Survey<'_>, cloud: &Cloud, names: &[String]) -> Result<Inventory> {
    let (cluster_id, mut items) = (survey.cluster_id().await?, list(survey, cloud).await?);
    if !names.is_empty() {
        items = pick(items, names)?;
    }
    let is_doomed = |item: &Item| !names.is_empty() || item.state == State::Orphan;
    let is_confirmed = survey.setup.flags().boolean("yes");
    let mut held = items.iter().filter(|it| it.state == State::Live && !it.orphan.is_kept());
    if let Some(item) = held.next().filter(|_| is_confirmed && names.is_empty()) {
        return Err(item.may_be_alive().remedy(
            "run cleanup from its own context with no --cluster-id, or delete its machines first; \
             a resource that you name by itself is deleted even if it still carries traffic",
        ));
    }
    let order = if names.is_empty() { Order::Delete } else { Order::Release };
    let mut seen = HashSet::new();
    let doomed = items.iter().filter(|item| is_doomed(item)).map(|item| &item.orphan);
    let doomed: Vec<_> = doomed.filter(|it| it.name.is_some() && seen.insert(&it.name)).collect();
    let previews =
        each("orphans", doomed.clone(), async |it| preview(survey, cloud, it, &order).await).await;
    let mut shown = Vec::new();
    previews.iter().flatten().flatten().for_each(|step| note(&mut shown, step));

    let (mut steps, mut results) = (Vec::new(), HashMap::new());
    for (orphan, preview) in doomed.into_iter().zip(previews) {
        let result = match preview {
            Ok(_) if !is_confirmed => continue,
            Ok(_) => remove(survey, cloud, orphan, &order, &shown, &mut steps).await,
            Err(error) => Err(error),
        };
        results.insert(orphan.name.clone(), result);
    }
    if !is_confirmed {
        for item in items.iter_mut().filter(|item| is_doomed(item)) {
            let error = results.get(&item.orphan.name).and_then(|it| it.as_ref().err());
            item.result = error.map(|error| format!("cannot be deleted: {error}"));
        }
        let errors = items.iter().filter(|item| item.result.is_some()).count();
        let pending = items.iter().filter(|item| is_doomed(item)).count() - errors;
        return Ok(Inventory { cluster_id, pending, errors, items, steps: shown });
    }
    // The cloud has the last word on what went, and its listing may lag.
    let is_in = |left: &[Orphan], item: &Item| {
        // The name of an address changes when its namesake goes, so the address itself is compared.
        let case =
            |it: &Orphan| (it.id.clone(), it.address.clone(), it.is_kept(), it.doubt.is_some());
        left.iter().any(|it| case(it) == case(&item.orphan))
    };
    let (mut left, mut pending, mut errors) = (find(survey, cloud).await?.0, 0, 0);
    if items.iter().any(|item| is_doomed(item) && is_in(&left, item)) {
        sleep(LONGEST_POLL).await;
        left = find(survey, cloud).await?.0;
    }
    for item in items.iter_mut().filter(|item| is_doomed(item)) {
        let why = match results.get(&item.orphan.name) {
            Some(Ok(Removal::Unforeseen(step))) => {
                pending += 1;
                item.result = Some(format!("waits, since the preview did not show: {step}"));
                continue;
            }
            Some(Ok(Removal::Done(warning))) => warning.clone(),
            Some(Err(error)) => Some(error.to_string()),
            None => None,
        };
        let is_left = is_in(&left, item);
        errors += usize::from(is_left);
        item.result = Some(match (is_left, why) {
            (false, None) => "deleted".to_owned(),
            (false, Some(note)) => format!("deleted, but {note}"),
            (true, why) => {
                format!("not deleted: {}", why.as_deref().unwrap_or("something may still use it"))
            }
        });
    }
    Ok(Inventory { cluster_id, pending, errors, items, steps })
}

fn pick(mut items: Vec<Item>, names: &[String]) -> Result<Vec<Item>> {
    for name in names {
        let problem = match called(&items, name)?.iter().map(|item| item.state).max() {
            None => "is neither an orphan nor a kept address; `cleanup` lists the names",
            Some(State::InUse) => "is in use; delete its Services first",
            Some(State::Unmarked) if names.len() > 1 => {
                "may be another cluster's; name it by itself"
            }
            Some(State::Live) if names.len() > 1 => "may still be in use; name it by itself",
            Some(_) => continue,
        };
        return Err(Error::invalid(format!("{name:.200} {problem}")));
    }
    items.retain(|item| names.iter().any(|name| item.orphan.is_called(name)));
    Ok(items)
}

impl Report for Inventory {
    fn to_text(&self) -> String {
        let has_run = self.items.iter().any(|item| item.result.is_some());
        let summary = match (self.errors, self.pending) {
            (0, 0) if has_run => "Done.".to_owned(),
            (0, 0) if self.items.iter().any(|item| item.state == State::Live) => {
                "The cluster may be alive, so a resource goes only when you name it by itself."
                    .to_owned()
            }
            (0, 0) => "No orphans.".to_owned(),
            (0, _) if has_run => {
                "More steps have come up. Run cleanup again to see them.".to_owned()
            }
            (0, pending) => format!("With --yes, {} would be deleted.", count(pending, "resource")),
            (errors, _) => format!("{} could not be deleted.", count(errors, "resource")),
        };
        self.render(&self.steps, &summary)
    }

    fn exit_code(&self) -> u8 {
        match (self.errors, self.pending) {
            (1.., _) => 1,
            (0, 1..) => 2,
            (0, 0) => 0,
        }
    }
}
