//! `cleanup`. It first plans every deletion, and `--yes` runs no step that is not in that preview.

use std::collections::{HashMap, HashSet};

use tokio::time::sleep;

use super::inventory::{Inventory, Item, State, called, find, list};
use super::removal::{LONGEST_POLL, Removal, Steps, add_new, preview, remove};
use super::survey::{Report, Survey, count, each, exit_code};
use crate::cloud::address::claim::Order;
use crate::{Error, Orphan, Result};

/// How the removal of each name went.
type Results = HashMap<Option<String>, Result<Removal>>;

/// With names, only those are listed and deleted.
pub(super) async fn run(survey: &Survey, names: &[String]) -> Result<Report> {
    let (cluster_id, mut items) = (survey.cluster().read_id().await?, list(survey).await?);
    let (order, is_confirmed) = (
        if names.is_empty() { Order::Delete } else { Order::Release },
        survey.flags().boolean("yes"),
    );
    let held = items.iter().find(|it| it.state == State::Live && !it.orphan.is_kept());
    if !names.is_empty() {
        items = pick(items, names)?;
    } else if let Some(item) = held.filter(|_| is_confirmed) {
        return Err(item.may_be_alive().remedy(
            "run cleanup from its own context with no --cluster-id, or delete its machines first; \
             a resource that you name by itself is deleted even if it still carries traffic",
        ));
    }
    let is_doomed = |item: &&mut Item| !names.is_empty() || item.state == State::Orphan;
    let mut doomed = Vec::from_iter(items.iter_mut().filter(is_doomed));
    let (mut seen, mut steps, mut results) = (HashSet::new(), Steps::default(), Results::new());
    let mut orphans = Vec::from_iter(doomed.iter().map(|item| &item.orphan));
    orphans.retain(|orphan| orphan.name.is_some() && seen.insert(orphan.name.clone()));
    let previews = each("orphans", orphans.clone(), async |it| preview(survey, it, &order).await);
    let previews = previews.await;
    add_new(&mut steps.shown, previews.iter().flatten().flatten());
    for (orphan, preview) in orphans.into_iter().zip(previews) {
        let result = match preview {
            Ok(_) if !is_confirmed => continue,
            Ok(_) => remove(survey, orphan, &order, &mut steps).await,
            Err(error) => Err(error),
        };
        results.insert(orphan.name.clone(), result);
    }
    let (errors, pending, steps) = if is_confirmed {
        let (errors, pending) = look_again(survey, &mut doomed, &results).await?;
        (errors, pending, steps.begun)
    } else {
        for item in &mut doomed {
            let error = results.get(&item.orphan.name).and_then(|it| it.as_ref().err());
            item.result = error.map(|error| format!("cannot be deleted: {error}"));
        }
        let errors = doomed.iter().filter(|item| item.result.is_some()).count();
        (errors, doomed.len() - errors, steps.shown)
    };
    let inventory = Inventory { cluster_id, pending, errors, items, steps };
    Ok(inventory.report(!is_confirmed, &summary(survey, &inventory), exit_code(errors, pending)))
}

/// The cloud has the last word on what went. Returns how many items failed, and how many wait.
async fn look_again(
    survey: &Survey,
    items: &mut [&mut Item],
    results: &Results,
) -> Result<(usize, usize)> {
    // The name of an address changes when its namesake goes, so the address itself is compared.
    let case = |it: &Orphan| (it.id.clone(), it.address.clone(), it.is_kept(), it.doubt.is_some());
    let look = async || find(survey).await.map(|it| HashSet::<_>::from_iter(it.0.iter().map(case)));
    let (mut left, mut errors, mut pending) = (look().await?, 0, 0);
    if items.iter().any(|item| left.contains(&case(&item.orphan))) {
        // The listing may lag.
        sleep(LONGEST_POLL).await;
        left = look().await?;
    }
    for item in items {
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
        let is_left = left.contains(&case(&item.orphan));
        errors += usize::from(is_left);
        item.result = Some(match (is_left, why) {
            (false, None) => "deleted".to_owned(),
            (false, Some(note)) => format!("deleted, but {note}"),
            (true, None) => "not deleted: something may still use it".to_owned(),
            (true, Some(why)) => format!("not deleted: {why}"),
        });
    }
    Ok((errors, pending))
}

fn pick(mut items: Vec<Item>, names: &[String]) -> Result<Vec<Item>> {
    let is_alone = names.len() == 1;
    for name in names {
        let problem = match called(&items, name)?.iter().map(|item| item.state).max() {
            None => "is neither an orphan nor a kept address; `cleanup` lists the names",
            Some(State::InUse) => "is in use; delete its Services first",
            Some(State::Unmarked) if !is_alone => "may be another cluster's; name it by itself",
            Some(State::Live) if !is_alone => "may still be in use; name it by itself",
            Some(_) => continue,
        };
        return Err(Error::invalid(format!("{name:.200} {problem}")));
    }
    items.retain(|item| names.iter().any(|name| item.orphan.is_called(name)));
    Ok(items)
}

fn summary(survey: &Survey, Inventory { items, errors, pending, .. }: &Inventory) -> String {
    let has_run = items.iter().any(|item| item.result.is_some());
    let has_nothing = items.iter().all(|item| item.state == State::Unmarked);
    match (*errors, *pending) {
        (0, 0) if has_run => "Done.".into(),
        (0, 0) if items.iter().any(|item| item.state == State::Live) => {
            "The cluster may be alive, so a resource goes only when you name it by itself.".into()
        }
        (0, 0) if has_nothing && survey.flags().is_given("cluster-id") => {
            "The cloud has nothing of that cluster ID. `clusters` lists the IDs that it has.".into()
        }
        (0, 0) => "No orphans.".into(),
        (0, _) if has_run => "More steps have come up. Run cleanup again to see them.".into(),
        (0, pending) => format!("With --yes, {} would be deleted.", count(pending, "resource")),
        (errors, _) => format!("{} could not be deleted.", count(errors, "resource")),
    }
}
