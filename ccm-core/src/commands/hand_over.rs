//! `hand-over`: gives a kept address to another name, namespace or cluster.
//!
//! It takes the cloud's credentials, which no tenant has. It succeeds only once a listing shows the
//! new mark alone, since a provider may go on without a write that its key is refused.

use std::net::IpAddr;

use serde_json::Value;
use tokio::time::sleep;

use super::inventory::{Inventory, Item, State, called, item, list, list_steps};
use super::origin::parse_cluster_id;
use super::removal::{LONGEST_POLL, Removal, Steps, preview, remove};
use super::survey::{Report, Survey};
use super::terminal::say;
use super::verify::objects::NAMESPACES;
use crate::cloud::address::claim::Order;
use crate::cloud::address::name::parse_name;
use crate::controllers::service::orphans::owners;
use crate::{AddressMark, Error, Keep, Orphan, Result};

/// How many listings may lag behind the last write.
const LOOKS: usize = 3;

pub(crate) struct Arguments {
    /// The address's present `namespace/name`, or its number.
    address: String,
    /// The new namespace and name.
    name: Option<(String, String)>,
    cluster_id: Option<String>,
}

impl Arguments {
    pub fn parse(words: &[&str]) -> Result<Self> {
        let (address, targets) = words.split_first().unwrap_or((&"", &[]));
        let (names, ids): (Vec<&str>, Vec<&str>) = targets.iter().partition(|it| it.contains('/'));
        if targets.is_empty() || names.len() > 1 || ids.len() > 1 {
            return Err(Error::invalid(
                "write hand-over NAMESPACE/NAME, and then the new NAMESPACE/NAME, the new CLUSTER-ID or both",
            ));
        }
        let name = names.first().map(|key| parse_key(key)).transpose()?;
        let parse_id =
            |id: &&str| parse_cluster_id(id).map_err(|it| it.remedy("or write NAMESPACE/NAME"));
        let cluster_id = ids.first().map(parse_id).transpose()?;
        let address = parse_numbers(address).unwrap_or_else(|| address.trim().to_owned());
        Ok(Self { address, name, cluster_id })
    }

    /// The mark that the address is to have. With no new name it keeps `present`'s.
    fn mark(&self, cluster_id: &str, present: Option<&AddressMark>) -> Option<AddressMark> {
        let present_name = present.map(|it| (it.namespace.clone(), it.name.clone()));
        let (namespace, name) =
            self.name.clone().or(present_name).or_else(|| parse_key(&self.address).ok())?;
        let keep = present.map_or("asked", |it| it.values()[4]);
        // Only the recorded Service clears `keep-address` by removing it, and the old one does not
        // come along to a new name.
        let stays = present.filter(|it| it.namespace == namespace && it.name == name);
        let service = stays.map_or(&name, |it| &it.service);
        let cluster_id = self.cluster_id.as_deref().unwrap_or(cluster_id);
        AddressMark::from_values([cluster_id, &namespace, &name, service, keep].map(Some))
    }
}

fn parse_key(key: &str) -> Result<(String, String)> {
    let (namespace, name) = key.split_once('/').unwrap_or((key, ""));
    let parse = |text| parse_name(text).map_err(Error::invalid);
    Ok((parse(namespace)?, parse(name)?))
}

/// Addresses that commas separate, as clouds write them. `None` if the text is something else.
fn parse_numbers(text: &str) -> Option<String> {
    let is_usable = |ip: &IpAddr| !ip.is_unspecified() && !ip.is_multicast();
    let parse = |it: &str| Some(it.trim().parse().ok().filter(is_usable)?.to_string());
    Some(text.split(',').map(parse).collect::<Option<Vec<_>>>()?.join(","))
}

pub(super) async fn run(survey: &Survey, asked: Arguments) -> Result<Report> {
    let (cluster_id, name) = (survey.cluster().read_id().await?, &asked.address);
    let (items, all) = (list(survey).await?, everything(survey).await?);
    let inventory = |items, pending, steps| Inventory {
        cluster_id: cluster_id.clone(),
        pending,
        errors: 0,
        items,
        steps,
    };
    let unknown = || {
        Error::invalid(format!("{name:.200} is not a kept address of cluster {cluster_id}"))
            .remedy("`cleanup` and `clusters` list the names")
    };
    // A change of marks that was cut off leaves the address with both. The old one is the one to go.
    let is_new = |it: &&Item| asked.mark(&cluster_id, None).is_some_and(|to| has(&it.orphan, &to));
    let source = called(&items, name)?.into_iter().min_by_key(is_new).cloned();
    let present = source.as_ref().and_then(|it| it.orphan.named.as_ref()).map(|(_, mark)| mark);
    let to = asked.mark(&cluster_id, present).ok_or_else(unknown)?;
    let (target, is_number) = (describe(&to), parse_numbers(name).is_some());
    if to.cluster_id == cluster_id && (to.key() == *name || asked.name.is_none()) {
        let problem = format!("{cluster_id} is this cluster's own ID, and the name is the same");
        return Err(Error::invalid(problem));
    }

    // An earlier run may have been cut off after its last write.
    let is_left = |it: &Orphan| {
        it.cluster_id.as_ref() == Some(&cluster_id) && it.is_called(name) && !has(it, &to)
    };
    let has_work = all.iter().chain(source.iter().map(|it| &it.orphan)).any(is_left);
    let done = all.iter().find(|it| has(it, &to) && (!is_number || it.is_called(name)));
    if let Some(done) = done.filter(|_| !has_work) {
        let summary = format!("Nothing to do: address {} is {target} already.", done.address);
        return Ok(inventory(Vec::new(), 0, Vec::new()).report(false, &summary, 0));
    }
    let source = match source {
        Some(source) => source,
        None if is_number && to.cluster_id == cluster_id => from_outside(survey, name, &to),
        None => return Err(unknown()),
    };
    let address = source.orphan.address.clone();
    check_free(survey, &all, &address, &to)?;
    let mut items = in_the_way(&items, &all, &source, &to)?;
    items.push(source);

    let order = |it: &Item| match it.orphan.named {
        Some(_) => Order::HandOver(Box::new(to.clone())),
        None => Order::Delete,
    };
    let mut steps = Steps { is_printed: true, ..Steps::default() };
    for item in &items {
        let shown = preview(survey, &item.orphan, &order(item)).await?;
        if shown.is_empty() && !item.orphan.is_kept() && item.orphan.named.is_some() {
            return Err(unknown());
        }
        steps.shown.extend(shown);
    }
    if let Some(doubt) = doubt(survey, &all, &to).await {
        say(&format!("Warning: {doubt}. That can be right before a restore; otherwise check it."));
    }
    if survey.flags().boolean("dry-run") {
        let summary = format!("Without --dry-run, address {address} would become {target}.");
        return Ok(inventory(items, 1, steps.shown).report(true, &summary, 0));
    }
    say(list_steps(&steps.shown).trim_end());

    let mut error =
        Error::transient(format!("the cloud does not show address {address} as {target} alone"));
    for item in &mut items {
        let is_address = item.orphan.named.is_some();
        if is_address {
            // The deletions can take minutes, and one listing proves no absence.
            check_free(survey, &everything(survey).await?, &address, &to)?;
        }
        match remove(survey, &item.orphan, &order(item), &mut steps).await? {
            Removal::Done(Some(warning)) if is_address => error = error.remedy(warning),
            Removal::Done(_) => {}
            Removal::Unforeseen(step) => {
                let problem = format!("the cloud changed meanwhile, and would need: {step}");
                return Err(Error::transient(problem).remedy("run the command again"));
            }
        }
        let handed = || format!("handed to cluster {}, as {}", to.cluster_id, to.key());
        item.result = Some(if is_address { handed() } else { "deleted".to_owned() });
    }
    for _ in 0..LOOKS {
        let mut all = everything(survey).await?;
        check_free(survey, &all, &address, &to)?;
        all.retain(|it| it.named.is_some() && it.is_called(&address));
        if !all.is_empty() && all.iter().all(|it| has(it, &to)) {
            let summary = format!("Done. Address {address} is {target}.");
            return Ok(inventory(items, 0, steps.begun).report(false, &summary, 0));
        }
        sleep(LONGEST_POLL).await;
    }
    Err(error.remedy("check the credentials' rights, and run the command again"))
}

/// What every cluster has in the cloud.
async fn everything(survey: &Survey) -> Result<Vec<Orphan>> {
    survey.planner()?.load_balancers.inventory(&[]).await
}

/// What suggests that the new owner is mistyped.
async fn doubt(survey: &Survey, all: &[Orphan], to: &AddressMark) -> Option<String> {
    let AddressMark { cluster_id, namespace, .. } = to;
    let context = survey.context.as_ref().unwrap_or(survey.cluster());
    if context.id().ok()? != *cluster_id {
        let is_new = all.iter().all(|it| it.cluster_id.as_ref() != Some(cluster_id));
        return is_new.then(|| format!("no load balancer or address has cluster ID {cluster_id}"));
    }
    // The controller's own role may not read namespaces, which is no reason for doubt.
    let found = context.kube().get::<Value>(&NAMESPACES.path("", namespace)).await.ok()?;
    found.is_none().then(|| format!("the cluster has no namespace {namespace}"))
}

fn has(orphan: &Orphan, name: &AddressMark) -> bool {
    let is_same =
        |mark: &AddressMark| mark.cluster_id == name.cluster_id && mark.key() == name.key();
    orphan.named.as_ref().is_some_and(|(_, mark)| is_same(mark))
}

fn describe(mark: &AddressMark) -> String {
    format!("{} of cluster {}", mark.key(), mark.cluster_id)
}

/// An address that the cloud does not list. Only a provider that holds its records in each cluster
/// has a step for it, which is how one such cluster receives another's address.
fn from_outside(survey: &Survey, address: &str, to: &AddressMark) -> Item {
    let orphan = Orphan::named_address(address, AddressMark { keep: Keep::No, ..to.clone() });
    let item = item(survey, orphan, &owners(survey.cluster().services().all()));
    Item { state: if item.state == State::InUse { State::InUse } else { State::Kept }, ..item }
}

/// Fails if another address has the new name.
fn check_free(survey: &Survey, all: &[Orphan], address: &str, to: &AddressMark) -> Result<()> {
    let marked = all.iter().find(|it| has(it, to) && !it.is_called(address));
    // Some providers mark an address only if it is kept.
    let is_here = survey.cluster().id()? == to.cluster_id;
    let served = survey.names.services(&to.key()).into_iter();
    let mut served = served.filter(|it| is_here && !it.is_at(address));
    let other = served.find_map(|it| it.ingress().first()?.ip.clone());
    let Some(other) = marked.map(|it| it.address.clone()).or(other) else { return Ok(()) };
    let problem = format!("the name {} is taken by address {other}", describe(to));
    Err(Error::invalid(problem).remedy("choose another name, or release that address"))
}

/// The load balancers that are left on the address, whose ports its next Service could not use. It
/// fails unless they may be deleted and the address is free to go.
fn in_the_way(
    items: &[Item],
    all: &[Orphan],
    source: &Item,
    to: &AddressMark,
) -> Result<Vec<Item>> {
    let is_on_it = |it: &Orphan| it.named.is_none() && source.orphan.is_called(&it.address);
    let mut doomed = Vec::from_iter(items.iter().filter(|it| is_on_it(&it.orphan)).cloned());
    if let Some(item) = doomed.iter().chain([source]).find(|it| it.state == State::Live) {
        let remedy = "hand it over from that cluster's own context, or delete its machines first";
        return Err(item.may_be_alive().remedy(remedy));
    } else if source.state == State::InUse {
        let problem = format!("{} is in use by Service {}", source.orphan.resource, source.service);
        return Err(Error::invalid(problem).remedy("delete its Services first"));
    } else if source.state != State::Kept {
        return Err(Error::invalid(format!("{} is not a kept address", source.orphan.resource)));
    }
    doomed.retain(|it| it.state == State::Orphan);
    // The new owner may use the address already, if an earlier run was cut off.
    let is_expected = |it: &Orphan| {
        doomed.iter().any(|item| item.orphan.id == it.id)
            || it.cluster_id.as_ref() == Some(&to.cluster_id)
    };
    if let Some(other) = all.iter().find(|it| is_on_it(it) && !is_expected(it)) {
        let problem = format!("{} is on the address, and may be another cluster's", other.resource);
        return Err(Error::invalid(problem).remedy("delete it first, with cleanup"));
    }
    // Orphans with one name go together.
    doomed.sort_by_key(|it| it.orphan.id.clone());
    doomed.dedup_by_key(|it| it.orphan.id.clone());
    Ok(doomed)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "07e40000-0000-4000-8000-000000000001";

    #[test]
    fn the_new_name_and_the_new_cluster_come_alone_or_in_either_order() {
        let target = |words: &[&str]| {
            Arguments::parse(words).map(|it| describe(&it.mark("here", None).unwrap()))
        };
        let there = format!("shop/www of cluster {ID}");
        assert_eq!(target(&["shop/www", &ID.to_uppercase()]).unwrap(), there);
        assert_eq!(target(&["a/b", "shop/www", ID]).unwrap(), there);
        assert_eq!(target(&["192.0.2.1", ID, " shop/www"]).unwrap(), there);
        assert_eq!(target(&["a/b", "shop/www"]).unwrap(), "shop/www of cluster here");
        let wrong: [&[&str]; 7] = [
            &[],
            &["a/b"],
            &["a/b", "www"],
            &["a/b", "Shop/www"],
            &["a/b", "shop/www/x"],
            &["a/b", "c/d", "e/f"],
            &["a/b", ID, ID],
        ];
        for words in wrong {
            assert!(target(words).is_err(), "{words:?}");
        }
    }
}
