//! A complete cloud controller manager for a made-up cloud: its servers, its routes, and a controller
//! of its own that warns of maintenance. `docs/writing-a-provider.md` walks through it.

use std::process::ExitCode;
use std::sync::Arc;

use ccm_core::{
    App, Cloud, Context, Controller, Error, Flag, Freshness, Http, Instance, Instances, Metric,
    Node, NodeAddress, Notice, Presence, Profile, Provider, Result, Route, Routes, Setup, Snapshot,
    async_trait, path_segment,
};
use reqwest::Method;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

const URL: Flag = Flag::text("acme-url", "", "URL of the Acme API");
const PERIOD: Flag =
    Flag::duration("maintenance-period", "1m", "How often to look for maintenance");
const DUE: Metric =
    Metric::gauge("acme_maintenance_due", &[], "Servers that are due for maintenance");

fn main() -> ExitCode {
    let maintenance = Controller::new("maintenance-controller", warn_of_maintenance);
    App::new(Acme)
        .add_controller(maintenance.with_alias("maintenance"))
        .add_flags("Maintenance", &[PERIOD])
        .remove_controller("service-lb-controller")
        .run()
}

struct Acme;

#[async_trait]
impl Provider for Acme {
    fn profile(&self) -> Profile {
        Profile::new("acme", "Acme").with_flags(&[URL]).with_metrics(&[DUE])
    }

    async fn connect(&self, setup: &Setup) -> Result<Cloud> {
        let url = setup.flags().text("acme-url").to_owned();
        reqwest::Url::parse(&url).map_err(|why| Error::invalid(format!("--acme-url: {why}")))?;
        let api = Api { http: setup.http().build()?, url, servers: Arc::default() };
        Ok(Cloud::new().with_instances(api.clone()).with_routes(api.clone()).with_extension(api))
    }
}

#[derive(Clone)]
struct Api {
    http: Http,
    url: String,
    servers: Arc<Snapshot<Vec<Server>>>,
}

#[derive(Deserialize)]
struct Server {
    name: String,
    ip: String,
    state: String,
}

#[derive(Deserialize, Serialize)]
struct Hop {
    id: String,
    cidr: String,
    server: String,
    ip: String,
}

impl Api {
    async fn call<T: DeserializeOwned>(
        &self,
        name: &'static str,
        method: Method,
        path: &str,
        body: Option<Hop>,
    ) -> Result<T> {
        let request = self.http.request(method.clone(), format!("{}/{path}", self.url));
        let request = body.iter().fold(request, |request, body| request.json(body));
        let call = if method == Method::GET { Http::read } else { Http::write };
        let answer = call(&self.http, name, request).send().await?;
        if answer.is_success() {
            answer.json()
        } else {
            Err(Error::from_status(answer.status, name))
        }
    }

    /// Callers share a listing, so a thousand Nodes do not cost a thousand calls.
    async fn servers(&self, since: Instant) -> Result<Arc<Vec<Server>>> {
        self.servers.since(since, self.call("list_servers", Method::GET, "servers", None)).await
    }
}

fn describe(server: &Server) -> Instance {
    let mut instance = Instance::new(format!("acme://{}", server.name), &server.name);
    instance.addresses =
        vec![NodeAddress::internal(&server.ip), NodeAddress::hostname(&server.name)];
    instance.is_stopped = server.state == "stopped";
    instance.state = server.state.clone();
    instance
}

#[async_trait]
impl Instances for Api {
    async fn lookup(&self, node: &Node, freshness: Freshness) -> Result<Presence> {
        let name = node.provider_id().map_or(Some(node.name()), |id| id.strip_prefix("acme://"));
        let Some(name) = name else { return Ok(Presence::NotOurs) };
        let since = if let Freshness::Since(since) = freshness { since } else { Instant::now() };
        // `Gone` deletes the Node, so it takes the cloud's own word. Absence from a list is not that.
        Ok(match self.servers(since).await?.iter().find(|server| server.name == name) {
            Some(server) if server.state == "deleted" => Presence::Gone,
            Some(server) => describe(server).into(),
            None => Presence::Unlisted,
        })
    }

    async fn list(&self) -> Result<Vec<Instance>> {
        Ok(self.servers(Instant::now()).await?.iter().map(describe).collect())
    }
}

#[async_trait]
impl Routes for Api {
    async fn list(&self) -> Result<Vec<Route>> {
        let hops: Vec<Hop> = self.call("list_routes", Method::GET, "routes", None).await?;
        let route = |hop: Hop| {
            let mut route = Route::new(hop.id, hop.cidr, &hop.server);
            route.is_blackhole = hop.ip.is_empty();
            route.node_addresses =
                Some(vec![NodeAddress::internal(hop.ip), NodeAddress::hostname(hop.server)]);
            route
        };
        Ok(hops.into_iter().map(route).collect())
    }

    async fn create(&self, route: &Route) -> Result<()> {
        let ip = route.node_addresses.iter().flatten().find_map(NodeAddress::ip);
        let ip = ip.ok_or_else(|| Error::transient("the Node has no address yet"))?.to_string();
        let hop = Hop {
            id: String::new(),
            cidr: route.destination.clone(),
            server: route.node.clone(),
            ip,
        };
        self.call("create_route", Method::POST, "routes", Some(hop)).await.map(|IgnoredAny| ())
    }

    async fn delete(&self, route: &Route) -> Result<()> {
        let path = format!("routes/{}", path_segment(&route.name));
        self.call("delete_route", Method::DELETE, &path, None).await.map(|IgnoredAny| ())
    }
}

/// Runs on the leader, until the process shuts down.
async fn warn_of_maintenance(context: Context) -> Result<()> {
    let (nodes, period) =
        (context.cluster().nodes(), context.flags().duration("maintenance-period"));
    let (pulse, last_pulse) = watch::channel(Instant::now());
    context.add_health_check(move || {
        let is_stuck = last_pulse.borrow().elapsed() > period * 20;
        if is_stuck { Err("its loop is stuck".into()) } else { Ok(()) }
    });
    let mut warned = Vec::new();
    while context.until_stopped(sleep(period)).await.is_some() {
        pulse.send_replace(Instant::now());
        let Some(api) = context.cloud().extension::<Api>().cloned() else { continue };
        let (Ok(()), Ok(servers)) = (nodes.synced().await, api.servers(Instant::now()).await)
        else {
            continue;
        };
        let due = servers.iter().filter(|server| server.state == "maintenance-due");
        let due: Vec<_> = due.filter_map(|server| nodes.get(&server.name)).collect();
        for node in due.iter().filter(|node| !warned.contains(&node.metadata.uid)) {
            context.publish(&**node, Notice::warning("MaintenanceDue", "Acme will restart it"));
        }
        context.metrics().set(&DUE, &[], due.len() as f64);
        warned = due.iter().map(|node| node.metadata.uid.clone()).collect();
    }
    Ok(())
}
