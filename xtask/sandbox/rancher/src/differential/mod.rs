//! Sends the same requests to a real server and to the simulator, and compares the responses and
//! what each holds once it has come to rest.

mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::Method;
use sandbox::objects::{items, text};
use sandbox::{Access, Options, until_ok, until_ok_within};
use serde_json::{Value, json};

use self::requests::{Generator, Request};
use crate::client::{Client, Refused};
use crate::{Host, Rancher};

/// The hosts that each side has.
pub const HOSTS: [&str; 2] = ["host-a", "host-b"];
const REQUESTS_PER_SEED: usize = 40;
/// Cattle updates links and endpoints after a service has left its transition.
const LAG: Duration = Duration::from_secs(10);

/// Each service by its symbol, as the provider sees it.
type State = BTreeMap<String, String>;

/// A stack on one of the two servers.
struct Side {
    client: Client,
    /// The id that each symbol stands for.
    ids: BTreeMap<String, String>,
}

impl Side {
    async fn new(client: Client, seed: u64) -> Result<Self> {
        let stack = client.create("stacks", json!({"name": format!("seed-{seed}")})).await?;
        Ok(Self { client, ids: [("<stack>".to_owned(), stack)].into() })
    }

    fn with_ids(&self, text: &str) -> String {
        self.ids.iter().fold(text.to_owned(), |text, (symbol, id)| text.replace(symbol, id))
    }

    fn symbol_of(&self, id: &Value) -> &str {
        self.ids.iter().find(|(_, known)| id == *known).map_or("<unknown>", |(symbol, _)| symbol)
    }

    /// What became of a request.
    async fn send(&mut self, request: &Request, symbol: &str) -> Result<String> {
        let body = serde_json::from_str(&self.with_ids(&request.body.to_string()))?;
        let path = self.with_ids(&request.path);
        match self.client.call(request.method.clone(), &path, &body).await {
            Ok(made) if request.creates() => {
                self.ids.insert(symbol.to_owned(), text(&made["id"]).to_owned());
            }
            Ok(_) => {}
            Err(error) => {
                let Refused { status, body } = error.downcast()?;
                return Ok(format!("error {status} {}", text(&body["code"])));
            }
        }
        Ok("success".to_owned())
    }

    async fn state(&self) -> Result<State> {
        until_ok("the services are at rest", || async {
            let filter = self.with_ids("stackId=<stack>");
            let services = self.client.list("services", &filter).await?;
            let busy = services.iter().find(|it| it["transitioning"] != "no");
            ensure!(busy.is_none(), "{}", busy.map(|it| self.describe(it)).unwrap_or_default());
            let entry = |it: &Value| (self.symbol_of(&it["id"]).to_owned(), self.describe(it));
            Ok(services.iter().map(entry).collect())
        })
        .await
    }

    fn describe(&self, service: &Value) -> String {
        let rule = |it: &Value| {
            let target = self.symbol_of(&it["serviceId"]);
            format!("{} {}:{}@{target}", text(&it["protocol"]), it["sourcePort"], it["targetPort"])
        };
        let links = service["linkedServices"].as_object().into_iter().flat_map(|it| it.values());
        let endpoints = items(&service["publicEndpoints"]).iter();
        let fields = ["name", "type", "state", "description", "externalIpAddresses"];
        let mut seen = Value::from_iter(fields.map(|it| (it, service[it].clone())));
        seen["mark"] = service["metadata"]["mark"].clone();
        seen["ports"] = json!(items(&service["launchConfig"]["ports"]));
        seen["rules"] = items(&service["lbConfig"]["portRules"]).iter().map(rule).collect();
        seen["links"] = json!(BTreeSet::from_iter(links.map(|id| self.symbol_of(id))));
        seen["published"] = json!(BTreeSet::from_iter(endpoints.map(|it| it["port"].as_u64())));
        let offered = ["activate", "setservicelinks"].map(|it| service["actions"][it].is_string());
        seen["offers"] = json!(offered);
        seen.to_string()
    }

    /// Frees the hosts' ports for the next seed.
    async fn clear(&self) -> Result<()> {
        for symbol in self.state().await?.keys() {
            let path = self.with_ids(&format!("services/{symbol}"));
            self.client.call(Method::DELETE, &path, &Value::Null).await?;
        }
        self.state().await.map(drop)
    }
}

/// Each way in which the simulator departs from the environment that `real` has the key of.
pub async fn compare(real: &Client, seeds: Range<u64>) -> Result<Vec<String>> {
    let mut differences = Vec::new();
    for seed in seeds {
        let simulator = Rancher::serve(Options::default()).await?;
        HOSTS.iter().for_each(|name| simulator.add_host(Host::new(name, "192.0.2.1")));
        let found = run_seed(real.clone(), simulator.client()?, seed).await?;
        differences.extend(found.into_iter().map(|it| format!("seed {seed}: {it}")));
    }
    Ok(differences)
}

impl Rancher {
    /// How a new simulator departs from this one on one seed's requests.
    pub async fn differences(&self, seed: u64) -> Result<Vec<String>> {
        compare(&self.client()?, seed..seed + 1).await
    }

    fn client(&self) -> Result<Client> {
        Client::new(&format!("{}/v2-beta", self.cattle_url()), self.key(Access::Valid))
    }
}

/// It ends at the first difference in state, since all that follows would differ too.
async fn run_seed(real: Client, ours: Client, seed: u64) -> Result<Vec<String>> {
    let (mut real, mut ours) = (Side::new(real, seed).await?, Side::new(ours, seed).await?);
    let (mut generator, mut differences) = (Generator::new(seed), Vec::new());
    for number in 0..REQUESTS_PER_SEED {
        let (request, symbol) = (generator.next(), format!("<{number}>"));
        let theirs = real.send(&request, &symbol).await?;
        let outcome = ours.send(&request, &symbol).await?;
        if theirs != outcome {
            differences
                .push(format!("{request}\n  the server gives {theirs}, the simulator {outcome}"));
        }
        let agree = || async { agreed_state(&real.state().await?, ours.state().await?) };
        match until_ok_within(LAG, "both hold the same", agree).await {
            Ok(state) => generator.learn(&request, symbol, |it| state.contains_key(it)),
            Err(error) => {
                differences.push(format!("{request}\n{}", error.root_cause()));
                break;
            }
        }
    }
    real.clear().await.map(|()| differences)
}

fn agreed_state(real: &State, ours: State) -> Result<State> {
    for symbol in real.keys().chain(ours.keys()) {
        let [real, ours] = [real, &ours].map(|it| it.get(symbol).map_or("nothing", String::as_str));
        ensure!(real == ours, "  {symbol} on the server: {real}\n  {symbol} simulated: {ours}");
    }
    Ok(ours)
}
