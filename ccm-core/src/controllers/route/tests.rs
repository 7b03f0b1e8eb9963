use std::sync::Mutex;

use async_trait::async_trait;
use sandbox::{ControlPlane, Run, objects};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::worker::{SLOW, WATCH_GATE, period};
use super::*;
use crate::flags::common::CONTROLLERS;
use crate::flags::parser::{Section, parse};
use crate::testing::{Host, Process};
use crate::{App, Error, Locked, Profile, Provider, Route, Routes, Setup};

#[test]
fn routes_are_polled_only_on_request() {
    let seconds = |arguments: &[&str]| {
        period(&parse(&[Section::new("", CONTROLLERS)], arguments).unwrap().0).as_secs()
    };
    let [on, off] =
        [true, false].map(|value| format!("--feature-gates=Other=true,{WATCH_GATE}={value}"));
    assert_eq!(seconds(&[]), 600);
    assert_eq!(seconds(&["--route-reconciliation-period=30s"]), 30);
    assert_eq!(
        seconds(&["--route-reconciliation-period=30s", &on, "--drift-check-period=1h"]),
        3600
    );
    assert_eq!(seconds(&[&off]), 10);
}

/// A table in which the route of the Node `slow` takes ten minutes, and that of `unlucky` fails once.
#[derive(Clone, Default)]
pub(super) struct Table {
    routes: Arc<Mutex<Vec<Route>>>,
    /// The Node of each creation that began.
    calls: Arc<Mutex<Vec<String>>>,
}

#[async_trait]
impl Provider for Table {
    fn profile(&self) -> Profile {
        Profile::new("table", "a table")
    }

    async fn connect(&self, _: &Setup) -> Result<Cloud> {
        Ok(Cloud::new().with_routes(self.clone()))
    }
}

#[async_trait]
impl Routes for Table {
    async fn list(&self) -> Result<Vec<Route>> {
        Ok(self.routes.locked().clone())
    }

    async fn create(&self, route: &Route) -> Result<()> {
        self.calls.locked().push(route.node.clone());
        sleep(Duration::from_secs(if route.node == "slow" { 600 } else { 1 })).await;
        if route.node == "unlucky"
            && self.calls.locked().iter().filter(|it| *it == "unlucky").count() == 1
        {
            return Err(Error::transient("busy"));
        }
        self.routes.locked().push(route.clone());
        Ok(())
    }

    async fn delete(&self, route: &Route) -> Result<()> {
        self.routes.locked().retain(|other| other != route);
        Ok(())
    }
}

fn start(run: &Run, cluster: &ControlPlane, table: &Table) -> Process {
    let host = Host::new(run.network(), sandbox::now());
    let kubeconfig =
        sandbox::kubeconfig(cluster.url(), cluster.ca_pem(), cluster.admin_token(), "default");
    host.write_file("/kubeconfig", kubeconfig);
    let flags =
        ["--kubeconfig=/kubeconfig", "--cluster-cidr=10.244.0.0/16", "--leader-elect=false"];
    host.start(App::new(table.clone()), flags)
}

fn node(name: &str, number: u8) -> Value {
    let pods = format!("10.244.{number}.0/24");
    objects::merged(objects::node(name), json!({"spec": {"podCIDR": pods, "podCIDRs": [pods]}}))
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_node_that_loses_its_condition_gets_it_back_at_once() -> anyhow::Result<()> {
    let (run, cluster, table) = (Run::begin(), ControlPlane::in_memory()?, Table::default());
    cluster.add_node(&node("a", 1)).await?;
    let _controller = start(&run, &cluster, &table);
    let of = |status, reason| json!([{"type": "NetworkUnavailable", "status": status, "reason": reason}]);
    // A restore of etcd can bring back the first two. A CNI writes the last.
    for (conditions, reason) in [
        (json!([]), "RouteCreated"),
        (of("True", "NoRouteCreated"), "RouteCreated"),
        (of("False", "CalicoIsUp"), "CalicoIsUp"),
    ] {
        sleep(Duration::from_secs(10)).await;
        let patch = json!({"status": {"conditions": conditions}});
        cluster.patch("/api/v1/nodes/a/status", &patch).await?;
        sleep(Duration::from_secs(1)).await;
        let node = cluster.node("a").await?.unwrap_or_default();
        assert_eq!(objects::condition(&node, "NetworkUnavailable")["reason"], reason);
    }
    Ok(())
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_slow_route_is_neither_cut_off_nor_repeated_and_delays_no_other() -> anyhow::Result<()> {
    let (run, cluster, table) = (Run::begin(), ControlPlane::in_memory()?, Table::default());
    let join = async |name, number| cluster.add_node(&node(name, number)).await;
    let routed = || Vec::from_iter(table.routes.locked().iter().map(|it| it.node.clone()));
    join("slow", 1).await?;
    join("beside", 2).await?;
    join("unlucky", 5).await?;
    let _controller = start(&run, &cluster, &table);
    sleep(SLOW / 2).await;
    join("soon", 3).await?;
    sleep(SLOW * 2).await;
    assert_eq!(routed(), ["beside", "soon", "unlucky"]);
    join("later", 4).await?;
    cluster.delete_node("beside").await?;
    sleep(SLOW).await;
    assert_eq!(routed(), ["soon", "unlucky", "later"]);
    sleep(Duration::from_secs(700)).await;
    assert_eq!(routed(), ["soon", "unlucky", "later", "slow"]);
    assert_eq!(*table.calls.locked(), ["beside", "slow", "unlucky", "soon", "unlucky", "later"]);
    Ok(())
}
