//! The service controller in memory, on a paused clock and at production's periods.

mod absence;
mod causes;
mod damping;
mod defaults;
mod gate;
mod members;
mod outages;
mod refusals;

use std::collections::BTreeMap;
use std::sync::MutexGuard;
use std::time::Duration;

use anyhow::Result;
use sandbox::SERVICES;
use sandbox::objects::{self, ADDRESS_NAME, PAUSED, ingress, merged, text};
use sandbox::scenarios::annotated;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::cloud::{KEEP_ALIAS, World};
use super::host::Site;
use super::{has_finalizer, ready};
use crate::cloud::READ_LAG;
use crate::testing::Process;
use crate::{Error, Locked};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const ADDRESS_CHANGE_DELAY: Duration = Duration::from_secs(30);
const OLD: &str = "203.0.113.9";
const NEW: &str = "203.0.113.10";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// A running controller, with three Nodes and the Service `web`.
struct Subject {
    process: Option<Process>,
    flags: Vec<&'static str>,
    /// How often each event had come when they were last looked at.
    told: BTreeMap<String, u64>,
    site: Site,
}

impl Subject {
    /// `web` has been served for a minute, and the calls and events until now are forgotten.
    async fn served() -> Result<Self> {
        let (site, flags) = (Site::new().await?, vec!["--leader-elect=false"]);
        let mut subject = Self { site, flags, process: None, told: BTreeMap::new() };
        subject.restart();
        sleep(MINUTE).await;
        assert_eq!(subject.status("web").await?, format!("Ready {OLD}"));
        subject.events("web").await?;
        subject.world().calls.clear();
        Ok(subject)
    }

    fn restart(&mut self) {
        self.process = None;
        self.process = Some(self.site.start(self.site.app(), &self.flags));
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.site.world.locked()
    }

    fn count(&self, call: &str) -> usize {
        self.world().count(call)
    }

    /// Has `web` planned now, as the drift check would.
    fn wake(&self) {
        self.world().cluster().wake_service("default/web");
    }

    async fn add(&self, name: &str, patch: Value) -> Result<Value> {
        self.site.cluster.add_service(&merged(objects::service(name), patch)).await
    }

    async fn edit(&self, patch: Value) -> Result<Value> {
        self.site.cluster.patch_service("web", &patch).await
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.site.cluster.delete(&format!("{SERVICES}/{name}")).await
    }

    async fn join(&self, number: u8) -> Result<()> {
        let name = format!("worker-{number}");
        self.world().add_machine(&name, &format!("192.0.2.{number}"));
        self.site.cluster.add_node(&objects::node(&name)).await.map(drop)
    }

    async fn exclude(&self, node: &str) -> Result<Value> {
        self.site.cluster.patch_node(node, &json!({"metadata": {"labels": {EXCLUDED: ""}}})).await
    }

    /// As [`served`](Self::served), and `web` is Local, with a pod on each of these Nodes.
    async fn local(nodes: &[u8]) -> Result<Self> {
        let subject = Self::served().await?;
        subject.place(nodes).await?;
        let spec = json!({"externalTrafficPolicy": "Local", "selector": {"app": "web"}});
        subject.edit(json!({"spec": spec})).await?;
        sleep(MINUTE).await;
        Ok(subject)
    }

    /// Gives `web` a ready endpoint on each of these Nodes.
    async fn place(&self, nodes: &[u8]) -> Result<()> {
        let endpoint = |number: &u8| objects::Endpoint {
            address: format!("10.244.{number}.1"),
            node: format!("worker-{number}"),
            is_terminating: false,
        };
        let endpoints = Vec::from_iter(nodes.iter().map(endpoint));
        let slice = objects::endpoint_slice(&objects::service("web"), &endpoints);
        let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        match self.site.cluster.find(&format!("{slices}/web")).await? {
            Some(_) => self.site.cluster.patch(&format!("{slices}/web"), &slice).await.map(drop),
            None => self.site.cluster.create(slices, &slice).await.map(drop),
        }
    }

    /// The numbers of the Nodes that are members.
    fn members(&self, service: &str) -> String {
        let members = self.world().balancer(service).map(|it| it.members.clone());
        members.iter().flatten().filter_map(|member| member.chars().last()).collect()
    }

    /// The condition's reason and the addresses, or `gone`.
    async fn status(&self, name: &str) -> Result<String> {
        let service = self.site.cluster.find(&format!("{SERVICES}/{name}")).await?;
        let words =
            |it: Value| [vec![text(&ready(&it)["reason"])], ingress(&it)].concat().join(" ");
        Ok(service.map_or("gone".into(), words))
    }

    /// The reasons of the events since the last call, sorted. A Warning begins with `!`.
    async fn events(&mut self, name: &str) -> Result<String> {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name%3D{name}");
        let mut news = Vec::new();
        for event in self.site.cluster.list(&path).await? {
            let count = event["count"].as_u64().unwrap_or(1);
            if self.told.insert(objects::name(&event).to_owned(), count) != Some(count) {
                let sign = if event["type"] == "Warning" { "!" } else { "" };
                news.push(format!("{sign}{}", text(&event["reason"]).replace("LoadBalancer", "")));
            }
        }
        news.sort();
        Ok(news.join(" "))
    }
}

fn port(number: u16) -> Value {
    json!({"spec": {"ports": [{"port": number}]}})
}

fn named(name: &str, number: u16) -> Value {
    merged(annotated(json!({ADDRESS_NAME: name})), port(number))
}
