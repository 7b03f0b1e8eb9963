//! Sends the same requests to a real server and to the simulator, and compares the responses and
//! what each holds afterwards.

mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;
use sandbox::objects::{items, text};
use sandbox::{Options, each};
use serde_json::{Value, json};

use self::requests::{Generator, Kind, RULE, Request, VMS, kinds};
use crate::client::{Client, Refused};
use crate::plain::Place;
use crate::{CloudStack, Role};

const REQUESTS_PER_SEED: usize = 60;
/// What is compared of the objects inside an entity.
const INNER_FIELDS: [&str; 6] = ["key", "value", "sourceport", "instanceport", "state", "id"];

/// An account on one of the two servers.
pub struct Side {
    client: Client,
    is_internal: bool,
    /// The id that each symbol stands for.
    ids: BTreeMap<String, String>,
}

impl Side {
    pub async fn new<F: Future<Output = Result<String>>>(
        client: Client,
        Place { network, vpc }: Place,
        add_vm: impl Fn(String) -> F,
    ) -> Result<Self> {
        let listed =
            client.list(&format!("listNetworks&id={network}")).await?.pop().unwrap_or_default();
        let capabilities = items(&listed["service"]).iter().flat_map(|it| items(&it["capability"]));
        let is_internal =
            { capabilities }.any(|it| it["name"] == "LbSchemes" && it["value"] == "Internal");
        let mut ids = BTreeMap::from([("<network>".to_owned(), network)]);
        ids.extend(vpc.map(|id| ("<vpc>".to_owned(), id)));
        ids.extend(listed["aclid"].as_str().map(|id| ("<acl>".to_owned(), id.to_owned())));
        for number in 0..VMS {
            ids.insert(format!("<vm {number}>"), add_vm(format!("vm-{number}")).await?);
        }
        Ok(Self { client, is_internal, ids })
    }

    async fn of(simulator: &CloudStack) -> Result<Self> {
        let (client, place) = simulator.client()?;
        Self::new(client, place, async |name| Ok(simulator.state().add_vm(&name))).await
    }

    /// A simulator with this side's version and kind of network.
    async fn simulator(&self) -> Result<CloudStack> {
        let capabilities = self.client.call("listCapabilities").await?;
        let simulator = CloudStack::serve(Options::default()).await?;
        let mut cloud = simulator.state();
        cloud.settings.version = text(&capabilities["capability"]["cloudstackversion"]).into();
        (cloud.settings.role, cloud.settings.in_project) =
            (Role::User, self.client.project.is_some());
        if self.ids.contains_key("<vpc>") {
            cloud.use_vpc("custom");
        }
        if self.is_internal {
            cloud.networks.values_mut().for_each(|network| network.schemes = "Internal");
        }
        drop(cloud);
        Ok(simulator)
    }

    fn with_ids(&self, text: &str) -> String {
        self.ids.iter().fold(text.to_owned(), |text, (symbol, id)| text.replace(symbol, id))
    }

    fn with_symbols(&self, text: &str) -> String {
        self.ids.iter().fold(text.to_owned(), |text, (symbol, id)| text.replace(id, symbol))
    }

    /// What became of a request, and the server's own words if it failed.
    async fn send(&mut self, request: &Request, symbol: &str) -> Result<(String, String)> {
        let chosen_job = sandbox::uuid().to_string();
        let text = self.with_ids(&request.text).replace("<job>", &chosen_job);
        let outcome = async {
            if text.starts_with("list") {
                return Ok(format!("{} items", self.client.list(&text).await?.len()));
            }
            let response = self.client.call(&text).await?;
            if let Some(id) = response["id"].as_str().filter(|_| request.creates.is_some()) {
                // The pool may give an address out again.
                self.ids.retain(|_, known| known != id);
                self.ids.insert(symbol.to_owned(), id.to_owned());
            }
            self.client.finish(response["jobid"].as_str().unwrap_or_default()).await?;
            if !text.contains(&chosen_job) {
                return Ok("success".to_owned());
            }
            let job = self.client.call(&format!("queryAsyncJobResult&jobid={chosen_job}")).await?;
            anyhow::Ok(self.with_symbols(&format!("a job on {}", job["jobinstanceid"])))
        };
        match outcome.await {
            Ok(outcome) => Ok((outcome, String::new())),
            Err(error) => {
                let Refused { code, text, is_from_job } = error.downcast()?;
                Ok((
                    format!("error {code}{}", if is_from_job { " from the job" } else { "" }),
                    text,
                ))
            }
        }
    }

    /// Each entity that has a symbol, as the provider sees it.
    async fn state(&self) -> Result<BTreeMap<String, String>> {
        let mut state = BTreeMap::new();
        for kind in kinds(self.ids.contains_key("<vpc>")) {
            let mut listed = self.client.list(&self.with_ids(kind.listing)).await?;
            listed.retain(|it| self.ids.values().any(|id| it["id"] == *id));
            let described = each(&listed, |it| self.describe(kind, it)).await?;
            let symbols = listed.iter().map(|it| self.with_symbols(text(&it["id"])));
            state.extend(symbols.zip(described));
        }
        Ok(state)
    }

    async fn describe(&self, kind: &Kind, entity: &Value) -> Result<String> {
        let mut fields = Value::from_iter(kind.fields.iter().map(|&it| (it, entity[it].clone())));
        if *kind == RULE {
            let id = text(&entity["id"]);
            let members =
                self.client.list(&format!("listLoadBalancerRuleInstances&id={id}")).await?;
            fields["members"] = members.iter().map(|vm| json!({"id": vm["id"]})).collect();
            let policies =
                self.client.list(&format!("listLBStickinessPolicies&lbruleid={id}")).await?;
            let policies = policies.iter().flat_map(|it| items(&it["stickinesspolicy"]));
            fields["policies"] = policies
                .map(|it| json!({"key": it["methodname"], "value": it["params"]}))
                .collect();
        }
        // Lists come in no fixed order, and an empty one may be left out.
        for list in fields
            .as_object_mut()
            .into_iter()
            .flat_map(|it| it.values_mut())
            .filter(|it| it.is_array())
        {
            let brief = |it: &Value| {
                self.with_symbols(
                    &Value::from_iter(INNER_FIELDS.map(|field| it[field].clone())).to_string(),
                )
            };
            let mut sorted = Vec::from_iter(items(list).iter().map(brief));
            sorted.sort();
            *list = if sorted.is_empty() {
                Value::Null
            } else {
                sorted.join(" ").replace('"', "").into()
            };
        }
        Ok(self.with_symbols(&fields.to_string()))
    }

    /// Deletes what one seed has made, newest first.
    async fn clear(&mut self, made: &[(Kind, String, bool)]) {
        for (kind, symbol, is_present) in made.iter().rev() {
            if let Some(id) = self.ids.remove(symbol).filter(|_| *is_present) {
                self.client.run(&format!("{}&id={id}", kind.deletion)).await.ok();
            }
        }
    }
}

/// Each way in which the simulator departs from `real`.
pub async fn compare(mut real: Side, seeds: Range<u64>) -> Result<Vec<String>> {
    let mut differences = Vec::new();
    for seed in seeds {
        let simulator = real.simulator().await?;
        let found = run_seed(&mut real, &mut Side::of(&simulator).await?, seed).await?;
        differences.extend(found.into_iter().map(|it| format!("seed {seed}: {it}")));
    }
    Ok(differences)
}

impl CloudStack {
    /// How this simulator departs from another on one seed's requests.
    pub async fn differences_from(&self, other: &Self, seed: u64) -> Result<Vec<String>> {
        run_seed(&mut Side::of(other).await?, &mut Side::of(self).await?, seed).await
    }
}

/// It ends at the first difference in state, since all that follows would differ too.
async fn run_seed(real: &mut Side, ours: &mut Side, seed: u64) -> Result<Vec<String>> {
    let (is_vpc, is_internal) = (real.ids.contains_key("<vpc>"), real.is_internal);
    let random = fastrand::Rng::with_seed(seed);
    let mut generator = Generator { random, is_vpc, is_internal, made: Vec::new() };
    let (mut differences, mut before) = (Vec::new(), BTreeMap::new());
    for number in 0..REQUESTS_PER_SEED {
        let request = generator.next();
        let symbol = format!("<{} {number}>", request.creates.map_or("", |it| it.name));
        let (theirs, why) = real.send(&request, &symbol).await?;
        let (outcome, _) = ours.send(&request, &symbol).await?;
        let (state, simulated) = (real.state().await?, ours.state().await?);
        let mut found = Vec::new();
        if theirs != outcome {
            found.push(format!("the server gives {theirs} {why}\nthe simulator gives {outcome}"));
        }
        for symbol in BTreeSet::from_iter(state.keys().chain(simulated.keys())) {
            let [real, ours] =
                [&state, &simulated].map(|it| it.get(symbol).map_or("nothing", String::as_str));
            found
                .extend((real != ours).then(|| {
                    format!("{symbol} on the server: {real}\n{symbol} simulated: {ours}")
                }));
        }
        if !found.is_empty() {
            let named = before.iter().filter(|(symbol, _)| request.text.contains(*symbol));
            found.extend(named.map(|(symbol, fields)| format!("{symbol} before: {fields}")));
            differences.push(format!(
                "{}\n  {}",
                request.text,
                found.join("\n").replace('\n', "\n  ")
            ));
        }
        generator.made.extend(request.creates.map(|kind| (kind, symbol, false)));
        generator.made.retain(|(_, symbol, _)| {
            real.ids.contains_key(symbol) && ours.ids.contains_key(symbol)
        });
        generator
            .made
            .iter_mut()
            .for_each(|(_, symbol, is_present)| *is_present = state.contains_key(symbol));
        if state != simulated {
            break;
        }
        before = state;
    }
    real.clear(&generator.made).await;
    Ok(differences)
}
